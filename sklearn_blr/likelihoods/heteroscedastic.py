"""Normal noise whose size the model predicts too."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.data import Source
from sklearn_blr.likelihoods.base import Likelihood, ObservationModel, RowTerms
from sklearn_blr.likelihoods.integration import DEPTH, add_deviations, normal_mixture
from sklearn_blr.likelihoods.traits import FitContext, Traits

_TRAITS = Traits(
    "heteroscedastic",
    "identity",
    n_outputs=2,
    output_names=("mean", "log_scale"),
    includes_normalizer=True,
)
# Added to every squared residual, in units of y's variance, so that an exact fit stays finite.
_LEAST_SQUARE = 1e-12


@dataclass(frozen=True)
class HeteroscedasticModel(ObservationModel):
    """The outputs are y's mean and the log of its standard deviation."""

    joint: bool = field(default=False, kw_only=True, repr=False)
    curvature_slopes: ClassVar = ((0.0, -2.0), (0.0, 0.0))

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def configured(self, context: FitContext) -> ObservationModel:
        return replace(self.in_units_of(context), joint=context.joint)

    @property
    def is_joint(self) -> bool:
        return self.joint

    def initial_output(self, rows: Source) -> float:
        return 0.0  # y is centred and scaled.

    @property
    def n_outputs(self) -> int:
        return 2

    @property
    def width(self) -> float:
        return 0.0

    def _terms_at(self, log_std: Array, precision: Array, error: Array, square: Array) -> RowTerms:
        xp, misfit = (
            namespace(error),
            precision * (square + max(self.least_noise**2, _LEAST_SQUARE)),
        )
        loss = log_std + (misfit + math.log(2 * math.pi)) / 2
        gradient = xp.stack([precision * error, 1 - misfit], axis=1)
        return RowTerms(loss, gradient, xp.stack([precision, 2 * misfit], axis=1))

    def _with_cross_term(self, terms: RowTerms, cross: Array) -> RowTerms:
        if not self.joint:
            return terms
        xp, (first, second) = namespace(cross), namespace(cross).unstack(terms.curvature, axis=1)
        curvature = xp.reshape(xp.stack([first, cross, cross, second], axis=1), (-1, 2, 2))
        return terms._replace(curvature=curvature)

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        xp, error, log_std = namespace(outputs), outputs[:, 0] - y, outputs[:, 1]
        precision = xp.exp(-2 * log_std)
        terms = self._terms_at(log_std, precision, error, error**2)
        information = xp.stack([precision, xp.full_like(precision, 2.0)], axis=1)
        return self._with_cross_term(terms._replace(curvature=information), xp.zeros_like(error))

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        xp, variance = namespace(mean), as_float(variance)
        own = xp.linalg.diagonal(variance) if self.joint else variance
        precision = xp.exp(2 * (own[:, 1] - mean[:, 1]))
        # Weighting by the precision tilts the mean by its covariance with the log of that.
        error = mean[:, 0] - y - (2 * variance[:, 0, 1] if self.joint else 0.0)
        terms = self._terms_at(mean[:, 1], precision, error, error**2 + own[:, 0])
        return self._with_cross_term(terms, -2 * precision * error)

    @property
    def n_crps_knots(self) -> int:
        return 29

    def output_moments(self, mean: Array, variance: Array) -> tuple[Array, ...]:
        """Those of f0, those of f1, and how far f0 moves with one sd of f1."""
        xp, (center, sd) = namespace(mean), super().output_moments(mean, variance)
        if not self.joint:
            second, covariance = variance[:, 1:], xp.zeros_like(sd)
        else:
            second, covariance = variance[:, 1, 1:], variance[:, 0, 1:]
        log_sd = xp.sqrt(xp.maximum(second, 0.0))
        drift = covariance / xp.where(log_sd > 0, log_sd, math.inf)
        return center, sd, mean[:, 1:], log_sd, xp.minimum(xp.maximum(drift, -sd), sd)

    def draw_outputs(self, z: Array, *moments: Array) -> Array:
        center, sd, log_noise, log_sd, drift = moments
        first = center + np.sqrt(sd**2 - drift**2) * z[:, 0] + drift * z[:, 1]
        return np.stack([first, log_noise + log_sd * z[:, 1]], axis=1)

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        return outputs[:, 0] + np.exp(outputs[:, 1]) * rng.standard_normal(outputs[:, 0].shape)

    def noise_std(self, *moments: Array) -> Array:
        return namespace(moments[2]).exp(moments[2] + moments[3] ** 2)

    def _mixture(self, y: Array, *moments: Array, density: bool) -> Array:
        """Over the standardised f1."""
        xp, (center, sd, log_noise, log_sd, drift) = namespace(y), moments
        residual, log_spread = y - center, xp.log(sd**2 - drift**2)

        def normals(z: Array) -> tuple[Array, Array, Array]:
            log_variance = xp.logaddexp(log_spread, 2 * (log_noise + log_sd * z))
            return -(z**2 + math.log(2 * math.pi)) / 2, residual - drift * z, log_variance

        # As for Student's t: the z that explains the residual, or all that the residual can afford.
        log_residual = xp.log(xp.abs(residual))
        explains = xp.maximum(log_residual - log_noise, 0.0) / xp.maximum(log_sd, 1e-300)
        affords = xp.exp(log_residual - xp.logaddexp(2 * xp.log(sd), 2 * log_noise) / 2)
        far = xp.where(log_sd > 0, xp.minimum(xp.minimum(explains, affords), 1e100), 0.0)
        reach = xp.sqrt(2 * DEPTH + far**2) + log_sd
        # A normal must not slide by more than its own width from one node to the next.
        slide = xp.exp(2 * xp.log(xp.abs(drift)) - normals(-reach)[2])
        step = 0.8 / xp.sqrt(1 + 2 * log_sd * (far + 1) + 12 * log_sd**2 + slide)
        return normal_mixture(normals, -reach, reach, step, density=density)

    def cdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=False)

    def logpdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=True)

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        xp, (center, sd, log_noise, log_sd, _) = namespace(moments[0]), moments
        # The noise's size is a product, so its log is a sum.
        tail = np.minimum(np.minimum(levels, 1 - levels), 0.499)
        median = math.log(sf.normal_ppf(0.75))
        own = like(np.log(-sf.normal_ppf(tail)) - median, sd)
        log_size = median + add_deviations(log_sd * like(-sf.normal_ppf(2 * tail), sd), own)
        z = like(sf.normal_ppf(levels), sd)
        return center + xp.sign(z) * xp.hypot(
            sd * z, xp.exp(xp.minimum(log_noise + log_size, 690.0))
        )


class Heteroscedastic(Likelihood):
    """Normal noise whose size depends on X: a second output is its log standard deviation."""

    _model = HeteroscedasticModel
