"""The distinct minima found so far, and the thresholds against which values are compared.

Two points count as distinct minima if they pass a hill-valley test: somewhere on the segment
between them, the function is higher than at both.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist

from sklearn_blr.backend import Array
from sklearn_blr.search.function import BudgetSpent, Function

# Beyond this many minima the worst are dropped, so that memory does not grow with the budget.
MAX_MINIMA = 2048
# The most points listed for a noisy function, or for one continuum of minima. More would add
# nothing, because such points cannot be told apart.
MAX_INDISTINCT = 20
# Two values within this fraction of `Minima.value_scale` are similar. A descent that comes this
# close to a known minimum's value may be heading for that minimum.
SIMILAR_VALUE = 1e-3
# A minimum is good if it lies within this fraction of `Minima.value_scale` above the best value.
_GOOD_FRACTION = 0.5
# The fractions of a segment, from its higher end, at which the function is tested for a hill. They
# are irregular so that they do not all fall into the valleys of a periodic function.
FAR_PROBES = (0.27, 0.5, 0.81)
# The two additional fractions find the rim of a narrow well.
_ALL_PROBES = (0.004, 0.04, *FAR_PROBES)
# Points closer than this, in unit coordinates, may be separated by rounding errors alone.
_NEAR = 1e-6
# Between such points, a hill below this fraction of the values' size is ignored. Cancellation can
# make a function's error far larger than its last digit.
_CANCELLATION_ERROR = 1e-12
# A hill must rise by this many times `Minima.resolution`, so that noise rarely makes one.
MIN_HILL = 10
# Values within this many times `Minima.resolution` are level. The margin is wide because descents
# stop at slightly different heights.
_LEVEL_MARGIN = 1e3
# The assumed distance, in unit coordinates, over which the function rises by its whole scale. It is
# used where nothing has been measured.
DEFAULT_WIDTH = 0.1


class LocalOptima(NamedTuple):
    """The points ``(n, d)`` at which descents ended, with their `values` ``(n,)``.

    `widths`, ``(n, d)``, are rough standard deviations of ``exp(-f)`` around each point.
    `evolved`, ``(n,)``, marks the points that the evolution strategy has reached.
    """

    points: Array
    values: Array
    widths: Array
    evolved: Array

    def select(self, chosen: Array) -> Self:
        """Return the optima at the given indices or mask."""
        return type(self)(*(part[chosen] for part in self))

    @classmethod
    def join(cls, pieces: Iterable[LocalOptima]) -> Self:
        return cls._make(np.concatenate(parts) for parts in zip(*pieces, strict=True))

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(np.empty((0, size)), np.empty(0), np.empty((0, size)), np.empty(0, dtype=bool))


@dataclass
class Minima:
    """The search's record: the distinct minima, and what is known about the function's values."""

    function: Function
    # The distinct minima, best first.
    optima: LocalOptima
    # The user's `tol`, as a fraction of `value_scale`.
    tolerance: float | None
    # How far above the best value a good minimum may lie. Only `approximate` knows this in advance.
    max_gap: float | None
    # A typical value of the function: the median of the first batch, or a lower one after a zoom.
    typical: float = math.inf
    # The typical value before any zoom.
    first_typical: float = math.inf
    # The distance from the best point within which to look, if the function is steep.
    zoom_radius: float | None = None
    # The machine epsilon of the function's arithmetic.
    epsilon: float = float(np.finfo(np.float64).eps)
    # The standard deviation of repeated values at one point.
    noise: float = 0.0
    # The function's value on each continuum of minima, such as a valley or a plateau.
    continuum_values: list[float] = field(default_factory=list)
    # The number of evaluations that had been spent when the latest new minimum was found.
    last_discovery: int = 0

    @property
    def best(self) -> float:
        """The best value. With noise it is the best minimum's: the lowest draw is biased."""
        if self.noise and self.optima.values.size:
            return float(self.optima.values[0])
        return self.function.best_value

    @property
    def value_scale(self) -> float:
        """The distance from the best value to a typical one, or 1 if that is not known."""
        distance = self.typical - self.best
        return distance if 0 < distance < math.inf else 1.0

    @property
    def good_threshold(self) -> float:
        """The highest value that a good minimum may have."""
        return self.best + (self.max_gap or _GOOD_FRACTION * self.value_scale)

    @property
    def good(self) -> LocalOptima:
        """The minima up to `good_threshold`. The best one is always included."""
        threshold = max(self.good_threshold, *self.optima.values[:1], -math.inf)
        return self.optima.select(self.optima.values <= threshold)

    @property
    def listed(self) -> LocalOptima:
        """The good minima, preceded by the lowest point seen if no descent has converged there."""
        if self.at_level(self.best).any():
            return self.good
        point = self.function.best_point[None, :]
        value = np.array([self.function.best_value])
        widths = np.full_like(point, DEFAULT_WIDTH / self.value_scale**0.5)
        return LocalOptima.join([LocalOptima(point, value, widths, np.array([False])), self.good])

    def resolution(self, values: Array) -> Array:
        """Return the smallest meaningful difference from each of `values`.

        The result allows for five standard deviations of noise, a few rounding errors, and the
        user's tolerance.
        """
        tolerance = max(self.tolerance or 0.0, self.epsilon)
        return 5 * self.noise + 16 * self.epsilon * np.abs(values) + tolerance * self.value_scale

    def at_level(self, value: float) -> Array:
        """Return a mask of the minima whose value is practically `value`."""
        return np.abs(self.optima.values - value) <= _LEVEL_MARGIN * self.resolution(value)

    def not_worth_evolving(self) -> Array:
        """Return a mask of the minima whose basins the evolution strategy need not enter.

        These are the best minima, and those that it has reached before. Any other minimum may be a
        small dip on the way to a lower one, which a wide Gaussian can pass over.
        """
        return self.optima.evolved | self.at_level(self.best)

    def nearest(self, points: Array, among: Array | None = None) -> Array:
        """Return the index of each point's nearest minimum. `among` masks at least one of them."""
        indices = np.arange(self.optima.values.size) if among is None else np.flatnonzero(among)
        return indices[cdist(points, self.optima.points[indices], "sqeuclidean").argmin(axis=1)]

    def has_hill(self, first: Array, second: Array, level: Array, probes: Iterable[float]) -> Array:
        """Return whether the function rises above `level` between each pair of points.

        Each probe costs one evaluation for every pair that has shown no hill yet.
        """
        threshold = level + MIN_HILL * self.resolution(level)
        is_near = np.linalg.norm(second - first, axis=1) < _NEAR
        rounding = _CANCELLATION_ERROR * (np.abs(level) + self.value_scale)
        threshold += np.where(is_near, rounding, 0.0)
        has_hill = np.zeros(len(first), dtype=bool)
        for fraction in probes:
            pending = np.flatnonzero(~has_hill)
            between = first[pending] + fraction * (second[pending] - first[pending])
            has_hill[pending] = self.function.values(between) > threshold[pending]
        return has_hill

    def add(self, optima: LocalOptima) -> None:
        """Record the optima that are new. Of two with no hill between them, the lower is kept."""
        for index in np.argsort(optima.values):
            self._add_one(optima.select(np.array([index])))

    def _add_one(self, new: LocalOptima) -> None:
        known = self.optima
        value = new.values[0]
        keep = np.ones(known.values.size, dtype=bool)
        # A discovery prolongs the search. A poor optimum is none if the evolution strategy gave it,
        # which abandons poor descents early, or if it is a density's mode, which has no mass.
        is_discovery = value <= self.good_threshold or not (new.evolved[0] or self.max_gap)
        if known.values.size == MAX_MINIMA and value >= known.values[-1]:
            return
        if known.values.size:
            nearest = self.nearest(new.points)
            old = known.select(nearest)
            if not self._are_distinct(new, old):
                known.evolved[nearest] |= new.evolved
                if value >= old.values[0]:
                    return
                keep[nearest] = False
                new = new._replace(evolved=known.evolved[nearest])
                improvement = old.values[0] - value
                margin = SIMILAR_VALUE * self.value_scale + self.resolution(value)
                is_discovery &= improvement > margin
            elif self._is_on_full_continuum(value):
                return
        joined = LocalOptima.join([known.select(keep), new])
        self.optima = joined.select(np.argsort(joined.values, kind="stable")[:MAX_MINIMA])
        if is_discovery:
            self.last_discovery = self.function.n_values

    def _are_distinct(self, first: LocalOptima, second: LocalOptima) -> bool:
        """Return whether a hill separates two single optima."""
        low, high = sorted((first, second), key=lambda optimum: optimum.values[0])
        # If their own curvature allows no measurable hill between them, the probes can be saved.
        rise = np.sum(((low.points - high.points) / np.maximum(low.widths, high.widths)) ** 2)
        if rise <= self.resolution(high.values[0]):
            return False
        return bool(self.has_hill(high.points, low.points, high.values, _ALL_PROBES[::-1])[0])

    def _is_on_full_continuum(self, value: float) -> bool:
        """Return whether `value` is that of a continuum which has enough listed points."""
        is_on_continuum = any(
            abs(value - level) <= _LEVEL_MARGIN * self.resolution(level)
            for level in self.continuum_values
        )
        return is_on_continuum and self.at_level(value).sum() >= MAX_INDISTINCT

    def record_continuum(self, level: float) -> None:
        """Record a continuum of minima with the value `level`, and keep a few of its points."""
        self.continuum_values.append(level)
        is_on_it = self.at_level(level)
        self.optima = self.optima.select(~is_on_it | (np.cumsum(is_on_it) <= MAX_INDISTINCT))

    def final_list(self, max_count: int) -> LocalOptima:
        """Return the best of the `listed` minima, after a last check if the budget allows it."""
        with suppress(BudgetSpent):
            self._drop_false_minima(self.good.values.size)
        optima = self.listed
        max_count = min(max_count, MAX_INDISTINCT if self.noise else MAX_MINIMA)
        return optima.select(np.arange(min(max_count, optima.values.size)))

    def _drop_false_minima(self, count: int) -> None:
        """Among the best `count`, drop each that no hill separates from the nearest lower one."""
        points, values = self.optima.points[:count], self.optima.values[:count]
        if len(points) < 2:
            return
        lower = np.array([cdist(points[[i]], points[:i]).argmin() for i in range(1, len(points))])
        keep = np.ones(self.optima.values.size, dtype=bool)
        keep[1 : len(points)] = self.has_hill(
            points[1:], points[lower], values[1:], _ALL_PROBES[::-1]
        )
        self.optima = self.optima.select(keep)
