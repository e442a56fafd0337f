"""A fitted mixture answers as it was fitted, whatever parameters are set afterwards."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
from numpy.testing import assert_equal
from sklearn.metrics import get_scorer
from sklearn.utils import get_tags

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, BLRRegressor, summary
from sklearn_blr.metrics import log_density_scorer
from tests.tables import estimator_for, make_table

METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")
DRAWS = ("sample_y", "sample_proba")


def answers(model, X, y):
    found = {name: getattr(model, name)(X) for name in METHODS if hasattr(model, name)}
    found |= {name: getattr(model, name)(X, 2, 0) for name in DRAWS if hasattr(model, name)}
    found |= {name: value for name, value in vars(model).items() if name.endswith("_")}
    found["posterior_"] = model.posterior_.mean, model.posterior_.std
    found["estimators_"] = [(repr(each), each.predict(X)) for each in model.estimators_]
    scorer = get_scorer("r2" if hasattr(model, "sample_y") else "neg_log_loss")
    scores = model.score(X, y), scorer(model, X, y), log_density_scorer(model, X, y)
    return found, scores, dict(summary(model)), repr(get_tags(model))


@pytest.mark.parametrize("task", ["regression", "binary", "poisson"])
def test_no_answer_reads_a_later_parameter(task):
    X, y = make_table(task, 40, 2)
    estimator = estimator_for(task)
    if task == "poisson":
        estimator.exposure_col, X = 0, np.exp(X / 2)
    fitted = BLRMixtureOptimizer(estimator, n_components=2, random_state=0).fit(X, y)
    expected = answers(fitted, X, y)
    # No parameter accepts this value, so whatever read one would fail or change.
    changes = [{name: "unusable"} for name in fitted.get_params(deep=True)]
    others = None, BLRRegressor(), BLRClassifier(), BLRClassifier("hinge")
    changes += [{"estimator": other} for other in others]
    changes += [{"estimator__likelihood": "hinge"}, {"estimator__prior__groups": [0, 1]}]
    for change in changes:
        model = deepcopy(fitted).set_params(**change)
        assert_equal(answers(model, X, y), expected, err_msg=str(change))
        if "estimator" in change:
            assert_equal(answers(pickle.loads(pickle.dumps(model)), X, y), expected)


def test_a_new_fit_takes_the_new_estimator():
    X, y = make_table("binary", 40, 2)
    model = BLRMixtureOptimizer(n_components=2, random_state=0).fit(X, y)
    model.set_params(estimator=BLRRegressor()).fit(X, y)
    assert get_tags(model).estimator_type == "regressor"
    assert hasattr(model, "sample_y")
    assert not hasattr(model, "predict_proba")
    assert not hasattr(model, "classes_")
