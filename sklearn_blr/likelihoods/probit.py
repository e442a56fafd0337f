"""The probit likelihood for two classes, whose inverse link is the normal cdf Phi."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import erfcx

from sklearn_blr.backend import Array, clip, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import gauss_hermite
from sklearn_blr.data import Rows
from sklearn_blr.likelihoods.base import QUADRATURE_SLACK, ObservationModel
from sklearn_blr.likelihoods.probabilities import (
    N_BINARY_NODES,
    BinaryNormal,
    Probabilities,
    class_entropy,
)
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.traits import Traits

_TRAITS = Traits("probit", "probit", support="classes", convex=True)
# Gauss-Legendre nodes and weights for `ProbitNormal.std`. Its integrand is smooth at any variance,
# so one fixed rule serves all rows.
_LEGENDRE = np.polynomial.legendre.leggauss(48)
# The normal density underflows beyond about this many standard deviations.
_LARGEST_SCORE = 37.0


def _tail_remainder(t: Array) -> Array:
    """Return ``log(Phi(-a) / t) + a^2 / 2`` at ``t = 3 / (3 + a)``, which is smooth on [0, 1]."""
    return np.log(erfcx((3 / t - 3) / math.sqrt(2)) / (2 * t))


# A polynomial that matches it to float32's precision, with the highest power first.
_TAIL_COEFFICIENTS = (
    np.polynomial.Chebyshev.interpolate(_tail_remainder, 9, domain=(0, 1))
    .convert(kind=np.polynomial.Polynomial)
    .coef[::-1]
    .tolist()
)


def _scaled_tail(sizes: Array) -> Array:
    """Return ``Phi(-sizes) * exp(sizes^2 / 2)`` in float32, several times as fast as SciPy does."""
    t = 3 / (3 + sizes)
    remainder = np.zeros_like(t)
    for coefficient in _TAIL_COEFFICIENTS:
        remainder *= t
        remainder += coefficient
    return t * np.exp(remainder)


def _bell(sizes: Array) -> Array:
    """Return ``exp(-sizes^2 / 2)``, kept above the subnormal numbers, which are slow."""
    return np.exp(np.maximum(-0.5 * sizes * sizes, -60.0))


@dataclass(frozen=True)
class ProbitModel(ObservationModel):
    """The second class has the probability Phi(f)."""

    slack: ClassVar[float] = QUADRATURE_SLACK

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def pointwise(self, y: Array, f: Array) -> tuple[Array, Array, Array]:
        xp = namespace(f)
        sign = 2 * y - 1
        margin = sign * f
        log_cdf = sf.normal_log_cdf(margin)
        hazard = xp.exp(-margin * margin / 2 - log_cdf) / math.sqrt(2 * math.pi)
        return -log_cdf, -sign * hazard, clip(hazard * (hazard + margin), 0.0, 1.0)

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        margins = (2 * y - 1) * outputs[0]
        if margins.dtype != np.float32:
            return -sf.normal_log_cdf(margins)
        tails, wrong = _scaled_tail(np.abs(margins)), np.minimum(margins, 0.0)
        scaled_cdf = np.where(margins < 0, tails, 1 - tails * _bell(margins))
        return 0.5 * wrong * wrong - np.log(scaled_cdf)

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        if outputs.dtype != np.float32:
            return self.pointwise(y, outputs)[1]
        margins = (2 * y - 1) * outputs
        tails, bell = _scaled_tail(np.abs(margins)), _bell(np.maximum(margins, 0.0))
        scaled_cdf = np.where(margins < 0, tails, 1 - tails * bell)
        return (1 - 2 * y) / math.sqrt(2 * math.pi) * bell / scaled_cdf

    def baseline_misfit(self, rows: Rows, output: float) -> float:
        return self.log_misfit(class_entropy(rows))

    def probabilities(self, mean: Array, variance: Array) -> Probabilities:
        return ProbitNormal(mean, variance)

    def to_logits(self, outputs: Array) -> Array:
        return sf.normal_log_cdf(outputs) - sf.normal_log_cdf(-outputs)


@dataclass(frozen=True)
class ProbitNormal(BinaryNormal):
    """The probabilities of two classes, where the second has Phi(f) for a Gaussian output f."""

    def _scores(self) -> Array:
        """Return the values (n, 2) whose normal cdfs are the mean probabilities of the classes."""
        xp = namespace(self.logit)
        score = self.logit / xp.sqrt(1 + self.variance)
        return xp.concat([-score, score], axis=1)

    def mean(self) -> Array:
        return sf.normal_cdf(self._scores())

    def log_mean(self) -> Array:
        return sf.normal_log_cdf(self._scores())

    def std(self) -> Array:
        """Return the standard deviation of each class's probability, of shape (n, 2).

        E[Phi(f)^2] is a bivariate normal cdf, and E[Phi(f)]^2 is the same cdf at correlation 0.
        Their difference is the integral of ``exp(-score^2 / (1 + sin(angle))) / (2 pi)`` up to the
        arcsine of the correlation. In this form no terms cancel.
        """
        xp = namespace(self.logit)
        square = self._scores()[:, :1] ** 2
        nodes, weights = (like(part / 2, square) for part in _LEGENDRE)
        end = xp.atan2(self.variance, xp.sqrt(1 + 2 * self.variance))
        logs = xp.log(weights) - square / (1 + xp.sin(end * (nodes + 0.5)))
        std = xp.sqrt(end / (2 * math.pi)) * xp.exp(sf.log_sum_exp(logs, axis=1) / 2)
        return xp.concat([std, std], axis=1)

    @staticmethod
    def inverse_link(outputs: Array) -> Array:
        return sf.normal_cdf(outputs)

    def expected_entropy(self) -> Array:
        """Return the expected entropy of each row's class, of shape (n,).

        The entropy is a normal density times a slowly varying function. That density and the
        density of f multiply to one Gaussian, over which quadrature integrates the function.
        """
        xp = namespace(self.logit)
        mean = self.logit[:, 0]
        total = 1 + self.variance[:, 0]

        def entropy_over_density(f: Array) -> tuple[Array]:
            size = xp.minimum(xp.abs(f), _LARGEST_SCORE)
            tail = sf.normal_cdf(-size)
            entropy = -tail * xp.log(tail) - (1 - tail) * xp.log1p(-tail)
            return (entropy / sf.normal_pdf(size),)

        (factor,) = gauss_hermite(
            entropy_over_density, mean / total, self.variance[:, 0] / total, N_BINARY_NODES
        )
        return factor * sf.normal_pdf(mean / xp.sqrt(total)) / xp.sqrt(total)


class Probit(Likelihood):
    """Two classes: the second has the probability ``Phi(output)``."""

    _model = ProbitModel
