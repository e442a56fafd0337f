"""The large structures, new levels and calibration on a device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.backend import device_of, to_host
from tests.inference.large.tables import CASES, fitted_with
from tests.models.test_new_levels import schools
from tests.predictive.test_calibration import clusters
from tests.tables import mean_and_std, posterior_gap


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
