"""Diagonal covariance matrices, and the densities of Gaussians that have them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from sklearn_blr.backend import Array, Device, namespace
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.covariances.base import (
    Covariances,
    GaussianEvaluator,
    StudentTails,
    safe_origin,
)

# The largest distance of a mean from the origin, in standard deviations, at which (x - mean)^2 is
# expanded into powers of x. Expanding is faster, and here it loses 4 of the 16 digits.
_MAX_EXPANDED_DISTANCE = 100.0


class DiagonalCovariances(Covariances):
    """Covariances whose `entries` are the variances, with shape (K, d)."""

    has_correlations = False

    @staticmethod
    def shape(n_components: int, n_features: int) -> tuple[int, ...]:
        return n_components, n_features

    @staticmethod
    def n_free_entries(n_features: int) -> int:
        return n_features

    @classmethod
    def from_variances(cls, variances: Array) -> Self:
        return cls(variances)

    def plus_diagonal(self, variances: Array) -> Self:
        return type(self)(self.entries + variances)

    def bounded_below(self, least_variances: Array | None) -> Self:
        if least_variances is None:
            return self
        return type(self)(np.maximum(self.entries, least_variances))

    @cached_property
    def _stds(self) -> Array:
        if not self.is_valid():
            raise InvalidCandidate("A variance is not positive.")
        return np.sqrt(self.entries)

    @cached_property
    def _inverse_stds(self) -> Array:
        return 1 / self._stds

    def is_valid(self) -> bool:
        return bool((self.entries > 0).all())

    def log_det(self) -> Array:
        return 2 * np.log(self._stds).sum(axis=1)

    def inverse(self) -> Self:
        return type(self)(self._inverse_stds**2)

    def precisions_cholesky(self) -> Array:
        return self._inverse_stds

    def evaluator(
        self, means: Array, constants: Array, device: Device, tails: StudentTails | None = None
    ) -> GaussianEvaluator:
        origin = means.mean(axis=0)
        can_expand = np.abs((means - origin) * self._inverse_stds).max() < _MAX_EXPANDED_DISTANCE
        if not can_expand:
            origin = safe_origin(means)
        return (_ExpandedEvaluator if can_expand else _WhiteningEvaluator)(
            origin=device.move(origin),
            constants=device.move(constants[:, None]),
            tails=tails,
            means=device.move(means - origin),
            inverse_stds=device.move(self._inverse_stds),
        )

    def unwhiten(self, first: Array, second: Array) -> tuple[Array, Array]:
        return self._stds * first, self._stds**2 * second

    def sample(self, components: Array, rng: np.random.Generator) -> Array:
        stds = self._stds[components]
        return rng.standard_normal(stds.shape) * stds

    @staticmethod
    def _per_component(values: Array) -> Array:
        return values[:, None]

    @staticmethod
    def _outer(vectors: Array) -> Array:
        return vectors**2

    @staticmethod
    def _diagonal_view(entries: Array) -> Array:
        return entries


@dataclass(frozen=True)
class _WhiteningEvaluator(GaussianEvaluator):
    """An evaluator whose features are the rows whitened by each Gaussian, with shape (K, d, n)."""

    means: Array  # (K, d), measured from the origin
    inverse_stds: Array  # (K, d)

    @property
    def values_per_row(self) -> int:
        return 3 * self.means.shape[0] * (self.means.shape[1] + 1)

    def features(self, X: Array) -> Array:
        return (self._centered_columns(X) - self.means[..., None]) * self.inverse_stds[..., None]

    def sums(self, features: Array, responsibilities: Array) -> tuple[Array, ...]:
        counts = namespace(responsibilities).sum(responsibilities, axis=1)
        weights = responsibilities[..., None]
        return counts, (features @ weights)[..., 0], ((features * features) @ weights)[..., 0]


@dataclass(frozen=True)
class _ExpandedEvaluator(GaussianEvaluator):
    """An evaluator for means near the origin. Its features are x and x^2, with shape (2 d, n).

    All components share these features, so the distances and the sums are one matrix product each.
    """

    means: Array  # (K, d), measured from the origin
    inverse_stds: Array  # (K, d)

    @property
    def values_per_row(self) -> int:
        return 4 * (self.means.shape[0] + self.means.shape[1])

    def features(self, X: Array) -> Array:
        columns = self._centered_columns(X)
        return namespace(columns).concat([columns, columns * columns])

    def squared_distances(self, features: Array) -> Array:
        xp = namespace(features)
        precisions = self.inverse_stds**2
        coefficients = xp.concat([-2 * self.means * precisions, precisions], axis=1)
        distances = coefficients @ features
        distances += xp.sum(self.means**2 * precisions, axis=1, keepdims=True)
        return distances

    def sums(self, features: Array, responsibilities: Array) -> tuple[Array, ...]:
        n_features = self.means.shape[1]
        counts = namespace(responsibilities).sum(responsibilities, axis=1)
        raw = responsibilities @ features.T
        raw_first, raw_second = raw[:, :n_features], raw[:, n_features:]
        first = raw_first - counts[:, None] * self.means
        second = raw_second - self.means * (raw_first + first)
        return counts, first * self.inverse_stds, second * self.inverse_stds**2
