"""Check X, y and the sample weights.

scikit-learn checks input on the host. Device arrays bypass scikit-learn, which accepts them only
under a global setting. NaN and infinity in X are found by the first pass that reads X, which saves
a separate pass.
"""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import assert_all_finite, check_array, column_or_1d
from sklearn.utils.validation import validate_data

from sklearn_blr.backend import (
    HOST,
    Array,
    device_of,
    is_device_array,
    is_sparse,
    namespace,
    to_host,
)
from sklearn_blr.backend.arrays import is_cupy_sparse
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.checks import real_target
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.data.dask import column_in_memory, is_dask
from sklearn_blr.data.frames import check_column_types
from sklearn_blr.data.table import Table
from sklearn_blr.estimators.validation.reserved import feature_names

# The largest magnitude accepted in X or y. A sum of the squares of larger values may overflow.
_LARGEST_VALUE = 1e150


def check_features(estimator: BaseEstimator, X: Any, *, reset: bool) -> Array:
    """Return X as a 2-D array of real numbers, or as a CSR matrix. Its values are not checked.

    A dense array of real numbers keeps its dtype and is not copied. With `reset`, the estimator
    records the number and names of the columns. Otherwise they are compared with those recorded,
    and any terms and categories are encoded.
    """
    _refuse_dask(X)
    encoding = None if reset else estimator._encoding
    if encoding is not None and not encoding.is_identity:
        check_columns(estimator, X, reset=False)
        device = device_of(X) if is_device_array(X) or is_cupy_sparse(X) else HOST
        with device.active(), np.errstate(all="ignore"):
            return device.move(encoding.transform(Table.of(X)))
    if is_device_array(X):
        real = namespace(X).isdtype(X.dtype, ("bool", "integral", "real floating"))
        if X.ndim != 2 or 0 in X.shape or not real:
            raise ValueError(
                "X must be a 2-D array of real numbers with at least one row and one column; "
                f"got shape {X.shape} and dtype {X.dtype}."
            )
    elif is_cupy_sparse(X):
        with (device := device_of(X)).active():
            return device.move(_converted(estimator, X.get(), reset=reset))
    elif not (type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim == 2 and X.size):
        return _converted(estimator, X, reset=reset)
    # Skip `validate_data` where there are no names to check. It takes as long as predicting a row.
    unnamed = not (reset or hasattr(estimator, "feature_names_in_"))
    if unnamed and X.shape[1] == estimator.n_features_in_:
        return X
    return validate_data(estimator, X, reset=reset, skip_check_array=True)


def _refuse_dask(X: Any) -> None:
    if is_dask(X):
        raise TypeError(
            "X is a Dask collection, which only fit, the predictions and the scores take. Use fit, "
            "give one partition at a time, or call X.compute() if it fits in memory."
        )


def check_columns(estimator: BaseEstimator, X: Any, *, reset: bool) -> None:
    """Record or compare the number and names of the columns, without converting X."""
    _refuse_dask(X)
    shape = X.shape if hasattr(X, "shape") else Table.of(X).shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"X must be a table with at least one row and one column; got the shape {shape}. "
            "Reshape your data, and keep a single row or column as a frame."
        )
    validate_data(estimator, X, reset=reset, skip_check_array=True)


def _converted(estimator: BaseEstimator, X: Any, *, reset: bool) -> Array:
    """Convert a frame, list, sparse matrix or other host input with scikit-learn's validation."""
    check_column_types(X)
    array = validate_data(estimator, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
    if sparse.issparse(array):
        array = _canonical(array)
    return array if array.dtype.kind in "biuf" else array.astype(np.float64)


def _canonical(X: Any) -> Any:
    """Return X as CSR with sorted indices and no duplicates. The user's matrix is not changed."""
    X = sparse.csr_array(X)
    if not X.has_canonical_format:
        X = X.astype(np.result_type(X.dtype, np.float32), copy=True)
        X.sum_duplicates()
    return X


def refuse_values(estimator: BaseEstimator, X: Array) -> NoReturn:
    """Raise an error that names a column of X with NaN, infinity or a value that is too large.

    Call this once a result computed from X has turned out not to be finite.
    """
    largest = np.zeros(X.shape[1])
    with np.errstate(invalid="ignore"):
        if is_sparse(X):
            X = to_host(X)
            np.maximum.at(largest, X.indices, np.abs(X.data.astype(np.float64)))
        else:
            for rows in row_blocks(X.shape[0], 8 * X.shape[1], HOST):
                block = to_host(X[rows, :]).astype(np.float64)
                largest = np.maximum(largest, np.abs(block).max(axis=0))
    index = int(np.argmax(largest))  # The first NaN, if there is one.
    column = _column_name(estimator, index)
    if np.isnan(largest[index]):
        raise ValueError(
            f"Input X contains NaN in {column}. Impute missing values, for example with a "
            "SimpleImputer, or drop their rows."
        )
    if np.isinf(largest[index]):
        raise ValueError(f"Input X contains infinity in {column}. Clip it or drop its rows.")
    raise ValueError(
        f"Input X contains a value too large to square ({largest[index]:.3g}) in {column}. "
        "Rescale the column."
    )


def refuse_tiny_columns(estimator: BaseEstimator, columns: ColumnStatistics) -> None:
    """Raise if a column would seem constant because its tiny variance underflows."""
    (tiny,) = np.nonzero((columns.variance < _LARGEST_VALUE**-2) & np.isnan(columns.low))
    if tiny.size:
        index = tiny[0]
        if estimator._encoding is None:
            index = feature_names(estimator, range(estimator.n_features_in_))[index]
        raise ValueError(
            f"Input X varies too little to square in {_column_name(estimator, index)}. "
            "Rescale the column."
        )


def _column_name(estimator: BaseEstimator, index: int) -> str:
    """Return how to refer to the column of X that a column of `check_features` comes from."""
    if (encoding := estimator._encoding) is not None:
        index = int(np.append(encoding.sources, encoding.passed)[index])
    names = getattr(estimator, "feature_names_in_", None)
    return f"column {int(index) if names is None else names[index]!r}"


def check_target(estimator: Any, y: Any, n_rows: int) -> Array:
    """Return y as a host array with a row for each of X. Its values are not checked.

    It has one column, unless it is censored or the estimator has several targets.
    """
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    # Left to scikit-learn, nullable integers and booleans would become floats.
    y = y if sparse.issparse(y) else column_in_memory("y", y)
    if getattr(estimator, "_takes_bounds", False):
        if y.shape[1:] != (2,):
            raise ValueError(
                "With a Censored likelihood, y has two columns: the lower and the upper bound. "
                "They are equal where y was seen, and infinite where open. "
                f"Got the shape {y.shape}."
            )
    elif not (isinstance(y, np.ndarray) and y.ndim == 1 and y.dtype.kind in "biufU"):
        y = y if "_targets" in vars(estimator) else column_or_1d(y, warn=True)
    if y.shape[0] != n_rows:
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {n_rows} rows against {y.shape[0]}."
        )
    return y


def check_real_target(y: Array) -> Array:
    """Return a regression target as float64. Raise unless its values are finite numbers."""
    y = real_target(y)
    if not np.abs(y).max() <= _LARGEST_VALUE:
        assert_all_finite(y, input_name="y")
        raise ValueError(f"y contains a value too large to square ({np.abs(y).max():.3g}).")
    return y


def check_values(estimator: BaseEstimator, X: Array) -> None:
    """Raise if X holds NaN, infinity or a value that is too large to square.

    Use this for rows that no pass is about to read.
    """
    values = X.data if is_sparse(X) else X
    xp = namespace(values)
    if not (values.size and xp.isdtype(values.dtype, "real floating")):
        return
    with device_of(X).active():
        low, high = float(xp.min(values)), float(xp.max(values))
    if not -_LARGEST_VALUE < low <= high < _LARGEST_VALUE:
        refuse_values(estimator, X)


def check_weights(sample_weight: Any, n_rows: int, *, may_be_zero: bool = False) -> Array | None:
    """Return the sample weights as a float64 host array of shape (n_rows,), or None.

    `may_be_zero` accepts weights that are all zero, as one batch or partition may have.
    """
    if sample_weight is None:
        return None
    weight = np.full(n_rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weight = column_in_memory("sample_weight", weight)
    if weight.dtype.kind in "mM":
        raise ValueError(
            f"sample_weight has dtype {weight.dtype}. A weight counts copies of a row: convert "
            "dates and times to numbers."
        )
    weight = check_array(weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weight.shape != (n_rows,):
        raise ValueError(
            f"sample_weight must hold one number for each of the {n_rows} rows; "
            f"got shape {weight.shape}."
        )
    if weight.min() < 0:
        raise ValueError(
            f"sample_weight is negative in row {int(weight.argmin())}. A weight counts copies of "
            "a row; use 0 to leave one out."
        )
    if not (may_be_zero or weight.any()):
        raise ValueError("sample_weight is zero for every row. At least one must be positive.")
    return weight


def result_dtype(X: Array) -> str:
    """Return the name of the dtype for predictions: float32 if X is float32, otherwise float64."""
    return "float32" if X.dtype == device_of(X).xp.float32 else "float64"
