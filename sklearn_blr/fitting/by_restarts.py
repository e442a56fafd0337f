"""Find the separate modes of a Student-t regression whose rows follow more than one line.

Between the lines a single Gaussian sees no hint of them. So EM for a mixture of regressions
proposes starts, on the host, and the rule fits all rows from each.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.sparse import dense
from sklearn_blr.backend.special import log_sum_exp
from sklearn_blr.fitting import driver
from sklearn_blr.fitting.fitted import Fitted
from sklearn_blr.fitting.problem import Problem
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.likelihoods.student_t import LEAST_DF, StudentTLoss

_MAX_WIDTH, _MAX_ROWS, _MAX_LINES = 64, 1000, 4
_N_STARTS, _N_STEPS = 16, 30
_LEAST_SHARE = 0.1  # Fewer rows are outliers, which the likelihood is there to ignore.
_SAME_MODE = 3.0  # standard deviations between two means


class _Lines(NamedTuple):
    means: Array
    shares: Array
    scale: float
    score: float  # the log-likelihood, less Schwarz's penalty


def separate_modes(
    problem: Problem, settings: Settings, single: Fitted, most: int
) -> tuple[list[Fitted], Array] | None:
    """Two or more modes, and the share of the rows that follows each, or None."""
    loss, width = problem.loss, problem.shrunk.size
    if not isinstance(loss, StudentTLoss) or width > _MAX_WIDTH:
        return None
    rng, rows = np.random.RandomState(0), problem.rows_in_memory
    weight = to_host(rows.batch(slice(None)).weight)
    chosen = rng.permutation(np.flatnonzero(weight))[:_MAX_ROWS]
    sample = rows.take(chosen).mapped(to_host)
    X, y, weight = _distinct(dense(problem.scaling.design.rows(sample.X)), sample.y, weight[chosen])
    df = LEAST_DF if "df" in loss.unknown else loss.df
    scale = None if "scale" in loss.unknown else loss.scale / loss.unit
    counts = range(1, min(most, _MAX_LINES, y.size // (4 * width)) + 1)
    rng = np.random.RandomState(0)  # The starts must not depend on how many rows were shuffled.
    found = [_lines(X, y, weight, count, df, scale, rng) for count in counts]
    best = max(found, key=lambda lines: lines.score, default=None)
    if best is None or best.shares.size < 2:
        return None

    held = replace(problem, loss=replace(loss, df=df, scale=best.scale * loss.unit, unknown=()))
    blank = replace(
        single,
        family="point",
        prior_precisions=problem.fixed + problem.shrunk,
        prior_strengths={"layer_1": 1.0},
        prior_center=None,
    )
    modes, shares = list[Fitted](), list[float]()
    for index in np.argsort(-best.shares):
        mode = driver.fit(held, settings, replace(blank, mean=best.means[index]))
        distances = [_distance(mode, known) for known in modes]
        if min(distances, default=math.inf) > _SAME_MODE:
            modes, shares = [*modes, mode], [*shares, best.shares[index]]
        else:
            shares[int(np.argmin(distances))] += best.shares[index]
    return (modes, np.array(shares)) if len(modes) > 1 else None


def _distinct(X: Array, y: Array, weight: Array) -> tuple[Array, Array, Array]:
    """Sorted, with copies merged, so that neither order nor repeats change EM's random starts."""
    rows, index = np.unique(np.column_stack([y, X]), axis=0, return_inverse=True)
    return rows[:, 1:], rows[:, 0], np.bincount(index.ravel(), weight)


def _distance(first: Fitted, second: Fitted) -> float:
    return float(np.linalg.norm(first.q.covariance.whiten_shift(first.mean - second.mean)))


def _lines(
    X: Array,
    y: Array,
    weight: Array,
    count: int,
    df: float,
    fixed_scale: float | None,
    rng: np.random.RandomState,
) -> _Lines:
    """The best of several runs of EM, side by side: arrays are ``(starts, lines, ...)``."""
    (n_rows, width), total = X.shape, weight.sum()
    pulls = 1.0 * (rng.random((_N_STARTS, count, n_rows)).argsort(axis=2) <= width)
    shares = np.full((_N_STARTS, count, 1), 1 / count)
    variance = np.full((_N_STARTS, 1, 1), 0.1 if fixed_scale is None else fixed_scale**2)
    for _ in range(_N_STEPS):
        weighted = pulls[..., None, :] * X.T
        grams = weighted @ X + 1e-9 * np.eye(width)
        means = np.linalg.solve(grams, (weighted @ y)[..., None])[..., 0]
        squares = (means @ X.T - y) ** 2
        logs = (
            np.log(shares) - np.log(variance) / 2 - (df + 1) / 2 * np.log1p(squares / variance / df)
        )
        evidence = log_sum_exp(logs, axis=1)
        members = weight * np.exp(logs - evidence)
        pulls = members * (df + 1) / (df + squares / variance)
        shares = (members.sum(axis=2, keepdims=True) + 1e-12) / total
        if fixed_scale is None:
            variance = np.sum(pulls * squares, axis=(1, 2), keepdims=True) / total + 1e-12
    scores = evidence[:, 0] @ weight - count * (width + 1) / 2 * math.log(max(total, 2))
    scores = np.where(shares.min(axis=(1, 2)) >= _LEAST_SHARE, scores, -np.inf)
    best = int(np.argmax(scores))
    return _Lines(means[best], shares[best, :, 0], math.sqrt(variance[best, 0, 0]), scores[best])
