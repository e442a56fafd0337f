"""The interface of the components' covariances, and of the code that evaluates their densities.

In shapes, K is the number of components, d the number of features and n the number of rows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from sklearn_blr.backend import Array, Device, as_float, device_of, namespace
from sklearn_blr.latent.rounding import RELATIVE_ROUNDING


class StudentTails(NamedTuple):
    """The shape of Student-t densities. Both arrays have shape ``(K, 1)``.

    The log density is ``constant - power * log(1 + factor * squared_distance)``.
    """

    power: Array
    factor: Array


@dataclass(frozen=True)
class GaussianEvaluator(ABC):
    """Computes K Gaussian log densities and sufficient statistics, on the device of the rows."""

    origin: Array  # (d,). It is subtracted from every row, to remove a large common offset.
    constants: Array  # (K, 1). These are the log densities at the means.
    tails: StudentTails | None  # If this is given, the densities are Student-t.

    @property
    @abstractmethod
    def values_per_row(self) -> int:
        """Return the number of temporary values that one row needs, which sets the block size."""

    @abstractmethod
    def features(self, X: Array) -> Array:
        """Transform a block of rows ``(n, d)`` into the input of the other methods."""

    @abstractmethod
    def sums(self, features: Array, responsibilities: Array) -> tuple[Array, ...]:
        """Return the sums of 1, z and z z' over the rows, weighted by `responsibilities` (K, n).

        Here z is a row in a component's whitened coordinates. `Covariances.unwhiten` converts the
        sums back to the units of X.
        """

    def squared_distances(self, features: Array) -> Array:
        """Return each row's squared Mahalanobis distance from each mean, with shape (K, n)."""
        return namespace(features).sum(features * features, axis=1)

    def log_densities(self, features: Array) -> Array:
        """Return each row's log density under each component, with shape (K, n)."""
        distances = self.squared_distances(features)
        if self.tails is None:
            distances *= -0.5
            distances += self.constants
            return distances
        power, factor = self.tails
        return self.constants - power * namespace(power).log1p(factor * distances)

    def _centered_columns(self, X: Array) -> Array:
        """Return the rows minus the origin, transposed to shape (d, n)."""
        return (as_float(device_of(self.origin).move(X)) - self.origin).T


@dataclass(frozen=True)
class Covariances(ABC):
    """One symmetric matrix for each of K components, in NumPy arrays.

    A sample covariance may be singular. Methods that need the inverse or the determinant raise
    `InvalidCandidate` unless every matrix is positive-definite.
    """

    entries: Array
    has_correlations: ClassVar[bool]

    @staticmethod
    @abstractmethod
    def shape(n_components: int, n_features: int) -> tuple[int, ...]:
        """Return the shape of `entries`."""

    @staticmethod
    @abstractmethod
    def n_free_entries(n_features: int) -> int:
        """Return the number of free parameters in one matrix."""

    @classmethod
    @abstractmethod
    def from_variances(cls, variances: Array) -> Self:
        """Return diagonal matrices with these variances, which have shape (K, d)."""

    @classmethod
    def from_sums(
        cls, counts: Array, shifts: Array, second: Array, mean_error: Array | None
    ) -> Self:
        """Return sample covariances, from second moments that were summed around other points.

        `shifts` (K, d) are the sample means minus those points. If `mean_error` (K, d) gives the
        rounding error of the means, the variances are raised by a bound on their own error.
        """
        moments = second / cls._per_component(counts)
        entries = moments - cls._outer(shifts)
        if mean_error is not None:
            variances = cls._diagonal_view(entries)
            variances += RELATIVE_ROUNDING * cls._diagonal_view(moments) + mean_error**2
        return cls(entries)

    @property
    def variances(self) -> Array:
        """Return the diagonals, with shape (K, d)."""
        return self._diagonal_view(self.entries)

    def scatters(self, counts: Array) -> Array:
        """Return the entries of each matrix times its component's count."""
        return self._per_component(counts) * self.entries

    @abstractmethod
    def plus_diagonal(self, variances: Array) -> Self:
        """Return the matrices with `variances` (d,) added to each diagonal."""

    @abstractmethod
    def bounded_below(self, least_variances: Array | None) -> Self:
        """Return the most likely covariances C with ``C - diag(least_variances)`` semidefinite.

        The matrices are taken as sample covariances. This is the exact M step under that
        constraint, so EM still never lowers the likelihood.
        """

    @abstractmethod
    def is_valid(self) -> bool:
        """Return whether every matrix is symmetric and positive-definite."""

    @abstractmethod
    def log_det(self) -> Array:
        """Return the log determinants, with shape (K,)."""

    @abstractmethod
    def inverse(self) -> Self:
        """Return the inverse of each matrix."""

    @abstractmethod
    def precisions_cholesky(self) -> Array:
        """Return the values of the public attribute `precisions_cholesky_`, shaped as `entries`."""

    @abstractmethod
    def evaluator(
        self, means: Array, constants: Array, device: Device, tails: StudentTails | None = None
    ) -> GaussianEvaluator:
        """Return the evaluator of Gaussians with these `means` (K, d).

        `constants` (K,) are the log densities at the means. Any `tails` are already on the device.
        """

    @abstractmethod
    def unwhiten(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Convert an evaluator's sums of z and z z' to the same sums of ``x - mean``."""

    @abstractmethod
    def sample(self, components: Array, rng: np.random.Generator) -> Array:
        """Draw a row with mean zero from each of the listed `components`, with shape (n, d)."""

    @staticmethod
    @abstractmethod
    def _per_component(values: Array) -> Array:
        """Reshape `values` (K,) so that they broadcast against `entries`."""

    @staticmethod
    @abstractmethod
    def _outer(vectors: Array) -> Array:
        """Return the entries of v v' for each row v of `vectors` (K, d)."""

    @staticmethod
    @abstractmethod
    def _diagonal_view(entries: Array) -> Array:
        """Return a writable view of the diagonals, with shape (K, d)."""


def safe_origin(means: Array) -> Array:
    """Return, for each column, the component mean that is closest to zero.

    Subtracting that value from the rows loses no significant digits for any component.
    """
    return means[np.abs(means).argmin(axis=0), np.arange(means.shape[1])]
