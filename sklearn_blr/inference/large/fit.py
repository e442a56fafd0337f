"""Run a large fit's iteration, and record its result."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from sklearn_blr.backend import HOST, Array
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import (
    DenseCovariance,
    DiagonalMatrix,
    SymmetricMatrix,
)
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.families.fitted import LowRankGaussian
from sklearn_blr.inference.full_batch import prior_values, surviving_digits
from sklearn_blr.inference.large.averaging import averaged_prior
from sklearn_blr.inference.large.blocks import curvature_blocks
from sklearn_blr.inference.large.choice import structure_for
from sklearn_blr.inference.large.corrections import with_final_covariance
from sklearn_blr.inference.large.joint import suits_joint, with_joint_covariance
from sklearn_blr.inference.large.loop import first_state, iterate
from sklearn_blr.inference.large.mean import with_best_mean, with_closing_step
from sklearn_blr.inference.large.state import State
from sklearn_blr.inference.plan import AUTO_FULL_WEIGHTS
from sklearn_blr.inference.problem import Problem
from sklearn_blr.loop import Progress, run
from sklearn_blr.result import Component, Diagnostics, FitResult

# The value of tol="auto": the size of the last iteration, in sds of the weights and standard errors
# of the hyperparameters. The iteration converges fast, so far less than this remains after it.
_TOLERANCE = 0.1
# The values of max_iter="auto". ARD and the horseshoe converge far more slowly than other priors.
_MAX_ITERATIONS = 100
_MAX_SPARSE_PRIOR_ITERATIONS = 1000
# Averaging over the prior's scales is skipped if it changes no weight's variance by this share.
_NEGLIGIBLE_AVERAGING = 0.02


def fit_large(problem: Problem, start: FitResult | None) -> FitResult:
    """Fit a linear model with the structure that `with_large_structure` chose."""
    settings, structure = problem.settings, structure_for(problem)
    tolerance = _TOLERANCE if settings.tol is None else settings.tol
    limit = _MAX_ITERATIONS if settings.prior == "gaussian" else _MAX_SPARSE_PRIOR_ITERATIONS
    state, progress, curve = run(
        first_state(problem, structure, start),
        partial(iterate, structure),
        lambda state: Progress(state.free_energy, state.change, state.change <= tolerance),
        settings.max_iter or math.ceil(limit / min(settings.learning_rate or 1.0, 1.0)),
        problem.report,
    )
    diagnostics = Diagnostics(
        -progress.value, np.asarray(curve), progress.converged, state.n_rejected, progress.change
    )
    state = with_closing_step(state) if progress.converged else state
    result = problem.result(_mode(state, diagnostics))
    is_averaged = settings.solver_is_auto and settings.prior == "gaussian"
    if is_averaged and progress.converged and not problem.traits.needs_sandwich:
        precisions, marginals = averaged_prior(state, result)
        result, state = replace(result, marginals=marginals), _with_prior(state, precisions)
    if suits_joint(problem):
        return with_joint_covariance(problem, _with_posterior(state, result), state.rows)
    return _with_posterior(with_final_covariance(state), result)


def _gaussian(state: State) -> Gaussian | LowRankGaussian:
    mean, covariance = state.mean.ravel(), state.inverse.covariance.to(HOST)
    if isinstance(covariance, DenseCovariance):
        return Gaussian(mean, covariance)
    return LowRankGaussian(mean, covariance)


def _site(state: State, curvature: SymmetricMatrix) -> DataSite:
    rows = state.rows
    loss = rows.loss - rows.variance_loss
    return DataSite(rows.weights.ravel(), loss, -rows.gradient.ravel(), curvature)


def _mode(state: State, diagnostics: Diagnostics) -> Component:
    """Return the component at the most probable hyperparameters. Its site has no curvature yet."""
    problem, hyper = state.problem, state.hyper
    site = _site(state, DiagonalMatrix(np.zeros(state.mean.size)))
    shared = hyper.sites.precisions[state.hierarchy.shared]
    scale = float(shared[0]) if problem.prior.scale.is_learnt else 1.0
    prior = replace(
        prior_values(problem, scale),
        precisions=state.prior_precisions,
        mean=state.prior.mean,
        correlations=state.prior.correlations,
    )
    dof = 2 * problem.noise.evidence_curvature(
        hyper.noise, max(site.loss, 0.0) / problem.temperature
    )
    likelihood = state.likelihood.with_noise(hyper.noise, dof)
    component = Component(_gaussian(state), likelihood, prior, site, diagnostics)
    if not problem.settings.has_hierarchy:
        return component
    return replace(state.hierarchy.with_learnt_values(component, hyper), likelihood=likelihood)


def _with_prior(state: State, precisions: Array) -> State:
    """Return the state under other prior `precisions`, unless they change too little to matter."""
    old, hierarchy = state.prior_precisions, state.hierarchy
    if (
        np.max(np.abs(precisions - old) * state.inverse.variances.reshape(-1, old.size))
        < _NEGLIGIBLE_AVERAGING
    ):
        return state
    sites = replace(
        state.hyper.sites, precisions=precisions[hierarchy.shrunk_indices] * hierarchy.unit**2
    )
    state = replace(state, hyper=state.hyper._replace(sites=sites))
    return with_best_mean(state.inverted())


def _with_posterior(state: State, result: FitResult) -> FitResult:
    """Return the `result` with the `state`'s posterior, and a site for a later stream."""
    problem, curvature = state.problem, None
    has_blocks = problem.settings.covariance_type in ("full", "block")
    is_small = state.mean.shape[1] == state.mean.size <= AUTO_FULL_WEIGHTS
    if has_blocks or (is_small and problem.past is None):
        curvature = curvature_blocks(state.rows).to(HOST)
    component = replace(
        result.mode,
        q=_gaussian(state),
        prior=replace(result.mode.prior, precisions=state.prior_precisions),
        data_site=_site(state, curvature or DiagonalMatrix(state.rows.diagonal().ravel())),
    )
    converged = result.diagnostics.converged and state.inverse.converged
    component = component.with_diagnostics(
        converged=converged, digits=surviving_digits(state.inverse.inflation)
    )
    return replace(result, components=(component,), diagnostics=component.diagnostics)
