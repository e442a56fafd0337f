"""The values of `covariance_type`: how covariances are stored, constrained and shown to users."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.latent.covariances.base import Covariances
from sklearn_blr.latent.covariances.diagonal import DiagonalCovariances
from sklearn_blr.latent.covariances.full import FullCovariances


@dataclass(frozen=True)
class CovarianceType:
    """A type in which each component has its own unconstrained matrix of the given `structure`.

    The public arrays have the shapes of `sklearn.mixture.GaussianMixture`'s attributes.
    """

    name: str
    structure: type[Covariances]

    def estimate(
        self, sample: Covariances, counts: Array, least_variances: Array | None
    ) -> Covariances:
        """Return the most likely covariances of this type, given the `sample` covariances."""
        return sample.bounded_below(least_variances)

    def n_parameters(self, n_components: int, n_features: int) -> int:
        """Return the number of free parameters in all the covariances."""
        return n_components * self.structure.n_free_entries(n_features)

    def public_shape(self, n_components: int, n_features: int) -> tuple[int, ...]:
        return self.structure.shape(n_components, n_features)

    def to_public(self, entries: Array) -> Array:
        """Return a copy of the `entries` of all components, in the public shape."""
        return np.array(entries)

    def from_public(self, array: Array, n_components: int, n_features: int) -> Covariances:
        """Return each component's matrix, from an array in the public shape."""
        shape = self.structure.shape(n_components, n_features)
        return self.structure(np.broadcast_to(array, shape))


class _Tied(CovarianceType):
    """All components share one full matrix."""

    def estimate(
        self, sample: Covariances, counts: Array, least_variances: Array | None
    ) -> Covariances:
        pooled = self.structure(np.average(sample.entries, axis=0, weights=counts, keepdims=True))
        entries = pooled.bounded_below(least_variances).entries
        return self.structure(np.broadcast_to(entries, sample.entries.shape))

    def n_parameters(self, n_components: int, n_features: int) -> int:
        return self.structure.n_free_entries(n_features)

    def public_shape(self, n_components: int, n_features: int) -> tuple[int, ...]:
        return n_features, n_features

    def to_public(self, entries: Array) -> Array:
        return entries[0].copy()


class _Spherical(CovarianceType):
    """Each component has one variance for all its columns."""

    def estimate(
        self, sample: Covariances, counts: Array, least_variances: Array | None
    ) -> Covariances:
        variances = sample.entries.mean(axis=1, keepdims=True)
        if least_variances is not None:
            variances = np.maximum(variances, least_variances.min())
        return self.structure(np.broadcast_to(variances, sample.entries.shape))

    def n_parameters(self, n_components: int, n_features: int) -> int:
        return n_components

    def public_shape(self, n_components: int, n_features: int) -> tuple[int, ...]:
        return (n_components,)

    def to_public(self, entries: Array) -> Array:
        return np.array(entries[:, 0])

    def from_public(self, array: Array, n_components: int, n_features: int) -> Covariances:
        return super().from_public(array[:, None], n_components, n_features)


COVARIANCE_TYPES = {
    "full": CovarianceType("full", FullCovariances),
    "tied": _Tied("tied", FullCovariances),
    "diag": CovarianceType("diag", DiagonalCovariances),
    "spherical": _Spherical("spherical", DiagonalCovariances),
}
