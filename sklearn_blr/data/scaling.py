"""The map between the user's units and a fit's."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data import Rows, Source
from sklearn_blr.data.columns import ColumnStatistics, column_statistics
from sklearn_blr.data.design import Design

_SMALLEST_SCALE = 1e-150  # The square of a smaller one underflows.


@dataclass(frozen=True)
class Scaling:
    """`target` is None unless the link is the identity."""

    columns: ColumnStatistics
    target: ColumnStatistics | None
    intercept: bool

    @cached_property
    def design(self) -> Design:
        center = self.columns.mean if self.intercept else np.zeros_like(self.columns.mean)
        return Design(center, self.columns.scale, self.intercept)

    @cached_property
    def target_center(self) -> float:
        return float(self.target.mean[0]) if self.target and self.intercept else 0.0

    @cached_property
    def target_scale(self) -> float:
        """The target's sd. A constant target has only its size to go by, or 1 if that is zero."""
        if self.target is None:
            return 1.0
        std, size = math.sqrt(self.target.variance[0]), abs(float(self.target.mean[0]))
        if std > 2 * math.ulp(size):
            return std
        return size if size > _SMALLEST_SCALE else 1.0

    @cached_property
    def target_mean_square(self) -> float:
        """Of the scaled target: 1, unless it is not centred."""
        offset = float(self.target.mean[0]) - self.target_center if self.target else 0.0
        return 1 + (offset / self.target_scale) ** 2

    def least_noise(self, total_weight: float) -> float:
        """Return the smallest sd of the noise that may be learnt, in scaled units.

        A y with one or two distinct values can be fitted exactly by chance. By Laplace's rule of
        succession the next row still misses with a probability of 1 / (n + 2). It then misses by
        the gap between the values or, for a constant y, by about its size. Any other y gives 0.
        """
        if self.target is None or np.isnan(self.target.low[0]):
            return 0.0
        gap = float(self.target.high[0] - self.target.low[0]) / self.target_scale
        return max(gap, 1.0) / math.sqrt(total_weight + 2)

    def output_map(self, n_outputs: int) -> tuple[Array, Array]:
        """Each output's factor and shift into the user's units.

        Only the first can be in the units of y. Any other is a logit, or the log of a scale.
        """
        scale, center = np.ones(n_outputs), np.full(n_outputs, math.log(self.target_scale))
        scale[0], center[0] = self.target_scale, self.target_center
        return scale, center

    def merged(self, other: Scaling, share: float, *, forgets: bool) -> Scaling:
        """As `ColumnStatistics.merged`."""
        target = (
            self.target
            and other.target
            and self.target.merged(other.target, share, forgets=forgets)
        )
        return Scaling(
            self.columns.merged(other.columns, share, forgets=forgets), target, self.intercept
        )


def scaling_of(rows: Rows, link: str, intercept: bool) -> Scaling:
    target = column_statistics(replace(rows, X=rows.y[:, None])) if link == "identity" else None
    return Scaling(column_statistics(rows), target, intercept)


def scaled_target(rows: Source, scaling: Scaling) -> Source:
    """Return the rows with y centred and scaled, if the link is the identity."""
    if scaling.target is None:
        return rows
    center, scale = scaling.target_center, scaling.target_scale
    return rows.altered(lambda some: replace(some, y=(some.y - center) / scale))
