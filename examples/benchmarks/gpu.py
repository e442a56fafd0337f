"""Run the tests marked `gpu`, then time fits on the GPU beside their targets.

It needs about 40 GB on the GPU and 20 GB on the host. For the comparison with Adam, install a CUDA
build of PyTorch. The exit status is that of the tests.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from common import seconds, table
from scipy import sparse
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr import BLRClassifier
from sklearn_blr.backend import Device, resolve_device, to_host

CORRELATION, N_CLASSES, TIMED_EPOCHS = 0.9, 10, 3


class Setup(NamedTuple):
    device: str = "cuda"
    tall: tuple[int, int] = (4_000_000, 500)
    scattered: tuple[int, int, int] = (500_000, 20_000, 20)  # rows, columns, entries in a row
    network_rows: int = 65_536
    layers: tuple[int, ...] = (784, 1024, 1024)  # the features, then the hidden layers
    batch_size: int = 512


TINY = Setup("cpu", (20_000, 20), (2000, 3000, 5), 2048, (20, 32, 32), 32)


class Figure(NamedTuple):
    name: str
    value: float | str
    at_most: float | None = None
    at_least: float | None = None

    def cells(self, *, judged: bool) -> tuple[Any, ...]:
        if self.at_most is not None:
            target, met = f"at most {self.at_most}", self.value <= self.at_most
        elif self.at_least is not None:
            target, met = f"at least {self.at_least}", self.value >= self.at_least
        else:
            return self.name, self.value, "", ""
        return self.name, self.value, target, ("yes" if met else "MISSED") if judged else ""


def gap(model: BLRClassifier, reference: BLRClassifier) -> float:
    ours, theirs = model.posterior_, reference.posterior_
    return float(np.abs((ours.mean - theirs.mean) / theirs.std).max())


def once(function: Callable[[], Any]) -> float:
    return seconds(function, repeats=1)[0]


def warm(function: Callable[[], Any]) -> float:
    """The first call compiles kernels. A fit ends by reading its result, so it needs no sync."""
    function()
    return seconds(function, repeats=3)[0]


def tall_table(xp: Any, n_rows: int, n_features: int) -> tuple[Any, Any]:
    """As the one in `common`, but in float32 and made where it is used."""
    rng, X = xp.random.default_rng(0), xp.empty((n_rows, n_features), dtype="float32")
    distance = np.abs(np.subtract.outer(np.arange(n_features), np.arange(n_features)))
    root = xp.asarray(np.linalg.cholesky(CORRELATION**distance).T, dtype="float32")
    for start in range(0, n_rows, 2**18):
        block = X[start : start + 2**18]
        block[...] = rng.standard_normal(block.shape, dtype="float32") @ root
    signal = X @ rng.standard_normal(n_features, dtype="float32")
    return X, (rng.random(n_rows) < 1 / (1 + xp.exp(-2 * signal / signal.std()))).astype("int64")


def logistic(xp: Any, setup: Setup) -> Iterator[Figure]:
    X, y = tall_table(xp, *setup.tall)
    name, model = "logistic, {:,} x {} float32".format(*setup.tall), BLRClassifier()
    there = warm(partial(model.fit, X, y))
    yield Figure(f"{name} on the device, s", there, at_most=0.5)
    # At the default tolerance a fit would work in float32, whatever the dtype of X.
    exact = BLRClassifier(tol=1e-4).fit(X.astype("float64"), y)
    yield Figure("its means from a float64 fit's, sds", gap(model, exact), at_most=0.05)
    X, y = to_host(X), to_host(y)
    here = once(partial(BLRClassifier().fit, X, y))
    yield Figure("the same fit on the CPU, s", here)
    yield Figure("CPU over device", here / there, at_least=10)
    with mock.patch.object(Device, "free_bytes", return_value=0):
        streamed = once(partial(model.set_params(device=setup.device).fit, X, y))
    yield Figure("the same, streamed from the host as if it had no room, s", streamed)
    yield Figure("its means from a float64 fit's, sds", gap(model, exact))


def sparse_logistic(setup: Setup) -> Iterator[Figure]:
    (n_rows, n_columns, count), rng = setup.scattered, np.random.default_rng(0)
    cells = np.arange(n_rows).repeat(count), rng.integers(n_columns, size=n_rows * count)
    X = sparse.csr_array((rng.random(n_rows * count), cells), (n_rows, n_columns))
    y = rng.random(n_rows) < expit(X @ rng.standard_normal(n_columns))
    model, reference = BLRClassifier(device=setup.device), BLRClassifier()
    name = f"sparse logistic, {n_rows:,} x {n_columns:,}, {count} entries a row"
    yield Figure(f"{name}, sent from the host, s", warm(partial(model.fit, X, y)))
    yield Figure("the same fit on the CPU, s", once(partial(reference.fit, X, y)))
    yield Figure("between their means, sds", gap(model, reference))


def ivon_epoch(X: Any, y: Any, setup: Setup) -> float:
    """From two fits of different lengths, so that the work before and after the epochs cancels."""
    options = {"hidden_layer_sizes": setup.layers[1:], "batch_size": setup.batch_size}
    short, long = (
        BLRClassifier(solver="ivon", activation="relu", max_iter=n, random_state=0, **options)
        for n in (2, 2 + TIMED_EPOCHS)
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        short.fit(X, y)
        times = seconds(partial(short.fit, X, y), partial(long.fit, X, y), repeats=3)
    return (times[1] - times[0]) / (long.n_iter_ - short.n_iter_)


def adam_epoch(torch: Any, X: Any, y: Any, setup: Setup) -> float:
    X, y = (torch.as_tensor(to_host(part), device=setup.device) for part in (X, y))
    linear = [torch.nn.Linear(*sizes) for sizes in pairwise((*setup.layers, N_CLASSES))]
    layers = [part for layer in linear for part in (layer, torch.nn.ReLU())][:-1]
    network = torch.nn.Sequential(*layers).to(setup.device)
    optimizer = torch.optim.Adam(network.parameters())

    def epoch() -> float:
        for rows in torch.randperm(len(y), device=setup.device).split(setup.batch_size):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(X[rows]), y[rows])
            loss.backward()
            optimizer.step()
        return loss.item()  # which waits for the device

    return warm(epoch)


def wide_network(xp: Any, setup: Setup) -> Iterator[Figure]:
    rng = xp.random.default_rng(0)
    X = rng.standard_normal((setup.network_rows, setup.layers[0]), dtype="float32")
    y = (X @ rng.standard_normal((X.shape[1], N_CLASSES), dtype="float32")).argmax(axis=1)
    shape, ours = "-".join(map(str, (*setup.layers, N_CLASSES))), ivon_epoch(X, y, setup)
    name = f"{shape} ReLU, {setup.network_rows:,} float32 rows in batches of {setup.batch_size}"
    yield Figure(f"IVON epoch, {name}, s", ours)
    try:
        import torch
    except ImportError:
        yield Figure("IVON over Adam", "skipped: PyTorch is not installed")
        return
    if setup.device == "cuda" and not torch.cuda.is_available():
        yield Figure("IVON over Adam", "skipped: this PyTorch finds no GPU")
        return
    theirs = adam_epoch(torch, X, y, setup)
    yield Figure(f"the same with Adam in eager PyTorch {torch.__version__}, s", theirs)
    yield Figure("IVON over Adam", ours / theirs, at_most=1.5)


def run_tests() -> int:
    """Most of their time goes to compiling kernels, which the workers share through a cache."""
    workers = str(min(os.cpu_count() or 1, 12))
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", workers, "tests/backend"]
    return subprocess.call(command, cwd=Path(__file__).parents[2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try this script itself, on the CPU")
    parser.add_argument("--no-tests", action="store_true", help="run only the benchmark")
    arguments, start = parser.parse_args(), time.perf_counter()
    if arguments.tiny:
        xp, setup, machine = np, TINY, "No GPU is used, and these figures mean nothing"
    else:
        try:
            device = resolve_device("cuda", None).handle
        except ValueError as error:
            sys.exit(f"{error} To try this script without a GPU, give it --tiny.")
        import cupy as xp

        name = xp.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
        setup, machine = Setup(), f"{name}, CuPy {xp.__version__}; the targets are for an H100"
    status = 0 if arguments.no_tests else run_tests()
    print(f"\n{machine}. {os.cpu_count()} cores.\n")
    # PyTorch runs first, while CuPy's pool has not yet taken the device's memory.
    figures = chain(wide_network(xp, setup), logistic(xp, setup), sparse_logistic(setup))
    header = ["figure", "measured", "target", "met"]
    table(header, (figure.cells(judged=not arguments.tiny) for figure in figures))
    print(f"{time.perf_counter() - start:.0f} s in all.", "The tests FAILED." if status else "")
    return status


if __name__ == "__main__":
    sys.exit(main())
