"""The log of a ratio of gamma variables, plus a normal one.

Under a log link every likelihood here reduces to it: a gamma amount directly, and a count through
the gamma-distributed time of its k-th event.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import hermite_rule
from sklearn_blr.likelihoods.integration import DEPTH

_FEW_NODES = 6
_RATIO_GRID, _NORMAL_GRID = np.linspace(0, 1, 56), np.linspace(-6.3, 6.3, 64)
# Rules as nodes and weights, for a noise that is smooth or sharp beside the normal.
_SMOOTH_RULE = np.polynomial.hermite_e.hermegauss(12)
_SHARP_RULE = (_NORMAL_GRID, np.exp(-(_NORMAL_GRID**2) / 2))


def log_peak(shape: Array) -> Array:
    """The log density of log(G) at 0, for G gamma with mean 1. Stirling's series keeps digits."""
    xp = namespace(shape)
    series = 0.5 * xp.log(shape / (2 * math.pi)) - 1 / (12 * shape) + 1 / (360 * shape**3)
    return xp.where(shape > 100, series, shape * (xp.log(shape) - 1) - sf.gammaln(shape))


def _bisect(rises: Callable[[Array], Array], low: Array, high: Array, n_steps: int) -> Array:
    xp = namespace(low)
    for _ in range(n_steps):
        middle = (low + high) / 2
        up = rises(middle)
        low, high = xp.where(up, middle, low), xp.where(up, high, middle)
    return high


@dataclass(frozen=True)
class LogRatio:
    """T = log(G / H), for gamma variables of mean 1. G has `shape`, H the variance `dispersion`.

    `shape` and all arguments and results are columns, ``(n, 1)``.
    """

    shape: Array
    dispersion: float = 0.0

    def _log_kernel(self, t: Array) -> Array:
        """The log density, less its peak at t = 0."""
        xp, shape = namespace(t), self.shape
        if not self.dispersion:
            return shape * (t - xp.expm1(t))
        # Written from the smaller shape's side, the two terms do not cancel.
        other = 1 / self.dispersion
        t, smaller = xp.where(shape < other, t, -t), xp.minimum(shape, other)
        capped = xp.minimum(t, 700.0)
        bend = xp.log1p(smaller / (shape + other) * xp.expm1(capped)) + (t - capped)
        return smaller * t - (shape + other) * bend

    def _slope(self, t: Array) -> Array:
        xp = namespace(t)
        t = xp.minimum(t, 600.0)
        return -xp.expm1(t) / (1 / self.shape + self.dispersion * xp.exp(t))

    def _cdf(self, t: Array) -> Array:
        xp, shape = namespace(t), self.shape
        if not self.dispersion:
            # The series' first term, where its argument would underflow.
            first = xp.exp(shape * (t + xp.log(shape)) - sf.gammaln(shape + 1))
            return xp.where(t < -600, first, sf.gammainc(shape, shape * xp.exp(t)))
        other, logit = xp.full_like(shape, 1 / self.dispersion), t + xp.log(shape * self.dispersion)
        left = logit < 0
        first, second = xp.where(left, shape, other), xp.where(left, other, shape)
        tail = sf.betainc(first, second, sf.expit(-xp.abs(logit)))
        if bool(xp.any(xp.abs(logit) > 600)):  # Likewise.
            leading = xp.exp(-first * xp.abs(logit) - sf.betaln(first, second)) / first
            tail = xp.where(xp.abs(logit) > 600, leading, tail)
        return xp.where(left, tail, 1 - tail)

    def _ends(self) -> tuple[Array, Array]:
        xp = namespace(self.shape)
        body = xp.sqrt(2 * DEPTH * (1 / self.shape + self.dispersion))
        return -body - DEPTH / self.shape, body + DEPTH * self.dispersion

    def blurred_cdf(self, x: Array, sd: Array) -> Array:
        """P(T + sd Z <= x), by nodes over whichever of T and Z leaves a smooth integrand."""
        xp = namespace(x)
        low, high = self._ends()
        step = (high - low) / (_RATIO_GRID.size - 1)
        # However wide T is, its density has an edge no wider than 1.
        smooth = sd < 0.6 * xp.sqrt(xp.minimum(1 / self.shape + self.dispersion, 1.0))
        narrow = ~smooth & (step < xp.maximum(sd / 5, 0.7))
        result = xp.zeros_like(x)
        for rows, rule in (
            (smooth, _SMOOTH_RULE),
            (narrow, None),
            (~smooth & ~narrow, _SHARP_RULE),
        ):
            if not bool(xp.any(rows)):
                continue
            ratio = LogRatio(self.shape[rows][:, None], self.dispersion)
            at, spread = x[rows][:, None], sd[rows][:, None]
            if rule is None:
                t = low[rows][:, None] + (high - low)[rows][:, None] * like(_RATIO_GRID, x)
                values, weights = sf.normal_cdf((at - t) / spread), xp.exp(ratio._log_kernel(t))
            else:
                values, weights = ratio._cdf(at + spread * like(rule[0], x)), like(rule[1], x)
            mean = xp.sum(values * weights, axis=1) / xp.sum(weights, axis=-1)
            result[rows] = xp.minimum(mean, 1.0)
        return result

    def blurred_logpdf(self, x: Array, sd: Array) -> Array:
        """The log density of T + sd Z. Where the blur is slight, a few fixed nodes do."""
        xp, nodes, weights = namespace(x), *hermite_rule(_FEW_NODES, x)
        ends = self._slope(x + sd * like([-1.0, 1.0], x)) * sd
        is_slight = (sd < 0.2) & (xp.abs(ends[:, :1]) < 1) & (ends[:, :1] - ends[:, 1:] < 0.1)
        total = self._log_kernel(x)
        total += xp.log(xp.exp(self._log_kernel(x + sd * nodes) - total) @ weights)[:, None]
        if not bool(xp.all(is_slight)):
            rows = ~is_slight
            ratio = LogRatio(self.shape[rows][:, None], self.dispersion)
            total[rows] = ratio._log_blurred_kernel(x[rows][:, None], sd[rows][:, None])[:, 0]
        total += log_peak(self.shape)
        if self.dispersion:
            other = xp.full_like(x, 1 / self.dispersion)
            total += log_peak(other) - log_peak(self.shape + other)
        return total

    def _log_blurred_kernel(self, x: Array, sd: Array) -> Array:
        """The integrand is log-concave, so nodes can follow it."""
        xp = namespace(x)

        def height(z: Array) -> Array:
            return self._log_kernel(x + sd * z) - z**2 / 2

        bound = xp.minimum(xp.abs(x) / xp.maximum(sd, 1e-300), sd * xp.abs(self._slope(x)))
        mode = _bisect(lambda z: sd * self._slope(x + sd * z) > z, -bound, bound, 60)
        top, sides = height(mode), like([-1.0, 1.0], x)
        furthest = xp.zeros_like(mode * sides) + 0.5 * math.log(2 * DEPTH)
        reach = _bisect(
            lambda r: height(mode + sides * xp.exp(r)) > top - DEPTH, furthest - 32, furthest, 10
        )
        low, high = xp.exp(reach[:, :1]), xp.exp(reach[:, 1:])
        step = (low + high) / (_NORMAL_GRID.size - 1)
        nodes = mode - low + step * like(np.arange(_NORMAL_GRID.size), x)
        total = sf.log_sum_exp(height(nodes), axis=1) + xp.log(step / math.sqrt(2 * math.pi))
        return xp.where(xp.isfinite(total), total, top)


def rough_log_amounts(levels: Array, center: Array, sd: Array, dispersion: float) -> Array:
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
