"""Step control, stopping and minibatches."""

from functools import cache

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr import BLRClassifier
from tests.tables import SPLIT_X, SPLIT_Y, TASKS, estimator_for, make_table, posterior_gap


@cache
def precise_fit(task, covariance_type):
    return estimator_for(task, covariance_type=covariance_type, tol=1e-7).fit(*make_table(task, 60))


@pytest.mark.parametrize("rate", ["auto", 0.3, 1.0, 2.0, 50.0])
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("task", TASKS)
def test_every_rate_descends_to_the_same_posterior(task, covariance_type, rate):
    X, y = make_table(task, 60)
    model = estimator_for(task, covariance_type=covariance_type, learning_rate=rate).fit(X, y)
    assert posterior_gap(model, precise_fit(task, covariance_type)) < 2e-3
    assert len(model.loss_curve_) == model.n_iter_
    assert np.diff(model.loss_curve_).max() < 1e-8


def test_a_step_that_would_raise_the_objective_is_shortened_and_counted():
    X, y = load_iris(return_X_y=True)
    plain = BLRClassifier(learning_rate=1.0, solver="von").fit(X, y)
    fast = BLRClassifier(solver="von").fit(X, y)
    assert plain.n_rejected_steps_ > 0
    assert np.diff(plain.loss_curve_).max() < 1e-8
    assert posterior_gap(fast, plain) < 0.01
    assert fast.n_iter_ < plain.n_iter_ / 2


@pytest.mark.parametrize("covariance_type", ["full", "block", "diag"])
@pytest.mark.parametrize("solver", ["von", "newton"])
@pytest.mark.parametrize("task", TASKS)
def test_minibatches_reach_the_full_batch_posterior(task, solver, covariance_type):
    X, y = make_table(task, 300)
    weight = np.random.default_rng(0).integers(0, 3, len(y))
    full = estimator_for(task, solver=solver, covariance_type=covariance_type)
    mini = estimator_for(task, **full.get_params()).set_params(batch_size=50, random_state=0)
    assert posterior_gap(mini.fit(X, y, weight), full.fit(X, y, weight)) < 0.1


def test_the_seed_decides_the_minibatches():
    X, y = make_table("binary")
    first, again, other = (
        BLRClassifier(batch_size=20, random_state=seed).fit(X, y).coef_ for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_minibatches_warn_when_stopped_short():
    model = BLRClassifier(batch_size=20, max_iter=2, learning_rate=0.01)
    with pytest.warns(ConvergenceWarning, match="2 epochs") as caught:
        model.fit(*make_table("binary"))
    assert caught[0].filename == __file__
    assert not model.converged_


@pytest.mark.parametrize("solver", ["von", "newton"])
def test_separable_classes_under_a_flat_prior_are_never_reported_as_converged(solver):
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = BLRClassifier(prior_precision=0, solver=solver).fit(SPLIT_X, SPLIT_Y)
    assert np.isfinite(model.predict_proba(SPLIT_X)).all()


def test_verbose_shows_a_progress_bar(capsys):
    X, y = make_table("binary")
    BLRClassifier().fit(X, y)
    assert capsys.readouterr() == ("", "")
    model = BLRClassifier(verbose=True).fit(X, y)
    assert f"Fitting: {model.n_iter_}step" in capsys.readouterr().err
