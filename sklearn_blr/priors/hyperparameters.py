"""A hyperparameter is a named value with a prior. Priors and likelihoods both have them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.priors.hyperpriors import Hyperprior, PrecisionPrior


class Transform(NamedTuple):
    """A map from a hyperparameter's range to the whole real line, and its inverse."""

    unconstrain: Callable[[Array], Array]
    constrain: Callable[[Array], Array]


LOG = Transform(np.log, np.exp)


@dataclass(frozen=True)
class Hyperparameter:
    """A named value. With a `hyperprior` it is learnt, starting at `value`, and else fixed."""

    name: str
    value: float
    hyperprior: Hyperprior | None = None
    _: KW_ONLY
    # A learnt value stays between these two bounds.
    low: float = 0.0
    high: float = math.inf
    # A likelihood's parameter is proportional to this power of the noise's variance.
    noise_power: float = 0.0
    transform: Transform = LOG

    @property
    def is_learnt(self) -> bool:
        return self.hyperprior is not None

    def hyperprior_loss(self, value: float) -> float:
        """Return minus the log density of the hyperprior at `value`, or 0 if there is none."""
        return 0.0 if self.hyperprior is None else float(self.hyperprior.loss(value))

    def at(self, value: float) -> Self:
        """Return the hyperparameter at a new value. A learnt one is still learnt."""
        return replace(self, value=value)

    def fixed_at(self, value: float) -> Self:
        """Return the hyperparameter at a new value, no longer to be learnt."""
        return replace(self, value=value, hyperprior=None)


@dataclass(frozen=True)
class Precision(Hyperparameter):
    """A precision that multiplies a sum of `count` squares: those of weights, or of residuals.

    Half the expectation of that sum under q is called the *energy*. Given the energy, the best
    precision has a closed form.
    """

    hyperprior: PrecisionPrior | None = None
    count: float = 0.0

    def best(self, energy: float, count: float | None = None) -> float:
        """Return the precision that minimises `loss`, or the fixed one.

        With an expected energy and the whole count, this is the M step of EM. With the energy at
        q's mean and the effective number of squares as `count`, it is MacKay's update.
        """
        if self.hyperprior is None:
            return self.value
        return min(self.hyperprior.best(energy, self.count if count is None else count), self.high)

    def loss(self, value: float, energy: float) -> float:
        """Return this precision's part of the free energy."""
        return value * energy - self.count / 2 * math.log(value) + self.hyperprior_loss(value)

    def evidence_curvature(self, value: float, energy_at_mean: float) -> float:
        """Return MacKay's estimate of the curvature of minus the log evidence in ``log(value)``."""
        if self.hyperprior is None:
            return math.inf
        return value * energy_at_mean + self.hyperprior.curvature(value)
