"""Sites for a loss that can only be evaluated, from its values or gradients at points.

They are in each component's standard coordinates z, as `families.mixture` has them.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend.linalg import identity
from sklearn_blr.backend.quadrature import normal_points
from sklearn_blr.families.mixture import GaussianMixture
from sklearn_blr.rule import Natural

# Past this, a step's values measure only part of the curvature, at a cost linear in d.
FULL_CURVATURE_DIMENSIONS = 20
_IMPASSABLE_NATS = 5.0  # how far above a component's other points one without a value counts


def least_points(n_dimensions: int, *, gradients: bool) -> int:
    """A power of two that determines a site with some points to spare."""
    pairs = n_dimensions + 1 if gradients else 2 * n_dimensions + 2
    if not gradients and n_dimensions <= FULL_CURVATURE_DIMENSIONS:
        pairs = max(pairs, math.ceil(0.75 * n_dimensions * (n_dimensions + 1)))
    return 2 << (pairs - 1).bit_length()


def standard_points(n_dimensions: int, n_points: int, rng: np.random.Generator) -> Array:
    """Points, turned at random, whose first three moments are a standard normal's.

    That is under `point_weights`. They reach into the tails, where a poor fit shows first.
    """
    turn, triangle = np.linalg.qr(rng.standard_normal((n_dimensions, n_dimensions)))
    return normal_points(n_dimensions, n_points)[0] @ (turn * np.sign(np.diag(triangle)))


def point_weights(z: Array) -> Array:
    return like(normal_points(z.shape[1], z.shape[0])[1], z)


@lru_cache(maxsize=4)
def _curvature_operator(n_dimensions: int, n_points: int) -> tuple[Array, Array]:
    """Least squares for ``c + z' D z / 2`` on the pairs of `standard_points`, however turned.

    D is a multiple of the identity plus a traceless sum of the points' outer products. The first
    result maps values to that multiple, the second to the products' coefficients. Too few points
    give the least traceless part that fits them, as in Powell's least-change updates.
    """
    z, weights = (part[: n_points // 2] for part in normal_points(n_dimensions, n_points))
    squares, scale = np.vecdot(z, z), np.sqrt(weights)[:, None]
    radial = scale * np.column_stack([np.ones_like(squares), squares / 2])
    radial_fit = np.linalg.pinv(radial)
    beyond = (np.eye(len(z)) - radial @ radial_fit) * scale.T
    kernel = ((z @ z.T) ** 2 - np.outer(squares, squares) / n_dimensions) / 2
    multiple = radial_fit[1] * scale[:, 0]
    if n_dimensions == 1:
        return multiple, np.zeros_like(kernel)
    inverse = np.linalg.pinv(beyond @ kernel @ beyond.T, rtol=1e-10, hermitian=True)
    coefficients = beyond.T @ inverse @ beyond
    return multiple - multiple @ kernel @ coefficients, coefficients


def _from_values(z: Array, values: Array) -> tuple[Array, Array]:
    """Each row of `values` gives the slope and curvature of a quadratic."""
    xp, (n_points, size) = namespace(z), z.shape
    half = z[: n_points // 2, :]
    values = values - xp.mean(values, axis=1, keepdims=True)
    even = (values[:, : n_points // 2] + values[:, n_points // 2 :]) / 2
    to_multiple, to_coefficients = (like(part, z) for part in _curvature_operator(size, n_points))
    coefficients = even @ to_coefficients
    multiple = even @ to_multiple - coefficients @ xp.vecdot(half, half) / size
    curvature = (half.T * coefficients[:, None, :]) @ half
    return (values * point_weights(z)) @ z, curvature + multiple[:, None, None] * identity(size, z)


def _from_gradients(z: Array, gradients: Array) -> tuple[Array, Array]:
    """The same by Stein's lemma."""
    weights = point_weights(z)
    moments = (z.T * weights) @ gradients
    return weights @ gradients, (moments + moments.mT) / 2


def quadratic(z: Array, values: Array, gradients: Array | None) -> tuple[Array, Array]:
    """Mean slope ``(K, d)`` and curvature ``(K, d, d)``, from `standard_points` z."""
    return _from_values(z, values) if gradients is None else _from_gradients(z, gradients)


class Survey(NamedTuple):
    """`excess` is the loss plus log q at each point, ``(K, n)``: constant if q is exact."""

    target: Natural
    excess: Array


class Sample(NamedTuple):
    """Points ``(K, n, d)`` of each component, and their weights, which are zero where q is cut off.

    They are ``components.points(z)``, except for the components that are marked as `moved`.
    """

    z: Array
    points: Array
    weights: Array
    moved: Array


def survey(q: GaussianMixture, sample: Sample, losses: Array, gradients: Array | None) -> Survey:
    """The rule's target, from the loss at the sample's points.

    Each component's site is that of the loss minus its log responsibility. That is the excess
    minus its own log density, which is quadratic, so only the excess has to be estimated, and the
    noise vanishes as q becomes exact. A loss may be infinite. Points without weight pull in no
    direction, which gives the gradient for a q that is cut off there.
    """
    z, points, weights, moved = sample
    xp, size, kept = namespace(z), z.shape[1], weights > 0
    log_q, score = q.log_density(xp.reshape(points, (-1, size)), gradient=gradients is not None)
    excess = _walled(losses + xp.reshape(log_q, losses.shape))
    weights = weights / xp.sum(weights, axis=1, keepdims=True)
    means = xp.vecdot(excess, weights)[:, None]
    excess = xp.where(kept, excess, means)
    whole = xp.all(xp.isfinite(losses) & kept, axis=1)
    if gradients is not None:
        gradients = (gradients + xp.reshape(score, gradients.shape)) @ q.components.roots
        whole = whole & xp.all(xp.isfinite(gradients), axis=(1, 2))
    site = quadratic(z, excess, gradients)
    if gradients is not None and not bool(xp.all(whole)):  # Gradients cannot see an edge.
        site = _either(whole, site, _from_values(z, excess))
    if bool(xp.any(moved)):  # Their points have no pattern, which leaves the plain covariances.
        own = (points - q.components.means[:, None, :]) @ q.inverse_roots.mT
        pulls = (weights * (excess - means))[..., None] * own
        site = _either(moved, (xp.sum(pulls, axis=1), pulls.mT @ own), site)
    logits = q.shares.log_weights - means[:, 0]
    return Survey(Natural((-site[0], identity(size, z) + site[1], logits)), excess)


def _either(first: Array, a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    xp = namespace(first)
    return xp.where(first[:, None], a[0], b[0]), xp.where(first[:, None, None], a[1], b[1])


def _walled(excess: Array) -> Array:
    """Points without a value get a finite one that is worse than their component's others."""
    xp = namespace(excess)
    finite = xp.isfinite(excess)
    if bool(xp.all(finite)):
        return excess
    worst = xp.max(xp.where(finite, excess, -math.inf), axis=1, keepdims=True)
    worst = xp.where(xp.isfinite(worst), worst, xp.max(worst))
    return xp.where(finite, excess, xp.where(xp.isfinite(worst), worst, 0.0) + _IMPASSABLE_NATS)


def ranked_moments(z: Array, losses: Array, *, diagonal: bool) -> tuple[Array, Array, float]:
    """Slope and curvature when ranks stand in for the losses ``(K, n)`` at `z` ``(K, n, d)``.

    That makes the rule natural evolution strategies (Wierstra et al., 2014), which no rescaling of
    the loss can mislead. The third result is the effective number of points behind the slope.
    """
    xp, n_points = namespace(z), z.shape[1]
    utilities = np.log((n_points + 1) / 2) - np.log(np.arange(1, n_points + 1))
    gains, costs = np.maximum(utilities, 0), np.minimum(utilities, 0)
    gains, costs = gains / gains.sum(), costs / -costs.sum()
    z = xp.take_along_axis(z, xp.argsort(losses, axis=1)[..., None], axis=1)
    contrast = like(-(gains + costs), z)
    curvature = contrast @ (z * z) if diagonal else (z.mT * contrast) @ z
    return -(like(gains, z) @ z), curvature, 1 / float(gains @ gains)
