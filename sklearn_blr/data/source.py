"""The interface through which a fit reads its rows, whether they are in memory or on Dask."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from sklearn_blr.backend import Array, Device

if TYPE_CHECKING:
    from sklearn_blr.data.memory import Rows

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
        """Add the rows' offsets, if there are any, to a model's outputs of shape (n, 1)."""
        return outputs if self.offset is None else outputs + self.offset[:, None]


class BlockHint(NamedTuple):
    """What a source needs to know about a function to choose the size of its blocks.

    `row_bytes` is the working memory that one dense row needs. `min_rows` is the size below which
    blocks are inefficient. A function that keeps sparse rows sparse also gives `n_sums`, which is
    the number of values in its result for one block.
    """

    row_bytes: int
    min_rows: int = 1
    n_sums: int | None = None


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
