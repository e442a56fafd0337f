"""Checks on the arguments that every predictive distribution takes."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, to_host
from sklearn_blr.data.dask import column_in_memory


def check_levels(q: Any, name: str = "q") -> Array:
    """Return quantile levels as a scalar or 1-D host array. Each must be in [0, 1]."""
    try:
        levels = np.asarray(to_host(q), dtype=np.float64)
    except (TypeError, ValueError):
        levels = np.empty(0)
    if levels.ndim > 1 or not levels.size or not np.all((levels >= 0) & (levels <= 1)):
        raise ValueError(f"{name} must be a number or a 1-D array of numbers in [0, 1]; got {q!r}.")
    return levels


def central_levels(coverage: float) -> Array:
    """Return the two quantile levels that bound a central interval with this `coverage`."""
    if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
        raise ValueError(f"coverage must be a number between 0 and 1, like 0.9; got {coverage!r}.")
    return np.array([1 - float(coverage), 1 + float(coverage)]) / 2


def one_per_row(y: Any, n_rows: int) -> Array:
    """Return `y` as a host array (n_rows,), given a scalar or one value for each row."""
    values = column_in_memory("y", y)
    if values.shape not in ((), (n_rows,), (n_rows, 1)):
        raise ValueError(
            f"y must be a scalar or hold one value for each of the {n_rows} rows; "
            f"got shape {values.shape}."
        )
    return np.broadcast_to(values.reshape(-1), (n_rows,)).copy()
