"""Time and memory on counts, quantiles, sparse and wide tables, and streams, beside peers."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import peak_bytes, run_parts, seconds, table, tall_table, worst_of_seeds
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import (
    BayesianRidge,
    LogisticRegression,
    PoissonRegressor,
)
from sklearn.metrics import log_loss

from sklearn_blr import BLRClassifier, BLRRegressor, leave_one_out
from sklearn_blr.likelihoods import Quantile


def counts(n_rows: int, n_features: int, correlation: float, seed: int = 0) -> tuple[Any, Any]:
    X, _, signal = tall_table(n_rows, n_features, correlation, seed=seed)
    weights = np.linalg.lstsq(X[:5000], signal[:5000])[0]
    return X, np.random.default_rng(1).poisson(np.exp(0.5 + X @ weights / 4))


def poisson(_: Path | None) -> None:
    from glum import GeneralizedLinearRegressor

    def row(correlation: float, seed: int) -> tuple[float, ...]:
        X, y = counts(400_000, 100, correlation, seed)
        alpha = 1 / len(y)
        models = (
            BLRRegressor("poisson"),
            PoissonRegressor(alpha=alpha, solver="newton-cholesky"),
            PoissonRegressor(alpha=alpha, max_iter=1000),
            GeneralizedLinearRegressor(family="poisson", alpha=alpha),
        )
        times = seconds(*(partial(model.fit, X, y) for model in models), repeats=3)
        return correlation, *times, times[0] / min(times[1:])

    rows = (worst_of_seeds(partial(row, correlation)) for correlation in (0.9, 0.0))
    table(("Correlation", "Ours, s", "newton-cholesky", "lbfgs", "glum", "Ratio"), rows)


def quantile(_: Path | None) -> None:
    import statsmodels.api as sm

    X, _labels, y = tall_table(30_000, 10, 0.5)
    rows = []
    for level in (0.5, 0.9):
        ours, peer = BLRRegressor(Quantile(level)), sm.QuantReg(y, sm.add_constant(X))
        times = seconds(partial(ours.fit, X, y), partial(peer.fit, level))
        result = peer.fit(level)
        gap = np.abs((ours.coef_ - result.params[1:]) / result.bse[1:]).max()
        rows.append((level, *times, times[0] / times[1], gap))
    table(("Quantile", "Ours, s", "QuantReg", "Ratio", "Largest gap, standard errors"), rows)


def sparse_table(is_skewed: bool, n_rows: int = 220_000, n_features: int = 100_000) -> Any:
    """20 ones a row, in columns that are equally common or follow Zipf's law."""
    rng = np.random.default_rng(0)
    shares = 1 / (np.arange(n_features) + 10.0) ** is_skewed
    columns = rng.choice(n_features, 20 * n_rows, p=shares / shares.sum()).astype(np.int32)
    starts = np.arange(0, columns.size + 1, 20, dtype=np.int32)
    X = sparse.csr_array((np.ones(columns.size), columns, starts), (n_rows, n_features))
    X.sum_duplicates()
    X.data[:] = 1
    return X, (rng.random(n_rows) < expit(X @ rng.normal(0, 0.4, n_features))).astype(int)


def sparse_binary(_: Path | None) -> None:
    rows = []
    for is_skewed in (True, False):
        X, y = sparse_table(is_skewed)
        (X, X_test), (y, y_test) = (X[:200_000], X[200_000:]), np.split(y, [200_000])
        # At its default tolerance, 1e-4, lbfgs stops well short of its optimum on so many rows.
        models = (
            BLRClassifier(),
            LogisticRegression(tol=1e-6, max_iter=10_000),
            LogisticRegression(max_iter=10_000),
        )
        times = seconds(*(partial(model.fit, X, y) for model in models), repeats=1)
        losses = [log_loss(y_test, model.predict_proba(X_test)) for model in models[:2]]
        size = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
        memory = peak_bytes(partial(models[0].fit, X, y)) / size
        columns = "Zipf" if is_skewed else "uniform"
        rows.append((columns, *times, times[0] / times[1], *losses, memory))
    header = ("Columns", "Ours, s", "lbfgs, tol 1e-6", "lbfgs, tol 1e-4", "Ratio to the first")
    table((*header, "Our log loss", "Its log loss", "Peak memory / X"), rows)


def wide(_: Path | None) -> None:
    rng = np.random.default_rng(0)
    rows = []
    for n_features in (10_000, 50_000):
        X = rng.standard_normal((500, n_features))
        y = X @ rng.standard_normal(n_features) / np.sqrt(n_features) + rng.standard_normal(500)
        fit = partial(BLRRegressor().fit, X, y)
        # BayesianRidge forms a features x features matrix: 20 GB at 50,000. Its thin SVD alone is
        # a lower bound on its time.
        peers = [partial(np.linalg.svd, X, full_matrices=False)]
        peers += [partial(BayesianRidge().fit, X, y)] * (n_features < 20_000)
        ours, svd, *whole = seconds(fit, *peers, repeats=1)
        rows.append((n_features, ours, *(whole or ["too large"]), svd, peak_bytes(fit) / X.nbytes))
    table(("Features", "Ours, s", "BayesianRidge", "Thin SVD of X", "Peak memory / X"), rows)


def left_out(_: Path | None) -> None:
    rows = []
    for n_rows, n_features in ((2000, 20), (400_000, 100)):
        X, labels, real = tall_table(n_rows, n_features, 0.5)
        cases = {
            "gaussian": (BLRRegressor(), real),
            "logistic": (BLRClassifier(), labels),
            "poisson": (BLRRegressor("poisson"), counts(n_rows, n_features, 0.5)[1]),
        }
        for name, (model, y) in cases.items():
            fit, scores = seconds(partial(model.fit, X, y), partial(leave_one_out, model, X, y))
            rows.append((f"{n_rows:,} x {n_features}", name, fit, scores, scores / fit))
    table(("Table", "Likelihood", "fit, s", "leave_one_out, s", "Ratio"), rows)


if __name__ == "__main__":
    parts = (poisson, quantile, sparse_binary, wide, left_out)
    run_parts(__doc__, {part.__name__: part for part in parts})
