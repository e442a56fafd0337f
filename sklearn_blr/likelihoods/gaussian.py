"""Normal noise with the same variance in every row."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import chdtri, ndtr

from sklearn_blr.backend import Array, namespace
from sklearn_blr.data import Rows, Source
from sklearn_blr.data.target import values_and_sizes
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.row_terms import RowTerms, one_output
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter, Precision
from sklearn_blr.priors.hyperpriors import GammaVariance, PrecisionPrior
from sklearn_blr.priors.marginal import NORMAL_SCORES, Marginal

_TRAITS = Traits(
    "gaussian", "identity", sizes="precision", conjugate=True, convex=True, flat_intercept=True
)
# The next three floors on the noise's standard deviation keep the precision of an exact fit finite.
# This one is a share of y's standard deviation.
_NOISE_FLOOR = 1e-10
# This one replaces it if the fit forms a Gram matrix, and so keeps only half the digits.
_GRAM_NOISE_FLOOR = 1e-4
# This one is a share of y's root mean square. It keeps the posterior wider than the rounding error
# of its mean.
_ROUNDING_FLOOR = 1e-13
# The noise variance has a gamma prior with this shape. The prior is proper, but close to Jeffreys'
# prior, under which intervals cover exactly. The estimate is about RSS / (residual degrees of
# freedom - 1/2), and stays finite if there are no residual degrees of freedom.
_PRIOR_SHAPE = 0.25
# The scale of that prior, in units of y's mean square. It is well above any plausible variance.
_PRIOR_SCALE = 8.0
# The shape if the prior has variance components. Near 0, their estimates are those of REML.
_REML_PRIOR_SHAPE = 0.01
# The fewest degrees of freedom of a learnt noise. A Student-t needs more than 2 to have a variance.
_LEAST_DOF = 3.0


@dataclass(frozen=True)
class GaussianModel(ObservationModel):
    """The loss is ``(y - f)**2 / 2``, which the objective multiplies by the noise's precision.

    The predictive distribution is a Student-t in closed form, so `cdf` and `logpdf` are unused.
    """

    scale: float | None = None  # the noise's standard deviation, if the user gave it
    precision: Precision = field(default=Precision("noise_precision", 1.0), kw_only=True)
    dof: float | None = field(default=None, kw_only=True)

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def configured(self, context: FitContext) -> ObservationModel:
        return replace(self.in_units_of(context), precision=self._initial_precision(context))

    def _initial_precision(self, context: FitContext) -> Precision:
        """Return the noise precision in scaled units: fixed, or with its hyperprior and bound."""
        scaling = context.scaling
        count = context.total_weight / context.temperature
        if self.scale is not None:
            return Precision(
                "noise_precision", (scaling.target_scale / self.scale) ** 2, count=count
            )
        # The noise is that of a row of size 1, so larger rows can have more of it.
        mean_square = scaling.target_mean_square * scaling.mean_size
        least_std = _GRAM_NOISE_FLOOR if context.from_gram else _NOISE_FLOOR
        floor = 0.5 * count * (scaling.mean_size * least_std**2 + mean_square * _ROUNDING_FLOOR**2)
        shape = _REML_PRIOR_SHAPE if context.has_groups else _PRIOR_SHAPE
        hyperprior = GammaVariance(shape, _PRIOR_SCALE * mean_square, floor)
        bound = scaling.least_noise(context.total_weight)
        high = 1 / (scaling.mean_size * bound**2) if bound else math.inf
        return Precision("noise_precision", 1 / mean_square, hyperprior, count, high=high)

    def initial_output(self, rows: Source) -> float:
        return 0.0  # y is centred.

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        y, size = values_and_sizes(y)
        error = outputs[:, 0] - y
        return one_output(
            0.5 * size * error**2, size * error, size * namespace(error).ones_like(error)
        )

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        terms = self.terms(y, mean)
        return terms._replace(loss=terms.loss + 0.5 * terms.curvature[:, 0] * variance[:, 0])

    def constant(self, count: float) -> float:
        return count * 0.5 * math.log(2 * math.pi) + count * math.log(self.target_scale)

    def baseline_misfit(self, rows: Rows, output: float) -> float:
        return self.log_misfit(0.5 * self.typical_size)  # Scaled y has variance 1.

    def declared(self) -> tuple[Hyperparameter, ...]:
        return (self.precision,)

    @property
    def reported_values(self) -> dict[str, float]:
        return {"scale": self.target_scale / math.sqrt(self.precision.value)}

    @property
    def given_values(self) -> dict[str, float]:
        return {} if self.scale is None else {"scale": self.scale}

    def with_values(self, values: Mapping[str, float]) -> Self:
        value = values.get("noise_precision")
        return self if value is None else replace(self, precision=self.precision.at(value))

    def fixed_at(self, values: Mapping[str, float]) -> Self:
        value = values.get("noise_precision")
        return self if value is None else replace(self, precision=self.precision.fixed_at(value))

    @property
    def noise(self) -> Precision:
        return self.precision

    @property
    def noise_dof(self) -> float | None:
        return self.dof

    @property
    def noise_hyperprior(self) -> PrecisionPrior | None:
        """The same with groups as without. Only the mode's value follows REML there."""
        hyperprior = self.precision.hyperprior
        return (
            replace(hyperprior, shape=_PRIOR_SHAPE)
            if isinstance(hyperprior, GammaVariance)
            else None
        )

    def marginals(self) -> tuple[Marginal, ...]:
        if self.dof is None:
            return ()
        ratios = chdtri(self.dof, ndtr(NORMAL_SCORES)) / self.dof  # of the precision to its mean
        return (Marginal("scale", math.log(self.reported_values["scale"]) - np.log(ratios) / 2),)

    def with_noise(self, precision: float, dof: float | None) -> Self:
        dof = max(dof, _LEAST_DOF) if dof is not None and self.precision.is_learnt else None
        return replace(self, precision=self.precision.at(precision), dof=dof)

    @property
    def noise_variance(self) -> Array:
        return (
            variance_inflation(self.dof) * self.target_scale**2 / self.precision.value / self.size
        )


def variance_inflation(dof: float | None) -> float:
    """Return a Student-t's variance over its squared scale, or 1 if the noise is known."""
    return 1.0 if dof is None else 1 + 2 / (dof - 2)


class Gaussian(Likelihood):
    """Normal noise around the model's output.

    Parameters
    ----------
    scale : float, default=None
        The noise's standard deviation, in the units of y. `None` learns it.
    """

    def __init__(self, scale: float | None = None) -> None:
        self.scale = scale

    _model = GaussianModel
