"""The posterior over the weights, on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sklearn_blr.backend import Array
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.fitting.fitted import Switches
from sklearn_blr.models.span import SpanLayout
from sklearn_blr.predictive.mixed import average

__all__ = ["Posterior"]


class NoiseUncertainty(NamedTuple):
    """A learnt noise variance is uncertain, which gives the weights a Student-t's tails."""

    dof: float
    shares: Array  # For each column of the root, the share of its variance that the noise scales.

    def std_factors(self, variance_ratios: Array) -> Array:
        """Return ``(columns, draws)``, given each draw's noise variance over the mean one."""
        return np.sqrt(1 + self.shares[:, None] * (variance_ratios - 1))


def noise_variance_ratios(dof: float | None, n_samples: int, rng: np.random.Generator) -> Array:
    """Draw the noise variance as a multiple of its mean. Without `dof` it is known."""
    return np.ones(n_samples) if dof is None else (dof - 2) / rng.chisquare(dof, n_samples)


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

    def __init__(
        self,
        mean: Array,
        root: Array,
        to_user_units: Array,
        shared: Array | None = None,
        *,
        are_classes: bool = True,
        noise: NoiseUncertainty | None = None,
    ) -> None:
        """`mean` is ``(classes, width)`` in the user's units; the rest is in a fit's.

        `root` is ``(classes, width)`` for independent weights and ``(classes, width, n)`` for one
        block a class. With `shared`, the standard deviations of a shift common to all classes, the
        n columns of `root` are common to all classes too.
        """
        self.mean = mean.ravel()
        self._root, self._to_user_units, self._shared = root, to_user_units, shared
        self._are_classes, self._noise = are_classes, noise

    def _standard_draws(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Draw ``(..., columns of the root, draws)`` with unit variances."""
        draws = rng.standard_normal(shape)
        if self._noise is None:
            return draws
        ratios = noise_variance_ratios(self._noise.dof, shape[-1], rng)
        return draws * self._noise.std_factors(ratios)

    def _by_class(self, function: Callable[[Array], Array]) -> Array:
        return np.stack([function(block) for block in self._root])

    def _variance(self, root: Array) -> Array:
        if root.ndim == 1:
            return self._to_user_units.power(2) @ root**2
        return np.sum((self._to_user_units @ root) ** 2, axis=1)

    def _factor(self, root: Array) -> Array:
        return self._to_user_units @ (np.diag(root) if root.ndim == 1 else root)

    @cached_property
    def std(self) -> Array:
        variance = self._by_class(self._variance)
        if self._shared is not None:
            variance += self._variance(self._shared)
        return np.sqrt(variance).ravel()

    @cached_property
    def centered_std(self) -> Array:
        """``(classes, width)``: the sds of the weights less their mean over several classes."""
        variance = self._by_class(self._variance)
        n_classes = len(variance)
        if self._shared is None and n_classes > 1 and self._are_classes:
            variance = (1 - 2 / n_classes) * variance + variance.sum(axis=0) / n_classes**2
        return np.sqrt(variance)

    def covariance(self) -> Array:
        """The dense covariance matrix, of shape (d, d)."""
        factors = self._by_class(self._factor)
        if self._shared is None:
            return linalg.block_diag(*(factors @ factors.mT))
        shift = np.tile(self._factor(self._shared), (len(factors), 1))
        factor = np.hstack([np.concatenate(factors), shift])
        return factor @ factor.T

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Draws of shape (n_samples, d). With a learnt noise they have a Student-t's tails."""
        rng, root = generator(random_state), self._root
        n_blocks = len(root) if self._shared is None else 1
        noise = self._standard_draws((n_blocks, root.shape[-1], n_samples), rng)
        draws = root[..., None] * noise if root.ndim == 2 else root @ noise
        if self._shared is not None:
            draws += self._shared[:, None] * rng.standard_normal(draws.shape[1:])
        return self.mean + np.concatenate([self._to_user_units @ block for block in draws]).T

    def __repr__(self) -> str:
        return f"Posterior({self.mean.size} weights)"


class SpanPosterior(Posterior):
    """The same attributes and methods, for a covariance that is kept in the span of the rows."""

    def __init__(
        self, mean: Array, layout: SpanLayout, to_user_units: Array, noise: NoiseUncertainty | None
    ) -> None:
        self._noise = noise
        self.mean, self._layout, self._to_user_units = mean, layout, to_user_units
        variance = to_user_units.diagonal() ** 2 * layout.weight_variances()
        variance[-1] = layout.variance(to_user_units[[-1]].toarray())[
            0, 0
        ]  # It may be an intercept.
        self.std = np.sqrt(variance)
        self.centered_std = self.std[None, :]

    def covariance(self) -> Array:
        span, layout = self._layout.span, self._layout
        outside = layout.outside_std * span.outside(np.eye(self.mean.size))
        factor = self._to_user_units @ np.hstack([span.lift(layout.root), outside])
        return factor @ factor.T

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        rng, root = generator(random_state), self._layout.root
        shifts = self._layout.shifts(root @ self._standard_draws((len(root), n_samples), rng), rng)
        return self.mean + (self._to_user_units @ shifts).T


class SwitchPosterior(Posterior):
    """The same attributes and methods, for weights that take one of two values."""

    def __init__(self, switches: Switches, divisor: Array, matrix: Array, offset: Array) -> None:
        """Its weights are ``matrix @ (weights / divisor) + offset``."""
        self._switches = replace(switches, on=switches.on / divisor, off=switches.off / divisor)
        self._matrix, self._offset = matrix, offset
        mean, std = self._switches.moments()
        loadings = (np.sign(switches.on) * std, (np.arange(std.size), switches.index))
        self._loadings = matrix @ sparse.csr_array(loadings)
        self.mean = matrix @ mean + offset
        self.std = self.centered_std = np.sqrt(self._loadings.power(2).sum(axis=1))

    def covariance(self) -> Array:
        return (self._loadings @ self._loadings.T).toarray()

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        uniform = generator(random_state).random((n_samples, self._switches.probability.size))
        return self._switches.weights(uniform) @ self._matrix.T + self._offset


class MixedPosterior(Posterior):
    """The same attributes and methods, for a weighted mixture."""

    def __init__(self, parts: Sequence[Posterior], weights: Array) -> None:
        self._parts, self._weights = parts, weights
        means = np.stack([part.mean for part in parts])
        self.mean = weights @ means
        self._gaps = means - self.mean

    def _mixed_std(self, stds: Iterable[Array]) -> Array:
        within = np.stack([std.ravel() for std in stds])
        return np.sqrt(self._weights @ (within**2 + self._gaps**2))

    @cached_property
    def std(self) -> Array:
        return self._mixed_std(part.std for part in self._parts)

    @cached_property
    def centered_std(self) -> Array:
        stds = [part.centered_std for part in self._parts]
        return self._mixed_std(stds).reshape(stds[0].shape)

    def covariance(self) -> Array:
        within = average(self._weights, (part.covariance() for part in self._parts))
        return within + (self._gaps.T * self._weights) @ self._gaps

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        rng = generator(random_state)
        chosen = rng.choice(len(self._parts), size=n_samples, p=self._weights)
        draws = np.empty((n_samples, self.mean.size))
        for index in np.unique(chosen):
            draws[chosen == index] = self._parts[index].sample(np.sum(chosen == index), rng)
        return draws
