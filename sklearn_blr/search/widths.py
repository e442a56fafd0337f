"""The Gaussian at each minimum that the joint fit starts from.

It is Laplace's, with each axis then stretched until the function rises by half the temperature
along it. That also gives a width to a kink, a flat bottom and a minimum on a bound.
"""

from __future__ import annotations

import math

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families.mixture import Categorical, GaussianMixture, Gaussians
from sklearn_blr.search.domain import Domain
from sklearn_blr.search.function import Function
from sklearn_blr.search.minima import Ends
from sklearn_blr.search.sites import least_points, quadratic, standard_points

_N_STRETCHES, _MAX_STRETCH = 12, 10.0
_CLOSE_ENOUGH = 1.25  # a stretch that is not worth checking
_LEAST_CURVATURE = 1e-12  # as a share of the greatest


def usual_cost(function: Function) -> int:
    """Evaluations for one minimum."""
    size = function.domain.size
    curvature = 0 if function.has_hessian else least_points(size, gradients=function.has_gradient)
    return 8 * size + curvature


def laplace_mixture(
    function: Function, ends: Ends, temperature: float, rng: np.random.Generator
) -> tuple[GaussianMixture, int]:
    """Also tells how many were measured. Past the budget, the rest keep their descent's guess."""
    domain = function.domain
    stds = np.clip(ends.widths * math.sqrt(temperature), _narrowest(ends.points), domain.widest)
    roots = stds[:, None, :] * np.eye(domain.size)
    count = min(function.remaining // usual_cost(function), len(roots))
    if count:
        measured = ends.where(np.arange(count))
        axes = _stretched(function, measured, roots[:count], temperature)
        axes = _turned(function, measured, axes, temperature, rng)
        roots[:count] = _stretched(function, measured, axes, temperature)
    logits = (ends.values[0] - ends.values) / temperature + np.linalg.slogdet(roots).logabsdet
    return GaussianMixture(Gaussians(ends.points, roots), Categorical.from_logits(logits)), count


def _narrowest(points: Array) -> Array:
    return 1e-14 * np.abs(points) + 1e-100


def _within(domain: Domain, steps: Array) -> Array:
    """Each row, shortened to the widest that a component may be."""
    return steps / np.maximum(np.abs(steps / domain.widest).max(axis=-1, keepdims=True), 1)


def _stretched(function: Function, ends: Ends, roots: Array, temperature: float) -> Array:
    domain, size = function.domain, function.domain.size
    steps = _within(domain, roots.mT.reshape(-1, size))
    centers, floors = np.repeat(ends.points, size, axis=0), np.repeat(ends.values, size)
    pending, limit = np.arange(len(steps)), np.full(len(steps), _MAX_STRETCH)
    last = np.ones(len(steps))
    for _ in range(_N_STRETCHES):
        if not 0 < 2 * pending.size <= function.remaining:
            break
        sides = centers[pending] + np.stack([steps[pending], -steps[pending]])
        rises = (function.values(domain.reflect(sides)[0]) - floors[pending]) / temperature
        # Beside a wall, the open side tells. A fall means that the step has left the basin.
        rise = np.where(np.isinf(rises).any(axis=0), rises.min(axis=0), rises.mean(axis=0))
        stretch = np.where(rise < -0.01, 0.0, np.sqrt(0.5 / np.maximum(rise, 1e-12)))
        overshot = (stretch - 1) * (last[pending] - 1) < 0
        limit[pending] = np.where(overshot, np.sqrt(limit[pending]), limit[pending])
        last[pending] = stretch = np.clip(stretch, 1 / limit[pending], limit[pending])
        before = np.linalg.norm(steps[pending], axis=1)
        steps[pending] = _within(domain, steps[pending] * stretch[:, None])
        change = np.log(np.linalg.norm(steps[pending], axis=1) / before)
        pending = pending[np.abs(change) > math.log(_CLOSE_ENOUGH)]
    return steps.reshape(roots.shape).mT


def _turned(
    function: Function, ends: Ends, roots: Array, temperature: float, rng: np.random.Generator
) -> Array:
    """Roots along the principal axes of the curvature, where it can be measured."""
    size = function.domain.size
    n_points = least_points(size, gradients=function.has_gradient)
    if function.has_hessian:
        curvature = roots.mT @ np.array([function.hessian(point) for point in ends.points]) @ roots
    elif size == 1 or len(roots) * n_points > function.remaining:
        return roots
    else:
        z, near = standard_points(size, n_points, rng), roots / size
        points, signs = function.domain.reflect(Gaussians(ends.points, near).points(z))
        values, gradients = function.evaluate(points, gradients=function.has_gradient)
        gradients = None if gradients is None else gradients * signs @ near
        curvature = quadratic(z, values, gradients)[1] * size**2
    usable = np.isfinite(curvature).all(axis=(1, 2)) & curvature.any(axis=(1, 2))
    sizes, axes = np.linalg.eigh(curvature[usable] / temperature)
    sizes = np.maximum(np.abs(sizes), _LEAST_CURVATURE * np.abs(sizes).max(axis=1, keepdims=True))
    # A flat bottom or a kink has no curvature of the right size, so the axes' own sets it.
    sizes /= np.minimum(sizes.max(axis=1, keepdims=True), 1)
    turned = roots.copy()
    turned[usable] = roots[usable] @ axes / np.sqrt(sizes)[:, None, :]
    return turned
