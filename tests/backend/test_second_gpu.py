"""CuPy computes on the current GPU. These tests keep X on another one, and so need two."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, BLRRegressor, leave_one_out, priors
from sklearn_blr.backend import resolve_device
from sklearn_blr.metrics import interval_coverage, log_density_scorer, neg_crps_scorer
from sklearn_blr.plots import CalibrationDisplay, PredictiveBandDisplay
from tests.backend.parity import assert_on_the_device, every_prediction
from tests.tables import LIKELIHOODS, TASKS, estimator_for, make_table, posterior_gap

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The fit did not converge")]
NETWORKS = [{"hidden_layer_sizes": 2, "solver": name} for name in ("gauss_newton", "ivon")]


@pytest.fixture
def other():
    """The second GPU. The first is current, and must still be so after the test."""
    try:
        device = resolve_device("cuda:1", None)
    except ValueError:
        pytest.skip("Fewer than two GPUs, or no CuPy.")
    first = resolve_device("cuda:0", None)
    with first.active():
        yield device
        assert resolve_device("cuda", None) == first


def assert_same_scores(model, there, here):
    assert model.score(*there) == pytest.approx(model.score(*here))
    is_regressor = hasattr(model, "sample_y")
    for scorer in [log_density_scorer] + [neg_crps_scorer] * is_regressor:
        assert scorer(model, *there) == pytest.approx(scorer(model, *here))
    if is_regressor:
        ours, theirs = (interval_coverage(y, model.predict_dist(X)) for X, y in (there, here))
        assert ours == theirs


@pytest.mark.parametrize(
    ("task", "n_features", "parameters"),
    [
        *((task, 2, {}) for task in (*TASKS, *LIKELIHOODS) if task not in ("quantile", "hinge")),
        *((task, 2, network | {"max_iter": 3}) for task in TASKS for network in NETWORKS),
        ("softmax", 2, {"covariance_type": "diag"}),
        ("regression", 260, {}),
        ("regression", 2, {"prior": priors.Gaussian([None, "a"])}),
    ],
    ids=str,
)
def test_a_fit_its_predictions_and_its_scores(other, task, n_features, parameters):
    X, y = make_table(task, 40, n_features)
    model = estimator_for(task, tol=0.1, random_state=0, **parameters)
    model.fit(other.move(X), other.move(y), other.move(np.linspace(1, 2, 40)))
    here = X[:3], y[:3]
    there = tuple(map(other.move, here))
    assert_on_the_device(other, every_prediction(model, *there), every_prediction(model, *here))
    assert_same_scores(model, there, here)


@pytest.mark.parametrize("task", [*TASKS, "poisson"])
def test_a_mixture(other, task):
    X, y = make_table(task, 40, 2)
    model = BLRMixtureOptimizer(estimator_for(task), n_components=2, random_state=0)
    model = model.fit(other.move(X), other.move(y))
    here = X[:3], y[:3]
    there = tuple(map(other.move, here))
    results = (every_prediction(model._model, *rows) for rows in (there, here))
    assert_on_the_device(other, *results)
    assert_same_scores(model, there, here)


@pytest.mark.parametrize("device", [None, "cpu", "cuda:0"])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_exposure_wherever_the_fit_runs(other, container, method, device):
    rng = np.random.default_rng(0)
    X = rng.uniform(0.5, 2, (300, 3))
    y = rng.poisson(X[:, 1] * np.exp(X[:, 0]))
    model, expected = (BLRRegressor("poisson", exposure_col=1, device=d) for d in (device, None))
    for rows in (slice(40), slice(40, 42), slice(42, None)):
        getattr(model, method)(other.move(container(X[rows])), other.move(y[rows]))
        assert posterior_gap(model, getattr(expected, method)(X[rows], y[rows])) < 1e-3
    assert_on_the_device(other, [model.predict(other.move(container(X)))], [model.predict(X)])


@pytest.mark.parametrize("task", TASKS)
def test_a_stream_and_leave_one_out(other, task):
    X, y = make_table(task, 60, 2)
    model, expected = estimator_for(task), estimator_for(task)
    for rows in (slice(58), slice(58, None)):
        model.partial_fit(other.move(X[rows]), other.move(y[rows]))
        assert posterior_gap(model, expected.partial_fit(X[rows], y[rows])) < 1e-4
    scores = leave_one_out(model, other.move(X), other.move(y))
    assert_on_the_device(other, scores.values(), leave_one_out(model, X, y).values())


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_bad_values_are_named(other, container):
    X, y = make_table("binary", 40, 3)
    model = BLRClassifier().fit(X, y)
    X[3, 2] = np.nan
    for call in (model.fit, model.partial_fit, model.score):
        with pytest.raises(ValueError, match="NaN in column 2"):
            call(other.move(container(X)), y)


@pytest.mark.parametrize("task", TASKS)
def test_displays(other, task):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    X, y = make_table(task, 40, 2)
    model = estimator_for(task).fit(X, y)

    def drawn(X, y, grid):
        ax = figure.add_subplot()
        band = PredictiveBandDisplay.from_estimator(model, X, y, feature=0, grid=grid, ax=ax)
        calibration = CalibrationDisplay.from_estimator(model, X, y, ax=figure.add_subplot())
        return band.mean, *band.epistemic, *calibration.observed

    data = X, y, np.linspace(-1, 1, 5)
    for ours, theirs in zip(drawn(*map(other.move, data)), drawn(*data), strict=True):
        assert type(ours) is np.ndarray
        assert_allclose(ours, theirs, atol=1e-6)


def test_a_search(other):
    def fun(x):
        assert x.device == other.handle
        return ((x**2 - 1) ** 2).sum(axis=1)

    bounds = other.move(np.array([[-2.0, 2.0]]))
    result = BLRMixtureOptimizer(random_state=0).minimize(fun, bounds=bounds, vectorized=True)
    assert_allclose(np.sort(result.xl[:, 0]), [-1, 1], atol=1e-5)
