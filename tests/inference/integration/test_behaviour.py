"""When a fit integrates or samples, and that the rest of the library reads the result."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr import BLRClassifier, BLRRegressor, load, priors, save, summary
from sklearn_blr.families.fitted import Draws
from sklearn_blr.families.pieces import piece_moments, piece_weights
from sklearn_blr.inference.integration import chains
from sklearn_blr.inference.integration.thinning import balanced_half
from sklearn_blr.likelihoods.base import ObservationModel

RNG = np.random.default_rng(0)
X = RNG.standard_normal((40, 3))
WIDE = np.c_[X, RNG.standard_normal((40, 280))]
F = X @ [1.0, -0.5, 0.0]
NOISY = F + RNG.standard_normal(40)
COUNTS = RNG.poisson(np.exp(F / 2) * RNG.gamma(2, 1, 40))
GROUPS = priors.Gaussian(groups=["a", "a", ("b", 1)])
CASES = {
    "gaussian": (BLRRegressor(), X, NOISY),
    "groups": (BLRRegressor(prior=priors.Gaussian(groups=["a", "a", "b"])), X, NOISY),
    "wide": (BLRRegressor(), WIDE, NOISY),
    "wide groups": (BLRRegressor(prior=priors.Gaussian(groups=[0] * 3 + [1] * 280)), WIDE, NOISY),
    "binary": (BLRClassifier(), X, F + 2 * RNG.logistic(size=40) > 0),
    "wide binary": (BLRClassifier(), WIDE, NOISY > 0),
    "class weights": (BLRClassifier(class_weight="balanced"), X, NOISY > 1),
    "separable": (BLRClassifier(), X, F > 0),
    "classes": (BLRClassifier(), X, np.digitize(NOISY, [-0.7, 0.7])),
    "counts": (BLRRegressor("negative_binomial"), X, COUNTS),
    "student_t": (BLRRegressor("student_t"), X, NOISY),
    "gamma": (BLRRegressor("gamma"), X, np.exp(NOISY)),
    "heteroscedastic": (BLRRegressor("heteroscedastic"), X, NOISY),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    model, rows, y = CASES[request.param]
    return clone(model).fit(rows, y), rows, y


def is_sampled(model):
    return isinstance(model._result.components[0].q, Draws)


def test_every_view_of_the_weights_agrees(case):
    model = case[0]
    assert model._result.plug_in is not None
    table, posterior = summary(model), model.posterior_
    assert_allclose(table["mean"], posterior.mean, atol=1e-9)
    assert_allclose(np.diag(posterior.covariance()), posterior.std**2, rtol=1e-6)
    width = model.n_features_in_ + 1
    assert_allclose(table["std"].reshape(-1, width)[0, :-1], np.atleast_2d(model.coef_std_)[0])
    draws = posterior.sample(6000, random_state=0)
    assert np.abs((draws.mean(axis=0) - posterior.mean) / posterior.std).max() < 0.06
    assert_allclose(draws.std(axis=0), posterior.std, rtol=0.1)


def test_predictions_agree_with_draws(case):
    model, rows = case[0], case[1][:5] + 0.3
    if isinstance(model, BLRClassifier):
        draws = model.sample_proba(rows, 20_000, random_state=0)
        assert_allclose(model.predict_proba(rows), draws.mean(axis=2), atol=0.015)
        assert_allclose(model.predict_proba(rows), model.predict_dist(rows).mean(), atol=1e-12)
        return
    draws, distribution = model.sample_y(rows, 20_000, random_state=0), model.predict_dist(rows)
    assert_allclose(model.predict(rows), distribution.mean(), atol=1e-9)
    for end in distribution.interval(0.9):
        assert_allclose(distribution.cdf(end), (draws <= end[:, None]).mean(axis=1), atol=0.01)


def test_a_saved_model_is_whole(case, tmp_path):
    model, rows, y = case
    save(model, tmp_path / "model.npz")
    for copy in (load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert_allclose(copy.predict_dist(rows).logpdf(y), model.predict_dist(rows).logpdf(y))
        for of in ("weights", "hyperparameters"):
            assert_allclose(summary(copy, of=of)["high"], summary(model, of=of)["high"])


@pytest.mark.parametrize(
    "name", ["classes", "counts", "student_t", "gamma", "heteroscedastic", "separable"]
)
def test_the_chains_see_the_loss_of_the_fit(name):
    model, rows, y = CASES[name]
    likelihood = clone(model).set_params(solver="von").fit(rows, y)._result.likelihood
    outputs, y = RNG.standard_normal((likelihood.n_outputs, 3, 40)), y.astype(float)
    values = {key: value * np.c_[[0.9, 1.0, 2.0]] for key, value in likelihood.values.items()}
    for method in ("chain_losses", "chain_slopes"):
        by_terms = getattr(ObservationModel, method)(likelihood, y, outputs.copy(), values)
        assert_allclose(
            getattr(likelihood, method)(y, outputs.copy(), values), by_terms, atol=1e-10
        )


def test_chains_repeat_and_a_rate_changes_only_the_steps():
    first, second = (BLRClassifier().fit(X, F > 0) for _ in range(2))
    slow = BLRClassifier(learning_rate=0.5).fit(X, F > 0)
    assert is_sampled(first) and is_sampled(slow)
    assert_array_equal(first.predict_proba(X), second.predict_proba(X))
    assert np.abs((slow.coef_ - first.coef_) / first.coef_std_).max() < 0.05


def test_a_named_solver_runs_only_itself():
    model = BLRClassifier(solver="von").fit(X, F > 0)
    given = BLRClassifier(solver="von", prior_precision=model.prior_precision_).fit(X, F > 0)
    assert_allclose(model.coef_std_, given.coef_std_, rtol=1e-3)
    with pytest.raises(ValueError, match="solver='auto'"):
        summary(model, of="hyperparameters")
    with pytest.raises(ValueError, match=r"\bof\b"):
        summary(model, of="priors")


@pytest.mark.parametrize("n_features", [5, 80])
def test_a_tall_table_keeps_one_gaussian(n_features):
    rng = np.random.default_rng(0)
    rows, truth = rng.standard_normal((8000, n_features)), 0.3 * rng.standard_normal(n_features)
    y = rng.poisson(np.exp(rows @ truth / n_features**0.5 + 2) * rng.gamma(4, 0.25, 8000))
    model, plain = (
        BLRRegressor("negative_binomial", solver=s).fit(rows, y) for s in ("auto", "von")
    )
    assert_array_equal(model.coef_std_, plain.coef_std_)
    table = summary(model, coverage=0.99, of="hyperparameters")
    assert list(table["feature"]) == ["weights", "dispersion"]
    sizes = np.array([np.sqrt(np.mean(truth**2) / n_features), 0.25])
    assert np.all((table["low"] < sizes) & (sizes < table["high"]))
    assert table["std"][1] < 0.01


def test_a_gaussian_stream_integrates_as_fit_does():
    whole, stream = BLRRegressor(prior=GROUPS).fit(X, NOISY), BLRRegressor(prior=GROUPS)
    for rows in np.split(np.arange(40), 4):
        stream.partial_fit(X[rows], NOISY[rows])
    for of in ("weights", "hyperparameters"):
        assert_allclose(summary(stream, of=of)["low"], summary(whole, of=of)["low"], rtol=1e-6)
    assert list(summary(stream, of="hyperparameters")["feature"]) == ["a", ("b", 1), "scale"]


def test_chains_that_do_not_converge_say_so(monkeypatch):
    monkeypatch.setattr(chains, "_MAX_DRIFT", 0.0)
    monkeypatch.setattr(chains, "_MAX_ROUNDS", 1)
    with pytest.warns(ConvergenceWarning, match="Markov chains"):
        model = BLRClassifier().fit(X, F > 0)
    assert not model.converged_ and not pickle.loads(pickle.dumps(model)).converged_


@pytest.mark.parametrize("law", [stats.norm(), stats.gamma(2), stats.t(5)])
def test_pieces_follow_the_quantiles_of_their_draws(law):
    draws = law.ppf((np.arange(2000) + 0.5) / 2000)
    means, variances = (moment[0, 0] for moment in piece_moments(draws[None, None]))
    levels = np.array([0.025, 0.05, 0.5, 0.95, 0.975])
    masses = stats.norm.cdf(law.ppf(levels)[:, None], means, variances**0.5) @ piece_weights(2000)
    assert_allclose(masses, levels, atol=0.005)


def test_thinned_draws_keep_averages_better_than_random_ones():
    features = np.random.default_rng(0).standard_normal((8192, 6))
    kept = balanced_half(features)
    assert np.unique(kept).size == 4096
    errors = features[kept[:1024]].mean(axis=0) - features.mean(axis=0)
    assert np.linalg.norm(errors) < 0.4 * np.sqrt(6 / 1024)


@pytest.mark.parametrize("groups", [None, [0, 1] * 7])
def test_a_site_with_negative_curvature(groups):
    X, y = np.eye(14)[np.arange(28) % 14], np.random.default_rng(0).standard_normal(28)
    model = BLRRegressor("heteroscedastic", prior=priors.Gaussian(groups=groups)).fit(X, y)
    assert np.all(np.abs(model.coef_) < 2 * model.coef_std_)  # No level has an effect.


def test_a_wide_stream_takes_a_row_again():
    X = np.random.default_rng(0).standard_normal((20, 400))
    model = BLRRegressor().fit(X, X[:, 0]).partial_fit(X[:1], X[:1, 0])
    assert_allclose(model.predict(X), X[:, 0], atol=1e-3)


def test_the_sd_of_counts_far_from_the_rows():
    X, far = np.random.default_rng(0).standard_normal((12, 2)), np.array([[2, 2], [-2, -2]])
    model = BLRRegressor("poisson").fit(X, np.r_[2, np.zeros(11)])
    weights = model.posterior_.sample(100_000, 0)
    rates = np.exp(weights[:, :2] @ far.T + weights[:, 2:])
    ratios = model.predict(far, return_std=True)[1] / np.sqrt(rates.var(0) + rates.mean(0))
    assert np.all(ratios < 2.1)  # A quarter of the draws can overstate a heavy tail twofold.


def test_class_weights_of_one_change_nothing():
    X = np.random.default_rng(1).standard_normal((30, 3))
    plain, weighted = (
        BLRClassifier(class_weight=each).fit(X, X[:, 0] > 0) for each in (None, {0: 1, 1: 1})
    )
    assert_array_equal(weighted.coef_std_, plain.coef_std_)
