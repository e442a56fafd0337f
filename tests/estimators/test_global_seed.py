"""After `numpy.random.seed`, whatever draws with random_state=None works and repeats."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy.stats import qmc
from sklearn.base import clone

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, BLRRegressor
from sklearn_blr.backend.random import generator
from tests.latent.models import MODELS, X, Y, answers, rows_for

pytestmark = pytest.mark.filterwarnings("ignore:The fit did not converge")


def repeated(function):
    """Return the result of `function`, after checking that the global seed determines it."""
    results = []
    for _ in range(2):
        np.random.seed(0)  # noqa: NPY002
        results.append(function())
    assert_equal(*results)
    return results[0]


def double_well(v):
    return (v[0] ** 2 - 1) ** 2


def test_the_generator_can_spawn_and_differs_at_each_call():
    first, second = repeated(lambda: [generator(None).spawn(1)[0].random() for _ in range(2)])
    assert first != second
    repeated(lambda: qmc.Sobol(2, rng=generator(None)).random(4))


@pytest.mark.parametrize("bounds", [None, [(-2, 2)]])
def test_minimize(bounds):
    x = repeated(lambda: BLRMixtureOptimizer().minimize(double_well, [0.1], bounds=bounds).x)
    assert_allclose(np.abs(x), 1, atol=1e-4)


def test_approximate():
    def means():
        return BLRMixtureOptimizer(1).approximate(lambda v: -((v[0] - 3) ** 2) / 2, [0.1]).means

    assert_allclose(repeated(means), 3, atol=1e-2)


@pytest.mark.parametrize(
    "model",
    [
        BLRRegressor(solver="ivon", max_iter=2),
        BLRClassifier(hidden_layer_sizes=2, max_iter=2),
        BLRMixtureOptimizer(n_components=2),
    ],
)
def test_supervised_estimators(model):
    repeated(lambda: clone(model).fit(X, Y > 8).predict_dist(X).mean())


@pytest.mark.parametrize("name", ["kalman", "chain", "chain_symbols", "mixture", "experts"])
def test_latent_estimators(name):
    model = clone(MODELS[name])
    if "random_state" in model.get_params():
        model.set_params(random_state=None)
    repeated(lambda: answers(clone(model).fit(rows_for(model), Y)))
