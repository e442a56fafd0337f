"""Held-out log loss, interval coverage, and certified and reference answers."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import NO_DATA, binary_tables, logistic_cv, preprocessing, read_table, run_parts, table
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline

from sklearn_blr import BLRClassifier, BLRRegressor, summary
from sklearn_blr.metrics import interval_coverage

FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)


def held_out(model: Any, X: Any, y: Any, folds: Any = FOLDS) -> float:
    return -cross_val_score(
        model, X, y, cv=folds, scoring="neg_log_loss", error_score="raise"
    ).mean()


def binary(data: Path | None) -> None:
    def rows() -> Iterator[Any]:
        tables = {name: (*pair, FOLDS) for name, pair in binary_tables().items()}
        if data:
            X, y = read_table(data / "classification" / "adult.csv.gz")
            tables["adult"] = X, y, [(np.arange(32_561), np.arange(32_561, len(y)))]
        for name, (X, y, folds) in tables.items():
            ours, peer = (
                held_out(make_pipeline(preprocessing(), model), X, y, folds)
                for model in (BLRClassifier(), logistic_cv())
            )
            yield name, f"{ours:.4f}", f"{peer:.4f}", f"{ours - peer:+.4f}"

    table(["held-out log loss", "ours", "LogisticRegressionCV", "difference"], rows())


def coverage(_: Path | None) -> None:
    """Weights and features are standard normal. Each cell averages 400 data sets."""

    def cell(n_rows: int, n_features: int, noise: float) -> str:
        rng, shares = np.random.default_rng(0), []
        for _ in range(400):
            X = rng.standard_normal((n_rows + 100, n_features))
            y = X @ rng.standard_normal(n_features) + noise * rng.standard_normal(len(X))
            train, (X_test, y_test) = (X[:n_rows], y[:n_rows]), (X[n_rows:], y[n_rows:])
            ours = interval_coverage(y_test, BLRRegressor().fit(*train).predict_dist(X_test), 0.9)
            mean, std = BayesianRidge().fit(*train).predict(X_test, return_std=True)
            shares.append((ours, np.mean(np.abs(y_test - mean) < 1.6449 * std)))
        return "{:.1%} ({:.1%})".format(*np.mean(shares, axis=0))

    noises, shapes = (0.1, 1.0, 3.0), ((8, 3), (20, 10), (30, 60), (200, 10))
    header = ["90% intervals (BayesianRidge)", *(f"noise sd {noise}" for noise in noises)]
    table(header, ((f"{n} x {d}", *(cell(n, d, s) for s in noises)) for n, d in shapes))


def posteriordb(data: Path | None) -> None:
    if data is None:
        return print(NO_DATA)

    def rows() -> Iterator[Any]:
        for path in sorted((data / "posteriordb").glob("*.reference.json")):
            name, reference = path.name.split(".")[0], json.loads(path.read_text())
            if not name.startswith(("earnings", "kidiq", "mesquite", "nes")):
                continue  # The others' priors on the weights are not flat.
            X, y = read_table(path.with_name(f"{name}.csv.gz"))
            ours = summary(BLRRegressor(prior_precision=0).fit(X, y))
            order = [reference["parameters"].index(feature) for feature in ours["feature"]]
            mean, std = (np.array(reference[key])[order] for key in ("mean", "sd"))
            yield (
                name,
                np.abs((ours["mean"] - mean) / std).max(),
                np.abs(ours["std"] / std - 1).max(),
            )

    table(["largest error", "mean, in sds", "sd, relative"], rows())


def nist(data: Path | None) -> None:
    if data is None:
        return print(NO_DATA)

    def rows() -> Iterator[Any]:
        for path in sorted((data / "nist").glob("*.json")):
            case = json.loads(path.read_text())
            X, powers = np.array(case["x"], dtype=float), case.get("powers") or [0]
            if X.shape[1] == 1:
                X = X ** np.array([power for power in powers if power])
            model = BLRRegressor(prior_precision=0, fit_intercept=0 in powers)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                model.fit(X, case["y"])
            ours = np.append(model.intercept_, model.coef_)[0 not in powers :]
            error = np.abs(ours / np.array(case["coef"], dtype=float) - 1).max()
            yield path.stem, f"{-np.log10(max(error, 1e-15)):.1f}", "yes" if caught else "no"

    table(["set", "correct digits", "warned"], rows())


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn[.]")  # The peers' iteration limits.
    parts = (binary, coverage, posteriordb, nist)
    run_parts(__doc__, {part.__name__: part for part in parts})
