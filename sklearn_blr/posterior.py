"""The posterior over the weights, on the host."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.families.covariance import DiagonalCovariance, StoredCovariance
from sklearn_blr.likelihoods.gaussian import variance_inflation
from sklearn_blr.result import BernoulliWeights

__all__ = ["Posterior"]


def noise_variance_ratios(dof: float | None, n_samples: int, rng: np.random.Generator) -> Array:
    """Draw the noise variance as a multiple of its mean. Without `dof` it is known."""
    return np.ones(n_samples) if dof is None else (dof - 2) / rng.chisquare(dof, n_samples)


@dataclass(frozen=True)
class WeightSpread:
    """The covariance of a component's weights, including the uncertainty of a learnt noise.

    Where the rows determine a direction, its variance is proportional to the noise variance. That
    is uncertain too, which gives the weights the tails of a Student-t.
    """

    covariance: StoredCovariance
    noise_dof: float | None = None
    noise_shares: Array = None  # of each direction's variance

    @classmethod
    def with_learnt_noise(
        cls, covariance: StoredCovariance, prior_precisions: Array, scales: Array, dof: float
    ) -> Self:
        """Widen q's `covariance` for the noise, and multiply each output by its scale."""
        inflation = variance_inflation(dof)
        data_shares = np.clip(1 - covariance.prior_shares(prior_precisions), 0, 1)
        shares = inflation * data_shares / (1 + data_shares * (inflation - 1))
        factors = 1 / np.sqrt(1 - shares * (1 - 1 / inflation))
        return cls(covariance.scaled(scales).scale_directions(factors), dof, shares)

    @property
    def noise_dependent(self) -> StoredCovariance:
        """The part of the covariance that is proportional to the noise variance."""
        return self.covariance.seen_by_rows().scale_directions(np.sqrt(self.noise_shares))

    def sample(self, rng: np.random.Generator, noise_ratios: Array) -> Array:
        """Draw ``(weights, draws)`` around zero, given each draw's `noise_variance_ratios`."""
        factors = None
        if self.noise_dof is not None:
            factors = np.sqrt(1 + self.noise_shares[:, None] * (noise_ratios - 1))
        return self.covariance.sample(rng, noise_ratios.size, factors)


class Part(Protocol):
    """One component's weights, in the units that `Posterior` reports."""

    @property
    def mean(self) -> Array: ...

    def variance(self) -> Array: ...

    def centered_variance(self) -> Array:
        """Return the variances of the weights less their mean over the classes."""

    def covariance(self) -> Array: ...

    def sample(self, n_samples: int, rng: np.random.Generator) -> Array: ...


@dataclass(frozen=True)
class GaussianPart:
    """Gaussian weights. The sparse matrix `units` converts each output's from the fit's units."""

    mean: Array
    spread: WeightSpread
    units: Array
    n_classes: int = 0  # 0 unless each of three or more classes has its own weights
    # Softmax cannot see a shift that is common to all classes. A fit of the contrasts leaves that
    # shift out, and it then has this covariance, which is its prior's.
    common_shift: DiagonalCovariance | None = None

    @cached_property
    def _own_variance(self) -> Array:
        return self.spread.covariance.variances_after(self.units)

    def variance(self) -> Array:
        if self.common_shift is None:
            return self._own_variance
        shift = self.common_shift.variances_after(self.units)
        return self._own_variance + np.tile(shift, self.n_classes)

    def centered_variance(self) -> Array:
        if not (count := self.n_classes) or self.common_shift is not None:
            return self._own_variance
        variance = self._own_variance.reshape(count, -1)  # The classes are independent.
        return ((1 - 2 / count) * variance + variance.sum(axis=0) / count**2).ravel()

    def covariance(self) -> Array:
        own = self.spread.covariance.dense_after(self.units)
        if self.common_shift is None:
            return own
        return own + np.tile(self.common_shift.dense_after(self.units), (self.n_classes,) * 2)

    def sample(self, n_samples: int, rng: np.random.Generator) -> Array:
        ratios = noise_variance_ratios(self.spread.noise_dof, n_samples, rng)
        draws = self.spread.sample(rng, ratios).reshape(-1, self.units.shape[1], n_samples)
        if self.common_shift is not None:
            draws += self.common_shift.sample(rng, n_samples)
        return self.mean + np.concatenate([self.units @ block for block in draws]).T


@dataclass(frozen=True)
class BernoulliPart:
    """Weights that take one of two values. They are reported as ``matrix @ weights + offset``."""

    weights: BernoulliWeights
    matrix: Array
    offset: Array

    @cached_property
    def mean(self) -> Array:
        return self.matrix @ self.weights.moments()[0] + self.offset

    @cached_property
    def _loadings(self) -> Array:
        std = self.weights.moments()[1]
        entries = (np.sign(self.weights.on) * std, (np.arange(std.size), self.weights.index))
        return self.matrix @ sparse.csr_array(entries)

    def variance(self) -> Array:
        return self._loadings.power(2).sum(axis=1)

    def centered_variance(self) -> Array:
        return self.variance()

    def covariance(self) -> Array:
        return (self._loadings @ self._loadings.T).toarray()

    def sample(self, n_samples: int, rng: np.random.Generator) -> Array:
        uniform = rng.random((n_samples, self.weights.probability.size))
        return self.weights.weights(uniform) @ self.matrix.T + self.offset


class Posterior:
    """An estimator's `posterior_`: the distribution of all d weights.

    A linear model's are in the user's units, class by class, each with its intercept last. A
    network's act on scaled data, layer by layer and unit by unit, each with its bias last.

    A linear softmax model's include the shift that is common to all classes, at its prior. Under
    "gauss_newton", a network's softmax outputs are K - 1 orthonormal contrasts of the K classes.
    Under "bayesbinn" the weights are signs, without the gains.

    Attributes
    ----------
    mean, std : ndarray of shape (d,)
    """

    def __init__(self, parts: Sequence[Part], weights: Array) -> None:
        self._parts, self._weights = parts, weights
        means = np.stack([part.mean for part in parts])
        self.mean = weights @ means
        self._gaps = means - self.mean

    def _mixed_std(self, variances: Iterable[Array]) -> Array:
        return np.sqrt(self._weights @ (np.stack(list(variances)) + self._gaps**2))

    @cached_property
    def std(self) -> Array:
        return self._mixed_std(part.variance() for part in self._parts)

    @cached_property
    def centered_std(self) -> Array:
        """The sds of the weights less their mean over the classes, if there are three or more."""
        return self._mixed_std(part.centered_variance() for part in self._parts)

    def covariance(self) -> Array:
        """The dense covariance matrix, of shape (d, d)."""
        pairs = zip(self._weights, self._parts, strict=True)
        within = sum(weight * part.covariance() for weight, part in pairs)
        return within + (self._gaps.T * self._weights) @ self._gaps

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Draws of shape (n_samples, d). With a learnt noise they have a Student-t's tails."""
        rng = generator(random_state)
        if len(self._parts) == 1:
            return self._parts[0].sample(n_samples, rng)
        chosen = rng.choice(len(self._parts), size=n_samples, p=self._weights)
        draws = np.empty((n_samples, self.mean.size))
        for index in np.unique(chosen):
            draws[chosen == index] = self._parts[index].sample(np.sum(chosen == index), rng)
        return draws

    def __repr__(self) -> str:
        return f"Posterior({self.mean.size} weights)"
