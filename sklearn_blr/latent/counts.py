"""Conjugate posteriors of probabilities and Poisson rates, whose natural parameters are counts.

With a `prior` the fit is variational Bayes. Without a prior only the maximum likelihood estimates
are used, which is EM. In shapes, K is the number of states and d the number of features.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import digamma, gammaln

from sklearn_blr.backend import Array, Device, as_float, device_of, like, namespace, special
from sklearn_blr.latent.rounding import TINY_COUNT
from sklearn_blr.rule import Natural

# The Dirichlet concentration of each symbol, in rows. One half is Jeffreys' prior.
SYMBOL_PRIOR = 0.5


@dataclass(frozen=True)
class Dirichlet:
    """Independent Dirichlet distributions, each along the last axis of `counts`."""

    counts: Array
    prior: float | None = None  # the prior's concentration, which is the same for every category

    def natural(self) -> Natural:
        return Natural((self.counts,))

    def with_natural(self, value: Natural) -> Self:
        return type(self)(value.parts[0], self.prior)

    @property
    def concentration(self) -> Array:
        return self.counts + (self.prior or TINY_COUNT)

    @property
    def mean(self) -> Array:
        concentration = self.concentration
        return concentration / concentration.sum(axis=-1, keepdims=True)

    @cached_property
    def expected_logs(self) -> Array:
        """Return the expected log probabilities, or without a prior the logs of their estimates."""
        if self.prior is None:
            return np.log(self.mean)
        concentration = self.concentration
        return digamma(concentration) - digamma(concentration.sum(axis=-1, keepdims=True))

    def divergence(self) -> float:
        """Return the total KL divergence from the prior, or 0 without a prior."""
        if self.prior is None:
            return 0.0
        log_ratio = _log_beta(np.full_like(self.counts, self.prior)) - _log_beta(self.concentration)
        return log_ratio + float(np.sum(self.counts * self.expected_logs))


def _log_beta(concentration: Array) -> float:
    """Return the sum of the log normalisers of Dirichlet distributions along the last axis."""
    return float(gammaln(concentration).sum() - gammaln(concentration.sum(axis=-1)).sum())


@dataclass(frozen=True)
class SymbolProbabilities(Dirichlet):
    """Categorical emissions, with `counts` of shape (K, symbols). X is one column of indices."""

    def evaluator(self, device: Device) -> _SymbolEvaluator:
        return _SymbolEvaluator(device.move(self.expected_logs))

    def site(self, sums: tuple[Array, ...]) -> Natural:
        return Natural(sums)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        """Draw the index of a symbol from each of the listed `states`."""
        indices = np.empty_like(states)
        for state, probabilities in enumerate(self.mean):
            in_state = states == state
            indices[in_state] = rng.choice(probabilities.size, np.sum(in_state), p=probabilities)
        return indices


@dataclass(frozen=True)
class _SymbolEvaluator:
    """The `DensityEvaluator` of categorical emissions. Its features are the symbols' indices."""

    log_probabilities: Array  # (K, symbols)

    @property
    def values_per_row(self) -> int:
        return sum(self.log_probabilities.shape)

    def features(self, X: Array) -> Array:
        xp = namespace(self.log_probabilities)
        return xp.astype(device_of(self.log_probabilities).move(X)[:, 0], xp.int64)

    def log_densities(self, features: Array) -> Array:
        return namespace(features).take(self.log_probabilities, features, axis=1)

    def sums(self, features: Array, responsibilities: Array) -> tuple[Array, ...]:
        symbols = like(np.arange(self.log_probabilities.shape[1]), features)
        return (responsibilities @ as_float(features[:, None] == symbols),)


class Gamma(NamedTuple):
    """The parameters of gamma distributions, whose means are ``shape / rate``."""

    shape: Array
    rate: Array


def default_rate_prior(column_means: Array, n_rows: int) -> Gamma:
    """Return an exponential prior with each column's mean. A column of zeros counts one event."""
    return Gamma(1.0, 1 / np.maximum(column_means, 1 / n_rows))


@dataclass(frozen=True)
class PoissonRates:
    """Poisson emissions, with a gamma posterior for the rate of each state and column."""

    totals: Array  # (K, d), the sum of each state's rows
    counts: Array  # (K, 1), the number of each state's rows
    prior: Gamma | None = None

    @classmethod
    def from_rates(cls, rates: Array) -> Self:
        """Return emissions that have exactly these rates (K, d), and one row each."""
        return cls(rates, np.ones((len(rates), 1)))

    def natural(self) -> Natural:
        return Natural((self.totals, self.counts))

    def with_natural(self, value: Natural) -> Self:
        totals, counts = value.parts
        return type(self)(totals, counts, self.prior)

    @property
    def _posterior(self) -> Gamma:
        shape, rate = self.prior or (TINY_COUNT, TINY_COUNT)
        return Gamma(self.totals + shape, self.counts + rate)

    @property
    def mean(self) -> Array:
        shape, rate = self._posterior
        return shape / rate

    def divergence(self) -> float:
        """Return the total KL divergence from the prior, or 0 without a prior."""
        if (prior := self.prior) is None:
            return 0.0
        shape, rate = self._posterior
        terms = self.totals * digamma(shape) - gammaln(shape) + gammaln(prior.shape)
        terms = terms + prior.shape * np.log(rate / prior.rate) - self.counts * self.mean
        return float(np.sum(terms))

    def evaluator(self, device: Device) -> _PoissonEvaluator:
        shape, rate = self._posterior
        log_rates = (np.log(shape) if self.prior is None else digamma(shape)) - np.log(rate)
        total_rates = self.mean.sum(axis=1, keepdims=True)
        return _PoissonEvaluator(device.move(log_rates), device.move(total_rates))

    def site(self, sums: tuple[Array, ...]) -> Natural:
        return Natural(sums)


@dataclass(frozen=True)
class _PoissonEvaluator:
    """The `DensityEvaluator` of Poisson emissions. Its features are the rows as floats."""

    log_rates: Array  # (K, d)
    total_rates: Array  # (K, 1), summed over the columns

    @property
    def values_per_row(self) -> int:
        return 2 * sum(self.log_rates.shape)

    def features(self, X: Array) -> Array:
        return as_float(device_of(self.log_rates).move(X))

    def log_densities(self, features: Array) -> Array:
        log_factorials = namespace(features).sum(special.gammaln(features + 1), axis=1)
        return self.log_rates @ features.T - self.total_rates - log_factorials

    def sums(self, features: Array, responsibilities: Array) -> tuple[Array, ...]:
        counts = namespace(responsibilities).sum(responsibilities, axis=1, keepdims=True)
        return responsibilities @ features, counts
