"""The overlap term that a mixture's entropy adds to the loss of each component.

The term is minus the log of the component's responsibility. It pushes overlapping components apart,
and is zero for a component that overlaps no other. Any covariance structure will do.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.linalg import vecdot
from sklearn_blr.backend.quadrature import normal_points
from sklearn_blr.backend.special import log_sum_exp
from sklearn_blr.families import Gaussian
from sklearn_blr.rule import Natural

# The number of points at which the overlap is estimated trades its accuracy against time.
_MOST_POINTS = 256
_MAX_COORDINATES = 2**20  # points x weights. Larger models get fewer points, to bound the memory.
_FEWEST_POINTS = 16  # With fewer, the estimate would be mostly noise.


def overlap_points(n_weights: int) -> Array:
    """Return standard normal points ``(n, weights)``, which are the same in every fit."""
    if 2 * n_weights <= _MOST_POINTS:
        return normal_points(n_weights, _MOST_POINTS, cover_tails=False)[0]
    n_points = min(max(_MAX_COORDINATES // n_weights, _FEWEST_POINTS), _MOST_POINTS)
    half = np.random.RandomState(0).standard_normal((n_points // 2, n_weights))
    return np.concatenate([half, -half])


def log_densities(
    components: Sequence[Gaussian], sampled: Gaussian, z: Array
) -> tuple[Array, Array]:
    """Return the log density of each of K components at n points, and its gradient.

    The points are `z`, transformed to follow the `sampled` Gaussian. The results have the shapes
    ``(K, n)`` and ``(K, n, weights)``. The log densities omit a constant that is the same for all.
    """
    xp = namespace(z)
    points = sampled.mean + sampled.covariance.unwhiten_shifts(z)
    values, gradients = [], []
    for q in components:
        differences = q.mean - points
        gradients.append(q.precision.times_rows(differences))
        values.append(-vecdot(differences, gradients[-1]) / 2 - q.entropy())
    return xp.stack(values), xp.stack(gradients)


def log_responsibilities(log_densities: Array, log_weights: Array) -> Array:
    """Return the log probability ``(K, n)`` that each point came from each component."""
    terms = log_densities + log_weights[:, None]
    return terms - log_sum_exp(terms, axis=0)


def overlap(
    components: Sequence[Gaussian], log_weights: Array, index: int, z: Array
) -> tuple[Natural, float]:
    """Return the site and the expected value of the overlap term of component `index`.

    The term's derivatives at each point are exact. Only the average over the points is an estimate.
    """
    xp = namespace(z)
    component = components[index]
    values, gradients = log_densities(components, component, z)
    logs = log_responsibilities(values, log_weights)
    responsibilities = xp.exp(logs)[..., None]
    n_points = z.shape[0]
    score = xp.sum(responsibilities * gradients, axis=0)
    deviations = xp.reshape(
        xp.sqrt(responsibilities / n_points) * (gradients - score), (-1, z.shape[1])
    )
    curvature = component.covariance.structure.gram(deviations, deviations) + component.precision
    for other, q in enumerate(components):
        curvature -= float(xp.mean(responsibilities[other, ...])) * q.precision
    gradient = xp.mean(score - gradients[index, ...], axis=0)
    return Natural((-gradient, curvature)), -float(xp.mean(logs[index, :]))
