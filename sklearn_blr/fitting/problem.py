"""A fit's rows, prior and noise in scaled coordinates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from sklearn_blr.backend import Array, Place
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.models.columns import ColumnStatistics
from sklearn_blr.models.design import Design
from sklearn_blr.precisions import GammaVariance, HalfCauchy, Precision
from sklearn_blr.priors import WeightPrior
from sklearn_blr.sources import Rows

LOGIT_INTERCEPT_PRECISION = 0.01
# The least noise that can be learnt, as shares of y's spread and of its size. An exact fit then
# stays finite, and its posterior stays wider than the rounding of its mean.
_NOISE_FLOOR, _ROUNDING_FLOOR = 1e-10, 1e-13
_NETWORK_NOISE_FLOOR = 1e-4  # A network's precision is a Gram matrix, with half the digits.
_LARGEST_RATIO = 1e50


@dataclass(frozen=True)
class Scaling:
    """The map between the user's units and a fit's. `target` is None for a classifier."""

    columns: ColumnStatistics
    target: ColumnStatistics | None
    intercept: bool

    @property
    def design(self) -> Design:
        center = self.columns.mean if self.intercept else np.zeros_like(self.columns.mean)
        return Design(center, self.columns.scale, self.intercept)

    @property
    def target_center(self) -> float:
        return float(self.target.mean[0]) if self.target and self.intercept else 0.0

    @property
    def target_scale(self) -> float:
        return float(self.target.std[0]) if self.target else 1.0

    @property
    def target_mean_square(self) -> float:
        """Of the scaled target: 1, unless it is not centred."""
        offset = float(self.target.mean[0]) - self.target_center if self.target else 0.0
        return 1 + (offset / self.target_scale) ** 2


@dataclass(frozen=True)
class Problem:
    """`fixed` and `shrunk` are one output's prior precisions, as in `WeightPrior`."""

    rows: Rows
    scaling: Scaling
    n_classes: int  # 0 for regression
    fixed: Array
    shrunk: Array
    learns_prior: bool
    prior_unit: float  # turns a learnt strength into the units of `prior_precision`
    flat_normalizer: float
    noise: Precision
    offset: float

    @property
    def learns(self) -> bool:
        return self.learns_prior or self.noise.hyperprior is not None

    def prior(self, n_outputs: int, place: Place) -> WeightPrior:
        precisions = self.fixed + self.shrunk
        proper = precisions[precisions > 0]
        normalizer = 0.5 * float(np.sum(np.log(2 * math.pi / proper))) + self.flat_normalizer
        # Vague, but its tail keeps the weights of separable classes finite.
        hyperprior = HalfCauchy() if self.learns_prior else None
        return WeightPrior(
            fixed=place.move(np.tile(self.fixed, n_outputs)),
            shrunk=place.move(np.tile(self.shrunk, n_outputs)),
            strength=Precision(1.0, n_outputs * int(np.count_nonzero(self.shrunk)), hyperprior),
            normalizer=n_outputs * normalizer,
        )


def pose(rows: Rows, scaling: Scaling, n_classes: int, settings: Settings) -> Problem:
    """Scale the target, and express the prior and the noise in the scaled coordinates."""
    if not 1 / _LARGEST_RATIO < rows.total_weight / settings.temperature < _LARGEST_RATIO:
        raise ValueError(
            f"sample_weight sums to {rows.total_weight:g} at temperature={settings.temperature:g}. "
            "A weight counts copies of a row: rescale it, or bring the temperature nearer 1."
        )
    target_scale, given = scaling.target_scale, settings.prior_precision
    # What one unit of each scaled weight is in the units that the prior is stated in.
    units = np.append(target_scale / scaling.columns.scale, target_scale)
    units = (np.ones_like(units) if settings.standardize else units)[: scaling.design.width]
    n_features = scaling.columns.mean.size
    fixed, shrunk = np.zeros_like(units), np.zeros_like(units)
    # The hyperprior refers to a feature of typical scale, whatever the units.
    prior_unit = math.exp(-2 * np.mean(np.log(units[:n_features]))) / scaling.target_mean_square
    shrunk[:n_features] = units[:n_features] ** 2 * (prior_unit if given is None else given)
    if scaling.intercept and n_classes and shrunk.any():
        fixed[-1] = LOGIT_INTERCEPT_PRECISION

    noise, offset = Precision(), 0.0
    if scaling.target is not None:
        rows = replace(rows, y=(rows.y - scaling.target_center) / target_scale)
        count = rows.total_weight / settings.temperature
        noise = _noise(scaling, settings, count)
        offset = count * (0.5 * math.log(2 * math.pi) + math.log(target_scale))
    flat_normalizer = -float(np.sum(np.log(units[fixed + shrunk == 0])))
    return Problem(
        rows,
        scaling,
        n_classes,
        fixed,
        shrunk,
        learns_prior=given is None,
        prior_unit=prior_unit,
        flat_normalizer=flat_normalizer,
        noise=noise,
        offset=offset,
    )


def _noise(scaling: Scaling, settings: Settings, count: float) -> Precision:
    """A learnt noise's variance has a gamma prior on the scale of y.

    It is close to Jeffreys' prior, under which intervals cover exactly, but proper: the estimate is
    about rss / (residual degrees of freedom - 1/2), and stays finite with no rows to spare.
    """
    if (scale := settings.noise_scale) is not None:
        if not 1 / _LARGEST_RATIO < scale / scaling.target_scale < _LARGEST_RATIO:
            raise ValueError(
                f"likelihood__scale={scale:g} is out of all proportion to y, whose scale is "
                f"{scaling.target_scale:g}. Give it in the units of y, or None to learn it."
            )
        return Precision((scaling.target_scale / scale) ** 2, count)
    mean_square = scaling.target_mean_square
    least = _NETWORK_NOISE_FLOOR if settings.hidden_layer_sizes else _NOISE_FLOOR
    floor = 0.5 * count * (least**2 + mean_square * _ROUNDING_FLOOR**2)
    return Precision(1 / mean_square, count, GammaVariance(0.25, 8 * mean_square, floor))
