"""Two worker processes on loopback. It is one test, so that the cluster starts only once."""

import gc
import os
import signal
import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client, LocalCluster, wait
from numpy.testing import assert_allclose, assert_array_equal

from sklearn_blr import BLRClassifier, BLRRegressor
from tests.estimators.dask import test_row_order as order
from tests.estimators.dask.pieces import (
    AWKWARD,
    assert_same_posterior,
    cut,
    fit_both,
    of_unknown_length,
)
from tests.tables import make_table

# Nothing reads these samples, and taking them costs more than the tasks do.
NO_MONITORING = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.interval": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.worker.memory.monitor-interval": "1h",
}


@pytest.fixture
def client(tmp_path):
    with (
        dask.config.set(NO_MONITORING),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path,
        ) as cluster,
        Client(cluster) as client,
    ):
        client.run(gc.disable)  # The workers would scan their imports again and again.
        yield client


def check_awkward_partitions():
    X, y = make_table("binary")
    X, y, n_zeros = X[np.argsort(y)], np.sort(y), int(np.sum(y == 0))
    lengths = (0, n_zeros - 1, 1, 0, 120 - n_zeros)
    lazy_X, lazy_y = (of_unknown_length(cut(part, lengths)) for part in (X, y))
    model = BLRClassifier().fit(lazy_X, lazy_y)
    assert_same_posterior(model, BLRClassifier().fit(X, y))
    lazy = model.predict_proba(lazy_X, return_std=True)
    assert_allclose(dask.compute(*lazy), model.predict_proba(X, return_std=True))
    assert model.score(lazy_X, lazy_y) == pytest.approx(np.mean(model.predict(X) == y))


def check_row_caches_that_stay_on_the_workers():
    fit_both(BLRRegressor("gamma"), *make_table("gamma"), lengths=(50, 0, 70))
    X, y = make_table("regression", n_features=1)
    fit_both(BLRRegressor(hidden_layer_sizes=1, random_state=0), X, y + np.tanh(2 * X[:, 0]))


def check_row_order():
    frame = dd.from_pandas(order.TABLE, 6)
    model = BLRRegressor().fit(frame[["x"]], frame["y"])
    order.check_a_shuffled_frame(order.SHUFFLES["merge"](frame), model)
    assert_allclose(model.predict(frame.loc[150:][["x"]]).compute(), order.TABLE["y"][150:], 1e-6)


def check_nan():
    X, y = make_table("regression")
    X[100, 2] = np.nan
    with pytest.raises(ValueError, match=r"(?s)NaN in column 2.*partition 4"):
        BLRRegressor().fit(cut(X, AWKWARD), y)


def check_that_no_rows_come_to_the_client():
    """This process is the scheduler too, so nothing that the workers send goes unseen."""
    rng = da.random.default_rng(0)
    X = rng.standard_normal((1_000_000, 4), chunks=(500_000, 4))
    y = X[:, 0] + rng.standard_normal(1_000_000, chunks=500_000) > 0
    tracemalloc.start()
    try:
        model = BLRClassifier().fit(X, y)
        accuracy, peak = model.score(X, y), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert accuracy == pytest.approx(0.75, abs=0.005)
    assert peak < X.nbytes / 4 / 2  # one column of one partition


def check_a_lost_worker(client, marker):
    X, y = make_table("gamma")
    lengths, pids = (20, 40, 60), set(client.run(os.getpid).values())
    kept = cut(X, lengths).persist()
    wait(kept)
    for nanny in client.cluster.workers.values():
        nanny.close_gracefully()  # A new worker would spend seconds on its imports.

    def read(block, block_id):
        """The fourth reading of the first partition kills the worker that holds it."""
        if block_id[0] == 0:
            with marker.open("a") as file:
                file.write("x")
            if marker.stat().st_size == 4 and os.getpid() in pids:
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return block

    undisturbed = BLRRegressor("gamma").fit(kept, y)
    model = BLRRegressor("gamma").fit(kept.map_blocks(read, meta=X[:0]), y)
    assert len(pids - set(client.run(os.getpid).values())) == 1
    assert_array_equal(model.posterior_.mean, undisturbed.posterior_.mean)
    assert_same_posterior(model, BLRRegressor("gamma").fit(X, y))


def test_on_two_processes(client, tmp_path):
    check_awkward_partitions()
    check_row_caches_that_stay_on_the_workers()
    check_row_order()
    check_nan()
    check_that_no_rows_come_to_the_client()
    check_a_lost_worker(client, tmp_path / "readings")
