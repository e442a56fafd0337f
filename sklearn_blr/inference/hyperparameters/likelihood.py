"""Learn a likelihood's own hyperparameters, such as a dispersion, between runs of the rule."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from sklearn_blr.backend import HOST, Array, like
from sklearn_blr.data import Rows
from sklearn_blr.data.buffer import joined
from sklearn_blr.families import Gaussian
from sklearn_blr.inference.hyperparameters.coupling import Coupling, applies
from sklearn_blr.inference.hyperparameters.second_optimum import try_weaker_prior
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.base import ERRORS_PER_LOG, ObservationModel
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.solvers.full_batch import Run, solve
from sklearn_blr.solvers.objective import Objective, Scales
from sklearn_blr.solvers.options import SolverOptions

# While the hyperparameters are still moving, a run of the rule need only be as exact as they are.
# Its tolerance is their last change, in standard errors, divided by this.
_ERROR_RATIO = 30
# The loosest such tolerance, in standard deviations. A rougher q would mislead the next update.
_ROUGHEST_TOLERANCE = 1.0
# The hyperparameters have converged when they move by fewer standard errors than this many times
# the solver's tolerance. They are computed from q, so they cannot be as exact as q is.
_TOLERANCE_RATIO = 10
# The tightest such tolerance, in standard errors. Their own optimiser is no more exact.
_LEAST_TOLERANCE = 1e-3
# In a stream a value is only an average over batches. It has converged when its log moves by less
# than this.
_STREAM_TOLERANCE = 0.005

# A step that allows for the weights relies on a quadratic, which holds for about this distance.
_LONGEST_JOINT_STEP = 0.5
# The largest factor by which a step is extrapolated. The ratio of two steps is too rough for more.
_MAX_EXTRAPOLATION = 10.0
# Steps are extrapolated only if the ratio of two successive ones is at least this in magnitude.
# With a smaller ratio they converge quickly without help.
_SLOW_RATIO = 0.5
# Two steps count as parallel if they differ from that by at most this share of the step's length.
# Only parallel steps form a geometric series.
_PARALLEL_TOLERANCE = 0.2


def row_fits(objective: Objective, q: Gaussian) -> RowFits:
    """Return the mean and variance of each row's outputs under q, for a linear model."""
    assert isinstance(objective.model, LinearModel)
    return objective.model.row_fits(q, objective.rows, objective.temperature)


def updated_likelihood(
    problem: Problem, likelihood: ObservationModel, fits: RowFits
) -> tuple[ObservationModel, float]:
    """Return the likelihood at its best values, and their change in standard errors.

    A stream's earlier rows take part through their stand-in. For any that have none, the values are
    averaged with theirs, by sample weight.
    """
    if (earlier := problem.past_fits) is not None:
        assert isinstance(fits.cache, Rows)
        fits = replace(fits, cache=joined((earlier, fits.cache), fits.cache.device))
    best, change = likelihood.updated(fits)
    if problem.past is None:
        return best, change
    assert best.learnt is not None
    share = min(fits.cache.total_weight / problem.total_weight, 1.0)
    best = best.moved_to(best.learnt.averaged(problem.past.likelihood_values, share))
    stds = {name: std * math.sqrt(share) for name, std in best.log_stds.items()}
    best = replace(best, log_stds=stds)
    gap = float(np.abs(likelihood.step_to(best)).max())
    return best, ERRORS_PER_LOG * gap * (gap > _STREAM_TOLERANCE)


def value_tolerance(options: SolverOptions) -> float:
    """Return the change, in standard errors, at which the likelihood's values have converged."""
    return max(_TOLERANCE_RATIO * options.tolerance, _LEAST_TOLERANCE)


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
    likelihood = problem.likelihood
    curve: list[float] = []
    n_rejected = 0
    tolerance = max(options.tolerance, _ROUGHEST_TOLERANCE)
    outer_tolerance = value_tolerance(options)
    extrapolation = _Aitken()
    while True:
        run_options = replace(
            options, tolerance=tolerance, max_updates=options.max_updates - len(curve)
        )
        run = solve(objective, q, run_options, scales)
        if is_exact := tolerance == options.tolerance:
            run = try_weaker_prior(objective, run, run_options)
        q, scales = run.q, None
        curve = curve + run.loss_curve
        n_rejected += run.n_rejected
        best, change = updated_likelihood(problem, likelihood, row_fits(objective, q))
        step, is_joint = likelihood.step_to(best), problem.past is None and applies(best, q)
        if is_joint:
            coupling = Coupling.of(problem, likelihood, q.to(HOST))
            step, change = _joint_step(coupling, step, change)
        converged = run.converged and is_exact and change <= outer_tolerance
        if converged or not run.loss_curve or len(curve) >= options.max_updates:
            change = max(change, run.change)
            assert isinstance(objective.model, LinearModel)
            model = replace(objective.model, likelihood=replace(likelihood, log_stds=best.log_stds))
            return replace(objective, model=model), replace(
                run, loss_curve=curve, converged=converged, change=change, n_rejected=n_rejected
            )
        assert likelihood.learnt is not None
        moved = likelihood.moved_to(likelihood.learnt.point + extrapolation.factor(step) * step)
        if is_joint:
            q = replace(
                q, mean=q.mean + like(coupling.response @ likelihood.step_to(moved), q.mean)
            )
        likelihood = moved
        assert isinstance(objective.model, LinearModel)
        model = replace(objective.model, likelihood=likelihood, past=problem.past_site(likelihood))
        objective = replace(objective, model=model)
        is_close = change < _ERROR_RATIO * outer_tolerance
        rough = 0.0 if is_close else min(change / _ERROR_RATIO, _ROUGHEST_TOLERANCE)
        tolerance = max(rough, options.tolerance)


def _joint_step(coupling: Coupling, step: Array, change: float) -> tuple[Array, float]:
    """Return the step that allows for the weights, and its size, given those with them fixed."""
    joint, length = coupling.joint_step(step)
    longest = max(float(np.abs(step).max()), _LONGEST_JOINT_STEP)
    return joint / max(float(np.abs(joint).max()) / longest, 1.0), min(
        length, _MAX_EXTRAPOLATION * change
    )


@dataclass
class _Aitken:
    """Aitken extrapolation of the outer iterations.

    They converge slowly when weights and hyperparameters are strongly coupled. Their steps then
    form a geometric series, whose sum is taken at once. That also shortens a step that turns back.
    """

    last_step: Array | None = None  # the previous step, unless it was extrapolated
    last_extrapolated: Array | None = None  # the previous step, if it was
    limit: float = _MAX_EXTRAPOLATION  # the largest factor, which halves after each overshoot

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
        """Return the sum of the steps' geometric series, as a multiple of this `step`, or 1."""
        last = self.last_step
        if last is None or not last.any():
            return 1.0
        ratio, length = float(step @ last / (last @ last)), math.hypot(*step)
        if ratio < -_SLOW_RATIO:
            return 1 / (1 - ratio)
        is_parallel = np.allclose(step, ratio * last, atol=_PARALLEL_TOLERANCE * length)
        if ratio < _SLOW_RATIO or not is_parallel:
            return 1.0
        # The sum may change a value by a factor of e at most.
        return max(min(1 / max(1 - ratio, 1 / _MAX_EXTRAPOLATION), 1 / length), 1.0)
