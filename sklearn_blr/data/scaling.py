"""Centre and scale X and y for a fit, and map the results back to the user's units.

X itself is never copied whole or changed. Blocks of its rows are scaled as they are needed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from sklearn_blr.backend import (
    HOST,
    Array,
    Device,
    as_float,
    device_of,
    is_sparse,
    namespace,
    scaled_columns,
)
from sklearn_blr.backend.sparse import (
    FAR_OFFSET,
    SparseRows,
    times_rows,
    times_sparse,
    with_constant,
)
from sklearn_blr.data import Rows, Source
from sklearn_blr.data.columns import ColumnStatistics, column_statistics
from sklearn_blr.data.target import has_sizes, values_of

# The smallest scale of a constant y, in its own units. The square of a smaller one may underflow.
_SMALLEST_SCALE = 1e-150
# If every column's centre is within this many scales of zero, X is multiplied first and centred
# afterwards. That saves a copy, and loses at most three digits.
_NEAR_ORIGIN = 1e3
# The largest scale of a column that float32 may be used for, and the inverse of the smallest. The
# square of such a scale is still well inside float32's range (1e-38 to 3e38).
_FLOAT32_RANGE = 1e15


@dataclass(frozen=True)
class Design:
    """Maps rows of X to rows of the design matrix.

    The design matrix has the columns ``(X - center) / scale`` and then, if there is an intercept, a
    column of ones. `center` and `scale` have shape (n_features,).
    """

    center: Array
    scale: Array
    intercept: bool
    origin: Design | None = field(
        default=None, repr=False
    )  # The host's copy, if this is on a device.

    @property
    def width(self) -> int:
        """The number of columns in the design matrix, which is the number of weights per output."""
        return self.scale.shape[0] + self.intercept

    def to(self, device: Device) -> Design:
        """Return this design with its arrays on `device`."""
        if device == device_of(self.scale):
            return self
        host = self.origin or self
        if device == HOST:
            return host
        return Design(device.move(host.center), device.move(host.scale), self.intercept, host)

    @cached_property
    def fits_float32(self) -> bool:
        """Whether every column's scale is far enough inside float32's range."""
        scale = self.to(HOST).scale
        return bool(((scale < _FLOAT32_RANGE) & (scale > 1 / _FLOAT32_RANGE)).all())

    @cached_property
    def _largest_offset(self) -> float:
        """The largest distance of a column's centre from zero, in units of its scale."""
        host = self.to(HOST)
        return float((abs(host.center) / host.scale).max())

    def rows(self, X: Array, dtype: str = "float64") -> Array:
        """Return the design matrix (n, width) of X. For a sparse X, the result is `SparseRows`."""
        if is_sparse(X):
            features = self.features(X, dtype)
            return with_constant(features, 1.0) if self.intercept else features
        return scaled_columns(X, self.center, self.scale, ones=self.intercept, dtype=dtype)

    def features(self, X: Array, dtype: str = "float64") -> Array:
        """Return the design matrix without the intercept's column, with shape (n, n_features)."""
        if not is_sparse(X):
            return scaled_columns(X, self.center, self.scale, ones=False, dtype=dtype)
        device = device_of(self.scale)
        X = device.move(X)
        center = self.center
        if not device.is_host and self._largest_offset > FAR_OFFSET:
            host = self.to(HOST)  # The host's copy finds the far columns without a device read.
            shift = host.center * (abs(host.center) > FAR_OFFSET * host.scale)
            X = X.minus_row(shift)
            center = center - device.move(shift)
        return SparseRows.scaled(X, center, self.scale, dtype)

    def _unscaled(self, X: Array) -> Array | None:
        """Return X for a product that is scaled afterwards, or None if X must be scaled first."""
        if not self._largest_offset < _NEAR_ORIGIN or device_of(X) != device_of(self.scale):
            return None
        return X if is_sparse(X) else as_float(X)

    def outputs(self, X: Array, weights: Array) -> Array:
        """Return ``rows(X) @ weights.T``, of shape (n, outputs), for weights (outputs, width)."""
        unscaled = self._unscaled(X)
        if unscaled is None:
            return self.rows(X) @ weights.T
        slopes = weights[:, : self.scale.shape[0]] / self.scale
        offset = weights[:, -1] - slopes @ self.center if self.intercept else 0.0
        return unscaled @ slopes.T + offset

    def gradient(self, X: Array, row_gradient: Array) -> Array:
        """Return ``row_gradient.T @ rows(X)``, of shape (outputs, width)."""
        unscaled = self._unscaled(X)
        if unscaled is None:
            return times_rows(row_gradient.T, self.rows(X))
        xp = namespace(row_gradient)
        total = xp.sum(row_gradient, axis=0)[:, None]
        slopes = times_sparse(row_gradient.T, X) if is_sparse(X) else row_gradient.T @ unscaled
        slopes = (slopes - total * self.center) / self.scale
        return xp.concat([slopes, total], axis=1) if self.intercept else slopes

    def to_user_units(self) -> Array:
        """Return the sparse matrix that maps one output's weights to slopes and an intercept."""
        last_row = np.append(-self.center / self.scale, 1.0) if self.intercept else None
        return arrow(1 / self.scale, last_row, self.width)


def arrow(diagonal: Array, last_row: Array | None, width: int) -> Array:
    """Return a sparse matrix with the given `diagonal`, and the dense `last_row` below it.

    This is the shape of a change of units, in which the intercept depends on every slope. Without
    `last_row`, the matrix is diagonal.
    """
    values = diagonal
    starts = np.arange(diagonal.size + 1)
    columns = starts[:-1]
    if last_row is not None:
        values = np.append(values, last_row)
        columns = np.append(columns, np.arange(width))
        starts = np.append(starts, values.size)
    return sparse.csr_array((values, columns, starts), (starts.size - 1, width))


@dataclass(frozen=True)
class Scaling:
    """The statistics of X and y, and the scaling that follows from them.

    `target` holds the statistics of y if the link is the identity. Otherwise it is None, and y is
    not scaled. Nothing is centred unless there is an `intercept`.
    """

    columns: ColumnStatistics
    target: ColumnStatistics | None
    intercept: bool
    mean_size: float = (
        1.0  # of the rows. In the statistics, each row counts in proportion to its own.
    )

    @cached_property
    def design(self) -> Design:
        center = self.columns.mean if self.intercept else np.zeros_like(self.columns.mean)
        return Design(center, self.columns.scale, self.intercept)

    @cached_property
    def target_center(self) -> float:
        return float(self.target.mean[0]) if self.target and self.intercept else 0.0

    @cached_property
    def target_scale(self) -> float:
        """The standard deviation of y. For a constant y it is the magnitude, or 1 if y is zero."""
        if self.target is None:
            return 1.0
        std = math.sqrt(self.target.variance[0])
        size = abs(float(self.target.mean[0]))
        if std > 2 * math.ulp(size):
            return std
        return size if size > _SMALLEST_SCALE else 1.0

    @cached_property
    def target_mean_square(self) -> float:
        """The mean square of the scaled y, which is 1 if y is centred."""
        offset = float(self.target.mean[0]) - self.target_center if self.target else 0.0
        return 1 + (offset / self.target_scale) ** 2

    def scaled_y(self, y: Array) -> Array:
        """Return y centred and scaled, if the link is the identity. Any sizes stay as they are."""
        if self.target is None:
            return y
        scaled = (y - self.target_center) / self.target_scale
        return namespace(y).stack([scaled[:, 0], y[:, 1]], axis=1) if has_sizes(y) else scaled

    def least_noise(self, total_weight: float) -> float:
        """Return the smallest sd of the noise that may be learnt, in scaled units.

        A y with one or two distinct values can be fitted exactly by chance. By Laplace's rule of
        succession the next row still misses with a probability of 1 / (n + 2). It then misses by
        the gap between the values or, for a constant y, by about its size. Any other y gives 0.
        """
        if self.target is None or np.isnan(self.target.low[0]):
            return 0.0
        gap = float(self.target.high[0] - self.target.low[0]) / self.target_scale
        return max(gap, 1.0) / math.sqrt(total_weight + 2)

    def output_map(self, n_outputs: int) -> tuple[Array, Array]:
        """Return the factor and the shift that map each output to the user's units.

        Both have shape (n_outputs,). Only the first output can be in the units of y. Any other is a
        logit, or the logarithm of a scale.
        """
        scale = np.ones(n_outputs)
        center = np.full(n_outputs, math.log(self.target_scale))
        scale[0], center[0] = self.target_scale, self.target_center
        return scale, center

    def merged(self, other: Scaling, share: float, *, forgets: bool) -> Scaling:
        """Return the scaling of both sets of rows. See `ColumnStatistics.merged`."""
        size = self.mean_size + share * (other.mean_size - self.mean_size)
        share *= other.mean_size / size
        target = (
            self.target
            and other.target
            and self.target.merged(other.target, share, forgets=forgets)
        )
        return Scaling(
            self.columns.merged(other.columns, share, forgets=forgets), target, self.intercept, size
        )


def scaling_of(rows: Rows, link: str, intercept: bool) -> Scaling:
    """Measure the columns of X and, if the link is the identity, also y."""
    sized = _weighted_by_sizes(rows)
    size = sized.total_weight / rows.total_weight if has_sizes(rows.y) else 1.0
    return Scaling(column_statistics(sized), target_statistics(rows, link), intercept, size)


def _weighted_by_sizes(rows: Rows) -> Rows:
    if not has_sizes(rows.y):
        return rows
    return replace(rows, weight=rows.batch(slice(None)).weight * rows.y[:, 1])


def target_statistics(rows: Rows, link: str) -> ColumnStatistics | None:
    if link != "identity":
        return None
    return column_statistics(replace(_weighted_by_sizes(rows), X=values_of(rows.y)[:, None]))


def scaled_target(rows: Source, scaling: Scaling) -> Source:
    """Return the rows with y centred and scaled, if the link is the identity."""
    if scaling.target is None:
        return rows
    # Dask sends this function to every worker, so it leaves out the statistics of the columns.
    of_target = replace(scaling, columns=ColumnStatistics.standard(0))
    return rows.altered(lambda part: replace(part, y=of_target.scaled_y(part.y)))
