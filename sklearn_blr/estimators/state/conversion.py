"""Convert an estimator to its saved state, and back, by the tables in `schema`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from sklearn_blr.estimators.state import schema
from sklearn_blr.estimators.state.completeness import check_complete
from sklearn_blr.estimators.state.migrations import MIGRATIONS, Plain
from sklearn_blr.estimators.state.routing import (
    REQUESTS_ATTRIBUTE,
    export_requests,
    restore_requests,
)
from sklearn_blr.estimators.state.saved_types import InvalidState, Location
from sklearn_blr.estimators.state.validation import check_shapes, check_stream
from sklearn_blr.inference.linear import Undetermined


def export_attributes(estimator: Any) -> Plain:
    """Return the part of the state that every estimator has."""
    attributes = schema.ESTIMATORS[_library_class(estimator).__name__].write(vars(estimator))
    attributes.pop(REQUESTS_ATTRIBUTE, None)
    state = {"format": schema.FORMAT, "attributes": attributes}
    if requests := export_requests(estimator):
        state["requests"] = requests
    return state


def restore_attributes(estimator: Any, state: Plain) -> Plain:
    """Reverse `export_attributes`, and return the whole state in the current format."""
    kind = _library_class(estimator)
    state = _migrated(kind.__name__, state)
    # A parameter that is newer than the state takes its default.
    attributes = vars(kind()) | schema.ESTIMATORS[kind.__name__].read(state["attributes"])
    vars(estimator).update(attributes)
    restore_requests(estimator, state.get("requests", {}))
    return state


def export(estimator: Any) -> Plain:
    """Return the state of a `BLRRegressor` or a `BLRClassifier`."""
    fit = None
    if estimator._is_fitted:
        with suppress(Undetermined):  # A stream under a flat prior may have no posterior yet.
            fit = {
                "fitted": estimator._result,
                "likelihood": estimator.likelihood_,
                "dtype": estimator._dtype,
            }
    parts = {"fit": fit, "stream": estimator._stream_without_rows()}
    return export_attributes(estimator) | schema.FIT_AND_STREAM.write(parts)


def restore(estimator: Any, state: Plain) -> None:
    """Reverse `export`."""
    parts = schema.FIT_AND_STREAM.read(restore_attributes(estimator, state))
    if (stream := parts["stream"]) is not None:
        check_stream(stream, estimator)
        estimator._stream = stream
    if (fit := parts["fit"]) is not None:
        check_shapes(fit["fitted"], estimator)
        if np.dtype(fit["dtype"]).kind != "f":
            raise InvalidState("The saved dtype is not that of real numbers.")
        estimator._set_fitted_attributes(fit["fitted"], fit["likelihood"], fit["dtype"])


def check_state(name: str, state: Plain) -> None:
    """Raise `InvalidState` if a key is missing, or its value is of the wrong type or range.

    `name` is that of the estimator's class. Pickles are not checked, because they may hold
    objects of the user's own, and because `copy` uses the same path.
    """
    at = Location(name, state["format"])
    schema.COUNT.check(state["format"], at.child("format"))
    with np.errstate(all="ignore"):  # A migration may compute with invalid numbers.
        state = _migrated(name, state)
    schema.REQUESTS.check(state.get("requests", {}), at.child("requests"))
    attributes = schema.ESTIMATORS[name]
    attributes.check(state["attributes"], at)
    if name in schema.SUPERVISED:
        schema.FIT_AND_STREAM.check(state, at)
        has_model = state["fit"] is not None or state["stream"] is not None
        has_model = has_model != ("_targets" in state["attributes"])
        if has_model != attributes.is_fitted(state["attributes"]):
            raise InvalidState(f"{name} has only some of the state of a fitted model.")
    check_complete(name, state, at)


def refuse_newer(state: Plain) -> None:
    if state["format"] > schema.FORMAT:
        raise ValueError(
            f"This model was saved in format {state['format']}, and this sklearn_blr reads formats "
            f"up to {schema.FORMAT}. Upgrade sklearn_blr."
        )


def _migrated(name: str, state: Plain) -> Plain:
    refuse_newer(state)
    for version in range(state["format"], schema.FORMAT):
        if migrate := MIGRATIONS[version].get(name):
            state = migrate(state)
    return state


def _library_class(estimator: Any) -> Any:
    """Return the library's public class, which may be a base of the user's."""
    return next(kind for kind in type(estimator).__mro__ if kind.__module__ == "sklearn_blr")
