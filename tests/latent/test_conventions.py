"""What these estimators share with the rest: scikit-learn's checks, the rule, and saved files."""

import doctest
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from sklearn.base import clone
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from sklearn_blr import (
    BLRExpertAggregator,
    BLRGaussianMixture,
    BLRHiddenMarkovModel,
    BLRKalmanRegressor,
    load,
    loop,
    save,
)
from sklearn_blr.estimators import kalman
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import Dense, DenseMatrix
from sklearn_blr.families.mixture import Categorical
from sklearn_blr.latent import markov, mixture
from sklearn_blr.latent.kalman import paths
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.online import OnlineGradient, OnlineNewton
from tests.latent.models import MODELS, X, Y, answers, fitted, rows_for

ESTIMATORS = (BLRKalmanRegressor, BLRHiddenMarkovModel, BLRGaussianMixture, BLRExpertAggregator)
SAVED = Path(__file__).parents[1] / "data" / "latent_format_3"


def reuse_kalman_fits(monkeypatch):
    """Run one Kalman fit for rows that a check gives several times, in different containers."""
    fit_drift, fits = kalman.fit_drift, {}

    def once(X, y, drift, settings, report):
        key = X.flags.writeable, pickle.dumps((X.dtype, X.tolist(), y.tolist(), drift, settings))
        if key not in fits:
            fits[key] = fit_drift(X, y, drift, settings, report)
        return fits[key]

    monkeypatch.setattr(kalman, "fit_drift", once)


# A hidden Markov model's predictions depend on the order of the rows and on their neighbours. The
# two checks that assume otherwise pass, but only because they set n_components=1.
@parametrize_with_checks([estimator_class() for estimator_class in ESTIMATORS])
def test_estimator_checks(monkeypatch, estimator, check):
    if any(name in repr(check) for name in ("check_regressors_train", "data_not_an_array")):
        reuse_kalman_fits(monkeypatch)
    check(estimator)


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_column_names_and_the_docstring(monkeypatch, estimator_class):
    reuse_kalman_fits(monkeypatch)
    check_dataframe_column_names_consistency(estimator_class.__name__, estimator_class())
    test = doctest.DocTestParser().get_doctest(estimator_class.__doc__, {}, "example", None, 0)
    assert doctest.DocTestRunner().run(test) == (0, len(test.examples))


def disable_the_rule(monkeypatch):
    monkeypatch.setattr("sklearn_blr.rule.blend", lambda current, target, rate: current)


def record_calls(monkeypatch, module, name):
    """Return a list that receives the arguments of each later call of this function."""
    function, calls = getattr(module, name), []

    def recorded(*arguments):
        calls.append(arguments)
        return function(*arguments)

    monkeypatch.setattr(module, name, recorded)
    return calls


@pytest.mark.parametrize("name", ["mixture", "mixture_vb"])
def test_without_the_rule_a_mixture_stays_at_its_start(monkeypatch, name):
    runs = record_calls(monkeypatch, mixture, "run")

    def distance_from_start():
        # The given means are poor, so that there is much to learn.
        model = clone(MODELS[name]).set_params(means_init=[[0, 0], [1, 6]])
        model.fit(X).partial_fit(X[:9])
        # A stream rescales the counts, and with them the influence of the priors.
        start = runs[-1][0].q.with_total_weight(len(X) + 9)
        return max(
            np.abs(model.weights_ - start.weights.mean).max(),
            np.abs(model.means_ - start.components.means).max(),
            np.abs(model.covariances_ - start.components.covariances.entries).max(),
        )

    assert distance_from_start() > 1e-3
    disable_the_rule(monkeypatch)
    assert distance_from_start() < 1e-9


@pytest.mark.parametrize("name", ["chain", "chain_counts", "chain_symbols"])
def test_without_the_rule_a_hidden_markov_model_stays_at_its_start(monkeypatch, name):
    runs = record_calls(monkeypatch, markov, "run")

    def distance_from_start():
        model, start = fitted(name), runs[-1][0].q
        pairs = [(model.startprob_, start.start.mean), (model.transmat_, start.transition.mean)]
        if hasattr(model, "covariances_"):
            pairs.append((model.means_, start.emissions.means))
            pairs.append((model.covariances_, start.emissions.covariances.entries))
        else:
            pairs.append((model.means_, start.emissions.mean))
        return max(np.abs(learnt - first).max() for learnt, first in pairs)

    assert distance_from_start() > 1e-3
    disable_the_rule(monkeypatch)
    assert distance_from_start() < 1e-9


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("name", ["kalman_counts", "kalman_outliers"])
def test_without_the_rule_a_kalman_model_keeps_its_first_sites(monkeypatch, name):
    """The first sites come from y, and the noise variances are learnt outside the rule."""
    smoothings = record_calls(monkeypatch, paths, "smooth")

    def distance_from_start():
        smoothings.clear()
        fitted(name)
        sites = np.array([arguments[2:] for arguments in smoothings])
        return np.abs(sites - sites[0]).max()

    assert distance_from_start() > 1e-3
    disable_the_rule(monkeypatch)
    assert distance_from_start() == 0


def test_a_gaussian_kalman_model_needs_no_step_of_the_rule(monkeypatch):
    """Its sites are known. test_kalman.py checks that the result equals one step at rate 1."""
    expected = fitted("kalman").coef_path_
    disable_the_rule(monkeypatch)
    assert np.array_equal(fitted("kalman").coef_path_, expected)


def test_the_online_newton_step_is_the_closed_form_of_the_rule():
    """The solver takes no step of the rule. Taking one for each row gives the same Gaussian."""
    q, online = Gaussian.unit(np.zeros(2), Dense()), OnlineNewton(np.zeros(2), np.eye(2), 1e6)
    for x, y in zip(X, Y, strict=True):
        site = Natural(((y - x @ q.mean) * x, DenseMatrix(np.outer(x, x)[None])))
        q = loop.step(q, q.natural() + site, 1.0)
        online = online.updated(x, x @ online.mean - y, 1.0)
    assert_allclose(online.mean, q.mean, rtol=1e-9)
    assert_allclose(online.covariance, q.covariance.dense(), rtol=1e-9)


def test_online_gradient_descent_is_the_closed_form_of_the_rule():
    """After t rows the precision is ``sqrt(t) / learning_rate`` in every direction."""
    q, online = Gaussian.unit(np.zeros(2), Dense()), OnlineGradient(np.zeros(2), 0.0, 1e6, 0.01)
    for t, (x, y) in enumerate(zip(X, Y, strict=True), start=1):
        target = q.diagonal_site((x @ q.mean - y) * x, np.full(2, t**0.5 / 0.01))
        q = loop.step(q, target, 1.0)
        online = online.updated(x, x @ online.mean - y, 1.0)
    assert_allclose(online.mean, q.mean, rtol=1e-9)


def test_the_experts_weights_are_the_closed_form_of_the_rule():
    """The estimator takes no step of the rule. Taking one for each row gives the same weights."""
    q, rate = Categorical.from_logits(np.zeros(2)), 0.002
    for losses in (X - Y[:, None]) ** 2:
        q = loop.step(q, q.natural() + Natural((-rate * losses,)), 1.0)
    assert_allclose(BLRExpertAggregator(learning_rate=rate).fit(X, Y).weights_, q.weights)


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_goes_on_as_the_original_does(tmp_path, name):
    model = fitted(name)
    save(model, tmp_path / "model.npz")
    copies = load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))
    for copy in copies:
        assert_allclose(copy.predict(rows_for(model)), model.predict(rows_for(model)), rtol=1e-12)
    # These young streams still refit their first rows, which a copy does not have.
    keeps_rows = name.startswith(("kalman", "ogd", "ons"))
    expected = answers(pickle.loads(pickle.dumps(model)) if keeps_rows else model)
    for copy in copies:
        assert_allclose(answers(copy), expected, rtol=1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_released_files_open(monkeypatch, name):
    # The release took a Kalman model's learnt process noise as known.
    monkeypatch.setattr("sklearn_blr.latent.kalman.fit.learnt_excess", lambda *arguments: None)
    expected = json.loads((SAVED / "expected.json").read_text())[name]
    for model in (load(SAVED / f"{name}.npz"), pickle.loads((SAVED / f"{name}.pkl").read_bytes())):
        if name.startswith("mixture"):  # The release took one step of online EM, at this rate.
            model.set_params(learning_rate=(8 / 56) ** 0.7)
        assert_allclose(answers(model), expected, rtol=1e-3, atol=1e-6)


OTHER_VALUES = {
    "likelihood": "gamma",
    "loss": "log_loss",
    "solver": "vb",
    "covariance_type": "tied",
    "device": "cpu",
    "fit_intercept": False,
    "warm_start": True,
    "verbose": True,
}


@pytest.mark.parametrize("name", [name for name in MODELS if isinstance(MODELS[name], ESTIMATORS)])
def test_parameters_that_are_set_after_a_fit_change_no_result(name):
    model = fitted(name)
    rows = rows_for(model)

    def results():
        values = [model.predict(rows), model.score(rows, Y)]
        for method in ("predict_proba", "score_samples", "bic", "aic", "forecast"):
            values += [getattr(model, method)(rows)] if hasattr(model, method) else []
        values += model.predict(rows, return_std=True) if hasattr(model, "forecast") else []
        return [*values, model.sample(5, 0) if hasattr(model, "sample") else None]

    before = results()
    model.set_params(**{key: OTHER_VALUES.get(key, 7) for key in model.get_params(deep=False)})
    assert_equal(results(), before)


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize(
    "model",
    [
        BLRKalmanRegressor(),
        BLRKalmanRegressor("quantile"),
        BLRHiddenMarkovModel(n_init=2, tol=0, random_state=0),
        BLRGaussianMixture(2, n_init=2, tol=0, random_state=0),
    ],
)
def test_n_iter_is_at_most_max_iter(model):
    model = clone(model).set_params(max_iter=3).fit(X, Y)
    assert model.n_iter_ <= 3
    assert getattr(model, "partial_fit", model.fit)(X, Y).n_iter_ <= 3
