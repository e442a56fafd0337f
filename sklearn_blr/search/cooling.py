"""Descents by the rule: wide Gaussians see past a rugged surface, and narrow near a minimum.

Each is an independent candidate. The loss is replaced by its ranks, and the temperature is set
through the Gaussian's overall size.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.families.mixture import Gaussians
from sklearn_blr.loop import step
from sklearn_blr.rule import Natural
from sklearn_blr.search.function import BudgetSpent, Function
from sklearn_blr.search.minima import Ends, Minima
from sklearn_blr.search.polish import ESCAPED
from sklearn_blr.search.sites import FULL_CURVATURE_DIMENSIONS, ranked_moments

# Shares of the function's spread in a Gaussian's values: at which it is cold, and at which one that
# cannot become the best is left to `polish`.
_COLD, _LUKEWARM = 1e-11, 1e-4
_CHECK_EVERY = 4  # steps
_COMMITTED = 0.1  # A Gaussian that has shrunk to this share of its size has chosen its basin.
# The funnel's schedule of standard deviations: slow while ripples are smoothed away, then quick.
FUNNEL_STDS = np.concatenate([np.geomspace(0.3, 0.01, 85), np.geomspace(0.01, 0.001, 15)])


@dataclass(frozen=True)
class _Swarm:
    q: Gaussians
    path: Array  # a running sum of the mean's steps, of unit variance if they are random
    first_size: Array
    best_points: Array
    best_values: Array
    patience: Array  # steps since the typical value last fell
    lowest_median: Array

    def where(self, chosen: Array) -> _Swarm:
        q, *rest = vars(self).values()
        return _Swarm(Gaussians(q.means[chosen], q.roots[chosen]), *(part[chosen] for part in rest))


def least_population(size: int) -> int:
    return 2 * (3 + int(1.5 * math.log(size)))


def cool(
    minima: Minima, points: Array, stds: Array, n_points: int, rng: np.random.Generator
) -> Ends:
    """Cool a Gaussian from each of `points`, with `n_points` evaluations a step.

    Those that close in on a minimum which cooling has reached before are dropped. An end is
    `settled` unless it is cut short.
    """
    function, (count, size) = minima.function, points.shape
    unit = np.ones(size) if size > FULL_CURVATURE_DIMENSIONS else np.eye(size)
    stds, never = np.broadcast_to(stds, count), np.full(count, math.inf)
    q = Gaussians(points, np.multiply.outer(stds, unit))
    swarm = _Swarm(q, np.zeros_like(points), stds, points, never, np.zeros(count), never)
    pieces = [Ends.none(size)]
    with suppress(BudgetSpent, InvalidCandidate):
        for n_steps in range(1, 400 + 100 * size):
            if len(swarm.path) * n_points > function.remaining >= n_points:
                swarm = swarm.where(np.argsort(swarm.best_values)[: function.remaining // n_points])
            swarm, values = _step(function, swarm, n_points, rng)
            if n_steps % _CHECK_EVERY:
                continue
            ends = _ends(minima, swarm, values)
            pieces.append(ends.where(ends.settled))
            swarm = swarm.where(~ends.settled & ~_is_known(minima, swarm))
            if not len(swarm.path):
                break
    ends = Ends.join(pieces)
    return ends.where(np.isfinite(ends.values))


def _step(
    function: Function, swarm: _Swarm, n_points: int, rng: np.random.Generator
) -> tuple[_Swarm, Array]:
    """The values come back in order."""
    q, (count, size) = swarm.q, swarm.path.shape
    z = rng.standard_normal((count, n_points, size))
    points = function.domain.reflect(q.points(z))[0]
    values = function.values(points)
    slope, curvature, effective = ranked_moments(z, values, diagonal=q.is_diagonal)

    # The covariance has more to learn than the mean, so its rate is lower (Hansen, 2016).
    unknowns = 3 * size if q.is_diagonal else (size + 2) ** 2
    rate = min(2 * effective / (unknowns + effective), 0.5)
    square = curvature**2 if q.is_diagonal else curvature @ curvature
    # The last term keeps the precision positive (Lin et al., 2020).
    precision = q.natural().parts[1] + curvature + rate / 2 * square
    moved = step(q, Natural((-slope / rate, precision)), rate)

    # Steps that line up call for more heat, and steps that cancel for less.
    memory = (effective + 2) / (size + effective + 5)
    path = (1 - memory) * swarm.path - math.sqrt(memory * (2 - memory) * effective) * slope
    expected = math.sqrt(size) * (1 - 1 / (4 * size) + 1 / (21 * size**2))
    damping = 1 + memory + 2 * max(math.sqrt((effective - 1) / (size + 1)) - 1, 0)
    heat = np.exp(np.minimum(memory / damping * (np.linalg.norm(path, axis=1) / expected - 1), 1))
    lowest, ordered = values.argmin(axis=1), np.sort(values, axis=1)
    heat[np.isinf(ordered[:, 0])] = 0.5  # Lost among points without a value: go back, narrower.
    heat = np.minimum(heat, (function.domain.widest / moved.stds).min(axis=1))

    better, median = ordered[:, 0] < swarm.best_values, ordered[:, n_points // 2]
    best_points = np.where(better[:, None], points[np.arange(count), lowest], swarm.best_points)
    means = np.where(np.isinf(ordered[:, :1]), best_points, moved.means)
    following = replace(
        swarm,
        q=Gaussians(means, (moved.roots.T * heat).T),
        path=path,
        best_points=best_points,
        best_values=np.minimum(ordered[:, 0], swarm.best_values),
        patience=np.where(median < swarm.lowest_median, 0, swarm.patience + 1),
        lowest_median=np.minimum(median, swarm.lowest_median),
    )
    return following, ordered


def _ends(minima: Minima, swarm: _Swarm, ordered: Array) -> Ends:
    size, stds = swarm.path.shape[1], swarm.q.stds
    lowest, warmth = ordered[:, 0], ordered[:, ordered.shape[1] // 2] - ordered[:, 0]
    cold = warmth <= _COLD * minima.spread + minima.resolution(lowest) * (not minima.noise)
    floor = lowest - (10 + size) * warmth
    poor = (floor > minima.cut) | ((floor > minima.best) & (warmth < _LUKEWARM * minima.spread))
    frozen = np.all(stds < 4 * minima.epsilon * np.abs(swarm.q.means), axis=1)
    escaped = np.abs(swarm.q.means - minima.function.domain.center).max(axis=1) > ESCAPED
    done = cold | poor | frozen | escaped | (swarm.patience > 20 + 3 * size)
    widths = (
        stds
        / np.sqrt(np.clip(np.nan_to_num(warmth), _COLD * minima.spread, minima.spread))[:, None]
    )
    return Ends(swarm.best_points, swarm.best_values, widths, done)


def _is_known(minima: Minima, swarm: _Swarm) -> Array:
    known, stds = minima.ends, swarm.q.stds
    targets = known.settled | minima.at_level(minima.best)
    committed = stds.max(axis=1) < _COMMITTED * swarm.first_size
    if not (targets.any() and committed.any()):
        return np.zeros_like(committed)
    means = minima.function.domain.reflect(swarm.q.means)[0]
    nearest = known.where(minima.nearest(means, targets))
    inside = np.mean(((nearest.points - means) / stds) ** 2, axis=1) < 2
    return committed & inside & (nearest.values <= swarm.best_values)


def follow_funnel(function: Function, n_pairs: int, rng: np.random.Generator) -> Array:
    """The bottom of the function's overall shape, if it has one.

    A round Gaussian narrows on a fixed schedule, and only its mean learns: under ripples, the
    curvature is too noisy to be of use. Each step's temperature is the spread of its values.
    """
    domain = function.domain
    mean = domain.center[None, :]
    for std in FUNNEL_STDS:
        q = Gaussians(mean, np.full_like(mean, std))
        z = rng.standard_normal((n_pairs, domain.size))
        z = np.concatenate([z, -z])
        values = function.values(domain.reflect(q.points(z)[0])[0])
        finite = values[np.isfinite(values)]
        if finite.size and (temperature := finite.std()) > 0:
            slope = (np.minimum(values, finite.max()) - finite.mean()) @ z / (len(z) * temperature)
            target = Natural((-np.nan_to_num(slope)[None, :], q.natural().parts[1]))
            mean = domain.reflect(step(q, target, 0.5).means)[0]
    return mean
