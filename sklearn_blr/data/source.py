"""The interface through which a fit reads its rows, and its implementation for rows in memory.

The two share a file because every other `Source`, such as Dask's, consists of `Rows`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np

from sklearn_blr.backend import Array, Device, device_of, is_sparse, read_back, to_host
from sklearn_blr.backend.blocks import share_blocks
from sklearn_blr.backend.sparse import blocks_of, row_slice
from sklearn_blr.data.target import added_offset, values_of

T = TypeVar("T")
Combine: TypeAlias = Callable[[T, T], T]


class Batch(NamedTuple):
    """A block of consecutive rows.

    X has the user's dtype and may be sparse. The other arrays are float64.
    """

    X: Array
    y: Array
    weight: Array
    rows: slice  # Their position in the rows in memory, or in their Dask partition.
    offset: Array | None = None  # A known term of each row's output, such as the log exposure.
    cache: Array | None = None  # What an earlier pass stored for each row. See `with_cache`.

    def shifted(self, outputs: Array) -> Array:
        """Add the rows' offsets, if there are any, to a model's outputs of shape (n, k)."""
        return added_offset(outputs, self.offset)


class BlockHint(NamedTuple):
    """What a source needs to know about a function to choose the size of its blocks.

    `row_bytes` is the working memory that one dense row needs. `min_rows` is the size below which
    blocks are inefficient. A function that keeps sparse rows sparse also gives `n_sums`, which is
    the number of values in its result for one block.

    With `stays`, rows in memory leave the results of the pass on their device.
    """

    row_bytes: int
    min_rows: int = 1
    n_sums: int | None = None
    stays: bool = False


def add(first: Any, second: Any) -> Any:
    """Add two tuples, item by item."""
    return tuple(a + b for a, b in zip(first, second, strict=True))


class Source(ABC):
    """Rows that a fit reads by passing in a function of a `Batch`.

    The function runs on `device` or on a Dask worker, and its results are returned on the host.
    Dask may pickle the function, so it must not refer to the source itself.
    """

    is_partitioned: ClassVar[bool] = False

    @property
    @abstractmethod
    def device(self) -> Device: ...

    @property
    @abstractmethod
    def n_rows(self) -> int: ...

    @property
    @abstractmethod
    def n_entries(self) -> int | None:
        """The number of entries that a sparse X stores, or None if X is dense."""

    @property
    @abstractmethod
    def total_weight(self) -> float: ...

    @property
    @abstractmethod
    def is_weighted(self) -> bool: ...

    @property
    def is_sparse(self) -> bool:
        return self.n_entries is not None

    @abstractmethod
    def reduce(self, function: Callable[[Batch], T], combine: Combine[T], hint: BlockHint) -> T:
        """Make one pass: call `function` on each block, and merge the results with `combine`.

        The results are arrays or tuples of arrays.
        """

    @abstractmethod
    def reduce_and_cache(
        self, function: Callable[[Batch], tuple[T, Array]], combine: Combine[T], hint: BlockHint
    ) -> tuple[T, Source]:
        """Make a pass as `reduce` does, and also store a few numbers for each row.

        `function` returns its result and an array with one item for each row of the block. These
        arrays are the row cache. They stay where the rows are, as the X of the returned source.
        """

    @abstractmethod
    def with_cache(self, cache: Any) -> Source:
        """Return these rows with a row cache, made from them earlier, in each `Batch.cache`."""

    @abstractmethod
    def every(self, stride: int) -> Source:
        """Return the subsample of every `stride`-th row."""

    @abstractmethod
    def altered(self, function: Callable[[Rows], Rows]) -> Source:
        """Return the rows transformed by `function`, which must keep their order and weights."""

    @abstractmethod
    def gathered(self, function: Callable[[Rows], T]) -> T:
        """Call `function` once on all rows together. Use this only on a small subsample."""

    @abstractmethod
    def distribution(self, function: Callable[[Batch], Array]) -> tuple[Array, Array]:
        """Return weighted values that have the distribution of `function` over the rows.

        `function` gives one number for each row. The values and their weights are on the host.
        """

    def sum(
        self, function: Callable[[Batch], tuple[Array, ...]], hint: BlockHint
    ) -> tuple[Array, ...]:
        """Make one pass, and return the sum over blocks of each array that `function` returns."""
        return self.reduce(function, add, hint)

    def cache_rows(self, function: Callable[[Batch], Array], hint: BlockHint) -> Source:
        """Make one pass that only builds a row cache. See `reduce_and_cache`."""
        return self.reduce_and_cache(lambda batch: ((), function(batch)), add, hint)[1]


@dataclass(frozen=True)
class Rows(Source):
    """A `Source` in memory. X has shape (n, n_features), and y a form of `target`.

    Without `weight`, every row counts once. `offset` is a known term of each row's output.

    The device of y is where the computation runs. An X that does not fit on that device stays on
    the host, and is sent a block at a time.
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
        """Return a slice of the rows, with weights of 1 if they have none."""
        y = self.y[rows, ...]
        weight = (
            self.device.xp.ones_like(values_of(y)) if self.weight is None else self.weight[rows]
        )
        offset = None if self.offset is None else self.offset[rows, ...]
        return Batch(row_slice(self.X, rows), y, weight, rows, offset)

    def reduce(self, function: Callable[[Batch], T], combine: Combine[T], hint: BlockHint) -> T:
        """Make one pass. A device is read at most once, at the end.

        The order of the sum depends on the number of threads allowed, but not on their timing.
        """

        def share(blocks: list[slice]) -> T:
            return reduce(combine, (function(self.batch(rows)) for rows in blocks))

        blocks = blocks_of(self.X, self.device, *hint[:3])
        total = reduce(combine, share_blocks(share, blocks, self.device))
        return total if hint.stays else read_back(total)

    def reduce_and_cache(
        self, function: Callable[[Batch], tuple[T, Array]], combine: Combine[T], hint: BlockHint
    ) -> tuple[T, Rows]:
        cache = dict[int, Array]()  # By first row, because threads finish in any order.

        def block(batch: Batch) -> T:
            result, cache[batch.rows.start] = function(batch)
            return result

        total = self.reduce(block, combine, hint)
        return total, Rows(
            self.device.xp.concat([cache[at] for at in sorted(cache)]), *self.parts[1:]
        )

    def with_cache(self, cache: Rows) -> Rows:
        return _CachedRows(*self.parts, cache.X)

    def every(self, stride: int, start: int = 0) -> Rows:
        """Return every `stride`-th row from `start` on. A dense X is not copied."""
        return self.mapped(lambda values: values[start::stride, ...])

    def altered(self, function: Callable[[Rows], Rows]) -> Rows:
        return function(self)

    def gathered(self, function: Callable[[Rows], T]) -> T:
        return function(self)

    def distribution(self, function: Callable[[Batch], Array]) -> tuple[Array, Array]:
        batch = self.batch(slice(None))
        return read_back((function(batch), batch.weight))

    def mapped(self, function: Callable[[Array], Array]) -> Rows:
        """Return rows made by applying `function` to X, y, the weights and the offsets."""
        return Rows(*(None if part is None else function(part) for part in self.parts))

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Rows]:
        """Yield one shuffled epoch, in minibatches of nearly equal size and at most `size` rows."""
        order = rng.permutation(self.n_rows)
        start = 0
        device_order = self.device.move(order)
        for rows in np.array_split(order, -(-self.n_rows // size)):
            yield self.take(rows, device_order[start : start + rows.size])
            start += rows.size

    def take(self, rows: Array, device_rows: Array | None = None) -> Rows:
        """Return a copy of the rows with the host indices `rows`.

        `device_rows` may give the same indices on the device, which saves a transfer.
        """
        device_rows = self.device.move(rows) if device_rows is None else device_rows

        def take(values: Array) -> Array:
            device = device_of(values)
            if device.is_host:
                return values[rows]
            return (
                values.take(rows)
                if is_sparse(values)
                else device.xp.take(values, device_rows, axis=0)
            )

        return self.mapped(take)


@dataclass(frozen=True)
class _CachedRows(Rows):
    """Rows whose batches carry a row cache."""

    cache: Array = None

    def batch(self, rows: slice) -> Batch:
        return super().batch(rows)._replace(cache=self.cache[rows, ...])


def take_columns(X: Array, columns: Array) -> Array:
    """Return a copy of the given columns of X. The indices `columns` are on the host."""
    device = device_of(X)
    if device.is_host or is_sparse(X):
        return device.move(to_host(X)[:, columns])
    return device.xp.take(X, device.move(columns), axis=1)
