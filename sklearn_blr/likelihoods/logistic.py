"""Two classes through the logistic function. For three or more it hands over to softmax."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, as_float, device_of, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import gauss_hermite, logistic_mixture, logistic_normal
from sklearn_blr.data import Rows
from sklearn_blr.likelihoods.base import Likelihood, ObservationModel, RowTerms, one_output
from sklearn_blr.likelihoods.probabilities import (
    N_BINARY_NODES,
    BinaryNormal,
    Probabilities,
    class_entropy,
)
from sklearn_blr.likelihoods.softmax import LOGIT_TRAITS, softmax_model
from sklearn_blr.likelihoods.traits import FitContext, Traits

# Up to these variances, so many Gauss-Hermite nodes are about as accurate as the closed form
# (1e-7) and several times cheaper on a CPU.
_NODES_UP_TO_VARIANCE = ((0.02, 3), (0.15, 5), (0.5, 9))
_MANY_ROWS = 1000  # With fewer, choosing among them costs more than it saves.
# Below this variance quadrature is accurate, and the closed forms' differences would cancel.
_QUADRATURE_VARIANCE = 2.0


def softplus_terms(f: Array) -> tuple[Array, Array, Array]:
    """softplus(f) and its first two derivatives, each accurate in the tails."""
    xp = namespace(f)
    softplus = xp.log1p(xp.exp(-xp.abs(f)))
    softplus += xp.maximum(f, 0.0)
    sigmoid = xp.exp(f - softplus)
    return softplus, sigmoid, sigmoid * xp.exp(-softplus)


def _expected_softplus_terms(mean: Array, variance: Array) -> tuple[Array, ...]:
    if device_of(mean).is_host and mean.size >= _MANY_ROWS:
        for limit, n_nodes in _NODES_UP_TO_VARIANCE:
            (wide,) = (variance > limit).nonzero()
            if 8 * wide.size <= variance.size:
                terms = gauss_hermite(softplus_terms, mean, variance, n_nodes)
                if wide.size:
                    exact = logistic_normal(mean[wide], variance[wide])
                    for term, replacement in zip(terms, exact, strict=True):
                        term[wide] = replacement
                return terms
    return logistic_normal(mean, variance)


@dataclass(frozen=True)
class LogisticModel(ObservationModel):
    """The loss is ``softplus(-f)`` where y is 1, and ``softplus(f)`` where it is 0."""

    @property
    def traits(self) -> Traits:
        return LOGIT_TRAITS

    def configured(self, context: FitContext) -> ObservationModel:
        return softmax_model(context) if context.n_classes > 2 else self

    def pointwise(self, y: Array, f: Array) -> tuple[Array, Array, Array]:
        sign = 1 - 2 * y
        loss, slope, curvature = softplus_terms(sign * f)
        return loss, sign * slope, curvature

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        sign = 1 - 2 * y
        variance = as_float(variance[:, 0])
        loss, slope, curvature = _expected_softplus_terms(sign * mean[:, 0], variance)
        return one_output(loss, sign * slope, curvature)

    def baseline_misfit(self, rows: Rows, output: float) -> float:
        return self.log_misfit(class_entropy(rows))

    def probabilities(self, mean: Array, variance: Array) -> Probabilities:
        return LogisticNormal(mean, variance)


@dataclass(frozen=True)
class LogisticNormal(BinaryNormal):
    """Two classes. The second one's logit has this mean and variance, each ``(n, 1)``."""

    def _reflected(self) -> tuple[Array, Array, Array]:
        """The less likely class's probability as ``exp(shift) * shares @ cdf(z)``.

        The normal mixture's error is absolute. E[sigmoid(f)] at mean m is exp(m + v/2) times its
        value at mean -m - v, which moves a far tail to where the error is relative.
        """
        xp = namespace(self.logit)
        mean, variance = -xp.abs(self.logit[:, 0]), self.variance[:, 0]
        shares, spread = logistic_mixture(variance)
        shift = xp.minimum(mean + variance / 2, 0.0)
        return shift, shares, (mean - 2 * shift) / spread

    def _by_class(self, less_likely: Array, more_likely: Array) -> Array:
        xp = namespace(less_likely)
        pair = xp.stack([less_likely, more_likely], axis=1)
        return xp.where(self.logit > 0, pair, xp.flip(pair, axis=1))

    def mean(self) -> Array:
        xp = namespace(self.logit)
        shift, shares, z = self._reflected()
        smaller = xp.minimum(xp.exp(shift) * (shares @ sf.normal_cdf(z)), 0.5)
        return self._by_class(smaller, 1 - smaller)

    def log_mean(self) -> Array:
        xp = namespace(self.logit)
        shift, shares, z = self._reflected()
        terms = sf.normal_log_cdf(z) + xp.log(shares)[:, None]
        smaller = xp.minimum(shift + sf.log_sum_exp(terms, axis=0)[0, :], -float(np.log(2)))
        return self._by_class(smaller, xp.log1p(-xp.exp(smaller)))

    def std(self) -> Array:
        xp = namespace(self.logit)
        mean, variance = -xp.abs(self.logit[:, 0]), self.variance[:, 0]
        _, first, slope = logistic_normal(mean, variance)
        center = sf.expit(mean)

        def powers(f: Array) -> tuple[Array, Array]:
            deviation = sf.expit(f) - center
            return deviation, deviation**2

        bias, square = gauss_hermite(powers, mean, variance, N_BINARY_NODES)
        closed = first * (1 - first) - slope
        quadrature = (variance < _QUADRATURE_VARIANCE) | (mean < -3 * variance)
        std = xp.sqrt(xp.maximum(xp.where(quadrature, square - bias**2, closed), 0.0))
        return xp.stack([std, std], axis=1)

    @staticmethod
    def inverse_link(outputs: Array) -> Array:
        return sf.expit(outputs)

    def expected_entropy(self) -> Array:
        xp = namespace(self.logit)
        mean, variance = -xp.abs(self.logit[:, 0]), self.variance[:, 0]
        # The entropy is softplus(f) - f * sigmoid(f); Stein's lemma gives the second term.
        softplus, probability, slope = logistic_normal(mean, variance)
        closed = softplus - mean * probability - variance * slope

        def entropy(f: Array) -> tuple[Array]:
            return (xp.log1p(xp.exp(-xp.abs(f))) + xp.abs(f) * sf.expit(-xp.abs(f)),)

        (by_nodes,) = gauss_hermite(entropy, mean, variance, N_BINARY_NODES)
        return xp.where((variance < _QUADRATURE_VARIANCE) | (mean < -variance), by_nodes, closed)


class Logistic(Likelihood):
    """The logistic function for two classes, and softmax for three or more."""

    _model = LogisticModel
