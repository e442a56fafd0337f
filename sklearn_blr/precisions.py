"""A precision that multiplies a quadratic loss: the prior's, or the noise's.

It costs ``precision * energy - count / 2 * log(precision)``, where the energy is half an expected
sum of `count` squares. A learnt precision is whatever minimises that cost plus its hyperprior's,
so it is a function of q and needs no state.
"""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Hyperprior:
    """A density of log x proportional to ``x**shape * exp(-rate * x - inverse_rate / x)``."""

    shape: float
    rate: float
    inverse_rate: float = 0.0

    def loss(self, x: float) -> float:
        return self.rate * x + self.inverse_rate / x - self.shape * math.log(x)


@dataclass(frozen=True)
class Precision:
    """Fixed at `initial`, or learnt from there if there is a `hyperprior`."""

    initial: float = 1.0
    count: float = 0.0
    hyperprior: Hyperprior | None = None

    def value(self, energy: float) -> float:
        if self.hyperprior is None:
            return self.initial
        # The positive root of  rate * x**2 - shape * x - inverse_rate.
        shape = self.hyperprior.shape + self.count / 2
        rate = self.hyperprior.rate + energy
        inverse_rate = self.hyperprior.inverse_rate
        total = abs(shape) + math.sqrt(shape**2 + 4 * rate * inverse_rate)
        return total / (2 * rate) if shape > 0 else 2 * inverse_rate / total

    def loss(self, value: float, energy: float) -> float:
        return value * energy - self.count / 2 * math.log(value) + self.hyperprior_loss(value)

    def hyperprior_loss(self, value: float) -> float:
        return 0.0 if self.hyperprior is None else self.hyperprior.loss(value)

    def stiffness(self, value: float, energy_at_mean: float) -> float:
        """MacKay's estimate of the curvature of the negative log evidence in ``log(value)``."""
        if self.hyperprior is None:
            return math.inf
        rate = self.hyperprior.rate + energy_at_mean
        return value * rate + self.hyperprior.inverse_rate / value
