"""Conjugate candidates for probabilities and rates. Their natural parameters are counts.

With a `prior` they are variational Bayes. Without one only their mode is used, which is EM.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import digamma, gammaln

from sklearn_blr.backend import Array, Device, as_float, device_of, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.rule import Natural

TRACE = 1e-150  # of a count, which keeps what no row visits defined


@dataclass(frozen=True)
class Dirichlet:
    """One distribution along the last axis for each of the others."""

    counts: Array
    prior: float | None = None

    def natural(self) -> Natural:
        return Natural((self.counts,))

    def with_natural(self, value: Natural) -> Self:
        return replace(self, counts=value.parts[0])

    @cached_property
    def concentration(self) -> Array:
        return self.counts + (self.prior or TRACE)

    @property
    def mean(self) -> Array:
        return self.concentration / self.concentration.sum(axis=-1, keepdims=True)

    @cached_property
    def expected_logs(self) -> Array:
        if self.prior is None:
            return np.log(self.mean)
        return digamma(self.concentration) - digamma(self.concentration.sum(axis=-1, keepdims=True))

    def divergence(self) -> float:
        """From the prior."""
        if self.prior is None:
            return 0.0
        own, before = self.concentration, np.full_like(self.counts, self.prior)
        return _log_beta(before) - _log_beta(own) + float(np.sum(self.counts * self.expected_logs))


def _log_beta(concentration: Array) -> float:
    return float(gammaln(concentration).sum() - gammaln(concentration.sum(axis=-1)).sum())


@dataclass(frozen=True)
class Symbols(Dirichlet):
    """Each state's probabilities of the symbols. X is one column of their indices."""

    def reader(self, device: Device) -> SymbolReader:
        return SymbolReader(device.move(self.expected_logs))

    def site(self, sums: tuple[Array, ...]) -> Natural:
        return Natural(sums)


@dataclass(frozen=True)
class SymbolReader:
    logs: Array

    @property
    def values_per_row(self) -> int:
        return self.logs.shape[0] + self.logs.shape[1]

    def features(self, X: Array) -> Array:
        xp = namespace(self.logs)
        return xp.astype(device_of(self.logs).move(X)[:, 0], xp.int64)

    def log_densities(self, features: Array) -> Array:
        return namespace(features).take(self.logs, features, axis=1)

    def sums(self, features: Array, shares: Array) -> tuple[Array, ...]:
        symbols = like(np.arange(self.logs.shape[1]), features)
        return (shares @ as_float(features[:, None] == symbols),)


@dataclass(frozen=True)
class Rates:
    """Gamma candidates for each state's Poisson rates. The prior is a shape and a rate."""

    totals: Array  # (states, columns)
    counts: Array  # (states, 1)
    prior: tuple[float, Array] | None = None

    def natural(self) -> Natural:
        return Natural((self.totals, self.counts))

    def with_natural(self, value: Natural) -> Self:
        return replace(self, totals=value.parts[0], counts=value.parts[1])

    @property
    def _parameters(self) -> tuple[Array, Array]:
        shape, rate = self.prior or (TRACE, TRACE)
        return self.totals + shape, self.counts + rate

    @property
    def mean(self) -> Array:
        return np.divide(*self._parameters)

    def divergence(self) -> float:
        if self.prior is None:
            return 0.0
        (shape, rate), (first_shape, first_rate) = self._parameters, self.prior
        terms = self.totals * digamma(shape) - gammaln(shape) + gammaln(first_shape)
        return float(
            np.sum(terms + first_shape * np.log(rate / first_rate) - self.counts * self.mean)
        )

    def reader(self, device: Device) -> RateReader:
        shape, rate = self._parameters
        logs = (np.log(shape) if self.prior is None else digamma(shape)) - np.log(rate)
        return RateReader(device.move(logs), device.move(self.mean.sum(axis=1, keepdims=True)))

    def site(self, sums: tuple[Array, ...]) -> Natural:
        return Natural(sums)


@dataclass(frozen=True)
class RateReader:
    logs: Array
    total_rates: Array

    @property
    def values_per_row(self) -> int:
        return 2 * (self.logs.shape[0] + self.logs.shape[1])

    def features(self, X: Array) -> Array:
        return as_float(device_of(self.logs).move(X))

    def log_densities(self, features: Array) -> Array:
        normalizers = namespace(features).sum(sf.gammaln(features + 1), axis=1)
        return self.logs @ features.T - self.total_rates - normalizers

    def sums(self, features: Array, shares: Array) -> tuple[Array, ...]:
        return shares @ features, namespace(shares).sum(shares, axis=1, keepdims=True)
