"""Streams whose past is a poor guide: few rows, a diagonal site, a constant or extreme rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

from sklearn_blr import BLRClassifier, BLRRegressor, leave_one_out
from sklearn_blr.likelihoods import Quantile
from tests.tables import make_table, posterior_gap, streamed


def test_newton_s_method_goes_on_from_a_fit():
    X, y = make_table("binary", 700)
    model = BLRClassifier(solver="newton").fit(X[:300], y[:300]).partial_fit(X[300:], y[300:])
    assert posterior_gap(model, clone(model).fit(X, y)) < 0.2


@pytest.mark.parametrize(
    ("task", "model"),
    [("regression", BLRRegressor("quantile")), ("binary", BLRClassifier("hinge"))],
)
def test_a_non_smooth_loss_goes_on_from_fewer_rows_than_features(task, model):
    X, y = make_table(task, 50, 30)
    model = streamed(clone(model).fit(X[:20], y[:20]), X[20:], y[20:], 10)
    assert posterior_gap(model, clone(model).fit(X, y)) < 3


def test_an_extreme_value_is_forgotten_with_its_row():
    X, y = make_table("regression", 1500, 2)
    recent = BLRRegressor().fit(X[-300:], y[-300:])
    X[100, 0] = 1e6
    model = streamed(BLRRegressor(half_life=20), X, y, 100)
    assert_allclose(model.coef_, recent.coef_, atol=0.5)
    assert model.coef_std_.min() > 0.05


@pytest.mark.parametrize("likelihood", ["student_t", "quantile"])
def test_a_constant_start_does_not_freeze_the_weights(likelihood):
    X, y = make_table("regression", 1500, 2)
    y[:300] = 3
    model = streamed(BLRRegressor(likelihood, half_life=200), X, y, 300)
    assert_allclose(model.coef_, BLRRegressor().fit(X[300:], y[300:]).coef_, atol=0.2)


def test_correlated_weights_do_not_overshoot_when_their_site_turns_diagonal():
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((260, 5))
    X = factors @ rng.standard_normal((5, 2100)) + rng.standard_normal((260, 2100))
    y = factors[:, 0] + 0.2 * rng.standard_normal(260)
    model = BLRRegressor().fit(X[:100], y[:100]).set_params(covariance_type="diag")
    before = model.score(X[110:], y[110:])
    assert model.partial_fit(X[100:110], y[100:110]).covariance_type_ == "diag"
    assert model.score(X[110:], y[110:]) > before - 0.05


def test_a_sparse_stream_with_a_diagonal_covariance_comes_near_fit():
    rng = np.random.default_rng(0)
    X = sparse.random_array((6000, 300), density=0.03, rng=rng, format="csr").sign()
    y = X @ rng.standard_normal(300) + rng.standard_normal(6000)
    model = streamed(BLRRegressor(covariance_type="diag"), X[:5000], y[:5000], 600)
    whole = clone(model).fit(X[:5000], y[:5000])
    ours, best = (each.predict_dist(X[5000:]).logpdf(y[5000:]).mean() for each in (model, whole))
    assert ours > best - 0.1


def test_the_quantile_cannot_change():
    X, y = make_table("regression")
    model = BLRRegressor(Quantile(0.1)).fit(X, y).set_params(likelihood__quantile=0.9)
    with pytest.raises(ValueError, match=r"likelihood__quantile=0\.1"):
        model.partial_fit(X, y)


def test_faded_rows_cannot_be_left_out():
    X, y = make_table("regression")
    with pytest.raises(ValueError, match="half_life"):
        leave_one_out(BLRRegressor(half_life=10).partial_fit(X, y), X, y)
