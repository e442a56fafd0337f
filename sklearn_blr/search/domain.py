"""Where a function may be evaluated, and the unit coordinates in which it is searched."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array

# A descent that gets this far, in unit coordinates, is taken to show that there is no minimum.
ESCAPE_DISTANCE = 1e12
# Along an axis without bounds, starting points lie within this distance of x0, in unit coordinates.
# A larger range would find more distant minima, but leave fewer points near x0.
_UNBOUNDED_RADIUS = 16.0
# The largest standard deviation between two bounds, as a fraction of their distance. A Gaussian of
# this width already covers the whole interval.
_MAX_BOUNDED_STD = 0.5


@dataclass(frozen=True)
class Domain:
    """The bounds and the start `x0`, in the user's units, with conversions to unit coordinates.

    Bounds may be infinite if there is an `x0`. Equal bounds fix a variable, and the others are
    free. A unit coordinate is a free variable divided by its `scale`. It is not shifted, so that
    small numbers keep their digits. Properties and methods use unit coordinates unless they say
    otherwise.
    """

    lower: Array
    upper: Array
    x0: Array | None

    @cached_property
    def free(self) -> Array:
        """The indices of the free variables."""
        return np.flatnonzero(self.lower < self.upper)

    @property
    def size(self) -> int:
        """The number of free variables."""
        return self.free.size

    @cached_property
    def bounded(self) -> Array:
        """A mask of the free variables that have two finite bounds."""
        return np.isfinite(self.upper - self.lower)[self.free]

    @cached_property
    def scale(self) -> Array:
        """The unit of each free variable: its range if it is bounded, else ``max(|x0|, 1)``."""
        size = 1.0 if self.x0 is None else np.maximum(np.abs(self.x0[self.free]), 1.0)
        return np.where(self.bounded, (self.upper - self.lower)[self.free], size)

    @cached_property
    def low(self) -> Array:
        """The lower bounds in unit coordinates."""
        return self.to_unit(self.lower)

    @cached_property
    def high(self) -> Array:
        """The upper bounds in unit coordinates."""
        return self.to_unit(self.upper)

    @cached_property
    def start(self) -> Array | None:
        """The user's x0 in unit coordinates, or None."""
        return None if self.x0 is None else self.to_unit(self.x0)

    @cached_property
    def center(self) -> Array:
        """The middle of the bounds along bounded axes, and x0 along the others."""
        middle = self.low + 0.5
        return middle if self.start is None else np.where(self.bounded, middle, self.start)

    @cached_property
    def magnitude(self) -> float:
        """The largest coordinate of the centre, or 1 if that is more."""
        return max(float(np.abs(self.center).max()), 1.0)

    @cached_property
    def extent(self) -> Array:
        """The length along each axis that most starting points cover."""
        return np.where(self.bounded, 1.0, _UNBOUNDED_RADIUS / 2)

    @cached_property
    def max_std(self) -> Array:
        """The largest standard deviation along each axis for the Gaussians of the search."""
        return np.where(self.bounded, _MAX_BOUNDED_STD, ESCAPE_DISTANCE)

    def to_unit(self, x: Array) -> Array:
        """Return the unit coordinates of points that are in the user's units."""
        return x[..., self.free] / self.scale

    def to_user(self, points: Array) -> Array:
        """Return points in the user's units, with the fixed variables, and within the bounds."""
        x = points * self.scale
        if self.size < self.lower.size:
            free_values = x
            x = np.zeros((*x.shape[:-1], self.lower.size))
            x[..., self.free] = free_values
        return np.minimum(np.maximum(x, self.lower), self.upper)

    def clip(self, points: Array) -> Array:
        return np.minimum(np.maximum(points, self.low), self.high)

    def contains(self, points: Array) -> Array:
        return np.all((points >= self.low) & (points <= self.high), axis=-1)

    def reflect(self, points: Array) -> tuple[Array, Array]:
        """Mirror points into the bounds. Also return the derivative, 1 or -1, of each entry."""
        edge = self.clip(points)
        outward = np.sign(points - edge)
        if not outward.any():
            return points, np.ones(())
        beyond = np.abs(points - edge)
        beyond = np.where(self.bounded, beyond % 2, beyond)
        is_mirrored_twice = self.bounded & (beyond > 1)
        inside = edge - outward * np.where(is_mirrored_twice, 2 - beyond, beyond)
        return inside, np.where((outward != 0) & ~is_mirrored_twice, -1.0, 1.0)

    def starting_points(self, uniform: Array) -> Array:
        """Map uniform numbers ``(n, size + 1)`` to starting points ``(n, size)``.

        The right scale is unknown along an axis without bounds. The last number of each row
        therefore chooses a log-uniform radius, from the size of x0 up to `_UNBOUNDED_RADIUS`.
        """
        radius = np.full(1, 0.5)
        if self.start is not None:
            smallest = np.clip(np.abs(self.start).max(), 1e-9, 1) if self.start.any() else 1.0
            radius = smallest * (_UNBOUNDED_RADIUS / smallest) ** uniform[:, -1:]
        offsets = (2 * uniform[:, :-1] - 1) * np.where(self.bounded, 0.5, radius)
        return self.reflect(self.center + offsets)[0]
