"""Choose where descents start: from a batch of points, those that seem to lie in a new basin."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from sklearn_blr.backend import Array
from sklearn_blr.search.minima import DEFAULT_WIDTH, FAR_PROBES, Minima

# Local draws surround the minima in this lowest fraction of the range of good values. Spreading
# them over all minima would leave few near the best.
_LEADING_FRACTION = 0.1
# Local draws go this many times the distance to the nearest leading minimum, to reach past it.
_NEIGHBOUR_DISTANCES = 1.5
# A promising start is the lowest among at most this many nearest points, itself included. With more
# of them, small basins would get no start.
_MAX_NEIGHBOURS = 8


class Starts(NamedTuple):
    """Starting points ``(n, d)``, their `values`, and a guess `stds` at each one's basin size."""

    points: Array
    values: Array
    stds: Array

    def select(self, chosen: Array | slice) -> Self:
        """Return the starts at the given indices, mask or slice."""
        return type(self)(*(part[chosen] for part in self))


def with_local_draws(minima: Minima, points: Array, rng: np.random.Generator) -> Array:
    """Replace half of `points`, ``(n, d)``, by Gaussian draws around the best minima.

    Small basins tend to lie among other small basins, where uniform points rarely fall.
    """
    count, size = points.shape
    threshold = minima.best + _LEADING_FRACTION * (minima.good_threshold - minima.best)
    leading = minima.optima.points[minima.optima.values <= threshold]
    if not len(leading):
        return points
    chosen = rng.integers(len(leading), size=count // 2)
    if len(leading) > 1:
        distances = _NEIGHBOUR_DISTANCES * KDTree(leading).query(leading, 2)[0][chosen, 1]
    else:
        # No neighbour gives a scale, so the distances are log-uniform, up to the whole domain.
        distances = 10 ** rng.uniform(-3, 0, chosen.size)
    if minima.zoom_radius:
        distances = minima.zoom_radius * 10 ** rng.uniform(-1, 1.5, chosen.size)
    directions = rng.standard_normal((chosen.size, size)) / math.sqrt(size)
    local, _ = minima.function.domain.reflect(leading[chosen] + distances[:, None] * directions)
    return np.concatenate([points[: count - chosen.size], local])


def rank_starts(points: Array, values: Array) -> tuple[Starts, Starts]:
    """Return the points that no neighbour is below, best first, and all with a finite value."""
    count, size = points.shape
    n_neighbours = min(size + 2, _MAX_NEIGHBOURS, count)
    distances, neighbours = KDTree(points).query(points, range(1, n_neighbours + 1))
    # A Gaussian with these standard deviations reaches halfway to the farthest neighbour.
    stds = np.where(distances[:, -1] > 0, distances[:, -1], DEFAULT_WIDTH) / (2 * math.sqrt(size))
    starts = Starts(points, values, stds)
    (lowest,) = np.nonzero(np.isfinite(values) & (values <= values[neighbours].min(axis=1)))
    return starts.select(lowest[np.argsort(values[lowest])]), starts.select(np.isfinite(values))


def outside_known_basins(minima: Minima, starts: Starts, among: Array) -> Starts:
    """Return the starts that lie below their nearest minimum, or are separated from it by a hill.

    Only the minima in the mask `among` are considered.
    """
    if not among.any():
        return starts
    nearest = minima.optima.select(minima.nearest(starts.points, among))
    keep = nearest.values > starts.values
    tested = starts.select(~keep)
    keep[~keep] = minima.has_hill(tested.points, nearest.points[~keep], tested.values, FAR_PROBES)
    return starts.select(keep)
