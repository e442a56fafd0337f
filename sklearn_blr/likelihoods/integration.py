"""Integrals over a Gaussian output that several likelihoods share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from sklearn_blr.backend import Array, as_float, device_of, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import hermite_rule
from sklearn_blr.backend.special import normal_cdf, normal_pdf

# Pairs of a variance, in units of the loss's squared `width`, and a number of Gauss-Hermite nodes.
# Up to that variance, so many nodes leave an error far below a fit's tolerance.
_NODES_UP_TO_VARIANCE = ((1e-10, 2), (1e-3, 4), (0.03, 8), (0.3, 16), (math.inf, 40))
# The smallest standard deviation for quadrature, in widths. The curvature is a difference of
# slopes, which would be lost in rounding if the nodes were closer.
LEAST_RELATIVE_STD = 1e-6
# The smallest variance of an output in the closed forms, which divide by its square root.
_LEAST_VARIANCE = 1e-28
# The most nodes that the trapezoid rule gives one row, which bounds the cost of an extreme outlier.
_MAX_NODES = 4096
# The trapezoid rule evaluates this many nodes of every row at a time, which bounds its memory.
_NODES_PER_CHUNK = 16
# Integrals stop where the log of the integrand has fallen by this much, to 2e-9 of its peak.
LOG_CUTOFF = 20.0
# Arguments of exp are capped at this, because float64 overflows just above 709.
MAX_EXPONENT = 700.0

# A function of the nodes of a mixture of normals. It returns each node's log weight, and the
# residual and the log variance of the normal at that node.
Normals = Callable[[Array], tuple[Array, Array, Array]]


def n_nodes_for(stds: Array) -> int:
    """Return how many Gauss-Hermite nodes suit outputs with these `stds`, in widths of the loss."""
    # On a GPU, using the most nodes is quicker than waiting to read the largest variance.
    largest = float(namespace(stds).max(stds)) if device_of(stds).is_host else math.inf
    return next((count for limit, count in _NODES_UP_TO_VARIANCE if largest * largest <= limit), 2)


def quadrature_terms(
    function: Callable[[Array], Sequence[Array]], mean: Array, variance: Array, width: float
) -> tuple[Array, Array, Array]:
    """Return a smooth loss's expected value, gradient and curvature by Gauss-Hermite quadrature.

    `function` maps outputs (nodes, n) to the loss and its derivative. `mean` and `variance` have
    the shape (n, 1), and each result (n,). The curvature comes from the exact derivative of the sum
    over nodes, so that the steps of a fit descend that same sum.
    """
    xp = namespace(mean)
    std = xp.sqrt(xp.maximum(as_float(variance[:, 0]), (LEAST_RELATIVE_STD * width) ** 2))
    nodes, weights = hermite_rule(n_nodes_for(std / width), mean)
    loss, slope, *_ = function(mean[:, 0] + nodes[:, None] * std)
    return weights @ loss, weights @ slope, (weights * nodes) @ slope / std


def expected_ramp(mean: Array, std: Array | float) -> tuple[Array, Array, Array]:
    """Return E[max(u, 0)] for a normal u, and its first two derivatives in u's mean."""
    z = mean / std
    cdf, density = normal_cdf(z), normal_pdf(z)
    return mean * cdf + std * density, cdf, density / std


def output_std(variance: Array) -> Array:
    """Return a positive standard deviation (n,) in float64, from variances (n, 1)."""
    xp = namespace(variance)
    return xp.sqrt(xp.maximum(as_float(variance[:, 0]), _LEAST_VARIANCE))


def normal_mixture(
    normals: Normals, start: Array, stop: Array, step: Array, *, density: bool
) -> Array:
    """Return the log density or the cdf of a continuous mixture of normals, of shape (n, 1).

    The trapezoid rule runs from `start` to `stop` by `step`, each of shape (n, 1), so every row has
    its own nodes. The range must cover both modes that the integrand can have, because either the
    noise or the output can explain an outlier.
    """
    xp = namespace(start)
    step = xp.maximum(step, (stop - start) / _MAX_NODES)
    counts = (stop - start) / step
    counts = xp.where(xp.isfinite(counts), counts, 0.0)
    total = xp.full_like(counts, -math.inf if density else 0.0)
    upper_mass = total  # The mass above y, by which the cdf is normalised.
    for first in range(0, int(xp.max(counts)) + 1 if counts.shape[0] else 0, _NODES_PER_CHUNK):
        index = like(np.arange(first, first + _NODES_PER_CHUNK), start)
        log_weight, residual, log_variance = normals(start + step * index)
        log_weight = xp.where(index <= counts, log_weight, -math.inf)
        z = residual * xp.exp(xp.minimum(-log_variance / 2, MAX_EXPONENT))
        if density:
            terms = xp.maximum(log_weight - (z**2 + log_variance) / 2, -1e308)
            total = xp.logaddexp(total, sf.log_sum_exp(terms, axis=1))
        else:
            weight, mass = xp.exp(log_weight), sf.normal_cdf(z)
            total = total + xp.sum(weight * mass, axis=1, keepdims=True)
            upper_mass = upper_mass + xp.sum(weight * (1 - mass), axis=1, keepdims=True)
    return (
        total + xp.log(step / math.sqrt(2 * math.pi)) if density else total / (total + upper_mass)
    )


def add_deviations(first: Array, second: Array) -> Array:
    """Approximate a quantile of a sum from the same quantile of its two independent terms.

    All three are measured from their medians. The result is exact for normal terms.
    """
    xp = namespace(first)
    return xp.sign(first + second) * xp.hypot(first, second)
