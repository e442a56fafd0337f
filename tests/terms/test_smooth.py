"""`Smooth`, against SciPy's smoothing spline and stored fits of mgcv."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy.interpolate import make_smoothing_spline
from scipy.optimize import minimize_scalar

from sklearn_blr import BLRRegressor
from sklearn_blr.likelihoods import Gaussian
from sklearn_blr.terms import Smooth


def wave(n_rows):
    rng = np.random.default_rng(0)
    x = np.sort(rng.random(n_rows))
    return x[:, None], np.sin(2 * np.pi * x) + 0.3 * rng.normal(size=n_rows)


def test_a_knot_at_every_row_gives_the_smoothing_spline():
    X, y = wave(30)
    model = BLRRegressor(Gaussian(scale=0.3), terms=[Smooth(0, 30)], prior_precision={"s(x0)": 4})
    grid = np.linspace(X.min(), X.max(), 50)
    ours = model.fit(X, y).predict(grid[:, None])

    def gap(log_penalty):
        return np.abs(make_smoothing_spline(X[:, 0], y, lam=np.exp(log_penalty))(grid) - ours).max()

    assert minimize_scalar(gap, bounds=(-12, 0), options={"xatol": 1e-8}).fun < 1e-6


def test_a_learnt_curve_agrees_with_mgcv():
    """The figures are from ``gam(y ~ s(x, bs="cr", k=20), method="REML")``."""
    model = BLRRegressor(terms=[Smooth(0)]).fit(*wave(200))
    mean, std = model.predict([[0.1], [0.3], [0.5], [0.9]], return_std=True, epistemic=True)
    assert np.abs((mean - [0.6042, 0.9415, -0.1078, -0.5785]) / std).max() < 0.15
    assert_allclose(std, [0.0688, 0.0662, 0.0656, 0.0576], rtol=0.08)


def test_outside_its_range_a_curve_is_straight_and_its_band_widens():
    model = BLRRegressor(terms=[Smooth(0)]).fit(*wave(100))
    for grid in np.linspace(1, 3, 5), np.linspace(0, -2, 5):
        mean, std = model.predict(grid[:, None], return_std=True, epistemic=True)
        assert_allclose(np.diff(mean, 2), 0, atol=1e-9)
        assert np.all(np.diff(std) > 0)


def test_a_periodic_curve_repeats():
    X, y = wave(200)
    model = BLRRegressor(terms=[Smooth(0, period=1)]).fit(X, y)
    assert_allclose(model.predict(X - 3), model.predict(X), atol=1e-9)
    assert np.abs(model.predict(X) - np.sin(2 * np.pi * X[:, 0])).max() < 0.15


def test_curves_by_level_and_surfaces_recover_the_truth():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.random(400), "b": rng.random(400), "g": rng.choice(list("uv"), 400)})
    for term, f in [
        (Smooth("a", 8, by="g"), np.sin(6 * X["a"]) * np.where(X["g"] == "u", 1, -1)),
        (Smooth(("a", "b"), 6), np.sin(4 * X["a"]) * np.cos(4 * X["b"])),
    ]:
        model = BLRRegressor(terms=[term]).fit(X, f + 0.2 * rng.normal(size=400))
        assert np.sqrt(np.mean((model.predict(X) - f) ** 2)) < 0.07
