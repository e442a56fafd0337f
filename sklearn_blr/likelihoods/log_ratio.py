"""The distribution of the log of a ratio of gamma variables, plus a normal variable.

Every predictive distribution under a log link reduces to this one. The log of a gamma-distributed y
has this form directly. A count is related to it by the time of its k-th event, which is
gamma-distributed. The denominator is the random rate of a negative binomial.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import hermite_rule
from sklearn_blr.likelihoods.integration import LOG_CUTOFF, MAX_EXPONENT

# Above this shape, Stirling's series is more accurate than the exact formula, whose terms cancel.
_STIRLING_SHAPE = 100
# Below minus this exponent, exp comes close to underflow, so the cdfs use their leading terms.
_TAIL_EXPONENT = 600.0
# Gauss-Hermite nodes for the density, where it is almost log-linear across the normal's range.
_FEW_NODES = 6
# So few nodes suffice within three limits. The first is on the normal's standard deviation.
_EASY_STD = 0.2
# The second is on the slope of T's log density, in nats for each such standard deviation.
_EASY_SLOPE = 1.0
# The third is on the change in that slope, from one standard deviation below to one above.
_EASY_SLOPE_CHANGE = 0.1
# The sizes of the next three rules trade the accuracy of the cdf against the time for each row.
# This grid spans the range of T, from 0 at its lower end to 1 at its upper end.
_RATIO_GRID = np.linspace(0, 1, 56)
# This grid spans a standard normal, out to where its log density has fallen by `LOG_CUTOFF`.
_NORMAL_GRID = np.linspace(-6.3, 6.3, 64)
# Nodes and weights over the normal, for a cdf of T that is smooth on the normal's scale.
_SMOOTH_RULE = np.polynomial.hermite_e.hermegauss(12)
# Nodes and weights over the normal for any other cdf, where even spacing is the more accurate.
_SHARP_RULE = (_NORMAL_GRID, np.exp(-(_NORMAL_GRID**2) / 2))
# The smooth rule applies if the normal's standard deviation is below this share of T's width.
_SMOOTH_SHARE = 0.6
# Otherwise the grid over T applies, if it has this many nodes in the normal's standard deviation.
_NODES_PER_STD = 5
# That grid also applies if its step is below this, which resolves the steep edge of T's density.
_EDGE_STEP = 0.7
# Below this log of a gamma's quantile, the first term of the cdf's series is accurate, and it
# cannot underflow.
_SMALL_LOG_QUANTILE = -30
# Bisections that locate the integrand's mode to the precision of float64.
_MODE_BISECTIONS = 60
# The integrand's width is sought in a range of this many units of its log.
_LOG_WIDTH_RANGE = 32
# Bisections of that range, which give the width to about 3%. That is enough to place nodes.
_WIDTH_BISECTIONS = 10


def log_peak(shape: Array) -> Array:
    """Return the log density of log(G) at its mode 0, for a gamma G with mean 1 and this shape."""
    xp = namespace(shape)
    series = 0.5 * xp.log(shape / (2 * math.pi)) - 1 / (12 * shape) + 1 / (360 * shape**3)
    return xp.where(
        shape > _STIRLING_SHAPE, series, shape * (xp.log(shape) - 1) - sf.gammaln(shape)
    )


def _bisect(is_below: Callable[[Array], Array], low: Array, high: Array, n_steps: int) -> Array:
    """Return the point between `low` and `high` at which `is_below` turns false, elementwise."""
    xp = namespace(low)
    for _ in range(n_steps):
        middle = (low + high) / 2
        up = is_below(middle)
        low, high = xp.where(up, middle, low), xp.where(up, high, middle)
    return high


@dataclass(frozen=True)
class LogRatio:
    """The distribution of T = log(G / H), for independent gamma variables G and H of mean 1.

    G has this `shape`. H has the variance `dispersion`, and is the constant 1 if that is 0.
    `shape`, and the arguments and results of the public methods, have the shape (n, 1).
    """

    shape: Array
    dispersion: float = 0.0

    def _log_kernel(self, t: Array) -> Array:
        """Return the log density of T at t, minus its value at the mode 0."""
        xp = namespace(t)
        shape = self.shape
        if not self.dispersion:
            return shape * (t - xp.expm1(t))
        # Swapping G and H negates T. With the smaller shape first, the two terms do not cancel.
        other = 1 / self.dispersion
        t = xp.where(shape < other, t, -t)
        smaller = xp.minimum(shape, other)
        capped = xp.minimum(t, MAX_EXPONENT)
        log_denominator = xp.log1p(smaller / (shape + other) * xp.expm1(capped)) + (t - capped)
        return smaller * t - (shape + other) * log_denominator

    def _slope(self, t: Array) -> Array:
        """Return the derivative of T's log density at t."""
        xp = namespace(t)
        t = xp.minimum(t, _TAIL_EXPONENT)
        return -xp.expm1(t) / (1 / self.shape + self.dispersion * xp.exp(t))

    def _cdf(self, t: Array) -> Array:
        """Return P(T <= t), which is an incomplete gamma or beta function."""
        xp = namespace(t)
        shape = self.shape
        if not self.dispersion:
            # Where exp(t) would underflow, use the first term of the incomplete gamma's series.
            first = xp.exp(shape * (t + xp.log(shape)) - sf.gammaln(shape + 1))
            return xp.where(t < -_TAIL_EXPONENT, first, sf.gammainc(shape, shape * xp.exp(t)))
        other = xp.full_like(shape, 1 / self.dispersion)
        logit = t + xp.log(shape * self.dispersion)
        left = logit < 0
        first, second = xp.where(left, shape, other), xp.where(left, other, shape)
        tail = sf.betainc(first, second, sf.expit(-xp.abs(logit)))
        if bool(xp.any(xp.abs(logit) > _TAIL_EXPONENT)):  # Use the leading term here too.
            leading = xp.exp(-first * xp.abs(logit) - sf.betaln(first, second)) / first
            tail = xp.where(xp.abs(logit) > _TAIL_EXPONENT, leading, tail)
        return xp.where(left, tail, 1 - tail)

    def _range(self) -> tuple[Array, Array]:
        """Return the values of T beyond which its density is negligible."""
        xp = namespace(self.shape)
        body = xp.sqrt(2 * LOG_CUTOFF * (1 / self.shape + self.dispersion))
        return -body - LOG_CUTOFF / self.shape, body + LOG_CUTOFF * self.dispersion

    def convolved_cdf(self, x: Array, sd: Array) -> Array:
        """Return ``P(T + sd * Z <= x)`` for a standard normal Z.

        Each row integrates over T or over Z, whichever gives the smoother integrand.
        """
        xp = namespace(x)
        low, high = self._range()
        step = (high - low) / (_RATIO_GRID.size - 1)
        # T's width counts as at most 1, because even a wide T has one edge that steep.
        smooth = sd < _SMOOTH_SHARE * xp.sqrt(xp.minimum(1 / self.shape + self.dispersion, 1.0))
        over_ratio = ~smooth & (step < xp.maximum(sd / _NODES_PER_STD, _EDGE_STEP))
        result = xp.zeros_like(x)
        for rows, rule in (
            (smooth, _SMOOTH_RULE),
            (over_ratio, None),
            (~smooth & ~over_ratio, _SHARP_RULE),
        ):
            if not bool(xp.any(rows)):
                continue
            ratio = LogRatio(self.shape[rows][:, None], self.dispersion)
            at, normal_std = x[rows][:, None], sd[rows][:, None]
            if rule is None:
                t = low[rows][:, None] + (high - low)[rows][:, None] * like(_RATIO_GRID, x)
                values, weights = sf.normal_cdf((at - t) / normal_std), xp.exp(ratio._log_kernel(t))
            else:
                values, weights = ratio._cdf(at + normal_std * like(rule[0], x)), like(rule[1], x)
            mean = xp.sum(values * weights, axis=1) / xp.sum(weights, axis=-1)
            result[rows] = xp.minimum(mean, 1.0)
        return result

    def convolved_logpdf(self, x: Array, sd: Array) -> Array:
        """Return the log density of ``T + sd * Z`` at x, for a standard normal Z."""
        xp = namespace(x)
        nodes, weights = hermite_rule(_FEW_NODES, x)
        slopes = self._slope(x + sd * like([-1.0, 1.0], x)) * sd
        is_easy = (
            (sd < _EASY_STD)
            & (xp.abs(slopes[:, :1]) < _EASY_SLOPE)
            & (slopes[:, :1] - slopes[:, 1:] < _EASY_SLOPE_CHANGE)
        )
        total = self._log_kernel(x)
        total += xp.log(xp.exp(self._log_kernel(x + sd * nodes) - total) @ weights)[:, None]
        if not bool(xp.all(is_easy)):
            rows = ~is_easy
            ratio = LogRatio(self.shape[rows][:, None], self.dispersion)
            total[rows] = ratio._log_convolved_kernel(x[rows][:, None], sd[rows][:, None])[:, 0]
        total += log_peak(self.shape)
        if self.dispersion:
            other = xp.full_like(x, 1 / self.dispersion)
            total += log_peak(other) - log_peak(self.shape + other)
        return total

    def _log_convolved_kernel(self, x: Array, sd: Array) -> Array:
        """Return the log of the expectation of ``exp(_log_kernel(x + sd * Z))``.

        The integrand is log-concave. Bisection finds its mode and its range, and the trapezoid rule
        integrates over that range.
        """
        xp = namespace(x)

        def log_integrand(z: Array) -> Array:
            return self._log_kernel(x + sd * z) - z**2 / 2

        bound = xp.minimum(xp.abs(x) / xp.maximum(sd, 1e-300), sd * xp.abs(self._slope(x)))
        mode = _bisect(lambda z: sd * self._slope(x + sd * z) > z, -bound, bound, _MODE_BISECTIONS)
        top = log_integrand(mode)
        sides = like([-1.0, 1.0], x)
        furthest = xp.zeros_like(mode * sides) + 0.5 * math.log(2 * LOG_CUTOFF)
        log_widths = _bisect(
            lambda r: log_integrand(mode + sides * xp.exp(r)) > top - LOG_CUTOFF,
            furthest - _LOG_WIDTH_RANGE,
            furthest,
            _WIDTH_BISECTIONS,
        )
        low, high = xp.exp(log_widths[:, :1]), xp.exp(log_widths[:, 1:])
        step = (low + high) / (_NORMAL_GRID.size - 1)
        nodes = mode - low + step * like(np.arange(_NORMAL_GRID.size), x)
        total = sf.log_sum_exp(log_integrand(nodes), axis=1) + xp.log(step / math.sqrt(2 * math.pi))
        return xp.where(xp.isfinite(total), total, top)


def rough_log_amounts(levels: Array, center: Array, sd: Array, dispersion: Array) -> Array:
    """Return approximate quantiles (n, levels) of f + log(G).

    f is normal with the mean `center` and this `sd`. G is gamma with mean 1 and the variance
    `dispersion`, which is a number or a host array (n, 1).
    """
    log_quantiles = np.zeros(levels.size + 1)
    if np.any(dispersion):
        shape = 1 / np.asarray(dispersion)
        wanted = np.append(levels, 0.5)
        small = (np.log(wanted) + sf.gammaln(shape + 1)) / shape
        exact = np.log(sf.gammaincinv(shape, wanted))
        log_quantiles = np.where(small < _SMALL_LOG_QUANTILE, small, exact) - np.log(shape)
    # The standard deviations of f and of log(G) add in quadrature. A small shape makes log(G) very
    # skewed, so its standard deviation is estimated at each level, and capped at 1.
    z = sf.normal_ppf(levels)
    local = np.minimum(
        np.abs(log_quantiles[..., :-1] - log_quantiles[..., -1:]) / np.maximum(np.abs(z), 1e-9), 1.0
    )
    gamma_std = like(local, sd)
    return (
        center
        + like(log_quantiles[..., :-1], sd)
        + like(z, sd) * (namespace(sd).hypot(sd, gamma_std) - gamma_std)
    )
