"""The coordinates of a fit: centred and scaled columns, then the intercept's column of ones.

X itself is never copied or changed. Blocks of its rows are mapped as they are needed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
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
