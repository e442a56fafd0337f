"""Run the rule, and again from a far weaker prior if that promises more evidence.

A learnt prior strength can have two optima. When the signal lies in a direction that the rows
determine poorly, such as the difference of two similar columns, a prior of ordinary strength hides
it, and the rule settles on calling it noise.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from sklearn_blr.backend import namespace
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.solvers.full_batch import Run, solve
from sklearn_blr.solvers.objective import Objective
from sklearn_blr.solvers.options import SolverOptions

_WEAKENINGS = np.logspace(-1, -12, 23)
_WORTHWHILE_NATS = 2.0
_DISTINCT_NATS = 0.1  # A smaller gain is the same optimum, reached again.
# Unless some weight keeps this share of its prior variance, the prior hides no direction.
_HIDDEN_SHARE = 0.15


def try_weaker_prior(objective: Objective, run: Run, options: SolverOptions) -> Run:
    """Return this run, or a better one from a far weaker prior if that promises more evidence."""
    if not (run.converged and objective.prior_scale.is_learnt):
        return run
    if (weakening := _promising_weakening(objective, run, options.tolerance)) is None:
        return run
    last = run.evaluation
    scales = last.scales._replace(prior=last.scales.prior * weakening)
    with suppress(InvalidCandidate):
        q = objective.direction(last, scales).update.take(last.q, 1.0)
        second = solve(objective, q, options)
        gain = _free_energy(objective, run) - _free_energy(objective, second)
        if second.converged and gain > _DISTINCT_NATS:
            return second
    return run


def _free_energy(objective: Objective, run: Run) -> float:
    """Up to a constant. For the delta method it is Laplace's approximation."""
    return run.value - run.q.entropy() if objective.at_mean else run.value


def _promising_weakening(objective: Objective, run: Run, tolerance: float) -> float | None:
    """The best factor on the prior's strength, with the data's site held, if it gains enough."""
    q, scale = run.q, run.scales.prior
    xp, precisions = namespace(q.mean), scale * objective.prior.scaled_base
    if float(xp.max(precisions * q.variance)) < _HIDDEN_SHARE:
        return None
    prior_shares, means = q.covariance.spectrum(xp.sqrt(precisions), q.mean)
    prior_shares = np.clip(prior_shares, 0, 1)
    # Where the data say nothing, what is left of the fit's own error would pass for a signal.
    means = np.maximum(np.abs(means) - tolerance * np.sqrt(prior_shares), 0)

    def loss(factor: float) -> float:
        precision_ratio = 1 + (factor - 1) * prior_shares
        change = np.sum(np.log(precision_ratio) + (factor - 1) * means**2 / precision_ratio) / 2
        return float(change) + objective.prior_scale.loss(scale * factor, 0.0)

    best = float(min(_WEAKENINGS, key=loss))
    return best if loss(best) < loss(1.0) - _WORTHWHILE_NATS else None
