import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import datasets
from sklearn.preprocessing import scale

from sklearn_blr import BLRClassifier
from tests.tables import TASKS, estimator_for, make_table, unit_classifier, unit_regressor


@pytest.mark.parametrize("name", ["breast_cancer", "iris", "wine"])
def test_the_posterior_is_that_of_nuts(name):
    """examples/benchmarks/nuts.py writes the summaries, from 60,000 draws."""
    summaries = json.loads((Path(__file__).parent / "data" / "nuts.json").read_text())
    nuts = {key: np.array(value) for key, value in summaries["tables"][name].items()}
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    X = scale(X)
    model = BLRClassifier(prior_precision=1).fit(X, y)
    mean = np.column_stack([model.coef_, model.intercept_])
    assert np.abs((mean - nuts["mean"]) / nuts["std"]).max() < 0.05
    assert_allclose(model.coef_std_, nuts["std"][:, :-1], rtol=0.1)
    # Iris and wine have separable classes, whose intercepts have heavier tails than a Gaussian's.
    # docs/benchmarks.md gives how much too narrow the best Gaussian is there.
    tolerance = 0.2 if name in ("iris", "wine") else 0.1
    assert_allclose(model.intercept_std_, nuts["std"][:, -1], rtol=tolerance)
    assert_allclose(model.predict_proba(X[:: summaries["row_stride"]]), nuts["proba"], atol=0.01)


def test_a_gaussian_posterior_is_in_the_user_s_units_with_the_intercept_last():
    X, y = make_table("regression")
    X, precisions = X * [1, 10, 0.1, 1] + 5, np.array([1.0, 0, 3, 50])
    design = np.column_stack([X, np.ones(len(y))])
    covariance = np.linalg.inv(design.T @ design + np.diag([*precisions, 0]))
    model = unit_regressor(prior_precision=precisions).fit(X, y)
    assert_allclose(model.posterior_.covariance(), covariance)
    assert_allclose(model.posterior_.mean, covariance @ design.T @ y)
    assert_allclose(model.prior_precision_, precisions)


def test_a_softmax_posterior_keeps_the_prior_on_the_shift_that_data_cannot_see():
    X, y = make_table("softmax")
    model = unit_classifier(solver="newton", prior_precision=2).fit(X, y)
    p = np.exp(X @ model.coef_.T)
    p /= p.sum(axis=1, keepdims=True)
    rows = p[:, :, None] * (np.eye(3) - p[:, None, :])
    hessian = np.einsum("nkl,ni,nj->kilj", rows, X, X).reshape(12, 12) + 2 * np.eye(12)
    assert_allclose(model.posterior_.covariance(), np.linalg.inv(hessian), atol=1e-6)


@pytest.mark.parametrize("covariance_type", ["full", "block", "diag"])
@pytest.mark.parametrize("task", TASKS)
def test_std_covariance_samples_and_coefficients_agree(task, covariance_type):
    X, y = make_table(task)
    model = estimator_for(task, covariance_type=covariance_type).fit(2 * X + 3, y)
    posterior, n_blocks = model.posterior_, 3 if task == "softmax" else 1
    covariance, draws = posterior.covariance(), posterior.sample(100_000, random_state=0)
    assert_allclose(np.diag(covariance), posterior.std**2)
    assert_allclose((draws.mean(axis=0) - posterior.mean) / posterior.std, 0, atol=0.02)
    error = (np.cov(draws.T) - covariance) / np.outer(posterior.std, posterior.std)
    assert_allclose(error, 0, atol=0.02)

    centering = np.kron(np.eye(n_blocks) - (n_blocks > 1) / n_blocks, np.eye(5))
    means, stds = centering @ posterior.mean, np.diag(centering @ covariance @ centering) ** 0.5
    for expected, suffix in ((means, "_"), (stds, "_std_")):
        slopes, intercepts = getattr(model, f"coef{suffix}"), getattr(model, f"intercept{suffix}")
        assert np.shape(slopes) == ((4,) if task == "regression" else (n_blocks, 4))
        assert np.shape(intercepts) == np.shape(slopes)[:-1]
        assert_allclose(np.column_stack([np.atleast_2d(slopes), intercepts]).ravel(), expected)
