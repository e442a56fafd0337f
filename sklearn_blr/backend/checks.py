"""Check one parameter's value. What is "auto" comes back as None."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone

from sklearn_blr.backend.arrays import Array, to_host


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def verbosity(value: object) -> bool:
    if not isinstance(value, Integral | np.bool_):
        raise ValueError(f"verbose must be True or False; got {value!r}.")
    return bool(value)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def positive(name: str, value: Any, otherwise: str = "") -> float:
    if not (is_number(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be {otherwise}a positive, finite number; got {value!r}.")
    return float(value)


def auto_or_positive(name: str, value: Any) -> float | None:
    return None if is_auto(value) else positive(name, value, "'auto' or ")


def tolerance(value: Any, name: str = "tol") -> float | None:
    if is_number(value) and value == 0:
        return 0.0
    return None if is_auto(value) else positive(name, value, "'auto', 0 or ")


def auto_or_count(name: str, value: Any) -> int | None:
    return None if is_auto(value) else count(name, value, "'auto' or ")


def is_count(value: Any) -> bool:
    return is_number(value) and isinstance(value, Integral) and int(value) >= 1


def count(name: str, value: Any, otherwise: str = "", least: int = 1) -> int:
    if not (is_count(value) and value >= least):
        wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise ValueError(f"{name} must be {otherwise}{wanted}; got {value!r}.")
    return int(value)


def one_of(choices: Collection[str], name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}; got {value!r}.")
    return value


def share(name: str, value: Any, otherwise: str = "") -> float:
    if not (is_number(value) and 0 <= value < 1):
        raise ValueError(f"{name} must be {otherwise}at least 0 and below 1; got {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def numbers(name: str, value: Any, shape: tuple[int, ...], hint: str = "") -> Array:
    """A copy, in float64."""
    try:
        array = np.array(as_numpy(name, value), dtype=np.float64)
    except (TypeError, ValueError):
        array = np.array(math.nan)
    if array.shape != shape or not np.isfinite(array).all():
        found = f"shape {array.shape}" if np.isfinite(array).all() else repr(value)
        raise ValueError(f"{name} must be finite numbers of shape {shape}{hint}; got {found}.")
    return array


def probabilities(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    array = numbers(name, value, shape)
    if array.min() < 0 or np.abs(array.sum(axis=-1) - 1).max() > 1e-6:
        raise ValueError(f"{name} must hold probabilities that sum to 1 along its last axis.")
    return array


def component(name: str, value: object, kinds: Mapping[str, type[BaseEstimator]]) -> Any:
    """A fresh likelihood, prior or solver object, from one of those or from its name."""
    if isinstance(value, str) and value in kinds:
        return kinds[value]()
    if isinstance(value, tuple(kinds.values())):
        return clone(value)
    classes = dict.fromkeys(kind.__name__ for kind in kinds.values())
    raise ValueError(
        f"{name} must be {' or '.join(map(repr, kinds))}, or a {' or '.join(classes)} object from "
        f"sklearn_blr.{name}s; got {value!r}."
    )


def refuse_masked(name: str, values: Any) -> None:
    """Raise if `values` has masked entries. A conversion would read the numbers under the mask."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        row = int(np.argwhere(np.atleast_1d(values.mask))[0, 0])
        raise ValueError(
            f"{name} has masked entries, the first in row {row}. Drop those rows, or replace the "
            f"entries, for example with {name}.filled(value)."
        )


def as_numpy(name: str, values: Any) -> Array:
    """Return `values` as a NumPy array on the host, refusing masked entries.

    A list that mixes text with other values becomes an array of objects. NumPy would turn those
    values into text, so that a missing label would become the class "nan".
    """
    refuse_masked(name, values)
    array = np.asarray(to_host(values))
    if array.dtype.kind == "U" and isinstance(values, list | tuple):
        objects = np.array(values, dtype=object)
        if not all(isinstance(value, str) for value in objects.flat):
            return objects
    return array
