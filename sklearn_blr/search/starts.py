"""Choose where descents start: from a batch of points, those that seem to lie in a new basin."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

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
# The number of isolated minima that local draws surround. More would leave few draws for each.
_N_ISOLATED = 6
# A distant start is the farthest of this many. With more, all would lie in the same few corners.
_GROUP_SIZE = 32
# The rows of a distance matrix that are computed at once, which bounds the memory.
_BLOCK_ROWS = 64


class Starts(NamedTuple):
    """Starting points ``(n, d)``, their `values`, and a guess `stds` at each one's basin size."""

    points: Array
    values: Array
    stds: Array

    def select(self, chosen: Array | slice) -> Self:
        """Return the starts at the given indices, mask or slice."""
        return type(self)(*(part[chosen] for part in self))


def with_local_draws(
    minima: Minima, points: Array, isolated_fraction: float, rng: np.random.Generator
) -> Array:
    """Replace half of `points`, ``(n, d)``, by Gaussian draws around known minima.

    Small basins tend to lie among other small basins, where uniform points rarely fall. The draws
    surround the best minima, except that `isolated_fraction` of them surround isolated ones.
    """
    count, size = points.shape
    threshold = minima.best + _LEADING_FRACTION * (minima.good_threshold - minima.best)
    n_leading = int(np.sum(minima.optima.values <= threshold))
    if not n_leading:
        return points
    centers, distances = _near_leading(minima, n_leading, count // 2, rng)
    n_moved = int(isolated_fraction * len(centers))
    if n_moved and minima.optima.values.size >= n_leading + _N_ISOLATED:
        centers[:n_moved], distances[:n_moved] = _near_isolated(minima, n_leading, n_moved, rng)
    directions = rng.standard_normal(centers.shape) / math.sqrt(size)
    local, _ = minima.function.domain.reflect(centers + distances[:, None] * directions)
    return np.concatenate([points[: count - len(local)], local])


def _near_leading(
    minima: Minima, n_leading: int, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return `count` centres among the best `n_leading` minima, and a distance for each draw."""
    leading = minima.optima.points[:n_leading]
    chosen = rng.integers(n_leading, size=count)
    if n_leading > 1:
        distances = _NEIGHBOUR_DISTANCES * KDTree(leading).query(leading, 2)[0][chosen, 1]
    else:
        # No neighbour gives a scale, so the distances are log-uniform, up to the whole domain.
        distances = 10 ** rng.uniform(-3, 0, count)
    if minima.zoom_radius:
        distances = minima.zoom_radius * 10 ** rng.uniform(-1, 1.5, count)
    return leading[chosen], distances


def _near_isolated(
    minima: Minima, n_leading: int, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return `count` centres among the most isolated other minima, and a distance for each draw.

    Such a minimum is the lowest one known in its own funnel, so a lower one may lie near it. The
    distances are log-uniform, up to that of the nearest lower minimum.
    """
    points, values = minima.optima.points, minima.optima.values
    isolation, distances = _isolation(minima, points, values)
    most_isolated = n_leading + np.argsort(-isolation[n_leading:])[:_N_ISOLATED]
    chosen = rng.choice(most_isolated, count)
    return points[chosen], distances[chosen] * 10 ** rng.uniform(-1, 0, count)


def _isolation(minima: Minima, points: Array, values: Array) -> tuple[Array, Array]:
    """Score each point by its distance to the nearest lower one, and also return that distance.

    A point that is far from every lower one probably lies in a funnel of its own, as in
    nearest-better clustering (Preuss, 2010). The score is the distance divided by the square root
    of the height above the best value. That is the width of a parabola which rises by
    this height over this distance.
    """
    order = np.argsort(values, kind="stable")
    points = points[order]
    distances = np.empty(len(points))
    for first in range(0, len(points), _BLOCK_ROWS):
        end = min(first + _BLOCK_ROWS, len(points))
        block = cdist(points[first:end], points[:end])
        block[:, first:][np.triu_indices(end - first)] = math.inf
        distances[order[first:end]] = block.min(axis=1)
    heights = np.maximum(values - minima.best, minima.resolution(values))
    return distances / np.sqrt(heights), distances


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


def most_isolated_first(minima: Minima, starts: Starts) -> Starts:
    """Order the starts by their isolation from lower starts and from lower known minima.

    In order of value, the many local minima of one funnel would come before any other funnel.
    """
    known = minima.optima
    points = np.concatenate([known.points, starts.points])
    isolation, _ = _isolation(minima, points, np.concatenate([known.values, starts.values]))
    return starts.select(np.argsort(-isolation[known.values.size :]))


def random_starts(starts: Starts, count: int, rng: np.random.Generator) -> Starts:
    """Return `count` of the starts, drawn uniformly with replacement."""
    return starts.select(rng.integers(len(starts.values), size=count))


def distant_starts(minima: Minima, starts: Starts, count: int, rng: np.random.Generator) -> Starts:
    """Return `count` of the starts. Each is the farthest from the good minima in a random group."""
    good = minima.good.points
    if not (len(good) and count):
        return random_starts(starts, count, rng)
    groups = rng.integers(len(starts.values), size=(count, _GROUP_SIZE))
    farthest = [cdist(starts.points[group], good).min(axis=1).argmax() for group in groups]
    return starts.select(groups[np.arange(count), farthest])
