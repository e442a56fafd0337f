"""Validation of a Gaussian mixture's starting values, priors and `reg_covar`."""

from __future__ import annotations

from typing import Any

import numpy as np

from sklearn_blr.backend import checks
from sklearn_blr.data import Source
from sklearn_blr.estimators.components import Options, read_covariances
from sklearn_blr.latent.covariances import COVARIANCE_TYPES
from sklearn_blr.latent.gaussians import default_prior
from sklearn_blr.latent.mixture import MixturePosterior
from sklearn_blr.latent.mixture_start import InitialValues, Regularization
from sklearn_blr.latent.spacing import Spacing, VarianceGuard, variance_guard

_PRIOR_PARAMETERS = (
    "weight_concentration_prior",
    "mean_precision_prior",
    "mean_prior",
    "degrees_of_freedom_prior",
    "covariance_prior",
)


def read_initial_values(estimator: Any, options: Options, n_features: int) -> InitialValues:
    """Validate `weights_init`, `means_init` and `precisions_init`."""
    n_components = options.n_components
    weights = means = covariances = None
    if (value := estimator.weights_init) is not None:
        weights = checks.probabilities("weights_init", value, (n_components,))
    if (value := estimator.means_init) is not None:
        means = checks.numbers("means_init", value, (n_components, n_features))
    if (value := estimator.precisions_init) is not None:
        covariances = read_covariances(
            "precisions_init", value, options.covariance_type, n_components, n_features
        ).inverse()
    return InitialValues(weights, means, covariances)


def explicit_parameters(estimator: Any, options: Options) -> tuple[str, ...]:
    """Return the names of the priors in use, and `reg_covar`, that are not left at the default."""
    priors = _PRIOR_PARAMETERS if options.is_bayesian else ()
    names = tuple(name for name in priors if getattr(estimator, name) is not None)
    return names if options.reg_covar is None else (*names, "reg_covar")


def read_regularization(
    estimator: Any, options: Options, rows: Source, spacing: Spacing
) -> Regularization:
    """Return the variance guard and the priors for `fit`, with defaults taken from the rows."""
    guard = variance_guard(spacing, options.reg_covar, options.n_components)
    if not options.is_bayesian:
        return Regularization(guard, None, None)
    given = _read_normal_wishart(estimator, spacing.median.size)
    weight_prior = _read_weight_prior(estimator, 1 / options.n_components)
    return Regularization(guard, default_prior(rows, spacing)._replace(**given), weight_prior)


def with_current_parameters(
    estimator: Any, options: Options, q: MixturePosterior, explicit_before: tuple[str, ...]
) -> MixturePosterior:
    """Return q with the estimator's current `reg_covar` and priors, for `partial_fit`.

    A parameter at its default keeps the value that `fit` chose. If the parameter is one of those
    `explicit_before`, then `fit` chose no value, and an error is raised.
    """
    explicit = explicit_parameters(estimator, options)
    for name in explicit_before:
        if name not in explicit:
            raise ValueError(
                f"{name} was changed to {getattr(estimator, name)!r} after this model was fitted "
                f"with a given value. Only fit can choose the default. Call fit, or give {name} "
                "a value."
            )
    if not explicit:
        return q
    components = q.components
    n_features = components.floor.size
    guard = VarianceGuard(components.floor, components.least_variances)
    if options.reg_covar is not None:
        guard = VarianceGuard.fixed(options.reg_covar, n_features)
    prior, weight_prior = components.prior, q.weight_prior
    if prior is not None:
        prior = prior._replace(**_read_normal_wishart(estimator, n_features))
        weight_prior = _read_weight_prior(estimator, weight_prior)
    return Regularization(guard, prior, weight_prior).applied_to(components)


def _read_weight_prior(estimator: Any, default: float | None) -> float | None:
    if (value := estimator.weight_concentration_prior) is None:
        return default
    return checks.positive("weight_concentration_prior", value, "None or ")


def _read_normal_wishart(estimator: Any, n_features: int) -> dict[str, Any]:
    """Return the fields of the `NormalWishart` prior for which the user has given a value."""
    given: dict[str, Any] = {}
    if (value := estimator.mean_prior) is not None:
        given["mean"] = checks.numbers("mean_prior", value, (n_features,))
    if (value := estimator.mean_precision_prior) is not None:
        given["count"] = np.asarray(checks.positive("mean_precision_prior", value, "None or "))
    if (value := estimator.degrees_of_freedom_prior) is not None:
        given["dof"] = np.asarray(checks.positive("degrees_of_freedom_prior", value, "None or "))
        if value <= n_features - 1:
            raise ValueError(
                f"degrees_of_freedom_prior must be above {n_features - 1}; got {value!r}."
            )
    if (value := estimator.covariance_prior) is not None:
        one_matrix = COVARIANCE_TYPES["tied"]
        covariances = read_covariances("covariance_prior", value, one_matrix, 1, n_features)
        given["scatter"] = one_matrix.to_public(covariances.entries)
    return given
