"""Linear models under each likelihood, against peers and on held-out rows."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.svm import LinearSVC

from sklearn_blr import BLRClassifier, BLRRegressor, summary
from sklearn_blr.likelihoods import Gamma, NegativeBinomial, Quantile, StudentT
from sklearn_blr.metrics import interval_coverage, log_density_scorer
from tests.tables import (
    IDENTITY_LINKS,
    LIKELIHOODS,
    estimator_for,
    make_table,
    mean_and_std,
    posterior_gap,
)


def with_ones(X):
    return np.c_[X, np.ones(len(X))]


def assert_agrees(model, peer, tolerance=0.1, std_tolerance=0.05):
    count = model.posterior_.mean.size
    mean, std = peer.params[:count], peer.bse[:count]
    assert np.abs((model.posterior_.mean - mean) / std).max() < tolerance
    assert_allclose(model.posterior_.std, std, rtol=std_tolerance)


@pytest.mark.parametrize("solver", ["von", "newton"])
@pytest.mark.parametrize("name", ["poisson", "negative_binomial", "gamma", "probit"])
def test_a_flat_prior_gives_statsmodels_answer(name, solver):
    X, y = make_table(name, 3000)
    model = estimator_for(name, prior_precision=0, solver=solver).fit(X, y)
    if name == "gamma":
        peer = sm.GLM(y, with_ones(X), sm.families.Gamma(sm.families.links.Log())).fit()
        assert model.likelihood_.shape == pytest.approx(1 / peer.scale, rel=0.05)
    else:
        kinds = {"poisson": sm.Poisson, "negative_binomial": sm.NegativeBinomial}
        peer = kinds.get(name, sm.Probit)(y, with_ones(X)).fit(disp=False, maxiter=200)
    if name == "negative_binomial":
        assert abs(model.likelihood_.dispersion - peer.params[-1]) < 0.2 * peer.bse[-1]
    assert_agrees(model, peer)


@pytest.mark.parametrize(
    ("name", "likelihood", "log_density"),
    [
        ("poisson", "poisson", lambda y, f: stats.poisson.logpmf(y, np.exp(f))),
        (
            "negative_binomial",
            NegativeBinomial(0.5),
            lambda y, f: stats.nbinom.logpmf(y, 2, 2 / (2 + np.exp(f))),
        ),
        ("gamma", Gamma(4), lambda y, f: stats.gamma.logpdf(y, 4, scale=np.exp(f) / 4)),
        ("student_t", StudentT(4, 0.5), lambda y, f: stats.t.logpdf(y, 4, f, 0.5)),
        ("probit", "probit", lambda y, f: stats.norm.logcdf((2 * y - 1) * f)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_small_table_against_the_exact_posterior_on_a_grid(name, likelihood, log_density):
    X, y = make_table(name, 25, 1)
    X = with_ones(X)
    model = estimator_for(name, prior_precision=1, standardize=False, fit_intercept=False)
    posterior = model.set_params(likelihood=likelihood).fit(X, y).posterior_
    z = np.linspace(-8, 8, 61)
    grid = posterior.mean + posterior.std * np.stack(np.meshgrid(z, z), axis=-1).reshape(-1, 2)
    joint = np.exp(log_density(y, grid @ X.T).sum(axis=1) + stats.norm.logpdf(grid).sum(axis=1))
    mean = joint @ grid / joint.sum()
    std = np.sqrt(joint @ (grid - mean) ** 2 / joint.sum())
    assert np.abs((posterior.mean - mean) / std).max() < 0.1
    assert_allclose(posterior.std, std, rtol=0.05)
    log_evidence = np.log(joint.sum() * np.prod(posterior.std * (z[1] - z[0])))
    assert log_evidence - 0.1 < model.elbo_ < log_evidence + 1e-4


@pytest.mark.parametrize("draw", ["poisson", "underdispersed"])
def test_a_dispersion_that_tends_to_zero_converges(draw):
    X, y = make_table("poisson", 1000)
    if draw == "underdispersed":
        y = np.round(np.exp(2 + X[:, 0] / 3))
    model = BLRRegressor("negative_binomial").fit(X, y)
    assert model.converged_
    assert model.likelihood_.dispersion < 0.02
    assert posterior_gap(model, BLRRegressor("poisson").fit(X, y)) < 0.15


def test_intervals_cover_overdispersed_counts():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1600, 3))
    # Whole-number intervals cover more than they state when the mean is small.
    y = rng.poisson(rng.gamma(3, np.exp(4 + X @ [0.3, -0.2, 0]) / 3))
    dist = BLRRegressor("negative_binomial").fit(X[:800], y[:800]).predict_dist(X[800:])
    low, high = dist.interval(0.9)
    assert 0.86 < np.mean((low <= y[800:]) & (y[800:] <= high)) < 0.94
    assert_allclose([low, high], np.round([low, high]), rtol=0)
    with pytest.warns(UserWarning, match="negative_binomial"):
        poisson = BLRRegressor("poisson").fit(X[:800], y[:800])
    assert interval_coverage(y[800:], poisson.predict_dist(X[800:]), 0.9) < 0.5


def test_intervals_cover_the_quiet_and_the_noisy_half():
    X, y = make_table("heteroscedastic", 2400)
    model = BLRRegressor("heteroscedastic").fit(X[:800], y[:800])
    X, y = X[800:], y[800:]
    for half in (X[:, 0] < 0, X[:, 0] > 0):
        assert 0.86 < interval_coverage(y[half], model.predict_dist(X[half]), 0.9) < 0.94


def test_the_heteroscedastic_fit_is_maximum_likelihood_under_a_flat_prior():
    X, y = make_table("heteroscedastic", 2000, 2)
    design = with_ones(X)

    def loss(weights):
        return -stats.norm.logpdf(y, design @ weights[:3], np.exp(design @ weights[3:])).mean()

    table = summary(BLRRegressor("heteroscedastic", prior_precision=0).fit(X, y))
    best = optimize.minimize(loss, np.zeros(6)).x
    assert np.abs((table["mean"] - best) / table["std"]).max() < 0.2
    assert table["output"].tolist() == ["mean"] * 3 + ["log_scale"] * 3


def test_outliers_hardly_widen_student_t_intervals():
    X, clean = make_table("regression", 500)
    dirty = clean + 50.0 * (np.arange(500) % 50 == 0)

    def width(model):
        return np.mean(np.diff(model.predict_dist(X[:20]).interval(0.9), axis=0))

    before, after = (BLRRegressor("student_t").fit(X, y) for y in (clean, dirty))
    assert width(after) < 1.3 * width(before)
    assert np.abs((after.coef_ - before.coef_) / before.coef_std_).max() < 1
    assert width(BLRRegressor().fit(X, dirty)) > 5 * width(before)


def test_student_t_learns_the_parameters_that_scipy_fits_to_its_residuals():
    X, y = make_table("student_t", 2000)
    model = BLRRegressor("student_t").fit(X, y)
    df, _, scale = stats.t.fit(y - model.predict(X), floc=0)
    assert model.likelihood_.df == pytest.approx(df, rel=0.05)
    assert model.likelihood_.scale == pytest.approx(scale, rel=0.02)
    given = BLRRegressor(StudentT(df=2)).fit(X[:200], y[:200])
    assert (given.likelihood_.df, given.likelihood.scale) == (2, None)


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.9])
def test_quantile_regression_is_statsmodels(quantile):
    X, y = make_table("quantile", 3000, 3)
    model = BLRRegressor(Quantile(quantile), prior_precision=0).fit(X, y)
    peer = sm.QuantReg(y, with_ones(X)).fit(quantile)
    # Both estimate a density for their standard errors, each with a scatter of up to 10%.
    assert_agrees(model, peer, tolerance=0.5, std_tolerance=0.35)
    assert np.mean(y < model.predict(X)) == pytest.approx(quantile, abs=0.005)


def test_quantile_intervals_cover_the_true_coefficients():
    rng, slopes, errors = np.random.default_rng(0), np.array([1.0, -1, 0.5, 2]), []
    # The noise is skewed, and grows with the first feature.
    level = stats.gamma.ppf(0.75, 4)
    for _ in range(30):
        X = rng.uniform(0, 2, (300, 4))
        y = X @ slopes + (0.3 + X[:, 0] / 2) * (rng.gamma(4, size=300) - level)
        posterior = BLRRegressor(Quantile(0.75), prior_precision=0).fit(X, y).posterior_
        errors.append((posterior.mean - np.r_[slopes, 0]) / posterior.std)
    assert 0.84 < np.mean(np.abs(errors) < stats.norm.ppf(0.95)) < 0.96


def test_hinge_finds_the_support_vector_machine_s_direction():
    X, y = make_table("hinge", 600)
    model = BLRClassifier("hinge", prior_precision=1, standardize=False).fit(X, y)
    peer = LinearSVC(loss="hinge", max_iter=100_000, random_state=0).fit(X, y)
    assert_allclose(*(m.coef_ / np.linalg.norm(m.coef_) for m in (model, peer)), atol=0.03)
    assert_allclose(model.decision_function(X), X @ model.coef_[0] + model.intercept_)
    assert np.array_equal(model.predict(X), model.decision_function(X) > 0)


def test_probit_probabilities_have_a_closed_form():
    X, y = make_table("probit", 40)
    model = BLRClassifier("probit", solver="von").fit(X, y)
    design, posterior = with_ones(X), model.posterior_
    variance = np.sum(design @ posterior.covariance() * design, axis=1)
    expected = stats.norm.cdf(design @ posterior.mean / np.sqrt(1 + variance))
    assert_allclose(model.predict_proba(X)[:, 1], expected, atol=1e-8)


def test_quantile_offers_only_epistemic_uncertainty():
    X, y = make_table("quantile")
    model, design = BLRRegressor("quantile").fit(X, y), with_ones(X)
    std = np.sqrt(np.sum(design @ model.posterior_.covariance() * design, axis=1))
    expected = design @ model.posterior_.mean, std
    assert_allclose(model.predict(X, return_std=True, epistemic=True), expected)
    assert model.sample_y(X, 2, epistemic=True).shape == (len(X), 2)
    for call in (
        lambda: model.predict(X, return_std=True),
        lambda: model.predict(X, quantiles=[0.1]),
        lambda: model.sample_y(X),
        lambda: log_density_scorer(model, X, y),
    ):
        with pytest.raises(ValueError, match="epistemic"):
            call()


def test_hinge_offers_no_probabilities():
    X, y = make_table("hinge")
    model = BLRClassifier("hinge").fit(X, y)
    for name in ("predict_proba", "predict_log_proba", "sample_proba"):
        assert not hasattr(model, name)
    with pytest.raises(ValueError, match="probabilities"):
        model.predict_dist(X)


@pytest.mark.parametrize("name", LIKELIHOODS)
@pytest.mark.parametrize(("solver", "tolerance"), [("von", 1e-3), ("auto", 0.02)])
def test_no_answer_depends_on_units(name, solver, tolerance):
    """A column's sign changes the draws of the default's Markov chains."""
    X, y = make_table(name)
    factor = 1e5 if name in (*IDENTITY_LINKS, "gamma") else 1
    shift = 7e5 if name in IDENTITY_LINKS else 0
    other_X = (X + 3) * [1e-6, 1, 1e6, -10]
    model, other = estimator_for(name, solver=solver).fit(X, y), estimator_for(name, solver=solver)
    other.fit(other_X, factor * y + shift)
    if name == "hinge":
        assert_allclose(other.decision_function(other_X), model.decision_function(X), atol=1e-3)
        return
    keywords = {"return_std": True} | ({"epistemic": True} if name == "quantile" else {})
    predict = "predict_proba" if name == "probit" else "predict"
    mean, std = getattr(other, predict)(other_X, **keywords)
    expected = getattr(model, predict)(X, **keywords)
    assert_allclose([(mean - shift) / factor, std / factor], expected, tolerance, tolerance)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_weight_counts_as_copies_of_the_row(name):
    (X, y), weight = make_table(name, 80), np.arange(80) % 4
    copies = estimator_for(name).fit(X.repeat(weight, axis=0), y.repeat(weight))
    assert posterior_gap(estimator_for(name).fit(X, y, weight), copies) < 0.01


def test_a_poisson_prediction_averages_over_the_posterior():
    X, y = make_table("poisson", 20)
    model, design = BLRRegressor("poisson", solver="von").fit(X, y), with_ones(X)
    variance = np.sum(design @ model.posterior_.covariance() * design, axis=1)
    rate = stats.lognorm(np.sqrt(variance), scale=np.exp(design @ model.posterior_.mean))
    assert_allclose(mean_and_std(model, X), [rate.mean(), np.sqrt(rate.mean() + rate.var())])


def test_outer_iterations_converge_after_an_extrapolation_that_overshot():
    """One far row makes the quantile loss's scale crawl, and then turn sharply."""
    X, y = make_table("quantile", 40, 3, seed=4)
    X = np.where(abs(X) < 0.4, 0, X)
    X[0] *= 30
    assert estimator_for("quantile").fit(X, y).converged_
