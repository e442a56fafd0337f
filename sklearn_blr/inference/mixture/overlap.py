"""What a mixture's entropy adds to the loss of one component: minus its log responsibility.

This term pushes components apart where they overlap, and is zero where they do not. It serves any
of a model's Gaussians, with full, block or diagonal covariances.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.quadrature import normal_points
from sklearn_blr.backend.special import log_sum_exp
from sklearn_blr.families import Gaussian
from sklearn_blr.rule import Natural

_MOST_POINTS, _FEWEST_POINTS, _MAX_COORDINATES = 256, 16, 2**20


def overlap_points(n_weights: int) -> Array:
    """Standard normal points that are the same in every fit."""
    if 2 * n_weights <= _MOST_POINTS:
        return normal_points(n_weights, _MOST_POINTS, cover_tails=False)[0]
    n_points = min(max(_MAX_COORDINATES // n_weights, _FEWEST_POINTS), _MOST_POINTS)
    half = np.random.RandomState(0).standard_normal((n_points // 2, n_weights))
    return np.concatenate([half, -half])


def log_densities(components: Sequence[Gaussian], own: Gaussian, z: Array) -> tuple[Array, Array]:
    """At the points of `own`, each component's log density ``(K, n)`` and its gradient.

    The densities lack one constant, which is the same for all.
    """
    xp, points = namespace(z), own.mean + own.covariance.unwhiten_shifts(z)
    values, gradients = [], []
    for q in components:
        gaps = q.mean - points
        gradients.append(q.precision.times_rows(gaps))
        values.append(-xp.vecdot(gaps, gradients[-1]) / 2 - q.entropy())
    return xp.stack(values), xp.stack(gradients)


def log_responsibilities(log_densities: Array, log_weights: Array) -> Array:
    """``(K, n)``, from the components' `log_densities`."""
    terms = log_densities + log_weights[:, None]
    return terms - log_sum_exp(terms, axis=0)


def overlap(
    components: Sequence[Gaussian], log_weights: Array, index: int, z: Array
) -> tuple[Natural, float]:
    """The site and the mean of one component's term. Its derivatives at the points are exact."""
    xp, own = namespace(z), components[index]
    values, gradients = log_densities(components, own, z)
    log_shares = log_responsibilities(values, log_weights)
    shares, n_points = xp.exp(log_shares)[..., None], z.shape[0]
    score = xp.sum(shares * gradients, axis=0)
    deviations = xp.reshape(xp.sqrt(shares / n_points) * (gradients - score), (-1, z.shape[1]))
    curvature = own.covariance.structure.gram(deviations, deviations) + own.precision
    for other, q in enumerate(components):
        curvature -= float(xp.mean(shares[other, ...])) * q.precision
    slope = xp.mean(score - gradients[index, ...], axis=0)
    return Natural((-slope, curvature)), -float(xp.mean(log_shares[index, :]))
