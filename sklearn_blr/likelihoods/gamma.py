"""Positive amounts whose standard deviation is proportional to their mean."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.likelihoods.base import Likelihood, ObservationModel, RowTerms, one_output
from sklearn_blr.likelihoods.log_ratio import LogRatio, rough_log_amounts
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter
from sklearn_blr.priors.hyperpriors import HalfCauchy

_TRAITS = Traits(
    "gamma",
    "log",
    support="positive",
    includes_normalizer=True,
    flat_intercept=True,
    overdispersion_advice="Its tail is heavier than a gamma's: fit log(y) with 'gaussian'.",
)
# Above this shape, the terms of the normaliser cancel, while Stirling's series is exact to
# rounding.
_STIRLING_SHAPE = 1e4
# The smallest shape that may be learnt. With less, most draws would underflow to zero.
_LEAST_SHAPE = 1e-3
# The smallest ratio of y's standard deviation to its mean. It keeps an exact fit's shape finite.
_LEAST_RELATIVE_NOISE = 1e-5


@dataclass(frozen=True)
class GammaModel(ObservationModel):
    """y is gamma-distributed with the mean exp(f) and this `shape`."""

    shape: float = 1.0
    curvature_slopes: ClassVar = ((-1.0,),)

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def declared(self) -> tuple[Hyperparameter, ...]:
        high = max(self.least_noise, _LEAST_RELATIVE_NOISE) ** -2
        return (
            Hyperparameter(
                "shape", self.shape, HalfCauchy(), low=_LEAST_SHAPE, high=high, noise_power=-1.0
            ),
        )

    def _terms_at(self, y: Array, mean: Array, variance: Array | float) -> RowTerms:
        """Return the expected terms in closed form, for outputs with these moments, each (n,)."""
        xp = namespace(mean)
        shape = self.shape
        normalizer = shape - shape * math.log(shape) + math.lgamma(shape)
        if shape > _STIRLING_SHAPE:
            normalizer = math.log(2 * math.pi / shape) / 2 + 1 / (12 * shape)
        log_y = xp.log(y)
        relative_error = xp.expm1(log_y - mean + variance / 2)
        loss = shape * (relative_error - (log_y - mean)) + log_y + normalizer
        return one_output(
            loss, -shape * relative_error, shape * xp.exp(log_y - mean + variance / 2)
        )

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        return self._terms_at(y, outputs[:, 0], 0.0)

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        shape, log_y = values.get("shape", self.shape), np.log(y)
        exact = shape - shape * np.log(shape) + special.gammaln(shape)
        stirling = np.log(2 * np.pi / shape) / 2 + 1 / (12 * shape)
        log_ratios = log_y - outputs[0]
        misfit = shape * (np.expm1(log_ratios) - log_ratios)
        return misfit + log_y + np.where(shape > _STIRLING_SHAPE, stirling, exact)

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        return -values.get("shape", self.shape) * np.expm1(np.log(y) - outputs)

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return self._terms_at(y, mean[:, 0], as_float(variance[:, 0]))

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        center = outputs[:, 0, :]
        return np.exp(center + np.log(rng.gamma(self.shape, 1 / self.shape, center.shape)))

    def noise_std(self, *moments: Array) -> Array:
        center, sd = moments
        return namespace(sd).exp(center + sd**2 - 0.5 * math.log(self.shape))

    def cdf(self, y: Array, *moments: Array) -> Array:
        xp = namespace(y)
        center, sd = moments
        x = xp.log(xp.where(y > 0, y, 1.0)) - center
        return xp.where(y > 0, LogRatio(xp.full_like(y, self.shape)).convolved_cdf(x, sd), 0.0)

    def logpdf(self, y: Array, *moments: Array) -> Array:
        xp = namespace(y)
        center, sd = moments
        log_y = xp.log(xp.where(y > 0, y, 1.0))
        density = LogRatio(xp.full_like(y, self.shape)).convolved_logpdf(log_y - center, sd) - log_y
        at_zero = sd**2 / 2 - center if self.shape == 1 else math.copysign(math.inf, 1 - self.shape)
        return xp.where(y < 0, -math.inf, xp.where(y > 0, density, at_zero))

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        center, sd = moments
        return namespace(sd).exp(rough_log_amounts(levels, center, sd, 1 / self.shape))


class Gamma(Likelihood):
    """Positive amounts whose variance is ``mean**2 / shape``.

    Parameters
    ----------
    shape : float, default=None
        `None` learns it.
    """

    link = "log"

    def __init__(self, shape: float | None = None) -> None:
        self.shape = shape

    _model = GammaModel
