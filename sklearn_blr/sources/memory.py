"""Rows held in the memory of the host or of one device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sklearn_blr.backend import Array, Place, place_of
from sklearn_blr.backend.blocks import row_blocks, share_blocks

T = TypeVar("T")


class Batch(NamedTuple):
    """Consecutive rows. X has the user's dtype and may be sparse; the rest is float64."""

    X: Array
    y: Array
    weight: Array
    rows: slice


def _add(first: Any, second: Any) -> Any:
    return tuple(a + b for a, b in zip(first, second, strict=True))


@dataclass(frozen=True)
class Rows:
    """Features, targets and weights. Without `weight` every row counts once."""

    X: Array
    y: Array
    weight: Array | None = None

    @cached_property
    def place(self) -> Place:
        return place_of(self.y)

    @property
    def n_rows(self) -> int:
        return self.X.shape[0]

    @cached_property
    def total_weight(self) -> float:
        return float(self.n_rows if self.weight is None else self.place.xp.sum(self.weight))

    def batch(self, rows: slice) -> Batch:
        y = self.y[rows]
        weight = self.place.xp.ones_like(y) if self.weight is None else self.weight[rows]
        return Batch(self.X[rows, :], y, weight, rows)

    def reduce(
        self,
        function: Callable[[Batch], T],
        combine: Callable[[T, T], T],
        row_bytes: int,
        min_rows: int = 1,
    ) -> T:
        """Combine the results of `function` on blocks of rows, in an order fixed by the threads.

        `row_bytes` is the working memory that a row needs, and sets the size of a block.
        """

        def work(blocks: list[slice]) -> T:
            return reduce(combine, (function(self.batch(rows)) for rows in blocks))

        blocks = row_blocks(self.n_rows, row_bytes, self.place, min_rows)
        return reduce(combine, share_blocks(work, blocks, self.place))

    def sum(
        self, function: Callable[[Batch], tuple[Array, ...]], row_bytes: int, min_rows: int = 1
    ) -> tuple[Array, ...]:
        return self.reduce(function, _add, row_bytes, min_rows)

    def every(self, stride: int) -> Rows:
        """A subsample that is spread over all rows and, for dense X, copies nothing."""
        weight = None if self.weight is None else self.weight[::stride]
        return Rows(self.X[::stride, :], self.y[::stride], weight)

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Rows]:
        """One shuffled epoch, in minibatches of near-equal size and at most `size` rows."""
        for rows in np.array_split(rng.permutation(self.n_rows), -(-self.n_rows // size)):
            yield self.take(rows)

    def take(self, rows: Array) -> Rows:
        """A copy of the rows whose indices, on the host, are given."""
        weight = None if self.weight is None else _take(self.weight, rows)
        return Rows(_take(self.X, rows), _take(self.y, rows), weight)


def _take(values: Array, rows: Array) -> Array:
    place = place_of(values)
    return values[rows] if place.is_host else place.xp.take(values, place.move(rows), axis=0)
