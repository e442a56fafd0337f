"""Normal noise, of one size or of a size that the model predicts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.likelihoods.base import Likelihood, RowLoss, RowTerms

# Added to every squared residual, in units of y's variance, so that an exact fit stays finite.
_LEAST_SQUARE = 1e-12


class Gaussian(Likelihood):
    """Normal noise around the model's output.

    Parameters
    ----------
    scale : float, default=None
        The noise's standard deviation, in the units of y. `None` learns it.
    """

    def __init__(self, scale: float | None = None) -> None:
        self.scale = scale


class Heteroscedastic(Likelihood):
    """Normal noise whose size depends on X: a second output is its log standard deviation."""


class SquaredLoss(RowLoss):
    """``(y - f)**2 / 2``. The objective multiplies it by the noise's precision."""

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        error = outputs - y[:, None]
        return RowTerms(0.5 * error[:, 0] ** 2, error, namespace(error).ones_like(error))

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        terms = self.derivatives(y, mean)
        return terms._replace(loss=terms.loss + 0.5 * variance[:, 0])


@dataclass(frozen=True)
class HeteroscedasticLoss(RowLoss):
    """The outputs are the mean and the log standard deviation. If `joint`, q correlates them."""

    joint: bool
    least_noise: float = 0.0  # an sd that is added to every residual's, in scaled units
    is_density: ClassVar[bool] = True
    curvature_slopes: ClassVar = ((0.0, -2.0), (0.0, 0.0))

    @property
    def n_outputs(self) -> int:
        return 2

    @property
    def width(self) -> float:
        return 0.0

    def _terms(self, log_std: Array, precision: Array, error: Array, square: Array) -> RowTerms:
        xp, misfit = (
            namespace(error),
            precision * (square + max(self.least_noise**2, _LEAST_SQUARE)),
        )
        loss = log_std + (misfit + math.log(2 * math.pi)) / 2
        gradient = xp.stack([precision * error, 1 - misfit], axis=1)
        return RowTerms(loss, gradient, xp.stack([precision, 2 * misfit], axis=1))

    def _with_cross_term(self, terms: RowTerms, cross: Array) -> RowTerms:
        if not self.joint:
            return terms
        xp, (first, second) = namespace(cross), namespace(cross).unstack(terms.curvature, axis=1)
        curvature = xp.reshape(xp.stack([first, cross, cross, second], axis=1), (-1, 2, 2))
        return terms._replace(curvature=curvature)

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        xp, error, log_std = namespace(outputs), outputs[:, 0] - y, outputs[:, 1]
        precision = xp.exp(-2 * log_std)
        terms = self._terms(log_std, precision, error, error**2)
        information = xp.stack([precision, xp.full_like(precision, 2.0)], axis=1)
        return self._with_cross_term(terms._replace(curvature=information), xp.zeros_like(error))

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        xp, variance = namespace(mean), as_float(variance)
        own = xp.linalg.diagonal(variance) if self.joint else variance
        precision = xp.exp(2 * (own[:, 1] - mean[:, 1]))
        # Weighting by the precision tilts the mean by its covariance with the log of that.
        error = mean[:, 0] - y - (2 * variance[:, 0, 1] if self.joint else 0.0)
        terms = self._terms(mean[:, 1], precision, error, error**2 + own[:, 0])
        return self._with_cross_term(terms, -2 * precision * error)
