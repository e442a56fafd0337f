"""Find the posterior of a large model's hyperparameters, and average the weights' over it.

Most scales of a large model are well known. Their logs are then normal, with the precision of
average-information REML (Gilmour, Thompson and Cullis, 1995). The scale of a small group, or of one
without an effect, is not well known, and its posterior is computed on a grid.

A mixture would multiply the model's size, so one Gaussian stands for it: the one at the posterior
mean of each such scale's variance. Where a weight's variance is proportional to a scale's, as that
of a treatment of few sites is, this gives it the variance of the mixture.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy.special import ndtri

from sklearn_blr.backend import Array
from sklearn_blr.inference.integration.fixed_site import FixedSite
from sklearn_blr.inference.integration.importance import sobol_points
from sklearn_blr.inference.integration.scales import PriorScales
from sklearn_blr.inference.large.mean import solve
from sklearn_blr.inference.large.state import State
from sklearn_blr.priors.marginal import Marginal
from sklearn_blr.result import FitResult

# A scale is well known if the rows determine this many of its weights. Its sd is then known to 10%.
_WELL_KNOWN_COUNT = 50
# A group of up to this many weights, over all outputs, is turned into independent directions. The
# weights of a larger one are nearly independent as they are.
_SMALL_GROUP = 256
_MAX_SOLVED = 2**24  # weights x solves for one group. More would take seconds.
_N_BINS = 1024  # A large group's weights are merged into so many, which bounds the work.
_DIFFERENCE = 1e-4  # the step of a central difference, in a log or an angle
_N_POINTS = 4096  # They give the quantiles of a correlated group's values to 1% of an sd.
_SOLVE_TOLERANCE = 0.01  # The information is a difference, so its solves must be this exact.
_LEAST_INFORMATION = 0.25  # in the log of a precision. Every hyperprior gives about that much.


def _directions(state: State, columns: Array) -> tuple[Array, Array, Array]:
    """Describe a group by independent directions, as `FixedSite.own_posterior` takes them."""
    roots = np.sqrt(state.prior_precisions[columns])
    mean = state.mean.reshape(-1, state.prior.size)
    means = roots * mean[:, columns]
    if means.size > _SMALL_GROUP or state.mean.size * columns.size > _MAX_SOLVED:
        shares = (roots**2 * state.marginals.variance.reshape(mean.shape)[:, columns]).ravel()
        order, firsts = np.argsort(shares), np.unique(np.arange(_N_BINS) * shares.size // _N_BINS)
        totals, squares = (np.add.reduceat(v[order], firsts) for v in (shares, means.ravel() ** 2))
        counts = np.diff(firsts, append=shares.size)
        return totals / counts, np.sqrt(squares), counts
    blocks = np.empty((*means.shape, columns.size))
    for position, column in enumerate(columns):
        unit = np.zeros_like(mean)
        unit[:, column] = roots[position]
        solution = state.covariance_times(unit.ravel()).reshape(unit.shape)
        blocks[..., position] = roots * solution[:, columns]
    shares, vectors = np.linalg.eigh(blocks)
    shares = 1 - state.share * (1 - shares)
    return shares.ravel(), (means[:, None] @ vectors).ravel(), np.ones(means.size)


def _covariance_root(state: State, scales: PriorScales) -> Array:
    """Return a root of the posterior covariance of the hyperparameters.

    They are the logs of the scales, the angles, and the log of any learnt noise's precision.
    """
    mean, size = state.mean.ravel(), len(scales) + scales.angles.size
    gaps = mean - scales.mean
    # How the prior's gradient changes with each coordinate.
    gradients = scales.values[:, None] * scales.patterns * gaps
    unscaled = np.where(gradients != 0, gaps, 0.0)  # those times the prior's covariance
    if scales.correlated:
        steps = _DIFFERENCE * np.eye(size)
        above, below = (
            scales.gradient(
                scales.values * np.exp(step[:, : len(scales)]),
                scales.angles + step[:, len(scales) :],
                np.tile(mean, (size, 1)),
            )
            for step in (steps, -steps)
        )
        gradients = (above - below) / (2 * _DIFFERENCE)
        unscaled = np.stack([_times_prior_covariance(state, each) for each in gradients])
    squares = gradients @ unscaled.T
    if state.problem.noise.is_learnt:  # At the mean, the rows' gradient cancels the prior's.
        gradients = np.vstack(
            [gradients, -state.prior_times(gaps.reshape(state.mean.shape)).ravel()]
        )
        squares = np.pad(squares, (0, 1))
        squares[-1, -1] = 2 * state.data_scale * state.rows.loss
    if not squares.size:
        return squares
    solutions = np.stack([solve(state, each, _SOLVE_TOLERANCE) for each in gradients])
    information = (squares - gradients @ solutions.T) / 2
    values, vectors = np.linalg.eigh((information + information.T) / 2)
    return vectors / np.sqrt(np.maximum(values, _LEAST_INFORMATION))


def _times_prior_covariance(state: State, vector: Array) -> Array:
    """Multiply a vector that is zero at the weights with a flat prior."""
    weights, precisions = vector.reshape(-1, state.prior.size), state.prior_precisions
    products = weights / np.where(precisions > 0, precisions, 1.0)
    for each in state.prior.correlations:
        own = weights[:, each.columns, None]
        products[:, each.columns] = (each.prior_covariances(precisions) @ own)[..., 0]
    return products.ravel()


def _normal_marginals(scales: PriorScales, root: Array) -> dict[Any, Marginal]:
    """Return the prior's hyperparameters' posteriors by name, if their coordinates are normal."""
    if not scales.correlated:
        stds = np.exp(scales.log_units) / np.sqrt(scales.values)
        triples = zip(scales.names, stds, np.linalg.norm(root, axis=1) / 2, strict=False)
        return {
            name: Marginal.log_normal(name, sd, error, 0.0, math.inf) for name, sd, error in triples
        }
    draws = ndtri(sobol_points(_N_POINTS, len(root))) @ root.T
    logs, shifts, _ = np.hsplit(draws, np.cumsum([len(scales), scales.angles.size]))
    found = scales.marginals(
        (np.log(scales.values) + logs)[:, None], scales.angles + shifts, np.ones((_N_POINTS, 1))
    )
    return {marginal.name: marginal for marginal in found}


def averaged_prior(state: State, mode: FitResult) -> tuple[Array, tuple[Marginal, ...]]:
    """Return the prior precisions for that Gaussian, and the hyperparameters' posteriors.

    `mode` is the result that the `state` would give.
    """
    problem, size = state.problem, state.prior.size
    scales = PriorScales.of(mode, problem.settings)
    root = _covariance_root(state, scales)
    known_noise = problem.likelihood.fixed_at({"noise_precision": state.hyper.noise})
    site = FixedSite.of(mode, scales, known_noise)
    counts, values, by_name = state.counts, scales.values.copy(), _normal_marginals(scales, root)
    for index, pattern in enumerate(scales.patterns):
        columns = np.flatnonzero(pattern[:size])
        if counts[columns].sum() < _WELL_KNOWN_COUNT and not scales.is_correlated[index]:
            marginal, variance = site.own_posterior(index, *_directions(state, columns))
            values[index], by_name[marginal.name] = 1 / variance, marginal
    marginals = list(by_name.values())
    if problem.noise.is_learnt:
        std, log_std = mode.likelihood.reported_values["scale"], math.hypot(*root[-1]) / 2
        marginals.append(Marginal.log_normal("scale", std, log_std, 0.0, math.inf))
    else:
        marginals += mode.likelihood.marginals()
    return scales.precisions(values)[:size], tuple(marginals)
