"""The posterior distribution of one hyperparameter: a positive one, or a correlation."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.special import ndtr, ndtri

from sklearn_blr.backend import Array

# The normal scores at which quantiles are stored. A log's quantiles are nearly linear in them, so
# this spacing is ample, and further quantiles can be extrapolated.
NORMAL_SCORES = np.linspace(-3.0, 3.0, 25)
# The normal scores and weights of the sum that gives the mean and the standard deviation.
_NODES = np.linspace(-4.0, 4.0, 161)
_NODE_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


def weighted_quantiles(values: Array, weights: Array, levels: Array) -> Array:
    """Return quantiles of weighted points. Each point stands at the middle of its own mass."""
    order = np.argsort(values, axis=None)
    weights = weights.ravel()[order]
    middles = (np.cumsum(weights) - weights / 2) / weights.sum()
    return np.interp(levels, middles, values.ravel()[order])


@dataclass(frozen=True)
class Marginal:
    """A hyperparameter's posterior, as the quantiles of its log at the `NORMAL_SCORES`."""

    name: Any  # "weights", a group's label, or the name of a likelihood's parameter
    log_quantiles: Array
    is_correlation: bool = False  # If so, the inverse hyperbolic tangent stands in for the log.

    @classmethod
    def of_points(cls, name: Any, logs: Array, weights: Array) -> Self:
        """Build it from weighted values of the hyperparameter's log."""
        return cls(name, weighted_quantiles(logs, weights, ndtr(NORMAL_SCORES)))

    @classmethod
    def log_normal(cls, name: Any, median: float, std: float, low: float, high: float) -> Self:
        """Build it from a normal distribution of the log, of sd `std`, cut at `low` and `high`."""
        with np.errstate(divide="ignore"):
            below, above = ndtr(np.log([low / median, high / median]) / std)
        scores = ndtri(below + (above - below) * ndtr(NORMAL_SCORES))
        return cls(name, np.log(median) + std * scores)

    def _at_scores(self, scores: Array) -> Array:
        logs = make_interp_spline(NORMAL_SCORES, self.log_quantiles, k=1)(scores)
        return np.tanh(logs) if self.is_correlation else np.exp(logs)

    def quantiles(self, levels: Array) -> Array:
        levels = np.asarray(levels, dtype=float)
        inside = self._at_scores(ndtri(np.clip(levels, 1e-16, 1 - 1e-16)))
        low, high = (-1.0, 1.0) if self.is_correlation else (0.0, np.inf)
        return np.where(levels == 0, low, np.where(levels == 1, high, inside))

    def mean_and_std(self) -> tuple[float, float]:
        values = self._at_scores(_NODES)
        mean = float(_NODE_WEIGHTS @ values)
        return mean, math.hypot(*(np.sqrt(_NODE_WEIGHTS) * (values - mean)))
