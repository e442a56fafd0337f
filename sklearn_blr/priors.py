"""Priors over the weights."""

from __future__ import annotations

from dataclasses import dataclass

from sklearn.base import BaseEstimator

from sklearn_blr.backend import Array
from sklearn_blr.families import Gaussian as Candidate
from sklearn_blr.precisions import Precision
from sklearn_blr.rule import Natural

__all__ = ["Gaussian"]


class Gaussian(BaseEstimator):
    """Independent zero-mean normal weights, with the estimator's `prior_precision`."""


@dataclass(frozen=True)
class WeightPrior:
    """A Gaussian prior in the coordinates of a fit, with precisions ``fixed + strength * shrunk``.

    A weight with zero in both has a flat prior.
    """

    fixed: Array
    shrunk: Array
    strength: Precision
    normalizer: float  # the part of minus the log density that is constant

    def precisions(self, strength: float) -> Array:
        return self.fixed + strength * self.shrunk

    def site(self, q: Candidate, strength: float) -> Natural:
        precisions = self.precisions(strength)
        return q.diagonal_site(precisions * q.mean, precisions)

    def shrinkage_site(self, q: Candidate, strength: float) -> Natural:
        """The part of the site that is proportional to `strength`."""
        precisions = strength * self.shrunk
        return q.diagonal_site(precisions * q.mean, precisions)

    def energy(self, squares: Array) -> float:
        return 0.5 * float(self.shrunk @ squares)

    def loss(self, squares: Array, strength: float) -> float:
        """Minus the log density, given the weights' squares or the expectations of those."""
        unshrunk = 0.5 * float(self.fixed @ squares)
        return self.strength.loss(strength, self.energy(squares)) + unshrunk + self.normalizer
