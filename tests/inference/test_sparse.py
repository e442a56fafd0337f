"""Sparse X gives the answer of dense X, without becoming dense."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from sklearn_blr import BLRMixtureOptimizer, leave_one_out
from tests.tables import LIKELIHOODS, TASKS, estimator_for, make_table, mean_and_std, posterior_gap


def holed_table(task, n_rows=80, n_features=5):
    """With an empty row, an empty column and a two-valued one."""
    X, y = make_table(task, n_rows, n_features)
    X[np.abs(X) < 0.7] = X[3] = X[:, 2] = 0
    X[:, 1] = X[:, 1] > 0
    return X, y


def assert_as_dense(task, X, y, weight=None, tolerance=1e-4, **parameters):
    model = estimator_for(task, **parameters).fit(X, y, weight)
    expected = estimator_for(task, **parameters).fit(X.toarray(), y, weight)
    assert posterior_gap(model, expected) < tolerance
    if task not in ("quantile", "hinge"):
        ours, theirs = mean_and_std(model, X), mean_and_std(expected, X.toarray())
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        assert ours.dtype == theirs.dtype


@pytest.mark.parametrize(
    ("task", "covariance_type"),
    [*product([*TASKS, "poisson"], ["full", "diag"]), ("softmax", "block")],
)
def test_each_covariance_with_some_weights_zero(task, covariance_type):
    X, y = holed_table(task)
    weight = np.arange(80) % 3
    assert_as_dense(task, sparse.csr_array(X), y, weight, 1e-3, covariance_type=covariance_type)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_each_likelihood(name):
    X, y = holed_table(name)
    assert_as_dense(name, sparse.csc_matrix(X), y)


@pytest.mark.parametrize("prior", ["ard", "horseshoe"])
def test_each_prior(prior):
    X, y = holed_table("regression")
    assert_as_dense("regression", sparse.csr_array(X), y, prior=prior)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("task", ["regression", "binary"])
def test_a_column_with_a_huge_offset(task, covariance_type):
    X, y = holed_table(task)
    X[:, 0] += 1e9
    assert_as_dense(task, sparse.csr_array(X), y, tolerance=1e-3, covariance_type=covariance_type)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_duplicate_entries_are_summed_and_left_in_place(covariance_type):
    X, y = holed_table("binary")
    one = sparse.csr_array(X)
    halves = one.data.repeat(2) / 2
    X = sparse.csr_array((halves.copy(), one.indices.repeat(2), 2 * one.indptr), shape=one.shape)
    assert_as_dense("binary", X, y, covariance_type=covariance_type)
    assert_array_equal(X.data, halves)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("dtype", [np.int8, np.int64, bool, np.float32])
def test_other_dtypes(dtype, covariance_type):
    X, y = holed_table("regression")
    X = sparse.csr_array((30 * X).astype(dtype))  # The squares overflow an int8.
    assert_as_dense("regression", X, y, covariance_type=covariance_type)


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_far_more_features_than_rows(task):
    X, y = holed_table(task, 30, 300)
    assert_as_dense(task, sparse.csr_array(X), y, tolerance=1e-3)


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("solver", ["gauss_newton", "ivon"])
@pytest.mark.parametrize("task", [*TASKS, "poisson"])
def test_networks(task, solver):
    X, y = holed_table(task, 40)
    options = {"hidden_layer_sizes": 3, "solver": solver, "max_iter": 4, "random_state": 0}
    assert_as_dense(task, sparse.csr_array(X), y, **options)


def test_the_mixture_and_leave_one_out():
    X, y = holed_table("binary", 40)
    results = []
    for data in (X, sparse.csr_array(X)):
        mixture = BLRMixtureOptimizer(n_components=2, random_state=0).fit(data, y)
        scores = leave_one_out(estimator_for("binary").fit(data, y), data, y)
        results.append([mixture.predict_proba(data)[:, 1], *scores.values()])
    assert_allclose(*results, atol=1e-3)


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize(
    ("task", "n_rows", "method", "parameters"),
    [
        ("regression", 2500, "fit", {}),
        ("binary", 2500, "fit", {}),
        ("binary", 2500, "partial_fit", {}),
        ("binary", 300, "fit", {}),
        ("binary", 2500, "fit", {"hidden_layer_sizes": 2, "batch_size": 1250}),
    ],
    ids=str,
)
def test_a_very_wide_x_is_never_made_dense(task, n_rows, method, parameters):
    n_features = 15_000_000 // n_rows
    X = sparse.random_array((n_rows, n_features), density=5 / n_features, format="csr", rng=0)
    y = make_table(task, n_rows)[1]
    model = estimator_for(task, max_iter=1, random_state=0, **parameters)
    tracemalloc.start()
    try:
        assert np.isfinite(mean_and_std(getattr(model, method)(X, y), X)).all()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < np.prod(X.shape) * X.dtype.itemsize / 2
