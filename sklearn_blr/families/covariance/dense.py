"""Dense blocks along the diagonal: one block for all weights, or one for each output."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numpy.linalg import LinAlgError
from scipy.linalg import block_diag

from sklearn_blr.backend import Array, Device, as_float, is_device_array, namespace, to_host
from sklearn_blr.backend.indexing import take
from sklearn_blr.backend.linalg import (
    cholesky,
    congruence,
    identity,
    invert_upper,
    matvec,
    times_upper,
    vecdot,
)
from sklearn_blr.families.base import InvalidCandidate
from sklearn_blr.families.covariance.base import SymmetricMatrix
from sklearn_blr.families.covariance.row_forms import BlockForms, JointForms
from sklearn_blr.rule import Natural

# The Fisher norm of a relative change in a precision is its Frobenius norm divided by this.
_SQRT2 = math.sqrt(2)
# Past this variance inflation factor, float32 would leave the posterior fewer than three digits.
FLOAT32_INFLATION = 1e4
# Below this block size, converting to float32 costs more time than its products save.
_FLOAT32_SIZE = 192
# Decades on either side of 1 within which a precision's products cannot overflow float32.
_FLOAT32_DECADES = 15


def _by_block(rows: Array, n_blocks: int) -> Array:
    """Rearrange ``(n, d)`` as ``(blocks, n, d / blocks)``."""
    xp = namespace(rows)
    return xp.permute_dims(xp.reshape(rows, (rows.shape[0], n_blocks, -1)), (1, 0, 2))


def _times_rows(blocks: Array, rows: Array) -> Array:
    """Multiply each row of an (n, d) array by the block-diagonal matrix with these `blocks`."""
    xp = namespace(rows)
    products = _by_block(rows, blocks.shape[0]) @ blocks.mT
    return xp.reshape(xp.permute_dims(products, (1, 0, 2)), rows.shape)


@dataclass(frozen=True)
class Dense:
    """The `Structure` of `DenseMatrix`. One block is a full covariance."""

    n_blocks: int = 1

    def block_size(self, n_weights: int) -> int:
        return n_weights // self.n_blocks

    def matrix(self, entries: Array) -> DenseMatrix:
        return DenseMatrix(entries)

    def embed(self, diagonal: Array) -> DenseMatrix:
        columns = namespace(diagonal).reshape(diagonal, (self.n_blocks, -1, 1))
        return DenseMatrix(columns * identity(columns.shape[1], diagonal))

    def gram(self, left: Array, right: Array) -> DenseMatrix:
        return DenseMatrix(_by_block(left, self.n_blocks).mT @ _by_block(right, self.n_blocks))

    def unit(self, reference: Array) -> DenseCovariance:
        size = reference.shape[0] // self.n_blocks
        shape = (self.n_blocks, size, size)
        unit = namespace(reference).broadcast_to(identity(size, reference), shape)
        return DenseCovariance(unit, True, DenseMatrix(unit), unit)


@dataclass(frozen=True, slots=True)
class DenseMatrix:
    """A `SymmetricMatrix` whose `entries` are its blocks, of shape (blocks, size, size)."""

    entries: Array
    keeps_correlations: ClassVar[bool] = True
    __array_ufunc__ = None  # This makes ``numpy_scalar * self`` call `__rmul__`.

    @property
    def structure(self) -> Dense:
        return Dense(self.entries.shape[0])

    def __add__(self, other: Self) -> Self:
        return type(self)(self.entries + other.entries)

    def __sub__(self, other: Self) -> Self:
        return type(self)(self.entries - other.entries)

    def __rmul__(self, factor: float) -> Self:
        return type(self)(factor * self.entries)

    def __matmul__(self, vector: Array) -> Array:
        return matvec(self.entries, vector)

    def times_rows(self, rows: Array) -> Array:
        return _times_rows(self.entries, rows)

    def diagonal(self) -> Array:
        xp = namespace(self.entries)
        return xp.reshape(xp.linalg.diagonal(self.entries), (-1,))

    def dense(self) -> Array:
        return self.entries[0, ...] if self.entries.shape[0] == 1 else block_diag(*self.entries)

    def solve(self, columns: Array) -> Array:
        xp = namespace(columns)
        by_block = xp.reshape(columns, (*self.entries.shape[:2], -1))
        return xp.reshape(xp.linalg.solve(self.entries, by_block), columns.shape)

    def lower_factor(self) -> Array:
        """Return Cholesky's factor of each block, or raise `InvalidCandidate`."""
        try:
            return cholesky(self.entries)
        except LinAlgError as error:
            raise InvalidCandidate("The precision is not positive-definite.") from error

    def log_det(self) -> float:
        """Return the log determinant, at the cost of a factorisation but not of an inverse."""
        xp = namespace(self.entries)
        return 2 * float(xp.sum(xp.log(xp.linalg.diagonal(self.lower_factor()))))

    def factorize(self) -> DenseCovariance:
        factor = self.lower_factor()
        return DenseCovariance(invert_upper(factor.mT), True, self, factor)

    def to(self, device: Device) -> Self:
        return type(self)(device.move(self.entries))

    def without_negatives(self) -> Self:
        return self

    def positive_part(self) -> Self:
        """Return the matrix on the host with any negative eigenvalues raised to zero."""
        with suppress(InvalidCandidate):
            self.lower_factor()
            return self
        values, vectors = np.linalg.eigh(self.entries)
        return type(self)(vectors * np.maximum(values, 0.0)[:, None, :] @ vectors.mT)

    def pulled_back(self, units: Array, output_factors: Array) -> Self:
        width, transposed = units.shape[1], units.T

        def along_last_axis(values: Array) -> Array:
            return (transposed @ values.reshape(-1, width).T).T.reshape(values.shape)

        factors = output_factors.repeat(width).reshape(len(self.entries), 1, -1)
        return type(self)(along_last_axis(along_last_axis(self.entries).mT) * factors * factors.mT)

    def permuted(self, order: Array, signs: Array) -> Self:
        """Return the matrix for the weights ``signs * weights[order]``. It must have one block."""
        return type(self)(np.outer(signs, signs) * self.entries[..., order[:, None], order])


@dataclass(frozen=True)
class DenseCovariance:
    """A `Covariance` whose blocks are ``root @ root.mT``. Each column of a root is a direction."""

    root: Array  # (blocks, size, directions)
    is_upper: bool = False  # Whether the root is upper-triangular, which halves its products.
    # The precision and its Cholesky factor are kept if the covariance was made from them.
    known_precision: DenseMatrix | None = None
    known_factor: Array | None = None
    keeps_correlations: ClassVar[bool] = True

    @classmethod
    def from_root(cls, root: Array) -> Self:
        """Return the covariance with this square root on the host, triangular or not."""
        return cls(root, is_upper=not np.tril(root, k=-1).any())

    @classmethod
    def stacked(cls, covariances: Iterable[DenseCovariance]) -> Self:
        """Return the covariance of independent sets of weights of equal size, on the host."""
        return cls(np.concatenate([each.root for each in covariances]))

    @cached_property
    def structure(self) -> Dense:
        return Dense(self.root.shape[0])

    @property
    def _factor(self) -> Array:
        """A square root of the precision, which is ``factor @ factor.mT``."""
        return self._inverse_root.mT if self.known_factor is None else self.known_factor

    @cached_property
    def _inverse_root(self) -> Array:
        return namespace(self.root).linalg.inv(self.root)

    @property
    def precision(self) -> DenseMatrix:
        return self.known_precision or DenseMatrix(self._factor @ self._factor.mT)

    @cached_property
    def _variances(self) -> Array:
        xp = namespace(self.root)
        return xp.reshape(vecdot(self.root, self.root), (-1,))

    def diagonal(self) -> Array:
        return self._variances

    def dense(self) -> Array:
        return DenseMatrix(self.root @ self.root.mT).dense()

    def log_det(self) -> float:
        return float(self.unread_log_det())

    def unread_log_det(self) -> Array:
        xp = namespace(self.root)
        if not self.is_upper:
            return 2 * xp.sum(xp.linalg.slogdet(self.root).logabsdet)
        return 2 * xp.sum(xp.log(xp.linalg.diagonal(self.root)))

    def solve(self, vector: Array) -> Array:
        return matvec(self.root, matvec(self.root.mT, vector))

    def times_rows(self, rows: Array) -> Array:
        """Multiply each row of an (n, d) array by the covariance."""
        return _times_rows(self.root, _times_rows(self.root.mT, rows))

    def with_rows(self, rows: Array) -> Self:
        """Return the covariance once ``rows.T @ rows`` is added to the precision's blocks.

        This is Andrews's (1968) update of a square root, which cannot lose positive-definiteness.
        """
        xp, loadings = namespace(rows), _by_block(rows, self.root.shape[0]) @ self.root
        unit = identity(rows.shape[0], rows)
        lower = xp.linalg.cholesky(unit + loadings @ loadings.mT)
        gains = self.root @ loadings.mT @ xp.linalg.inv((lower + unit) @ lower.mT)
        return type(self)(self.root - gains @ loadings)

    def unstacked(self, n_parts: int) -> list[Self]:
        """Reverse `stacked`."""
        return [type(self)(root) for root in self.root.reshape(n_parts, -1, *self.root.shape[1:])]

    def trace_with(self, matrix: SymmetricMatrix) -> float:
        return float(namespace(self.root).sum(matrix.entries * (self.root @ self.root.mT)))

    def row_forms(
        self, n_outputs: int, device: Device, dtype: str = "float64"
    ) -> BlockForms | JointForms:
        root = device.move(self.root)
        if root.shape[0] == n_outputs:
            return BlockForms(as_float(root, dtype), self.is_upper)
        return JointForms(root, n_outputs, dtype)

    def output_variance(self, n_outputs: int, device: Device) -> BlockForms | JointForms:
        return self.row_forms(n_outputs, device)

    def to(self, device: Device) -> Self:
        precision = self.known_precision and self.known_precision.to(device)
        return type(self)(device.move(self.root), self.is_upper, precision)

    def linearized_variance(self, jacobians: Iterable[Array]) -> Array:
        """Return the variance of outputs whose Jacobians, each of shape (n, d), are given.

        It has the shape ``(n, 1)`` for one output, and otherwise ``(n, outputs, outputs)``.
        """
        xp, root = namespace(self.root), self.root[0, ...]
        products = [times_upper(each, root) if self.is_upper else each @ root for each in jacobians]
        loadings = xp.stack(products, axis=1)
        return vecdot(loadings, loadings) if len(products) == 1 else loadings @ loadings.mT

    @cached_property
    def _whitening_root(self) -> Array:
        """The square root that whitens steps: in float32 for a large, well-conditioned covariance.

        Whitened coordinates only steer and measure steps, so their rounding does not move the
        solution.
        """
        if self.root.shape[-1] < _FLOAT32_SIZE or is_device_array(self.root):  # The test is a read.
            return self.root
        xp, precision = namespace(self.root), self.precision.diagonal()
        is_safe = precision * self._variances < FLOAT32_INFLATION
        is_safe &= xp.abs(xp.log10(precision)) < _FLOAT32_DECADES
        return as_float(self.root, "float32") if bool(xp.all(is_safe)) else self.root

    def whiten(self, difference: Natural) -> Array:
        xp, root = namespace(self.root), self._whitening_root
        linear, precision = difference.parts
        relative = congruence(root, xp.astype(precision.entries, root.dtype, copy=False))
        mean_part = xp.astype(self.whiten_gradient(linear), root.dtype)
        return xp.concat([mean_part, xp.reshape(relative, (-1,)) / _SQRT2])

    def whiten_gradient(self, gradient: Array) -> Array:
        return matvec(self.root.mT, gradient)

    def whiten_shift(self, shift: Array) -> Array:
        return matvec(self._factor.mT, shift)

    def unwhiten_shifts(self, whitened: Array) -> Array:
        is_vector = whitened.ndim == 1
        return matvec(self.root, whitened) if is_vector else _times_rows(self.root, whitened)

    def displaced(self, step: Array) -> Natural:
        """Move the precision's Cholesky factor, with that factor's diagonal on a log scale."""
        xp = namespace(step)
        size = self._variances.shape[0]
        dtype = self._whitening_root.dtype
        relative = xp.reshape(xp.astype(step[size:], dtype, copy=False), self.root.shape)
        factor = self._factor * xp.exp(as_float(xp.linalg.diagonal(relative)) / _SQRT2)[:, None, :]
        change = xp.tril(relative, k=-1)
        change *= _SQRT2
        factor += times_upper(change.mT, xp.astype(self._factor, dtype, copy=False).mT).mT
        return Natural((matvec(self.root, as_float(step[:size])), DenseMatrix(factor @ factor.mT)))

    def spectrum(self, scales: Array, vector: Array) -> tuple[Array, Array]:
        xp = namespace(self.root)
        root = xp.reshape(scales, (*self.root.shape[:2], 1)) * self.root
        variances, axes = xp.linalg.eigh(root @ root.mT)
        return xp.reshape(variances, (-1,)), matvec(axes.mT, scales * vector)

    def rescaled(self, units: Array) -> Self:
        by_output = self.root.reshape(-1, units.shape[1], self.root.shape[-1])
        return type(self)(np.stack([units @ block for block in by_output]).reshape(self.root.shape))

    def between(self, matrix: SymmetricMatrix) -> Self:
        return type(self)(self.root @ (self.root.mT @ DenseMatrix(matrix.entries).lower_factor()))

    def sandwich(self, prior_precisions: Array, score_variance: SymmetricMatrix) -> Self:
        prior = self.structure.embed(np.resize(prior_precisions, self._variances.shape))
        return self.between(prior + DenseMatrix(score_variance.entries))

    def unwhitened(self, matrix: SymmetricMatrix) -> Self:
        return self.from_root(self.root @ DenseMatrix(matrix.entries).lower_factor())

    def compact(self) -> Self:
        return self.from_root(self.root)

    def mixed_outputs(self, mixing: Array) -> Self:
        """Return the covariance of the outputs ``mixing @ outputs``. It must have one block."""
        by_output = self.root.reshape(mixing.shape[1], -1, self.root.shape[-1])
        return type(self)(
            np.tensordot(mixing, by_output, axes=1).reshape(1, -1, by_output.shape[2])
        )

    def sample(
        self, rng: np.random.Generator, n_samples: int, std_factors: Array | None = None
    ) -> Array:
        draws = rng.standard_normal((self.root.shape[0], self.root.shape[-1], n_samples))
        draws = draws if std_factors is None else draws * std_factors
        return (self.root @ draws).reshape(-1, n_samples)

    def variances_after(self, units: Array) -> Array:
        by_output = self.root.reshape(-1, units.shape[1], self.root.shape[-1])
        return np.concatenate([np.sum((units @ block) ** 2, axis=1) for block in by_output])

    def dense_after(self, units: Array) -> Array:
        by_output = self.root.reshape(-1, units.shape[1], self.root.shape[-1])
        roots = np.stack([units @ block for block in by_output])
        return type(self)(roots.reshape(len(self.root), -1, roots.shape[-1])).dense()

    def of_levels(self, columns: Array, width: int) -> Array:
        """Return the covariance of each row of `columns`, (levels, k), for each output."""
        by_output = namespace(self.root).reshape(self.root, (-1, width, self.root.shape[-1]))
        roots = take(by_output, columns, axis=1)
        return to_host(roots @ roots.mT)

    def scaled(self, output_scales: Array) -> Self:
        if np.all(output_scales == 1):
            return self
        by_output = self.root.reshape(output_scales.size, -1) * output_scales[:, None]
        return type(self)(by_output.reshape(self.root.shape), self.is_upper)

    def prior_shares(self, prior_precisions: Array) -> Array:
        return prior_precisions @ self.root[0] ** 2

    def scale_directions(self, std_factors: Array) -> Self:
        return replace(self, root=self.root * std_factors, known_precision=None, known_factor=None)

    def seen_by_rows(self) -> Self:
        return self
