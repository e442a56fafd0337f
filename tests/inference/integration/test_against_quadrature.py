"""Default fits beside sums over fine grids, and beside the coverage that they claim."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.special import expit, logsumexp, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale

from sklearn_blr import BLRClassifier, BLRRegressor, leave_one_out, priors, summary
from sklearn_blr.inference.integration import coreset, fixed_site, method, shape


def quantiles(values, weights, levels=(0.05, 0.5, 0.95)):
    order = np.argsort(values.ravel())
    masses = weights.ravel()[order]
    return np.interp(levels, np.cumsum(masses) - masses / 2, values.ravel()[order])


def gaussian_grid(X, y):
    """The prior's sd and the noise's on a grid, with the log of their joint density with y.

    The flat intercept is integrated out by projecting onto contrasts of the rows.
    """
    sds, noises = np.meshgrid(np.geomspace(1e-4, 30, 300), np.geomspace(1e-5, 6, 400))
    contrasts = np.linalg.svd(np.ones((1, len(y))))[2][1:]
    values, axes = np.linalg.eigh(contrasts @ X @ X.T @ contrasts.T)
    variances = sds[..., None] ** 2 * values.clip(0) + noises[..., None] ** 2
    log_density = stats.norm.logpdf(y @ contrasts.T @ axes, 0, np.sqrt(variances)).sum(axis=2)
    log_density += stats.t.logpdf(sds, 4) + np.log(sds) - np.log(len(y)) / 2
    log_density += stats.gamma.logpdf(noises**2, 0.25, scale=8) + 2 * np.log(noises)
    return sds, noises, log_density


@pytest.mark.parametrize(("n_rows", "n_features"), [(15, 4), (30, 12), (25, 300), (12, 30)])
def test_a_gaussian_model_is_exact(n_rows, n_features):
    rng = np.random.default_rng(0)
    X = scale(rng.standard_normal((n_rows, n_features)))
    y = scale(X[:, 0] + 1.5 * rng.standard_normal(n_rows))
    sds, noises, log_density = gaussian_grid(X, y)
    weights = softmax(log_density)
    u, singular, vt = np.linalg.svd(X, full_matrices=False)
    totals = singular**2 * sds[..., None] ** 2 + noises[..., None] ** 2
    means = (singular * sds[..., None] ** 2 / totals * (u.T @ y)) @ vt[:, 0]
    stds = np.sqrt(sds**2 - (singular**2 * sds[..., None] ** 4 / totals) @ vt[:, 0] ** 2)
    mean = np.sum(weights * means)

    model = BLRRegressor().fit(X, y)
    std = np.sqrt(np.sum(weights * (stds**2 + (means - mean) ** 2)))
    assert_allclose([model.coef_[0], model.coef_std_[0]], [mean, std], atol=0.01 * std)
    table = summary(model, coverage=0.9)
    levels = [
        np.sum(weights * stats.norm.cdf(table[end][0], means, stds)) for end in ("low", "high")
    ]
    assert_allclose(levels, [0.05, 0.95], atol=0.006)
    learnt = summary(model, coverage=0.9, of="hyperparameters")
    assert list(learnt["feature"]) == ["weights", "scale"]
    for row, grid in enumerate((sds, noises)):
        assert_allclose(learnt["mean"][row], np.sum(weights * grid), rtol=0.02)
        assert_allclose(
            [learnt["median"][row], learnt["high"][row]], quantiles(grid, weights)[1:], rtol=0.04
        )


def test_hyperparameters_are_in_the_units_of_y_and_of_the_columns():
    rng = np.random.default_rng(0)
    X = scale(rng.standard_normal((30, 3)))
    y = X[:, 0] + rng.standard_normal(30)
    plain = summary(BLRRegressor().fit(X, y), of="hyperparameters")["median"]
    larger = summary(BLRRegressor().fit(10 * X, 100 * y), of="hyperparameters")["median"]
    raw = summary(BLRRegressor(standardize=False).fit(10 * X, 100 * y), of="hyperparameters")
    assert_allclose(larger, 100 * plain)
    assert_allclose(raw["median"], [10, 100] * plain)


def test_leaving_rows_out_counts_what_they_say_about_the_hyperparameters():
    rng = np.random.default_rng(1)
    X = scale(rng.standard_normal((14, 4)))
    y = scale(X[:, 0] + rng.standard_normal(14))
    evidence = logsumexp(gaussian_grid(X, y)[2])
    others = [logsumexp(gaussian_grid(np.delete(X, i, 0), np.delete(y, i))[2]) for i in range(6)]
    scores = leave_one_out(BLRRegressor().fit(X, y), X, y)["log_density"][:6]
    assert_allclose(scores, evidence - np.array(others), atol=0.05)


def two_weight_grid(x):
    slopes, intercepts = np.meshgrid(np.linspace(-12, 30, 420), np.linspace(-45, 15, 500))
    log_prior = stats.norm.logpdf(slopes, 0, 4) + stats.norm.logpdf(intercepts, 0, 10)
    return slopes, intercepts, log_prior, intercepts[..., None] + slopes[..., None] * x


@pytest.mark.parametrize("n_events", [0, 1])
def test_counts_that_are_nearly_all_zero(n_events):
    x, y = scale(np.linspace(-1, 1, 20)), n_events * np.eye(20)[15]
    _, intercepts, log_prior, outputs = two_weight_grid(x)
    weights = softmax(log_prior + (y * outputs - np.exp(outputs)).sum(axis=2))
    model = BLRRegressor("poisson", prior_precision=1 / 16).fit(x[:, None], y)
    table, (low, _, high) = summary(model, coverage=0.9), quantiles(intercepts, weights)
    assert_allclose([table["low"][1], table["high"][1]], [low, high], atol=0.05 * (high - low))
    rates = np.tensordot(weights, np.exp(outputs))
    assert_allclose(model.predict(x[:, None]).sum(), rates.sum(), rtol=0.15)
    zero = np.tensordot(weights, np.exp(-np.exp(outputs)))
    assert_allclose(model.predict_dist(x[:, None]).cdf(0), zero, atol=0.015)


def test_separable_classes_under_a_given_prior():
    x = scale(np.linspace(-1, 1, 16))
    y = x > 0.2
    slopes, _, log_prior, outputs = two_weight_grid(x)
    likelihoods = expit(np.where(y, outputs, -outputs))
    weights = softmax(log_prior + np.log(likelihoods).sum(axis=2))
    model = BLRClassifier(prior_precision=1 / 16).fit(x[:, None], y)
    table, (low, _, high) = summary(model, coverage=0.9), quantiles(slopes, weights)
    assert_allclose([table["low"][0], table["high"][0]], [low, high], atol=0.04 * (high - low))
    assert_allclose(
        model.predict_proba(x[:, None])[:, 1], np.tensordot(weights, expit(outputs)), atol=0.01
    )
    draws = model.posterior_.sample(4000, random_state=0)[:, 0]
    assert_allclose(np.quantile(draws, [0.05, 0.95]), [low, high], atol=0.05 * (high - low))
    left_out = -np.log(np.tensordot(weights, 1 / likelihoods))
    assert_allclose(leave_one_out(model, x[:, None], y)["log_density"], left_out, atol=0.1)


@pytest.mark.parametrize("n_features", [40, 300], ids=["direct", "in the row space"])
def test_the_separable_classes_of_a_wide_table(n_features):
    """The reference weights draws from the prior, in the space of the rows, by their likelihood."""
    rng = np.random.default_rng(0)
    y = np.arange(12) % 2
    X = scale(rng.standard_normal((12, n_features)) + np.outer(y, np.ones(n_features)))
    u, singular, vt = np.linalg.svd(X, full_matrices=False)
    sds = np.abs(rng.standard_t(4, 400_000))
    inner = sds[:, None] * rng.standard_normal((sds.size, 12))
    logits = inner @ (u * singular).T + 10 * rng.standard_normal((sds.size, 1))
    weights = expit((2 * y - 1) * logits).prod(axis=1)
    weights /= weights.sum()
    means = weights @ inner @ vt
    outside = (1 - np.sum(vt**2, axis=0)) * (weights @ sds**2)
    stds = np.sqrt(np.vecdot(vt.T @ np.cov(inner.T, aweights=weights), vt.T) + outside)

    model = BLRClassifier().fit(X, y)
    assert np.median(model.coef_std_[0] / stds) == pytest.approx(1, abs=0.1)
    assert np.abs((model.coef_[0] - means) / stds).max() < 0.1
    median = summary(model, of="hyperparameters")["median"][0]
    assert median == pytest.approx(quantiles(sds, weights)[1], rel=0.1)


def test_a_group_of_weak_features_covers():
    rng, covered = np.random.default_rng(0), []
    model = BLRRegressor(prior=priors.Gaussian(groups=["weak"] * 4))
    for _ in range(100):
        X, truth = rng.standard_normal((40, 4)), 0.15 * rng.standard_normal(4)
        table = summary(model.fit(X, X @ truth + rng.standard_normal(40)), coverage=0.9)
        covered += list((table["low"][:4] < truth) & (truth < table["high"][:4]))
    assert 0.86 < np.mean(covered) < 0.96


def test_a_treatment_of_few_sites_covers():
    rng, covered = np.random.default_rng(0), []
    sites = np.repeat(np.eye(6), 20, axis=0)
    X = np.c_[sites[:, :3].sum(axis=1), sites]
    model = BLRRegressor(prior=priors.Gaussian(groups=[None] + ["site"] * 6))
    for _ in range(200):
        table = summary(model.fit(X, sites @ rng.standard_normal(6) + rng.standard_normal(120)))
        covered.append(table["low"][0] < 0 < table["high"][0])
    assert np.mean(covered) >= 0.92


def test_many_groups_on_few_rows_cover():
    rng, covered = np.random.default_rng(0), []
    model = BLRRegressor(prior=priors.Gaussian(groups=np.repeat(np.arange(10), 4).tolist()))
    for _ in range(6):
        X = np.hstack([np.eye(4)[rng.integers(4, size=340)] for _ in range(10)])
        y = X[:, :20] @ rng.normal(0, 0.6, 20) + rng.standard_normal(340)
        low, high = model.fit(X[:40], y[:40]).predict_dist(X[40:]).interval(0.9)
        covered.append((low < y[40:]) & (y[40:] < high))
    assert 0.85 < np.mean(covered) < 0.95


def separable_grid(x, y):
    """The slope's posterior under the default prior. The grid follows the boundary's position."""
    near = np.abs(x) < 0.25
    slopes, places = np.meshgrid(np.geomspace(40, 1e5, 150), np.linspace(-0.012, 0.012, 160))
    intercepts, sds = -slopes * places, np.geomspace(1, 1e6, 400)
    margins = (2 * y[near] - 1) * (intercepts[..., None] + slopes[..., None] * x[near])
    of_sds = stats.t.logpdf(sds, 4) + np.log(sds)
    log_prior = logsumexp(stats.norm.logpdf(slopes[0, :, None], 0, sds) + of_sds, axis=1)
    log_prior = log_prior + stats.norm.logpdf(intercepts, 0, 10) + 2 * np.log(slopes)
    return slopes, softmax(log_prior - np.logaddexp(0, -margins).sum(axis=2))


@pytest.mark.parametrize("class_weight", [None, {0: 3.0, 1: 3.0}])
def test_the_separable_classes_of_a_tall_table(monkeypatch, class_weight):
    monkeypatch.setattr(method, "_MAX_SAMPLED_OUTPUTS", 120)
    x = scale(np.linspace(-1, 1, 1200))
    y = x > 0
    model = BLRClassifier(class_weight=class_weight).fit(x[:, None], y)
    table, (low, _, high) = summary(model, coverage=0.9), quantiles(*separable_grid(x, y))
    assert_allclose([table["low"][0], table["high"][0]], [low, high], rtol=0.12)


@pytest.mark.parametrize("n_features", [1, 5, 300])
def test_without_chains_separable_classes_keep_their_weights(monkeypatch, n_features):
    """The site at the mode would allow a prior so strong that all weights vanish."""
    monkeypatch.setattr(method, "_MAX_SAMPLED_WEIGHTS", 0)
    X = np.random.default_rng(0).standard_normal((4000, n_features))
    y = X.sum(axis=1) > 0
    model, mode = (BLRClassifier(solver=solver).fit(X, y) for solver in ("auto", "von"))
    assert model.score(X, y) > 0.99
    assert 0.5 < np.linalg.norm(model.coef_) / np.linalg.norm(mode.coef_) < 2


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial"])
def test_a_level_without_events_in_a_tall_table(monkeypatch, likelihood):
    monkeypatch.setattr(method, "_MAX_SAMPLED_OUTPUTS", 200)
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(5000) < 20, rng.standard_normal((5000, 2))]
    y = rng.poisson(np.exp(X[:, 1] / 2)) * (1 - X[:, 0])
    model = BLRRegressor(likelihood, prior_precision=1 / 25).fit(sparse.csr_array(X), y)
    table = summary(model, coverage=0.9)
    # The other weights are as in the table without that level, which alone gives the level's.
    rest = BLRRegressor(likelihood, prior_precision=1 / 25).fit(X[20:, 1:], y[20:])
    assert_allclose(model.coef_[1:], rest.coef_, atol=0.1 * rest.coef_std_.min())
    assert_allclose(model.coef_std_[1:], rest.coef_std_, rtol=0.05)
    grid = np.linspace(-30, 5, 2000)
    weights = softmax(-np.exp(grid) * rest.predict(X[:20, 1:]).sum() - grid**2 / 50)
    low, _, high = quantiles(grid, weights)
    assert_allclose([table["low"][0], table["high"][0]], [low, high], atol=0.05 * (high - low))


def test_a_rare_level_under_a_learnt_prior(monkeypatch):
    """The reference is the chains' posterior, which assumes no shape."""
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(1200) < 40, rng.standard_normal((1200, 3))]
    y = (rng.random(1200) < expit(X[:, 1] - 2)) & (X[:, 0] == 0)
    model = BLRClassifier().fit(X, y)
    monkeypatch.setattr(shape, "_LARGE_SKEWNESS", 0)
    assert_allclose(model.coef_std_, BLRClassifier().fit(X, y).coef_std_, rtol=0.1)


def test_separable_ordered_classes():
    """Their slope and their gap can grow together, which the mode's curvature hardly shows."""
    x = scale(np.linspace(-1, 1, 300))
    y = np.digitize(x, [-0.6, 0.6])
    model = BLRClassifier("ordinal", prior_precision=1e-4).fit(x[:, None], y)
    # The grid has the slope, and the two boundaries in units of x.
    near = np.linspace(-0.12, 0.12, 25)
    slopes, low, high = np.meshgrid(np.geomspace(5, 300, 60), near - 0.6, near + 0.6)
    above = [expit(slopes[..., None] * (x - each[..., None])) for each in (low, high)]
    chances = np.choose(y, [1 - above[0], above[0] - above[1], above[1]])
    (gap,) = model._result.likelihood.learnt.parameters
    log_prior = (
        -gap.hyperprior.loss(slopes * (high - low)) - np.log(high - low) + 2 * np.log(slopes)
    )
    log_prior += stats.norm.logpdf(slopes, 0, 100) + stats.norm.logpdf(slopes * low, 0, 10)
    ends = quantiles(slopes, softmax(log_prior + np.log(chances + 1e-300).sum(axis=3)))[::2]
    table = summary(model, coverage=0.9)
    assert_allclose([table["low"][0], table["high"][0]], ends, atol=0.1 * np.ptp(ends))


def test_if_no_coreset_suits_a_table_all_its_rows_are_sampled(monkeypatch):
    X = np.random.default_rng(0).standard_normal((100, 2))
    expected = BLRClassifier().fit(X, X[:, 0] > 0)
    monkeypatch.setattr(method, "_MAX_SAMPLED_OUTPUTS", 50)
    monkeypatch.setattr(coreset, "_MOST_MEAN_ERROR", -1.0)
    assert_allclose(BLRClassifier().fit(X, X[:, 0] > 0).coef_std_, expected.coef_std_)
    monkeypatch.setattr(method, "_MAX_SLOWLY_SAMPLED_OUTPUTS", 50)
    with pytest.warns(ConvergenceWarning, match="no sample of the rows"):
        BLRClassifier().fit(X, X[:, 0] > 0)


def test_a_tall_table_of_many_uneven_levels(monkeypatch):
    """A sample then keeps every row of some levels, and its other rows cannot speak for those."""
    rng = np.random.default_rng(0)
    levels, effects = rng.integers(20, size=320), 2.5 * rng.standard_normal(20)
    X, y = np.eye(20)[levels], rng.poisson(np.exp(effects[levels] - 2))
    expected = BLRRegressor("poisson").fit(X, y)
    monkeypatch.setattr(method, "_MAX_SAMPLED_OUTPUTS", 240)
    monkeypatch.setattr(shape, "_LARGE_CORESET_SKEWNESS", 0)
    assert_allclose(BLRRegressor("poisson").fit(X, y).coef_std_, expected.coef_std_, rtol=0.1)


def test_unscaled_columns_of_very_different_sizes(monkeypatch):
    """The reference is the chains' posterior. The large column must not limit the others' prior."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 5)) * [100, 1, 1, 1, 1]
    y = X @ [0.005, 0.3, -0.3, 0.2, 0] + rng.logistic(size=200) > 0
    model = BLRClassifier(standardize=False).fit(X, y)
    monkeypatch.setattr(shape, "_LARGE_SKEWNESS", 0)
    monkeypatch.setattr(fixed_site, "_MOST_OUTPUT_MOVE", np.inf)
    expected = BLRClassifier(standardize=False).fit(X, y)
    assert_allclose(
        model.coef_ / expected.coef_std_, expected.coef_ / expected.coef_std_, atol=0.07
    )
