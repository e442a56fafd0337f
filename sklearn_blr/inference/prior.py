"""The result of a model that has seen no row: its prior, from which a bandit's first draws come."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from sklearn_blr.data import Rows
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import DiagonalCovariance
from sklearn_blr.inference.network_prior import network_prior
from sklearn_blr.inference.problem import Problem, feature_prior
from sklearn_blr.inference.settings import Settings
from sklearn_blr.priors.features import WEAK_PRECISION
from sklearn_blr.result import Component, Diagnostics, FitResult, PriorValues

# A linear model's learnt sd takes so many equally likely quantiles of its half-Student-t prior.
_N_SCALES, _SCALE_DOF = 32, 4


def prior_result(settings: Settings, n_features: int) -> FitResult:
    """Return the prior, for columns and a y that have the mean 0 and the sd 1.

    A flat prior has no draws, so the weak proper one stands in for it.
    """
    settings = replace(settings, covariance_type="diag")
    target = ColumnStatistics.standard(1) if settings.traits.link == "identity" else None
    scaling = Scaling(ColumnStatistics.standard(n_features), target, settings.fit_intercept)
    likelihood, prior = settings.likelihood_for(scaling, 1.0), feature_prior(scaling, settings)
    no_rows = Rows(np.zeros((0, n_features)), np.zeros(0))
    problem = Problem(no_rows, scaling, settings, likelihood, prior, 0.0, None, None, 1.0)
    if settings.hidden_layer_sizes:
        priors = [network_prior(problem).precisions]
    elif prior.scale.is_learnt:
        stds = stdtrit(_SCALE_DOF, 0.5 + (np.arange(_N_SCALES) + 0.5) / (2 * _N_SCALES))
        priors = [prior.precisions_at(std**-2) for std in stds]
    else:
        priors = [prior.precisions_at(1.0)]

    def component(precisions: np.ndarray) -> Component:
        precisions = np.where(precisions > 0, precisions, WEAK_PRECISION)
        stds = np.resize(precisions, problem.model.n_weights) ** -0.5
        return Component(
            Gaussian(np.zeros_like(stds), DiagonalCovariance(stds)),
            likelihood,
            PriorValues(precisions, {}, np.zeros(())),
            None,
            Diagnostics(None, np.zeros(0), converged=True),
        )

    components = tuple(map(component, priors))
    weights = np.full(len(components), 1 / len(components))
    return replace(problem.result(components[0]), components=components, weights=weights)
