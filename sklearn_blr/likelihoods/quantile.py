"""The pinball loss, whose minimum is a quantile of y. Its expectation has a closed form."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

from sklearn_blr.backend import Array, checks, namespace
from sklearn_blr.data import Source
from sklearn_blr.likelihoods.base import SCALE_RANGE, ObservationModel
from sklearn_blr.likelihoods.integration import expected_ramp, output_std
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.robust import target_quantile
from sklearn_blr.likelihoods.row_fits import RowFits, residual_std
from sklearn_blr.likelihoods.row_terms import RowTerms, one_output
from sklearn_blr.likelihoods.student_t import StudentTModel
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter
from sklearn_blr.priors.hyperpriors import LogUniform

_TRAITS = Traits(
    "quantile",
    "identity",
    smooth=False,
    convex=True,
    normalized=False,
    needs_sandwich=True,
    flat_intercept=True,
)
# `terms` smooths the loss with a Gaussian whose standard deviation is this share of the residuals'.
# More would bias the quantile, and less would make the gradient jump at the corner.
_SMOOTHING_STD = 0.15
_PRIOR_DF = 4.0  # It resists outliers, and loses little on normal noise.


@dataclass(frozen=True)
class QuantileModel(ObservationModel):
    """The pinball loss, scaled so that the posterior is calibrated for normal residuals."""

    quantile: float = 0.5
    spread: float = 1.0  # the residuals' standard deviation, under the name that is saved

    @property
    def traits(self) -> Traits:
        return _TRAITS

    @property
    def description(self) -> str:
        return "Quantile"

    def declared(self) -> tuple[Hyperparameter, ...]:
        unit = self.target_scale
        low, high = max(self.least_noise, 1 / SCALE_RANGE) * unit, SCALE_RANGE * unit
        return (
            Hyperparameter(
                "spread", self.spread, LogUniform(), low=low, high=high, noise_power=0.5
            ),
        )

    @property
    def width(self) -> float:
        return 0.0

    @property
    def _density(self) -> float:
        """The density of normal residuals at their quantile, in scaled units."""
        return (
            NormalDist().pdf(NormalDist().inv_cdf(self.quantile)) * self.target_scale / self.spread
        )

    @property
    def score_variance(self) -> float:
        """The variance of a row's gradient. The loss's scale makes the mean curvature equal it."""
        return self._density**2 / (self.quantile * (1 - self.quantile))

    def _terms_at(self, error: Array, std: Array | float) -> RowTerms:
        """Return the expected terms, where f - y is normal with the mean `error` and this `std`."""
        ramp, below, density = expected_ramp(error, std)
        factor = self.score_variance / self._density
        loss = ramp - self.quantile * error
        slope = below - self.quantile
        return one_output(factor * loss, factor * slope, factor * density)

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        terms = self._terms_at(outputs[:, 0] - y, _SMOOTHING_STD * self.spread / self.target_scale)
        return terms._replace(curvature=namespace(outputs).full_like(outputs, self.score_variance))

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return self._terms_at(mean[:, 0] - y, output_std(variance))

    def initial_output(self, rows: Source) -> float:
        return target_quantile(rows, self.quantile)

    @property
    def for_prior(self) -> ObservationModel:
        """A robust likelihood. The pinball loss understates the sd of levels that have few rows."""
        return StudentTModel(
            df=_PRIOR_DF,
            fixed=frozenset(["df"]),
            target_scale=self.target_scale,
            least_noise=self.least_noise,
        )

    def updated(self, fits: RowFits) -> tuple[Self, float]:
        return self.updated_to(self.target_scale * max(residual_std(fits), self.least_noise), fits)


class Quantile(Likelihood):
    """The pinball loss: the model's output is a quantile of y. It gives no distribution of y.

    Parameters
    ----------
    quantile : float, default=0.5
        Between 0 and 1.
    """

    def __init__(self, quantile: float = 0.5) -> None:
        self.quantile = quantile

    _model = QuantileModel

    def _given_values(self) -> dict[str, Any]:
        if not (checks.is_number(self.quantile) and 0 < self.quantile < 1):
            raise ValueError(
                f"likelihood__quantile must be between 0 and 1, such as 0.9; got {self.quantile!r}."
            )
        return {"quantile": float(self.quantile)}
