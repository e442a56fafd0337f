"""Run the rule, and again from a far weaker prior if that promises more evidence.

A learnt prior strength can have two optima. When the signal lies in a direction that the rows
determine poorly, such as the difference of two similar columns, a prior of ordinary strength hides
it, and the rule settles on calling it noise.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from sklearn_blr.backend import namespace
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.inference.solution import Task
from sklearn_blr.solvers.full_batch import Result, SolverOptions, descend
from sklearn_blr.solvers.objective import Objective, Strengths

_WEAKENINGS = np.logspace(-1, -12, 23)
_WORTHWHILE_NATS = 2.0
_DISTINCT_NATS = 0.1  # A smaller gain is the same optimum, reached again.
# Unless some weight keeps this share of its prior variance, the prior hides no direction.
_HIDDEN_SHARE = 0.15


def run_to_best_optimum(
    task: Task, objective: Objective, q: Gaussian, plan: SolverOptions, first: Strengths | None
) -> Result:
    def run_from(q: Gaussian, first: Strengths | None) -> Result:
        return descend(objective, q, plan, first, rng=task.settings.rng, report=task.report)

    result = run_from(q, first)
    point = result.point
    if not (result.converged and task.problem.learns_prior):
        return result
    if (weakening := _promising_weakening(objective, result, plan.tolerance)) is None:
        return result
    strengths = point.strengths._replace(prior=point.strengths.prior * weakening)
    with suppress(InvalidCandidate):
        second = run_from(objective.aim(point, strengths).move.take(point.q, 1.0), None)
        gain = _free_energy(objective, result) - _free_energy(objective, second)
        if second.converged and gain > _DISTINCT_NATS:
            return second
    return result


def _free_energy(objective: Objective, result: Result) -> float:
    """Up to a constant. For the delta method it is Laplace's approximation."""
    return result.value - result.q.entropy() if objective.at_mean else result.value


def _promising_weakening(objective: Objective, result: Result, tolerance: float) -> float | None:
    """The best factor on the prior's strength, with the data's site held, if it gains enough."""
    q, strength = result.q, result.strengths.prior
    xp, precisions = namespace(q.mean), strength * objective.prior.shrunk
    if float(xp.max(precisions * q.variance)) < _HIDDEN_SHARE:
        return None
    prior_shares, means = q.covariance.spectrum(xp.sqrt(precisions), q.mean)
    prior_shares = np.clip(prior_shares, 0, 1)
    # Where the data say nothing, what is left of the fit's own error would pass for a signal.
    means = np.maximum(np.abs(means) - tolerance * np.sqrt(prior_shares), 0)

    def loss(factor: float) -> float:
        precision_ratio = 1 + (factor - 1) * prior_shares
        change = np.sum(np.log(precision_ratio) + (factor - 1) * means**2 / precision_ratio) / 2
        return float(change) + objective.prior.strength.loss(strength * factor, 0.0)

    best = float(min(_WEAKENINGS, key=loss))
    return best if loss(best) < loss(1.0) - _WORTHWHILE_NATS else None
