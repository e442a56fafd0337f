"""Each large structure beside the full covariance of the usual solver, on the same table."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler

from sklearn_blr import BLRClassifier, BLRRegressor, priors, summary
from tests.inference.large.tables import GROUPS, dense_table, factor_table, force, output_stds
from tests.tables import LIKELIHOODS, TASKS, estimator_for, posterior_gap

GROUPED = priors.Gaussian(GROUPS)


def both(model, X, y, structure, weight=None):
    large = clone(model).fit(X, y, weight)
    assert large.covariance_type_ == structure and large.converged_
    return large, clone(model).set_params(covariance_type="full").fit(X, y, weight)


def assert_close(large, dense, X, tolerance=0.1):
    """Means within twice this many sds, and nine in ten sds within this share."""
    assert np.abs((large.coef_ - dense.coef_) / dense.coef_std_).max() < 2 * tolerance
    for ratios in (
        large.coef_std_ / dense.coef_std_,
        output_stds(large, X) / output_stds(dense, X),
    ):
        assert np.quantile(np.abs(ratios - 1), 0.9) < tolerance
    assert_allclose(large.intercept_std_, dense.intercept_std_, rtol=2 * tolerance)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("form", ["sparse", "dense", "negated", "first level dropped"])
def test_elimination_is_exact(monkeypatch, form, fit_intercept):
    force(monkeypatch, "schur")
    X, y = factor_table("regression")
    X = {"sparse": X, "dense": X.toarray(), "negated": -3 * X}.get(form, X[:, np.arange(48) != 2])
    weight = np.arange(len(y)) % 3 / 2
    model = BLRRegressor(prior_precision=2.0, standardize=False, fit_intercept=fit_intercept)
    model.set_params(likelihood__scale=1.5).fit(X, y, weight)
    assert model.covariance_type_ == "schur"

    design = X.toarray() if hasattr(X, "toarray") else X
    design = np.c_[design, np.ones(len(y))] if fit_intercept else design
    prior = np.diag([2.0] * X.shape[1] + [0.0] * fit_intercept)
    covariance = np.linalg.inv(design.T * weight @ design / 1.5**2 + prior)
    assert_allclose(model.posterior_.mean, covariance @ design.T @ (weight * y) / 1.5**2, atol=1e-8)
    assert_allclose(model.posterior_.covariance(), covariance, atol=1e-9)
    assert_allclose(model.posterior_.std, np.sqrt(np.diag(covariance)), rtol=1e-7)
    assert_allclose(output_stds(model, X) ** 2, np.vecdot(design @ covariance, design), rtol=1e-7)
    white = (model.posterior_.sample(4000, 0) - model.posterior_.mean) @ np.linalg.cholesky(
        np.linalg.inv(covariance)
    )
    assert np.abs(white.T @ white / 4000 - np.eye(len(covariance))).max() < 0.1


def test_scaled_levels_are_eliminated_too(monkeypatch):
    force(monkeypatch, "schur")
    X, y = factor_table("regression")
    X = StandardScaler().fit_transform(X.toarray())
    large, dense = both(BLRRegressor(prior=GROUPED, solver="von", tol=1e-3), X, y, "schur")
    assert posterior_gap(large, dense) < 0.02
    assert large.elbo_ == pytest.approx(dense.elbo_, abs=0.05)


@pytest.mark.parametrize("structure", ["schur", "implicit"])
@pytest.mark.parametrize("task", [*TASKS, *LIKELIHOODS])
def test_factors_under_every_likelihood(monkeypatch, task, structure):
    force(monkeypatch, structure)
    X, y = factor_table(task)
    large, dense = both(estimator_for(task, prior=GROUPED, solver="von"), X, y, structure)
    # A sandwich estimate is noisy for a level of a dozen rows, and ours has one factor for all.
    is_sandwich = task in ("quantile", "hinge")
    assert_close(large, dense, X, 0.3 if is_sandwich else 0.1)
    assert large.prior_precision_["unit"] == pytest.approx(dense.prior_precision_["unit"], rel=0.1)
    assert large.likelihood_.get_params() == pytest.approx(dense.likelihood_.get_params(), rel=0.1)


@pytest.mark.parametrize(
    ("task", "structure"),
    [
        *((task, "implicit") for task in ("regression", "binary", "poisson", "softmax")),
        *(("softmax", structure) for structure in ("full", "block", "rotated")),
        ("binary", "full"),
        ("heteroscedastic", "block"),
    ],
)
def test_correlated_features(monkeypatch, task, structure):
    force(monkeypatch, structure)
    X, y = dense_table(task, 700)
    large, dense = both(estimator_for(task, solver="von"), X[:500], y[:500], structure)
    assert_close(large, dense, X[500:], 0.12)
    assert large.prior_precision_ == pytest.approx(dense.prior_precision_, rel=0.1)


@pytest.mark.parametrize("structure", ["schur", "implicit"])
@pytest.mark.parametrize("task", ["regression", "poisson"])
def test_the_average_over_hyperparameters(monkeypatch, task, structure):
    force(monkeypatch, structure)
    X, y = factor_table(task)
    monkeypatch.setattr("sklearn_blr.inference.large.averaging._WELL_KNOWN_COUNT", 20)
    large, dense = both(estimator_for(task, prior=GROUPED), X, y, structure)
    assert_close(large, dense, X)
    ours, theirs = (summary(model, 0.9, of="hyperparameters") for model in (large, dense))
    assert list(ours["feature"]) == list(theirs["feature"])
    for column in ("low", "median", "high"):
        log_stds = np.log(theirs["high"] / theirs["low"]) / 3.29
        assert np.abs(np.log(ours[column] / theirs[column]) / log_stds).max() < 0.35


def test_a_group_without_an_effect_keeps_its_doubt(monkeypatch):
    force(monkeypatch, "schur")
    X, _ = factor_table("regression")
    y = np.random.default_rng(3).standard_normal(X.shape[0])
    large, dense = both(BLRRegressor(prior=GROUPED), X, y, "schur")
    assert min(large.prior_precision_.values()) > 100  # REML puts both sds at about zero.
    assert np.median(large.coef_std_ / dense.coef_std_) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("binary", {"solver": "newton"}),
        ("binary", {"learning_rate": 0.5}),
        ("binary", {"temperature": 2.0}),
        ("binary", {"class_weight": {0: 1.0, 1: 5.0}}),
        ("binary", {"class_weight": {0: 1.0, 1: 5.0}, "prior_precision": 1.0}),
        ("poisson", {"exposure_col": 1, "prior": "gaussian"}),
        ("regression", {"standardize": False}),
    ],
    ids=str,
)
def test_options(monkeypatch, task, parameters):
    force(monkeypatch, "schur")
    X, y = factor_table(task)
    model = estimator_for(task, solver="von").set_params(**parameters)
    large, dense = both(model, X, y, "schur")
    if "exposure_col" in parameters:
        assert posterior_gap(large, dense) < 0.05
    else:
        assert_close(large, dense, X, 0.15 if "class_weight" in parameters else 0.03)


@pytest.mark.parametrize("prior", ["ard", "horseshoe"])
def test_sparse_priors_find_the_few_weights(monkeypatch, prior):
    force(monkeypatch, "implicit")
    monkeypatch.setattr("sklearn_blr.inference.plan.AUTO_FULL_WEIGHTS", 0)
    X, _ = dense_table("regression", 200)
    y = X[:, :3] @ [3, -2, 1] + np.random.default_rng(1).standard_normal(200)
    large, dense = both(BLRRegressor(prior=prior), X, y, "implicit")
    assert_allclose(large.coef_, dense.coef_, atol=0.05)
    assert_allclose(large.coef_std_[:3], dense.coef_std_[:3], rtol=0.2)
    assert large.likelihood_.scale == pytest.approx(dense.likelihood_.scale, rel=0.03)


def test_class_weights_of_many_classes(monkeypatch):
    force(monkeypatch, "block")
    monkeypatch.setattr("sklearn_blr.inference.plan.AUTO_FULL_WEIGHTS", 0)
    X, y = dense_table("softmax", 1500, 10)
    model = BLRClassifier(class_weight={0: 1.0, 1: 1.0, 2: 6.0}, solver="von")
    assert_close(*both(model, X, y, "block"), X, 0.15)
