"""The interfaces that every covariance structure implements.

There are d weights, ordered output by output. A `Structure` says which entries of a d x d matrix
are stored. Precisions and curvatures are `SymmetricMatrix` objects of that structure, and
factorising a precision gives a `Covariance`.
"""

from __future__ import annotations

from typing import Protocol, Self

import numpy as np

from sklearn_blr.backend import Array, Device
from sklearn_blr.rule import Natural


class Structure(Protocol):
    """Which entries of a symmetric matrix are stored. It is chosen once, before a fit."""

    def block_size(self, n_weights: int) -> int:
        """Return how many weights each weight can be correlated with, itself included."""

    def matrix(self, entries: Array) -> SymmetricMatrix:
        """Wrap stored entries, such as those that `RowForms.assemble` returns."""

    def embed(self, diagonal: Array) -> SymmetricMatrix:
        """Return the diagonal matrix with these d entries."""

    def gram(self, left: Array, right: Array) -> SymmetricMatrix:
        """Return the stored entries of ``left.T @ right``, for factors of shape (n, d)."""

    def unit(self, reference: Array) -> Covariance:
        """Return the identity covariance, with the size and device of the vector `reference`."""


class SymmetricMatrix(Protocol):
    """A symmetric matrix, such as a precision or a curvature.

    It can be added and scaled, so it can be a part of a `Natural`.
    """

    @property
    def structure(self) -> Structure: ...

    @property
    def keeps_correlations(self) -> bool:
        """Whether it has entries off the diagonal."""

    @property
    def entries(self) -> Array:
        """The stored entries, in a shape that only the structure knows."""

    def __add__(self, other: Self) -> Self: ...

    def __sub__(self, other: Self) -> Self: ...

    def __rmul__(self, factor: float) -> Self: ...

    def __matmul__(self, vector: Array) -> Array: ...

    def times_rows(self, rows: Array) -> Array:
        """Multiply each row of an (n, d) array by this matrix."""

    def diagonal(self) -> Array: ...

    def dense(self) -> Array:
        """Return the whole matrix, of shape (d, d)."""

    def solve(self, columns: Array) -> Array:
        """Solve for the columns of a (d, n) array, without keeping a factorisation."""

    def factorize(self) -> Covariance:
        """Return the inverse. Raise `InvalidCandidate` unless this matrix is positive-definite."""

    def to(self, device: Device) -> Self: ...

    def without_negatives(self) -> Self:
        """Return a diagonal matrix with negative entries raised to zero, and any other as it is."""

    def pulled_back(self, units: Array, output_factors: Array) -> Self:
        """Return the curvature in new weights v, by the chain rule.

        Each output's old weights are ``units @ v``, times that output's factor.
        """


class RowVariance(Protocol):
    """Computes the variance of each row's outputs from the covariance of a linear model."""

    @property
    def values_per_row(self) -> int:
        """The working memory that one dense row needs, in numbers."""

    def sparse_sums(self, width: int, device: Device) -> int | None:
        """Return the size of a sparse block's sums, or None if the rows must be made dense."""

    def variance(self, rows: Array) -> Array:
        """Return ``(n, outputs)``, or ``(n, outputs, outputs)`` if the outputs are correlated."""


class RowForms(RowVariance, Protocol):
    """A `RowVariance` that also sums the rows' curvatures into a curvature of the weights."""

    @property
    def is_partial(self) -> bool:
        """Whether the structure leaves out part of the curvature."""

    def min_rows(self, width: int) -> int:
        """Return the fewest rows for which a block's work outweighs adding up its sums."""

    def curvature(self, rows: Array, row_curvature: Array) -> Array:
        """Return the sum over one block of rows. `row_curvature` is shaped like the `variance`."""

    def assemble(self, total: Array) -> Array:
        """Arrange the sum over all blocks as the entries of the structure's matrix."""


class StoredCovariance(Protocol):
    """What prediction needs of a covariance.

    A covariance is a sum of independent *directions*, each an outer product of one vector. Some
    methods take or return one number for each direction.
    """

    @property
    def keeps_correlations(self) -> bool:
        """Whether weights into the same output can be correlated."""

    def diagonal(self) -> Array:
        """Return the variances of the d weights."""

    def output_variance(self, n_outputs: int, device: Device) -> RowVariance:
        """Prepare to compute the variance of rows' outputs in `device`."""

    def sample(
        self, rng: np.random.Generator, n_samples: int, std_factors: Array | None = None
    ) -> Array:
        """Draw ``(d, n_samples)`` around zero. `std_factors` is ``(directions, n_samples)``."""

    def variances_after(self, units: Array) -> Array:
        """Return the variances once each output's weights are multiplied by the matrix `units`."""

    def dense_after(self, units: Array) -> Array:
        """Return the whole covariance matrix after that change of units."""

    def scaled(self, output_scales: Array) -> Self:
        """Return the covariance of the weights, each multiplied by its output's scale."""

    def prior_shares(self, prior_precisions: Array) -> Array:
        """Return the share of each direction's precision that comes from the prior.

        The model must have one output.
        """

    def scale_directions(self, std_factors: Array) -> Self:
        """Multiply each direction's standard deviation by its factor."""

    def seen_by_rows(self) -> Self:
        """Return the covariance without its part outside the row space, if it stores that apart."""


class Covariance(StoredCovariance, Protocol):
    """A `StoredCovariance` with the further operations that a fit needs.

    *Whitened coordinates* express a difference of natural parameters as a flat vector, whose length
    is the Fisher norm of the difference. The mean's part comes first, and its unit is one posterior
    standard deviation.
    """

    @property
    def structure(self) -> Structure: ...

    @property
    def precision(self) -> SymmetricMatrix: ...

    def dense(self) -> Array:
        """Return the whole covariance matrix, of shape (d, d)."""

    def log_det(self) -> float: ...

    def unread_log_det(self) -> Array:
        """Return the log determinant as an array, which stays on any device."""

    def to(self, device: Device) -> Self: ...

    def solve(self, vector: Array) -> Array:
        """Return the covariance times `vector`, which solves the precision's linear system."""

    def trace_with(self, matrix: SymmetricMatrix) -> float:
        """Return the trace of the covariance times a matrix of the same structure."""

    def row_forms(self, n_outputs: int, device: Device, dtype: str = "float64") -> RowForms:
        """Prepare for a pass over rows in `device`."""

    def whiten(self, difference: Natural) -> Array:
        """Express a difference of natural parameters in whitened coordinates."""

    def whiten_gradient(self, gradient: Array) -> Array:
        """Return the mean's part of `whiten`."""

    def whiten_shift(self, shift: Array) -> Array:
        """Express a displacement of the mean in whitened coordinates."""

    def unwhiten_shifts(self, whitened: Array) -> Array:
        """Reverse `whiten_shift` for a vector, or for each row of an (n, d) array."""

    def displaced(self, step: Array) -> Natural:
        """Return the mean's shift and a valid precision after a step in whitened coordinates."""

    def spectrum(self, scales: Array, vector: Array) -> tuple[Array, Array]:
        """Return the eigenvalues of the covariance of ``scales * weights``.

        Also return ``scales * vector`` in the basis of the eigenvectors.
        """

    def rescaled(self, units: Array) -> Self:
        """Return the covariance after a change of `units`, as far as the structure can hold it."""

    def sandwich(self, prior_precisions: Array, score_variance: SymmetricMatrix) -> Self:
        """Return ``self @ (prior precision + score_variance) @ self``."""

    def between(self, matrix: SymmetricMatrix) -> Self:
        """Return ``self @ matrix @ self``. Raise `InvalidCandidate` if that is no covariance."""

    def unwhitened(self, matrix: SymmetricMatrix) -> Self:
        """Return the covariance of weights whose whitened shifts have the covariance `matrix`."""

    def compact(self) -> Self:
        """Return the same covariance without cached factors, as a fitted model stores it."""
