"""A user's subclass of `Likelihood`, against the built-in that it imitates."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.metrics import make_scorer, mean_pinball_loss
from sklearn.model_selection import GridSearchCV

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.likelihoods import Likelihood, Quantile
from tests.tables import Pinball, make_table, posterior_gap


class Squared(Likelihood):
    calibrate = False

    def loss(self, y, f):
        return (y - f) ** 2 / 2


class ScaledSquared(Likelihood):
    def __init__(self, factor=1.0):
        self.factor = factor

    def loss(self, y, f):
        return self.factor * (y - f) ** 2


class Counts(Likelihood):
    link, calibrate = "log", False

    def loss(self, y, f):
        return np.exp(f) - y * f


class LogLoss(Likelihood):
    calibrate = False

    def loss(self, y, f):
        return np.logaddexp(0, f) - y * f


def test_a_squared_loss_gives_the_closed_form():
    X, y = make_table("regression", 40)
    model = BLRRegressor(Squared(), prior_precision=2, standardize=False).fit(X, y)
    design = np.c_[X, np.ones(40)]
    covariance = np.linalg.inv(design.T @ design + np.diag([2, 2, 2, 2, 0]))
    assert_allclose(model.posterior_.mean, covariance @ design.T @ y, atol=1e-5)
    assert_allclose(model.posterior_.covariance(), covariance, atol=1e-6)


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_calibration_gives_sandwich_errors_whatever_the_scale_of_the_loss(factor):
    X, y = make_table("heteroscedastic", 500)
    model = BLRRegressor(ScaledSquared(factor), prior_precision=0).fit(X, y)
    peer = sm.OLS(y, np.c_[X, np.ones(500)]).fit(cov_type="HC3")
    assert_allclose(model.posterior_.mean, peer.params, atol=1e-4)
    assert_allclose(model.posterior_.std, peer.bse, rtol=0.03)


def test_a_pinball_loss_matches_quantile():
    X, y = make_table("quantile", 1000)
    own, built_in = (BLRRegressor(loss(0.8)).fit(X, y) for loss in (Pinball, Quantile))
    assert posterior_gap(own, built_in) < 0.25
    assert_allclose(pickle.loads(pickle.dumps(own)).predict(X), own.predict(X))


def test_a_log_link_takes_exposure():
    X, y = make_table("poisson")
    X[:, 3] = np.exp(X[:, 3] / 2)
    own, built_in = (BLRRegressor(loss, exposure_col=3).fit(X, y) for loss in (Counts(), "poisson"))
    assert posterior_gap(own, built_in) < 0.01
    assert_allclose(own.predict(X), built_in.predict(X), rtol=1e-3)


def test_a_classifier_s_loss_sees_zeros_and_ones():
    X, y = make_table("binary")
    y = np.array(["no", "yes"])[y]
    own, built_in = (BLRClassifier(loss).fit(X, y) for loss in (LogLoss(), "logistic"))
    assert posterior_gap(own, built_in) < 0.01
    assert np.array_equal(own.predict(X), built_in.predict(X))
    assert not hasattr(own, "predict_proba")


def test_its_parameters_can_be_searched():
    scorer = make_scorer(mean_pinball_loss, alpha=0.9, greater_is_better=False)
    grid = {"likelihood__quantile": [0.5, 0.9]}
    search = GridSearchCV(BLRRegressor(Pinball()), grid, scoring=scorer, cv=2, error_score="raise")
    assert search.fit(*make_table("quantile", 200)).best_estimator_.likelihood_.quantile == 0.9


def test_it_gives_no_distribution_of_y():
    X, y = make_table("regression", 40)
    model = BLRRegressor(Squared()).fit(X, y)
    with pytest.raises(ValueError, match="epistemic"):
        model.predict(X, return_std=True)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, "must define the method loss"),
        ({"loss": lambda self, y, f: np.sum((y - f) ** 2)}, "one loss for each"),
        ({"loss": lambda self, y, f: np.log(f - y)}, "finite|NaN"),
        ({"loss": Squared.loss, "link": "probit"}, "link must be"),
    ],
)
def test_a_faulty_subclass_is_named(members, message):
    with pytest.raises(ValueError, match=message):
        BLRRegressor(type("Faulty", (Likelihood,), members)()).fit(*make_table("regression"))
