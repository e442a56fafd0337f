"""Notice what would give false minima: noise, coarse rounding, a continuum, steepness."""

from __future__ import annotations

import math

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.search.minima import Minima
from sklearn_blr.search.polish import polish

_N_REPEATS = 12
_NEGLIGIBLE_NOISE = 1e-12  # of the values' size: sums in another order differ by as much
_PENALTY = 100.0  # times the range of the other values
_STEEP, _ZOOMED_SPREAD = 10.0, 30.0  # times a parabola's growth; times the rise nearby
_NEARBY, _N_NEARBY = 0.1, 12
_FIRST_GAP, _N_HALVINGS = 0.05, 4


def gauge(minima: Minima, values: Array) -> None:
    """Set the function's scale and precision from the first batch in which it varies.

    Any penalty among `values` becomes infinite.
    """
    function, finite = minima.function, values[np.isfinite(values)]
    if minima.best < minima.typical < math.inf or not finite.size:
        return
    function.ceiling = _penalty(finite)
    values[values >= function.ceiling], finite = math.inf, finite[finite < function.ceiling]
    typical = np.median(finite[finite > finite.min()] if np.ptp(finite) else finite)
    minima.typical = minima.first_typical = float(typical)
    if finite.size >= 8 and np.all(finite.astype(np.float32) == finite) and np.any(finite % 1):
        minima.epsilon = float(np.finfo(np.float32).eps)
    point, first = function.best_point, function.best_value
    negligible = max(_NEGLIGIBLE_NOISE, 8 * minima.epsilon) * (abs(first) + abs(minima.typical))
    if function.remaining > _N_REPEATS and abs(function.values(point) - first) > negligible:
        repeats = function.values(np.tile(point, (_N_REPEATS, 1)))
        repeats = repeats[np.isfinite(repeats)]
        minima.noise = float(repeats.std(ddof=1)) if repeats.size > 1 else 0.0
        minima.noise *= minima.noise > negligible


def _penalty(values: Array) -> float:
    """A value that recurs far above all others marks points that are not allowed."""
    lowest, highest = values.min(), values.max()
    others = values[values < highest]
    is_far = others.size > 1 and 0 < _PENALTY * np.ptp(others) < highest - lowest
    return float(highest) if is_far and others.size < values.size - 1 else math.inf


def zoom_in(minima: Minima, rng: np.random.Generator) -> bool:
    """If the function grows far faster than a parabola, take its scale from around its best point.

    A typical value then says nothing of the differences between minima. True if the scale has
    shrunk so much that the minima found with the old one cannot be trusted.
    """
    function, domain = minima.function, minima.function.domain
    point, best = function.best_point, function.best_value
    reach = np.minimum(np.maximum(np.abs(point), 1 / domain.scale), _NEARBY * domain.extent)
    offsets = reach * rng.uniform(-1, 1, (_N_NEARBY, point.size))
    rises = np.abs(function.values(domain.reflect(point + offsets)[0]) - best)
    rise = float(np.sort(rises)[_N_NEARBY // 3])
    is_steep = minima.first_typical - best > _STEEP * rise / np.max(reach / domain.extent) ** 2
    if not (is_steep and 0 < _ZOOMED_SPREAD * rise < minima.spread / 10):
        return False
    minima.typical, minima.zoom = best + _ZOOMED_SPREAD * rise, float(np.linalg.norm(reach))
    return True


def probe_for_continuum(minima: Minima, rng: np.random.Generator) -> None:
    """Test a good minimum: are there others of the same value, as near to it as one likes?"""
    good = minima.good
    unknown = np.ones(good.values.size, dtype=bool)
    for level in minima.continua:
        unknown &= ~minima.at_level(level)[: unknown.size]
    if minima.noise or not unknown.any():
        return
    index = rng.choice(np.flatnonzero(unknown))
    point, value = good.points[index], good.values[index]
    offset = rng.standard_normal(point.size)
    offset *= min(_FIRST_GAP, minima.zoom or 1.0) / np.linalg.norm(offset)
    least = 0.1 / math.sqrt(point.size)  # Only a part of a random offset lies along the continuum.
    for _ in range(_N_HALVINGS):
        gap = float(np.linalg.norm(offset))
        start = minima.function.domain.reflect(point + offset)[0]
        end = polish(minima, start[None, :], np.array([gap / 4]), to_known=True)
        if not len(end.values) or abs(end.values[0] - value) > 10 * minima.resolution(value):
            return
        if not least * gap < np.linalg.norm(end.points[0] - point) < 1.5 * gap:
            return
        offset, least = (end.points[0] - point) / 4, 0.5
    minima.thin(float(value))
