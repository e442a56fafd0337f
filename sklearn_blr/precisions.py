"""A precision that multiplies a quadratic loss: the prior's, or the noise's.

It costs ``precision * energy - count / 2 * log(precision)``, where the energy is half an expected
sum of `count` squares. A learnt precision is whatever minimises that cost plus its hyperprior's,
so it is a function of q and needs no state.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol


class Hyperprior(Protocol):
    def loss(self, precision: float) -> float:
        """Minus the log density of ``log(precision)``, up to a constant."""

    def curvature(self, precision: float) -> float:
        """The second derivative of `loss` in ``log(precision)``."""

    def best(self, energy: float, count: float) -> float:
        """The precision that minimises `loss` plus the cost."""


def _positive_root(a: float, b: float, c: float) -> float:
    """Of ``a x^2 - b x - c``, for positive a and c."""
    total = abs(b) + math.hypot(b, 2 * math.sqrt(a * c))
    return total / (2 * a) if b > 0 else 2 * c / total


@dataclass(frozen=True)
class HalfCauchy:
    """The standard deviation is half-Cauchy with scale 1: flat near zero, with a heavy tail."""

    def loss(self, precision: float) -> float:
        return math.log1p(precision) - 0.5 * math.log(precision)

    def curvature(self, precision: float) -> float:
        return precision / (1 + precision) / (1 + precision)

    def best(self, energy: float, count: float) -> float:
        return _positive_root(energy, (count - 1) / 2 - energy, (count + 1) / 2)


@dataclass(frozen=True)
class OneWeight:
    """A gamma prior that is worth one more weight of unit size."""

    def loss(self, precision: float) -> float:
        return 0.5 * (precision - math.log(precision))

    def curvature(self, precision: float) -> float:
        return 0.5 * precision

    def best(self, energy: float, count: float) -> float:
        return (count + 1) / (2 * energy + 1)


@dataclass(frozen=True)
class Vague:
    """A gamma prior with a small `shape` and `rate`, which lets useless weights switch off."""

    shape: float
    rate: float

    def loss(self, precision: float) -> float:
        return self.rate * precision - self.shape * math.log(precision)

    def curvature(self, precision: float) -> float:
        return self.rate * precision

    def best(self, energy: float, count: float) -> float:
        return (count / 2 + self.shape) / (energy + self.rate)


@dataclass(frozen=True)
class GammaVariance:
    """The variance is gamma-distributed. A `floor` on the energy keeps it above zero."""

    shape: float
    scale: float
    floor: float

    def loss(self, precision: float) -> float:
        return self.curvature(precision) + self.shape * math.log(precision)

    def curvature(self, precision: float) -> float:
        return self.floor * precision + 1 / (self.scale * precision)

    def best(self, energy: float, count: float) -> float:
        return _positive_root(energy + self.floor, count / 2 - self.shape, 1 / self.scale)


@dataclass(frozen=True)
class Precision:
    """Fixed at `initial`, or learnt from there if there is a `hyperprior`."""

    initial: float = 1.0
    count: float = 0.0
    hyperprior: Hyperprior | None = None
    largest: float = math.inf  # An upper bound on the learnt value.

    def value(self, energy: float) -> float:
        if self.hyperprior is None:
            return self.initial
        return min(self.hyperprior.best(energy, self.count), self.largest)

    def loss(self, value: float, energy: float) -> float:
        return value * energy - self.count / 2 * math.log(value) + self.hyperprior_loss(value)

    def hyperprior_loss(self, value: float) -> float:
        return 0.0 if self.hyperprior is None else self.hyperprior.loss(value)

    def stiffness(self, value: float, energy_at_mean: float) -> float:
        """MacKay's estimate of the curvature of the negative log evidence in ``log(value)``."""
        if self.hyperprior is None:
            return math.inf
        return value * energy_at_mean + self.hyperprior.curvature(value)
