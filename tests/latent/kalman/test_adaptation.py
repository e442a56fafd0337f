"""After a calm start, the filter follows a change."""

import pickle

import numpy as np
import pytest
from scipy import stats

from sklearn_blr import BLRKalmanRegressor
from sklearn_blr.likelihoods import StudentT
from tests.tables import streamed

STEPS = np.arange(-300, 100)


def rows(likelihood, slope, level):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((STEPS.size, 1))
    f = level + slope * X[:, 0]
    noisy = f + 0.3 * rng.standard_t(4, f.size) if likelihood == "student_t" else rng.normal(f, 0.5)
    return X, rng.poisson(np.exp(f)) if likelihood == "poisson" else noisy


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t", "poisson", "quantile"])
def test_a_flipped_slope_and_a_shifted_level(likelihood):
    X, y = rows(likelihood, np.where(STEPS < 0, 1, -1), np.where(STEPS < 0, 1, 2.5))
    model = streamed(BLRKalmanRegressor(likelihood), X, y, [300, 350])
    assert abs(model.coef_[0] + 1) < min(3 * model.coef_std_[0], 0.5)
    assert abs(model.intercept_ - 2.5) < min(3 * model.intercept_std_, 0.6)


@pytest.mark.parametrize("saves", [False, True])
def test_a_shift_row_by_row_after_fit(saves):
    X, y = rows("gaussian", 1, np.where(STEPS < 0, 1, 5))
    model = BLRKalmanRegressor().fit(X[:300], y[:300])
    for step in range(300, 330):
        model.partial_fit(X[step : step + 1], y[step : step + 1])
        model = pickle.loads(pickle.dumps(model)) if saves else model
    assert model.intercept_ == pytest.approx(5, abs=0.7)


def test_a_larger_noise_is_not_taken_for_drift():
    X, y = rows("gaussian", 1, 1)
    model = BLRKalmanRegressor().fit(X, y)
    streamed(model, X, np.random.default_rng(1).normal(1 + X[:, 0], 2), 100)
    assert model.likelihood_.scale == pytest.approx(2, rel=0.15)
    assert model.coef_std_[0] < 0.4


def test_given_noises_stay():
    X, y = rows("gaussian", np.where(STEPS < 0, 1, -1), 1)
    model = streamed(BLRKalmanRegressor(process_noise=[np.nan, 1e-6]), X, y, [300])
    assert model.process_noise_[1] == pytest.approx(1e-6) and model.process_noise_[0] > 1e-3


def filtered_on_a_grid(y, process_noise, df):
    """Return the exact filtered means of a level under Student-t noise of scale 1."""
    levels = np.linspace(-6, y.max() + 6, 600)
    transition, mass = stats.norm.pdf(levels[:, None], levels, process_noise**0.5), np.ones(600)
    means = []
    for density in stats.t.pdf(y[:, None] - levels, df):
        mass = density * (transition @ (mass / mass.sum()))
        means.append(np.average(levels, weights=mass))
    return np.array(means)


@pytest.mark.parametrize(("scale", "shift", "n_after"), [(1, 30, 80), (None, 10, 40)])
def test_a_given_process_noise_follows_a_shift_when_the_exact_filter_does(scale, shift, n_after):
    y = np.random.default_rng(0).standard_t(4, 300 + n_after) + shift * (
        np.arange(300 + n_after) >= 300
    )
    X, expected = np.ones((y.size, 1)), filtered_on_a_grid(y, 0.01, df=4)
    assert expected[309] < 1 and expected[-1] > shift - 1  # At first the rows are outliers.
    model = BLRKalmanRegressor(StudentT(df=4, scale=scale), process_noise=0.01, fit_intercept=False)
    assert model.fit(X, y).coef_[0] == pytest.approx(expected[-1], abs=0.3)
    model.fit(X[:300], y[:300])
    for rows in np.split(np.arange(300, y.size), [10, n_after // 2]):
        level = model.partial_fit(X[rows], y[rows]).coef_[0]
        assert level == pytest.approx(expected[rows[-1]], abs=model.coef_std_[0] * 2)


@pytest.mark.parametrize("likelihood", ["poisson", "gamma"])
def test_a_jump_in_the_first_few_rows_after_fit_under_a_log_link(likelihood):
    X, y = np.ones((46, 1)), np.random.default_rng(0).poisson(np.repeat([20, 200], [40, 6]))
    model = BLRKalmanRegressor(likelihood, fit_intercept=False).fit(X[:40], y[:40])
    assert np.exp(model.partial_fit(X[40:], y[40:]).coef_[0]) == pytest.approx(200, rel=0.25)
