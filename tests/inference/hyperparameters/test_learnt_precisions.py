"""Learnt priors and noise on the tables where they are hardest to get right."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

from sklearn_blr import BLRClassifier, BLRRegressor, summary
from tests.tables import LINE_X, LINE_Y


def similar_columns(n_rows, gap):
    """Two columns that differ by `gap` times the signal."""
    common, signal, noise = np.random.default_rng(0).standard_normal((3, n_rows))
    return np.column_stack([common + gap * signal, common]), signal, noise


def test_a_regressor_finds_a_signal_in_the_difference_of_similar_columns():
    X, signal, noise = similar_columns(200, 1e-3)
    model = BLRRegressor().fit(X, signal + 0.1 * noise)
    assert_allclose(model.coef_, [1e3, -1e3], rtol=0.03)


def test_a_classifier_finds_it_too():
    X, signal, noise = similar_columns(500, 1e-3)
    y = stats.norm.cdf(noise) < expit(3 * signal)
    assert_allclose(BLRClassifier().fit(X, y).coef_[0], [3e3, -3e3], rtol=0.25)


def test_group_means_far_from_zero_without_an_intercept():
    group = np.arange(90) % 3
    y = 1e9 + group + np.random.default_rng(0).standard_normal(90)
    model = BLRRegressor(fit_intercept=False).fit(np.eye(3)[group], y)
    assert_allclose(model.coef_ - 1e9, [y[group == g].mean() - 1e9 for g in range(3)], atol=1e-3)


@pytest.mark.parametrize("n_rows", [3, 4, 5])
@pytest.mark.parametrize("prior_precision", ["auto", 0, 1])
def test_an_exact_line(n_rows, prior_precision):
    X = LINE_X[:n_rows]
    model = BLRRegressor(prior_precision=prior_precision).fit(X, 1 + 2 * X[:, 0])
    assert_allclose([model.intercept_, *model.coef_], [1, 2], rtol=1e-4)


def test_a_weak_trend_in_five_rows_is_not_called_noise():
    assert 0.3 < BLRRegressor().fit(LINE_X, LINE_Y).coef_[0] < 0.8  # Least squares gives 0.8.


def test_coefficient_intervals_cover():
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        X, weights = rng.standard_normal((20, 3)), rng.standard_normal(3)
        table = summary(BLRRegressor().fit(X, X @ weights + rng.standard_normal(20)), 0.9)
        covered.append((table["low"][:3] < weights) & (weights < table["high"][:3]))
    assert 0.86 < np.mean(covered) < 0.94
