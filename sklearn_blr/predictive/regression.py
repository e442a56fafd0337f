"""The predictive distribution of a real target."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, Device, as_float, checks, device_of, like, namespace, to_host
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.predictive.arguments import central_levels, check_levels, one_per_row
from sklearn_blr.predictive.device import on_own_device

# Past this a Student-t is a normal to six digits, and its normaliser starts to lose them.
_MAX_DOF = 1e7


def student_dof(noise_dof: float, variance: Array, noise_dependent: Array) -> Array:
    """Degrees of freedom when only part of a variance scales with the uncertain noise variance.

    As in Satterthwaite's rule, they match the variance of that variance.
    """
    xp = namespace(variance)
    share = noise_dependent / xp.maximum(variance, 1e-300)
    return 2 + (noise_dof - 2) / xp.maximum(share**2, (noise_dof - 2) / _MAX_DOF)


class RegressionDistribution:
    """For each of n rows, the distribution of a new y.

    Under a Gaussian likelihood it is Student-t if the noise was learnt, else normal. For counts,
    quantiles are whole numbers and `logpdf` is the log of the mass.

    Results have shape (n,) unless stated, in the array type, device and dtype of X.
    """

    # Where the support starts, the gap between its values, and whether the tails allow a CRPS.
    _lowest, _unit, _has_crps = -math.inf, 0, True
    _n_knots = 11  # Quantiles that split a numerical CRPS. Heavier tails need more.

    def __init__(
        self,
        mean: Array,
        epistemic_variance: Array,
        noise_variance: float,
        dof: Array | None,
        dtype: str = "float64",
    ) -> None:
        self._mean, self._epistemic_variance = mean, epistemic_variance
        self._dof, self._dtype = dof, dtype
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
        xp = namespace(values)
        with np.errstate(over="ignore"):
            return xp.astype(values, getattr(xp, self._dtype))

    @on_own_device
    def mean(self) -> Array:
        """The predictive mean."""
        return self._result(self._mean)

    @on_own_device
    def std(self) -> Array:
        """The standard deviation of a new y, noise included."""
        return self._result(self._std)

    @on_own_device
    def epistemic_std(self) -> Array:
        """The standard deviation of y's expected value: the part that more data would shrink."""
        return self._result(namespace(self._mean).sqrt(self._epistemic_variance))

    def _values(self, y: Any, *, finite: bool = False) -> Array:
        values = one_per_row(y, len(self)).astype(np.float64)
        if np.isnan(values).any():
            raise ValueError("y contains NaN. Drop those rows.")
        if finite and np.isinf(values).any():
            raise ValueError("y contains infinity. Drop those rows.")
        return like(values, self._mean)

    def _standardize(self, y: Any, *, finite: bool = False) -> Array:
        return (self._values(y, finite=finite) - self._mean) / self._scale

    def _cdf_at(self, y: Array, rows: Array) -> Array:
        """The cdf of row ``rows[i]`` at ``y[i]``."""
        xp = namespace(y)
        gap, scale = y - xp.take(self._mean, rows), xp.take(self._scale, rows)
        z = xp.where((gap == 0) & (scale == 0), math.inf, gap / scale)
        return (
            sf.normal_cdf(z) if self._dof is None else sf.student_cdf(xp.take(self._dof, rows), z)
        )

    def _rough_quantiles(self, levels: Array, rows: Array) -> Array:
        """``(rows, levels, components)``, for levels on the host. They need only be near."""
        xp, z = namespace(self._mean), like(sf.normal_ppf(levels), self._mean)
        mean, scale = (xp.take(part, rows)[:, None] for part in (self._mean, self._scale))
        if self._dof is not None:
            # An approximation, as the exact quantile costs more than the search it starts.
            dof = xp.take(self._dof, rows)[:, None]
            z = xp.sign(z) * xp.sqrt(dof * xp.expm1(xp.minimum(z**2 / (dof - 0.5), 600.0)))
        return (mean + scale * z)[..., None]

    def _unit_cdf(self, z: Array) -> Array:
        return sf.normal_cdf(z) if self._dof is None else sf.student_cdf(self._dof, z)

    def _unit_logpdf(self, z: Array) -> Array:
        xp, dof = namespace(z), self._dof
        if dof is None:
            return -0.5 * (z**2 + math.log(2 * math.pi))
        normalizer = _log_gamma_ratio(dof / 2) - 0.5 * xp.log(math.pi * dof)
        return normalizer - (dof + 1) / 2 * xp.log1p(z**2 / dof)

    @on_own_device
    def cdf(self, y: Any) -> Array:
        """The probability of at most `y`, a scalar or one value for each row."""
        return self._result(self._unit_cdf(self._standardize(y)))

    @on_own_device
    def logpdf(self, y: Any) -> Array:
        """The log density at `y`, a scalar or one value for each row."""
        log_scale = namespace(self._mean).log(self._scale)
        return self._result(self._unit_logpdf(self._standardize(y)) - log_scale)

    @on_own_device
    def crps(self, y: Any) -> Array:
        """The continuous ranked probability score at `y`, in its units. Lower is better."""
        xp, dof, z = namespace(self._mean), self._dof, self._standardize(y, finite=True)
        # E|Y - y| - E|Y - Y'| / 2, in closed form (Jordan, Krueger and Lerch, 2019).
        tail, half_gap = 2 * xp.exp(self._unit_logpdf(z)), 1 / math.sqrt(math.pi)
        if dof is not None:
            tail = tail * (dof + z**2) / (dof - 1)
            ratio = xp.exp(2 * _log_gamma_ratio(dof / 2) - _log_gamma_ratio(dof - 0.5))
            half_gap = half_gap * 2 * xp.sqrt(dof) / (dof - 1) * ratio
        return self._result(self._scale * (z * (2 * self._unit_cdf(z) - 1) + tail - half_gap))

    @on_own_device
    def ppf(self, q: Any) -> Array:
        """Quantiles. A 1-D `q` adds a last axis."""
        levels = check_levels(q)
        xp, row = namespace(self._mean), like(levels.reshape(1, -1), self._mean)
        z = sf.normal_ppf(row)
        if self._dof is not None:
            z = xp.where(xp.isinf(z), z, sf.student_ppf(self._dof[:, None], row))
        scale = self._scale[:, None]
        quantiles = self._mean[:, None] + scale * xp.where(scale > 0, z, 0.0)
        return self._result(quantiles if levels.ndim else quantiles[:, 0])

    @on_own_device
    def interval(self, coverage: float = 0.9) -> tuple[Array, Array]:
        """The central interval that holds this share of each distribution: ``(low, high)``."""
        bounds = self.ppf(central_levels(coverage))
        return bounds[:, 0], bounds[:, 1]

    @on_own_device
    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Draws of shape (n, n_samples), independent between rows."""
        rng, shape = generator(random_state), (len(self), checks.count("n_samples", n_samples))
        if self._dof is None:
            z = rng.standard_normal(shape)
        else:
            z = rng.standard_t(to_host(self._dof)[:, None], shape)
        draws = self._mean[:, None] + self._scale[:, None] * like(z, self._mean)
        return as_float(draws, self._dtype)


def _log_gamma_ratio(x: Array) -> Array:
    """log(Gamma(x + 1/2) / Gamma(x)). For large x the difference cancels, and a series is exact."""
    xp = namespace(x)
    series = 0.5 * xp.log(x) - 1 / (8 * x) + 1 / (192 * x**3)
    return xp.where(x > 200, series, sf.gammaln(x + 0.5) - sf.gammaln(x))
