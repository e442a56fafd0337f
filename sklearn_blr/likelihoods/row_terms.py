"""Each row's loss, with its derivatives in the model's outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from sklearn_blr.backend import Array, namespace


class RowTerms(NamedTuple):
    """Each row's loss (n,), and the loss's gradient (n, outputs) and curvature in the outputs.

    The curvature has the shape (n, outputs, outputs) if the model `is_joint`. Otherwise it is the
    diagonal, of shape (n, outputs). If the diagonal leaves out interactions between the outputs,
    `coupling` holds what `ObservationModel.product` needs to restore them.
    """

    loss: Array
    gradient: Array
    curvature: Array
    coupling: Array | None = None


def one_output(loss: Array, gradient: Array, curvature: Array) -> RowTerms:
    """Return the terms of a model with one output, from three arrays of shape (n,)."""
    return RowTerms(loss, gradient[:, None], curvature[:, None])


def by_kind(kinds: Iterable[tuple[Array, Callable[..., RowTerms]]], *columns: Array) -> RowTerms:
    """Return the terms of rows of several kinds, given each kind's mask (n,) and its function.

    A function takes its own rows of the `columns`. Every row must be of exactly one kind.
    """
    xp, positions, parts = namespace(columns[0]), [], []
    for mask, function in kinds:
        (rows,) = xp.nonzero(mask)
        if rows.shape[0] == mask.shape[0]:
            return function(*columns)
        if rows.shape[0]:
            positions.append(rows)
            parts.append(function(*(xp.take(column, rows, axis=0) for column in columns))[:3])
    order = xp.argsort(xp.concat(positions))
    return RowTerms(*(xp.take(xp.concat(own), order, axis=0) for own in zip(*parts, strict=True)))
