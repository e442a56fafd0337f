"""A stream ends where `fit` does, however it is cut."""

import pickle
from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.metrics import log_loss

from sklearn_blr import BLRClassifier, BLRRegressor, priors
from tests.tables import (
    LIKELIHOODS,
    LINE_X,
    LINE_Y,
    estimator_for,
    make_table,
    mean_and_std,
    posterior_gap,
    streamed,
    unit_regressor,
)


def assert_same(model, reference, X):
    assert posterior_gap(model, reference) < 1e-6
    assert_allclose(mean_and_std(model, X), mean_and_std(reference, X), rtol=1e-6, atol=1e-6)
    assert model.prior_precision_ == pytest.approx(reference.prior_precision_, rel=1e-6)
    assert model.likelihood_.scale == pytest.approx(reference.likelihood_.scale, rel=1e-6)


# From 128 rows on, the oldest are folded into one site.
@pytest.mark.parametrize("size", [1, 7, 256, 300, 1000, [1, 2, 300, 301, 599]], ids=str)
def test_any_chunking_of_a_gaussian_stream(size):
    X, y = make_table("regression", 600)
    X = (X + np.linspace(0, 3, 600)[:, None]) * [1e-3, 1, 1e3, 1]
    model, expected = streamed(BLRRegressor(), X, y, size), BLRRegressor().fit(X, y)
    assert_same(model, expected, X)
    assert model.elbo_ == pytest.approx(expected.elbo_, abs=1e-5)


@pytest.mark.parametrize("n_rows", [1, 2, 3, 20])
def test_the_first_rows(n_rows):
    X, y = make_table("regression", n_rows)
    assert_same(streamed(BLRRegressor(), X, y, 1), BLRRegressor().fit(X, y), X)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"fit_intercept": False},
        {"standardize": False},
        {"temperature": 2},
        {"prior_precision": [1, 0, 30, 2]},
        {"prior": priors.Gaussian([None, "a", "a", "b"])},
    ],
    ids=str,
)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_weights_and_columns_that_change_their_kind(parameters, convert):
    X, y = make_table("regression", 600)
    X[:, 0] = X[:, 0] > 0  # two values throughout
    X[:300, 1] = X[:300, 1] > 0  # two values at first
    X[:300, 2] = 0  # one at first
    weight = np.arange(1, 601) % 4 / 2
    model = streamed(BLRRegressor(**parameters), convert(X), y, 50, weight)
    assert_same(model, BLRRegressor(**parameters).fit(X, y, weight), X)


@pytest.mark.parametrize("shape", [(400, 4), (60, 300)], ids=["tall", "wide"])
def test_a_stream_continues_from_fit(shape):
    X, y = make_table("regression", *shape)

    def stream_and_fit(solver):
        first = BLRRegressor(solver=solver).fit(X[:40], y[:40])
        return streamed(first, X[40:], y[40:], 10), BLRRegressor(solver=solver).fit(X, y)

    assert_same(*stream_and_fit("von"), X)
    # A wide table's average includes nearly exact fits, which amplify the rounding of the sites.
    assert posterior_gap(*stream_and_fit("auto")) < (1e-6 if len(y) > X.shape[1] else 1e-3)


def test_fit_forgets_the_stream():
    X, y = make_table("regression")
    model = BLRRegressor().partial_fit(X, -y).fit(X[:60], y[:60]).partial_fit(X[60:], y[60:])
    assert_same(model, BLRRegressor().fit(X, y), X)


def test_the_line_in_any_order_and_through_a_pickle():
    expected = unit_regressor().fit(LINE_X, LINE_Y)
    for order in list(permutations(range(5)))[::17]:
        X, y = LINE_X[list(order)], LINE_Y[list(order)]
        model = pickle.loads(pickle.dumps(streamed(unit_regressor(), X[:3], y[:3], 1)))
        assert posterior_gap(streamed(model, X[3:], y[3:], 1), expected) < 1e-10


def test_one_row_leaves_the_other_weights_at_their_prior():
    model = unit_regressor(fit_intercept=False).partial_fit([[1, 0, 0]], [1])
    assert_allclose(model.posterior_.covariance(), np.diag([0.5, 1, 1]), atol=1e-12)


@pytest.mark.parametrize(("task", "size"), [("binary", 1), ("binary", 300), ("softmax", 60)])
def test_a_classifier_s_log_loss(task, size):
    X, y = make_table(task, 1400)
    models = streamed(BLRClassifier(), X[:400], y[:400], size), BLRClassifier()
    models[1].fit(X[:400], y[:400])
    ours, expected = (log_loss(y[400:], model.predict_proba(X[400:])) for model in models)
    assert ours == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_other_likelihoods_end_close_to_fit(name):
    X, y = make_table(name, 600)
    model = streamed(estimator_for(name), X, y, [1, 2, 3, 10, 100, 300, 560, *range(590, 600)])
    ours, expected = model.posterior_, estimator_for(name).fit(X, y).posterior_
    assert np.abs((ours.mean - expected.mean) / expected.std).max() < 0.6
    assert_allclose(ours.std, expected.std, rtol=0.2)


@pytest.mark.parametrize("task", ["regression", "poisson"])
def test_a_flat_prior_from_the_first_row(task):
    X, y = make_table(task, 100)
    model = streamed(estimator_for(task, prior_precision=0), X, y, 1)
    gap = posterior_gap(model, estimator_for(task, prior_precision=0).fit(X, y))
    assert gap < (1e-6 if task == "regression" else 0.3)


@pytest.mark.filterwarnings("ignore:The fit did not converge.*separable")
def test_a_flat_prior_recovers_from_first_rows_that_are_separable():
    X, y = make_table("binary", 100)
    model = streamed(BLRClassifier(prior_precision=0, max_iter=50), X, y, [1, 2, 6, 7, 50])
    assert posterior_gap(model, BLRClassifier(prior_precision=0).fit(X, y)) < 1e-3


@pytest.mark.parametrize("size", [1, 45, 600])
def test_half_life_is_a_fit_with_decayed_weights(size):
    X, y = make_table("regression", 600)
    weight = 0.5 ** (np.arange(600)[::-1] / 80)
    model = streamed(unit_regressor(half_life=80), X, y, size)
    assert posterior_gap(model, unit_regressor().fit(X, y, weight)) < 1e-8


def test_under_half_life_a_weight_counts_as_consecutive_copies():
    (X, y), weight = make_table("regression", 40), np.arange(1, 41) % 4
    copies = unit_regressor(half_life=9).partial_fit(X.repeat(weight, axis=0), y.repeat(weight))
    assert posterior_gap(streamed(unit_regressor(half_life=9), X, y, 7, weight), copies) < 1e-8


def test_evidence_decays_towards_the_prior():
    model = unit_regressor(half_life=35, fit_intercept=False)
    streamed(model, np.tile([1.0, 0], (3000, 1)), np.ones(3000), 10)
    assert_allclose(model.coef_std_, [(1 + 1 / (1 - 0.5 ** (1 / 35))) ** -0.5, 1])


@pytest.mark.filterwarnings("ignore:y is overdispersed")  # No one rate fits both sides of it.
@pytest.mark.parametrize("task", ["regression", "binary", "poisson"])
def test_half_life_follows_a_change(task):
    X, y = make_table(task, 400, 2, seed=1)
    both = np.r_[-X, X], np.r_[y, y]
    model, recent = streamed(estimator_for(task, half_life=60), *both, 50), estimator_for(task)
    assert (np.abs(model.coef_ - recent.fit(X, y).coef_) < 2.5 * model.coef_std_).all()
    assert_allclose(model.coef_std_ / recent.coef_std_, np.sqrt(400 * np.log(2) / 60), rtol=0.35)
