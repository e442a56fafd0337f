"""Backpropagation, and Gauss-Newton's steps, beside finite differences of a plain forward pass."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.preprocessing import scale

from sklearn_blr import BLRRegressor
from sklearn_blr.likelihoods import Gaussian
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.solvers import gauss_newton

FUNCTIONS = {
    "tanh": np.tanh,
    "relu": lambda z: z * (z > 0),
    "gelu": lambda z: z * stats.norm.cdf(z),
}


def outputs(network, weights, X):
    for depth, n_units in enumerate(network.sizes[1:]):
        X = FUNCTIONS[network.activation](X) if depth else X
        X = np.column_stack([X, np.ones(len(X))]) if network.biases else X
        layer, weights = np.split(weights, [n_units * X.shape[1]])
        X = X @ layer.reshape(n_units, -1).T
    return X


def differences(function, weights, size=1e-6):
    moves = size * np.eye(weights.size)
    return np.stack([function(weights + m) - function(weights - m) for m in moves], -1) / (2 * size)


@pytest.mark.parametrize("biases", [True, False])
@pytest.mark.parametrize("sizes", [(3, 2), (3, 4, 1), (2, 4, 3, 3, 2)])
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_derivatives(activation, sizes, biases):
    network, rng = Network(sizes, activation, biases), np.random.default_rng(0)
    X, seed = rng.standard_normal((6, sizes[0])), rng.standard_normal((6, sizes[-1]))
    weights, *directions = rng.standard_normal((7, network.n_weights))
    trace = network.forward(weights, X)
    deltas = network.backward(trace, seed)
    assert_allclose(trace.outputs, outputs(network, weights, X), atol=1e-12)

    expected = differences(lambda w: (seed * outputs(network, w, X)).sum(axis=1), weights)
    assert_allclose(network.jacobian(trace, deltas), expected, atol=1e-7)
    assert_allclose(network.gradient(trace, deltas), expected.sum(axis=0), atol=1e-7)

    def along_directions(w):
        trace = network.forward(w, X)
        return np.sum(network.jacobian(trace, network.backward(trace, seed)) * directions)

    products = network.hessian_products(trace, deltas, np.array(directions))
    assert_allclose(products, differences(along_directions, weights), atol=1e-6)


@pytest.fixture
def small():
    """Standardised rows, a network of 13 weights, and its prior: the output's bias is flat."""
    rng = np.random.default_rng(0)
    X = scale(rng.standard_normal((50, 2)))
    y = scale(np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * rng.standard_normal(50))
    model = BLRRegressor(Gaussian(0.5), hidden_layer_sizes=3, prior_precision=2, random_state=0)
    return model, Network((2, 3, 1), "tanh", True), X, y, np.append(np.full(12, 2.0), 0)


def tangent(network, weights, X):
    return differences(lambda w: outputs(network, w, X)[:, 0], weights)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_gauss_newton_step_by_step(monkeypatch, small):
    model, network, X, y, prior = small
    weights, path, update = np.linspace(-1, 1, 13) ** 3, [], gauss_newton._update
    first = "sklearn_blr.inference.gauss_newton.first_weights"
    monkeypatch.setattr(first, lambda problem, start, weights=weights: weights)
    monkeypatch.setattr(gauss_newton, "_update", lambda *a: path.append(update(*a)) or path[-1])
    model.set_params(learning_rate=0.1, max_iter=16).fit(X, y)
    precision = None
    for state in path[:8]:  # the first phase
        J, residual = tangent(network, weights, X), y - outputs(network, weights, X)[:, 0]
        hessian = J.T @ J / 0.25 + np.diag(prior)
        precision = hessian if precision is None else 0.9 * precision + 0.1 * hessian
        descent = J.T @ residual / 0.25 - prior * weights
        weights = weights + 0.1 * np.linalg.solve(precision, descent)
        assert state.n_rejected == 0
        assert_allclose(state.mean, weights, atol=1e-7)


def test_gauss_newton_ends_where_the_tangent_s_free_energy_is_least(small):
    model, network, X, y, prior = small
    mean = model.set_params(tol=1e-6).fit(X, y).posterior_.mean

    def precision(w):
        J = tangent(network, w, X)
        return J.T @ J / 0.25 + np.diag(prior)

    def free_energy(w):
        squares = np.sum((y - outputs(network, w, X)[:, 0]) ** 2) / 0.25 + prior @ w**2
        return (squares + np.linalg.slogdet(precision(w))[1]) / 2

    assert_allclose(differences(free_energy, mean, 1e-3), 0, atol=2e-3)
    covariance, J = np.linalg.inv(precision(mean)), tangent(network, mean, 3 * X)
    assert_allclose(model.posterior_.covariance(), covariance, atol=1e-6)
    predicted, std = model.predict(3 * X, return_std=True)
    assert_allclose(predicted, outputs(network, mean, 3 * X)[:, 0], atol=1e-9)
    assert_allclose(std**2, np.sum(J @ covariance * J, axis=1) + 0.25, rtol=1e-5)
