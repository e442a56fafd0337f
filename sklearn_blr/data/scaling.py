"""The map between the user's units and a fit's."""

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

_SMALLEST_SCALE = 1e-150  # The square of a smaller one underflows.
# Up to this many scales from zero, centring after a product loses at most three digits.
_NEAR_ORIGIN = 1e3
_FLOAT32_RANGE = 1e15


@dataclass(frozen=True)
class Design:
    center: Array
    scale: Array
    intercept: bool
    origin: Design | None = field(default=None, repr=False)  # on the host, if this is not

    @property
    def width(self) -> int:
        return self.scale.shape[0] + self.intercept

    def to(self, device: Device) -> Design:
        if device == device_of(self.scale):
            return self
        host = self.origin or self
        if device == HOST:
            return host
        return Design(device.move(host.center), device.move(host.scale), self.intercept, host)

    @cached_property
    def fits_float32(self) -> bool:
        scale = self.to(HOST).scale
        return bool(((scale < _FLOAT32_RANGE) & (scale > 1 / _FLOAT32_RANGE)).all())

    @cached_property
    def _largest_offset(self) -> float:
        """In scales."""
        host = self.to(HOST)
        return float((abs(host.center) / host.scale).max())

    def rows(self, X: Array, dtype: str = "float64") -> Array:
        """An array, or for sparse X `SparseRows`."""
        if is_sparse(X):
            features = self.features(X, dtype)
            return with_constant(features, 1.0) if self.intercept else features
        return scaled_columns(X, self.center, self.scale, ones=self.intercept, dtype=dtype)

    def features(self, X: Array, dtype: str = "float64") -> Array:
        """As `rows`, without the intercept's column."""
        if not is_sparse(X):
            return scaled_columns(X, self.center, self.scale, ones=False, dtype=dtype)
        device = device_of(self.scale)
        X, center = device.move(X), self.center
        if not device.is_host and self._largest_offset > FAR_OFFSET:
            host = self.to(HOST)  # It knows the far columns without a read.
            shift = host.center * (abs(host.center) > FAR_OFFSET * host.scale)
            X, center = X.less(shift), center - device.move(shift)
        return SparseRows.scaled(X, center, self.scale, dtype)

    def _unscaled(self, X: Array) -> Array | None:
        """X ready for a product that scales afterwards, if that is accurate and saves a copy."""
        if not self._largest_offset < _NEAR_ORIGIN or device_of(X) != device_of(self.scale):
            return None
        return X if is_sparse(X) else as_float(X)

    def outputs(self, X: Array, weights: Array) -> Array:
        """``rows(X) @ weights.T`` for weights ``(outputs, width)``."""
        unscaled = self._unscaled(X)
        if unscaled is None:
            return self.rows(X) @ weights.T
        slopes = weights[:, : self.scale.shape[0]] / self.scale
        offset = weights[:, -1] - slopes @ self.center if self.intercept else 0.0
        return unscaled @ slopes.T + offset

    def gradient(self, X: Array, row_gradient: Array) -> Array:
        """``row_gradient.T @ rows(X)``."""
        unscaled = self._unscaled(X)
        if unscaled is None:
            return times_rows(row_gradient.T, self.rows(X))
        xp = namespace(row_gradient)
        total = xp.sum(row_gradient, axis=0)[:, None]
        slopes = times_sparse(row_gradient.T, X) if is_sparse(X) else row_gradient.T @ unscaled
        slopes = (slopes - total * self.center) / self.scale
        return xp.concat([slopes, total], axis=1) if self.intercept else slopes

    def to_user_units(self) -> Array:
        """The sparse matrix that turns one output's weights into slopes and an intercept."""
        last_row = np.append(-self.center / self.scale, 1.0) if self.intercept else None
        return arrow(1 / self.scale, last_row, self.width)


def arrow(diagonal: Array, last_row: Array | None, width: int) -> Array:
    """A sparse matrix: a row for each entry of the `diagonal`, and perhaps a dense one below."""
    values, starts = diagonal, np.arange(diagonal.size + 1)
    columns = starts[:-1]
    if last_row is not None:
        values, columns = np.append(values, last_row), np.append(columns, np.arange(width))
        starts = np.append(starts, values.size)
    return sparse.csr_array((values, columns, starts), (starts.size - 1, width))


@dataclass(frozen=True)
class Scaling:
    """`target` is None unless the link is the identity."""

    columns: ColumnStatistics
    target: ColumnStatistics | None
    intercept: bool

    @cached_property
    def design(self) -> Design:
        center = self.columns.mean if self.intercept else np.zeros_like(self.columns.mean)
        return Design(center, self.columns.scale, self.intercept)

    @cached_property
    def target_center(self) -> float:
        return float(self.target.mean[0]) if self.target and self.intercept else 0.0

    @cached_property
    def target_scale(self) -> float:
        """The target's sd. A constant target has only its size to go by, or 1 if that is zero."""
        if self.target is None:
            return 1.0
        std, size = math.sqrt(self.target.variance[0]), abs(float(self.target.mean[0]))
        if std > 2 * math.ulp(size):
            return std
        return size if size > _SMALLEST_SCALE else 1.0

    @cached_property
    def target_mean_square(self) -> float:
        """Of the scaled target: 1, unless it is not centred."""
        offset = float(self.target.mean[0]) - self.target_center if self.target else 0.0
        return 1 + (offset / self.target_scale) ** 2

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
        """Each output's factor and shift into the user's units.

        Only the first can be in the units of y. Any other is a logit, or the log of a scale.
        """
        scale, center = np.ones(n_outputs), np.full(n_outputs, math.log(self.target_scale))
        scale[0], center[0] = self.target_scale, self.target_center
        return scale, center

    def merged(self, other: Scaling, share: float, *, forgets: bool) -> Scaling:
        """As `ColumnStatistics.merged`."""
        target = (
            self.target
            and other.target
            and self.target.merged(other.target, share, forgets=forgets)
        )
        return Scaling(
            self.columns.merged(other.columns, share, forgets=forgets), target, self.intercept
        )


def scaling_of(rows: Rows, link: str, intercept: bool) -> Scaling:
    target = column_statistics(replace(rows, X=rows.y[:, None])) if link == "identity" else None
    return Scaling(column_statistics(rows), target, intercept)


def scaled_target(rows: Source, scaling: Scaling) -> Source:
    """Return the rows with y centred and scaled, if the link is the identity."""
    if scaling.target is None:
        return rows
    center, scale = scaling.target_center, scaling.target_scale
    return rows.altered(lambda some: replace(some, y=(some.y - center) / scale))
