"""A loss that the user defines, and of which only the values are known.

Its derivatives come from Stein's lemma. For an output ``f = mean + std * z`` with a standard normal
z, ``E[loss'] = E[z * loss] / std`` and ``E[loss''] = E[(z^2 - 1) * loss] / std^2``. These formulas
hold even if the loss is not smooth.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import numpy as np

from sklearn_blr.backend import Array, as_float, clip, like, namespace
from sklearn_blr.data import Source
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.links import link_function
from sklearn_blr.likelihoods.robust import robust_std
from sklearn_blr.likelihoods.row_fits import RowFit, RowFits, smoothing_variance
from sklearn_blr.likelihoods.row_terms import RowTerms, one_output
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter
from sklearn_blr.priors.hyperpriors import LogUniform

CUSTOM_NAME = "custom"
# The next three are standard deviations of the Gaussian that smooths the loss, as shares of the
# model's `resolution`. Below the first, rounding would swamp a second difference.
_LEAST_STD = 1e-5
# The gradient at a point is smoothed only slightly, so that the loss's minimum hardly moves.
_SLOPE_STD = 0.01
# The curvature at a point is smoothed widely, so that rows near a corner of the loss have some.
_CURVATURE_STD = 0.3
# Quadrature rules, as the number of nodes and their range in standard deviations on each side. An
# expectation needs close nodes to resolve a corner. The terms at a point only guide steps, so they
# use cheap rules.
_EXPECTATION_RULE = (41, 5.0)
_SLOPE_RULE = (3, 1.7)
_CURVATURE_RULE = (9, 3.0)
# A y at the end of the link's range is taken to be this far inside, to give it a best output.
_LEAST_TARGET = 1e-10


@cache
def _even_rule(n_nodes: int, limit: float) -> tuple[Array, Array]:
    """Return evenly spaced nodes z, and weights (3, n_nodes) for the three sums of Stein's lemma.

    The rule is exact for a quadratic loss. Even spacing is as good as Gauss-Hermite quadrature on a
    smooth loss, and far better on one with a corner.
    """
    z = np.linspace(-limit, limit, n_nodes)
    weights = np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()
    z /= np.sqrt(weights @ z**2)
    return z, weights * np.stack([z**0, z, 2 * (z**2 - 1) / (weights @ z**4 - 1)])


@dataclass(frozen=True)
class CustomModel(ObservationModel):
    """The loss is ``likelihood.loss / dispersion``, which takes y and f in the user's units."""

    likelihood: Any = None  # the user's object; None after loading, when the model only predicts
    link: str = "identity"
    calibrate: bool = True
    center: float = 0.0  # the value that the fit subtracted from y
    dispersion: float = 1.0
    resolution: float = 1.0  # a robust standard deviation of y, or 1 if the link is not identity
    slack: ClassVar[float] = 0.05  # Evenly spaced nodes integrate a corner only roughly.

    @classmethod
    def of(cls, likelihood: Any, *, for_classes: bool) -> Self:
        """Validate the user's likelihood object, and return its model."""
        if likelihood.link not in ("identity", "log", "logit"):
            raise ValueError(
                f"{type(likelihood).__name__}.link must be 'identity', 'log' or 'logit'; "
                f"got {likelihood.link!r}."
            )
        link = "margin" if for_classes else likelihood.link
        return cls(likelihood, link, bool(likelihood.calibrate))

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            CUSTOM_NAME,
            self.link,
            support={"margin": "classes", "logit": "proportions"}.get(self.link, "real"),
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
        # A classifier's margin has a fixed scale, so its loss is not rescaled.
        hyperprior = LogUniform() if self.calibrate and self.link != "margin" else None
        # The bounds only keep the scaled loss within the range of float64.
        return (
            Hyperparameter(
                "dispersion", self.dispersion, hyperprior, low=1e-200, high=1e200, noise_power=1.0
            ),
            Hyperparameter("resolution", self.resolution),
        )

    @property
    def reported_values(self) -> dict[str, float]:
        return {}  # Reporting them could overwrite parameters of the user's class.

    def initialized(self, rows: Source, output: float, temperature: float) -> Self:
        fits = RowFits.of_constant(rows, output, temperature)
        (total,) = fits.sum(lambda fit: (fit.weight @ self.losses(fit.y, fit.mean[:, 0]),))
        if not math.isfinite(total):
            raise ValueError(
                f"{type(self.likelihood).__name__}.loss(y, f) is NaN or infinite for some row at "
                "the start. It must be finite for every y and every real f; for a positive "
                "prediction, set link = 'log' and use exp(f)."
            )
        model = self
        if self.link == "identity":
            std = robust_std(*fits.distribution(lambda fit: fit.y)) or 1
            model = replace(self, resolution=self.target_scale * std)
        return model.initialized_from(fits, output)

    @property
    def width(self) -> float:
        return 0.0

    def losses(self, y: Array, f: Array) -> Array:
        """Return the user's loss divided by `dispersion`, shaped like f. y and f are scaled."""
        xp = namespace(f)
        name = type(self.likelihood).__name__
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

    def _smoothed(self, y: Array, mean: Array, std: Array, rule: tuple[int, float]) -> RowTerms:
        """Return the terms averaged over outputs with this `mean` (n, 1) and `std`, by a `rule`."""
        nodes, weights = (like(part, mean) for part in _even_rule(*rule))
        sums = weights @ self.losses(y, mean[:, 0] + nodes[:, None] * std)
        return one_output(sums[0, :], sums[1, :] / std, sums[2, :] / std**2)

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        xp = namespace(mean)
        least_variance = (_LEAST_STD * self.resolution / self.target_scale) ** 2
        std = xp.sqrt(xp.maximum(as_float(variance[:, 0]), least_variance))
        return self._smoothed(y, mean, std, _EXPECTATION_RULE)

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        """Return the terms at the given outputs, from a slightly smoothed loss.

        For a regressor, the loss of a perfect output is subtracted, because fits are compared by
        the ratio of their losses.
        """
        xp = namespace(outputs)
        y, mean = as_float(y), as_float(outputs)
        size = self.resolution / self.target_scale
        loss, slope, _, _ = self._smoothed(y, mean, _SLOPE_STD * size, _SLOPE_RULE)
        curvature = xp.abs(
            self._smoothed(y, mean, _CURVATURE_STD * size, _CURVATURE_RULE).curvature
        )
        if self.link != "margin":
            low, high = self.traits.limits
            perfect = link_function(self.link, clip(y, low + _LEAST_TARGET, high - _LEAST_TARGET))
            loss = loss - self.losses(y, perfect)
        return RowTerms(*(xp.astype(part, outputs.dtype) for part in (loss, slope, curvature)))

    def updated(self, fits: RowFits) -> tuple[Self, float]:
        """Choose the dispersion at which the gradient's variance equals the mean curvature.

        The two are equal for a true log-likelihood, so this puts the loss on a comparable scale.
        """
        unscaled = replace(self, dispersion=1.0)
        least_variance = self.least_noise**2
        smoothing = max(smoothing_variance(self.link, fits), least_variance)

        def sums(fit: RowFit) -> tuple[Array, Array]:
            terms = unscaled.expected_terms(fit.y, fit.mean, fit.variance + smoothing)
            # The second term is the gradient's variance under q, which an overfit would hide.
            squares = terms.gradient**2 + terms.curvature**2 * (fit.variance + least_variance)
            return fit.weight @ squares[:, 0], fit.weight @ terms.curvature[:, 0]

        total, curvature = map(float, fits.sum(sums))
        return self.updated_to(total / curvature, fits) if curvature > 0 else (self, 0.0)
