"""Summarise rows that are no longer stored as a few dozen Gaussian *cells*.

A cell is a cluster of similar rows, of which only the count, the mean and the covariance are kept,
as in BIRCH (Zhang, Ramakrishnan and Livny, 1996). All arrays are on the host.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.extmath import randomized_svd

from sklearn_blr.backend import Array

# A cell has at least this many rows, so that its mean is no one's row. A cell with a covariance
# matrix of its own also has more rows than columns, or the matrix would show the span of its rows.
LEAST_ROWS = 10
_LEAST_EFFECTIVE_ROWS = 6  # It is less, because unequal weights make a cell's rows count for less.
# The number of cells stops growing after about this many rows, and so does a saved model.
_ROWS_TO_FILL = 1024
_MOST_CELLS = 48  # but at least one for each label. More hardly improved the fits of real tables.
_MEANS_ENTRIES = 2**21  # The most numbers in the means, unless the labels alone need more.
# Cells have their own covariance matrices up to this many columns, and this many entries in all.
_FULL_COLUMNS, _FULL_ENTRIES = 64, 2**19
# Rows are clustered by their columns if there are at most so many, and else by principal
# components.
_RAW_COLUMNS, _N_COMPONENTS = 32, 12
_TREE_ROWS = 2048  # The cells' borders are found from about this many rows.


def kind_for(n_columns: int, n_labels: int) -> str:
    """Return the richest affordable kind of cells that keeps the correlations between columns."""
    is_small = n_columns <= _FULL_COLUMNS and n_labels * n_columns**2 <= _FULL_ENTRIES
    return "full" if is_small else "tied"


def _dense(matrix: Array) -> Array:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


@dataclass(frozen=True)
class Cells:
    """C cells of rows with D columns. The rows of a cell share a label, such as their class.

    The `kind` says what `covariances` holds: a matrix for each cell ("full"), one matrix that all
    cells share ("tied"), or each cell's variances ("diag").
    """

    kind: str
    counts: Array  # (C,), the sum of each cell's sample weights
    squares: Array  # (C,), the sum of their squares
    labels: Array  # (C,), integers
    means: Array  # (C, D)
    covariances: Array  # (C, D, D), (1, D, D) or (C, D)

    @classmethod
    def empty(cls, kind: str, n_columns: int) -> Self:
        shapes = {"full": (0, n_columns), "tied": (1, n_columns), "diag": (0,)}
        covariances = np.zeros((*shapes[kind], n_columns))
        return cls(
            kind, np.zeros(0), np.zeros(0), np.zeros(0, int), np.zeros((0, n_columns)), covariances
        )

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    @property
    def variances(self) -> Array:
        """Each cell's variances, (C, D)."""
        own = self.covariances if self.kind == "diag" else np.linalg.diagonal(self.covariances)
        return np.broadcast_to(own, self.means.shape)

    def times(self, cell: int, rows: Array) -> Array:
        """Multiply `rows`, of shape (n, D), by one cell's covariance."""
        if self.kind == "diag":
            return rows * self.covariances[cell]
        return rows @ self.covariances[0 if self.kind == "tied" else cell]

    def combined(self, coefficients: Array) -> Array:
        """Return the sums of the covariance matrices times `coefficients` (C, ...): (..., D, D)."""
        if self.kind == "tied":
            coefficients = coefficients.sum(axis=0, keepdims=True)
        return np.tensordot(coefficients, self.covariances, axes=(0, 0))

    def faded(self, kept: float) -> Self:
        """Return the cells with the weight of every row multiplied by `kept`."""
        return replace(
            self, counts=np.maximum(kept * self.counts, 1e-100), squares=kept**2 * self.squares
        )

    def including(
        self,
        rows: Array,
        weight: Array,
        labels: Array,
        directions: Array | None = None,
        n_cells: int = 0,
    ) -> Self:
        """Return the cells of the earlier rows and of these, which may be sparse for "diag".

        Earlier cells can be merged, but never split. The rows of `directions` (k, D) are linear
        functions of a row that the cells should resolve, as well as the columns themselves.
        `n_cells` raises the number of cells that is aimed at.
        """
        is_used = weight > 0
        if not is_used.any():
            return self
        rows, weight, labels = rows[is_used], weight[is_used], labels[is_used]
        counts, labels = np.append(self.counts, weight), np.append(self.labels, labels)
        # A weight counts copies of one row, and copies hide nothing. So sizes count typical rows.
        squares = np.append(self.squares, weight**2)
        sizes = (
            counts
            * np.bincount(labels, counts)[labels]
            / (np.bincount(labels, squares)[labels] + 1e-300)
        )
        index = self._clusters(self._coordinates(rows, counts, directions), sizes, labels, n_cells)
        totals, new_labels = np.bincount(index, counts), np.zeros(index.max() + 1, int)
        new_labels[index] = labels
        moments = self._merged_moments(rows, counts, index)
        return type(self)(self.kind, totals, np.bincount(index, squares), new_labels, *moments)

    def _coordinates(self, rows: Array, counts: Array, directions: Array | None) -> Array:
        """Return the coordinates in which the earlier means and the new rows are clustered."""

        def standardized(points: Array) -> Array:
            points = points - np.average(points, axis=0, weights=counts)
            stds = np.sqrt(np.average(points**2, axis=0, weights=counts))
            return points / np.where(stds > 0, stds, 1.0)

        parts = []
        if directions is not None:
            points = standardized(np.vstack([self.means @ directions.T, rows @ directions.T]))
            parts.append(points / len(directions) ** 0.5)
        if not sparse.issparse(rows):
            points = standardized(np.vstack([self.means, rows]))
            if points.shape[1] > _RAW_COLUMNS:
                weighted = points * np.sqrt(counts / counts.sum())[:, None]
                points = points @ randomized_svd(weighted, _N_COMPONENTS, random_state=0)[2].T
            parts.append(points / np.sqrt(np.average(points**2, 0, counts).sum() or 1.0))
        return np.hstack(parts)

    def _clusters(self, points: Array, sizes: Array, labels: Array, wanted: int) -> Array:
        """Return the new cell of each point. A regression tree splits each label's points."""
        n_columns = self.means.shape[1]
        least = max(LEAST_ROWS, n_columns + 1 if self.kind == "full" else 0)
        n_cells = min(_MOST_CELLS, _ROWS_TO_FILL / (2 * least), _MEANS_ENTRIES / n_columns)
        n_cells, totals = max(n_cells, wanted), np.bincount(labels, sizes)
        shares = np.sqrt(totals) / np.sqrt(totals).sum()
        leaves = np.zeros(len(points), int)
        for label in np.flatnonzero((n_cells * shares >= 1.5) & (totals > 2 * least)):
            members = np.flatnonzero(labels == label)
            n_earlier, stride = np.sum(self.labels == label), -(-members.size // _TREE_ROWS)
            used = np.append(members[:n_earlier], members[n_earlier::stride])
            weights = sizes[used] * np.where(np.arange(used.size) < n_earlier, 1, stride)
            tree = DecisionTreeRegressor(
                max_leaf_nodes=round(n_cells * shares[label]),
                min_weight_fraction_leaf=min(least / totals[label], 0.5),
                random_state=0,
            )
            leaves[members] = tree.fit(points[used], points[used], weights).apply(points[members])
        return np.unique(labels * (leaves.max() + 1) + leaves, return_inverse=True)[1]

    def _merged_moments(self, rows: Array, counts: Array, index: Array) -> tuple[Array, Array]:
        """Return the new `means` and `covariances`.

        `index` gives the new cell of each earlier cell, and then of each of the `rows`.
        """
        totals, n_earlier = np.bincount(index, counts), self.counts.size
        shares = counts / totals[index]
        averaging = sparse.csc_array((shares, (index, np.arange(index.size))))
        of_earlier, of_rows = averaging[:, :n_earlier], averaging[:, n_earlier:]
        from_rows = _dense(of_rows @ rows)
        means = of_earlier @ self.means + from_rows
        gaps = self.means - means[index[:n_earlier]]
        if self.kind == "diag":
            own = index[n_earlier:]
            if sparse.issparse(rows):  # Centring would fill the matrix.
                offsets = 2 * from_rows - of_rows.sum(axis=1)[:, None] * means
                squares = np.maximum(_dense(of_rows @ rows.power(2)) - means * offsets, 0.0)
            else:
                squares = of_rows @ (rows - means[own]) ** 2
            covariances = of_earlier @ (self.covariances + gaps**2) + squares
            return means, covariances
        gaps = np.vstack([gaps, rows - means[index[n_earlier:]]])
        if self.kind == "tied":
            scatter = self.total * self.covariances + (gaps.T * counts) @ gaps
            return means, scatter / totals.sum()
        covariances = self.combined(_dense(of_earlier).T)
        for cell, covariance in enumerate(covariances):
            own = index == cell
            covariance += (gaps[own].T * shares[own]) @ gaps[own]
        return means, covariances

    def anonymized(self) -> Self:
        """Return cells that are safe to save.

        A label with too few rows for a cell keeps its count, and takes the moments of the largest
        cell in place of its own.
        """
        sizes = self.counts**2 / (self.squares + 1e-300)  # Kish's effective numbers of rows
        source = np.where(sizes < _LEAST_EFFECTIVE_ROWS, np.argmax(sizes), np.arange(sizes.size))
        covariances = self.covariances if self.kind == "tied" else self.covariances[source]
        return replace(self, means=self.means[source], covariances=covariances)

    def sample(self, n_rows: int, *, is_exact: bool = False) -> tuple[Array, Array, Array]:
        """Return about `n_rows` synthetic rows, their weights, and the cell of each.

        A cell's rows have exactly its mean, and its covariance too if there are enough of them.
        `is_exact` adds rows until there are. The draws depend only on the cells.
        """
        n_columns, rng = self.means.shape[1], np.random.default_rng(int(self.total) % 2**32)
        shares = self.counts / self.total + 1 / self.counts.size  # A small cell must not vanish.
        least = n_columns if is_exact and self.kind != "diag" else 1
        sizes = np.maximum(np.round(n_rows * shares / 4), least).astype(int)
        roots = self._roots()
        pieces = []
        for cell, size in enumerate(sizes):
            scores = rng.standard_normal((size, n_columns))
            if size >= n_columns:
                scores = np.linalg.qr(scores)[0] * size**0.5
            if self.kind == "diag":
                gaps = scores / np.sqrt(np.mean(scores**2, axis=0)) * roots[cell]
            else:
                gaps = scores @ roots[0 if self.kind == "tied" else cell].T
            pieces += [self.means[cell] + gaps, self.means[cell] - gaps]
        index = np.arange(sizes.size).repeat(2 * sizes)
        return np.vstack(pieces), (self.counts / (2 * sizes))[index], index

    def _roots(self) -> Array:
        """Return square roots of the `covariances`, which may be singular and badly scaled."""
        if self.kind == "diag":
            return np.sqrt(self.covariances)
        stds = np.sqrt(np.linalg.diagonal(self.covariances))[..., None]
        divisors = np.where(stds > 0, stds, 1.0)
        values, vectors = np.linalg.eigh(self.covariances / divisors / divisors.mT)
        return stds * vectors * np.sqrt(np.maximum(values, 0.0))[:, None, :]
