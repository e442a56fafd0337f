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
    save,
)
from tests.latent.models import MODELS, X, Y, answers, fitted, rows_for

KINDS = (BLRKalmanRegressor, BLRHiddenMarkovModel, BLRGaussianMixture, BLRExpertAggregator)
SAVED = Path(__file__).parents[1] / "data" / "latent_format_3"


# A hidden Markov model's predictions depend on the order of the rows and on their neighbours. The
# two checks that assume otherwise pass, but only because they set n_components=1.
@parametrize_with_checks([kind() for kind in KINDS])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", KINDS)
def test_column_names_and_the_docstring(kind):
    check_dataframe_column_names_consistency(kind.__name__, kind())
    test = doctest.DocTestParser().get_doctest(kind.__doc__, {}, "example", None, 0)
    assert doctest.DocTestRunner().run(test) == (0, len(test.examples))


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("name", MODELS)
def test_nothing_is_learnt_without_the_rule(monkeypatch, name):
    learnt = answers(fitted(name))
    monkeypatch.setattr("sklearn_blr.rule.blend", lambda current, target, rate: current)
    assert np.abs(answers(fitted(name)) - learnt).max() > 0.01


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_goes_on_as_the_original_does(tmp_path, name):
    model = fitted(name)
    save(model, tmp_path / "model.npz")
    copies = load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))
    expected = answers(model)
    for copy in copies:
        assert_allclose(answers(copy), expected, rtol=1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_released_files_open(name):
    expected = json.loads((SAVED / "expected.json").read_text())[name]
    for model in (load(SAVED / f"{name}.npz"), pickle.loads((SAVED / f"{name}.pkl").read_bytes())):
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


@pytest.mark.parametrize("name", [name for name in MODELS if isinstance(MODELS[name], KINDS)])
def test_parameters_that_are_set_after_a_fit_change_no_result(name):
    model = fitted(name)
    rows = rows_for(model)

    def results():
        found = [model.predict(rows), model.score(rows, Y)]
        for method in ("predict_proba", "score_samples", "bic", "aic", "forecast"):
            found += [getattr(model, method)(rows)] if hasattr(model, method) else []
        found += model.predict(rows, return_std=True) if hasattr(model, "forecast") else []
        return [*found, model.sample(5, 0) if hasattr(model, "sample") else None]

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
