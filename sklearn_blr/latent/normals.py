"""The conjugate candidate for the means and covariances of several Gaussians.

Its natural parameters are sums of (1, x, x x') over rows, with x measured from each current mean,
so tight clusters that lie far apart lose no digits. With a normal-Wishart `prior` it is variational
Bayes. Without one only its mode is used, which is EM.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import digamma, gammaln, multigammaln

from sklearn_blr.backend import Array, Device
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.counts import TRACE
from sklearn_blr.latent.shapes import NormalReader, Shapes
from sklearn_blr.rule import Natural

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")
# Shares of a component's second moment, and of its mean, that bound the rounding of its variance.
_MOMENT_ROUNDING, _MEAN_ROUNDING = 1e-13, 1e-14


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


def _diagonals(spreads: Array) -> Array:
    """A view that can be written to."""
    return spreads if spreads.ndim == 2 else np.einsum("kii->ki", spreads)


def _raised(covariances: Array, least: Array | None) -> Array:
    """The most likely covariances that exceed ``diag(least)`` by a positive semidefinite matrix.

    This is the M step under that constraint, so EM still never lowers the likelihood. It clips the
    eigenvalues of the bounded columns' covariance given the other columns, in units of the bounds.
    """
    if least is None:
        return covariances
    if covariances.ndim == 2:
        return np.maximum(covariances, least)
    with suppress(np.linalg.LinAlgError):  # Most often the bound holds, which is quick to test.
        np.linalg.cholesky(covariances - np.diag(least))
        return covariances
    bounded, free = np.flatnonzero(least), np.flatnonzero(least == 0)
    cross = covariances[:, free[:, None], bounded]
    try:
        explained = cross.mT @ np.linalg.solve(covariances[:, free[:, None], free], cross)
        units = np.outer(np.sqrt(least[bounded]), np.sqrt(least[bounded]))
        values, axes = np.linalg.eigh(
            (covariances[:, bounded[:, None], bounded] - explained) / units
        )
    except np.linalg.LinAlgError as error:
        raise InvalidCandidate("A covariance is not positive-definite.") from error
    raised = covariances.copy()
    raised[:, bounded[:, None], bounded] += units * (
        axes * np.maximum(1 - values, 0)[:, None] @ axes.mT
    )
    return raised


@dataclass(frozen=True)
class Normals:
    """The weight, mean and covariance of each component's rows.

    `floor` is added to the variances. They are then raised to any `least_variances`.
    """

    counts: Array
    centers: Array
    spreads: Array  # (K, d, d), or diagonals
    covariance_type: str
    floor: Array
    prior: NormalWishart | None = None
    least_variances: Array | None = None  # (d,), and 0 for a column without a bound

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
        centers, moments = self.centers + shifts, second / _each(counts + TRACE, second)
        spreads = moments - _outer(shifts, second)
        # For a component that holds an outlier, rounding exceeds the floor, unless that is off.
        if self.floor[0]:
            variances = _diagonals(spreads)
            variances += _MOMENT_ROUNDING * _diagonals(moments) + (_MEAN_ROUNDING * centers) ** 2
        return replace(self, counts=counts, centers=centers, spreads=spreads)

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
        _diagonals(between)[...] *= 1 + _MOMENT_ROUNDING  # An outlier's would round to singular.
        within = _raised(self._floored, self.least_variances)
        scatter = prior.scatter + _each(counts, self.spreads) * (within + between)
        mean = self.centers - (prior.count / total)[:, None] * gaps
        return NormalWishart(mean, total, prior.dof + counts, scatter)

    @cached_property
    def shapes(self) -> Shapes:
        if self.prior is not None:
            mean, _, dof, scatter = self.posterior
            return Shapes(mean, scatter / dof[:, None, None])
        covariances, least = self._floored, self.least_variances
        if self.covariance_type == "tied":
            covariances = np.average(covariances, axis=0, weights=self.counts, keepdims=True)
        elif self.covariance_type == "spherical":
            covariances = covariances.mean(axis=1, keepdims=True)
            least = None if least is None else least.min()
        covariances = _raised(covariances, least)
        return Shapes(self.centers, np.broadcast_to(covariances, self.spreads.shape))

    def reader(self, device: Device) -> NormalReader:
        if self.prior is None:
            return self.shapes.reader(device)
        size, posterior = self.centers.shape[1], self.posterior
        bonus = _log_determinant_gap(posterior.dof, size) - size / posterior.count
        return self.shapes.reader(device, bonus / 2)

    def predictive_reader(self, device: Device) -> NormalReader:
        """Of the densities of a new row, which under a posterior are Student-t."""
        if self.prior is None:
            return self.shapes.reader(device)
        size, (_, count, dof, _) = self.centers.shape[1], self.posterior
        power, factor = (dof + 1) / 2, count / (count + 1) / dof
        bonus = gammaln(power) - gammaln(power - size / 2) + size / 2 * np.log(2 * factor)
        tails = device.move(power[:, None]), device.move(factor[:, None])
        return replace(self.shapes.reader(device, bonus), tails=tails)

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
