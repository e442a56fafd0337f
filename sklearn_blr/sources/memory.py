"""Rows held in the memory of the host or of one device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from sklearn_blr.backend import Array, Place, is_sparse, place_of, read_back, to_host
from sklearn_blr.backend.blocks import share_blocks
from sklearn_blr.backend.sparse import blocks_of, row_slice
from sklearn_blr.sources.base import Batch, Combine, Source, T, Work


@dataclass(frozen=True)
class Rows(Source):
    """Without `weight` every row counts once. `offset` is a known part of each row's output.

    The work is done where y is. An X that does not fit there stays on the host, and goes by blocks.
    """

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

    @cached_property
    def n_entries(self) -> int | None:
        return self.X.nnz if is_sparse(self.X) else None

    @cached_property
    def total_weight(self) -> float:
        return float(self.n_rows if self.weight is None else self.place.xp.sum(self.weight))

    @property
    def is_weighted(self) -> bool:
        return self.weight is not None

    @property
    def parts(self) -> tuple[Array, Array, Array | None, Array | None]:
        return self.X, self.y, self.weight, self.offset

    def batch(self, rows: slice) -> Batch:
        y = self.y[rows]
        weight = self.place.xp.ones_like(y) if self.weight is None else self.weight[rows]
        offset = None if self.offset is None else self.offset[rows]
        return Batch(row_slice(self.X, rows), y, weight, rows, offset)

    def reduce(self, function: Callable[[Batch], T], combine: Combine[T], work: Work) -> T:
        """The order is fixed by the threads. A device is read once, at the end."""

        def share(blocks: list[slice]) -> T:
            return reduce(combine, (function(self.batch(rows)) for rows in blocks))

        blocks = blocks_of(self.X, self.place, *work)
        return read_back(reduce(combine, share_blocks(share, blocks, self.place)))

    def noting(
        self, function: Callable[[Batch], tuple[T, Array]], combine: Combine[T], work: Work
    ) -> tuple[T, Rows]:
        notes = dict[int, Array]()  # Threads finish in any order.

        def block(batch: Batch) -> T:
            result, notes[batch.rows.start] = function(batch)
            return result

        total = self.reduce(block, combine, work)
        return total, replace(self, X=self.place.xp.concat([notes[at] for at in sorted(notes)]))

    def beside(self, notes: Rows) -> Rows:
        return _NotedRows(*self.parts, notes.X)

    def every(self, stride: int, start: int = 0) -> Rows:
        """For dense X it copies nothing."""
        return self.mapped(lambda values: values[start::stride, ...])

    def altered(self, function: Callable[[Rows], Rows]) -> Rows:
        return function(self)

    def gathered(self, function: Callable[[Rows], T]) -> T:
        return function(self)

    def distribution(self, function: Callable[[Batch], Array]) -> tuple[Array, Array]:
        batch = self.batch(slice(None))
        return read_back((function(batch), batch.weight))

    def mapped(self, function: Callable[[Array], Array]) -> Rows:
        return Rows(*(None if part is None else function(part) for part in self.parts))

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Rows]:
        """One shuffled epoch, in minibatches of near-equal size and at most `size` rows."""
        order, start = rng.permutation(self.n_rows), 0
        order_there = self.place.move(order)
        for rows in np.array_split(order, -(-self.n_rows // size)):
            yield self.take(rows, order_there[start : (start := start + rows.size)])

    def take(self, rows: Array, there: Array | None = None) -> Rows:
        """A copy of the rows whose indices are given on the host, and perhaps in `place` too."""
        there = self.place.move(rows) if there is None else there

        def take(values: Array) -> Array:
            place = place_of(values)
            if place.is_host:
                return values[rows]
            return values.take(rows) if is_sparse(values) else place.xp.take(values, there, axis=0)

        return self.mapped(take)


@dataclass(frozen=True)
class _NotedRows(Rows):
    notes: Array = None

    def batch(self, rows: slice) -> Batch:
        return super().batch(rows)._replace(notes=self.notes[rows, ...])


def take_columns(X: Array, columns: Array) -> Array:
    """A copy of the columns whose indices, on the host, are given."""
    place = place_of(X)
    if place.is_host or is_sparse(X):
        return place.move(to_host(X)[:, columns])
    return place.xp.take(X, place.move(columns), axis=1)
