"""The step of a large fit on its hyperparameters: MacKay's update, with Anderson acceleration."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.inference.hyperparameters.likelihood import updated_likelihood
from sklearn_blr.inference.large.state import State, uses_variances
from sklearn_blr.likelihoods.base import ERRORS_PER_LOG

_FACTOR_ERRORS_PER_LOG = 3.0  # The `variance_factor` matters little, so it may converge loosely.
_LEAST_FACTOR_CHANGE = 1e-3  # An estimate of very few effective parameters can be negative.
_NEGLIGIBLE_LOG = 0.02  # A change of a learnt value's log that matters to no one, however certain.


def _with_plain_update(state: State) -> State:
    """Return the state with every learnt value at MacKay's update, or at its best for this q."""
    problem, rows = state.problem, state.rows
    marginals = state.marginals
    hyper = state.hierarchy.update(lambda *_: marginals, state.hyper._replace(marginals=None))
    likelihood, factor = state.likelihood, state.variance_factor
    if likelihood.learnt is not None:
        fitted = rows
        if not uses_variances(problem):
            fitted = rows.again(likelihood, state.mean, state.row_variances())
        likelihood = updated_likelihood(problem, likelihood, fitted.fits(problem.temperature))[0]
    if not state.inverse.is_exact and rows.variance_loss > 0:
        # Weighted by their curvatures, the rows' variances sum to the effective parameters.
        total = 2 * rows.variance_loss * state.curvature_scale
        factor *= float(max(problem.row_share * state.n_effective / total, _LEAST_FACTOR_CHANGE))
    return replace(
        state,
        hyper=hyper,
        likelihood=likelihood,
        variance_factor=factor,
        total_curvature=rows.total_curvature,
    )


def _point(state: State) -> Array:
    """Return the logs of all values that are learnt, as one vector."""
    learnt = state.likelihood.learnt
    scalars = [state.hyper.noise, state.variance_factor, state.total_curvature]
    logs = np.log(np.append(state.hyper.sites.precisions, scalars))
    angles = [each.angles for each in state.hyper.sites.correlations]
    return np.concatenate([logs, *angles, *([] if learnt is None else [learnt.point])])


def _moved_to(state: State, point: Array) -> State:
    """Reverse `_point`. Values that the user fixed keep all their digits."""
    problem, hyper, size = state.problem, state.hyper, state.hyper.sites.precisions.size
    correlations = hyper.sites.correlations
    ends = np.cumsum([size + 3, *(each.angles.size for each in correlations)])
    logs, *angles, values = np.split(point, ends)
    correlations = tuple(each.at(own) for each, own in zip(correlations, angles, strict=True))
    precisions, (noise, factor, total) = np.split(np.exp(logs), [size])
    hyper = hyper._replace(
        sites=replace(hyper.sites, precisions=precisions, correlations=correlations)
    )
    if problem.noise.is_learnt:
        hyper = hyper._replace(noise=min(float(noise), problem.noise.high))
    return replace(
        state,
        hyper=hyper,
        likelihood=state.likelihood.moved_to(values) if values.size else state.likelihood,
        variance_factor=float(factor),
        total_curvature=state.rows.total_curvature if problem.traits.conjugate else total,
    )


def _inverse_errors(state: State) -> Array:
    """Return weights for a `_point`, under which its length is in standard errors."""
    likelihood = state.likelihood
    counts = np.maximum(state.counts, 0.0)
    spare = max(state.problem.noise.count - counts.sum(), 1.0)
    scalars = [math.sqrt(spare / 2), _FACTOR_ERRORS_PER_LOG, math.sqrt(counts.sum() / 2)]
    for correlation in state.prior.correlations:
        count = counts[correlation.columns].sum(axis=0).min()
        scalars += [math.sqrt(count)] * correlation.angles.size
    for each in likelihood.learnt.parameters if likelihood.learnt else ():
        scalars.append(1 / likelihood.log_stds.get(each.name, 1 / ERRORS_PER_LOG))
    return np.append(np.sqrt(counts[state.hierarchy.shrunk_indices] / 2), scalars)


def with_learnt_values(state: State) -> State:
    """Return the state with new hyperparameters. Its covariance is still that of the old ones."""
    plain = _with_plain_update(state)
    if state.problem.settings.prior != "gaussian":  # Their updates have damping of their own.
        return replace(plain, change=max(state.change, plain.hyper.change))
    point, weights = _point(state), _inverse_errors(replace(state, likelihood=plain.likelihood))
    shift, memory = state.memory.step(point, _point(plain) - point, weights)
    distance = float(np.linalg.norm(weights * np.maximum(np.abs(shift) - _NEGLIGIBLE_LOG, 0.0)))
    return replace(
        _moved_to(plain, point + shift), memory=memory, change=max(state.change, distance)
    )
