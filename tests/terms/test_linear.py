"""`Linear` and unnamed categorical columns, against closed forms and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from sklearn_blr import BLRRegressor
from sklearn_blr.likelihoods import Gaussian
from sklearn_blr.terms import Group, Linear
from tests.terms.simulated import schools


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1), (1e-6, 1e4), (1e5, 1e-3)])
def test_a_given_prior_gives_the_conjugate_answer_in_any_units(x_unit, y_unit, standardize):
    rng = np.random.default_rng(0)
    X = rng.normal(5, 1, (12, 2))
    X, y = X * x_unit, (X @ [1, -1] + rng.normal(size=12)) * y_unit
    mean, std = np.array([[0.3, -2], [0.2, 0.5]]) * y_unit / x_unit
    model = BLRRegressor(
        Gaussian(scale=y_unit), terms=[Linear([0, 1], mean, std)], standardize=standardize
    ).fit(X, y)
    centered = (X - X.mean(axis=0)) / y_unit
    covariance = np.linalg.inv(centered.T @ centered + np.diag(std**-2))
    assert_allclose(model.coef_, covariance @ (centered.T @ y / y_unit + mean / std**2), rtol=1e-7)
    assert_allclose(model.coef_std_, np.sqrt(np.diag(covariance)), rtol=1e-7)


def test_categories_are_compared_with_the_first_level_as_in_least_squares():
    X, y = schools()
    model = BLRRegressor(terms=[Linear(list(X))]).fit(X, y)
    peer = smf.ols("y ~ age + hours + school + treated", X.assign(y=y)).fit()
    names = [name.replace("[", "[T.") for name in model.coef_names_]
    assert_allclose(model.coef_, peer.params[names], rtol=1e-7)
    assert_allclose(model.coef_std_, peer.bse[names], rtol=0.01)


def test_an_unnamed_text_column_is_a_group_and_a_missing_value_is_a_level():
    X, y = schools()
    X["school"] = X["school"].where(X["school"] != "s0")
    plain, named = (BLRRegressor(terms=terms).fit(X, y) for terms in (None, [Group("school")]))
    assert {"school[missing]", "treated[yes]"} <= set(plain.coef_names_)
    assert_allclose(plain.predict(X, return_std=True), named.predict(X, return_std=True))


def test_a_network_one_hot_encodes_categories():
    X, y = schools(60, 3)
    X = X.drop(columns="treated")
    network = BLRRegressor(hidden_layer_sizes=2, random_state=0)
    dummies = pd.get_dummies(X).astype(float)
    assert_allclose(network.fit(X, y).predict(X), network.fit(dummies, y).predict(dummies))
