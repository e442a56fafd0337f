"""Rows of X, y, weights and lazy predictions either match, or the call is refused."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from sklearn_blr import (
    BLRClassifier,
    BLRExpertAggregator,
    BLRGaussianMixture,
    BLRKalmanRegressor,
    BLRRegressor,
)
from sklearn_blr.metrics import interval_coverage, log_density_scorer, neg_crps_scorer
from tests.estimators.dask.pieces import assert_same_posterior

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.standard_normal(600), "key": RNG.integers(0, 9, 600)})
TABLE = TABLE.assign(y=2 * TABLE["x"], time=np.arange(600) // 3, weight=1.0 + TABLE["key"])
TABLE["label"] = TABLE["x"] + RNG.logistic(size=600) > 0
LOOKUP = pd.DataFrame({"key": range(9), "size": 1.0})
MISMATCH = r"may not match.*frame\.persist\(\)"

SHUFFLES = {
    "sort_values": lambda f: f.sort_values("key"),
    "sort and filter": lambda f: (g := f.sort_values("key"))[g["x"] > -1],
    "sort of sorted rows": lambda f: f.sort_values("time"),
    "shuffle": lambda f: f.shuffle("key"),
    "shuffle by tasks": lambda f: f.shuffle("key", shuffle_method="tasks"),
    "set_index": lambda f: f.set_index("key"),
    "merge": lambda f: f.merge(dd.from_pandas(LOOKUP, 2), on="key", broadcast=False),
    "broadcast merge": lambda f: f.merge(dd.from_pandas(LOOKUP, 2), on="key", broadcast=True),
    "merge with pandas": lambda f: f.merge(LOOKUP, on="key", how="right"),
    "drop_duplicates": lambda f: f.drop_duplicates(subset=["x"]),
    "groupby": lambda f: f.groupby("time")[["x", "y"]].mean(),
}
SELECTIONS = {
    "loc": lambda f: f.loc[150:],
    "loc and repartition": lambda f: f.loc[150:520].repartition(npartitions=2),
    "concat of locs": lambda f: dd.concat([f.loc[:250], f.loc[350:]]),
    "head": lambda f: f.head(250, npartitions=3, compute=False),
    "tail": lambda f: f.tail(50, compute=False),
    "partitions": lambda f: f.partitions[[4, 1, 2]],
    "filter": lambda f: f[f["time"] > 80],
    "sample": lambda f: f[["x", "y"]].sample(frac=0.5),
    "random_split": lambda f: f[["x", "y"]].random_split([0.5, 0.5], random_state=0)[0],
    "map_partitions": lambda f: f[["x", "y"]].map_partitions(lambda part: part[::-1]),
}


@pytest.fixture(scope="module")
def model():
    return BLRRegressor().fit(TABLE[["x"]], TABLE["y"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    dd.from_pandas(TABLE, 6).to_parquet(folder := tmp_path_factory.mktemp("files"))
    return folder


def slope(*data):
    return BLRRegressor().fit(*data).coef_[0]


def check_a_shuffled_frame(frame, model):
    """The test on a cluster calls this too, where Dask shuffles from peer to peer."""
    X, y = frame[["x"]], frame["y"]
    assert slope(X, y) == pytest.approx(2)
    unshuffled, in_memory = dd.from_pandas(TABLE[["x"]], frame.npartitions), np.ones(600)
    X_array, y_array, frame = X.values, y.values, frame.persist()
    computed = frame[["x"]].compute()
    for data in (
        *((X_array, y_array), (X_array, in_memory), (X, y, in_memory), (unshuffled, y)),
        *((computed, y), (computed, y_array)),
    ):
        with pytest.raises(ValueError, match=MISMATCH):
            slope(*data)
    with pytest.raises(ValueError, match=MISMATCH):
        model.predict(X)
    assert slope(computed, frame["y"]) == pytest.approx(2)
    assert slope(frame[["x"]].values, frame["y"].values) == pytest.approx(2)
    assert_allclose(model.predict(frame[["x"]]).compute(), frame["y"].compute(), atol=1e-6)


@pytest.mark.parametrize("step", SHUFFLES)
def test_a_shuffled_frame(step, model):
    check_a_shuffled_frame(SHUFFLES[step](dd.from_pandas(TABLE, 3)), model)


def test_two_shuffles_are_refused_and_one_array_is_not():
    frame = dd.from_pandas(TABLE, 3)
    with pytest.raises(ValueError, match=MISMATCH):
        slope(frame.shuffle("key")[["x"]], frame[["key", "y"]].shuffle("key", max_branch=2)["y"])
    array = frame.shuffle("key")[["x", "y"]].values
    assert slope(array[:, :1], array[:, 1]) == pytest.approx(2)


def test_the_refusal_names_the_column_at_fault():
    frame = dd.from_pandas(TABLE, 3)
    shuffled = frame.shuffle("key")
    with pytest.raises(ValueError, match="X and sample_weight may not match"):
        slope(shuffled[["x"]], shuffled["y"], frame["weight"])


def test_frames_that_are_persisted_separately():
    frame = dd.from_pandas(TABLE, 3)
    X, y = frame[["x"]].persist(), frame["y"].persist()
    assert slope(X, y) == slope(X, y.reset_index(drop=True)) == pytest.approx(2)
    with pytest.raises(ValueError, match=MISMATCH):
        slope(X, frame.map_partitions(permuted)["y"].persist())


def test_a_column_in_memory_or_in_other_partitions_has_its_index_compared():
    first, second = (TABLE.sample(frac=1, random_state=seed) for seed in range(2))
    X = dd.from_pandas(first[["x"]], 3, sort=False).persist()
    for y in (second["y"], dd.from_pandas(second["y"], 2, sort=False).persist()):
        with pytest.raises(ValueError, match=MISMATCH):
            slope(X, y)
    with pytest.raises(ValueError, match="X and sample_weight may not match"):
        slope(X, first["y"], second["weight"])
    assert slope(X, first["y"]) == slope(X, first["y"].reset_index(drop=True)) == pytest.approx(2)
    assert slope(dd.from_pandas(first[["x"]].reset_index(drop=True), 3), first["y"]) > 1.99


@pytest.mark.parametrize("share", [0.5, 1])
def test_rows_that_from_pandas_has_sorted(share):
    rows = TABLE.sample(frac=share, random_state=0)
    with pytest.raises(ValueError, match="sort=False"):
        slope(dd.from_pandas(rows[["x"]], 3), rows["y"])


def test_sparse_partitions_of_a_shuffled_frame():
    array = dd.from_pandas(TABLE, 2).shuffle("key")[["x", "key", "label"]].astype(float).values
    X = array[:, :2].map_blocks(sparse.csr_array)
    ours = BLRClassifier(covariance_type="diag").fit(X, array[:, 2])
    theirs = BLRClassifier(covariance_type="diag").fit(TABLE[["x", "key"]], 1.0 * TABLE["label"])
    assert_same_posterior(ours, theirs)


def test_a_split_without_a_seed(model):
    frame = dd.from_pandas(TABLE, 3)[["x", "y"]].random_split([0.5, 0.5])[0]
    assert slope(frame[["x"]], frame["y"]) == pytest.approx(2)
    with pytest.raises(ValueError, match="random_state"):
        model.predict(frame[["x"]])
    with pytest.raises(ValueError, match="random_state"):
        slope(frame[["x"]].values, frame["y"].values)


def test_every_lazy_method_is_refused_and_every_score_is_right():
    frame, X = dd.from_pandas(TABLE, 3).sort_values("key"), TABLE[["x"]]
    regressor = BLRRegressor().fit(X, TABLE["weight"] + TABLE["y"])
    classifier = BLRClassifier().fit(X, TABLE["label"])
    mixture = BLRGaussianMixture(2, random_state=0).fit(X)
    dist = regressor.predict_dist
    for method in (
        *(regressor.predict, regressor.sample_y, classifier.predict, classifier.predict_proba),
        *(classifier.decision_function, classifier.predict_log_proba, classifier.sample_proba),
        *(mixture.predict, mixture.predict_proba, mixture.score_samples),
        *(lambda X: dist(X).std(), lambda X: dist(X).sample(), lambda X: dist(X).cdf(frame["y"])),
    ):
        with pytest.raises(ValueError, match=MISMATCH):
            method(frame[["x"]])
    for score, name in (
        (regressor.score, "y"),
        (classifier.score, "label"),
        (lambda X, weight: mixture.score(X, sample_weight=weight), "weight"),
        (lambda X, y: log_density_scorer(regressor, X, y), "y"),
        (lambda X, y: neg_crps_scorer(regressor, X, y), "y"),
        (lambda X, y: interval_coverage(y, dist(X), 0.95), "y"),
    ):
        assert score(frame[["x"]], frame[name]) == pytest.approx(score(X, TABLE[name]))
        with pytest.raises(ValueError, match=MISMATCH):
            score(frame[["x"]], TABLE[name])


def permuted(part):
    """Stand for the shuffle on disk, whose order changes only when its threads race."""
    return part.sample(frac=1).sort_values("label", kind="stable")


def test_numbers_kept_for_each_row_survive_a_new_order():
    """The labels are sorted, so they look the same in every pass."""
    frame = dd.from_pandas(TABLE, 2).shuffle("key").map_partitions(permuted)
    ours, theirs = (
        BLRClassifier(covariance_type="diag").fit(f[["x", "key"]], f["label"], f["weight"])
        for f in (frame, TABLE)
    )
    assert_same_posterior(ours, theirs)


def test_a_new_order_is_noticed_where_the_labels_hide_it():
    frame = dd.from_pandas(TABLE, 2).map_partitions(permuted)
    with pytest.raises(ValueError, match="changed their order"):
        BLRClassifier(covariance_type="diag").fit(frame[["x", "key"]], frame["label"])


def test_other_rows_in_each_pass_are_refused():
    frame = dd.from_pandas(TABLE, 2).shuffle("key").map_partitions(permuted).sample(frac=0.5)
    with pytest.raises(ValueError, match=r"rows have changed.*persist"):
        BLRClassifier().fit(frame[["x"]], frame["label"])


def check_a_selection(frame, model):
    X, y = frame[["x"]], frame["y"]
    expected = y.compute()
    assert_allclose(model.predict(X).compute(), expected, atol=1e-6)
    for data in ((X, y), (X, expected), (X.values, y.values)):
        assert slope(*data) == pytest.approx(2)


@pytest.mark.parametrize("step", SELECTIONS)
def test_some_rows_of_files_whose_partitions_dask_merges(step, model, folder):
    check_a_selection(SELECTIONS[step](dd.read_parquet(folder, calculate_divisions=True)), model)


@pytest.mark.parametrize("step", list(SELECTIONS)[:3])
def test_a_slice_of_the_index(step, model):
    check_a_selection(SELECTIONS[step](dd.from_pandas(TABLE, 6)), model)


def test_files_that_a_filter_drops(model, tmp_path):
    dd.from_pandas(TABLE, 2).to_parquet(tmp_path, partition_on="key")
    frame = dd.read_parquet(tmp_path, filters=[("key", ">", 5)])
    check_a_selection(frame[frame["time"] > 120], model)


def test_predictions_keep_the_partitions_of_files(model, folder):
    frame = dd.read_parquet(folder)
    predicted = model.predict(frame[["x"]])
    assert predicted.npartitions == frame.npartitions
    assert_allclose(predicted.compute(), TABLE["y"], atol=1e-6)


def test_every_method_refuses_a_shuffled_column_beside_x_in_memory(model):
    frame = dd.from_pandas(TABLE, 6).shuffle("key")
    X, y, labels, weight = TABLE[["x"]], frame["y"], frame["label"], frame["weight"]
    classifier = BLRClassifier().fit(X, TABLE["label"])
    for call in (
        lambda: BLRRegressor().partial_fit(X, y),
        lambda: BLRRegressor().fit(X, TABLE["y"], weight),
        lambda: BLRKalmanRegressor().fit(X, y),
        lambda: BLRExpertAggregator().fit(X, y),
        lambda: BLRGaussianMixture().fit(X, sample_weight=weight),
        lambda: model.score(X, y),
        lambda: model.predict_dist(X).logpdf(y),
        lambda: interval_coverage(y, model.predict_dist(X)),
        lambda: neg_crps_scorer(model, X, y),
        lambda: classifier.score(X, labels),
        lambda: classifier.predict_dist(X).logpdf(labels),
    ):
        with pytest.raises(ValueError, match=MISMATCH):
            call()
    assert model.score(X, dd.from_pandas(TABLE, 6)["y"]) == pytest.approx(1)
