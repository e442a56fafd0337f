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
from sklearn_blr.inference.hyperparameters.network import after_gauss_newton_step, unexplained_rows
from sklearn_blr.inference.network import first_weights, network_start, prior_values
from sklearn_blr.inference.network_prior import typical_sizes
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.warm_start import with_revived_units
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.result import Component, Diagnostics, FitResult
from sklearn_blr.solvers.gauss_newton import NetworkObjective, State, free_energy, solve
from sklearn_blr.solvers.options import SolverOptions

# The root mean square of a step, in standard deviations. A network's optimum is so flat that a
# tighter one costs many steps and changes no prediction.
_TOLERANCE = 0.1
# What max_iter="auto" means at rate 1. A lower rate gets more, down to the second number.
_MAX_UPDATES, _SLOWEST_RATE = 400, 0.05
# Added to the precision's diagonal in the first step, where the linearisation holds least far.
_FIRST_DAMPING = 100.0


def fit_by_gauss_newton(problem: Problem, start: FitResult | None) -> Component:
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
        state.model.likelihood.with_noise(state.noise, unexplained_rows(problem, state)),
        prior_values(problem, state.prior),
        DataSite(state.mean, state.loss, *state.site.parts),
        Diagnostics(elbo, np.asarray(curve), progress.converged, state.n_rejected, progress.change),
        problem.score_variance(curvature),
    )


def _first_state(problem: Problem, start: FitResult | None) -> State:
    """Return the first state. A fit that had converged resumes in the second phase."""
    weights, (model, prior, noise) = first_weights(problem, start), network_start(problem, start)
    if (
        start is not None
        and problem.past is None
        and not _has_same_rows(problem, start, model, weights)
    ):
        # New rows could never bring back the units that the old ones pruned, under the old priors.
        fresh, sizes = first_weights(problem, None), typical_sizes(problem, problem.model)
        weights = with_revived_units(problem.model, weights, fresh, sizes)
        start, (model, prior, noise) = None, network_start(problem, None)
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
    site, loss = start.only.data_site, model.loss(weights, problem.rows)
    return site is not None and math.isclose(loss, site.loss, rel_tol=1e-6)
