"""Positive amounts whose logarithm has normal noise."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.likelihoods.base import SCALE_RANGE
from sklearn_blr.likelihoods.elementwise import ElementwiseModel
from sklearn_blr.likelihoods.hyperpriors import WeakStd
from sklearn_blr.likelihoods.links import inverse_link, link_function
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter

_TRAITS = Traits(
    "log_normal",
    "log",
    support="positive",
    sizes="precision",
    includes_normalizer=True,
    flat_intercept=True,
)
_NORMAL_TRAITS = Traits("gaussian", "identity", includes_normalizer=True, flat_intercept=True)
_LOG_CRPS_KNOTS = 25  # The upper tail holds much of the CRPS if the scale is large.


@dataclass(frozen=True)
class NormalModel(ElementwiseModel):
    """The link of y is f plus normal noise with the standard deviation `scale`.

    Under the identity link this is the Gaussian likelihood with its noise as an ordinary
    hyperparameter, which is how a loss that is not a square must learn it.
    """

    scale: float = 1.0
    slack: ClassVar[float] = 0.0

    @property
    def traits(self) -> Traits:
        return _NORMAL_TRAITS

    def declared(self) -> tuple[Hyperparameter, ...]:
        unit = self.target_scale * math.sqrt(self.typical_size)
        low, high = max(self.least_noise, 1 / SCALE_RANGE) * unit, SCALE_RANGE * unit
        return (
            Hyperparameter("scale", self.scale, WeakStd(unit), low=low, high=high, noise_power=0.5),
        )

    @property
    def noise_width(self) -> float:
        return self.scale / self.target_scale

    def kernel(self, y: Array, size: Array, f: Array) -> tuple[Array, Array, Array]:
        error = f - link_function(self.traits.link, y)
        precision = size / self.noise_width**2
        return precision * error**2 / 2, precision * error, precision + 0 * error

    def expected_kernel(
        self, y: Array, size: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        loss, slope, curvature = self.kernel(y, size, mean)
        return loss + curvature * variance / 2, slope, curvature

    def normalizer(self, y: Array, size: Array) -> Array:
        xp = namespace(y)
        of_noise = xp.log(like(2 * math.pi * self.noise_width**2, y) / size) / 2
        return of_noise + (xp.log(y) if self.traits.link == "log" else 0.0)

    def log_tails(self, y: Array, *outputs: Array) -> tuple[Array, Array, Array]:
        (f,) = outputs
        z = (link_function(self.traits.link, y) - f) / self.noise_width
        log_width = namespace(f).log(like(self.noise_width * math.sqrt(2 * math.pi), f))
        return sf.normal_log_cdf(z), sf.normal_log_cdf(-z), -(z**2) / 2 - log_width

    def _total_std(self, sd: Array) -> Array:
        return (sd**2 + self.scale**2 / self.size) ** 0.5

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        noise = self._total_std(0.0) * rng.standard_normal(outputs[:, 0, :].shape)
        return inverse_link(self.traits.link, outputs[:, 0, :] + noise)

    def noise_std(self, *moments: Array) -> Array:
        return self._total_std(0 * moments[1])

    def _scores(self, y: Array, center: Array, sd: Array) -> Array:
        return (y - center) / self._total_std(sd)

    def cdf(self, y: Array, *moments: Array) -> Array:
        return sf.normal_cdf(self._scores(y, *moments))

    def logpdf(self, y: Array, *moments: Array) -> Array:
        log_std = namespace(y).log(self._total_std(moments[1]))
        return -(self._scores(y, *moments) ** 2 + math.log(2 * math.pi)) / 2 - log_std

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        center, sd = moments
        linked = center + self._total_std(sd) * like(sf.normal_ppf(levels), sd)
        return inverse_link(self.traits.link, linked)


@dataclass(frozen=True)
class LogNormalModel(NormalModel):
    """log(y) is f plus normal noise."""

    @property
    def traits(self) -> Traits:
        return _TRAITS

    @property
    def mean_factor(self) -> Array:
        return math.e ** (self.scale**2 / self.size / 2)

    @property
    def n_crps_knots(self) -> int:
        return _LOG_CRPS_KNOTS

    def noise_std(self, *moments: Array) -> Array:
        xp, (center, sd) = namespace(moments[0]), moments
        variance = self._total_std(0 * sd) ** 2
        return xp.exp(center + sd**2 + variance + xp.log(-xp.expm1(-variance)) / 2)

    def cdf(self, y: Array, *moments: Array) -> Array:
        xp = namespace(y)
        return super().cdf(xp.log(xp.maximum(y, 0.0)), *moments)

    def logpdf(self, y: Array, *moments: Array) -> Array:
        xp = namespace(y)
        log_y = xp.log(xp.where(y > 0, y, 1.0))
        return xp.where(y > 0, super().logpdf(log_y, *moments) - log_y, -math.inf)


class LogNormal(Likelihood):
    """Positive amounts or times whose log is normal. `coef_` acts on log y.

    `predict` gives the mean of y, which lies above the median exp(f).

    Parameters
    ----------
    scale : float, default=None
        The standard deviation of log y. `None` learns it.
    """

    link = "log"

    def __init__(self, scale: float | None = None) -> None:
        self.scale = scale

    _model = LogNormalModel
