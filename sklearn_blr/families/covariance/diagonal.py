"""Independent weights: only the diagonal of each matrix is stored."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from scipy.linalg import block_diag

from sklearn_blr.backend import Array, Device, as_float, namespace
from sklearn_blr.backend.linalg import identity
from sklearn_blr.families.base import InvalidCandidate
from sklearn_blr.families.covariance.base import SymmetricMatrix
from sklearn_blr.families.covariance.dense import DenseCovariance
from sklearn_blr.families.covariance.row_forms import DiagonalForms
from sklearn_blr.rule import Natural

# The Fisher norm of a relative change in a precision is that change divided by this.
_SQRT2 = math.sqrt(2)


@dataclass(frozen=True)
class Diagonal:
    """The `Structure` of `DiagonalMatrix`."""

    def block_size(self, n_weights: int) -> int:
        return 1

    def matrix(self, entries: Array) -> DiagonalMatrix:
        return DiagonalMatrix(entries)

    def embed(self, diagonal: Array) -> DiagonalMatrix:
        return DiagonalMatrix(diagonal)

    def gram(self, left: Array, right: Array) -> DiagonalMatrix:
        return DiagonalMatrix(namespace(left).sum(left * right, axis=0))

    def unit(self, reference: Array) -> DiagonalCovariance:
        ones = namespace(reference).ones_like(reference)
        return DiagonalCovariance(ones, DiagonalMatrix(ones))


@dataclass(frozen=True, slots=True)
class DiagonalMatrix:
    """A `SymmetricMatrix` whose `entries` are its diagonal, of shape (d,)."""

    entries: Array
    structure: ClassVar[Diagonal] = Diagonal()
    keeps_correlations: ClassVar[bool] = False
    __array_ufunc__ = None  # This makes ``numpy_scalar * self`` call `__rmul__`.

    def __add__(self, other: Self) -> Self:
        return type(self)(self.entries + other.entries)

    def __sub__(self, other: Self) -> Self:
        return type(self)(self.entries - other.entries)

    def __rmul__(self, factor: float) -> Self:
        return type(self)(factor * self.entries)

    def __matmul__(self, vector: Array) -> Array:
        return self.entries * vector

    def times_rows(self, rows: Array) -> Array:
        return rows * self.entries

    def diagonal(self) -> Array:
        return self.entries

    def dense(self) -> Array:
        return self.entries * identity(self.entries.shape[0], self.entries)

    def solve(self, columns: Array) -> Array:
        return columns / self.entries[:, None]

    def factorize(self) -> DiagonalCovariance:
        xp = namespace(self.entries)
        if not bool(xp.all((self.entries > 0) & xp.isfinite(self.entries))):
            raise InvalidCandidate("A precision is not positive.")
        return self.unchecked_inverse()

    def unchecked_inverse(self) -> DiagonalCovariance:
        """Return the inverse as `factorize` does, but with NaN for a negative entry."""
        return DiagonalCovariance(namespace(self.entries).sqrt(1 / self.entries), self)

    def to(self, device: Device) -> Self:
        return type(self)(device.move(self.entries))

    def without_negatives(self) -> Self:
        return type(self)(namespace(self.entries).maximum(self.entries, 0.0))

    def pulled_back(self, units: Array, output_factors: Array) -> Self:
        factors = np.outer(output_factors, units.diagonal()).ravel()
        return type(self)(self.entries * factors**2)


@dataclass(frozen=True)
class DiagonalCovariance:
    """A `Covariance` with the standard deviations `stds`. Each weight is one direction."""

    stds: Array
    known_precision: DiagonalMatrix | None = None  # set if it was made from a precision
    structure: ClassVar[Diagonal] = Diagonal()
    keeps_correlations: ClassVar[bool] = False

    @property
    def precision(self) -> DiagonalMatrix:
        return self.known_precision or DiagonalMatrix(self.stds**-2)

    @cached_property
    def _variances(self) -> Array:
        return self.stds**2 if self.known_precision is None else 1 / self.known_precision.entries

    def diagonal(self) -> Array:
        return self._variances

    def dense(self) -> Array:
        return DiagonalMatrix(self._variances).dense()

    def log_det(self) -> float:
        return float(self.unread_log_det())

    def unread_log_det(self) -> Array:
        xp = namespace(self.stds)
        return 2 * xp.sum(xp.log(self.stds))

    def to(self, device: Device) -> Self:
        precision = self.known_precision and self.known_precision.to(device)
        return type(self)(device.move(self.stds), precision)

    def solve(self, vector: Array) -> Array:
        return vector * self._variances

    def times_rows(self, rows: Array) -> Array:
        """Multiply each row of an (n, d) array by the covariance."""
        return rows * self._variances

    def with_rows(self, rows: Array) -> Self:
        """Return the covariance once the precision gains the diagonal of ``rows.T @ rows``."""
        added = namespace(rows).sum(rows**2, axis=0)
        return type(self)(self.stds / (1 + self._variances * added) ** 0.5)

    def trace_with(self, matrix: SymmetricMatrix) -> float:
        return float(namespace(self.stds).sum(matrix.entries * self._variances))

    def row_forms(self, n_outputs: int, device: Device, dtype: str = "float64") -> DiagonalForms:
        variances = device.xp.reshape(device.move(self.stds) ** 2, (n_outputs, -1))
        return DiagonalForms(as_float(variances, dtype))

    def output_variance(self, n_outputs: int, device: Device) -> DiagonalForms:
        return self.row_forms(n_outputs, device)

    def whiten(self, difference: Natural) -> Array:
        linear, precision = difference.parts
        relative = precision.entries * self._variances / _SQRT2
        return namespace(linear).concat([self.whiten_gradient(linear), relative])

    def whiten_gradient(self, gradient: Array) -> Array:
        return gradient * self.stds

    def whiten_shift(self, shift: Array) -> Array:
        return shift / self.stds

    def unwhiten_shifts(self, whitened: Array) -> Array:
        return whitened * self.stds

    def displaced(self, step: Array) -> Natural:
        size = self.stds.shape[0]
        growth = namespace(step).exp(step[size:] * _SQRT2)
        return Natural((step[:size] * self.stds, DiagonalMatrix(self.precision.entries * growth)))

    def spectrum(self, scales: Array, vector: Array) -> tuple[Array, Array]:
        return scales**2 * self._variances, scales * vector

    def rescaled(self, units: Array) -> Self:
        return type(self)(np.resize(units.diagonal(), self.stds.shape) * self.stds)

    def between(self, matrix: SymmetricMatrix) -> Self:
        return type(self)(self._variances / DiagonalMatrix(matrix.entries).factorize().stds)

    def sandwich(self, prior_precisions: Array, score_variance: SymmetricMatrix) -> Self:
        prior = np.resize(prior_precisions, self.stds.shape)
        return self.between(DiagonalMatrix(prior + score_variance.without_negatives().entries))

    def unwhitened(self, matrix: SymmetricMatrix) -> Self:
        return type(self)(self.stds * matrix.diagonal() ** 0.5)

    def compact(self) -> Self:
        return type(self)(self.stds)

    def in_basis(self, basis: Array) -> DenseCovariance:
        """Return the covariance of ``basis @ weights``."""
        return DenseCovariance((basis * self.stds)[None, ...])

    def sample(
        self, rng: np.random.Generator, n_samples: int, std_factors: Array | None = None
    ) -> Array:
        draws = rng.standard_normal((self.stds.size, n_samples))
        return self.stds[:, None] * (draws if std_factors is None else draws * std_factors)

    def variances_after(self, units: Array) -> Array:
        return (units.power(2) @ self._variances.reshape(-1, units.shape[1]).T).T.ravel()

    def dense_after(self, units: Array) -> Array:
        by_output = self._variances.reshape(-1, units.shape[1])
        return block_diag(*((units * each @ units.T).toarray() for each in by_output))

    def scaled(self, output_scales: Array) -> Self:
        return type(self)(self.stds * output_scales.repeat(self.stds.size // output_scales.size))

    def prior_shares(self, prior_precisions: Array) -> Array:
        return prior_precisions * self._variances

    def scale_directions(self, std_factors: Array) -> Self:
        return type(self)(self.stds * std_factors)

    def seen_by_rows(self) -> Self:
        return self
