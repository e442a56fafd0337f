"""Find the separate modes of a Student-t regression whose rows follow more than one line.

Between the lines a single Gaussian sees no hint of them. So EM for a mixture of regressions
proposes starts, on the host, and the rule fits all rows from each.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.sparse import dense
from sklearn_blr.inference.fit import fit
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.result import Fitted

_MAX_WIDTH, _MAX_ROWS = 64, 1000
_SAME_MODE = 3.0  # standard deviations between two means


def separate_modes(
    problem: Problem, settings: Settings, single: Fitted, most: int
) -> tuple[list[Fitted], Array] | None:
    """Two or more modes, and the share of the rows that follows each, or None."""
    if not problem.traits.multimodal or problem.shrunk.size > _MAX_WIDTH:
        return None
    rng, rows = np.random.RandomState(0), problem.rows_in_memory
    weight = to_host(rows.batch(slice(None)).weight)
    chosen = rng.permutation(np.flatnonzero(weight))[:_MAX_ROWS]
    sample = rows.take(chosen).mapped(to_host)
    X = dense(problem.scaling.design.rows(sample.X))
    if (best := problem.likelihood.separate_modes(X, sample.y, weight[chosen], most)) is None:
        return None

    held = replace(problem, likelihood=problem.likelihood.fixed_at(best.values))
    blank = replace(
        single,
        family="point",
        prior_precisions=problem.fixed + problem.shrunk,
        prior_strengths={"layer_1": 1.0},
        prior_center=None,
    )
    modes, shares = list[Fitted](), list[float]()
    for index in np.argsort(-best.shares):
        mode = fit(held, settings, replace(blank, mean=best.means[index]))
        distances = [_distance(mode, known) for known in modes]
        if min(distances, default=math.inf) > _SAME_MODE:
            modes, shares = [*modes, mode], [*shares, best.shares[index]]
        else:
            shares[int(np.argmin(distances))] += best.shares[index]
    return (modes, np.array(shares)) if len(modes) > 1 else None


def _distance(first: Fitted, second: Fitted) -> float:
    return float(np.linalg.norm(first.q.covariance.whiten_shift(first.mean - second.mean)))
