"""What `load` refuses in a file whose checksums hold: values that no fit can have left."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sklearn_blr.backend import HOST
from sklearn_blr.estimators.experts import BLRExpertAggregator
from sklearn_blr.estimators.gaussian_mixture import BLRGaussianMixture
from sklearn_blr.estimators.hidden_markov import BLRHiddenMarkovModel
from sklearn_blr.estimators.kalman import BLRKalmanRegressor
from sklearn_blr.estimators.records import require

# The attributes that predictions and `partial_fit` read. Others may hold anything.
_LEARNT = ("_last", "_candidate", "_totals", "expert_losses_", "weights_")
# Of records: NaN or infinity has a meaning there, or they are only reported.
_FREE = ("low", "high", "elbo", "loss_curve", "prior_precision", "parameters")
_POSITIVE = ("noise_precision", "total_weight", "likelihood_parameters")
_NOT_NEGATIVE = ("variance", "variances", "weight", "weights_", "prior_precisions", "probability")
_LEAST = (
    dict.fromkeys(_POSITIVE, math.ulp(0))
    | dict.fromkeys(_NOT_NEGATIVE, 0.0)
    | {"noise_dof": math.nextafter(2, 3)}
)


def check_numbers(state: dict[str, Any]) -> None:
    """Of a state in any format."""
    attributes = state["attributes"]
    learnt = {name: attributes[name] for name in _LEARNT if name in attributes}
    _check_range("state", state | {"attributes": learnt}, -math.inf)


def _check_range(name: str, value: Any, least: float) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in _FREE:
                _check_range(f"{name}.{key}", item, _LEAST.get(key, least))
    elif isinstance(value, list | tuple):
        for item in value:
            _check_range(name, item, least)
    elif value is not None and (least > -math.inf or not isinstance(value, str)):
        numbers = np.asarray(value)
        if numbers.dtype.kind not in "biuf" or not np.all(
            np.isfinite(numbers) & (numbers >= least)
        ):
            raise ValueError(f"{name} holds a value that no fit gives.")


def rehearse(model: Any) -> None:
    """Predict one typical row, so that a model that cannot fails here and not in service."""
    with np.errstate(all="ignore"):
        if any(np.isnan(result).any() for result in _typical_results(model)):
            raise ValueError("The saved model predicts NaN.")


def _typical_results(model: Any) -> Any:
    """They avoid the checks of X, which want its names, its exposure or its symbols."""
    own = vars(vars(model).get("_model", model))
    if "_predictor" in own:
        return own["_predictor"].map_moments(own["_predictor"].fitted.scaling.columns.mean[None])
    if "_pending" in own or not any(name in own for name in ("n_features_in_", *_LEARNT)):
        return ()
    match model:
        case BLRKalmanRegressor():
            row = model._record.scaling.columns.mean
            results = [model._distribution(row[None], epistemic=True).mean()]
        case BLRGaussianMixture():
            row, reader = model.means_[0], model._mixed.reader(HOST, predictive=True)
            results = [reader.log_densities(reader.features(row[None]))]
        case BLRExpertAggregator():
            row, results = model.weights_, [model.weights_ * model.expert_losses_]
        case BLRHiddenMarkovModel() if "transmat_" in own:
            row, results = model.sample(1, 0)[0][0], []  # It checks its attributes at each call.
        case _:
            return ()
    require(row.shape == (model.n_features_in_,))
    return results
