"""Thread limits, concurrent predictions and parallel searches, judged by counts and not by time."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from joblib import parallel_config
from joblib.externals.loky import get_reusable_executor
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from threadpoolctl import threadpool_limits

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, BLRRegressor
from sklearn_blr.backend import HOST, blocks
from tests.backend.test_blocks import blas_threads, process_limit
from tests.latent import models as latent
from tests.tables import estimator_for, make_table

pytestmark = pytest.mark.own_chains

N_CALLERS = 4


@pytest.fixture(autouse=True)
def small_blocks_and_quick_switches(monkeypatch):
    monkeypatch.setattr(blocks, "_HOST_BLOCK_BYTES", 2**14)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(function):
    barrier = threading.Barrier(N_CALLERS, timeout=60)

    def call(_):
        barrier.wait()
        return function()

    with process_limit(2), ThreadPoolExecutor(N_CALLERS) as pool:
        results = list(pool.map(call, range(N_CALLERS)))
        assert set(blas_threads()) == {2}
    return results


def n_block_threads():
    shares = blocks.share_blocks(lambda _: threading.get_ident(), [slice(0)] * 64, HOST)
    return len(set(shares))


def supervised(model, task="regression", n_features=4, container=np.asarray, method="fit"):
    X, y = make_table(task, 60, n_features)
    return getattr(model, method)(container(X), y), container(np.tile(X, (10, 1)))


def unsupervised(name):
    model = latent.fitted(name)
    return model, np.tile(latent.rows_for(model), (20, 1))


FITTED = {
    **{
        task: lambda task=task: supervised(estimator_for(task), task)
        for task in ("regression", "binary", "softmax", "poisson")
    },
    "wide": lambda: supervised(BLRRegressor(), n_features=300, container=sparse.csr_array),
    "network": lambda: supervised(BLRRegressor(hidden_layer_sizes=2, max_iter=2)),
    "ivon": lambda: supervised(BLRRegressor(hidden_layer_sizes=2, solver="ivon", max_iter=2)),
    "modes": lambda: supervised(BLRMixtureOptimizer(BLRRegressor(), random_state=0)),
    "lazy stream": lambda: supervised(BLRRegressor(), method="partial_fit"),
    **{
        name: lambda name=name: unsupervised(name)
        for name in ("kalman", "chain", "mixture_vb", "experts", "ons")
    },
}


@pytest.mark.filterwarnings("ignore:The fit did not converge", "ignore:.*learns no posterior")
@pytest.mark.parametrize("name", FITTED)
def test_a_model_s_first_predictions_may_be_concurrent(name):
    model, X = FITTED[name]()
    spread = {"return_std": True} if hasattr(model, "predict_dist") else {}

    def predict(model):
        return getattr(model, "predict_proba", model.predict)(X, **spread)

    results = together(lambda: predict(model))
    assert_allclose(results, [predict(model)] * N_CALLERS, rtol=1e-9)


def test_concurrent_fits_equal_a_lone_one_and_restore_the_limit():
    X, y = make_table("binary", 3000, 8)
    before = threading.active_count()
    results = together(lambda: BLRClassifier().fit(X, y).coef_)
    assert_allclose(results, [BLRClassifier().fit(X, y).coef_] * N_CALLERS, rtol=1e-9)
    assert threading.active_count() <= before


@pytest.mark.parametrize("name", ["mixture_vb", "chain"])
def test_concurrent_starts_by_k_means_restore_the_limit(name):
    for _ in range(3):
        together(lambda: latent.fitted(name))


FORK = """
import os, signal, threading
from threadpoolctl import threadpool_limits
from sklearn_blr.backend import HOST, blocks

threadpool_limits(2)
inside = threading.Event()

def hold():
    with blocks.borrow_blas_threads(), blocks.steady_blas():
        inside.set()
        threading.Event().wait()

threading.Thread(target=hold, daemon=True).start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(20)
    os._exit(len(blocks.share_blocks(len, [slice(0)] * 8, HOST)))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It forks a process that has threads.")
def test_a_child_that_is_forked_during_a_fit_gets_its_threads_back():
    assert subprocess.check_output([sys.executable, "-c", FORK], text=True).strip() == "2"


def test_refused_rows_restore_the_limit():
    model, X = FITTED["binary"]()
    X[-1] = np.nan
    with threadpool_limits(3):
        for call in (model.predict, lambda X: clone(model).fit(X, np.arange(len(X)) % 2)):
            with pytest.raises(ValueError, match="NaN"):
                call(X)
            assert set(blas_threads()) == {3}


def test_a_limit_of_one_starts_no_thread(monkeypatch):
    X, y = make_table("binary", 3000, 8)
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("A thread was started."))
    with threadpool_limits(1):
        BLRClassifier().fit(X, y).predict_proba(X, return_std=True)


def test_a_search_on_threads_adds_none_while_both_jobs_run():
    barrier, X_and_y = threading.Barrier(2, timeout=60), make_table("binary", 600)

    def scorer(*_):
        with blocks.borrow_blas_threads():  # as in the midst of a fit
            barrier.wait()
            count = n_block_threads()
            barrier.wait()
        return count

    search = GridSearchCV(BLRClassifier(), {}, scoring=scorer, cv=2, n_jobs=2, refit=False)
    with process_limit(2), parallel_config("threading"):
        assert search.fit(*X_and_y).best_score_ == 1
        assert set(blas_threads()) == {2}


def test_a_loky_worker_keeps_to_the_limit_in_its_environment():
    """joblib sets OMP_NUM_THREADS and its kin there, by default to the cores for each job."""

    def scorer(*_):
        shares = blocks.share_blocks(lambda _: threading.get_ident(), [slice(0)] * 64, HOST)
        return len(set(shares))

    # With one split, only one of the workers has to import the library.
    split = ShuffleSplit(1, random_state=0)
    search = GridSearchCV(BLRClassifier(), {}, scoring=scorer, cv=split, n_jobs=2, refit=False)
    try:
        with parallel_config("loky", inner_max_num_threads=1):
            assert search.fit(*make_table("binary")).best_score_ == 1
    finally:
        get_reusable_executor(reuse=True).shutdown()
