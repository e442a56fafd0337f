"""Centred and scaled rows that stay sparse, and operations that accept sparse or dense rows."""

from __future__ import annotations

import math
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

# A sparse column whose centre is more than this many scales from zero is centred explicitly.
# Centring it after a product of squares would lose three digits or more to cancellation.
FAR_OFFSET = 30.0
# The cost of reading one scattered entry of a matrix, in multiplications. This chooses between the
# two methods in `_sparse_quadratic_forms`.
_GATHER_COST = 8
# The smallest target size of a sparse block, in rows. SciPy has a fixed cost for each operation,
# which would dominate in smaller blocks.
_MIN_BLOCK_ROWS = 2**14
# A sparse block should store this many entries for each number in its result, so that adding up the
# blocks' results takes little time compared with computing them.
_ENTRIES_PER_SUM = 8
# Bytes of working memory for each stored entry on a device, for converted and squared copies.
_DEVICE_ENTRY_BYTES = 64


@dataclass(frozen=True)
class SparseRows:
    """The matrix ``stored * factor + offset``, which is never formed while it can be avoided.

    `stored` is a sparse matrix (n, n_features), and `factor` has shape (n_features,). `offset` has
    shape (width,). Any entries past `n_features` are constant columns, such as the intercept's.

    On a device, only products are computed sparsely. Other operations make the rows dense, because
    dense products are cheap there.
    """

    stored: Any
    factor: Array
    offset: Array
    __array_ufunc__ = None  # This makes NumPy defer `array @ self` to `__rmatmul__`.

    @classmethod
    def scaled(cls, X: Any, center: Array, scale: Array, dtype: str) -> SparseRows:
        """Return ``(X - center) / scale``.

        On the host, a column that is far from zero is centred explicitly. Such a column has almost
        no zeros, so little sparsity is lost. On a device, the caller must do that first.
        """
        if sparse.issparse(X) and (far := np.abs(center) > FAR_OFFSET * scale).any():
            ones = sparse.csr_array(np.ones((X.shape[0], 1)))
            X = X - ones @ sparse.csr_array((center * far)[None, :])
            center = center * ~far
        parts = (as_float(part, dtype) for part in (1 / scale, -center / scale))
        return cls(X.astype(dtype, copy=False), *parts)

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape[0], self.offset.shape[0]

    def __matmul__(self, matrix: Array) -> Array:
        if matrix.ndim == 3:
            xp = namespace(matrix)
            count, width, _ = matrix.shape
            products = self @ xp.reshape(xp.permute_dims(matrix, (1, 0, 2)), (width, -1))
            return xp.permute_dims(xp.reshape(products, (self.shape[0], count, -1)), (1, 0, 2))
        scaled = self.factor[:, None] * matrix[: self.factor.shape[0], :]
        return self.stored @ scaled + self.offset @ matrix

    def __rmatmul__(self, matrix: Array) -> Array:
        product = namespace(matrix).sum(matrix, axis=-1, keepdims=True) * self.offset
        product[..., : self.factor.shape[0]] += times_sparse(matrix, self.stored) * self.factor
        return product

    def unshifted(self) -> Any:
        """Return ``stored * factor``, without the offset, as a SciPy matrix (n, width)."""
        stored = self.stored
        values = stored.data * self.factor[stored.indices]
        return sparse.csr_array((values, stored.indices, stored.indptr), self.shape)


@dataclass(frozen=True)
class _Sum:
    """The sum of two `SparseRows`, which supports only matrix products."""

    first: SparseRows
    second: SparseRows
    __array_ufunc__ = None

    def __matmul__(self, matrix: Array) -> Array:
        return self.first @ matrix + self.second @ matrix

    def __rmatmul__(self, matrix: Array) -> Array:
        return times_rows(matrix, self.first) + times_rows(matrix, self.second)


def with_entries(
    shape: tuple[int, int],
    data: Array,
    indices: Array,
    indptr: Array,
    matrix_class: Any = sparse.csr_array,
) -> Any:
    """Return a SciPy matrix that uses the given arrays without copying them.

    SciPy's constructor, and therefore `.T`, would copy arrays that are views.
    """
    matrix = matrix_class(shape, dtype=data.dtype)
    matrix.data, matrix.indices, matrix.indptr = data, indices, indptr
    return matrix


def times_rows(matrix: Array, rows: Array) -> Array:
    """Return ``matrix @ rows``. A device array would not defer that operator to `SparseRows`."""
    return rows.__rmatmul__(matrix) if isinstance(rows, SparseRows | _Sum) else matrix @ rows


def times_sparse(matrix: Array, X: Any) -> Array:
    """Return ``matrix @ X``, for X in SciPy's CSR format or a `DeviceSparse`."""
    if isinstance(X, DeviceSparse):
        if matrix.ndim == 1:
            return X.transposed_times(matrix[:, None])[:, 0]
        return X.transposed_times(matrix.T).T
    transposed = with_entries(X.shape[::-1], X.data, X.indices, X.indptr, sparse.csc_array)
    return (transposed @ matrix.T).T


def row_slice(X: Array, rows: slice) -> Array:
    """Return consecutive rows of a dense or sparse X, without copying their values."""
    if not sparse.issparse(X):
        return X[rows, :]
    start, stop, _ = rows.indices(X.shape[0])
    indptr = X.indptr[start : stop + 1]
    entries = slice(X.indptr[start], X.indptr[stop])
    shape = (stop - start, X.shape[1])
    return with_entries(shape, X.data[entries], X.indices[entries], indptr - indptr[0])


def sparse_blocks(X: Any, n_sums: int) -> list[slice]:
    """Split a sparse X into blocks for an operation that keeps the rows sparse.

    `n_sums` is the size of the operation's result for one block.
    """
    n_rows = max(_ENTRIES_PER_SUM * n_sums * X.shape[0] // max(X.nnz, 1), _MIN_BLOCK_ROWS)
    count = -(-X.shape[0] // n_rows)
    if count > 1:  # Most machines have an even number of threads to share the blocks.
        count += count % 2
    return even_slices(X.shape[0], count)


def blocks_of(
    X: Array, device: Device, row_bytes: int, min_rows: int = 1, n_sums: int | None = None
) -> list[slice]:
    """Split a dense or sparse X into blocks of rows. The last three arguments are a `BlockHint`."""
    if n_sums is None or not is_sparse(X):
        return row_blocks(X.shape[0], row_bytes, device, min_rows)
    if device.is_host:
        return sparse_blocks(X, n_sums)
    return row_blocks(X.shape[0], _DEVICE_ENTRY_BYTES * X.nnz // X.shape[0], device)


def dense(rows: Array) -> Array:
    """Return the rows as a dense array. Use this where the result is that large anyway."""
    if not isinstance(rows, SparseRows):
        return rows
    if isinstance(rows.stored, DeviceSparse):
        xp, scaled = namespace(rows.offset), rows.stored.toarray() * rows.factor
        shape = (rows.shape[0], rows.shape[1] - scaled.shape[1])
        constants = xp.zeros(shape, dtype=scaled.dtype, device=device_of(scaled).handle)
        return xp.concat([scaled, constants], axis=1) + rows.offset
    return rows.unshifted().toarray() + rows.offset


def with_constant(rows: Array, value: float) -> Array:
    """Return the rows with one more column, which holds `value`."""
    if isinstance(rows, SparseRows):
        xp = namespace(rows.offset)
        return replace(rows, offset=xp.concat([rows.offset, xp.full_like(rows.offset[:1], value)]))
    xp = namespace(rows)
    return xp.concat([rows, xp.full_like(rows[:, :1], value)], axis=1)


def squared(rows: Array) -> Array:
    """Return the square of each entry. For sparse rows, the result supports only products."""
    if not isinstance(rows, SparseRows):
        return rows * rows
    stored, factor = rows.stored, rows.factor
    # Expand (s * f + o)**2 as s**2 * f**2 + s * (2 * f * o) + o**2.
    linear = SparseRows(stored, 2 * factor * rows.offset[: factor.shape[0]], rows.offset**2)
    if isinstance(stored, DeviceSparse):
        squares = stored.with_entries(lambda values: values**2)
    elif np.all(stored.data == 1):
        return replace(linear, factor=linear.factor + factor**2)
    else:
        squares = with_entries(stored.shape, stored.data**2, stored.indices, stored.indptr)
    return _Sum(linear, SparseRows(squares, factor**2, 0 * rows.offset))


def sparse_gram(rows: SparseRows, weights: Array) -> Array:
    """Return ``rows.T @ diag(weights) @ rows`` as a dense matrix, on the host."""
    unshifted = rows.unshifted()
    cross = np.outer(weights @ unshifted + weights.sum() / 2 * rows.offset, rows.offset)
    return (
        (unshifted.T.tocsr() @ (sparse.diags_array(weights) @ unshifted)).toarray()
        + cross
        + cross.T
    )


def _sparse_quadratic_forms(unshifted: Any, matrix: Array) -> Array:
    """Return ``x @ matrix @ x`` for each row x of a SciPy matrix.

    If the rows have few entries, the matrix is read only at each row's pairs of columns. Otherwise
    the rows are multiplied by the whole matrix.
    """
    counts = np.diff(unshifted.indptr)
    max_entries = max(int(counts.max()), 1)
    size = matrix.shape[0]
    by_pairs = _GATHER_COST * max_entries**2 < (counts.mean() + 1) * size and unshifted.nnz > 0

    def block(rows: slice) -> tuple[Array]:
        if not by_pairs:
            block_rows = row_slice(unshifted, rows)
            return (block_rows.multiply(block_rows @ matrix).sum(axis=1),)
        used = np.arange(max_entries) < counts[rows, None]
        entries = np.where(used, unshifted.indptr[rows, None] + np.arange(max_entries), 0)
        columns, values = unshifted.indices[entries], unshifted.data[entries] * used
        pairs = matrix[columns[:, :, None], columns[:, None, :]]
        return (np.vecdot((pairs @ values[..., None])[..., 0], values),)

    row_bytes = 16 * (max_entries**2 if by_pairs else size)
    return map_blocks(block, row_blocks(unshifted.shape[0], row_bytes, HOST), HOST)[0]


def row_forms(rows: SparseRows, matrix: Array) -> Array:
    """Return ``x @ matrix @ x`` for each row x, with shape (n,). The matrix is symmetric."""
    unshifted = rows.unshifted()
    matrix_offset = matrix @ rows.offset
    return (
        _sparse_quadratic_forms(unshifted, matrix)
        + 2 * (unshifted @ matrix_offset)
        + rows.offset @ matrix_offset
    )


def column_forms(rows: Array, matrix: Array) -> Array:
    """Return ``x @ matrix @ x`` for each column x, with shape (width,). The matrix is symmetric."""
    if isinstance(rows, SparseRows):
        unshifted = rows.unshifted().T.tocsr()
        sums = matrix.sum(axis=1)
        shift = rows.offset * (2 * (unshifted @ sums) + rows.offset * sums.sum())
        return _sparse_quadratic_forms(unshifted, matrix) + shift
    device = device_of(rows)

    def block(columns: slice) -> tuple[Array]:
        return (device.xp.sum(rows[:, columns] * (matrix @ rows[:, columns]), axis=0),)

    return map_blocks(block, row_blocks(rows.shape[1], 8 * rows.shape[0], device), device)[0]


def scaled_by(rows: Array, factors: Array, *, in_place: bool = False) -> Array:
    """Multiply each column by its factor. `in_place` overwrites dense rows."""
    if isinstance(rows, SparseRows):
        factor = rows.factor * factors[: rows.factor.shape[0]]
        return SparseRows(rows.stored, factor, rows.offset * factors)
    if not in_place:
        return rows * factors
    rows *= factors
    return rows


def inner_products(first: Array, second: Array, weights: Array | None = None) -> Array:
    """Return ``first @ diag(weights) @ second.T``, as a dense matrix.

    If `weights` is given, `first` and `second` must be both sparse or both dense.
    """
    if weights is not None:
        if not isinstance(first, SparseRows):
            # Weight a few columns at a time, so that the matrix is never copied whole.
            panels = row_blocks(first.shape[1], 8 * first.shape[0], device_of(first))
            return sum((first[:, part] * weights[part]) @ second[:, part].T for part in panels)
        first = scaled_by(first, weights)
    if not isinstance(second, SparseRows):
        return first @ second.T
    if not isinstance(first, SparseRows):
        return (second @ first.T).T
    unshifted, other = first.unshifted(), second.unshifted()
    shifts = (first @ second.offset[:, None]) + other @ first.offset
    return (unshifted @ other.T).toarray() + shifts


def gram_columns(rows: Array, weights: Array, columns: Array) -> Array:
    """Return some columns of ``rows.T @ diag(weights) @ rows``, of shape (width, columns).

    The indices `columns` are on the host.
    """
    device = device_of(weights)
    if not isinstance(rows, SparseRows):
        return rows.T @ (weights[:, None] * device.xp.take(rows, device.move(columns), axis=1))
    if device.is_host:
        unshifted = rows.unshifted()
        chosen, offset = unshifted[:, columns], rows.offset[columns]
        if _GATHER_COST * chosen.nnz > math.prod(chosen.shape):
            return times_rows((weights[:, None] * (chosen.toarray() + offset)).T, rows).T
        gram = (unshifted.T.tocsr() @ (sparse.diags_array(weights) @ chosen)).toarray()
        gram += np.outer(weights @ unshifted, offset)
        gram += np.outer(rows.offset, weights @ chosen + weights.sum() * offset)
        return gram
    selector = as_float(device.move(np.arange(rows.shape[1])[:, None]) == device.move(columns))
    return times_rows((weights[:, None] * (rows @ selector)).T, rows).T
