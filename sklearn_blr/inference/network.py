"""The initial values and the recorded prior, which the Gauss-Newton and minibatch drivers share.

For a minibatch solver, a linear model is a network without hidden layers.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, to_host
from sklearn_blr.inference.initialize import FIRST_NOISE_SHARE, first_scales
from sklearn_blr.inference.network_prior import network_prior, typical_sizes
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.warm_start import warm_mean
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.priors.gaussian import GaussianPrior
from sklearn_blr.result import FitResult, PriorValues


class NetworkStart(NamedTuple):
    """The model, the prior and the noise's precision that a fit starts with."""

    model: NetworkModel
    prior: GaussianPrior  # on the host
    noise: float


def network_start(problem: Problem, start: FitResult | None) -> NetworkStart:
    """Return the initial model, prior and noise precision, using those of `start` if given."""
    likelihood, prior = problem.likelihood, network_prior(problem)
    noise = first_scales(problem, start).noise
    if start is not None:
        prior = prior.with_values(start.mode.prior.scales)
    elif not problem.model.is_linear:
        noise /= FIRST_NOISE_SHARE if problem.noise.is_learnt else 1.0
        if likelihood.learnt is not None:
            likelihood = likelihood.moved_to(likelihood.learnt.with_noise_times(FIRST_NOISE_SHARE))
    design = problem.scaling.design.to(problem.rows.device)
    return NetworkStart(NetworkModel(design, problem.model, likelihood), prior, noise)


def first_weights(problem: Problem, start: FitResult | None) -> Array:
    """Return the initial weights, on the host.

    Hidden units start at random values, or they would all learn the same function.
    """
    if start is not None:
        return warm_mean(start, problem)
    weights = np.zeros(problem.model.n_weights)
    if not problem.model.is_linear:
        draws = problem.settings.rng.standard_normal(weights.size)
        weights = typical_sizes(problem, problem.model) * draws
    problem.model.layers(weights)[-1][0, -1] += problem.first_output
    return weights


def prior_values(problem: Problem, prior: GaussianPrior) -> PriorValues:
    """Return the record of the prior that a fit ended at."""
    network, given = problem.model, problem.settings.prior_precision
    precisions, reported = to_host(prior.precisions), prior.reported()
    if network.is_linear:
        precisions = network.layers(precisions)[0][0]
    reports_one_value = network.is_linear or (given is not None and not given.ndim)
    return PriorValues(
        precisions, prior.values, next(iter(reported.values())) if reports_one_value else reported
    )
