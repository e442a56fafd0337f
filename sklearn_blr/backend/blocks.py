"""Work on blocks of rows that fit the cache, spread over the threads that BLAS was allowed."""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from sklearn_blr.backend.arrays import Array, Device
from sklearn_blr.backend.device_memory import work_bytes

T = TypeVar("T")

_HOST_BLOCK_BYTES = 2**22
# Large, so that launching a kernel costs little beside running it. On a device every row also
# has room for the nodes of its quadrature.
_DEVICE_BLOCK_BYTES, _DEVICE_ROW_BYTES = 2**30, 2**11

_is_alone = ContextVar("is_alone", default=False)


def even_slices(size: int, count: int) -> list[slice]:
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def row_blocks(n_rows: int, row_bytes: int, device: Device, min_rows: int = 1) -> list[slice]:
    """Split rows into even blocks, given the working memory that one row needs.

    Work on fewer than `min_rows` is slow. Only a GPU that is short of memory gets smaller blocks.
    """
    if device.is_host:
        size = max(min_rows, _HOST_BLOCK_BYTES // row_bytes)
    else:
        row_bytes = max(row_bytes, _DEVICE_ROW_BYTES)
        size = min(n_rows, max(min_rows, _DEVICE_BLOCK_BYTES // row_bytes))
        size = max(work_bytes(device.xp, device.handle, size * row_bytes) // row_bytes, 1)
    return even_slices(n_rows, max(1, -(-n_rows // size)))


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _blas_limit() -> int:
    return min((info["num_threads"] for info in _blas().info()), default=1)


class _BlasThreads:
    """Lends BLAS's threads to block workers.

    Depending on BLAS and on threadpoolctl's version, a limit is a thread's own, or the process's,
    or the process's but only for the thread that set it to change. One rule suits all three: a
    thread that finds more than one sets one, and itself restores what it found.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._borrowers = Counter[int]()  # Each thread's depth.
        self._found = dict[int, int]()  # By each thread that holds BLAS to one.

    @contextmanager
    def borrow(self) -> Iterator[None]:
        thread, restore = threading.get_ident(), ExitStack()
        try:
            with self.lock:
                self._borrowers[thread] += 1
                if thread not in self._found and (found := _blas_limit()) > 1:
                    restore.enter_context(_blas().limit(limits=1))
                    if _blas_limit() == 1:
                        self._found[thread] = found
                        restore.callback(self._found.pop, thread)
                    else:  # Another thread has the say, so BLAS keeps its threads.
                        restore.close()
            yield
        finally:
            with self.lock:
                self._borrowers -= Counter([thread])
                restore.close()

    def after_fork(self) -> None:
        """The other threads are gone, and will release neither the lock nor the limit."""
        self.lock, thread = threading.Lock(), threading.get_ident()
        self._borrowers = +Counter({thread: self._borrowers[thread]})
        for gone in self._found.keys() - {thread}:
            _blas().limit(limits=self._found.pop(gone))

    def counts(self) -> tuple[int, int]:
        """The threads that the user allows, and how many of them this borrower may keep busy."""
        with self.lock:
            if found := self._found.get(threading.get_ident()):
                return found, max(found - len(self._borrowers), 0) + 1
            return max(self._found.values(), default=0) or _blas_limit(), 1


_threads = _BlasThreads()
borrow_blas_threads = _threads.borrow
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_threads.after_fork)


@contextmanager
def steady_blas() -> Iterator[None]:
    """For foreign code that saves and restores the limit, and might else restore a borrower's."""
    with _threads.lock:
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """For a task whose scheduler already keeps the cores busy."""
    token = _is_alone.set(True)
    try:
        with borrow_blas_threads():
            yield
    finally:
        _is_alone.reset(token)


def _runs(items: list[T], most: int) -> list[list[T]]:
    return [items[run] for run in even_slices(len(items), min(most, len(items)))]


def share_blocks(work: Callable[[list[slice]], T], blocks: list[slice], device: Device) -> list[T]:
    """Give each thread a run of consecutive blocks, and return the results in order."""
    if len(blocks) == 1 or not device.is_host or _is_alone.get():
        return [work(blocks)]

    def work_through(shares: list[list[slice]]) -> list[T]:
        with one_thread():
            return [work(share) for share in shares]

    with borrow_blas_threads():
        # The shares ignore how many threads are free, so other callers cannot change a sum's order.
        allowed, free = _threads.counts()
        first, *others = _runs(_runs(blocks, allowed), free)
        with ThreadPoolExecutor(free) as pool:
            # The context carries NumPy's error state.
            futures = [pool.submit(copy_context().run, work_through, run) for run in others]
            return work_through(first) + [part for future in futures for part in future.result()]


def map_blocks(
    function: Callable[[slice], Iterable[Array]], blocks: list[slice], device: Device
) -> list[Array]:
    """Join, along the rows, the arrays that `function` gives for each block."""
    if len(blocks) == 1:
        return list(function(blocks[0]))
    shares = share_blocks(lambda share: [function(rows) for rows in share], blocks, device)
    pieces = (piece for share in shares for piece in share)
    return [device.xp.concat(column, axis=0) for column in zip(*pieces, strict=True)]
