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
from sklearn_blr.families.fitted import PointMass
from sklearn_blr.inference.fit import fit
from sklearn_blr.inference.problem import Problem
from sklearn_blr.priors.features import SHARED_SCALE
from sklearn_blr.result import Component, PriorValues

_MAX_WIDTH, _MAX_ROWS = 64, 1000
_SAME_MODE = 3.0  # standard deviations between two means


def separate_modes(
    problem: Problem, single: Component, most: int
) -> tuple[list[Component], Array] | None:
    """Two or more modes, and the share of the rows that follows each, or None."""
    if not problem.traits.multimodal or problem.prior.width > _MAX_WIDTH:
        return None
    rng, rows = np.random.RandomState(0), problem.rows_in_memory
    weight = to_host(rows.batch(slice(None)).weight)
    chosen = rng.permutation(np.flatnonzero(weight))[:_MAX_ROWS]
    sample = rows.take(chosen).mapped(to_host)
    X = dense(problem.scaling.design.rows(sample.X))
    if (best := problem.likelihood.separate_modes(X, sample.y, weight[chosen], most)) is None:
        return None

    fixed = problem.fixed_at(best.values)
    blank = replace(
        single,
        prior=PriorValues(
            problem.prior.precisions_at(1.0), {SHARED_SCALE: 1.0}, single.prior.reported
        ),
    )
    modes, shares = list[Component](), list[float]()
    for index in np.argsort(-best.shares):
        mode = fit(fixed, problem.result(replace(blank, q=PointMass(best.means[index])))).only
        distances = [_distance(mode, known) for known in modes]
        if min(distances, default=math.inf) > _SAME_MODE:
            modes, shares = [*modes, mode], [*shares, best.shares[index]]
        else:
            shares[int(np.argmin(distances))] += best.shares[index]
    return (modes, np.array(shares)) if len(modes) > 1 else None


def _distance(first: Component, second: Component) -> float:
    return float(
        np.linalg.norm(first.gaussian.covariance.whiten_shift(first.q.mean - second.q.mean))
    )
