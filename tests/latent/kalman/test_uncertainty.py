"""Intervals allow for the uncertainty of a learnt process noise."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_blr import BLRKalmanRegressor
from sklearn_blr.latent.kalman import coarse, paths
from sklearn_blr.likelihoods import Gaussian


def level(n_steps, step, seed=0):
    rng = np.random.default_rng(seed)
    path = step * rng.standard_normal(n_steps).cumsum()
    return np.ones((n_steps, 1)), path + rng.standard_normal(n_steps), path


def averages_on_a_grid(estimate, y, scales, prior_variance):
    """Return the path's mean squared errors and the mean process variance, by dense algebra."""
    differences = np.diff(np.eye(y.size), axis=0)
    eigenvalues, vectors = np.linalg.eigh(differences.T @ differences)  # The first is 0.
    steps = (np.arange(300) + 0.5) / 75
    drift, noise = (each.reshape(-1, 1) ** 2 for each in np.meshgrid(steps, scales))
    contrasts, totals = vectors.T @ y, noise + drift / eigenvalues[1:]
    log_weight = -np.sum(np.log(totals) + contrasts[1:] ** 2 / totals, axis=1) / 2
    log_weight += (np.log(noise) / 4 - noise / (8 * np.mean(y**2)) - drift / prior_variance / 2)[
        :, 0
    ]
    weight = np.exp(log_weight - log_weight.max())
    variances = 1 / (1 / noise + eigenvalues / drift)
    shifts = variances * contrasts / noise @ vectors.T - estimate
    errors = variances @ vectors.T**2 + shifts**2
    return np.average(errors, 0, weight), np.average(drift[:, 0], weights=weight)


@pytest.mark.parametrize("step", [0, 0.2, 1])
@pytest.mark.parametrize("scale", [1, None])
def test_the_errors_are_those_of_a_grid_over_the_noises(step, scale):
    X, y, _ = level(30, step)
    y = y - y.mean()
    model = BLRKalmanRegressor(Gaussian(scale), fit_intercept=False).fit(X, y)
    scales = [scale] if scale else np.geomspace(0.01, 4, 80)
    prior_variance = model.process_noise_[0] + 6 * y.var() / y.size
    errors, drift = averages_on_a_grid(model.coef_path_[:, 0], y, scales, prior_variance)
    # The common scale of a learnt noise is set to its best value, and is not integrated.
    tolerance = 0.02 if scale else 0.06
    given = BLRKalmanRegressor(Gaussian(scale), process_noise=model.process_noise_)
    given.set_params(fit_intercept=False).fit(X, y)
    assert_allclose(model.coef_path_, given.coef_path_, atol=0.01)
    errors = np.maximum(errors, given.coef_path_std_[:, 0] ** 2)
    assert_allclose(model.coef_path_std_[:, 0], np.sqrt(errors), rtol=tolerance)
    std = model.forecast(X[:20], return_std=True, epistemic=True)[1]
    assert_allclose(std, np.sqrt(errors[-1] + np.arange(1, 21) * drift), rtol=tolerance)


def test_intervals_cover_a_short_path_that_hardly_drifts():
    inside = []
    for seed in range(20):
        X, y, path = level(30, 0.15, seed)
        model = BLRKalmanRegressor(fit_intercept=False, tol=0.1).fit(X, y)
        inside += [np.abs(model.coef_path_[:, 0] - path) < 1.645 * model.coef_path_std_[:, 0]]
    assert 0.88 < np.mean(inside) < 0.98


def test_large_counts_have_the_errors_of_their_normal_logs():
    X, y, _ = level(30, 0.1)
    counts = np.round(1e4 * np.exp(y / 100))
    model = BLRKalmanRegressor("poisson", fit_intercept=False).fit(X, counts)
    estimate = 100 * (model.coef_path_[:, 0] - np.log(1e4))
    errors, _ = averages_on_a_grid(estimate, y, [1], prior_variance=1e4 / 30)
    assert_allclose(100 * model.coef_path_std_[:, 0], np.sqrt(errors), rtol=0.05)


@pytest.mark.parametrize("transition", [None, [[1, 1], [0, 1]]])
def test_segments_give_what_all_steps_give(monkeypatch, transition):
    """The first weight drifts fast. The second is a fixed coefficient, or the first one's slope."""
    X, y, _ = level(4100, 0.3)
    X = np.column_stack([X, np.random.default_rng(1).normal(2, 1, 4100) * (transition is None)])
    model = BLRKalmanRegressor(Gaussian(1), transition=transition, fit_intercept=False, tol=0.3)
    model.set_params(process_noise=[0.09, np.nan])

    def stds():
        forecasts = model.fit(X, y).forecast(X[:500], return_std=True)[1]
        return np.append(model.coef_path_std_, forecasts)

    with monkeypatch.context() as patch:
        patch.delattr("sklearn_blr.latent.kalman.uncertainty._exact_node")  # It must not be needed.
        from_segments = stds()
    monkeypatch.setattr(coarse, "_LEAST_STEPS", np.inf)
    assert_allclose(from_segments, stds(), rtol=0.02)


def test_a_wave_is_not_slow():
    angle, rng = 2 * np.pi / 8, np.random.default_rng(0)  # Its period is the length of a segment.
    transition = np.eye(3)
    transition[:2, :2] = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    sites = paths.Natural((rng.standard_normal(4096), np.ones(4096)))
    q = paths.Path(paths.Drift(transition, np.zeros(3)), np.tile([1.0, 0, 1], (4096, 1)), sites)
    assert coarse.can_be_coarse(q, [0, 1, 2]).tolist() == [False, False, True]


def test_a_well_known_process_noise_is_taken_as_given():
    X, y, _ = level(1000, 0.5)
    model = BLRKalmanRegressor(Gaussian(1), fit_intercept=False).fit(X, y)
    learnt = model.coef_path_std_
    assert_allclose(
        model.set_params(process_noise=model.process_noise_).fit(X, y).coef_path_std_, learnt
    )


def test_a_saved_filter_carries_the_uncertainty_until_the_noise_is_given():
    X, y, _ = level(301, 0)
    model = BLRKalmanRegressor(Gaussian(1), fit_intercept=False).fit(X[1:], y[1:])
    given = BLRKalmanRegressor(Gaussian(1), process_noise=model.process_noise_, fit_intercept=False)
    errors, predicted = (
        each.predict(X[:1], return_std=True, epistemic=True)[1] ** 2
        for each in (model, given.fit(X[1:], y[1:]))
    )
    assert errors > 2 * predicted
    gain = predicted / (predicted + 1)
    copy = pickle.loads(pickle.dumps(model)).partial_fit(X[:1], y[:1])
    assert_allclose(copy.coef_std_**2, (1 - gain) ** 2 * errors + gain**2, rtol=1e-3)
    model.set_params(process_noise=model.process_noise_).partial_fit(X[:1], y[:1])
    assert_allclose(model.coef_std_**2, gain)


def test_a_dummy_that_was_seen_once_has_a_moderate_forecast():
    """Its drift adds a variance of about 2 to the log rate, which multiplies the mean by e."""
    X, y = (np.arange(400) == 0)[:, None], np.random.default_rng(0).poisson(5, 400)
    model = BLRKalmanRegressor("poisson", process_noise=[np.nan, 0]).fit(X[:300], y[:300])
    assert model.predict([[1]]) == pytest.approx(np.e * y[0], rel=0.2)
    model.partial_fit(X[300:], y[300:])
    assert model.predict([[1]]) == pytest.approx(np.exp(400 / 300) * y[0], rel=0.2)
