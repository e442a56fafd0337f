"""Times to an event whose hazard is a power of the time."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.likelihoods.elementwise import ElementwiseModel
from sklearn_blr.likelihoods.log_ratio import LogRatio, rough_log_amounts
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter
from sklearn_blr.priors.hyperpriors import HalfCauchyStd

_TRAITS = Traits(
    "weibull",
    "log",
    support="positive",
    includes_normalizer=True,
    flat_intercept=True,
    is_coupled=True,
)
# With a smaller shape the mean of y overflows. A larger one keeps an exact fit finite.
_LEAST_SHAPE, _MOST_SHAPE = 0.02, 1e5
_LARGEST_LOG_HAZARD = 300.0  # The sum of such hazards is still finite.
_LOG_CRPS_KNOTS = 21  # The upper tail holds much of the CRPS if the shape is small.


@dataclass(frozen=True)
class WeibullModel(ElementwiseModel):
    """y survives past t with the probability ``exp(-(t / exp(f)) ** shape)``."""

    shape: float = 1.0
    added_curvature: float = field(default=0.0, kw_only=True, repr=False)  # in hazards
    slack: ClassVar[float] = 0.0

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def declared(self) -> tuple[Hyperparameter, ...]:
        high = min(1 / max(self.least_noise, 1e-100), _MOST_SHAPE)
        return (
            Hyperparameter(
                "shape",
                self.shape,
                HalfCauchyStd(1.0),
                low=_LEAST_SHAPE,
                high=high,
                noise_power=-0.5,
            ),
        )

    @property
    def width(self) -> float:
        return 1 / self.shape

    @property
    def for_first_precision(self) -> WeibullModel:
        """An early time has almost no curvature, and a wide table's variances would overflow."""
        return replace(self, added_curvature=1.0)

    def hazard_terms(
        self, y: Array, mean: Array, variance: Array, events: Array
    ) -> tuple[Array, Array, Array]:
        """Return the expected kernel, where `events` is 1 for a time and 0 for a lower bound."""
        xp, shape = namespace(mean), self.shape
        log_hazard = shape * (xp.log(y) - mean)
        hazard = xp.exp(log_hazard + shape**2 * variance / 2)  # It is the cumulative hazard.
        curvature = shape**2 * (hazard + self.added_curvature)
        return hazard - events * log_hazard, shape * (events - hazard), curvature

    def kernel(self, y: Array, size: Array, f: Array) -> tuple[Array, Array, Array]:
        return self.hazard_terms(y, f, 0.0, 1.0)

    def expected_kernel(
        self, y: Array, size: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        return self.hazard_terms(y, mean, variance, 1.0)

    def normalizer(self, y: Array, size: Array) -> Array:
        return namespace(y).log(y / self.shape)

    def value_derivatives(
        self, y: Array, weight: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array, Array]:
        return self.survival_derivatives(y, weight, mean, variance, 1.0)

    def survival_derivatives(
        self, y: Array, weight: Array, mean: Array, variance: Array, events: Array
    ) -> tuple[Array, Array, Array, Array]:
        """Return `value_derivatives` in closed form, for `events` as in `hazard_terms`."""
        xp, spread = namespace(mean), self.shape**2 * variance[:, 0]
        log_hazard = self.shape * (xp.log(y) - mean[:, 0])
        hazard, rate = xp.exp(log_hazard + spread / 2), log_hazard + spread
        loss = weight @ (hazard + events * (self.normalizer(y, 1.0) - log_hazard))
        gradient = weight @ (hazard * rate - events * (1 + log_hazard))
        hessian = weight @ (hazard * (rate * (rate + 1) + spread) - events * log_hazard)
        cross = self.shape * (events - hazard * (1 + rate))
        return loss, xp.reshape(gradient, (1,)), xp.reshape(hessian, (1, 1)), cross[:, None, None]

    def survival_terms(self, y: Array, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
        return self.hazard_terms(y, mean, variance, 0.0)

    def log_tails(self, y: Array, *outputs: Array) -> tuple[Array, Array, Array]:
        (f,) = outputs
        xp = namespace(f)
        log_hazard = xp.minimum(self.shape * (xp.log(y) - f), _LARGEST_LOG_HAZARD)
        hazard = xp.exp(log_hazard)
        below = xp.where(hazard > 1e-100, xp.log(-xp.expm1(-hazard)), log_hazard)
        return below, -hazard, xp.log(like(self.shape, f)) + log_hazard - hazard

    @property
    def mean_factor(self) -> float:
        return math.gamma(1 + 1 / self.shape)

    @property
    def n_crps_knots(self) -> int:
        return _LOG_CRPS_KNOTS

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        return np.exp(outputs[:, 0, :]) * rng.weibull(self.shape, outputs[:, 0, :].shape)

    def noise_std(self, *moments: Array) -> Array:
        (center, sd), first = moments, math.lgamma(1 + 1 / self.shape)
        excess = math.expm1(math.lgamma(1 + 2 / self.shape) - 2 * first)
        return math.sqrt(max(excess, 0.0)) * namespace(sd).exp(center + sd**2 + first)

    def _standardized(self, y: Array, center: Array) -> Array:
        """Return what is the log of an exponential variable, given f."""
        xp = namespace(y)
        return self.shape * (xp.log(xp.where(y > 0, y, 1.0)) - center)

    def cdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        mass = LogRatio(xp.ones_like(y)).convolved_cdf(
            self._standardized(y, center), self.shape * sd
        )
        return xp.where(y > 0, mass, 0.0)

    def logpdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        ratio = LogRatio(xp.ones_like(y))
        density = ratio.convolved_logpdf(self._standardized(y, center), self.shape * sd)
        return xp.where(y > 0, density - xp.log(y / self.shape), -math.inf)

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        center, sd = moments
        logs = rough_log_amounts(levels, 0 * center, self.shape * sd, 1.0)
        return namespace(sd).exp(center + logs / self.shape)


class Weibull(Likelihood):
    """Positive times or amounts, as in an accelerated failure time model. `coef_` acts on log y.

    The chance of surviving past t is ``exp(-(t / exp(f)) ** shape)``, for the model's output f.

    Parameters
    ----------
    shape : float, default=None
        Above 1 the hazard rises with time, and below 1 it falls. `None` learns it.
    """

    link = "log"

    def __init__(self, shape: float | None = None) -> None:
        self.shape = shape

    _model = WeibullModel
