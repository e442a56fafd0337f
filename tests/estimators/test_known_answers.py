"""Small inputs whose answers are closed forms or quadrature."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_breast_cancer, load_diabetes

from sklearn_blr import BLRClassifier, BLRRegressor
from tests.tables import LINE_X, LINE_Y, SPLIT_X, SPLIT_Y, unit_classifier, unit_regressor


def test_a_line():
    model = unit_regressor().fit(LINE_X, LINE_Y)
    weights = [*model.coef_, *model.coef_std_, model.intercept_, model.intercept_std_]
    assert_allclose(weights, [0.7273, 0.3015, 1.5455, 0.7508], atol=1e-4)
    assert_allclose(model.predict([[2], [12]], return_std=True)[1], [1.0954, 3.208], atol=3e-4)
    assert_allclose(model.predict([[2]], return_std=True, epistemic=True)[1], 0.4472, atol=1e-4)
    assert_allclose(model.predict([[2]], quantiles=[0.95], epistemic=True), 3.7356, atol=1e-4)
    dist = model.predict_dist([[2]])
    assert_allclose([dist.logpdf(3), dist.crps(3)], [[-1.0101], [0.2560]], atol=1e-4)


def test_uncertainty_is_smallest_at_the_data_wherever_they_are():
    model = unit_regressor().fit(LINE_X + 1000, LINE_Y)
    std = model.predict([[0], [1001], [1002], [1003]], return_std=True)[1]
    assert std.argmin() == 2
    assert std[2] == pytest.approx(1.0954, abs=1e-4)


def test_a_weight_of_two_is_a_doubled_row():
    model = unit_regressor().fit(LINE_X, LINE_Y, sample_weight=2)
    assert_allclose(model.coef_, 16 / 21)
    assert_allclose(model.predict([[2]], return_std=True, epistemic=True)[1] ** 2, 0.1)


@pytest.mark.parametrize(
    "container",
    [
        lambda X: pd.DataFrame(X, columns=["x"]),
        lambda X: pl.DataFrame(X, schema=["x"]),
        sparse.csr_matrix,
        sparse.coo_array,
        lambda X: X.astype(int),
        np.ndarray.tolist,
    ],
)
def test_the_container_does_not_matter(container):
    X = container(LINE_X)
    mean, std = unit_regressor().fit(X, LINE_Y.astype(int).tolist()).predict(X, return_std=True)
    assert_allclose(mean, (17 + 8 * LINE_X[:, 0]) / 11)
    assert_allclose(std**2, 1.2 + (LINE_X[:, 0] - 2) ** 2 / 11)


def test_quantiles_pass_through_a_transformed_target():
    model = TransformedTargetRegressor(unit_regressor(), func=np.log, inverse_func=np.exp)
    model.fit(LINE_X, np.exp(LINE_Y))
    assert_allclose(model.predict([[2]], quantiles=[0.05, 0.95]), [[3.314, 121.7]], rtol=5e-4)


def test_one_row_informs_only_its_own_direction():
    model = unit_regressor(fit_intercept=False).fit([[1, 0, 0]], [1])
    assert_allclose(model.posterior_.covariance(), np.diag([0.5, 1, 1]), atol=1e-12)
    assert model.intercept_ == model.intercept_std_ == 0


def test_the_units_of_y_do_not_matter():
    X, y = load_diabetes(return_X_y=True)
    expected = np.array(BLRRegressor().fit(X, y).predict(X, return_std=True))
    for unit in (1e-6, 1e6):
        model = BLRRegressor().fit(X, unit * y)
        assert model.score(X, unit * y) == pytest.approx(0.51, abs=0.01)
        assert_allclose(model.predict(X, return_std=True), unit * expected)


@pytest.mark.parametrize("n_rows", [1, 2, 5])
def test_a_constant_target_has_a_finite_std_from_one_row_on(n_rows):
    model = BLRRegressor().fit(LINE_X[:n_rows], [7] * n_rows)
    mean, std = model.predict(LINE_X, return_std=True)
    assert_allclose(mean, 7)
    assert np.all(np.isfinite(std) & (std > 0))
    assert np.isfinite(model.predict_dist(LINE_X).interval(0.9)).all()


def test_separable_classes_have_the_posterior_mean_and_not_the_mode():
    model = unit_classifier().fit(SPLIT_X, SPLIT_Y)
    assert_allclose([model.coef_, model.coef_std_], [[[1.130]], [[0.676]]], atol=5e-4)
    assert model.predict_proba([[1]])[0, 1] == pytest.approx(0.737, abs=5e-4)
    interval = model.predict_proba([[1]], quantiles=[0.05, 0.95])[0, 1]
    assert_allclose(interval, [0.504, 0.904], atol=1e-3)


@pytest.mark.parametrize("unit", [1, 1e6])
def test_separable_classes_stay_finite_with_defaults(unit):
    model = BLRClassifier().fit(unit * SPLIT_X, SPLIT_Y)
    assert 0.5 < model.predict_proba(unit * SPLIT_X)[2, 1] < 1


def test_unscaled_breast_cancer():
    X, y = load_breast_cancer(return_X_y=True)
    assert BLRClassifier().fit(X, y).score(X, y) >= 0.94


def test_samples_are_fresh_unless_seeded():
    model = unit_regressor(random_state=0).fit(LINE_X, LINE_Y)
    assert not np.array_equal(model.sample_y(LINE_X), model.sample_y(LINE_X))
    assert np.array_equal(model.sample_y(LINE_X, 3, 0), model.sample_y(LINE_X, 3, 0))


def test_one_draw_of_the_weights_serves_a_whole_column():
    model = unit_regressor().fit(LINE_X, LINE_Y)
    lines = model.sample_y(LINE_X, 20_000, random_state=0, epistemic=True)
    assert_allclose(np.diff(lines, n=2, axis=0), 0, atol=1e-12)
    assert lines[2].std() == pytest.approx(0.4472, rel=0.02)
    assert model.sample_y(LINE_X, 20_000, 0)[2].std() == pytest.approx(1.0954, rel=0.02)
