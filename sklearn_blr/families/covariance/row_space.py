"""The covariance of a linear model with fewer rows than weights, stored in the row space.

*Whitened* weights are divided by their prior standard deviations, so that their prior is the same
in every direction. The data depend on them only through their projection onto the row space.
Outside that space the exact posterior is therefore the prior. Inside it, the model is an ordinary
linear one with at most one feature for each row.

*Inner coordinates* are those of an orthonormal basis of the row space, followed by one for each
weight that the learnt prior does not shrink, such as the intercept.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from scipy import sparse

from sklearn_blr.backend import HOST, Array, Device, device_of, like, namespace
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.linalg import vecdot
from sklearn_blr.backend.sparse import (
    SparseRows,
    column_forms,
    dense,
    inner_products,
    scaled_by,
    squared,
)
from sklearn_blr.families.covariance.base import Structure, SymmetricMatrix
from sklearn_blr.families.covariance.dense import DenseCovariance
from sklearn_blr.families.covariance.diagonal import Diagonal

# Eigenvalues of the rows' Gram matrix below this share of the largest are taken to be rounding.
_LEAST_EIGENVALUE = 1e-13


@dataclass(frozen=True)
class RowSpace:
    """A basis of the training rows' row space, with the maps to and from inner coordinates."""

    stored: Array  # the whitened rows, or if they are sparse a tuple of their arrays
    loadings: Array  # (rows, rank): the basis is ``rows.T @ loadings``
    prior_std: Array  # of each weight at a precision scale of 1, or 0 if it is not shrunk

    @classmethod
    def of(cls, rows: Array, prior_std: Array) -> RowSpace:
        """Return the row space of the scaled design matrix `rows`. Dense rows are overwritten."""
        rows = scaled_by(rows, prior_std, in_place=True)
        xp = namespace(prior_std)
        values, vectors = xp.linalg.eigh(inner_products(rows, rows))
        rank = max(int(xp.count_nonzero(values > _LEAST_EIGENVALUE * values[-1])), 1)
        values = xp.where(values > 0, values, xp.inf)
        if isinstance(rows, SparseRows):
            matrix = rows.stored.copy()
            rows = (matrix.data, matrix.indices, matrix.indptr, rows.factor, rows.offset)
        return cls(rows, vectors[:, -rank:] / xp.sqrt(values[-rank:]), prior_std)

    @cached_property
    def rows(self) -> Array:
        """The whitened training rows, of shape (rows, d)."""
        if not isinstance(self.stored, tuple):
            return self.stored
        *entries, factor, offset = self.stored
        matrix = sparse.csr_array(tuple(entries), (self.loadings.shape[0], factor.size))
        matrix.check_format()
        return SparseRows(matrix, factor, offset)

    @property
    def rank(self) -> int:
        return self.loadings.shape[1]

    @cached_property
    def unshrunk(self) -> Array:
        """The indices of the weights that are not shrunk, on the host."""
        return np.flatnonzero(HOST.move(self.prior_std) == 0)

    @cached_property
    def _selector(self) -> Array:
        """The columns of the identity that belong to the `unshrunk` weights."""
        return like(np.arange(self.prior_std.shape[0])[:, None] == self.unshrunk, self.loadings)

    def to(self, device: Device) -> RowSpace:
        if device == device_of(self.loadings):
            return self
        return RowSpace(*map(device.move, (dense(self.rows), self.loadings, self.prior_std)))

    def without_rows(self, most_entries: float) -> RowSpace:
        """Return the same space with its orthonormal basis as its rows. It must be on the host.

        The `loadings` are what identifies the training rows, and they become the identity.
        Sparse rows stay if their basis would have more than `most_entries`.
        """
        unit = np.eye(self.rank)
        if np.array_equal(self.loadings, unit):
            return self
        if not isinstance(rows := self.rows, SparseRows):
            return RowSpace(self.loadings.T @ rows, unit, self.prior_std)
        used = np.union1d(rows.stored.indices, np.flatnonzero(rows.offset))
        if self.rank * used.size > most_entries:
            return self
        block = self.loadings.T @ rows.stored[:, used] * rows.factor[used]
        block += np.outer(self.loadings.sum(axis=0), rows.offset[used])
        entries = block.ravel(), np.tile(used, self.rank), used.size * np.arange(self.rank + 1)
        stored = (*entries, np.ones_like(rows.factor), np.zeros_like(rows.offset))
        return RowSpace(stored, unit, self.prior_std)

    def features(self, rows: Array) -> tuple[Array, Array]:
        """Return scaled `rows` in inner coordinates, and their squared distances from the space.

        The distance is that of the whitened row.
        """
        xp = namespace(self.loadings)
        whitened = scaled_by(rows, self.prior_std)
        inside = inner_products(whitened, self.rows) @ self.loadings
        total = (squared(whitened) @ xp.ones_like(self.prior_std)[:, None])[:, 0]
        outside = xp.maximum(total - vecdot(inside, inside), 0.0)
        return xp.concat([inside, rows @ self._selector], axis=1), outside

    def training_features(self) -> Array:
        """Return the training rows in the basis, of shape (rows, rank).

        Each column of `loadings` is an eigenvector of the Gram matrix, divided by the square root
        of its eigenvalue. The features are the same eigenvectors multiplied by it.
        """
        xp = namespace(self.loadings)
        return self.loadings / xp.maximum(xp.sum(self.loadings**2, axis=0), 1e-300)

    def project(self, whitened: Array) -> Array:
        """Project whitened weights ``(d, n)`` onto the basis, which gives ``(rank, n)``."""
        return self.loadings.T @ (self.rows @ whitened)

    def combine(self, inside: Array) -> Array:
        """Map coordinates in the basis, ``(rank, n)``, back to whitened weights ``(d, n)``."""
        return ((self.loadings @ inside).T @ self.rows).T

    def to_weights(self, inner: Array) -> Array:
        """Map columns of inner coordinates back to weights, of shape (d, n)."""
        shrunk = self.prior_std[:, None] * self.combine(inner[: self.rank, :])
        return shrunk + self._selector @ inner[self.rank :, :]

    def outside(self, whitened: Array) -> Array:
        """Return the part of whitened weights ``(d, n)`` outside the row space, unwhitened."""
        return self.prior_std[:, None] * (whitened - self.combine(self.project(whitened)))

    def diagonal(self, matrix: Array) -> Array:
        """Return the diagonal of ``basis @ matrix @ basis.T``, for a symmetric `matrix`."""
        return column_forms(self.rows, self.loadings @ matrix @ self.loadings.T)

    def transposed(self) -> RowSpace:
        """Return the row space whose `to_weights` maps a gradient back, not a displacement."""
        std = self.prior_std
        return replace(self, prior_std=namespace(std).where(std > 0, 1 / std, 0.0))

    def map_leading_back(self, curvature: SymmetricMatrix, rank: int) -> Array:
        """Return rows (r, d) whose Gram matrix is a curvature's leading part, over all weights."""
        values, vectors = np.linalg.eigh(curvature.dense())
        root = vectors * np.sqrt(np.maximum(values, 0.0))
        return self.transposed().to_weights(root[:, -rank:]).T

    def map_curvature_back(
        self, curvature: SymmetricMatrix, structure: Structure
    ) -> SymmetricMatrix:
        """Map a curvature from inner coordinates back to all weights, in this `structure`."""
        space, inner, rank = self.transposed(), curvature.dense(), self.rank
        if structure != Diagonal():
            return structure.matrix(space.to_weights(space.to_weights(inner).T)[None])
        diagonal = space.prior_std**2 * space.diagonal(inner[:rank, :rank])
        diagonal[space.unshrunk] = np.diag(inner)[rank:]
        return structure.embed(diagonal)


@dataclass(frozen=True)
class RowSpaceCovariance:
    """A `StoredCovariance` that is `inner` within the row space, and the prior's outside it.

    Its directions are those of `inner`. It is on the host, and its model has one output.
    """

    space: RowSpace
    inner: DenseCovariance
    prior_scale: float  # the prior's precision for whitened weights
    outside_factor: float = 1.0  # multiplies the prior's standard deviation outside the row space
    keeps_correlations: ClassVar[bool] = True

    @property
    def _outside_std(self) -> float:
        return self.outside_factor / self.prior_scale**0.5

    def inner_prior(self, prior_precisions: Array) -> Array:
        """Return the prior's precisions in inner coordinates, given those of all weights."""
        inside = np.full(self.space.rank, self.prior_scale)
        return np.append(inside, prior_precisions[self.space.unshrunk])

    def diagonal(self) -> Array:
        space, covariance, outside = self.space, self.inner.dense(), self._outside_std**2
        inside = covariance[: space.rank, : space.rank] - outside * np.eye(space.rank)
        variances = space.prior_std**2 * np.maximum(space.diagonal(inside) + outside, 0)
        variances[space.unshrunk] = np.diag(covariance)[space.rank :]
        return variances

    def output_variance(self, n_outputs: int, device: Device) -> _RowSpaceVariance:
        root = device.move(self.inner.root[0])
        return _RowSpaceVariance(self.space.to(device), root, self._outside_std)

    def sample(
        self, rng: np.random.Generator, n_samples: int, std_factors: Array | None = None
    ) -> Array:
        inside = self.space.to_weights(self.inner.sample(rng, n_samples, std_factors))
        return inside + self._outside_std * self.space.outside(rng.standard_normal(inside.shape))

    def variances_after(self, units: Array) -> Array:
        variances = units.power(2) @ self.diagonal()
        mixed = np.flatnonzero(np.diff(units.indptr) > 1)  # Other rows only scale one weight.
        forms = self.output_variance(1, HOST)
        for some in row_blocks(mixed.size, 8 * units.shape[1], HOST) if mixed.size else ():
            variances[mixed[some]] = forms.variance(units[mixed[some]].toarray())[:, 0]
        return variances

    def dense_after(self, units: Array) -> Array:
        space = self.space
        inside = units @ space.to_weights(self.inner.root[0])
        outside = units @ space.outside(space.prior_std[:, None] * units.T.toarray())
        return inside @ inside.T + self._outside_std**2 * (outside + outside.T) / 2

    def densified(self) -> DenseCovariance:
        """Return the same covariance as a dense one."""
        space, unit = self.space, np.eye(self.space.prior_std.size)
        axes = np.vstack([space.project(unit), unit[space.unshrunk]])
        root = space.to_weights(self.inner.root[0] @ axes) + self._outside_std * space.outside(unit)
        return DenseCovariance(root[None])

    def scaled(self, output_scales: Array) -> Self:
        factor = self.outside_factor * float(output_scales[0])
        return replace(self, inner=self.inner.scaled(output_scales), outside_factor=factor)

    def prior_shares(self, prior_precisions: Array) -> Array:
        inner = self.inner_prior(prior_precisions)
        return self.inner.prior_shares(inner * prior_precisions.any())

    def scale_directions(self, std_factors: Array) -> Self:
        return replace(self, inner=self.inner.scale_directions(std_factors))

    def seen_by_rows(self) -> Self:
        return replace(self, outside_factor=0.0)

    def sandwich(self, prior_precisions: Array, score_variance: SymmetricMatrix) -> Self:
        """Return the sandwich covariance, for a `score_variance` in inner coordinates."""
        inner = self.inner.sandwich(self.inner_prior(prior_precisions), score_variance)
        return replace(self, inner=inner)


@dataclass(frozen=True)
class _RowSpaceVariance:
    """The `RowVariance` of a `RowSpaceCovariance`."""

    space: RowSpace
    root: Array
    outside_std: float

    @property
    def values_per_row(self) -> int:
        return 4 * self.space.prior_std.shape[0]

    def sparse_sums(self, width: int, device: Device) -> int | None:
        return width**2 if device.is_host else None

    def variance(self, rows: Array) -> Array:
        inner, outside = self.space.features(rows)
        loadings = inner @ self.root
        variance = vecdot(loadings, loadings) + self.outside_std**2 * outside
        return variance[:, None]
