"""Centred and scaled rows that stay sparse, and the operations that take them or dense ones."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from sklearn_blr.backend.arrays import (
    HOST,
    Array,
    Device,
    as_float,
    device_of,
    is_sparse,
    namespace,
)
from sklearn_blr.backend.blocks import even_slices, map_blocks, row_blocks
from sklearn_blr.backend.device_sparse import DeviceSparse

# Further than this many scales from zero, a column's square would lose its digits to the offset.
FAR_OFFSET = 30.0
_GATHER_COST = 8  # of reading one scattered entry, in multiplications
_MIN_BLOCK_ROWS = 2**14


@dataclass(frozen=True)
class SparseRows:
    """The matrix ``stored * factor + offset``. `offset` may go on, with columns of constants.

    On a device it only multiplies. Other work expands it there, where dense products are cheap.
    """

    stored: Any
    factor: Array
    offset: Array
    __array_ufunc__ = None  # NumPy then leaves `array @ self` to this class.

    @classmethod
    def scaled(cls, X: Any, center: Array, scale: Array, dtype: str) -> SparseRows:
        """``(X - center) / scale``. A column far from zero has no zeros to lose: it is centred."""
        if sparse.issparse(X) and (far := np.abs(center) > FAR_OFFSET * scale).any():
            ones = sparse.csr_array(np.ones((X.shape[0], 1)))
            X, center = X - ones @ sparse.csr_array((center * far)[None, :]), center * ~far
        parts = (as_float(part, dtype) for part in (1 / scale, -center / scale))
        return cls(X.astype(dtype, copy=False), *parts)

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape[0], self.offset.shape[0]

    def __matmul__(self, matrix: Array) -> Array:
        if matrix.ndim == 3:
            xp, (count, width, _) = namespace(matrix), matrix.shape
            products = self @ xp.reshape(xp.permute_dims(matrix, (1, 0, 2)), (width, -1))
            return xp.permute_dims(xp.reshape(products, (self.shape[0], count, -1)), (1, 0, 2))
        scaled = self.factor[:, None] * matrix[: self.factor.shape[0], :]
        return self.stored @ scaled + self.offset @ matrix

    def __rmatmul__(self, matrix: Array) -> Array:
        product = namespace(matrix).sum(matrix, axis=-1, keepdims=True) * self.offset
        product[..., : self.factor.shape[0]] += times_sparse(matrix, self.stored) * self.factor
        return product

    def unshifted(self) -> Any:
        """Without the offset, as a sparse matrix of the full width."""
        stored = self.stored
        values = stored.data * self.factor[stored.indices]
        return sparse.csr_array((values, stored.indices, stored.indptr), self.shape)


@dataclass(frozen=True)
class _Sum:
    first: SparseRows
    second: SparseRows
    __array_ufunc__ = None

    def __matmul__(self, matrix: Array) -> Array:
        return self.first @ matrix + self.second @ matrix

    def __rmatmul__(self, matrix: Array) -> Array:
        return times_rows(matrix, self.first) + times_rows(matrix, self.second)


def with_entries(
    shape: tuple[int, int], data: Array, indices: Array, indptr: Array, kind: Any = sparse.csr_array
) -> Any:
    matrix = kind(shape, dtype=data.dtype)  # The constructor, and so `.T`, would copy views.
    matrix.data, matrix.indices, matrix.indptr = data, indices, indptr
    return matrix


def times_rows(matrix: Array, rows: Array) -> Array:
    """``matrix @ rows``. A device's array would not leave that to `SparseRows`."""
    return rows.__rmatmul__(matrix) if isinstance(rows, SparseRows | _Sum) else matrix @ rows


def times_sparse(matrix: Array, X: Any) -> Array:
    """``matrix @ X``."""
    if isinstance(X, DeviceSparse):
        if matrix.ndim == 1:
            return X.transposed_times(matrix[:, None])[:, 0]
        return X.transposed_times(matrix.T).T
    transposed = with_entries(X.shape[::-1], X.data, X.indices, X.indptr, sparse.csc_array)
    return (transposed @ matrix.T).T


def row_slice(X: Array, rows: slice) -> Array:
    """Consecutive rows, without a copy."""
    if not sparse.issparse(X):
        return X[rows, :]
    start, stop, _ = rows.indices(X.shape[0])
    indptr, entries = X.indptr[start : stop + 1], slice(X.indptr[start], X.indptr[stop])
    shape = (stop - start, X.shape[1])
    return with_entries(shape, X.data[entries], X.indices[entries], indptr - indptr[0])


def sparse_blocks(X: Any, n_sums: int) -> list[slice]:
    """Blocks for work that expands no row, so large that their `n_sums` results cost little."""
    n_rows = max(8 * n_sums * X.shape[0] // max(X.nnz, 1), _MIN_BLOCK_ROWS)
    count = -(-X.shape[0] // n_rows)
    count += count % 2 * (count > 1)  # Threads come in even numbers.
    return even_slices(X.shape[0], count)


def blocks_of(
    X: Array, device: Device, row_bytes: int, min_rows: int = 1, n_sums: int | None = None
) -> list[slice]:
    """As `row_blocks`. Work that leaves sparse rows sparse gives `n_sums`."""
    if n_sums is None or not is_sparse(X):
        return row_blocks(X.shape[0], row_bytes, device, min_rows)
    if device.is_host:
        return sparse_blocks(X, n_sums)
    return row_blocks(X.shape[0], 64 * X.nnz // X.shape[0], device)


def dense(rows: Array) -> Array:
    """For work whose result has at least the size of the dense block."""
    if not isinstance(rows, SparseRows):
        return rows
    if isinstance(rows.stored, DeviceSparse):
        return replace(rows.stored, n_columns=rows.shape[1]).toarray() * _padded(rows) + rows.offset
    return rows.unshifted().toarray() + rows.offset


def _padded(rows: SparseRows) -> Array:
    factor = namespace(rows.offset).zeros_like(rows.offset)
    factor[: rows.factor.shape[0]] = rows.factor
    return factor


def with_constant(rows: Array, value: float) -> Array:
    """One more column."""
    if isinstance(rows, SparseRows):
        xp = namespace(rows.offset)
        return replace(rows, offset=xp.concat([rows.offset, xp.full_like(rows.offset[:1], value)]))
    xp = namespace(rows)
    return xp.concat([rows, xp.full_like(rows[:, :1], value)], axis=1)


def squared(rows: Array) -> Array:
    """Entry by entry. Of sparse rows, the result only multiplies."""
    if not isinstance(rows, SparseRows):
        return rows * rows
    stored, factor = rows.stored, rows.factor
    linear = SparseRows(stored, 2 * factor * rows.offset[: factor.shape[0]], rows.offset**2)
    if isinstance(stored, DeviceSparse):
        squares = replace(stored, data=stored.data**2)
    elif np.all(stored.data == 1):
        return replace(linear, factor=linear.factor + factor**2)
    else:
        squares = with_entries(stored.shape, stored.data**2, stored.indices, stored.indptr)
    return _Sum(linear, SparseRows(squares, factor**2, 0 * rows.offset))


def sparse_gram(rows: SparseRows, weights: Array) -> Array:
    """``rows.T @ diag(weights) @ rows``."""
    plain = rows.unshifted()
    cross = np.outer(weights @ plain + weights.sum() / 2 * rows.offset, rows.offset)
    return (plain.T.tocsr() @ (sparse.diags_array(weights) @ plain)).toarray() + cross + cross.T


def _plain_forms(plain: Any, matrix: Array) -> Array:
    """``x @ matrix @ x`` for each row: from its pairs of entries, if they are few."""
    counts = np.diff(plain.indptr)
    widest, size = max(int(counts.max()), 1), matrix.shape[0]
    by_pairs = _GATHER_COST * widest**2 < (counts.mean() + 1) * size and plain.nnz > 0

    def block(rows: slice) -> tuple[Array]:
        if not by_pairs:
            some = row_slice(plain, rows)
            return (some.multiply(some @ matrix).sum(axis=1),)
        used = np.arange(widest) < counts[rows, None]
        entries = np.where(used, plain.indptr[rows, None] + np.arange(widest), 0)
        columns, values = plain.indices[entries], plain.data[entries] * used
        pairs = matrix[columns[:, :, None], columns[:, None, :]]
        return (np.vecdot((pairs @ values[..., None])[..., 0], values),)

    row_bytes = 16 * (widest**2 if by_pairs else size)
    return map_blocks(block, row_blocks(plain.shape[0], row_bytes, HOST), HOST)[0]


def row_forms(rows: SparseRows, matrix: Array) -> Array:
    """``x @ matrix @ x`` for each row x, and a symmetric matrix."""
    plain, pulled = rows.unshifted(), matrix @ rows.offset
    return _plain_forms(plain, matrix) + 2 * (plain @ pulled) + rows.offset @ pulled


def column_forms(rows: Array, matrix: Array) -> Array:
    """``x @ matrix @ x`` for each column x, and a symmetric matrix."""
    if isinstance(rows, SparseRows):
        plain, sums = rows.unshifted().T.tocsr(), matrix.sum(axis=1)
        shift = rows.offset * (2 * (plain @ sums) + rows.offset * sums.sum())
        return _plain_forms(plain, matrix) + shift
    device = device_of(rows)

    def block(columns: slice) -> tuple[Array]:
        return (device.xp.sum(rows[:, columns] * (matrix @ rows[:, columns]), axis=0),)

    return map_blocks(block, row_blocks(rows.shape[1], 8 * rows.shape[0], device), device)[0]


def scaled_by(rows: Array, factors: Array, *, in_place: bool = False) -> Array:
    """Column by column."""
    if isinstance(rows, SparseRows):
        factor = rows.factor * factors[: rows.factor.shape[0]]
        return SparseRows(rows.stored, factor, rows.offset * factors)
    if not in_place:
        return rows * factors
    rows *= factors
    return rows


def inner_products(first: Array, second: Array, weights: Array | None = None) -> Array:
    """``first @ diag(weights) @ second.T``. With `weights`, both are sparse or both dense."""
    if weights is not None:
        if not isinstance(first, SparseRows):  # A panel at a time, so that nothing is copied whole.
            panels = row_blocks(first.shape[1], 8 * first.shape[0], device_of(first))
            return sum((first[:, some] * weights[some]) @ second[:, some].T for some in panels)
        first = scaled_by(first, weights)
    if not isinstance(second, SparseRows):
        return first @ second.T
    if not isinstance(first, SparseRows):
        return (second @ first.T).T
    plain, other = first.unshifted(), second.unshifted()
    shifts = (first @ second.offset[:, None]) + other @ first.offset
    return (plain @ other.T).toarray() + shifts
