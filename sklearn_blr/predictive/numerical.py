"""Compute quantiles and the CRPS numerically, for a distribution whose cdf can be evaluated."""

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

# Bytes of working memory for each row, which allows for a few arrays of quadrature nodes.
_ROW_BYTES = 2048
# The magnitude of y that stands for infinity in a search. Sums of such values do not overflow.
_LARGEST = 1e300
# The most steps in the search for a quantile. Bisection alone closes any bracket in about 60, and
# the rest allows for finding the bracket and for secant steps in between.
_MAX_ROOT_STEPS = 200
# The search for a quantile stops once the cdf's normal score is this close to its target. A normal
# quantile is then accurate to this many standard deviations.
_ROOT_TOLERANCE = 1e-10
# For a positive y, a piece of the CRPS integral is split until the ratio of its ends is at most
# this. The cdf may be like a power of y near zero, which one three-point rule would fit poorly.
_MAX_RATIO = 2.5
# The most splits of one piece. A piece that starts at zero never reaches the ratio, and after this
# many splits less than a thousandth of its length is left.
_MAX_CUTS = 8
# The relative width at which a bracket counts as closed, which is a few units of float64 rounding.
_RESOLUTION = 1e-15
# The CRPS integral covers normal scores up to this size. The tail probability beyond is 3e-7, and
# the integrand is its square.
_MAX_KNOT_SCORE = 5


class NumericalDistribution(RegressionDistribution):
    """A distribution whose quantiles and CRPS are computed from its cdf.

    Subclasses supply `_cdf_at` and `_rough_quantiles`.
    """

    # The CRPS integral breaks at one in this many of the components' sorted quantiles.
    _knot_stride = 1

    def _by_blocks(self, function: Callable[..., Array], *columns: Array) -> Array:
        """Apply `function` to blocks of the equally long `columns`, and join the results."""

        def block(rows: slice) -> tuple[Array]:
            return (function(*(column[rows] for column in columns)),)

        device = self._device
        return map_blocks(block, row_blocks(columns[0].shape[0], _ROW_BYTES, device), device)[0]

    def _rows(self, repeats: int = 1) -> Array:
        """Return the indices of all rows on the device, each one `repeats` times in succession."""
        return self._device.move(np.repeat(np.arange(len(self)), repeats))

    def _blocked_cdf(self, y: Array, rows: Array) -> Array:
        return self._by_blocks(self._cdf_at, y, rows)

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
        xp = namespace(self._mean)
        levels = check_levels(q)
        # The levels 0 and 1 are solved as 0.5, and replaced by the ends of the support below.
        is_end = (levels == 0) | (levels == 1)
        inner = np.where(is_end, 0.5, levels).reshape(-1)
        z = sf.normal_ppf(inner)
        below, guess, above = (
            self._rough_quantiles(
                np.clip(sf.normal_cdf(z + shift), 1e-300, 1 - 1e-16), self._rows()
            )
            for shift in (-0.5, 0.0, 0.5)
        )
        columns = xp.min(below, axis=2), xp.max(guess, axis=2), xp.max(above, axis=2)
        wanted = like(np.tile(inner, len(self)), self._mean)
        quantiles = self._by_blocks(
            self._solve, wanted, self._rows(inner.size), *(xp.reshape(c, (-1,)) for c in columns)
        )
        quantiles = xp.reshape(quantiles, (len(self), inner.size))
        # A point mass has no tails, so all its quantiles are that point.
        is_point_mass = xp.all(
            (below == above) & (below > self._lowest) & (above < _LARGEST), axis=2
        )
        is_point_mass = is_point_mass & (not self._unit)
        row = like(levels.reshape(-1), quantiles)
        quantiles = xp.where(row == 0, xp.where(is_point_mass, columns[0], self._lowest), quantiles)
        quantiles = xp.where(row == 1, xp.where(is_point_mass, columns[2], math.inf), quantiles)
        quantiles = xp.minimum(quantiles, self._highest)
        return self._result(quantiles if levels.ndim else quantiles[:, 0])

    def _solve(self, level: Array, rows: Array, below: Array, y: Array, above: Array) -> Array:
        """Return the smallest y at which the cdf of row ``rows[i]`` reaches ``level[i]``.

        `y` is the first guess. `below` and `above` are guesses about one standard deviation apart,
        which give the first slope. All arguments have the same 1-D shape.

        The method is the secant method, safeguarded by bisection once the root is bracketed. It
        solves for the cdf's normal score as a function of u, a log or asinh transform of y. On
        those axes, heavy and skewed tails are nearly straight lines.
        """
        xp = namespace(y)
        unit = self._unit
        positive = self._lowest == 0
        floor = -unit if unit else (1 / _LARGEST if positive else -_LARGEST)
        below, y, above = (xp.clip(x, floor + unit, _LARGEST) for x in (below, y, above))
        central_quantiles = xp.clip(
            self._rough_quantiles(np.array([0.4, 0.6]), rows), -_LARGEST, _LARGEST
        )
        center = xp.mean(central_quantiles, axis=(1, 2))
        width = xp.max(central_quantiles, axis=(1, 2)) - xp.min(central_quantiles, axis=(1, 2))
        width = xp.maximum(width, _RESOLUTION * xp.abs(center) + 1 / _LARGEST)

        def to_axis(y: Array) -> Array:
            if positive:
                return xp.log(y + 2 * unit)
            return xp.asinh(xp.clip((y - center) / width, -_LARGEST, _LARGEST))

        def from_axis(u: Array) -> Array:
            return xp.exp(u) - 2 * unit if positive else center + width * xp.sinh(u)

        low, high = xp.full_like(y, floor), xp.full_like(y, _LARGEST)
        y = xp.round(y) if unit else y
        target = sf.normal_ppf(level)
        # The slope is the change in u for each unit of normal score. The floor keeps it positive.
        slope = xp.maximum(to_axis(above + unit) - to_axis(below), 1e-13)
        last_u = last_score_error = step_size = xp.full_like(y, math.nan)
        earlier_step_size = step_size
        search_step = slope  # The step while there is no bracket. It doubles in each iteration.
        active = xp.ones_like(y, dtype=xp.bool)
        mass = xp.zeros_like(y)
        for step in range(_MAX_ROOT_STEPS):
            mass[active] = self._cdf_at(y[active], rows[active])
            u = to_axis(y)
            score_error = sf.normal_ppf(mass) - target
            is_too_low = mass < level
            is_solved = (xp.abs(score_error) < _ROOT_TOLERANCE) & (not unit)
            low = xp.where(active & is_too_low, y, low)
            high = xp.where(active & (is_solved | ~is_too_low), y, high)
            left, right = to_axis(low), to_axis(high)
            closed = (high - low <= unit + _RESOLUTION * xp.abs(high)) | (
                right - left <= _RESOLUTION * (1 + xp.abs(u))
            )
            active = active & ~is_solved & ~closed
            if not bool(xp.any(active)):
                break
            if step:
                slope = (u - last_u) / (score_error - last_score_error)
            secant = u - score_error * slope
            bracketed = (low > floor) & (high < _LARGEST)
            # As in Brent's method, bisect unless the secant step is under half the step before
            # last. Without a bracket, reject a secant step that goes far beyond the search so far.
            slow = xp.abs(secant - u) > xp.where(bracketed, earlier_step_size / 2, 4 * search_step)
            use_secant = (secant > left) & (secant < right) & ~slow
            outward = xp.where(is_too_low, u + search_step, u - search_step)
            next_u = xp.where(use_secant, secant, xp.where(bracketed, (left + right) / 2, outward))
            last_u, last_score_error = u, score_error
            search_step = 2 * search_step
            earlier_step_size, step_size = step_size, xp.abs(next_u - u)
            y = xp.ceil(from_axis(next_u)) if unit else from_axis(next_u)
            y = xp.minimum(xp.maximum(y, low + unit), high - unit)
        high = xp.where(high <= floor, self._lowest, high)
        return xp.where(high >= _LARGEST, math.inf, high)

    @on_own_device
    @np.errstate(all="ignore")
    def crps(self, y: Any) -> Array:
        xp = namespace(self._mean)
        values = self._values(y, finite=True)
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
        """Yield the starts and lengths of the pieces of the CRPS integral, each of shape (n,).

        The pieces break at y, and at each component's quantiles for evenly spaced normal scores.
        """
        xp = namespace(y)
        levels = sf.normal_cdf(np.linspace(-_MAX_KNOT_SCORE, _MAX_KNOT_SCORE, self._n_knots))
        knots = xp.clip(self._rough_quantiles(levels, rows), -_LARGEST, _LARGEST)
        knots = xp.reshape(knots, (y.shape[0], knots.shape[1] * knots.shape[2]))
        if self._knot_stride > 1:
            knots = xp.sort(knots, axis=1)
            knots = xp.concat([knots[:, : -1 : self._knot_stride], knots[:, -1:]], axis=1)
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
        """Return the integral over x of ``(cdf(x) - [x >= y])^2``, or for counts the sum.

        Each piece is integrated by three-point Gaussian quadrature. For counts, the rule is the one
        for a sum over m consecutive integers. That rule is exact up to m = 3 and tends to the
        Gauss-Legendre rule as m grows, so counts of any size cost the same.
        """
        xp = namespace(y)
        unit = self._unit
        total = xp.zeros_like(y)
        for start, length in self._pieces(y, rows):
            squared_spacing = (unit / xp.maximum(length, 1.0)) ** 2
            squared_offset = xp.abs(3 - 7 * squared_spacing) / 20
            outer_weight = (1 - squared_spacing) / (24 * squared_offset)
            node_weights = length[:, None] * xp.stack(
                [outer_weight, 1 - 2 * outer_weight, outer_weight], axis=1
            )
            offsets = (length * xp.sqrt(squared_offset))[:, None] * like([-1.0, 0.0, 1.0], y)
            nodes = (start + (length - unit) / 2)[:, None] + offsets
            used = node_weights > 0
            mass = xp.zeros_like(node_weights)
            if bool(xp.any(used)):
                node_rows = xp.broadcast_to(rows[:, None], used.shape)
                mass[used] = self._cdf_at(nodes[used], node_rows[used])
                is_above_y = xp.astype(start >= y, y.dtype)[:, None]
                total += xp.sum(node_weights * (mass - is_above_y) ** 2, axis=1)
        return total
