"""Priors for the parameters of single likelihoods. Each is a density of the parameter's log."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.priors.hyperpriors import HalfCauchy


@dataclass(frozen=True)
class WeakStd:
    """A prior for a noise's standard deviation that is nearly flat in its log, up to about `scale`.

    Like that of the Gaussian likelihood, it gives intervals that cover well even on few rows.
    """

    scale: float

    def loss(self, value: Array) -> Array:
        ratio = value / self.scale
        return np.log1p(ratio**2 / 8) - 0.5 * np.log(ratio)


@dataclass(frozen=True)
class Parabolic:
    """A prior whose density is a parabola that falls to zero at `low` and `high`."""

    low: float
    high: float

    def loss(self, value: Array) -> Array:
        return -np.log(value * (value - self.low) * (self.high - value))


@dataclass(frozen=True)
class HalfCauchyVariance:
    """A prior for a variance or a precision whose square root is half-Cauchy, in this `unit`."""

    unit: float

    def loss(self, value: Array) -> Array:
        return HalfCauchy().loss(value / self.unit)
