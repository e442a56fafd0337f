"""The large structures, new levels and calibration on a device."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.backend import device_of, to_host
from sklearn_blr.inference.large import choice
from sklearn_blr.inference.large import fit as large_fit
from sklearn_blr.terms import Group
from tests.backend.test_transfers import is_on_a_real_device
from tests.inference.large.tables import CASES, fitted_with, force, targets
from tests.models.test_new_levels import schools
from tests.predictive.test_calibration import clusters
from tests.tables import estimator_for, mean_and_std, posterior_gap


def assert_same_predictions(model, X, device):
    predict = getattr(model, "predict_proba", model.predict)
    mean, std = predict(device.move(X), return_std=True)
    assert_allclose([to_host(mean), to_host(std)], mean_and_std(model, X), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("structure", CASES)
def test_a_large_fit(monkeypatch, device, structure, container):
    model, X, y = fitted_with(monkeypatch, structure)
    X = container(X.toarray() if sparse.issparse(X) else X)
    ours = clone(model).fit(device.move(X), device.move(y))
    assert ours.covariance_type_ == structure
    assert posterior_gap(ours, model) < 0.05
    assert_same_predictions(ours, X[:9], device)


@pytest.mark.parametrize("structure", ["schur", "implicit", "rotated", "block"])
def test_the_iterations_read_no_matrix(monkeypatch, strict, structure):
    model, X, y = fitted_with(monkeypatch, structure)
    X = strict.move(X.toarray() if sparse.issparse(X) else X)
    sizes, during, array = [], [], type(strict.move(y))
    read, iterate = array.__dlpack__, large_fit.iterate

    def measured(*arguments):
        sizes.clear()
        state = iterate(*arguments)
        during.append(max(sizes))
        return state

    def counted(x, **keywords):
        sizes.append(0 if is_on_a_real_device(sys._getframe(1)) else x.size)
        return read(x, **keywords)

    monkeypatch.setattr(array, "__dlpack__", counted)
    monkeypatch.setattr(large_fit, "iterate", measured)
    clone(model).fit(X, y)
    assert 0 < max(during) <= 3 * model._result.model.n_weights


@pytest.mark.parametrize(
    ("structure", "task", "parameters"),
    [
        ("schur", "binary", {"terms": [Group(0, slopes=[1])], "solver": "von"}),
        ("schur", "regression", {"terms": [Group(0, slopes=[1])]}),
        ("implicit", "regression", {"terms": [Group(0)]}),
    ],
)
def test_a_large_fit_with_terms(monkeypatch, device, structure, task, parameters):
    force(monkeypatch, structure)
    monkeypatch.setattr(choice, "_LEAST_GROUP_WIDTH", 0 if structure == "schur" else 1000)
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(300) % 15, rng.standard_normal((300, 2))]
    effects = rng.standard_normal((15, 2))[np.arange(300) % 15]
    y = targets(task, (effects[:, 0] + effects[:, 1] * X[:, 1] + X[:, 2])[:, None], rng)
    model = estimator_for(task, **parameters)
    ours = clone(model).set_params(device="cuda").fit(X, y)
    assert ours.covariance_type_ == structure
    assert posterior_gap(ours, model.fit(X, y)) < 0.05


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t"])
def test_a_new_level(device, likelihood):
    X, y = schools(5, 6)
    model = BLRRegressor(likelihood).fit(device.move(X), device.move(y))
    rows = np.array([X[0], 0 * X[0]])
    assert_same_predictions(model, rows, device)
    draws = model.sample_y(device.move(rows), 500, 0)
    assert device_of(draws) == device
    assert to_host(draws)[1].std() > 1.5 * to_host(draws)[0].std()


def test_calibration(device):
    X, y = clusters(200, 30, 10)
    ours, theirs = BLRClassifier().fit(device.move(X), device.move(y)), BLRClassifier().fit(X, y)
    assert ours.calibration_ == pytest.approx(theirs.calibration_, rel=0.1) != 1
    assert_same_predictions(ours, X[:5], device)
