"""Integrals over a Gaussian output that several likelihoods share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from sklearn_blr.backend import Array, as_float, device_of, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import hermite_rule
from sklearn_blr.backend.special import normal_cdf, normal_pdf

# Up to each variance, in units of the loss's squared width, this many nodes leave an error that is
# far below a fit's tolerance.
_NODES_UP_TO_VARIANCE = ((1e-10, 2), (1e-3, 4), (0.03, 8), (0.3, 16), (math.inf, 40))
# The trapezoid rule takes at most this many nodes for a row, and works on this many at a time.
_MAX_NODES, _CHUNK = 4096, 16
# Integrals stop where the log of the integrand has fallen by this much, to 2e-9 of its peak.
DEPTH = 20.0

# From nodes to their log weights, and to the residual and log variance of a normal at each.
Normals = Callable[[Array], tuple[Array, Array, Array]]


def by_nodes(
    function: Callable[[Array], Sequence[Array]], mean: Array, variance: Array, width: float
) -> tuple[Array, Array, Array]:
    """The expected terms of a smooth loss. `function` gives it and its slope at ``(nodes, n)``.

    The curvature is the exact derivative of the sum over nodes, so that steps descend that sum.
    """
    xp = namespace(mean)
    std = xp.sqrt(xp.maximum(as_float(variance[:, 0]), (1e-6 * width) ** 2))
    # A device takes the most nodes sooner than it is asked how many it needs.
    widest = (float(xp.max(std)) / width) ** 2 if device_of(std).is_host else math.inf
    n_nodes = next((count for limit, count in _NODES_UP_TO_VARIANCE if widest <= limit), 2)
    nodes, weights = hermite_rule(n_nodes, mean)
    loss, slope, *_ = function(mean[:, 0] + nodes[:, None] * std)
    return weights @ loss, weights @ slope, (weights * nodes) @ slope / std


def expected_ramp(mean: Array, std: Array | float) -> tuple[Array, Array, Array]:
    """E[max(u, 0)] for a normal u, and its two derivatives in the mean."""
    z = mean / std
    cdf, density = normal_cdf(z), normal_pdf(z)
    return mean * cdf + std * density, cdf, density / std


def output_std(variance: Array) -> Array:
    xp = namespace(variance)
    return xp.sqrt(xp.maximum(as_float(variance[:, 0]), 1e-28))


def normal_mixture(
    normals: Normals, start: Array, stop: Array, step: Array, *, density: bool
) -> Array:
    """The log density or the cdf of a continuous mixture of normals, by the trapezoid rule.

    It may have two modes, as either the noise or f can explain an outlier, so the nodes span both.
    Each row has as many as it needs.
    """
    xp = namespace(start)
    step = xp.maximum(step, (stop - start) / _MAX_NODES)
    counts = (stop - start) / step
    counts = xp.where(xp.isfinite(counts), counts, 0.0)
    total = xp.full_like(counts, -math.inf if density else 0.0)
    rest = total
    for first in range(0, int(xp.max(counts)) + 1 if counts.shape[0] else 0, _CHUNK):
        index = like(np.arange(first, first + _CHUNK), start)
        log_weight, residual, log_variance = normals(start + step * index)
        log_weight = xp.where(index <= counts, log_weight, -math.inf)
        z = residual * xp.exp(xp.minimum(-log_variance / 2, 700.0))
        if density:
            terms = xp.maximum(log_weight - (z**2 + log_variance) / 2, -1e308)
            total = xp.logaddexp(total, sf.log_sum_exp(terms, axis=1))
        else:
            weight, mass = xp.exp(log_weight), sf.normal_cdf(z)
            total = total + xp.sum(weight * mass, axis=1, keepdims=True)
            rest = rest + xp.sum(weight * (1 - mass), axis=1, keepdims=True)
    return total + xp.log(step / math.sqrt(2 * math.pi)) if density else total / (total + rest)


def add_deviations(first: Array, second: Array) -> Array:
    """Roughly a sum's quantile from those of its terms, each counted from the median."""
    xp = namespace(first)
    return xp.sign(first + second) * xp.hypot(first, second)
