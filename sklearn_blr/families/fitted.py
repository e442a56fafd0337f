"""The fitted distributions of the weights, other than `Gaussian`. All of them are on the host."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import (
    DiagonalCovariance,
    EmpiricalCovariance,
    LowRankCovariance,
    RowSpaceCovariance,
)


@dataclass(frozen=True)
class RowSpaceGaussian:
    """A Gaussian that was fitted in the row space of a table with more weights than rows."""

    mean: Array
    covariance: RowSpaceCovariance
    inner_mean: Array  # in the coordinates of that space


@dataclass(frozen=True)
class LowRankGaussian:
    """The Gaussian of a model that is too large for a dense covariance."""

    mean: Array
    covariance: LowRankCovariance


@dataclass(frozen=True)
class Draws:
    """Equally weighted draws of the weights, of shape (draws, d).

    They are ordered so that their first quarter gives nearly the same averages as all of them.
    """

    values: Array

    @cached_property
    def mean(self) -> Array:
        return self.values.mean(axis=0)

    @cached_property
    def covariance(self) -> EmpiricalCovariance:
        return EmpiricalCovariance.of((self.values - self.mean).T)


@dataclass(frozen=True)
class PointMass:
    """A point estimate."""

    mean: Array

    @property
    def covariance(self) -> DiagonalCovariance:
        return DiagonalCovariance(np.zeros_like(self.mean))


@dataclass(frozen=True)
class BernoulliWeights:
    """Weights that each take one of two values, as dropout and binary networks give.

    Weight j is ``on[j]`` with the probability ``probability[index[j]]``, and otherwise ``off[j]``.
    Weights with the same index are on or off together.
    """

    on: Array
    off: Array
    index: Array
    probability: Array

    @cached_property
    def mean(self) -> Array:
        return self.off + self.probability[self.index] * (self.on - self.off)

    @cached_property
    def std(self) -> Array:
        probability = self.probability[self.index]
        return np.abs(self.on - self.off) * np.sqrt(probability * (1 - probability))

    @property
    def covariance(self) -> DiagonalCovariance:
        """The weights' variances, without the correlations of those that share an index."""
        return DiagonalCovariance(self.std)

    def from_uniform(self, uniform: Array) -> Array:
        """Turn uniform numbers ``(n, probabilities)`` into draws ``(n, weights)``."""
        return np.where((uniform < self.probability)[:, self.index], self.on, self.off)


FittedWeights: TypeAlias = (
    Gaussian | RowSpaceGaussian | LowRankGaussian | Draws | PointMass | BernoulliWeights
)
