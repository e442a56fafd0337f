"""The distinct minima found so far, and the levels by which a value is judged."""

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

MAX_MINIMA = 2048  # Past this the worst are forgotten, so memory does not grow with the budget.
MAX_INDISTINCT = 20  # of a noisy function, or on one continuum
_GOOD_SHARE = 0.5  # of the way from the best value to a typical one
# Where a segment is tested for a hill, from its higher end. The fractions are irregular so that
# they miss the valleys of a periodic function. The near ones find the rim of a narrow well.
FAR_PROBES = (0.27, 0.5, 0.81)
_ALL_PROBES = (0.004, 0.04, *FAR_PROBES)
# A function that sums and cancels is off by far more than its last digit. Between points this near,
# a hill below this share of the values' size is such an error, and parts no minima.
_NEAR, _ROUNDING = 1e-6, 1e-12


class Ends(NamedTuple):
    """Where descents ended. `widths` are rough standard deviations at a temperature of 1."""

    points: Array
    values: Array
    widths: Array
    settled: Array

    def where(self, chosen: Array) -> Self:
        return type(self)(*(part[chosen] for part in self))

    @classmethod
    def join(cls, pieces: Iterable[Ends]) -> Self:
        return cls._make(np.concatenate(parts) for parts in zip(*pieces, strict=True))

    @classmethod
    def none(cls, size: int) -> Self:
        return cls(np.empty((0, size)), np.empty(0), np.empty((0, size)), np.empty(0, dtype=bool))


@dataclass
class Minima:
    """`ends` are in order, best first. `settled` there marks those that cooling has reached."""

    function: Function
    ends: Ends
    tolerance: float | None  # the user's, as a share of `spread`
    window: float | None  # how far above the best a good minimum may lie, if that is known
    typical: float = math.inf  # the median of the first values
    first_typical: float = math.inf  # the same, before any zoom
    zoom: float | None = None  # how far around the best point to look, if the function is steep
    epsilon: float = float(np.finfo(np.float64).eps)  # of the function's arithmetic
    noise: float = 0.0  # its standard deviation
    continua: list[float] = field(default_factory=list)  # their values
    last_find: int = 0  # the evaluations when the last new one came

    @property
    def best(self) -> float:
        """With noise, the lowest value ever seen is just the luckiest."""
        is_lucky = self.noise and self.ends.values.size
        return float(self.ends.values[0]) if is_lucky else self.function.best_value

    @property
    def spread(self) -> float:
        """The scale of the function's values."""
        spread = self.typical - self.best
        return spread if 0 < spread < math.inf else 1.0

    @property
    def cut(self) -> float:
        """The highest value of a good minimum."""
        return self.best + (self.window or _GOOD_SHARE * self.spread)

    @property
    def good(self) -> Ends:
        return self.ends.where(self.ends.values <= max(self.cut, *self.ends.values[:1], -math.inf))

    @property
    def listed(self) -> Ends:
        """The good ones, led by the lowest point seen if no descent has settled there."""
        if self.at_level(self.best).any():
            return self.good
        point, value = self.function.best_point[None, :], np.array([self.function.best_value])
        lowest = Ends(point, value, np.full_like(point, 0.1 / self.spread**0.5), np.array([False]))
        return Ends.join([lowest, self.good])

    def resolution(self, values: Array) -> Array:
        """Smaller differences from `values` mean nothing."""
        share = max(self.tolerance or 0.0, self.epsilon)
        return 5 * self.noise + 16 * self.epsilon * np.abs(values) + share * self.spread

    def nearest(self, points: Array, among: Array | None = None) -> Array:
        """The index of each point's nearest minimum, which must exist."""
        indices = np.arange(self.ends.values.size) if among is None else np.flatnonzero(among)
        return indices[cdist(points, self.ends.points[indices], "sqeuclidean").argmin(axis=1)]

    def parted(self, first: Array, second: Array, level: Array, probes: Iterable[float]) -> Array:
        """Whether the function rises above `level` between each pair of points."""
        parted, ceiling = np.zeros(len(first), dtype=bool), level + 10 * self.resolution(level)
        is_near = np.linalg.norm(second - first, axis=1) < _NEAR
        ceiling += np.where(is_near, _ROUNDING * (np.abs(level) + self.spread), 0.0)
        for fraction in probes:
            rest = np.flatnonzero(~parted)
            between = first[rest] + fraction * (second[rest] - first[rest])
            parted[rest] = self.function.values(between) > ceiling[rest]
        return parted

    def add(self, ends: Ends, *, cooled: bool) -> None:
        """Keep those that are new. Of two with no hill between them, the lower stays."""
        for index in np.argsort(ends.values):
            self._add(ends.where(np.array([index]))._replace(settled=np.array([cooled])))

    def _add(self, new: Ends) -> None:
        known, value = self.ends, new.values[0]
        keep = np.ones(known.values.size, dtype=bool)
        # Cooling abandons a poor descent on its way, and a density's poor modes have no mass.
        is_find = value <= self.cut or not (new.settled[0] or self.window)
        if known.values.size == MAX_MINIMA and value >= known.values[-1]:
            return
        if known.values.size:
            old = known.where(twin := self.nearest(new.points))
            if not self._distinct(new, old):
                known.settled[twin] |= new.settled
                if value >= old.values[0]:
                    return
                keep[twin], new = False, new._replace(settled=known.settled[twin])
                is_find &= old.values[0] - value > 1e-3 * self.spread + self.resolution(value)
            elif self._is_crowded(value):
                return
        joined = Ends.join([known.where(keep), new])
        self.ends = joined.where(np.argsort(joined.values, kind="stable")[:MAX_MINIMA])
        if is_find:
            self.last_find = self.function.n_values

    def _distinct(self, first: Ends, second: Ends) -> bool:
        low, high = sorted((first, second), key=lambda end: end.values[0])
        # So close that, by their own curvature, no hill could be resolved.
        gap = np.sum(((low.points - high.points) / np.maximum(low.widths, high.widths)) ** 2)
        if gap <= self.resolution(high.values[0]):
            return False
        return bool(self.parted(high.points, low.points, high.values, _ALL_PROBES[::-1])[0])

    def at_level(self, value: float) -> Array:
        return np.abs(self.ends.values - value) <= 1e3 * self.resolution(value)

    def _is_crowded(self, value: float) -> bool:
        is_on_one = any(
            abs(value - level) <= 1e3 * self.resolution(level) for level in self.continua
        )
        return is_on_one and self.at_level(value).sum() >= MAX_INDISTINCT

    def thin(self, level: float) -> None:
        """Note a continuum at this value, and keep only a few of its points."""
        self.continua.append(level)
        on_it = self.at_level(level)
        self.ends = self.ends.where(~on_it | (np.cumsum(on_it) <= MAX_INDISTINCT))

    def shortlist(self, most: int) -> Ends:
        """The best of those `listed` once the search is over, rid of ledges if it can pay."""
        with suppress(BudgetSpent):
            self._sweep(self.good.values.size)
        ends, most = self.listed, min(most, MAX_INDISTINCT if self.noise else MAX_MINIMA)
        return ends.where(np.arange(min(most, ends.values.size)))

    def _sweep(self, count: int) -> None:
        """Of the best `count`, drop ledges: those with no hill before the nearest lower minimum."""
        points, values = self.ends.points[:count], self.ends.values[:count]
        if len(points) < 2:
            return
        lower = np.array([cdist(points[[i]], points[:i]).argmin() for i in range(1, len(points))])
        keep = np.ones(self.ends.values.size, dtype=bool)
        keep[1 : len(points)] = self.parted(
            points[1:], points[lower], values[1:], _ALL_PROBES[::-1]
        )
        self.ends = self.ends.where(keep)
