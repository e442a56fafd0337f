"""Check one value that a user gave, and convert it to a plain Python or NumPy type.

Each check raises a ValueError that names the parameter. A check that accepts "auto" returns None
for it. An `otherwise` argument names the other accepted values in the message.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone

from sklearn_blr.backend.arrays import Array, to_host

# How far from 1 probabilities may sum. This admits values that were rounded to float32.
_SUM_TOLERANCE = 1e-6
# The types of dates, times and durations. Those of pandas are subclasses of Python's.
TEMPORAL_TYPES = (np.datetime64, np.timedelta64, datetime.date, datetime.time, datetime.timedelta)


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def verbosity(value: object) -> bool:
    """Return `verbose` as a bool. Integers are accepted, as in scikit-learn."""
    if not isinstance(value, Integral | np.bool_):
        raise ValueError(f"verbose must be True or False; got {value!r}.")
    return bool(value)


def is_number(value: object) -> bool:
    """Return whether `value` is a real number. Booleans do not count."""
    return isinstance(value, Real) and not isinstance(value, bool)


def positive(name: str, value: Any, otherwise: str = "") -> float:
    """Return `value` as a float, which must be positive and finite."""
    if not (is_number(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be {otherwise}a positive, finite number; got {value!r}.")
    return float(value)


def auto_or_positive(name: str, value: Any) -> float | None:
    return None if is_auto(value) else positive(name, value, "'auto' or ")


def tolerance(value: Any, name: str = "tol") -> float | None:
    """Return a tolerance, which may be 0, or None for "auto"."""
    if is_number(value) and value == 0:
        return 0.0
    return None if is_auto(value) else positive(name, value, "'auto', 0 or ")


def auto_or_count(name: str, value: Any) -> int | None:
    return None if is_auto(value) else count(name, value, "'auto' or ")


def is_count(value: Any) -> bool:
    return is_number(value) and isinstance(value, Integral) and int(value) >= 1


def count(name: str, value: Any, otherwise: str = "", least: int = 1) -> int:
    """Return `value` as an int, which must be at least `least`."""
    if not (is_count(value) and value >= least):
        wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise ValueError(f"{name} must be {otherwise}{wanted}; got {value!r}.")
    return int(value)


def one_of(choices: Collection[str], name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}; got {value!r}.")
    return value


def share(name: str, value: Any, otherwise: str = "") -> float:
    """Return `value` as a float, which must be a fraction in [0, 1)."""
    if not (is_number(value) and 0 <= value < 1):
        raise ValueError(f"{name} must be {otherwise}at least 0 and below 1; got {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def numbers(name: str, value: Any, shape: tuple[int, ...], hint: str = "") -> Array:
    """Return a float64 copy of `value`, which must be finite and have this `shape`."""
    try:
        array = np.array(as_numpy(name, value), dtype=np.float64)
    except (TypeError, ValueError):
        array = np.array(math.nan)
    if array.shape != shape or not np.isfinite(array).all():
        description = f"shape {array.shape}" if np.isfinite(array).all() else repr(value)
        raise ValueError(
            f"{name} must be finite numbers of shape {shape}{hint}; got {description}."
        )
    return array


def probabilities(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Return a float64 copy of `value`, which must be probabilities along its last axis."""
    array = numbers(name, value, shape)
    if array.min() < 0 or np.abs(array.sum(axis=-1) - 1).max() > _SUM_TOLERANCE:
        raise ValueError(f"{name} must hold probabilities that sum to 1 along its last axis.")
    return array


def component(
    name: str, value: object, classes: Mapping[str, type[BaseEstimator]], role: str = ""
) -> Any:
    """Return a new likelihood, prior or solver object, given such an object or its name.

    `classes` maps each accepted name to its class. An error refers to the value by its `role`.
    """
    if isinstance(value, str) and value in classes:
        return classes[value]()
    if isinstance(value, tuple(classes.values())):
        return clone(value)
    class_names = dict.fromkeys(cls.__name__ for cls in classes.values())
    raise ValueError(
        f"{role or name} must be {' or '.join(map(repr, classes))}, or a "
        f"{' or '.join(class_names)} object from sklearn_blr.{name}s; got {value!r}."
    )


def refuse_masked(name: str, values: Any) -> None:
    """Raise if `values` has masked entries. A conversion would read the numbers under the mask."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        row = int(np.argwhere(np.atleast_1d(values.mask))[0, 0])
        raise ValueError(
            f"{name} has masked entries, the first in row {row}. Drop those rows, or replace the "
            f"entries, for example with {name}.filled(value)."
        )


def refuse_dates(name: str, values: Array) -> None:
    """Raise if a NumPy array holds dates or durations. A cast would count them in some unit."""
    types = set(map(type, values.flat)) if values.dtype.hasobject else {values.dtype.type}
    if any(issubclass(each, TEMPORAL_TYPES) for each in types):
        raise ValueError(f"{name} has dtype {values.dtype}. Convert dates and times to numbers.")


def real_target(y: Array) -> Array:
    """Return a NumPy array of a regression's targets as float64. NaN and infinity are kept."""
    refuse_dates("y", y)
    if y.dtype.kind == "c":
        raise ValueError("Complex data not supported: y must hold real numbers.")
    try:
        return y.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"y must hold numbers and no missing values; for labels use BLRClassifier. ({error})"
        ) from error


def distinct_labels(y: Array) -> Array:
    """Return the sorted distinct labels in a NumPy array. Raise if they cannot be sorted."""
    try:
        return np.unique(y)
    except TypeError as error:
        raise ValueError(
            "y has missing labels, or mixes text with numbers. Drop those rows, or give every "
            "label the same type."
        ) from error


def as_numpy(name: str, values: Any) -> Array:
    """Return `values` as a NumPy array on the host, refusing masked entries.

    A list that mixes text with other values becomes an array of objects. NumPy would turn those
    values into text, so that a missing label would become the class "nan".
    """
    refuse_masked(name, values)
    array = np.asarray(to_host(values))
    if array.dtype.kind in "US" and isinstance(values, list | tuple):
        objects = np.array(values, dtype=object)
        if not all(isinstance(value, str | bytes) for value in objects.flat):
            return objects
    return array
