"""Fits whose posterior stays on the device, and fits on the devices of Dask's workers."""

from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

from sklearn_blr import BLRClassifier, BLRGaussianMixture, BLRRegressor, priors
from sklearn_blr.backend import device_of
from sklearn_blr.data import Rows
from sklearn_blr.families.covariance import DenseMatrix
from sklearn_blr.families.fitted import Draws
from sklearn_blr.inference.integration.fixed_site import FixedSite
from sklearn_blr.inference.integration.target import Target
from tests.tables import estimator_for, make_table, posterior_gap


@pytest.fixture
def factorized_on(monkeypatch):
    """The devices on which a dense precision has been factorised."""
    devices, factorize = set(), DenseMatrix.factorize

    def recorded(matrix):
        devices.add(device_of(matrix.entries))
        return factorize(matrix)

    monkeypatch.setattr(DenseMatrix, "factorize", recorded)
    return devices


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("binary", {}),
        ("binary", {"solver": "newton"}),
        ("binary", {"covariance_type": "diag"}),
        ("binary", {"class_weight": "balanced"}),
        ("binary", {"prior": "ard"}),
        ("binary", {"batch_size": 20, "tol": 1.0}),
        ("softmax", {"covariance_type": "block"}),
        ("negative_binomial", {}),
        ("quantile", {}),
        ("heteroscedastic", {}),
    ],
    ids=str,
)
def test_the_fit_equals_the_host_s(device, posterior_on_device, factorized_on, task, parameters):
    X, y = make_table(task, 60, 2)
    parameters = {"solver": "von", "random_state": 0} | parameters
    expected = estimator_for(task, **parameters).fit(X, y)
    model = estimator_for(task, warm_start=True, **parameters).fit(device.move(X), y)
    assert device in factorized_on or model.covariance_type_ == "diag"
    assert posterior_gap(model, expected) < 1e-3
    assert isinstance(model.posterior_.mean, np.ndarray)
    more = make_table(task, 70, 2)
    expected.set_params(warm_start=True).fit(*more)
    assert posterior_gap(model.fit(device.move(more[0]), more[1]), expected) < 1e-3


def test_a_coupled_likelihood_on_sparse_rows(device, posterior_on_device):
    X, y = make_table("weibull", 60, 2)
    X = sparse.csr_array(X * (X > 0))
    fits = (BLRRegressor("weibull", solver="von").fit(each, y) for each in (device.move(X), X))
    assert posterior_gap(*fits) < 1e-3


def test_a_tall_fit_of_many_weights_chooses_the_device(device, factorized_on):
    X, y = make_table("binary", 10_500, 127)
    expected = BLRClassifier().fit(X, y)
    assert posterior_gap(BLRClassifier().fit(device.move(X), y), expected) < 0.01
    assert device in factorized_on


def test_a_weak_prior_is_found_on_the_device(device, posterior_on_device):
    rng = np.random.default_rng(0)
    common, signal = rng.standard_normal((2, 300))
    X, y = np.c_[common, common + 1e-3 * signal], 3 * signal + rng.logistic(size=300) > 0
    assert BLRClassifier(solver="von").fit(device.move(X), y).score(X, y) > 0.75


@pytest.fixture
def passes_on(monkeypatch):
    devices, reduce = set(), Rows.reduce
    monkeypatch.setattr(
        Rows, "reduce", lambda rows, *a: devices.add(rows.device) or reduce(rows, *a)
    )
    with dask.config.set(scheduler="synchronous"):
        yield devices


@pytest.mark.parametrize("task", ["regression", "binary", "negative_binomial"])
def test_dask_s_workers_use_their_device(device, passes_on, task):
    X, y = make_table(task, 60, 2)
    lazy = da.from_array(X, chunks=(40, -1))
    model = estimator_for(task, device="cuda").fit(lazy, y)
    assert device in passes_on
    assert posterior_gap(model, estimator_for(task).fit(lazy, y)) < 1e-3


def test_a_gaussian_mixture_on_the_workers_device(device, passes_on):
    lazy = da.from_array(make_table("binary", 60, 2)[0], chunks=(40, -1))
    model = BLRGaussianMixture(2, random_state=0, device="cuda").fit(lazy)
    assert device in passes_on
    assert_allclose(model.means_, BLRGaussianMixture(2, random_state=0).fit(lazy).means_, atol=1e-6)


@pytest.mark.gpu
def test_chunks_on_a_gpu_are_fitted_there(gpu, passes_on):
    X, y = make_table("binary", 60, 2)
    lazy = da.from_array(X, chunks=(40, -1))
    chunks = lazy.map_blocks(gpu.move, meta=gpu.move(X[:0]))
    model = BLRClassifier().fit(chunks, y)
    assert passes_on == {gpu}
    assert posterior_gap(model, BLRClassifier().fit(lazy, y)) < 1e-3
    assert_allclose(model.predict_proba(chunks).compute(), model.predict_proba(X))


@pytest.mark.parametrize("groups", [None, ["first", "second"]])
def test_the_nodes_over_the_prior_equal_the_host_s(
    device, posterior_on_device, monkeypatch, groups
):
    X, y = make_table("regression", 12, 2)
    model = BLRRegressor(prior=priors.Gaussian(groups))
    expected, devices, nodes = clone(model).fit(X, y), [], FixedSite.nodes
    monkeypatch.setattr(
        FixedSite, "nodes", lambda site, *a: devices.append(device_of(site.axes)) or nodes(site, *a)
    )
    assert posterior_gap(model.fit(device.move(X), y), expected) < 1e-6
    assert devices == [device] and model._result.is_mixture


@pytest.mark.parametrize("task", ["binary", "softmax", "poisson", "heteroscedastic"])
def test_the_chains_rows_are_evaluated_as_on_the_host(device, task):
    X, y = make_table(task, 20, 2)
    likelihood = estimator_for(task, solver="von").fit(X, y)._result.likelihood
    rng = np.random.default_rng(0)
    offset, row_weights = rng.random((2, 20))
    host = Target(X, y.astype(float), row_weights, offset[None], likelihood, None)
    moved = replace(host, device=device).for_chains()
    state = rng.standard_normal((5, 2 * likelihood.n_outputs)), np.zeros((5, 0))
    assert type(moved) is not Target
    assert_allclose(moved.loss(*state), host.loss(*state))
    assert_allclose(moved.gradient(*state), host.gradient(*state))


def test_chains_on_the_device_give_the_host_s_posterior(device, posterior_on_device):
    X, y = np.arange(8.0)[:, None], np.arange(8) > 3
    model = BLRClassifier().fit(device.move(X), y)
    assert isinstance(model._result.components[0].q, Draws)
    assert posterior_gap(model, BLRClassifier().fit(X, y)) < 0.01
