"""Targets and parameters that a likelihood cannot take."""

import numpy as np
import pytest

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.likelihoods import Gamma, NegativeBinomial, Poisson, Quantile, StudentT
from tests.tables import estimator_for, make_table


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("poisson", -1, "negative"),
        ("negative_binomial", -1, "negative"),
        ("gamma", 0, "positive"),
        ("gamma", -1, "positive"),
    ],
)
def test_a_target_outside_the_support(name, value, message, method):
    X, y = make_table(name)
    y[5] = value
    with pytest.raises(ValueError, match=rf"{message}.*row 5"):
        getattr(BLRRegressor(name), method)(X, y)


@pytest.mark.parametrize("quantile", [0, 1, -0.1, 90, np.nan, None, "median", [0.1, 0.9]], ids=str)
def test_a_quantile_outside_the_unit_interval(quantile):
    with pytest.raises(ValueError, match="quantile must be between 0 and 1"):
        BLRRegressor(Quantile(quantile)).fit(*make_table("quantile"))


@pytest.mark.parametrize(
    ("likelihood", "name"),
    [
        (StudentT(df=0), "df"),
        (StudentT(scale=np.inf), "scale"),
        (NegativeBinomial(-1), "dispersion"),
        (Gamma("auto"), "shape"),
    ],
)
def test_a_parameter_that_is_not_positive(likelihood, name):
    with pytest.raises(ValueError, match=f"likelihood__{name} must be None or a positive"):
        BLRRegressor(likelihood).fit(*make_table("gamma"))


@pytest.mark.parametrize("name", ["probit", "hinge"])
def test_three_classes_for_a_binary_loss(name):
    with pytest.raises(ValueError, match=r"binary.*3 classes"):
        BLRClassifier(name).fit(*make_table("softmax"))


@pytest.mark.parametrize("name", ["quantile", "hinge"])
def test_newton_s_method_at_a_kink(name):
    with pytest.raises(ValueError, match="second derivative"):
        estimator_for(name, solver="newton").fit(*make_table(name))


@pytest.mark.parametrize("model", [BLRClassifier(Poisson()), BLRRegressor("probit")], ids=str)
def test_a_likelihood_for_the_other_task(model):
    with pytest.raises(ValueError, match="likelihood must be"):
        model.fit(*make_table("binary"))
