import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from sklearn_blr.backend import HOST, blocks
from sklearn_blr.backend.blocks import borrow_blas_threads, row_blocks, share_blocks

BLOCKS = row_blocks(1000, 2**20, HOST)


def blas_threads():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


@pytest.mark.parametrize("limit", [1, 2])
def test_blocks_use_no_more_threads_than_blas_may(limit):
    with threadpool_limits(limit):
        shares = share_blocks(lambda share: (threading.get_ident(), share), BLOCKS, HOST)
    assert len({thread for thread, _ in shares}) <= limit
    covered = [row for _, share in shares for rows in share for row in range(1000)[rows]]
    assert covered == list(range(1000))


def threads_at_work(limit):
    """Each share waits for the others, so that no thread can take two."""
    barrier = threading.Barrier(limit, timeout=60)

    def work(_):
        barrier.wait()
        return threading.get_ident()

    return set(share_blocks(work, BLOCKS, HOST))


@pytest.mark.parametrize("failing", [0, -1], ids=["caller", "helper"])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_gives_the_threads_back(error, failing):
    def work(share):
        assert set(blas_threads()) == {1}
        if BLOCKS[failing] in share:
            raise error

    with threadpool_limits(3):
        with pytest.raises(error):
            share_blocks(work, BLOCKS, HOST)
        assert set(blas_threads()) == {3}
        assert len(threads_at_work(3)) == 3


@contextmanager
def process_limit(count):
    """Set from a thread that ends, since threadpoolctl may let only the setter change a limit."""

    def limit(value):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(threadpool_limits, value, "blas").result()

    before = blas_threads()[0]
    limit(count)
    try:
        yield
    finally:
        limit(before)


def who_and_what(share):
    return threading.get_ident(), share


@pytest.mark.parametrize("leaving", [(0, 1), (1, 0)])
def test_overlapping_callers_restore_the_limit_in_any_order(leaving):
    with process_limit(2), ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        loans = [(pool, borrow_blas_threads()) for pool in (first, second)]
        for pool, loan in loans:
            pool.submit(loan.__enter__).result()
        for pool, loan in (loans[index] for index in leaving):
            pool.submit(loan.__exit__, None, None, None).result()
        assert set(blas_threads()) == {2}


def test_overlapping_callers_start_no_threads_and_keep_their_shares():
    with process_limit(2), ThreadPoolExecutor(1) as other:
        alone = share_blocks(who_and_what, BLOCKS, HOST)
        with borrow_blas_threads():
            other.submit((loan := borrow_blas_threads()).__enter__).result()
            ours = share_blocks(who_and_what, BLOCKS, HOST)
            theirs = other.submit(share_blocks, who_and_what, BLOCKS, HOST).result()
            other.submit(loan.__exit__, None, None, None).result()
    for results, count in ((alone, 2), (ours, 1), (theirs, 1)):
        threads, shares = zip(*results, strict=True)
        assert len(set(threads)) == count
        assert shares == (BLOCKS[:125], BLOCKS[125:])


def test_a_caller_under_another_thread_s_limit_stays_within_it():
    def work(_):
        return threading.get_ident(), max(blas_threads())

    with threadpool_limits(2), ThreadPoolExecutor(1) as other:
        used = dict(other.submit(share_blocks, work, BLOCKS, HOST).result())
        assert sum(used.values()) <= 2
        assert set(blas_threads()) == {2}


class ThreadLocalBlas(threading.local):
    """As threadpoolctl controls MKL, or an OpenBLAS that uses OpenMP."""

    count = 3

    def info(self):
        return [{"num_threads": self.count}]

    @contextmanager
    def limit(self, limits):
        before, self.count = self.count, limits
        yield
        self.count = before


def test_a_limit_of_each_thread_s_own_reaches_the_helpers(monkeypatch):
    blas = ThreadLocalBlas()
    monkeypatch.setattr(blocks, "_blas", lambda: blas)
    assert share_blocks(lambda _: blas.count, BLOCKS, HOST) == [1, 1, 1]
    assert blas.count == 3


def test_nested_blocks_start_no_more_threads():
    def work(share):
        return set(share_blocks(lambda _: threading.get_ident(), share, HOST))

    with threadpool_limits(2):
        assert len(set.union(*share_blocks(work, BLOCKS, HOST))) == 2
