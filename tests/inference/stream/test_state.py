"""What a stream keeps, and what it refuses."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from sklearn_blr import BLRClassifier, BLRRegressor, rule
from tests.tables import TASKS, estimator_for, make_table, mean_and_std, posterior_gap, streamed


@pytest.mark.parametrize("classes", [["a", "b"], ["a", "b", "c"]])
def test_a_first_batch_of_one_class(classes):
    X = make_table("binary", 5)[0]
    model = BLRClassifier().partial_fit(X, ["a"] * 5, classes=classes)
    proba = model.predict_proba(X)
    assert proba.shape == (5, len(classes))
    assert_allclose(proba.sum(axis=1), 1)
    assert (model.predict(X) == "a").all()
    before = pickle.loads(pickle.dumps(model.__getstate__()))
    with pytest.raises(ValueError, match="'z'"):
        model.partial_fit(X[:2], ["b", "z"])
    assert_equal(model.__getstate__(), before)
    with pytest.raises(ValueError, match="classes"):
        BLRClassifier().partial_fit(X, ["a"] * 5)


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_a_network_learns_a_bend_from_single_rows(task):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (400, 1))
    y = np.cos(1.5 * X[:, 0]) + 0.1 * rng.normal(size=400)
    y = y > 0 if task == "binary" else y
    model = estimator_for(task, hidden_layer_sizes=4, random_state=0)
    assert streamed(model, X[:80], y[:80], 1).score(X[80:], y[80:]) > 0.9
    assert np.isfinite(mean_and_std(model, X)).all()


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("regression", {}),
        ("binary", {"half_life": 100}),
        ("binary", {"covariance_type": "diag"}),
        ("negative_binomial", {}),
        ("regression", {"hidden_layer_sizes": 2, "random_state": 0}),
    ],
    ids=str,
)
def test_neither_saving_nor_reading_attributes_changes_a_stream(task, parameters):
    X, y = make_table(task, 330, 2)
    quiet, disturbed = (estimator_for(task, **parameters) for _ in range(2))
    for start, stop in [(0, 100), (100, 102), (102, 300), (300, 303), (303, 330)]:
        quiet.partial_fit(X[start:stop], y[start:stop])
        disturbed.partial_fit(X[start:stop], y[start:stop]).predict(X[:1])
        pickle.dumps(disturbed)
    assert posterior_gap(disturbed, quiet) < 1e-9


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_the_caller_may_reuse_its_arrays(task):
    X, y = make_table(task, 60)
    model, batch_X, batch_y = estimator_for(task), X[:20].copy(), y[:20].copy()
    for start in (0, 20, 40):
        batch_X[:], batch_y[:] = X[start : start + 20], y[start : start + 20]
        model.partial_fit(batch_X, batch_y)
    batch_X[:] = 0
    assert posterior_gap(model, streamed(estimator_for(task), X, y, 20)) == 0


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_the_state_does_not_grow(task):
    X, y = make_table(task, 2400)
    model = estimator_for(task)
    sizes = [
        len(pickle.dumps(model.partial_fit(*batch)))
        for batch in zip(np.split(X, 24), np.split(y, 24), strict=True)
    ]
    assert max(sizes[12:]) < 1.05 * max(sizes[:6]) < X.nbytes / 3


def test_a_million_rows_keep_a_valid_posterior():
    X, y = make_table("regression", 50_000, 2, correlation=0.999999)
    model = BLRRegressor()
    for _ in range(20):
        model.partial_fit(X + 1e4, y)
    assert posterior_gap(model, BLRRegressor().fit(X + 1e4, y, np.full(50_000, 20))) < 1e-3


BAD_BATCHES = {
    "NaN": lambda X, y: {"X": X * [1, np.nan, 1, 1], "y": y},
    "infinity": lambda X, y: {"X": X + np.inf, "y": y},
    "features": lambda X, y: {"X": X[:, :3], "y": y},
    "(?i)y .*NaN": lambda X, y: {"X": X, "y": y * np.nan},
    "inconsistent|rows": lambda X, y: {"X": X, "y": y[:-1]},
    "sample_weight": lambda X, y: {"X": X, "y": y, "sample_weight": -np.ones(len(y))},
    "large|overflow": lambda X, y: {"X": X * 1e200, "y": y},
}


@pytest.mark.parametrize("message", BAD_BATCHES)
@pytest.mark.parametrize("task", ["regression", "binary", "poisson"])
def test_a_refused_batch_leaves_the_model_as_it_was(task, message):
    X, y = make_table(task, 40)
    model = estimator_for(task)
    for _ in ("before the first batch", "after it"):
        before = pickle.loads(pickle.dumps(model.__getstate__()))
        if message != "features" or hasattr(model, "n_features_in_"):
            with pytest.raises(ValueError, match=message):
                model.partial_fit(**BAD_BATCHES[message](X[:8], y[:8]))
        assert_equal(model.__getstate__(), before)
        model.partial_fit(X, y)


def test_a_batch_without_weight_changes_nothing():
    X, y = make_table("regression", 40)
    model = BLRRegressor().partial_fit(X, y).partial_fit(X, -y, np.zeros(40))
    assert posterior_gap(model, BLRRegressor().fit(X, y)) < 1e-6


@pytest.mark.parametrize(
    "change",
    [{"likelihood": "student_t"}, {"hidden_layer_sizes": 3}, {"fit_intercept": False}],
    ids=str,
)
@pytest.mark.parametrize("first", ["fit", "partial_fit"])
def test_another_model_cannot_continue_the_stream(first, change):
    X, y = make_table("regression", 40)
    model = getattr(BLRRegressor(), first)(X, y).set_params(**change)
    with pytest.raises(ValueError, match=next(iter(change))):
        model.partial_fit(X, y)


@pytest.mark.parametrize("half_life", [0, -1, np.nan, "long"])
def test_a_half_life_that_is_not_positive(half_life):
    with pytest.raises(ValueError, match="half_life must be"):
        BLRRegressor(half_life=half_life).partial_fit(*make_table("regression"))


def test_a_solver_without_a_posterior_has_no_partial_fit():
    assert not hasattr(BLRRegressor(solver="adam"), "partial_fit")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("task", [*TASKS, "poisson"])
def test_no_stream_learns_without_the_one_update(monkeypatch, task):
    monkeypatch.setattr(rule, "blend", lambda current, target, rate: current)
    model = estimator_for(task, max_iter=3)
    assert not streamed(model, *make_table(task, 300), [20, 21, 22, 280, 299]).coef_.any()
