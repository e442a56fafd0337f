"""Expectations under a Gaussian, by fixed weighted points. They make a fit deterministic."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend.special import normal_cdf, normal_pdf

# Widened points keep about this share of their effective number.
_EFFECTIVE_SHARE = 0.55


@cache
def _hermite_rule(n_nodes: int) -> tuple[Array, Array]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(n_nodes)
    return nodes, weights / weights.sum()


def hermite_rule(n_nodes: int, reference: Array) -> tuple[Array, Array]:
    """Nodes and weights for a standard normal, with the dtype and device of `reference`."""
    nodes, weights = _hermite_rule(n_nodes)
    return like(nodes, reference), like(weights, reference)


def gauss_hermite(
    function: Callable[[Array], tuple[Array, ...]], mean: Array, variance: Array, n_nodes: int
) -> tuple[Array, ...]:
    """E[function(f)] for f ~ N(mean, variance), row by row. `function` sees ``(nodes, rows)``."""
    nodes, weights = hermite_rule(n_nodes, mean)
    values = function(mean + nodes[:, None] * namespace(mean).sqrt(variance))
    return tuple(weights @ value for value in values)


@lru_cache(maxsize=16)
def normal_points(n_dimensions: int, n_points: int, *, widen: bool = True) -> tuple[Array, Array]:
    """Points ``(n_points, n_dimensions)`` and weights that stand in for a standard normal.

    They are antithetic Sobol points, whitened so that the first three moments are exact. The
    expected loss of a confident row lies in the tails, and a fit would exploit the gaps that plain
    points leave there, so `widen` draws them from a wider normal and weights them back.
    """
    half = ndtri(_sobol(n_dimensions, n_points // 2))
    inflation = _EFFECTIVE_SHARE ** (-2 / n_dimensions) if widen else 1.0
    variance = inflation + math.sqrt(inflation**2 - inflation)
    half *= math.sqrt(variance)
    log_weights = -0.5 * (1 - 1 / variance) * np.sum(half**2, axis=1)
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    root = np.sqrt(weights)[:, None]
    left, _, right = np.linalg.svd(root * half, full_matrices=False)
    half = left @ right / root
    half /= np.sqrt(weights @ half**2)  # With too few points to whiten, keep unit variances.
    return np.concatenate([half, -half]), np.concatenate([weights, weights]) / 2


def _sobol(n_dimensions: int, n_points: int) -> Array:
    """Sobol points in the open unit cube, the same with every version of SciPy and NumPy."""
    bits = 30
    sequence = qmc.Sobol(n_dimensions, scramble=False, bits=bits).random(n_points)
    # A digital shift, from the generator whose stream NumPy guarantees.
    shift = np.random.RandomState(0).randint(2**bits, size=n_dimensions)
    cells = (sequence * 2**bits).astype(np.int64) ^ shift
    return (np.floor(cells * (n_points / 2**bits)) + 0.5) / n_points


def logistic_normal(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    """E[softplus(f)], E[sigmoid(f)] and E[sigmoid'(f)], within 1e-7 at any variance."""
    shares, spread = logistic_mixture(variance)
    z = mean / spread
    density = normal_pdf(z)
    probability = shares @ normal_cdf(z)
    softplus = mean * probability + shares @ (density * spread)
    return softplus, probability, shares @ (density / spread)


# The logistic distribution as a mixture of normals (Monahan and Stefanski, 1992): shares and
# variances, fitted by least squares to its cdf, which they match within 3e-8.
_LOGISTIC_MIXTURE = np.array(
    [
        (0.00042662417925531097, 20.214944713797863),
        (0.011954223233021808, 12.398723599509344),
        (0.07792117278995736, 7.713242500389614),
        (0.21653132826224994, 4.750765939190372),
        (0.32467264699970255, 2.8877474463975528),
        (0.26517037918729025, 1.7411273369635636),
        (0.09498932944146897, 1.0420469283228806),
        (0.008334295907053667, 0.6072393656863055),
    ]
)


def logistic_mixture(variance: Array) -> tuple[Array, Array]:
    """Shares, and sds ``(terms, rows)``, of logistic noise plus N(0, variance), widest first."""
    mixture = like(_LOGISTIC_MIXTURE, variance)
    return mixture[:, 0], namespace(variance).sqrt(mixture[:, 1:] + variance)
