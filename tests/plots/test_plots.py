"""Compare what the displays draw with closed forms, SciPy and scikit-learn."""

import subprocess
import sys

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats
from sklearn.base import BaseEstimator
from sklearn.calibration import calibration_curve
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, BLRRegressor
from sklearn_blr.likelihoods import Gaussian
from sklearn_blr.plots import (
    CalibrationDisplay,
    CoefficientDisplay,
    ConvergenceDisplay,
    MixtureDisplay,
    PredictiveBandDisplay,
)

matplotlib.use("agg")

rng = np.random.default_rng(0)
X = rng.normal(size=(101, 2))
Y = X @ [1.0, -0.3] + rng.normal(0, 0.5, 101)
COUNTS = rng.poisson(np.exp(0.5 * X[:, 0]))
CLASSES = np.digitize(Y, [-0.5, 0.5])
DESIGN = np.c_[X, np.ones(101)]
COVARIANCE = 0.25 * np.linalg.inv(DESIGN.T @ DESIGN)
WEIGHTS = np.linalg.lstsq(DESIGN, Y)[0]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def least_squares():
    return BLRRegressor(Gaussian(scale=0.5), prior_precision=0).fit(X, Y)


def edges(band):
    x, y = band.get_paths()[0].vertices.T
    return np.array([(y[x == at].min(), y[x == at].max()) for at in np.unique(x)]).T


def legend(display):
    return [text.get_text() for text in display.ax_.get_legend().texts]


def test_the_bands_are_the_textbook_intervals(least_squares):
    display = PredictiveBandDisplay.from_estimator(least_squares, X, Y, feature=1, coverage=0.8)
    grid, drawn = display.lines_[0].get_data()
    rows = np.c_[np.full(200, np.median(X[:, 0])), grid, np.ones(200)]
    mean, variance = rows @ WEIGHTS, np.vecdot(rows @ COVARIANCE, rows)
    assert grid == pytest.approx(np.linspace(X[:, 1].min(), X[:, 1].max(), 200))
    assert drawn == pytest.approx(mean)
    for band, noise in (display.epistemic_bands_[0], 0), (display.predictive_band_, 0.25):
        expected = stats.norm.interval(0.8, mean, np.sqrt(variance + noise))
        np.testing.assert_allclose(edges(band), expected, atol=1e-6)
    np.testing.assert_array_equal(display.scatter_.get_offsets(), np.c_[X[:, 1], Y])


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, list])
def test_the_band_fixes_text_and_codes_at_values_that_the_encoder_knows(table):
    columns = {"x": X[:100, 0], "town": list("abbb") * 25, "code": [1, 4] * 50}

    def make(columns):
        if table is list:
            return [list(row) for row in zip(*columns.values(), strict=True)]
        return table(columns)

    encode = make_column_transformer((OneHotEncoder(), [1, 2]), remainder="passthrough")
    search = GridSearchCV(make_pipeline(encode, BLRRegressor()), {}, cv=2)
    model = FrozenEstimator(search.fit(make(columns), Y[:100]))
    display = PredictiveBandDisplay.from_estimator(model, make(columns), feature=0, grid=[9, -9])
    expected = search.predict(make({"x": [-9.0, 9.0], "town": ["b"] * 2, "code": [1] * 2}))
    assert display.lines_[0].get_ydata() == pytest.approx(expected)
    display = PredictiveBandDisplay.from_estimator(model, make(columns), feature=2)
    assert display.grid.tolist() == [1, 4]
    with pytest.raises(ValueError, match="another feature"):
        PredictiveBandDisplay.from_estimator(model, make(columns), feature=1)


@pytest.mark.parametrize(
    "model",
    [
        *map(BLRRegressor, ["student_t", "heteroscedastic", "gamma", "negative_binomial"]),
        BLRRegressor("quantile"),
        BLRMixtureOptimizer(BLRRegressor("poisson"), n_components=2, random_state=0),
        BLRRegressor(hidden_layer_sizes=2, random_state=0),
    ],
    ids=repr,
)
def test_the_band_of_every_kind_of_regressor(model):
    model.fit(X[:, :1], COUNTS + 1)
    display = PredictiveBandDisplay.from_estimator(model, X[:, :1], grid=5)
    rows, levels = display.grid[:, None], [0.05, 0.95]
    inner = model.predict(rows, quantiles=levels, epistemic=True)
    np.testing.assert_allclose(edges(display.epistemic_bands_[0]).T, inner)
    if getattr(model, "likelihood", None) == "quantile":
        assert display.predictive_band_ is None
        return
    outer = model.predict(rows, quantiles=levels)
    np.testing.assert_allclose(edges(display.predictive_band_).T, outer)
    curve = CalibrationDisplay.from_estimator(model, X[:, :1], COUNTS + 1).observed[0]
    assert curve[[0, -1]] == pytest.approx([0, 1]) and np.all(np.diff(curve) >= 0)


@pytest.mark.parametrize(("y", "drawn"), [(Y > 0, [1]), (CLASSES, [0, 1, 2])])
def test_a_classifiers_band_and_reliability(y, drawn):
    model = BLRClassifier().fit(X[:, :1], y)
    band = PredictiveBandDisplay.from_estimator(model, X[:, :1], y, grid=4)
    draws = model.sample_proba(band.grid[:, None], 20_000, random_state=0)
    reliability = CalibrationDisplay.from_estimator(model, X[:, :1], y, strategy="quantile")
    parts = zip(drawn, band.lines_, band.epistemic_bands_, reliability.lines_, strict=True)
    for k, line, interval, curve in parts:
        assert line.get_ydata() == pytest.approx(draws[:, k].mean(axis=1), abs=0.01)
        expected = np.quantile(draws[:, k], [0.05, 0.95], axis=1)
        np.testing.assert_allclose(edges(interval), expected, atol=0.02)
        probability = model.predict_proba(X[:, :1])[:, k]
        expected = calibration_curve(y == k, probability, n_bins=10, strategy="quantile")
        np.testing.assert_allclose(curve.get_data(), expected[::-1])


def test_coverage_and_pit_of_normal_predictions(least_squares):
    pit = stats.norm.cdf(
        Y, DESIGN @ WEIGHTS, np.sqrt(np.vecdot(DESIGN @ COVARIANCE, DESIGN) + 0.25)
    )
    display = CalibrationDisplay.from_estimator(least_squares, X, Y)
    stated, actual = display.lines_[0].get_data()
    assert actual == pytest.approx([np.mean(abs(2 * pit - 1) <= level) for level in stated])
    chance = stats.binom.ppf([0.025, 0.975], 101, 0.5) / 101
    assert edges(display.chance_band_)[:, 25] == pytest.approx(chance)
    display = CalibrationDisplay.from_estimator(least_squares, X, Y, kind="pit", n_bins=7)
    expected = np.histogram(pit, 7, (0, 1), density=True)[0]
    assert display.lines_[0].get_ydata()[:-1] == pytest.approx(expected)


def test_outliers_fall_in_the_outer_bins(least_squares):
    dist = least_squares.predict_dist(X[:2])
    display = CalibrationDisplay.from_predictions([-1e9, 1e9], dist, kind="pit", n_bins=4)
    assert display.observed[0].tolist() == [2, 0, 0, 2]


def test_the_pit_of_counts_is_the_mean_of_the_randomised_one():
    model = BLRRegressor("poisson").fit(X, COUNTS, sample_weight=np.full(101, 1e4))
    poisson, jitter = stats.poisson(model.predict(X)), np.linspace(0, 1, 2000)[:, None]
    pit = poisson.cdf(COUNTS - 1) + jitter * poisson.pmf(COUNTS)
    display = CalibrationDisplay.from_estimator(model, X, COUNTS, kind="pit")
    expected = np.histogram(pit, 10, (0, 1), density=True)[0]
    assert display.lines_[0].get_ydata()[:-1] == pytest.approx(expected, abs=0.01)


def test_the_forest_plot_has_the_textbook_intervals(least_squares):
    display = CoefficientDisplay.from_estimator(least_squares, include_intercept=True)
    stds = np.sqrt(np.diag(COVARIANCE))
    order = np.argsort(-abs(WEIGHTS) / stds)
    names = [label.get_text() for label in display.ax_.get_yticklabels()]
    assert names == [["x0", "x1", "intercept"][i] for i in order]
    assert display.markers_[0].get_xdata() == pytest.approx(WEIGHTS[order])
    drawn = np.array(display.intervals_[0].get_segments())[..., 0].T
    np.testing.assert_allclose(drawn, stats.norm.interval(0.95, WEIGHTS[order], stds[order]))


def test_the_forest_plot_finds_the_features_that_matter_whatever_their_units():
    wide = np.random.default_rng(1).normal(size=(400, 200))
    y = wide[:, 150] - 0.7 * wide[:, 7] + 0.1 * Y[np.arange(400) % 101]
    wide[:, 150] *= 1e6
    display = CoefficientDisplay.from_estimator(BLRRegressor().fit(wide, y))
    assert display.shown_[:2].tolist() == [150, 7]
    assert display.ax_.get_ylabel() == "top 20 of 200 features"


def test_the_forest_plot_of_two_outputs_and_of_point_estimates():
    model = BLRRegressor("heteroscedastic", fit_intercept=False).fit(X, Y)
    display = CoefficientDisplay.from_estimator(model)
    assert legend(display) == ["mean", "log_scale"]
    assert display.markers_[0].get_xdata() == pytest.approx(model.coef_[display.shown_])
    points = np.array([1.0, -3.0, 0.0])
    assert CoefficientDisplay("abc", points, points, points).plot().shown_.tolist() == [1, 0, 2]


def test_users_text_stays_text():
    names, labels = [r"$\nosuch$", "intercept"], np.array([r"$\bad$", "_low", r"a\$b"])
    frame, y = pd.DataFrame(X, columns=names), labels[CLASSES]
    model = make_pipeline(StandardScaler(), BLRClassifier()).fit(frame, y)
    forest = CoefficientDisplay.from_estimator(model)
    assert legend(forest) == labels.tolist()
    assert [label.get_text() for label in forest.ax_.get_yticklabels()] == names
    for marker, weights in zip(forest.markers_, model[-1].coef_, strict=True):
        assert marker.get_xdata() == pytest.approx(weights)
    band = PredictiveBandDisplay.from_estimator(model, frame, y, feature=names[0], name="_a")
    assert legend(band) == [f"_a, y = {label}" for label in labels]
    assert band.ax_.get_xlabel() == names[0]
    curve = ConvergenceDisplay.from_estimator(model, name="_first")
    ConvergenceDisplay.from_estimator(model, name=names[0], ax=curve.ax_)
    assert legend(curve) == ["_first, converged", f"{names[0]}, converged"]
    for display in forest, band, curve, CalibrationDisplay.from_estimator(model, frame, y):
        display.figure_.draw_without_rendering()  # Mathtext would raise.


class Recorded(BaseEstimator):
    def fit(self, X, y=None):
        self.loss_curve_ = [7.0, 4.0, 3.0]
        return self


def test_convergence_needs_only_a_loss_curve():
    display = ConvergenceDisplay.from_estimator(make_pipeline(StandardScaler(), Recorded()).fit(X))
    np.testing.assert_array_equal(display.lines_[0].get_data(), [[1, 2, 3], [7, 4, 3]])
    np.testing.assert_array_equal(display.plot(excess=True).lines_[0].get_ydata(), [4, 1, np.nan])


def test_convergence_of_mixtures():
    joint = BLRMixtureOptimizer(n_components=2).fit(X, Y > 0)
    assert len(ConvergenceDisplay.from_estimator(joint).lines_) == 1
    network = BLRRegressor(hidden_layer_sizes=2, max_iter=3)
    with pytest.warns(ConvergenceWarning):
        apart = BLRMixtureOptimizer(network, n_components=2, random_state=0).fit(X, Y)
    display = ConvergenceDisplay.from_estimator(apart)
    drawn = [line.get_ydata().tolist() for line in display.lines_]
    assert drawn == [each.loss_curve_ for each in apart.estimators_]
    assert legend(display) == ["not converged"]


def test_the_ellipse_of_a_gaussian_density():
    target = stats.multivariate_normal([1, -2], [[2, 0.9], [0.9, 1]])
    optimizer = BLRMixtureOptimizer(n_components=1, random_state=0)
    mixture = optimizer.approximate(target.logpdf, [0, 0], vectorized=True)
    display = MixtureDisplay.from_result(mixture, target.logpdf, vectorized=True, coverage=0.8)
    distances = 2 * (target.logpdf(target.mean) - target.logpdf(display.ellipses_[0].get_xy()))
    assert distances == pytest.approx(stats.chi2.ppf(0.8, 2), rel=0.02)
    x, y = display.grid
    assert display.values[3, 70] == pytest.approx(-target.logpdf([x[70], y[3]]))


def test_minima_with_a_fixed_variable_and_a_forbidden_region():
    def wells(x, depth):
        assert x[1] == 5 and abs(x[0]) <= 2
        return np.nan if x[2] > 1 else depth * (x[0] ** 2 - 1) ** 2 + x[2] ** 2

    bounds = [(-2, 2), (5, 5), (-2, 2)]
    result = BLRMixtureOptimizer(random_state=0).minimize(wells, args=(3,), bounds=bounds)
    limits = [(-9, 9), (-1, 2)]
    display = MixtureDisplay.from_result(result, wells, args=(3,), limits=limits, grid_resolution=9)
    minima = sorted(display.markers_.get_xydata().tolist())
    np.testing.assert_allclose(minima, [[-1, 0], [1, 0]], atol=1e-4)
    assert [float(text.get_text()) for text in display.texts_] == pytest.approx([0.5] * 2, abs=0.03)
    assert (display.ax_.get_xlim(), display.ax_.get_ylabel()) == ((-2, 2), "x[2]")


def test_heavy_components_keep_their_labels_among_many_light_ones():
    weights, axis = np.r_[0.6, 0.3, np.full(10, 0.01)], np.linspace(-3, 3, 5)
    covariances = np.tile(np.eye(2), (12, 1, 1))
    display = MixtureDisplay((axis, axis), np.outer(axis, axis), weights, X[:12], covariances)
    assert [text.get_text() for text in display.plot().texts_] == ["0.60", "0.30"]


def test_refusals_name_a_way_out_and_draw_nothing(least_squares):
    band, calibration = PredictiveBandDisplay.from_estimator, CalibrationDisplay.from_estimator
    model, classifier = least_squares, BLRClassifier().fit(X, Y > 0)
    hinge, quantile = BLRClassifier("hinge").fit(X, Y > 0), BLRRegressor("quantile").fit(X, Y)
    network = BLRRegressor(hidden_layer_sizes=1, random_state=0).fit(X, Y)
    line = BLRMixtureOptimizer(random_state=0).minimize(lambda x: x @ x, bounds=[(-1, 1)])
    for message, call in [
        ("feature must", lambda: band(model, X)),
        ("feature must", lambda: band(model, X, feature="age")),
        ("toarray", lambda: band(model, sparse.csr_array(X), feature=0)),
        ("grid must", lambda: band(model, X, feature=0, grid=1)),
        ("coverage must", lambda: band(model, X, feature=0, coverage=90)),
        ("each of the 101 rows", lambda: band(model, X, Y[:5], feature=0)),
        ("only the classes", lambda: band(classifier, X, CLASSES, feature=0)),
        ("logistic", lambda: band(hinge, X, feature=0)),
        ("student_t", lambda: calibration(quantile, X, Y)),
        ("reliability", lambda: calibration(classifier, X, Y > 0, kind="pit")),
        ("not among", lambda: calibration(classifier, X, CLASSES)),
        ("predict_dist", lambda: CalibrationDisplay.from_predictions(Y, Y)),
        ("sklearn.inspection", lambda: CoefficientDisplay.from_estimator(network)),
        ("top_k must", lambda: CoefficientDisplay.from_estimator(model, top_k=0)),
        ("loss_curve_", lambda: ConvergenceDisplay.from_estimator(StandardScaler().fit(X))),
        ("excess=False", lambda: ConvergenceDisplay([[1.0]]).plot(excess=True)),
        ("two free variables", lambda: MixtureDisplay.from_result(line, sum)),
        ("minimize or approximate", lambda: MixtureDisplay.from_result(model, sum)),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
        assert not plt.get_fignums()
    with pytest.raises(NotFittedError):
        ConvergenceDisplay.from_estimator(BLRRegressor())


def test_matplotlib_is_needed_only_to_draw(monkeypatch):
    code = "import sys, sklearn_blr; sklearn_blr.plots; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="'plots' extra"):
        ConvergenceDisplay([[2.0, 1.0]]).plot()
