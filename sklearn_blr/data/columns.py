"""Weighted statistics of the columns, from one pass over the rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace, to_host
from sklearn_blr.backend.sparse import row_slice, sparse_blocks, times_sparse, with_entries
from sklearn_blr.data import Batch, BlockHint, Rows

# The number of first rows that are screened for columns with at most two values. A few dozen rows
# rule out nearly all continuous columns. The number affects only the speed.
_HEAD_ROWS = 64


@dataclass(frozen=True)
class ColumnStatistics:
    """The weighted statistics of each column, as host arrays of shape (n_features,).

    `low` and `high` are a column's two values if it has at most two, and are otherwise NaN.
    """

    mean: Array
    variance: Array
    low: Array
    high: Array

    @property
    def std(self) -> Array:
        """The standard deviation, or 1 for a column that is constant to within rounding."""
        std = np.sqrt(self.variance)
        return np.where(std > 2 * np.spacing(np.abs(self.mean)), std, 1.0)

    @property
    def scale(self) -> Array:
        """The divisor of each column: its range if it has two values, and otherwise `std`.

        The standard deviation of a rare indicator is tiny. Dividing by it would leave the
        indicator's coefficient almost unshrunk by the prior.
        """
        gap = self.high - self.low
        return np.where(gap > 4 * np.spacing(np.abs(self.mean)), gap, self.std)

    def merged(self, other: ColumnStatistics, share: float, *, forgets: bool) -> ColumnStatistics:
        """Return the statistics of these and the `other` rows together.

        `share` is the fraction of the total weight that the other rows have. `forgets` says that a
        stream is discounting its old rows. A column that varied before, but is constant in `other`,
        then keeps its mean and variance, so that its scale does not decay.
        """
        if forgets:
            share = share * ((other.low != other.high) | (self.low == self.high))
        gap = other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        values = np.stack([self.low, self.high, other.low, other.high])
        low, high = values.min(axis=0), values.max(axis=0)
        # Adding NaN marks a column that has more than two values in all.
        nan_if_many = np.where(np.all((values == low) | (values == high), axis=0), 0.0, np.nan)
        return ColumnStatistics(
            self.mean + share * gap, variance, low + nan_if_many, high + nan_if_many
        )


def column_statistics(rows: Rows) -> ColumnStatistics:
    """Return the statistics of each column of X, from one pass if X is dense.

    A column that holds NaN or infinity gets a variance that is not finite.
    """
    if rows.is_sparse:
        return _sparse_statistics(to_host(rows.X), to_host(rows.batch(slice(None)).weight))
    device, xp = rows.device, rows.device.xp
    # Sum the differences from one reference row. That avoids cancellation in a column with a large
    # offset, and gives a constant column a variance of exactly zero.
    heaviest = 0 if rows.weight is None else int(xp.argmax(rows.weight))
    reference = as_float(to_host(rows.X[heaviest, :]))
    # Only columns that have at most two values in the first rows need checking in the others.
    head = rows.batch(slice(0, min(_HEAD_ROWS, rows.n_rows)))
    second_in_head = _other_value(as_float(to_host(head.X)), reference, to_host(head.weight))
    (screened,) = np.nonzero(~np.isnan(second_in_head))
    device_reference, device_screened, first_value = map(
        device.move, (reference, screened, reference[screened])
    )

    def sums(batch: Batch) -> tuple[Array, Array, Array]:
        values = as_float(device.move(batch.X))
        other = _other_value(xp.take(values, device_screened, axis=1), first_value, batch.weight)
        offsets = values - device_reference
        first = batch.weight @ offsets
        offsets *= offsets
        return first, batch.weight @ offsets, other

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        # The second value survives if only one side has one, or if both sides agree.
        newer = xp.where(a[2] == first_value, b[2], math.nan)
        return (
            a[0] + b[0],
            a[1] + b[1],
            xp.where((b[2] == first_value) | (a[2] == b[2]), a[2], newer),
        )

    first, second, others = rows.reduce(sums, combine, BlockHint(16 * reference.size))
    shift = first / rows.total_weight
    other = np.full(reference.shape, np.nan)
    other[screened] = others
    return ColumnStatistics(
        mean=reference + shift,
        variance=np.maximum(second / rows.total_weight - shift**2, 0),
        low=np.minimum(reference, other),
        high=np.maximum(reference, other),
    )


def _sparse_statistics(X: Array, weight: Array) -> ColumnStatistics:
    """Return the statistics of each column of a SciPy matrix, counting its implicit zeros."""
    if not weight.all():
        return _sparse_statistics(X[weight > 0], weight[weight > 0])
    total = weight.sum()
    n_columns = X.shape[1]
    blocks = [(row_slice(X, rows), weight[rows]) for rows in sparse_blocks(X, n_columns)]

    def sums(function: Callable[[Array, Array], Array]) -> Array:
        """Return each column's weighted sum of ``function(values, columns)`` over its entries."""
        result = np.zeros(n_columns)
        for block, block_weight in blocks:
            values = function(as_float(block.data), block.indices)
            result += times_sparse(
                block_weight, with_entries(block.shape, values, block.indices, block.indptr)
            )
        return result

    stored_weight = counts = sums(lambda values, _: np.ones_like(values))
    if np.any(weight != 1):
        counts = sum(np.bincount(block.indices, minlength=n_columns) for block, _ in blocks)
    has_zero = counts < X.shape[0]
    zero_weight = has_zero * (total - stored_weight)
    if np.all(X.data == 1):  # Indicator columns need no further pass.
        mean = np.where(has_zero, stored_weight / total, 1.0)
        return ColumnStatistics(
            mean, mean * zero_weight / total, 1.0 - has_zero, 1.0 * (stored_weight > 0)
        )
    low, high = np.where(has_zero, 0.0, np.inf), np.where(has_zero, 0.0, -np.inf)
    for block, _ in blocks:
        np.minimum.at(low, block.indices, as_float(block.data))
        np.maximum.at(high, block.indices, as_float(block.data))
    mean = np.where(low == high, low, sums(lambda values, _: values) / total)
    squares = sums(lambda values, columns: (values - mean[columns]) ** 2) + zero_weight * mean**2
    between = sums(lambda values, columns: (values > low[columns]) & (values < high[columns]))
    nan_if_many = np.where((between > 0) | (has_zero & (low < 0) & (high > 0)), np.nan, 0.0)
    return ColumnStatistics(mean, squares / total, low + nan_if_many, high + nan_if_many)


def _other_value(values: Array, first_value: Array, weight: Array) -> Array:
    """Return the one value that each column holds apart from its `first_value`.

    The result is `first_value` for a constant column, and NaN for a column with more than two
    values. Rows with zero weight are ignored.
    """
    xp = namespace(values)
    values = xp.where(weight[:, None] > 0, values, first_value)
    low, high = xp.min(values, axis=0), xp.max(values, axis=0)
    other = xp.where(high > first_value, high, low)
    return xp.where(xp.all((values == first_value) | (values == other), axis=0), other, math.nan)
