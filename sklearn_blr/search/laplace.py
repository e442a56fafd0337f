"""Build the first mixture, with a Laplace approximation at each minimum.

The function is probed along d axes through each minimum. The axes are rotated to the Hessian's
eigenvectors. Each is then rescaled until the function rises by half the temperature along it, as a
quadratic does at one standard deviation. The rescaling also gives a width where the Hessian gives
none: at a non-smooth minimum, on a flat bottom, and on a bound.

An array of `axes` has shape ``(K, d, d)``. Each column is an offset from the minimum.
"""

from __future__ import annotations

import math

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families.covariance.batched import DenseGaussians
from sklearn_blr.families.mixture import Categorical, GaussianMixture
from sklearn_blr.search.domain import Domain
from sklearn_blr.search.function import Function
from sklearn_blr.search.local_refinement import MIN_RELATIVE_CURVATURE
from sklearn_blr.search.minima import LocalOptima
from sklearn_blr.search.sites import expected_derivatives, min_points, whitened_points

# The largest factor by which one rescaling changes an axis. The factor assumes a quadratic, which
# may be far from the truth.
_MAX_RESCALING = 10.0
# The most rescalings of an axis. Together they can correct a guess by twelve orders of magnitude.
_N_RESCALINGS = 12
# An axis is final once it changes by less than this factor. The rule corrects what is left.
_CLOSE_ENOUGH = 1.25
# A probe that is this many temperatures below its minimum has reached another basin. A smaller fall
# may come from a minimum that is not exact.
_OTHER_BASIN = 0.01


def cost_per_minimum(function: Function) -> int:
    """Return the usual number of evaluations for the Laplace approximation at one minimum."""
    size = function.domain.size
    for_hessian = 0 if function.has_hessian else min_points(size, gradients=function.has_gradient)
    # Each axis is rescaled before and after the rotation, about twice, with two probes each time.
    return 8 * size + for_hessian


def laplace_mixture(
    function: Function, optima: LocalOptima, temperature: float, rng: np.random.Generator
) -> tuple[GaussianMixture, int]:
    """Return a mixture with a component at each optimum, and the number of measured components.

    If the budget does not cover all optima, the worst keep the widths that their descents guessed.
    """
    domain = function.domain
    # A narrower component could not be told from its mean in floating point.
    min_stds = 1e-14 * np.abs(optima.points) + 1e-100
    stds = np.clip(optima.widths * math.sqrt(temperature), min_stds, domain.max_std)
    axes = stds[:, None, :] * np.eye(domain.size)
    count = min(function.remaining // cost_per_minimum(function), len(axes))
    if count:
        measured = optima.select(np.arange(count))
        rescaled = _rescale_axes(function, measured, axes[:count], temperature)
        rotated = _rotate_axes(function, measured, rescaled, temperature, rng)
        axes[:count] = _rescale_axes(function, measured, rotated, temperature)
    components = DenseGaussians.from_axes(optima.points, axes)
    logits = (optima.values[0] - optima.values) / temperature + components.half_log_det()
    return GaussianMixture(components, Categorical.from_logits(logits)), count


def _limit_length(domain: Domain, offsets: Array) -> Array:
    """Shorten each row of `offsets` until no entry exceeds `Domain.max_std`."""
    return offsets / np.maximum(np.abs(offsets / domain.max_std).max(axis=-1, keepdims=True), 1)


def _rescale_axes(
    function: Function, optima: LocalOptima, axes: Array, temperature: float
) -> Array:
    """Rescale each axis until the function rises by about half the temperature along it."""
    domain, size = function.domain, function.domain.size
    offsets = _limit_length(domain, axes.mT.reshape(-1, size))
    centers = np.repeat(optima.points, size, axis=0)
    center_values = np.repeat(optima.values, size)
    pending = np.arange(len(offsets))
    max_factor = np.full(len(offsets), _MAX_RESCALING)
    last_factor = np.ones(len(offsets))
    for _ in range(_N_RESCALINGS):
        if not 0 < 2 * pending.size <= function.remaining:
            break
        probes, _ = domain.reflect(
            centers[pending] + np.stack([offsets[pending], -offsets[pending]])
        )
        rises = (function.values(probes) - center_values[pending]) / temperature
        # If one side is forbidden, the other side decides alone.
        rise = np.where(np.isinf(rises).any(axis=0), rises.min(axis=0), rises.mean(axis=0))
        factor = np.where(rise < -_OTHER_BASIN, 0.0, np.sqrt(0.5 / np.maximum(rise, 1e-12)))
        # After an overshoot the limit tightens, as in a bisection on the log scale.
        has_overshot = (factor - 1) * (last_factor[pending] - 1) < 0
        limit = np.where(has_overshot, np.sqrt(max_factor[pending]), max_factor[pending])
        factor = np.clip(factor, 1 / limit, limit)
        max_factor[pending] = limit
        last_factor[pending] = factor
        old_lengths = np.linalg.norm(offsets[pending], axis=1)
        offsets[pending] = _limit_length(domain, offsets[pending] * factor[:, None])
        change = np.log(np.linalg.norm(offsets[pending], axis=1) / old_lengths)
        pending = pending[np.abs(change) > math.log(_CLOSE_ENOUGH)]
    return offsets.reshape(axes.shape).mT


def _rotate_axes(
    function: Function,
    optima: LocalOptima,
    axes: Array,
    temperature: float,
    rng: np.random.Generator,
) -> Array:
    """Return axes that diagonalise the Hessian, at each optimum where it can be measured."""
    size = function.domain.size
    n_points = min_points(size, gradients=function.has_gradient)
    if function.has_hessian:
        hessians = axes.mT @ np.array([function.hessian(point) for point in optima.points]) @ axes
    elif size == 1 or len(axes) * n_points > function.remaining:
        return axes
    else:
        # The points stay close to the minimum, where the function is most nearly quadratic.
        nearby = DenseGaussians.from_axes(optima.points, axes / size)
        z = whitened_points(size, n_points, rng)
        points, signs = function.domain.reflect(nearby.points(z))
        values, gradients = function.evaluate(points, gradients=function.has_gradient)
        gradients = None if gradients is None else nearby.whiten_gradients(gradients * signs)
        hessians = expected_derivatives(z, values, gradients)[1] * size**2
    is_usable = np.isfinite(hessians).all(axis=(1, 2)) & hessians.any(axis=(1, 2))
    curvatures, eigenvectors = np.linalg.eigh(hessians[is_usable] / temperature)
    curvatures = np.abs(curvatures)
    largest = curvatures.max(axis=1, keepdims=True)
    curvatures = np.maximum(curvatures, MIN_RELATIVE_CURVATURE * largest)
    # The rescaled axes imply a curvature of about 1. A flat bottom shows far less, and then only
    # the ratios of its curvatures are used.
    curvatures /= np.minimum(largest, 1)
    rotated = axes.copy()
    rotated[is_usable] = axes[is_usable] @ eigenvectors / np.sqrt(curvatures)[:, None, :]
    return rotated
