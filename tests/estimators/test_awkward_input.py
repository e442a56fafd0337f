"""Input that must simply work. Warnings are errors in this suite."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import OneHotEncoder

from sklearn_blr import BLRClassifier, BLRRegressor
from tests.tables import TASKS, estimator_for, make_table, mean_and_std

each_task = pytest.mark.parametrize("task", TASKS)
each_covariance = pytest.mark.parametrize("covariance_type", ["full", "diag"])


@each_task
@each_covariance
@pytest.mark.parametrize(
    ("unit", "offset"), [(1e12, 0), (1e-12, 0), (1, 1e9), ([1e-12, 1e12, 1, 1], [0, 0, -1e9, 0])]
)
def test_units_and_offsets_change_nothing(task, covariance_type, unit, offset):
    X, y = make_table(task)
    model, moved = estimator_for(task, covariance_type=covariance_type), X * unit + offset
    expected = mean_and_std(model.fit(X, y), X)
    assert_allclose(mean_and_std(model.fit(moved, y), moved), expected, atol=1e-5)


@each_task
@pytest.mark.parametrize("value", [0.0, 0.1, 1e9])
def test_a_constant_column_changes_nothing(task, value):
    X, y = make_table(task)
    wider = np.column_stack([X, np.full(len(y), value)])
    # The default's Markov chains take other draws with another column.
    for solver, tolerance in [("von", 1e-4), ("auto", 0.02 if task == "softmax" else 1e-4)]:
        model = estimator_for(task, solver=solver)
        expected = mean_and_std(model.fit(X, y), X)
        assert_allclose(mean_and_std(model.fit(wider, y), wider), expected, atol=tolerance)


@each_task
@each_covariance
def test_duplicated_columns_share_their_weight(task, covariance_type):
    X, y = make_table(task)
    single = estimator_for(task, prior_precision=1, solver="von").fit(X, y)
    double = estimator_for(task, prior_precision=2, covariance_type=covariance_type, solver="von")
    coef = double.fit(np.hstack([X, X]), y).coef_
    assert_allclose(coef[..., :4], coef[..., 4:], atol=1e-6)
    assert_allclose(
        2 * coef[..., :4], single.coef_, atol=1e-4 if covariance_type == "full" else 0.15
    )


@each_task
@each_covariance
def test_the_default_output_of_a_one_hot_encoder(task, covariance_type):
    X, y = make_table(task)
    encoded = OneHotEncoder().fit_transform(X.round())
    model = estimator_for(task, covariance_type=covariance_type)
    expected = mean_and_std(model.fit(encoded.toarray(), y), encoded.toarray())
    assert_allclose(mean_and_std(model.fit(encoded, y), encoded), expected, atol=1e-7)
    assert_allclose(model.predict(encoded), model.predict(encoded.toarray()))


@each_task
@each_covariance
def test_more_features_than_rows(task, covariance_type):
    rng = np.random.default_rng(0)
    y = np.arange(540) % (2 if task == "binary" else 3)
    X = 0.6 * rng.standard_normal((3, 100))[y] + rng.standard_normal((540, 100))
    model = estimator_for(task, covariance_type=covariance_type).fit(X[:40], y[:40])
    assert model.score(X[40:], y[40:]) > (0.7 if task == "regression" else 0.95)


def test_an_exact_fit_with_duplicated_columns():
    X, _ = make_table("regression", 20_000, 15)
    X, y = np.hstack([X, X]), X @ np.arange(15.0)
    model = BLRRegressor().fit(X, y)
    assert_allclose(model.predict(X), y, atol=1e-8)
    assert model.likelihood_.scale < 1e-8


@each_task
def test_float32_stays_float32(task):
    X, y = make_table(task)
    narrow = X.astype(np.float32)
    model = estimator_for(task).fit(narrow, y)
    assert mean_and_std(model, narrow).dtype == model.coef_.dtype == np.float32
    assert model.predict_dist(narrow).ppf(0.5).dtype == np.float32
    assert mean_and_std(model, X).dtype == np.float64
    expected = mean_and_std(estimator_for(task).fit(X, y), X)
    assert_allclose(mean_and_std(model, narrow), expected, atol=1e-5)


@each_task
def test_boolean_and_nullable_columns(task):
    X, y = make_table(task)
    plain = np.column_stack([X[:, :2] > 0, X[:, 2].round(), X[:, 3]])
    types = {"a": bool, "b": "boolean", "c": "Int64", "d": "Float64"}
    frame = pd.DataFrame(plain, columns=list(types)).astype(types)
    expected = mean_and_std(estimator_for(task).fit(plain, y), plain)
    assert_allclose(mean_and_std(estimator_for(task).fit(frame, y), frame), expected)
    flags = plain[:, :2]
    expected = mean_and_std(estimator_for(task).fit(flags, y), flags)
    assert_allclose(mean_and_std(estimator_for(task).fit(flags > 0, y), flags > 0), expected)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_text_labels(dtype):
    X, y = make_table("softmax")
    names = np.array(["ant", "bee", "cat"])
    model = BLRClassifier().fit(X, pd.Series(names[y], dtype=dtype))
    assert model.predict(X).tolist() == names[BLRClassifier().fit(X, y).predict(X)].tolist()


@pytest.mark.parametrize("dtype", ["Int64", "boolean", object])
def test_nullable_and_object_labels_keep_their_values(dtype):
    X, y = make_table("binary")
    predicted = BLRClassifier().fit(X, pd.Series(y, dtype=dtype)).predict(X)
    assert predicted.dtype.kind == ("b" if dtype == "boolean" else "i")
    assert np.array_equal(predicted, BLRClassifier().fit(X, y).predict(X))


@each_task
def test_input_is_not_changed(task):
    X, y = make_table(task)
    weight = np.linspace(0, 2, len(y))
    for array in (X, y, weight):
        array.setflags(write=False)
    assert np.isfinite(mean_and_std(estimator_for(task).fit(X, y, weight), X)).all()
