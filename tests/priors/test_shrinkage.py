"""ARD and the horseshoe."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import exp1, expit
from sklearn.linear_model import ARDRegression, LassoCV

from sklearn_blr import BLRClassifier, BLRRegressor, priors, summary
from sklearn_blr.inference.hyperparameters.shrinkage import _cost_for_odds, _tilted
from tests.tables import make_table

each_prior = pytest.mark.parametrize("prior", ["ard", "horseshoe"])


def few_true_weights(n_rows, n_features, n_true, seed=0):
    rng = np.random.default_rng(seed)
    X, truth = rng.standard_normal((n_rows, n_features)), np.zeros(n_features)
    truth[:n_true] = rng.choice([-1, 1], n_true) * rng.uniform(1, 2, n_true)
    return X, X @ truth + rng.standard_normal(n_rows), truth


def test_ard_is_scikit_learn_s():
    X, y, _ = few_true_weights(300, 12, 4)
    model = BLRRegressor(prior="ard").fit(X, y)
    peer = ARDRegression(threshold_lambda=1e300, tol=1e-8, max_iter=3000).fit(X, y)
    assert_allclose(model.coef_, peer.coef_, atol=0.005)
    assert_allclose(model.coef_std_, np.sqrt(np.diag(peer.sigma_)), atol=0.005)
    assert model.likelihood_.scale == pytest.approx(peer.alpha_**-0.5, rel=0.01)
    raw = BLRRegressor(prior=priors.ARD(), standardize=False).fit(X, y)
    assert_allclose(raw.prior_precision_[:4], peer.lambda_[:4], rtol=0.01)


def noise_coverage_and_error(model, n_rows, weights, seed):
    """Fit rows with unit noise. The coverage of 90% intervals and the error are on new rows."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows + 300, len(weights)))
    y = X @ weights + rng.standard_normal(len(X))
    model.fit(X[:n_rows], y[:n_rows])
    X, y = X[n_rows:], y[n_rows:]
    low, high = model.predict_dist(X).interval(0.9)
    return model.likelihood_.scale, np.mean((low <= y) & (y <= high)), np.std(y - model.predict(X))


@pytest.mark.parametrize(("n_features", "n_true"), [(500, 3), (500, 0), (45, 3)])
def test_ard_learns_the_noise_among_many_features(n_features, n_true):
    weights = np.r_[[3.0, -2, 1][:n_true], np.zeros(n_features - n_true)]
    fits = [noise_coverage_and_error(BLRRegressor(prior="ard"), 50, weights, s) for s in range(5)]
    noise, coverage, error = np.median(fits, axis=0)
    assert noise == pytest.approx(1, abs=0.15)
    assert coverage == pytest.approx(0.9, abs=0.05)
    assert error < 1.15


def test_ard_keeps_many_weak_weights():
    weights = np.random.default_rng(0).normal(0, 0.5, 40)
    (_, coverage, error), (_, _, ridge_error) = (
        np.median([noise_coverage_and_error(model, 50, weights, s) for s in range(5)], axis=0)
        for model in (BLRRegressor(prior="ard"), BLRRegressor(solver="von"))
    )
    assert coverage == pytest.approx(0.9, abs=0.06)
    assert error < 1.1 * ridge_error


def test_ard_is_not_confident_about_random_labels():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((250, 100)), rng.random(40) < 0.5
    model = BLRClassifier(prior="ard", tol=0.01).fit(X[:40], y)
    assert model.predict_proba(X[40:]).max(axis=1).mean() < 0.7


def test_ard_learns_a_gamma_shape_among_many_features():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40, 100))
    y = np.exp(X[:, 0]) * rng.gamma(4, 1 / 4, 40)
    assert 2 < BLRRegressor("gamma", prior="ard", tol=0.01).fit(X, y).likelihood_.shape < 8


@pytest.mark.parametrize(("odds", "n_outputs"), [(1.5, 1), (100, 1), (20, 4)])
def test_a_feature_at_ard_s_threshold_has_the_odds_as_its_bayes_factor(odds, n_outputs):
    z = np.sqrt(1 + 2 * _cost_for_odds(odds, n_outputs))
    factors = (stats.norm.pdf(z, 0, np.linspace(1, 10, 10_000)) / stats.norm.pdf(z)) ** n_outputs
    assert factors.max() == pytest.approx(odds, rel=1e-4)


def test_the_horseshoe_beats_the_lasso_and_covers():
    errors, covered = [], []
    for seed in range(3):
        X, y, truth = few_true_weights(100, 200, 10, seed)
        model = BLRRegressor(prior="horseshoe").fit(X, y)
        lasso = LassoCV(alphas=20, eps=0.01, cv=3).fit(X, y)
        errors.append([np.linalg.norm(fit.coef_ - truth) for fit in (model, lasso)])
        table = summary(model)
        covered.append((table["low"][:-1] <= truth) & (truth <= table["high"][:-1]))
    ours, theirs = np.mean(errors, axis=0)
    assert ours < 0.75 * theirs
    assert np.mean(covered) > 0.95
    assert np.mean(np.array(covered)[:, :10]) >= 0.9


@pytest.mark.parametrize("overall_std", [0.05, 1.0])
@pytest.mark.parametrize(("estimate", "std"), [(0, 1), (0.5, 0.3), (-3, 1), (40, 2), (0.01, 0.02)])
def test_tilted_moments_against_the_horseshoe_s_own_density(estimate, std, overall_std):
    # With its local scale integrated out, the density is exp(u) E1(u), with a pole at zero.
    steps = np.linspace(-20, 6, 20_000)
    w = np.r_[np.exp(steps), -np.exp(steps)]
    u = (w / overall_std) ** 2 / 2
    near = np.minimum(u, 500)
    prior = np.where(u < 500, np.exp(near) * exp1(near), 1 / (u + 1))
    mass = np.abs(w) * prior * stats.norm.pdf(estimate, w, std)
    mean = mass @ w / mass.sum()
    variance = mass @ (w - mean) ** 2 / mass.sum()
    data = np.full((1, 1), 1 / std**2)
    ours = _tilted(data, data * estimate, overall_std**2)
    assert ours[0].item() == pytest.approx(mean, abs=3e-3 * np.sqrt(variance))
    assert ours[1].item() == pytest.approx(variance, rel=3e-3)


@each_prior
@pytest.mark.parametrize("task", ["logistic", "poisson", "student_t"])
def test_other_likelihoods_come_closer_to_a_sparse_truth(prior, task):
    (X, y, truth), rng = few_true_weights(250, 25, 2), np.random.default_rng(1)
    model = BLRRegressor(task, tol=0.01)
    if task == "logistic":
        model, y = BLRClassifier(tol=0.01), rng.random(250) < expit(X @ truth)
    elif task == "poisson":
        y = rng.poisson(np.exp(X @ (truth := truth / 4)))
    plain, shrunk = (model.set_params(prior=p).fit(X, y).coef_ for p in ("gaussian", prior))
    assert np.linalg.norm(shrunk - truth) < 0.9 * np.linalg.norm(plain - truth)


@each_prior
def test_softmax_drops_a_feature_for_all_classes(prior):
    X, y = make_table("softmax", 150, 2)
    X = np.c_[X, np.random.default_rng(5).normal(size=(150, 6))]
    plain, shrunk = (BLRClassifier(prior=p, tol=0.01).fit(X, y).coef_ for p in ("gaussian", prior))
    assert np.linalg.norm(shrunk[:, 2:]) < 0.75 * np.linalg.norm(plain[:, 2:])
    told = BLRClassifier().fit(X[:, :2], y)
    assert (np.abs(shrunk[:, :2] - told.coef_) < 1.5 * told.coef_std_).all()


@each_prior
def test_no_answer_depends_on_units(prior):
    X, y, _ = few_true_weights(60, 4, 2)
    other_X = (X + 3) * [1e-6, 1, 1e6, -10]
    expected = BLRRegressor(prior=prior).fit(X, y).predict(X, return_std=True)
    other = BLRRegressor(prior=prior).fit(other_X, 1e5 * y)
    assert_allclose(np.divide(other.predict(other_X, return_std=True), 1e5), expected, atol=1e-6)


def test_ard_disconnects_a_network_s_idle_inputs():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 4))
    y = np.sin(2 * X[:, 0]) + 0.1 * rng.normal(size=150)
    model = BLRRegressor(prior="ard", hidden_layer_sizes=4, random_state=0).fit(X, y)
    sizes = np.linalg.norm(model.coefs_[0], axis=1)
    assert sizes[1:].max() < 0.03 * sizes[0]
    assert model.score(X, y) > 0.95


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"prior": "ard", "prior_precision": 1}, "must be 'auto'"),
        ({"prior": "horseshoe", "prior_precision": 0}, "cannot be flat"),
        ({"prior": "horseshoe", "hidden_layer_sizes": 3}, "only linear models"),
        ({"prior": "horseshoe", "solver": "adam"}, "solver='adam'"),
        ({"prior": "ard", "hidden_layer_sizes": 3, "solver": "ivon"}, "gauss_newton"),
        ({"prior": priors.Gaussian([*"aabb"]), "solver": "sgd"}, "prior__groups"),
        ({"prior": "lasso"}, "prior must be"),
    ],
    ids=str,
)
def test_refused_combinations(parameters, message):
    with pytest.raises(ValueError, match=message):
        BLRRegressor(**parameters).fit(*make_table("regression"))


def test_the_horseshoe_converges_with_twenty_features_for_each_row():
    rng = np.random.default_rng(0)
    X, weights = rng.standard_normal((50, 1000)), np.r_[3.0, -2, 2, np.zeros(997)]
    model = BLRRegressor(prior="horseshoe").fit(X, X @ weights + rng.standard_normal(50))
    assert np.linalg.norm(model.coef_ - weights) < 1


def test_the_horseshoe_learns_the_noise_with_forty_features_for_each_row():
    weights = np.r_[3.0, -2, 1, np.zeros(1997)]
    noise, coverage, _ = noise_coverage_and_error(BLRRegressor(prior="horseshoe"), 50, weights, 0)
    assert noise == pytest.approx(1, abs=0.2)
    assert coverage == pytest.approx(0.9, abs=0.06)
