"""Noise with heavy tails."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.likelihoods.base import (
    QUADRATURE_SLACK,
    SCALE_RANGE,
    Likelihood,
    ObservationModel,
    RowTerms,
    one_output,
)
from sklearn_blr.likelihoods.integration import DEPTH, add_deviations, by_nodes, normal_mixture
from sklearn_blr.likelihoods.log_ratio import log_peak
from sklearn_blr.likelihoods.regression_mixture import Modes, best_lines
from sklearn_blr.likelihoods.robust import robust_std
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter
from sklearn_blr.priors.hyperpriors import GammaPrior, HalfCauchyStd

_TRAITS = Traits(
    "student_t", "identity", includes_normalizer=True, multimodal=True, flat_intercept=True
)
# With fewer, a few gross outliers would widen every interval, and y would have no variance.
_LEAST_DF = 3.0
_MOST_DF = 1e3  # The noise is then normal for any number of rows that fits in memory.
_DF_PRIOR = GammaPrior(shape=2.0, rate=0.1)  # Juarez and Steel (2010)


@dataclass(frozen=True)
class StudentTModel(ObservationModel):
    """y = f + scale * t, where t has `df` degrees of freedom."""

    df: float = 5.0
    scale: float = 1.0
    slack: ClassVar[float] = QUADRATURE_SLACK

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def declared(self) -> tuple[Hyperparameter, ...]:
        unit = self.target_scale
        low, high = max(self.least_noise, 1 / SCALE_RANGE) * unit, SCALE_RANGE * unit
        return (
            Hyperparameter("df", self.df, _DF_PRIOR, low=_LEAST_DF, high=_MOST_DF),
            Hyperparameter(
                "scale", self.scale, HalfCauchyStd(unit), low=low, high=high, noise_power=0.5
            ),
        )

    def at_start(self, fits: RowFits, y: Array, weight: Array, output: float) -> Self:
        if "scale" in self.fixed:
            return super().at_start(fits, y, weight, output)
        assert self.learnt is not None
        # Outliers can make y's own standard deviation absurd.
        scale = (robust_std(y - output, weight) or 1.0) * self.target_scale
        return self.moved_to(self.learnt.point_of({"scale": scale}))

    def separate_modes(self, X: Array, y: Array, weight: Array, most: int) -> Modes | None:
        df = self.df if "df" in self.fixed else _LEAST_DF
        scale = self.scale / self.target_scale if "scale" in self.fixed else None
        if (lines := best_lines(X, y, weight, most, df, scale)) is None:
            return None
        return Modes(
            lines.means, lines.shares, {"df": df, "scale": lines.scale * self.target_scale}
        )

    @property
    def width(self) -> float:
        return self.scale / self.target_scale * math.sqrt(min(self.df, 4.0)) / 3

    def pointwise(self, y: Array, f: Array) -> tuple[Array, Array, Array]:
        """The curvature is the row's IRLS weight, scaled to average Fisher's information."""
        df, error = self.df, f - y
        reach = df * (self.scale / self.target_scale) ** 2
        normalizer = math.lgamma(df / 2) - math.lgamma((df + 1) / 2) + math.log(math.pi * reach) / 2
        square = error * error
        irls_weight = (df + 1) / (reach + square)
        loss = (df + 1) / 2 * namespace(error).log1p(square / reach) + normalizer
        return loss, irls_weight * error, (df + 1) / (df + 3) * irls_weight

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        # Subtracting y first keeps the digits of nodes that are close together.
        at_zero = partial(self.pointwise, 0.0)
        return one_output(*by_nodes(at_zero, mean - y[:, None], variance, self.width))

    @property
    def n_crps_knots(self) -> int:
        return 13 if self.df >= 2 else 33

    @property
    def has_crps(self) -> bool:
        return self.df > 0.5

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        center = outputs[:, 0, :]
        return center + self.scale * rng.standard_t(self.df, center.shape)

    def noise_std(self, *moments: Array) -> Array:
        std = self.scale / math.sqrt(1 - 2 / self.df) if self.df > 2 else math.inf
        return namespace(moments[0]).full_like(moments[0], std)

    def _mixture(self, y: Array, center: Array, sd: Array, *, density: bool) -> Array:
        """Over the log of the noise's relative precision, which is gamma with shape df / 2."""
        xp, shape, residual = namespace(y), self.df / 2, y - center
        peak = float(log_peak(np.float64(shape)))
        log_noise, log_spread = 2 * math.log(self.scale), 2 * xp.log(sd)

        def normals(t: Array) -> tuple[Array, Array, Array]:
            return (
                peak + shape * (t - xp.expm1(t)),
                residual,
                xp.logaddexp(log_spread, log_noise - t),
            )

        def reach(depth: Array) -> Array:
            return depth / shape + (2 * depth / shape) ** 0.5

        # Down to the precision that explains the residual alone, unless that costs more than the
        # residual does at the usual precision.
        log_square = 2 * xp.log(xp.abs(residual)) - log_noise - math.log(self.df)
        explains = xp.logaddexp(log_square, xp.zeros_like(y)) + reach(DEPTH)
        affords = reach(DEPTH + (residual / xp.hypot(sd, xp.full_like(y, self.scale))) ** 2 / 2)
        stop = xp.full_like(y, math.log1p(reach(DEPTH)))
        step = xp.full_like(y, 0.85 / math.sqrt(shape + 3))
        # Counted from the top, the nodes stay where they are as y moves.
        return normal_mixture(
            lambda t: normals(-t), -stop, xp.minimum(explains, affords), step, density=density
        )

    def cdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=False)

    def logpdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=True)

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        center, sd = moments
        noise = np.sign(levels - 0.5) * np.abs(self.scale * sf.student_ppf(self.df, levels))
        noise = np.clip(noise, -1e300, 1e300)
        return center + add_deviations(sd * like(sf.normal_ppf(levels), sd), like(noise, sd))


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

    _model = StudentTModel
