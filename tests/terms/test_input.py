"""Terms give one answer for every kind of X, and name the way out of bad input."""

import pickle

import array_api_strict as xp
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import clone, config_context
from sklearn.model_selection import GridSearchCV

from sklearn_blr import BLRClassifier, BLRRegressor, load, save, summary
from sklearn_blr.backend import to_host
from sklearn_blr.terms import Linear, Smooth
from tests.terms.simulated import as_numbers, school_terms, schools

X, y = schools()
NUMBERS, BY_INDEX = as_numbers(X)


@pytest.fixture(scope="module")
def model():
    return BLRRegressor(terms=school_terms()).fit(X, y)


@pytest.mark.parametrize(
    ("rows", "terms"),
    [
        (pl.DataFrame(X.to_dict("list")), school_terms()),
        (X.astype({"school": "category"}), school_terms()),
        (X.to_numpy(), BY_INDEX),
        (sparse.csr_array(NUMBERS), BY_INDEX),
    ],
    ids=["polars", "category", "objects", "sparse"],
)
def test_every_kind_of_table_gives_the_same_posterior(model, rows, terms):
    other = BLRRegressor(terms=terms).fit(rows, y)
    assert_allclose([other.coef_, other.coef_std_], [model.coef_, model.coef_std_], atol=1e-5)


def test_dask_and_another_device_give_the_same_posterior(model):
    lazy = dd.from_pandas(X.assign(y=y), npartitions=2)
    assert_allclose(clone(model).fit(lazy[list(X)], lazy["y"]).coef_, model.coef_, atol=1e-5)
    rows, target = (xp.asarray(each, device=xp.Device("device1")) for each in (NUMBERS, y))
    with config_context(array_api_dispatch=True):
        predicted = BLRRegressor(terms=BY_INDEX).fit(rows, target).predict(rows)
    assert predicted.device == rows.device
    assert_allclose(to_host(predicted), model.predict(X), atol=1e-5)


def test_a_stream_comes_close_to_fit_and_refuses_what_it_cannot_add(model):
    stream = clone(model).partial_fit(X[:120], y[:120]).partial_fit(X[120:], y[120:])
    mean, std = model.predict(X, return_std=True, epistemic=True)
    assert np.median(np.abs(stream.predict(X) - mean) / std) < 0.15
    with pytest.raises(ValueError, match=r"'school' has the level 'new'.*levels=\["):
        stream.partial_fit(X[:5].assign(school="new"), y[:5])
    with pytest.raises(ValueError, match=r"'age' has left the range.*bounds="):
        stream.partial_fit(X[:5].assign(age=50.0), y[:5])


def test_a_model_survives_files_and_searches(model, tmp_path):
    new = X[:4].assign(school=["s1", "s2", "new", None])
    save(model, tmp_path / "model.npz")
    for copy in load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert_allclose(copy.predict(new, return_std=True), model.predict(new, return_std=True))
    grid = {"terms": [[Linear("age")], [Smooth("age", 6)]]}
    assert isinstance(
        GridSearchCV(BLRRegressor(), grid, cv=2).fit(X, y).best_params_["terms"][0], Smooth
    )


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (BLRRegressor("student_t"), y),
        (BLRRegressor("heteroscedastic"), y),
        (BLRRegressor("gamma"), np.exp(y / 4)),
        (BLRRegressor(prior="horseshoe"), y),
        (BLRClassifier(), np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))),
    ],
    ids=["student_t", "heteroscedastic", "gamma", "horseshoe", "three classes"],
)
def test_other_likelihoods_and_priors_take_terms(estimator, target):
    fitted = clone(estimator).set_params(terms=school_terms(), solver="von").fit(X, target)
    assert fitted.score(X, target) > 0.75


@pytest.mark.parametrize(
    ("terms", "columns", "message"),
    [
        ([Linear("height")], {}, "'height' is not a column of X"),
        ([Linear("age"), Smooth("age")], {}, "'age' is named by two terms.*Keep one"),
        ([Smooth("school")], {}, r"'school' holds categories. Use Group\('school'\)"),
        ([Smooth("age")], {"age": np.arange(240) % 3}, r"'age' has 3. Use Linear\('age'\)"),
        (None, {"name": [f"n{i}" for i in range(240)]}, "'name' has 240 levels.*Drop it"),
        ([Smooth("age")], {"age": X["age"].where(X.index > 0)}, "'age'.*SimpleImputer"),
        ([Linear("age", mean=1)], {}, "has a mean but no std"),
    ],
)
def test_bad_input_names_the_column_and_the_way_out(terms, columns, message):
    with pytest.raises(ValueError, match=message):
        BLRRegressor(terms=terms).fit(X.assign(**columns), y)


def test_levels_that_cannot_be_new_ones_are_refused(model):
    with pytest.raises(ValueError, match="'treated' has the level 'maybe'"):
        model.predict(X.assign(treated="maybe"))
    with pytest.raises(ValueError, match="'school' had levels such as 's0'"):
        model.predict(X.assign(school=1))


def test_the_names_of_levels_stay_text_in_html():
    table = summary(BLRRegressor().fit(X.replace({"s0": "<b>"}), y))
    assert "school[<b>]" in pd.DataFrame(table)["feature"].tolist()
    assert "<b>" not in table._repr_html_()
