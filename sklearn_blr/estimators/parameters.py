"""Check an estimator's parameters, and turn them into `Settings` or `Options`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone

from sklearn_blr import priors
from sklearn_blr.backend import Array
from sklearn_blr.backend.conversion import as_numpy
from sklearn_blr.backend.random import generator
from sklearn_blr.control.schedule import SCHEDULES
from sklearn_blr.estimators import checks
from sklearn_blr.estimators.exposure import feature_names
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.likelihoods import Likelihood, Quantile
from sklearn_blr.likelihoods.table import CLASSIFICATION, REGRESSION, Kind, kind_of
from sklearn_blr.models.activations import ACTIVATIONS
from sklearn_blr.search.request import Options
from sklearn_blr.solvers import VON
from sklearn_blr.solvers.table import RECIPES, Recipe

PRIORS = {"gaussian": priors.Gaussian, "ard": priors.ARD, "horseshoe": priors.Horseshoe}
SOLVERS = {"auto": VON} | {name: recipe.parameters for name, recipe in RECIPES.items()}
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


def read_likelihood(value: object, kinds: tuple[Kind, ...]) -> BaseEstimator:
    if isinstance(value, Likelihood) and hasattr(value, "loss"):
        return clone(value)
    ours = tuple(kind.parameters for kind in (*REGRESSION, *CLASSIFICATION))
    if isinstance(value, Likelihood) and not isinstance(value, ours):
        raise ValueError(f"likelihood={value!r} must define the method loss(self, y, f).")
    return component("likelihood", value, {kind.name: kind.parameters for kind in kinds})


def recipe_of(solver: type | None) -> Recipe | None:
    return next((r for r in RECIPES.values() if solver and issubclass(solver, r.parameters)), None)


def _likelihood_values(likelihood: BaseEstimator) -> dict[str, float]:
    """Those that are given, and so not learnt."""
    values = {
        name: checks.positive(f"likelihood__{name}", value, "None or ")
        for name in ("df", "scale", "dispersion", "shape")
        if (value := getattr(likelihood, name, None)) is not None
    }
    if isinstance(likelihood, Quantile):
        if not (checks.is_number(quantile := likelihood.quantile) and 0 < quantile < 1):
            raise ValueError(
                f"likelihood__quantile must be between 0 and 1, such as 0.9; got {quantile!r}."
            )
        values["quantile"] = float(quantile)
    return values


def read_settings(estimator: Any, likelihood: BaseEstimator, kinds: tuple[Kind, ...]) -> Settings:
    """Without the prior's groups, which depend on X."""
    prior = estimator.prior
    if not isinstance(prior, tuple(PRIORS.values())):  # Its groups may be slow to copy.
        prior = component("prior", prior, PRIORS)
    kind, half_life = kind_of(likelihood, kinds), estimator.half_life
    solver = component("solver", estimator.solver, SOLVERS)
    covariance_type = checks.one_of(_COVARIANCE_TYPES, "covariance_type", estimator.covariance_type)
    for name, check in _SOLVER_CHECKS.items():
        if hasattr(solver, name):
            setattr(solver, name, check(f"solver__{name}", getattr(solver, name)))
    for name in ("fit_intercept", "standardize", "warm_start"):
        checks.flag(name, getattr(estimator, name))
    prior_precision, named_precisions = estimator.prior_precision, None
    if is_named := isinstance(prior_precision, Mapping):
        named_precisions = {key: _precisions(value) for key, value in prior_precision.items()}
    recipe, is_custom = recipe_of(type(solver)), kind.name == "custom"
    assert recipe is not None
    return Settings(
        solver=recipe,
        solver_is_auto=checks.is_auto(estimator.solver),
        options=solver,
        hidden_layer_sizes=_layer_sizes(estimator.hidden_layer_sizes),
        activation=checks.one_of(ACTIVATIONS, "activation", estimator.activation),
        likelihood=kind,
        likelihood_values={} if is_custom else _likelihood_values(likelihood),
        custom_likelihood=likelihood if is_custom else None,
        prior=next(name for name, parameters in PRIORS.items() if isinstance(prior, parameters)),
        groups=None,
        prior_precision=None
        if is_named or checks.is_auto(prior_precision)
        else _precisions(prior_precision),
        named_precisions=named_precisions,
        covariance_type=None if covariance_type == "auto" else covariance_type,
        learning_rate=checks.auto_or_positive("learning_rate", estimator.learning_rate),
        temperature=checks.positive("temperature", estimator.temperature),
        batch_size=checks.auto_or_count("batch_size", estimator.batch_size),
        max_iter=checks.auto_or_count("max_iter", estimator.max_iter),
        tol=checks.tolerance(estimator.tol),
        fit_intercept=bool(estimator.fit_intercept),
        standardize=bool(estimator.standardize),
        rng=generator(estimator.random_state),
        verbose=checks.verbosity(estimator.verbose),
        half_life=None
        if half_life is None
        else checks.positive("half_life", half_life, "None or "),
    )


def read_options(optimizer: Any, tol: Any = None) -> Options:
    """Those of a `BLRMixtureOptimizer`. A `tol` that is given replaces its own."""
    learn = optimizer.learn_weights
    if not (checks.is_auto(learn) or isinstance(learn, bool | np.bool_)):
        raise ValueError(f"learn_weights must be 'auto', True or False; got {learn!r}.")
    return Options(
        n_components=checks.auto_or_count("n_components", optimizer.n_components),
        learn_weights=None if checks.is_auto(learn) else bool(learn),
        learning_rate=checks.auto_or_positive("learning_rate", optimizer.learning_rate),
        temperature=checks.auto_or_positive("temperature", optimizer.temperature),
        max_iter=checks.auto_or_count("max_iter", optimizer.max_iter),
        tol=checks.tolerance(optimizer.tol if tol is None else tol),
        rng=generator(optimizer.random_state),
        verbose=checks.verbosity(optimizer.verbose),
    )


def check_prior_columns(estimator: Any, precisions: Array | None) -> None:
    """One precision for each feature must match the columns, also by label if it has labels."""
    if precisions is None or not precisions.ndim:
        return
    n_features = estimator.n_features_in_ - (estimator._exposure_index is not None)
    if precisions.size != n_features:
        raise ValueError(
            f"prior_precision holds {precisions.size} numbers, but X has "
            f"{n_features} features. Give one number, or one for each feature."
        )
    labels = list(getattr(estimator.prior_precision, "keys", tuple)())
    names = getattr(estimator, "feature_names_in_", None)
    columns = labels if names is None else feature_names(estimator, names)
    if any(isinstance(label, str) for label in labels) and labels != columns:
        raise ValueError(
            "The labels of prior_precision are not the columns of X, in their order. Pass "
            "prior_precision[X.columns]."
        )


def _layer_sizes(value: Any) -> tuple[int, ...]:
    is_list = isinstance(value, Sequence) or np.ndim(value) == 1
    sizes = tuple(value) if is_list and not isinstance(value, str) else (value,)
    if not all(map(checks.is_count, sizes)):
        raise ValueError(
            "hidden_layer_sizes must hold a positive integer for each hidden layer, such as "
            f"(50,), or be () for a linear model; got {value!r}."
        )
    return tuple(map(int, sizes))


def _n_points(name: str, value: Any) -> int | str:
    count = checks.auto_or_count(name, value)
    if count is not None and not (16 <= count <= _MAX_POINTS and count.bit_count() == 1):
        raise ValueError(
            f"{name} must be 'auto' or a power of two from 16 to {_MAX_POINTS}; got {value!r}."
        )
    return count or "auto"


def _precisions(value: Any) -> Array:
    try:
        precisions = as_numpy("prior_precision", value)
    except ValueError:  # a ragged list, or masked entries
        precisions = np.asarray(None)
    numeric = precisions.dtype.kind in "iuf" and precisions.ndim <= 1
    if not (numeric and np.all((precisions >= 0) & np.isfinite(precisions))):
        raise ValueError(
            "prior_precision must be 'auto', a finite number that is not negative, one such "
            f"number for each feature, or a dict like prior_precision_; got {value!r}."
        )
    return precisions.astype(np.float64)


_SOLVER_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "curvature_decay": lambda name, v: (
        v if checks.is_auto(v) else checks.share(name, v, "'auto', or ")
    ),
    "dropout_rate": checks.share,
    "epsilon": checks.positive,
    "initial_curvature": checks.positive,
    "initial_precision": checks.positive,
    "max_step": lambda name, v: None if v is None else checks.positive(name, v, "None or "),
    "momentum": checks.share,
    "n_points": _n_points,
    "n_samples": checks.count,
    "radius": lambda name, v: checks.auto_or_positive(name, v) or "auto",
    "relaxation": checks.positive,
    "spread": lambda name, v: checks.auto_or_positive(name, v) or "auto",
    "schedule": partial(checks.one_of, SCHEDULES),
}
