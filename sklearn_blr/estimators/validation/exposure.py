"""Read the exposure column of X. Exposure multiplies the expected y, and is not a feature."""

from __future__ import annotations

from typing import Any

import numpy as np

from sklearn_blr.backend import Array, as_float, device_of, is_sparse, namespace, to_host
from sklearn_blr.data.source import take_columns
from sklearn_blr.terms.resolution import column_position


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
    names = getattr(estimator, "feature_names_in_", None)
    return column_position("exposure_col", column, names, count)


def reserved_columns(estimator: Any) -> dict[int, str]:
    """Return the position of each column of X that is no feature, with the parameter naming it."""
    index = estimator._exposure_index
    return {} if index is None else {index: "exposure_col"}


def split_exposure(estimator: Any, X: Array) -> tuple[Array, Array | None]:
    """Return X without its exposure column, and the log exposure (n,) or None."""
    if (index := estimator._exposure_index) is None:
        return X, None
    if estimator._encoding is not None:
        index = estimator._encoding.width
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
