"""Positive amounts whose standard deviation is proportional to their mean."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sklearn_blr.backend import Array, like, namespace, to_host
from sklearn_blr.backend import special as sf
from sklearn_blr.likelihoods.elementwise import ElementwiseModel
from sklearn_blr.likelihoods.hyperpriors import HalfCauchyVariance
from sklearn_blr.likelihoods.log_ratio import LogRatio, log_peak, rough_log_amounts
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter

_TRAITS = Traits(
    "gamma",
    "log",
    support="positive",
    sizes="precision",
    includes_normalizer=True,
    flat_intercept=True,
    overdispersion_advice="Its tail is heavier than a gamma's: fit log(y) with 'gaussian'.",
)
# The smallest shape that may be learnt. With less, most draws would underflow to zero.
_LEAST_SHAPE = 1e-3
# The smallest ratio of y's standard deviation to its mean. It keeps an exact fit's shape finite.
_LEAST_RELATIVE_NOISE = 1e-5


@dataclass(frozen=True)
class GammaModel(ElementwiseModel):
    """y is gamma-distributed with the mean exp(f) and this `shape`, times the row's size."""

    shape: float = 1.0
    slack: ClassVar[float] = 0.0
    curvature_slopes: ClassVar = ((-1.0,),)

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def declared(self) -> tuple[Hyperparameter, ...]:
        high = max(self.least_noise, _LEAST_RELATIVE_NOISE) ** -2
        low, high, unit = (each / self.typical_size for each in (_LEAST_SHAPE, high, 1.0))
        return (
            Hyperparameter(
                "shape", self.shape, HalfCauchyVariance(unit), low=low, high=high, noise_power=-1.0
            ),
        )

    @property
    def noise_width(self) -> float:
        return min(self.shape**-0.5, 1.0)

    def kernel(self, y: Array, size: Array, f: Array) -> tuple[Array, Array, Array]:
        return self.expected_kernel(y, size, f, 0.0)

    def expected_kernel(
        self, y: Array, size: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        xp, shape = namespace(mean), self.shape * size
        log_ratio = xp.log(y) - mean
        error = xp.expm1(log_ratio + variance / 2)
        return shape * (error - log_ratio), -shape * error, shape * xp.exp(log_ratio + variance / 2)

    def normalizer(self, y: Array, size: Array) -> Array:
        return namespace(y).log(y) - log_peak(like(self.shape, y) * size)

    def log_tails(self, y: Array, *outputs: Array) -> tuple[Array, Array, Array]:
        xp, (f,) = namespace(y), outputs
        shape = like(self.shape, f)
        scaled, shapes = xp.broadcast_arrays(shape * y * xp.exp(-f), shape)
        below, above = (xp.log(tail(shapes, scaled)) for tail in (sf.gammainc, sf.gammaincc))
        return below, above, log_peak(shape) - self.kernel(y, 1.0, f)[0]

    def _shapes(self, reference: Array) -> Array:
        return self.shape * self.size + namespace(reference).zeros_like(reference)

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        center, shape = outputs[:, 0, :], self.shape * self.size
        return np.exp(center + np.log(rng.gamma(shape, 1 / shape, center.shape)))

    def noise_std(self, *moments: Array) -> Array:
        xp, (center, sd) = namespace(moments[0]), moments
        return xp.exp(center + sd**2 - 0.5 * xp.log(self._shapes(sd)))

    def cdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        x = xp.log(xp.where(y > 0, y, 1.0)) - center
        return xp.where(y > 0, LogRatio(self._shapes(y)).convolved_cdf(x, sd), 0.0)

    def logpdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd), shapes = namespace(y), moments, self._shapes(y)
        log_y = xp.log(xp.where(y > 0, y, 1.0))
        density = LogRatio(shapes).convolved_logpdf(log_y - center, sd) - log_y
        at_zero = xp.where(shapes == 1, sd**2 / 2 - center, (1 - shapes) * math.inf)
        return xp.where(y < 0, -math.inf, xp.where(y > 0, density, at_zero))

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        center, sd = moments
        dispersion = 1 / (self.shape * np.asarray(to_host(self.size)))
        return namespace(sd).exp(rough_log_amounts(levels, center, sd, dispersion))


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
