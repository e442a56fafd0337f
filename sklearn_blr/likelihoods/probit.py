"""Two classes through the normal cdf."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sklearn_blr.backend import Array, clip, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import gauss_hermite
from sklearn_blr.data import Rows
from sklearn_blr.likelihoods.base import QUADRATURE_SLACK, Likelihood, ObservationModel
from sklearn_blr.likelihoods.probabilities import (
    N_BINARY_NODES,
    BinaryNormal,
    Probabilities,
    class_entropy,
)
from sklearn_blr.likelihoods.traits import Traits

_TRAITS = Traits("probit", "probit", convex=True)
# The rule for the integral in `ProbitNormal.std`, whose integrand is smooth at any variance.
_LEGENDRE = np.polynomial.legendre.leggauss(48)


@dataclass(frozen=True)
class ProbitModel(ObservationModel):
    """The second class has the probability Phi(f)."""

    slack: ClassVar[float] = QUADRATURE_SLACK

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def pointwise(self, y: Array, f: Array) -> tuple[Array, Array, Array]:
        xp, sign = namespace(f), 2 * y - 1
        margin = sign * f
        log_cdf = sf.normal_log_cdf(margin)
        hazard = xp.exp(-margin * margin / 2 - log_cdf) / math.sqrt(2 * math.pi)
        return -log_cdf, -sign * hazard, clip(hazard * (hazard + margin), 0.0, 1.0)

    def baseline_misfit(self, rows: Rows, output: float) -> float:
        return self.log_misfit(class_entropy(rows))

    def probabilities(self, mean: Array, variance: Array) -> Probabilities:
        return ProbitNormal(mean, variance)

    def to_logits(self, outputs: Array) -> Array:
        return sf.normal_log_cdf(outputs) - sf.normal_log_cdf(-outputs)


@dataclass(frozen=True)
class ProbitNormal(BinaryNormal):
    """Two classes. The second has probability Phi(f); f has this mean and variance, ``(n, 1)``."""

    def _scores(self) -> Array:
        xp = namespace(self.logit)
        score = self.logit / xp.sqrt(1 + self.variance)
        return xp.concat([-score, score], axis=1)

    def mean(self) -> Array:
        return sf.normal_cdf(self._scores())

    def log_mean(self) -> Array:
        return sf.normal_log_cdf(self._scores())

    def std(self) -> Array:
        """E[Phi(f)^2] is a bivariate normal cdf, and the variance is its rise with the correlation.

        That is the integral of exp(-score^2 / (1 + sin(angle))) / (2 pi), where nothing cancels.
        """
        xp, square = namespace(self.logit), self._scores()[:, :1] ** 2
        nodes, weights = (like(part / 2, square) for part in _LEGENDRE)
        end = xp.atan2(self.variance, xp.sqrt(1 + 2 * self.variance))
        logs = xp.log(weights) - square / (1 + xp.sin(end * (nodes + 0.5)))
        std = xp.sqrt(end / (2 * math.pi)) * xp.exp(sf.log_sum_exp(logs, axis=1) / 2)
        return xp.concat([std, std], axis=1)

    @staticmethod
    def inverse_link(outputs: Array) -> Array:
        return sf.normal_cdf(outputs)

    def expected_entropy(self) -> Array:
        """The entropy is a normal density times a slow function; nodes follow the product."""
        xp, mean, total = namespace(self.logit), self.logit[:, 0], 1 + self.variance[:, 0]

        def slow(f: Array) -> tuple[Array]:
            size = xp.minimum(xp.abs(f), 37.0)  # The density underflows past this.
            tail = sf.normal_cdf(-size)
            entropy = -tail * xp.log(tail) - (1 - tail) * xp.log1p(-tail)
            return (entropy / sf.normal_pdf(size),)

        (factor,) = gauss_hermite(slow, mean / total, self.variance[:, 0] / total, N_BINARY_NODES)
        return factor * sf.normal_pdf(mean / xp.sqrt(total)) / xp.sqrt(total)


class Probit(Likelihood):
    """Two classes: the second has the probability ``Phi(output)``."""

    _model = ProbitModel
