"""Input that must get an error that names its cause, and leave the estimator as it was."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from sklearn_blr import BLRClassifier, BLRRegressor, rule
from sklearn_blr.backend import resolve_device
from sklearn_blr.likelihoods import Gaussian, Logistic
from sklearn_blr.solvers import VON
from tests.tables import TASKS, estimator_for, make_table, mean_and_std

each_task = pytest.mark.parametrize("task", TASKS)


def frame_for(task):
    X, y = make_table(task)
    return pd.DataFrame(X, columns=["a", "b", "c", "d"]), y


@each_task
@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e200, "large")]
)
def test_bad_values_name_their_column(task, value, word):
    X, y = frame_for(task)
    model = estimator_for(task).fit(X, y)
    X.loc[77, "c"] = value
    calls = [lambda: model.fit(X, y), lambda: mean_and_std(model, X), lambda: model.predict_dist(X)]
    if word != "large":
        calls += [lambda: model.predict(X), lambda: model.fit(X, y, np.arange(len(y)) != 77)]
    for call in calls:
        with pytest.raises(ValueError, match=f"{word}.* column 'c'"):
            call()
    with pytest.raises(ValueError, match=f"{word}.* column 2"):
        model.fit(sparse.csr_array(X.to_numpy()), y)


@pytest.mark.parametrize("column", [pd.Timestamp("2020-01-01"), pd.Timedelta(1), 1j])
def test_a_column_that_is_not_numeric_is_named(column):
    X, y = frame_for("binary")
    with pytest.raises(ValueError, match="'b' of X is not numeric"):
        BLRClassifier().fit(X.assign(b=column), y)


def test_a_missing_value_in_a_nullable_column():
    X, y = frame_for("binary")
    X["b"] = pd.array([None] + [1] * 119, dtype="Int64")
    with pytest.raises(ValueError, match="NaN in column 'b'"):
        BLRClassifier().fit(X, y)


def test_repeated_column_names():
    X, y = frame_for("binary")
    with pytest.raises(ValueError, match="unique column names"):
        BLRClassifier().fit(X.rename(columns={"b": "a"}), y)


def test_a_column_too_small_to_square():
    X, y = frame_for("binary")
    with pytest.raises(ValueError, match=r"too little.* column 'b'"):
        BLRClassifier().fit(X.assign(b=1e-200 * X["b"]), y)


def test_reordered_columns():
    X, y = frame_for("regression")
    with pytest.raises(ValueError, match="same order"):
        BLRRegressor().fit(X, y).predict(X[["b", "a", "c", "d"]])


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (np.r_[-1, np.ones(119)], "negative"),
        (np.ones(3), "120 rows"),
        (np.full(120, np.nan), "NaN"),
        (np.full(120, 1e200), "rescale"),
    ],
)
def test_bad_weights(weight, message):
    with pytest.raises(ValueError, match=f"sample_weight.*{message}"):
        BLRRegressor().fit(*make_table("regression"), weight)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (BLRClassifier(), ["a"] * 4, "one class"),
        (BLRClassifier(class_weight={"a": 0}), ["a", "b"] * 2, "one class"),
        (BLRClassifier(class_weight={"a": -1}), ["a", "b"] * 2, "class_weight"),
        (BLRClassifier(class_weight="even"), ["a", "b"] * 2, "class_weight"),
        (BLRClassifier(), ["a", "b", None, "a"], "missing labels"),
        (BLRClassifier(), pd.Series(["a", "b", None, "a"], dtype="string"), "missing labels"),
        (BLRClassifier(), [0.5, 1.5, 0.5, 1.5], "continuous"),
        (BLRRegressor(), ["a", "b"] * 2, "BLRClassifier"),
        (BLRRegressor(), [1, 2, np.nan, 4], "y contains NaN"),
        (BLRClassifier(), np.eye(4, 2), "1d array"),
        (BLRRegressor(), np.ones((4, 2, 2)), "dim 3"),
        (BLRRegressor(), [1, 2, 3], "inconsistent"),
        (BLRRegressor(), pd.date_range("2020", periods=4), "dates"),
    ],
)
def test_bad_targets(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.arange(4.0)[:, None], y)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("likelihood", "laplace"),
        ("likelihood", Logistic()),
        ("likelihood", Gaussian(scale=0)),
        ("likelihood", Gaussian(scale=1e-200)),
        ("prior", "flat"),
        ("prior_precision", -1),
        ("prior_precision", np.nan),
        ("prior_precision", "learn"),
        ("prior_precision", [1, 2]),
        ("solver", "lbfgs"),
        ("solver", VON(n_points=100)),
        ("covariance_type", "tied"),
        ("learning_rate", 0),
        ("learning_rate", "constant"),
        ("temperature", np.inf),
        ("batch_size", 1.5),
        ("max_iter", 0),
        ("tol", -1),
        ("fit_intercept", "yes"),
        ("standardize", None),
        ("random_state", "seed"),
        ("verbose", "loud"),
        ("device", "tpu"),
    ],
)
def test_bad_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        BLRRegressor(**{name: value}).fit(*make_table("regression"))


def test_cuda_without_a_gpu():
    if not resolve_device("auto", None).is_host:
        pytest.skip("This machine has a GPU.")
    X, y = make_table("binary")
    with pytest.raises(ValueError, match="device='cuda' needs a GPU"):
        BLRClassifier(device="cuda").fit(X, y)
    assert BLRClassifier(device="auto").fit(X, y).converged_


@pytest.mark.parametrize(("covariance_type", "n_classes"), [("full", 2), ("full", 9), ("block", 9)])
def test_a_covariance_past_its_limit_is_refused_before_x_is_read(covariance_type, n_classes):
    X = np.broadcast_to(np.nan, (6000, 6000))
    with pytest.raises(ValueError, match=r"limited to .* Use covariance_type='diag'"):
        BLRClassifier(covariance_type=covariance_type).fit(X, np.arange(6000) % n_classes)


@each_task
@pytest.mark.parametrize("extra", [lambda X: X[:, 0] - X[:, 1], lambda X: np.ones(len(X))])
def test_a_flat_prior_on_collinear_columns(task, extra):
    X, y = make_table(task)
    with pytest.raises(ValueError, match=r"collinear.*prior_precision"):
        estimator_for(task, prior_precision=0).fit(np.column_stack([X, extra(X)]), y)


def test_std_with_quantiles():
    X, y = make_table("regression")
    with pytest.raises(ValueError, match="not both"):
        BLRRegressor().fit(X, y).predict(X, return_std=True, quantiles=[0.5])


@each_task
@pytest.mark.parametrize("fitted", [True, False])
def test_an_interrupted_fit_leaves_the_estimator_as_it_was(monkeypatch, task, fitted):
    model = estimator_for(task)
    if fitted:
        model.fit(*frame_for(task))
    before = pickle.dumps(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(rule, "blend", interrupt)
    X, y = make_table(task, n_features=2)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y + 5)
    assert pickle.dumps(model) == before


def test_labelled_precisions_must_follow_the_columns():
    X, y = make_table("regression", n_features=2)
    X, precisions = pd.DataFrame(X, columns=["a", "b"]), pd.Series({"b": 1e9, "a": 1.0})
    with pytest.raises(ValueError, match="labels of prior_precision"):
        BLRRegressor(prior_precision=precisions).fit(X, y)
    model = BLRRegressor(prior_precision=precisions[X.columns]).fit(X, y)
    assert abs(model.coef_[1]) < 1e-6 < abs(model.coef_[0])
