"""Normal noise."""

from __future__ import annotations

from sklearn.base import BaseEstimator

from sklearn_blr.backend import Array, namespace
from sklearn_blr.likelihoods.base import RowTerms


class Gaussian(BaseEstimator):
    """Normal noise around the model's output.

    Parameters
    ----------
    scale : float, default=None
        The noise's standard deviation, in the units of y. `None` learns it.
    """

    def __init__(self, scale: float | None = None) -> None:
        self.scale = scale


class SquaredLoss:
    """``(y - f)**2 / 2``. The objective multiplies it by the noise's precision."""

    n_outputs = 1

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        error = outputs - y[:, None]
        return RowTerms(0.5 * error[:, 0] ** 2, error, namespace(error).ones_like(error))

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        terms = self.derivatives(y, mean)
        return terms._replace(loss=terms.loss + 0.5 * variance[:, 0])

    def product(self, coupling: Array, direction: Array) -> Array:
        return coupling * direction
