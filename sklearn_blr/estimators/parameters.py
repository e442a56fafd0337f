"""Check an estimator's parameters, and turn them into `Settings`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone

from sklearn_blr import priors
from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.random import generator
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.solvers import RECIPES, VON

_SOLVERS = {"auto": VON} | {name: recipe.parameters for name, recipe in RECIPES.items()}
_COVARIANCE_TYPES = ("auto", "full", "block", "diag")
_MAX_POINTS = 2**16


def component(name: str, value: object, kinds: Mapping[str, type[BaseEstimator]]) -> Any:
    """A fresh likelihood, prior or solver object, from one of those or from its name."""
    if isinstance(value, str) and value in kinds:
        return kinds[value]()
    if isinstance(value, tuple(kinds.values())):
        return clone(value)
    classes = dict.fromkeys(kind.__name__ for kind in kinds.values())
    raise ValueError(
        f"{name} must be {' or '.join(map(repr, kinds))}, or a {' or '.join(classes)} object from "
        f"sklearn_blr.{name}s; got {value!r}."
    )


def read_settings(estimator: Any, likelihood: BaseEstimator) -> Settings:
    component("prior", estimator.prior, {"gaussian": priors.Gaussian})
    solver = component("solver", estimator.solver, _SOLVERS)
    covariance_type = estimator.covariance_type
    if not isinstance(covariance_type, str) or covariance_type not in _COVARIANCE_TYPES:
        raise ValueError(
            f"covariance_type must be one of {_COVARIANCE_TYPES}; got {covariance_type!r}."
        )
    for name in ("fit_intercept", "standardize", "warm_start"):
        if not isinstance(getattr(estimator, name), bool | np.bool_):
            raise ValueError(f"{name} must be True or False; got {getattr(estimator, name)!r}.")
    if not isinstance(estimator.verbose, Integral | np.bool_):
        raise ValueError(f"verbose must be True or False; got {estimator.verbose!r}.")
    scale = getattr(likelihood, "scale", None)
    return Settings(
        solver=next(r for r in RECIPES.values() if isinstance(solver, r.parameters)),
        n_points=_n_points(getattr(solver, "n_points", "auto")),
        noise_scale=None if scale is None else _positive("likelihood__scale", scale, "None or "),
        prior_precision=_prior_precision(estimator.prior_precision),
        covariance_type=None if covariance_type == "auto" else covariance_type,
        learning_rate=_auto_or_positive("learning_rate", estimator.learning_rate),
        temperature=_positive("temperature", estimator.temperature),
        batch_size=_auto_or_count("batch_size", estimator.batch_size),
        max_iter=_auto_or_count("max_iter", estimator.max_iter),
        tol=_tolerance(estimator.tol),
        fit_intercept=bool(estimator.fit_intercept),
        standardize=bool(estimator.standardize),
        rng=generator(estimator.random_state),
        verbose=bool(estimator.verbose),
    )


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _positive(name: str, value: Any, otherwise: str = "") -> float:
    if not (_is_number(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be {otherwise}a positive, finite number; got {value!r}.")
    return float(value)


def _auto_or_positive(name: str, value: Any) -> float | None:
    return None if _is_auto(value) else _positive(name, value, "'auto' or ")


def _tolerance(value: Any) -> float | None:
    if _is_number(value) and value == 0:
        return 0.0
    return None if _is_auto(value) else _positive("tol", value, "'auto', 0 or ")


def _auto_or_count(name: str, value: Any) -> int | None:
    if _is_auto(value):
        return None
    if not (_is_number(value) and isinstance(value, Integral) and int(value) >= 1):
        raise ValueError(f"{name} must be 'auto' or a positive integer; got {value!r}.")
    return int(value)


def _n_points(value: Any) -> int | None:
    count = _auto_or_count("solver__n_points", value)
    if count is not None and not (16 <= count <= _MAX_POINTS and count.bit_count() == 1):
        raise ValueError(
            f"solver__n_points must be 'auto' or a power of two from 16 to {_MAX_POINTS}; "
            f"got {value!r}."
        )
    return count


def _prior_precision(value: Any) -> Array | None:
    if _is_auto(value):
        return None
    try:
        precisions = np.asarray(to_host(value))
    except ValueError:  # a ragged list
        precisions = np.asarray(None)
    numeric = precisions.dtype.kind in "iuf" and precisions.ndim <= 1
    if not (numeric and np.all((precisions >= 0) & np.isfinite(precisions))):
        raise ValueError(
            "prior_precision must be 'auto', a finite number that is not negative, or one such "
            f"number for each feature; got {value!r}."
        )
    return precisions.astype(np.float64)
