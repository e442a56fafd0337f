"""Check an estimator's parameters, and turn them into `Settings` or `Options`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from sklearn_blr import priors
from sklearn_blr.backend import Array, checks
from sklearn_blr.backend.checks import as_numpy
from sklearn_blr.backend.random import generator
from sklearn_blr.estimators.validation.exposure import feature_names
from sklearn_blr.inference.settings import Settings
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.likelihoods.registry import observation_model
from sklearn_blr.models.network.activations import ACTIVATIONS
from sklearn_blr.search.request import Options
from sklearn_blr.solvers import VON
from sklearn_blr.solvers.minibatch.epochs import SCHEDULES
from sklearn_blr.solvers.table import SOLVER_SPECS, SolverSpec

PRIORS = {"gaussian": priors.Gaussian, "ard": priors.ARD, "horseshoe": priors.Horseshoe}
SOLVERS = {"auto": VON} | {name: spec.parameters for name, spec in SOLVER_SPECS.items()}
_COVARIANCE_TYPES = ("auto", "full", "block", "diag")
_MAX_POINTS = 2**16


def spec_of(solver: type | None) -> SolverSpec | None:
    return next(
        (r for r in SOLVER_SPECS.values() if solver and issubclass(solver, r.parameters)), None
    )


def read_settings(estimator: Any, likelihood: Likelihood, *, for_classes: bool) -> Settings:
    """Without the prior's groups, which depend on X."""
    prior = estimator.prior
    if not isinstance(prior, tuple(PRIORS.values())):  # Its groups may be slow to copy.
        prior = checks.component("prior", prior, PRIORS)
    half_life = estimator.half_life
    solver = checks.component("solver", estimator.solver, SOLVERS)
    covariance_type = checks.one_of(_COVARIANCE_TYPES, "covariance_type", estimator.covariance_type)
    for name, check in _SOLVER_CHECKS.items():
        if hasattr(solver, name):
            setattr(solver, name, check(f"solver__{name}", getattr(solver, name)))
    for name in ("fit_intercept", "standardize", "warm_start"):
        checks.flag(name, getattr(estimator, name))
    prior_precision, named_precisions = estimator.prior_precision, None
    if is_named := isinstance(prior_precision, Mapping):
        named_precisions = {key: _precisions(value) for key, value in prior_precision.items()}
    spec = spec_of(type(solver))
    assert spec is not None
    return Settings(
        solver=spec,
        solver_is_auto=checks.is_auto(estimator.solver),
        solver_parameters=solver,
        hidden_layer_sizes=_layer_sizes(estimator.hidden_layer_sizes),
        activation=checks.one_of(ACTIVATIONS, "activation", estimator.activation),
        likelihood=observation_model(likelihood, for_classes=for_classes),
        likelihood_class=type(likelihood).__name__,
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
