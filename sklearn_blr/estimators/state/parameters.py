"""Convert an estimator's parameters to their saved form, and back.

A *component* is one of the library's likelihood, prior, solver or term objects. It is saved as its
public name and its parameters, so that its class can move.
"""

from __future__ import annotations

from copy import copy
from typing import Any

from sklearn_blr import likelihoods, priors, solvers, terms
from sklearn_blr.backend import to_host

_COMPONENTS = {
    f"{module.__name__.rpartition('.')[2]}.{name}": getattr(module, name)
    for module in (likelihoods, priors, solvers, terms)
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
    """Return the saved form of a component or a list of them, and any other value as it is."""
    if type(value) in (list, tuple) and any(type(item) in _COMPONENT_NAMES for item in value):
        return type(value)(map(export_component, value))
    if (name := _COMPONENT_NAMES.get(type(value))) is None:
        return value
    parameters = {key: export_component(each) for key, each in value.get_params(deep=False).items()}
    return {"component": name, "parameters": parameters}


def is_saved_component(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"component", "parameters"}


def restore_component(value: Any) -> Any:
    """Reverse `export_component`."""
    if type(value) in (list, tuple) and any(map(is_saved_component, value)):
        return type(value)(map(restore_component, value))
    if not is_saved_component(value):
        return value
    parameters = {key: restore_component(each) for key, each in value["parameters"].items()}
    return _COMPONENTS[value["component"]](**parameters)
