"""The rule against closed forms, peers and textbook iterations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from sklearn_blr import BLRClassifier, BLRRegressor, rule
from sklearn_blr.likelihoods import Gaussian
from tests.tables import TASKS, estimator_for, make_table, unit_classifier, unit_regressor

NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(80)
NODE_WEIGHTS = NODE_WEIGHTS / NODE_WEIGHTS.sum()


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("shape", [(50, 4), (10, 30), (20_000, 30)])
def test_one_step_at_rate_one_is_ridge(shape, fit_intercept):
    X, y = make_table("regression", *shape)
    X = X * np.linspace(0.5, 3, shape[1]) + 1
    model = BLRRegressor(Gaussian(scale=2), prior_precision=3, temperature=1.5, standardize=False)
    model.set_params(learning_rate=1, max_iter=1, fit_intercept=fit_intercept).fit(X, y)
    ridge = Ridge(alpha=1.5 * 3 * 2**2, fit_intercept=fit_intercept).fit(X, y)
    assert (model.n_iter_, model.converged_) == (1, True)
    assert_allclose(model.coef_, ridge.coef_, rtol=0, atol=1e-10)
    assert_allclose(model.intercept_, ridge.intercept_, rtol=0, atol=1e-10)


@pytest.mark.parametrize("covariance_type", ["full", "block", "diag"])
@pytest.mark.parametrize("task", ["binary", "softmax"])
def test_newton_is_logistic_regression(task, covariance_type):
    X, y = make_table(task)
    model = unit_classifier(solver="newton", prior_precision=2, covariance_type=covariance_type)
    peer = LogisticRegression(C=0.5, fit_intercept=False, solver="newton-cholesky", tol=1e-14)
    assert_allclose(model.fit(X, y).coef_, peer.fit(X, y).coef_, rtol=0, atol=1e-8)


@pytest.mark.parametrize("rate", [0.3, 1.0])
@pytest.mark.parametrize("solver", ["von", "newton"])
def test_iterates_are_the_textbook_ones(solver, rate):
    X, y = make_table("binary")
    mean, precision = np.zeros(4), np.eye(4) + X.T @ X / 4
    for n_steps in (1, 2, 3):
        variance = np.sum(X @ np.linalg.inv(precision) * X, axis=1) * (solver == "von")
        p = expit((X @ mean)[:, None] + np.sqrt(variance)[:, None] * NODES)
        gradient = X.T @ (p @ NODE_WEIGHTS - y) + mean
        hessian = X.T * (p * (1 - p) @ NODE_WEIGHTS) @ X + np.eye(4)
        precision = (1 - rate) * precision + rate * hessian
        mean = mean - rate * np.linalg.solve(precision, gradient)
        with pytest.warns(ConvergenceWarning, match="max_iter"):
            model = unit_classifier(solver=solver, learning_rate=rate, max_iter=n_steps).fit(X, y)
        assert (model.n_iter_, model.converged_) == (n_steps, False)
        assert_allclose(model.posterior_.mean, mean, atol=1e-6)
        assert_allclose(model.posterior_.covariance(), np.linalg.inv(precision), atol=1e-7)


def test_a_gaussian_fit_covers_a_share_of_the_way_at_each_step():
    X, y = make_table("regression")
    exact = unit_regressor(fit_intercept=False).fit(X, y)
    with pytest.warns(ConvergenceWarning):
        model = unit_regressor(fit_intercept=False, learning_rate=0.1, max_iter=7).fit(X, y)
    assert_allclose(model.coef_, (1 - 0.9**7) * exact.coef_)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_von_minimises_the_free_energy(covariance_type):
    X, y = make_table("binary", 40, 3)
    free = np.tril_indices(3) if covariance_type == "full" else np.diag_indices(3)

    def unpack(parameters):
        root = np.zeros((3, 3))
        root[free] = parameters[3:]
        return parameters[:3], root

    def free_energy(parameters):
        mean, root = unpack(parameters)
        f = (X @ mean)[:, None] + np.linalg.norm(X @ root, axis=1)[:, None] * NODES
        loss = np.sum((np.logaddexp(0, f) - y[:, None] * f) @ NODE_WEIGHTS)
        return loss + (mean @ mean + np.sum(root**2) - 3) / 2 - np.log(abs(np.diag(root))).sum()

    best = optimize.minimize(free_energy, np.r_[np.zeros(3), np.eye(3)[free] / 2], jac="3-point")
    mean, root = unpack(best.x)
    model = unit_classifier(covariance_type=covariance_type, tol=1e-8).fit(X, y)
    assert_allclose(model.posterior_.mean, mean, atol=1e-5)
    assert_allclose(model.posterior_.covariance(), root @ root.T, atol=1e-5)
    assert model.elbo_ == pytest.approx(-best.fun, abs=1e-5)


def test_a_diagonal_posterior_has_the_exact_mean_and_conditional_variances():
    X, y = make_table("regression", 200, 30, correlation=0.99)
    model = unit_regressor(covariance_type="diag", fit_intercept=False, tol=1e-9).fit(X, y)
    precision = X.T @ X + np.eye(30)
    assert_allclose(model.coef_, np.linalg.solve(precision, X.T @ y), atol=1e-8)
    assert_allclose(model.coef_std_, np.diag(precision) ** -0.5)
    assert model.n_iter_ < 15


def test_block_covariances_invert_each_class_s_own_curvature():
    X, y = make_table("softmax")
    model = unit_classifier(solver="newton", covariance_type="block").fit(X, y)
    p = np.exp(X @ model.coef_.T)
    p /= p.sum(axis=1, keepdims=True)
    covariance = model.posterior_.covariance().reshape(3, 4, 3, 4)
    for k in range(3):
        curvature = X.T * (p * (1 - p))[:, k] @ X + np.eye(4)
        assert_allclose(covariance[k, :, k], np.linalg.inv(curvature), atol=1e-6)
    assert not covariance[0, :, 1].any()


@pytest.mark.parametrize("shape", [(30, 3), (5, 12)])
def test_the_gaussian_elbo_is_the_log_evidence(shape):
    X, y = make_table("regression", *shape)
    model = BLRRegressor(fit_intercept=False, standardize=False).fit(X, y)
    covariance = X @ X.T / model.prior_precision_ + model.likelihood_.scale**2 * np.eye(len(y))
    assert model.elbo_ == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(y))


def test_a_flat_intercept_has_unit_density_in_the_elbo():
    X, y = make_table("regression", 30, 3)
    X, wide = X - X.mean(axis=0), 1e7
    evidence = stats.multivariate_normal(cov=X @ X.T + np.eye(30) + wide).logpdf(y)
    expected = evidence + np.log(2 * np.pi * wide) / 2
    assert unit_regressor().fit(X, y).elbo_ == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("shape", [(60, 5), (20, 40)])
def test_learnt_precisions_maximise_the_evidence_times_their_hyperpriors(shape):
    X, y = make_table("regression", *shape)
    model = BLRRegressor().fit(X, y)
    centering = np.linalg.svd(np.eye(len(y)) - 1 / len(y))[0][:, :-1]
    Z, t = centering.T @ (X / X.std(axis=0)), centering.T @ (y / y.std())

    def loss(logs):
        precision, noise = np.exp(logs)
        covariance = Z @ Z.T / precision + noise * np.eye(len(t))
        prior_sd = precision**-0.5
        hyperpriors = stats.t(4).logpdf(prior_sd) + stats.gamma(0.25, scale=8).logpdf(noise)
        hyperpriors += np.log(prior_sd * noise)  # on a log scale
        return -stats.multivariate_normal(cov=covariance).logpdf(t) - hyperpriors

    precision, noise = np.exp(optimize.minimize(loss, [0, 0], jac="3-point").x)
    assert model.prior_precision_ == pytest.approx(precision, rel=1e-4)
    assert model.likelihood_.scale == pytest.approx(np.sqrt(noise) * y.std(), rel=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("batch_size", ["auto", 16])
@pytest.mark.parametrize("covariance_type", ["full", "block", "diag"])
@pytest.mark.parametrize("solver", ["von", "newton"])
@pytest.mark.parametrize("task", TASKS)
def test_nothing_learns_without_the_one_update(
    monkeypatch, task, solver, covariance_type, batch_size
):
    monkeypatch.setattr(rule, "blend", lambda current, target, rate: current)
    model = estimator_for(task, solver=solver, covariance_type=covariance_type, max_iter=5)
    assert not model.set_params(batch_size=batch_size).fit(*make_table(task, 40)).coef_.any()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_subsample_initialisation_does_not_learn_without_it_either(monkeypatch):
    monkeypatch.setattr(rule, "blend", lambda current, target, rate: current)
    assert not BLRClassifier(max_iter=2).fit(*make_table("binary", 15_000, 30)).coef_.any()
