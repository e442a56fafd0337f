"""The hinge loss of a support vector machine. Its expectation has a closed form."""

from __future__ import annotations

from dataclasses import dataclass

from sklearn_blr.backend import Array
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.integration import expected_ramp, output_std
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.row_terms import RowTerms, one_output
from sklearn_blr.likelihoods.traits import Traits

_TRAITS = Traits(
    "hinge",
    "margin",
    support="classes",
    smooth=False,
    convex=True,
    normalized=False,
    needs_sandwich=True,
)
# `terms` smooths the loss with a Gaussian of this standard deviation, in margins. More would bias
# the fit, and less would make the gradient jump at the corner.
_SMOOTHING_STD = 0.3
# The curvature is smoothed over a whole margin, so that enough rows have one to guide a step.
_CURVATURE_STD = 1.0


@dataclass(frozen=True)
class HingeModel(ObservationModel):
    """The loss is ``max(1 - f, 0)`` where y is 1, and ``max(1 + f, 0)`` where it is 0."""

    @property
    def traits(self) -> Traits:
        return _TRAITS

    @property
    def width(self) -> float:
        return 0.0

    def _terms_at(self, y: Array, mean: Array, std: Array | float) -> RowTerms:
        """Return the expected terms for Gaussian outputs with this `mean` (n, 1) and `std`."""
        sign = 2 * y - 1
        loss, slope, curvature = expected_ramp(1 - sign * mean[:, 0], std)
        return one_output(loss, -sign * slope, curvature)

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        curvature = self._terms_at(y, outputs, _CURVATURE_STD).curvature
        return self._terms_at(y, outputs, _SMOOTHING_STD)._replace(curvature=curvature)

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return self._terms_at(y, mean, output_std(variance))


class Hinge(Likelihood):
    """The loss of a support vector machine, for two classes. It gives no probabilities."""

    _model = HingeModel
