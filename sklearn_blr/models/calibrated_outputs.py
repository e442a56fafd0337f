"""The outputs of a linear classifier whose predictions are calibrated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.covariance import StoredCovariance
from sklearn_blr.models.linear_outputs import LinearOutputs
from sklearn_blr.models.new_levels import NewLevels, NewRows
from sklearn_blr.models.outputs import Summaries, unchanged


def mean_variance(variance: Array) -> Array:
    """Return the mean variance (n,) of each row's outputs, which may be given with covariances."""
    xp = namespace(variance)
    return xp.mean(xp.linalg.diagonal(variance) if variance.ndim == 3 else variance, axis=1)


@dataclass(frozen=True)
class Calibration:
    """Multiplies a linear classifier's mean outputs, and their variances, by one `factor`.

    The means are measured from the outputs `base`, of the classes' shares of the training rows. So
    the factor acts on what a row says about its class, and not on how common that class is.

    The factor was checked only on rows like the training rows, nearly all of whose outputs have at
    least the `least_variance`. A row with less, such as an empty document, holds less information
    than any of them. Its factor falls to 1 as its variance falls to 0.
    """

    factor: float
    base: Array  # (outputs,)
    least_variance: float = 0.0

    def row_factors(self, variance: Array) -> Array:
        """Return the factor of each row, (n, 1), given the variance of its outputs."""
        xp, own = namespace(variance), mean_variance(variance)[:, None]
        if not self.least_variance:
            return xp.full_like(own, self.factor)
        return self.factor ** (xp.minimum(own / self.least_variance, 1.0) ** 2)

    def applied(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Return the calibrated moments of some rows' outputs."""
        factors, base = self.row_factors(variance), like(self.base, mean)
        variance = (factors[..., None] if variance.ndim == 3 else factors) * variance
        return base + factors * (mean - base), variance


class CalibratedOutputs(LinearOutputs):
    """The `LinearOutputs` after a `calibration`. Their mean depends on their variance too."""

    def __init__(
        self,
        scaling: Scaling,
        mean: Array,
        covariance: StoredCovariance,
        prior_precisions: Array,
        new_levels: NewLevels | None,
        calibration: Calibration,
    ) -> None:
        super().__init__(scaling, mean, covariance, prior_precisions, None, new_levels)
        self._calibration = calibration

    def mean(self, X: Array) -> Array:
        return self.map_moments(X, lambda mean, _: (mean,))[0]

    def map_moments(
        self, X: Array, function: Summaries = unchanged, covariance: StoredCovariance | None = None
    ) -> list[Array]:
        applied = self._calibration.applied
        return super().map_moments(X, lambda *moments: function(*applied(*moments)), covariance)

    def sample(
        self,
        X: Array,
        noise_ratios: Array,
        rng: np.random.Generator,
        new_rows: Sequence[NewRows] | None = None,
    ) -> Array:
        mean, variance = super().map_moments(X)
        deviations = super().sample(X, noise_ratios, rng, new_rows) - mean[..., None]
        stretch = self._calibration.row_factors(variance)[..., None] ** 0.5
        return self._calibration.applied(mean, variance)[0][..., None] + stretch * deviations
