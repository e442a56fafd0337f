"""Online learners, against their textbook versions and their regret bounds."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, mean_absolute_error, mean_squared_error

from sklearn_blr import BLRClassifier, BLRExpertAggregator, BLRRegressor
from sklearn_blr.likelihoods import Gaussian
from sklearn_blr.solvers import OGD, ONS
from tests.tables import estimator_for, make_table, streamed

RAW = {"standardize": False, "fit_intercept": False}


def forecasts(n_rows=300):
    rng = np.random.default_rng(0)
    y = rng.random(n_rows)
    return np.clip(y[:, None] + rng.normal(0, [0.2, 0.21, 0.4], (n_rows, 3)), 0.01, 0.99), y


@pytest.mark.parametrize("rate", [0.7, "auto"])
def test_experts_get_multiplicative_weights(rate):
    (X, y), totals, own, gap = forecasts(), np.zeros(3), 0.0, 1e-150
    for row, target in zip(X, y, strict=True):
        now, losses = np.log(3) / gap if rate == "auto" else rate, (row - target) ** 2
        weights = softmax(-now * (totals - totals.min()))
        own, least = own + (weights @ row - target) ** 2, losses[weights > 0].min()
        mixed = least - np.log(weights @ np.exp(-now * np.maximum(losses - least, 0))) / now
        totals, gap = totals + losses, gap + weights @ losses - mixed
    whole, stream = BLRExpertAggregator(learning_rate=rate).fit(X, y), BLRExpertAggregator()
    for rows in np.array_split(np.arange(300), 41):
        stream.set_params(learning_rate=rate).partial_fit(X[rows], y[rows])
    for model in (whole, stream):
        expected = softmax(-(np.log(3) / gap if rate == "auto" else rate) * totals)
        assert_allclose(model.weights_, expected, atol=1e-9)
        assert model.regret_ == pytest.approx(own - totals.min())
        assert_allclose(model.predict(X), X @ expected)


@pytest.mark.parametrize(
    ("loss", "rate", "bound"),
    [
        ("absolute_error", np.sqrt(8 * np.log(4) / 400), np.sqrt(400 * np.log(4) / 2)),
        ("absolute_error", "auto", np.sqrt(400 * np.log(4)) + 4 / 3 * np.log(4) + 2),
        ("squared_error", 0.5, 2 * np.log(4)),
        ("log_loss", "auto", np.log(4)),
    ],
)
def test_experts_regret_against_an_adversary(loss, rate, bound):
    rng, model = np.random.default_rng(0), BLRExpertAggregator(loss, learning_rate=rate)
    model.fit([[0.5] * 4], [1])
    X, y, guesses = rng.choice([0.01, 0.99], (399, 4)), [], []
    for row in X[:, None]:
        guesses.append(model.predict(row)[0])
        y.append(guesses[-1] < 0.5)
        model.partial_fit(row, y[-1:])
    score = {"absolute_error": mean_absolute_error, "squared_error": mean_squared_error}
    own, *others = (399 * score.get(loss, log_loss)(y, each) for each in (guesses, *X.T))
    assert model.regret_ == pytest.approx(own - min(others))
    assert model.regret_ <= bound


def three_experts():
    rng = np.random.default_rng(0)
    y = rng.standard_normal(400)
    return y[:, None] + rng.normal(0, [0.1, 1, 3], (400, 3)), y


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_an_absurd_expert_does_not_level_the_others(loss):
    X, y = three_experts()
    model = BLRExpertAggregator(loss).fit(np.column_stack([X, np.full(400, 9999)]), y)
    assert_allclose(model.weights_, [1, 0, 0, 0], atol=1e-6)


@pytest.mark.parametrize("row", [0, 200, 399])
@pytest.mark.parametrize("value", [9999, 1e30])
@pytest.mark.parametrize("where", ["y", "forecast"])
def test_one_outlier_does_not_choose_the_expert(where, value, row):
    X, y = three_experts()
    (y if where == "y" else X[:, 0])[row] = value
    stream = BLRExpertAggregator().partial_fit(X[:201], y[:201]).partial_fit(X[201:], y[201:])
    for model in (BLRExpertAggregator().fit(X, y), stream):
        assert_allclose(model.weights_, [1, 0, 0], atol=1e-6)
        assert_allclose(model.expert_losses_, np.sum((X - y[:, None]) ** 2, axis=0))


@pytest.mark.parametrize("rows", [[50, 140], range(5), range(100, 115), range(3, 400, 20)])
@pytest.mark.parametrize("value", [50, 9999, -1e30])
def test_several_outliers_in_y_do_not_choose_the_expert(value, rows):
    X, y = three_experts()
    y[rows] = value
    model = BLRExpertAggregator().fit(X, y)
    assert_allclose(model.weights_, [1, 0, 0], atol=1e-3)
    assert_allclose(model.expert_losses_, np.sum((X - y[:, None]) ** 2, axis=0))


@pytest.mark.parametrize("size", [1, 7, 90])
def test_outliers_are_bounded_alike_in_any_batches(size):
    (X, y), stream = forecasts(200), BLRExpertAggregator()
    y[[0, 3, 31, 32, 60, 61, 150]] = [9, -99, 5, 7, 9999, 3, 4]
    for start in range(0, 200, size):
        stream.partial_fit(X[start : start + size], y[start : start + size])
        stream = pickle.loads(pickle.dumps(stream)) if start < 40 else stream
    whole = BLRExpertAggregator().fit(X, y)
    assert_allclose(stream.weights_, whole.weights_, rtol=1e-8)
    assert stream.regret_ == pytest.approx(whole.regret_)


@pytest.mark.parametrize("first_unit", [0, 1e-3])
def test_a_lasting_rise_in_the_losses_is_no_outlier(first_unit):
    X, y = three_experts()
    X[:200], y[:200] = first_unit * X[:200, ::-1], first_unit * y[:200]
    assert_allclose(BLRExpertAggregator().fit(X, y).weights_, [1, 0, 0], atol=1e-3)


def test_an_expert_who_foresees_the_spikes_wins():
    X, y = three_experts()
    y[40::40], X[40::40, 1] = 1000, 900
    assert_allclose(BLRExpertAggregator().fit(X, y).weights_, [0, 1, 0], atol=1e-3)


def test_an_expert_that_fails_twice_loses_its_weight():
    X, y = three_experts()
    X[[100, 300], 0] = 9999
    assert_allclose(BLRExpertAggregator().fit(X, y).weights_, [0, 1, 0], atol=1e-3)


@pytest.mark.parametrize("method", ["fit", "partial_fit", "score"])
def test_experts_refuse_masked_values(method):
    X, y = three_experts()
    call = getattr(BLRExpertAggregator().fit(X, y), method)
    for arguments in ((np.ma.masked_greater(X, 2), y), (X, np.ma.masked_greater(y, 2))):
        with pytest.raises(ValueError, match="masked"):
            call(*arguments)


def test_experts_refuse_what_is_no_probability():
    with pytest.raises(ValueError, match="every value of X to be from 0 to 1"):
        BLRExpertAggregator("log_loss").fit([[0.5, 2]], [1])
    with pytest.raises(ValueError, match="every value of X to be from 0 to 1"):
        BLRExpertAggregator("log_loss").fit([[0.5, 1]], [1]).predict([[2, 2]])


def test_ogd_is_the_textbook_s():
    (X, y), w = make_table("binary"), np.zeros(4)
    for t, (x, label) in enumerate(zip(X, y, strict=True), 1):
        w = w - 0.8 / np.sqrt(t) * (expit(x @ w) - label) * x
        w /= max(np.linalg.norm(w) / 0.7, 1)
    model = BLRClassifier(solver=OGD(radius=0.7), learning_rate=0.8, **RAW)
    assert_allclose(streamed(model, X, y, 7).coef_[0], w, atol=1e-12)
    assert_allclose(model.fit(X, y).coef_[0], w, atol=1e-12)


def within(radius, cost, start):
    ball = {"type": "ineq", "fun": lambda v: radius**2 - v @ v}
    return minimize(cost, start, constraints=ball, tol=1e-13)


@pytest.mark.parametrize(("radius", "tolerance"), [(100, 1e-12), (1, 1e-5)])
def test_ons_is_the_textbook_s(radius, tolerance):
    (X, y), w, outer = make_table("binary", 40), np.zeros(4), np.eye(4) / 0.25
    for x, label in zip(X, y, strict=True):
        gradient = (expit(x @ w) - label) * x
        outer += np.outer(gradient, gradient)
        w = w - np.linalg.solve(outer, gradient) / 0.25
        if w @ w > radius**2:
            w = within(radius, lambda v, w=w, A=outer: (v - w) @ A @ (v - w), w).x
    model = BLRClassifier(solver=ONS(radius=radius), learning_rate=4, **RAW)
    assert_allclose(streamed(model, X, y, 7).coef_[0], w, atol=tolerance)


def test_ons_on_squares_is_recursive_least_squares():
    X, y = make_table("regression")
    model = BLRRegressor(solver="ons", **RAW).fit(X, y)
    assert_allclose(model.coef_, np.linalg.solve(X.T @ X + np.eye(4), X.T @ y))


N_ROUNDS = 300


# Unit rows, weights in the unit ball and y of -1 or 1: the diameter and the gradients' bound are 2,
# and half a squared error is exp-concave with 1 / 4. So Hazan's k is 1 / 32.
@pytest.mark.parametrize(
    ("solver", "rate", "bound"),
    [
        (OGD(radius=1), 1.0, 1.5 * 4 * np.sqrt(N_ROUNDS)),
        (OGD(radius=1), "auto", 3 * 2 * np.sqrt(N_ROUNDS)),
        (ONS(radius=1, initial_precision=8), 32, 5 * (4 + 4) * 2 * np.log(N_ROUNDS)),
        (ONS(radius=1), "auto", 0.5 + 2 * 2 * np.log(1 + N_ROUNDS / 2)),
    ],
)
def test_regret_against_an_adversary(solver, rate, bound):
    model = BLRRegressor(Gaussian(scale=1), solver=solver, learning_rate=rate, **RAW)
    angles = np.random.default_rng(0).uniform(0, 7, N_ROUNDS)
    X, y, guesses = np.column_stack([np.cos(angles), np.sin(angles)]), [], []
    for row in X[:, None]:
        guesses.append(model.predict(row)[0] if y else 0.0)
        y.append(1.0 if guesses[-1] <= 0 else -1.0)
        model.partial_fit(row, y[-1:])
    best = within(1, lambda w: np.sum((X @ w - y) ** 2) / 2, np.zeros(2)).fun
    assert 0 < np.sum(np.subtract(guesses, y) ** 2) / 2 - best <= bound


@pytest.mark.parametrize("solver", ["ogd", "ons"])
@pytest.mark.parametrize("task", ["regression", "binary", "softmax", "probit"])
def test_the_defaults_come_near_a_batch_fit_in_any_units(task, solver):
    X, y = make_table(task, 1500)
    X = X * [1e4, 1, 1e-3, 1] + [0, 1e3, 0, 0]
    best = estimator_for(task).fit(X, y).score(X, y)
    assert estimator_for(task, solver=solver).fit(X, y).score(X, y) > best - 0.04
    stream = streamed(estimator_for(task, solver=solver), X, y, [1, 2, 3, 5, 20, 90, 300, 900])
    assert stream.score(X, y) > best - 0.04


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"hidden_layer_sizes": 3}, "takes no hidden_layer_sizes"),
        ({"prior_precision": 1}, "takes no prior_precision"),
        ({"likelihood": "poisson"}, "no regret bound.*solver='auto'"),
        ({"likelihood": "quantile"}, "no regret bound.*solver='ogd'"),
        ({"solver": ONS(radius=-1)}, "solver__radius"),
    ],
)
def test_what_has_no_bound_is_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        BLRRegressor(solver="ons").set_params(**parameters).fit(*make_table("poisson"))


@pytest.mark.parametrize(("first", "second"), [("auto", "ogd"), ("ogd", "ons"), ("ons", "von")])
def test_a_stream_cannot_change_to_or_from_an_online_solver(first, second):
    model = BLRRegressor(solver=first).fit(*make_table("regression"))
    with pytest.raises(ValueError, match="cannot go on"):
        model.set_params(solver=second).partial_fit(*make_table("regression"))


def test_log_loss_keeps_its_bound_when_a_certain_expert_fails():
    model = BLRExpertAggregator("log_loss").fit([[1, 0.5]] * 101, [1] * 100 + [0])
    assert model.regret_ == pytest.approx(np.log(2))


def test_mixed_probabilities_stay_probabilities():
    for forecasts in np.random.default_rng(0).random((30, 2, 7)):
        assert BLRExpertAggregator("log_loss").fit(forecasts, [0, 1]).predict([[1] * 7]) <= 1
