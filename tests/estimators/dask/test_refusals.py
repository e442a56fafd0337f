"""Bad partitions get the errors of a table in memory. What cannot run says so before reading."""

import pickle
import re

import dask
import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, BLRRegressor, leave_one_out
from tests.estimators.dask.pieces import Watched, cut, cut_frame, frame_of, of_unknown_length
from tests.tables import MINIBATCH_SOLVERS, estimator_for, make_table


def spoilt(values, value):
    values = values.astype(float)
    values[(100, 2)[: values.ndim]] = value
    return values


@pytest.mark.parametrize(
    ("task", "spoil"),
    [
        ("binary", lambda X, y: (spoilt(X, np.nan), y)),
        ("regression", lambda X, y: (spoilt(X, np.nan), y)),
        ("regression", lambda X, y: (spoilt(X, np.nan), y, 1.0 * (np.arange(120) < 45))),
        ("regression", lambda X, y: (spoilt(X, np.inf), y)),
        ("regression", lambda X, y: (spoilt(X, 1e200), y)),
        ("regression", lambda X, y: (X * 1e-200, y)),
        ("regression", lambda X, y: (X + 1j, y)),
        ("regression", lambda X, y: (X, spoilt(y, np.nan))),
        ("regression", lambda X, y: (X, None)),
        ("regression", lambda X, y: (X, y, np.zeros(120))),
        ("binary", lambda X, y: (X, spoilt(y, np.nan))),
        ("binary", lambda X, y: (X, X[:, 0])),
        ("binary", lambda X, y: (X, 0 * y)),
        ("binary", lambda X, y: (X, y, 1.0 * y)),
        ("probit", lambda X, y: (X, np.where(np.arange(120) < 45, y, 2))),
    ],
)
def test_the_usual_error_leaves_the_estimator_as_it_was(task, spoil):
    X, y = make_table(task)
    model = estimator_for(task).fit(X[:, :2], y)
    before = pickle.dumps(model)
    with pytest.raises(ValueError) as usual:
        model.fit(*spoil(X, y))
    with pytest.raises(ValueError, match=re.escape(str(usual.value).splitlines()[0])):
        model.fit(*map(cut, spoil(X, y)))
    assert pickle.dumps(model) == before


def test_a_row_is_named_with_its_partition():
    X, y = make_table("poisson")
    with pytest.raises(ValueError, match=r"(?s)y is negative in row 55.*partition 1"):
        BLRRegressor("poisson").fit(cut(X), spoilt(y, -1))
    with pytest.raises(ValueError, match=r"(?s)sample_weight is negative in row 55.*partition 1"):
        BLRRegressor().fit(cut(X), y, spoilt(y, -1))


def test_a_column_is_named():
    X, y = make_table("regression")
    model = BLRRegressor()
    with pytest.raises(ValueError, match="NaN in column 'x2'"):
        model.fit(cut_frame(frame_of(spoilt(X, np.nan))), y)
    with pytest.raises(ValueError, match="'day'"):
        model.fit(cut_frame(frame_of(X, day=np.datetime64("2020-01-01"))), y)
    with pytest.raises(NotFittedError):
        model.predict(cut(X))


def test_bad_shapes():
    X, y = make_table("regression")
    fit = BLRRegressor().fit
    for flat in (cut(y), cut_frame(frame_of(X))["x0"], cut(X[:, :, None])):
        with pytest.raises(ValueError, match="2-D Dask array"):
            fit(flat, y)
    for short in (y[1:], cut(y[1:], (45, 74)), of_unknown_length(cut(y[1:], (45, 74)))):
        with pytest.raises(ValueError, match="inconsistent numbers of samples"):
            fit(cut(X), short)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        fit(cut(X), of_unknown_length(cut(y, (75, 45))))
    with pytest.raises(ValueError, match="dim 3"):
        fit(cut(X), cut(X[:, :, None]))
    with pytest.raises(ValueError, match="Every partition of X is empty"):
        fit(cut(X[:0], (0, 0)), y[:0])


def test_what_is_lazy_but_has_no_rows():
    X, y = make_table("regression")
    fit = BLRRegressor().fit
    with pytest.raises(ValueError, match=r"X is a Dask Delayed.*from_delayed"):
        fit(dask.delayed(X), y)
    with pytest.raises(ValueError, match="y is a Dask Delayed"):
        fit(cut(X), dask.delayed(y))
    for scalar in (cut(y).std(), cut_frame(frame_of(X))["x0"].std()):
        with pytest.raises(ValueError, match=r"sample_weight is a Dask .* Compute it"):
            fit(cut_frame(frame_of(X)), y, scalar)


def test_rows_of_y_for_an_empty_partition_of_x():
    X, y = make_table("regression")
    model, lazy = BLRRegressor().fit(X, y), of_unknown_length(cut(X[45:], (0, 75)))
    for use in (model.fit, model.score, lambda X, y: model.predict_dist(X).cdf(y).compute()):
        with pytest.raises(ValueError, match="partition 0: 0 rows against 45"):
            use(lazy, cut(y))
    with pytest.raises(ValueError, match="Every partition of X is empty"):
        model.score(cut(X[:0], (0, 0)), y[:0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: spoilt(y, np.nan), "NaN"),
        (lambda y: y + 0.5, "continuous"),
        (lambda y: y.astype(str), "string and number"),
    ],
)
def test_accuracy_refuses_what_it_does_in_memory(spoil, message):
    X, y = make_table("binary")
    with pytest.raises(ValueError, match=message):
        BLRClassifier().fit(X, y).score(cut(X), cut(spoil(y)))


def test_rows_that_change_between_passes():
    """A diagonal covariance keeps a number for each row from one pass to the next."""
    X, y = make_table("binary")
    rng = np.random.default_rng(0)
    shuffled = cut(np.c_[X, y]).map_blocks(lambda block: rng.permutation(block), dtype=float)
    with pytest.raises(ValueError, match=r"changed their order.*persist"):
        BLRClassifier(covariance_type="diag").fit(shuffled[:, :4], shuffled[:, 4])


@pytest.mark.parametrize(
    ("model", "way_out"),
    [
        *((BLRClassifier(solver=name), "Use solver='von'") for name in MINIBATCH_SOLVERS),
        (BLRClassifier(solver="ivon", hidden_layer_sizes=3), "Use solver='gauss_newton'"),
        (BLRRegressor(batch_size=32), "Leave batch_size at 'auto'"),
        (BLRRegressor(hidden_layer_sizes=(200, 200)), "Change hidden_layer_sizes"),
        (BLRRegressor(hidden_layer_sizes=3, covariance_type="diag"), "covariance_type='full'"),
        (BLRRegressor(device="cuda:1"), "Use device='cuda' or None"),
        (BLRMixtureOptimizer(BLRClassifier(solver="ivon")), "Use solver='von'"),
    ],
    ids=str,
)
def test_a_refused_fit_reads_nothing(model, way_out):
    X, y = map(Watched, make_table("binary"))
    with pytest.raises(ValueError, match=way_out):
        model.fit(of_unknown_length(X.array), y.array)
    assert not X.reads + y.reads


def test_a_student_t_mixture_is_refused():
    X, y = make_table("student_t")
    with pytest.raises(ValueError, match=r"Use BLRRegressor\('student_t'\)"):
        BLRMixtureOptimizer(BLRRegressor("student_t")).fit(cut(X), y)


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_what_needs_rows_in_memory_reads_nothing(task):
    table = make_table(task)
    model, (X, y) = estimator_for(task).fit(*table), map(Watched, table)
    for method in (estimator_for(task).partial_fit, model.partial_fit):
        with pytest.raises(TypeError, match="give one partition at a time"):
            method(X.array, y.array)
    with pytest.raises(TypeError, match=r"X\.compute\(\)"):
        leave_one_out(model, X.array, y.array)
    assert not X.reads + y.reads
