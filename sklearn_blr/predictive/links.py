"""Class probabilities from Gaussian logits, or from draws of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, like, namespace, place_of
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.linalg import rounded_cholesky
from sklearn_blr.expectations import (
    gauss_hermite,
    logistic_mixture,
    logistic_normal,
    normal_points,
)

_N_POINTS = 1024
# Below this variance quadrature is accurate, and the closed forms' differences would cancel.
_QUADRATURE_VARIANCE = 2.0
_N_NODES = 32
_LEGENDRE = np.polynomial.legendre.leggauss(48)


def _logit_quantiles(logit: Array, variance: Array, levels: Array) -> Array:
    """Of minus the logit and of the logit: ``(n, 2, levels)``."""
    xp = namespace(logit)
    offset = xp.sqrt(variance) * xp.where(variance > 0, sf.normal_ppf(like(levels, logit)), 0.0)
    return xp.stack([offset - logit, offset + logit], axis=1)


@dataclass(frozen=True)
class LogisticNormal:
    """Two classes. The second one's logit has this mean and variance, each ``(n, 1)``."""

    logit: Array
    variance: Array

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

        bias, square = gauss_hermite(powers, mean, variance, _N_NODES)
        closed = first * (1 - first) - slope
        quadrature = (variance < _QUADRATURE_VARIANCE) | (mean < -3 * variance)
        std = xp.sqrt(xp.maximum(xp.where(quadrature, square - bias**2, closed), 0.0))
        return xp.stack([std, std], axis=1)

    def quantiles(self, levels: Array) -> Array:
        return sf.expit(_logit_quantiles(self.logit, self.variance, levels))

    def expected_entropy(self) -> Array:
        xp = namespace(self.logit)
        mean, variance = -xp.abs(self.logit[:, 0]), self.variance[:, 0]
        # The entropy is softplus(f) - f * sigmoid(f); Stein's lemma gives the second term.
        softplus, probability, slope = logistic_normal(mean, variance)
        closed = softplus - mean * probability - variance * slope

        def entropy(f: Array) -> tuple[Array]:
            return (xp.log1p(xp.exp(-xp.abs(f))) + xp.abs(f) * sf.expit(-xp.abs(f)),)

        (by_nodes,) = gauss_hermite(entropy, mean, variance, _N_NODES)
        return xp.where((variance < _QUADRATURE_VARIANCE) | (mean < -variance), by_nodes, closed)


@dataclass(frozen=True)
class ProbitNormal:
    """Two classes. The second has probability Phi(f); f has this mean and variance, ``(n, 1)``."""

    logit: Array
    variance: Array

    def _scores(self) -> Array:
        xp = namespace(self.logit)
        score = self.logit / xp.sqrt(1 + self.variance)
        return xp.concat([-score, score], axis=1)

    def mean(self) -> Array:
        return sf.normal_cdf(self._scores())

    def log_mean(self) -> Array:
        return sf.normal_log_cdf(self._scores())

    def std(self) -> Array:
        """E[Phi(f)^2] is a bivariate normal cdf, and the variance is its rise with the correlation.

        That is the integral of exp(-score^2 / (1 + sin(angle))) / (2 pi), where nothing cancels.
        """
        xp, square = namespace(self.logit), self._scores()[:, :1] ** 2
        nodes, weights = (like(part / 2, square) for part in _LEGENDRE)
        end = xp.atan2(self.variance, xp.sqrt(1 + 2 * self.variance))
        logs = xp.log(weights) - square / (1 + xp.sin(end * (nodes + 0.5)))
        std = xp.sqrt(end / (2 * math.pi)) * xp.exp(sf.log_sum_exp(logs, axis=1) / 2)
        return xp.concat([std, std], axis=1)

    def quantiles(self, levels: Array) -> Array:
        return sf.normal_cdf(_logit_quantiles(self.logit, self.variance, levels))

    def expected_entropy(self) -> Array:
        """The entropy is a normal density times a slow function; nodes follow the product."""
        xp, mean, total = namespace(self.logit), self.logit[:, 0], 1 + self.variance[:, 0]

        def slow(f: Array) -> tuple[Array]:
            size = xp.minimum(xp.abs(f), 37.0)  # The density underflows past this.
            tail = sf.normal_cdf(-size)
            entropy = -tail * xp.log(tail) - (1 - tail) * xp.log1p(-tail)
            return (entropy / sf.normal_pdf(size),)

        (factor,) = gauss_hermite(slow, mean / total, self.variance[:, 0] / total, _N_NODES)
        return factor * sf.normal_pdf(mean / xp.sqrt(total)) / xp.sqrt(total)


class _OverPoints(ABC):
    """Summaries of softmax over weighted points."""

    @abstractmethod
    def _map(self, summary: Callable[[Array, Array], Array], *, widen: bool = True) -> Array:
        """Apply `summary` to logits ``(rows, K, points)`` and the points' weights.

        Without `widen` the weights must be equal.
        """

    def mean(self) -> Array:
        def mean(logits: Array, weights: Array) -> Array:
            # The weights sum to 1 only up to rounding.
            return namespace(logits).minimum(sf.softmax(logits, axis=1) @ weights, 1.0)

        return self._map(mean)

    def log_mean(self) -> Array:
        def log_mean(logits: Array, weights: Array) -> Array:
            xp = namespace(logits)
            terms = logits - sf.log_sum_exp(logits, axis=1) + xp.log(weights)
            return xp.minimum(sf.log_sum_exp(terms, axis=2)[..., 0], 0.0)

        return self._map(log_mean)

    def std(self) -> Array:
        def std(logits: Array, weights: Array) -> Array:
            probability = sf.softmax(logits, axis=1)
            deviation = probability - (probability @ weights)[..., None]
            return namespace(logits).sqrt(deviation**2 @ weights)

        return self._map(std)

    def quantiles(self, levels: Array) -> Array:
        def quantiles(logits: Array, _: Array) -> Array:
            place, n_points = place_of(logits), logits.shape[2]
            ranks = np.clip(levels * n_points - 0.5, 0, n_points - 1)
            below, above = (place.move(f(ranks).astype(np.int64)) for f in (np.floor, np.ceil))
            share, ends = like(ranks % 1, logits), like(levels, logits)
            ordered = place.xp.sort(sf.softmax(logits, axis=1), axis=2, stable=False)
            low, high = (place.xp.take(ordered, ranks, axis=2) for ranks in (below, above))
            return place.xp.where((ends == 0) | (ends == 1), ends, low + share * (high - low))

        return self._map(quantiles, widen=False)

    def expected_entropy(self) -> Array:
        def entropy(logits: Array, weights: Array) -> Array:
            xp = namespace(logits)
            log_probability = logits - sf.log_sum_exp(logits, axis=1)
            return -xp.sum(xp.exp(log_probability) * log_probability, axis=1) @ weights

        return self._map(entropy)


@dataclass(frozen=True)
class SoftmaxNormal(_OverPoints):
    """Three or more classes, averaged over points that are the same for every row.

    The outputs have a `variance` of shape ``(n, K)`` if they are the logits, or
    ``(n, K - 1, K - 1)`` if the logits are ``outputs @ basis``.
    """

    outputs: Array
    variance: Array
    basis: Array | None = None

    def _map(self, summary: Callable[[Array, Array], Array], *, widen: bool = True) -> Array:
        xp, (n_rows, n_outputs) = namespace(self.outputs), self.outputs.shape
        points, weights = normal_points(n_outputs, _N_POINTS, widen=widen)
        points, weights = like(points.T, self.outputs), like(weights, self.outputs)
        if self.basis is None:
            mean, spread = self.outputs, xp.sqrt(self.variance)[..., None]
        else:
            basis = like(self.basis, self.outputs)
            mean, spread = self.outputs @ basis, basis.T @ rounded_cholesky(self.variance)
        results = []
        for rows in row_blocks(n_rows, 64 * n_outputs * _N_POINTS, place_of(mean)):
            block = spread[rows, ...]
            logits = block * points if self.basis is None else block @ points
            logits += mean[rows, :, None]
            results.append(summary(logits, weights))
        return xp.concat(results)


@dataclass(frozen=True)
class SoftmaxDraws(_OverPoints):
    """Draws of the logits, ``(n, K, draws)``, or of the second class's alone."""

    logits: Array

    def _map(self, summary: Callable[[Array, Array], Array], *, widen: bool = True) -> Array:
        xp, logits = namespace(self.logits), self.logits
        if logits.shape[1] == 1:
            logits = xp.concat([xp.zeros_like(logits), logits], axis=1)
        return summary(logits, xp.full_like(logits[0, 0, :], 1 / logits.shape[2]))
