"""Derivative-free descents by natural evolution strategies (Wierstra et al., 2014).

Each descent samples from its own Gaussian, and moves the Gaussian towards the better points. A wide
Gaussian averages over a rugged or noisy surface, and narrows as it nears a minimum. The rates and
the control of the step size follow CMA-ES (Hansen, 2016).

These updates are not the Bayesian learning rule. They use ranks in place of values, and have no
entropy term, so the Gaussians approximate no distribution.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.families.covariance.batched import DenseGaussians, DiagonalGaussians
from sklearn_blr.rule import Natural
from sklearn_blr.search.domain import ESCAPE_DISTANCE
from sklearn_blr.search.function import BudgetSpent, Function
from sklearn_blr.search.minima import LocalOptima, Minima
from sklearn_blr.search.sites import FULL_CURVATURE_DIMENSIONS

# A descent has converged once its median value is within this fraction of `Minima.value_scale` of
# its lowest value. Local refinement supplies the remaining digits more cheaply.
_CONVERGED_RANGE = 1e-11
# A descent that cannot become the best stops at this larger fraction, to save evaluations.
_ROUGH_RANGE = 1e-4
# The number of steps between tests for stopping, which cost about as much arithmetic as a step.
_CHECK_EVERY = 4
# A Gaussian that has shrunk to this fraction of its first size is unlikely to change its basin.
_COMMITTED_SIZE = 0.25
# A known minimum lies inside a Gaussian if its mean squared z-score is below this. A typical sample
# has 1.
_INSIDE = 2
# The covariance's rate is at most this, so that one noisy generation never replaces the covariance.
_MAX_COVARIANCE_RATE = 0.5
# The factor by which a Gaussian shrinks when none of its points has a finite value.
_SHRINK_WHEN_LOST = 0.5

Gaussians: TypeAlias = DenseGaussians | DiagonalGaussians


@dataclass(frozen=True)
class _Descents:
    """The state of K independent descents. Every array has one row for each."""

    gaussians: Gaussians
    # The evolution path: a decaying sum of the mean's steps, with unit variance if they are random.
    path: Array
    initial_stds: Array
    best_points: Array
    best_values: Array
    # The number of steps since the median value last reached a new low.
    n_stalled: Array
    lowest_median: Array

    def select(self, chosen: Array) -> _Descents:
        gaussians, *arrays = vars(self).values()
        return _Descents(gaussians.select(chosen), *(array[chosen] for array in arrays))


def min_population(size: int) -> int:
    """Return the fewest points for a step in `size` dimensions. It is close to CMA-ES's default."""
    return 2 * (3 + int(1.5 * math.log(size)))


def isotropic_gaussians(points: Array, stds: Array) -> Gaussians:
    """Return a Gaussian at each of `points`, ``(K, d)``. `stds` has one entry each, or one for all.

    In many dimensions the covariances are diagonal, because a full one would be too slow to learn.
    """
    structure = DiagonalGaussians if points.shape[1] > FULL_CURVATURE_DIMENSIONS else DenseGaussians
    return structure.from_stds(points, np.reshape(stds, (-1, 1)) * np.ones_like(points))


def evolve(
    minima: Minima, gaussians: Gaussians, n_points: int, rng: np.random.Generator
) -> LocalOptima:
    """Descend from each of K `gaussians`, with `n_points` evaluations in each step.

    The result leaves out the descents that run out of evaluations or steps, and those that approach
    one of the best known minima.
    """
    function = minima.function
    points, _ = function.domain.reflect(gaussians.means)
    count, size = points.shape
    # The covariance learns more slowly the more parameters it has.
    learning_time = 3 * size if size > FULL_CURVATURE_DIMENSIONS else (size + 2) ** 2
    descents = _Descents(
        gaussians=gaussians,
        path=np.zeros_like(points),
        initial_stds=gaussians.stds.max(axis=1),
        best_points=points,
        best_values=np.full(count, math.inf),
        n_stalled=np.zeros(count),
        lowest_median=np.full(count, math.inf),
    )
    # This limit is a safeguard. The tests in `_stopped` normally end a descent long before it.
    max_steps = 400 + 100 * size
    finished = [LocalOptima.empty(size)]
    with suppress(BudgetSpent, InvalidCandidate):
        for n_steps in range(1, max_steps):
            if len(descents.path) * n_points > function.remaining >= n_points:
                n_affordable = function.remaining // n_points
                descents = descents.select(np.argsort(descents.best_values)[:n_affordable])
            descents, sorted_values = _generation(function, descents, n_points, learning_time, rng)
            if n_steps % _CHECK_EVERY:
                continue
            optima, has_stopped = _stopped(minima, descents, sorted_values)
            finished.append(optima.select(has_stopped))
            descents = descents.select(~has_stopped & ~_approaches_known(minima, descents))
            if not len(descents.path):
                break
    optima = LocalOptima.join(finished)
    return optima.select(np.isfinite(optima.values))


def _generation(
    function: Function,
    descents: _Descents,
    n_points: int,
    learning_time: int,
    rng: np.random.Generator,
) -> tuple[_Descents, Array]:
    """Take one step of each descent. Also return its values, ``(K, n_points)``, in rising order."""
    gaussians = descents.gaussians
    count, size = descents.path.shape
    z = rng.standard_normal((count, n_points, size))
    points, _ = function.domain.reflect(gaussians.points(z))
    values = function.values(points)
    direction, curvature, n_effective = _ranked_moments(gaussians, z, values)

    rate = min(2 * n_effective / (learning_time + n_effective), _MAX_COVARIANCE_RATE)
    current = gaussians.natural()
    # The squared term keeps the precision positive-definite (Lin et al., 2020).
    precision = current.parts[1] + curvature + rate / 2 * gaussians.matrix_square(curvature)
    # Only the precision is averaged over generations. Dividing by the rate gives the mean, which
    # has far fewer parameters, a whole step.
    estimate = Natural((direction / rate, precision))
    moved = gaussians.with_natural((1 - rate) * current + rate * estimate)

    path, growth = _adapt_step_size(descents.path, direction, n_effective)
    sorted_values = np.sort(values, axis=1)
    lowest, median = sorted_values[:, 0], sorted_values[:, n_points // 2]
    # A descent without any finite value returns to its best point, with a narrower Gaussian.
    is_lost = np.isinf(lowest)
    growth[is_lost] = _SHRINK_WHEN_LOST
    growth = np.minimum(growth, (function.domain.max_std / moved.stds).min(axis=1))

    lowest_points = points[np.arange(count), values.argmin(axis=1)]
    has_improved = lowest < descents.best_values
    best_points = np.where(has_improved[:, None], lowest_points, descents.best_points)
    means = np.where(is_lost[:, None], best_points, moved.means)
    updated = _Descents(
        gaussians=moved.with_means(means).scaled(growth),
        path=path,
        initial_stds=descents.initial_stds,
        best_points=best_points,
        best_values=np.minimum(lowest, descents.best_values),
        n_stalled=np.where(median < descents.lowest_median, 0, descents.n_stalled + 1),
        lowest_median=np.minimum(median, descents.lowest_median),
    )
    return updated, sorted_values


def _ranked_moments(gaussians: Gaussians, z: Array, values: Array) -> tuple[Array, Array, float]:
    """Return a downhill direction and a curvature, from the ranks of `values` ``(K, n)``.

    Both are in the whitened coordinates of the points `z`, ``(K, n, d)``. Ranks make them invariant
    to any increasing transformation of the function. The third result is the effective number of
    points in the direction.
    """
    n_points = z.shape[1]
    utilities = np.log((n_points + 1) / 2) - np.log(np.arange(1, n_points + 1))
    # The better half of the points has weights that sum to 1, and the worse half to -1.
    better, worse = np.maximum(utilities, 0), np.minimum(utilities, 0)
    better, worse = better / better.sum(), worse / -worse.sum()
    z = np.take_along_axis(z, np.argsort(values, axis=1)[..., None], axis=1)
    curvature = gaussians.outer_sum(z, -(better + worse))
    return better @ z, curvature, 1 / float(better @ better)


def _adapt_step_size(path: Array, direction: Array, n_effective: float) -> tuple[Array, Array]:
    """Return the new evolution paths, and the factor ``(K,)`` by which each Gaussian should grow.

    This is cumulative step-size adaptation, with the constants of Hansen (2016). Steps that line up
    make the Gaussian wider, and steps that cancel make it narrower.
    """
    size = path.shape[1]
    decay = (n_effective + 2) / (size + n_effective + 5)
    path = (1 - decay) * path + math.sqrt(decay * (2 - decay) * n_effective) * direction
    random_length = math.sqrt(size) * (1 - 1 / (4 * size) + 1 / (21 * size**2))
    damping = 1 + decay + 2 * max(math.sqrt((n_effective - 1) / (size + 1)) - 1, 0)
    log_growth = decay / damping * (np.linalg.norm(path, axis=1) / random_length - 1)
    return path, np.exp(np.minimum(log_growth, 1))


def _stopped(
    minima: Minima, descents: _Descents, sorted_values: Array
) -> tuple[LocalOptima, Array]:
    """Return the best point of every descent, and a mask of the descents that should stop."""
    means, stds = descents.gaussians.means, descents.gaussians.stds
    size, scale = means.shape[1], minima.value_scale
    lowest = sorted_values[:, 0]
    value_range = sorted_values[:, sorted_values.shape[1] // 2] - lowest
    rounding = minima.resolution(lowest) * (not minima.noise)
    has_converged = value_range <= _CONVERGED_RANGE * scale + rounding
    # This is an optimistic guess at the value that the descent could still reach.
    attainable = lowest - (10 + size) * value_range
    is_poor = (attainable > minima.good_threshold) | (
        (attainable > minima.best) & (value_range < _ROUGH_RANGE * scale)
    )
    is_below_rounding = np.all(stds < 4 * minima.epsilon * np.abs(means), axis=1)
    has_escaped = np.abs(means - minima.function.domain.center).max(axis=1) > ESCAPE_DISTANCE
    # Progress is slower in more dimensions, so a descent may stall for longer there.
    has_stalled = descents.n_stalled > 20 + 3 * size
    rise = np.clip(np.nan_to_num(value_range), _CONVERGED_RANGE * scale, scale)
    widths = stds / np.sqrt(rise)[:, None]
    evolved = np.ones(len(means), dtype=bool)
    optima = LocalOptima(descents.best_points, descents.best_values, widths, evolved)
    return optima, has_converged | is_poor | is_below_rounding | has_escaped | has_stalled


def _approaches_known(minima: Minima, descents: _Descents) -> Array:
    """Return a mask of the descents that have narrowed around one of the best known minima.

    Around any other minimum a descent continues, because a lower one may lie close beside it.
    """
    stds = descents.gaussians.stds
    targets = minima.at_level(minima.best)
    is_committed = stds.max(axis=1) < _COMMITTED_SIZE * descents.initial_stds
    if not (targets.any() and is_committed.any()):
        return np.zeros_like(is_committed)
    means, _ = minima.function.domain.reflect(descents.gaussians.means)
    nearest = minima.optima.select(minima.nearest(means, targets))
    is_inside = np.mean(((nearest.points - means) / stds) ** 2, axis=1) < _INSIDE
    return is_committed & is_inside & (nearest.values <= descents.best_values)
