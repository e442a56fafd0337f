"""A pickle holds no device array, so it opens on a machine without a GPU."""

import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_equal

from sklearn_blr import (
    BLRClassifier,
    BLRGaussianMixture,
    BLRHiddenMarkovModel,
    BLRKalmanRegressor,
    BLRMixtureOptimizer,
    BLRRegressor,
    load,
    priors,
    save,
)
from sklearn_blr.backend import is_device_array
from sklearn_blr.likelihoods import Gaussian
from sklearn_blr.solvers import SGD
from tests.tables import Pinball, make_table

X, Y = make_table("regression", 40, 2)


class HostOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.partition(".")[0] in ("numpy", "sklearn_blr", "tests"), module
        return super().find_class(module, name)


def edited_chain(move):
    model = BLRHiddenMarkovModel(random_state=0).fit(X)
    model.transmat_ = move(np.full((2, 2), 0.5))
    return model


# Each function builds a model from arrays that `move` has put on the host or on the device.
MODELS = {
    "prior_precision": lambda move: BLRRegressor(prior_precision=move(np.ones(2))).fit(X, Y),
    "stream": lambda move: BLRRegressor(prior_precision=move(np.ones(2))).partial_fit(X, Y),
    "prior": lambda move: BLRRegressor(prior=priors.Gaussian(move(np.arange(2)))),
    "likelihood": lambda move: BLRRegressor(Gaussian(move(np.array(2.0)))),
    "solver": lambda move: BLRRegressor(solver=SGD(preconditioner=move(np.ones(3)))),
    "dict": lambda move: BLRClassifier(class_weight={0: move(np.array(2.0)), 1: 1}),
    "list": lambda move: BLRGaussianMixture(2, means_init=[move(X[0]), move(X[1])]),
    "means_init": lambda move: BLRGaussianMixture(2, means_init=move(X[:2]), random_state=0).fit(X),
    "transition": lambda move: BLRKalmanRegressor(transition=move(np.eye(2))).fit(X, Y),
    "transmat_": edited_chain,
    "nested": lambda move: BLRMixtureOptimizer(
        BLRRegressor(prior_precision=move(np.ones(2))), random_state=0
    ).fit(X, Y),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_pickle_holds_no_device_array(device, name):
    loaded = HostOnly(io.BytesIO(pickle.dumps(MODELS[name](device.move)))).load()
    expected = MODELS[name](np.asarray)
    assert repr(loaded) == repr(expected)
    if hasattr(expected, "n_features_in_"):
        assert_equal(loaded.predict(X), expected.predict(X))


def test_the_user_s_own_likelihood_is_copied_and_not_changed(device):
    model = BLRRegressor(Pinball(device.move(np.array(0.25))))
    loaded = HostOnly(io.BytesIO(pickle.dumps(model))).load()
    assert isinstance(loaded.likelihood.quantile, np.ndarray) and loaded.likelihood.quantile == 0.25
    assert is_device_array(model.likelihood.quantile)


def test_save_stores_a_device_parameter(device, tmp_path):
    save(MODELS["nested"](device.move), tmp_path / "model.npz")
    assert_equal(load(tmp_path / "model.npz").estimator.prior_precision, np.ones(2))
