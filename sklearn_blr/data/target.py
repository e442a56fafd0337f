"""The forms that y takes in a fit. Its first column, or only one, is always a finite value.

- Shape (n,): the values alone.
- Shape (n, 2): the values and the rows' *sizes*, which are numbers of trials or precisions.
- Shape (n, 3): a typical value of a censored y, and its lower and upper bound.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, Device, namespace

_LISTED_ROWS = 5


def values_of(y: Array) -> Array:
    return y if y.ndim == 1 else y[:, 0]


def as_given(y: Array) -> Array:
    """Return y as users give it: the values, or the two bounds."""
    return y[:, 1:] if y.shape[1:] == (3,) else values_of(y)


def has_sizes(y: Array) -> bool:
    return y.shape[1:] == (2,)


def values_and_sizes(y: Array) -> tuple[Array, Array]:
    """Return the values (n,), and the sizes (n,) or the number 1."""
    return values_of(y), y[:, 1] if has_sizes(y) else 1.0


def shifted_values(y: Array, shift: Array) -> Array:
    """Return y with a `shift` (n,) added to its values and to any bounds, but not to any sizes."""
    if has_sizes(y):
        return namespace(y).stack([y[:, 0] + shift, y[:, 1]], axis=1)
    return y + (shift if y.ndim == 1 else shift[:, None])


def listed_rows(is_bad: Array) -> str:
    """Return the first few rows that a host mask marks, for a message."""
    rows = np.flatnonzero(is_bad)
    more = f" and {rows.size - _LISTED_ROWS:,} more" if rows.size > _LISTED_ROWS else ""
    return f"row{'s' * (rows.size > 1)} {', '.join(map(str, rows[:_LISTED_ROWS]))}{more}"


def check_bounds(y: Array) -> None:
    """Raise unless each row of y, (n, 2) on the host, is a lower and an upper bound."""
    if (is_missing := np.isnan(y).any(axis=1)).any():
        raise ValueError(
            f"y contains NaN in {listed_rows(is_missing)}. Write an open bound as numpy.inf or "
            "-numpy.inf."
        )
    if (is_empty := (y[:, 0] > y[:, 1]) | (y[:, 0] == np.inf) | (y[:, 1] == -np.inf)).any():
        raise ValueError(
            f"The lower bound is above the upper one, or is infinite, in {listed_rows(is_empty)} "
            "of y. Its columns are (lower, upper), and not (time, event): a time t that is "
            "censored has the bounds (t, numpy.inf), and one that was seen has (t, t)."
        )


def added_offset(outputs: Array, offset: Array | None) -> Array:
    """Return `outputs` (n, k, ...) plus an offset that is (n,), or (n, k) with several outputs."""
    if offset is None:
        return outputs
    return outputs + offset[(..., *[None] * (outputs.ndim - offset.ndim))]


class Known(NamedTuple):
    """What the reserved columns of X say about new rows. Either may be None."""

    offset: Array | None  # as `added_offset` takes it
    size: Array | None  # (n,)

    def to(self, device: Device) -> Known:
        return Known(*(None if each is None else device.move(each) for each in self))


NOTHING_KNOWN = Known(None, None)
