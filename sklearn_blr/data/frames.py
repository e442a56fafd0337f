"""Recognise frames, and refuse columns that are not numbers before a conversion disguises them.

Converted, a date becomes a count of days or of microseconds depending on its type, and the
categories 10, 20 and 30 become a quantity.
"""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Complex, Number, Real
from types import NoneType
from typing import Any, NoReturn

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from sklearn_blr.backend.checks import TEMPORAL_TYPES, refuse_masked

_ENCODE = "Encode it, for example with a OneHotEncoder in a ColumnTransformer, or drop it."
_CATEGORY_TYPES = (nw.String, nw.Categorical, nw.Enum, nw.Object)
_CONVERT = "Convert dates and times to numbers, such as days since a fixed date."


def is_frame(X: Any) -> bool:
    return nw.dependencies.is_into_dataframe(X)


def column_names(X: Any) -> list[Any] | None:
    return nw.from_native(X, eager_only=True).columns if is_frame(X) else None


def with_column(X: Any, position: int, values: Any) -> Any:
    """Return a copy of a table on the host, with one value or an array (n,) in one column."""
    if is_frame(X):
        frame = nw.from_native(X, eager_only=True)
        values = values if isinstance(values, np.ndarray) else [values] * len(frame)
        column = nw.new_series(frame.columns[position], values, backend=frame.implementation)
        return frame.with_columns(column).to_native()
    if sparse.issparse(X):
        X = sparse.csc_array(X, dtype=np.float64)
        column = sparse.csc_array(np.broadcast_to(values, X.shape[:1])[:, None], dtype=np.float64)
        return sparse.hstack([X[:, :position], column, X[:, position + 1 :]], format="csr")
    is_numeric = np.asarray(X).dtype.kind in "biuf" and not isinstance(values, str)
    changed = np.array(X, dtype=np.float64 if is_numeric else object)
    changed[:, position] = values
    return changed


def may_hold_categories(X: Any) -> bool:
    """Return whether X is a frame with a column whose type allows text or categories."""
    if not is_frame(X):
        return False
    frame = nw.from_native(X, eager_only=True)
    return any(
        frame.get_column(name).null_count() if dtype == nw.Boolean else dtype in _CATEGORY_TYPES
        for name, dtype in frame.schema.items()
        if not dtype.is_numeric()
    )


def check_column_types(X: Any) -> None:
    """Raise unless every column of a frame, list or array on the host is numeric or boolean."""
    if is_frame(X):
        _check_frame(nw.from_native(X, eager_only=True))
    elif not sparse.issparse(X):
        _check_array(X)


def _check_frame(frame: nw.DataFrame[Any]) -> None:
    """Raise for the first column of a data frame that is not numeric or boolean."""
    for name, dtype in frame.schema.items():
        if dtype.is_numeric() or dtype == nw.Boolean:
            continue
        if dtype.is_temporal():
            _refuse(name, type(dtype).__name__, _CONVERT)
        if dtype not in (nw.Object, nw.Unknown):
            _refuse(name, type(dtype).__name__, _ENCODE)
        # The schema says nothing of Python objects or of pandas' sparse columns, so read them.
        values = frame.get_column(name).drop_nulls().to_numpy()
        if values.dtype.kind not in "biuf" and (value_type := _first_other_type(values)):
            _refuse(name, value_type.__name__, _ENCODE)


def _check_array(X: Any) -> None:
    """Raise for masked entries, dates or durations, and for objects that are not numbers."""
    refuse_masked("X", X)
    for row in X if isinstance(X, list | tuple) else ():
        refuse_masked("X", row)
    array = np.asarray(X)
    if array.dtype.kind in "mM":
        raise ValueError(f"X has dtype {array.dtype}. {_CONVERT}")
    # scikit-learn refuses an array of text, but parses text that it finds among objects.
    for index, column in enumerate(array.T if array.dtype.hasobject and array.ndim == 2 else ()):
        for value_type in set(map(type, column)):
            if issubclass(value_type, TEMPORAL_TYPES):
                _refuse(index, value_type.__name__, _CONVERT)
            if issubclass(value_type, str | bytes):
                _refuse(index, value_type.__name__, _ENCODE)
            # None becomes NaN, which is refused later. The type and the wording of this error are
            # those that scikit-learn's estimator checks require.
            if value_type is not NoneType and not hasattr(value_type, "__float__"):
                raise TypeError(
                    f"Column {index} of X is not numeric: it holds {value_type.__name__} values, "
                    "and float()'s argument must be a string or a real number. Convert the column "
                    "to numbers, or drop it."
                )


def _first_other_type(values: Iterable[Any]) -> type | None:
    """Return the first type among `values` that is not that of a real number or a boolean."""
    for value_type in dict.fromkeys(map(type, values)):
        is_complex = issubclass(value_type, Complex) and not issubclass(value_type, Real)
        # NumPy counts its durations as integers.
        if (
            is_complex
            or value_type is np.timedelta64
            or not issubclass(value_type, Number | np.bool_)
        ):
            return value_type
    return None


def _refuse(column: Any, type_name: str, advice: str) -> NoReturn:
    raise ValueError(
        f"Column {column!r} of X is not numeric: it holds {type_name} values. {advice}"
    )
