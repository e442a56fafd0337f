"""A stream corrects skew and calibrates, as `fit` does."""

import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_expit
from sklearn.base import clone
from sklearn.metrics import log_loss

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.inference.integration import method
from tests.tables import posterior_gap, streamed

X = np.random.default_rng(1).standard_normal((40, 3))
SEPARABLE, RARE = (X[:, 0] + X[:, 1] > 0).astype(int), np.eye(40)[3]
TABLES = {"separable": (BLRClassifier(), SEPARABLE), "rare": (BLRRegressor("poisson"), RARE)}


@cache
def fitted(name, n_rows):
    model, y = TABLES[name]
    return clone(model).fit(X[:n_rows], y[:n_rows])


def widths(model):
    return np.ptp(np.quantile(model.posterior_.sample(4000, 0), [0.05, 0.95], axis=0), axis=0)


def by_row(model, X, y):
    for row in range(len(y)):
        model.partial_fit(X[row : row + 1], y[row : row + 1])
    return model


@pytest.mark.parametrize("name", TABLES)
def test_a_first_batch_is_a_fit(name):
    model, y = TABLES[name]
    assert posterior_gap(clone(model).partial_fit(X, y), fitted(name, 40)) < 1e-9


@pytest.mark.parametrize("start", ["no row", "fit", "file"])
@pytest.mark.parametrize("name", TABLES)
def test_single_rows_keep_the_width_of_a_skewed_posterior(name, start):
    model, y = TABLES[name]
    if start == "no row":
        model = streamed(clone(model), X, y, 1)
    else:  # Both go through a refit, which no longer has all rows.
        model = clone(model).partial_fit(X[:24], y[:24]) if start == "file" else fitted(name, 24)
        model = by_row(pickle.loads(pickle.dumps(model)), X[24:], y[24:])
    ratios = widths(model) / widths(fitted(name, 40))
    assert ratios.min() > 0.8 and ratios.max() < 1.7


def test_rows_that_are_filtered_against_quadrature():
    x, y = np.abs(X[:12, :1]) * (-1) ** np.arange(12)[:, None], np.arange(12) % 2 == 0
    model = BLRClassifier(prior_precision=0.01, standardize=False, fit_intercept=False)
    by_row(model.partial_fit(x[:9], y[:9]), x[9:], y[9:])
    grid = np.linspace(-10, 60, 2000)
    density = np.exp(log_expit(np.abs(x) * grid).sum(axis=0) - 0.01 * grid**2 / 2)
    mean = np.average(grid, weights=density)
    std = np.average((grid - mean) ** 2, weights=density) ** 0.5
    assert_allclose([model.coef_[0, 0], model.coef_std_[0, 0]], [mean, std], rtol=0.05)


def test_chains_run_only_for_a_refit_that_is_read(monkeypatch):
    runs, sample = [], method.sampled_posterior
    monkeypatch.setattr(
        method, "sampled_posterior", lambda *a, **k: runs.append(1) or sample(*a, **k)
    )
    quiet, read = (streamed(BLRClassifier(), X[:30], SEPARABLE[:30], [10, 20]) for _ in range(2))
    by_row(quiet, X[30:36], SEPARABLE[30:36])
    assert not runs
    for row in range(30, 36):
        read.partial_fit(X[row : row + 1], SEPARABLE[row : row + 1]).predict(X)
    assert len(runs) == 1
    assert_array_equal(read.coef_std_, quiet.coef_std_)


def test_rows_that_contradict_a_correction_end_it():
    more = np.random.default_rng(2).standard_normal((300, 3))
    labels = (more[:, 0] + np.random.default_rng(3).logistic(size=300) < 0).astype(int)
    model = pickle.loads(pickle.dumps(fitted("separable", 24))).partial_fit(more, labels)
    expected = BLRClassifier().fit(np.r_[X[:24], more], np.r_[SEPARABLE[:24], labels])
    uncorrected = BLRClassifier(solver="von").fit(X[:24], SEPARABLE[:24]).partial_fit(more, labels)
    assert posterior_gap(model, uncorrected) < 0.2
    assert_allclose(model.coef_std_, expected.coef_std_, rtol=0.15)


@cache
def clusters():
    """Classes that are so well separated that a model without calibration is too timid."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=5000)
    X = 0.3 * rng.standard_normal((2, 260))[y] + rng.standard_normal((5000, 260))
    return X, y


def test_a_stream_that_has_all_its_rows_is_calibrated_as_fit_is():
    X, y = (part[:600] for part in clusters())
    model, expected = streamed(BLRClassifier(), X, y, 300), BLRClassifier().fit(X, y)
    assert model.calibration_ == pytest.approx(expected.calibration_, rel=0.05)
    assert model.partial_fit(X[:1], y[:1]).calibration_ > 1.5
    assert BLRClassifier(calibration=None).partial_fit(X, y).calibration_ == 1


def test_a_longer_stream_stays_calibrated():
    X, y = clusters()
    model, expected = streamed(BLRClassifier(), X[:2300], y[:2300], 1100), BLRClassifier()
    ours, best = (
        log_loss(y[2300:], each.predict_proba(X[2300:]))
        for each in (model, expected.fit(X[:2300], y[:2300]))
    )
    assert (
        model.calibration_ == pytest.approx(expected.calibration_, rel=0.35) and ours < 1.2 * best
    )
    later = np.flatnonzero(y == 1)[-1100:]
    assert model.partial_fit(X[later], y[later]).calibration_ == 1  # They stand for no others.
