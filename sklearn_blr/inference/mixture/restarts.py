"""Find the separate modes of a regression whose rows follow more than one line.

A `multimodal` likelihood, such as Student's t, has a mode near each line. A single Gaussian finds
at most one of them. So the likelihood proposes starting points, by EM for a mixture of regressions
on a sample of the rows. The rule then fits all rows from each starting point.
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

# These two limits keep EM cheap beside the fit itself.
_MAX_WIDTH = 64  # weights. A wider model is not searched for modes.
_MAX_ROWS = 1000  # in the sample
# Two fits found the same mode if their means are within this many standard deviations. Closer
# Gaussians overlap too much to be weighted as separate modes.
_SAME_MODE = 3.0


def separate_modes(
    problem: Problem, single: Component, max_modes: int
) -> tuple[list[Component], Array] | None:
    """Return two or more modes and the share of the rows that follows each, or else None."""
    if not problem.traits.multimodal or problem.prior.width > _MAX_WIDTH:
        return None
    rng = np.random.RandomState(0)
    rows = problem.rows_in_memory
    weight = to_host(rows.batch(slice(None)).weight)
    chosen = rng.permutation(np.flatnonzero(weight))[:_MAX_ROWS]
    sample = rows.take(chosen).mapped(to_host)
    X = dense(problem.scaling.design.rows(sample.X))
    if (
        proposal := problem.likelihood.separate_modes(X, sample.y, weight[chosen], max_modes)
    ) is None:
        return None

    fixed = problem.fixed_at(proposal.values)
    template = replace(
        single,
        prior=PriorValues(
            problem.prior.precisions_at(1.0), {SHARED_SCALE: 1.0}, single.prior.reported
        ),
    )
    modes, shares = list[Component](), list[float]()
    for index in np.argsort(-proposal.shares):
        mode = fit(
            fixed, problem.result(replace(template, q=PointMass(proposal.means[index])))
        ).mode
        distances = [_distance(mode, known) for known in modes]
        if min(distances, default=math.inf) > _SAME_MODE:
            modes.append(mode)
            shares.append(proposal.shares[index])
        else:
            shares[int(np.argmin(distances))] += proposal.shares[index]
    return (modes, np.array(shares)) if len(modes) > 1 else None


def _distance(first: Component, second: Component) -> float:
    """Return the Mahalanobis distance between two means, under the first component's covariance."""
    return float(
        np.linalg.norm(first.gaussian.covariance.whiten_shift(first.q.mean - second.q.mean))
    )
