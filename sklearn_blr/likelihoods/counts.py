"""The predictive distribution of counts, which Poisson and negative binomial share."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.integration import MAX_EXPONENT
from sklearn_blr.likelihoods.log_ratio import LogRatio, rough_log_amounts

# Larger counts are treated as having this count's relative noise. They equal their rate to seven
# digits, and float64 cannot resolve the difference.
_MAX_COUNT = 1e15
# Above this rate, counts are drawn from a normal. NumPy's Poisson sampler loses accuracy on huge
# rates, and then refuses them.
_MAX_POISSON_RATE = 1e10


@dataclass(frozen=True)
class CountModel(ObservationModel):
    """y is a count with the mean mu = exp(f) and the variance ``mu + overdispersion * mu^2``."""

    @property
    def overdispersion(self) -> float:
        return 0.0

    def zero_loss(self, f: Array) -> tuple[Array, Array]:
        """Return the loss of a count of zero, and its slope."""
        rate = namespace(f).exp(namespace(f).minimum(f, MAX_EXPONENT))
        return rate, rate

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        log_rate = outputs[:, 0, :]
        if self.overdispersion:
            factor = rng.gamma(1 / self.overdispersion, self.overdispersion, log_rate.shape)
            log_rate = log_rate + np.log(factor)
        rate = np.exp(log_rate)
        large = np.round(rate * (1 + rng.standard_normal(rate.shape) / np.sqrt(rate)))
        small = rng.poisson(np.minimum(rate, _MAX_POISSON_RATE))
        return np.where(rate < _MAX_POISSON_RATE, small, large)

    def noise_std(self, *moments: Array) -> Array:
        xp = namespace(moments[0])
        center, sd = moments
        excess_std = xp.exp(center + sd**2 + 0.5 * float(np.log(self.overdispersion)))
        return xp.hypot(xp.exp(center / 2 + sd**2 / 4), excess_std)

    def _ratio(self, count: Array) -> LogRatio:
        """Return the distribution of the log time of event number `count`, relative to its mean."""
        return LogRatio(namespace(count).minimum(count, _MAX_COUNT), self.overdispersion)

    def cdf(self, y: Array, *moments: Array) -> Array:
        """Return P(count <= y), the probability that event y + 1 comes after the interval ends."""
        xp = namespace(y)
        center, sd = moments
        count = xp.maximum(y, 0.0) + 1
        return xp.where(
            y < 0, 0.0, 1 - self._ratio(count).convolved_cdf(center - xp.log(count), sd)
        )

    def logpdf(self, y: Array, *moments: Array) -> Array:
        """Return the log probability of y, which is the density of event y's log time, over y."""
        xp = namespace(y)
        center, sd = moments
        count = xp.maximum(y, 1e-30)  # The formula is continuous in y, so this gives y = 0 too.
        mass = self._ratio(count).convolved_logpdf(center - xp.log(count), sd) - xp.log(count)
        return xp.where(y < 0, -math.inf, xp.minimum(mass, 0.0))

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        xp = namespace(moments[0])
        center, sd = moments
        log_rates = rough_log_amounts(np.append(levels, 0.5), center, sd, self.overdispersion)
        rates = xp.exp(xp.minimum(log_rates, MAX_EXPONENT))
        z = like(sf.normal_ppf(levels), sd)
        rate, median = rates[:, :-1], rates[:, -1:]
        gap = rate - median
        # The rate's deviation and the Poisson noise add in quadrature. This form of ``hypot(gap,
        # poisson_deviation) - abs(gap)`` avoids cancellation.
        poisson_deviation = xp.abs(z) * xp.sqrt(rate)
        added = poisson_deviation * (
            poisson_deviation / xp.maximum(xp.hypot(gap, poisson_deviation) + xp.abs(gap), 1e-300)
        )
        skew = xp.where(z > 0, (z**2 - 1) / 6, 0.0)  # the Cornish-Fisher term of a Poisson
        return xp.maximum(rate + xp.sign(z) * added + skew, 0.0)
