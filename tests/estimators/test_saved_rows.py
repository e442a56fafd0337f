"""A saved model holds no training row, and nothing from which a table's rows follow."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse

from sklearn_blr import BLRGaussianMixture, BLRKalmanRegressor, BLRRegressor, load
from tests.tables import estimator_for, make_table, streamed

DATA = Path(__file__).parents[1] / "data"


def arrays_in(state):
    if isinstance(state, np.ndarray):
        return [state] if state.dtype.kind == "f" else []
    items = state.values() if isinstance(state, dict) else state
    is_container = isinstance(state, dict | list | tuple)
    return [array for item in items for array in arrays_in(item)] if is_container else []


def assert_holds_no_row(model, X):
    """No saved number is an entry of X, and no saved vector is a scaled row, raw or centred."""
    standardized = (X - X.mean(axis=0)) / X.std(axis=0)
    for array in arrays_in(model.__getstate__()):
        assert not np.isin(array, X[X != 0]).any()
        if array.ndim and 0 <= array.shape[-1] - X.shape[1] <= 1 and array.size:
            vectors = array[..., : X.shape[1]].reshape(-1, X.shape[1])
            vectors = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-300)
            for rows in (X, standardized):
                cosines = vectors @ rows.T / np.linalg.norm(rows, axis=1)
                assert not np.any(np.abs(cosines) > 0.995)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("regression", {}),
        ("binary", {}),
        ("student_t", {"covariance_type": "diag"}),
        ("regression", {"solver": "ons"}),
        ("regression", {"hidden_layer_sizes": 2, "max_iter": 5, "random_state": 0}),
    ],
    ids=str,
)
def test_a_stream(task, parameters):
    X, y = make_table(task, 200, 12)
    assert_holds_no_row(streamed(estimator_for(task, **parameters), X, y, 50), X)


@pytest.mark.parametrize("weights", [None, {2: 20}])
def test_a_class_with_one_row_is_no_cell_s_mean(weights):
    X, y = make_table("binary", 200, 12)
    y[77] = 2
    assert_holds_no_row(streamed(estimator_for("binary", class_weight=weights), X, y, 100), X)


def test_a_young_kalman_filter_and_a_mixture():
    X, y = make_table("regression", 100, 12)
    assert_holds_no_row(BLRKalmanRegressor(process_noise=0).partial_fit(X, y), X)
    assert_holds_no_row(streamed(BLRGaussianMixture(2, random_state=0), X, y, 50), X)


def test_a_missing_observation_leaves_a_kalman_filter_no_entry_for_each_row():
    X, y = make_table("regression", 40, 12)
    model = BLRKalmanRegressor(process_noise=[np.nan] + [0] * 12, tol=1).partial_fit(X, y)
    model.partial_fit(np.zeros((1, 12)), [np.nan])
    assert_holds_no_row(model, X)
    assert {n for array in arrays_in(model.__getstate__()) for n in array.shape} == {1, 12, 13}


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_wide_table_leaves_only_an_orthonormal_basis(method, container):
    X, y = make_table("regression", 50, 300)
    model = getattr(BLRRegressor(), method)(container(X), y)
    assert_holds_no_row(model, X)
    space = model.__getstate__()["fit"]["record"]["narrowed"]["span"]
    assert_equal(space["loadings"], np.eye(49))
    if container is np.asarray:
        assert_allclose(space["stored"] @ space["stored"].T, np.eye(49), atol=1e-9)


def test_older_files_drop_their_rows_when_saved_again():
    def again(name):
        return pickle.loads(pickle.dumps(load(DATA / f"{name}.npz")))

    assert load(DATA / "format_3" / "stream.npz")._stream.recent
    assert not again("format_3/stream")._stream.recent
    assert load(DATA / "latent_format_3" / "kalman.npz")._window.y.size == 48
    assert again("latent_format_3/kalman")._window is None
    loadings = again("format_3/wide_sparse")._result.mode.q.covariance.space.loadings
    assert_equal(loadings, np.eye(len(loadings)))
