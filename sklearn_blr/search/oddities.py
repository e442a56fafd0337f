"""Notice what would fill the list with false minima: noise, coarse rounding, a continuum."""

from __future__ import annotations

import math

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.search.minima import Minima
from sklearn_blr.search.polish import polish

_N_REPEATS = 12
_NEGLIGIBLE_NOISE = 1e-12  # of the values' size: sums in another order differ by as much
_FIRST_GAP, _N_HALVINGS = 0.05, 4


def gauge(minima: Minima, values: Array) -> None:
    """Set the function's scale and precision from the first batch in which it varies."""
    function, finite = minima.function, values[np.isfinite(values)]
    if minima.best < minima.typical < math.inf or not finite.size:
        return
    minima.typical = float(np.median(finite[finite > finite.min()] if np.ptp(finite) else finite))
    if finite.size >= 8 and np.all(finite.astype(np.float32) == finite) and np.any(finite % 1):
        minima.epsilon = float(np.finfo(np.float32).eps)
    point, first = function.best_point, function.best_value
    negligible = max(_NEGLIGIBLE_NOISE, 8 * minima.epsilon) * (abs(first) + abs(minima.typical))
    if function.remaining > _N_REPEATS and abs(function.values(point) - first) > negligible:
        repeats = function.values(np.tile(point, (_N_REPEATS, 1)))
        repeats = repeats[np.isfinite(repeats)]
        minima.noise = float(repeats.std(ddof=1)) if repeats.size > 1 else 0.0
        minima.noise *= minima.noise > negligible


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
    offset *= _FIRST_GAP / np.linalg.norm(offset)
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
