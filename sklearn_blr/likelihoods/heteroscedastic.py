"""Normal noise whose standard deviation is a second output of the model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.data import Source
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.integration import LOG_CUTOFF, add_deviations, normal_mixture
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.likelihoods.two_outputs import as_curvature, draws_of_pair, pair_moments

_TRAITS = Traits(
    "heteroscedastic",
    "identity",
    n_outputs=2,
    output_names=("mean", "log_scale"),
    includes_normalizer=True,
)
# Added to every squared residual, in units of y's variance, so that an exact fit stays finite.
_LEAST_SQUARE = 1e-12
# A log-normal noise level gives y heavy tails, so the CRPS needs about twice the usual knots.
_N_CRPS_KNOTS = 29
# The cap on the log of a rough quantile. It leaves room for further arithmetic in float64.
_MAX_LOG_NOISE = 690.0
# The spacing of the trapezoid rule's nodes, in units of the integrand's narrowest width. The error
# falls exponentially as it shrinks, and the cost grows in proportion.
_NODE_SPACING = 0.8


@dataclass(frozen=True)
class HeteroscedasticModel(ObservationModel):
    """The output f0 is y's mean, and f1 is the log of its standard deviation."""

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
        """Return the terms with a diagonal curvature, from arrays of shape (n,).

        `precision` is ``exp(-2 f1)``, `error` is ``f0 - y`` and `square` is its square. Each may be
        an expectation.
        """
        xp = namespace(error)
        misfit = precision * (square + max(self.least_noise**2, _LEAST_SQUARE))
        loss = log_std + (misfit + math.log(2 * math.pi)) / 2
        gradient = xp.stack([precision * error, 1 - misfit], axis=1)
        return RowTerms(loss, gradient, xp.stack([precision, 2 * misfit], axis=1))

    def _with_cross_term(self, terms: RowTerms, cross: Array) -> RowTerms:
        """Return the terms with `cross` (n,) off the curvature's diagonal, if `joint`."""
        first, second = namespace(cross).unstack(terms.curvature, axis=1)
        return terms._replace(curvature=as_curvature(first, cross, second, self.joint))

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        xp = namespace(outputs)
        error = outputs[:, 0] - y
        log_std = outputs[:, 1]
        precision = xp.exp(-2 * log_std)
        terms = self._terms_at(log_std, precision, error, error**2)
        # The Hessian can be indefinite, so the Fisher information replaces it.
        information = xp.stack([precision, xp.full_like(precision, 2.0)], axis=1)
        return self._with_cross_term(terms._replace(curvature=information), xp.zeros_like(error))

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        squares = (outputs[0] - y) ** 2 + max(self.least_noise**2, _LEAST_SQUARE)
        return outputs[1] + (squares * np.exp(-2 * outputs[1]) + math.log(2 * math.pi)) / 2

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        errors, precisions = outputs[0] - y, np.exp(-2 * outputs[1])
        squares = errors**2 + max(self.least_noise**2, _LEAST_SQUARE)
        return np.stack([precisions * errors, 1 - precisions * squares])

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        xp = namespace(mean)
        variance = as_float(variance)
        diagonal = xp.linalg.diagonal(variance) if self.joint else variance
        precision = xp.exp(2 * (diagonal[:, 1] - mean[:, 1]))
        # Weighting by the precision exp(-2 f1) shifts the mean of f0 by -2 Cov(f0, f1).
        error = mean[:, 0] - y - (2 * variance[:, 0, 1] if self.joint else 0.0)
        terms = self._terms_at(mean[:, 1], precision, error, error**2 + diagonal[:, 0])
        return self._with_cross_term(terms, -2 * precision * error)

    @property
    def n_crps_knots(self) -> int:
        return _N_CRPS_KNOTS

    def output_moments(self, mean: Array, variance: Array) -> tuple[Array, ...]:
        return pair_moments(mean, variance)

    def draw_outputs(self, z: Array, *moments: Array) -> Array:
        return draws_of_pair(z, *moments)

    def log_tails(self, y: Array, *outputs: Array) -> tuple[Array, Array, Array]:
        center, log_std = outputs
        z = (y - center) * namespace(y).exp(-log_std)
        density = -(z**2 + math.log(2 * math.pi)) / 2 - log_std
        return sf.normal_log_cdf(z), sf.normal_log_cdf(-z), density

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        return outputs[:, 0] + np.exp(outputs[:, 1]) * rng.standard_normal(outputs[:, 0].shape)

    def noise_std(self, *moments: Array) -> Array:
        return namespace(moments[2]).exp(moments[2] + moments[3] ** 2)

    def _mixture(self, y: Array, *moments: Array, density: bool) -> Array:
        """Return the log density or the cdf of y, as a mixture of normals over f1's z-score."""
        xp = namespace(y)
        center, sd, log_noise, log_sd, slope = moments
        residual = y - center
        log_conditional_variance = xp.log(sd**2 - slope**2)

        def normals(z: Array) -> tuple[Array, Array, Array]:
            log_variance = xp.logaddexp(log_conditional_variance, 2 * (log_noise + log_sd * z))
            return -(z**2 + math.log(2 * math.pi)) / 2, residual - slope * z, log_variance

        # A large residual moves the integrand's mass to a large z. That z is at most the one at
        # which the noise equals the residual. It is also at most the standardised residual, as a
        # larger z would be less likely than the residual is at z = 0.
        log_residual = xp.log(xp.abs(residual))
        matching_z = xp.maximum(log_residual - log_noise, 0.0) / xp.maximum(log_sd, 1e-300)
        standardized = xp.exp(log_residual - xp.logaddexp(2 * xp.log(sd), 2 * log_noise) / 2)
        far_z = xp.where(log_sd > 0, xp.minimum(xp.minimum(matching_z, standardized), 1e100), 0.0)
        limit = xp.sqrt(2 * LOG_CUTOFF + far_z**2) + log_sd
        # The step must resolve the prior of z and the changing variance. A normal's mean must also
        # move by less than its standard deviation from one node to the next.
        squared_shift = xp.exp(2 * xp.log(xp.abs(slope)) - normals(-limit)[2])
        step = _NODE_SPACING / xp.sqrt(
            1 + 2 * log_sd * (far_z + 1) + 12 * log_sd**2 + squared_shift
        )
        return normal_mixture(normals, -limit, limit, step, density=density)

    def cdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=False)

    def logpdf(self, y: Array, *moments: Array) -> Array:
        return self._mixture(y, *moments, density=True)

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        xp = namespace(moments[0])
        center, sd, log_noise, log_sd, _ = moments
        # The absolute noise is exp(f1) times a half-normal, so its log is a sum of two terms.
        tail = np.minimum(np.minimum(levels, 1 - levels), 0.499)
        median = math.log(sf.normal_ppf(0.75))
        normal_deviation = like(np.log(-sf.normal_ppf(tail)) - median, sd)
        log_size = median + add_deviations(
            log_sd * like(-sf.normal_ppf(2 * tail), sd), normal_deviation
        )
        z = like(sf.normal_ppf(levels), sd)
        return center + xp.sign(z) * xp.hypot(
            sd * z, xp.exp(xp.minimum(log_noise + log_size, _MAX_LOG_NOISE))
        )


class Heteroscedastic(Likelihood):
    """Normal noise whose size depends on X: a second output is its log standard deviation."""

    _model = HeteroscedasticModel
