"""Shares that lie strictly between 0 and 1."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import hermite_rule
from sklearn_blr.likelihoods.elementwise import IntegratedModel
from sklearn_blr.likelihoods.integration import add_deviations, n_nodes_for, quadrature_terms
from sklearn_blr.likelihoods.links import link_function, logit_normal_moments
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter
from sklearn_blr.priors.hyperpriors import HalfCauchy

_TRAITS = Traits(
    "beta",
    "logit",
    support="shares",
    includes_normalizer=True,
    flat_intercept=True,
    is_coupled=True,
)
# With a smaller precision most draws would round to 0 or 1. With a larger one, the terms of the
# loss would cancel to within rounding.
_LEAST_PRECISION, _MOST_PRECISION = 1e-2, 1e9
_LARGEST_LOGIT = 300.0  # The square of the smaller shape is then still a positive float64.
_DIFFERENCE = 1e-4  # the step of a central difference of the cdf, in widths of the likelihood


def _trigamma(x: Array) -> Array:
    """Return the second derivative of log Gamma, to five digits, which is enough for a step."""
    shifted = 1 / (x + 2)
    series = shifted * (1 + shifted * (0.5 + shifted * (1 - shifted**2 / 5) / 6))
    return (1 / x) ** 2 + (1 / (x + 1)) ** 2 + series


@dataclass(frozen=True)
class BetaModel(IntegratedModel):
    """y is beta-distributed with the mean sigmoid(f). Its two shapes sum to `precision`."""

    precision: float = 2.0

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def declared(self) -> tuple[Hyperparameter, ...]:
        high = min(max(self.least_noise, 1e-100) ** -2, _MOST_PRECISION)
        return (
            Hyperparameter(
                "precision",
                self.precision,
                HalfCauchy(),
                low=_LEAST_PRECISION,
                high=high,
                noise_power=-1.0,
            ),
        )

    @property
    def noise_width(self) -> float:
        return min(2 / (1 + self.precision) ** 0.5, 1.0)

    def _shapes(self, f: Array) -> tuple[Array, Array]:
        xp = namespace(f)
        odds = xp.exp(xp.minimum(xp.maximum(f, -_LARGEST_LOGIT), _LARGEST_LOGIT))
        second = self.precision / (1 + odds)
        return odds * second, second

    def _loss_and_slope(self, logit: Array, first: Array, second: Array) -> tuple[Array, Array]:
        loss = sf.gammaln(first) + sf.gammaln(second) - first * logit
        return loss, self._slope(logit, first, second)

    def _slope(self, logit: Array, first: Array, second: Array) -> Array:
        return first * second / self.precision * (sf.digamma(first) - sf.digamma(second) - logit)

    def kernel(self, y: Array, size: Array, f: Array) -> tuple[Array, Array, Array]:
        """Return the terms with the Fisher information as the curvature."""
        first, second = self._shapes(f)
        curvature = (first * second / self.precision) ** 2 * (_trigamma(first) + _trigamma(second))
        return *self._loss_and_slope(link_function("logit", y), first, second), curvature

    def expected_kernel(
        self, y: Array, size: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        logit = link_function("logit", y)
        return quadrature_terms(
            lambda f: self._loss_and_slope(logit, *self._shapes(f)),
            mean[:, None],
            variance[:, None],
            self.width,
        )

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        model = self.with_values(values)
        first, second = model._shapes(outputs[0])
        kernel = sf.gammaln(first) + sf.gammaln(second) - first * link_function("logit", y)
        return kernel + model.normalizer(y, 1.0)

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        model = self.with_values(values)
        return model._slope(link_function("logit", y), *model._shapes(outputs))

    def value_derivatives(
        self, y: Array, weight: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array, Array]:
        """Return the derivatives in closed form, which takes a third of the gamma functions."""
        xp, precision = namespace(mean), like(self.precision, mean)
        std = xp.sqrt(xp.maximum(variance[:, 0], 0.0))
        # Half the usual nodes are as accurate here, because no derivative is taken of their sum.
        nodes, weights = hermite_rule(max(n_nodes_for(std) // 2, 2), mean)
        first, second = self._shapes(mean[:, 0] + nodes[:, None] * std)
        logit, total = link_function("logit", y), sf.digamma(precision)
        loss = weights @ (sf.gammaln(first) + sf.gammaln(second) - first * logit)
        by_first = sf.digamma(first) - total - xp.log(y)
        by_second = sf.digamma(second) - total - xp.log1p(-y)
        bends = first * _trigamma(first), second * _trigamma(second)
        gradient = weights @ (first * by_first + second * by_second) @ weight
        hessian = first * bends[0] + second * bends[1] - precision**2 * _trigamma(precision)
        cross = first * second / precision * (by_first - by_second + bends[0] - bends[1])
        return (
            weight @ (loss + self.normalizer(y, 1.0)),
            xp.reshape(gradient, (1,)),
            xp.reshape(gradient + weights @ hessian @ weight, (1, 1)),
            (weights @ cross)[:, None, None],
        )

    def normalizer(self, y: Array, size: Array) -> Array:
        xp = namespace(y)
        total = sf.gammaln(like(self.precision, y))
        return xp.log(y) + (1 - self.precision) * xp.log1p(-y) - total

    def is_possible(self, y: Array, size: Array) -> Array:
        return (y > 0) & (y < 1)

    def conditional_cdf(self, y: Array, size: Array, f: Array) -> Array:
        xp = namespace(f)
        return sf.betainc(*self._shapes(f), xp.minimum(xp.maximum(y, 0.0), 1.0) + 0 * f)

    def typical_output(self, y: Array, size: Array) -> tuple[Array, Array]:
        xp, is_inside = namespace(y), self.is_possible(y, size)
        y = xp.where(is_inside, y, 0.5)
        # A small shape spreads its mass over so many orders of magnitude that it reaches any y.
        first, second = (
            self.precision * share + 1 / (1 + xp.abs(xp.log(share))) for share in (y, 1 - y)
        )
        width = xp.minimum(xp.sqrt(1 / first + 1 / second), 1.0)
        return xp.log(first / second), xp.where(is_inside, width, 1e150)

    def log_tails(self, y: Array, *outputs: Array) -> tuple[Array, Array, Array]:
        (f,) = outputs
        xp, step = namespace(f), _DIFFERENCE * self.noise_width
        y = y + 0 * f

        def tails(f: Array) -> tuple[Array, Array]:
            first, second = self._shapes(f)
            return sf.betainc(first, second, y), sf.betainc(second, first, 1 - y)

        (below, above), before, after = tails(f), tails(f - step), tails(f + step)
        change = xp.where(below < above, before[0] - after[0], after[1] - before[1])
        return xp.log(below), xp.log(above), xp.log(xp.maximum(change, 0.0) / (2 * step))

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        return rng.beta(*self._shapes(outputs[:, 0, :]))

    def noise_std(self, *moments: Array) -> Array:
        return (logit_normal_moments(*moments)[2] / (1 + self.precision)) ** 0.5

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(moments[0]), moments
        wanted = like(np.append(levels, 0.5), sd) + 0 * sd
        shares = sf.betaincinv(*self._shapes(center), wanted)
        logits = link_function("logit", xp.minimum(xp.maximum(shares, 1e-300), 1 - 1e-16))
        median, z = logits[:, -1:], like(sf.normal_ppf(levels), sd)
        return sf.expit(median + add_deviations(logits[:, :-1] - median, sd * z))


class Beta(Likelihood):
    """Shares strictly between 0 and 1, whose variance is ``mean * (1 - mean) / (1 + precision)``.

    Parameters
    ----------
    precision : float, default=None
        `None` learns it.
    """

    link = "logit"

    def __init__(self, precision: float | None = None) -> None:
        self.precision = precision

    _model = BetaModel
