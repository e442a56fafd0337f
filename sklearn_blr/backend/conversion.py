"""Conversions between a user's values and arrays that lose nothing in silence."""

from __future__ import annotations

from typing import Any

import numpy as np

from sklearn_blr.backend.arrays import Array, to_host

# Rounding by this share of a standard deviation changes an interval's coverage by under 0.1%.
_HARMLESS_ROUNDING = 0.05
# Far enough inside float32's range (1e-38 to 3e38) to leave room for tails and unusual rows.
_FLOAT32_REACH = 1e30


def suits_float32(size: float, std: float) -> bool:
    """Return whether float32 can hold values of this `size` that are known to within `std`."""
    rounding = size * float(np.finfo(np.float32).eps) / 2
    return rounding <= _HARMLESS_ROUNDING * std and 1 / _FLOAT32_REACH < size < _FLOAT32_REACH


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
