"""One implementation on array-api-strict's second device and, if there is one, on a GPU."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

from sklearn_blr import (
    BLRClassifier,
    BLRGaussianMixture,
    BLRKalmanRegressor,
    BLRMixtureOptimizer,
    BLRRegressor,
    leave_one_out,
    priors,
    summary,
)
from sklearn_blr.backend import device_of, to_host
from sklearn_blr.data import buffer
from sklearn_blr.families.covariance.batched import DenseGaussians
from sklearn_blr.families.mixture import Categorical, GaussianMixture
from sklearn_blr.metrics import log_density_scorer
from sklearn_blr.search.sites import Sample, estimate_target, point_weights, whitened_points
from sklearn_blr.solvers.trust_region import trusted_step
from tests.backend.parity import assert_on_the_device, every_prediction
from tests.tables import (
    LIKELIHOODS,
    MINIBATCH_SOLVERS,
    TASKS,
    Pinball,
    estimator_for,
    make_table,
    mean_and_std,
    posterior_gap,
)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"covariance_type": "block"},
        {"covariance_type": "diag"},
        {"solver": "newton"},
        {"solver": "newton", "covariance_type": "block"},
        {"learning_rate": 0.7, "fit_intercept": False, "standardize": False},
        {"batch_size": 30, "tol": 0.2, "random_state": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("task", TASKS)
def test_a_fit_on_the_device_equals_numpy_s(device, task, parameters):
    X, y = make_table(task, 60)
    X[:, 0] = X[:, 0] > 0
    data = X, y, np.linspace(0, 2, len(y))
    model = estimator_for(task, **parameters).fit(*map(device.move, data))
    expected = estimator_for(task, **parameters).fit(*data)
    assert type(model.coef_) is type(model.posterior_.mean) is np.ndarray
    assert posterior_gap(model, expected) < 1e-4
    assert model.elbo_ == pytest.approx(expected.elbo_, abs=1e-4)
    assert model.set_params(warm_start=True).fit(device.move(X), y).converged_
    assert_allclose(summary(pickle.loads(pickle.dumps(model)))["mean"], model.posterior_.mean)


@pytest.mark.parametrize(
    ("task", "shape"),
    [
        ("regression", (20_000, 40)),
        ("regression", (8, 40)),
        ("binary", (45_000, 50)),
        ("binary", (3000, 200)),
    ],
)
def test_the_fast_paths_on_the_device(device, task, shape):
    X, y = make_table(task, *shape)
    X = (X + 1e4).astype(np.float32)
    model = estimator_for(task).fit(device.move(X), y)
    assert posterior_gap(model, estimator_for(task).fit(X, y)) < 0.01


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
@pytest.mark.parametrize("covariance_type", ["full", "block", "diag"])
@pytest.mark.parametrize("task", TASKS)
def test_predictions_come_back_where_x_lives(device, task, covariance_type, dtype):
    X, y = make_table(task, 40)
    X = X.astype(dtype)
    model = estimator_for(task, covariance_type=covariance_type).fit(X, y)
    moved = device.move(X), device.move(y)
    for ours, expected in zip(
        every_prediction(model, *moved), every_prediction(model, X, y), strict=True
    ):
        assert device_of(ours) == device
        assert to_host(ours).dtype == expected.dtype
        assert_allclose(to_host(ours), expected, rtol=1e-6, atol=1e-9)
    assert model.score(*moved) == pytest.approx(model.score(X, y))
    assert log_density_scorer(model, *moved) == pytest.approx(log_density_scorer(model, X, y))


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("task", TASKS)
def test_a_kronecker_covariance_on_the_device(device, task):
    X, y = make_table(task, 80)
    model = estimator_for(task, hidden_layer_sizes=3, batch_size=20, max_iter=4, random_state=0)
    expected = model.fit(X, y).posterior_.covariance()
    moved = device.move(X), device.move(y)
    assert model.fit(*moved).covariance_type_ == "kronecker"
    assert_allclose(model.posterior_.covariance(), expected, rtol=1e-4, atol=1e-7)
    pairs = zip(every_prediction(model, *moved), every_prediction(model, X, y), strict=True)
    for ours, theirs in pairs:
        assert device_of(ours) == device
        assert_allclose(to_host(ours), theirs, rtol=1e-6, atol=1e-9)


@pytest.mark.filterwarnings("ignore:The fit did not converge", "ignore:.*learns no posterior")
@pytest.mark.parametrize(("sizes", "activation"), [((), "tanh"), (3, "relu"), ((3, 2), "gelu")])
@pytest.mark.parametrize("solver", ["gauss_newton", *MINIBATCH_SOLVERS])
@pytest.mark.parametrize("task", TASKS)
def test_networks_and_minibatch_solvers_on_the_device(device, task, solver, sizes, activation):
    X, y = make_table(task, 40)
    data = X, y, np.linspace(0, 2, len(y))
    options = {"hidden_layer_sizes": sizes, "activation": activation, "solver": solver}
    model = estimator_for(task, max_iter=4, random_state=0, **options)
    expected = every_prediction(model.fit(*data), X, y)
    X, y, weight = map(device.move, data)
    for ours, theirs in zip(every_prediction(model.fit(X, y, weight), X, y), expected, strict=True):
        assert device_of(ours) == device
        assert_allclose(to_host(ours), theirs, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", [*LIKELIHOODS, "own"])
def test_each_likelihood_on_the_device(device, name):
    X, y = make_table("quantile" if name == "own" else name, 60, 2)
    model = BLRRegressor(Pinball()) if name == "own" else estimator_for(name)
    model.set_params(tol=0.01)
    if name == "poisson":
        model.exposure_col, X = 0, np.exp(X / 2)

    def predictions(X, y):
        model.fit(X, y)
        X, y = X[:3, :], y[:3]
        if name == "hinge":
            return [model.predict(X), model.decision_function(X)]
        if name in ("quantile", "own"):
            return model.predict(X, return_std=True, epistemic=True)
        predict = getattr(model, "predict_proba", model.predict)
        return [*predict(X, return_std=True), model.predict_dist(X).logpdf(y)]

    assert_on_the_device(device, predictions(device.move(X), device.move(y)), predictions(X, y))


@pytest.mark.parametrize(
    "name", [name for name in LIKELIHOODS if name not in ("quantile", "hinge")]
)
def test_every_prediction_of_each_likelihood_on_the_device(device, name):
    X, y = make_table(name, 60, 2)
    model, X, y = estimator_for(name, tol=0.1).fit(X, y), X[:2], y[:2]
    results = every_prediction(model, device.move(X), device.move(y))
    assert_on_the_device(device, results, every_prediction(model, X, y))


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("solver", ["gauss_newton", "ivon"])
@pytest.mark.parametrize("name", [*LIKELIHOODS, "own"])
def test_a_network_with_each_likelihood_on_the_device(device, name, solver):
    X, y = make_table("quantile" if name == "own" else name, 40, 2)
    model = BLRRegressor(Pinball()) if name == "own" else estimator_for(name)
    model.set_params(hidden_layer_sizes=2, solver=solver, max_iter=3, random_state=0)
    predict = "decision_function" if isinstance(model, BLRClassifier) else "predict"
    ours, theirs = (getattr(model.fit(rows, y), predict)(rows) for rows in (device.move(X), X))
    assert_on_the_device(device, [ours], [theirs], 1e-4)


@pytest.mark.parametrize(
    ("task", "n_features", "prior"),
    [
        ("regression", 4, priors.Gaussian([None, "a", "a", "b"])),
        ("regression", 4, "ard"),
        ("binary", 4, "horseshoe"),
        ("regression", 260, "gaussian"),
        ("regression", 260, priors.Gaussian([None] + ["a"] * 259)),
        ("binary", 260, "gaussian"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_priors_and_wide_tables_on_the_device(device, task, n_features, prior):
    X, y = make_table(task, 40, n_features)
    model = estimator_for(task, prior=prior, tol=0.02).fit(device.move(X), device.move(y))
    expected = estimator_for(task, prior=prior, tol=0.02).fit(X, y)
    assert posterior_gap(model, expected) < 1e-4
    results = every_prediction(expected, device.move(X), device.move(y))
    assert_on_the_device(device, results, every_prediction(expected, X, y))


@pytest.mark.parametrize("task", ["regression", "binary", "poisson"])
def test_a_stream_on_the_device(device, task):
    X, y = make_table(task, 320, 2)
    model, expected = (estimator_for(task, half_life=200, tol=0.01) for _ in range(2))
    for start, stop in [(0, 40), (40, 41), (41, 300), (300, 320)]:
        weight = np.linspace(1, 2, stop - start)
        batch = {"X": X[start:stop], "y": y[start:stop], "sample_weight": weight}
        model.partial_fit(**{name: device.move(part) for name, part in batch.items()})
        assert posterior_gap(model, expected.partial_fit(**batch)) < 1e-4
    assert posterior_gap(pickle.loads(pickle.dumps(model)), expected) < 1e-4


@pytest.mark.parametrize(
    "model",
    [
        BLRRegressor("student_t"),
        BLRRegressor(hidden_layer_sizes=1, tol=1, random_state=0),
        BLRGaussianMixture(2, random_state=0),
        BLRKalmanRegressor(process_noise=[0, np.nan]),
    ],
    ids=["linear", "network", "mixture", "kalman"],
)
def test_a_sorted_stream_that_discards_rows_on_the_device(device, monkeypatch, model):
    monkeypatch.setattr(buffer, "BUFFER_ROWS", 100)
    X, y = make_table("regression", 360, 1)
    order = np.argsort(X[:, 0])
    ours, expected = clone(model), clone(model)
    for rows in np.split(order, [260]):
        ours.partial_fit(device.move(X[rows]), device.move(y[rows]))
        expected.partial_fit(X[rows], y[rows])
    assert_allclose(ours.predict(X), expected.predict(X), atol=1e-3)


@pytest.mark.parametrize(
    ("task", "n_features"),
    [*((task, 3) for task in (*TASKS, "poisson", "heteroscedastic")), ("regression", 260)],
)
def test_leave_one_out_on_the_device(device, task, n_features):
    data = *make_table(task, 40, n_features), np.linspace(0, 1.5, 40)
    model = estimator_for(task).fit(*data)
    scores = leave_one_out(model, *map(device.move, data))
    assert_on_the_device(device, scores.values(), leave_one_out(model, *data).values())


def test_bad_input_on_the_device_is_named(device):
    X, y = make_table("binary")
    model = BLRClassifier(device="cpu").fit(device.move(X), y)
    with pytest.raises(ValueError, match="expecting 4 features"):
        model.predict(device.move(X[:, :2]))
    with pytest.raises(ValueError, match="2-D array"):
        model.predict(device.move(X[0]))
    X[3, 2] = np.nan
    for call in (model.predict_proba, lambda X: BLRClassifier().fit(X, y)):
        with pytest.raises(ValueError, match="NaN in column 2"):
            call(device.move(X))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("task", TASKS)
def test_host_data_can_be_sent_to_the_device(device, task, covariance_type, container):
    X, y = make_table(task, 60)
    expected = mean_and_std(estimator_for(task, covariance_type=covariance_type).fit(X, y), X)
    model = estimator_for(task, covariance_type=covariance_type, device="cuda").fit(container(X), y)
    assert_allclose(mean_and_std(model, container(X)), expected, atol=1e-5)


@pytest.mark.parametrize(
    "parameters",
    [{}, {"covariance_type": "diag"}, {"hidden_layer_sizes": 2, "solver": "gauss_newton"}],
    ids=str,
)
@pytest.mark.parametrize("task", TASKS)
def test_a_mixture_fits_and_predicts_where_x_lives(device, task, parameters):
    X, y = make_table(task, n_rows=40, n_features=2)
    estimator = estimator_for(task, random_state=0, **parameters)
    host, there = (
        BLRMixtureOptimizer(estimator, n_components=2).fit(rows, y) for rows in (X, device.move(X))
    )

    def results(model, rows):
        dist = model.predict_dist(rows)
        draw = model.sample_y if task == "regression" else model.sample_proba
        own = [dist.crps(y), dist.sample(2, 0)] if task == "regression" else [dist.entropy()]
        return [
            model.predict(rows),
            dist.std(),
            dist.ppf([0.1, 1]),
            dist.logpdf(y),
            draw(rows, 5, 0),
            *own,
        ]

    assert_allclose(there.posterior_.mean, host.posterior_.mean, atol=1e-3)
    for ours, theirs in zip(results(host, device.move(X)), results(host, X), strict=True):
        assert device_of(ours) == device
        assert_allclose(to_host(ours), theirs, rtol=1e-6, atol=1e-9)


def test_a_vectorised_function_is_evaluated_where_x0_lives(device):
    def fun(x):
        assert device_of(x) == device
        return device.xp.sum((x**2 - 1) ** 2, axis=1)

    optimizer, x0 = BLRMixtureOptimizer(random_state=0), device.move(np.zeros(2))
    result = optimizer.minimize(fun, x0, jac=lambda x: 4 * x * (x**2 - 1), vectorized=True)
    assert_allclose(np.abs(result.xl), np.ones((4, 2)), atol=1e-6)
    mixture = optimizer.approximate(lambda x: -20 * fun(x), x0, vectorized=True)
    assert mixture.weights @ np.all(mixture.means > 0, axis=1) == pytest.approx(0.25, abs=0.01)


def test_the_mixtures_own_step_runs_there_too(device):
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((3, 2)), np.eye(2) + rng.random((3, 2, 2)) / 4, np.zeros(3)

    def stepped(move, gradients):
        means, axes, logits = map(move, arrays)
        q = GaussianMixture(DenseGaussians.from_axes(means, axes), Categorical.from_logits(logits))
        z = move(whitened_points(2, 32, np.random.default_rng(0)))
        x = q.components.points(z)
        losses = x[..., 0] ** 4 + x[..., 1] ** 4
        weights = point_weights(z) * move(np.random.default_rng(0).integers(9, size=(3, 32)) / 8)
        sample = Sample(z, x, weights, move(np.array([False, False, True])))
        target = estimate_target(q, sample, losses, 4 * x**3 if gradients else None).target
        return to_host(trusted_step(q, target, 0.5).components.covariances())

    for gradients in (False, True):
        assert_allclose(stepped(device.move, gradients), stepped(np.asarray, gradients))
