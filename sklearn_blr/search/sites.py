"""Estimate the rule's target for a mixture, from a function's values or gradients at points.

A component's site is the expected gradient and Hessian of its loss. Everything here is in each
component's whitened coordinates z, which `families.covariance.batched` defines.

The *log ratio* at a point is the loss plus log q, which is ``log(q / p)`` for the unnormalised
target density p. The log ratio is constant if q is exact.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend.linalg import identity, vecdot
from sklearn_blr.backend.quadrature import normal_points
from sklearn_blr.families.mixture import GaussianMixture
from sklearn_blr.rule import Natural

# A whole Hessian takes on the order of d^2 values. In more dimensions than this, a step measures
# only a part of it, at a cost linear in d.
FULL_CURVATURE_DIMENSIONS = 20
# A point without a finite value counts as this many nats worse than its component's worst other
# point. That pushes the component away, without drowning what the other points say.
_FORBIDDEN_PENALTY = 5.0


class Sample(NamedTuple):
    """The `points` ``(K, n, d)`` of each component, and their quadrature `weights` ``(K, n)``.

    The points are ``components.points(z)``, and a point outside the bounds has zero weight. The
    exceptions are the components marked in `is_truncated`, ``(K,)``. Much of their mass is outside
    the bounds, so they have importance samples from within the bounds instead.
    """

    z: Array
    points: Array
    weights: Array
    is_truncated: Array


class TargetEstimate(NamedTuple):
    """The `target` for `trusted_step`, and the log ratio at each point, ``(K, n)``."""

    target: Natural
    log_ratios: Array


def min_points(n_dimensions: int, *, gradients: bool) -> int:
    """Return the number of points that one site needs: a power of two, with some to spare."""
    n_pairs = n_dimensions + 1 if gradients else 2 * n_dimensions + 2
    if not gradients and n_dimensions <= FULL_CURVATURE_DIMENSIONS:
        # This is 1.5 antithetic pairs for each distinct entry of the Hessian.
        n_pairs = max(n_pairs, math.ceil(0.75 * n_dimensions * (n_dimensions + 1)))
    return 2 << (n_pairs - 1).bit_length()


def whitened_points(n_dimensions: int, n_points: int, rng: np.random.Generator) -> Array:
    """Return randomly rotated quadrature points ``(n_points, d)`` for a standard normal.

    Under `point_weights`, their first three moments are exact. They reach into the tails, where a
    poor fit shows first.
    """
    rotation, triangle = np.linalg.qr(rng.standard_normal((n_dimensions, n_dimensions)))
    return normal_points(n_dimensions, n_points)[0] @ (rotation * np.sign(np.diag(triangle)))


def point_weights(z: Array) -> Array:
    """Return the quadrature weights ``(n,)`` of the `whitened_points` z."""
    return like(normal_points(z.shape[1], z.shape[0])[1], z)


@lru_cache(maxsize=4)
def _curvature_operator(n_dimensions: int, n_points: int) -> tuple[Array, Array]:
    """Return the linear maps that fit ``c + z' D z / 2`` to the mean values of antithetic pairs.

    The fit is by weighted least squares, and the maps hold for any rotation of the points. D is a
    multiple of the identity, plus the traceless part of a weighted sum of the points' outer
    products. The first map gives the multiple, and the second gives the coefficients of the sum.
    With too few points to determine D, the traceless part is the smallest that fits, as in Powell's
    least-change updates.
    """
    z, weights = (part[: n_points // 2] for part in normal_points(n_dimensions, n_points))
    squares = np.vecdot(z, z)
    scale = np.sqrt(weights)[:, None]
    radial = scale * np.column_stack([np.ones_like(squares), squares / 2])
    radial_fit = np.linalg.pinv(radial)
    to_residuals = (np.eye(len(z)) - radial @ radial_fit) * scale.T
    kernel = ((z @ z.T) ** 2 - np.outer(squares, squares) / n_dimensions) / 2
    multiple = radial_fit[1] * scale[:, 0]
    if n_dimensions == 1:
        return multiple, np.zeros_like(kernel)
    inverse = np.linalg.pinv(to_residuals @ kernel @ to_residuals.T, rtol=1e-10, hermitian=True)
    coefficients = to_residuals.T @ inverse @ to_residuals
    return multiple - multiple @ kernel @ coefficients, coefficients


def _from_values(z: Array, values: Array) -> tuple[Array, Array]:
    """Return the gradient and Hessian of a quadratic fitted to each row of `values`, ``(K, n)``."""
    xp = namespace(z)
    n_points, size = z.shape
    half = z[: n_points // 2, :]
    values = values - xp.mean(values, axis=1, keepdims=True)
    pair_means = (values[:, : n_points // 2] + values[:, n_points // 2 :]) / 2
    to_multiple, to_coefficients = (like(part, z) for part in _curvature_operator(size, n_points))
    coefficients = pair_means @ to_coefficients
    multiple = pair_means @ to_multiple - coefficients @ vecdot(half, half) / size
    curvature = (half.T * coefficients[:, None, :]) @ half
    return (values * point_weights(z)) @ z, curvature + multiple[:, None, None] * identity(size, z)


def _from_gradients(z: Array, gradients: Array) -> tuple[Array, Array]:
    """Return the expected gradient and Hessian by Stein's lemma, from `gradients` ``(K, n, d)``."""
    weights = point_weights(z)
    moments = (z.T * weights) @ gradients
    return weights @ gradients, (moments + moments.mT) / 2


def expected_derivatives(z: Array, values: Array, gradients: Array | None) -> tuple[Array, Array]:
    """Return the expected gradients ``(K, d)`` and Hessians ``(K, d, d)`` of K functions.

    The functions' `values` ``(K, n)``, and their `gradients` if known, are at `whitened_points` z.
    """
    return _from_values(z, values) if gradients is None else _from_gradients(z, gradients)


def estimate_target(
    q: GaussianMixture, sample: Sample, losses: Array, gradients: Array | None
) -> TargetEstimate:
    """Estimate the rule's target from the `losses` ``(K, n)`` at the sample's points.

    A component's site is that of the loss minus the component's log responsibility. Up to a
    constant, this equals the log ratio minus the component's own log density. The log density is
    quadratic, so only the log ratio has to be estimated, and the noise vanishes as q becomes exact.

    A loss may be infinite. Points with zero weight are given their component's mean log ratio, so
    they add nothing to the gradient. That is the right gradient for a q truncated at the bounds.
    """
    z, points, weights, is_truncated = sample
    xp = namespace(z)
    size = z.shape[1]
    is_inside = weights > 0
    log_q, score = q.log_density(xp.reshape(points, (-1, size)), gradient=gradients is not None)
    log_ratios = _with_finite_penalties(losses + xp.reshape(log_q, losses.shape))
    weights = weights / xp.sum(weights, axis=1, keepdims=True)
    means = vecdot(log_ratios, weights)[:, None]
    log_ratios = xp.where(is_inside, log_ratios, means)
    is_smooth = xp.all(xp.isfinite(losses) & is_inside, axis=1)
    if gradients is not None:
        gradients = q.components.whiten_gradients(gradients + xp.reshape(score, gradients.shape))
        is_smooth = is_smooth & xp.all(xp.isfinite(gradients), axis=(1, 2))
    derivatives = expected_derivatives(z, log_ratios, gradients)
    if gradients is not None and not bool(xp.all(is_smooth)):
        # Gradients do not show the jump at a bound or at a forbidden region, but values do.
        derivatives = _where(is_smooth, derivatives, _from_values(z, log_ratios))
    if bool(xp.any(is_truncated)):
        # Importance samples are not antithetic, so they need the score-function estimator.
        whitened = q.components.whiten(points)
        terms = (weights * (log_ratios - means))[..., None] * whitened
        derivatives = _where(
            is_truncated, (xp.sum(terms, axis=1), terms.mT @ whitened), derivatives
        )
    gradient, hessian = derivatives
    logits = q.mixing.log_weights - means[:, 0]
    return TargetEstimate(Natural((-gradient, identity(size, z) + hessian, logits)), log_ratios)


def _where(
    condition: Array, chosen: tuple[Array, Array], other: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Choose between two pairs of gradients and Hessians, for each component."""
    xp = namespace(condition)
    return (
        xp.where(condition[:, None], chosen[0], other[0]),
        xp.where(condition[:, None, None], chosen[1], other[1]),
    )


def _with_finite_penalties(log_ratios: Array) -> Array:
    """Replace each log ratio that is not finite by one worse than its component's others."""
    xp = namespace(log_ratios)
    is_finite = xp.isfinite(log_ratios)
    if bool(xp.all(is_finite)):
        return log_ratios
    worst = xp.max(xp.where(is_finite, log_ratios, -math.inf), axis=1, keepdims=True)
    worst = xp.where(xp.isfinite(worst), worst, xp.max(worst))
    penalties = xp.where(xp.isfinite(worst), worst, 0.0) + _FORBIDDEN_PENALTY
    return xp.where(is_finite, log_ratios, penalties)
