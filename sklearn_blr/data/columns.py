"""Weighted statistics of the columns, from one pass over the rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace, to_host
from sklearn_blr.backend.sparse import row_slice, sparse_blocks, times_sparse, with_entries
from sklearn_blr.data import Batch, BlockHint, Rows

_HEAD_ROWS = 64


@dataclass(frozen=True)
class ColumnStatistics:
    """On the host. `low` and `high` are a column's values if it has at most two, else NaN."""

    mean: Array
    variance: Array
    low: Array
    high: Array

    @property
    def std(self) -> Array:
        """The standard deviation, or 1 for a column without spread."""
        std = np.sqrt(self.variance)
        return np.where(std > 2 * np.spacing(np.abs(self.mean)), std, 1.0)

    @property
    def scale(self) -> Array:
        """As `std`, but the range of a two-valued column: its sd would free a rare level."""
        span = self.high - self.low
        return np.where(span > 4 * np.spacing(np.abs(self.mean)), span, self.std)

    def merged(self, other: ColumnStatistics, share: float, *, forgets: bool) -> ColumnStatistics:
        """Of both sets of rows, where the `other` has this share of the weight.

        If these rows are being forgotten, a column that has gone quiet must keep its scale.
        """
        if forgets:
            share = share * ((other.low != other.high) | (self.low == self.high))
        gap = other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        values = np.stack([self.low, self.high, other.low, other.high])
        low, high = values.min(axis=0), values.max(axis=0)
        many = np.where(np.all((values == low) | (values == high), axis=0), 0.0, np.nan)
        return ColumnStatistics(self.mean + share * gap, variance, low + many, high + many)


def column_statistics(rows: Rows) -> ColumnStatistics:
    """NaN or infinity in a column shows as a variance that is not finite."""
    if rows.is_sparse:
        return _sparse_statistics(to_host(rows.X), to_host(rows.batch(slice(None)).weight))
    device, xp = rows.device, rows.device.xp
    # Measuring from one of the rows cancels offsets, and makes a constant column exactly zero.
    heaviest = 0 if rows.weight is None else int(xp.argmax(rows.weight))
    start = as_float(to_host(rows.X[heaviest, :]))
    head = rows.batch(slice(0, min(_HEAD_ROWS, rows.n_rows)))
    seen = _other_value(as_float(to_host(head.X)), start, to_host(head.weight))
    (few,) = np.nonzero(~np.isnan(seen))
    origin, few_valued, usual = map(device.move, (start, few, start[few]))

    def sums(batch: Batch) -> tuple[Array, Array, Array]:
        values = as_float(device.move(batch.X))
        other = _other_value(xp.take(values, few_valued, axis=1), usual, batch.weight)
        offsets = values - origin
        first = batch.weight @ offsets
        offsets *= offsets
        return first, batch.weight @ offsets, other

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        newer = xp.where(a[2] == usual, b[2], math.nan)
        return a[0] + b[0], a[1] + b[1], xp.where((b[2] == usual) | (a[2] == b[2]), a[2], newer)

    first, second, others = rows.reduce(sums, combine, BlockHint(16 * start.size))
    shift, other = first / rows.total_weight, np.full(start.shape, np.nan)
    other[few] = others
    return ColumnStatistics(
        mean=start + shift,
        variance=np.maximum(second / rows.total_weight - shift**2, 0),
        low=np.minimum(start, other),
        high=np.maximum(start, other),
    )


def _sparse_statistics(X: Array, weight: Array) -> ColumnStatistics:
    if not weight.all():
        return _sparse_statistics(X[weight > 0], weight[weight > 0])
    total, n_columns = weight.sum(), X.shape[1]
    blocks = [(row_slice(X, rows), weight[rows]) for rows in sparse_blocks(X, n_columns)]

    def sums(function: Callable[[Array, Array], Array]) -> Array:
        """Weighted, of a function of the stored entries' values and columns."""
        result = np.zeros(n_columns)
        for block, some in blocks:
            values = function(as_float(block.data), block.indices)
            result += times_sparse(
                some, with_entries(block.shape, values, block.indices, block.indptr)
            )
        return result

    stored = counts = sums(lambda values, _: np.ones_like(values))
    if np.any(weight != 1):
        counts = sum(np.bincount(block.indices, minlength=n_columns) for block, _ in blocks)
    has_zero = counts < X.shape[0]
    absent = has_zero * (total - stored)
    if np.all(X.data == 1):
        mean = np.where(has_zero, stored / total, 1.0)
        return ColumnStatistics(mean, mean * absent / total, 1.0 - has_zero, 1.0 * (stored > 0))
    low, high = np.where(has_zero, 0.0, np.inf), np.where(has_zero, 0.0, -np.inf)
    for block, _ in blocks:
        np.minimum.at(low, block.indices, as_float(block.data))
        np.maximum.at(high, block.indices, as_float(block.data))
    mean = np.where(low == high, low, sums(lambda values, _: values) / total)
    squares = sums(lambda values, columns: (values - mean[columns]) ** 2) + absent * mean**2
    between = sums(lambda values, columns: (values > low[columns]) & (values < high[columns]))
    many = np.where((between > 0) | (has_zero & (low < 0) & (high > 0)), np.nan, 0.0)
    return ColumnStatistics(mean, squares / total, low + many, high + many)


def _other_value(values: Array, usual: Array, weight: Array) -> Array:
    """Each column's one value besides the `usual`: that if there is none, NaN if several."""
    xp = namespace(values)
    values = xp.where(weight[:, None] > 0, values, usual)
    low, high = xp.min(values, axis=0), xp.max(values, axis=0)
    other = xp.where(high > usual, high, low)
    return xp.where(xp.all((values == usual) | (values == other), axis=0), other, math.nan)
