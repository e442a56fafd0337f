"""Full covariance matrices, and the densities of Gaussians that have them."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from sklearn_blr.backend import Array, Device, namespace
from sklearn_blr.backend.linalg import cholesky, invert_upper
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.covariances.base import (
    Covariances,
    GaussianEvaluator,
    StudentTails,
    safe_origin,
)

# The asymmetry that a user's matrices may have, as a share of their largest entry. It allows for
# the rounding of a computed inverse.
_SYMMETRY_TOLERANCE = 1e-8
_NOT_POSITIVE_DEFINITE = "A covariance is not positive-definite."


class FullCovariances(Covariances):
    """Covariances whose `entries` have shape (K, d, d)."""

    has_correlations = True

    @staticmethod
    def shape(n_components: int, n_features: int) -> tuple[int, ...]:
        return n_components, n_features, n_features

    @staticmethod
    def n_free_entries(n_features: int) -> int:
        return n_features * (n_features + 1) // 2

    @classmethod
    def from_variances(cls, variances: Array) -> Self:
        return cls(variances[..., None] * np.eye(variances.shape[1]))

    def plus_diagonal(self, variances: Array) -> Self:
        entries = self.entries.copy()
        self._diagonal_view(entries)[...] += variances
        return type(self)(entries)

    def bounded_below(self, least_variances: Array | None) -> Self:
        """Clip the eigenvalues of the bounded columns' covariance, given the other columns.

        The eigenvalues are measured in units of the bounds, so they are clipped at 1.
        """
        if least_variances is None:
            return self
        # The bound usually holds already, and a Cholesky factorisation tests that quickly.
        with suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(self.plus_diagonal(-least_variances).entries)
            return self
        entries = self.entries
        bounded = np.flatnonzero(least_variances)
        free = np.flatnonzero(least_variances == 0)
        cross = entries[:, free[:, None], bounded]
        least_stds = np.sqrt(least_variances[bounded])
        units = np.outer(least_stds, least_stds)
        try:
            explained = cross.mT @ np.linalg.solve(entries[:, free[:, None], free], cross)
            conditional = entries[:, bounded[:, None], bounded] - explained
            eigenvalues, eigenvectors = np.linalg.eigh(conditional / units)
        except np.linalg.LinAlgError as error:
            raise InvalidCandidate(_NOT_POSITIVE_DEFINITE) from error
        shortfall = eigenvectors * np.maximum(1 - eigenvalues, 0)[:, None] @ eigenvectors.mT
        raised = entries.copy()
        raised[:, bounded[:, None], bounded] += units * shortfall
        return type(self)(raised)

    @cached_property
    def _factors(self) -> Array:
        """Return the lower Cholesky factors."""
        try:
            return cholesky(self.entries)
        except np.linalg.LinAlgError as error:
            raise InvalidCandidate(_NOT_POSITIVE_DEFINITE) from error

    @cached_property
    def _whiteners(self) -> Array:
        """Return the matrices W for which ``(x - mean) @ W`` is standard normal."""
        return invert_upper(self._factors.mT)

    def is_valid(self) -> bool:
        asymmetry = np.abs(self.entries - self.entries.mT).max()
        if asymmetry > _SYMMETRY_TOLERANCE * np.abs(self.entries).max():
            return False
        try:
            _ = self._factors
        except InvalidCandidate:
            return False
        return True

    def log_det(self) -> Array:
        return 2 * np.log(self._factors.diagonal(axis1=1, axis2=2)).sum(axis=1)

    def inverse(self) -> Self:
        return type(self)(self._whiteners @ self._whiteners.mT)

    def precisions_cholesky(self) -> Array:
        return self._whiteners

    def squared_norms(self, vectors: Array) -> Array:
        """Return ``v' inverse(C) v`` for each component's row v of `vectors` (K, d)."""
        return np.sum((vectors[:, None, :] @ self._whiteners)[:, 0] ** 2, axis=1)

    def solve_traces(self, matrix: Array) -> Array:
        """Return ``trace(inverse(C) @ matrix)`` for each component, for one (d, d) matrix."""
        return np.sum(matrix @ self._whiteners * self._whiteners, axis=(1, 2))

    def evaluator(
        self, means: Array, constants: Array, device: Device, tails: StudentTails | None = None
    ) -> GaussianEvaluator:
        origin = safe_origin(means)
        linear = self._whiteners.mT
        maps = np.concatenate([linear, -linear @ (means - origin)[..., None]], axis=2)
        return _FullEvaluator(
            device.move(origin), device.move(constants[:, None]), tails, device.move(maps)
        )

    def unwhiten(self, first: Array, second: Array) -> tuple[Array, Array]:
        factors = self._factors
        second = factors @ second @ factors.mT
        return (factors @ first[..., None])[..., 0], (second + second.mT) / 2

    def sample(self, components: Array, rng: np.random.Generator) -> Array:
        draws = rng.standard_normal((components.size, self.entries.shape[1]))
        for k, factor in enumerate(self._factors):
            draws[components == k] = draws[components == k] @ factor.T
        return draws

    @staticmethod
    def _per_component(values: Array) -> Array:
        return values[:, None, None]

    @staticmethod
    def _outer(vectors: Array) -> Array:
        return vectors[:, :, None] * vectors[:, None, :]

    @staticmethod
    def _diagonal_view(entries: Array) -> Array:
        return np.einsum("kii->ki", entries)


@dataclass(frozen=True)
class _FullEvaluator(GaussianEvaluator):
    """An evaluator whose features are the rows whitened by each Gaussian, with shape (K, d, n)."""

    maps: Array  # (K, d, d + 1). These affine maps whiten a row, with the shift as the last column.

    @property
    def values_per_row(self) -> int:
        return 3 * self.maps.shape[0] * (self.maps.shape[1] + 1)

    def features(self, X: Array) -> Array:
        xp = namespace(self.maps)
        n_components, n_features, _ = self.maps.shape
        columns = self._centered_columns(X)
        columns = xp.concat([columns, xp.ones_like(columns[:1, :])])
        # Stacking the maps whitens the rows for all components in one matrix product.
        whitened = xp.reshape(self.maps, (-1, n_features + 1)) @ columns
        return xp.reshape(whitened, (n_components, n_features, -1))

    def sums(self, features: Array, responsibilities: Array) -> tuple[Array, ...]:
        counts = namespace(responsibilities).sum(responsibilities, axis=1)
        first = (features @ responsibilities[..., None])[..., 0]
        second = (features * responsibilities[:, None, :]) @ features.mT
        return counts, first, second
