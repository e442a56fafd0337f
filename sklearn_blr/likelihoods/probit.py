"""Two classes through the normal cdf."""

from __future__ import annotations

import math

from sklearn_blr.backend import Array, clip, namespace
from sklearn_blr.backend.special import normal_log_cdf
from sklearn_blr.likelihoods.base import Likelihood, RowLoss, RowTerms, by_nodes, one_output


class Probit(Likelihood):
    """Two classes: the second has the probability ``Phi(output)``."""


def _terms(sign: Array, f: Array) -> tuple[Array, Array, Array]:
    xp, margin = namespace(f), sign * f
    log_cdf = normal_log_cdf(margin)
    hazard = xp.exp(-margin * margin / 2 - log_cdf) / math.sqrt(2 * math.pi)
    return -log_cdf, -sign * hazard, clip(hazard * (hazard + margin), 0.0, 1.0)


class ProbitLoss(RowLoss):
    slack = 1e-4

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        return one_output(*_terms(2 * y - 1, outputs[:, 0]))

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return by_nodes(lambda f: _terms(2 * y - 1, f), mean, variance, 1.0)
