"""Summaries of a classifier's uncertain class probabilities, as far as all links share them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import xlogy

from sklearn_blr.backend import Array, device_of, like, namespace, to_host
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.linalg import vecdot
from sklearn_blr.data import Rows

# Gauss-Hermite nodes for a binary classifier's summaries, which are then accurate to about 1e-9.
N_BINARY_NODES = 32
_LARGEST_LOGIT = 700.0  # Its exponential is still finite.


class Probabilities(Protocol):
    """Summaries of the class probabilities of a block of rows, each ``(n, K)`` unless stated."""

    def mean(self) -> Array: ...

    def log_mean(self) -> Array: ...

    def std(self) -> Array: ...

    def quantiles(self, levels: Array) -> Array:
        """Return the quantiles (n, K, levels), for a NumPy array of levels."""

    def expected_entropy(self) -> Array:
        """Return the posterior mean of the entropy of each row's class, in nats, of shape (n,)."""


@dataclass(frozen=True)
class BinaryNormal(ABC):
    """The probabilities of two classes, for a Gaussian output with these moments, each (n, 1)."""

    logit: Array
    variance: Array

    @staticmethod
    @abstractmethod
    def inverse_link(outputs: Array) -> Array:
        """Return the second class's probability at these outputs."""

    def quantiles(self, levels: Array) -> Array:
        xp = namespace(self.logit)
        logit, variance = self.logit, self.variance
        offset = xp.sqrt(variance) * xp.where(variance > 0, sf.normal_ppf(like(levels, logit)), 0.0)
        return self.inverse_link(xp.stack([offset - logit, offset + logit], axis=1))


class SoftmaxOverPoints(ABC):
    """Summaries of softmax probabilities, computed as sums over weighted points."""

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
            device = device_of(logits)
            n_points = logits.shape[2]
            ranks = np.clip(levels * n_points - 0.5, 0, n_points - 1)
            below, above = (device.move(f(ranks).astype(np.int64)) for f in (np.floor, np.ceil))
            share = like(ranks % 1, logits)
            ends = like(levels, logits)  # The levels 0 and 1 have the quantiles 0 and 1.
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
    """Class probabilities from draws of the logits, of shape (n, K, draws).

    For two classes the shape may be (n, 1, draws), which holds the logit of the second class.
    """

    logits: Array

    def mean(self) -> Array:
        if self.logits.shape[1] > 1:
            return super().mean()
        # This is several times faster. Each class has its own sum, so a tiny one keeps its digits.
        xp = namespace(self.logits)
        odds = xp.exp(xp.minimum(self.logits, _LARGEST_LOGIT))
        first = 1 / (1 + odds)
        totals = xp.concat([xp.sum(first, axis=2), vecdot(odds, first)], axis=1)
        return totals / xp.sum(totals, axis=1, keepdims=True)

    def _map(self, summary: Callable[[Array, Array], Array], *, cover_tails: bool = True) -> Array:
        xp = namespace(self.logits)
        logits = self.logits
        if logits.shape[1] == 1:
            logits = xp.concat([xp.zeros_like(logits), logits], axis=1)
        return summary(logits, xp.full_like(logits[0, 0, :], 1 / logits.shape[2]))


def class_entropy(rows: Rows) -> float:
    """Return the mean log loss of predicting each class's share of the rows."""
    batch = rows.batch(slice(None))
    totals = np.bincount(to_host(batch.y).astype(np.intp), to_host(batch.weight))
    shares = totals / rows.total_weight
    return -float(xlogy(shares, shares).sum())
