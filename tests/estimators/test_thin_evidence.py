"""Tables on which a fit could be sure of something that its rows do not show."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sklearn_blr import BLRRegressor, priors, summary
from tests.tables import Pinball, estimator_for, make_table, streamed

WITH_NOISE = ["gaussian", "student_t", "heteroscedastic", "gamma"]


def width(model, X, **keywords):
    return float(np.ptp(model.predict(X[:1], quantiles=[0.05, 0.95], **keywords)))


@pytest.mark.parametrize("likelihood", WITH_NOISE)
def test_doubt_about_a_constant_target_shrinks_as_rows_come(likelihood):
    X = np.random.default_rng(0).standard_normal((300, 2))
    widths = [width(BLRRegressor(likelihood).fit(X[:n], np.ones(n)), X) for n in (3, 30, 300)]
    assert widths == sorted(widths, reverse=True)
    # A normal with the variance 1 / (n + 2), from Laplace's rule of succession.
    laplace = 2 * stats.norm.ppf(0.95) / np.sqrt(np.array([3, 30, 300]) + 2)
    assert np.all(widths > 0.95 * laplace)
    # Three rows leave a heteroscedastic model's six weights with long tails, which "von" omits.
    widths[0] = width(BLRRegressor(likelihood, solver="von").fit(X[:3], np.ones(3)), X)
    assert np.all(widths < 2.5 * laplace)


@pytest.mark.parametrize("likelihood", [*WITH_NOISE, "quantile", Pinball()])
@pytest.mark.parametrize("value", [1e-9, 1e9])
def test_that_doubt_follows_the_target_s_units(likelihood, value):
    X, model = np.arange(3.0)[:, None], BLRRegressor(likelihood)
    at_one = width(model.fit(X, np.ones(3)), X, epistemic=True)
    assert at_one > 0.3
    scaled = width(model.fit(X, np.full(3, value)), X, epistemic=True)
    assert scaled / value == pytest.approx(at_one, rel=0.2)


@pytest.mark.parametrize("parameters", [{}, {"hidden_layer_sizes": 3}, {"prior": "horseshoe"}])
def test_two_values_that_a_dummy_explains_leave_doubt(parameters):
    X, y = np.array([[0.0], [0], [1], [1]]), np.array([0.0, 0, 1, 1])
    model = BLRRegressor(random_state=0, **parameters).fit(X, y)
    assert model.likelihood_.scale >= 0.999 / np.sqrt(4 + 2)


def test_equal_rewards_do_not_stop_a_bandit_s_draws():
    X = np.random.default_rng(0).standard_normal((5, 2))
    model = streamed(BLRRegressor(), X, np.zeros(5), 1)
    assert model.sample_y(X[:1], 200, 0, epistemic=True).std() > 0.1


@pytest.mark.parametrize(
    "parameters",
    [
        {"prior": priors.Gaussian([0, 0, 0, 0, None])},
        {"prior": priors.Gaussian([None] * 5)},
        {"prior_precision": [1, 1, 1, 1, 0]},
    ],
)
@pytest.mark.parametrize("task", ["poisson", "negative_binomial", "binary", "probit"])
def test_an_unshrunk_weight_of_an_empty_cell_has_a_sensible_interval(task, parameters):
    X, y = make_table(task, 400)
    cell = np.arange(400) < 40
    table = summary(estimator_for(task, **parameters).fit(np.c_[X, cell], y * ~cell))
    # The rows only exclude values above about -3, and the prior's sd is 10.
    true = stats.truncnorm(-np.inf, -0.3, scale=10)
    assert table["mean"][4] == pytest.approx(true.mean(), abs=2.5)
    assert -7 < table["high"][4] < -2


@pytest.mark.parametrize("parameters", [{}, {"hidden_layer_sizes": 2, "random_state": 0}])
def test_overdispersed_counts_draw_a_warning(parameters):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, 2))
    y = rng.poisson(np.exp(2 + X[:, 0] / 2) * rng.gamma(1, 1, 500))
    with pytest.warns(UserWarning, match="overdispersed.*'negative_binomial'"):
        BLRRegressor("poisson", **parameters).fit(X, y)
    with pytest.warns(UserWarning, match="overdispersed"):
        BLRRegressor("poisson", **parameters).partial_fit(X, y)


def test_amounts_with_a_heavy_tail_draw_a_warning():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2000, 2))
    with pytest.warns(UserWarning, match=r"overdispersed.*log\(y\)"):
        BLRRegressor("gamma").fit(X, np.exp(X[:, 0] + 1.5 * rng.standard_normal(2000)))


@pytest.mark.parametrize("n_rows", [5, 50, 2000])
@pytest.mark.parametrize("level", [0.05, 3, 1000])
def test_true_poisson_counts_and_rates_draw_none(n_rows, level):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X, years = rng.standard_normal((n_rows, 2)), rng.uniform(0.05, 1, n_rows)
        y = rng.poisson(level * years * np.exp(X[:, 0] / 2))
        rates = BLRRegressor("poisson").fit(X, y / years, years)
        counts = BLRRegressor("poisson", exposure_col=2).fit(np.c_[X, years], y)
        assert_allclose(rates.coef_, counts.coef_, atol=counts.coef_std_.max() * 2)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_rates_with_exposures_as_weights_warn_as_their_counts_do(dtype):
    rng = np.random.default_rng(0)
    X, exposure = rng.normal(size=(600, 2)), rng.uniform(10, 100, 600).astype(dtype)
    counts = rng.poisson(exposure * 0.2 * rng.gamma(1, 1, 600)).astype(dtype)
    fitted = exposure * counts.sum() / exposure.sum()
    pearson = np.sum((counts - fitted) ** 2) / fitted.sum()
    with pytest.warns(UserWarning, match=f"overdispersed.* about {pearson:.2g} times"):
        BLRRegressor("poisson").fit(X, counts / exposure, sample_weight=exposure)
    counts = rng.poisson(exposure * 0.2).astype(dtype)
    BLRRegressor("poisson").fit(X, counts / exposure, sample_weight=exposure)


def test_weights_on_whole_counts_warn_as_copies_do():
    rng = np.random.default_rng(0)
    X, weight = rng.normal(size=(100, 2)), np.full(100, 50)
    BLRRegressor("poisson").fit(X, rng.poisson(5, 100), sample_weight=weight)
    y = rng.poisson(5 * rng.gamma(1, 1, 100))
    with pytest.warns(UserWarning, match="overdispersed") as weighted:
        BLRRegressor("poisson").fit(X, y, sample_weight=weight)
    with pytest.warns(UserWarning, match="overdispersed") as copied:
        BLRRegressor("poisson").fit(X.repeat(50, axis=0), y.repeat(50))
    assert str(weighted[0].message) == str(copied[0].message)
