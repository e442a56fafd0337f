"""A fit's rows, prior and noise in scaled coordinates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from sklearn_blr.backend import Array, Place
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.models.columns import ColumnStatistics
from sklearn_blr.models.design import Design
from sklearn_blr.precisions import Hyperprior, Precision
from sklearn_blr.priors import WeightPrior
from sklearn_blr.sources import Rows

# Vague, but it keeps the weights of separable classes finite.
_STRENGTH_HYPERPRIOR = Hyperprior(shape=0.5, rate=0.01)
_LOGIT_INTERCEPT_PRECISION = 0.01
# The least noise that can be learnt, as a share of y's scale. It keeps an exact fit finite.
_NOISE_FLOOR = 1e-12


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
        hyperprior = _STRENGTH_HYPERPRIOR if self.learns_prior else None
        return WeightPrior(
            fixed=place.move(np.tile(self.fixed, n_outputs)),
            shrunk=place.move(np.tile(self.shrunk, n_outputs)),
            strength=Precision(1.0, n_outputs * int(np.count_nonzero(self.shrunk)), hyperprior),
            normalizer=n_outputs * normalizer,
        )


def pose(rows: Rows, scaling: Scaling, n_classes: int, settings: Settings) -> Problem:
    """Scale the target, and express the prior and the noise in the scaled coordinates."""
    target_scale, given = scaling.target_scale, settings.prior_precision
    # What one unit of each scaled weight is in the units that the prior is stated in.
    units = np.append(target_scale / scaling.columns.scale, target_scale)
    units = (np.ones_like(units) if settings.standardize else units)[: scaling.design.width]
    n_features = scaling.columns.mean.size
    fixed, shrunk = np.zeros_like(units), np.zeros_like(units)
    # The hyperprior refers to a feature of typical scale, whatever the units.
    prior_unit = math.exp(-2 * np.mean(np.log(units[:n_features])))
    shrunk[:n_features] = units[:n_features] ** 2 * (prior_unit if given is None else given)
    if scaling.intercept and n_classes and shrunk.any():
        fixed[-1] = _LOGIT_INTERCEPT_PRECISION

    noise, offset = Precision(), 0.0
    if scaling.target is not None:
        rows = replace(rows, y=(rows.y - scaling.target_center) / target_scale)
        count = rows.total_weight / settings.temperature
        noise = _noise(scaling, scaling.target, settings.noise_scale, count)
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


def _noise(
    scaling: Scaling, target: ColumnStatistics, scale: float | None, count: float
) -> Precision:
    """The noise's variance has a Gamma prior: shape 3/2, scale four times y's mean square.

    Its estimate is then rss / (residual degrees of freedom - 3), which is its posterior mean under
    a flat prior on the sd, except that it stays finite with few rows or none to spare.
    """
    if scale is not None:
        return Precision((scaling.target_scale / scale) ** 2, count)
    mean_square = 1 + ((float(target.mean[0]) - scaling.target_center) / scaling.target_scale) ** 2
    floor = 0.5 * count * mean_square * _NOISE_FLOOR**2
    hyperprior = Hyperprior(shape=-1.5, rate=floor, inverse_rate=0.25 / mean_square)
    return Precision(1 / mean_square, count, hyperprior)
