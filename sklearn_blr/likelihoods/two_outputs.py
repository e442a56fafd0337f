"""Integrals over two Gaussian outputs f0 and f1, which may be correlated.

Their `variance` is (n, 2, 2), or (n, 2) if they are independent.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.quadrature import hermite_rule
from sklearn_blr.likelihoods.integration import LEAST_RELATIVE_STD, n_nodes_for
from sklearn_blr.likelihoods.row_terms import RowTerms

_MOST_NODES = 16  # along each output. A row has the product of the two numbers.


def pair_moments(mean: Array, variance: Array) -> tuple[Array, ...]:
    """Return the mean and standard deviation of f0, the same for f1, and a slope, each (n, 1).

    The slope is the change in f0's conditional mean for one standard deviation of f1.
    """
    xp = namespace(mean)
    own = xp.linalg.diagonal(variance) if variance.ndim == 3 else variance
    first, second = (xp.sqrt(xp.maximum(own[:, k : k + 1], 0.0)) for k in range(2))
    covariance = variance[:, 0, 1:] if variance.ndim == 3 else xp.zeros_like(first)
    slope = covariance / xp.where(second > 0, second, xp.inf)
    return mean[:, :1], first, mean[:, 1:], second, xp.minimum(xp.maximum(slope, -first), first)


def draws_of_pair(z: Array, *moments: Array) -> Array:
    """Turn standard normal draws (n, 2, draws) into outputs with these `pair_moments`."""
    center, sd, second_center, second_sd, slope = moments
    first = center + np.sqrt(sd**2 - slope**2) * z[:, 0] + slope * z[:, 1]
    return np.stack([first, second_center + second_sd * z[:, 1]], axis=1)


def as_curvature(first: Array, cross: Array, second: Array, joint: bool) -> Array:
    """Arrange the entries (n,) of the curvatures as matrices or, unless `joint`, diagonals."""
    xp = namespace(first)
    if not joint:
        return xp.stack([first, second], axis=1)
    return xp.reshape(xp.stack([first, cross, cross, second], axis=1), (-1, 2, 2))


def pair_terms(
    function: Callable[[Array, Array], tuple[Array, Array, Array]],
    mean: Array,
    variance: Array,
    widths: tuple[Array, float],
    *,
    joint: bool,
) -> RowTerms:
    """Return a smooth loss's expected terms by a product of Gauss-Hermite rules.

    `function` maps f0 and f1, whose last axis is the rows', to the loss and its two slopes.
    `widths` are the distances over which it bends. The curvature comes from Stein's lemma.
    """
    xp = namespace(mean)
    center, sd, second_center, second_sd, slope = (m[:, 0] for m in pair_moments(mean, variance))
    rest = xp.sqrt(xp.maximum(sd**2 - slope**2, (LEAST_RELATIVE_STD * widths[0]) ** 2))
    second_sd = xp.maximum(second_sd, LEAST_RELATIVE_STD * widths[1])
    reach = xp.maximum(second_sd / widths[1], xp.abs(slope) / widths[0])
    (z0, w0), (z1, w1) = (
        hermite_rule(min(n_nodes_for(each), _MOST_NODES), mean)
        for each in (rest / widths[0], reach)
    )
    f1 = second_center + second_sd * z1[:, None]
    loss, by_f0, by_f1 = function(center + slope * z1[:, None] + rest * z0[:, None, None], f1)

    def average(values: Array, first: Array, second: Array) -> Array:
        return first @ (second @ values)

    # These are the derivatives of each slope in f0, and then in f1, at fixed other output.
    first = average(by_f0, w0 * z0, w1) / rest
    cross = average(by_f1, w0 * z0, w1) / rest
    second = (average(by_f1, w0, w1 * z1) - slope * cross) / second_sd
    gradient = xp.stack([average(by_f0, w0, w1), average(by_f1, w0, w1)], axis=1)
    return RowTerms(average(loss, w0, w1), gradient, as_curvature(first, cross, second, joint))
