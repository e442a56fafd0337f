"""Priors over a positive hyperparameter. Each is a density of that parameter's logarithm."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sklearn_blr.backend import Array


class Hyperprior(Protocol):
    """A prior over one positive value."""

    def loss(self, value: Array) -> Array:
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

    def loss(self, value: Array) -> Array:
        return 0.0 * value


@dataclass(frozen=True)
class HalfStudent:
    """A prior for a precision whose sd is half-Student-t, with 4 degrees of freedom and scale 1.

    That distribution is flat near zero, and its tail allows large weights. A half-Cauchy's tail
    would be too heavy: the weights of separable classes would have no posterior mean.
    """

    def loss(self, value: Array) -> Array:
        return 2.5 * np.log1p(0.25 / value) + 0.5 * np.log(value)

    def slope(self, value: Array) -> Array:
        """Return the derivative of `loss` in ``log(value)``."""
        return 0.5 - 2.5 / (4 * value + 1)

    def curvature(self, value: float) -> float:
        return 10 * value / (4 * value + 1) / (4 * value + 1)

    def best(self, energy: float, count: float) -> float:
        return _positive_root(4 * energy, 2 * (count - 1) - energy, (count + 4) / 2)


@dataclass(frozen=True)
class HalfCauchy:
    """A prior for a variance whose square root is half-Cauchy with scale 1.

    By symmetry, the same density serves for a precision.
    """

    def loss(self, value: Array) -> Array:
        return np.log1p(value) - 0.5 * np.log(value)


@dataclass(frozen=True)
class HalfCauchyStd:
    """A prior for a standard deviation that is half-Cauchy with this `scale`."""

    scale: float

    def loss(self, value: Array) -> Array:
        return HalfCauchy().loss((value / self.scale) ** 2)


@dataclass(frozen=True)
class GammaPrior:
    """A gamma prior. For a precision, it is as informative as ``2 * shape`` observations."""

    shape: float
    rate: float

    def loss(self, value: Array) -> Array:
        return self.rate * value - self.shape * np.log(value)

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

    def loss(self, value: Array) -> Array:
        return self.curvature(value) + self.shape * np.log(value)

    def curvature(self, value: float) -> float:
        return self.floor * value + 1 / (self.scale * value)

    def best(self, energy: float, count: float) -> float:
        return _positive_root(energy + self.floor, count / 2 - self.shape, 1 / self.scale)
