"""Noise with heavy tails."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from sklearn_blr.backend import Array, namespace
from sklearn_blr.likelihoods.base import (
    Likelihood,
    RowTerms,
    by_nodes,
    one_output,
    target_quantile,
)
from sklearn_blr.likelihoods.learning import LearningLoss, Range, half_cauchy_variance
from sklearn_blr.sources import Source

# With fewer, a few gross outliers would widen every interval, and y would have no variance.
LEAST_DF = 3.0


class StudentT(Likelihood):
    """Student-t noise around the model's output, which outliers hardly move.

    Parameters
    ----------
    df : float, default=None
        The degrees of freedom. `None` learns them, from 3 up.
    scale : float, default=None
        In the units of y. `None` learns it.
    """

    def __init__(self, df: float | None = None, scale: float | None = None) -> None:
        self.df = df
        self.scale = scale


@dataclass(frozen=True)
class StudentTLoss(LearningLoss):
    df: float = 5.0
    scale: float = 1.0
    slack: ClassVar[float] = 1e-4

    @property
    def ranges(self) -> dict[str, Range]:
        """The prior of `df` is Gamma(2, 0.1) (Juarez and Steel, 2010)."""
        unit, least = self.unit, max(self.least_noise, 1e-8)
        return {
            "df": Range(LEAST_DF, 1e3, 0.0, lambda df: 0.1 * df - 2 * math.log(df)),
            "scale": Range(
                least * unit, 1e8 * unit, 0.5, lambda s: half_cauchy_variance((s / unit) ** 2)
            ),
        }

    @property
    def width(self) -> float:
        return self.scale / self.unit * math.sqrt(min(self.df, 4.0)) / 3

    def _terms(self, error: Array) -> tuple[Array, Array, Array]:
        df, reach = self.df, self.df * (self.scale / self.unit) ** 2
        normalizer = math.lgamma(df / 2) - math.lgamma((df + 1) / 2) + math.log(math.pi * reach) / 2
        square = error * error
        pull = (df + 1) / (reach + square)
        return (
            (df + 1) / 2 * namespace(error).log1p(square / reach) + normalizer,
            pull * error,
            pull,
        )

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        """The curvature is the row's pull, scaled so that its mean is Fisher's information."""
        loss, slope, pull = self._terms(outputs[:, 0] - y)
        return one_output(loss, slope, (self.df + 1) / (self.df + 3) * pull)

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return by_nodes(self._terms, mean - y[:, None], variance, self.width)

    def first_output(self, rows: Source) -> float:
        return target_quantile(rows, 0.5)
