"""What every row of the table owes its users, on linear models and networks."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr import BLRClassifier, BLRRegressor, rule, solvers, summary
from sklearn_blr.solvers.table import SOLVER_SPECS
from tests.tables import MINIBATCH_SOLVERS, TASKS, estimator_for, make_table, mean_and_std

NETWORK_SOLVERS = ("gauss_newton", *MINIBATCH_SOLVERS)
short = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@short
@pytest.mark.parametrize("sizes", [(), 4])
@pytest.mark.parametrize("solver", NETWORK_SOLVERS)
@pytest.mark.parametrize("task", TASKS)
def test_nothing_learns_without_the_one_update(monkeypatch, task, solver, sizes):
    X, y = make_table(task, 40)

    def depends_on_the_rows():
        model = estimator_for(task, solver=solver, hidden_layer_sizes=sizes, max_iter=4)
        one, other = (
            model.set_params(random_state=0).fit(X, labels).posterior_.mean
            for labels in (y, y[::-1])
        )
        return not np.allclose(one, other, rtol=0, atol=1e-12)

    assert depends_on_the_rows()
    monkeypatch.setattr(rule, "blend", lambda current, target, rate: current)
    assert not depends_on_the_rows()


@cache
def split_and_scores(task):
    """Return training and test rows, and the scores of guessing and of the default linear model."""
    X, y = make_table(task, 1200, 8)
    train, test = (X[:400], y[:400]), (X[400:], y[400:])
    chance = 0 if task == "regression" else np.bincount(y).max() / len(y)
    return train, test, chance, estimator_for(task).fit(*train).score(*test)


@short
@pytest.mark.parametrize("sizes", [(), 16])
@pytest.mark.parametrize("solver", NETWORK_SOLVERS)
@pytest.mark.parametrize("task", TASKS)
def test_every_solver_learns_at_its_default_rate(task, solver, sizes):
    train, test, chance, best = split_and_scores(task)
    max_iter = 60 if solver == "bayesbinn" else 20
    model = estimator_for(task, solver=solver, hidden_layer_sizes=sizes, max_iter=max_iter)
    score = model.set_params(random_state=0).fit(*train).score(*test)
    assert model.solver_ == solver
    assert score - chance > (0.5 if solver == "bayesbinn" else 0.8) * (best - chance)


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_ivon_finds_the_mean_field_posterior(task):
    X, y = make_table(task, 300)
    model = estimator_for(task, solver="ivon", random_state=0).fit(X, y)
    ours, exact = model.posterior_, estimator_for(task, covariance_type="diag").fit(X, y).posterior_
    assert_allclose((ours.mean - exact.mean) / exact.std, 0, atol=0.25)
    assert_allclose(ours.std, exact.std, rtol=0.2)


@pytest.mark.parametrize("solver", ["sgd", "rmsprop", "adam"])
def test_a_point_solver_finds_the_mode_and_says_that_it_has_no_posterior(solver):
    X, y = make_table("binary", 300)
    model = BLRClassifier(solver=solver, random_state=0).fit(X, y)
    mode = BLRClassifier(solver="newton", prior_precision=1).fit(X, y)
    assert_allclose(model.coef_, mode.coef_, atol=0.02)
    assert model.elbo_ is model.covariance_type_ is None
    for ask in (lambda: model.predict_proba(X, return_std=True), lambda: summary(model)):
        with pytest.warns(UserWarning, match="learns no posterior"):
            ask()


@short
def test_bayesbinn_has_binary_weights_and_reads_digits():
    X, y = load_digits(return_X_y=True)
    model = BLRClassifier(hidden_layer_sizes=50, solver="bayesbinn", max_iter=60, random_state=0)
    assert model.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    assert set(model.posterior_.sample(5, 0).ravel()) == {-1, 1}


@short
def test_dropout_draws_drop_whole_units():
    solver = solvers.Dropout(dropout_rate=0.3)
    model = BLRClassifier(hidden_layer_sizes=5, solver=solver, max_iter=3, random_state=0)
    draws = model.fit(*make_table("softmax")).posterior_.sample(2000, 0)
    dropped = draws[:, 25:].reshape(-1, 3, 6) == 0
    assert (draws[:, :25] != 0).all()
    assert (dropped == dropped[:, :1]).all()
    assert_allclose(dropped[:, 0].mean(axis=0), [0.3] * 5 + [0], atol=0.04)
    assert_allclose(np.cov(draws.T), model.posterior_.covariance(), atol=0.1 * draws.var(0).max())


@pytest.mark.parametrize("sizes", [(), 8])
@pytest.mark.parametrize("solver", MINIBATCH_SOLVERS)
def test_a_rate_that_diverges_is_named(solver, sizes):
    solver = SOLVER_SPECS[solver].parameters(schedule="constant")
    model = BLRRegressor(solver=solver, hidden_layer_sizes=sizes, learning_rate=1e6, max_iter=20)
    with pytest.raises(ValueError, match=r"diverged: learning_rate=1e\+06"):
        model.set_params(random_state=0).fit(*make_table("regression"))
    assert not hasattr(model, "posterior_")


@pytest.mark.parametrize("solver", NETWORK_SOLVERS)
def test_a_fit_that_stops_short_says_so(solver):
    model = BLRRegressor(hidden_layer_sizes=8, solver=solver, max_iter=2, learning_rate=1e-4)
    with pytest.warns(ConvergenceWarning, match="did not converge in 2"):
        model.set_params(random_state=0).fit(*make_table("regression", 1000))
    assert not model.converged_


@pytest.mark.parametrize(
    ("solver", "rate"), [("ivon", 1e-7), ("vogn", 1e-7), ("vadam", 1e-4), ("bayesbinn", 30)]
)
def test_noisy_draws_do_not_pass_a_failed_fit_as_converged(solver, rate):
    model = BLRRegressor(hidden_layer_sizes=5, solver=solver, learning_rate=rate, max_iter=60)
    with pytest.warns(ConvergenceWarning):
        model.set_params(random_state=0).fit(*make_table("regression", 60))


@short
@pytest.mark.parametrize("warm_start", [False, True])
@pytest.mark.parametrize("solver", ["gauss_newton", "ivon", "bayesbinn"])
def test_an_interrupted_fit_leaves_the_estimator_as_it_was(monkeypatch, solver, warm_start):
    X, y = make_table("softmax")
    model = BLRClassifier(hidden_layer_sizes=4, solver=solver, max_iter=5, warm_start=warm_start)
    before, blend, calls = mean_and_std(model.fit(X, y), X), rule.blend, iter(range(4))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return blend(*arguments)

    monkeypatch.setattr(rule, "blend", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.fit(2 * X, y[::-1])
    assert_equal(mean_and_std(model, X), before)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"solver": "von"}, "only linear models.*'gauss_newton'"),
        ({"solver": "newton"}, "only linear models.*'ivon'"),
        ({"solver": "ivon", "covariance_type": "full"}, "covariance_type.*'gauss_newton'"),
        ({"solver": "gauss_newton", "covariance_type": "diag"}, "covariance_type.*'ivon'"),
        ({"solver": "gauss_newton", "batch_size": 10}, "batch_size.*'ivon'"),
        ({"solver": "gauss_newton", "hidden_layer_sizes": (80, 80)}, "5,000 weights.*'ivon'"),
        ({"hidden_layer_sizes": (4000, 4000)}, "hidden_layer_sizes.*10,000,000"),
        ({"prior_precision": 0}, "prior_precision=0.*'adam'"),
        ({"hidden_layer_sizes": (), "solver": "bayesbinn", "prior_precision": 0}, "cannot be 0"),
        ({"hidden_layer_sizes": (3, 0)}, "hidden_layer_sizes"),
        ({"hidden_layer_sizes": 2.5}, "hidden_layer_sizes"),
        ({"hidden_layer_sizes": "50"}, "hidden_layer_sizes"),
        ({"activation": "swish"}, "activation.*tanh"),
        ({"solver": solvers.Adam(momentum=1)}, "solver__momentum"),
        ({"solver": solvers.Dropout(dropout_rate=1)}, "solver__dropout_rate"),
        ({"solver": solvers.IVON(schedule="step")}, "solver__schedule.*cosine"),
        ({"solver": solvers.IVON(spread=0)}, "solver__spread"),
        ({"solver": solvers.SGD(preconditioner=[1, 2])}, "solver__preconditioner.*25 positive"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_any_step(monkeypatch, parameters, message):
    monkeypatch.setattr(rule, "blend", None)
    with pytest.raises(ValueError, match=message):
        BLRClassifier(**{"hidden_layer_sizes": 4} | parameters).fit(*make_table("binary"))
