"""An estimator as versioned plain state: builtins and NumPy arrays, and no class of ours.

Pickles and `save` both hold this. Its layout is a promise to users: a change needs a new
`FORMAT`, an entry in `MIGRATIONS` and a saved file in the tests.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from sklearn_blr import likelihoods, priors, solvers
from sklearn_blr.estimators.migrations import MIGRATIONS
from sklearn_blr.estimators.records import (
    as_plain,
    check_shapes,
    check_stream,
    restore_record,
    restore_stream,
)
from sklearn_blr.fitting.linear import Undetermined

FORMAT = 3

_COMPONENTS = {
    f"{module.__name__.rpartition('.')[2]}.{name}": getattr(module, name)
    for module in (likelihoods, priors, solvers)
    for name in module.__all__
}
_COMPONENT_NAMES = {kind: name for name, kind in _COMPONENTS.items()}
_COMPONENT_PARAMETERS = ("likelihood", "prior", "solver")

# What `_publish` derives from the record, and so is not stored.
PUBLISHED = frozenset(
    {
        "_dtype",
        "_pending",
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


@contextmanager
def all_or_nothing(estimator: Any) -> Iterator[None]:
    """Put its attributes back if the work fails or is interrupted."""
    before = dict(vars(estimator))
    try:
        with np.errstate(all="ignore"):  # Results are checked, and bad steps are rejected.
            yield
    except BaseException:
        estimator.__dict__ = before
        raise


def export(estimator: Any) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(estimator).items() if name not in PUBLISHED}
    for name in attributes.keys() & _COMPONENT_PARAMETERS:
        attributes[name] = export_component(attributes[name])
    fit, stream = None, as_plain(attributes.pop("_stream", None))
    if estimator._is_fitted:
        with suppress(Undetermined):
            fit = {
                "record": as_plain(estimator._predictor.fitted),
                "likelihood": export_component(estimator.likelihood_),
                "dtype": estimator._dtype,
            }
    return {"format": FORMAT, "attributes": attributes, "fit": fit, "stream": stream}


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
        attributes[name] = restore_component(attributes[name])
    vars(estimator).update(attributes)
    if state["stream"] is not None:
        estimator._stream = restore_stream(state["stream"])
        check_stream(estimator._stream, estimator)
    if (fit := state["fit"]) is not None:
        fitted = restore_record(fit["record"])
        check_shapes(fitted, estimator)
        if np.dtype(fit["dtype"]).kind != "f":
            raise ValueError("The saved dtype is not that of real numbers.")
        estimator._publish(fitted, restore_component(fit["likelihood"]), fit["dtype"])


def defaults(estimator: Any) -> dict[str, Any]:
    """The defaults of our own class, which may be a base of the user's."""
    ours = next(kind for kind in type(estimator).__mro__ if kind.__module__ == "sklearn_blr")
    return vars(ours())


def export_component(value: Any) -> Any:
    name = _COMPONENT_NAMES.get(type(value))
    return value if name is None else {"component": name, "parameters": value.get_params()}


def restore_component(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"component", "parameters"}:
        return _COMPONENTS[value["component"]](**value["parameters"])
    return value
