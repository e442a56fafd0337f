"""A mixture's predictions, against its components' and against its own draws."""

import json
import pickle
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from scipy.special import entr, logsumexp

from sklearn_blr import BLRMixtureOptimizer, load, save, summary
from sklearn_blr.predictive import RegressionDistribution
from sklearn_blr.predictive.mixed import MixedRegressionDistribution
from tests.tables import estimator_for, make_table, mean_and_std

KINDS = {
    "linear": {"covariance_type": "diag"},
    "tangent": {"hidden_layer_sizes": 3, "solver": "gauss_newton"},
    "sampled": {"hidden_layer_sizes": 3, "solver": "ivon", "max_iter": 100},
}
pytestmark = pytest.mark.filterwarnings("ignore:The fit did not converge in .* epochs")
N_DRAWS, LEVELS = 40_000, [0.05, 0.5, 0.9]


@cache
def fitted(task, kind):
    X, y = make_table(task, n_rows=40)
    estimator = estimator_for(task, random_state=0, **KINDS[kind])
    return BLRMixtureOptimizer(estimator, n_components=3).fit(X, y), 1.5 * X[:6], y[:6]


@pytest.mark.parametrize("kind", KINDS)
def test_regression(kind):
    model, X, y = fitted("regression", kind)
    dist, parts = model.predict_dist(X), [each.predict_dist(X) for each in model.estimators_]
    densities = [part.logpdf(y) for part in parts]
    assert_allclose(dist.logpdf(y), logsumexp(densities, axis=0, b=model.weights_[:, None]))
    assert_allclose(model.predict(X, return_std=True), (dist.mean(), dist.std()))
    assert_allclose(model.predict(X, True, epistemic=True)[1], dist.epistemic_std())
    quantiles = model.predict(X, quantiles=LEVELS)
    assert_allclose([dist.cdf(column) for column in quantiles.T], np.outer(LEVELS, np.ones(6)))
    for draws in (model.sample_y(X, N_DRAWS, 0), dist.sample(N_DRAWS, 0)):
        assert_allclose(draws.std(axis=1), dist.std(), rtol=0.05)
        assert_allclose(
            np.quantile(draws, LEVELS, axis=1).T, quantiles, atol=0.1 * dist.std().max()
        )


@pytest.mark.parametrize("dof", [None, np.array([3.0])])
@pytest.mark.parametrize("means", [(0, 0.5, 1), (-40, 0, 3)])
def test_crps_and_far_quantiles_against_quadrature(means, dof):
    parts = [
        RegressionDistribution(np.array([float(mean)]), np.array([variance]), 0.0, dof)
        for mean, variance in zip(means, (0.01, 1.0, 9.0), strict=True)
    ]
    dist = MixedRegressionDistribution(parts, np.array([0.2, 0.5, 0.3]))
    edges = [-np.inf, *sorted([*means, 0.7]), np.inf]
    pieces = pairwise(edges)
    exact = sum(quad(lambda x: (dist.cdf(x)[0] - (x > 0.7)) ** 2, *ends)[0] for ends in pieces)
    assert dist.crps(0.7)[0] == pytest.approx(exact, rel=1e-3)
    for level in (1e-12, 0.1, 0.2, 0.21, 0.7, 1 - 1e-6):
        assert dist.cdf(dist.ppf(level))[0] == pytest.approx(level, rel=1e-8)
    assert dist.ppf([0, 1]).tolist() == [[-np.inf, np.inf]]


def test_an_ensemble_of_point_estimates_has_a_spread():
    X, y = make_table("regression")
    network = estimator_for("regression", hidden_layer_sizes=3, solver="adam", max_iter=50)
    model = BLRMixtureOptimizer(network, random_state=0).fit(X, y)
    outputs = np.sort([each.predict(X) for each in model.estimators_], axis=0)
    assert_allclose(model.predict(X, True, epistemic=True)[1], outputs.std(axis=0))
    assert_allclose(model.predict(X, quantiles=[0.1, 0.5], epistemic=True).T, outputs[[0, 2]])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("task", ["binary", "softmax"])
def test_classification(task, kind):
    model, X, _ = fitted(task, kind)
    proba, std = model.predict_proba(X, return_std=True)
    own = [each.predict_proba(X) for each in model.estimators_]
    assert_allclose(proba, np.average(own, axis=0, weights=model.weights_))
    assert_allclose(model.predict_log_proba(X), np.log(proba), atol=1e-6)
    assert_array_equal(model.predict(X), proba.argmax(axis=1))
    draws, dist = model.sample_proba(X, N_DRAWS, 0), model.predict_dist(X)
    slack = 0.1 if kind == "sampled" else 0.015  # Its quantiles are those of 128 draws.
    assert_allclose(draws.std(axis=2), std, atol=slack)
    assert_allclose(
        np.moveaxis(np.quantile(draws, LEVELS, axis=2), 0, 2), dist.ppf(LEVELS), atol=slack
    )
    information = entr(proba).sum(axis=1) - entr(draws).sum(axis=1).mean(axis=1)
    assert_allclose(dist.mutual_information(), information, atol=slack)
    with pytest.raises(ValueError, match="predict_proba"):
        model.predict(X, return_std=True)


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_the_weights_posterior_and_its_summary(task):
    model = fitted(task, "linear")[0]
    posterior, table = model.posterior_, summary(model, coverage=0.8)
    draws = posterior.sample(10 * N_DRAWS, 0)
    assert_allclose(np.cov(draws.T), posterior.covariance(), atol=0.02 * posterior.std.max() ** 2)
    assert_allclose(np.append(model.coef_std_, model.intercept_std_), draws.std(axis=0), rtol=0.01)
    ends = np.quantile(draws, [0.1, 0.9], axis=0)
    assert np.abs((np.array([table["low"], table["high"]]) - ends) / posterior.std).max() < 0.05


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("task", ["regression", "softmax"])
def test_saving_and_pickling(tmp_path, task, kind):
    model, X, _ = fitted(task, kind)
    save(model, tmp_path / "model")
    for restored in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(mean_and_std(restored, X), mean_and_std(model, X))
        assert vars(restored).keys() == vars(model).keys()
        assert repr(restored) == repr(model)


def test_an_unfitted_one_can_be_saved(tmp_path):
    save(BLRMixtureOptimizer(n_components=3), tmp_path / "model")
    assert load(tmp_path / "model").get_params() == BLRMixtureOptimizer(n_components=3).get_params()


def test_released_files_open():
    """These files are never regenerated."""
    folder = Path(__file__).parents[1] / "data" / "mixture_format_2"
    expected = json.loads((folder / "expected.json").read_text())
    for name in ("linear", "network"):
        pickled = pickle.loads((folder / f"{name}.pkl").read_bytes())
        for model in (load(folder / f"{name}.npz"), pickled):
            predictions = mean_and_std(model, pd.DataFrame(expected["X"]))
            assert_allclose(predictions, expected[name]["predictions"], rtol=1e-9)
            assert_allclose(model.weights_, expected[name]["weights"])
    mixture = pickle.loads((folder / "result.pkl").read_bytes()).mixture
    assert_allclose(mixture.logpdf([[-1.0], [0.9]]), expected["result"])
