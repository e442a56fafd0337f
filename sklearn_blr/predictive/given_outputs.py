"""The distribution of y given draws of the outputs, (n, outputs, draws), in the user's units.

`noise_ratios` (draws,) are the draws of a Gaussian noise's variance, divided by its mean.
"""

from __future__ import annotations

import math

import numpy as np

from sklearn_blr.backend import Array, like
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.predictive.compound import distribution_of_y, draws_of_y


def _flattened(likelihood: ObservationModel, outputs: Array) -> tuple[Array, Array]:
    """Return the outputs with one row for each row and draw, and their variance of zero."""
    mean = outputs.mT.reshape(-1, outputs.shape[1])
    return mean, np.zeros(mean.shape + mean.shape[1:] * likelihood.is_joint)


def draws_given(
    likelihood: ObservationModel, outputs: Array, noise_ratios: Array, rng: np.random.Generator
) -> Array:
    """Return one y for each row and draw, (n, draws). For a classifier it is a class's index."""
    if likelihood.traits.is_for_classes:
        cumulative = np.cumsum(likelihood.class_probabilities(outputs), axis=1)
        return np.sum(cumulative[:, :-1] < rng.random(cumulative[:, :1].shape), axis=1)
    if not likelihood.traits.conjugate:
        return draws_of_y(likelihood, outputs, rng)
    means, stds = outputs[:, 0, :], (likelihood.noise_variance * noise_ratios) ** 0.5
    return means + like(stds * rng.standard_normal(means.shape), means)


@np.errstate(all="ignore")
def log_likelihoods_given(
    likelihood: ObservationModel, y: Array, outputs: Array, noise_ratios: Array
) -> Array:
    """Return the log likelihood of each row's y at each draw, (n, draws), on the host."""
    if likelihood.traits.is_for_classes:
        probabilities = likelihood.class_probabilities(outputs)
        return np.log(probabilities[np.arange(len(y)), y.astype(np.intp)])
    if likelihood.traits.conjugate:
        variances = likelihood.noise_variance * noise_ratios
        return (
            -((y[:, None] - outputs[:, 0]) ** 2 / variances + np.log(2 * math.pi * variances)) / 2
        )
    distribution = distribution_of_y(likelihood, *_flattened(likelihood, outputs))
    return distribution.logpdf(y.repeat(outputs.shape[2], axis=0)).reshape(len(y), -1)
