"""The predictive distribution of counts, which Poisson and negative binomial share."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.log_ratio import LogRatio, rough_log_amounts

# Beyond this a count is its rate to seven digits, and float64 cannot resolve the difference.
_MAX_COUNT = 1e15


@dataclass(frozen=True)
class CountModel(ObservationModel):
    """y is a count with the mean mu = exp(f) and the variance ``mu + overdispersion * mu^2``."""

    @property
    def overdispersion(self) -> float:
        return 0.0

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        log_rate = outputs[:, 0, :]
        if self.overdispersion:
            factor = rng.gamma(1 / self.overdispersion, self.overdispersion, log_rate.shape)
            log_rate = log_rate + np.log(factor)
        rate = np.exp(log_rate)
        # NumPy refuses huge rates, and loses accuracy well before. A normal is as good there.
        large = np.round(rate * (1 + rng.standard_normal(rate.shape) / np.sqrt(rate)))
        return np.where(rate < 1e10, rng.poisson(np.minimum(rate, 1e10)), large)

    def noise_std(self, *moments: Array) -> Array:
        xp, (center, sd) = namespace(moments[0]), moments
        extra = xp.exp(center + sd**2 + 0.5 * float(np.log(self.overdispersion)))
        return xp.hypot(xp.exp(center / 2 + sd**2 / 4), extra)

    def _ratio(self, count: Array) -> LogRatio:
        return LogRatio(namespace(count).minimum(count, _MAX_COUNT), self.overdispersion)

    def cdf(self, y: Array, *moments: Array) -> Array:
        """There are at most y events if the next one comes too late."""
        xp, (center, sd) = namespace(y), moments
        count = xp.maximum(y, 0.0) + 1
        return xp.where(y < 0, 0.0, 1 - self._ratio(count).blurred_cdf(center - xp.log(count), sd))

    def logpdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        count = xp.maximum(y, 1e-30)  # The mass is continuous in y, down to 0.
        mass = self._ratio(count).blurred_logpdf(center - xp.log(count), sd) - xp.log(count)
        return xp.where(y < 0, -math.inf, xp.minimum(mass, 0.0))

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(moments[0]), moments
        log_rates = rough_log_amounts(np.append(levels, 0.5), center, sd, self.overdispersion)
        rates, z = xp.exp(xp.minimum(log_rates, 700.0)), like(sf.normal_ppf(levels), sd)
        rate, median = rates[:, :-1], rates[:, -1:]
        gap = rate - median
        # The same as median + hypot(gap, scatter), without cancelling far below the median.
        scatter = xp.abs(z) * xp.sqrt(rate)
        added = scatter * (scatter / xp.maximum(xp.hypot(gap, scatter) + xp.abs(gap), 1e-300))
        skew = xp.where(z > 0, (z**2 - 1) / 6, 0.0)
        return xp.maximum(rate + xp.sign(z) * added + skew, 0.0)
