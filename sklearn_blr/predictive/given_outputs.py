"""The distribution of y given draws of the outputs, (n, outputs, draws), in the user's units.

`noise_ratios` (draws,) are the draws of a Gaussian noise's variance, divided by its mean. The
`likelihood` must be `sized`.
"""

from __future__ import annotations

import numpy as np

from sklearn_blr.backend import Array, like
from sklearn_blr.data.target import as_given
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.predictive.compound import distribution_of_y, draws_of_y
from sklearn_blr.predictive.regression import RegressionDistribution


def distribution_given(
    likelihood: ObservationModel, outputs: Array, noise_ratios: Array
) -> RegressionDistribution:
    """Return a regressor's distribution of y, with a row for each row and draw, on the host."""
    mean = outputs.mT.reshape(-1, outputs.shape[1])
    size = np.broadcast_to(likelihood.size, outputs[:, 0].shape).ravel()
    if likelihood.traits.conjugate:
        noise = np.broadcast_to(likelihood.noise_variance * noise_ratios, outputs[:, 0].shape)
        return RegressionDistribution(mean[:, 0], 0 * size, noise.ravel(), None)
    has_sizes = not isinstance(likelihood.size, float)
    return distribution_of_y(
        likelihood, mean, np.zeros(mean.shape), size=size if has_sizes else None
    )


def draws_given(
    likelihood: ObservationModel, outputs: Array, noise_ratios: Array, rng: np.random.Generator
) -> Array:
    """Return one y for each row and draw, (n, draws). For a classifier it is a class's index."""
    if likelihood.traits.is_for_classes:
        cumulative = np.cumsum(likelihood.class_probabilities(outputs), axis=1)
        return np.sum(cumulative[:, :-1] < rng.random(cumulative[:, :1].shape), axis=1)
    if not likelihood.traits.conjugate:
        return draws_of_y(likelihood, outputs, rng)
    means = outputs[:, 0, :]
    noise = like(noise_ratios**0.5 * rng.standard_normal(means.shape), means)
    return means + likelihood.noise_variance**0.5 * noise


@np.errstate(all="ignore")
def log_likelihoods_given(
    likelihood: ObservationModel, y: Array, outputs: Array, noise_ratios: Array
) -> Array:
    """Return the log likelihood of each row's y at each draw, (n, draws), on the host."""
    if likelihood.traits.is_for_classes:
        probabilities = likelihood.class_probabilities(outputs)
        return np.log(probabilities[np.arange(len(y)), y.astype(np.intp)])
    given = distribution_given(likelihood, outputs, noise_ratios)
    return given.logpdf(as_given(y).repeat(outputs.shape[2], axis=0)).reshape(len(y), -1)
