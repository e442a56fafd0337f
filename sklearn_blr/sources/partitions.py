"""Rows in the partitions of a Dask collection. Each pass reads them afresh, where they lie."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sklearn_blr.backend import HOST, Array, Place
from sklearn_blr.sources.base import Batch, Combine, Source, T, Work, add
from sklearn_blr.sources.dask import Blocks
from sklearn_blr.sources.memory import Rows
from sklearn_blr.sources.row_order import (
    Fingerprint,
    are_same_sums,
    in_fixed_order,
    refuse_changed_rows,
    totals_of,
)

_SKETCH_SIZE = 4096


class Census(NamedTuple):
    """What must be known of partitions without reading them again."""

    lengths: tuple[int, ...]
    total_weight: float = 0.0
    is_weighted: bool = False
    n_entries: int | None = None

    @classmethod
    def of(cls, rows: Rows) -> Census:
        return cls((rows.n_rows,), rows.total_weight, rows.is_weighted, rows.n_entries)

    def joined(self, other: Census) -> Census:
        counts = [each.n_entries for each in (self, other) if each.n_entries is not None]
        return Census(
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
    census: Census
    # For shuffled rows: the columns' totals in the first pass, once it has been made.
    _first_totals: list[Array] = field(default_factory=list, init=False)
    is_partitioned: ClassVar[bool] = True

    @classmethod
    def without_empty(cls, blocks: Blocks, read: Callable[..., Rows], census: Census) -> Partitions:
        lengths = tuple(filter(None, census.lengths))
        in_order = (lambda *parts: in_fixed_order(read(*parts))) if blocks.shuffles else read
        return cls(blocks.where(census.lengths), in_order, census._replace(lengths=lengths))

    @property
    def place(self) -> Place:
        return HOST

    @property
    def n_rows(self) -> int:
        return sum(self.census.lengths)

    @property
    def n_entries(self) -> int | None:
        return self.census.n_entries

    @property
    def total_weight(self) -> float:
        return self.census.total_weight

    @property
    def is_weighted(self) -> bool:
        return self.census.is_weighted

    def _on_rows(self, function: Callable[[Rows], T]) -> Callable[..., T]:
        read = self.read
        return lambda *parts: function(read(*parts))

    def reduce(self, function: Callable[[Batch], T], combine: Combine[T], work: Work) -> T:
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

    def noting(
        self, function: Callable[[Batch], tuple[T, Array]], combine: Combine[T], work: Work
    ) -> tuple[T, Partitions]:
        is_shuffled = bool(self.blocks.shuffles)

        def note(rows: Rows) -> tuple[T, Any]:
            total, notes = rows.noting(function, combine, work)
            return total, (_stored(notes), Fingerprint.of(rows, is_shuffled=is_shuffled))

        total, kept = self.blocks.keep(self._on_rows(note), combine)
        census = self.census._replace(n_entries=None)
        return total, Partitions(kept, lambda noted: _restored(noted[0]), census)

    def beside(self, notes: Partitions) -> Partitions:
        read, is_shuffled = self.read, bool(self.blocks.shuffles)

        def with_notes(*parts: Any) -> Rows:
            rows, (stored, expected) = read(*parts[:-1]), parts[-1]
            own, found = _restored(stored), Fingerprint.of(rows, is_shuffled=is_shuffled)
            if not (found.matches(expected) and np.array_equal(rows.y, own.y)):
                refuse_changed_rows()
            return rows.beside(own)

        return Partitions(self.blocks.beside(notes.blocks.last), with_notes, self.census)

    def every(self, stride: int) -> Partitions:
        """The rows that the same table in memory would give. The workers keep a copy of them."""
        read, lengths = self.read, self.census.lengths
        starts = [-passed % stride for passed in accumulate(lengths[:-1], initial=0)]

        def subsample(*parts: Any) -> tuple[Census, Any]:
            rows = read(*parts[:-1]).every(stride, parts[-1])
            return Census.of(rows), _stored(rows)

        census, kept = self.blocks.beside(starts).keep(subsample, Census.joined)
        return Partitions.without_empty(kept, _restored, census)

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
