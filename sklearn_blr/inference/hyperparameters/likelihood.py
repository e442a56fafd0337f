"""Learn a likelihood's own hyperparameters, such as a dispersion, between runs of the rule."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families import Gaussian
from sklearn_blr.inference.hyperparameters.second_optimum import try_weaker_prior
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.base import ERRORS_PER_LOG, ObservationModel
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.solvers.full_batch import Run, solve
from sklearn_blr.solvers.objective import Objective, Scales
from sklearn_blr.solvers.options import SolverOptions

# While the hyperparameters are still moving, a run need only be as exact as they are. Its tolerance
# is their last change divided by this, but at most the second number of standard deviations.
_ERROR_RATIO, _ROUGHEST_TOLERANCE = 30, 1.0
# They have converged when they move by fewer standard errors than this many times the tolerance,
# or than the second number, which is what their own optimisation resolves.
_TOLERANCE_RATIO, _LEAST_TOLERANCE = 10, 1e-3
_MAX_EXTRAPOLATION = 10.0  # times the plain step. The ratio of two steps is too rough for more.
# A value that is only an average over parts of a stream has converged when its log moves by less.
_CLOSE_ENOUGH = 0.005


def row_fits(objective: Objective, q: Gaussian) -> RowFits:
    assert isinstance(objective.model, LinearModel)
    return objective.model.row_fits(q, objective.rows, objective.temperature)


def updated_likelihood(
    problem: Problem, likelihood: ObservationModel, fits: RowFits
) -> tuple[ObservationModel, float]:
    """Act as `ObservationModel.updated`. A stream's earlier rows count by their weight."""
    best, change = likelihood.updated(fits)
    if problem.past is None:
        return best, change
    assert best.learnt is not None
    share = problem.rows.total_weight / problem.total_weight
    best = best.moved_to(best.learnt.averaged(problem.past.likelihood_values, share))
    gap = float(np.abs(likelihood.step_to(best)).max())
    return best, ERRORS_PER_LOG * gap * (gap > _CLOSE_ENOUGH)


def learn_likelihood(
    problem: Problem,
    objective: Objective,
    q: Gaussian,
    options: SolverOptions,
    scales: Scales | None,
) -> tuple[Objective, Run]:
    """Alternate between running the rule and updating the likelihood, until neither moves.

    `scales` are as in `solve`. The objective that is returned has the learnt likelihood.
    """
    likelihood, curve, n_rejected = problem.likelihood, list[float](), 0
    tolerance = max(options.tolerance, _ROUGHEST_TOLERANCE)
    enough = max(_TOLERANCE_RATIO * options.tolerance, _LEAST_TOLERANCE)
    extrapolation = _Aitken()
    while True:
        part = replace(options, tolerance=tolerance, max_updates=options.max_updates - len(curve))
        run = solve(objective, q, part, scales)
        if is_exact := tolerance == options.tolerance:
            run = try_weaker_prior(objective, run, part)
        q, scales = run.q, None
        curve, n_rejected = curve + run.loss_curve, n_rejected + run.n_rejected
        best, change = updated_likelihood(problem, likelihood, row_fits(objective, q))
        converged = run.converged and is_exact and change <= enough
        if converged or not run.loss_curve or len(curve) >= options.max_updates:
            change = max(change, run.change)
            return objective, replace(
                run, loss_curve=curve, converged=converged, change=change, n_rejected=n_rejected
            )
        likelihood = likelihood.moved_towards(best, extrapolation.factor(likelihood.step_to(best)))
        assert isinstance(objective.model, LinearModel)
        model = replace(objective.model, likelihood=likelihood, past=problem.past_site(likelihood))
        objective = replace(objective, model=model)
        rough = (
            0.0
            if change < _ERROR_RATIO * enough
            else min(change / _ERROR_RATIO, _ROUGHEST_TOLERANCE)
        )
        tolerance = max(rough, options.tolerance)


@dataclass
class _Aitken:
    """Aitken extrapolation of the outer iterations.

    They converge slowly when weights and hyperparameters are strongly coupled. Their steps then
    form a geometric series, whose sum is taken at once. That also shortens a step that turns back.
    """

    last_step: Array | None = None  # unless it was extrapolated
    last_extrapolated: Array | None = None
    limit: float = _MAX_EXTRAPOLATION

    def factor(self, step: Array) -> float:
        """Return what to multiply this `step` by, and remember it."""
        if self.last_extrapolated is not None and step @ self.last_extrapolated < 0:
            self.limit = max(self.limit / 2, 1.0)  # Going as far again could cycle for ever.
        factor = min(self._series_sum(step), self.limit)
        self.last_step, self.last_extrapolated = (
            (None, step) if factor > 1 else (factor * step, None)
        )
        return factor

    def _series_sum(self, step: Array) -> float:
        last = self.last_step
        if last is None or not last.any():
            return 1.0
        ratio, length = float(step @ last / (last @ last)), math.hypot(*step)
        if ratio < -0.5:
            return 1 / (1 - ratio)
        # Only steps that shrink slowly, and keep their direction to a fifth, are worth summing.
        if ratio < 0.5 or not np.allclose(step, ratio * last, atol=0.2 * length):
            return 1.0
        # The sum may change a value by a factor of e at most.
        return max(min(1 / max(1 - ratio, 1 / _MAX_EXTRAPOLATION), 1 / length), 1.0)
