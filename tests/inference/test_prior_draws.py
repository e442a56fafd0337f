"""A model that has seen no row draws from its prior."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.exceptions import NotFittedError

from sklearn_blr import BLRClassifier, BLRRegressor
from tests.tables import LIKELIHOODS, estimator_for, unit_regressor


def test_a_given_prior():
    model = unit_regressor(prior_precision=[4, 0.25], fit_intercept=False)
    X = np.array([[1.0, 0], [0, 1], [1, 1]])
    covariance = X @ np.diag([0.25, 4]) @ X.T
    assert_allclose(np.cov(model.sample_y(X, 40_000, 0, epistemic=True)), covariance, atol=0.1)
    assert_allclose(np.cov(model.sample_y(X, 40_000, 0)), covariance + np.eye(3), atol=0.1)


def test_a_learnt_sd_is_drawn_from_its_hyperprior():
    draws = BLRRegressor(fit_intercept=False).sample_y([[1.0]], 20_000, 0, epistemic=True)[0]
    rng = np.random.default_rng(0)
    expected = rng.standard_t(4, 20_000) * rng.standard_normal(20_000)
    assert stats.ks_2samp(draws, expected).statistic < 0.02


@pytest.mark.parametrize("sizes", [(), 3])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_no_class_is_favoured(n_classes, sizes):
    model = BLRClassifier(hidden_layer_sizes=sizes)
    proba = model.sample_proba([[0.5, -1]], 4000, 0, n_classes=n_classes)[0]
    assert_allclose(proba.mean(axis=1), 1 / n_classes, atol=0.03)
    assert proba.std(axis=1).min() > 0.1


@pytest.mark.parametrize("name", sorted(set(LIKELIHOODS) - {"probit", "hinge"}))
def test_drawing_leaves_the_model_unfitted(name):
    model = estimator_for(name)
    assert np.isfinite(model.sample_y([[0.1, 0.2]], 50, 0, epistemic=True)).all()
    assert vars(model) == vars(estimator_for(name))
    with pytest.raises(NotFittedError):
        model.predict([[0.1, 0.2]])
