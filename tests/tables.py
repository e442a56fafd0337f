"""Small data sets and helpers that the tests share."""

import numpy as np
from scipy.special import expit, ndtr, softmax

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.likelihoods import Gaussian, Likelihood

LINE_X, LINE_Y = np.arange(5.0)[:, None], np.array([1.0, 3, 2, 5, 4])
SPLIT_X, SPLIT_Y = np.array([[-2.0], [-1], [1], [2]]), np.array([0, 0, 1, 1])
TASKS = ("regression", "binary", "softmax")
MINIBATCH_SOLVERS = ("sgd", "rmsprop", "adam", "vogn", "vadam", "ivon", "dropout", "bayesbinn")
LOG_LINKS = ("poisson", "negative_binomial", "gamma")
IDENTITY_LINKS = ("student_t", "quantile", "heteroscedastic")
# All but the two defaults, which `TASKS` stands for.
LIKELIHOODS = (*IDENTITY_LINKS, *LOG_LINKS, "probit", "hinge")
# These share the code of the others, so most tests of that code leave them out.
FURTHER_LIKELIHOODS = ("binomial", "beta", "log_normal", "weibull", "tweedie")


class Pinball(Likelihood):
    """A user's loss, in operations that every array library has."""

    def __init__(self, quantile=0.5):
        self.quantile = quantile

    def loss(self, y, f):
        return abs(y - f) / 2 + (self.quantile - 0.5) * (y - f)


def unit_regressor(**parameters):
    """Unit noise and a unit prior on the raw weights, so that answers have closed forms."""
    settings = {"prior_precision": 1, "standardize": False} | parameters
    return BLRRegressor(Gaussian(scale=1), **settings)


def unit_classifier(**parameters):
    settings = {"prior_precision": 1, "standardize": False, "fit_intercept": False} | parameters
    return BLRClassifier(**settings)


def estimator_for(task, **parameters):
    """`task` is one of `TASKS` or of `LIKELIHOODS`, here and in `make_table`."""
    if task in LIKELIHOODS:
        return (BLRClassifier if task in ("probit", "hinge") else BLRRegressor)(task, **parameters)
    return (BLRRegressor if task == "regression" else BLRClassifier)(**parameters)


def make_table(task, n_rows=120, n_features=4, seed=0, correlation=0.5):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features))
    if correlation:
        distance = np.abs(np.subtract.outer(np.arange(n_features), np.arange(n_features)))
        X = X @ np.linalg.cholesky(correlation**distance).T
    outputs = X @ rng.standard_normal((n_features, 3)) * 2 / np.sqrt(n_features)
    if task in LIKELIHOODS + FURTHER_LIKELIHOODS:
        return X, draw_targets(task, outputs[:, 0] / 2, rng, noise=np.exp(X[:, 0] / 2))
    if task == "regression":
        return X, 3 + outputs[:, 0] + rng.standard_normal(n_rows)
    if task == "binary":
        return X, (rng.random(n_rows) < expit(outputs[:, 0])).astype(int)
    return X, (rng.random((n_rows, 1)) > softmax(outputs, axis=1).cumsum(axis=1)).sum(axis=1)


def draw_targets(likelihood, f, rng, noise=1.0):
    """`noise` is the standard deviation of heteroscedastic rows."""
    rate = np.exp(1 + f / 2)
    draws = {
        "student_t": lambda: 3 + 2 * f + rng.standard_t(4, len(f)) / 2,
        "quantile": lambda: rng.normal(3 + 2 * f),
        "heteroscedastic": lambda: rng.normal(3 + 2 * f, noise / 2),
        "poisson": lambda: rng.poisson(rate),
        "negative_binomial": lambda: rng.poisson(rng.gamma(3, rate / 3)),
        "gamma": lambda: rng.gamma(4, rate / 4),
        "binomial": lambda: rng.binomial(1, expit(f)),
        "beta": lambda: rng.beta(20 * expit(f), 20 * expit(-f)),
        "log_normal": lambda: rate * rng.lognormal(0, 0.5, len(f)),
        "weibull": lambda: rate * rng.weibull(1.5, len(f)),
        "tweedie": lambda: rng.gamma(rng.poisson(rate**0.5), rate**0.5),
        "probit": lambda: (rng.random(len(f)) < ndtr(f)).astype(int),
        "hinge": lambda: (rng.random(len(f)) < ndtr(2 * f)).astype(int),
    }
    return draws[likelihood]()


def streamed(model, X, y, size, sample_weight=None):
    """Feed the rows in batches of `size`, or cut at the positions that it lists."""
    cuts = range(size, len(y), size) if np.isscalar(size) else size
    keywords = {"classes": np.unique(y)} if isinstance(model, BLRClassifier) else {}
    for start, stop in zip([0, *cuts], [*cuts, len(y)], strict=True):
        if sample_weight is not None:
            keywords["sample_weight"] = sample_weight[start:stop]
        model.partial_fit(X[start:stop], y[start:stop], **keywords)
    return model


def mean_and_std(model, X):
    predict = getattr(model, "predict_proba", model.predict)
    return np.stack(predict(X, return_std=True))


def posterior_gap(model, reference):
    """The largest difference of means in sds, or of sds in relative terms."""
    ours, theirs = model.posterior_, reference.posterior_
    return np.abs([(ours.mean - theirs.mean) / theirs.std, ours.std / theirs.std - 1]).max()
