"""`Group`, against statsmodels, dense algebra and brute-force quadrature."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logsumexp
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr import BLRClassifier, BLRRegressor, diagnose, load, save, summary
from sklearn_blr.inference.integration.levels import LevelIntegrals
from sklearn_blr.inference.large import cross
from sklearn_blr.likelihoods import Gaussian
from sklearn_blr.terms import Group, Linear


def learnt(model, coverage=0.9):
    return pd.DataFrame(summary(model, coverage, of="hyperparameters")).set_index("feature")


def slopes(n_levels, size):
    rng = np.random.default_rng(0)
    level, x = np.repeat(np.arange(n_levels), size), rng.normal(2, 1, n_levels * size)
    own = rng.multivariate_normal([1, 0.5], [[1, 0.2], [0.2, 0.25]], n_levels)[level]
    return pd.DataFrame({"x": x, "g": level}), own[:, 0] + own[:, 1] * x + rng.normal(size=x.size)


def test_correlated_slopes_agree_with_reml():
    X, y = slopes(40, 12)
    model = BLRRegressor(terms=[Group("g", slopes="x")]).fit(X, y)
    design = sm.add_constant(X["x"].to_numpy())
    peer = sm.MixedLM(y, design, X["g"].to_numpy(), design).fit()
    gaps = [model.intercept_, model.coef_[0]] - peer.fe_params
    assert np.abs(gaps / peer.bse_fe).max() < 0.1
    stds, ours = np.sqrt(np.diag(peer.cov_re)), learnt(model, 0.5)
    theirs = [*stds, peer.cov_re[0, 1] / stds.prod(), peer.scale**0.5]
    assert list(ours.index) == ["g", "g: x", "g: corr(intercept, x)", "scale"]
    assert np.all((ours["low"] < theirs) & (theirs < ours["high"]))


@pytest.mark.parametrize("n_levels", [10, 150])
def test_given_scales_give_the_posterior_of_dense_algebra(n_levels):
    X, y = slopes(n_levels, 4)
    model = BLRRegressor(
        Gaussian(scale=1.0),
        terms=[Group("g", slopes="x", correlated=False)],
        prior_precision={"g": 0.5, "g: x": 4.0},
    ).fit(X, y)
    assert model.covariance_type_ == ("full" if n_levels == 10 else "schur")
    x, levels = X[["x"]].to_numpy(), np.eye(n_levels)[X["g"]]
    design = np.hstack([x, levels, levels * x, np.ones_like(x)])
    prior = np.repeat([0, 0.5, 4, 0], [1, n_levels, n_levels, 1])
    covariance = np.linalg.inv(design.T @ design + np.diag(prior))
    assert_allclose(model.coef_, (covariance @ design.T @ y)[:-1], atol=1e-6)
    assert_allclose(model.coef_std_, np.sqrt(np.diag(covariance))[:-1], rtol=1e-6)

    # Two rows of one new level share its weights, and a row of another does not.
    new = pd.DataFrame({"x": [0.0, 3.0, 3.0], "g": [-1, -1, -2]})
    x, fixed = new["x"].to_numpy(), np.column_stack([new["x"], np.ones(3)])
    expected = fixed @ covariance[np.ix_([0, -1], [0, -1])] @ fixed.T
    expected += np.equal.outer(*[new["g"].to_numpy()] * 2) * (2 + np.outer(x, x) / 4)
    std = model.predict(new, return_std=True, epistemic=True)[1]
    assert_allclose(std**2, np.diag(expected), rtol=1e-6)
    assert_allclose(np.cov(model.sample_y(new, 20_000, 0, epistemic=True)), expected, atol=0.15)


def test_eliminated_correlated_slopes_agree_with_a_dense_covariance():
    X, y = slopes(130, 8)
    terms = [Group("g", slopes="x")]
    dense = BLRRegressor(terms=terms, covariance_type="full", solver="von")
    fits = [BLRRegressor(terms=terms).fit(X, y), dense.fit(X, y)]
    assert fits[0].covariance_type_ == "schur"
    assert np.abs((fits[0].coef_ - fits[1].coef_) / fits[1].coef_std_).max() < 0.05
    stds = [each.predict(X[::50], return_std=True, epistemic=True)[1] for each in fits]
    assert_allclose(*stds, rtol=0.02)


def test_correlated_slopes_do_not_depend_on_a_columns_zero_or_unit():
    X, y = slopes(8, 10)
    moved, model = X.assign(x=1e6 * X["x"] + 1e9), BLRRegressor(terms=[Group("g", slopes="x")])
    expected = model.fit(X, y).predict(X, return_std=True)
    assert_allclose(model.fit(moved, y).predict(moved, return_std=True), expected, rtol=1e-4)


def test_a_tuple_of_columns_has_a_level_for_each_combination():
    X, y = slopes(12, 6)
    nested = X.assign(a=X["g"] // 3, b=X["g"] % 3).drop(columns="g")
    model = BLRRegressor(terms=[Group(("a", "b"))]).fit(nested, y)
    assert model.coef_names_[2] == "a:b[0, 1]"
    assert_allclose(model.coef_, BLRRegressor(terms=[Group("g")]).fit(X, y).coef_, atol=1e-8)


def binary_pairs(n_levels, std):
    rng = np.random.default_rng(0)
    level, treated = np.repeat(np.arange(n_levels), 2), np.tile([0, 1], n_levels)
    y = rng.random(level.size) < expit(treated - 0.5 + std * rng.normal(size=n_levels)[level])
    return pd.DataFrame({"treated": treated, "g": level}), y


def paired_model(**parameters):
    return BLRClassifier(terms=[Linear("treated"), Group("g")], **parameters)


@pytest.mark.parametrize(("n_levels", "std"), [(300, 1.5), (2000, 3.0)])
def test_binary_pairs_have_the_posterior_of_a_grid(n_levels, std, tmp_path):
    """A pair has only four outcomes, so the exact posterior fits on a grid."""
    X, y = binary_pairs(n_levels, std)
    model = paired_model().fit(X, y)
    sd, steps = learnt(model).loc["g"], np.linspace(-6, 6, 41)
    weights = summary(model)
    first, slope, log_sd = np.meshgrid(
        weights["mean"][-1] + weights["std"][-1] * steps,
        weights["mean"][0] + weights["std"][0] * steps,
        np.log(sd["median"]) + sd["std"] / sd["mean"] * steps,
        indexing="ij",
        sparse=True,
    )
    z = np.linspace(-6, 6, 61)
    control = first[..., None] + np.exp(log_sd)[..., None] * z
    chances = expit(control), expit(control + slope[..., None])
    logs = stats.t.logpdf(np.exp(log_sd), 4) + log_sd - (slope**2 + (first + slope / 2) ** 2) / 200
    for outcome, count in zip(
        *np.unique(y.reshape(-1, 2), axis=0, return_counts=True), strict=True
    ):
        one, other = (p if is_on else 1 - p for p, is_on in zip(chances, outcome, strict=True))
        logs = logs + count * np.log(one * other @ stats.norm.pdf(z))
    shares = np.exp(logs - logsumexp(logs))
    for values, mean, std in [
        (first, weights["mean"][-1], weights["std"][-1]),
        (slope, weights["mean"][0], weights["std"][0]),
        (np.exp(log_sd), sd["mean"], sd["std"]),
    ]:
        exact = np.sum(shares * values)
        assert abs(mean - exact) < 0.06 * std
        assert_allclose(std, np.sqrt(np.sum(shares * (values - exact) ** 2)), rtol=0.03)
    assert sd["low"] < model.prior_precision_["g"] ** -0.5 < sd["high"]

    save(model, tmp_path / "model.npz")
    new = X[:2].assign(g=[0, -1])
    assert_allclose(load(tmp_path / "model.npz").predict_proba(new), model.predict_proba(new))


def test_the_integrals_over_slopes_agree_with_a_grid():
    X, y = binary_pairs(30, 1.0)
    likelihood = BLRClassifier(prior_precision=1).fit(X, y)._result.likelihood
    x, level = np.random.default_rng(1).normal(size=60), np.arange(60) // 6
    values, root = np.column_stack([np.ones(60), x]), np.array([[1.2, 0], [0.4, 0.7]])
    design, core, precision = np.ones((60, 1)), np.array([0.3]), np.array([[1e10]])
    found = LevelIntegrals(
        design, level, values, 10, 1.0 * y, np.ones(60), 0.0, likelihood, core, precision
    ).given(root, core, np.zeros((10, 2)))
    z = np.stack(np.meshgrid(*[np.linspace(-6, 6, 61)] * 2)).reshape(2, -1)
    losses = np.logaddexp(0, (1 - 2.0 * y[:, None]) * (core + values @ root @ z))
    shares = np.exp(-losses.reshape(10, 6, -1).sum(axis=1) - np.sum(z**2, axis=0) / 2)
    assert_allclose(found.means, shares @ (root @ z).T / shares.sum(axis=1)[:, None], atol=2e-3)
    expected = [np.cov(root @ z, aweights=each, ddof=0) for each in shares]
    assert_allclose(found.covariances, expected, atol=5e-3)


def test_binary_groups_with_slopes_agree_with_nuts():
    """The figures are those of `examples/benchmarks/terms.py nuts`, from 20,000 draws."""
    rng = np.random.default_rng(0)
    level, x = np.repeat(np.arange(200), 6), rng.normal(size=1200)
    first, second = rng.normal(size=(2, 200))[:, level]
    y = rng.random(1200) < expit(1.5 * first - 0.5 + (1 + second) * x)
    model = BLRClassifier(terms=[Group("g", "x")]).fit(pd.DataFrame({"x": x, "g": level}), y)
    assert_allclose(summary(model)["std"][[0, -1]], [0.1227, 0.1413], rtol=0.06)
    # These are the 5%, 50% and 95% points of each log or inverse hyperbolic tangent, and its sd.
    nuts = np.array(
        [[0.294, 0.46, 0.626, 0.101], [-1.128, -0.293, 0.087, 0.541], [-0.154, 0.255, 0.701, 0.286]]
    )
    ours = learnt(model)[["low", "median", "high"]].to_numpy()
    logs = np.vstack([np.log(ours[:2]), np.arctanh(ours[2])])
    assert np.abs((logs - nuts[:, :3]) / nuts[:, 3:]).max() < 0.2


def test_a_group_that_cannot_be_corrected_is_reported():
    X, y = binary_pairs(300, 2.0)
    model = paired_model(class_weight="balanced").fit(X, y)
    (problem,) = diagnose(model, X, y).problems
    assert "Each level of 'g' has too few rows" in problem
    with pytest.warns(ConvergenceWarning, match="levels of 'g'.*varies within a level"):
        paired_model().fit(X, X["g"] % 2)


@pytest.mark.parametrize("slope", [(), "x"])
def test_the_sparse_block_of_crossed_groups_gives_the_dense_blocks_result(monkeypatch, slope):
    X, y = slopes(400, 3)
    X["h"] = np.random.default_rng(1).integers(150, size=y.size)
    model, fits = BLRRegressor(terms=[Group("g", slope), Group("h")]), []
    for share in 0.05, 0.0:
        monkeypatch.setattr(cross, "_MOST_SPARSE_SHARE", share)
        fits.append(clone(model).fit(X, y + np.sin(X["h"])))
    assert_allclose(*([each.coef_, each.coef_std_] for each in fits), atol=1e-7)
    assert not np.array_equal(*(each.coef_std_ for each in fits))
