"""A sparse matrix on a device. Beyond the array API, it needs only `add_at`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import array_api_compat as compat
import numpy as np

from sklearn_blr.backend.device_memory import upload, work_bytes

# The most terms of a sparse product that are in memory at once. In float64 they take 512 MB.
_MOST_TERMS = 2**26


def add_at(total: Any, indices: Any, values: Any) -> Any:
    """Return `total` with `values` added at `indices` along the first axis. Indices may repeat.

    On CuPy, `total` is changed in place.
    """
    if compat.is_cupy_array(total):
        import cupy

        cupy.add.at(total, indices, values)
        return total
    result = np.from_dlpack(total).copy()
    np.add.at(result, np.from_dlpack(indices).astype(np.intp), np.from_dlpack(values))
    return compat.array_namespace(total).asarray(result, device=compat.device(total))


@dataclass(frozen=True)
class DeviceSparse:
    """A matrix in CSR format that also stores the row of each entry.

    `data`, `indices` and `row_indices` have shape (nnz,) and are on the device. `indptr` is on the
    host, so that slicing the rows reads nothing from the device.
    """

    data: Any
    indices: Any
    row_indices: Any
    indptr: Any
    n_columns: int
    ndim = 2

    @classmethod
    def of(cls, X: Any, xp: Any, device: Any) -> Self:
        """Copy a SciPy CSR matrix to the device."""
        row_indices = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
        parts = (upload(part, xp, device) for part in (X.data, X.indices, row_indices))
        return cls(next(parts), next(parts), next(parts), X.indptr, X.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return self.indptr.size - 1, self.n_columns

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def nnz(self) -> int:
        return int(self.indptr[-1])

    @property
    def _xp(self) -> Any:
        return compat.array_namespace(self.data)

    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self._xp.zeros(shape, dtype=dtype, device=compat.device(self.data))

    def __getitem__(self, key: tuple[slice, Any]) -> Self:
        """Return a slice of the rows. All columns are kept, whatever the second index is."""
        start, stop, step = key[0].indices(self.shape[0])
        if step > 1:
            return self.take(np.arange(start, stop, step))
        indptr = self.indptr[start : stop + 1]
        if indptr[0] == indptr[-1]:
            return self.take(np.arange(start, stop))
        entries = slice(int(indptr[0]), int(indptr[-1]))
        parts = (self.data[entries], self.indices[entries], self.row_indices[entries] - start)
        return type(self)(*parts, indptr - indptr[0], self.n_columns)

    def take(self, rows: Any) -> Self:
        """Return a copy of the given rows. The indices `rows` are on the host."""
        xp, device = self._xp, compat.device(self.data)
        counts = self.indptr[rows + 1] - self.indptr[rows]
        indptr = np.append(0, counts.cumsum())
        row_indices = np.repeat(np.arange(rows.size), counts)
        entries = np.arange(indptr[-1]) + (self.indptr[rows] - indptr[:-1])[row_indices]
        entries, row_indices = (upload(part, xp, device) for part in (entries, row_indices))
        data, indices = xp.take(self.data, entries), xp.take(self.indices, entries)
        return type(self)(data, indices, row_indices, indptr, self.n_columns)

    def minus_row(self, shift: Any) -> Self:
        """Return ``self - shift`` in float64, for a host vector `shift` of shape (n_columns,).

        A column with a nonzero shift gets a stored entry in every row.
        """
        xp = self._xp
        move = partial(upload, xp=xp, device=compat.device(self.data))
        n_rows = self.shape[0]
        (columns,) = np.nonzero(shift)
        count = columns.size
        # Gather the shifted columns into a dense array, and subtract there.
        slot_of = np.full(self.n_columns, count)  # The other columns share a spare slot.
        slot_of[columns] = np.arange(count)
        slots = xp.take(move(slot_of), self.indices)
        data = xp.astype(self.data, xp.float64)
        filled = replace(self, data=data, indices=slots, n_columns=count + 1).toarray()[:, :count]
        filled = xp.reshape(filled - move(shift[columns]), (-1,))
        # Each row keeps its entries, with those in the shifted columns set to zero. The new values
        # of those columns are appended to the row.
        rows = np.arange(n_rows)
        rows = np.append(rows.repeat(np.diff(self.indptr)), rows.repeat(count))
        order = move(np.argsort(rows, kind="stable"))
        parts = (
            [xp.where(slots == count, data, 0.0), filled],
            [self.indices, move(np.tile(columns, n_rows))],
            [self.row_indices, move(rows[self.nnz :])],
        )
        data, indices, row_indices = (xp.take(xp.concat(part), order) for part in parts)
        indptr = self.indptr + count * np.arange(n_rows + 1)
        return type(self)(data, indices, row_indices, indptr, self.n_columns)

    def _product(self, matrix: Any, sources: Any, targets: Any, size: int) -> Any:
        """Return a product with `size` rows, by gathering and scattering rows of `matrix`.

        Entry i adds ``data[i] * matrix[sources[i]]`` to row ``targets[i]`` of the result.
        """
        xp = self._xp
        total = self._zeros((size, matrix.shape[1]), matrix.dtype)
        wanted = 8 * min(self.nnz * matrix.shape[1], _MOST_TERMS)
        length = max(work_bytes(xp, compat.device(matrix), wanted) // (8 * matrix.shape[1]), 1)
        for start in range(0, self.nnz, length):
            entries = slice(start, min(start + length, self.nnz))
            terms = xp.take(matrix, sources[entries], axis=0)
            terms *= xp.astype(self.data[entries, None], matrix.dtype, copy=False)
            total = add_at(total, targets[entries], terms)
        return total

    def __matmul__(self, matrix: Any) -> Any:
        return self._product(matrix, self.indices, self.row_indices, self.shape[0])

    def transposed_times(self, matrix: Any) -> Any:
        """Return ``self.T @ matrix``."""
        return self._product(matrix, self.row_indices, self.indices, self.n_columns)

    def astype(self, dtype: str, copy: bool = False) -> Self:
        xp = self._xp
        return replace(self, data=xp.astype(self.data, getattr(xp, dtype), copy=copy))

    def toarray(self) -> Any:
        """Return the dense matrix, in float32 if the entries are, and otherwise in float64."""
        xp = self._xp
        data = self.data if self.dtype == xp.float32 else xp.astype(self.data, xp.float64)
        cells = self.row_indices * self.n_columns + xp.astype(self.indices, xp.int64)
        zeros = self._zeros((self.shape[0] * self.n_columns,), data.dtype)
        return xp.reshape(add_at(zeros, cells, data), self.shape)
