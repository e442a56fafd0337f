"""Quantiles and the CRPS of a distribution that has only a cdf in hand."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, clip, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.predictive.arguments import check_levels
from sklearn_blr.predictive.device import on_own_device
from sklearn_blr.predictive.regression import RegressionDistribution

_ROW_BYTES = 2048  # A few arrays of quadrature nodes.
_LARGEST = 1e300
_MAX_ROOT_STEPS, _ROOT_TOLERANCE = 200, 1e-10
# A piece of a positive variable's CRPS is cut, up to this often, until its ends are this close.
_MAX_CUTS, _MAX_RATIO = 8, 2.5


class NumericalDistribution(RegressionDistribution):
    """Subclasses supply `_cdf_at` and `_rough_quantiles`."""

    def _by_blocks(self, function: Callable[..., Array], *columns: Array) -> Array:
        def block(rows: slice) -> tuple[Array]:
            return (function(*(column[rows] for column in columns)),)

        device = self._device
        return map_blocks(block, row_blocks(columns[0].shape[0], _ROW_BYTES, device), device)[0]

    def _rows(self, repeats: int = 1) -> Array:
        return self._device.move(np.repeat(np.arange(len(self)), repeats))

    @on_own_device
    @np.errstate(all="ignore")
    def cdf(self, y: Any) -> Array:
        values = self._values(y)
        if self._unit:
            values = namespace(values).floor(values)
        mass = self._by_blocks(self._cdf_at, values, self._rows())
        return self._result(clip(mass, 0.0, 1.0))  # Sums and series may round past either end.

    @on_own_device
    @np.errstate(all="ignore")
    def ppf(self, q: Any) -> Array:
        xp, levels = namespace(self._mean), check_levels(q)
        ends = (levels == 0) | (levels == 1)
        inner = np.where(ends, 0.5, levels).reshape(-1)
        z = sf.normal_ppf(inner)
        below, guess, above = (
            self._rough_quantiles(
                np.clip(sf.normal_cdf(z + shift), 1e-300, 1 - 1e-16), self._rows()
            )
            for shift in (-0.5, 0.0, 0.5)
        )
        columns = xp.min(below, axis=2), xp.max(guess, axis=2), xp.max(above, axis=2)
        wanted = like(np.tile(inner, len(self)), self._mean)
        found = self._by_blocks(
            self._solve, wanted, self._rows(inner.size), *(xp.reshape(c, (-1,)) for c in columns)
        )
        found = xp.reshape(found, (len(self), inner.size))
        # Point estimates have no tails.
        points = xp.all((below == above) & (below > self._lowest) & (above < _LARGEST), axis=2)
        points = points & (not self._unit)
        row = like(levels.reshape(-1), found)
        found = xp.where(row == 0, xp.where(points, columns[0], self._lowest), found)
        found = xp.where(row == 1, xp.where(points, columns[2], math.inf), found)
        return self._result(found if levels.ndim else found[:, 0])

    def _solve(self, level: Array, rows: Array, below: Array, y: Array, above: Array) -> Array:
        """The least y whose cdf reaches `level`. `below` and `above` are about one sd apart.

        By secants, within a bracket once there is one. They join the cdf's normal scores on a
        logarithmic axis, where heavy and skewed tails are nearly straight.
        """
        xp, unit, positive = namespace(y), self._unit, self._lowest == 0
        floor = -unit if unit else (1 / _LARGEST if positive else -_LARGEST)
        below, y, above = (xp.clip(x, floor + unit, _LARGEST) for x in (below, y, above))
        body = xp.clip(self._rough_quantiles(np.array([0.4, 0.6]), rows), -_LARGEST, _LARGEST)
        center = xp.mean(body, axis=(1, 2))
        width = xp.max(body, axis=(1, 2)) - xp.min(body, axis=(1, 2))
        width = xp.maximum(width, 1e-15 * xp.abs(center) + 1 / _LARGEST)

        def to_axis(y: Array) -> Array:
            if positive:
                return xp.log(y + 2 * unit)
            return xp.asinh(xp.clip((y - center) / width, -_LARGEST, _LARGEST))

        def from_axis(u: Array) -> Array:
            return xp.exp(u) - 2 * unit if positive else center + width * xp.sinh(u)

        low, high = xp.full_like(y, floor), xp.full_like(y, _LARGEST)
        y, target = xp.round(y) if unit else y, sf.normal_ppf(level)
        slope = xp.maximum(to_axis(above + unit) - to_axis(below), 1e-13)
        last_u = last_excess = stride = xp.full_like(y, math.nan)
        earlier_stride, reach = stride, slope
        active, mass = xp.ones_like(y, dtype=xp.bool), xp.zeros_like(y)
        for step in range(_MAX_ROOT_STEPS):
            mass[active] = self._cdf_at(y[active], rows[active])
            u, excess, short = to_axis(y), sf.normal_ppf(mass) - target, mass < level
            hit = (xp.abs(excess) < _ROOT_TOLERANCE) & (not unit)
            low = xp.where(active & short, y, low)
            high = xp.where(active & (hit | ~short), y, high)
            left, right = to_axis(low), to_axis(high)
            closed = (high - low <= unit + 1e-15 * xp.abs(high)) | (
                right - left <= 1e-15 * (1 + xp.abs(u))
            )
            active = active & ~hit & ~closed
            if not bool(xp.any(active)):
                break
            if step:
                slope = (u - last_u) / (excess - last_excess)
            secant, bracketed = u - excess * slope, (low > floor) & (high < _LARGEST)
            # Brent's rule: secants must keep shrinking, or the bracket is halved.
            slow = xp.abs(secant - u) > xp.where(bracketed, earlier_stride / 2, 4 * reach)
            helps = (secant > left) & (secant < right) & ~slow
            outward = xp.where(short, u + reach, u - reach)
            following = xp.where(helps, secant, xp.where(bracketed, (left + right) / 2, outward))
            last_u, last_excess, reach = u, excess, 2 * reach
            earlier_stride, stride = stride, xp.abs(following - u)
            y = xp.ceil(from_axis(following)) if unit else from_axis(following)
            y = xp.minimum(xp.maximum(y, low + unit), high - unit)
        high = xp.where(high <= floor, self._lowest, high)
        return xp.where(high >= _LARGEST, math.inf, high)

    @on_own_device
    @np.errstate(all="ignore")
    def crps(self, y: Any) -> Array:
        xp, values = namespace(self._mean), self._values(y, finite=True)
        if not self._has_crps:
            return self._result(xp.full_like(values, math.inf))
        inside = xp.maximum(values, self._lowest)
        whole = xp.floor(inside) if self._unit else inside
        score = self._by_blocks(self._squared_gaps, whole, self._rows()) + (inside - values)
        if self._unit:
            mass = self._by_blocks(self._cdf_at, whole, self._rows())
            score += (inside - whole) * (2 * mass - 1)
        return self._result(score)

    def _pieces(self, y: Array, rows: Array) -> Iterator[tuple[Array, Array]]:
        """Starts and lengths. They break at y and near evenly spaced scores of each component."""
        xp, levels = namespace(y), sf.normal_cdf(np.linspace(-5, 5, self._n_knots))
        knots = xp.clip(self._rough_quantiles(levels, rows), -_LARGEST, _LARGEST)
        knots = xp.reshape(knots, (y.shape[0], knots.shape[1] * knots.shape[2]))
        if self._unit:
            last = xp.max(knots, axis=1, keepdims=True) + 2
            knots = xp.floor(xp.concat([knots, last], axis=1))
        knots = xp.sort(xp.concat([knots, y[:, None]], axis=1), axis=1)
        for start, stop in pairwise(xp.unstack(knots, axis=1)):
            for _ in range(_MAX_CUTS if self._lowest == 0 else 0):
                cut = xp.floor(stop / _MAX_RATIO) if self._unit else stop / _MAX_RATIO
                if not bool(xp.any(cut > start)):
                    break
                cut = xp.maximum(cut, start)
                yield cut, stop - cut
                stop = cut
            yield start, stop - start

    def _squared_gaps(self, y: Array, rows: Array) -> Array:
        """The integral over x of ``(cdf(x) - [x >= y])^2``, or for counts the sum.

        Each piece takes Gauss's three-point rule. The rule for a sum over n whole numbers is exact
        up to n = 3, and tends to the one for an integral, so counts of any size cost the same.
        """
        xp, unit, total = namespace(y), self._unit, namespace(y).zeros_like(y)
        for start, length in self._pieces(y, rows):
            fineness = (unit / xp.maximum(length, 1.0)) ** 2
            square = xp.abs(3 - 7 * fineness) / 20
            outer = (1 - fineness) / (24 * square)
            shares = length[:, None] * xp.stack([outer, 1 - 2 * outer, outer], axis=1)
            offsets = (length * xp.sqrt(square))[:, None] * like([-1.0, 0.0, 1.0], y)
            nodes = (start + (length - unit) / 2)[:, None] + offsets
            used, mass = shares > 0, xp.zeros_like(shares)
            if bool(xp.any(used)):
                owners = xp.broadcast_to(rows[:, None], used.shape)
                mass[used] = self._cdf_at(nodes[used], owners[used])
                past = xp.astype(start >= y, y.dtype)[:, None]
                total += xp.sum(shares * (mass - past) ** 2, axis=1)
        return total
