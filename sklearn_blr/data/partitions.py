"""Rows in the partitions of a Dask collection. Each pass reads them afresh, where they lie."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sklearn_blr.backend import HOST, Array, Device
from sklearn_blr.data.dask import Blocks
from sklearn_blr.data.memory import Rows
from sklearn_blr.data.row_order import (
    Fingerprint,
    are_same_sums,
    in_fixed_order,
    refuse_changed_rows,
    totals_of,
)
from sklearn_blr.data.source import Batch, BlockHint, Combine, Source, T, add

_SKETCH_SIZE = 4096


class PartitionMetadata(NamedTuple):
    """What must be known of partitions without reading them again."""

    lengths: tuple[int, ...]
    total_weight: float = 0.0
    is_weighted: bool = False
    n_entries: int | None = None

    @classmethod
    def of(cls, rows: Rows) -> PartitionMetadata:
        return cls((rows.n_rows,), rows.total_weight, rows.is_weighted, rows.n_entries)

    def joined(self, other: PartitionMetadata) -> PartitionMetadata:
        counts = [each.n_entries for each in (self, other) if each.n_entries is not None]
        return PartitionMetadata(
            self.lengths + other.lengths,
            self.total_weight + other.total_weight,
            self.is_weighted or other.is_weighted,
            sum(counts) if counts else None,
        )


@dataclass(frozen=True)
class Partitions(Source):
    """`read` makes `Rows` of the arguments in one of the `blocks`. No partition is empty."""

    blocks: Blocks
    read: Callable[..., Rows]
    metadata: PartitionMetadata
    # For shuffled rows: the columns' totals in the first pass, once it has been made.
    _first_totals: list[Array] = field(default_factory=list, init=False)
    is_partitioned: ClassVar[bool] = True

    @classmethod
    def without_empty(
        cls, blocks: Blocks, read: Callable[..., Rows], metadata: PartitionMetadata
    ) -> Partitions:
        lengths = tuple(filter(None, metadata.lengths))
        in_order = (lambda *parts: in_fixed_order(read(*parts))) if blocks.shuffles else read
        return cls(blocks.where(metadata.lengths), in_order, metadata._replace(lengths=lengths))

    @property
    def device(self) -> Device:
        return HOST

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
        read = self.read
        return lambda *parts: function(read(*parts))

    def reduce(self, function: Callable[[Batch], T], combine: Combine[T], work: BlockHint) -> T:
        def on_rows(rows: Rows) -> T:
            return rows.reduce(function, combine, work)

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
        self, function: Callable[[Batch], tuple[T, Array]], combine: Combine[T], work: BlockHint
    ) -> tuple[T, Partitions]:
        is_shuffled = bool(self.blocks.shuffles)

        def note(rows: Rows) -> tuple[T, Any]:
            total, cache = rows.reduce_and_cache(function, combine, work)
            return total, (_stored(cache), Fingerprint.of(rows, is_shuffled=is_shuffled))

        total, kept = self.blocks.keep(self._on_rows(note), combine)
        metadata = self.metadata._replace(n_entries=None)
        return total, Partitions(kept, lambda cache_rows: _restored(cache_rows[0]), metadata)

    def with_cache(self, cache: Partitions) -> Partitions:
        read, is_shuffled = self.read, bool(self.blocks.shuffles)

        def with_notes(*parts: Any) -> Rows:
            rows, (stored, expected) = read(*parts[:-1]), parts[-1]
            own, found = _restored(stored), Fingerprint.of(rows, is_shuffled=is_shuffled)
            if not (found.matches(expected) and np.array_equal(rows.y, own.y)):
                refuse_changed_rows()
            return rows.with_cache(own)

        return Partitions(self.blocks.with_argument(cache.blocks.last), with_notes, self.metadata)

    def every(self, stride: int) -> Partitions:
        """The rows that the same table in memory would give. The workers keep a copy of them."""
        read, lengths = self.read, self.metadata.lengths
        starts = [-passed % stride for passed in accumulate(lengths[:-1], initial=0)]

        def subsample(*parts: Any) -> tuple[PartitionMetadata, Any]:
            rows = read(*parts[:-1]).every(stride, parts[-1])
            return PartitionMetadata.of(rows), _stored(rows)

        metadata, kept = self.blocks.with_argument(starts).keep(subsample, PartitionMetadata.joined)
        return Partitions.without_empty(kept, _restored, metadata)

    def altered(self, function: Callable[[Rows], Rows]) -> Partitions:
        return replace(self, read=self._on_rows(function))

    def gathered(self, function: Callable[[Rows], T]) -> T:
        """On a worker."""

        def on_all(*pieces: Rows) -> T:
            batches = (piece.batch(slice(None))[:3] for piece in pieces)
            return function(Rows(*map(np.concatenate, zip(*batches, strict=True))))

        return Blocks([(0, *self.blocks.tasks(self.read))]).reduce(on_all, add)

    def distribution(self, function: Callable[[Batch], Array]) -> tuple[Array, Array]:
        """A sketch of a fixed size. Its quantiles are right to a thousandth of the weight."""
        return self.blocks.reduce(
            self._on_rows(lambda rows: _sketch(*rows.distribution(function))),
            lambda first, second: _sketch(*map(np.concatenate, zip(first, second, strict=True))),
        )


def _stored(rows: Rows) -> tuple[Any, ...]:
    """Copies, as a view would keep its whole partition alive, in a tuple, which Dask can weigh."""
    return rows.mapped(lambda part: part.copy()).parts


def _restored(parts: tuple[Any, ...]) -> Rows:
    return Rows(*parts)


def _sketch(values: Array, weight: Array) -> tuple[Array, Array]:
    """The means of runs of sorted values with equal weight. Ties and the mean survive that."""
    values, weight = values[weight > 0], weight[weight > 0]
    if values.size <= _SKETCH_SIZE:
        return values, weight
    order = np.argsort(values)
    values, weight = values[order], weight[order]
    runs = np.floor((np.cumsum(weight) - weight / 2) / weight.sum() * _SKETCH_SIZE)
    firsts = np.flatnonzero(np.diff(runs, prepend=-1))
    totals, lasts = np.add.reduceat(weight, firsts), np.append(firsts[1:], values.size) - 1
    means = np.add.reduceat(weight * values, firsts) / totals
    return np.clip(means, values[firsts], values[lasts]), totals
