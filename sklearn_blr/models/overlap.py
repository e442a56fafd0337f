"""What a mixture's entropy adds to the loss of one component: minus its log responsibility.

This term pushes components apart where they overlap, and is zero where they do not. It serves any
of a model's Gaussians, with full, block or diagonal covariances.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.special import log_sum_exp
from sklearn_blr.expectations import normal_points
from sklearn_blr.families import Gaussian
from sklearn_blr.rule import Natural

_MOST_POINTS, _FEWEST_POINTS, _MAX_COORDINATES = 256, 16, 2**20


def overlap_points(n_weights: int) -> Array:
    """Standard normal points that are the same in every fit."""
    if 2 * n_weights <= _MOST_POINTS:
        return normal_points(n_weights, _MOST_POINTS, widen=False)[0]
    n_points = min(max(_MAX_COORDINATES // n_weights, _FEWEST_POINTS), _MOST_POINTS)
    half = np.random.RandomState(0).standard_normal((n_points // 2, n_weights))
    return np.concatenate([half, -half])


def _by_block(rows: Array, n_blocks: int) -> Array:
    """``(n, d)`` as ``(blocks, n, d / blocks)``."""
    xp = namespace(rows)
    return xp.permute_dims(xp.reshape(rows, (rows.shape[0], n_blocks, -1)), (1, 0, 2))


def _times(matrix: Array, rows: Array) -> Array:
    """A diagonal or block-diagonal matrix times each row."""
    if matrix.ndim == 1:
        return rows * matrix
    xp, products = namespace(rows), _by_block(rows, matrix.shape[0]) @ matrix.mT
    return xp.reshape(xp.permute_dims(products, (1, 0, 2)), rows.shape)


def _precision(q: Gaussian) -> Array:
    return q.natural().parts[1]


def precision_times(q: Gaussian, vector: Array) -> Array:
    return _times(_precision(q), vector[None, :])[0, :]


def log_densities(components: Sequence[Gaussian], own: Gaussian, z: Array) -> tuple[Array, Array]:
    """At the points of `own`, each component's log density ``(K, n)`` and its gradient.

    The densities lack one constant, which is the same for all.
    """
    xp, points = namespace(z), own.mean + _times(own.root, z)
    values, gradients = [], []
    for q in components:
        gaps = q.mean - points
        gradients.append(_times(_precision(q), gaps))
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
    if own.root.ndim == 1:
        curvature = xp.sum(deviations**2, axis=0)
    else:
        blocks = _by_block(deviations, own.root.shape[0])
        curvature = blocks.mT @ blocks
    curvature += _precision(own)
    for other, q in enumerate(components):
        curvature -= xp.mean(shares[other, ...]) * _precision(q)
    slope = xp.mean(score - gradients[index, ...], axis=0)
    return Natural((-slope, curvature)), -float(xp.mean(log_shares[index, :]))
