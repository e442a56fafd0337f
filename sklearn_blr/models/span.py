"""With fewer rows than weights, the data see the weights only in the span of the rows.

Scale the weights so that their prior is the same in every direction. Outside the span the exact
posterior is then that prior, and inside it the model is an ordinary one with a feature for each
row. Weights that are not shrunk, such as the intercept, keep a coordinate of their own.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from sklearn_blr.backend import HOST, Array, Place, like, namespace, place_of
from sklearn_blr.backend.sparse import (
    SparseRows,
    column_forms,
    dense,
    inner_products,
    scaled_by,
    squared,
)

# Of the largest eigenvalue of the rows' inner products. Below it lies rounding.
_LEAST_EIGENVALUE = 1e-13


@dataclass(frozen=True)
class Span:
    """Its *inner* coordinates are an orthonormal basis of the span, then the unshrunk weights."""

    stored: Array  # the whitened rows, or if they are sparse a tuple of their arrays
    loadings: Array  # (rows, rank): the basis is ``rows.T @ loadings``
    prior_std: Array  # of each weight at strength 1, and 0 if it is not shrunk

    @classmethod
    def of(cls, rows: Array, prior_std: Array) -> Span:
        """From a design's `rows`, which it takes over if they are dense."""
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
    def free(self) -> Array:
        """The indices of the weights that are not shrunk, on the host."""
        return np.flatnonzero(HOST.move(self.prior_std) == 0)

    @cached_property
    def _selector(self) -> Array:
        return like(np.arange(self.prior_std.shape[0])[:, None] == self.free, self.loadings)

    def to(self, place: Place) -> Span:
        if place == place_of(self.loadings):
            return self
        return Span(*map(place.move, (dense(self.rows), self.loadings, self.prior_std)))

    def features(self, rows: Array) -> tuple[Array, Array]:
        """A design's rows in inner coordinates, and the squared length of what that leaves out."""
        xp, white = namespace(self.loadings), scaled_by(rows, self.prior_std)
        inside = inner_products(white, self.rows) @ self.loadings
        total = (squared(white) @ xp.ones_like(self.prior_std)[:, None])[:, 0]
        outside = xp.maximum(total - xp.vecdot(inside, inside), 0.0)
        return xp.concat([inside, rows @ self._selector], axis=1), outside

    def own_features(self) -> Array:
        """The rows in the basis. The loadings are eigenvectors, over their eigenvalues' roots."""
        xp = namespace(self.loadings)
        return self.loadings / xp.maximum(xp.sum(self.loadings**2, axis=0), 1e-300)

    def project(self, white: Array) -> Array:
        """From columns of whitened weights to the basis."""
        return self.loadings.T @ (self.rows @ white)

    def combine(self, inside: Array) -> Array:
        """From columns in the basis to whitened weights."""
        return ((self.loadings @ inside).T @ self.rows).T

    def lift(self, inner: Array) -> Array:
        """From columns in inner coordinates to weights."""
        shrunk = self.prior_std[:, None] * self.combine(inner[: self.rank, :])
        return shrunk + self._selector @ inner[self.rank :, :]

    def outside(self, white: Array) -> Array:
        """As weights, what the span leaves of columns of whitened ones."""
        return self.prior_std[:, None] * (white - self.combine(self.project(white)))

    def diagonal(self, matrix: Array) -> Array:
        """Of a symmetric matrix over the basis, carried to the whitened weights."""
        return column_forms(self.rows, self.loadings @ matrix @ self.loadings.T)

    def transposed(self) -> Span:
        """The span whose `lift` carries a gradient, where this one's carries a displacement."""
        std = self.prior_std
        return replace(self, prior_std=namespace(std).where(std > 0, 1 / std, 0.0))


@dataclass(frozen=True)
class SpanLayout:
    """A covariance that has this `root` in inner coordinates, and `outside_std` beyond them."""

    span: Span
    root: Array
    outside_std: float

    @property
    def values_per_row(self) -> int:
        return 4 * self.span.prior_std.shape[0]

    def variance(self, rows: Array) -> Array:
        inner, outside = self.span.features(rows)
        loadings = inner @ self.root
        return (namespace(inner).vecdot(loadings, loadings) + self.outside_std**2 * outside)[
            :, None
        ]

    def weight_variances(self) -> Array:
        """On the host."""
        span, covariance, outside = self.span, self.root @ self.root.T, self.outside_std**2
        inside = covariance[: span.rank, : span.rank] - outside * np.eye(span.rank)
        variances = span.prior_std**2 * np.maximum(span.diagonal(inside) + outside, 0)
        variances[span.free] = np.diag(covariance)[span.rank :]
        return variances

    def shifts(self, inner: Array, rng: np.random.Generator) -> Array:
        """On the host: draws of the weights less their mean, given those in inner coordinates."""
        noise = rng.standard_normal((self.span.prior_std.size, inner.shape[1]))
        return self.span.lift(inner) + self.outside_std * self.span.outside(noise)
