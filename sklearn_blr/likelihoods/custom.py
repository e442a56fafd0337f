"""A user's loss, known only by its values.

Stein's lemma moves the derivatives onto the Gaussian: E[loss'] = E[z loss] / std, and
E[loss''] = E[(z^2 - 1) loss] / variance. That holds at kinks too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.likelihoods.base import RowTerms, one_output, target_quantile
from sklearn_blr.likelihoods.kinked import residual_spread
from sklearn_blr.likelihoods.learning import LearningLoss, Range, RowFit, RowFits
from sklearn_blr.likelihoods.log_link import log_rate
from sklearn_blr.sources import Source

# Standard deviations of smoothing, as shares of the `resolution`.
_LEAST_STD = 1e-5  # Below this, rounding would swamp a second difference.
_SLOPE_STD, _CURVATURE_STD = 0.01, 0.3  # for the delta method


@cache
def _even_rule(n_nodes: int, reach: float) -> tuple[Array, Array]:
    """Nodes, and the weights that give the value and both derivatives, exact for a parabola.

    Even spacing is as good as Gauss-Hermite's on a smooth loss, and far better on a kink.
    """
    z = np.linspace(-reach, reach, n_nodes)
    weights = np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()
    z /= np.sqrt(weights @ z**2)
    return z, weights * np.stack([z**0, z, 2 * (z**2 - 1) / (weights @ z**4 - 1)])


def smoothing_variance(link: str, fits: RowFits) -> float:
    """Enough to estimate a kink's curvature from many rows: Hall and Sheather's bandwidth."""
    spread = residual_spread(fits) if link == "identity" else 0.5
    return (1.3 * spread * max(fits.total_weight, 1.0) ** (-1 / 3)) ** 2


@dataclass(frozen=True)
class CustomLoss(LearningLoss):
    """``likelihood.loss / dispersion``, in the user's units. `center` is y's in a fit."""

    likelihood: Any = None
    link: str = "identity"
    center: float = 0.0
    dispersion: float = 1.0
    resolution: float = 1.0  # y's spread without its outliers
    slack: ClassVar[float] = 0.05
    is_density: ClassVar[bool] = False

    @property
    def ranges(self) -> dict[str, Range]:
        return {"dispersion": Range(1e-200, 1e200, 1.0), "resolution": Range(0.0, math.inf, 0.0)}

    @property
    def width(self) -> float:
        return 0.0

    def values(self, y: Array, f: Array) -> Array:
        xp, name = namespace(f), type(self.likelihood).__name__
        y, flat = (
            self.center + self.unit * xp.reshape(a, (-1,)) for a in xp.broadcast_arrays(y, f)
        )
        values = self.likelihood.loss(y, flat)
        if getattr(values, "shape", None) != flat.shape:
            raise ValueError(
                f"{name}.loss(y, f) must return one loss for each element, an array of shape "
                f"{flat.shape}; got {getattr(values, 'shape', type(values).__name__)}."
            )
        return xp.reshape(as_float(values), f.shape) / self.dispersion

    def _smoothed(self, y: Array, mean: Array, std: Array, *rule: float) -> RowTerms:
        nodes, weights = (like(part, mean) for part in _even_rule(*rule))
        sums = weights @ self.values(y, mean[:, 0] + nodes[:, None] * std)
        return one_output(sums[0, :], sums[1, :] / std, sums[2, :] / std**2)

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        xp = namespace(mean)
        std = xp.sqrt(
            xp.maximum(as_float(variance[:, 0]), (_LEAST_STD * self.resolution / self.unit) ** 2)
        )
        return self._smoothed(y, mean, std, 41, 5.0)

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        """The loss is measured from that of a perfect output, as fits are compared by ratios."""
        xp, y, mean = namespace(outputs), as_float(y), as_float(outputs)
        size = self.resolution / self.unit
        loss, slope, _, _ = self._smoothed(y, mean, _SLOPE_STD * size, 3, 1.7)
        curvature = xp.abs(self._smoothed(y, mean, _CURVATURE_STD * size, 9, 3.0).curvature)
        if self.link != "margin":
            loss = loss - self.values(y, xp.log(xp.maximum(y, 1e-10)) if self.link == "log" else y)
        return RowTerms(*(xp.astype(part, outputs.dtype) for part in (loss, slope, curvature)))

    def first_output(self, rows: Source) -> float:
        if self.link == "identity":
            return target_quantile(rows, 0.5)
        return log_rate(rows) if self.link == "log" else 0.0

    def relearnt(self, fits: RowFits) -> tuple[Self, float]:
        """A log-likelihood's gradient has its curvature as its variance. Make that so."""
        raw, least = replace(self, dispersion=1.0), self.least_noise**2
        smoothing = max(smoothing_variance(self.link, fits), least)

        def sums(fit: RowFit) -> tuple[Array, Array]:
            terms = raw.expectation(fit.y, fit.mean, fit.variance + smoothing)
            squares = terms.gradient**2 + terms.curvature**2 * (fit.variance + least)
            return fit.weight @ squares[:, 0], fit.weight @ terms.curvature[:, 0]

        total, curvature = map(float, fits.sum(sums))
        return self._rescaled(total / curvature, fits) if curvature > 0 else (self, 0.0)
