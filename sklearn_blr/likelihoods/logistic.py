"""Two classes through the logistic function."""

from __future__ import annotations

from sklearn_blr.backend import Array, as_float, namespace, place_of
from sklearn_blr.expectations import gauss_hermite, logistic_normal
from sklearn_blr.likelihoods.base import Likelihood, RowLoss, RowTerms, one_output

# Up to these variances, so many Gauss-Hermite nodes are about as accurate as the closed form
# (1e-7) and several times cheaper on a CPU.
_NODES_UP_TO_VARIANCE = ((0.02, 3), (0.15, 5), (0.5, 9))
_MANY_ROWS = 1000


class Logistic(Likelihood):
    """The logistic function for two classes, and softmax for three or more."""


def softplus_terms(f: Array) -> tuple[Array, Array, Array]:
    """softplus(f) and its first two derivatives, each accurate in the tails."""
    xp = namespace(f)
    softplus = xp.log1p(xp.exp(-xp.abs(f)))
    softplus += xp.maximum(f, 0.0)
    sigmoid = xp.exp(f - softplus)
    return softplus, sigmoid, sigmoid * xp.exp(-softplus)


def _expected_softplus_terms(mean: Array, variance: Array) -> tuple[Array, ...]:
    if place_of(mean).is_host and mean.size >= _MANY_ROWS:
        for limit, n_nodes in _NODES_UP_TO_VARIANCE:
            (wide,) = (variance > limit).nonzero()
            if 8 * wide.size <= variance.size:
                terms = gauss_hermite(softplus_terms, mean, variance, n_nodes)
                if wide.size:
                    exact = logistic_normal(mean[wide], variance[wide])
                    for term, replacement in zip(terms, exact, strict=True):
                        term[wide] = replacement
                return terms
    return logistic_normal(mean, variance)


class LogisticLoss(RowLoss):
    """``softplus(-f)`` where y is 1, and ``softplus(f)`` where it is 0."""

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        sign = 1 - 2 * y
        loss, slope, curvature = softplus_terms(sign * outputs[:, 0])
        return one_output(loss, sign * slope, curvature)

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        sign = 1 - 2 * y
        variance = as_float(variance[:, 0])
        loss, slope, curvature = _expected_softplus_terms(sign * mean[:, 0], variance)
        return one_output(loss, sign * slope, curvature)
