"""Priors over a positive hyperparameter. Each is a density of that parameter's logarithm."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol


class Hyperprior(Protocol):
    """A prior over one positive value."""

    def loss(self, value: float) -> float:
        """Return minus the log density of ``log(value)``, up to a constant."""


class PrecisionPrior(Hyperprior, Protocol):
    """A hyperprior under which the best precision of Gaussian terms has a closed form."""

    def curvature(self, value: float) -> float:
        """Return the second derivative of `loss` in ``log(value)``."""

    def best(self, energy: float, count: float) -> float:
        """Return the value that minimises ``loss + value * energy - count / 2 * log(value)``."""


def _positive_root(a: float, b: float, c: float) -> float:
    """Return the positive root of ``a x^2 - b x - c``, for positive a and c."""
    total = abs(b) + math.hypot(b, 2 * math.sqrt(a * c))
    return total / (2 * a) if b > 0 else 2 * c / total


@dataclass(frozen=True)
class LogUniform:
    """The improper prior that gives every order of magnitude the same probability."""

    def loss(self, value: float) -> float:
        return 0.0


@dataclass(frozen=True)
class HalfCauchy:
    """A prior for a precision whose standard deviation is half-Cauchy with scale 1.

    That distribution is flat near zero and has a heavy tail. By symmetry, the same density serves
    for a variance.
    """

    def loss(self, value: float) -> float:
        return math.log1p(value) - 0.5 * math.log(value)

    def curvature(self, value: float) -> float:
        return value / (1 + value) / (1 + value)

    def best(self, energy: float, count: float) -> float:
        return _positive_root(energy, (count - 1) / 2 - energy, (count + 1) / 2)


@dataclass(frozen=True)
class HalfCauchyStd:
    """A prior for a standard deviation that is half-Cauchy with this `scale`."""

    scale: float

    def loss(self, value: float) -> float:
        return HalfCauchy().loss((value / self.scale) ** 2)


@dataclass(frozen=True)
class GammaPrior:
    """A gamma prior. For a precision, it is as informative as ``2 * shape`` observations."""

    shape: float
    rate: float

    def loss(self, value: float) -> float:
        return self.rate * value - self.shape * math.log(value)

    def curvature(self, value: float) -> float:
        return self.rate * value

    def best(self, energy: float, count: float) -> float:
        return (count / 2 + self.shape) / (energy + self.rate)


@dataclass(frozen=True)
class GammaVariance:
    """A prior for a precision whose inverse, the variance, is gamma-distributed.

    `floor` is added to the energy, which keeps the variance of an exact fit above zero.
    """

    shape: float
    scale: float
    floor: float

    def loss(self, value: float) -> float:
        return self.curvature(value) + self.shape * math.log(value)

    def curvature(self, value: float) -> float:
        return self.floor * value + 1 / (self.scale * value)

    def best(self, energy: float, count: float) -> float:
        return _positive_root(energy + self.floor, count / 2 - self.shape, 1 / self.scale)
