"""EM for a mixture of linear regressions with Student-t noise, in NumPy.

If the rows follow several lines, the posterior of a Student-t regression has a mode at each. A
Gaussian that starts between them cannot find them, so this module proposes starts near each. It
does not use the Bayesian learning rule.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.backend.special import log_sum_exp

# The most regression lines in a mixture. More would need more random starts than is worth the time.
_MAX_LINES = 4
# Each line needs this many rows for each weight. With fewer, it could fit them by chance.
_ROWS_PER_WEIGHT = 4
# Random starts for each number of lines. More would miss fewer modes, at a proportional cost.
_N_STARTS = 16
# Steps of EM. The result only starts a fit, so it need not converge.
_N_STEPS = 30
# A line with a smaller share of the rows describes outliers, which the likelihood should ignore.
_LEAST_SHARE = 0.1
# The starting noise variance, as a share of y's. It is small, so that the lines divide the rows.
_INITIAL_VARIANCE = 0.1
# A ridge penalty, in scaled units, that keeps a line with too few rows solvable.
_RIDGE = 1e-9
# Added to the shares and to the variance, so that their logs stay finite.
_TINY = 1e-12


class Modes(NamedTuple):
    """Starts for a linear model's separate modes, and the hyperparameters to fix for all."""

    means: Array  # (modes, weights)
    shares: Array  # (modes,): the share of the rows that each mode explains
    values: dict[str, float]


class Lines(NamedTuple):
    """A fitted mixture of regressions with one noise scale."""

    means: Array  # (lines, weights)
    shares: Array  # (lines,)
    scale: float
    score: float  # the log-likelihood minus the penalty of the Bayesian information criterion


def best_lines(
    X: Array, y: Array, weight: Array, most: int, df: float, scale: float | None
) -> Lines | None:
    """Return the best mixture of up to `most` lines, or None if that is a single line."""
    X, y, weight = _distinct(X, y, weight)
    counts = range(1, min(most, _MAX_LINES, y.size // (_ROWS_PER_WEIGHT * X.shape[1])) + 1)
    rng = np.random.RandomState(0)
    mixtures = [_fit_lines(X, y, weight, count, df, scale, rng) for count in counts]
    best = max(mixtures, key=lambda lines: lines.score, default=None)
    return None if best is None or best.shares.size < 2 else best


def _distinct(X: Array, y: Array, weight: Array) -> tuple[Array, Array, Array]:
    """Return the distinct rows in sorted order, each with the total weight of its copies.

    The random starts then depend neither on the order of the rows nor on how copies are given.
    """
    rows, index = np.unique(np.column_stack([y, X]), axis=0, return_inverse=True)
    return rows[:, 1:], rows[:, 0], np.bincount(index.ravel(), weight)


def _fit_lines(
    X: Array,
    y: Array,
    weight: Array,
    count: int,
    df: float,
    fixed_scale: float | None,
    rng: np.random.RandomState,
) -> Lines:
    """Return the best mixture of `count` lines from several runs of EM.

    The runs are vectorised, so the first two axes of the arrays are the start and the line.
    """
    n_rows, width = X.shape
    total = weight.sum()
    # Each line starts as the least-squares fit of width + 1 random rows.
    irls_weights = 1.0 * (rng.random((_N_STARTS, count, n_rows)).argsort(axis=2) <= width)
    shares = np.full((_N_STARTS, count, 1), 1 / count)
    variance = np.full(
        (_N_STARTS, 1, 1), _INITIAL_VARIANCE if fixed_scale is None else fixed_scale**2
    )
    for _ in range(_N_STEPS):
        weighted = irls_weights[..., None, :] * X.T
        grams = weighted @ X + _RIDGE * np.eye(width)
        means = np.linalg.solve(grams, (weighted @ y)[..., None])[..., 0]
        squares = (means @ X.T - y) ** 2
        log_joint = (
            np.log(shares) - np.log(variance) / 2 - (df + 1) / 2 * np.log1p(squares / variance / df)
        )
        log_density = log_sum_exp(log_joint, axis=1)
        responsibilities = weight * np.exp(log_joint - log_density)
        irls_weights = responsibilities * (df + 1) / (df + squares / variance)
        shares = (responsibilities.sum(axis=2, keepdims=True) + _TINY) / total
        if fixed_scale is None:
            variance = np.sum(irls_weights * squares, axis=(1, 2), keepdims=True) / total + _TINY
    scores = log_density[:, 0] @ weight - count * (width + 1) / 2 * math.log(max(total, 2))
    scores = np.where(shares.min(axis=(1, 2)) >= _LEAST_SHARE, scores, -np.inf)
    best = int(np.argmax(scores))
    return Lines(means[best], shares[best, :, 0], math.sqrt(variance[best, 0, 0]), scores[best])
