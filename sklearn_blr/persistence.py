"""Save and load estimators as npz plus JSON, a format that runs no code when it is opened."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np
from sklearn import clone
from sklearn.base import BaseEstimator

from sklearn_blr import priors
from sklearn_blr.backend import Array, to_host
from sklearn_blr.estimators.classifier import BLRClassifier
from sklearn_blr.estimators.experts import BLRExpertAggregator
from sklearn_blr.estimators.gaussian_mixture import BLRGaussianMixture
from sklearn_blr.estimators.hidden_markov import BLRHiddenMarkovModel
from sklearn_blr.estimators.kalman import BLRKalmanRegressor
from sklearn_blr.estimators.mixture_optimizer import BLRMixtureOptimizer
from sklearn_blr.estimators.regressor import BLRRegressor
from sklearn_blr.estimators.state import export_component
from sklearn_blr.estimators.state.archive import Archive, write_archive
from sklearn_blr.estimators.state.conversion import check_state
from sklearn_blr.estimators.state.saved_types import InvalidState
from sklearn_blr.estimators.state.trial import trial_prediction
from sklearn_blr.estimators.validation.groups import group_labels

__all__ = ["load", "save"]

_ESTIMATORS = {
    estimator_class.__name__: estimator_class
    for estimator_class in (
        BLRRegressor,
        BLRClassifier,
        BLRMixtureOptimizer,
        BLRKalmanRegressor,
        BLRHiddenMarkovModel,
        BLRGaussianMixture,
        BLRExpertAggregator,
    )
}
# The name of the array in the archive that holds the JSON description, as UTF-8 bytes.
_HEADER = "sklearn_blr.json"
# The only classes of `numpy.random` that a file may name, so that it cannot call anything else.
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# The length of the Mersenne Twister's state in 32-bit words, the longest buffer of any of these.
_MT19937_WORDS = 624


def save(model: BaseEstimator, path: str | os.PathLike[str]) -> None:
    """Write one of this library's estimators to exactly `path`.

    A file already there is replaced only once the new one is complete.
    """
    arrays = dict[str, Any]()
    header = json.dumps(_encode_estimator(model, arrays))
    arrays[_HEADER] = np.frombuffer(header.encode(), dtype=np.uint8)
    write_archive(arrays, path)


def load(path: str | os.PathLike[str]) -> Any:
    """Read an estimator that `save` wrote, with this or any earlier release."""
    with open(path, "rb") as file:
        try:
            return _rebuild(_read(Archive(file)))
        # zipfile, zlib, NumPy and json share no exception type for corrupt input.
        except Exception as error:
            raise ValueError(
                f"Cannot load {os.fspath(path)!r}: it is truncated, damaged or not a model that "
                f"this release of sklearn_blr can read ({type(error).__name__}: {error!s:.300})"
            ) from error


def _describe(model: Any) -> dict[str, Any]:
    """Return an estimator's class name, saved state and metadata routing requests."""
    if type(model) not in _ESTIMATORS.values():
        raise TypeError(
            f"save stores one of this library's estimators, not a {type(model).__name__}. Use "
            "pickle for pipelines, searches and subclasses."
        )
    state = model.__getstate__()
    _name_groups(model, state["attributes"])
    requests = state.pop("requests", {})
    return {"estimator": type(model).__name__, "state": state, "requests": requests}


def _name_groups(model: Any, attributes: dict[str, Any]) -> None:
    """Replace a prior's grouping function, which cannot be stored, by the labels it gave."""
    fitted = vars(model).get("_model", model)
    groups = getattr(getattr(fitted, "prior", None), "groups", None)
    if not (hasattr(fitted, "n_features_in_") and callable(groups)):
        return
    prior = priors.Gaussian(group_labels(fitted))
    if fitted is model:
        attributes["prior"] = export_component(prior)
    elif callable(getattr(getattr(model.estimator, "prior", None), "groups", None)):
        attributes["estimator"] = clone(model.estimator).set_params(prior=prior)


def _rebuild(description: dict[str, Any]) -> Any:
    """Build an estimator from the result of `_describe`, validate it, and try a prediction."""
    model = _ESTIMATORS[description["estimator"]]()
    state = description["state"] | {"requests": description["requests"]}
    check_state(description["estimator"], state)
    model.__setstate__(state)
    trial_prediction(model)
    return model


def _read(archive: Archive) -> Any:
    """Return the decoded description of the estimator in an archive."""
    if _HEADER not in archive:
        raise ValueError("The file was not written by sklearn_blr.save.")
    return _decode(json.loads(archive[_HEADER].tobytes()), archive)


def _encode_estimator(model: Any, arrays: dict[str, Array]) -> Any:
    """Encode an estimator, and refuse one that `load` would refuse."""
    description = _describe(model)
    encoded = _encode(description, arrays)  # This goes first, as its errors are clearer.
    try:
        check_state(description["estimator"], description["state"])
    except InvalidState as error:
        raise ValueError(f"Cannot save: {error} Correct that value, or use pickle.") from error
    return encoded


def _encode(value: Any, arrays: dict[str, Array]) -> Any:
    """Return `value` in a form that JSON can hold, and move its arrays into `arrays`.

    Lists and JSON's scalars stand for themselves. Any other value becomes a dict with one key,
    which is a tag that names its type.
    """
    value = to_host(value)
    if isinstance(value, np.generic):
        return {"scalar": _encode(np.asarray(value), arrays)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": [_encode([key, item], arrays) for key, item in value.items()]}
    if isinstance(value, BLRRegressor | BLRClassifier):
        return {"estimator": _encode_estimator(value, arrays)}
    if isinstance(value, np.random.RandomState):
        return {"random_state": _encode(value.get_state(legacy=False), arrays)}
    if isinstance(value, np.random.Generator):
        return {"generator": _encode(value.bit_generator.state, arrays)}
    if not hasattr(value, "__array__"):
        raise TypeError(
            f"save cannot store the {type(value).__name__} that this estimator holds. Use pickle."
        )
    array = np.asarray(value)
    if array.dtype.hasobject:
        return {"objects": _encode(array.tolist(), arrays)}
    name = f"array_{len(arrays)}"
    arrays[name] = array
    return {"array": name}


def _decode(value: Any, archive: Archive) -> Any:
    """Return the value that `_encode` encoded, reading its arrays from the archive."""
    if isinstance(value, list):
        return [_decode(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    content = _decode(content, archive)
    match tag:
        case "array":
            return archive[content]
        case "scalar":
            return content[()]
        case "objects":
            return np.array(content, dtype=object)
        case "estimator":
            return _rebuild(content)
        case "tuple":
            return tuple(content)
        case "dict":
            return dict(content)
        case "random_state" | "generator" if content["bit_generator"] in _BIT_GENERATORS:
            # NumPy indexes the generator's buffer at this position without a bounds check.
            if not 0 <= content["state"].get("pos", content.get("buffer_pos", 0)) <= _MT19937_WORDS:
                raise ValueError("The state of its random generator is out of range.")
            bits = getattr(np.random, content["bit_generator"])()
            if tag == "generator":
                bits.state = content
                return np.random.Generator(bits)
            legacy = np.random.RandomState(bits)
            legacy.set_state(content)
            return legacy
    raise ValueError(f"The file holds an unknown kind of value, {tag!r}.")
