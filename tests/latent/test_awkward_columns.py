"""Mixtures and hidden Markov models on discrete columns and outliers."""

import pickle

import dask.array as da
import numpy as np
import pytest
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize
from scipy.signal import lfilter
from sklearn.metrics import adjusted_rand_score

from sklearn_blr import BLRGaussianMixture, BLRHiddenMarkovModel
from sklearn_blr.backend import HOST
from sklearn_blr.data import Rows
from sklearn_blr.latent import mixture
from sklearn_blr.latent.spacing import Atoms

STATES = np.arange(600) // 20 % 2
SETTINGS = [{}, {"solver": "vb"}, {"covariance_type": "diag"}, {"covariance_type": "tied"}]
NOISE = {
    "coin": lambda rng: rng.integers(2, size=600),
    "coin in other units": lambda rng: 100 * rng.integers(2, size=600),
    "three coins": lambda rng: rng.integers(2, size=(600, 3)),
    "rare dummy": lambda rng: rng.random(600) < 0.05,
    "small counts": lambda rng: rng.poisson(0.5, 600),
}


def beside_noise(distance, noise="coin"):
    rng = np.random.default_rng(2)
    return np.column_stack([distance * STATES + rng.standard_normal(600), NOISE[noise](rng)])


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.parametrize(("cls", "distance"), [(BLRHiddenMarkovModel, 2), (BLRGaussianMixture, 6)])
def test_components_do_not_follow_a_discrete_column_of_noise(cls, distance, noise, settings):
    X = beside_noise(distance, noise)
    model = cls(2, random_state=0, **settings).fit(X)
    assert adjusted_rand_score(STATES, model.predict(X)) > 0.9


def rainfall(rng, is_wet):
    return is_wet * rng.gamma(2, 5, 600)


CONTINUOUS_NOISE = {
    "wide": lambda rng: 10 * rng.standard_normal((600, 5)),
    "uniform": lambda rng: 30 * rng.random(600),
    "correlated": lambda rng: rng.normal(rng.normal(0, 2, (600, 1)), 0.5, (600, 8)),
    "some zeros": lambda rng: rainfall(rng, rng.random(600) < 0.7),
    "mostly zeros": lambda rng: rainfall(rng, rng.random(600) < 0.2),
    "clipped at both ends": lambda rng: np.clip(rng.normal(50, 80, 600), 0, 100),
}


@pytest.mark.parametrize("noise", CONTINUOUS_NOISE)
@pytest.mark.parametrize(("cls", "distance"), [(BLRHiddenMarkovModel, 2), (BLRGaussianMixture, 5)])
def test_components_do_not_follow_a_continuous_column_of_noise(cls, distance, noise):
    rng = np.random.default_rng(2)
    X = np.column_stack([rng.normal(distance * STATES), CONTINUOUS_NOISE[noise](rng)])
    model = cls(2, tol=1e-4, random_state=0).fit(X)
    assert adjusted_rand_score(STATES, model.predict(X)) > 0.85


@pytest.mark.parametrize("distance", [0, 2])
@pytest.mark.parametrize("cls", [BLRHiddenMarkovModel, BLRGaussianMixture])
def test_zeros_that_define_the_components_keep_their_own(cls, distance):
    rng = np.random.default_rng(0)
    X = np.column_stack([rainfall(rng, STATES), rng.normal(distance * STATES)])
    assert_means_of_groups(cls(2, tol=1e-4, random_state=0).fit(X), X, STATES, atol=1e-3)


def test_the_correction_for_zeros_gives_the_likelihood_of_a_hurdle_model():
    rng = np.random.default_rng(0)
    x = rainfall(rng, rng.random(600) < 0.5)
    model = BLRGaussianMixture().fit(x[:, None])
    rows, wet = Rows.unlabelled(x[:, None], None, HOST), x[x > 0]
    state = mixture.State(
        model._posterior, model._posterior.components.natural(), model.lower_bound_, 0, 0
    )
    expected = stats.norm(wet.mean(), wet.std()).logpdf(wet).sum() - 4 * np.log(601) / 2
    expected += stats.bernoulli(wet.size / 600).logpmf(x > 0).sum()
    atoms = (Atoms(0, np.zeros(1), x.var()),)
    assert -mixture.corrected_objective(state, rows, atoms) == pytest.approx(expected)


@pytest.mark.parametrize("solver", ["em", "vb"])
@pytest.mark.parametrize(("gap", "n_levels"), [(1000, 2), (10, 2), (10, 3)])
@pytest.mark.parametrize("cls", [BLRHiddenMarkovModel, BLRGaussianMixture])
def test_components_follow_a_discrete_column_that_defines_them(cls, gap, n_levels, solver):
    rng = np.random.default_rng(0)
    levels = rng.integers(n_levels, size=1000)
    X = np.column_stack([gap * levels, rng.standard_normal(1000)])
    model = cls(n_levels, solver=solver, tol=1e-3, random_state=0).fit(X)
    assert adjusted_rand_score(levels, model.predict(X)) == 1


def assert_means_of_groups(model, X, groups, atol=1e-6):
    labels = model.predict(X)
    assert adjusted_rand_score(groups, labels) == 1
    expected = [X[labels == label, 0].mean() for label in range(model.n_components)]
    assert_allclose(model.means_[:, 0], expected, atol=atol)


@pytest.mark.parametrize("covariance_type", ["full", "diag", "tied"])
@pytest.mark.parametrize(("share", "distance"), [(0.5, 0), (0.5, 2), (0.1, 0), (0.02, 0)])
@pytest.mark.parametrize("cls", [BLRHiddenMarkovModel, BLRGaussianMixture])
def test_the_bound_does_not_bias_means_that_a_column_separates(
    cls, share, distance, covariance_type
):
    rng = np.random.default_rng(0)
    groups = rng.random(600) < share
    X = np.column_stack([1000 * groups, distance * groups + rng.standard_normal(600)])
    model = cls(2, covariance_type=covariance_type, tol=1e-4, random_state=0).fit(X)
    assert_means_of_groups(model, X, groups)


def test_separated_means_beside_many_columns_of_noise():
    X = np.column_stack([1000 * STATES, np.random.default_rng(0).standard_normal((600, 10))])
    assert_means_of_groups(BLRGaussianMixture(2, random_state=0).fit(X), X, STATES)


@pytest.mark.parametrize("cls", [BLRHiddenMarkovModel, BLRGaussianMixture])
def test_separated_means_under_vb_are_the_conjugate_posterior_means(cls):
    X = np.column_stack([1000 * STATES, np.random.default_rng(0).standard_normal(600)])
    model = cls(2, solver="vb", random_state=0).fit(X)
    # The prior adds one row at the mean of all rows.
    assert_allclose(np.sort(model.means_[:, 0]), np.array([500, 300_500]) / 301, atol=1e-3)


def test_separated_means_beside_a_component_that_has_both_values():
    rng = np.random.default_rng(0)
    groups = rng.integers(3, size=600)
    flag = np.where(groups == 2, rng.integers(2, size=600), groups)
    X = np.column_stack([1000 * flag, 10 * (groups == 2) + rng.standard_normal(600)])
    assert_means_of_groups(BLRGaussianMixture(3, random_state=0).fit(X), X, groups, atol=0.01)


def test_a_column_that_only_mostly_agrees_with_the_clusters_keeps_its_bound():
    rng = np.random.default_rng(0)
    flag = STATES ^ (rng.random(600) < 0.05)
    X = np.column_stack([flag, 4 * STATES + rng.standard_normal(600)])
    means = np.sort(BLRGaussianMixture(2, random_state=0).fit(X).means_[:, 0])
    assert_allclose(means, [flag[STATES == 0].mean(), flag[STATES == 1].mean()], atol=0.015)


def test_separated_means_survive_saving_streaming_and_a_warm_start():
    X = np.column_stack([1000 * STATES, np.random.default_rng(0).standard_normal(600)])
    model = pickle.loads(pickle.dumps(BLRGaussianMixture(2, random_state=0).fit(X)))
    assert_means_of_groups(model.partial_fit(X), X, STATES)
    assert_means_of_groups(model.set_params(warm_start=True).fit(X), X, STATES)


def test_separated_means_on_dask():
    X = np.column_stack([1000 * STATES, np.random.default_rng(0).standard_normal(600)])
    model = BLRGaussianMixture(2, random_state=0).fit(da.from_array(X, chunks=(300, 2)))
    assert_means_of_groups(model, X, STATES)


def test_zeros_on_dask():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(6 * STATES), rainfall(rng, rng.random(600) < 0.5)])
    model = BLRGaussianMixture(2, tol=0.1, random_state=0).fit(da.from_array(X, chunks=(300, 2)))
    assert adjusted_rand_score(STATES, model.predict(X)) > 0.9


def test_persistent_states_in_a_binary_column_beside_an_autocorrelated_one():
    rng = np.random.default_rng(0)
    states = np.cumsum(rng.random(600) < 0.1) % 2
    X = np.column_stack([states, lfilter([1], [1, -0.9], rng.standard_normal(600))])
    assert_means_of_groups(BLRHiddenMarkovModel(tol=1e-4, random_state=0).fit(X), X, states)


@pytest.mark.parametrize("seed", range(3))
def test_clusters_that_several_binary_columns_agree_on(seed):
    rng = np.random.default_rng(0)
    votes = STATES[:, None] ^ (rng.random((600, 6)) < 0.02)
    X = np.column_stack([votes, rng.standard_normal(600)])
    assert adjusted_rand_score(STATES, BLRGaussianMixture(2, random_state=seed).fit_predict(X)) == 1


def test_states_that_do_not_persist_are_found_beside_a_column_that_does():
    rng = np.random.default_rng(0)
    states = rng.integers(2, size=600)
    X = np.column_stack([states, lfilter([1], [1, -0.3], rng.standard_normal(600))])
    model = BLRHiddenMarkovModel(tol=1e-3, random_state=0).fit(X)
    assert adjusted_rand_score(states, model.predict(X)) == 1


def test_the_states_beside_a_coin_are_those_that_hmmlearn_finds_without_it():
    X = beside_noise(2)
    expected = GaussianHMM(2, n_iter=100, random_state=0).fit(X[:, :1]).predict(X[:, :1])
    model = BLRHiddenMarkovModel(n_init=5, random_state=0).fit(X)
    assert adjusted_rand_score(expected, model.predict(X)) > 0.97


def test_a_bounded_covariance_is_the_most_likely_one():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(300)
    rows = np.column_stack([x, x + rng.standard_normal(300) > 1.5, x > 0])
    model = BLRGaussianMixture(2, random_state=0).fit(np.vstack([rows, rows + np.eye(3)[0] * 50]))

    def covariance(root):
        return np.diag([0, 1, 1]) / (2 * np.pi) + root.reshape(3, 3) @ root.reshape(3, 3).T

    def loss(root):
        explained = np.linalg.solve(covariance(root), np.cov(rows.T, bias=True))
        return np.linalg.slogdet(covariance(root))[1] + np.trace(explained)

    assert_allclose(
        model.covariances_[0], covariance(minimize(loss, np.eye(3).ravel()).x), atol=1e-4
    )


def test_a_saved_stream_keeps_the_bound():
    X = np.column_stack([beside_noise(6)[:, 0], STATES])
    model = pickle.loads(pickle.dumps(BLRGaussianMixture(2, random_state=0).fit(X)))
    assert_allclose(model.partial_fit(X[:1]).covariances_[:, 1, 1], 1 / (2 * np.pi), rtol=0.01)


def test_one_component_or_one_for_each_value_is_not_bounded():
    X = np.repeat([[0.0], [9.0]], [95, 5], axis=0)
    assert BLRGaussianMixture().fit(X).covariances_.item() == pytest.approx(X.var())
    assert_allclose(np.sort(BLRGaussianMixture(2).fit(X).means_[:, 0]), [0, 9], atol=1e-9)


def with_outlier(value):
    X = np.random.default_rng(0).standard_normal((600, 2))
    X[:, 0] += 6 * STATES
    X[7] = value
    return X


def assert_clusters_and_outlier(model, X):
    labels = model.predict(X)
    assert np.sum(labels == labels[7]) == 1
    assert_allclose(model.means_[labels[[0, 20]], 0], [0, 6], atol=0.2)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("value", [9_999_999, -1e15])
@pytest.mark.parametrize("cls", [BLRHiddenMarkovModel, BLRGaussianMixture])
def test_an_outlier_takes_one_component_and_leaves_the_others(cls, value, settings):
    X = with_outlier(value)
    assert_clusters_and_outlier(cls(3, random_state=0, **settings).fit(X), X)


@pytest.mark.parametrize("solver", ["em", "vb"])
def test_an_outlier_on_dask(solver):
    X = with_outlier(9_999_999)
    model = BLRGaussianMixture(3, solver=solver, random_state=0)
    assert_clusters_and_outlier(model.fit(da.from_array(X, chunks=(250, 2))), X)


def test_an_outlier_among_counts():
    X = np.random.default_rng(0).poisson(1 + 9 * STATES)[:, None]
    X[7] = 9_999_999
    model = BLRHiddenMarkovModel(3, likelihood="poisson", random_state=0).fit(X)
    assert_allclose(np.sort(model.means_[:, 0]), [1, 10, 9_999_999], rtol=0.1)
