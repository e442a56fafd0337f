"""Convert an estimator's parameters to their saved form, and back.

A *component* is one of the library's likelihood, prior or solver objects. It is saved as its public
name and its parameters, so that its class can move.
"""

from __future__ import annotations

from typing import Any

from sklearn_blr import likelihoods, priors, solvers

_COMPONENTS = {
    f"{module.__name__.rpartition('.')[2]}.{name}": getattr(module, name)
    for module in (likelihoods, priors, solvers)
    for name in module.__all__
}
_COMPONENT_NAMES = {kind: name for name, kind in _COMPONENTS.items()}


def export_component(value: Any) -> Any:
    """Return the saved form of a component, and any other value as it is."""
    name = _COMPONENT_NAMES.get(type(value))
    return value if name is None else {"component": name, "parameters": value.get_params()}


def is_saved_component(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"component", "parameters"}


def restore_component(value: Any) -> Any:
    """Reverse `export_component`."""
    if is_saved_component(value):
        return _COMPONENTS[value["component"]](**value["parameters"])
    return value
