"""EM for a mixture of linear regressions with Student-t noise, on the host.

Where the rows follow more than one line, a Student-t regression has a mode at each. A single
Gaussian between them sees no hint of either, so this proposes the starts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.backend.special import log_sum_exp

_MAX_LINES = 4  # More would need more random starts than is worth the time.
_ROWS_PER_WEIGHT = 4  # Each line needs this many rows for each weight, or it fits them by chance.
_N_STARTS, _N_STEPS = 16, 30  # The result only starts a fit, so it need not converge.
_LEAST_SHARE = 0.1  # Fewer rows are outliers, which the likelihood is there to ignore.


class Modes(NamedTuple):
    """Starts for a linear model's separate modes, and the hyperparameters to fix for all."""

    means: Array  # (modes, weights)
    shares: Array  # of the rows that follow each
    values: dict[str, float]


class Lines(NamedTuple):
    means: Array
    shares: Array
    scale: float
    score: float  # the log-likelihood, less Schwarz's penalty


def best_lines(
    X: Array, y: Array, weight: Array, most: int, df: float, scale: float | None
) -> Lines | None:
    """Return the best mixture of up to `most` lines, or None if that is a single line."""
    X, y, weight = _distinct(X, y, weight)
    counts = range(1, min(most, _MAX_LINES, y.size // (_ROWS_PER_WEIGHT * X.shape[1])) + 1)
    rng = np.random.RandomState(0)
    found = [_lines(X, y, weight, count, df, scale, rng) for count in counts]
    best = max(found, key=lambda lines: lines.score, default=None)
    return None if best is None or best.shares.size < 2 else best


def _distinct(X: Array, y: Array, weight: Array) -> tuple[Array, Array, Array]:
    """Sorted, with copies merged, so that neither order nor repeats change EM's random starts."""
    rows, index = np.unique(np.column_stack([y, X]), axis=0, return_inverse=True)
    return rows[:, 1:], rows[:, 0], np.bincount(index.ravel(), weight)


def _lines(
    X: Array,
    y: Array,
    weight: Array,
    count: int,
    df: float,
    fixed_scale: float | None,
    rng: np.random.RandomState,
) -> Lines:
    """The best of several runs of EM, side by side: arrays are ``(starts, lines, ...)``."""
    (n_rows, width), total = X.shape, weight.sum()
    irls_weights = 1.0 * (rng.random((_N_STARTS, count, n_rows)).argsort(axis=2) <= width)
    shares = np.full((_N_STARTS, count, 1), 1 / count)
    variance = np.full((_N_STARTS, 1, 1), 0.1 if fixed_scale is None else fixed_scale**2)
    for _ in range(_N_STEPS):
        weighted = irls_weights[..., None, :] * X.T
        grams = weighted @ X + 1e-9 * np.eye(width)
        means = np.linalg.solve(grams, (weighted @ y)[..., None])[..., 0]
        squares = (means @ X.T - y) ** 2
        logs = (
            np.log(shares) - np.log(variance) / 2 - (df + 1) / 2 * np.log1p(squares / variance / df)
        )
        evidence = log_sum_exp(logs, axis=1)
        members = weight * np.exp(logs - evidence)
        irls_weights = members * (df + 1) / (df + squares / variance)
        shares = (members.sum(axis=2, keepdims=True) + 1e-12) / total
        if fixed_scale is None:
            variance = np.sum(irls_weights * squares, axis=(1, 2), keepdims=True) / total + 1e-12
    scores = evidence[:, 0] @ weight - count * (width + 1) / 2 * math.log(max(total, 2))
    scores = np.where(shares.min(axis=(1, 2)) >= _LEAST_SHARE, scores, -np.inf)
    best = int(np.argmax(scores))
    return Lines(means[best], shares[best, :, 0], math.sqrt(variance[best, 0, 0]), scores[best])
