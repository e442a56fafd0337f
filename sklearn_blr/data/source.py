"""What a fit may ask of its rows, wherever they are."""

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
    """Consecutive rows. X has the user's dtype and may be sparse; the rest is float64."""

    X: Array
    y: Array
    weight: Array
    rows: slice
    offset: Array | None = None
    cache: Array | None = None

    def shifted(self, outputs: Array) -> Array:
        """A model's outputs ``(n, 1)`` with the rows' offsets."""
        return outputs if self.offset is None else outputs + self.offset[:, None]


class BlockHint(NamedTuple):
    """What decides the size of a block. `row_bytes` is the working memory that a dense row needs.

    Work that leaves sparse rows sparse gives `n_sums`, the size of what it makes of a block.
    """

    row_bytes: int
    min_rows: int = 1
    n_sums: int | None = None


def add(first: Any, second: Any) -> Any:
    return tuple(a + b for a, b in zip(first, second, strict=True))


class Source(ABC):
    """Functions of a `Batch` run in `device`, or on a worker. Their results come to the host.

    Such a function may have to travel, so it must not refer to the source itself.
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
        """That a sparse X stores. None if X is dense."""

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
    def reduce(self, function: Callable[[Batch], T], combine: Combine[T], work: BlockHint) -> T:
        """One pass: combine the results of `function`, which are arrays or tuples of them."""

    @abstractmethod
    def reduce_and_cache(
        self, function: Callable[[Batch], tuple[T, Array]], combine: Combine[T], work: BlockHint
    ) -> tuple[T, Source]:
        """As `reduce`, where `function` also gives a few numbers for each row.

        Those notes stay with the rows. They are the X of the source that is returned.
        """

    @abstractmethod
    def with_cache(self, cache: Any) -> Source:
        """These rows, with the `cache` that were made of them in every batch."""

    @abstractmethod
    def every(self, stride: int) -> Source:
        """A subsample that is spread over all rows."""

    @abstractmethod
    def altered(self, function: Callable[[Rows], Rows]) -> Source:
        """`function` keeps the rows and their weights."""

    @abstractmethod
    def gathered(self, function: Callable[[Rows], T]) -> T:
        """Of all rows at once, in one place. For a small subsample."""

    @abstractmethod
    def distribution(self, function: Callable[[Batch], Array]) -> tuple[Array, Array]:
        """On the host: values and weights that are distributed as one number of each row is."""

    def sum(
        self, function: Callable[[Batch], tuple[Array, ...]], work: BlockHint
    ) -> tuple[Array, ...]:
        return self.reduce(function, add, work)

    def cache_rows(self, function: Callable[[Batch], Array], work: BlockHint) -> Source:
        """`reduce_and_cache`, with nothing to combine."""
        return self.reduce_and_cache(lambda batch: ((), function(batch)), add, work)[1]
