"""With far more features than rows, a fit works in the row space and stays exact."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sklearn_blr import BLRRegressor
from sklearn_blr.families.fitted import RowSpaceGaussian
from sklearn_blr.inference import plan
from tests.tables import estimator_for, make_table, mean_and_std, posterior_gap, unit_regressor

N_ROWS, N_FEATURES = 30, 260
UNEVEN = np.linspace(0.5, 20, N_FEATURES)


def is_in_row_space(model):
    return isinstance(model._result.mode.q, RowSpaceGaussian)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    "precisions", [np.ones(N_FEATURES), UNEVEN, UNEVEN * (UNEVEN < 19.7)], ids=["1", "own", "flat"]
)
def test_the_closed_form(precisions, fit_intercept):
    X, y = make_table("regression", N_ROWS + 10, N_FEATURES)
    X, weight = X + 1, np.arange(N_ROWS) % 4
    X[2] = X[1]
    model = unit_regressor(prior_precision=precisions, fit_intercept=fit_intercept)
    posterior = model.fit(X[:N_ROWS], y[:N_ROWS], weight).posterior_
    assert is_in_row_space(model)
    assert model.covariance_type_ == "full"

    design = np.c_[X, np.ones(len(X))] if fit_intercept else X
    seen, prior = design[:N_ROWS], np.diag(np.r_[precisions, [0] * fit_intercept])
    covariance = np.linalg.inv(seen.T * weight @ seen + prior)
    mean, std = covariance @ seen.T @ (weight * y[:N_ROWS]), np.sqrt(np.diag(covariance))
    assert_allclose(posterior.mean, mean, atol=1e-8)
    assert_allclose(posterior.std, std, rtol=1e-8)
    assert_allclose(posterior.covariance(), covariance, atol=1e-7)
    outputs, variance = design @ mean, np.sum(design @ covariance * design, axis=1)
    assert_allclose(mean_and_std(model, X), [outputs, np.sqrt(1 + variance)], atol=1e-7)

    white = (posterior.sample(1000, 0) - mean) @ np.linalg.cholesky(np.linalg.inv(covariance))
    assert np.abs(white.T @ white / 1000 - np.eye(len(mean))).max() < 0.2
    draws = model.sample_y(X, 1000, 0, epistemic=True)
    assert_allclose((draws.mean(axis=1) - outputs) / np.sqrt(variance), 0, atol=0.15)
    assert_allclose(draws.var(axis=1), variance, rtol=0.2)


def test_the_elbo_is_the_log_evidence():
    X, y = make_table("regression", N_ROWS, N_FEATURES)
    model = BLRRegressor(fit_intercept=False, standardize=False).fit(X, y)
    covariance = X @ X.T / model.prior_precision_ + model.likelihood_.scale**2 * np.eye(N_ROWS)
    assert model.elbo_ == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(y))


@pytest.mark.parametrize(
    ("task", "parameters", "tolerance"),
    [
        ("regression", {}, 1e-5),
        ("binary", {"tol": 1e-5, "solver": "von"}, 1e-3),
        ("binary", {"solver": "newton"}, 1e-3),
        ("poisson", {"tol": 1e-5}, 1e-3),
        ("regression", {"prior": "horseshoe"}, 0.01),
        ("binary", {"prior": "horseshoe", "prior_precision": 25}, 0.05),
    ],
    ids=str,
)
def test_the_ordinary_path_gives_the_same(monkeypatch, task, parameters, tolerance):
    X, y = make_table(task, 40, 3)
    X = np.c_[X, np.random.default_rng(1).normal(size=(40, 67))]
    expected = estimator_for(task, **parameters).fit(X[:N_ROWS], y[:N_ROWS])
    monkeypatch.setattr(plan, "_ROW_SPACE_WEIGHTS", 0)
    model = estimator_for(task, **parameters).fit(X[:N_ROWS], y[:N_ROWS])
    assert is_in_row_space(model) and not is_in_row_space(expected)
    assert posterior_gap(model, expected) < tolerance
    assert_allclose(mean_and_std(model, X), mean_and_std(expected, X), atol=tolerance)
    assert model.prior_precision_ == pytest.approx(expected.prior_precision_, rel=tolerance)


def test_more_flat_weights_than_rows():
    with pytest.raises(ValueError, match="prior_precision"):
        BLRRegressor(prior_precision=0).fit(*make_table("regression", N_ROWS, N_FEATURES))


def test_memory_is_linear_in_the_features():
    X = np.random.default_rng(0).standard_normal((100, 20_000))
    tracemalloc.start()
    try:
        model = BLRRegressor(covariance_type="full").fit(X, X[:, 0])
        assert np.isfinite(mean_and_std(model, X[:5])).all()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * X.nbytes
