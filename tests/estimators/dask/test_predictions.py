"""Predictions for partitions are lazy, and equal those for the same rows in memory."""

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import accuracy_score, r2_score

from sklearn_blr import BLRRegressor, predict_dist
from sklearn_blr.metrics import interval_coverage, log_density_scorer, neg_crps_scorer
from tests.estimators.dask.pieces import (
    AWKWARD,
    Watched,
    cut,
    cut_frame,
    frame_of,
    of_unknown_length,
)
from tests.tables import estimator_for, make_table

LENGTHS = (0, 119, 1)
OF_BOTH = [
    lambda model, X, y: model.predict(X),
    lambda model, X, y: model.predict_dist(X).mean(),
    lambda model, X, y: predict_dist(model, X).std(),
    lambda model, X, y: model.predict_dist(X).ppf(0.3),
    lambda model, X, y: model.predict_dist(X).interval(coverage=0.8),
    lambda model, X, y: model.predict_dist(X).logpdf(y),
]
OF_REGRESSORS = [
    lambda model, X, y: model.predict(X, True),
    lambda model, X, y: model.predict(X, quantiles=[0.1, 0.9], epistemic=True),
    lambda model, X, y: model.predict_dist(X).epistemic_std(),
    lambda model, X, y: model.predict_dist(X).cdf(y=y),
    lambda model, X, y: model.predict_dist(X).cdf(2.0),
    lambda model, X, y: model.predict_dist(X).crps(y),
    lambda model, X, y: model.sample_y(X, 3, random_state=0, epistemic=True),
]
OF_CLASSIFIERS = [
    lambda model, X, y: model.predict_proba(X),
    lambda model, X, y: model.predict_proba(X, return_std=True),
    lambda model, X, y: model.predict_proba(X, quantiles=[0.1, 0.9]),
    lambda model, X, y: model.predict_log_proba(X),
    lambda model, X, y: model.decision_function(X),
    lambda model, X, y: model.predict_dist(X).entropy(),
    lambda model, X, y: model.predict_dist(X).mutual_information(),
    lambda model, X, y: model.sample_proba(X, 3, random_state=0),
]


def fitted(task, **parameters):
    X, y = make_table(task)
    return estimator_for(task, **parameters).fit(X, y), X, y


def parts_of(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("regression", {}),
        ("regression", {"hidden_layer_sizes": 2, "random_state": 0}),
        ("poisson", {}),
        ("binary", {}),
        ("softmax", {}),
    ],
    ids=str,
)
def test_every_method_is_lazy_and_equal(task, parameters):
    model, X, y = fitted(task, **parameters)
    methods = OF_BOTH + (OF_REGRESSORS if isinstance(model, BLRRegressor) else OF_CLASSIFIERS)
    lazy_X, lazy_y = Watched(X, LENGTHS), Watched(y, LENGTHS)
    lazy = [part for f in methods for part in parts_of(f(model, lazy_X.array, lazy_y.array))]
    assert not lazy_X.reads + lazy_y.reads
    expected = [part for f in methods for part in parts_of(f(model, X, y))]
    for array, ours, theirs in zip(lazy, dask.compute(*lazy), expected, strict=True):
        assert isinstance(array, da.Array)
        assert (array.shape, array.dtype) == (theirs.shape, theirs.dtype)
        assert_allclose(ours, theirs, rtol=1e-7, atol=1e-12, strict=True)


def test_unknown_lengths_and_y_in_memory():
    X, y = make_table("regression")
    frame = frame_of(X)
    model, lazy = BLRRegressor().fit(frame, y), cut_frame(frame, AWKWARD)
    assert_allclose(dask.compute(*model.predict(lazy, True)), model.predict(frame, True))
    assert_allclose(model.predict_dist(lazy).cdf(y).compute(), model.predict_dist(frame).cdf(y))


def test_the_mean_and_the_std_share_one_reading():
    model, X, _ = fitted("regression")
    watched = Watched(X)
    dask.compute(*model.predict(watched.array, return_std=True))
    assert watched.n_passes == 1


def test_partitions_share_sampled_weights_but_not_noise():
    model, X, _ = fitted("regression")
    twice = cut(np.r_[X[:5], X[:5]], (5, 5))
    first, second = np.split(model.sample_y(twice, 4000, epistemic=True).compute(), 2)
    assert_allclose(first, second)
    dist = model.predict_dist(X[:5])
    shared = (dist.epistemic_std() / dist.std()) ** 2
    for draw, correlation in (
        (lambda: model.sample_y(twice, 4000, random_state=0), shared),
        (lambda: model.predict_dist(twice).sample(4000, random_state=0), 0),
    ):
        draws = draw().compute()
        assert_array_equal(draws, draw().compute())
        assert_allclose(draws.mean(axis=1), np.tile(dist.mean(), 2), atol=0.06)
        assert_allclose(draws.std(axis=1), np.tile(dist.std(), 2), rtol=0.05)
        assert_allclose(np.diag(np.corrcoef(draws), 5), correlation, atol=0.06)


def test_unseeded_draws_differ_by_call_but_not_by_computation():
    model, X, _ = fitted("regression")
    first, second = model.sample_y(cut(X)), model.sample_y(cut(X))
    assert_array_equal(first.compute(), first.compute())
    assert not np.any(first.compute() == second.compute())


@pytest.mark.parametrize("task", ["regression", "softmax"])
def test_scores(task):
    model, X, y = fitted(task)
    weight = np.where(np.arange(120) == 70, 0, np.linspace(0, 2, 120))
    lazy = of_unknown_length(cut(X, AWKWARD)), cut(y, AWKWARD)
    metric = r2_score if task == "regression" else accuracy_score
    for w in (None, weight):
        expected = metric(y, model.predict(X), sample_weight=w)
        assert model.score(*lazy, w) == pytest.approx(expected)
    dist = model.predict_dist(X)
    expected = np.average(dist.logpdf(y), weights=weight)
    assert log_density_scorer(model, *lazy, cut(weight)) == pytest.approx(expected)
    if task == "regression":
        assert neg_crps_scorer(model, *lazy) == pytest.approx(-dist.crps(y).mean())
        low, high = dist.interval(0.5)
        covered = interval_coverage(lazy[1], model.predict_dist(lazy[0]), 0.5)
        assert covered == pytest.approx(np.mean((low <= y) & (y <= high)))


@pytest.mark.parametrize("refit", ["fit", "partial_fit"])
def test_a_later_fit_leaves_a_lazy_result_alone(refit):
    X, y = make_table("regression")
    model = getattr(BLRRegressor(), refit)(X, y)
    lazy, dist, expected = model.predict(cut(X)), model.predict_dist(cut(X)), model.predict(X)
    getattr(model, refit)(X, -y)
    assert_allclose(lazy.compute(), expected)
    assert_allclose(dist.mean().compute(), expected)
    assert_allclose(model.predict(cut(X)).compute(), model.predict(X))


def test_bad_arguments_are_refused_at_once_and_bad_rows_when_computed():
    model, X, y = fitted("regression")
    with pytest.raises(ValueError, match="3 features"):
        model.predict(cut(X[:, :3]))
    with pytest.raises(ValueError, match="quantiles"):
        model.predict(cut(X), quantiles=[2])
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        model.score(cut(X), y[1:])
    with pytest.raises(ValueError, match="zero for every row"):
        model.score(cut(X), y, np.zeros(120))
    X[100, 2] = np.nan
    lazy = model.predict(cut(X))
    with pytest.raises(ValueError, match="NaN in column 2"):
        lazy.compute()
