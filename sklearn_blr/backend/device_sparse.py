"""A sparse matrix on a device, whose products are those of CuPy's own sparse matrices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import array_api_compat as compat
import numpy as np
from scipy import sparse

from sklearn_blr.backend.device_memory import upload


@dataclass(frozen=True)
class DeviceSparse:
    """A matrix in CSR format, with sorted and distinct columns in each row.

    `data`, `indices` and `device_indptr` are on the device. `indptr` is a copy on the host, so that
    slicing the rows reads nothing from the device, as slicing CuPy's own matrices would.
    """

    data: Any
    indices: Any
    device_indptr: Any
    indptr: Any
    n_columns: int
    ndim = 2

    @classmethod
    def of(cls, X: Any, xp: Any, device: Any) -> Self:
        """Copy a SciPy CSR matrix to the device."""
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        indptr = X.indptr.astype(np.result_type(X.indices, X.indptr), copy=False)
        parts = (X.data, X.indices.astype(indptr.dtype, copy=False), indptr)
        data, indices, device_indptr = (upload(part, xp, device) for part in parts)
        return cls(data, indices, device_indptr, indptr, X.shape[1])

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

    def _uploaded(self, values: Any, dtype: Any = None) -> Any:
        return upload(values, self._xp, compat.device(self.data), dtype)

    def __getitem__(self, key: tuple[slice, Any]) -> Self:
        """Return a slice of the rows. All columns are kept, whatever the second index is."""
        start, stop, step = key[0].indices(self.shape[0])
        indptr = self.indptr[start : stop + 1]
        if step > 1 or indptr[0] == indptr[-1]:
            return self.take(np.arange(start, stop, step))
        first, last = int(indptr[0]), int(indptr[-1])
        parts = self.data[first:last], self.indices[first:last]
        device_indptr = self.device_indptr[start : stop + 1] - first
        return self._of_rows(parts, device_indptr, indptr - first, slice(start, stop))

    def _of_rows(self, entries: Any, device_indptr: Any, indptr: Any, rows: Any) -> Self:
        """Return the matrix with these values and columns, which are those of its `rows`."""
        data, indices = entries
        return replace(self, data=data, indices=indices, device_indptr=device_indptr, indptr=indptr)

    def take(self, rows: Any) -> Self:
        """Return a copy of the given rows. The indices `rows` are on the host."""
        counts = self.indptr[rows + 1] - self.indptr[rows]
        indptr = np.append(0, counts.cumsum())
        entries = self._uploaded(
            np.arange(indptr[-1]) + (self.indptr[rows] - indptr[:-1]).repeat(counts)
        )
        data, indices = (self._xp.take(part, entries) for part in (self.data, self.indices))
        device_indptr = self._uploaded(indptr, indices.dtype)
        return self._of_rows((data, indices), device_indptr, indptr, rows)

    def as_scipy(self, to_host: Callable[[Any], Any]) -> Any:
        return sparse.csr_array(
            (to_host(self.data), to_host(self.indices), self.indptr), self.shape
        )

    def minus_row(self, shift: Any) -> ShiftedSparse:
        """Return ``self - shift`` in float64, for a host vector `shift` with few non-zeros."""
        xp, (columns,) = self._xp, np.nonzero(shift)
        positions = xp.arange(self.n_columns, device=compat.device(self.data))
        selector = xp.astype(self._uploaded(columns)[:, None] == positions, xp.float64)
        shifted = self @ selector.T - self._uploaded(shift[columns])
        is_kept = xp.take(1 - xp.sum(selector, axis=0), self.indices)
        data = xp.astype(self.data, xp.float64) * is_kept
        parts = self.indices, self.device_indptr, self.indptr, self.n_columns
        return ShiftedSparse(data, *parts, shifted, selector)

    def _natively(self, function: Callable[..., Any], dtype: Any, *dense: Any) -> Any:
        """Call `function` on this matrix as CuPy's, in this `dtype`, and on any `dense` arrays.

        Another library has no sparse matrices, so SciPy's stand in for them on the host.
        """
        parts = self._xp.astype(self.data, dtype, copy=False), self.indices, self.device_indptr
        if not compat.is_cupy_array(self.data):
            matrix = sparse.csr_array(tuple(map(np.from_dlpack, parts)), self.shape)
            return self._uploaded(function(matrix, *map(np.from_dlpack, dense)))
        from cupyx.scipy.sparse import csr_matrix

        # Given the arrays, the constructor would read from the device to check them.
        matrix = csr_matrix(self.shape, dtype=dtype)
        matrix.data, matrix.indices, matrix.indptr = parts
        matrix.has_canonical_format = True
        return function(matrix, *dense)

    def __matmul__(self, matrix: Any) -> Any:
        return self._natively(lambda own, other: own @ other, matrix.dtype, matrix)

    def transposed_times(self, matrix: Any) -> Any:
        """Return ``self.T @ matrix``."""
        return self._natively(lambda own, other: own.T @ other, matrix.dtype, matrix)

    def with_entries(self, function: Callable[[Any], Any]) -> Self:
        """Return the matrix with an elementwise `function` applied, which must keep zeros."""
        return replace(self, data=function(self.data))

    def astype(self, dtype: str, copy: bool = False) -> Self:
        xp = self._xp
        return self.with_entries(lambda values: xp.astype(values, getattr(xp, dtype), copy=copy))

    def toarray(self) -> Any:
        """Return the dense matrix, in float32 if the entries are, and otherwise in float64."""
        xp = self._xp
        return self._natively(_densified, xp.float32 if self.dtype == xp.float32 else xp.float64)


def _densified(matrix: Any) -> Any:
    if sparse.issparse(matrix):
        return matrix.toarray()
    import cupy
    from cupyx.cusparse import sparseToDense

    # CuPy's own `toarray` would first sort the entries again, and read from the device.
    return sparseToDense(matrix) if matrix.nnz else cupy.zeros(matrix.shape, matrix.dtype)


@dataclass(frozen=True)
class ShiftedSparse(DeviceSparse):
    """A `DeviceSparse` plus ``values @ selector``, which fills a few columns."""

    values: Any  # (n, filled columns)
    selector: Any  # (filled columns, n_columns), with a 1 in each row

    def _of_rows(self, entries: Any, device_indptr: Any, indptr: Any, rows: Any) -> Self:
        positions = self._uploaded(np.arange(self.shape[0])[rows])
        matrix = super()._of_rows(entries, device_indptr, indptr, rows)
        return replace(matrix, values=self._xp.take(self.values, positions, axis=0))

    def as_scipy(self, to_host: Callable[[Any], Any]) -> Any:
        values, selector = (sparse.csr_array(to_host(part)) for part in self._parts(self.dtype))
        return super().as_scipy(to_host) + values @ selector

    def _parts(self, dtype: Any) -> list[Any]:
        return [self._xp.astype(part, dtype, copy=False) for part in (self.values, self.selector)]

    def __matmul__(self, matrix: Any) -> Any:
        values, selector = self._parts(matrix.dtype)
        return super().__matmul__(matrix) + values @ (selector @ matrix)

    def transposed_times(self, matrix: Any) -> Any:
        values, selector = self._parts(matrix.dtype)
        return super().transposed_times(matrix) + selector.T @ (values.T @ matrix)

    def with_entries(self, function: Callable[[Any], Any]) -> Self:
        return replace(self, data=function(self.data), values=function(self.values))

    def toarray(self) -> Any:
        values, selector = self._parts(self.dtype)
        return super().toarray() + values @ selector
