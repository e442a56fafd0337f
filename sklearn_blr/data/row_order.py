"""Give a shuffled partition the same order in every pass, and detect rows that have changed.

Some fits keep a row cache from one pass to the next, and pair it with the rows by position.
"""

from __future__ import annotations

import zlib
from typing import NamedTuple, NoReturn

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array, to_host
from sklearn_blr.data.source import Rows

# Rows that are not shuffled change only if the user's own functions are random. Comparing this many
# rows of a partition shows that, and costs little compared with a pass.
_COMPARED_ROWS = 64
# The relative change in a sum of absolute values that shows that the rows have changed. A smaller
# change may be float32 rounding, which can differ between workers or with the order of a groupby.
_TOLERANCE = 1e-6


def in_fixed_order(rows: Rows) -> Rows:
    """Sort rows by their bytes, so that the order in which they came no longer matters."""
    columns = [to_host(part) for part in rows.parts if part is not None]
    if rows.is_sparse:  # One random combination of the columns tells the rows apart.
        columns[0] = columns[0] @ np.random.default_rng(0).standard_normal(rows.X.shape[1])
    table = np.ascontiguousarray(np.column_stack(columns))
    return rows.take(np.argsort(table.view(f"S{table[0].nbytes}")[:, 0]))


class Fingerprint(NamedTuple):
    """A summary that shows whether a partition has the same X, in the same order, as before."""

    row_sums: Array  # The sum of absolute values in each of a few evenly spaced rows.
    checksum: int  # The CRC-32 of all rows if they are shuffled, and otherwise 0.

    @classmethod
    def of(cls, rows: Rows, *, is_shuffled: bool) -> Fingerprint:
        sample = to_host(rows.X[:: max(rows.n_rows // _COMPARED_ROWS, 1), ...])
        return cls(abs(sample).sum(axis=1, dtype=np.float64), _checksum(rows) if is_shuffled else 0)

    def matches(self, other: Fingerprint) -> bool:
        return self.checksum == other.checksum and are_same_sums(self.row_sums, other.row_sums)


def _checksum(rows: Rows) -> int:
    """Return the CRC-32 of X, the weights and the offsets."""
    rows = rows.mapped(to_host)
    X = [rows.X.indptr, rows.X.indices, rows.X.data] if sparse.issparse(rows.X) else [rows.X]
    value = 0
    for part in (*X, rows.weight, rows.offset):
        value = value if part is None else zlib.crc32(np.ascontiguousarray(part).data, value)
    return value


def are_same_sums(first: Array, second: Array) -> bool:
    """Return whether two arrays of sums are equal to within rounding."""
    return first.shape == second.shape and np.allclose(first, second, rtol=_TOLERANCE, atol=0)


def totals_of(rows: Rows) -> Array:
    """Return the sum of magnitudes in each column, which does not depend on the rows' order."""
    parts = (to_host(part) for part in rows.parts if part is not None)
    return np.hstack([abs(part).sum(axis=0, dtype=np.float64) for part in parts])


def refuse_changed_rows() -> NoReturn:
    raise ValueError(
        "The rows have changed, or changed their order, since the last pass. A step that chooses "
        "rows after a shuffle does that, as sample and drop_duplicates may, and so does a function "
        "that draws random numbers without a seed. Call frame = frame.persist() after that step, "
        "or write the frame to files, and take X and y from it."
    )
