"""Counts with more zeros than their distribution allows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import hermite_rule
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.counts import CountModel
from sklearn_blr.likelihoods.integration import MAX_EXPONENT
from sklearn_blr.likelihoods.logistic import expected_softplus_terms, softplus_terms
from sklearn_blr.likelihoods.row_terms import RowTerms, by_kind
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.likelihoods.two_outputs import (
    as_curvature,
    draws_of_pair,
    pair_moments,
    pair_terms,
)
from sklearn_blr.likelihoods.wrappers import WrappedModel, Wrapper

# The predictive distribution is a mixture over so many values of the second output. The chance of
# an extra zero is then right to about 0.001, even if its logit has an sd of 3.
_N_NODES = 16


@dataclass(frozen=True)
class ZeroInflatedModel(WrappedModel):
    """y is 0 with the probability sigmoid(f1), and otherwise a count with the mean exp(f0)."""

    inner: CountModel = field(kw_only=True)
    joint: bool = field(default=False, kw_only=True, repr=False)

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            f"zero_inflated({self.inner.traits.name})",
            "log",
            support="counts",
            n_outputs=2,
            output_names=("count", "zero"),
            has_extra_zeros=True,
            includes_normalizer=True,
            is_coupled=True,
        )

    def configured(self, context: FitContext) -> ObservationModel:
        model: Any = super().configured(context)
        return replace(model, joint=context.joint)

    @property
    def n_outputs(self) -> int:
        return 2

    @property
    def is_joint(self) -> bool:
        return self.joint

    @property
    def keeps_observed_curvature(self) -> bool:
        """The Fisher information would credit a stream's run of zeros with what counts tell."""
        return self.joint

    def _zero_terms(self, f: Array, g: Array) -> tuple[Array, Array, Array]:
        """Return the loss of a zero, and its slopes in the log mean f and the logit g."""
        xp = namespace(f)
        of_count, slope = self.inner.zero_loss(f)
        softplus, chance, _ = softplus_terms(g)
        is_counted = sf.expit(-g - of_count)  # the probability that the count gave this zero
        loss = softplus - xp.logaddexp(g + 0 * of_count, -of_count + 0 * g)
        return loss, is_counted * slope, chance - 1 + is_counted

    def _positive_terms(self, counts: RowTerms, of_logit: Any) -> RowTerms:
        xp, (softplus, chance, curvature) = namespace(counts.loss), of_logit
        gradient = xp.stack([counts.gradient[:, 0], chance], axis=1)
        curvatures = as_curvature(counts.curvature[:, 0], 0 * curvature, curvature, self.joint)
        return RowTerms(counts.loss + softplus, gradient, curvatures)

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        """Return the terms with the Fisher information, because a zero's Hessian is indefinite."""
        xp, f, g = namespace(outputs), outputs[:, 0], outputs[:, 1]
        positive = self._positive_terms(self.inner.terms(y, outputs[:, :1]), softplus_terms(g))
        loss, by_f, by_g = self._zero_terms(f, g)
        zero, chance, slope = xp.exp(-loss), sf.expit(g), self.inner.zero_loss(f)[1]
        # The count's information is the slope of its loss at zero. A zero's share of it is swapped.
        counted_zero = sf.expit(-g) * xp.exp(-self.inner.zero_loss(f)[0])
        first = zero * by_f**2 + sf.expit(-g) * slope - counted_zero * slope**2
        cross = zero * by_f * by_g - chance * counted_zero * slope
        second = zero * by_g**2 - xp.expm1(-loss) * chance**2
        return RowTerms(
            xp.where(y > 0, positive.loss, loss),
            xp.where((y > 0)[:, None], positive.gradient, xp.stack([by_f, by_g], axis=1)),
            as_curvature(xp.maximum(first, 0.0), cross, second, self.joint),
        )

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        def of_positive(y: Array, mean: Array, variance: Array) -> RowTerms:
            own = namespace(mean).linalg.diagonal(variance) if variance.ndim == 3 else variance
            counts = self.inner.expected_terms(y, mean[:, :1], own[:, :1])
            return self._positive_terms(counts, expected_softplus_terms(mean[:, 1], own[:, 1]))

        def of_zero(y: Array, mean: Array, variance: Array) -> RowTerms:
            return pair_terms(self._zero_terms, mean, variance, (1.0, 1.0), joint=self.joint)

        kinds = (y > 0, of_positive), (y <= 0, of_zero)
        return by_kind(kinds, y, mean, as_float(variance))

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        counts = self.inner.chain_losses(y, outputs[:1], values)
        counts[:, y <= 0] = -np.logaddexp(outputs[1][:, y <= 0], -counts[:, y <= 0])
        return counts + softplus_terms(outputs[1])[0]

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        is_counted = np.ones_like(outputs[0])
        of_count = self.inner.with_values(values).zero_loss(outputs[0][:, y <= 0])[0]
        is_counted[:, y <= 0] = 1 / (1 + np.exp(outputs[1][:, y <= 0] + of_count))
        slopes = self.inner.chain_slopes(y, outputs[:1], values)[0]
        return np.stack([is_counted * slopes, is_counted - 1 / (1 + np.exp(outputs[1]))])

    def output_moments(self, mean: Array, variance: Array) -> tuple[Array, ...]:
        return pair_moments(mean, variance)

    def draw_outputs(self, z: Array, *moments: Array) -> Array:
        return draws_of_pair(z, *moments)

    def expected_y(self, outputs: Array) -> Array:
        return namespace(outputs).exp(outputs[:, 0, :]) * sf.expit(-outputs[:, 1, :])

    def _log_moment(self, power: int, of_chance: int, *moments: Array) -> Array:
        """Return the log of the mean of ``exp(power * f0) * sigmoid(-f1) ** of_chance``."""
        xp, (center, sd, logit, logit_sd, slope) = namespace(moments[0]), moments
        nodes, weights = hermite_rule(2 * _N_NODES, sd)
        # Weighting by exp(power * f0) shifts f1 by that power times their covariance.
        softplus = softplus_terms(logit + logit_sd * (power * slope + nodes))[0]
        chance = sf.log_sum_exp(xp.log(weights) - of_chance * softplus, axis=1)
        return power * center + (power * sd) ** 2 / 2 + chance

    def linked_moments(self, *moments: Array) -> tuple[Array, Array]:
        """Return the moments of the log-normal that has the mean and variance of E[y | f]."""
        xp = namespace(moments[0])
        first, second = (self._log_moment(power, power, *moments) for power in (1, 2))
        variance = xp.maximum(second - 2 * first, 0.0)
        return first - variance / 2, xp.sqrt(variance)

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        counts = self.inner.draw(outputs, rng)
        return np.where(rng.random(counts.shape) < sf.expit(outputs[:, 1, :]), 0.0, counts)

    def noise_std(self, *moments: Array) -> Array:
        xp = namespace(moments[0])
        mean, square, of_mean = (
            self._log_moment(*pair, *moments) for pair in ((1, 1), (2, 1), (2, 2))
        )
        excess = self.inner.overdispersion - xp.expm1(xp.minimum(of_mean - square, 0.0))
        return xp.hypot(xp.exp(mean / 2), xp.exp(square / 2) * xp.sqrt(excess))

    def _by_nodes(self, function: Any, y: Array, *moments: Array) -> tuple[Array, Array, Array]:
        """Return the log weights of an extra zero and of a count at each node of f1, (n, nodes).

        The third result is `function` of y and the moments of f0 given that node.
        """
        xp, (center, sd, logit, logit_sd, slope) = namespace(y), moments
        nodes, weights = hermite_rule(_N_NODES, y)
        logits, centers = logit + logit_sd * nodes, center + slope * nodes
        columns = y, centers, xp.sqrt(xp.maximum(sd**2 - slope**2, 0.0))
        flat = (xp.reshape(each + 0 * nodes, (-1, 1)) for each in columns)
        of_count = xp.log(weights) - softplus_terms(logits)[0]
        return of_count + logits, of_count, xp.reshape(function(*flat), centers.shape)

    def cdf(self, y: Array, *moments: Array) -> Array:
        xp = namespace(y)
        zero, count, mass = self._by_nodes(self.inner.cdf, y, *moments)
        total = xp.sum(xp.exp(zero) + xp.exp(count) * mass, axis=1, keepdims=True)
        return xp.where(y < 0, 0.0, total)

    def logpdf(self, y: Array, *moments: Array) -> Array:
        xp = namespace(y)
        zero, count, logs = self._by_nodes(self.inner.logpdf, xp.maximum(y, 0.0), *moments)
        logs = xp.where(y > 0, count + logs, xp.logaddexp(zero, count + logs))
        total = sf.log_sum_exp(xp.maximum(logs, -math.exp(MAX_EXPONENT)), axis=1)
        return xp.where(y < 0, -math.inf, xp.minimum(total, 0.0))

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        """Return the count's own quantiles, which cover the range where the cdf rises."""
        counts = self.inner.rough_quantiles(levels, *moments[:2])
        return namespace(counts).where(like(levels, counts) < 1e-6, 0.0, counts)


class ZeroInflated(Wrapper):
    """Counts with extra zeros. The logit of their chance is a second output of the model.

    `coef_` describes the count, and `summary` has the weights of both outputs.

    Parameters
    ----------
    likelihood : "poisson", "negative_binomial" or such an object
    """

    link = "log"
    _name = "zero_inflated"
    _accepted = ("poisson", "negative_binomial")

    def _around(self, inner: ObservationModel) -> ObservationModel:
        assert isinstance(inner, CountModel)
        return ZeroInflatedModel(inner=inner, fixed=inner.fixed)
