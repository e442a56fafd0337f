"""A user's loss, known only by its values.

Stein's lemma moves the derivatives onto the Gaussian: E[loss'] = E[z loss] / std, and
E[loss''] = E[(z^2 - 1) loss] / variance. That holds at kinks too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import numpy as np

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.data import Source
from sklearn_blr.likelihoods.base import ObservationModel, RowTerms, one_output
from sklearn_blr.likelihoods.robust import robust_std
from sklearn_blr.likelihoods.row_fits import RowFit, RowFits, smoothing_variance
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter
from sklearn_blr.priors.hyperpriors import LogUniform

CUSTOM_NAME = "custom"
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


@dataclass(frozen=True)
class CustomModel(ObservationModel):
    """The loss is ``likelihood.loss / dispersion``, which takes y and f in the user's units."""

    likelihood: Any = None  # None in a loaded model's record, which only predicts
    link: str = "identity"
    calibrate: bool = True
    center: float = 0.0  # of y, which the fit has subtracted
    dispersion: float = 1.0
    resolution: float = 1.0  # y's standard deviation without its outliers
    slack: ClassVar[float] = 0.05  # The even nodes integrate a corner only roughly.

    @classmethod
    def of(cls, likelihood: Any, *, for_classes: bool) -> Self:
        if likelihood.link not in ("identity", "log"):
            raise ValueError(
                f"{type(likelihood).__name__}.link must be 'identity' or 'log'; "
                f"got {likelihood.link!r}."
            )
        link = "margin" if for_classes else likelihood.link
        return cls(likelihood, link, bool(likelihood.calibrate))

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            CUSTOM_NAME,
            self.link,
            user_defined=True,
            smooth=False,
            normalized=False,
            needs_sandwich=self.calibrate,
            flat_intercept=self.link == "identity",
        )

    @property
    def description(self) -> str:
        return "Your Likelihood"

    def configured(self, context: FitContext) -> ObservationModel:
        return replace(self.in_units_of(context), center=context.scaling.target_center)

    def declared(self) -> tuple[Hyperparameter, ...]:
        # A margin has a scale of its own, so its loss is left as it is.
        hyperprior = LogUniform() if self.calibrate and self.link != "margin" else None
        return (
            Hyperparameter(
                "dispersion", self.dispersion, hyperprior, low=1e-200, high=1e200, noise_power=1.0
            ),
            Hyperparameter("resolution", self.resolution),
        )

    @property
    def reported_values(self) -> dict[str, float]:
        return {}  # The user's own parameters may have the same names.

    def initialized(self, rows: Source, output: float, temperature: float) -> Self:
        fits, model = RowFits.of_constant(rows, output, temperature), self
        if not math.isfinite(
            fits.sum(lambda fit: (fit.weight @ self.losses(fit.y, fit.mean[:, 0]),))[0]
        ):
            raise ValueError(
                f"{type(self.likelihood).__name__}.loss(y, f) is NaN or infinite for some row at "
                "the start. It must be finite for every y and every real f; for a positive "
                "prediction, set link = 'log' and use exp(f)."
            )
        if self.link == "identity":
            spread = robust_std(*fits.distribution(lambda fit: fit.y)) or 1
            model = replace(self, resolution=self.target_scale * spread)
        return model.initialized_from(fits, output)

    @property
    def width(self) -> float:
        return 0.0

    def losses(self, y: Array, f: Array) -> Array:
        xp, name = namespace(f), type(self.likelihood).__name__
        y, flat = (
            self.center + self.target_scale * xp.reshape(a, (-1,))
            for a in xp.broadcast_arrays(y, f)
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
        sums = weights @ self.losses(y, mean[:, 0] + nodes[:, None] * std)
        return one_output(sums[0, :], sums[1, :] / std, sums[2, :] / std**2)

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        xp = namespace(mean)
        std = xp.sqrt(
            xp.maximum(
                as_float(variance[:, 0]), (_LEAST_STD * self.resolution / self.target_scale) ** 2
            )
        )
        return self._smoothed(y, mean, std, 41, 5.0)

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        """The loss is measured from that of a perfect output, as fits are compared by ratios."""
        xp, y, mean = namespace(outputs), as_float(y), as_float(outputs)
        size = self.resolution / self.target_scale
        loss, slope, _, _ = self._smoothed(y, mean, _SLOPE_STD * size, 3, 1.7)
        curvature = xp.abs(self._smoothed(y, mean, _CURVATURE_STD * size, 9, 3.0).curvature)
        if self.link != "margin":
            loss = loss - self.losses(y, xp.log(xp.maximum(y, 1e-10)) if self.link == "log" else y)
        return RowTerms(*(xp.astype(part, outputs.dtype) for part in (loss, slope, curvature)))

    def updated(self, fits: RowFits) -> tuple[Self, float]:
        """A log-likelihood's gradient has its curvature as its variance. Make that so."""
        raw, least = replace(self, dispersion=1.0), self.least_noise**2
        smoothing = max(smoothing_variance(self.link, fits), least)

        def sums(fit: RowFit) -> tuple[Array, Array]:
            terms = raw.expected_terms(fit.y, fit.mean, fit.variance + smoothing)
            squares = terms.gradient**2 + terms.curvature**2 * (fit.variance + least)
            return fit.weight @ squares[:, 0], fit.weight @ terms.curvature[:, 0]

        total, curvature = map(float, fits.sum(sums))
        return self.updated_to(total / curvature, fits) if curvature > 0 else (self, 0.0)
