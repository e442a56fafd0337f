"""A trial prediction, so that an invalid saved model fails when it is loaded and not in service.

The trials call private methods, because the public ones check X for the right column names,
exposure and symbols.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sklearn_blr.backend import HOST, Array
from sklearn_blr.estimators.state.saved_types import InvalidState, require
from sklearn_blr.estimators.state.validation import check_cells
from sklearn_blr.predictive.predict import output_moments


def trial_prediction(model: Any) -> None:
    """Predict one typical row, if the model is fitted, and raise if that fails or gives NaN."""
    if not hasattr(model, "n_features_in_"):
        return
    with np.errstate(all="ignore"):
        results = _TRIALS[type(model).__name__](model)
    if any(np.isnan(result).any() for result in results):
        raise InvalidState("The saved model predicts NaN.")


def _supervised(model: Any) -> Sequence[Array]:
    for target in vars(model).get("_targets", {}).values():  # Each has had a trial of its own.
        require(type(target) is type(model) and target.n_features_in_ == model.n_features_in_)
    if (result := vars(model).get("_result")) is None:
        return []  # It is a stream whose rows do not determine the weights yet.
    return output_moments(result, result.scaling.columns.mean[None])


def _mixture_optimizer(model: Any) -> Sequence[Array]:
    return _supervised(model._model)


def _kalman(model: Any) -> Sequence[Array]:
    row = _checked(model._record.scaling.columns.mean, model)
    return [model._distribution(row[None], epistemic=True).mean()]


def _gaussian_mixture(model: Any) -> Sequence[Array]:
    row = _checked(model.means_[0], model)
    if "_stream" in vars(model):
        check_cells(model._stream.cells, model.n_features_in_)
    evaluator = model._posterior.predictive_evaluator(HOST)
    return [evaluator.log_densities(evaluator.features(row[None]))]


def _hidden_markov(model: Any) -> Sequence[Array]:
    rows, _ = model.sample(1, 0)  # This checks the attributes that predictions read.
    _checked(rows[0], model)
    return []


def _expert_aggregator(model: Any) -> Sequence[Array]:
    return [_checked(model.weights_, model) * model.expert_losses_]


def _checked(row: Array, model: Any) -> Array:
    require(row.shape == (model.n_features_in_,))
    return row


_TRIALS: dict[str, Callable[[Any], Sequence[Array]]] = {
    "BLRRegressor": _supervised,
    "BLRClassifier": _supervised,
    "BLRMixtureOptimizer": _mixture_optimizer,
    "BLRKalmanRegressor": _kalman,
    "BLRHiddenMarkovModel": _hidden_markov,
    "BLRGaussianMixture": _gaussian_mixture,
    "BLRExpertAggregator": _expert_aggregator,
}
