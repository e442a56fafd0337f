"""Smoothers, chains, mixtures and online learners give the same answers on a device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from sklearn_blr import BLRKalmanRegressor
from sklearn_blr.backend import device_of, to_host
from tests.latent.models import MODELS, Y, answers, fitted, rows_for


@pytest.mark.parametrize("name", MODELS)
def test_fits_and_predictions_on_the_device(device, name):
    model = fitted(name, device.move)
    assert device_of(model.predict(device.move(rows_for(model)))) == device
    assert_allclose(answers(model, device.move), answers(fitted(name)), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["kalman", "kalman_counts", "chain", "mixture_vb", "experts"])
def test_an_offset_an_outlier_and_zeros_on_the_device(device, name):
    rows, y = rows_for(MODELS[name]) + np.array([0, 1.7e9]), Y * (name != "kalman_counts")
    rows[5, 0] = 9999

    def predictions(move):
        model = BLRKalmanRegressor("poisson") if name == "kalman_counts" else clone(MODELS[name])
        model.fit(move(rows), move(y))
        return to_host(model.predict(move(rows)))

    assert_allclose(predictions(device.move), predictions(np.asarray), rtol=1e-4)


def test_the_segments_of_a_long_series_on_the_device(device):
    X, y = np.ones((4100, 1)), np.random.default_rng(0).standard_normal(4100)
    ours, expected = (
        BLRKalmanRegressor(fit_intercept=False, tol=1).fit(move(X), move(y))
        for move in (device.move, np.asarray)
    )
    assert_allclose(ours.coef_path_std_, expected.coef_path_std_, rtol=1e-4)


@pytest.mark.parametrize("name", ["chain", "mixture_vb"])
def test_a_column_with_many_zeros_on_the_device(device, name):
    rows = np.column_stack([Y, np.maximum(np.random.default_rng(0).normal(0.3, 1, Y.size), 0)])
    model = clone(MODELS[name]).set_params(tol=1)
    assert_allclose(model.fit(device.move(rows)).means_, clone(model).fit(rows).means_, atol=1e-9)


def every_answer(model, move):
    """The arrays that its methods and those of its predictive distributions return."""
    rows, y = move(rows_for(model)), move(Y)
    results = [answers(model, move), model.score(rows, y)]
    for name in ("bic", "aic", "score_samples"):
        if hasattr(model, name):
            results.append(getattr(model, name)(rows))
    if hasattr(model, "forecast"):
        results.append(model.forecast(rows, quantiles=[0.1]))
        for dist in (model.predict_dist(rows), model.forecast_dist(rows)):
            results += [dist.mean(), dist.std(), dist.logpdf(y)]
    return np.concatenate([to_host(result) for result in results], axis=None)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("ogd", "ons")])
def test_rows_on_a_gpu_that_is_not_the_current_one(name):
    cupy = pytest.importorskip("cupy")
    if not cupy.is_available() or cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("It needs two GPUs.")

    def move(values):
        with cupy.cuda.Device(1):
            return cupy.asarray(values)

    with cupy.cuda.Device(0):
        found = every_answer(fitted(name, move), move)
        assert cupy.cuda.Device().id == 0
    assert_allclose(found, every_answer(fitted(name), np.asarray), rtol=1e-4, atol=1e-6)
