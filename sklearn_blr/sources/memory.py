"""Rows held in the memory of the host or of one device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array, Place, place_of
from sklearn_blr.backend.blocks import row_blocks, share_blocks
from sklearn_blr.backend.sparse import row_slice, sparse_blocks

T = TypeVar("T")


class Batch(NamedTuple):
    """Consecutive rows. X has the user's dtype and may be sparse; the rest is float64."""

    X: Array
    y: Array
    weight: Array
    rows: slice
    offset: Array | None = None

    def shifted(self, outputs: Array) -> Array:
        """A model's outputs ``(n, 1)`` with the rows' offsets."""
        return outputs if self.offset is None else outputs + self.offset[:, None]


def _add(first: Any, second: Any) -> Any:
    return tuple(a + b for a, b in zip(first, second, strict=True))


@dataclass(frozen=True)
class Rows:
    """Without `weight` every row counts once. `offset` is a known part of each row's output."""

    X: Array
    y: Array
    weight: Array | None = None
    offset: Array | None = None

    @cached_property
    def place(self) -> Place:
        return place_of(self.y)

    @property
    def n_rows(self) -> int:
        return self.X.shape[0]

    @property
    def is_sparse(self) -> bool:
        """On a device, blocks of a sparse X arrive dense."""
        return sparse.issparse(self.X) and self.place.is_host

    @cached_property
    def total_weight(self) -> float:
        return float(self.n_rows if self.weight is None else self.place.xp.sum(self.weight))

    def batch(self, rows: slice) -> Batch:
        y = self.y[rows]
        weight = self.place.xp.ones_like(y) if self.weight is None else self.weight[rows]
        offset = None if self.offset is None else self.offset[rows]
        return Batch(row_slice(self.X, rows), y, weight, rows, offset)

    def blocks(self, row_bytes: int, min_rows: int = 1, n_sums: int | None = None) -> list[slice]:
        """`row_bytes` is the working memory that a dense row needs.

        Work that leaves sparse rows sparse gives `n_sums`, the size of what it makes of a block.
        """
        if n_sums is not None and self.is_sparse:
            return sparse_blocks(self.X, n_sums)
        return row_blocks(self.n_rows, row_bytes, self.place, min_rows)

    def reduce(
        self,
        function: Callable[[Batch], T],
        combine: Callable[[T, T], T],
        row_bytes: int,
        min_rows: int = 1,
        n_sums: int | None = None,
    ) -> T:
        """Combine the results of `function` on the `blocks`, in an order fixed by the threads."""

        def work(blocks: list[slice]) -> T:
            return reduce(combine, (function(self.batch(rows)) for rows in blocks))

        blocks = self.blocks(row_bytes, min_rows, n_sums)
        return reduce(combine, share_blocks(work, blocks, self.place))

    def sum(
        self,
        function: Callable[[Batch], tuple[Array, ...]],
        row_bytes: int,
        min_rows: int = 1,
        n_sums: int | None = None,
    ) -> tuple[Array, ...]:
        return self.reduce(function, _add, row_bytes, min_rows, n_sums)

    def every(self, stride: int) -> Rows:
        """A subsample that is spread over all rows and, for dense X, copies nothing."""
        return self.mapped(lambda values: values[::stride, ...])

    def mapped(self, function: Callable[[Array], Array]) -> Rows:
        parts = (self.X, self.y, self.weight, self.offset)
        return Rows(*(None if part is None else function(part) for part in parts))

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Rows]:
        """One shuffled epoch, in minibatches of near-equal size and at most `size` rows."""
        for rows in np.array_split(rng.permutation(self.n_rows), -(-self.n_rows // size)):
            yield self.take(rows)

    def take(self, rows: Array) -> Rows:
        """A copy of the rows whose indices, on the host, are given."""
        return self.mapped(lambda values: _take(values, rows))


def take_columns(X: Array, columns: Array) -> Array:
    """A copy of the columns whose indices, on the host, are given."""
    place = place_of(X)
    return X[:, columns] if place.is_host else place.xp.take(X, place.move(columns), axis=1)


def _take(values: Array, rows: Array) -> Array:
    place = place_of(values)
    return values[rows] if place.is_host else place.xp.take(values, place.move(rows), axis=0)
