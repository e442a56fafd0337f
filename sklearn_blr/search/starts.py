"""Where descents start: a batch of points, and the ones that seem to lie in a new basin."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from sklearn_blr.backend import Array
from sklearn_blr.search.minima import FAR_PROBES, Minima

_LEADING_SHARE = 0.1  # of the range of good values: these minima get draws around them
_MAX_NEIGHBOURS = 8


class Starts(NamedTuple):
    """`stds` is each point's guess at the size of its basin."""

    points: Array
    values: Array
    stds: Array

    def where(self, chosen: Array | slice) -> Self:
        return type(self)(*(part[chosen] for part in self))


def with_local_draws(minima: Minima, points: Array, rng: np.random.Generator) -> Array:
    """Replace half of `points` by draws around the leading minima, as far out as their neighbours.

    Small basins tend to lie among other small basins.
    """
    ends, (count, size) = minima.ends, points.shape
    leading = ends.points[ends.values <= minima.best + _LEADING_SHARE * (minima.cut - minima.best)]
    if not len(leading):
        return points
    chosen = rng.integers(len(leading), size=count // 2)
    if len(leading) > 1:
        distances = 1.5 * KDTree(leading).query(leading, 2)[0][chosen, 1]
    else:
        distances = 10 ** rng.uniform(-3, 0, chosen.size)
    if minima.zoom:
        distances = minima.zoom * 10 ** rng.uniform(-1, 1.5, chosen.size)
    noise = rng.standard_normal((chosen.size, size)) / math.sqrt(size)
    local = minima.function.domain.reflect(leading[chosen] + distances[:, None] * noise)[0]
    return np.concatenate([points[: count - chosen.size], local])


def rank_starts(points: Array, values: Array) -> tuple[Starts, Starts]:
    """The points that are lower than their neighbours, best first; and all that have a value."""
    count, size = points.shape
    n_neighbours = min(size + 2, _MAX_NEIGHBOURS, count)
    distances, neighbours = KDTree(points).query(points, range(1, n_neighbours + 1))
    stds = np.where(distances[:, -1] > 0, distances[:, -1], 0.1) / (2 * math.sqrt(size))
    starts = Starts(points, values, stds)
    (lowest,) = np.nonzero(np.isfinite(values) & (values <= values[neighbours].min(axis=1)))
    return starts.where(lowest[np.argsort(values[lowest])]), starts.where(np.isfinite(values))


def unexplained(minima: Minima, starts: Starts, among: Array) -> Starts:
    """Those that cannot run downhill in a straight line to the nearest of `among` the minima."""
    if not among.any():
        return starts
    known = minima.ends.where(minima.nearest(starts.points, among))
    keep = known.values > starts.values
    tested = starts.where(~keep)
    keep[~keep] = minima.parted(tested.points, known.points[~keep], tested.values, FAR_PROBES)
    return starts.where(keep)
