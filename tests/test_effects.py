"""`effect` and `contrast`, against statsmodels and the posterior's own covariance."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_blr import BLRClassifier, BLRRegressor, contrast, effect, summary
from sklearn_blr.terms import Group, Linear
from tests.terms.simulated import as_numbers, school_terms, schools

X, y = schools()


@pytest.fixture(scope="module")
def model():
    return BLRRegressor(terms=school_terms()).fit(X, y)


@pytest.mark.parametrize("likelihood", ["logistic", "poisson"])
def test_effects_are_statsmodels_marginal_effects_under_a_flat_prior(likelihood):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(50, 10, 600), rng.integers(2, size=600)])
    f = rows @ [0.05, 0.5] - 2.5
    if likelihood == "poisson":
        target, ours, peer = rng.poisson(np.exp(f)), BLRRegressor("poisson"), sm.Poisson
    else:
        target, ours, peer = 1 * (f > rng.logistic(size=600)), BLRClassifier(), sm.Logit
    ours = make_pipeline(StandardScaler(), ours.set_params(prior_precision=0)).fit(rows, target)
    theirs = peer(target, sm.add_constant(rows)).fit(disp=0).get_margeff(dummy=True)
    found = effect(ours, rows, 0), effect(ours, rows, 1, (0, 1))
    assert np.abs(([e.mean() for e in found] - theirs.margeff) / theirs.margeff_se).max() < 0.1
    assert_allclose([e.std() for e in found], theirs.margeff_se, rtol=0.04)


def test_a_contrast_is_that_of_least_squares():
    rows = as_numbers(X)[0]
    ours = contrast(BLRRegressor(terms=[Linear(range(4))]).fit(rows, y), {"x0": 1, "x3": -2})
    theirs = sm.OLS(y, sm.add_constant(rows)).fit().t_test([0, 1, 0, 0, -2])
    assert_allclose(ours.interval(0.95), theirs.conf_int()[0], rtol=2e-3)
    assert_allclose(ours.cdf(ours.interval(0.8)), [0.1, 0.9], atol=1e-6)
    draws = ours.sample(10_000, 0)
    assert_allclose([draws.mean(), draws.std()], [ours.mean(), ours.std()], rtol=0.03)


def test_the_effect_of_a_linear_term_is_its_weight_on_any_rows(model):
    table, at = summary(model), list(model.coef_names_).index("treated[yes]")
    for rows in X, X[X["treated"] == "yes"]:
        found = effect(model, rows, "treated")
        assert_allclose(found.interval(0.95), [table["low"][at], table["high"][at]], rtol=1e-6)


def test_a_slope_is_averaged_over_the_rows_own_levels(model):
    shares = X["school"].value_counts(normalize=True)
    weights = {"hours": 1} | {f"school[{level}]: hours": s for level, s in shares.items()}
    assert_allclose(effect(model, X, "hours").interval(), contrast(model, weights).interval())


def test_the_effects_on_all_classes_cancel():
    classes = np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))
    found = effect(BLRClassifier(solver="von").fit(X, classes), X[:20], "hours").mean()
    assert found[0] < 0 < found[2]
    assert abs(found.sum()) < 1e-6


def test_bad_questions_are_refused(model):
    with pytest.raises(ValueError, match="'school' holds categories, so it has no slope"):
        effect(model, X, "school")
    with pytest.raises(ValueError, match="'s99' is none of them"):
        effect(model, X, "school", ("s0", "s99"))
    with pytest.raises(ValueError, match="'school' is not the name of exactly one"):
        contrast(model, {"school": 1})
    rows = as_numbers(X)[0]
    with pytest.raises(ValueError, match="2 holds categories"):
        effect(BLRRegressor(terms=[Group(2)]).fit(rows, y), rows, 2)
