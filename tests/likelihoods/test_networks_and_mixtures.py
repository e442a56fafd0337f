"""Each likelihood beyond one linear model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_friedman1

from sklearn_blr import BLRMixtureOptimizer, BLRRegressor
from sklearn_blr.likelihoods import StudentT
from tests.tables import LIKELIHOODS, LOG_LINKS, Pinball, draw_targets, estimator_for, make_table


def bent_table(name, n_rows=200):
    """No line explains it. Also returns the noiseless outputs."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, n_rows)
    f = 1.5 * np.cos(1.5 * x)
    return x[:, None], draw_targets(name, f, rng, noise=np.exp(x / 2)), f


def assert_follows(model, name, X, f, share):
    """The error is less than this `share` of a constant's."""
    if name in ("probit", "hinge"):
        assert np.mean(model.predict(X) != (f > 0)) < share / 2
    else:
        truth = np.exp(1 + f / 2) if name in LOG_LINKS else 3 + 2 * f
        assert np.sqrt(np.mean((model.predict(X) - truth) ** 2)) < share * truth.std()


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_network_follows_a_bend(name):
    X, y, f = bent_table(name)
    model = estimator_for(name, hidden_layer_sizes=4, random_state=0).fit(X, y)
    assert model.solver_ == "gauss_newton"
    assert_follows(model, name, X, f, 0.35)
    if name not in ("quantile", "probit", "hinge"):
        low, high = model.predict_dist(X[:100]).interval(0.9)
        assert 0.82 < np.mean((low <= y[:100]) & (y[:100] <= high)) < 1


@pytest.mark.parametrize("seed", [0, 1])
def test_a_network_with_more_weights_than_rows_learns_student_t_noise(seed):
    X, y = make_friedman1(480, noise=1.0, random_state=seed)
    model = BLRRegressor("student_t", hidden_layer_sizes=20, random_state=0).fit(X[:80], y[:80])
    low, high = model.predict_dist(X[80:]).interval(0.9)
    assert 0.5 < model.likelihood_.scale < 2
    assert 0.82 < np.mean((low <= y[80:]) & (y[80:] <= high)) < 0.99


def test_a_network_takes_a_user_s_loss():
    X, y, f = bent_table("quantile")
    model = BLRRegressor(Pinball(), hidden_layer_sizes=4, random_state=0).fit(X, y)
    assert_follows(model, "quantile", X, f, 0.35)


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("name", ["heteroscedastic", "negative_binomial", "hinge"])
def test_ivon_follows_a_bend(name):
    X, y, f = bent_table(name)
    options = {"solver": "ivon", "batch_size": 40, "max_iter": 50, "random_state": 0}
    model = estimator_for(name, hidden_layer_sizes=8, **options).fit(X, y)
    assert_follows(model, name, X, f, 0.6)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_mixture_around_one_mode_predicts_as_one_gaussian_does(name):
    X, y = make_table(name, 100, 2)
    single = estimator_for(name, solver="von").fit(X, y)
    mixture = BLRMixtureOptimizer(estimator_for(name), n_components=2, random_state=0).fit(X, y)
    method = {"hinge": "decision_function", "probit": "predict_proba"}.get(name, "predict")
    ours, expected = (getattr(model, method)(X) for model in (mixture, single))
    assert_allclose(ours, expected, atol=0.1 * expected.std(), rtol=0.03)
    assert hasattr(mixture, "predict_proba") == (name == "probit")
    if name not in ("quantile", "hinge"):
        ours, expected = (model.predict_dist(X).logpdf(y).mean() for model in (mixture, single))
        assert ours == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("likelihood", [StudentT(df=2, scale=0.2), "student_t"], ids=str)
def test_a_mixture_finds_both_lines(likelihood):
    rng = np.random.default_rng(0)
    x = np.tile(rng.uniform(-2, 2, 40), 2)
    y = np.repeat([2.0, -2], 40) * x + 1 + 0.1 * rng.standard_normal(80)
    mixture = BLRMixtureOptimizer(BLRRegressor(likelihood), random_state=0).fit(x[:, None], y)
    lines = np.array([[part.coef_[0], part.intercept_] for part in mixture.estimators_])
    for line in ([2, 1], [-2, 1]):
        assert np.abs(lines - line).max(axis=1).min() < 0.15
