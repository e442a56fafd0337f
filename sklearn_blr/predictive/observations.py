"""What each likelihood says about y, given a row's outputs f."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.predictive.compound import Observation
from sklearn_blr.predictive.log_ratio import DEPTH, LogRatio, log_peak

__all__ = [
    "GammaAmounts",
    "NegativeBinomialCounts",
    "NoObservation",
    "Observation",
    "PoissonCounts",
    "StudentTNoise",
    "VaryingNoise",
]

_MAX_NODES, _CHUNK = 4096, 16
# Beyond this a count is its rate to seven digits, and float64 cannot resolve the difference.
_MAX_COUNT = 1e15

# From nodes to their log weights, and to the residual and log variance of a normal at each.
Normals = Callable[[Array], tuple[Array, Array, Array]]


def _normal_mixture(
    normals: Normals, start: Array, stop: Array, step: Array, *, density: bool
) -> Array:
    """The log density or the cdf of a continuous mixture of normals, by the trapezoid rule.

    It may have two modes, as either the noise or f can explain an outlier, so the nodes span both.
    Each row has as many as it needs.
    """
    xp = namespace(start)
    step = xp.maximum(step, (stop - start) / _MAX_NODES)
    counts = (stop - start) / step
    counts = xp.where(xp.isfinite(counts), counts, 0.0)
    total = xp.full_like(counts, -math.inf if density else 0.0)
    rest = total
    for first in range(0, int(xp.max(counts)) + 1 if counts.shape[0] else 0, _CHUNK):
        index = like(np.arange(first, first + _CHUNK), start)
        log_weight, residual, log_variance = normals(start + step * index)
        log_weight = xp.where(index <= counts, log_weight, -math.inf)
        z = residual * xp.exp(xp.minimum(-log_variance / 2, 700.0))
        if density:
            terms = xp.maximum(log_weight - (z**2 + log_variance) / 2, -1e308)
            total = xp.logaddexp(total, sf.log_sum_exp(terms, axis=1))
        else:
            weight, mass = xp.exp(log_weight), sf.normal_cdf(z)
            total = total + xp.sum(weight * mass, axis=1, keepdims=True)
            rest = rest + xp.sum(weight * (1 - mass), axis=1, keepdims=True)
    return total + xp.log(step / math.sqrt(2 * math.pi)) if density else total / (total + rest)


def _add_deviations(first: Array, second: Array) -> Array:
    """Roughly a sum's quantile from those of its terms, each counted from the median."""
    xp = namespace(first)
    return xp.sign(first + second) * xp.hypot(first, second)


@dataclass(frozen=True)
class StudentTNoise(Observation):
    """y = f + scale * t, with `df` degrees of freedom."""

    df: float
    scale: float

    @property
    def _n_knots(self) -> int:
        return 13 if self.df >= 2 else 33

    @property
    def _has_crps(self) -> bool:
        return self.df > 0.5

    def _draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        center = outputs[:, 0, :]
        return center + self.scale * rng.standard_t(self.df, center.shape)

    def _noise_std(self, *moments: Array) -> Array:
        std = self.scale / math.sqrt(1 - 2 / self.df) if self.df > 2 else math.inf
        return namespace(moments[0]).full_like(moments[0], std)

    def _mixture(self, y: Array, center: Array, sd: Array, *, density: bool) -> Array:
        """Over the log of the noise's relative precision, which is gamma with shape df / 2."""
        xp, shape, residual = namespace(y), self.df / 2, y - center
        peak = float(log_peak(np.float64(shape)))
        log_noise, log_spread = 2 * math.log(self.scale), 2 * xp.log(sd)

        def normals(t: Array) -> tuple[Array, Array, Array]:
            return (
                peak + shape * (t - xp.expm1(t)),
                residual,
                xp.logaddexp(log_spread, log_noise - t),
            )

        def reach(depth: Array) -> Array:
            return depth / shape + (2 * depth / shape) ** 0.5

        # Down to the precision that explains the residual alone, unless that costs more than the
        # residual does at the usual precision.
        log_square = 2 * xp.log(xp.abs(residual)) - log_noise - math.log(self.df)
        explains = xp.logaddexp(log_square, xp.zeros_like(y)) + reach(DEPTH)
        affords = reach(DEPTH + (residual / xp.hypot(sd, xp.full_like(y, self.scale))) ** 2 / 2)
        stop = xp.full_like(y, math.log1p(reach(DEPTH)))
        step = xp.full_like(y, 0.85 / math.sqrt(shape + 3))
        # Counted from the top, the nodes stay where they are as y moves.
        return _normal_mixture(
            lambda t: normals(-t), -stop, xp.minimum(explains, affords), step, density=density
        )

    def _cdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=False)

    def _logpdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=True)

    def _rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        center, sd = moments
        noise = np.sign(levels - 0.5) * np.abs(self.scale * sf.student_ppf(self.df, levels))
        noise = np.clip(noise, -1e300, 1e300)
        return center + _add_deviations(sd * like(sf.normal_ppf(levels), sd), like(noise, sd))


@dataclass(frozen=True)
class VaryingNoise(Observation):
    """y is normal, with mean f0 and standard deviation exp(f1)."""

    _n_knots = 29

    def _moments(self, mean: Array, variance: Array) -> tuple[Array, ...]:
        """Those of f0, those of f1, and how far f0 moves with one sd of f1."""
        xp, (center, sd) = namespace(mean), super()._moments(mean, variance)
        if variance.ndim == 2:
            second, covariance = variance[:, 1:], xp.zeros_like(sd)
        else:
            second, covariance = variance[:, 1, 1:], variance[:, 0, 1:]
        log_sd = xp.sqrt(xp.maximum(second, 0.0))
        drift = covariance / xp.where(log_sd > 0, log_sd, math.inf)
        return center, sd, mean[:, 1:], log_sd, xp.minimum(xp.maximum(drift, -sd), sd)

    def _draw_outputs(self, z: Array, *moments: Array) -> Array:
        center, sd, log_noise, log_sd, drift = moments
        first = center + np.sqrt(sd**2 - drift**2) * z[:, 0] + drift * z[:, 1]
        return np.stack([first, log_noise + log_sd * z[:, 1]], axis=1)

    def _draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        return outputs[:, 0] + np.exp(outputs[:, 1]) * rng.standard_normal(outputs[:, 0].shape)

    def _noise_std(self, *moments: Array) -> Array:
        return namespace(moments[2]).exp(moments[2] + moments[3] ** 2)

    def _mixture(self, y: Array, *moments: Array, density: bool) -> Array:
        """Over the standardised f1."""
        xp, (center, sd, log_noise, log_sd, drift) = namespace(y), moments
        residual, log_spread = y - center, xp.log(sd**2 - drift**2)

        def normals(z: Array) -> tuple[Array, Array, Array]:
            log_variance = xp.logaddexp(log_spread, 2 * (log_noise + log_sd * z))
            return -(z**2 + math.log(2 * math.pi)) / 2, residual - drift * z, log_variance

        # As for Student's t: the z that explains the residual, or all that the residual can afford.
        log_residual = xp.log(xp.abs(residual))
        explains = xp.maximum(log_residual - log_noise, 0.0) / xp.maximum(log_sd, 1e-300)
        affords = xp.exp(log_residual - xp.logaddexp(2 * xp.log(sd), 2 * log_noise) / 2)
        far = xp.where(log_sd > 0, xp.minimum(xp.minimum(explains, affords), 1e100), 0.0)
        reach = xp.sqrt(2 * DEPTH + far**2) + log_sd
        # A normal must not slide by more than its own width from one node to the next.
        slide = xp.exp(2 * xp.log(xp.abs(drift)) - normals(-reach)[2])
        step = 0.8 / xp.sqrt(1 + 2 * log_sd * (far + 1) + 12 * log_sd**2 + slide)
        return _normal_mixture(normals, -reach, reach, step, density=density)

    def _cdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=False)

    def _logpdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=True)

    def _rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        xp, (center, sd, log_noise, log_sd, _) = namespace(moments[0]), moments
        # The noise's size is a product, so its log is a sum.
        tail = np.minimum(np.minimum(levels, 1 - levels), 0.499)
        median = math.log(sf.normal_ppf(0.75))
        own = like(np.log(-sf.normal_ppf(tail)) - median, sd)
        log_size = median + _add_deviations(log_sd * like(-sf.normal_ppf(2 * tail), sd), own)
        z = like(sf.normal_ppf(levels), sd)
        return center + xp.sign(z) * xp.hypot(
            sd * z, xp.exp(xp.minimum(log_noise + log_size, 690.0))
        )


def _rough_log_amounts(levels: Array, center: Array, sd: Array, dispersion: float) -> Array:
    """Quantiles of f + log(G), where G is gamma with mean 1 and variance `dispersion`."""
    own = np.zeros(levels.size + 1)
    if dispersion:
        shape, wanted = 1 / dispersion, np.append(levels, 0.5)
        small = (np.log(wanted) + math.lgamma(shape + 1)) / shape
        own = np.where(small < -30, small, np.log(sf.gammaincinv(shape, wanted))) - math.log(shape)
    # Under a small shape the upper quantiles lie far from the median, so the spread of f is
    # weighed against the local spread of log(G).
    z = sf.normal_ppf(levels)
    local = np.minimum(np.abs(own[:-1] - own[-1]) / np.maximum(np.abs(z), 1e-9), 1.0)
    slope = like(local, sd)
    return center + like(own[:-1], sd) + like(z, sd) * (namespace(sd).hypot(sd, slope) - slope)


@dataclass(frozen=True)
class GammaAmounts(Observation):
    """y is gamma with mean exp(f) and this `shape`."""

    shape: float
    _log_link = True

    def _draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        center = outputs[:, 0, :]
        return np.exp(center + np.log(rng.gamma(self.shape, 1 / self.shape, center.shape)))

    def _noise_std(self, *moments: Array) -> Array:
        center, sd = moments
        return namespace(sd).exp(center + sd**2 - 0.5 * math.log(self.shape))

    def _cdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        x = xp.log(xp.where(y > 0, y, 1.0)) - center
        return xp.where(y > 0, LogRatio(xp.full_like(y, self.shape)).blurred_cdf(x, sd), 0.0)

    def _logpdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        log_y = xp.log(xp.where(y > 0, y, 1.0))
        density = LogRatio(xp.full_like(y, self.shape)).blurred_logpdf(log_y - center, sd) - log_y
        at_zero = sd**2 / 2 - center if self.shape == 1 else math.copysign(math.inf, 1 - self.shape)
        return xp.where(y < 0, -math.inf, xp.where(y > 0, density, at_zero))

    def _rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        center, sd = moments
        return namespace(sd).exp(_rough_log_amounts(levels, center, sd, 1 / self.shape))


@dataclass(frozen=True)
class NegativeBinomialCounts(Observation):
    """y is a count with mean mu = exp(f) and variance ``mu + dispersion * mu^2``."""

    dispersion: float
    _log_link = True
    _unit = 1

    def _draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        log_rate = outputs[:, 0, :]
        if self.dispersion:
            factor = rng.gamma(1 / self.dispersion, self.dispersion, log_rate.shape)
            log_rate = log_rate + np.log(factor)
        rate = np.exp(log_rate)
        # NumPy refuses huge rates, and loses accuracy well before. A normal is as good there.
        large = np.round(rate * (1 + rng.standard_normal(rate.shape) / np.sqrt(rate)))
        return np.where(rate < 1e10, rng.poisson(np.minimum(rate, 1e10)), large)

    def _noise_std(self, *moments: Array) -> Array:
        xp, (center, sd) = namespace(moments[0]), moments
        extra = xp.exp(center + sd**2 + 0.5 * float(np.log(self.dispersion)))
        return xp.hypot(xp.exp(center / 2 + sd**2 / 4), extra)

    def _ratio(self, count: Array) -> LogRatio:
        return LogRatio(namespace(count).minimum(count, _MAX_COUNT), self.dispersion)

    def _cdf(self, y: Array, *moments: Array) -> Array:
        """There are at most y events if the next one comes too late."""
        xp, (center, sd) = namespace(y), moments
        count = xp.maximum(y, 0.0) + 1
        return xp.where(y < 0, 0.0, 1 - self._ratio(count).blurred_cdf(center - xp.log(count), sd))

    def _logpdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        count = xp.maximum(y, 1e-30)  # The mass is continuous in y, down to 0.
        mass = self._ratio(count).blurred_logpdf(center - xp.log(count), sd) - xp.log(count)
        return xp.where(y < 0, -math.inf, xp.minimum(mass, 0.0))

    def _rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(moments[0]), moments
        log_rates = _rough_log_amounts(np.append(levels, 0.5), center, sd, self.dispersion)
        rates, z = xp.exp(xp.minimum(log_rates, 700.0)), like(sf.normal_ppf(levels), sd)
        rate, median = rates[:, :-1], rates[:, -1:]
        gap = rate - median
        # The same as median + hypot(gap, scatter), without cancelling far below the median.
        scatter = xp.abs(z) * xp.sqrt(rate)
        added = scatter * (scatter / xp.maximum(xp.hypot(gap, scatter) + xp.abs(gap), 1e-300))
        skew = xp.where(z > 0, (z**2 - 1) / 6, 0.0)
        return xp.maximum(rate + xp.sign(z) * added + skew, 0.0)


@dataclass(frozen=True)
class PoissonCounts(NegativeBinomialCounts):
    """y is Poisson with mean exp(f)."""

    dispersion: float = field(default=0.0, init=False, repr=False)


@dataclass(frozen=True)
class NoObservation(Observation):
    """For a loss that is no likelihood. `link` is "identity" or "log"."""

    name: str
    link: str

    @property
    def _log_link(self) -> bool:
        return self.link == "log"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            f"{self.name} is a loss and no likelihood, so it cannot give the distribution of a new "
            "y. For the uncertainty of the prediction itself use predict(..., epistemic=True) or "
            "epistemic_std(); or fit a likelihood such as 'student_t' or 'heteroscedastic'."
        )

    _draw = _noise_std = _cdf = _logpdf = _rough_quantiles = _refuse
