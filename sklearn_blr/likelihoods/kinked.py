"""Losses with a kink, which are no likelihoods. Their expectations are smooth, in closed form."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar, Self

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.backend.special import normal_cdf, normal_pdf
from sklearn_blr.likelihoods.base import (
    Likelihood,
    RowLoss,
    RowTerms,
    one_output,
    robust_spread,
    target_quantile,
    weighted_quantiles,
)
from sklearn_blr.likelihoods.learning import LearningLoss, Range, RowFits
from sklearn_blr.sources import Source

# The delta method rounds a kink off over this share of the residuals' spread, or of the margin.
_ROUNDING = 0.15


class Quantile(Likelihood):
    """The pinball loss: the model's output is a quantile of y. It gives no distribution of y.

    Parameters
    ----------
    quantile : float, default=0.5
        Between 0 and 1.
    """

    def __init__(self, quantile: float = 0.5) -> None:
        self.quantile = quantile


class Hinge(Likelihood):
    """The loss of a support vector machine, for two classes. It gives no probabilities."""


def _ramp(mean: Array, std: Array | float) -> tuple[Array, Array, Array]:
    """E[max(u, 0)] for a normal u, and its two derivatives in the mean."""
    z = mean / std
    cdf, density = normal_cdf(z), normal_pdf(z)
    return mean * cdf + std * density, cdf, density / std


def _std(variance: Array) -> Array:
    xp = namespace(variance)
    return xp.sqrt(xp.maximum(as_float(variance[:, 0]), 1e-28))


@dataclass(frozen=True)
class PinballLoss(LearningLoss):
    """Scaled so that, for normal residuals with the sd `spread`, the posterior is calibrated."""

    quantile: float = 0.5
    spread: float = 1.0
    is_density: ClassVar[bool] = False

    @property
    def ranges(self) -> dict[str, Range]:
        return {"spread": Range(max(self.least_noise, 1e-8) * self.unit, 1e8 * self.unit, 0.5)}

    @property
    def width(self) -> float:
        return 0.0

    @property
    def _density(self) -> float:
        """Of such residuals at their quantile."""
        return NormalDist().pdf(NormalDist().inv_cdf(self.quantile)) * self.unit / self.spread

    @property
    def information(self) -> float:
        """Both the mean curvature and the variance of the gradient."""
        return self._density**2 / (self.quantile * (1 - self.quantile))

    def _terms(self, error: Array, std: Array | float) -> RowTerms:
        (ramp, below, density), factor = _ramp(error, std), self.information / self._density
        loss, slope = ramp - self.quantile * error, below - self.quantile
        return one_output(factor * loss, factor * slope, factor * density)

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        terms = self._terms(outputs[:, 0] - y, _ROUNDING * self.spread / self.unit)
        return terms._replace(curvature=namespace(outputs).full_like(outputs, self.information))

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return self._terms(mean[:, 0] - y, _std(variance))

    def first_output(self, rows: Source) -> float:
        return target_quantile(rows, self.quantile)

    def relearnt(self, fits: RowFits) -> tuple[Self, float]:
        return self._rescaled(self.unit * max(residual_spread(fits), self.least_noise), fits)


def residual_spread(fits: RowFits) -> float:
    """Robust to outliers. It counts the outputs' own spread, or an overfit would shrink it."""
    own = weighted_quantiles(*fits.distribution(lambda fit: fit.variance[:, 0]), [0.5])[0]
    spread = robust_spread(*fits.distribution(lambda fit: fit.y - fit.mean[:, 0]))
    return math.sqrt(spread**2 + own)


class HingeLoss(RowLoss):
    @property
    def width(self) -> float:
        return 0.0

    def _terms(self, y: Array, mean: Array, std: Array | float) -> RowTerms:
        sign = 2 * y - 1
        loss, slope, curvature = _ramp(1 - sign * mean[:, 0], std)
        return one_output(loss, -sign * slope, curvature)

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        typical = self._terms(y, outputs, 1.0).curvature
        return self._terms(y, outputs, 2 * _ROUNDING)._replace(curvature=typical)

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return self._terms(y, mean, _std(variance))
