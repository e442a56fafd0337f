"""Detect what would produce false minima: noise, float32, penalties, steepness and continua."""

from __future__ import annotations

import math

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.search.local_refinement import refine
from sklearn_blr.search.minima import MIN_HILL, Minima

# The number of repeated evaluations that estimate the noise. They give its size to about 20%.
_N_REPEATS = 12
# Noise below this fraction of the values' size is ignored. Summing in another order causes as much.
_NEGLIGIBLE_NOISE = 1e-12
# The fewest values that can reveal float32. Fewer might all be simple fractions by chance.
_MIN_FLOAT32_VALUES = 8
# A repeated value is a penalty if it is this many times the range of all others above the lowest.
_PENALTY_RATIO = 100.0
# A function is steep if it grows this many times more than a parabola fitted near its best point.
_STEEPNESS = 10.0
# After a zoom, `Minima.value_scale` is this many times the rise near the best point. It leaves
# room for neighbouring minima to count as good.
_ZOOMED_SCALE = 30.0
# A zoom discards all known minima, so it must shrink `Minima.value_scale` by at least this factor.
_MIN_ZOOM = 10
# The rise near the best point is measured within this fraction of `Domain.extent`.
_NEARBY = 0.1
# The number of points that measure that rise. A low quantile of them ignores the steep directions.
_N_NEARBY = 12
# The first distance, in unit coordinates, at which to look for another point of a continuum.
_FIRST_DISTANCE = 0.05
# The number of distances, each a quarter of the last, at which such a point must be found. Isolated
# minima of equal value fail the test once the distance is below their spacing.
_N_DISTANCES = 4


def estimate_scale_and_noise(minima: Minima, values: Array) -> None:
    """Set the typical value, precision and noise in `minima`, from the first batch that varies.

    Later calls do nothing. Any penalty among `values` is replaced by infinity, in place.
    """
    function = minima.function
    finite = values[np.isfinite(values)]
    if minima.best < minima.typical < math.inf or not finite.size:
        return
    function.ceiling = _penalty_value(finite)
    values[values >= function.ceiling] = math.inf
    finite = finite[finite < function.ceiling]
    typical = np.median(finite[finite > finite.min()] if np.ptp(finite) else finite)
    minima.typical = minima.first_typical = float(typical)
    # Whole numbers fit into float32 whatever the function's arithmetic, so they prove nothing.
    fits_float32 = np.all(finite.astype(np.float32) == finite) and np.any(finite % 1)
    if finite.size >= _MIN_FLOAT32_VALUES and fits_float32:
        minima.epsilon = float(np.finfo(np.float32).eps)
    point, value = function.best_point, function.best_value
    negligible = max(_NEGLIGIBLE_NOISE, 8 * minima.epsilon) * (abs(value) + abs(minima.typical))
    if function.remaining > _N_REPEATS and abs(function.values(point) - value) > negligible:
        repeats = function.values(np.tile(point, (_N_REPEATS, 1)))
        repeats = repeats[np.isfinite(repeats)]
        noise = float(repeats.std(ddof=1)) if repeats.size > 1 else 0.0
        minima.noise = noise * (noise > negligible)


def _penalty_value(values: Array) -> float:
    """Return the value that marks forbidden points, or infinity if there is none.

    A penalty is a value that occurs more than once, far above all the others.
    """
    lowest, highest = values.min(), values.max()
    others = values[values < highest]
    is_far = others.size > 1 and 0 < _PENALTY_RATIO * np.ptp(others) < highest - lowest
    return float(highest) if is_far and others.size < values.size - 1 else math.inf


def zoom_in(minima: Minima, rng: np.random.Generator) -> bool:
    """Measure the scale of a steep function's values again, around its best point.

    If a function grows far faster than a parabola, its typical value says nothing about the
    differences between its minima. Return True if the scale was changed. The minima that were found
    with the old scale are then too coarse to keep.
    """
    function, domain = minima.function, minima.function.domain
    point, best = function.best_point, function.best_value
    radii = np.minimum(np.maximum(np.abs(point), 1 / domain.scale), _NEARBY * domain.extent)
    offsets = radii * rng.uniform(-1, 1, (_N_NEARBY, point.size))
    rises = np.abs(function.values(domain.reflect(point + offsets)[0]) - best)
    rise = float(np.sort(rises)[_N_NEARBY // 3])
    is_steep = minima.first_typical - best > _STEEPNESS * rise / np.max(radii / domain.extent) ** 2
    if not (is_steep and 0 < _ZOOMED_SCALE * rise < minima.value_scale / _MIN_ZOOM):
        return False
    minima.typical = best + _ZOOMED_SCALE * rise
    minima.zoom_radius = float(np.linalg.norm(radii))
    return True


def probe_for_continuum(minima: Minima, rng: np.random.Generator) -> None:
    """Test whether a random good minimum lies on a valley or plateau, and record it if so.

    The test displaces the minimum by ever smaller distances, and descends again. On a continuum,
    every descent ends at the same value, but at another point.
    """
    good = minima.good
    is_untested = np.ones(good.values.size, dtype=bool)
    for level in minima.continuum_values:
        is_untested &= ~minima.at_level(level)[: is_untested.size]
    if minima.noise or not is_untested.any():
        return
    index = rng.choice(np.flatnonzero(is_untested))
    point, value = good.points[index], good.values[index]
    offset = rng.standard_normal(point.size)
    offset *= min(_FIRST_DISTANCE, minima.zoom_radius or 1.0) / np.linalg.norm(offset)
    # Only a small part of the first, random offset lies along the continuum.
    min_fraction = 0.1 / math.sqrt(point.size)
    for _ in range(_N_DISTANCES):
        distance = float(np.linalg.norm(offset))
        start, _ = minima.function.domain.reflect(point + offset)
        optimum = refine(minima, start[None, :], np.array([distance / 4]), keep_known=True).optima
        if not len(optimum.values):
            return
        if abs(optimum.values[0] - value) > MIN_HILL * minima.resolution(value):
            return
        displacement = optimum.points[0] - point
        if not min_fraction * distance < np.linalg.norm(displacement) < 1.5 * distance:
            return
        # Later offsets follow the continuum, so most of their length should remain.
        offset = displacement / 4
        min_fraction = 0.5
    minima.record_continuum(float(value))
