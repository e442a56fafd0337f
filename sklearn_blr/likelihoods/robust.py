"""Weighted quantiles, and a spread that outliers do not move."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data import Source

_NORMAL_IQR = 1.349  # the interquartile range of a standard normal


def weighted_quantiles(values: Array, weight: Array, levels: Sequence[float]) -> list[float]:
    return np.quantile(values, levels, weights=weight, method="inverted_cdf").tolist()


def target_quantile(rows: Source, level: float) -> float:
    return weighted_quantiles(*rows.distribution(lambda batch: batch.y), [level])[0]


def robust_std(values: Array, weight: Array) -> float:
    """A normal's sd from the quartiles or, where those are tied, from the mean deviation."""
    low, middle, high = weighted_quantiles(values, weight, (0.25, 0.5, 0.75))
    deviations = np.abs(values - middle)
    tied = np.average(deviations <= 1e-3 * (high - low), weights=weight)
    if high > low and tied < 0.5:
        return (high - low) / _NORMAL_IQR
    return math.sqrt(math.pi / 2) * float(np.average(deviations, weights=weight))
