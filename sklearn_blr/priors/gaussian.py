"""Priors over the weights."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from sklearn_blr.backend import Array, like, namespace, to_host
from sklearn_blr.families import Gaussian
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.priors.hyperpriors import PrecisionPrior
from sklearn_blr.rule import Natural


@dataclass(frozen=True)
class WeightPrior:
    """A Gaussian prior in the coordinates of a fit, with precisions ``fixed + strength * shrunk``.

    A weight with zero in both has a flat prior.
    """

    fixed: Array
    shrunk: Array
    strength: Precision
    normalizer: float  # the part of minus the log density that is constant
    center: Array = 0.0

    def precisions(self, strength: float) -> Array:
        return self.fixed + strength * self.shrunk

    def site(self, q: Gaussian, strength: float) -> Natural:
        precisions = self.precisions(strength)
        return q.diagonal_site(precisions * (q.mean - self.center), precisions)

    def shrinkage_site(self, q: Gaussian, strength: float) -> Natural:
        """The part of the site that is proportional to `strength`."""
        precisions = strength * self.shrunk
        return q.diagonal_site(precisions * (q.mean - self.center), precisions)

    def squares(self, q: Gaussian) -> Array:
        """Of the mean's distances from the centre."""
        return (q.mean - self.center) ** 2

    def energy(self, squares: Array) -> float:
        return 0.5 * float(self.shrunk @ squares)

    def loss(self, squares: Array, strength: float) -> float:
        """Minus the log density, given the weights' squares or the expectations of those."""
        unshrunk = 0.5 * float(self.fixed @ squares)
        return self.strength.loss(strength, self.energy(squares)) + unshrunk + self.normalizer


@dataclass(frozen=True)
class GroupedPrior:
    """A Gaussian prior whose precisions are `initial` times their group's learnt strength.

    `members` is ``(groups, weights)``, of zeros and ones. A weight in no group keeps its precision.
    """

    initial: Array
    members: Array
    strengths: tuple[float, ...]
    hyperprior: PrecisionPrior
    flat_normalizer: float = 0.0

    @cached_property
    def precisions(self) -> Array:
        ungrouped = 1 - namespace(self.initial).sum(self.members, axis=0)
        return self.initial * (ungrouped + like(self.strengths, self.initial) @ self.members)

    def loss(self, squares: Array) -> float:
        """Minus the log density, given the weights' squares or the expectations of those."""
        xp, precisions = namespace(squares), self.precisions
        volumes = xp.log(xp.where(precisions > 0, precisions / (2 * math.pi), 1.0))
        return 0.5 * float(precisions @ squares - xp.sum(volumes)) + self.flat_normalizer

    def determined(self, variance: Array) -> Array:
        """How far the data, and not the prior, determine each weight: from 0 to 1."""
        return namespace(variance).maximum(1 - self.precisions * variance, 0.0)

    def relearnt(self, squares: Array, counts: Array, rate: float) -> GroupedPrior:
        """Move the strengths, on a log scale, towards those that explain `squares`.

        Expected squares that count once each give EM. The mean's squares, counted as far as they
        are `determined`, give MacKay's update: the same fixed point, sooner.
        """
        energies, totals = (to_host(self.members @ v) for v in (self.initial * squares / 2, counts))
        strengths = (
            old ** (1 - rate) * self.hyperprior.best(float(energy), float(count)) ** rate
            for old, energy, count in zip(self.strengths, energies, totals, strict=True)
        )
        return replace(self, strengths=tuple(strengths))
