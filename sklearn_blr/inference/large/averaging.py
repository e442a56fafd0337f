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

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.inference.integration.fixed_site import FixedSite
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
_SOLVE_TOLERANCE = 0.01  # The information is a difference, so its solves must be this exact.
_LEAST_INFORMATION = 0.25  # in the log of a precision. Every hyperprior gives about that much.


def _directions(state: State, columns: Array) -> tuple[Array, Array, Array]:
    """Describe a group by independent directions, as `FixedSite.own_posterior` takes them."""
    roots = np.sqrt(state.prior_precisions[columns])
    means = roots * state.mean[:, columns]
    if means.size > _SMALL_GROUP or state.mean.size * columns.size > _MAX_SOLVED:
        shares = (roots**2 * state.variances[:, columns]).ravel()
        order, firsts = np.argsort(shares), np.unique(np.arange(_N_BINS) * shares.size // _N_BINS)
        totals, squares = (np.add.reduceat(v[order], firsts) for v in (shares, means.ravel() ** 2))
        counts = np.diff(firsts, append=shares.size)
        return totals / counts, np.sqrt(squares), counts
    blocks = np.empty((*means.shape, columns.size))
    for position, column in enumerate(columns):
        unit = np.zeros_like(state.mean)
        unit[:, column] = roots[position]
        solution = state.inverse.covariance.solve(unit.ravel()).reshape(unit.shape)
        blocks[..., position] = roots * solution[:, columns]
    shares, vectors = np.linalg.eigh(blocks)
    shares = 1 - state.share * (1 - shares)
    return shares.ravel(), (means[:, None] @ vectors).ravel(), np.ones(means.size)


def _log_stds(state: State, scales: PriorScales) -> Array:
    """Return the posterior sd of the log of each scale's sd, and then of any learnt noise's."""
    mean = state.mean.ravel()
    # Each scale's part of the prior's gradient. At the mean, the rows' gradient cancels their sum.
    gradients = scales.values[:, None] * scales.patterns * mean
    squares = gradients @ mean
    if state.problem.noise.is_learnt:
        gradients = np.vstack([gradients, -scales.precisions(scales.values) * mean])
        squares = np.append(squares, 2 * state.data_scale * state.rows.loss)
    if not squares.size:
        return squares
    solutions = np.stack([solve(state, each, _SOLVE_TOLERANCE) for each in gradients])
    products = gradients @ solutions.T
    values, vectors = np.linalg.eigh((np.diag(squares) - (products + products.T) / 2) / 2)
    return np.sqrt(vectors**2 @ (1 / np.maximum(values, _LEAST_INFORMATION))) / 2


def averaged_prior(state: State, mode: FitResult) -> tuple[Array, tuple[Marginal, ...]]:
    """Return one output's prior precisions for that Gaussian, and the hyperparameters' posteriors.

    `mode` is the result that the `state` would give.
    """
    problem, width = state.problem, state.mean.shape[1]
    scales = PriorScales.of(mode, problem.settings)
    log_stds = _log_stds(state, scales)
    known_noise = problem.likelihood.fixed_at({"noise_precision": state.hyper.noise})
    site = FixedSite(mode.mode, scales, known_noise, problem.temperature)
    counts = (1 - state.prior_precisions * state.variances).sum(axis=0)
    values, marginals = scales.values.copy(), []
    for index, pattern in enumerate(scales.patterns):
        columns = np.flatnonzero(pattern[:width])
        if counts[columns].sum() < _WELL_KNOWN_COUNT:
            marginal, variance = site.own_posterior(index, *_directions(state, columns))
            values[index] = 1 / variance
        else:
            std = math.exp(scales.log_unit) / math.sqrt(values[index])
            marginal = Marginal.log_normal(scales.names[index], std, log_stds[index], 0.0, math.inf)
        marginals.append(marginal)
    if problem.noise.is_learnt:
        std = mode.likelihood.reported_values["scale"]
        marginals.append(Marginal.log_normal("scale", std, log_stds[-1], 0.0, math.inf))
    else:
        marginals += mode.likelihood.marginals()
    return scales.precisions(values)[:width], tuple(marginals)
