"""Weights, temperature, scaling and warm starts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

from sklearn_blr import BLRClassifier, BLRRegressor
from tests.tables import TASKS, estimator_for, make_table, mean_and_std, posterior_gap

each_task = pytest.mark.parametrize("task", TASKS)


@each_task
@pytest.mark.parametrize("covariance_type", ["full", "block", "diag"])
def test_weights_count_as_copies(task, covariance_type):
    X, y = make_table(task)
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    X[:, 0] = np.where(counts > 0, X[:, 0] > 0, 9)  # Two-valued, but for rows that do not count.
    weighted = estimator_for(task, covariance_type=covariance_type).fit(X, y, counts)
    repeated = estimator_for(task, covariance_type=covariance_type)
    repeated.fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert posterior_gap(weighted, repeated) < 1e-7
    assert weighted.elbo_ == pytest.approx(repeated.elbo_)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 3.0}])
def test_class_weights_multiply_the_loss_as_sample_weights_do(class_weight):
    X, y = make_table("binary")
    weight = np.linspace(0.5, 2, len(y))
    by_class = weight.sum() / (2 * np.bincount(y, weight)) if class_weight == "balanced" else [3, 1]
    model = BLRClassifier(class_weight=class_weight, prior_precision=1).fit(X, y, weight)
    copies = BLRClassifier(prior_precision=1).fit(X, y, weight * np.take(by_class, y))
    assert_allclose(model.posterior_.mean, copies.posterior_.mean, rtol=1e-9)


@each_task
def test_temperature_divides_the_loss(task):
    X, y = make_table(task)
    warm, halved = estimator_for(task, temperature=2).fit(X, y), estimator_for(task).fit(X, y, 0.5)
    assert_allclose(mean_and_std(warm, X), mean_and_std(halved, X), atol=1e-8)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_a_rare_column_is_shrunk_and_has_no_units(container):
    """Three rows that a column fits by chance must not give it the weight of least squares."""
    X, y = make_table("regression", 2000)
    rare = np.zeros(2000)
    rare[:3], y[:3] = [1.0, 1.1, 0.9], y[:3] + 3
    X = np.c_[X, rare]
    model = estimator_for("regression", prior_precision=100).fit(container(X), y)
    assert 0 < model.coef_[-1] < 0.3 * np.linalg.lstsq(np.c_[np.ones(2000), X], y)[0][-1]
    other = clone(model).fit(container(X * [1, 1, 1, 1, -1e4]), y)
    assert_allclose(other.coef_ * [1, 1, 1, 1, -1e4], model.coef_, rtol=1e-6)


def test_standardising_uses_a_range_the_size_of_the_non_zeros_or_an_sd():
    X, y = make_table("binary", 20_000)  # Several blocks of rows.
    X = np.tile(X, 4)
    X[:, 0] = np.where(X[:, 0] > 2, 7.0, 3.0)
    X[:, 1] = np.arange(len(y)) > 15_000
    X[:, 2] = X[:, 1]
    X[0, 2] = -1  # Two values in every block, but three in all.
    amount = np.mean(X[:, 2] ** 2) ** (0.5 / 1.01)  # One mostly-zero column nearly keeps its size.
    scales = np.r_[4, 1, amount, X[:, 3:].std(axis=0)]
    model = BLRClassifier(prior_precision=50).fit(X, y)
    raw = BLRClassifier(prior_precision=50 * scales**2, standardize=False).fit(X, y)
    assert posterior_gap(model, raw) < 1e-6


@each_task
@pytest.mark.parametrize("standardize", [True, False])
def test_a_learnt_precision_can_be_given_back(task, standardize):
    X, y = make_table(task)
    X = X * [1, 20, 5, 0.5]
    learnt = estimator_for(task, standardize=standardize, solver="von").fit(X, y)
    fixed = clone(learnt).set_params(prior_precision=learnt.prior_precision_)
    assert posterior_gap(fixed.fit(X, y), learnt) < 1e-3
    assert fixed.elbo_ == pytest.approx(learnt.elbo_, abs=1e-3)


@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_classes", "expected"),
    [
        (4, 2047, 2, "full"),
        (4, 20_000, 2, "full"),  # With one output, the smaller of rows and weights counts.
        (20, 64, 10, "full"),
        (20, 300, 10, "block"),
        (100, 420, 50, "rotated"),
        (12, 2100, 3, "implicit"),
    ],
)
def test_auto_never_takes_a_diagonal_covariance(n_rows, n_features, n_classes, expected):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((n_rows, n_features)), np.arange(n_rows) % n_classes
    model = BLRClassifier(prior_precision=1, solver="newton", tol=1e9).fit(X, y)
    assert model.covariance_type_ == expected


@each_task
@pytest.mark.parametrize("covariance_type", ["full", "block", "diag"])
def test_a_warm_start_saves_steps_and_keeps_the_answer(task, covariance_type):
    X, y = make_table(task, 400)
    cold = estimator_for(task, covariance_type=covariance_type, tol=1e-3).fit(X, y)
    warm = estimator_for(task, **cold.get_params()).set_params(warm_start=True)
    warm.fit(X[:380], y[:380]).fit(X, y)
    assert posterior_gap(warm, cold) < 5e-3
    assert warm.n_iter_ <= cold.n_iter_
    assert warm.fit(X, y).n_iter_ == 1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@each_task
def test_a_warm_start_continues_the_plain_rule(task):
    X, y = make_table(task)
    whole = estimator_for(task, learning_rate=0.2, max_iter=4).fit(X, y)
    parts = estimator_for(task, learning_rate=0.2, max_iter=2, warm_start=True).fit(X, y).fit(X, y)
    assert posterior_gap(parts, whole) < 1e-8


@each_task
@pytest.mark.parametrize("change", [{"covariance_type": "diag"}, {"fit_intercept": False}])
def test_a_warm_start_survives_a_change_of_model(task, change):
    X, y = make_table(task)
    model = estimator_for(task, warm_start=True).fit(X, y)
    assert (
        posterior_gap(model.set_params(**change).fit(X, y), estimator_for(task, **change).fit(X, y))
        < 1e-3
    )
    defaults = {name: estimator_for(task).get_params()[name] for name in change}
    assert (
        posterior_gap(model.set_params(**defaults).fit(X, y), estimator_for(task).fit(X, y)) < 1e-3
    )


def test_a_warm_start_needs_the_same_columns_and_classes():
    X, y = make_table("softmax")
    with pytest.raises(ValueError, match="warm_start"):
        BLRClassifier(warm_start=True).fit(X, y).fit(X, y + 1)
    with pytest.raises(ValueError, match="expecting 4 features"):
        BLRRegressor(warm_start=True).fit(X, y).fit(X[:, :2], y)
