"""Networks and the minibatch solvers: accuracy, calibration, time and memory."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import NO_DATA, peak_bytes, preprocessing, read_table, run_parts, seconds, table
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, make_friedman1
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score, train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.metrics import interval_coverage, log_density_scorer

UCI_SPLITS = dict.fromkeys(("yacht", "energy", "concrete", "wine-red"), 20)
UCI_SPLITS |= dict.fromkeys(("kin8nm", "power", "naval", "protein"), 5)
TRAINING_ROWS = {"letter": 16_000, "adult": 32_561}
SOLVERS = ("sgd", "rmsprop", "adam", "vogn", "vadam", "ivon", "dropout", "bayesbinn")
SEEDS = range(3)
EPOCH_HEADER = ["an epoch, ms", "MLPClassifier", "adam", "share", "ivon", "share"]


def uci_table(data: Path, name: str) -> list[Any]:
    return [part.to_numpy() for part in read_table(data / "uci" / f"{name}.csv.gz")]


def standard_splits(n_rows: int, n_splits: int) -> Iterator[Any]:
    """Those of Hernandez-Lobato and Adams (2015)."""
    rng = np.random.RandomState(1)
    for _ in range(n_splits):
        yield np.split(rng.choice(n_rows, n_rows, replace=False), [round(0.9 * n_rows)])


def uci(data: Path | None) -> None:
    if data is None:
        return print(NO_DATA)

    def rows() -> Iterator[Any]:
        for name, n_splits in UCI_SPLITS.items():
            X, y = uci_table(data, name)
            model, results = BLRRegressor(hidden_layer_sizes=100 if name == "protein" else 50), []
            for seed, (train, test) in enumerate(standard_splits(len(y), n_splits)):
                start = time.perf_counter()
                model.set_params(random_state=seed).fit(X[train], y[train])
                elapsed, dist = time.perf_counter() - start, model.predict_dist(X[test])
                density, error = dist.logpdf(y[test]).mean(), np.mean((dist.mean() - y[test]) ** 2)
                covered = interval_coverage(y[test], dist)
                results.append((density, error**0.5, covered, elapsed, model.converged_))
            density, *others = np.mean(results, axis=0)
            error = np.std(results, axis=0, ddof=1)[0] / n_splits**0.5
            yield name, model.solver_, f"{density:.3f} ± {error:.3f}", *others

    header = ["table", "solver", "log-likelihood", "RMSE", "90% cover", "fit, s", "converged"]
    table(header, rows())


def noise(_: Path | None) -> None:
    folds, rng = KFold(10, shuffle=True, random_state=0), np.random.default_rng(0)
    diabetes = load_diabetes(return_X_y=True)
    pure = rng.standard_normal((500, 8)), rng.standard_normal(500)

    def error(model: Any) -> float:
        scoring = "neg_root_mean_squared_error"
        return -cross_val_score(model, *diabetes, cv=folds, scoring=scoring).mean()

    def rows() -> Iterator[Any]:
        yield "BayesianRidge; the true density", error(BayesianRidge()), f"{truth:.3f}"
        for solver in ("auto", "ivon"):
            model = BLRRegressor(hidden_layer_sizes=50, solver=solver, random_state=0)
            density = cross_val_score(model, *pure, cv=folds, scoring=log_density_scorer).mean()
            yield solver, error(model), f"{density:.3f}"

    truth = -0.5 * np.mean(np.log(2 * np.pi) + pure[1] ** 2)
    table(["10 folds", "diabetes, RMSE", "pure noise, log-likelihood"], rows())


def classification(data: Path | None) -> None:
    def problems() -> Iterator[Any]:
        for name, load in (("breast cancer", load_breast_cancer), ("digits", load_digits)):
            X, y = load(return_X_y=True, as_frame=True)
            yield name, X, y, list(StratifiedKFold(5, shuffle=True, random_state=0).split(X, y))
        for name, n_train in TRAINING_ROWS.items() if data else ():
            X, y = read_table(data / "classification" / f"{name}.csv.gz")
            yield name, X, y, [np.split(np.arange(len(y)), [n_train])]

    def rows() -> Iterator[Any]:
        models = (
            BLRClassifier(hidden_layer_sizes=100, random_state=0),
            MLPClassifier((100,), random_state=0),
        )
        for name, X, y, folds in problems():
            cells = []
            for model in models:
                start, pipeline = time.perf_counter(), make_pipeline(preprocessing(), model)
                loss = -cross_val_score(pipeline, X, y, cv=folds, scoring="neg_log_loss").mean()
                cells += [f"{loss:.3f}", (time.perf_counter() - start) / len(folds)]
            yield name, *cells

    table(["log loss, 100 units", "ours", "s", "MLPClassifier", "s"], rows())


def solvers(_: Path | None) -> None:
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, random_state=0, stratify=y)

    def rows() -> Iterator[Any]:
        for solver in SOLVERS:
            cells = []
            for sizes in ((), 100):
                model = BLRClassifier(hidden_layer_sizes=sizes, solver=solver, random_state=0)
                loss = log_loss(y_test, model.fit(X, y).predict_proba(X_test))
                cells += [f"{model.score(X_test, y_test):.3f}", f"{loss:.3f}"]
            yield solver, *cells

    table(["digits", "linear: accuracy", "log loss", "100 units: accuracy", "log loss"], rows())


def defaults(_: Path | None) -> None:
    """Five folds, fitted and scored. Times are those of the seed with the worst ratio."""

    def measured(X: Any, y: Any, seed: int) -> list[float]:
        folds, losses = StratifiedKFold(5, shuffle=True, random_state=seed), []

        def score(model: Any) -> None:
            pipeline = make_pipeline(StandardScaler(), model.set_params(random_state=seed))
            losses.append(-cross_val_score(pipeline, X, y, cv=folds, scoring="neg_log_loss").mean())

        models = BLRClassifier(hidden_layer_sizes=100), MLPClassifier((100,))
        ours, peer = seconds(*(partial(score, model) for model in models), repeats=1)
        return [ours / 5, peer / 5, ours / peer, *losses]

    def rows() -> Iterator[Any]:
        for name, load in (("breast cancer", load_breast_cancer), ("digits", load_digits)):
            results = np.array([measured(*load(return_X_y=True), seed) for seed in SEEDS])
            yield name, *results[results[:, 2].argmax(), :3], *results[:, 3:].mean(axis=0)

    header = ["100 units", "ours, s", "MLPClassifier, s", "ratio"]
    table([*header, "our log loss", "its log loss"], rows())


def epoch_times(data: Path, dtype: str, activation: str, seed: int) -> list[float]:
    """Milliseconds for MLPClassifier, and then Adam's and IVON's with their shares of those."""
    X, y = (part[:16_000] for part in read_table(data / "classification" / "letter.csv.gz"))
    options = {"hidden_layer_sizes": (128, 128), "batch_size": 200, "max_iter": 20}
    options |= {"activation": activation, "random_state": seed}
    models = [BLRClassifier(solver=name, **options) for name in ("adam", "ivon")]
    models.append(MLPClassifier(n_iter_no_change=1000, **options))
    fits = (partial(model.fit, scale(X).astype(dtype), y) for model in models)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        adam, ivon, peer = (1000 * total / 20 for total in seconds(*fits, repeats=3))
    return [peer, adam, adam / peer, ivon, ivon / peer]


def epochs(data: Path | None) -> None:
    if data is None:
        return print(NO_DATA)
    rows = ([f"relu, seed {seed}", *epoch_times(data, "float64", "relu", seed)] for seed in SEEDS)
    table(EPOCH_HEADER, rows)


def speed(data: Path | None) -> None:
    if data is None:
        return print(NO_DATA)
    X, y = uci_table(data, "concrete")
    kernel = 1.0 * RBF(np.ones(X.shape[1])) + WhiteKernel()
    models = (
        BLRRegressor(hidden_layer_sizes=50, random_state=0),
        make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True)),
    )
    ours, peer = seconds(*(partial(model.fit, X, y) for model in models), repeats=3)
    table(["fit, s", "ours", "GaussianProcessRegressor"], [("concrete", ours, peer)])


def memory(_: Path | None) -> None:
    X, y = make_friedman1(200_000, noise=1, random_state=0)

    def rows() -> Iterator[Any]:
        for solver in ("gauss_newton", "ivon"):
            model = BLRRegressor(hidden_layer_sizes=50, solver=solver, max_iter=4, random_state=0)
            fits = (partial(model.fit, X[:n], y[:n]) for n in (20_000, 200_000))
            yield solver, *(peak_bytes(fit) / 1e6 for fit in fits)

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        table(["601 weights, peak MB", "20,000 rows", "200,000 rows"], rows())


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn[.]")  # The peers' iteration limits.
    parts = (uci, noise, classification, solvers, defaults, epochs, speed, memory)
    run_parts(__doc__, {part.__name__: part for part in parts})
