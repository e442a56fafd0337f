"""Fits of trials, shares, ranks, times and zeros, beside another fit or an integral."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

from sklearn_blr import BLRClassifier, BLRRegressor, contrast, effect, leave_one_out, summary
from sklearn_blr.inference import full_batch
from sklearn_blr.likelihoods import Censored, Likelihood, Tweedie, Weibull, ZeroInflated
from sklearn_blr.likelihoods.base import ObservationModel
from tests.likelihoods.outcomes import OUTCOMES, assert_same_posterior


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_binomial_equals_the_logistic_fit_of_the_expanded_rows():
    X, y = OUTCOMES["binomial"].table(300)
    trials = X[:, 2].astype(int)
    labels = np.concatenate([np.arange(n) < k for n, k in zip(trials, y, strict=True)])
    expanded = BLRClassifier().fit(X[:, :2].repeat(trials, axis=0), labels)
    model = BLRRegressor("binomial", exposure_col=2).fit(X, y)
    assert_same_posterior(model, expanded, 0.002)
    assert_allclose(model.predict(X), trials * expanded.predict_proba(X[:, :2])[:, 1], rtol=1e-3)


@pytest.mark.parametrize("name", ["weibull", "log_normal", "gamma", "gaussian", "beta"])
def test_censored_with_nothing_censored_equals_what_it_wraps(name):
    X, y = OUTCOMES["beta" if name == "beta" else "weibull"].table(1000)
    y = X[:, 0] + stats.norm.rvs(size=1000, random_state=1) if name == "gaussian" else y
    plain, wrapped = BLRRegressor(name).fit(X, y), BLRRegressor(Censored(name)).fit(X, np.c_[y, y])
    assert_same_posterior(wrapped, plain, 0.01)
    assert_allclose(wrapped.score(X, np.c_[y, y]), plain.predict_dist(X).logpdf(y).mean(), 1e-3)


@pytest.mark.parametrize("shape", [(60, 3), (12_000, 30)], ids=["by QR", "by one Gram matrix"])
def test_several_targets_equal_separate_fits(rng, shape):
    X = rng.standard_normal(shape)
    Y = pd.DataFrame(X[:, :2] * [1, 100] + rng.normal(0, [1, 30], (len(X), 2)), columns=["a", "b"])
    model, new = BLRRegressor().fit(X, Y), X[:5]
    for results in (
        lambda m, y: m.coef_std_.T,
        lambda m, y: m.predict(new, return_std=True),
        lambda m, y: m.predict_dist(new).logpdf(y[:5]),
        lambda m, y: m.predict_dist(new).interval(0.9),
        lambda m, y: effect(m, new, 1).interval(),
        lambda m, y: contrast(m, {"x0": 1, "x1": -1}).std(),
    ):
        separate = [results(BLRRegressor().fit(X, Y[name]), Y[name]) for name in Y]
        assert_allclose(results(model, Y), np.stack(separate, axis=-1), rtol=1e-6)
    assert list(summary(model)["target"]) == ["a"] * (shape[1] + 1) + ["b"] * (shape[1] + 1)


def test_several_targets_stream_and_leave_rows_out(rng):
    X, Y = rng.standard_normal((80, 2)), rng.standard_normal((80, 3))
    stream = BLRRegressor().partial_fit(X[:40], Y[:40]).partial_fit(X[40:], Y[40:])
    model, last = BLRRegressor().fit(X, Y), BLRRegressor().fit(X, Y[:, 2])
    assert_same_posterior(stream, model, 1e-3)
    scores = leave_one_out(model, X, Y)["log_density"][:, 2]
    assert_allclose(scores, leave_one_out(last, X, Y[:, 2])["log_density"])


def test_a_class_with_one_row_keeps_the_cut_points_in_order():
    X, y = OUTCOMES["ordinal"].table(1000)
    y = 2 * y
    y[0] = 3
    model = BLRClassifier("ordinal").fit(X, y)
    assert model.converged_
    assert (np.diff(model.likelihood_.cut_points) > 0).all()
    assert 0.0005 < model.predict_proba(X)[:, 2].mean() < 0.004


def test_ordinal_takes_the_order_of_a_categorical():
    X, y = OUTCOMES["ordinal"].table(1000)
    labels = pd.Categorical.from_codes(y, ["poor", "fair", "good", "best"], ordered=True)
    named, numbered = (BLRClassifier("ordinal").fit(X, each) for each in (labels, y))
    assert list(named.classes_) == ["best", "fair", "good", "poor"]
    assert_allclose(named.predict_proba(X), numbered.predict_proba(X)[:, [3, 1, 2, 0]], rtol=1e-5)


def test_without_extra_zeros_the_counts_are_those_of_poisson(rng):
    X = rng.standard_normal((1600, 1))
    y = rng.poisson(np.exp(2 + 0.3 * X[:, 0]))
    model = BLRRegressor(ZeroInflated("poisson")).fit(X, y)
    assert model.converged_
    assert_same_posterior(model, BLRRegressor("poisson").fit(X, y), 0.1)


def test_precisions_and_an_offset_give_weighted_least_squares(rng):
    X, precision, offset = rng.standard_normal((50, 2)), rng.uniform(0.1, 9, 50), rng.random(50)
    y = X[:, 0] + offset + rng.standard_normal(50) / precision**0.5
    model = BLRRegressor(precision_col=2, offset_col=3, prior_precision=0)
    model.fit(np.c_[X, precision, offset], y)
    root = precision**0.5
    weights = np.linalg.lstsq(np.c_[X, np.ones(50)] * root[:, None], (y - offset) * root)[0]
    assert_allclose(np.append(model.coef_, model.intercept_), weights)
    mean, std = model.predict([[0, 0, 1, 0], [0, 0, 4, 7]], return_std=True)
    noise = std**2 - model.intercept_std_**2
    assert_allclose([mean[1] - mean[0], noise[0] / noise[1]], [7, 4], rtol=1e-3)


def test_an_offset_equals_the_log_of_an_exposure():
    X, y = OUTCOMES["tweedie"].table(1000)
    years, likelihood = np.linspace(0.5, 3, 1000), Tweedie(1.5, 2.0)
    by_offset = BLRRegressor(likelihood, offset_col=2).fit(np.c_[X, np.log(years)], y)
    by_exposure = BLRRegressor(likelihood, exposure_col=2).fit(np.c_[X, years], y)
    assert_same_posterior(by_offset, by_exposure, 1e-9)


class Fractional(Likelihood):
    link, calibrate = "logit", False

    def loss(self, y, f):
        return np.logaddexp(0, f) - y * f


def test_an_own_loss_with_a_logit_link_equals_the_binomial_of_its_shares():
    X, y = OUTCOMES["binomial"].table(300)
    model = BLRRegressor(Fractional()).fit(X[:, :2], y / X[:, 2], sample_weight=X[:, 2])
    binomial = BLRRegressor("binomial", exposure_col=2).fit(X, y)
    assert_same_posterior(model, binomial, 0.02)
    assert_allclose(model.predict(X[:, :2]) * X[:, 2], binomial.predict(X), rtol=0.002)


def test_a_learnt_tweedie_power_does_not_depend_on_the_units_of_y():
    X, y = OUTCOMES["tweedie"].table(1000)
    plain, small = (BLRRegressor("tweedie").fit(X, y * unit) for unit in (1, 1e-6))
    assert_same_posterior(small, plain, 0.05)
    powers = (pd.DataFrame(summary(m, of="hyperparameters")).iloc[-2] for m in (small, plain))
    assert_allclose(*(row[["mean", "std"]].astype(float) for row in powers), rtol=0.03)


def test_tweedie_warns_of_a_tail_that_is_too_heavy(rng):
    X, y = OUTCOMES["tweedie"].table(3100)
    with pytest.warns(UserWarning, match=r"overdispersed.*'tweedie'.*Cap"):
        BLRRegressor("tweedie").fit(X, y * rng.lognormal(0, 1.5, len(y)))


def test_a_small_censored_table_agrees_with_quadrature(rng):
    x = rng.standard_normal(12)
    times = np.exp(0.5 * x) * rng.weibull(1.5, 12)
    is_seen, times = times < 0.7, np.minimum(times, 0.7)
    model = BLRRegressor(Censored(Weibull(1.5)), prior_precision=1.0, standardize=False)
    model.set_params(random_state=0).fit(x[:, None], np.c_[times, np.where(is_seen, times, np.inf)])
    slope, level = (g.ravel() for g in np.meshgrid(np.linspace(-3, 4, 90), np.linspace(-2, 5, 90)))
    scale = np.exp(level + np.outer(x, slope))
    given, at = stats.weibull_min(1.5, scale=scale), times[:, None]
    logs = np.where(is_seen[:, None], given.logpdf(at), given.logsf(at)).sum(axis=0)
    mass = softmax(logs - slope**2 / 2)
    std = np.sqrt(mass @ slope**2 - (mass @ slope) ** 2)
    assert abs(model.coef_[0] - mass @ slope) < 0.06 * std
    assert_allclose(model.coef_std_, std, rtol=0.06)
    curves = model.sample_cdf([[0.0]], [0.5, 1.0], 4000, random_state=0)[0]
    exact = stats.weibull_min.cdf([[0.5], [1.0]], 1.5, scale=np.exp(level))
    assert_allclose(curves.mean(axis=1), exact @ mass, atol=0.015)


def test_a_tiny_binomial_table_is_refitted_at_several_prior_scales():
    X = [[2.0, -2.6, 0.4, 10], [-0.6, -0.5, -0.2, 9], [-2.0, -0.2, -0.9, 8], [3.3, 0.2, -0.4, 12]]
    model = BLRRegressor("binomial", exposure_col=3, random_state=0).fit(X, [9, 4, 3, 11])
    assert np.abs(model.predict(X) - [9, 4, 3, 11]).max() < 1.5


def test_a_wide_weibull_table_converges(rng):
    X, times = rng.standard_normal((30, 400)), rng.weibull(1.5, 30)
    times[0] = 1e-3  # This row has almost no curvature at the start.
    assert BLRRegressor(Weibull(1.5), solver="von").fit(X, times).converged_


@pytest.mark.parametrize("likelihood", ["beta", "weibull", Tweedie(1.4), Censored("weibull")])
def test_closed_forms_of_the_values_derivatives_equal_differences(rng, likelihood):
    X, y = rng.standard_normal((1000, 1)), rng.uniform(0.05, 0.95, 1000)
    if isinstance(likelihood, Tweedie):
        y[::3] = 0
    bounds = np.c_[y, np.where(X[:, 0] > 0, y, np.inf)]
    is_censored = isinstance(likelihood, Censored)
    estimator = BLRRegressor(likelihood, solver="newton", prior_precision=1.0)
    model = estimator.fit(X, bounds if is_censored else y)._result.likelihood
    rows = np.c_[y, bounds] if is_censored else y, rng.random(1000), X / 2, 0.02 + 0 * X
    differenced = ObservationModel.value_derivatives(model, *rows)
    for ours, theirs in zip(model.value_derivatives(*rows), differenced, strict=True):
        assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", ["weibull", "ordinal"])
def test_the_path_for_tall_tables_ends_where_the_plain_one_does(monkeypatch, rng, name):
    X, y = OUTCOMES[name].table(12_000)
    X, found, fit_tall = np.c_[X, rng.standard_normal((len(X), 28))], [], full_batch.fit_tall
    monkeypatch.setattr(full_batch, "fit_tall", lambda *a: found.append(fit_tall(*a)) or found[0])
    quick = OUTCOMES[name].estimator().fit(X, y)
    assert found[0] is not None
    monkeypatch.setattr(full_batch, "fit_tall", lambda *_: None)
    plain = OUTCOMES[name].estimator(tol=1e-3).fit(X, y)
    assert_same_posterior(quick, plain, 0.05)
    ours, theirs = (summary(model, of="hyperparameters") for model in (quick, plain))
    assert (np.abs(ours["mean"] - theirs["mean"]) < 0.15 * theirs["std"]).all()
    assert_allclose(ours["std"], theirs["std"], rtol=0.02)
