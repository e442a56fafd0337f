"""Student-t noise, whose heavy tails make a regression robust to outliers in y."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import numpy as np
from scipy import special

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.data.target import values_and_sizes
from sklearn_blr.likelihoods.base import (
    N_CRPS_KNOTS,
    QUADRATURE_SLACK,
    SCALE_RANGE,
    ObservationModel,
)
from sklearn_blr.likelihoods.integration import (
    LOG_CUTOFF,
    add_deviations,
    normal_mixture,
    quadrature_terms,
)
from sklearn_blr.likelihoods.log_ratio import log_peak
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.regression_mixture import Modes, best_lines
from sklearn_blr.likelihoods.robust import robust_std
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.likelihoods.row_terms import RowTerms, one_output
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter
from sklearn_blr.priors.hyperpriors import GammaPrior, HalfCauchyStd

_TRAITS = Traits(
    "student_t",
    "identity",
    sizes="precision",
    includes_normalizer=True,
    multimodal=True,
    flat_intercept=True,
)
# The fewest learnt degrees of freedom. With fewer, a few gross outliers would widen every interval,
# and at 2 y would have no variance.
_LEAST_DF = 3.0
# The most learnt degrees of freedom. The noise is then practically normal.
_MOST_DF = 1e3
# The prior on the degrees of freedom of Juarez and Steel (2010). Its mean is 20.
_DF_PRIOR = GammaPrior(shape=2.0, rate=0.1)
# Below 2 degrees of freedom the tails hold much of the CRPS, so its integral needs more knots.
_HEAVY_TAIL_CRPS_KNOTS = 33
# The spacing of the trapezoid rule's nodes, in units of the integrand's width. The error falls
# exponentially as it shrinks, and the cost grows in proportion.
_NODE_SPACING = 0.85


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
        unit = self.target_scale * math.sqrt(self.typical_size)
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
        # Outliers can inflate y's standard deviation without limit, so a robust one is used.
        scale = (robust_std(y - output, weight) or 1.0) * self.target_scale * self.typical_size**0.5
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
        # The curvature changes sign at sqrt(df) scales, and quadrature must resolve a fraction of
        # that. The cap on df keeps the width near the scale for nearly normal noise.
        return self.scale / self.target_scale * math.sqrt(min(self.df, 4.0) / self.typical_size) / 3

    def pointwise(self, y: Array, f: Array) -> tuple[Array, Array, Array]:
        y, size = values_and_sizes(y)
        return self._of_errors(size, f - y)

    def _of_errors(self, size: Array, error: Array) -> tuple[Array, Array, Array]:
        """Return the loss, its derivative, and a positive substitute for its second derivative.

        The substitute is the row's weight in iteratively reweighted least squares (IRLS), scaled so
        that its mean is the Fisher information.
        """
        df = self.df
        df_times_variance = df * (self.scale / self.target_scale) ** 2
        normalizer = (
            math.lgamma(df / 2)
            - math.lgamma((df + 1) / 2)
            + math.log(math.pi * df_times_variance) / 2
        )
        if not isinstance(size, float):
            normalizer = normalizer - namespace(size).log(size) / 2
        square = size * error * error
        irls_weight = size * (df + 1) / (df_times_variance + square)
        loss = (df + 1) / 2 * namespace(error).log1p(square / df_times_variance) + normalizer
        return loss, irls_weight * error, (df + 1) / (df + 3) * irls_weight

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        (y, size), (df, reach) = values_and_sizes(y), self._df_and_reach(values)
        reach = reach / size
        normalizer = (
            special.gammaln(df / 2) - special.gammaln((df + 1) / 2) + np.log(np.pi * reach) / 2
        )
        return (df + 1) / 2 * np.log1p((outputs[0] - y) ** 2 / reach) + normalizer

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        (y, size), (df, reach) = values_and_sizes(y), self._df_and_reach(values)
        reach = reach / size
        errors = outputs - y
        return (df + 1) * errors / (reach + errors * errors)

    def _df_and_reach(self, values: Mapping[str, Array]) -> tuple[Array, Array]:
        """Return the degrees of freedom, and their product with the squared scale."""
        df, scale = values.get("df", self.df), values.get("scale", self.scale)
        return df, df * (scale / self.target_scale) ** 2

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        # y is subtracted first, so that nodes which are close together are not rounded to equality.
        y, size = values_and_sizes(y)
        at_zero = partial(self._of_errors, size)
        return one_output(*quadrature_terms(at_zero, mean - y[:, None], variance, self.width))

    def log_tails(self, y: Array, *outputs: Array) -> tuple[Array, Array, Array]:
        xp, (f,) = namespace(y), outputs
        df, reach = (like(each, f) for each in self._df_and_reach({}))
        ratio = 1 + (y - f) ** 2 / reach
        tail = sf.betainc(df / 2 + 0 * ratio, 0.5 + 0 * ratio, 1 / ratio) / 2
        near, far = xp.log1p(-tail), xp.log(tail)
        normalizer = sf.gammaln(df / 2) - sf.gammaln((df + 1) / 2) + xp.log(math.pi * reach) / 2
        density = -(df + 1) / 2 * xp.log(ratio) - normalizer
        return xp.where(y < f, far, near), xp.where(y < f, near, far), density

    def _scales(self, reference: Array) -> Array:
        """Return each new row's scale."""
        return self.scale / self.size**0.5 + namespace(reference).zeros_like(reference)

    @property
    def n_crps_knots(self) -> int:
        return N_CRPS_KNOTS if self.df >= 2 else _HEAVY_TAIL_CRPS_KNOTS

    @property
    def has_crps(self) -> bool:
        return self.df > 0.5

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        center = outputs[:, 0, :]
        return center + self._scales(center) * rng.standard_t(self.df, center.shape)

    def noise_std(self, *moments: Array) -> Array:
        return self._scales(moments[0]) * ((1 - 2 / self.df) ** -0.5 if self.df > 2 else math.inf)

    def _mixture(self, y: Array, center: Array, sd: Array, *, density: bool) -> Array:
        """Return the log density or the cdf of y, as a scale mixture of normals.

        The integral is over t, the log of the noise's relative precision. That precision is
        gamma-distributed with mean 1 and shape df / 2.
        """
        xp = namespace(y)
        shape = self.df / 2
        residual = y - center
        peak = float(log_peak(np.float64(shape)))
        log_noise_variance = 2 * xp.log(self._scales(y))
        log_output_variance = 2 * xp.log(sd)

        def normals(t: Array) -> tuple[Array, Array, Array]:
            return (
                peak + shape * (t - xp.expm1(t)),
                residual,
                xp.logaddexp(log_output_variance, log_noise_variance - t),
            )

        def tail_length(drop: Array) -> Array:
            """Return a distance below 0 at which the log density of t has fallen by `drop`."""
            return drop / shape + (2 * drop / shape) ** 0.5

        # A large residual moves the integrand's mass to low precisions. The range goes down to the
        # precision at which the noise alone explains the residual. It stops earlier where the gamma
        # density is already below the residual's density at a relative precision of 1.
        log_square = 2 * xp.log(xp.abs(residual)) - log_noise_variance - math.log(self.df)
        to_explain = xp.logaddexp(log_square, xp.zeros_like(y)) + tail_length(LOG_CUTOFF)
        to_negligible = tail_length(
            LOG_CUTOFF + (residual / xp.hypot(sd, self._scales(y))) ** 2 / 2
        )
        stop = xp.full_like(y, math.log1p(tail_length(LOG_CUTOFF)))
        step = xp.full_like(y, _NODE_SPACING / math.sqrt(shape + 3))
        # The nodes are counted from the highest precision, so that they do not move as y does.
        return normal_mixture(
            lambda t: normals(-t),
            -stop,
            xp.minimum(to_explain, to_negligible),
            step,
            density=density,
        )

    def cdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=False)

    def logpdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=True)

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        center, sd = moments
        noise = np.sign(levels - 0.5) * np.abs(sf.student_ppf(self.df, levels))
        noise = self._scales(sd) * like(np.clip(noise, -1e150, 1e150), sd)
        return center + add_deviations(sd * like(sf.normal_ppf(levels), sd), noise)


class StudentT(Likelihood):
    """Student-t noise around the model's output, which outliers hardly move.

    Parameters
    ----------
    df : float, default=None
        The degrees of freedom. `None` learns them, from 3 up.
    scale : float, default=None
        The scale of the noise, in the units of y. `None` learns it.
    """

    def __init__(self, df: float | None = None, scale: float | None = None) -> None:
        self.df = df
        self.scale = scale

    _model = StudentTModel
