"""Small data sets and helpers that the tests share."""

import numpy as np
from scipy.special import expit, softmax

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.likelihoods import Gaussian

LINE_X, LINE_Y = np.arange(5.0)[:, None], np.array([1.0, 3, 2, 5, 4])
SPLIT_X, SPLIT_Y = np.array([[-2.0], [-1], [1], [2]]), np.array([0, 0, 1, 1])
TASKS = ("regression", "binary", "softmax")
MINIBATCH_SOLVERS = ("sgd", "rmsprop", "adam", "vogn", "vadam", "ivon", "dropout", "bayesbinn")


def unit_regressor(**parameters):
    """Unit noise and a unit prior on the raw weights, so that answers have closed forms."""
    settings = {"prior_precision": 1, "standardize": False} | parameters
    return BLRRegressor(Gaussian(scale=1), **settings)


def unit_classifier(**parameters):
    settings = {"prior_precision": 1, "standardize": False, "fit_intercept": False} | parameters
    return BLRClassifier(**settings)


def estimator_for(task, **parameters):
    return (BLRRegressor if task == "regression" else BLRClassifier)(**parameters)


def make_table(task, n_rows=120, n_features=4, seed=0, correlation=0.5):
    rng = np.random.default_rng(seed)
    distance = np.abs(np.subtract.outer(np.arange(n_features), np.arange(n_features)))
    X = rng.standard_normal((n_rows, n_features)) @ np.linalg.cholesky(correlation**distance).T
    outputs = X @ rng.standard_normal((n_features, 3)) * 2 / np.sqrt(n_features)
    if task == "regression":
        return X, 3 + outputs[:, 0] + rng.standard_normal(n_rows)
    if task == "binary":
        return X, (rng.random(n_rows) < expit(outputs[:, 0])).astype(int)
    return X, (rng.random((n_rows, 1)) > softmax(outputs, axis=1).cumsum(axis=1)).sum(axis=1)


def mean_and_std(model, X):
    predict = getattr(model, "predict_proba", model.predict)
    return np.stack(predict(X, return_std=True))


def posterior_gap(model, reference):
    """The largest difference of means in sds, or of sds in relative terms."""
    ours, theirs = model.posterior_, reference.posterior_
    return np.abs([(ours.mean - theirs.mean) / theirs.std, ours.std / theirs.std - 1]).max()
