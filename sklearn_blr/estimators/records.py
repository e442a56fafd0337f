"""A fit's record and a stream as builtins and NumPy arrays, and back."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from scipy import sparse

from sklearn_blr.fitting.fitted import Fitted, Narrowed, Switches
from sklearn_blr.fitting.problem import Past
from sklearn_blr.models.activations import ACTIVATIONS
from sklearn_blr.models.columns import ColumnStatistics
from sklearn_blr.models.quadratic import DataSite
from sklearn_blr.models.scaling import Scaling
from sklearn_blr.models.span import Span
from sklearn_blr.sources import Rows
from sklearn_blr.streaming import Stream
from sklearn_blr.streaming.filtering import Belief


def as_plain(value: Any) -> Any:
    # `dataclasses.asdict` would copy every array.
    if is_dataclass(value):
        return {field.name: as_plain(getattr(value, field.name)) for field in fields(value)}
    if sparse.issparse(value):
        return (value.data, value.indices, value.indptr), value.shape
    return tuple(map(as_plain, value)) if isinstance(value, tuple) else value


def restore_scaling(plain: dict[str, Any]) -> Scaling:
    target = plain["target"] and ColumnStatistics(**plain["target"])
    return Scaling(ColumnStatistics(**plain["columns"]), target, plain["intercept"])


def restore_record(plain: dict[str, Any]) -> Fitted:
    narrowed = plain["narrowed"]
    parts: dict[str, Any] = {
        "scaling": restore_scaling(plain["scaling"]),
        "data_site": plain["data_site"] and DataSite(**plain["data_site"]),
        "switches": plain["switches"] and Switches(**plain["switches"]),
        "narrowed": narrowed and Narrowed(**(narrowed | {"span": Span(**narrowed["span"])})),
    }
    return Fitted(**(plain | parts))


def _rows(plain: dict[str, Any]) -> Rows:
    if isinstance(X := plain["X"], tuple):
        X = sparse.csr_array(*X)
        X.check_format()  # SciPy's products trust the indices.
    return Rows(**(plain | {"X": X}))


def restore_stream(plain: dict[str, Any]) -> Stream:
    if (past := plain["past"]) is not None:
        own = {"site": DataSite(**past["site"]), "scaling": restore_scaling(past["scaling"])}
        past = Past(**(past | own))
    parts: dict[str, Any] = {
        "past": past,
        "recent": tuple(map(_rows, plain["recent"])),
        "fitted": plain["fitted"] and restore_record(plain["fitted"]),
        "belief": plain["belief"] and Belief(**plain["belief"]),
    }
    return Stream(**(plain | parts))


def check_shapes(fitted: Fitted, estimator: Any) -> None:
    width, root = fitted.scaling.design.width, fitted.root
    outputs = (fitted.n_classes - 1, fitted.n_classes) if fitted.n_classes > 2 else (1,)
    size = fitted.mean.size if fitted.narrowed is None else fitted.narrowed.mean.size
    consistent = (
        fitted.scaling.columns.mean.shape == (estimator._n_features,)
        and fitted.prior_precisions.shape
        == (fitted.mean.shape if fitted.hidden_layer_sizes else (width,))
        and fitted.n_outputs in ((2,) if fitted.likelihood == "heteroscedastic" else outputs)
        and fitted.activation in ACTIVATIONS
        and fitted.mean.shape == (fitted.network.n_weights,)
        and root.size == size * (1 if root.ndim == 1 else root.shape[-1])
        and len(getattr(estimator, "classes_", ())) == fitted.n_classes
    )
    if not (consistent and np.isfinite(fitted.mean).all() and np.isfinite(root).all()):
        raise ValueError("The saved arrays do not describe one model.")
