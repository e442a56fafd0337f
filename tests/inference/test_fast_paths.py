"""A fast path may change how soon the rule's fixed point is reached, and nothing else."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from threadpoolctl import threadpool_limits

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.inference import initialize
from tests.tables import estimator_for, make_table, mean_and_std, posterior_gap


def tall(case):
    X, y = make_table("softmax" if case == "softmax" else "binary", 40_000, 50, correlation=0.9)
    weight = None
    if case == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    elif case == "rare label":
        y = np.random.default_rng(1).random(len(y)) < expit(X[:, 0] - 7.4)
    elif case == "rare column":
        X[:, 0] = 0
        X[1:6, 0] = [1, 2, 3, 4, 5]
    elif case == "duplicated":
        X[:, 1] = X[:, 0]
    elif case == "weightless subsample":
        weight = np.arange(len(y)) % 31 != 0
    elif case == "softmax":
        X, y = X[:10_000, :8], y[:10_000]
    return X, y, weight


@pytest.mark.parametrize(
    "case",
    [
        "plain",
        "sorted",
        "rare label",
        "rare column",
        "duplicated",
        "weightless subsample",
        "softmax",
    ],
)
def test_the_tall_path_lands_on_the_plain_iteration(monkeypatch, case):
    X, y, weight = tall(case)
    plain = BLRClassifier(learning_rate=0.8, tol=5e-4).fit(X, y, weight)
    calls, subsample_start = [], initialize.subsample_start
    monkeypatch.setattr(
        initialize, "subsample_start", lambda *a: calls.append(a) or subsample_start(*a)
    )
    fast = BLRClassifier().fit(X, y, weight)
    assert calls
    assert posterior_gap(fast, plain) < 0.02
    assert fast.elbo_ == pytest.approx(plain.elbo_, abs=0.05)


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_tall_fits_and_predictions_do_not_copy_x(task):
    X, y = make_table(task, 150_000, 100)
    with threadpool_limits(2):
        tracemalloc.start()
        mean_and_std(estimator_for(task).fit(X, y), X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < X.nbytes / 4


def test_the_reduced_least_squares_problem_has_the_posterior_of_the_whole_one():
    X, y = make_table("regression", 60, 5)
    by_passes = BLRRegressor(batch_size=59, tol=1e-3, max_iter=5000, random_state=0).fit(X, y)
    reduced = BLRRegressor().fit(X, y)
    assert posterior_gap(by_passes, reduced) < 5e-3
    assert by_passes.elbo_ == pytest.approx(reduced.elbo_, abs=1e-2)


def exact_least_squares(X, y):
    """Gauss-Jordan elimination of the normal equations in rational arithmetic."""
    design = np.vectorize(Fraction, otypes=[object])(np.column_stack([X, np.ones(len(y)), y]))
    system = design[:, :-1].T @ design
    for i in range(len(system)):
        pivot = system[i] / system[i, i]
        system = system - np.outer(system[:, i], pivot)
        system[i] = pivot
    return system[:, -1].astype(float)


def polynomial(degree):
    x = np.linspace(-9, -3, 80)
    return x[:, None] ** np.arange(1, degree + 1), np.sin(x) + 0.01 * np.cos(50 * x)


@pytest.mark.parametrize("copies", [1, 5000])  # Enough rows to try the Gram matrix first.
@pytest.mark.parametrize(("degree", "digits"), [(5, 9), (8, 6)])
def test_collinear_columns_keep_their_digits(degree, digits, copies):
    X, y = polynomial(degree)
    model = BLRRegressor(prior_precision=0).fit(np.tile(X, (copies, 1)), np.tile(y, copies))
    assert_allclose(model.posterior_.mean, exact_least_squares(X, y), rtol=10.0**-digits)


@pytest.mark.parametrize("degree", [10, 13])
def test_lost_digits_are_never_silent(degree):
    with pytest.warns(RuntimeWarning, match="correct digits"):
        BLRRegressor(prior_precision=0).fit(*polynomial(degree))
