"""What `minimize` and `approximate` share: their errors, their warnings and the public mixture."""

from __future__ import annotations

import math

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.families.mixture import GaussianMixture
from sklearn_blr.mixture import Mixture, mass_within
from sklearn_blr.search.function import Function
from sklearn_blr.search.minima import MAX_INDISTINCT, Minima
from sklearn_blr.search.polish import ESCAPED


def require_finite_value(function: Function) -> None:
    if function.best_point is None:
        raise ValueError(
            f"{function.callables.name} was NaN or infinite at all {function.n_values} points "
            "tried. Give an x0 where it is finite, or narrower bounds."
        )


def has_escaped(function: Function) -> bool:
    """Whether the best point is so far out that the function seems to fall for ever."""
    domain = function.domain
    distance = np.abs(function.best_point - domain.center).max()
    return bool(distance > ESCAPED / 10 * domain.magnitude)


def warn_if_noisy(minima: Minima) -> None:
    if minima.noise:
        warn_caller(
            f"{minima.function.callables.name} is noisy: at one point its values have a standard "
            f"deviation of {minima.noise:.2g}. The optima are approximate, and at most "
            f"{MAX_INDISTINCT} are listed. Fix its random seed, or average it, for sharper ones.",
            RuntimeWarning,
        )


def publish(
    function: Function,
    q: GaussianMixture,
    excess: Array,
    temperature: float,
    *,
    learn_weights: bool,
    converged: bool,
) -> Mixture:
    """`excess` is each component's mean of ``f / temperature + log q`` within the bounds."""
    domain = function.domain
    inside = mass_within(q.components, domain.low, domain.high)
    masses = q.shares.log_weights + np.log(inside)
    total = np.logaddexp.reduce(masses)
    weights = np.exp(masses - total)
    elbo = total - weights @ excess + np.log(domain.scale).sum()
    return Mixture(
        weights / weights.sum() if learn_weights else np.full(weights.size, 1 / weights.size),
        domain.to_user(q.components.means),
        float(elbo),
        temperature,
        function.n_values,
        converged,
        _roots=q.components.roots * domain.scale[:, None],
        _lower=domain.lower,
        _upper=domain.upper,
    )


def laplace_excess(q: GaussianMixture, values: Array, temperature: float) -> Array:
    """What `publish` needs, if the function is quadratic about each mean and has `values` there."""
    roots = q.components.roots
    log_volumes = np.linalg.slogdet(roots).logabsdet + roots.shape[1] / 2 * math.log(2 * math.pi)
    return values / temperature + q.shares.log_weights - log_volumes
