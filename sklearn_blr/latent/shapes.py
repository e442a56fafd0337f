"""Several Gaussians, and how a block of rows is measured against them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array, Device, as_float, device_of, namespace
from sklearn_blr.backend.linalg import cholesky, invert_upper
from sklearn_blr.families import InvalidCandidate

_NEAR = 100.0  # standard deviations, up to which an expanded square keeps twelve digits


@dataclass(frozen=True)
class Shapes:
    """Gaussians, on the host. Covariances are ``(K, d, d)``, or their diagonals."""

    means: Array
    covariances: Array

    @cached_property
    def factors(self) -> Array:
        if self.covariances.ndim == 2 and np.all(self.covariances > 0):
            return np.sqrt(self.covariances)
        try:
            if self.covariances.ndim == 3:
                return cholesky(self.covariances)
        except np.linalg.LinAlgError:
            pass
        raise InvalidCandidate("A covariance is not positive-definite.")

    @cached_property
    def whiteners(self) -> Array:
        """``(x - mean) @ whitener`` is standard normal."""
        return 1 / self.factors if self.factors.ndim == 2 else invert_upper(self.factors.mT)

    @property
    def inverses(self) -> Array:
        return self.whiteners**2 if self.factors.ndim == 2 else self.whiteners @ self.whiteners.mT

    @cached_property
    def log_volumes(self) -> Array:
        diagonals = self.factors if self.factors.ndim == 2 else np.linalg.diagonal(self.factors)
        return np.log(diagonals).sum(axis=1)

    def reader(self, device: Device, bonus: Array = 0.0) -> NormalReader:
        """`bonus` is added to each log density."""
        size, is_near = self.means.shape[1], False
        if self.factors.ndim == 2:
            origin = self.means.mean(axis=0)
            is_near = np.abs((self.means - origin) * self.whiteners).max() < _NEAR
        if not is_near:  # Subtracting the smallest mean costs no component any digits.
            origin = self.means[np.abs(self.means).argmin(axis=0), np.arange(size)]
        means, maps = (self.means - origin)[..., None], self.whiteners[..., None]
        if self.factors.ndim == 3:
            maps = np.concatenate([self.whiteners.mT, -self.whiteners.mT @ means], axis=2)
        constants = bonus - self.log_volumes - size / 2 * math.log(2 * math.pi)
        kind = _ExpandedReader if is_near else NormalReader
        return kind(*map(device.move, (origin, means, maps, constants[:, None])))

    def draws(self, which: Array, rng: np.random.Generator) -> Array:
        points = rng.standard_normal((which.size, self.means.shape[1]))
        for k, factor in enumerate(self.factors):
            own = points[which == k]
            points[which == k] = own * factor if factor.ndim == 1 else own @ factor.T
        return points + self.means[which]


@dataclass(frozen=True)
class NormalReader:
    """A block's features are its rows whitened by each Gaussian, ``(K, d, rows)``."""

    origin: Array
    means: Array
    maps: Array  # (K, d, d + 1) with the shift last, or (K, d, 1) for diagonals
    constants: Array
    tails: tuple[Array, Array] | None = None  # a Student-t's power, and its factor on distances

    @property
    def values_per_row(self) -> int:
        return 3 * self.maps.shape[0] * (self.maps.shape[1] + 1)

    def _columns(self, X: Array) -> Array:
        return (as_float(device_of(self.maps).move(X)) - self.origin).T

    def features(self, X: Array) -> Array:
        xp, (count, size, width) = namespace(self.maps), self.maps.shape
        columns = self._columns(X)
        if width == 1:
            return (columns - self.means) * self.maps
        columns = xp.concat([columns, xp.ones_like(columns[:1, :])])
        return xp.reshape(xp.reshape(self.maps, (-1, width)) @ columns, (count, size, -1))

    def distances(self, features: Array) -> Array:
        """Squared, of Mahalanobis."""
        return namespace(features).sum(features * features, axis=1)

    def log_densities(self, features: Array) -> Array:
        if self.tails is None:
            return self.constants - self.distances(features) / 2
        power, factor = self.tails
        return self.constants - power * namespace(power).log1p(factor * self.distances(features))

    def sums(self, features: Array, shares: Array) -> tuple[Array, ...]:
        xp, columns = namespace(shares), shares[..., None]
        if self.maps.shape[2] == 1:
            second = ((features * features) @ columns)[..., 0]
        else:
            second = (features * shares[:, None, :]) @ features.mT
        return xp.sum(shares, axis=1), (features @ columns)[..., 0], second


@dataclass(frozen=True)
class _ExpandedReader(NormalReader):
    """For diagonal Gaussians near the origin. All share the features (x, x^2), ``(2 d, rows)``."""

    @property
    def values_per_row(self) -> int:
        return 4 * (self.maps.shape[0] + self.maps.shape[1])

    def features(self, X: Array) -> Array:
        columns = self._columns(X)
        return namespace(columns).concat([columns, columns * columns])

    def distances(self, features: Array) -> Array:
        xp, means, precisions = namespace(features), self.means[..., 0], self.maps[..., 0] ** 2
        slopes = xp.concat([-2 * means * precisions, precisions], axis=1)
        return slopes @ features + xp.sum(means**2 * precisions, axis=1, keepdims=True)

    def sums(self, features: Array, shares: Array) -> tuple[Array, ...]:
        means, whiteners, size = self.means[..., 0], self.maps[..., 0], self.maps.shape[1]
        counts, raw = namespace(shares).sum(shares, axis=1), shares @ features.T
        first = raw[:, :size] - counts[:, None] * means
        second = raw[:, size:] - means * (raw[:, :size] + first)
        return counts, first * whiteners, second * whiteners**2
