"""A stream ends where `fit` does, also if its rows are sorted and outnumber its buffer."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.metrics import log_loss

from sklearn_blr import BLRClassifier, BLRRegressor, priors
from sklearn_blr.data import buffer
from sklearn_blr.likelihoods import Censored
from tests.tables import LIKELIHOODS, estimator_for, make_table, posterior_gap, streamed


def sorted_by(key, X, y):
    order = np.argsort(key, kind="stable")
    return X[order], y[order]


@pytest.mark.filterwarnings("ignore:y is overdispersed")  # Rows that are cut off by y can be.
@pytest.mark.parametrize("task", ["binary", "softmax", *LIKELIHOODS])
def test_rows_sorted_by_y(task):
    X, y = make_table(task, 3500)
    model = streamed(estimator_for(task), *sorted_by(y, X, y), 350)
    expected = estimator_for(task).fit(X, y)
    distance = np.median(np.abs(model.coef_ - expected.coef_) / expected.coef_std_)
    assert distance < (1.5 if task == "hinge" else 1)  # Gaussian cells blur the hinge's corner.
    assert_allclose(model.coef_std_, expected.coef_std_, rtol=0.25)


@pytest.mark.parametrize("follow_up", [3, 15])  # With 3, a whole buffer is censored.
def test_censored_times_first_and_the_others_from_the_longest_down(follow_up):
    rng = np.random.default_rng(1)
    X = rng.standard_normal((3300, 4))
    times = np.exp(1 + X @ [0.6, -0.4, 0.2, 0]) * rng.weibull(1.5, 3300)
    ends = rng.exponential(follow_up, 3300)
    y = np.c_[np.minimum(times, ends), np.where(times > ends, np.inf, times)]
    order, model = np.lexsort((-y[:, 0], times <= ends)), BLRRegressor(Censored("weibull"))
    assert posterior_gap(streamed(model, X[order], y[order], 1100), clone(model).fit(X, y)) < 0.5


def test_the_first_rows_of_a_second_class_do_not_take_over():
    X, y = make_table("binary", 3000)
    X, y = (part[: np.sum(y == 0) + 40] for part in sorted_by(y, X, y))
    model = streamed(BLRClassifier(), X, y, range(len(y) - 40, len(y)))
    expected = BLRClassifier().fit(X, y).predict_proba(X)[:, 1]
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(expected.mean(), rel=0.25)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")  # Only zeros at first.
@pytest.mark.parametrize(
    "parameters", [{"covariance_type": "diag"}, {"prior_precision": 0}], ids=str
)
def test_counts_that_are_saved_while_all_are_zero(parameters):
    X, y = make_table("poisson", 1500, correlation=0)
    X, y = sorted_by(y, X, y)
    model = BLRRegressor("poisson", **parameters)
    expected = clone(model).fit(X, y)
    model = pickle.loads(pickle.dumps(model.partial_fit(X[:100], y[:100])))
    assert_allclose(model.partial_fit(X[100:], y[100:]).coef_, expected.coef_, atol=0.03)


def test_a_sorted_stream_with_exposures_and_weights():
    X, _ = make_table("poisson", 2500, 3)
    rng = np.random.default_rng(1)
    X[:, 0], weight = rng.uniform(0.5, 4, 2500), rng.integers(1, 4, 2500)
    X, y = sorted_by(X[:, 1], X, rng.poisson(X[:, 0] * np.exp(X[:, 1] - X[:, 2] / 2)))
    model = BLRRegressor("poisson", exposure_col=0)
    assert posterior_gap(streamed(model, X, y, 250, weight), clone(model).fit(X, y, weight)) < 0.3


@pytest.mark.parametrize("saved_at", [1, 30, 1200])
@pytest.mark.parametrize("task", ["binary", "poisson", "student_t"])
def test_saving_midway_hardly_changes_the_end(task, saved_at):
    X, y = make_table(task, 1500)
    model = estimator_for(task)
    model.partial_fit(X[:saved_at], y[:saved_at], *[[0, 1]] * is_classifier(model))
    both = (pickle.loads(pickle.dumps(model)), model)
    assert posterior_gap(*(streamed(m, X[saved_at:], y[saved_at:], 300) for m in both)) < 0.2


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t"])
def test_a_network_keeps_the_part_of_a_curve_that_came_first(likelihood):
    rng = np.random.default_rng(0)
    X = np.sort(rng.uniform(-4, 4, (3300, 1)), axis=0)
    y = np.sin(2 * X[:, 0]) + 0.2 * rng.standard_normal(3300)
    model = BLRRegressor(likelihood, hidden_layer_sizes=10, random_state=0)
    assert streamed(model, X, y, 1100).score(X, np.sin(2 * X[:, 0])) > 0.99
    assert model.likelihood_.scale == pytest.approx(0.2, rel=0.15)


def test_a_network_keeps_the_class_that_came_first():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3000, 2))
    X, y = sorted_by(is_outside := np.hypot(*X.T) > 1.2, X, is_outside)
    model = streamed(BLRClassifier(hidden_layer_sizes=6, random_state=0), X, y, 1100)
    assert model.score(X, y) > 0.95


def treated_units(n_units=2950, n_rows=9000):
    """A treatment of whole units, whose sd needs its correlations with their effects."""
    rng = np.random.default_rng(0)
    unit = rng.integers(n_units, size=n_rows)
    levels = sparse.csr_array((np.ones(n_rows), unit, np.arange(n_rows + 1)), (n_rows, n_units))
    y = 0.5 * (unit % 2) + rng.standard_normal(n_units)[unit] + rng.standard_normal(n_rows)
    model = BLRRegressor(prior=priors.Gaussian([None] + ["unit"] * n_units))
    return model, sparse.hstack([unit[:, None] % 2 * 1.0, levels], format="csr"), y


@pytest.mark.parametrize("first", ["fit", "partial_fit"])
def test_a_stream_of_many_levels_keeps_their_correlations(first):
    model, X, y = treated_units()
    expected = clone(model).fit(X, y)
    model = pickle.loads(pickle.dumps(getattr(model, first)(X[:7000], y[:7000])))
    assert model.partial_fit(X[7000:], y[7000:]).covariance_type_ == "implicit"
    assert model.coef_[0] == pytest.approx(expected.coef_[0], abs=0.1 * expected.coef_std_[0])
    assert_allclose(model.coef_std_, expected.coef_std_, rtol=0.1)


def test_words_sorted_by_class(monkeypatch, n_classes=2):
    monkeypatch.setattr(buffer, "_MAX_ENTRIES", 8000)
    rng = np.random.default_rng(0)
    X = sparse.random_array((4000, 3000), density=0.004, rng=rng, format="csr").sign()
    y = rng.gumbel(X @ rng.standard_normal((3000, n_classes))).argmax(axis=1)
    model = streamed(BLRClassifier(), *sorted_by(y[:2500], X[:2500], y[:2500]), 700)
    expected = BLRClassifier(calibration=None).fit(X[:2500], y[:2500])
    ours, best = (log_loss(y[2500:], each.predict_proba(X[2500:])) for each in (model, expected))
    guess = np.log(n_classes)  # A model that remembered only the last class would do worse still.
    assert model.covariance_type_ == "implicit" and ours < (best + guess) / 2 + 0.01


def test_a_wide_fit_goes_on_exactly():
    X, y = make_table("regression", 60, 3000, correlation=0)
    model = BLRRegressor(prior_precision=3000).set_params(likelihood__scale=1)
    expected = clone(model).fit(X, y)
    model = pickle.loads(pickle.dumps(model.fit(X[:40], y[:40]))).partial_fit(X[40:], y[40:])
    assert np.abs((model.coef_ - expected.coef_) / expected.coef_std_).max() < 0.02
    assert_allclose(model.coef_std_, expected.coef_std_, rtol=0.02)
