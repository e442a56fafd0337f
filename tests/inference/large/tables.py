"""Small tables, and lowered limits under which the large structures are chosen for them."""

import numpy as np
from scipy import sparse
from scipy.special import expit, softmax

from sklearn_blr import priors
from sklearn_blr.inference.large import choice, joint
from sklearn_blr.predictive.predict import output_moments
from tests.tables import LIKELIHOODS, draw_targets, estimator_for

N_LEVELS = (40, 6)
GROUPS = [None, None] + ["unit"] * N_LEVELS[0] + ["site"] * N_LEVELS[1]


def force(monkeypatch, structure):
    """Make `covariance_type="auto"` choose this structure for a small table, where it applies."""
    limits = {"_FULL_WEIGHTS": 0, "_FULL_CLASS_WEIGHTS": 0, "subsample_stride": lambda *_: None}
    if structure == "schur":
        limits |= {"_LEAST_ELIMINATED_WIDTH": 0}
    if structure in ("full", "block"):
        limits |= {"_DENSE_SHARE": 0}
    if structure in ("implicit", "rotated"):
        limits |= {"_MAX_ENTRIES": 0, "_MOST_RANK": 4}
    if structure == "implicit":
        limits |= {"AUTO_FULL_WEIGHTS": 0}
    if structure == "block":
        monkeypatch.setattr(joint, "_MAX_WEIGHTS", 0)
    for name, value in limits.items():
        monkeypatch.setattr(choice, name, value)


def targets(task, outputs, rng):
    """Draw y from three columns of outputs, of which most tasks use the first."""
    if task in LIKELIHOODS:
        return draw_targets(task, outputs[:, 0] / 2, rng, noise=np.exp(outputs[:, 1] / 6))
    if task == "regression":
        return 3 + outputs[:, 0] + rng.standard_normal(len(outputs))
    if task == "binary":
        return (rng.random(len(outputs)) < expit(outputs[:, 0])).astype(int)
    return (rng.random((len(outputs), 1)) > softmax(outputs, axis=1).cumsum(axis=1)).sum(axis=1)


def factor_table(task, n_rows=500, seed=0):
    """A treatment of half the units, a covariate, and two crossed factors, as a sparse matrix."""
    rng = np.random.default_rng(seed)
    units, sites = (rng.permutation(n_rows) % size for size in N_LEVELS)
    columns = [units % 2, 5 + rng.standard_normal(n_rows)]
    X = np.column_stack([*columns, np.eye(N_LEVELS[0])[units], np.eye(N_LEVELS[1])[sites]])
    outputs = (X - X.mean(axis=0)) @ rng.standard_normal((X.shape[1], 3))
    return sparse.csr_array(X), targets(task, outputs, rng)


def dense_table(task, n_rows=500, n_features=40, seed=0):
    """Features that share one strong factor."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features)) + 2 * rng.standard_normal((n_rows, 1))
    weights = rng.standard_normal((n_features, 3))
    return X, targets(task, X @ (weights - weights.mean(axis=0)) * 1.5 / n_features**0.5, rng)


def output_stds(model, X):
    """The sd of each row's first output, or of the margin between the first two classes."""
    _, variance = output_moments(model._result, X)
    if model._result.n_classes < 3:
        return np.sqrt(variance.reshape(X.shape[0], -1)[:, 0])
    if (basis := model._result.likelihood.class_basis) is None:
        return np.sqrt(variance[:, 0] + variance[:, 1])
    margin = basis[:, 0] - basis[:, 1]
    return np.sqrt(variance @ margin @ margin)


CASES = {
    "schur": ("regression", factor_table, {"prior": priors.Gaussian(GROUPS)}),
    "implicit": ("binary", factor_table, {"prior": priors.Gaussian(GROUPS)}),
    "rotated": ("softmax", dense_table, {}),
    "block": ("softmax", dense_table, {}),
    "full": ("softmax", dense_table, {}),
}


def fitted_with(monkeypatch, structure):
    """Return a model that was fitted with this structure, and its X and y."""
    force(monkeypatch, structure)
    task, table, parameters = CASES[structure]
    X, y = table(task, 300)
    model = estimator_for(task, **parameters).fit(X, y)
    assert model.covariance_type_ == structure
    return model, X, y
