"""The two quadratic forms that connect a linear model's rows to its weights.

`variance` computes ``x @ covariance @ x`` for each row x. `curvature` sums the rows' outer
products, each weighted by that row's curvature. These classes implement `RowForms`. Their arrays
are on the same device as the rows, and `width` is the number of weights for each output.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from sklearn_blr.backend import Array, Device, as_float, constant, device_of, namespace
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.linalg import squared_row_norms, weighted_gram
from sklearn_blr.backend.sparse import SparseRows, dense, row_forms, squared, times_rows

# The fewest rows in a block. With fewer, adding the block's sums to the total would cost about as
# much as computing them.
MIN_BLOCK_ROWS = 32
# A dense sum is larger, so for the same reason its block has this many rows for each column.
_DENSE_ROWS_PER_COLUMN = 4
# That minimum stops growing at this many rows, so that a block of a wide table stays small.
_MIN_DENSE_BLOCK_ROWS = 1024


@dataclass(frozen=True)
class DiagonalForms:
    """The `RowForms` of a diagonal covariance."""

    variances: Array  # (outputs, width)
    is_partial: ClassVar[bool] = True

    def min_rows(self, width: int) -> int:
        return MIN_BLOCK_ROWS

    def sparse_sums(self, width: int, device: Device) -> int | None:
        return width

    @property
    def values_per_row(self) -> int:
        return 2 * self.variances.shape[1] + 8 * self.variances.shape[0]

    def variance(self, rows: Array) -> Array:
        return squared(rows) @ self.variances.T

    def curvature(self, rows: Array, row_curvature: Array) -> Array:
        return times_rows(row_curvature.T, squared(rows))

    def assemble(self, total: Array) -> Array:
        return namespace(total).reshape(total, (-1,))


@dataclass(frozen=True)
class BlockForms:
    """The `RowForms` of a covariance with one dense block for each output."""

    root: Array  # (outputs, width, width)
    upper: bool  # Whether the roots are upper-triangular.

    @property
    def is_partial(self) -> bool:
        return self.root.shape[0] > 1

    def min_rows(self, width: int) -> int:
        return min(_MIN_DENSE_BLOCK_ROWS, _DENSE_ROWS_PER_COLUMN * width)

    def sparse_sums(self, width: int, device: Device) -> int | None:
        return width**2 if device.is_host else None

    @property
    def values_per_row(self) -> int:
        return 2 * self.root.shape[1] + 8 * self.root.shape[0]

    @cached_property
    def _covariances(self) -> Array:
        return self.root @ self.root.mT

    def variance(self, rows: Array) -> Array:
        if isinstance(rows, SparseRows) and device_of(self.root).is_host:
            forms = [row_forms(rows, covariance) for covariance in self._covariances]
            return np.maximum(np.stack(forms, axis=1), 0)
        rows = dense(rows)
        outputs = range(self.root.shape[0])
        norms = [squared_row_norms(rows, self.root[k, ...], upper=self.upper) for k in outputs]
        return namespace(rows).stack(norms, axis=1)

    def curvature(self, rows: Array, row_curvature: Array) -> Array:
        outputs = range(self.root.shape[0])
        grams = [weighted_gram(rows, row_curvature[:, k]) for k in outputs]
        return namespace(row_curvature).stack(grams)

    def assemble(self, total: Array) -> Array:
        return total


@dataclass(frozen=True)
class JointForms:
    """The `RowForms` of one dense covariance over all outputs.

    By symmetry, each unordered pair of outputs is computed only once.
    """

    root: Array  # (1, outputs * width, outputs * width), in float64
    n_outputs: int
    dtype: str
    is_partial: ClassVar[bool] = False

    def min_rows(self, width: int) -> int:
        return min(_MIN_DENSE_BLOCK_ROWS, _DENSE_ROWS_PER_COLUMN * width)

    def sparse_sums(self, width: int, device: Device) -> int | None:
        return None

    @property
    def width(self) -> int:
        return self.root.shape[1] // self.n_outputs

    @property
    def values_per_row(self) -> int:
        return self.n_outputs * (self.n_outputs + 1) // 2 * self.width

    @cached_property
    def _indices(self) -> tuple[Array, Array]:
        """Two index arrays between unordered pairs and a flattened outputs x outputs matrix.

        The first gives each pair's position in the matrix, and the second each position's pair.
        """
        first, second = np.triu_indices(self.n_outputs)
        pair_of = np.empty((self.n_outputs, self.n_outputs), dtype=np.intp)
        pair_of[first, second] = pair_of[second, first] = np.arange(first.size)
        xp = namespace(self.root)
        indices = (
            constant(each, self.root) for each in (first * self.n_outputs + second, pair_of.ravel())
        )
        return xp.astype(next(indices), xp.int64), xp.astype(next(indices), xp.int64)

    @cached_property
    def _pair_covariances(self) -> Array:
        """The covariance's block for each pair of outputs, stacked as (pairs * width, width)."""
        xp = namespace(self.root)
        covariance = as_float(self.root[0, ...] @ self.root[0, ...].T, self.dtype)
        covariance = xp.reshape(covariance, (self.n_outputs, self.width) * 2)
        blocks = xp.reshape(xp.permute_dims(covariance, (0, 2, 1, 3)), (-1, self.width**2))
        return xp.reshape(xp.take(blocks, self._indices[0], axis=0), (-1, self.width))

    def variance(self, rows: Array) -> Array:
        xp, rows = namespace(self.root), dense(rows)
        halves = xp.reshape(rows @ self._pair_covariances.T, (rows.shape[0], -1, self.width))
        entries = xp.take((halves @ rows[..., None])[..., 0], self._indices[1], axis=1)
        return xp.reshape(entries, (-1, self.n_outputs, self.n_outputs))

    def curvature(self, rows: Array, row_curvature: Array) -> Array:
        xp, rows = namespace(self.root), dense(rows)
        n_rows = rows.shape[0]
        columns = xp.reshape(xp.reshape(rows.T, (-1,)), (-1, n_rows))  # a contiguous transpose
        pairs = xp.take(xp.reshape(row_curvature, (n_rows, -1)).T, self._indices[0], axis=0)
        groups = row_blocks(pairs.shape[0], 32 * self.width * n_rows, device_of(rows))
        weighted = (xp.reshape(pairs[group, None, :] * columns, (-1, n_rows)) for group in groups)
        return xp.concat([part @ rows for part in weighted])

    def assemble(self, total: Array) -> Array:
        xp = namespace(total)
        blocks = xp.take(xp.reshape(total, (-1, self.width**2)), self._indices[1], axis=0)
        blocks = xp.reshape(blocks, (self.n_outputs, self.n_outputs, self.width, self.width))
        return xp.reshape(xp.permute_dims(blocks, (0, 2, 1, 3)), self.root.shape)
