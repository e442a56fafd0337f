"""A fit of partitions, on Dask's threads, equals the fit of the same rows in memory."""

import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, BLRRegressor, priors, summary
from sklearn_blr.backend import HOST
from sklearn_blr.estimators.dask import read_partitions
from sklearn_blr.inference.integration import method
from tests.estimators.dask.pieces import (
    AWKWARD,
    Watched,
    assert_same_posterior,
    cut,
    cut_frame,
    fit_both,
    frame_of,
    of_unknown_length,
)
from tests.tables import LIKELIHOODS, TASKS, Pinball, estimator_for, make_table, unit_regressor

WEIGHTS = np.random.default_rng(0).integers(0, 4, 120).astype(float)


def test_a_closed_form():
    X, y = make_table("regression")
    model = unit_regressor(fit_intercept=False)
    model.fit(*(cut(part, AWKWARD) for part in (X, y, WEIGHTS)))
    covariance = np.linalg.inv(X.T * WEIGHTS @ X + np.eye(4))
    assert_allclose(model.coef_, covariance @ (X.T * WEIGHTS) @ y, rtol=1e-9)
    assert_allclose(model.coef_std_, np.sqrt(np.diag(covariance)), rtol=1e-9)


@pytest.mark.parametrize("task", [*TASKS, *LIKELIHOODS])
def test_every_likelihood_with_weights(task):
    ours, theirs = fit_both(estimator_for(task), *make_table(task), WEIGHTS)
    assert ours.likelihood_.get_params() == pytest.approx(theirs.likelihood_.get_params(), rel=0.01)
    assert ours.elbo_ == pytest.approx(theirs.elbo_, abs=0.01)


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("regression", {"likelihood": Pinball(0.7)}),
        ("regression", {"covariance_type": "diag"}),
        ("binary", {"covariance_type": "diag"}),
        ("softmax", {"covariance_type": "block"}),
        ("regression", {"prior": "ard"}),
        ("regression", {"prior": "horseshoe"}),
        ("binary", {"prior": priors.Gaussian(groups=[0, 0, 1, 1])}),
        ("binary", {"solver": "newton", "fit_intercept": False, "standardize": False}),
        ("binary", {"class_weight": {0: 3.0, 1: 0.5}}),
    ],
    ids=str,
)
def test_options(task, parameters):
    fit_both(estimator_for(task, **parameters), *make_table(task))


def test_a_network():
    X, y = make_table("regression", n_features=2)
    model = BLRRegressor(hidden_layer_sizes=2, random_state=0)
    assert fit_both(model, X, y + np.tanh(2 * X[:, 0]))[0].solver_ == "gauss_newton"


def test_a_linear_mixture():
    X, y = make_table("binary", n_rows=30, n_features=1)
    model = BLRMixtureOptimizer(n_components=2, random_state=0)
    ours, theirs = fit_both(model, X, y, lengths=(10, 20))
    assert_allclose(ours.weights_, theirs.weights_, atol=0.01)
    assert_allclose(ours.predict_proba(cut(X, (10, 20))), theirs.predict_proba(X), atol=1e-3)


def test_exposure_by_name():
    X, y = make_table("poisson")
    frame = frame_of(X, years=WEIGHTS + 0.5, y=y)
    lazy, model = cut_frame(frame), BLRRegressor("poisson", exposure_col="years")
    ours = clone(model).fit(lazy.drop(columns="y"), lazy["y"])
    assert_same_posterior(ours, model.fit(frame.drop(columns="y"), y))
    predicted = ours.predict(lazy.drop(columns="y")).compute()
    assert_allclose(predicted, model.predict(frame.drop(columns="y")), rtol=1e-3)


def test_sparse_blocks():
    X, y = make_table("binary")
    X[np.abs(X) < 1] = 0
    blocks = cut(X, AWKWARD).map_blocks(sparse.csr_array)
    ours, theirs = BLRClassifier().fit(blocks, y), BLRClassifier().fit(X, y)
    assert_same_posterior(ours, theirs)
    assert_allclose(ours.predict_proba(blocks).compute(), theirs.predict_proba(X), atol=1e-3)


def test_float32_in_chunks_of_columns():
    X, y = make_table("binary")
    X = X.astype(np.float32)
    blocks = da.from_array(X, chunks=(70, 3))
    ours = BLRClassifier().fit(blocks, y)
    assert_same_posterior(ours, BLRClassifier().fit(X, y))
    assert ours.coef_.dtype == ours.predict_proba(blocks).compute().dtype == np.float32


def test_a_warm_start():
    X, y = make_table("binary")
    cold, watched = BLRClassifier().fit(X, y), Watched(X)
    warm = BLRClassifier(warm_start=True).fit(X, y).fit(watched.array, y)
    assert_same_posterior(warm, cold)
    assert watched.n_passes <= 3


@pytest.mark.parametrize("task", ["regression", "binary", "student_t"])
def test_uneven_empty_and_weightless_partitions(task):
    weight = np.where(np.arange(120) < 30, 0, WEIGHTS)
    fit_both(estimator_for(task), *make_table(task), weight, lengths=(0, 30, 1, 0, 89, 0))


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_partitions_of_one_class_each_with_text_labels(class_weight):
    X, y = make_table("softmax")
    order, names = np.argsort(-y), np.array(["ash", "oak", "willow"], dtype=object)
    frame = frame_of(X[order], y=names[y[order]], weight=WEIGHTS)
    lazy, model = cut_frame(frame, np.bincount(y)[::-1]), BLRClassifier(class_weight=class_weight)
    columns = list(frame.columns[:4])
    ours = clone(model).fit(lazy[columns], lazy["y"], lazy["weight"])
    assert_same_posterior(ours, model.fit(frame[columns], frame["y"], WEIGHTS))
    assert_array_equal(ours.classes_, names)
    assert_array_equal(ours.predict(lazy[columns]).compute(), model.predict(frame[columns]))


@pytest.mark.parametrize(
    "values",
    [(0, 0, 5, 5), (0, 5, 5, 5), (0, 5, 5, 9), (0, 5, 2, 9), (5, 5, 5, 5)],
    ids=str,
)
def test_a_column_whose_few_values_differ_by_partition(values):
    """Two values in all are scaled as an indicator, which no partition can tell alone."""
    X, y = make_table("regression")
    X[:, 1] = np.r_[np.resize(values[:2], 45), np.resize(values[2:], 75)]
    ours, theirs = BLRRegressor().fit(cut(X), y), BLRRegressor().fit(X, y)
    assert_allclose(ours.coef_, theirs.coef_, rtol=1e-7, atol=1e-12)
    assert_allclose(ours.coef_std_, theirs.coef_std_, rtol=1e-7)


LAYOUTS = {
    "memory": lambda values: values,
    "list": list,
    "one partition": lambda values: cut(values, (120,)),
    "more partitions": lambda values: cut(values, AWKWARD),
    "unknown lengths": lambda values: of_unknown_length(cut(values)),
    "more, of unknown lengths": lambda values: of_unknown_length(cut(values, AWKWARD)),
    "series": lambda values: cut_frame(frame_of(values))["x0"],
    "series of more partitions": lambda values: cut_frame(frame_of(values), AWKWARD)["x0"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_y_and_weights_that_lie_otherwise_than_x(layout):
    X, y = make_table("regression")
    expected = BLRRegressor().fit(X, y, WEIGHTS).coef_
    for lazy in (cut(X), of_unknown_length(cut(X)), cut_frame(frame_of(X))):
        model = BLRRegressor().fit(lazy, LAYOUTS[layout](y), LAYOUTS[layout](WEIGHTS))
        assert_allclose(model.coef_, expected, rtol=1e-9)


def test_as_many_partitions_of_other_lengths():
    X, y = make_table("regression")
    model = BLRRegressor().fit(cut(X), cut(y, (100, 20)), sample_weight=2)
    assert_allclose(model.coef_, BLRRegressor().fit(X, y, np.full(120, 2)).coef_, rtol=1e-9)


def test_some_rows_and_columns_of_parquet_files(tmp_path):
    X, y = make_table("binary")
    frame = frame_of(X, note="text", flag=X[:, 0] > 1, y=y).astype({"x2": np.float32})
    frame["count"] = WEIGHTS.astype(np.int64)
    frame["is_kept"] = (frame.index < 40) | (frame.index > 90)  # None of the second file is.
    for start in (0, 40, 80):
        frame[start : start + 40].to_parquet(tmp_path / f"{start:03}.parquet")
    lazy, columns = dd.read_parquet(tmp_path), ["x2", "count", "x0", "flag"]
    lazy, frame = lazy[lazy["is_kept"]], frame[frame["is_kept"]]
    ours = BLRClassifier().fit(lazy[columns], lazy["y"])
    theirs = BLRClassifier().fit(frame[columns], frame["y"])
    assert_same_posterior(ours, theirs)
    assert ours.feature_names_in_.tolist() == columns
    proba = ours.predict_proba(lazy[columns]).compute()
    assert_allclose(proba, theirs.predict_proba(frame[columns]), atol=1e-3)


@pytest.mark.own_chains
@pytest.mark.parametrize(("task", "limit"), [("binary", 8), ("regression", 2)])
def test_passes_over_the_data(task, limit):
    X, y = make_table(task, n_rows=20_000, n_features=10)
    lengths = (5000, 15_000)
    watched = Watched(X, lengths)
    model = estimator_for(task).fit(watched.array, cut(y, lengths))
    assert 1 <= watched.n_passes <= limit
    assert_same_posterior(model, estimator_for(task).fit(X, y))


def test_the_sketch_of_a_distribution_against_exact_quantiles():
    rng, lengths = np.random.default_rng(0), (30_000, 10, 5000, *[2500] * 8)
    y = np.sort(rng.standard_t(3, sum(lengths)))
    y[np.abs(y) < 0.1] = 0
    rng.shuffle(y[20_000:])
    weight, model = rng.exponential(size=y.size) * (rng.random(y.size) < 0.9), BLRRegressor()
    X = rng.standard_normal((y.size, 1))
    settings = model.fit(X[:9], y[:9])._read_parameters()[1]
    rows = read_partitions(model, settings, cut(X, lengths), y, weight, HOST)[0]
    values, weights = rows.distribution(lambda batch: batch.y)
    assert values.size <= 4096
    assert weights.sum() == pytest.approx(weight.sum())
    assert values @ weights == pytest.approx(y @ weight)
    levels, method = np.linspace(0.002, 0.998, 250), "inverted_cdf"
    sketched = np.quantile(values, levels, weights=weights, method=method)
    low, high = np.quantile(y, [levels - 1e-3, levels + 1e-3], weights=weight, method=method)
    assert np.all((low <= sketched) & (sketched <= high))


def test_dask_is_imported_only_for_its_collections():
    code = (
        "import sys, sklearn_blr; X = [[0], [1], [2]];"
        "sklearn_blr.BLRRegressor().fit(X, [0, 2, 1]).predict(X);"
        "sys.exit('dask' in sys.modules or 'distributed' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.own_chains
@pytest.mark.parametrize("most_rows", [120, 60], ids=["all rows", "a coreset"])
def test_separable_classes_are_corrected_as_in_memory(monkeypatch, most_rows):
    X = np.random.default_rng(0).standard_normal((120, 2))
    y = X.sum(axis=1) > 0
    expected = BLRClassifier().fit(X, y)
    monkeypatch.setattr(method, "_MAX_SAMPLED_OUTPUTS", most_rows)
    model = BLRClassifier().fit(cut(sparse.csr_array(X), AWKWARD), cut(y, AWKWARD))
    ours, theirs = summary(model, coverage=0.9), summary(expected, coverage=0.9)
    for end in ("low", "high"):
        assert np.all(np.abs(ours[end] - theirs[end]) < 0.1 * (theirs["high"] - theirs["low"]))


@pytest.mark.own_chains
def test_a_small_table_is_refitted_as_in_memory_after_one_more_pass():
    X, y = make_table("poisson", 120, 30)
    X[:, 0] = np.exp(X[:, 0] / 4)
    counts = []
    for solver in ("von", "auto"):
        watched = Watched(X)
        model = BLRRegressor("poisson", solver=solver, exposure_col=0).fit(watched.array, y)
        counts.append(watched.n_passes)
    assert counts[1] == counts[0] + 1
    assert_same_posterior(model, clone(model).fit(X, y))
