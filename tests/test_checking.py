"""`diagnose` flags wrong models and spares right ones. `compare` agrees with refitting."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from sklearn_blr import BLRClassifier, BLRRegressor, compare, diagnose
from sklearn_blr.likelihoods import Gaussian


def table(seed=0, n_rows=300):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 3))
    return rng, X, X @ [0.5, -0.3, 0.2], rng.normal(size=n_rows)


def problems(model, X, y):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of overdispersion
        model.fit(X, y)
    return " ".join(diagnose(model, X, y).problems)


def test_wrong_models_are_flagged_with_a_way_out():
    rng, X, f, noise = table()
    counts = rng.poisson(np.exp(1 + f) * rng.gamma(2, 0.5, f.size))
    assert "negative_binomial" in problems(BLRRegressor("poisson"), X, counts)
    assert "student_t" in problems(BLRRegressor(), X, f + noise * np.where(X[:, 0] > 1.9, 9, 1))
    assert "Add Smooth(1)" in problems(BLRRegressor(), X, f + noise + X[:, 1] ** 2)
    assert "heteroscedastic" in problems(BLRRegressor(), X, f + noise * np.exp(X[:, 2] / 2))
    diagonal, similar = BLRRegressor(covariance_type="diag"), X + 3 * rng.normal(size=(f.size, 1))
    assert "covariance_type at 'auto'" in problems(diagonal, similar, f + noise)
    X[7] = 30
    assert "Rows [7] dominate" in problems(BLRRegressor(), X, f + noise)


def test_at_most_one_right_model_in_ten_is_flagged():
    tables = map(table, range(20))
    assert sum(bool(problems(BLRRegressor(), X, f + noise)) for _, X, f, noise in tables) <= 2


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_right_classifier_passes(class_weight):
    rng, X, f, _ = table()
    y = 2 * f - 1.5 > rng.logistic(size=f.size)
    assert not problems(BLRClassifier(class_weight=class_weight), X, y)


def test_compare_agrees_with_refitting():
    _, X, f, noise = table(n_rows=25)
    y, rows = 3 * f + noise, np.arange(25)
    models = {
        name: BLRRegressor(Gaussian(scale=1.0), prior_precision=value, standardize=False).fit(X, y)
        for name, value in {"tight": 100.0, "loose": 1.0}.items()
    }
    loose, tight = np.array(
        [
            [
                clone(models[name])
                .fit(X[rows != i], y[rows != i])
                .predict_dist(X[[i]])
                .logpdf(y[i])
                for i in rows
            ]
            for name in ("loose", "tight")
        ]
    )[..., 0]
    found = compare(models, X, y)
    assert list(found["model"]) == ["loose", "tight"]
    assert_allclose(found["log_density"], [loose.sum(), tight.sum()])
    assert_allclose(found["difference"], [0, np.sum(tight - loose)])
    assert_allclose(found["std_error"], [0, np.std(tight - loose) * 5])
    with pytest.raises(ValueError, match="needs the X, y and sample_weight of the fit"):
        compare(models, X[:10], y[:10])
