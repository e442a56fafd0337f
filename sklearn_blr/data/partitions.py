"""Rows in the partitions of a Dask collection. Each pass reads them again, on the workers."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sklearn_blr.backend import HOST, Array, Device, to_host
from sklearn_blr.data.dask import Blocks
from sklearn_blr.data.row_order import (
    Fingerprint,
    are_same_sums,
    in_fixed_order,
    refuse_changed_rows,
    totals_of,
)
from sklearn_blr.data.source import Batch, BlockHint, Combine, Rows, Source, T, add

# The most points in the sketch of a distribution. Each point holds about 1/4096 of the weight, so
# quantiles stay accurate to a thousandth after several merges, and a sketch takes only 64 kB.
_SKETCH_SIZE = 4096


class PartitionMetadata(NamedTuple):
    """The sizes and weights of partitions, which a fit needs without reading them again.

    `lengths` has the number of rows in each partition. The other fields are as in `Source`.
    """

    lengths: tuple[int, ...]
    total_weight: float = 0.0
    is_weighted: bool = False
    n_entries: int | None = None

    @classmethod
    def of(cls, rows: Rows) -> PartitionMetadata:
        return cls((rows.n_rows,), rows.total_weight, rows.is_weighted, rows.n_entries)

    def joined(self, other: PartitionMetadata) -> PartitionMetadata:
        """Return the metadata of these partitions followed by the `other` ones."""
        counts = [each.n_entries for each in (self, other) if each.n_entries is not None]
        return PartitionMetadata(
            self.lengths + other.lengths,
            self.total_weight + other.total_weight,
            self.is_weighted or other.is_weighted,
            sum(counts) if counts else None,
        )


@dataclass(frozen=True)
class Partitions(Source):
    """A `Source` on Dask. No partition is empty.

    On a worker, `read` turns the arguments that `blocks` holds for one partition into `Rows`.
    """

    blocks: Blocks
    read: Callable[..., Rows]
    metadata: PartitionMetadata
    workers_device: Device = HOST
    # For shuffled rows: the columns' totals in the first pass, once it has been made.
    _first_totals: list[Array] = field(default_factory=list, init=False)
    is_partitioned: ClassVar[bool] = True

    @classmethod
    def without_empty(
        cls, blocks: Blocks, read: Callable[..., Rows], metadata: PartitionMetadata, device: Device
    ) -> Partitions:
        """Return the partitions that have rows. Shuffled rows are sorted at every read."""
        lengths = tuple(filter(None, metadata.lengths))
        in_order = (lambda *parts: in_fixed_order(read(*parts))) if blocks.shuffles else read
        return cls(
            blocks.where(metadata.lengths), in_order, metadata._replace(lengths=lengths), device
        )

    @property
    def device(self) -> Device:
        return self.workers_device

    @property
    def n_rows(self) -> int:
        return sum(self.metadata.lengths)

    @property
    def n_entries(self) -> int | None:
        return self.metadata.n_entries

    @property
    def total_weight(self) -> float:
        return self.metadata.total_weight

    @property
    def is_weighted(self) -> bool:
        return self.metadata.is_weighted

    def _on_rows(self, function: Callable[[Rows], T]) -> Callable[..., T]:
        """Return a task that reads a partition and calls `function`, without referring to self."""
        read = self.read
        return on_device(self.device, lambda *parts: function(read(*parts)))

    def reduce(self, function: Callable[[Batch], T], combine: Combine[T], hint: BlockHint) -> T:
        def on_rows(rows: Rows) -> T:
            return rows.reduce(function, combine, hint)

        if not self.blocks.shuffles:
            return self.blocks.reduce(self._on_rows(on_rows), combine)
        # A step after a shuffle, such as sample, may choose other rows in each pass.
        result, totals = self.blocks.reduce(
            self._on_rows(lambda rows: (on_rows(rows), totals_of(rows))),
            lambda first, second: (combine(first[0], second[0]), first[1] + second[1]),
        )
        if not self._first_totals:
            self._first_totals.append(totals)
        if not are_same_sums(totals, self._first_totals[0]):
            refuse_changed_rows()
        return result

    def reduce_and_cache(
        self, function: Callable[[Batch], tuple[T, Array]], combine: Combine[T], hint: BlockHint
    ) -> tuple[T, Partitions]:
        is_shuffled = bool(self.blocks.shuffles)

        def on_rows(rows: Rows) -> tuple[T, Any]:
            total, cache = rows.reduce_and_cache(function, combine, hint)
            return total, (_stored(cache), Fingerprint.of(rows, is_shuffled=is_shuffled))

        total, kept = self.blocks.reduce_and_persist(self._on_rows(on_rows), combine)
        metadata = self.metadata._replace(n_entries=None)
        return total, replace(
            self, blocks=kept, read=lambda cache_rows: _restored(cache_rows[0]), metadata=metadata
        )

    def with_cache(self, cache: Partitions) -> Partitions:
        """Attach a row cache. Each pass checks that the rows are still the same."""
        read = self.read
        is_shuffled = bool(self.blocks.shuffles)

        def read_with_cache(*parts: Any) -> Rows:
            rows = read(*parts[:-1])
            stored, expected = parts[-1]
            cached = _restored(stored)
            fingerprint = Fingerprint.of(rows, is_shuffled=is_shuffled)
            has_same_y = np.array_equal(to_host(rows.y), to_host(cached.y))
            if not (fingerprint.matches(expected) and has_same_y):
                refuse_changed_rows()
            return rows.with_cache(cached)

        blocks = self.blocks.with_argument(cache.blocks.last_arguments)
        return replace(self, blocks=blocks, read=read_with_cache)

    def every(self, stride: int) -> Partitions:
        """Return the subsample that the same table in memory would give. The workers store it."""
        read = self.read
        lengths = self.metadata.lengths
        starts = [-passed % stride for passed in accumulate(lengths[:-1], initial=0)]

        def subsample(*parts: Any) -> tuple[PartitionMetadata, Any]:
            rows = read(*parts[:-1]).every(stride, parts[-1])
            return PartitionMetadata.of(rows), _stored(rows)

        metadata, kept = self.blocks.with_argument(starts).reduce_and_persist(
            on_device(self.device, subsample), PartitionMetadata.joined
        )
        return Partitions.without_empty(kept, _restored, metadata, self.device)

    def altered(self, function: Callable[[Rows], Rows]) -> Partitions:
        return replace(self, read=self._on_rows(function))

    def gathered(self, function: Callable[[Rows], T]) -> T:
        """Collect all rows on one worker, and call `function` there."""
        device = self.device

        def on_all(*batches: Batch) -> T:
            joined = map(np.concatenate, zip(*batches, strict=True))
            return function(Rows(*map(device.move, joined)))

        pieces = self.blocks.tasks(
            self._on_rows(lambda rows: rows.mapped(to_host).batch(slice(None))[:3])
        )
        return Blocks([(0, *pieces)]).reduce(on_device(device, on_all), add)

    def distribution(self, function: Callable[[Batch], Array]) -> tuple[Array, Array]:
        """Return a sketch of bounded size, whose quantile levels are accurate to about 0.001."""
        return self.blocks.reduce(
            self._on_rows(lambda rows: _sketch(*rows.distribution(function))),
            lambda first, second: _sketch(*map(np.concatenate, zip(first, second, strict=True))),
        )


def on_device(device: Device, function: Callable[..., T]) -> Callable[..., T]:
    """Return a task that calls `function` with the `device` as its thread's current one."""

    def task(*arguments: Any) -> T:
        with device.active():
            return function(*arguments)

    return task


def _stored(rows: Rows) -> tuple[Any, ...]:
    """Return the rows in the form that a worker stores between passes.

    The arrays are copied, because a view would keep its whole partition in memory. They are in a
    plain tuple, because Dask can measure the size of that when it decides what to spill to disk.
    """
    return rows.mapped(deepcopy).parts


def _restored(parts: tuple[Any, ...]) -> Rows:
    return Rows(*parts)


def _sketch(values: Array, weight: Array) -> tuple[Array, Array]:
    """Compress weighted values to at most `_SKETCH_SIZE` points.

    The sorted values are cut into runs of equal weight, and each run is replaced by its mean. This
    preserves the overall mean, and any value that is tied across a whole run.
    """
    values, weight = values[weight > 0], weight[weight > 0]
    if values.size <= _SKETCH_SIZE:
        return values, weight
    order = np.argsort(values)
    values, weight = values[order], weight[order]
    runs = np.floor((np.cumsum(weight) - weight / 2) / weight.sum() * _SKETCH_SIZE)
    firsts = np.flatnonzero(np.diff(runs, prepend=-1))
    lasts = np.append(firsts[1:], values.size) - 1
    totals = np.add.reduceat(weight, firsts)
    means = np.add.reduceat(weight * values, firsts) / totals
    return np.clip(means, values[firsts], values[lasts]), totals
