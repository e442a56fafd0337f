"""Amounts that are zero or positive: the sum of a Poisson number of gamma-distributed parts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.data.target import values_and_sizes
from sklearn_blr.likelihoods.elementwise import IntegratedModel
from sklearn_blr.likelihoods.hyperpriors import Parabolic
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.row_fits import RowFit, RowFits
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.likelihoods.updates import differenced_losses
from sklearn_blr.priors.hyperparameters import Hyperparameter
from sklearn_blr.priors.hyperpriors import LogUniform

_TRAITS = Traits(
    "tweedie",
    "log",
    support="amounts",
    sizes="precision",
    has_extra_zeros=True,
    includes_normalizer=True,
    is_coupled=True,
    overdispersion_advice="Cap the largest amounts, or fit the positive ones with 'log_normal'.",
)
# A learnt power stays within these bounds. Nearer to 1 the density has a peak at each multiple of
# one part, which rounded amounts would fit by chance.
_LEAST_POWER, _MOST_POWER = 1.05, 1.97
# The bounds of a learnt dispersion only keep its powers within float64.
_DISPERSION_RANGE = 1e100
# A series over the number of parts covers so many of its sds on each side of its largest term, and
# so many terms more, because a small count is skewed.
_SERIES_STDS, _SERIES_MARGIN = 6.0, 5.0
# Up to so many terms are summed one by one. A longer series is smooth, and is summed over evenly
# spaced counts, of which it takes `_N_SPACED`.
_MOST_TERMS, _N_SPACED = 48, 32
_LARGEST_COUNT = 1e13  # of parts. Beyond it the terms of a series cancel to within rounding.
_LOG_CRPS_KNOTS = 21


def _spaced_counts(peak: Array, variance: Array) -> tuple[Array, Array]:
    """Return counts (..., terms) that cover a series, and the distance (..., 1) between them."""
    xp = namespace(peak)
    reach = _SERIES_STDS * xp.sqrt(variance) + _SERIES_MARGIN
    first = xp.maximum(xp.floor(peak - reach), 1.0)
    stride = xp.maximum(xp.ceil((peak + reach - first) / (_N_SPACED - 1)), 1.0)[..., None]
    longest = float(xp.max(peak + reach - first))  # It is NaN if a chain has left the bounds.
    n_terms = math.ceil(longest) + 1 if longest < _N_SPACED - 1 else _N_SPACED
    return first[..., None] + stride * like(np.arange(n_terms), peak), stride


@dataclass(frozen=True)
class TweedieModel(IntegratedModel):
    """y has the mean mu = exp(f) and the variance ``dispersion * mu ** power / size``."""

    power: float = 1.5
    dispersion: float = 1.0
    is_normalized: bool = field(default=True, kw_only=True, repr=False)
    slack: ClassVar[float] = 0.0

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def declared(self) -> tuple[Hyperparameter, ...]:
        low, high = 1 / _DISPERSION_RANGE, _DISPERSION_RANGE
        return (
            Hyperparameter(
                "power", self.power, Parabolic(1.0, 2.0), low=_LEAST_POWER, high=_MOST_POWER
            ),
            Hyperparameter(
                "dispersion", self.dispersion, LogUniform(), low=low, high=high, noise_power=1.0
            ),
        )

    def at_start(self, fits: RowFits, y: Array, weight: Array, output: float) -> Self:
        """Start from Pearson's estimate of the dispersion, which has the units of y."""
        if "dispersion" in self.fixed:
            return super().at_start(fits, y, weight, output)
        mean = float(np.average(y, weights=weight)) or 1.0
        spread = float(np.average((y / mean - 1) ** 2, weights=weight)) or 1.0
        values: Mapping[str, float] = {
            "dispersion": self.typical_size * spread * mean ** (2 - self.power)
        }
        return self.with_values(values)

    @property
    def up_to_constant(self) -> Self:
        return replace(self, is_normalized=False)

    def kernel(self, y: Array, size: Array, f: Array) -> tuple[Array, Array, Array]:
        return self.expected_kernel(y, size, f, 0.0)

    def expected_kernel(
        self, y: Array, size: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        xp, falling, rising = namespace(mean), self.power - 1, 2 - self.power
        precision = size / self.dispersion
        first = precision * y * xp.exp(falling * (falling / 2 * variance - mean))
        second = precision * xp.exp(rising * (rising / 2 * variance + mean))
        return first / falling + second / rising, second - first, falling * first + rising * second

    def normalizer(self, y: Array, size: Array) -> Array:
        """Return minus the log of the series of Dunn and Smyth (2005), or 0 where y is 0."""
        xp, is_positive = namespace(y), y > 0
        normalizers = xp.zeros_like(y * like(self.power * self.dispersion, y))
        if self.is_normalized and bool(xp.any(is_positive)):
            log_y, _, logs = self._series(y, size)
            is_positive = xp.broadcast_to(is_positive, normalizers.shape)
            normalizers[is_positive] = xp.reshape(log_y - sf.log_sum_exp(logs, axis=0), (-1,))
        return normalizers

    def _series(self, y: Array, size: Array) -> tuple[Array, Array, Array]:
        """Return the log of each positive y, and its series as `_log_terms` does."""
        xp, is_positive = namespace(y), y > 0
        power, dispersion = like(self.power, y), like(self.dispersion, y)
        log_y, sizes = xp.log(y[is_positive]), (size + 0 * y)[is_positive]
        # The chains' values lead the rows' axis.
        log_count = (2 - power) * log_y - xp.log(dispersion * (2 - power) / sizes)
        shape = (2 - power) / (power - 1)  # of each part
        return log_y, *_log_terms(xp.minimum(log_count, math.log(_LARGEST_COUNT)), shape)

    def value_derivatives(
        self, y: Array, weight: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array, Array]:
        """Return the derivatives, in closed form if the power is given."""
        assert self.learnt is not None
        xp = namespace(mean)
        if "power" not in self.fixed:
            # The dispersion has the units of y ** (2 - power). In large or small units, a step in
            # the power alone would change the variance too much for a finite difference.
            axes = np.eye(len(self.learnt.names))
            axes[0, 1:] = -self.power * float(xp.mean(mean))
            return differenced_losses(self, self.learnt, RowFit(y, weight, mean, variance), axes)
        y, size = values_and_sizes(y)
        losses, slopes, _ = self.expected_kernel(y, size, mean[:, 0], variance[:, 0])
        loss = weight @ losses
        gradient, hessian = -loss, loss
        if bool(xp.any(y > 0)):
            # The series' derivatives are the mean and the variance of the number of parts, given y.
            (log_y, counts, logs), own = self._series(y, size), weight[y > 0]
            largest = xp.max(logs, axis=0)
            terms, excess = xp.exp(logs - largest), counts - counts[0, :]
            total, terms = xp.sum(terms, axis=0), terms * excess
            first, second = (xp.sum(each, axis=0) / total for each in (terms, terms * excess))
            loss = loss + own @ (log_y - largest - xp.log(total))
            gradient = gradient + own @ (counts[0, :] + first) / (self.power - 1)
            hessian = hessian - own @ (second - first**2) / (self.power - 1) ** 2
        return loss, xp.reshape(gradient, (1,)), xp.reshape(hessian, (1, 1)), -slopes[:, None, None]

    def is_possible(self, y: Array, size: Array) -> Array:
        return y >= 0

    def _count(self, mean: Array, size: Array) -> Array:
        """Return the expected number of parts."""
        count = size * mean ** (2 - self.power) / (self.dispersion * (2 - self.power))
        return namespace(count).minimum(count, _LARGEST_COUNT)

    @property
    def _part_shape(self) -> float:
        return (2 - self.power) / (self.power - 1)

    def conditional_cdf(self, y: Array, size: Array, f: Array) -> Array:
        xp, shape = namespace(f), self._part_shape
        expected = xp.maximum(self._count(xp.exp(f), size), 1e-300)
        counts, stride = _spaced_counts(expected, expected)
        log_chances = counts * xp.log(expected)[..., None] - sf.gammaln(counts + 1)
        chances = stride * xp.exp(log_chances - expected[..., None])
        ratios = xp.maximum(y, 0.0) * xp.exp(-f) * shape * expected  # y over a part's scale
        ratios = xp.where(y > 0, ratios, 0.0)[..., None] + 0 * counts
        zero = xp.exp(-expected)
        mass = zero + xp.sum(chances * sf.gammainc(shape * counts, ratios), axis=-1)
        return xp.where(y < 0, 0.0, mass / (zero + xp.sum(chances, axis=-1)))

    def typical_output(self, y: Array, size: Array) -> tuple[Array, Array]:
        xp, rising = namespace(y), 2 - self.power
        # At this mean there is about one part, so zero is as likely as not.
        log_sparse = xp.log(self.dispersion * rising / size) / rising
        middle = xp.logaddexp(xp.log(xp.maximum(y, 0.0)), log_sparse)
        width = xp.sqrt(self.dispersion / size * xp.exp(-rising * middle))
        return middle, xp.where(y < 0, 1e150, width)

    @property
    def n_crps_knots(self) -> int:
        return _LOG_CRPS_KNOTS

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        mean = np.exp(outputs[:, 0, :])
        expected = np.maximum(self._count(mean, self.size), 1e-300)
        parts = rng.gamma(self._part_shape * rng.poisson(expected))
        return np.where(parts > 0, mean * parts / (self._part_shape * expected), 0.0)

    def noise_std(self, *moments: Array) -> Array:
        center, sd = moments
        spread = namespace(sd).exp(self.power * center / 2 + (self.power * sd) ** 2 / 4)
        return (self.dispersion / self.size) ** 0.5 * spread

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        """Return 0 within the mass at zero, and else a gamma's quantile with the right moments."""
        xp, (center, sd) = namespace(moments[0]), moments
        expected = xp.maximum(self._count(xp.exp(center), self.size), 1e-300)
        positive = -xp.expm1(-expected)
        # This is the squared coefficient of variation of y, given that it is positive.
        spread = positive * (1 + 1 / self._part_shape) / expected + positive - 1
        shape = 1 / xp.maximum(spread, 1e-14)
        above = xp.minimum(like(1 - levels, sd) / positive, 1.0)
        relative = sf.gammaincinv(shape + 0 * above, xp.minimum(1 - above, 1 - 1e-16)) / shape
        noise = xp.sqrt(xp.minimum(1 / shape, 1.0))
        widening = (xp.hypot(sd, noise) - noise) * like(sf.normal_ppf(levels), sd)
        return relative * xp.exp(center + widening) / positive


def _log_terms(log_peak: Array, shape: Array) -> tuple[Array, Array]:
    """Return the counts j, on a new first axis, and the logs of ``z**j / (j! Gamma(j shape))``.

    The largest term is near j = exp(`log_peak`), which determines z.
    """
    xp = namespace(log_peak)
    peak, log_z = xp.exp(log_peak), (1 + shape) * log_peak + shape * xp.log(shape)
    variance = peak / (1 + shape)
    n_terms = float(xp.max(peak + _SERIES_STDS * xp.sqrt(variance))) + _SERIES_MARGIN

    def log_term(count: Array, shape: Array, log_z: Array) -> Array:
        return count * log_z - (sf.gammaln(count + 1) + sf.gammaln(count * shape))

    if not n_terms <= _MOST_TERMS:
        counts, stride = _spaced_counts(peak, variance)
        counts = xp.moveaxis(counts, -1, 0)
        return counts, log_term(counts, shape, log_z) + xp.log(stride[..., 0])
    # All rows share these counts, so the gamma functions cost nothing.
    counts = xp.reshape(like(np.arange(1, int(n_terms) + 1), peak), (-1,) + (1,) * peak.ndim)
    return counts, log_term(counts, shape, log_z)


class Tweedie(Likelihood):
    """Amounts that are zero or positive, whose variance is ``dispersion * mean**power``.

    Parameters
    ----------
    power : float between 1 and 2, default=None
    dispersion : float, default=None
        `None` learns each of them.
    """

    link = "log"

    def __init__(self, power: float | None = None, dispersion: float | None = None) -> None:
        self.power = power
        self.dispersion = dispersion

    _model = TweedieModel

    def _given_values(self) -> dict[str, Any]:
        values = super()._given_values()
        if not 1 < values.get("power", 1.5) < 2:
            raise ValueError(
                f"likelihood__power must be None, or lie between 1 and 2; got {self.power!r}. For "
                "a power of 1 use 'poisson', and for 2 use 'gamma'."
            )
        return values
