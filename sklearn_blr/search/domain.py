"""Where a function may be evaluated, and the unit coordinates in which it is searched."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array

_OPEN_REACH = 16.0  # how far starts go from x0 along an axis without bounds, in its scales
_WIDEST_STD = 0.5  # between two bounds


@dataclass(frozen=True)
class Domain:
    """In the user's units. Bounds may be infinite if there is an `x0`, and equal to fix a variable.

    A unit coordinate is a free variable over its scale: its range or, without one, the size of its
    start. There is no shift, so small numbers keep their digits.
    """

    lower: Array
    upper: Array
    x0: Array | None

    @cached_property
    def free(self) -> Array:
        return np.flatnonzero(self.lower < self.upper)

    @property
    def size(self) -> int:
        return self.free.size

    @cached_property
    def bounded(self) -> Array:
        return np.isfinite(self.upper - self.lower)[self.free]

    @cached_property
    def scale(self) -> Array:
        size = 1.0 if self.x0 is None else np.maximum(np.abs(self.x0[self.free]), 1.0)
        return np.where(self.bounded, (self.upper - self.lower)[self.free], size)

    @cached_property
    def low(self) -> Array:
        return self.to_unit(self.lower)

    @cached_property
    def high(self) -> Array:
        return self.to_unit(self.upper)

    @cached_property
    def start(self) -> Array | None:
        return None if self.x0 is None else self.to_unit(self.x0)

    @cached_property
    def center(self) -> Array:
        middle = self.low + 0.5
        return middle if self.start is None else np.where(self.bounded, middle, self.start)

    @cached_property
    def magnitude(self) -> float:
        """Of the centre, and at least 1: what "far out" is measured against."""
        return max(float(np.abs(self.center).max()), 1.0)

    @cached_property
    def extent(self) -> Array:
        """Along each axis, the length that most starting points span."""
        return np.where(self.bounded, 1.0, _OPEN_REACH / 2)

    @cached_property
    def widest(self) -> Array:
        """The largest standard deviation that a component may have along each axis."""
        return np.where(self.bounded, _WIDEST_STD, 1e12)

    def to_unit(self, x: Array) -> Array:
        return x[..., self.free] / self.scale

    def to_user(self, points: Array) -> Array:
        """Rounding cannot carry a point past a bound."""
        x = points * self.scale
        if self.size < self.lower.size:
            free, x = x, np.zeros((*x.shape[:-1], self.lower.size))
            x[..., self.free] = free
        return np.minimum(np.maximum(x, self.lower), self.upper)

    def clip(self, points: Array) -> Array:
        return np.minimum(np.maximum(points, self.low), self.high)

    def contains(self, points: Array) -> Array:
        return np.all((points >= self.low) & (points <= self.high), axis=-1)

    def reflect(self, points: Array) -> tuple[Array, Array]:
        """Points mirrored in the bounds, and the sign that this gives each gradient's entry."""
        edge = self.clip(points)
        outward = np.sign(points - edge)
        if not outward.any():
            return points, np.ones(())
        beyond = np.abs(points - edge)
        beyond = np.where(self.bounded, beyond % 2, beyond)
        twice = self.bounded & (beyond > 1)
        inside = edge - outward * np.where(twice, 2 - beyond, beyond)
        return inside, np.where((outward != 0) & ~twice, -1.0, 1.0)

    def spread(self, uniform: Array) -> Array:
        """Starting points, from uniform numbers ``(n, size + 1)``.

        Without bounds nobody knows the scale, so the last number picks one, on a log scale.
        """
        reach = np.full(1, 0.5)
        if self.start is not None:
            least = np.clip(np.abs(self.start).max(), 1e-9, 1) if self.start.any() else 1.0
            reach = least * (_OPEN_REACH / least) ** uniform[:, -1:]
        offsets = (2 * uniform[:, :-1] - 1) * np.where(self.bounded, 0.5, reach)
        return self.reflect(self.center + offsets)[0]
