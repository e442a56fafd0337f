"""Fit a network with a full covariance, by linearising it afresh at each step."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import Dense, SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.hyperparameters.network import after_gauss_newton_step, residual_dof
from sklearn_blr.inference.network import first_weights, network_start, prior_values
from sklearn_blr.inference.network_prior import typical_sizes
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.warm_start import with_unused_units_reset
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.result import Component, Diagnostics, FitResult
from sklearn_blr.solvers.gauss_newton import NetworkObjective, State, free_energy, solve
from sklearn_blr.solvers.options import SolverOptions

# The value of tol="auto": the root mean square of a step, in posterior standard deviations. A
# network's optimum is so flat that a tighter one costs many steps and hardly changes predictions.
_TOLERANCE = 0.1
# The value of max_iter="auto" at a learning rate of 1. A lower rate gets more updates, in inverse
# proportion.
_MAX_UPDATES = 400
_SLOWEST_RATE = 0.05  # Still lower rates get no further updates, because each is costly.
# The Levenberg-Marquardt damping that is added to the precision's diagonal in the first step. It is
# large because a linearisation at random weights is only valid nearby.
_FIRST_DAMPING = 100.0


def fit_by_gauss_newton(problem: Problem, start: FitResult | None) -> Component:
    """Fit a network by damped Gauss-Newton steps, and update its hyperparameters after each."""
    settings, rate = problem.settings, problem.settings.learning_rate or 1.0
    objective = NetworkObjective(
        problem.rows, problem.total_weight, problem.noise, problem.temperature, problem.constant
    )
    options = SolverOptions(
        rate,
        settings.max_iter or math.ceil(_MAX_UPDATES / min(max(rate, _SLOWEST_RATE), 1.0)),
        _TOLERANCE if settings.tol is None else settings.tol,
        report=problem.report,
    )
    learn = partial(after_gauss_newton_step, problem, rate)
    try:
        state, progress, curve = solve(objective, _first_state(problem, start), options, learn)
    except InvalidCandidate as error:
        raise ValueError(
            "The rows outweigh the prior so far that the network's precision is singular to within "
            "rounding. Raise prior_precision, temperature or likelihood__scale, or lower "
            "sample_weight."
        ) from error

    def curvature(loss: ObservationModel) -> SymmetricMatrix:
        model = replace(state.model, likelihood=loss, past=None)
        return model.linearized(state.mean, problem.rows)[1].parts[1]

    elbo = problem.noise.hyperprior_loss(state.noise) - free_energy(objective, state)
    return Component(
        Gaussian(state.mean, state.q.covariance.compact()),
        state.model.likelihood.with_noise(state.noise, residual_dof(problem, state)),
        prior_values(problem, state.prior),
        DataSite(state.mean, state.loss, *state.site.parts),
        Diagnostics(elbo, np.asarray(curve), progress.converged, state.n_rejected, progress.change),
        problem.score_variance(curvature),
    )


def _first_state(problem: Problem, start: FitResult | None) -> State:
    """Return the solver's first state. A converged `start` skips the solver's first phase."""
    weights = first_weights(problem, start)
    model, prior, noise = network_start(problem, start)
    if (
        start is not None
        and problem.past is None
        and not _has_same_rows(problem, start, model, weights)
    ):
        # Units that the earlier fit switched off could never recover under its learnt prior. On new
        # rows, reinitialise those units and the hyperparameters.
        fresh, sizes = first_weights(problem, None), typical_sizes(problem, problem.model)
        weights = with_unused_units_reset(problem.model, weights, fresh, sizes)
        start = None
        model, prior, noise = network_start(problem, None)
    model = replace(model, past=problem.past_site(problem.likelihood))
    return State(
        model,
        weights,
        Gaussian.unit(weights, Dense()),
        *model.linearized(weights, problem.rows),
        prior,
        noise,
        damping=0.0 if problem.settings.learning_rate else _FIRST_DAMPING,
        in_second_phase=start is not None and start.diagnostics.converged,
    )


def _has_same_rows(problem: Problem, start: FitResult, model: NetworkModel, weights: Array) -> bool:
    """Return whether the rows give the `start`'s weights the same loss as its own rows did."""
    site, loss = start.mode.data_site, model.loss(weights, problem.rows)
    return site is not None and math.isclose(loss, site.loss, rel_tol=1e-6)
