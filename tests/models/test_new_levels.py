"""A row without a level of a factor that every training row had is of a new level."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.special import expit, softmax
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from sklearn_blr import BLRClassifier, BLRRegressor, load, priors, save, summary
from tests.tables import streamed, unit_regressor


def schools(n_schools, size, seed=0):
    """One-hot schools whose effects have an sd of 3, and noise with an sd of 1."""
    rng = np.random.default_rng(seed)
    X = np.tile(np.eye(n_schools), (size, 1))
    return X, 10 + X @ (3 * rng.standard_normal(n_schools)) + rng.standard_normal(len(X))


@pytest.mark.parametrize("steps", [[], [StandardScaler()]], ids=["plain", "scaled"])
def test_new_schools_are_covered(steps):
    X, y = schools(100, 10)
    frame = pd.DataFrame({"school": X.argmax(axis=1)})
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=not steps)
    model = make_pipeline(encoder, *steps, BLRRegressor()).fit(frame, y)
    _, (known, new) = model.predict(pd.DataFrame({"school": [0, -1]}), return_std=True)
    assert known == pytest.approx(np.sqrt(1.1), rel=0.05)
    assert new == pytest.approx(y.std(), rel=0.02)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_each_missing_factor_adds_its_prior_variance(container):
    rng = np.random.default_rng(0)
    first, second = rng.integers(4, size=60), rng.integers(3, size=60)
    X = np.c_[first % 2, np.eye(4)[first], rng.standard_normal(60), np.eye(3)[second]]
    precisions = np.array([1, *[0.25] * 4, 1, *[2.0] * 3])
    model = unit_regressor(prior_precision=precisions).fit(container(X), rng.standard_normal(60))
    rows = np.tile(X[0], (4, 1))
    rows[[1, 3], 1:5] = rows[[2, 3], 6:] = 0
    design = np.c_[rows, np.ones(4)]
    expected = np.vecdot(design @ model.posterior_.covariance(), design)
    expected += [0, 4, 0.5, 4.5]
    assert_allclose(
        model.predict(container(rows), return_std=True, epistemic=True)[1] ** 2, expected
    )
    draws = model.sample_y(container(rows), 20_000, 0, epistemic=True)
    assert_allclose(draws.var(axis=1), expected, rtol=0.04)


def test_a_dropped_level_and_a_level_that_the_encoder_knew_are_not_counted_twice():
    X, y = schools(5, 8)
    dropped = unit_regressor().fit(X[:, 1:], y)
    assert dropped.predict(np.zeros((1, 4)), True, epistemic=True)[1] == pytest.approx(
        dropped.intercept_std_
    )
    for unseen in (np.c_[0 * y, X], np.c_[X, 0 * y]):
        row = 1.0 - unseen.any(axis=0)
        _, stds = unit_regressor().fit(unseen, y).predict([row, 0 * row], return_std=True)
        assert stds[0] == pytest.approx(stds[1])


def test_balanced_binary_features_are_no_factor():
    X = np.tile([[0, 0], [0, 1], [1, 0], [1, 1.0]], (5, 1))
    model = unit_regressor().fit(X, X @ [1, 2])
    assert model.predict([[0, 0]], True, epistemic=True)[1] == pytest.approx(model.intercept_std_)


def test_groups_name_levels_that_are_not_adjacent():
    rng = np.random.default_rng(0)
    X = np.c_[np.eye(3)[rng.integers(3, size=50)], np.eye(3)[rng.integers(3, size=50)]]
    model = unit_regressor(prior=priors.Gaussian(list("ababab"))).fit(
        X[:, [0, 3, 1, 4, 2, 5]], X[:, 0]
    )
    _, std = model.predict(np.zeros((1, 6)), return_std=True, epistemic=True)
    assert std**2 == pytest.approx(model.intercept_std_**2 + 2)


@pytest.mark.parametrize("prior", ["ard", "horseshoe"])
def test_other_priors(prior):
    X, y = schools(40, 10)
    _, std = BLRRegressor(prior=prior).fit(X, y).predict(np.zeros((1, 40)), return_std=True)
    assert std == pytest.approx(y.std(), rel=0.15)


@pytest.mark.parametrize(("n_schools", "size"), [(5, 10), (40, 60)], ids=["draws", "gaussians"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_classifier(n_classes, n_schools, size):
    X, y = schools(n_schools, size)
    y = np.digitize(
        y + np.random.default_rng(1).logistic(size=len(y)),
        np.quantile(y, [0.5, 0.8])[: n_classes - 1],
    )
    model, row = BLRClassifier().fit(X, y), np.zeros((1, n_schools))
    proba, std = model.predict_proba(row, return_std=True)
    learnt = summary(model, of="hyperparameters")
    intercepts = model.posterior_.sample(20_000, 0)[:, n_schools :: n_schools + 1]
    logits = np.random.default_rng(0).normal(intercepts, np.hypot(learnt["mean"], learnt["std"]))
    expected = softmax(logits if n_classes > 2 else np.c_[0 * logits, logits], axis=1)
    assert_allclose([proba[0], std[0]], [expected.mean(axis=0), expected.std(axis=0)], atol=0.02)
    draws = model.sample_proba(row, 10_000, 0)
    assert_allclose([draws.mean(axis=2), draws.std(axis=2)], [proba, std], atol=0.02)


def test_a_binary_classifier_under_a_given_prior():
    X, y = schools(8, 50)
    model = BLRClassifier(prior_precision=0.25, solver="von").fit(X, y > 10)
    logit = stats.norm(model.intercept_[0], np.hypot(model.intercept_std_[0], 2))
    assert model.predict_proba(np.zeros((1, 8)))[0, 1] == pytest.approx(
        logit.expect(expit), abs=1e-4
    )


def test_a_stream_and_a_saved_model_know_their_factors(tmp_path):
    X, y = schools(30, 20)
    row, model = np.zeros((1, 30)), BLRRegressor().fit(X, y)
    save(model, tmp_path / "model.npz")
    for other in (streamed(BLRRegressor(), X, y, 70), load(tmp_path / "model.npz")):
        assert_allclose(
            other.predict(row, return_std=True), model.predict(row, return_std=True), rtol=1e-5
        )
