"""`calibration="auto"` sharpens timid predictions, and leaves others alone."""

import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize

from sklearn_blr import BLRClassifier, leave_one_out
from tests.tables import make_table


def clusters(n_rows, n_features, n_classes, gap=0.9, shares=None):
    rng = np.random.default_rng(0)
    centers = gap * rng.standard_normal((n_classes, n_features))
    y = rng.choice(n_classes, size=n_rows, p=shares)
    return centers[y] + rng.standard_normal((n_rows, n_features)), y


@cache
def fitted():
    X, y = clusters(1400, 60, 20, 0.6)
    return BLRClassifier().fit(X[:600], y[:600]), X, y


def best_peer_loss(X, y, n_rows):
    """The held-out log loss of logistic regression, with its penalty chosen on the same rows."""
    fits = (
        LogisticRegression(C=C, max_iter=1000).fit(X[:n_rows], y[:n_rows])
        for C in (0.1, 1, 10, 100)
    )
    return min(log_loss(y[n_rows:], fit.predict_proba(X[n_rows:])) for fit in fits)


def test_clusters_are_predicted_as_sharply_as_a_tuned_peer_does():
    model, X, y = fitted()
    plain = clone(model).set_params(calibration=None).fit(X[:600], y[:600])
    ours, timid = (log_loss(y[600:], each.predict_proba(X[600:])) for each in (model, plain))
    assert model.calibration_ > 2 and plain.calibration_ == 1
    assert ours < best_peer_loss(X, y, 600) < timid / 2
    assert_array_equal(model.coef_, plain.coef_)
    assert leave_one_out(model, X[:600], y[:600])["log_density"].mean() == pytest.approx(
        -ours, abs=0.1
    )


def test_words_of_unequal_classes():
    rng = np.random.default_rng(0)
    frequencies = softmax(
        0.6 * rng.standard_normal((4, 1500)) - np.log(np.arange(10, 1510)), axis=1
    )
    y = rng.choice(4, size=1400, p=[0.6, 0.2, 0.1, 0.1])
    X = sparse.csr_array(rng.multinomial(40, frequencies[y]).astype(float))
    model = BLRClassifier().fit(X[:600], y[:600])
    assert model.covariance_type_ == "implicit" and model.calibration_ > 1.5
    assert log_loss(y[600:], model.predict_proba(X[600:])) < best_peer_loss(X, y, 600) + 0.02


def test_an_empty_document_is_no_more_certain_than_the_plain_posterior_says():
    rng = np.random.default_rng(0)
    frequencies = softmax(0.6 * rng.standard_normal((3, 1200)) - np.log(np.arange(5, 1205)), axis=1)
    y = rng.choice(3, size=300)
    X = normalize(sparse.csr_array(rng.multinomial(60, frequencies[y]).astype(float)))
    model, plain = (BLRClassifier(calibration=each).fit(X, y) for each in ("auto", None))
    empty = sparse.csr_array((1, 1200))
    assert model.calibration_ > 5
    assert_allclose(model.predict_proba(empty), plain.predict_proba(empty), atol=0.05)
    assert_allclose(
        model.sample_proba(empty, 2000, 0).mean(axis=2), plain.predict_proba(empty), atol=0.06
    )


def test_probabilities_intervals_and_draws_agree():
    model, X, _ = fitted()
    X = X[600:640]
    (proba, std), draws = model.predict_proba(X, return_std=True), model.sample_proba(X, 4000, 0)
    assert_allclose([draws.mean(axis=2), draws.std(axis=2)], [proba, std], atol=0.04)
    low, high = model.predict_dist(X).interval(0.8)
    is_doubtful = std > 0.1
    inside = ((low[..., None] < draws) & (draws < high[..., None]))[is_doubtful]
    assert inside.mean() == pytest.approx(0.8, abs=0.02)
    assert_array_equal(model.predict(X), proba.argmax(axis=1))
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), proba)


def test_a_stream_keeps_the_factor_and_lets_it_fade():
    model, X, y = fitted()
    stream = pickle.loads(pickle.dumps(model)).partial_fit(X[600:601], y[600:601])
    assert stream.calibration_ == pytest.approx(model.calibration_, rel=0.01)
    assert 1 < stream.partial_fit(X[601:1200], y[601:1200]).calibration_ < model.calibration_**0.6


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("task", "shape"), [("binary", (600, 100)), ("softmax", (1000, 100))])
def test_a_table_from_the_model_itself_is_left_alone(task, shape, seed):
    assert BLRClassifier().fit(*make_table(task, *shape, seed)).calibration_ == 1


@pytest.mark.parametrize(
    "parameters", [{"solver": "von"}, {"prior_precision": 2}, {"temperature": 2}], ids=str
)
def test_a_user_s_own_choices_stand(parameters):
    assert BLRClassifier(**parameters).fit(*clusters(200, 30, 10)).calibration_ == 1


def test_a_bad_value_is_refused():
    with pytest.raises(ValueError, match="calibration must be 'auto' or None"):
        BLRClassifier(calibration=True).fit(*make_table("binary"))


@pytest.mark.parametrize("repeat", ["weights", "class_weight", "twice", "some twice", "bootstrap"])
def test_copies_of_a_row_do_not_vouch_for_each_other(repeat):
    rng = np.random.default_rng(0)
    X = sparse.random_array((4000, 1500), density=0.01, format="csr", rng=rng).sign()
    y = 0.4 * X @ rng.standard_normal(1500) + rng.logistic(size=4000) > 1.5
    rows = {
        "twice": np.arange(2000) % 1000,
        "some twice": np.arange(1200) % 1000,
        "bootstrap": rng.integers(1000, size=1000),
    }.get(repeat, np.arange(1000))
    weight = np.full(1000, 3.0) if repeat == "weights" else None
    model = BLRClassifier(class_weight="balanced" if repeat == "class_weight" else None)
    plain = clone(model).set_params(calibration=None)
    ours, uncalibrated = (
        log_loss(y[1000:], each.fit(X[rows], y[rows], weight).predict_proba(X[1000:]))
        for each in (model, plain)
    )
    assert ours <= uncalibrated + 0.005


def test_a_few_copies_count_as_weights_do():
    X, y = clusters(300, 40, 8)[:2]
    copies = 1 + (np.arange(300) < 30)
    weighted = BLRClassifier().fit(X, y, copies)
    repeated = BLRClassifier().fit(X.repeat(copies, axis=0), y.repeat(copies))
    assert weighted.calibration_ > 1
    assert_allclose(weighted.calibration_, repeated.calibration_, rtol=0.05)
