"""The curvature of a stream's discarded rows, for a model too large to keep it whole.

All K outputs share the correlations of one weighted Gram matrix M. Each output has its own exact
diagonal, so its block of the curvature is ``diag(gains) @ M @ diag(gains)``.

M is in coordinates of its own, in which sparse rows stay sparse. Their last one is a constant
column. Everything here is on the host.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array

_DENSE_COLUMNS = 4096  # Up to this width dense rows keep their whole Gram matrix, which is 128 MB.
# The most numbers in the low-rank part, and the most entries in a sparse matrix. A fit multiplies
# by them hundreds of times.
_MAX_ENTRIES = 2**23
_LEAST_EIGENVALUE = 1e-13  # as a share of the largest. A smaller one is rounding.


@dataclass(frozen=True)
class Gram:
    """The symmetric matrix ``entries + factor.T @ diag(signs) @ factor``, of shape (D, D)."""

    entries: Array  # a dense array, or a sparse one
    factor: Array  # (rank, D)
    signs: Array  # (rank,), each 1 or -1

    @classmethod
    def of_diagonal(cls, diagonal: Array) -> Self:
        entries = sparse.diags_array(diagonal, format="csr")
        return cls(entries, np.zeros((0, diagonal.size)), np.zeros(0))

    @cached_property
    def diagonal(self) -> Array:
        return self.entries.diagonal() + self.signs @ self.factor**2

    def __matmul__(self, columns: Array) -> Array:
        return self.entries @ columns + self.factor.T @ (
            self.signs[:, None] * (self.factor @ columns)
        )

    def scaled(self, factor: float) -> Self:
        return replace(self, entries=factor * self.entries, factor=factor**0.5 * self.factor)

    def with_dense_rows(self, rows: Array) -> Self:
        """Return the matrix plus ``rows.T @ rows``.

        A wide matrix keeps the leading eigenvectors, and of the others only their diagonal. The
        factor then consists of eigenvectors, and so never holds a row.
        """
        width = rows.shape[1]
        if width <= _DENSE_COLUMNS:
            return replace(self, entries=np.asarray(self.entries + rows.T @ rows))
        gram, rank = self, max(_MAX_ENTRIES // width, 1)
        for start in range(0, len(rows), rank):
            gram = gram._with_sketched(rows[start : start + rank], rank)
        return gram

    def _with_sketched(self, rows: Array, rank: int) -> Self:
        is_negative = self.signs < 0
        rows = np.vstack([self.factor[~is_negative], rows])
        squares = np.vecdot(rows.T, rows.T)
        scaled = rows / np.sqrt(np.maximum(squares + self.entries.diagonal(), 1e-300))
        values, vectors = np.linalg.eigh(scaled @ scaled.T)
        rank = min(rank, int(np.sum(values > _LEAST_EIGENVALUE * values[-1])))
        leading = vectors[:, len(values) - rank :].T @ rows
        rest = np.maximum(squares - np.vecdot(leading.T, leading.T), 0.0)
        return type(self)(
            self.entries + sparse.diags_array(rest, format="csr"),
            np.vstack([self.factor[is_negative], leading]),
            np.append(self.signs[is_negative], np.ones(rank)),
        )

    def with_sparse_rows(self, rows: Array, is_correlated: Array) -> Self:
        """Return the matrix plus ``rows.T @ rows``, for a sparse array of rows.

        A column that is not marked in `is_correlated` adds only its diagonal entry. So do the
        rarest of the others, if the matrix would grow too large.
        """
        marked = rows @ sparse.diags_array(1.0 * is_correlated)
        squares = rows.power(2).sum(axis=0) * ~is_correlated
        entries = self.entries + marked.T @ marked + sparse.diags_array(squares)
        if not sparse.issparse(entries):
            return replace(self, entries=np.asarray(entries))
        entries = entries.tocsr()
        if entries.nnz > _MAX_ENTRIES + entries.shape[0]:
            lengths = np.diff(entries.indptr)
            order = np.argsort(-lengths, kind="stable")
            is_kept = np.zeros(lengths.size)
            is_kept[order] = np.cumsum(lengths[order]) <= _MAX_ENTRIES
            kept = sparse.diags_array(is_kept)
            rest = sparse.diags_array(entries.diagonal() * (1 - is_kept))
            entries = (kept @ entries @ kept + rest).tocsr()
        return replace(self, entries=entries)


@dataclass(frozen=True)
class GramCurvature:
    """The part of a `SymmetricMatrix` that a `DataSite` and a large fit need."""

    gram: Gram
    gains: Array  # (K, D)
    origin: Array  # (D - 1,), which is subtracted from a row of X to give the own coordinates
    # The sparse matrix (D, width) that maps one output's weights to the own coordinates. Only its
    # diagonal and its last row have entries.
    units: Array
    keeps_correlations: ClassVar[bool] = True
    __array_ufunc__ = None  # This makes ``numpy_scalar * self`` call `__rmul__`.

    def __rmul__(self, factor: float) -> Self:
        return replace(self, gains=factor**0.5 * self.gains)

    def __matmul__(self, vector: Array) -> Array:
        return self.times_rows(vector[None])[0]

    def times_rows(self, rows: Array) -> Array:
        """Multiply each row of an (n, K * width) array by this matrix."""
        gains = np.tile(self.gains, (len(rows), 1)).T
        own = gains * (self.units @ rows.reshape(-1, self.units.shape[1]).T)
        return (self.units.T @ (gains * (self.gram @ own))).T.reshape(rows.shape)

    def diagonal(self) -> Array:
        size, width = self.units.shape
        last = np.zeros((size, 1))
        last[-1] = 1.0
        cross = (self.gram @ last)[:width, 0]
        # Column j of `units` is `own[j]` in coordinate j, plus `constant[j]` in the last one.
        own = self.gains[:, :width] * self.units.diagonal() * (np.arange(width) < size - 1)
        constant = self.gains[:, -1:] * (self.units.T @ last)[:, 0]
        squares = own**2 * self.gram.diagonal[:width] + constant**2 * self.gram.diagonal[-1]
        return np.maximum(squares + 2 * own * constant * cross, 0.0).ravel()

    def without_negatives(self) -> Self:
        return self

    def pulled_back(self, units: Array, output_factors: Array) -> Self:
        return replace(self, gains=output_factors[:, None] * self.gains, units=self.units @ units)

    def with_rows(self, X: Array, curvatures: Array, shared: Array, is_correlated: Array) -> Self:
        """Return the curvature with that of more rows added, whose outputs have these `curvatures`.

        Those have the shape (n, K). The rows enter the Gram matrix with the weights `shared`, (n,).
        """
        gram = self.gram.scaled(float(np.mean(self.gains[:, -1] ** 2)))
        ones, roots = np.ones((X.shape[0], 1)), np.sqrt(shared)[:, None]
        if sparse.issparse(X) and not self.origin.any():
            rows = sparse.hstack([sparse.csr_array(X, dtype=float), ones], format="csr")
            squares = rows.power(2)
            gram = gram.with_sparse_rows((rows * roots).tocsr(), np.append(is_correlated, True))
        else:
            rows = np.hstack([np.asarray(X - self.origin), ones])
            squares, gram = rows**2, gram.with_dense_rows(rows * roots)
        if len(self.gains) == 1:  # One output's Gram matrix is its curvature, but for rounding.
            return replace(self, gram=gram, gains=np.ones_like(self.gains))
        diagonals = self.gains**2 * np.maximum(self.gram.diagonal, 0.0) + (squares.T @ curvatures).T
        gains = np.sqrt(diagonals / np.maximum(gram.diagonal, 1e-300))
        return replace(self, gram=gram, gains=gains)
