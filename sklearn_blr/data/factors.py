"""Find the one-hot factors among the columns of X.

An *indicator* is a column with two values. One of them means "absent": zero if the column has it,
and else the lower one, as after a `StandardScaler`. A *factor* is a run of indicators of which no
row has two. It is *complete* if every row has exactly one. Columns that are zero throughout count
as indicators, because an encoder may know levels that the training rows lack.

The indicators are taken in their order in X, or with groups in their order within each group.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array, is_sparse, to_host
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.data.source import Batch, BlockHint, Source, take_columns

# The shares of a complete factor's levels sum to 1 within this rounding error.
_SHARE_TOLERANCE = 1e-10
# Shares rarely sum to 1 by chance, so about this many rows are enough to confirm such a factor.
_CONFIRMING_ROWS = 2048


def absent_values(columns: ColumnStatistics) -> Array:
    """Return the value that means "absent" in each column. It matters only for indicators."""
    return np.where(columns.is_two_valued & (columns.high != 0), columns.low, 0.0)


@dataclass(frozen=True)
class Indicators:
    """The m indicators of a table. Arrays have shape (m,), and are sorted by group."""

    columns: Array
    absent: Array
    shares: Array  # of the rows that have each indicator
    groups: Array

    @classmethod
    def of(
        cls, columns: ColumnStatistics, groups: Array | None, among: Array | None = None
    ) -> Self:
        """Select the indicators, `among` the columns that a mask marks.

        `groups` has each column's group, if the user gave groups.
        """
        groups = np.zeros(columns.mean.size, dtype=int) if groups is None else groups
        found = np.flatnonzero(columns.is_two_valued | ((columns.low == 0) & (columns.high == 0)))
        found = found if among is None else found[among[found]]
        found = found[np.argsort(groups[found], kind="stable")]
        absent = absent_values(columns)[found]
        shares = np.abs(columns.mean[found] - absent) / columns.scale[found]
        return cls(found, absent, shares, groups[found])

    def _conflicts(self, batch: Batch) -> Array:
        """Return the last earlier indicator that shares a row with each one, or -1."""
        X = batch.X
        values = to_host(X)[:, self.columns] if is_sparse(X) else take_columns(X, self.columns)
        values = to_host(values)
        if is_sparse(values) and self.absent.any():
            values = values.toarray()
        present = sparse.csr_array(values != (0 if is_sparse(values) else self.absent))
        present = present[to_host(batch.weight) > 0]
        present.sort_indices()
        rows, positions = present.tocoo().coords
        follows = np.flatnonzero(rows[1:] == rows[:-1])
        conflicts = np.full(self.columns.size, -1)
        np.maximum.at(conflicts, positions[follows + 1], positions[follows])
        return conflicts

    def _earliest_starts(self, rows: Source) -> Array:
        """Return where the longest factor starts that ends at each indicator, from one pass."""
        size = self.columns.size
        hint = BlockHint(16 * size, n_sums=None if self.absent.any() else size)
        conflicts = rows.reduce(self._conflicts, np.maximum, hint)
        group_starts = np.searchsorted(self.groups, self.groups)
        return np.maximum(np.maximum.accumulate(conflicts) + 1, group_starts)

    def largest_factor(self, rows: Source) -> Array:
        """Return the columns of the factor with the most levels."""
        if not self.columns.size:
            return self.columns
        starts = self._earliest_starts(rows)
        last = int(np.argmax(np.arange(starts.size) - starts))
        return self.columns[starts[last] : last + 1]

    def complete_factors(self, rows: Source) -> tuple[Array, ...]:
        """Return the columns of each complete factor. Rows are read only if there may be one."""
        totals = np.append(0.0, np.cumsum(self.shares))
        # For each end, the earliest start from which the shares sum to 1, if there is one.
        firsts = np.searchsorted(totals, totals[1:] - 1 - _SHARE_TOLERANCE)
        lasts = np.flatnonzero(totals[1:] - totals[firsts] > 1 - _SHARE_TOLERANCE)
        if not lasts.size:
            return ()
        if not rows.is_partitioned:
            rows = rows.every(rows.n_rows // _CONFIRMING_ROWS | 1)
        firsts = np.maximum(firsts, self._earliest_starts(rows))[lasts]
        is_complete = totals[lasts + 1] - totals[firsts] > 1 - _SHARE_TOLERANCE
        runs = zip(firsts[is_complete], lasts[is_complete] + 1, strict=True)
        # Runs can overlap, as a treatment does with its untreated sites. The longest is kept.
        is_taken, factors = np.zeros(self.columns.size, dtype=bool), []
        for start, stop in sorted(runs, key=lambda run: run[0] - run[1]):
            if not is_taken[start:stop].any():
                is_taken[start:stop] = self.shares[start:stop] > 0
                factors.append(self.columns[start:stop])
        return tuple(factors)
