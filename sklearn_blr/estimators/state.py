"""An estimator as versioned plain state: builtins and NumPy arrays, and no class of ours.

Pickles and `save` both hold this. Its layout is a promise to users: a change needs a new
`FORMAT`, an entry in `MIGRATIONS` and a saved file in the tests.
"""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from sklearn_blr import likelihoods, priors, solvers
from sklearn_blr.estimators.migrations import MIGRATIONS
from sklearn_blr.fitting.fitted import DataSite, Fitted, Switches
from sklearn_blr.fitting.problem import Scaling
from sklearn_blr.models.activations import ACTIVATIONS
from sklearn_blr.models.columns import ColumnStatistics

FORMAT = 2

_COMPONENTS = {
    "likelihoods.Gaussian": likelihoods.Gaussian,
    "likelihoods.Logistic": likelihoods.Logistic,
    "priors.Gaussian": priors.Gaussian,
} | {f"solvers.{name}": getattr(solvers, name) for name in solvers.__all__}
_COMPONENT_NAMES = {kind: name for name, kind in _COMPONENTS.items()}
_COMPONENT_PARAMETERS = ("likelihood", "prior", "solver")

# What `_publish` derives from the record, and so is not stored.
PUBLISHED = frozenset(
    {
        "_dtype",
        "_predictor",
        "coefs_",
        "intercepts_",
        "coef_",
        "coef_std_",
        "converged_",
        "covariance_type_",
        "elbo_",
        "intercept_",
        "intercept_std_",
        "likelihood_",
        "loss_curve_",
        "n_iter_",
        "n_rejected_steps_",
        "posterior_",
        "prior_precision_",
        "solver_",
    }
)


def export(estimator: Any) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(estimator).items() if name not in PUBLISHED}
    for name in attributes.keys() & _COMPONENT_PARAMETERS:
        attributes[name] = _export_component(attributes[name])
    fit = None
    if "_predictor" in vars(estimator):
        fit = {
            "record": _as_dict(estimator._predictor.fitted),
            "likelihood": _export_component(estimator.likelihood_),
            "dtype": estimator._dtype,
        }
    return {"format": FORMAT, "attributes": attributes, "fit": fit}


def refuse_newer(state: dict[str, Any]) -> None:
    if state["format"] > FORMAT:
        raise ValueError(
            f"This model was saved in format {state['format']}, and this sklearn_blr reads formats "
            f"up to {FORMAT}. Upgrade sklearn_blr."
        )


def restore(estimator: Any, state: dict[str, Any]) -> None:
    refuse_newer(state)
    for version in range(state["format"], FORMAT):
        state = MIGRATIONS[version](state)
    # A parameter that is newer than the state takes its default.
    attributes = defaults(estimator) | state["attributes"]
    for name in attributes.keys() & _COMPONENT_PARAMETERS:
        attributes[name] = _restore_component(attributes[name])
    vars(estimator).update(attributes)
    if (fit := state["fit"]) is not None:
        fitted = _restore_record(fit["record"])
        _check_shapes(fitted, estimator)
        estimator._publish(fitted, _restore_component(fit["likelihood"]), fit["dtype"])


def defaults(estimator: Any) -> dict[str, Any]:
    """The defaults of our own class, which may be a base of the user's."""
    ours = next(kind for kind in type(estimator).__mro__ if kind.__module__ == "sklearn_blr")
    return vars(ours())


def _as_dict(value: Any) -> Any:
    # `dataclasses.asdict` would copy every array.
    if not is_dataclass(value):
        return value
    return {field.name: _as_dict(getattr(value, field.name)) for field in fields(value)}


def _export_component(value: Any) -> Any:
    name = _COMPONENT_NAMES.get(type(value))
    return value if name is None else {"component": name, "parameters": value.get_params()}


def _restore_component(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"component", "parameters"}:
        return _COMPONENTS[value["component"]](**value["parameters"])
    return value


def _restore_record(record: dict[str, Any]) -> Fitted:
    scaling = record["scaling"]
    target = None if scaling["target"] is None else ColumnStatistics(**scaling["target"])
    parts: dict[str, Any] = {
        "scaling": Scaling(ColumnStatistics(**scaling["columns"]), target, scaling["intercept"]),
        "data_site": record["data_site"] and DataSite(**record["data_site"]),
        "switches": record["switches"] and Switches(**record["switches"]),
    }
    return Fitted(**(record | parts))


def _check_shapes(fitted: Fitted, estimator: Any) -> None:
    width, root = fitted.scaling.design.width, fitted.root
    outputs = (fitted.n_classes - 1, fitted.n_classes) if fitted.n_classes > 2 else (1,)
    consistent = (
        fitted.scaling.columns.mean.shape == (estimator.n_features_in_,)
        and fitted.prior_precisions.shape
        == (fitted.mean.shape if fitted.hidden_layer_sizes else (width,))
        and fitted.n_outputs in outputs
        and fitted.activation in ACTIVATIONS
        and fitted.mean.shape == (fitted.network.n_weights,)
        and root.size == fitted.mean.size * (1 if root.ndim == 1 else root.shape[-1])
        and len(getattr(estimator, "classes_", ())) == fitted.n_classes
    )
    if not (consistent and np.isfinite(fitted.mean).all() and np.isfinite(root).all()):
        raise ValueError("The saved arrays do not describe one model.")
