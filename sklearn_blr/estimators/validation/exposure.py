"""Read the exposure column of X. Exposure multiplies the expected y, and is not a feature."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, as_float, device_of, is_sparse, namespace, to_host
from sklearn_blr.data.source import take_columns


def exposure_index(estimator: Any, link: str) -> int | None:
    """Return the position of `exposure_col` among the columns of X, or None if it is not set."""
    column = estimator.exposure_col
    count = estimator.n_features_in_
    if column is None:
        return None
    if link != "log":
        raise ValueError(
            "exposure_col needs a likelihood with a log link: 'poisson', 'negative_binomial' or "
            "'gamma'. Otherwise use sample_weight."
        )
    if count < 2:
        raise ValueError("X holds only exposure_col. Add a feature, if only a constant one.")
    if (
        isinstance(column, Integral)
        and not isinstance(column, bool)
        and -count <= int(column) < count
    ):
        return int(column) % count
    names = list(getattr(estimator, "feature_names_in_", ()))
    if isinstance(column, str) and column in names:
        return names.index(column)
    if not isinstance(column, str):
        raise ValueError(
            f"exposure_col must be the name or the index of one of X's {count} columns; "
            f"got {column!r}."
        )
    if not names:
        raise ValueError(
            f"exposure_col={column!r} is a name, but X has no column names. Give its index, or in "
            "a Pipeline call set_output(transform='pandas')."
        )
    similar = [name for name in names if name.endswith(column)]
    raise ValueError(
        f"exposure_col={column!r} is not a column of X. "
        + (f"Is it {similar[0]!r}?" if similar else f"The first are {names[:10]}.")
    )


def split_exposure(estimator: Any, X: Array) -> tuple[Array, Array | None]:
    """Return X without its exposure column, and the log exposure (n,) or None."""
    if (index := estimator._exposure_index) is None:
        return X, None
    with device_of(X).active():  # The fit may run on another device.
        log_exposure = _log_exposure(estimator, take_columns(X, np.array([index])))
        return take_columns(X, np.delete(np.arange(X.shape[1]), index)), log_exposure


def _log_exposure(estimator: Any, column: Array) -> Array:
    """Return the logarithm of an exposure column (n, 1), which must be positive and finite."""
    exposure = as_float(column.toarray() if is_sparse(column) else column)[:, 0]
    xp = namespace(exposure)
    if not bool(xp.all(is_valid := (exposure > 0) & xp.isfinite(exposure))):
        row = int(np.argmin(to_host(is_valid)))
        raise ValueError(
            f"The exposure in exposure_col={estimator.exposure_col!r} must be positive and finite, "
            f"but row {row} has {float(exposure[row]):g}. It must be unscaled, so let it "
            "bypass any scaler, and drop rows without exposure."
        )
    return xp.log(exposure)


def feature_names(estimator: Any, names: Any) -> list[Any]:
    """Return `names`, which has one item for each column of X, without the exposure column's."""
    return [name for index, name in enumerate(names) if index != estimator._exposure_index]
