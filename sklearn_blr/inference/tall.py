"""Learn the coupled values of a likelihood on a tall table, in few passes over its rows.

A subsample brings the values so close to their optimum that the free energy is nearly quadratic in
them. One pass then gives a whole step of Newton's method, and also the values' uncertainty.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.backend import HOST, Array
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.inference.hyperparameters import coupling
from sklearn_blr.inference.hyperparameters.coupling import Coupling
from sklearn_blr.inference.hyperparameters.likelihood import learn_likelihood, value_tolerance
from sklearn_blr.inference.hyperparameters.second_optimum import try_weaker_prior
from sklearn_blr.inference.initialize import (
    first_gaussian,
    first_scales,
    subsample_start,
    subsample_stride,
)
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.solvers.full_batch import Run, solve
from sklearn_blr.solvers.objective import Objective
from sklearn_blr.solvers.options import SolverOptions

# The subsample's own error is several standard deviations, so its fit can be rough.
_SUBSAMPLE_OPTIONS = SolverOptions(rate=1.0, max_updates=30, tolerance=0.3)
# Newton's step is trusted without a line search if it changes the log of no value by more.
_TRUSTED_STEP = 0.3
_MAX_ROUNDS = 5  # One or two are usual.


def fit_tall(
    problem: Problem, objective: Objective, options: SolverOptions
) -> tuple[Objective, Run, Coupling] | None:
    """Return the converged fit, or None if this problem needs the steps of `learn_likelihood`."""
    likelihood, rows = problem.likelihood, problem.rows
    stride = subsample_stride(rows, problem.model.n_weights)
    is_simple = likelihood.n_outputs == 1 and problem.scaling.intercept and not rows.is_partitioned
    is_suitable = likelihood.traits.is_coupled and likelihood.learnt and coupling.is_tall(problem)
    if not (stride and is_simple and is_suitable and options.anticipate):
        return None
    try:
        likelihood, q = _on_subsample(problem, objective, stride)
        q = subsample_start(_under(objective, likelihood), q, first_scales(problem, None), stride)
        return _by_newton(problem, objective, options, likelihood, q)
    except InvalidCandidate:
        return None


def _under(objective: Objective, likelihood: ObservationModel) -> Objective:
    assert isinstance(objective.model, LinearModel)
    return replace(objective, model=replace(objective.model, likelihood=likelihood))


def _on_subsample(
    problem: Problem, objective: Objective, stride: int
) -> tuple[ObservationModel, Gaussian]:
    problem = replace(problem, rows=problem.rows.every(stride))
    if not problem.total_weight > 0:
        raise InvalidCandidate("The subsample has no weight.")
    objective = replace(objective, rows=problem.rows)
    q, scales = first_gaussian(problem, objective, None, HOST, may_subsample=False)
    objective, run = learn_likelihood(problem, objective, q, _SUBSAMPLE_OPTIONS, scales)
    assert isinstance(objective.model, LinearModel)
    return objective.model.likelihood, run.q


def _by_newton(
    problem: Problem,
    objective: Objective,
    options: SolverOptions,
    likelihood: ObservationModel,
    q: Gaussian,
) -> tuple[Objective, Run, Coupling] | None:
    """Alternate between Newton's step on the values and a run of the rule."""
    run: Run | None = None
    curve: list[float] = []
    n_rejected = 0
    for _ in range(_MAX_ROUNDS):
        found = Coupling.of(problem, likelihood, q)
        step, change = found.newton_step()
        if not _is_trusted(likelihood, step):
            return None
        if run is not None and change <= value_tolerance(options):
            return objective, replace(run, loss_curve=curve, n_rejected=n_rejected), found
        assert likelihood.learnt is not None
        likelihood = likelihood.moved_to(likelihood.learnt.point + step)
        objective = _under(objective, likelihood)
        left = replace(options, max_updates=options.max_updates - len(curve))
        run = solve(objective, replace(q, mean=q.mean + found.response @ step), left)
        run = try_weaker_prior(objective, run, left)
        q, curve, n_rejected = run.q, curve + run.loss_curve, n_rejected + run.n_rejected
        if not run.converged:
            break
    return None


def _is_trusted(likelihood: ObservationModel, step: Array) -> bool:
    """Return whether the step is short, and ends within the values' bounds."""
    assert likelihood.learnt is not None
    (low, high), point = likelihood.learnt.bounds(), likelihood.learnt.point + step
    return bool(np.all((np.abs(step) < _TRUSTED_STEP) & (low < point) & (point < high)))
