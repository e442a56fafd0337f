"""The errors, warnings and public `Mixture` that `minimize` and `approximate` have in common."""

from __future__ import annotations

import math

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.families.mixture import GaussianMixture
from sklearn_blr.mixture import Mixture
from sklearn_blr.search.domain import ESCAPE_DISTANCE
from sklearn_blr.search.function import Function
from sklearn_blr.search.minima import MAX_INDISTINCT, Minima


def require_finite_value(function: Function) -> None:
    """Raise a ValueError if the function has not been finite at any point."""
    if function.best_point is None:
        raise ValueError(
            f"{function.callables.name} was NaN or infinite at all {function.n_values} points "
            "tried. Give an x0 where it is finite, or narrower bounds."
        )


def has_escaped(function: Function) -> bool:
    """Return whether the best point is so far out that the function seems unbounded below."""
    domain = function.domain
    distance = np.abs(function.best_point - domain.center).max()
    # The threshold is below the one that stops a descent, so a stopped descent is noticed here.
    return bool(distance > ESCAPE_DISTANCE / 10 * domain.magnitude)


def warn_if_noisy(minima: Minima) -> None:
    if minima.noise:
        warn_caller(
            f"{minima.function.callables.name} is noisy: at one point its values have a standard "
            f"deviation of {minima.noise:.2g}. The optima are approximate, and at most "
            f"{MAX_INDISTINCT} are listed. For precise optima, fix the function's random seed or "
            "average several of its values.",
            RuntimeWarning,
        )


def public_mixture(
    function: Function,
    q: GaussianMixture,
    mean_log_ratios: Array,
    temperature: float,
    *,
    learn_weights: bool,
    converged: bool,
) -> Mixture:
    """Convert q to the user's units, with weights that count only the mass within the bounds.

    `mean_log_ratios`, ``(K,)``, is each component's mean of ``f / temperature + log q`` within the
    bounds. It gives the ELBO.
    """
    domain = function.domain
    inside = q.components.box_probabilities(domain.low, domain.high)
    log_masses = q.mixing.log_weights + np.log(inside)
    log_total = np.logaddexp.reduce(log_masses)
    weights = np.exp(log_masses - log_total)
    elbo = log_total - weights @ mean_log_ratios + np.log(domain.scale).sum()
    return Mixture(
        weights / weights.sum() if learn_weights else np.full(weights.size, 1 / weights.size),
        domain.to_user(q.components.means),
        float(elbo),
        temperature,
        function.n_values,
        converged,
        _roots=q.components.to_stored(domain.scale),
        _lower=domain.lower,
        _upper=domain.upper,
    )


def laplace_log_ratios(q: GaussianMixture, values: Array, temperature: float) -> Array:
    """Return the mean log ratios of separate components that each match a quadratic basin.

    `values`, ``(K,)``, holds the function's value at each mean.
    """
    constant = q.components.means.shape[1] / 2 * math.log(2 * math.pi)
    log_normalizers = q.components.half_log_det() + constant
    return values / temperature + q.mixing.log_weights - log_normalizers
