"""Work on blocks of rows that fit the cache, spread over the threads that BLAS was allowed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from sklearn_blr.backend.arrays import Array, Place

T = TypeVar("T")

_HOST_BLOCK_BYTES = 2**22
# Large, so that launching a kernel costs little beside running it. On a device every row also
# has room for the nodes of its quadrature.
_DEVICE_BLOCK_BYTES, _DEVICE_ROW_BYTES = 2**30, 2**11

_is_alone = ContextVar("is_alone", default=False)


def row_blocks(n_rows: int, row_bytes: int, place: Place, min_rows: int = 1) -> list[slice]:
    """Split rows into even blocks, given the working memory that one row needs."""
    budget = _HOST_BLOCK_BYTES if place.is_host else _DEVICE_BLOCK_BYTES
    row_bytes = row_bytes if place.is_host else max(row_bytes, _DEVICE_ROW_BYTES)
    count = max(1, -(-n_rows // max(min_rows, budget // row_bytes)))
    return [slice(n_rows * i // count, n_rows * (i + 1) // count) for i in range(count)]


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _BlasThreads:
    """Lends BLAS's threads to block workers.

    The limit is global to the process, so with concurrent callers the first one in sets it and
    the last one out restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._restore = ExitStack()
        self._borrowers = 0
        self._count = 1

    @contextmanager
    def borrow(self) -> Iterator[int]:
        with self._lock:
            if not self._borrowers:
                self._count = min((info["num_threads"] for info in _blas().info()), default=1)
                self._restore.enter_context(_blas().limit(limits=1))
            self._borrowers += 1
        try:
            yield self._count
        finally:
            with self._lock:
                self._borrowers -= 1
                if not self._borrowers:
                    self._restore.close()


borrow_blas_threads = _BlasThreads().borrow


@contextmanager
def one_thread() -> Iterator[None]:
    """For a task whose scheduler already keeps the cores busy."""
    token = _is_alone.set(True)
    try:
        with borrow_blas_threads():
            yield
    finally:
        _is_alone.reset(token)


def share_blocks(work: Callable[[list[slice]], T], blocks: list[slice], place: Place) -> list[T]:
    """Give each thread a run of consecutive blocks, and return the results in order."""
    if len(blocks) == 1 or not place.is_host or _is_alone.get():
        return [work(blocks)]
    with borrow_blas_threads() as n_threads:
        count = min(n_threads, len(blocks))
        first, *others = (
            blocks[len(blocks) * i // count : len(blocks) * (i + 1) // count] for i in range(count)
        )
        with ThreadPoolExecutor(count) as pool:
            # The context carries NumPy's error state.
            futures = [pool.submit(copy_context().run, work, share) for share in others]
            return [work(first), *(future.result() for future in futures)]


def map_blocks(
    function: Callable[[slice], Iterable[Array]], blocks: list[slice], place: Place
) -> list[Array]:
    """Join, along the rows, the arrays that `function` gives for each block."""
    if len(blocks) == 1:
        return list(function(blocks[0]))
    shares = share_blocks(lambda share: [function(rows) for rows in share], blocks, place)
    pieces = (piece for share in shares for piece in share)
    return [place.xp.concat(column, axis=0) for column in zip(*pieces, strict=True)]
