"""Networks as their users see them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse, stats
from scipy.special import softmax
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_wine, make_moons
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import log_loss, root_mean_squared_error

from sklearn_blr import BLRClassifier, BLRRegressor, summary
from sklearn_blr.metrics import interval_coverage
from tests.tables import TASKS, estimator_for, make_table, mean_and_std

short = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
both_solvers = pytest.mark.parametrize("solver", ["gauss_newton", "ivon"])


def brief(task, solver, **parameters):
    settings = {"hidden_layer_sizes": (4, 3), "max_iter": 8, "random_state": 0} | parameters
    return estimator_for(task, solver=solver, **settings)


def through_layers(model, X):
    for depth, (weights, biases) in enumerate(zip(model.coefs_, model.intercepts_, strict=True)):
        X = (np.tanh(X) if depth else X) @ weights + biases
    return X


def wave(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-3, 3, (n_rows, 1))
    return X, np.sin(2 * X[:, 0]) + 0.2 * rng.standard_normal(n_rows)


@both_solvers
def test_a_curve_and_its_noise_are_learnt_and_doubt_grows_away_from_the_rows(solver):
    model = BLRRegressor(hidden_layer_sizes=20, solver=solver, random_state=0).fit(*wave(1000, 0))
    X, y = wave(2000, 1)
    assert root_mean_squared_error(np.sin(2 * X[:, 0]), model.predict(X)) < 0.08
    assert 0.86 < interval_coverage(y, model.predict_dist(X)) < 0.94
    near, far = (model.predict_dist(rows).epistemic_std() for rows in (X, [[-8.0], [8.0]]))
    assert far.min() > (3 if solver == "gauss_newton" else 1) * np.median(near)


@both_solvers
def test_pure_noise_is_predicted_as_noise(solver):
    table = np.random.default_rng(0).standard_normal((2300, 6))
    X, y = table[:, 1:], table[:, 0]
    model = BLRRegressor(hidden_layer_sizes=20, solver=solver, random_state=0).fit(X[:300], y[:300])
    truth = stats.norm.logpdf(y[300:]).mean()
    assert model.predict_dist(X[300:]).logpdf(y[300:]).mean() > truth - 0.03


def test_a_deep_relu_network_learns_its_noise_at_ivon_s_default_rate():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3000, 3))
    truth = stats.norm(X[:, 0] * X[:, 1], 0.3 * np.exp(X[:, 2] / 2))
    y = truth.rvs(random_state=rng)
    options = {"hidden_layer_sizes": (50, 50), "activation": "relu", "max_iter": 20}
    model = BLRRegressor("heteroscedastic", solver="ivon", random_state=0, **options)
    dist = model.fit(X[:2000], y[:2000]).predict_dist(X[2000:])
    assert dist.logpdf(y[2000:]).mean() > truth.logpdf(y)[2000:].mean() - 0.2
    assert stats.spearmanr(dist.std(), truth.std()[2000:]).statistic > 0.7
    assert 0.86 < interval_coverage(y[2000:], dist) < 0.94


def test_few_rows_for_each_feature_get_a_short_fit_that_is_enough():
    X, y = load_wine(return_X_y=True)
    network = BLRClassifier(hidden_layer_sizes=20, random_state=0)
    ours, linear = (
        log_loss(y[1::2], model.fit(X[::2], y[::2]).predict_proba(X[1::2]))
        for model in (network, BLRClassifier())
    )
    assert network.n_iter_ == 1200 / 2  # The 89 rows make two batches.
    assert ours < linear


def test_diabetes_is_not_overfitted():
    X, y = load_diabetes(return_X_y=True)
    ours, linear = (
        root_mean_squared_error(y[300:], model.fit(X[:300], y[:300]).predict(X[300:]))
        for model in (BLRRegressor(hidden_layer_sizes=50, random_state=0), BayesianRidge())
    )
    assert ours < 1.03 * linear


@pytest.mark.parametrize("activation", ["tanh", "relu", "gelu"])
def test_a_curved_boundary_is_learnt(activation):
    X, y = make_moons(1300, noise=0.2, random_state=0)
    ours, linear = (
        log_loss(y[300:], model.fit(X[:300], y[:300]).predict_proba(X[300:]))
        for model in (
            BLRClassifier(hidden_layer_sizes=12, activation=activation, random_state=0),
            BLRClassifier(),
        )
    )
    assert ours < linear / 2


@short
@pytest.mark.parametrize(
    ("task", "parameters", "expected"),
    [
        ("regression", {}, "gauss_newton"),
        ("binary", {}, "gauss_newton"),
        ("softmax", {}, "ivon"),
        ("softmax", {"covariance_type": "full"}, "gauss_newton"),
        ("regression", {"hidden_layer_sizes": (50, 50)}, "ivon"),
        ("regression", {"batch_size": 16}, "ivon"),
        ("regression", {"covariance_type": "diag"}, "ivon"),
    ],
)
def test_auto_goes_by_size_and_task(task, parameters, expected):
    assert brief(task, "auto", **parameters).fit(*make_table(task)).solver_ == expected


@short
@both_solvers
def test_units_do_not_matter(solver):
    X, y = make_table("regression")
    expected = mean_and_std(brief("regression", solver).fit(X, y), X)
    moved = X * [1e-9, 1, 1e9, 3] + [0, 1e3, 0, -7]
    mean, std = mean_and_std(brief("regression", solver).fit(moved, 50 * y - 9), moved)
    assert_allclose([(mean + 9) / 50, std / 50], expected, rtol=1e-6)


@short
@both_solvers
@pytest.mark.parametrize("task", TASKS)
def test_a_seed_and_a_row_decide_its_prediction(task, solver):
    X, y = make_table(task)
    model = brief(task, solver).fit(X, y)
    expected = mean_and_std(model, X)
    assert_equal(mean_and_std(clone(model).fit(X, y), X), expected)
    assert_allclose(mean_and_std(model, X[7:8]), expected[:, 7:8], rtol=1e-9)
    rows = sparse.csr_array(X)
    assert_allclose(mean_and_std(clone(model).fit(rows, y), rows), expected, rtol=1e-6)
    assert not np.allclose(mean_and_std(model.set_params(random_state=1).fit(X, y), X), expected)


@short
@both_solvers
@pytest.mark.parametrize("task", TASKS)
def test_samples_have_the_predicted_moments(task, solver):
    X, y = make_table(task)
    model = brief(task, solver).fit(X, y)
    draws = (model.sample_y if task == "regression" else model.sample_proba)(X[:5], 8000, 0)
    mean, std = mean_and_std(model, X[:5])
    assert_allclose((draws.mean(axis=-1) - mean) / std, 0, atol=0.15)
    assert_allclose(draws.std(axis=-1), std, rtol=0.25)


@short
@pytest.mark.parametrize("task", TASKS)
def test_a_weight_counts_as_copies_of_its_row(task):
    X, y = make_table(task, 60)
    weight = np.random.default_rng(0).integers(0, 4, len(y))
    weighted = brief(task, "gauss_newton").fit(X, y, weight)
    copied = brief(task, "gauss_newton").fit(X.repeat(weight, axis=0), y.repeat(weight))
    assert_allclose(mean_and_std(weighted, X), mean_and_std(copied, X), rtol=1e-6)


@short
@pytest.mark.parametrize("task", ["regression", "softmax"])
def test_the_published_layers_act_on_raw_columns(task):
    X, y = make_table(task)
    X = 5 * X + 3
    model = brief(task, "adam").fit(X, y)
    outputs = through_layers(model, X)

    if task == "regression":
        assert_allclose(outputs[:, 0], model.predict(X))
    else:
        assert_allclose(softmax(outputs, axis=1), model.predict_proba(X))
    assert not hasattr(model, "coef_")
    with pytest.raises((TypeError, ValueError), match="hidden"):
        summary(model)


@short
@pytest.mark.parametrize("first", ["gauss_newton", "ivon", "dropout"])
@pytest.mark.parametrize("task", TASKS)
def test_a_warm_start_carries_the_function_to_new_rows_and_solvers(task, first):
    X, y = make_table(task)
    model = brief(task, first, warm_start=True).fit(X, y)
    for solver in ("ivon", "gauss_newton", "dropout", "adam"):
        before = through_layers(model, X)
        model.set_params(solver=solver, learning_rate=1e-9, max_iter=1).fit(X[30:], y[30:])
        gap = through_layers(model, X) - before
        if task == "softmax":  # It does not see a shift that is common to all classes.
            gap -= gap.mean(axis=1, keepdims=True)
        # Gauss-Newton alone redraws idle units, each of which had a small effect.
        assert_allclose(gap, 0, atol=0.05 if solver == "gauss_newton" else 1e-6)
    with pytest.raises(ValueError, match=r"warm_start.*hidden_layer_sizes"):
        model.set_params(hidden_layer_sizes=5).fit(X, y)


@pytest.mark.parametrize("sizes", [10, (6, 6)])
def test_a_warm_start_recovers_what_too_few_rows_pruned(sizes):
    X = np.random.default_rng(0).standard_normal((400, 2))
    y = X[:, 0] * X[:, 1] > 0
    model = BLRClassifier(hidden_layer_sizes=sizes, warm_start=True, random_state=0)
    assert model.fit(X[:12], y[:12]).score(X, y) < 0.7
    assert model.fit(X, y).score(X, y) > 0.97
    assert model.fit(X, y).n_iter_ < 10
