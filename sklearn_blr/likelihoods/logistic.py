"""The logistic likelihood for two classes. With three or more, it becomes softmax."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, as_float, device_of, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.fusion import fused
from sklearn_blr.backend.quadrature import gauss_hermite, logistic_mixture, logistic_normal
from sklearn_blr.data import Rows
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.links import QUADRATURE_VARIANCE, logit_normal_moments
from sklearn_blr.likelihoods.probabilities import (
    N_BINARY_NODES,
    BinaryNormal,
    Probabilities,
    class_entropy,
)
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.row_terms import RowTerms, one_output
from sklearn_blr.likelihoods.softmax import LOGIT_TRAITS, softmax_model
from sklearn_blr.likelihoods.traits import FitContext, Traits

# Pairs of a variance and a number of Gauss-Hermite nodes. Up to that variance, the nodes are about
# as accurate as `logistic_normal` (1e-7), and several times cheaper on a CPU.
_NODES_UP_TO_VARIANCE = ((0.02, 3), (0.15, 5), (0.5, 9))
# With fewer rows than this, choosing among those rules costs more than it saves.
_MANY_ROWS = 1000
# A rule is used if at most this share of the rows exceed its variance. Those are computed twice.
_MOST_RECOMPUTED = 1 / 8
# A chain's loss counts as linear past this logit. Its tail would have subnormal numbers, which are
# slow.
_FAR_LOGIT = 30.0


@fused
def softplus_terms(f: Array) -> tuple[Array, Array, Array]:
    """Return softplus(f) and its first two derivatives, each accurate in the tails."""
    xp = namespace(f)
    softplus = xp.log1p(xp.exp(-xp.abs(f)))
    softplus += xp.maximum(f, 0.0)
    sigmoid = xp.exp(f - softplus)
    return softplus, sigmoid, sigmoid * xp.exp(-softplus)


def chain_softplus(f: Array) -> Array:
    """Return softplus(f) on the host, with a small absolute error. This overwrites f."""
    tails = np.minimum(np.abs(f), _FAR_LOGIT)
    np.log1p(np.exp(np.negative(tails, out=tails), out=tails), out=tails)
    return np.add(tails, np.maximum(f, 0.0, out=f), out=tails)


def expected_softplus_terms(mean: Array, variance: Array) -> tuple[Array, ...]:
    """Return the expectations of `softplus_terms` for normal f. All arrays have the shape (n,)."""
    if device_of(mean).is_host and mean.size >= _MANY_ROWS:
        for limit, n_nodes in _NODES_UP_TO_VARIANCE:
            (wide,) = (variance > limit).nonzero()
            if wide.size <= _MOST_RECOMPUTED * variance.size:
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
        loss, slope, curvature = expected_softplus_terms(sign * mean[:, 0], variance)
        return one_output(loss, sign * slope, curvature)

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        return chain_softplus((1 - 2 * y) * outputs[0])

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        return 0.5 * np.tanh(0.5 * outputs) + (0.5 - y)

    def baseline_misfit(self, rows: Rows, output: float) -> float:
        return self.log_misfit(class_entropy(rows))

    def probabilities(self, mean: Array, variance: Array) -> Probabilities:
        return LogisticNormal(mean, variance)


@dataclass(frozen=True)
class LogisticNormal(BinaryNormal):
    """The probabilities of two classes, where the logit of the second is Gaussian."""

    def _reflected(self) -> tuple[Array, Array, Array]:
        """Return shift, weights and z, which give the probability of the less likely class.

        That probability is ``exp(shift) * weights @ normal_cdf(z)``, from a mixture of normals that
        approximates the logistic distribution. The mixture has a small absolute error, which would
        swamp a far tail. For a variance v, E[sigmoid(f)] at the mean m is ``exp(m + v / 2)`` times
        its value at the mean ``-m - v``. This identity moves a far tail to where the relative error
        is small.
        """
        xp = namespace(self.logit)
        mean, variance = -xp.abs(self.logit[:, 0]), self.variance[:, 0]
        weights, stds = logistic_mixture(variance)
        shift = xp.minimum(mean + variance / 2, 0.0)
        return shift, weights, (mean - 2 * shift) / stds

    def _by_class(self, less_likely: Array, more_likely: Array) -> Array:
        """Arrange the values (n,) of each row's less and more likely class as columns (n, 2)."""
        xp = namespace(less_likely)
        pair = xp.stack([less_likely, more_likely], axis=1)
        return xp.where(self.logit > 0, pair, xp.flip(pair, axis=1))

    def mean(self) -> Array:
        xp = namespace(self.logit)
        shift, weights, z = self._reflected()
        smaller = xp.minimum(xp.exp(shift) * (weights @ sf.normal_cdf(z)), 0.5)
        return self._by_class(smaller, 1 - smaller)

    def log_mean(self) -> Array:
        xp = namespace(self.logit)
        shift, weights, z = self._reflected()
        terms = sf.normal_log_cdf(z) + xp.log(weights)[:, None]
        smaller = xp.minimum(shift + sf.log_sum_exp(terms, axis=0)[0, :], -float(np.log(2)))
        return self._by_class(smaller, xp.log1p(-xp.exp(smaller)))

    def std(self) -> Array:
        xp = namespace(self.logit)
        std = xp.sqrt(logit_normal_moments(self.logit, xp.sqrt(self.variance))[1])
        return xp.concat([std, std], axis=1)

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

        (quadrature,) = gauss_hermite(entropy, mean, variance, N_BINARY_NODES)
        return xp.where((variance < QUADRATURE_VARIANCE) | (mean < -variance), quadrature, closed)


class Logistic(Likelihood):
    """The logistic function for two classes, and softmax for three or more."""

    _model = LogisticModel
