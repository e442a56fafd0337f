"""Column scales that outliers cannot inflate, measured from the gaps between distinct values.

Each distinct value counts once, so a code such as -9999 is one outlier however often it occurs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace, to_host
from sklearn_blr.data import Rows, Source
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.latent.rounding import RELATIVE_ROUNDING

# The most rows that are measured. They are enough for quartiles, and quick to sort.
_SAMPLE_ROWS = 1024
# A value is an outlier beyond this many interquartile ranges from the median. For a normal column
# that is 13 standard deviations, which no ordinary value reaches.
_OUTLIER_RANGES = 10.0
# The automatic floor of the variances, as a share of a column's squared width. It keeps the density
# finite on duplicate rows, and is too small to blur real clusters.
_AUTO_FLOOR = 1e-9
# An atom fills at least this share of the rows, and this many times as many as any other value.
_LEAST_SHARE, _LEAST_RATIO = 0.05, 5
# With fewer other values the column is discrete, and the bound on its variances protects it.
_LEAST_OTHER_VALUES = 20
# A variance below this share of a column's squared width is the rounding error of a constant.
_LEAST_RELATIVE_VARIANCE = 1e-20


class Atoms(NamedTuple):
    """The values that each fill many rows of an otherwise continuous column."""

    column: int
    values: Array
    variance: float  # of the whole column, without outliers


class Spacing(NamedTuple):
    """Statistics of each column's values. The arrays have shape (n_features,)."""

    median: Array
    interquartile_range: Array  # It is infinite for a constant column.
    width: Array  # the range that the column would have if every gap were the median gap
    resolution: Array  # the median gap of a discrete column, and 0 for a continuous one
    has_few_rows: bool  # whether there are no more distinct rows than components
    sample: Array  # the rows that were measured, on the host
    atoms: tuple[Atoms, ...] = ()

    @property
    def outlier_distance(self) -> Array:
        """Return the distance from the median beyond which a value is an outlier."""
        return _OUTLIER_RANGES * self.interquartile_range

    @property
    def least_variances(self) -> Array:
        """Return the variances below which a discrete value would get a probability above one.

        That probability is taken as the Gaussian's density times the column's resolution.
        """
        return self.resolution**2 / (2 * np.pi)

    def variances_or_widths(self, variances: Array) -> Array:
        """Return the `variances`, with the squared width for any that is only rounding error."""
        squares = self.width**2
        return np.where(variances > _LEAST_RELATIVE_VARIANCE * squares, variances, squares)

    def with_guard(self, guard: VarianceGuard) -> Spacing:
        """Return the spacing, widened so that its automatic guard is at least this one."""
        least = 0.0 if guard.least_variances is None else guard.least_variances
        return self._replace(
            width=np.maximum(self.width, np.sqrt(guard.floor / _AUTO_FLOOR)),
            resolution=np.maximum(self.resolution, np.sqrt(2 * np.pi * least)),
        )

    def without_outliers(self, X: Array) -> Array:
        """Return X with the median in place of each outlier. X and `self` must share a device."""
        xp = namespace(X)
        return xp.where(xp.abs(X - self.median) > self.outlier_distance, self.median, X)


class VarianceGuard(NamedTuple):
    """What keeps a Gaussian from collapsing onto one value. The arrays have shape (n_features,)."""

    floor: Array  # It is added to the variances.
    least_variances: Array | None  # lower bounds, which are 0 for continuous columns

    @classmethod
    def fixed(cls, reg_covar: float, n_features: int) -> VarianceGuard:
        """Return the guard that adds `reg_covar` to every variance, and has no bounds."""
        return cls(np.full(n_features, reg_covar), None)


def variance_guard(spacing: Spacing, reg_covar: float | None, n_components: int) -> VarianceGuard:
    """Return the guard for this `reg_covar`, where None means "auto".

    A single component needs no bounds, because it cannot choose its rows. With a component for each
    distinct row there are no bounds either, because collapsing is then the right answer.
    """
    if reg_covar is not None:
        return VarianceGuard.fixed(reg_covar, spacing.width.size)
    needs_bounds = n_components > 1 and not spacing.has_few_rows and spacing.resolution.any()
    least_variances = spacing.least_variances if needs_bounds else None
    return VarianceGuard(_AUTO_FLOOR * spacing.width**2, least_variances)


def sample_stride(n_rows: int, size: int = _SAMPLE_ROWS) -> int:
    """Return a stride that selects at most `size` rows.

    The stride is odd, so that it selects both kinds of row if two kinds alternate.
    """
    return -(-n_rows // size) | 1


def column_spacing(rows: Source, columns: ColumnStatistics, n_components: int) -> Spacing:
    """Measure the spacing on evenly spaced rows of positive weight.

    The `rows` are gathered on one machine, so on Dask they must already be a subsample.
    """

    def measure(rows: Rows) -> Spacing:
        if rows.weight is None:
            X = to_host(rows.every(sample_stride(rows.n_rows)).X)
        else:
            indices = np.flatnonzero(to_host(rows.weight))
            indices = indices[:: sample_stride(indices.size)]
            X = to_host(rows.take(indices).X) if indices.size else columns.mean[None]
        return _spacing(as_float(X), columns, n_components)

    return rows.gathered(measure)


def _spacing(X: Array, columns: ColumnStatistics, n_components: int) -> Spacing:
    """Return the spacing of the sample X. `columns` are the statistics of all rows."""
    each_column = np.arange(X.shape[1])
    values = np.sort(X.T)
    gaps = values - np.concatenate([values[:, :1], values[:, :-1]], axis=1)
    is_new = gaps > RELATIVE_ROUNDING * np.abs(values)
    n_gaps = is_new.sum(axis=1)
    # Replacing the repeats by infinity sorts them to the end of each column.
    median_gap = np.sort(np.where(is_new, gaps, np.inf))[each_column, (n_gaps - 1) // 2]
    is_new[:, 0] = True
    distinct = np.sort(np.where(is_new, values, np.inf))
    # The quartiles are rounded inwards, so that an outlier among three values is not a quartile.
    lower_quartile = distinct[each_column, -(-n_gaps // 4)]
    upper_quartile = distinct[each_column, 3 * n_gaps // 4]
    interquartile_range = np.maximum(upper_quartile - lower_quartile, median_gap)

    varies = n_gaps > 0
    is_discrete = 2 * (n_gaps + 1) <= len(X)  # There are at most half as many values as rows.
    median_gap = np.where(varies, median_gap, 0.0)
    # The sample may miss the rare value of a binary column, so take that gap from all rows.
    binary_gap = columns.high - columns.low
    binary_gap = np.where(binary_gap > RELATIVE_ROUNDING * np.abs(columns.mean), binary_gap, 0.0)
    has_few_rows = n_gaps.max() < n_components and len(np.unique(X, axis=0)) <= n_components
    spacing = Spacing(
        median=distinct[each_column, n_gaps // 2],
        interquartile_range=interquartile_range,
        width=np.where(varies, n_gaps * median_gap, columns.std),
        resolution=np.where(varies, median_gap * is_discrete, binary_gap),
        has_few_rows=bool(has_few_rows),
        sample=X,
    )
    return spacing._replace(atoms=_atoms(spacing, n_gaps))


def _atoms(spacing: Spacing, n_gaps: Array) -> tuple[Atoms, ...]:
    """Return the atoms of each column that has any, given its number of gaps between values."""
    X = spacing.sample
    found, least = [], _LEAST_SHARE * len(X)
    has_repeats = len(X) - n_gaps >= max(least, _LEAST_RATIO)
    for column in np.flatnonzero(has_repeats & (n_gaps >= _LEAST_OTHER_VALUES)):
        distinct, counts = np.unique(X[:, column], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        counts = counts[order]
        ends = 1 + np.flatnonzero(counts[:-1] >= np.maximum(_LEAST_RATIO * counts[1:], least))
        if ends.size and distinct.size - ends[-1] >= _LEAST_OTHER_VALUES:
            is_usual = (
                np.abs(X[:, column] - spacing.median[column]) <= spacing.outlier_distance[column]
            )
            variance = float(np.var(X[is_usual, column]))
            found.append(Atoms(int(column), distinct[order[: ends[-1]]], variance))
    return tuple(found)
