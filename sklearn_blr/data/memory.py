"""Rows held in the memory of the host or of one device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from sklearn_blr.backend import Array, Device, device_of, is_sparse, read_back, to_host
from sklearn_blr.backend.blocks import share_blocks
from sklearn_blr.backend.sparse import blocks_of, row_slice
from sklearn_blr.data.source import Batch, BlockHint, Combine, Source, T


@dataclass(frozen=True)
class Rows(Source):
    """Without `weight` every row counts once. `offset` is a known part of each row's output.

    The work is done where y is. An X that does not fit there stays on the host, and goes by blocks.
    """

    X: Array
    y: Array
    weight: Array | None = None
    offset: Array | None = None

    @classmethod
    def unlabelled(cls, X: Array, weight: Array | None, device: Device) -> Rows:
        """Return validated rows without a target. Their y is zero, and marks the `device`."""
        y = device.xp.zeros(X.shape[0], dtype=device.xp.float64, device=device.handle)
        return cls(device.move_if_room(X), y, None if weight is None else device.move(weight))

    @cached_property
    def device(self) -> Device:
        return device_of(self.y)

    @property
    def n_rows(self) -> int:
        return self.X.shape[0]

    @cached_property
    def n_entries(self) -> int | None:
        return self.X.nnz if is_sparse(self.X) else None

    @cached_property
    def total_weight(self) -> float:
        return float(self.n_rows if self.weight is None else self.device.xp.sum(self.weight))

    @property
    def is_weighted(self) -> bool:
        return self.weight is not None

    @property
    def parts(self) -> tuple[Array, Array, Array | None, Array | None]:
        return self.X, self.y, self.weight, self.offset

    def batch(self, rows: slice) -> Batch:
        y = self.y[rows]
        weight = self.device.xp.ones_like(y) if self.weight is None else self.weight[rows]
        offset = None if self.offset is None else self.offset[rows]
        return Batch(row_slice(self.X, rows), y, weight, rows, offset)

    def reduce(self, function: Callable[[Batch], T], combine: Combine[T], work: BlockHint) -> T:
        """The order is fixed by the threads. A device is read once, at the end."""

        def share(blocks: list[slice]) -> T:
            return reduce(combine, (function(self.batch(rows)) for rows in blocks))

        blocks = blocks_of(self.X, self.device, *work)
        return read_back(reduce(combine, share_blocks(share, blocks, self.device)))

    def reduce_and_cache(
        self, function: Callable[[Batch], tuple[T, Array]], combine: Combine[T], work: BlockHint
    ) -> tuple[T, Rows]:
        cache = dict[int, Array]()  # Threads finish in any order.

        def block(batch: Batch) -> T:
            result, cache[batch.rows.start] = function(batch)
            return result

        total = self.reduce(block, combine, work)
        return total, replace(self, X=self.device.xp.concat([cache[at] for at in sorted(cache)]))

    def with_cache(self, cache: Rows) -> Rows:
        return _CachedRows(*self.parts, cache.X)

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
        order_there = self.device.move(order)
        for rows in np.array_split(order, -(-self.n_rows // size)):
            yield self.take(rows, order_there[start : (start := start + rows.size)])

    def take(self, rows: Array, there: Array | None = None) -> Rows:
        """A copy of the rows whose indices are given on the host, and perhaps in `device` too."""
        there = self.device.move(rows) if there is None else there

        def take(values: Array) -> Array:
            device = device_of(values)
            if device.is_host:
                return values[rows]
            return values.take(rows) if is_sparse(values) else device.xp.take(values, there, axis=0)

        return self.mapped(take)


@dataclass(frozen=True)
class _CachedRows(Rows):
    cache: Array = None

    def batch(self, rows: slice) -> Batch:
        return super().batch(rows)._replace(cache=self.cache[rows, ...])


def take_columns(X: Array, columns: Array) -> Array:
    """A copy of the columns whose indices, on the host, are given."""
    device = device_of(X)
    if device.is_host or is_sparse(X):
        return device.move(to_host(X)[:, columns])
    return device.xp.take(X, device.move(columns), axis=1)
