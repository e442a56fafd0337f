"""Look for a second optimum of the evidence, at a far weaker prior.

The evidence can have two optima in the prior's scale. This happens when the signal lies in a
direction that the rows determine poorly, such as the difference of two similar columns. A prior of
ordinary scale shrinks that signal away, and the fit then explains it as noise.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sklearn_blr.backend import namespace, read_back
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.solvers.full_batch import Run, solve
from sklearn_blr.solvers.objective import Objective
from sklearn_blr.solvers.options import SolverOptions

# The factors on the prior's precision that are tried: two to a decade, for twelve decades. The rule
# refines the best one, so a coarse grid is enough.
_SCALE_FACTORS = np.logspace(-1, -12, 23)
# The predicted gain in log evidence, in nats, that is worth the cost of a second run.
_WORTHWHILE_NATS = 2.0
# A second run that gains fewer nats than this is taken to have found the same optimum again.
_DISTINCT_NATS = 0.1
# A second run that takes more steps than this, at a rate of 1, has found no optimum.
_MOST_UPDATES = 100
# The search needs an eigendecomposition. It is skipped if every weight's posterior variance is
# below this share of its prior variance, because no direction is then poorly determined.
_HIDDEN_SHARE = 0.15


def try_weaker_prior(objective: Objective, run: Run, options: SolverOptions) -> Run:
    """Return this run, or a better one from a far weaker prior if that promises more evidence."""
    if not (run.converged and objective.prior_scale.is_learnt):
        return run
    if (factor := _promising_factor(objective, run, options.tolerance)) is None:
        return run
    last = run.evaluation
    scales = last.scales._replace(prior=last.scales.prior * factor)
    with suppress(InvalidCandidate):
        q = objective.direction(last, scales).update.take(last.q, 1.0)
        most = min(options.max_updates, math.ceil(_MOST_UPDATES / min(options.rate, 1.0)))
        second = solve(objective, q, replace(options, max_updates=most))
        gain = _free_energy(objective, run) - _free_energy(objective, second)
        if second.converged and gain > _DISTINCT_NATS:
            return second
    return run


def _free_energy(objective: Objective, run: Run) -> float:
    """Return the run's free energy up to a constant, by Laplace's approximation if `at_mean`."""
    return run.value - run.q.entropy() if objective.at_mean else run.value


def _promising_factor(objective: Objective, run: Run, tolerance: float) -> float | None:
    """Return the best factor on the prior's precision, or None if it would gain too little.

    The gain in log evidence is predicted with the data site fixed, so no rows are read.
    """
    q, scale = run.q, run.scales.prior
    xp = namespace(q.mean)
    precisions = scale * objective.prior_beside(q).scaled_base
    if float(xp.max(precisions * q.variance)) < _HIDDEN_SHARE:
        return None
    # The data's share of such a direction can be below the error of q's precision. So the
    # precision is rebuilt as exactly the prior's plus the site's.
    target = objective.update(q, run.evaluation.data_term.site, run.scales).target
    try:
        covariance = target.parts[1].factorize()
    except InvalidCandidate:
        covariance = q.covariance
    prior_shares, means = read_back(covariance.spectrum(xp.sqrt(precisions), q.mean))
    prior_shares = np.clip(prior_shares, 0, 1)
    # Subtract the solver's own error, which would look like a signal where the rows say nothing.
    means = np.maximum(np.abs(means) - tolerance * np.sqrt(prior_shares), 0)

    def loss(factor: float) -> float:
        """Return minus the log posterior of the scale times `factor`, up to a constant."""
        precision_ratio = 1 + (factor - 1) * prior_shares
        change = np.sum(np.log(precision_ratio) + (factor - 1) * means**2 / precision_ratio) / 2
        return float(change) + objective.prior_scale.loss(scale * factor, 0.0)

    best = float(min(_SCALE_FACTORS, key=loss))
    return best if loss(best) < loss(1.0) - _WORTHWHILE_NATS else None
