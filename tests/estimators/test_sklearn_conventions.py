import doctest

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.likelihoods import Gaussian
from sklearn_blr.metrics import log_density_scorer
from sklearn_blr.solvers import VON, Newton
from tests.tables import make_table, mean_and_std

# These checks fit one table in many containers, and do not compare the fits.
ONE_TABLE = ("check_estimator_sparse", "check_classifiers_train", "check_regressors_train")


@pytest.mark.filterwarnings("ignore:Can't check dok sparse matrix")
@parametrize_with_checks([BLRRegressor(), BLRClassifier()])
def test_estimator_checks(estimator, check, shared_chains):
    shared_chains.repeats_run = not check.func.__name__.startswith(ONE_TABLE)
    check(estimator)


@pytest.mark.filterwarnings("ignore:Can't check dok sparse matrix", "ignore:y is overdispersed")
@parametrize_with_checks(
    [*map(BLRRegressor, ["poisson", "student_t"]), *map(BLRClassifier, ["probit", "hinge"])]
)
def test_estimator_checks_with_other_likelihoods(estimator, check, shared_chains):
    shared_chains.repeats_run = not check.func.__name__.startswith(ONE_TABLE)
    if check.func.__name__ == "check_estimator_sparse_matrix":
        pytest.skip("Slow, and it fits the same tables as check_estimator_sparse_array.")
    if check.func.__name__ == "check_regressor_multioutput" and estimator.likelihood == "poisson":
        pytest.skip("It ignores the tag positive_only, and gives negative counts.")
    check(estimator)


@pytest.mark.parametrize("estimator", [BLRRegressor(), BLRClassifier()])
def test_column_names(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("estimator", [BLRRegressor, BLRClassifier])
def test_docstring_examples(estimator):
    test = doctest.DocTestParser().get_doctest(estimator.__doc__, {}, "example", None, 0)
    assert doctest.DocTestRunner().run(test) == (0, len(test.examples))


@pytest.mark.parametrize("routing", [True, False])
def test_prediction_keywords_pass_through_a_pipeline(routing):
    with config_context(enable_metadata_routing=routing):
        X, y = make_table("regression")
        pipeline = make_pipeline(StandardScaler(), BLRRegressor()).fit(X, y)
        alone = BLRRegressor().fit(X, y)
        for keywords in ({"return_std": True}, {"quantiles": [0.1], "epistemic": True}):
            assert_allclose(pipeline.predict(X, **keywords), alone.predict(X, **keywords))
        X, y = make_table("binary")
        pipeline = make_pipeline(StandardScaler(), BLRClassifier()).fit(X, y)
        expected = mean_and_std(BLRClassifier().fit(X, y), X)
        assert_allclose(pipeline.predict_proba(X, return_std=True), expected)
        assert pipeline.predict_proba(X, quantiles=[0.1]).shape == (len(X), 2, 1)


def test_a_likelihood_s_parameters_can_be_searched_and_are_not_changed():
    X, y = make_table("regression")
    grid = {"likelihood__scale": [0.1, 1.0, 10.0]}
    search = GridSearchCV(BLRRegressor(Gaussian()), grid, scoring=log_density_scorer).fit(X, y)
    assert search.best_estimator_.likelihood_.scale == 1.0
    model = BLRRegressor(Gaussian()).fit(X, y)
    assert model.likelihood.scale is None
    assert model.likelihood_.scale == pytest.approx(1, abs=0.15)


def test_solver_objects():
    X, y = make_table("softmax")
    named = BLRClassifier(solver="newton").fit(X, y)
    assert np.array_equal(clone(named).set_params(solver=Newton()).fit(X, y).coef_, named.coef_)
    default, finer = (BLRClassifier(solver=s).fit(X, y) for s in ("von", VON(n_points=4096)))
    assert (named.solver_, default.solver_, finer.solver_) == ("newton", "von", "von")
    assert 0 < np.abs(default.coef_ - finer.coef_).max() < 1e-3


def test_a_part_given_by_name_takes_nested_parameters():
    search = GridSearchCV(
        BLRRegressor(), {"likelihood__scale": [0.1, 1, 10]}, scoring=log_density_scorer
    )
    assert search.fit(*make_table("regression")).best_params_ == {"likelihood__scale": 1}
    model = BLRClassifier().set_params(solver="adam", solver__momentum=0.5)
    assert (type(model.solver).__name__, model.solver.momentum) == ("Adam", 0.5)
