"""Sparse rows on a device, against SciPy and against fits of the same rows, dense, on the host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, leave_one_out
from sklearn_blr.backend import to_host
from tests.backend.parity import assert_on_the_device, every_prediction
from tests.tables import (
    MINIBATCH_SOLVERS,
    TASKS,
    estimator_for,
    make_table,
    mean_and_std,
    posterior_gap,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:The fit did not converge", "ignore:.*learns no posterior"
)


@pytest.fixture(autouse=True)
def three_blocks(limit_blocks):
    limit_blocks(16)


def table_with_empty_rows(task, n_features=4):
    """The first and the last row are empty, and so is the whole of the middle block."""
    X, y = make_table(task, 48, n_features)
    X[np.abs(X) < 0.6] = 0
    X[[0, *range(16, 32), -1]] = 0
    return X, y, np.linspace(0, 2, len(y))


def sparse_on(device, X):
    return device.move(sparse.csr_array(X))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32, bool])
def test_the_matrix_against_scipy_s(device, dtype):
    X, rng = (
        sparse.csr_array((3 * table_with_empty_rows("binary")[0]).astype(dtype)),
        np.random.default_rng(0),
    )
    ours, picked, shift = device.move(X), rng.integers(48, size=20), np.array([0, 2.5, 0, -1])
    cuts = slice(None), slice(5, 40), slice(16, 32), slice(3, None, 7)
    pairs = [(ours[rows, :], X[rows]) for rows in cuts] + [(ours.take(picked), X[picked])]
    pairs += [(ours.minus_row(shift)[5:40, :], sparse.csr_array(X.toarray() - shift)[5:40])]
    pairs += [(ours[16:32, :].minus_row(shift), sparse.csr_array(np.tile(-shift, (16, 1))))]
    for matrix, expected in pairs:
        right, left = (rng.standard_normal((size, 3)) for size in expected.shape[::-1])
        assert_array_equal(to_host(matrix).toarray(), expected.toarray())
        assert_array_equal(to_host(matrix.toarray()), expected.toarray())
        products = matrix @ device.move(right), matrix.transposed_times(device.move(left))
        assert_on_the_device(device, products, (expected @ right, expected.T @ left), 1e-12)


@pytest.mark.parametrize(
    ("task", "covariance_type"),
    [(task, kind) for task in TASKS for kind in ("full", "diag")]
    + [("softmax", "block"), ("heteroscedastic", "full"), ("student_t", "diag")],
)
def test_a_linear_fit_and_its_predictions(device, task, covariance_type):
    X, y, weight = table_with_empty_rows(task)
    model, expected = (estimator_for(task, covariance_type=covariance_type, tol=0.01) for _ in "ab")
    model.fit(sparse_on(device, X), y, weight)
    assert posterior_gap(model, expected.fit(X, y, weight)) < 1e-4
    X, y = (X, y) if task in TASKS else (X[:2], y[:2])
    results = every_prediction(expected, sparse_on(device, X), device.move(y))
    assert_on_the_device(device, results, every_prediction(expected, X, y))


@pytest.mark.parametrize("offset", [0, 1e7])
@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("regression", {}),
        ("binary", {"solver": "newton"}),
        ("binary", {"covariance_type": "diag"}),
        ("binary", {"batch_size": 16}),
        ("poisson", {"exposure_col": 1}),
        ("regression", {"hidden_layer_sizes": 2, "max_iter": 6}),
        ("softmax", {"hidden_layer_sizes": 2, "solver": "vogn", "batch_size": 8}),
    ],
    ids=str,
)
def test_integers_from_the_host_and_a_column_far_from_zero(device, task, parameters, offset):
    X, y, _ = table_with_empty_rows(task)
    X = (4 * X + [0, 20 * ("exposure_col" in parameters), offset, 0]).astype(np.int32)
    model = estimator_for(task, **({"max_iter": 3, "random_state": 0} | parameters))
    expected = mean_and_std(model.fit(X, y), X)
    model.set_params(device="cuda").fit(sparse.csr_array(X), y)
    assert_allclose(mean_and_std(model, X), expected, rtol=1e-5, atol=1e-7)
    predict = getattr(model, "predict_proba", model.predict)
    assert_on_the_device(device, predict(sparse_on(device, X), return_std=True), expected)


@pytest.mark.parametrize(
    ("solver", "sizes"),
    [(solver, 3) for solver in ("gauss_newton", *MINIBATCH_SOLVERS)] + [("sgd", ()), ("vogn", ())],
)
def test_networks_and_minibatch_solvers(device, solver, sizes):
    X, y, weight = table_with_empty_rows("regression")
    options = {"hidden_layer_sizes": sizes, "solver": solver, "max_iter": 3, "random_state": 0}
    model = estimator_for("regression", **options)
    expected = every_prediction(model.fit(X, y, weight), X, y)
    model.fit(X := sparse_on(device, X), y, weight)
    assert_on_the_device(device, every_prediction(model, X, device.move(y)), expected)


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_a_wide_table(device, task):
    X, y, weight = table_with_empty_rows(task, 260)
    model, expected = (estimator_for(task, tol=0.02) for _ in "ab")
    model.fit(sparse_on(device, X), y, weight)
    assert posterior_gap(model, expected.fit(X, y, weight)) < 1e-4
    # A regressor draws weights along singular vectors, and rounding decides the sign of the
    # intercept's. Two fits therefore share the covariance of their draws, but not the draws.
    scale = np.outer(expected.posterior_.std, expected.posterior_.std)
    ours, theirs = (fit.posterior_.covariance() / scale for fit in (model, expected))
    assert_allclose(ours, theirs, rtol=0, atol=1e-4)
    on_device = sparse_on(device, X), device.move(y)
    results = every_prediction(model, *on_device)
    theirs = every_prediction(expected, X, y, sample_y=False)
    assert_on_the_device(device, results[: len(theirs)], theirs, 1e-4)
    # One fit gives the same draws on both devices.
    assert_on_the_device(device, results, every_prediction(model, X, y), 1e-4)


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("regression", {}),
        ("binary", {}),
        ("binary", {"covariance_type": "diag"}),
        ("binary", {"solver": "ivon", "max_iter": 2, "random_state": 0}),
    ],
    ids=str,
)
def test_a_stream(device, task, parameters):
    X, y, _ = table_with_empty_rows(task)
    model, expected = (estimator_for(task, tol=0.01, **parameters) for _ in "ab")
    for rows in (slice(0, 16), slice(16, 32), slice(32, 33), slice(33, 48)):
        model.partial_fit(sparse_on(device, X[rows]), y[rows])
        assert posterior_gap(model, expected.partial_fit(X[rows], y[rows])) < 1e-4


@pytest.mark.parametrize(("task", "n_features"), [*((t, 4) for t in TASKS), ("regression", 260)])
def test_leave_one_out(device, task, n_features):
    X, y, weight = table_with_empty_rows(task, n_features)
    model = estimator_for(task).fit(X, y, weight)
    scores = leave_one_out(model, sparse_on(device, X), y, weight)
    assert_on_the_device(device, scores.values(), leave_one_out(model, X, y, weight).values())


def test_a_mixture(device):
    X, y, _ = table_with_empty_rows("binary", 2)
    model = BLRMixtureOptimizer(BLRClassifier(random_state=0), n_components=2)
    ours, theirs = (model.fit(rows, y).predict_proba(rows) for rows in (sparse_on(device, X), X))
    assert_on_the_device(device, [ours], [theirs], 1e-4)


def test_nan_is_named(device):
    X, y, _ = table_with_empty_rows("binary")
    model = BLRClassifier().fit(X, y)
    X[40, 2] = np.nan
    fit, stream = BLRClassifier().fit, model.partial_fit
    for call in (model.predict, model.predict_proba, lambda X: fit(X, y), lambda X: stream(X, y)):
        with pytest.raises(ValueError, match="NaN in column 2"):
            call(sparse_on(device, X))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("container", ["csr_matrix", "csc_matrix", "coo_matrix", "csr_array"])
def test_cupy_s_own_sparse_matrices(device, container):
    import cupyx.scipy.sparse

    X, y, _ = table_with_empty_rows("binary")
    given = getattr(cupyx.scipy.sparse, container)(sparse.csr_array(X))
    ours, theirs = (BLRClassifier().fit(rows, y).predict_proba(rows) for rows in (given, X))
    assert_on_the_device(device, [ours], [theirs])
