"""Under a flat prior and with many rows, each fit must agree with maximum likelihood by SciPy."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from sklearn_blr.likelihoods import Censored
from tests.likelihoods.outcomes import INTERCEPT, OUTCOMES, SLOPES

N_ROWS = 1600


def hessian(function, point, step=1e-3):
    units, result = step * np.eye(len(point)), np.zeros((len(point), len(point)))
    for i, j in zip(*np.tril_indices(len(point)), strict=True):
        plus, minus = units[i] + units[j], units[i] - units[j]
        corners = [function(point + each) for each in (plus, -plus, minus, -minus)]
        result[i, j] = result[j, i] = corners @ np.array([1, 1, -1, -1]) / (4 * step**2)
    return result


@cache
def fitted(name):
    """Return the table, our model, and the maximum likelihood estimate with its covariance."""
    outcome = OUTCOMES[name]
    X, y = outcome.table(N_ROWS)

    def loss(parameters):
        return -outcome.log_likelihoods(X, y, parameters).sum()

    point = np.array([*SLOPES, INTERCEPT, *outcome.others])
    curvature = hessian(loss, point)
    for _ in range(5):  # Newton's method, from the truth
        point = point - np.linalg.solve(curvature, optimize.approx_fprime(point, loss, 1e-7))
    model = outcome.estimator(prior_precision=1e-6).fit(X, y)
    return X, y, model, point, np.linalg.inv(hessian(loss, point))


@pytest.mark.parametrize("name", OUTCOMES)
def test_weights_and_their_stds_match_maximum_likelihood(name):
    _, _, model, point, covariance = fitted(name)
    errors = np.sqrt(np.diag(covariance))[:3]
    assert model.converged_
    assert np.abs((np.append(model.coef_, model.intercept_) - point[:3]) / errors).max() < 0.1
    assert_allclose(np.append(model.coef_std_, model.intercept_std_), errors, rtol=0.02)


@pytest.mark.parametrize("name", OUTCOMES)
def test_the_predictive_distribution_averages_the_likelihood_over_the_parameters(name):
    (X, y, model, point, covariance), outcome = fitted(name), OUTCOMES[name]
    is_typical = np.abs(X[:, :2]).max(axis=1) < 1.5
    X, y = X[is_typical][:12], y[is_typical][:12]
    steps = np.random.default_rng(0).multivariate_normal(0 * point, covariance, 60)
    draws = point + np.concatenate([steps, -steps])
    densities = np.exp([outcome.log_likelihoods(X, y, each) for each in draws]).mean(axis=0)
    dist = model.predict_dist(X)
    assert_allclose(dist.logpdf(y), np.log(densities), atol=0.03)
    if name == "ordinal":
        return
    values = dist.ppf(0.7)
    masses = np.mean([outcome.distribution(X, each).cdf(values) for each in draws], axis=0)
    assert_allclose(dist.cdf(values), masses, atol=0.006)
    assert (dist.cdf(values) > 0.7 - 1e-6).all()
    assert (dist.cdf(values - 1e-3) < 0.7).all()
    for sample in (dist.sample(4000, random_state=0), model.sample_y(X, 4000, random_state=0)):
        assert_allclose((sample <= values[:, None]).mean(axis=1), masses, atol=0.03)
        assert (np.abs(sample.mean(axis=1) - dist.mean()) < 0.07 * dist.std()).all()
        assert_allclose(sample.std(axis=1), dist.std(), rtol=0.1)
    assert_allclose(model.predict(X), dist.mean())
    if isinstance(outcome.likelihood, Censored):
        assert_allclose(model.score(X, y), dist.logpdf(y).mean())
