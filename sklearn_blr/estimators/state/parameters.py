"""Convert an estimator's parameters to their saved form, and back.

A *component* is one of the library's likelihood, prior or solver objects. It is saved as its public
name and its parameters, so that its class can move.
"""

from __future__ import annotations

from copy import copy
from typing import Any

from sklearn_blr import likelihoods, priors, solvers
from sklearn_blr.backend import to_host

_COMPONENTS = {
    f"{module.__name__.rpartition('.')[2]}.{name}": getattr(module, name)
    for module in (likelihoods, priors, solvers)
    for name in module.__all__
}
_COMPONENT_NAMES = {kind: name for name, kind in _COMPONENTS.items()}
_COMPONENT_CLASSES = tuple(_COMPONENT_NAMES)


def on_host(value: Any) -> Any:
    """Return a parameter with NumPy arrays in place of device arrays, so that it opens anywhere.

    This looks inside lists, tuples, dicts and components, including the user's subclasses. It
    changes nothing in place, and returns `value` itself if that holds no device array.
    """
    if isinstance(value, _COMPONENT_CLASSES):
        if (attributes := on_host(vars(value))) is not vars(value):
            value = copy(value)
            vars(value).update(attributes)
        return value
    if type(value) not in (list, tuple, dict):
        return to_host(value)
    items = list(value.values() if isinstance(value, dict) else value)
    moved = [on_host(item) for item in items]
    if all(new is old for new, old in zip(moved, items, strict=True)):
        return value
    return dict(zip(value, moved, strict=True)) if isinstance(value, dict) else type(value)(moved)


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
