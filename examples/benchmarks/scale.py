"""Fits of Dask arrays: passes over the rows, time and memory. Run it on an idle machine.

The clusters are processes on loopback, with one thread each.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import dask
import dask.array as da
import numpy as np
from common import peak_bytes, run_parts, seconds, table, tall_table
from dask.distributed import Client, LocalCluster, wait
from scipy.special import expit
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from sklearn_blr import BLRClassifier, BLRRegressor

CORRELATION = 0.9
# Rows, features and partitions.
COUNTED = (100_000, 20, 4)
COUNTED_NETWORK = (10_000, 5, 2)
TIMED = (1_600_000, 100, 8)
RACED = (200_000, 50, 2)
GROWING = [(30_000, 20, 4), (300_000, 20, 4), (3_000_000, 20, 4), (300_000, 20, 32)]
SPLIT = [(20_000, 10, 8), (20_000, 10, 64)]
WIDTHS = [(4_000_000, 10, 4), (1_000_000, 100, 4), (200_000, 500, 4)]

MODELS = {"logistic": BLRClassifier, "Gaussian": BLRRegressor}


@contextmanager
def cluster_of(n_workers: int) -> Iterator[Client]:
    cluster = LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        memory_limit=0,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        yield client


def lazy_table(n_rows: int, n_features: int, n_partitions: int) -> tuple[Any, dict[str, Any]]:
    """Independent features that are drawn where they are used, and a y for each of `MODELS`."""
    rng, length = da.random.default_rng(0), -(-n_rows // n_partitions)
    X = rng.standard_normal((n_rows, n_features), chunks=(length, -1))
    weights = np.random.default_rng(0).standard_normal(n_features)
    signal = X.map_blocks(np.dot, 2 * weights / np.linalg.norm(weights), drop_axis=1, dtype=float)
    labels = rng.random(n_rows, chunks=length) < signal.map_blocks(expit)
    return X, {"logistic": labels, "Gaussian": signal + rng.standard_normal(n_rows, chunks=length)}


def cut(values: Any, n_partitions: int) -> Any:
    chunks = (-(-len(values) // n_partitions), *values.shape[1:])
    return da.from_array(values, chunks=chunks, name=False)


def count_passes(model: Any, X: Any, y: Any) -> float:
    """Fit without a cluster, so that the tasks share this process's list of reads."""
    reads: list[int] = []

    def read(block: Any) -> Any:
        reads.append(len(block))
        return block

    model.fit(X.map_blocks(read, meta=np.empty((0, 0)), name="read"), y)
    return sum(reads) / X.shape[0]


def gap(weights: Any, posterior: Any) -> float:
    return float(np.abs((weights - posterior.mean) / posterior.std).max())


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def name_of(shape: tuple[int, int, int]) -> str:
    return "{:,} x {} in {} partitions".format(*shape)


def passes(_: Path | None) -> None:
    rng = np.random.default_rng(1)
    X, labels, real = tall_table(*COUNTED[:2], CORRELATION)
    signal = X @ np.linalg.lstsq(X, real)[0]
    rate, spread = np.exp(signal / 4), rng.gamma(2, 0.5, len(X))
    cases = [
        ("logistic", BLRClassifier(), labels, 8),
        ("Gaussian", BLRRegressor(), real, 2),
        ("Gaussian, ARD", BLRRegressor(prior="ard"), real, None),
        ("softmax, 3 classes", BLRClassifier(), np.digitize(real, [-1, 1]), None),
        ("probit", BLRClassifier("probit"), labels, None),
        ("hinge", BLRClassifier("hinge"), labels, None),
        ("Poisson", BLRRegressor("poisson"), rng.poisson(rate), None),
        ("negative binomial", BLRRegressor("negative_binomial"), rng.poisson(rate * spread), None),
        ("Gamma", BLRRegressor("gamma"), rate * spread, None),
        ("Student-t", BLRRegressor("student_t"), signal + rng.standard_t(4, len(X)), None),
        ("heteroscedastic", BLRRegressor("heteroscedastic"), signal + rate * (real - signal), None),
        ("quantile", BLRRegressor("quantile"), real, None),
        ("logistic, diagonal", BLRClassifier(covariance_type="diag"), labels, None),
    ]

    def row(name: str, model: Any, y: Any, most: int | None, *, X: Any, n_partitions: int) -> Any:
        count = count_passes(model, cut(X, n_partitions), cut(y, n_partitions))
        target = "" if most is None else f"at most {most}: {verdict(count <= most)}"
        return name, count, target, gap(model.posterior_.mean, clone(model).fit(X, y).posterior_)

    header = ["passes", "target", "means from the fit in memory, sds"]
    rows = (row(*case, X=X, n_partitions=COUNTED[2]) for case in cases)
    table([name_of(COUNTED), *header], rows)
    small = rng.standard_normal(COUNTED_NETWORK[:2])
    y = np.tanh(2 * small[:, 0]) + small[:, 1] + rng.standard_normal(len(small)) / 4
    network = "network of 4 units", BLRRegressor(hidden_layer_sizes=4, random_state=0), y, None
    rows = [row(*network, X=small, n_partitions=COUNTED_NETWORK[2])]
    table([name_of(COUNTED_NETWORK), *header], rows)


def warm(function: Callable[[], Any], repeats: int = 3) -> float:
    """The first call makes the workers import what they need."""
    function()
    return seconds(function, repeats=repeats)[0]


def workers(_: Path | None) -> None:
    def times(n_workers: int) -> list[float]:
        with cluster_of(n_workers) as client:
            X, targets = dask.persist(*lazy_table(*TIMED))
            wait([X, *targets.values()])
            client.rebalance()
            return [warm(partial(kind().fit, X, targets[name])) for name, kind in MODELS.items()]

    rows = [
        (name, one, two, one / two, f"at least 1.6: {verdict(one / two >= 1.6)}")
        for name, one, two in zip(MODELS, times(1), times(2), strict=True)
    ]
    table([f"{name_of(TIMED)}, persisted", "one worker, s", "two, s", "ratio", "target"], rows)


def dask_ml(_: Path | None) -> None:
    """Each fit is measured from the optimum of its own objective, found in memory."""
    from dask_ml.linear_model import LogisticRegression as DaskLogisticRegression

    X, y, _ = tall_table(*RACED[:2], CORRELATION)
    posterior = BLRClassifier(tol=1e-4).fit(X, y).posterior_
    point = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X, y)

    def weights(model: Any) -> Any:
        return np.append(model.coef_, model.intercept_)

    def row(name: str, model: Any, optimum: Any, data: Any) -> Any:
        (time,) = seconds(partial(model.fit, *data), repeats=1)
        return name, time, float(np.abs((weights(model) - optimum) / posterior.std).max())

    # dask-ml uses a configuration key that Dask has renamed.
    with cluster_of(2), warnings.catch_warnings(action="ignore", category=FutureWarning):
        data = dask.persist(cut(X, RACED[2]), cut(y, RACED[2]))
        wait(data)
        for model in (BLRClassifier(), DaskLogisticRegression(max_iter=1, solver="lbfgs")):
            model.fit(*data)  # The workers import what they need.
        cases = [
            ("BLRClassifier", BLRClassifier(), posterior.mean),
            ("dask-ml, admm (its default)", DaskLogisticRegression(), weights(point)),
            ("dask-ml, lbfgs", DaskLogisticRegression(solver="lbfgs"), weights(point)),
        ]
        header = [f"{name_of(RACED)}, persisted on two workers", "s", "from its optimum, sds"]
        table(header, (row(*case, data) for case in cases))


def memory(_: Path | None) -> None:
    """This process is the scheduler too, so its tasks count."""

    def row(shape: tuple[int, int, int]) -> Any:
        X, targets = lazy_table(*shape)
        peak = peak_bytes(partial(BLRClassifier().fit, X, targets["logistic"]))
        return name_of(shape), round(X.nbytes / 1e6), peak / 1e6

    with cluster_of(2):
        row(GROWING[0])
        table(["logistic", "X, MB", "peak of client and scheduler, MB"], map(row, GROWING))


def overhead(_: Path | None) -> None:
    """The same few rows in few partitions and in many, so that their own work cancels."""
    X, y, _ = tall_table(*SPLIT[0][:2], CORRELATION)
    counts = [shape[2] for shape in SPLIT]
    n_passes = [count_passes(BLRClassifier(), cut(X, n), cut(y, n)) for n in counts]

    def row(name: str) -> Any:
        data = [dask.persist(cut(X, n), cut(y, n)) for n in counts]
        times = [warm(partial(BLRClassifier().fit, *each), repeats=1) for each in data]
        few, many = 1000 * np.divide(times, n_passes)
        return name, few, many, (many - few) / (counts[1] - counts[0])

    rows = [row("Dask's threads")]
    with cluster_of(2):
        rows.append(row("two workers"))
    header = [f"a pass over {n} partitions, ms" for n in counts]
    table(["logistic, {:,} x {}".format(*X.shape), *header, "each further partition, ms"], rows)


def throughput(_: Path | None) -> None:
    """A whole fit of partitions that are in memory, with one thread for Dask and one for BLAS."""

    def rows() -> Iterator[Any]:
        for shape in WIDTHS:
            X, targets = dask.persist(*lazy_table(*shape))
            for name, kind in MODELS.items():
                with dask.config.set(scheduler="synchronous"), threadpool_limits(1):
                    start = perf_counter()
                    count, time = count_passes(kind(), X, targets[name]), perf_counter() - start
                rates = (f"{round(n * shape[0] / time, -3):,.0f}" for n in (1, count))
                yield name_of(shape), name, count, time, *rates

    header = ["one core", "likelihood", "passes", "s", "rows a second, fit", "rows a second, pass"]
    table(header, rows())


if __name__ == "__main__":  # The workers import this file.
    parts = (passes, workers, dask_ml, memory, overhead, throughput)
    run_parts(__doc__, {part.__name__: part for part in parts})
