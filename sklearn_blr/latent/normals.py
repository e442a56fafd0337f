"""The conjugate candidate for the means and covariances of several Gaussians.

Its natural parameters are sums of (1, x, x x') over rows, with x measured from each current mean,
so tight clusters that lie far apart lose no digits. With a normal-Wishart `prior` it is variational
Bayes. Without one only its mode is used, which is EM.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import digamma, gammaln, multigammaln

from sklearn_blr.backend import Array, Place
from sklearn_blr.latent.counts import TRACE
from sklearn_blr.latent.shapes import NormalReader, Shapes
from sklearn_blr.rule import Natural

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")


class NormalWishart(NamedTuple):
    """The mean is worth `count` rows. `scatter` over `dof` is the inverse of the mean precision."""

    mean: Array
    count: Array
    dof: Array
    scatter: Array


def _outer(vectors: Array, like_spread: Array) -> Array:
    return vectors**2 if like_spread.ndim == 2 else vectors[:, :, None] * vectors[:, None, :]


def _each(values: Array, like_spread: Array) -> Array:
    return values.reshape(-1, *(1,) * (like_spread.ndim - 1))


@dataclass(frozen=True)
class Normals:
    """The weight, mean and covariance of each component's rows. `floor` is added to variances."""

    counts: Array
    centers: Array
    spreads: Array  # (K, d, d), or diagonals
    covariance_type: str
    floor: Array
    prior: NormalWishart | None = None

    @classmethod
    def at(cls, shapes: Shapes, covariance_type: str, floor: Array) -> Self:
        """With exactly these shapes, as if each had one row."""
        spreads = shapes.covariances - (floor if shapes.covariances.ndim == 2 else np.diag(floor))
        return cls(np.ones(len(spreads)), shapes.means, spreads, covariance_type, floor)

    def natural(self) -> Natural:
        scatter = _each(self.counts, self.spreads) * self.spreads
        return Natural((self.counts, np.zeros_like(self.centers), scatter))

    def with_natural(self, value: Natural) -> Self:
        counts, first, second = value.parts
        shifts = first / (counts[:, None] + TRACE)
        spreads = second / _each(counts + TRACE, second) - _outer(shifts, second)
        return replace(self, counts=counts, centers=self.centers + shifts, spreads=spreads)

    def site(self, sums: tuple[Array, ...]) -> Natural:
        """From a reader's whitened sums."""
        (counts, first, second), factors = sums, self.shapes.factors
        if factors.ndim == 2:
            return Natural((counts, factors * first, factors**2 * second))
        first, second = (factors @ first[..., None])[..., 0], factors @ second @ factors.mT
        gaps = self.shapes.means - self.centers  # A prior draws the means away from the rows'.
        cross = (first + counts[:, None] * gaps / 2)[:, :, None] * gaps[:, None, :]
        second = (second + second.mT) / 2 + cross + cross.mT
        return Natural((counts, first + counts[:, None] * gaps, second))

    @property
    def _floored(self) -> Array:
        return self.spreads + (self.floor if self.spreads.ndim == 2 else np.diag(self.floor))

    @cached_property
    def posterior(self) -> NormalWishart:
        assert self.prior is not None
        prior, counts = self.prior, self.counts
        gaps, total = self.centers - prior.mean, prior.count + counts
        between = _each(prior.count / total, self.spreads) * _outer(gaps, self.spreads)
        scatter = prior.scatter + _each(counts, self.spreads) * (self._floored + between)
        mean = self.centers - (prior.count / total)[:, None] * gaps
        return NormalWishart(mean, total, prior.dof + counts, scatter)

    @cached_property
    def shapes(self) -> Shapes:
        if self.prior is not None:
            mean, _, dof, scatter = self.posterior
            return Shapes(mean, scatter / dof[:, None, None])
        covariances = self._floored
        if self.covariance_type == "tied":
            covariances = np.average(covariances, axis=0, weights=self.counts)
        elif self.covariance_type == "spherical":
            covariances = covariances.mean(axis=1, keepdims=True)
        return Shapes(self.centers, np.broadcast_to(covariances, self.spreads.shape))

    def reader(self, place: Place) -> NormalReader:
        if self.prior is None:
            return self.shapes.reader(place)
        size, posterior = self.centers.shape[1], self.posterior
        bonus = _log_determinant_gap(posterior.dof, size) - size / posterior.count
        return self.shapes.reader(place, bonus / 2)

    def predictive_reader(self, place: Place) -> NormalReader:
        """Of the densities of a new row, which under a posterior are Student-t."""
        if self.prior is None:
            return self.shapes.reader(place)
        size, (_, count, dof, _) = self.centers.shape[1], self.posterior
        power, factor = (dof + 1) / 2, count / (count + 1) / dof
        bonus = gammaln(power) - gammaln(power - size / 2) + size / 2 * np.log(2 * factor)
        tails = place.move(power[:, None]), place.move(factor[:, None])
        return replace(self.shapes.reader(place, bonus), tails=tails)

    def divergence(self) -> float:
        """From the prior."""
        if (prior := self.prior) is None:
            return 0.0
        (mean, count, dof, _), size = self.posterior, self.centers.shape[1]
        whiteners, ratio = self.shapes.whiteners, prior.count / count
        gaps = ((mean - prior.mean)[:, None, :] @ whiteners)[:, 0]
        of_means = size * (ratio - 1 - np.log(ratio)) + prior.count * np.sum(gaps**2, axis=1)
        log_scatter = 2 * self.shapes.log_volumes + size * np.log(dof)
        of_precisions = (
            prior.dof * (log_scatter - np.linalg.slogdet(prior.scatter)[1])
            + np.sum(prior.scatter @ whiteners * whiteners, axis=(1, 2))
            - dof * size
            + (dof - prior.dof) * (_log_determinant_gap(dof, size) + size * np.log(dof / 2))
            + 2 * (multigammaln(prior.dof / 2, size) - multigammaln(dof / 2, size))
        )
        return float(np.sum(of_means + of_precisions)) / 2


def _log_determinant_gap(dof: Array, size: int) -> Array:
    """A Wishart's expected log determinant, less that of its mean."""
    return digamma((dof[:, None] - np.arange(size)) / 2).sum(axis=1) - size * np.log(dof / 2)
