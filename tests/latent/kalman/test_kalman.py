"""Drifting weights, against statsmodels, one dense step of the rule, and BLRRegressor."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import block_diag
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from sklearn_blr import BLRKalmanRegressor, BLRRegressor, predict_dist, summary
from sklearn_blr.likelihoods import Gaussian, Quantile, StudentT
from sklearn_blr.metrics import log_density_scorer
from tests.tables import Pinball, make_table

TRANSITION = np.array([[0.9, 0.3], [-0.2, 1.0]])
VARIANCES = np.array([0.02, 0.0, 0.1])


def series(n_steps=60, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal([1, 0], [1, 30], (n_steps, 2))
    y = 50 + X @ [1, 0.1] + rng.standard_normal(n_steps).cumsum()
    y[rng.random(n_steps) < 0.2] = np.nan
    return X, y


def known(**parameters):
    settings = {"transition": TRANSITION, "process_noise": VARIANCES} | parameters
    return BLRKalmanRegressor(Gaussian(scale=0.7), **settings)


def paths(model):
    parts = (
        (model.coef_path_, model.intercept_path_),
        (model.coef_path_std_, model.intercept_path_std_),
    )
    return [np.column_stack(part) for part in parts]


def peer(X, y):
    smoother = KalmanSmoother(1, 3)
    smoother.bind(y[:, None].copy())
    smoother["design"] = np.column_stack([X, np.ones(len(y))]).T[None].copy()
    smoother["transition"], smoother["selection"] = block_diag(TRANSITION, 1), np.eye(3)
    smoother["state_cov"], smoother["obs_cov"] = np.diag(VARIANCES), [[0.49]]
    smoother.initialize_diffuse()
    return smoother.smooth()


@pytest.mark.parametrize("n_steps", [8, 9, 33, 60])
def test_the_smoother_is_statsmodels(n_steps):
    X, y = series(n_steps)
    model, theirs = known().fit(X, y), peer(X, y)
    mean, std = paths(model)
    assert_allclose(mean, theirs.smoothed_state.T, rtol=1e-8, atol=1e-8)
    assert_allclose(std**2, np.diagonal(theirs.smoothed_state_cov), rtol=1e-8, atol=1e-8)
    # statsmodels' diffuse start has a density of (2 pi) ** -0.5 in each weight.
    assert model.elbo_ == pytest.approx(theirs.llf + 1.5 * np.log(2 * np.pi), abs=1e-7)


def dense_prior(transition, variances, n_steps):
    size = len(transition)
    steps = np.eye(n_steps * size) - np.kron(np.eye(n_steps, k=-1), transition)
    return steps[size:].T / np.tile(variances, n_steps - 1) @ steps[size:]


@pytest.mark.parametrize("n_steps", [7, 60])
def test_the_smoother_is_one_dense_step_of_the_rule(n_steps):
    (X, y), variances = series(n_steps), VARIANCES + 0.01
    rows = block_diag(*np.column_stack([X, np.ones(len(y))]))[~np.isnan(y)]
    precision = dense_prior(block_diag(TRANSITION, 1), variances, len(y)) + rows.T @ rows / 0.49
    mean, std = paths(known(process_noise=variances).fit(X, y))
    expected = np.linalg.solve(precision, rows.T @ y[~np.isnan(y)] / 0.49)
    assert_allclose(mean.ravel(), expected, rtol=1e-8, atol=1e-8)
    assert_allclose(std.ravel() ** 2, np.diag(np.linalg.inv(precision)), rtol=1e-8)


def test_counts_reach_the_dense_rule_s_fixed_point():
    y = np.random.default_rng(0).poisson(np.exp(1 + np.sin(np.arange(40) / 5)))
    model = BLRKalmanRegressor("poisson", process_noise=0.05, fit_intercept=False, tol=1e-6)
    model.fit(np.ones((40, 1)), y)
    prior, mean, variance = dense_prior(np.eye(1), [0.05], 40), np.log(y + 1.0), np.zeros(40)
    for _ in range(100):
        rate = np.exp(mean + variance / 2)
        covariance = np.linalg.inv(prior + np.diag(rate))
        mean, variance = covariance @ (rate * mean + y - rate), np.diag(covariance)
    assert_allclose(model.coef_path_[:, 0], mean, atol=1e-5)
    assert_allclose(model.coef_path_std_[:, 0] ** 2, variance, rtol=1e-4)
    assert model.predict([[1]]) == pytest.approx(np.exp(mean[-1] + variance[-1] / 2 + 0.025), 1e-4)


def test_the_nile():
    y = nile.load_pandas().data["volume"]
    model = BLRKalmanRegressor(fit_intercept=False).fit(np.ones((100, 1)), y)
    assert model.likelihood_.scale**2 == pytest.approx(15_099, rel=0.05)
    assert model.process_noise_[0] == pytest.approx(1469, rel=0.05)


@pytest.mark.filterwarnings("ignore:y is overdispersed")  # The counts need an intercept.
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    "task", ["regression", "poisson", "gamma", "negative_binomial", "student_t"]
)
def test_without_drift_it_is_the_regressor(task, fit_intercept):
    X, y = make_table(task)
    likelihood, tolerance = ("gaussian", 1e-4) if task == "regression" else (task, 0.01)
    ours = BLRKalmanRegressor(likelihood, process_noise=0, fit_intercept=fit_intercept).fit(X, y)
    theirs = BLRRegressor(likelihood, prior_precision=0, fit_intercept=fit_intercept, solver="von")
    theirs.fit(X, y)
    assert_allclose(ours.coef_path_[0], theirs.coef_, atol=tolerance / 10)
    assert_allclose(ours.coef_path_std_[0], theirs.coef_std_, rtol=tolerance)
    for keywords in ({"return_std": True}, {"quantiles": [0.1], "epistemic": True}):
        assert_allclose(ours.predict(X, **keywords), theirs.predict(X, **keywords), 10 * tolerance)


def test_forecasts_are_the_smoother_s_on_missing_rows():
    X, y = series()
    model, theirs = known().fit(X[:50], y[:50]), peer(X, np.append(y[:50], [np.nan] * 10))
    mean, std = model.forecast(X[50:], return_std=True)
    assert_allclose(mean, theirs.forecasts[0, 50:])
    assert_allclose(std**2, theirs.forecasts_error_cov[0, 0, 50:])
    assert_allclose(model.forecast_dist(X[50:]).ppf(0.9), stats.norm(mean, std).ppf(0.9))
    alone = [model.forecast(row[None], return_std=True) for row in X[50:]]
    assert_allclose(model.predict(X[50:], return_std=True), np.hstack(alone))


@pytest.mark.parametrize("size", [1, 7])
def test_partial_fit_is_kalman_s_filter(size):
    X, y = series(400)
    y[:2] = 50
    model, theirs = known().fit(X[:2], y[:2]), peer(X, y)  # Two rows cannot determine it.
    for start in range(2, 400 if size > 1 else 30, size):
        model.partial_fit(X[start : start + size], y[start : start + size])
        if (last := min(start + size, 400) - 1) > 5:
            assert_allclose([*model.coef_, model.intercept_], theirs.filtered_state[:, last], 1e-6)
    assert model.elbo_ == pytest.approx(known().fit(X[: last + 1], y[: last + 1]).elbo_)
    assert len(model.coef_path_) <= size


def test_a_stream_learns_its_noises_from_its_first_rows():
    X, y = series(500)
    model = BLRKalmanRegressor()
    for start in range(0, 500, 100):
        model.partial_fit(X[start : start + 100], y[start : start + 100])
        if start == 300:
            first = BLRKalmanRegressor().fit(X[:400], y[:400])
            assert_allclose(model.process_noise_, first.process_noise_)
    assert model.process_noise_[-1] == pytest.approx(1, abs=0.3)


def test_student_t_ignores_outliers_in_fit_and_in_the_filter():
    rng, X = np.random.default_rng(0), np.ones((300, 1))
    level = 0.1 * rng.standard_normal(300).cumsum()
    y = level + 0.3 * rng.standard_normal(300) + 40 * (rng.random(300) < 0.05)
    model = BLRKalmanRegressor("student_t", fit_intercept=False).fit(X, y)
    assert np.abs(model.coef_path_[:, 0] - level).max() < 0.6
    before = model.coef_[0]
    assert model.partial_fit([[1]], [1000]).coef_[0] == pytest.approx(before, abs=0.01)


@pytest.mark.parametrize("likelihood", [Quantile(0.8), Pinball(0.8)])
def test_a_drifting_quantile(likelihood):
    rng, X = np.random.default_rng(0), np.ones((200, 1))
    y = np.linspace(0, 10, 200) + rng.standard_normal(200)
    model = BLRKalmanRegressor(likelihood, process_noise=0.02, fit_intercept=False).fit(X, y)
    assert np.mean(y <= model.coef_path_[:, 0]) == pytest.approx(0.8, abs=0.07)
    assert model.predict([[1]]) == pytest.approx(model.coef_)


def test_intervals_cover_the_true_path():
    rng = np.random.default_rng(1)
    X, weights = (
        rng.standard_normal((2000, 2)),
        rng.normal(0, [0.05, 0.2], (2000, 2)).cumsum(axis=0),
    )
    model = BLRKalmanRegressor().fit(X, np.sum(X * weights, axis=1) + rng.standard_normal(2000))
    assert_allclose(model.process_noise_[:2] ** 0.5, [0.05, 0.2], rtol=0.25)
    inside = np.abs(model.coef_path_ - weights) < 1.645 * model.coef_path_std_
    assert inside.mean() == pytest.approx(0.9, abs=0.04)


def test_units_do_not_matter():
    X, y = series()
    model, other = (
        BLRKalmanRegressor().fit(X * a, y * b) for a, b in ((1, 1), ([1e6, 1e-6], 1e-9))
    )
    assert_allclose(other.coef_path_ * [1e15, 1e3], model.coef_path_, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
def test_long_gaps(likelihood):
    y = np.random.default_rng(0).poisson(np.exp(2 + np.sin(np.arange(3000) / 9))).astype(float)
    y[:500] = y[550:2500] = y[2550:] = np.nan
    model = BLRKalmanRegressor(likelihood, fit_intercept=False).fit(np.ones((3000, 1)), y)
    std, drift = model.coef_path_std_[1525, 0], model.process_noise_[0]
    model.set_params(process_noise=drift).fit(np.ones((3000, 1)), y)
    bridge = 1950 * drift / 4  # the variance of a Brownian bridge
    assert model.coef_path_std_[1525, 0] ** 2 == pytest.approx(bridge, rel=0.05)
    assert bridge < std**2 < 1.2 * bridge  # A hundred rows leave the process noise uncertain.


def test_one_step_and_constant_series():
    model = BLRKalmanRegressor().fit([[2.0]], [3.0])
    assert model.predict([[2.0]]) == pytest.approx(3)
    model = BLRKalmanRegressor().fit(np.ones((30, 1)), np.full(30, 5.0))
    mean, std = model.forecast([[1]], return_std=True)
    assert mean == pytest.approx(5)
    assert model.likelihood_.scale == pytest.approx(5 / np.sqrt(30 + 2))
    assert std > model.likelihood_.scale


@pytest.mark.parametrize("n_rows", [3, 10, 200])
@pytest.mark.parametrize("gap", [0, 4])
def test_a_y_with_one_or_two_values_keeps_the_least_noise(n_rows, gap):
    X = np.arange(n_rows)[:, None] % 2
    y = 1.0 + gap * X[:, 0]
    streamed = BLRKalmanRegressor().partial_fit(X[:2], y[:2]).partial_fit(X[2:], y[2:])
    # Laplace's rule of succession, where a constant y has its size as the gap.
    least = (gap or 1) / np.sqrt(n_rows + 2)
    for model in (BLRKalmanRegressor().fit(X, y), streamed):
        assert model.likelihood_.scale == pytest.approx(least, rel=1e-3)
        model.partial_fit(X[:1], y[:1])
        assert least < model.predict(X[:1], return_std=True)[1][0] < 4 * least


def test_frames_pipelines_and_scores():
    X, y = series()
    frame, nullable = pd.DataFrame(X, columns=["a", "b"]), pd.Series(y, dtype="Float64")
    model = make_pipeline(StandardScaler(with_mean=False), BLRKalmanRegressor()).fit(
        frame, nullable
    )
    alone = BLRKalmanRegressor().fit(X, [None if np.isnan(v) else v for v in y])
    assert_allclose(predict_dist(model, frame).std(), alone.predict_dist(X).std(), rtol=1e-4)
    expected = alone.predict_dist(X[:1]).logpdf(50.0)
    assert log_density_scorer(model, frame[:1], [50.0]) == pytest.approx(expected[0], 1e-3)
    assert BLRKalmanRegressor("student_t").set_params(likelihood__df=4).likelihood.df == 4
    assert BLRKalmanRegressor(StudentT(df=4)).fit(X, y).likelihood_.df == 4
    with pytest.raises(TypeError, match="coef_path_"):
        summary(model)


def test_a_scorer_judges_forecasts_and_skips_gaps():
    model = BLRKalmanRegressor(Gaussian(scale=1), process_noise=2, fit_intercept=False)
    model.fit([[1.0]], [3.0])
    # The level's variance is 1, and each step adds 2.
    expected = norm.logpdf([4, 0], 3, np.sqrt([4, 8])).mean()
    assert log_density_scorer(model, [[1.0]] * 3, [4, np.nan, 0]) == pytest.approx(expected)


def test_stopping_short_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert not BLRKalmanRegressor(max_iter=1).fit(*series()).converged_


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"transition": np.eye(3)}, 1, r"transition must be .* \(2, 2\).*none for the intercept"),
        ({"transition": [[1, np.nan], [0, 1]]}, 1, "transition must be finite"),
        ({"transition": 1e30 * np.eye(2)}, 1, "overflows"),
        ({"process_noise": [1, 1]}, 1, "process_noise must be .* 3 variances"),
        ({"process_noise": -1}, 1, "process_noise"),
        ({"likelihood": "heteroscedastic"}, 1, "one output"),
        ({"likelihood": "poisson"}, -1, "needs counts"),
        ({}, np.nan, "Every y is NaN"),
        ({}, np.inf, "infinity"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(parameters, y, message):
    model = known().fit(*series())
    before = model.coef_path_
    with pytest.raises(ValueError, match=message):
        model.set_params(**parameters).fit(series()[0], np.full(60, y))
    assert model.coef_path_ is before


def test_too_much_is_refused_at_once():
    with pytest.raises(ValueError, match="partial_fit shorter batches"):
        BLRKalmanRegressor().fit(np.zeros((5000, 100)), np.zeros(5000))


def test_the_score_is_of_forecasts_and_skips_missing_rows():
    X, y = series()
    theirs, seen = peer(X, np.append(y[:40], [np.nan] * 20)).forecasts[0, 40:], ~np.isnan(y[40:])
    expected = r2_score(y[40:][seen], theirs[seen])
    assert not seen.all()
    assert known().fit(X[:40], y[:40]).score(X[40:], y[40:]) == pytest.approx(expected)


def test_a_masked_y_is_missing():
    X, y = series()
    masked = np.ma.masked_equal(np.nan_to_num(y, nan=-999), -999)
    assert_allclose(paths(known().fit(X, masked))[0], peer(X, y).smoothed_state.T, 1e-8, 1e-8)


def test_a_masked_y_is_left_out_of_the_score():
    X, y = series()
    model, masked = known().fit(X, y), np.ma.masked_equal(np.nan_to_num(y, nan=-999), -999)
    assert model.score(X, masked) == model.score(X, y)


def test_noise_that_is_a_millionth_of_the_trend():
    steps = np.arange(200)
    y = 1e5 * steps + np.random.default_rng(0).standard_normal(200)
    model = BLRKalmanRegressor(transition=[[1, 1], [0, 1]], process_noise=0, fit_intercept=False)
    expected = np.std(y - np.polyval(np.polyfit(steps, y, 1), steps), ddof=2)
    assert model.fit([[1, 0]] * 200, y).likelihood_.scale == pytest.approx(expected, rel=0.01)


def test_a_level_in_a_column_is_as_good_as_an_intercept():
    y = np.random.default_rng(0).gamma(1e7, 1e-3, 100)
    model = BLRKalmanRegressor("gamma", process_noise=0, fit_intercept=False)
    shape = model.fit(np.ones((100, 1)), y).likelihood_.shape
    assert shape == pytest.approx(y.mean() ** 2 / y.var(), rel=0.05)


def test_large_counts_converge():
    y = nile.load_pandas().data["volume"] + 1e6
    model = BLRKalmanRegressor("poisson", fit_intercept=False).fit(np.ones((100, 1)), y)
    assert model.converged_
    assert model.predict([[1]]) == pytest.approx(y.mean(), rel=1e-5)


def timestamps():
    steps = np.arange(400.0)
    return steps[:, None], 0.05 * steps + np.random.default_rng(0).standard_normal(400)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_timestamp_without_drift_gives_least_squares(fit_intercept):
    steps, y = timestamps()
    X = np.column_stack([1.7e9 + steps, np.ones(400)])[:, : 2 - fit_intercept]
    model = BLRKalmanRegressor(Gaussian(scale=1), process_noise=0, fit_intercept=fit_intercept)
    mean, std = (path[-1, :2] for path in paths(model.fit(X, y)))
    weights, covariance = np.polyfit(steps[:, 0], y, 1, cov="unscaled")
    shift = np.array([[1, 0], [-1.7e9, 1]])
    assert_allclose(mean, shift @ weights)
    assert_allclose(std**2, np.diag(shift @ covariance @ shift.T))


@pytest.mark.parametrize("size", [400, 100])
def test_a_timestamp_gives_the_slope_and_forecasts_of_a_centred_column(size):
    steps, y = timestamps()
    far, centred = BLRKalmanRegressor(), BLRKalmanRegressor()
    middle = (size - 1) / 2  # of the rows before the first saving
    for rows in np.arange(400).reshape(-1, size):
        far.partial_fit(1.7e9 + steps[rows], y[rows])
        centred.partial_fit(steps[rows] - middle, y[rows])
        far, centred = pickle.loads(pickle.dumps((far, centred)))
    assert far.coef_[0] == pytest.approx(0.05, abs=0.002)
    assert_allclose(far.coef_path_, centred.coef_path_, rtol=1e-4)
    expected = centred.forecast([[400 - middle]], return_std=True)
    assert_allclose(far.forecast([[1.7e9 + 400]], return_std=True), expected, rtol=1e-4)


def test_an_offset_that_cannot_be_centred_warns():
    seconds = np.arange(60.0)
    X = np.column_stack([1.7e9 + seconds, seconds % 2, 1 - seconds % 2])
    with pytest.warns(UserWarning, match="Column 0 .* Subtract"):
        BLRKalmanRegressor(process_noise=0, fit_intercept=False).fit(X, seconds)


@pytest.mark.parametrize("n_events", [0, 1])
@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial"])
def test_counts_that_are_nearly_all_zero_need_no_search(likelihood, n_events):
    X, y = np.ones((200, 1)), np.arange(200) < n_events
    model = BLRKalmanRegressor(likelihood).fit(X, y)
    assert (model.n_iter_, model.converged_) == (1, True)
    assert 1e-4 < model.predict(X[:1])[0] < 3 / 200  # the rule of three


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial"])
def test_zeros_with_a_trend_or_a_skewed_column(likelihood):
    skewed = np.random.default_rng(0).lognormal(0, 2, (200, 1))
    trend = BLRKalmanRegressor(likelihood, transition=[[1, 1], [0, 1]], fit_intercept=False)
    for model, X in ((BLRKalmanRegressor(likelihood), skewed), (trend, [[1, 0]] * 200)):
        assert 1e-4 < model.fit(X, np.zeros(200)).predict(X).mean() < 3 / 200


def test_a_stream_that_starts_with_zeros_learns_once_counts_come():
    X, y = np.ones((400, 1)), np.append(np.zeros(300), np.random.default_rng(0).poisson(20, 100))
    model = BLRKalmanRegressor("poisson", fit_intercept=False).partial_fit(X[:300], y[:300])
    assert model.partial_fit(X[300:], y[300:]).predict(X[:1]) == pytest.approx(20, rel=0.4)
    assert_allclose(model.process_noise_, clone(model).fit(X, y).process_noise_)


def test_a_dummy_whose_counts_are_all_zero_has_a_finite_weight():
    closed = np.arange(100) % 5 == 0
    y = np.random.default_rng(0).poisson(3, 100) * ~closed
    model = BLRKalmanRegressor("poisson", process_noise=0).fit(closed[:, None], y)
    when_open, when_closed = model.predict([[0], [1]])
    assert when_open == pytest.approx(y[~closed].mean(), rel=0.02)
    assert 1e-4 < when_closed < 3 / 20


@pytest.mark.parametrize(
    ("likelihood", "name", "value"),
    [(Gaussian(1.0), "scale", 50), (StudentT(df=4), "df", 30), (Quantile(0.5), "quantile", 0.9)],
)
def test_partial_fit_refuses_another_likelihood(likelihood, name, value):
    model = BLRKalmanRegressor(likelihood, process_noise=0.1).fit(*series())
    before = model.partial_fit(*series()).likelihood_.get_params()
    with pytest.raises(ValueError, match=f"likelihood__{name}={value}.*Call fit"):
        model.set_params(**{f"likelihood__{name}": value}).partial_fit(*series())
    assert model.likelihood_.get_params() == before


def test_float32_rows_do_not_round_a_float64_target():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400, 1), dtype=np.float32)
    y = 1e9 + X[:, 0].astype(float) + rng.standard_normal(400)
    model = BLRKalmanRegressor().fit(X, y)
    low, high = model.predict(X, quantiles=[0.05, 0.95]).T
    assert np.mean((low < y) & (y < high)) == pytest.approx(0.9, abs=0.04)
    assert model.intercept_ == pytest.approx(1e9, abs=0.3)
    assert model.fit(X, y - 1e9).predict(X).dtype == np.float32


@pytest.mark.parametrize("change", [{"transition": None}, {"process_noise": 0}])
def test_partial_fit_refuses_another_drift(change):
    model = known().fit(*series()).set_params(**change)
    with pytest.raises(ValueError, match=f"another {next(iter(change))}"):
        model.partial_fit(*series())


def test_overdispersed_counts_draw_the_regressor_s_warning():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((600, 2)), rng.poisson(7 * rng.gamma(1, 1, 600))
    with pytest.warns(UserWarning, match="overdispersed") as theirs:
        BLRRegressor("poisson", prior_precision=0).fit(X, y)
    with pytest.warns(UserWarning, match="overdispersed") as ours:
        model = BLRKalmanRegressor("poisson", process_noise=0).fit(X, y)
    assert str(ours[0].message) == str(theirs[0].message)
    with pytest.warns(UserWarning, match="overdispersed"):
        model.partial_fit(X, np.where(np.arange(600) % 5, y, np.nan))


@pytest.mark.parametrize("level", [0.1, 1000])
@pytest.mark.parametrize(("step", "process_noise"), [(0, 0), (0.1, 0.01), (0.1, "auto")])
def test_true_poisson_counts_draw_no_warning(level, step, process_noise):
    rng, X = np.random.default_rng(0), np.ones((600, 1))
    y = rng.poisson(level * np.exp(step * rng.standard_normal(600).cumsum()))
    model = BLRKalmanRegressor("poisson", process_noise=process_noise, fit_intercept=False)
    model.fit(X[:300], y[:300]).partial_fit(X[300:], y[300:])


@pytest.mark.parametrize(("level", "step"), [(7, 0), (1000, 0), (20, 0.1)])
def test_overdispersion_that_the_process_noise_absorbs_draws_a_warning(level, step):
    rng, X = np.random.default_rng(0), np.ones((150, 1))
    rates = level * np.exp(step * rng.standard_normal(150).cumsum())
    y = rng.poisson(rates * rng.gamma(2, 0.5, 150))
    with pytest.warns(UserWarning, match="mistaken that for drift.*negative_binomial"):
        mistaken = BLRKalmanRegressor("poisson", fit_intercept=False).fit(X, y)
    advised = BLRKalmanRegressor("negative_binomial", fit_intercept=False).fit(X, y)
    assert advised.process_noise_[0] < 0.03 < 0.3 < mistaken.process_noise_[0]
