"""`to_arviz` gives draws that belong together."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sklearn_blr import BLRClassifier, BLRRegressor, leave_one_out, to_arviz
from sklearn_blr.likelihoods import Gaussian
from tests.terms.simulated import schools

with warnings.catch_warnings(action="ignore"):  # ArviZ announces its next version on import.
    pytest.importorskip("arviz")

X, y = schools(120, 5)


def test_the_log_likelihood_is_that_of_the_drawn_weights():
    model = BLRRegressor().fit(X, y)
    data = to_arviz(model, X, y, n_samples=2000)
    draws = data.posterior
    assert list(draws["feature"].values) == list(model.coef_names_)
    assert_allclose(draws["coef"].std(("chain", "draw")), model.coef_std_, rtol=0.1)
    row = X.iloc[0]
    values = {"age": row["age"], "hours": row["hours"], f"school[{row['school']}]": 1}
    values["treated[yes]"] = row["treated"] == "yes"
    f = draws["intercept"] + sum(v * draws["coef"].sel(feature=k) for k, v in values.items())
    assert_allclose(data.log_likelihood["y"][..., 0], stats.norm.logpdf(y[0], f, draws["scale"]))


def test_importance_sampling_of_the_draws_gives_leave_one_out():
    """The noise is given, because `leave_one_out` does not learn it again without each row."""
    model = BLRRegressor(Gaussian(scale=1.0)).fit(X, y)
    logs = to_arviz(model, X, y).log_likelihood["y"].values
    left_out = -np.log(np.mean(np.exp(-logs), axis=(0, 1)))
    assert abs(left_out.sum() - leave_one_out(model, X, y)["log_density"].sum()) < 0.5


def test_a_classifiers_draws_are_its_labels():
    labels = np.where(y > np.median(y), "high", "low")
    model = BLRClassifier(solver="von").fit(X, labels)
    drawn = to_arviz(model, X, n_samples=2000).posterior_predictive["y"].values
    assert_allclose(np.mean(drawn == "low", axis=(0, 1)), model.predict_proba(X)[:, 1], atol=0.05)
