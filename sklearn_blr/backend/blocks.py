"""Split rows into blocks that fit the CPU cache, and process the blocks in parallel threads.

The threads are taken from BLAS, so that the total stays within the user's limit.
"""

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

# Bytes of working memory for a block on the host. A larger block would not fit the CPU cache, and a
# smaller one would spend more of its time in Python.
_HOST_BLOCK_BYTES = 2**22
# Bytes of working memory for a block on a device. The block is large, so that launching a kernel
# takes little time compared with running it.
_DEVICE_BLOCK_BYTES = 2**30
# The fewest bytes that a row is assumed to need on a device, which covers its quadrature nodes.
_DEVICE_ROW_BYTES = 2**11

# True inside a task that must not start threads of its own.
_is_single_threaded = ContextVar("is_single_threaded", default=False)


def even_slices(size: int, count: int) -> list[slice]:
    """Split ``range(size)`` into `count` consecutive slices of nearly equal length."""
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def row_blocks(n_rows: int, row_bytes: int, device: Device, min_rows: int = 1) -> list[slice]:
    """Split rows into even blocks, given the bytes of working memory that one row needs.

    The target size of a block is at least `min_rows`, except on a GPU that is short of memory.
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
    """Return the controller of BLAS's threads. The result is cached, as the search is slow."""
    return ThreadpoolController().select(user_api="blas")


def _blas_limit() -> int:
    """Return the number of threads that BLAS may use now."""
    return min((info["num_threads"] for info in _blas().info()), default=1)


class _BlasThreads:
    """Limits BLAS to one thread, so that its threads can be used for blocks instead.

    The scope of a limit depends on the BLAS library and on threadpoolctl's version. A limit may
    apply to one thread or to the whole process, and sometimes only the thread that set it can
    change it. One rule suits all these cases: a thread that finds a limit above one sets it to one,
    and the same thread later restores the original limit.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._borrowers = Counter[int]()  # The depth of nested `borrow` calls, by thread.
        # For each thread that has limited BLAS to one thread, the limit that it found.
        self._original_limits = dict[int, int]()

    @contextmanager
    def borrow(self) -> Iterator[None]:
        """Limit BLAS to one thread within the context. Calls may nest and overlap."""
        thread = threading.get_ident()
        restore = ExitStack()
        try:
            with self.lock:
                self._borrowers[thread] += 1
                if thread not in self._original_limits and (limit := _blas_limit()) > 1:
                    restore.enter_context(_blas().limit(limits=1))
                    if _blas_limit() == 1:
                        self._original_limits[thread] = limit
                        restore.callback(self._original_limits.pop, thread)
                    else:  # Only another thread may change the limit, so BLAS keeps its threads.
                        restore.close()
            yield
        finally:
            with self.lock:
                self._borrowers -= Counter([thread])
                restore.close()

    def after_fork(self) -> None:
        """Release the lock and the limits of the threads that a forked child does not inherit."""
        self.lock = threading.Lock()
        thread = threading.get_ident()
        self._borrowers = +Counter({thread: self._borrowers[thread]})
        for gone in self._original_limits.keys() - {thread}:
            _blas().limit(limits=self._original_limits.pop(gone))

    def counts(self) -> tuple[int, int]:
        """Return how many threads the user allows, and how many of them this thread may use."""
        with self.lock:
            if limit := self._original_limits.get(threading.get_ident()):
                return limit, max(limit - len(self._borrowers), 0) + 1
            return max(self._original_limits.values(), default=0) or _blas_limit(), 1


_threads = _BlasThreads()
borrow_blas_threads = _threads.borrow
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_threads.after_fork)


@contextmanager
def steady_blas() -> Iterator[None]:
    """Keep other threads from changing BLAS's limit within the context.

    Use this around foreign code that saves and restores the limit, such as KMeans. Such code could
    otherwise save a temporary limit of one, and restore it for good.
    """
    with _threads.lock:
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Run BLAS and blocks in one thread, for a task whose scheduler already uses every core."""
    token = _is_single_threaded.set(True)
    try:
        with borrow_blas_threads():
            yield
    finally:
        _is_single_threaded.reset(token)


def _runs(items: list[T], max_runs: int) -> list[list[T]]:
    """Split `items` into at most `max_runs` lists of consecutive items."""
    return [items[run] for run in even_slices(len(items), min(max_runs, len(items)))]


def share_blocks(
    function: Callable[[list[slice]], T], blocks: list[slice], device: Device
) -> list[T]:
    """Call `function` on lists of consecutive blocks in parallel. Return the results in order.

    Each list is a *share*. There is one for each thread that BLAS is allowed, or one in all on a
    device.
    """
    if len(blocks) == 1 or not device.is_host or _is_single_threaded.get():
        return [function(blocks)]

    def run_shares(shares: list[list[slice]]) -> list[T]:
        with one_thread():
            return [function(share) for share in shares]

    with borrow_blas_threads():
        # The blocks are grouped by the number of threads allowed, and not by the number that are
        # free. Concurrent callers therefore cannot change the order of a sum, or its rounding.
        allowed, free = _threads.counts()
        first, *others = _runs(_runs(blocks, allowed), free)
        with ThreadPoolExecutor(free) as pool:
            # Copying the context passes NumPy's error state on to the worker threads.
            futures = [pool.submit(copy_context().run, run_shares, run) for run in others]
            return run_shares(first) + [part for future in futures for part in future.result()]


def map_blocks(
    function: Callable[[slice], Iterable[Array]], blocks: list[slice], device: Device
) -> list[Array]:
    """Call `function` on each block, and concatenate each of its results along the rows."""
    if len(blocks) == 1:
        return list(function(blocks[0]))
    shares = share_blocks(lambda share: [function(rows) for rows in share], blocks, device)
    pieces = (piece for share in shares for piece in share)
    return [device.xp.concat(column, axis=0) for column in zip(*pieces, strict=True)]
