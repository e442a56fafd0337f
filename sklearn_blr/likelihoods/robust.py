"""Weighted quantiles, and an estimate of the standard deviation that resists outliers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data import Source
from sklearn_blr.data.target import values_of

_NORMAL_IQR = 1.349  # the interquartile range of a standard normal
# A value within this share of the interquartile range of the median counts as tied with it.
_TIE_TOLERANCE = 1e-3


def weighted_quantiles(values: Array, weight: Array, levels: Sequence[float]) -> list[float]:
    """Return the quantiles of the values, where a weight counts copies of its value."""
    return np.quantile(values, levels, weights=weight, method="inverted_cdf").tolist()


def target_quantile(rows: Source, level: float) -> float:
    """Return the weighted quantile of the rows' y at this level."""
    return weighted_quantiles(*rows.distribution(lambda batch: values_of(batch.y)), [level])[0]


def robust_std(values: Array, weight: Array) -> float:
    """Estimate a normal's standard deviation from the interquartile range.

    If half of the weight is tied at the median, that range says little. The mean absolute deviation
    is then used.
    """
    low, middle, high = weighted_quantiles(values, weight, (0.25, 0.5, 0.75))
    deviations = np.abs(values - middle)
    tied = np.average(deviations <= _TIE_TOLERANCE * (high - low), weights=weight)
    if high > low and tied < 0.5:
        return (high - low) / _NORMAL_IQR
    return math.sqrt(math.pi / 2) * float(np.average(deviations, weights=weight))
