"""The predictive distribution of a real target."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, Device, as_float, checks, device_of, like, namespace, to_host
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.checks import real_target
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.data.dask import column_in_memory
from sklearn_blr.data.target import check_bounds, values_of
from sklearn_blr.predictive.arguments import central_levels, check_levels, one_per_row
from sklearn_blr.predictive.device import on_own_device

# The cap on the degrees of freedom. Beyond it a Student-t equals a normal to about six digits, and
# its normalising constant starts to lose digits to rounding.
_MAX_DOF = 1e7
# Above this argument, `_log_gamma_ratio` uses its asymptotic series. The first omitted term is then
# below 1e-14, which is less than the rounding error of a difference of log-gammas.
_SERIES_FROM = 200


def student_dof(noise_dof: float, variance: Array, noise_dependent: Array) -> Array:
    """Return the degrees of freedom of each row's Student-t predictive distribution.

    Only the part `noise_dependent` of the `variance` scales with the uncertain noise variance. As
    in Satterthwaite's approximation, the degrees of freedom are chosen to match the uncertainty of
    the total variance.
    """
    xp = namespace(variance)
    share = noise_dependent / xp.maximum(variance, 1e-300)
    return 2 + (noise_dof - 2) / xp.maximum(share**2, (noise_dof - 2) / _MAX_DOF)


class RegressionDistribution:
    """The distribution of a new y at each of n rows.

    Under a Gaussian likelihood the distribution is Student-t if the noise was learnt, and
    otherwise normal. For counts, quantiles are whole numbers and `logpdf` is the log probability.

    Results have shape (n,) unless stated, in the array type, device and dtype of X.
    """

    _lowest = -math.inf  # The lower end of the support.
    _highest: Array = math.inf  # The upper end: a number, or one for each row, (n, 1).
    _has_extra_zeros = False  # Whether zero has a probability, although y is otherwise continuous.
    _unit = 0  # The gap between possible values: 1 for counts, and 0 for a continuous y.
    _has_crps = True  # Whether the tails are light enough for the CRPS to be finite.
    # The number of quantiles that split the integral of a numerical CRPS. Eleven puts one at each
    # whole normal score from -5 to 5. Heavier tails need more.
    _n_knots = 11

    def __init__(
        self,
        mean: Array,
        epistemic_variance: Array,
        noise_variance: Array,
        dof: Array | None,
        dtype: str = "float64",
    ) -> None:
        self._mean = mean
        self._epistemic_variance = epistemic_variance
        self._dof = dof  # The degrees of freedom of each row, or None for a normal.
        self._dtype = dtype
        xp = namespace(mean)
        self._std = xp.sqrt(epistemic_variance + noise_variance)
        self._scale = self._std if dof is None else self._std * xp.sqrt(1 - 2 / dof)

    @property
    def _device(self) -> Device:
        return device_of(self._mean)

    def __len__(self) -> int:
        return self._mean.shape[0]

    def __repr__(self) -> str:
        family = "normal" if self._dof is None else "Student-t"
        return f"RegressionDistribution({family}, {len(self)} rows)"

    def _result(self, values: Array) -> Array:
        """Return a copy of `values` in the dtype of the results."""
        xp = namespace(values)
        with np.errstate(over="ignore"):
            return xp.astype(values, getattr(xp, self._dtype))

    @on_own_device
    def mean(self) -> Array:
        """Return the predictive mean."""
        return self._result(self._mean)

    @on_own_device
    def std(self) -> Array:
        """Return the standard deviation of a new y, including the noise."""
        return self._result(self._std)

    @on_own_device
    def epistemic_std(self) -> Array:
        """Return the standard deviation of y's expected value, which more data would shrink."""
        return self._result(namespace(self._mean).sqrt(self._epistemic_variance))

    def _values(self, y: Any, *, finite: bool = False) -> Array:
        """Check `y`, and return one value for each row on the distribution's device."""
        if (y := column_in_memory("y", y)).shape == (len(self), 2):
            raise ValueError(
                "Only logpdf and log_density_scorer take the two bounds of a censored y. Here, "
                "give one value for each row."
            )
        values = real_target(one_per_row(y, len(self)))
        if np.isnan(values).any():
            raise ValueError("y contains NaN. Drop those rows.")
        if finite and np.isinf(values).any():
            raise ValueError("y contains infinity. Drop those rows.")
        return like(values, self._mean)

    def _standardize(self, y: Any, *, finite: bool = False) -> Array:
        return (self._values(y, finite=finite) - self._mean) / self._scale

    def _cdf_at(self, y: Array, rows: Array) -> Array:
        """Return the cdf of row ``rows[i]`` at ``y[i]``, for each i."""
        xp = namespace(y)
        gap = y - xp.take(self._mean, rows)
        scale = xp.take(self._scale, rows)
        z = xp.where((gap == 0) & (scale == 0), math.inf, gap / scale)
        return (
            sf.normal_cdf(z) if self._dof is None else sf.student_cdf(xp.take(self._dof, rows), z)
        )

    def _rough_quantiles(self, levels: Array, rows: Array) -> Array:
        """Return approximate quantiles of each component, of shape (rows, levels, components).

        They serve as starting points and knots for numerical methods. `levels` is on the host.
        """
        xp = namespace(self._mean)
        z = like(sf.normal_ppf(levels), self._mean)
        mean, scale = (xp.take(part, rows)[:, None] for part in (self._mean, self._scale))
        if self._dof is not None:
            # Approximate the Student-t quantile, because the exact one costs more than the search
            # that it starts. The cap on the exponent prevents overflow.
            dof = xp.take(self._dof, rows)[:, None]
            z = xp.sign(z) * xp.sqrt(dof * xp.expm1(xp.minimum(z**2 / (dof - 0.5), 600.0)))
        return (mean + scale * z)[..., None]

    def _standard_cdf(self, z: Array) -> Array:
        return sf.normal_cdf(z) if self._dof is None else sf.student_cdf(self._dof, z)

    def _standard_logpdf(self, z: Array) -> Array:
        xp, dof = namespace(z), self._dof
        if dof is None:
            return -0.5 * (z**2 + math.log(2 * math.pi))
        normalizer = _log_gamma_ratio(dof / 2) - 0.5 * xp.log(math.pi * dof)
        return normalizer - (dof + 1) / 2 * xp.log1p(z**2 / dof)

    @on_own_device
    def cdf(self, y: Any) -> Array:
        """Return the probability of at most `y`, which is a scalar or one value for each row."""
        return self._result(self._standard_cdf(self._standardize(y)))

    def _level_range(self, y: Array) -> tuple[Array, Array]:
        """Return the probabilities of less than each y, and of at most that y.

        y is in a form of `data.target`. If it is censored, they are those at its two bounds.
        """
        if y.shape[1:] == (3,):
            return self.cdf(y[:, 1]), self.cdf(y[:, 2])
        y, mass = values_of(y), self.cdf(values_of(y))
        if self._has_extra_zeros and not self._unit:
            return mass * like(to_host(y) > 0, mass), mass
        return self.cdf(y - self._unit) if self._unit else mass, mass

    def _log_density(self, y: Array) -> Array:
        log_scale = namespace(y).log(self._scale)
        return self._standard_logpdf((y - self._mean) / self._scale) - log_scale

    def _log_mass(self, low: Array, high: Array, mass: Array) -> Array:
        """Return the log of `mass`, which is the probability between `low` and `high`."""
        return namespace(mass).log(namespace(mass).maximum(mass, 0.0))

    def _log_between(self, low: Array, high: Array) -> Array:
        """Return the log probability between two bounds, or the log density at equal ones."""
        xp, rows = namespace(low), self._device.move(np.arange(len(self)))
        is_seen = low == high
        mass = self._blocked_cdf(high, rows) - self._blocked_cdf(low - self._unit, rows)
        low = xp.where(low <= self._lowest, -math.inf, low)
        logs = self._log_mass(low, high, xp.where(is_seen, 1.0, mass))
        return xp.where(is_seen, self._log_density(xp.where(is_seen, high, self._mean)), logs)

    def _blocked_cdf(self, y: Array, rows: Array) -> Array:
        return self._cdf_at(y, rows)

    @on_own_device
    @np.errstate(all="ignore")
    def logpdf(self, y: Any) -> Array:
        """Return the log density at `y`, which is a scalar or one value for each row.

        If y has two columns, they are lower and upper bounds, as for `likelihoods.Censored`. A row
        whose bounds differ then gets the log probability of that interval.
        """
        y = column_in_memory("y", y)
        if y.shape != (len(self), 2):
            return self._result(self._log_density(self._values(y)))
        check_bounds(y := real_target(y))
        return self._result(self._log_between(*(self._values(bound) for bound in y.T)))

    @on_own_device
    def crps(self, y: Any) -> Array:
        """Return the continuous ranked probability score at `y`, in its units. Lower is better."""
        xp, dof = namespace(self._mean), self._dof
        z = self._standardize(y, finite=True)
        # E|Y - y| - E|Y - Y'| / 2, in closed form (Jordan, Krueger and Lerch, 2019).
        tail = 2 * xp.exp(self._standard_logpdf(z))
        half_gap = 1 / math.sqrt(math.pi)
        if dof is not None:
            tail = tail * (dof + z**2) / (dof - 1)
            ratio = xp.exp(2 * _log_gamma_ratio(dof / 2) - _log_gamma_ratio(dof - 0.5))
            half_gap = half_gap * 2 * xp.sqrt(dof) / (dof - 1) * ratio
        return self._result(self._scale * (z * (2 * self._standard_cdf(z) - 1) + tail - half_gap))

    @on_own_device
    def ppf(self, q: Any) -> Array:
        """Return the quantiles at level `q`. A 1-D `q` adds a last axis."""
        levels = check_levels(q)
        xp = namespace(self._mean)
        row = like(levels.reshape(1, -1), self._mean)
        z = sf.normal_ppf(row)
        if self._dof is not None:
            z = xp.where(xp.isinf(z), z, sf.student_ppf(self._dof[:, None], row))
        scale = self._scale[:, None]
        quantiles = self._mean[:, None] + scale * xp.where(scale > 0, z, 0.0)
        return self._result(quantiles if levels.ndim else quantiles[:, 0])

    @on_own_device
    def interval(self, coverage: float = 0.9) -> tuple[Array, Array]:
        """Return the central interval ``(low, high)`` that holds the probability `coverage`."""
        bounds = self.ppf(central_levels(coverage))
        return bounds[:, 0], bounds[:, 1]

    @on_own_device
    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Return draws of shape (n, n_samples), which are independent between rows."""
        rng = generator(random_state)
        shape = (len(self), checks.count("n_samples", n_samples))
        if self._dof is None:
            z = rng.standard_normal(shape)
        else:
            z = rng.standard_t(to_host(self._dof)[:, None], shape)
        draws = self._mean[:, None] + self._scale[:, None] * like(z, self._mean)
        return as_float(draws, self._dtype)


def _log_gamma_ratio(x: Array) -> Array:
    """Return log(Gamma(x + 1/2) / Gamma(x)), without cancellation for large x."""
    xp = namespace(x)
    series = 0.5 * xp.log(x) - 1 / (8 * x) + 1 / (192 * x**3)
    return xp.where(x > _SERIES_FROM, series, sf.gammaln(x + 0.5) - sf.gammaln(x))
