import doctest
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_expit, logsumexp
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.datasets import load_breast_cancer, load_iris, make_friedman1
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from sklearn_blr import (
    BLRClassifier,
    BLRMixtureOptimizer,
    BLRRegressor,
    families,
    predict_dist,
    rule,
)
from sklearn_blr.families.covariance import DenseMatrix, DiagonalMatrix
from sklearn_blr.inference.mixture.overlap import (
    log_densities,
    log_responsibilities,
    overlap,
    overlap_points,
)
from sklearn_blr.metrics import log_density_scorer, neg_crps_scorer
from tests.tables import SPLIT_X, SPLIT_Y, TASKS, estimator_for, make_table, unit_classifier

AROUND_BOTH = [BLRMixtureOptimizer(), BLRMixtureOptimizer(BLRRegressor(), n_components=2)]


@pytest.mark.filterwarnings("ignore:Can't check dok sparse matrix")
@parametrize_with_checks(AROUND_BOTH)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", AROUND_BOTH)
def test_column_names(estimator):
    check_dataframe_column_names_consistency("BLRMixtureOptimizer", estimator)


def test_the_docstring_example():
    test = doctest.DocTestParser().get_doctest(BLRMixtureOptimizer.__doc__, {}, "example", None, 0)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("temperature", [1.0, 2.0])
@pytest.mark.parametrize("learn_weights", [True, False])
def test_a_skewed_posterior_against_quadrature(learn_weights, temperature):
    w, step = np.linspace(-20, 60, 16001, retstep=True)
    log_joint = log_expit(np.outer(w, [2, 1, 1, 2])).sum(axis=1) / temperature
    log_joint += -0.05 * w**2 - np.log(20 * np.pi) / 2
    evidence, mass = logsumexp(log_joint) + np.log(step), np.exp(log_joint)
    std = np.sqrt(np.cov(w, aweights=mass, ddof=0))
    single = unit_classifier(prior_precision=0.1, temperature=temperature, solver="von")
    single.fit(SPLIT_X, SPLIT_Y)
    model = BLRMixtureOptimizer(single, learn_weights=learn_weights, tol=0.01).fit(SPLIT_X, SPLIT_Y)
    assert model.coef_std_.item() == pytest.approx(std, rel=0.03)
    assert single.coef_std_.item() < 0.93 * std
    assert model.elbo_ == pytest.approx(evidence, abs=0.01)
    assert (np.ptp(model.weights_) > 0.01) == learn_weights


@pytest.mark.parametrize(
    ("name", "load"), [("breast_cancer", load_breast_cancer), ("iris", load_iris)]
)
def test_standard_deviations_come_closer_to_nuts(name, load):
    reference = json.loads((Path(__file__).parents[2] / "data" / "nuts.json").read_text())
    X, y = load(return_X_y=True)
    single = BLRClassifier(prior_precision=1, solver="von").fit(scale(X), y)

    def error(model):
        std = np.column_stack([model.coef_std_, model.intercept_std_])
        return np.abs(std / reference["tables"][name]["std"] - 1).mean()

    assert error(BLRMixtureOptimizer(single).fit(scale(X), y)) < error(single)


@pytest.mark.parametrize("n_blocks", [1, 2, None])
def test_the_overlaps_site_against_finite_differences(n_blocks):
    rng, components = np.random.default_rng(0), []
    for _ in range(3):
        mean = rng.standard_normal(4) / 2
        if n_blocks is None:
            components.append(
                families.Gaussian(mean, DiagonalMatrix(rng.uniform(1, 2, 4)).factorize())
            )
        else:
            factor = rng.standard_normal((n_blocks, 4 // n_blocks, 12)) / 3
            components.append(families.Gaussian(mean, DenseMatrix(factor @ factor.mT).factorize()))
    log_weights, z, own = np.log([0.2, 0.3, 0.5]), overlap_points(4), components[1]

    def cost(shift):
        moved = own.with_shift(rule.Natural((shift, own.precision)))
        return -log_responsibilities(log_densities(components, moved, z)[0], log_weights)[1].mean()

    h = 1e-4 * np.eye(4)
    slope = [(cost(a) - cost(-a)) / 2e-4 for a in h]
    bend = np.array(
        [[cost(a + b) - cost(a - b) - cost(b - a) + cost(-a - b) for a in h] for b in h]
    )
    expected = {1: bend[None], 2: np.stack([bend[:2, :2], bend[2:, 2:]]), None: np.diag(bend)}
    linear, curvature = overlap(components, log_weights, 1, z)[0].parts
    assert_allclose(-linear, slope, atol=1e-6)
    assert_allclose(curvature.entries, expected[n_blocks] / 4e-8, atol=1e-5)


@pytest.mark.parametrize("covariance_type", ["block", "diag"])
def test_components_make_up_for_correlations_that_each_leaves_out(covariance_type):
    X, y = make_table("softmax", correlation=0.9)
    single = BLRClassifier(covariance_type=covariance_type).fit(X, y)
    model = BLRMixtureOptimizer(single).fit(X, y)
    assert single.elbo_ + 0.3 < model.elbo_ < single.elbo_ + np.log(4) + 0.1


def test_diagonal_components_approach_a_regressions_exact_posterior():
    X, y = make_table("regression", correlation=0.9)
    exact, single = (BLRRegressor(covariance_type=kind).fit(X, y) for kind in ("full", "diag"))
    model = BLRMixtureOptimizer(single).fit(X, y)
    assert np.all((model.coef_std_ > 1.1 * single.coef_std_) & (model.coef_std_ < exact.coef_std_))


@pytest.mark.parametrize("hidden", [(), 3])
@pytest.mark.parametrize("task", TASKS)
def test_one_component_is_the_estimator(task, hidden):
    X, y = make_table(task)
    single = estimator_for(task, hidden_layer_sizes=hidden, solver="gauss_newton", random_state=0)
    model = BLRMixtureOptimizer(single, n_components=1).fit(X, y)
    assert not hasattr(single, "posterior_")
    assert_array_equal(model.predict_dist(X).std(), single.fit(X, y).predict_dist(X).std())


def test_several_networks_predict_better_than_one():
    X, y = make_friedman1(600, noise=0.5, random_state=0)
    single = BLRRegressor(hidden_layer_sizes=10, activation="relu", random_state=0)
    model = BLRMixtureOptimizer(single).fit(X[:150], y[:150])
    scores = [log_density_scorer(each, X[150:], y[150:]) for each in model.estimators_]
    assert_array_equal(model.weights_, [0.2] * 5)
    assert log_density_scorer(model, X[150:], y[150:]) > np.mean(scores) + 0.05


@pytest.mark.parametrize("n_components", ["auto", 8, 11])
def test_two_tanh_units_have_eight_modes_of_equal_weight(n_components):
    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, (200, 1))
    y = np.tanh(2 * X[:, 0] + 3) - 0.6 * np.tanh(3 * X[:, 0] - 3) + rng.normal(0, 0.05, 200)
    network = BLRRegressor(hidden_layer_sizes=2, random_state=0)
    model = BLRMixtureOptimizer(network, n_components=n_components, learn_weights=True).fit(X, y)
    signs = [np.sign([*each.coefs_[0][0], *each.coefs_[1][:, 0]]) for each in model.estimators_]
    mode = np.unique(signs, axis=0, return_inverse=True)[1]
    assert_allclose(np.bincount(mode, model.weights_), [0.125] * 8, atol=0.01)
    first = model.estimators_[0]
    assert model.elbo_ == pytest.approx(first.elbo_ + np.log(8))
    for each in model.estimators_:
        assert_allclose(each.predict(X, True), first.predict(X, True), atol=1e-8)


def test_components_learn_only_through_the_rule(monkeypatch):
    model = BLRMixtureOptimizer(unit_classifier(), max_iter=3)
    monkeypatch.setattr(rule, "blend", lambda current, target, rate: current)
    with pytest.warns(ConvergenceWarning):
        model.fit(SPLIT_X, SPLIT_Y)
    assert np.ptp(model.weights_) == np.ptp([each.coef_std_ for each in model.estimators_]) == 0
    assert not model.converged_


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_in_a_pipeline_and_a_search(task):
    X, y = make_table(task, n_rows=60)
    pipeline = make_pipeline(StandardScaler(), BLRMixtureOptimizer(estimator_for(task)))
    scorer = neg_crps_scorer if task == "regression" else log_density_scorer
    grid = {"blrmixtureoptimizer__learning_rate": [0.3, 0.8]}
    search = GridSearchCV(pipeline, grid, scoring=scorer, cv=2, error_score="raise").fit(X, y)
    expected = getattr(search, "predict_proba", search.predict)(X)
    assert_allclose(predict_dist(search, X).mean(), expected)
    assert (is_regressor(search), is_classifier(search)) == (task == "regression", task == "binary")
    assert hasattr(pipeline[-1], "sample_y") != hasattr(pipeline[-1], "predict_proba")


def test_own_settings_replace_the_estimators_unless_left_alone():
    inner = BLRClassifier(temperature=2, learning_rate=0.4, random_state=3)
    model = BLRMixtureOptimizer(inner, learning_rate=0.6).fit(SPLIT_X, SPLIT_Y)
    used = model.estimators_[0]
    assert (used.temperature, used.learning_rate, used.random_state) == (2, 0.6, 3)
    assert inner.learning_rate == 0.4
    assert BLRMixtureOptimizer().set_params(estimator__prior_precision=2).estimator.prior_precision


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"estimator": LogisticRegression()}, "estimator must be"),
        ({"estimator": BLRClassifier(solver="adam")}, "estimator__solver"),
        (
            {
                "estimator": BLRClassifier(hidden_layer_sizes=2, solver="ivon"),
                "learn_weights": True,
            },
            "ELBO",
        ),
        ({"n_components": 0}, "n_components must be"),
        ({"n_components": 257}, "limited to 256"),
        ({"learn_weights": "yes"}, "learn_weights must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_a_refused_fit_leaves_the_model_as_it_was(parameters, message):
    model = BLRMixtureOptimizer().fit(SPLIT_X, SPLIT_Y)
    before = model.predict_proba(SPLIT_X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**parameters).fit(*make_table("softmax"))
    assert_array_equal(model.predict_proba(SPLIT_X), before)
    with pytest.raises(NotFittedError):
        predict_dist(clone(model), SPLIT_X)


def test_the_task_is_not_guessed_from_y():
    with pytest.raises(ValueError, match="BLRRegressor"):
        BLRMixtureOptimizer().fit(*make_table("regression"))
