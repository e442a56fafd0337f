import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from sklearn_blr import BLRClassifier
from sklearn_blr.backend import HOST
from sklearn_blr.backend.blocks import row_blocks, share_blocks
from tests.tables import make_table


def blas_threads():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


@pytest.mark.parametrize("limit", [1, 2])
def test_blocks_use_no_more_threads_than_blas_may(limit):
    blocks = row_blocks(1000, 2**20, HOST)
    with threadpool_limits(limit):
        shares = share_blocks(lambda share: (threading.get_ident(), share), blocks, HOST)
    assert len({thread for thread, _ in shares}) <= limit
    covered = [row for _, share in shares for rows in share for row in range(1000)[rows]]
    assert covered == list(range(1000))


def test_concurrent_predictions_agree_and_restore_the_thread_limit():
    X, y = make_table("binary", 30_000, 30)
    with threadpool_limits(2):
        before = blas_threads()
        model = BLRClassifier().fit(X, y)
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(model.predict_proba, [X] * 12))
        assert blas_threads() == before
    assert all(np.array_equal(result, results[0]) for result in results)
