"""A learnt precision for each group of columns."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from sklearn_blr import BLRRegressor, priors
from tests.tables import estimator_for, make_table, posterior_gap, unit_regressor

LABELS = [None] + ["shop"] * 12 + ["week"] * 8


def crossed_factors():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x": rng.normal(size=200), "shop": rng.integers(12, size=200), "week": np.arange(200) % 8}
    )
    effects = rng.normal(0, 2, 12)[table.shop] + rng.normal(0, 0.7, 8)[table.week]
    y = 5 + table.x.to_numpy() + effects + rng.normal(size=200)
    return table, np.c_[table.x, np.eye(12)[table.shop], np.eye(8)[table.week]], y


def grouped(groups, **parameters):
    return BLRRegressor(prior=priors.Gaussian(groups), **parameters)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_variance_components_are_mixedlm_s(convert):
    table, X, y = crossed_factors()
    model = grouped(LABELS, standardize=False, solver="von").fit(convert(X), y)
    components = {name: f"0 + C({name})" for name in ("shop", "week")}
    peer = smf.mixedlm("y ~ x", table.assign(y=y), groups=np.zeros(200), vc_formula=components)
    peer = peer.fit(reml=True)
    assert list(model.prior_precision_) == ["shop", "week"]
    assert_allclose([1 / model.prior_precision_[n] for n in components], peer.vcomp, rtol=0.01)
    assert model.likelihood_.scale**2 == pytest.approx(peer.scale, rel=0.01)
    assert_allclose([model.intercept_, model.coef_[0]], peer.fe_params, rtol=1e-3)
    assert_allclose([model.intercept_std_, model.coef_std_[0]], peer.bse_fe, rtol=0.02)
    assert_allclose(model.coef_[1:], peer.random_effects[0], atol=0.01)


def test_a_function_labels_the_columns_that_an_encoder_makes():
    table, X, y = crossed_factors()
    encoder = make_column_transformer(
        ("passthrough", ["x"]),
        (OneHotEncoder(sparse_output=False), ["shop", "week"]),
        verbose_feature_names_out=False,
    )
    model = grouped(lambda name: name.split("_")[0] if "_" in name else None)
    make_pipeline(encoder, model).set_output(transform="pandas").fit(table, y)
    assert model.prior_precision_ == pytest.approx(grouped(LABELS).fit(X, y).prior_precision_)


def test_labels_may_come_from_a_frame():
    _, X, y = crossed_factors()
    model = grouped(pd.Series([None] + [1] * 12 + [2] * 8)).fit(X, y)
    assert posterior_gap(model, grouped(LABELS).fit(X, y)) < 1e-9


def test_features_without_a_label_are_not_shrunk():
    X, y = make_table("regression")
    flat, peer = grouped([None] * 4).fit(X, y), sm.OLS(y, np.c_[X, np.ones(len(y))]).fit()
    assert_allclose(flat.posterior_.mean, peer.params)
    assert flat.likelihood_.scale == pytest.approx(np.sqrt(peer.scale), rel=1e-3)
    fixed = unit_regressor(prior=priors.Gaussian([None, "a", "a", None]), prior_precision=50)
    expected = unit_regressor(prior_precision=[0, 50, 50, 0]).fit(X, y)
    assert posterior_gap(fixed.fit(X, y), expected) < 1e-8


@pytest.mark.parametrize("task", ["regression", "binary", "softmax", "poisson", "student_t"])
def test_a_group_of_noise_is_shrunk_and_its_precision_reproduces_the_fit(task):
    X, y = make_table(task, 200, 3, seed=1)
    X, labels = np.c_[X, np.random.default_rng(5).normal(size=(200, 8))], [*"aaa", *"b" * 8]
    model = estimator_for(task, prior=priors.Gaussian(labels), solver="von").fit(X, y)
    assert model.prior_precision_["b"] > 10 * model.prior_precision_["a"]
    precisions = [model.prior_precision_[name] for name in labels]
    fixed = estimator_for(task, prior_precision=precisions, solver="von")
    assert posterior_gap(fixed.fit(X, y), model) < 0.05


def test_a_network_shrinks_a_group_of_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 4))
    y = np.sin(2 * X[:, 0]) + 0.1 * rng.normal(size=150)
    model = grouped(["signal"] + ["noise"] * 3, hidden_layer_sizes=4, random_state=0).fit(X, y)
    assert model.prior_precision_["noise"] > 10 * model.prior_precision_["signal"]
    sizes = np.linalg.norm(model.coefs_[0], axis=1)
    assert sizes[1:].max() < 0.1 * sizes[0]
    assert model.score(X, y) > 0.95


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (["a", "b"], "2 labels, but X has 4 features"),
        ("abcd", "one label for each feature"),
        ({"a": [0, 1], "b": [2, 3]}, "one label for each feature"),
        ([[0], [1], [2], [3]], "one label for each feature"),
        (str.upper, "feature names, but X has none"),
    ],
)
def test_groups_that_do_not_match_the_columns(groups, message):
    with pytest.raises(ValueError, match=message):
        grouped(groups).fit(*make_table("regression"))


@pytest.mark.parametrize(("task", "seed"), [("binary", 3), ("poisson", 9), ("student_t", 10)])
def test_a_useless_group_converges(task, seed):
    X, y = make_table(task, 80, 3, seed)
    useless = np.random.default_rng(seed + 1000).standard_normal((80, 4))
    prior = priors.Gaussian(groups=["signal"] * 3 + ["noise"] * 4)
    model = estimator_for(task, prior=prior).fit(np.hstack([X, useless]), y)
    assert model.converged_
    assert model.prior_precision_["noise"] > model.prior_precision_["signal"]
