"""Expectations under a Gaussian, by quadrature. Fixed points make a fit deterministic."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from sklearn_blr.backend import Array, constant, namespace
from sklearn_blr.backend.fusion import fused
from sklearn_blr.backend.special import normal_cdf, normal_pdf

# The effective sample size of importance-weighted points, as a fraction of their number. A smaller
# fraction reaches further into the tails, and leaves fewer points for the centre.
_EFFECTIVE_SHARE = 0.55


@cache
def _hermite_rule(n_nodes: int) -> tuple[Array, Array]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(n_nodes)
    return nodes, weights / weights.sum()


def hermite_rule(n_nodes: int, reference: Array) -> tuple[Array, Array]:
    """Return Gauss-Hermite nodes and weights for a standard normal, as arrays like `reference`."""
    nodes, weights = _hermite_rule(n_nodes)
    return constant(nodes, reference), constant(weights, reference)


def gauss_hermite(
    function: Callable[[Array], tuple[Array, ...]], mean: Array, variance: Array, n_nodes: int
) -> tuple[Array, ...]:
    """Return E[function(f)] for f ~ N(mean, variance), by Gauss-Hermite quadrature.

    `mean` and `variance` have shape (n,). `function` takes an array (n_nodes, n) and returns a
    tuple of such arrays. Each expectation has shape (n,).
    """
    nodes, weights = hermite_rule(n_nodes, mean)
    values = function(mean + nodes[:, None] * namespace(mean).sqrt(variance))
    return tuple(weights @ value for value in values)


@lru_cache(maxsize=16)
def normal_points(
    n_dimensions: int, n_points: int, *, cover_tails: bool = True
) -> tuple[Array, Array]:
    """Return quasi-Monte Carlo points (n_points, n_dimensions) and weights for a standard normal.

    The points are antithetic Sobol points, whitened so that the first three moments are exact.

    With `cover_tails`, the points come from a normal with a larger variance and have importance
    weights. Otherwise the weights are equal. The expected loss of a confidently classified row
    comes from the tails, and a fit would exploit the gaps that unweighted points leave there.
    """
    half = ndtri(_sobol(n_dimensions, n_points // 2))
    # For a proposal with variance v in d dimensions, the effective fraction of the points is
    # (v**2 / (2 v - 1)) ** (-d / 2). The next two lines solve that for v.
    inflation = _EFFECTIVE_SHARE ** (-2 / n_dimensions) if cover_tails else 1.0
    variance = inflation + math.sqrt(inflation**2 - inflation)
    half *= math.sqrt(variance)
    log_weights = -0.5 * (1 - 1 / variance) * np.sum(half**2, axis=1)
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    # Whiten the points, so that their weighted covariance is the identity.
    root = np.sqrt(weights)[:, None]
    left, _, right = np.linalg.svd(root * half, full_matrices=False)
    half = left @ right / root
    half /= np.sqrt(weights @ half**2)  # With too few points to whiten, keep unit variances.
    return np.concatenate([half, -half]), np.concatenate([weights, weights]) / 2


def _sobol(n_dimensions: int, n_points: int) -> Array:
    """Return Sobol points in the open unit cube, the same in every version of SciPy and NumPy."""
    bits = 30
    sequence = qmc.Sobol(n_dimensions, scramble=False, bits=bits).random(n_points)
    # Randomise by a digital shift. NumPy guarantees that the stream of RandomState never changes.
    shift = np.random.RandomState(0).randint(2**bits, size=n_dimensions)
    cells = (sequence * 2**bits).astype(np.int64) ^ shift
    return (np.floor(cells * (n_points / 2**bits)) + 0.5) / n_points


def logistic_normal(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    """Return E[softplus(f)], E[sigmoid(f)] and E[sigmoid'(f)] for f ~ N(mean, variance).

    The sigmoid is replaced by a mixture of normal cdfs, whose expectations have closed forms. The
    results have shape (n,), and are accurate to 1e-7 at any variance.
    """
    mixture = constant(_LOGISTIC_MIXTURE, variance)
    terms = _normal_terms(mean, variance, mixture[:, 1:])
    probability, excess, slope = (mixture[:, 0] @ term for term in terms)
    return mean * probability + excess, probability, slope


@fused
def _normal_terms(mean: Array, variance: Array, added: Array) -> tuple[Array, Array, Array]:
    """Return a normal's chance of being positive, and its score's density times and over its sd."""
    std = namespace(mean).sqrt(added + variance)
    z = mean / std
    density = normal_pdf(z)
    return normal_cdf(z), density * std, density / std


# The logistic distribution as a scale mixture of normals (Monahan and Stefanski, 1992). Each row is
# a weight and a variance. They were fitted by least squares to the logistic cdf, which they match
# within 3e-8.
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
    """Return the mixture of normals that approximates logistic noise plus N(0, variance).

    The result is the weights (terms,) and the standard deviations (terms, n), largest first.
    """
    mixture = constant(_LOGISTIC_MIXTURE, variance)
    return mixture[:, 0], namespace(variance).sqrt(mixture[:, 1:] + variance)
