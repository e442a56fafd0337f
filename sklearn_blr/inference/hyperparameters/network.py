"""Learn a network's hyperparameters. The solvers call these functions after each step or epoch."""

from __future__ import annotations

import math
from dataclasses import replace

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.data import Rows
from sklearn_blr.inference.hyperparameters.likelihood import updated_likelihood
from sklearn_blr.inference.hyperparameters.mackay import effective_parameters, updated_scales
from sklearn_blr.inference.problem import Problem
from sklearn_blr.solvers import gauss_newton
from sklearn_blr.solvers.minibatch import epochs
from sklearn_blr.solvers.minibatch.options import MinibatchOptions


def residual_dof(problem: Problem, state: gauss_newton.State) -> float:
    """Return the number of rows minus the effective number of parameters."""
    effective = effective_parameters(state.prior.precisions, state.q.variance)
    return problem.noise.count - float(namespace(effective).sum(effective))


def after_gauss_newton_step(
    problem: Problem, step_rate: float, state: gauss_newton.State
) -> gauss_newton.State:
    """Return the state with the prior, the noise and the likelihood updated.

    Each takes half of its update, on a log scale, because whole updates oscillate. The prior and
    the noise follow MacKay's update.
    """
    rate = min(step_rate, 1.0) / 2
    temperature = problem.temperature
    effective = effective_parameters(state.prior.precisions, state.q.variance)
    noise = problem.noise.best(state.loss / temperature, residual_dof(problem, state))
    prior = updated_scales(state.prior, state.mean**2, effective, rate)
    state = replace(state, prior=prior, noise=state.noise * (noise / state.noise) ** rate)
    if (likelihood := state.model.likelihood).learnt is None:
        return state
    # Weighted by their curvatures, the rows' variances sum to the effective number of parameters.
    fits, curvature = state.model.row_fits(state.mean, problem.rows, temperature)
    total = max(curvature * problem.total_weight / temperature, 1e-300)
    n_effective = float(namespace(effective).sum(effective))
    fits = replace(
        fits, added_variance=n_effective / total, n_effective=problem.row_share * n_effective
    )
    best, _ = updated_likelihood(problem, likelihood, fits)
    model = replace(state.model, likelihood=likelihood.moved_towards(best, rate))
    loss, site = model.linearized(state.mean, problem.rows)
    return replace(state, model=model, loss=loss, site=site)


def after_epoch(
    options: MinibatchOptions, state: epochs.State, squares: Array, rate: float
) -> epochs.State:
    """Learn from an epoch of minibatches, whose weights had these expected `squares`.

    A linear model's prior follows EM. The noise comes from the validation rows if there are any,
    and otherwise from the training loss.
    """
    if options.model.network.is_linear:
        ones = namespace(squares).ones_like(squares)
        state = replace(state, prior=updated_scales(state.prior, squares, ones, rate))
    if (validation := options.validation) is None:
        if not state.n_epochs % options.window:
            state = _with_learnt_likelihood(options, state, options.checked_rows)
        assert state.energy is not None
        return replace(state, noise=options.noise.best(state.energy))
    if not validation.is_due(state.n_epochs, options.n_epochs, options.window):
        return state
    state = _with_learnt_likelihood(options, state, validation.held_out)
    # A density is evaluated at its current hyperparameters. Any other loss is evaluated at its
    # initial ones, so that epochs can be compared.
    model = state.model if state.model.likelihood.traits.includes_normalizer else options.model
    loss = validation.loss(model, as_float(state.q.mean))
    noise = options.noise.best(loss * options.rows.total_weight / options.temperature)
    # The noise and the scale factor of q's variance move half of the way, on a log scale, because a
    # few rows measure them only roughly.
    variance_scale = math.sqrt(
        state.variance_scale * validation.variance_scale(model.likelihood.log_misfit(loss))
    )
    prior = validation.prior(state.prior, variance_scale)
    return replace(
        state, noise=math.sqrt(state.noise * noise), variance_scale=variance_scale, prior=prior
    )


def _with_learnt_likelihood(
    options: MinibatchOptions, state: epochs.State, rows: Rows
) -> epochs.State:
    """Move half of the way to the likelihood's best values on these rows."""
    if (likelihood := state.model.likelihood).learnt is None:
        return state
    mean = as_float(state.q.mean)
    best, _ = likelihood.updated(state.model.row_fits(mean, rows, options.temperature)[0])
    model = replace(state.model, likelihood=likelihood.moved_towards(best, 0.5))
    return replace(state, model=model, unit=options.unit_of(model, mean))
