"""Time and memory beside scikit-learn, with defaults on both sides. Run it on an idle machine."""

from __future__ import annotations

import resource
import subprocess
import sys
import time
import timeit
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import (
    binary_tables,
    logistic_cv,
    peak_bytes,
    preprocessing,
    run_parts,
    seconds,
    table,
    tall_table,
    worst_of_seeds,
)
from joblib import parallel_config
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale

from sklearn_blr import BLRClassifier, BLRRegressor

TALL = [(400_000, 100, 0.9), (50_000, 400, 0.9), (400_000, 100, 0.0)]
IMPORTED = ("sklearn_blr", "sklearn.linear_model")


def fit_seconds(models: list[Any], X: Any, y: Any, repeats: int = 5) -> list[float]:
    return seconds(*(partial(model.fit, X, y) for model in models), repeats=repeats)


def tall(_: Path | None) -> None:
    from glum import GeneralizedLinearRegressor

    def row(shape: tuple[int, int, float], seed: int) -> tuple[Any, ...]:
        X, y, _ = tall_table(*shape, seed=seed)
        models = [
            BLRClassifier(),
            LogisticRegression(),
            LogisticRegression(solver="newton-cholesky"),
        ]
        times = fit_seconds(models, X, y, repeats=3)
        times += fit_seconds(
            [GeneralizedLinearRegressor(family="binomial", alpha=1 / len(y))], X, y, 1
        )
        return "{:,} x {}, {}".format(*shape), *times, times[0] / min(times[1:3])

    header = ["binary, correlation", "ours, s", "lbfgs", "newton-cholesky", "glum", "share"]
    table(header, (worst_of_seeds(partial(row, shape)) for shape in TALL))
    X, _, y = tall_table(*TALL[0])
    ours, ridge, bayesian = fit_seconds([BLRRegressor(), Ridge(), BayesianRidge()], X, y)
    header = ["Gaussian", "ours, s", "Ridge", "share", "BayesianRidge", "share"]
    table(header, [("400,000 x 100", ours, ridge, ours / ridge, bayesian, ours / bayesian)])


def small(_: Path | None) -> None:
    def rows() -> Iterator[Any]:
        tables = {n: (preprocessing().fit_transform(X), y) for n, (X, y) in binary_tables().items()}
        digits = load_digits()
        for name, (X, y) in (tables | {"digits": (scale(digits.data), digits.target)}).items():
            ours, peer = fit_seconds([BLRClassifier(), logistic_cv()], X, np.asarray(y))
            yield name, "{:,} x {}".format(*X.shape), ours, peer, ours / peer

    table(["table", "shape", "ours, s", "LogisticRegressionCV", "share"], rows())


def one_row(_: Path | None) -> None:
    def rows() -> Iterator[Any]:
        for load in (load_breast_cancer, load_wine, load_digits):
            X, y = load(return_X_y=True)
            X = scale(X)
            calls = [
                partial(model.fit(X, y).predict_proba, X[:1])
                for model in (BLRClassifier(), LogisticRegression())
            ]
            batches = (partial(timeit.timeit, call, number=1000) for call in calls)
            ours, peer = (1000 * total for total in seconds(*batches))
            yield load.__name__.removeprefix("load_"), len(set(y)), ours, peer, ours / peer

    table(["predict_proba", "classes", "ours, µs", "LogisticRegression", "share"], rows())


def scaling(_: Path | None) -> None:
    def memory() -> Iterator[Any]:
        for shape in TALL[:2]:
            X, labels, values = tall_table(*shape)
            classifier, regressor = BLRClassifier(), BLRRegressor()
            calls = [
                partial(classifier.fit, X, labels),
                partial(classifier.predict_proba, X, return_std=True),
                partial(regressor.fit, X, values),
                partial(regressor.predict, X, return_std=True),
            ]
            yield "{:,} x {}".format(*shape), *(peak_bytes(call) / X.nbytes for call in calls)

    table(["extra memory / X", "classifier fit", "predict", "regressor fit", "predict"], memory())

    def growth() -> Iterator[Any]:
        X, labels, values = tall_table(1_000_000, 100, 0.9)
        for model, y in ((BLRClassifier(), labels), (BLRRegressor(), values)):
            few, many = seconds(*(partial(model.fit, X[:n], y[:n]) for n in (100_000, 1_000_000)))
            yield type(model).__name__, few, many, many / few

    table(["100 features", "100,000 rows, s", "1,000,000 rows, s", "ratio"], growth())


def fast_path(_: Path | None) -> None:
    def cases() -> Iterator[Any]:
        for shape in TALL:
            yield "{:,} x {}, {}".format(*shape), *tall_table(*shape)[:2]
        yield "0.1% positives", *tall_table(*TALL[0], offset=-8.9)[:2]
        X, y, _ = tall_table(*TALL[0])
        order = np.argsort(y, kind="stable")
        yield "sorted by label", X[order], y[order]
        X[:, 0] = 0
        X[np.flatnonzero(y)[10:15], 0] = [1, 2, 3, 4, 5]
        yield "a column non-zero in five rows", X, y

    def rows() -> Iterator[Any]:
        for name, X, y in cases():
            fast, plain = BLRClassifier(), BLRClassifier(learning_rate=1.0, tol=1e-4)
            times = fit_seconds([fast], X, y, repeats=3) + fit_seconds([plain], X, y, repeats=1)
            ours, reference = fast.posterior_, plain.posterior_
            mean_gap = np.max(np.abs(ours.mean - reference.mean) / reference.std)
            yield name, mean_gap, np.max(np.abs(ours.std / reference.std - 1)), *times

    table(["case", "mean gap, sds", "sd gap", "fast, s", "plain to 1e-4, s"], rows())


def many_classes(_: Path | None) -> None:
    """This part runs first, because the peak is the whole process's."""
    rng = np.random.default_rng(0)
    y = rng.integers(100, size=20_000)
    X = 0.15 * rng.standard_normal((100, 500))[y] + rng.standard_normal((20_000, 500))
    start = time.perf_counter()
    model = BLRClassifier().fit(X, y)
    elapsed = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    row = ("20,000 x 500", model.covariance_type_, model.n_iter_, elapsed, peak)
    table(["100 classes", "covariance", "steps", "s", "peak of the process, GB"], [row])


def search(_: Path | None) -> None:
    """Two jobs, as they come and with every thread pool held to one thread."""
    X, y, _ = tall_table(100_000, 100, 0.9)

    def fit(n_jobs: int, **config: Any) -> None:
        grid = {"prior_precision": [0.1, 1, 10, 100]}
        with parallel_config("loky", **config):
            GridSearchCV(BLRClassifier(), grid, n_jobs=n_jobs, refit=False).fit(X, y)

    times = []
    for call in (partial(fit, 1), partial(fit, 2), partial(fit, 2, inner_max_num_threads=1)):
        call()  # The workers start.
        times += seconds(call, repeats=3)
    header = ["GridSearchCV, 20 fits", "one job, s", "two", "two, with one thread each"]
    table(header, [("100,000 x 100", *times)])


def importing(_: Path | None) -> None:
    commands = ([sys.executable, "-c", f"import {name}"] for name in IMPORTED)
    ours, peer = seconds(*(partial(subprocess.run, c, check=True) for c in commands), repeats=9)
    table([f"{IMPORTED[0]}, s", IMPORTED[1], "share"], [(ours, peer, ours / peer)])


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn[.]")  # The peers' iteration limits.
    parts = (many_classes, tall, small, one_row, scaling, fast_path, search, importing)
    run_parts(__doc__, {part.__name__: part for part in parts})
