"""Scales of the columns that outliers cannot inflate, from the gaps between distinct values.

Each distinct value counts once, so a code such as -9999 is one outlier however often it occurs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace, to_host
from sklearn_blr.data import Rows, Source
from sklearn_blr.data.columns import ColumnStatistics

# Enough rows for quartiles, and few enough that sorting them costs less than a step of EM.
_SAMPLE_ROWS = 1024
# Values that differ by less than this share of their size differ by rounding alone.
_ROUNDING = 1e-13
# In interquartile ranges from the median. It is 13 standard deviations of a normal column.
_OUTLIER_DISTANCE = 10.0


class Spacing(NamedTuple):
    """Each array has one number for each column."""

    median: Array
    spread: Array  # The interquartile range. It is infinite if the column is constant.
    width: Array  # The column's range, if all its gaps were as wide as the median gap.
    resolution: Array  # The median gap of a discrete column, and 0 for a continuous one.
    has_few_rows: bool  # Whether there are no more distinct rows than components.

    @property
    def reach(self) -> Array:
        """A value that is further than this from the median is an outlier."""
        return _OUTLIER_DISTANCE * self.spread

    @property
    def least_variances(self) -> Array:
        """A Gaussian that is any narrower gives a discrete value a probability above one.

        That probability is taken as the density times the resolution.
        """
        return self.resolution**2 / (2 * np.pi)

    def without_outliers(self, X: Array) -> Array:
        """X with the median in place of each outlier. These arrays must be where X is."""
        xp = namespace(X)
        return xp.where(xp.abs(X - self.median) > self.reach, self.median, X)


def sample_stride(n_rows: int, size: int = _SAMPLE_ROWS) -> int:
    """The stride that leaves at most `size` rows. It is odd, to see both of rows that alternate."""
    return -(-n_rows // size) | 1


def column_spacing(rows: Source, columns: ColumnStatistics, n_components: int) -> Spacing:
    """`rows` are gathered in one place, so on Dask they must be a subsample."""

    def measure(some: Rows) -> Spacing:
        if some.weight is None:
            return _spacing(
                as_float(to_host(some.every(sample_stride(some.n_rows)).X)), columns, n_components
            )
        counted = np.flatnonzero(to_host(some.weight))
        counted = counted[:: sample_stride(counted.size)]
        X = to_host(some.take(counted).X) if counted.size else columns.mean[None]
        return _spacing(as_float(X), columns, n_components)

    return rows.gathered(measure)


def _spacing(X: Array, columns: ColumnStatistics, n_components: int) -> Spacing:
    values, each = np.sort(X.T), np.arange(X.shape[1])
    gaps = np.diff(values, prepend=values[:, :1])
    is_new = gaps > _ROUNDING * np.abs(values)
    n_gaps = is_new.sum(axis=1)
    gap = np.sort(np.where(is_new, gaps, np.inf))[each, (n_gaps - 1) // 2]
    is_new[:, 0] = True
    distinct = np.sort(np.where(is_new, values, np.inf))
    # The quartiles are rounded inwards, so that an outlier among three values is neither.
    lower, upper = distinct[each, -(-n_gaps // 4)], distinct[each, 3 * n_gaps // 4]
    spread = np.maximum(upper - lower, gap)

    varies, is_discrete = n_gaps > 0, 2 * (n_gaps + 1) <= len(X)
    gap = np.where(varies, gap, 0.0)
    # The subsample may miss the rare value of a column that has only two.
    span = columns.high - columns.low
    span = np.where(span > _ROUNDING * np.abs(columns.mean), span, 0.0)
    return Spacing(
        median=distinct[each, n_gaps // 2],
        spread=spread,
        width=np.where(varies, n_gaps * gap, columns.std),
        resolution=np.where(varies, gap * is_discrete, span),
        has_few_rows=bool(
            n_gaps.max() < n_components and len(np.unique(X, axis=0)) <= n_components
        ),
    )
