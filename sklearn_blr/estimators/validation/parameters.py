"""Check an estimator's parameters, and turn them into `Settings` or `Options`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sklearn_blr import priors
from sklearn_blr.backend import Array, checks
from sklearn_blr.backend.checks import as_numpy
from sklearn_blr.backend.random import generator, generator_if_needed
from sklearn_blr.estimators.validation.reserved import feature_names
from sklearn_blr.inference.settings import Settings
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.likelihoods.registry import observation_model
from sklearn_blr.models.network.activations import ACTIVATIONS
from sklearn_blr.search.request import Options
from sklearn_blr.solvers.table import SOLVERS, spec_of
from sklearn_blr.solvers.validation import check_solver_parameters

PRIORS = {"gaussian": priors.Gaussian, "ard": priors.ARD, "horseshoe": priors.Horseshoe}
_COVARIANCE_TYPES = ("auto", "full", "block", "diag")


def read_settings(estimator: Any, likelihood: Likelihood, *, for_classes: bool) -> Settings:
    """Check the parameters of a regressor or classifier, and return them as `Settings`.

    The prior's groups are left unset, because they depend on the columns of X.
    """
    prior = estimator.prior
    # A prior object is not cloned, because its groups may be slow to copy.
    if not isinstance(prior, tuple(PRIORS.values())):
        prior = checks.component("prior", prior, PRIORS)
    half_life = estimator.half_life
    solver = checks.component("solver", estimator.solver, SOLVERS)
    covariance_type = checks.one_of(_COVARIANCE_TYPES, "covariance_type", estimator.covariance_type)
    check_solver_parameters(solver)
    for name in ("fit_intercept", "standardize", "warm_start"):
        checks.flag(name, getattr(estimator, name))
    prior_precision = estimator.prior_precision
    named_precisions = None
    if is_named := isinstance(prior_precision, Mapping):
        named_precisions = {key: _precisions(value) for key, value in prior_precision.items()}
    calibration = getattr(estimator, "calibration", None)
    if not (calibration is None or checks.is_auto(calibration)):
        raise ValueError(f"calibration must be 'auto' or None; got {calibration!r}.")
    spec = spec_of(type(solver))
    assert spec is not None
    return Settings(
        calibration_is_auto=calibration is not None,
        solver=spec,
        solver_is_auto=checks.is_auto(estimator.solver),
        covariance_is_auto=checks.is_auto(estimator.covariance_type),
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
        rng=generator_if_needed(estimator.random_state),
        verbose=checks.verbosity(estimator.verbose),
        half_life=None
        if half_life is None
        else checks.positive("half_life", half_life, "None or "),
    )


def read_options(optimizer: Any, tol: Any = None) -> Options:
    """Check and return a `BLRMixtureOptimizer`'s parameters. A given `tol` replaces its own."""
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
    """Raise unless prior precisions given per feature match the columns of X.

    The numbers must agree. If the precisions have labels, as a pandas Series does, the labels must
    be the columns' names in the same order.
    """
    if precisions is None or not precisions.ndim:
        return
    n_features = len(feature_names(estimator, range(estimator.n_features_in_)))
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
    """Check `hidden_layer_sizes`, and return it as a tuple. One integer means one layer."""
    is_list = isinstance(value, Sequence) or np.ndim(value) == 1
    sizes = tuple(value) if is_list and not isinstance(value, str) else (value,)
    if not all(map(checks.is_count, sizes)):
        raise ValueError(
            "hidden_layer_sizes must hold a positive integer for each hidden layer, such as "
            f"(50,), or be () for a linear model; got {value!r}."
        )
    return tuple(map(int, sizes))


def _precisions(value: Any) -> Array:
    """Check a `prior_precision` that is a number or a vector, and return it as a float64 array."""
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
