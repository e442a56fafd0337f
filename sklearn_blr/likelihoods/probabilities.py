"""What the class probabilities of every classifier share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import xlogy

from sklearn_blr.backend import Array, device_of, like, namespace, to_host
from sklearn_blr.backend import special as sf
from sklearn_blr.data import Rows

# Gauss-Hermite nodes for the summaries of a binary classifier, which they give to about 1e-9.
N_BINARY_NODES = 32


class Probabilities(Protocol):
    """Summaries of the class probabilities of a block of rows, each ``(n, K)`` unless stated."""

    def mean(self) -> Array: ...

    def log_mean(self) -> Array: ...

    def std(self) -> Array: ...

    def quantiles(self, levels: Array) -> Array:
        """``(n, K, levels)``, for levels on the host."""

    def expected_entropy(self) -> Array:
        """``(n,)``."""


@dataclass(frozen=True)
class BinaryNormal(ABC):
    """Two classes, where the one output has this mean and variance, each of shape (n, 1)."""

    logit: Array
    variance: Array

    @staticmethod
    @abstractmethod
    def inverse_link(outputs: Array) -> Array:
        """Return the second class's probability at these outputs."""

    def quantiles(self, levels: Array) -> Array:
        xp, logit, variance = namespace(self.logit), self.logit, self.variance
        offset = xp.sqrt(variance) * xp.where(variance > 0, sf.normal_ppf(like(levels, logit)), 0.0)
        return self.inverse_link(xp.stack([offset - logit, offset + logit], axis=1))


class SoftmaxOverPoints(ABC):
    """Summaries of softmax over weighted points."""

    @abstractmethod
    def _map(self, summary: Callable[[Array, Array], Array], *, cover_tails: bool = True) -> Array:
        """Apply `summary` to logits ``(rows, K, points)`` and the points' weights.

        Without `cover_tails` the weights must be equal.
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
            device, n_points = device_of(logits), logits.shape[2]
            ranks = np.clip(levels * n_points - 0.5, 0, n_points - 1)
            below, above = (device.move(f(ranks).astype(np.int64)) for f in (np.floor, np.ceil))
            share, ends = like(ranks % 1, logits), like(levels, logits)
            ordered = device.xp.sort(sf.softmax(logits, axis=1), axis=2, stable=False)
            low, high = (device.xp.take(ordered, ranks, axis=2) for ranks in (below, above))
            return device.xp.where((ends == 0) | (ends == 1), ends, low + share * (high - low))

        return self._map(quantiles, cover_tails=False)

    def expected_entropy(self) -> Array:
        def entropy(logits: Array, weights: Array) -> Array:
            xp = namespace(logits)
            log_probability = logits - sf.log_sum_exp(logits, axis=1)
            return -xp.sum(xp.exp(log_probability) * log_probability, axis=1) @ weights

        return self._map(entropy)


@dataclass(frozen=True)
class SoftmaxDraws(SoftmaxOverPoints):
    """Draws of the logits, ``(n, K, draws)``, or of the second class's alone."""

    logits: Array

    def _map(self, summary: Callable[[Array, Array], Array], *, cover_tails: bool = True) -> Array:
        xp, logits = namespace(self.logits), self.logits
        if logits.shape[1] == 1:
            logits = xp.concat([xp.zeros_like(logits), logits], axis=1)
        return summary(logits, xp.full_like(logits[0, 0, :], 1 / logits.shape[2]))


def class_entropy(rows: Rows) -> float:
    """Return the mean log loss of predicting each class's share of the rows."""
    batch = rows.batch(slice(None))
    totals = np.bincount(to_host(batch.y).astype(np.intp), to_host(batch.weight))
    shares = totals / rows.total_weight
    return -float(xlogy(shares, shares).sum())
