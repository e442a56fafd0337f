"""Weighted statistics of the columns, from one pass over the rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace, to_host
from sklearn_blr.backend.sparse import row_slice, sparse_blocks, times_sparse, with_entries
from sklearn_blr.data import Batch, BlockHint, Rows
from sklearn_blr.data.source import add

# The number of first rows that are screened for columns with at most two values. A few dozen rows
# rule out nearly all continuous columns. The number affects only the speed.
_HEAD_ROWS = 64
# Sums of squares about zero lose under two digits if the values lie within so many sds of it. With
# up to so many rows, the time that they save does not matter.
_NEAR_STDS, _MANY_ROWS = 8.0, 20_000
# A column is mostly zero below this share of non-zeros. It is a little under a half, so that the
# rounding of a sum cannot decide for a column that is exactly half zero.
_MOSTLY_ZERO = 0.5 - 1e-9
# Among such columns, the scale grows as this power of the share of non-zeros, relative to a typical
# share. A common word says less each time that it occurs, which is also why tf-idf discounts it.
_RARITY_POWER = 0.2
# Up to about this many such columns are amounts, such as capital gains, and not words. So few
# cannot overfit, so those with at least this share of non-zeros keep about their standard
# deviation.
_FEW_COLUMNS, _LEAST_AMOUNT_SHARE = 10, 0.02
_LEAST_SHARE = 1e-15  # A smaller share of non-zeros is lost in rounding.


@dataclass(frozen=True)
class ColumnStatistics:
    """The weighted statistics of each column, as host arrays of shape (n_features,).

    `low` and `high` are a column's two values if it has at most two, and are otherwise NaN.
    """

    mean: Array
    variance: Array
    low: Array
    high: Array
    nonzero: Array  # the share of the rows in which the column is not zero

    @classmethod
    def standard(cls, size: int) -> ColumnStatistics:
        """Return the statistics of columns that need neither centring nor scaling."""
        unknown = np.full(size, np.nan)
        return cls(np.zeros(size), np.ones(size), unknown, unknown, np.ones(size))

    @property
    def std(self) -> Array:
        """The standard deviation, or 1 for a column that is constant to within rounding."""
        std = np.sqrt(self.variance)
        return np.where(std > 2 * np.spacing(np.abs(self.mean)), std, 1.0)

    @cached_property
    def scale(self) -> Array:
        """The divisor of each column, which is usually its `std`.

        A rare indicator or word has a tiny standard deviation. Dividing by it would leave the
        column's weight almost unshrunk by the prior. So a column with two values is divided by
        their range, and a mostly-zero column by about the size of its non-zeros.
        """
        scale = np.where(self.is_two_valued, self.high - self.low, self.std)
        is_rare = (self.nonzero < _MOSTLY_ZERO) & (self.variance > 0) & ~self.is_two_valued
        if is_rare.any():
            shares = self.nonzero[is_rare]
            sizes = np.sqrt((self.variance + self.mean**2)[is_rare] / shares)
            as_words = (shares / np.exp(np.log(shares).mean())) ** _RARITY_POWER
            fewness = (shares >= _LEAST_AMOUNT_SHARE) / (1 + (shares.size / _FEW_COLUMNS) ** 2)
            scale[is_rare] = sizes * shares ** (fewness / 2) * as_words ** (1 - fewness)
        return scale

    @property
    def is_two_valued(self) -> Array:
        return self.high - self.low > 4 * np.spacing(np.abs(self.mean))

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
        nonzero = self.nonzero + share * (other.nonzero - self.nonzero)
        return ColumnStatistics(
            self.mean + share * gap, variance, low + nan_if_many, high + nan_if_many, nonzero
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
    # Many plain rows whose columns lie near zero need no reference, which saves copying them.
    is_plain = (
        device.is_host and rows.weight is None and rows.n_rows > _MANY_ROWS and not screened.size
    )
    if is_plain := is_plain and (np.abs(reference) < _NEAR_STDS * head.X.std(axis=0)).all():
        reference = np.zeros_like(reference)
    device_reference, device_screened, first_value = map(
        device.move, (reference, screened, reference[screened])
    )

    def sums(batch: Batch) -> tuple[Array, ...]:
        values = as_float(device.move(batch.X))
        other = _other_value(xp.take(values, device_screened, axis=1), first_value, batch.weight)
        is_zero = values == 0
        # Most blocks of continuous columns have no zero. A device cannot be asked without a read.
        has_no_zero = device.is_host and not is_zero.any()
        zeros = np.zeros(reference.size) if has_no_zero else batch.weight @ as_float(is_zero)
        if is_plain:
            return other, batch.weight @ values, np.einsum("ij,ij->j", values, values), zeros
        offsets = values - device_reference
        first = batch.weight @ offsets
        offsets *= offsets
        return other, first, batch.weight @ offsets, zeros

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        # The second value survives if only one side has one, or if both sides agree.
        newer = xp.where(a[0] == first_value, b[0], math.nan)
        return xp.where((b[0] == first_value) | (a[0] == b[0]), a[0], newer), *add(a[1:], b[1:])

    others, first, second, zeros = rows.reduce(sums, combine, BlockHint(24 * reference.size))
    shift = first / rows.total_weight
    other = np.full(reference.shape, np.nan)
    other[screened] = others
    return ColumnStatistics(
        mean=reference + shift,
        variance=np.maximum(second / rows.total_weight - shift**2, 0),
        low=np.minimum(reference, other),
        high=np.maximum(reference, other),
        nonzero=np.maximum(1 - zeros / rows.total_weight, _LEAST_SHARE),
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
        ends = 1.0 - has_zero, 1.0 * (stored_weight > 0)
        return ColumnStatistics(
            mean, mean * zero_weight / total, *ends, np.maximum(mean, _LEAST_SHARE)
        )
    low, high = np.where(has_zero, 0.0, np.inf), np.where(has_zero, 0.0, -np.inf)
    for block, _ in blocks:
        np.minimum.at(low, block.indices, as_float(block.data))
        np.maximum.at(high, block.indices, as_float(block.data))
    mean = np.where(low == high, low, sums(lambda values, _: values) / total)
    squares = sums(lambda values, columns: (values - mean[columns]) ** 2) + zero_weight * mean**2
    between = sums(lambda values, columns: (values > low[columns]) & (values < high[columns]))
    nan_if_many = np.where((between > 0) | (has_zero & (low < 0) & (high > 0)), np.nan, 0.0)
    nonzero = stored_weight if X.data.all() else sums(lambda values, _: values != 0)
    nonzero = np.maximum(nonzero / total, _LEAST_SHARE)
    return ColumnStatistics(mean, squares / total, low + nan_if_many, high + nan_if_many, nonzero)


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
