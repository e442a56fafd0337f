"""The posterior over the weights, on the host."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.families.covariance import DenseCovariance, DiagonalCovariance
from sklearn_blr.families.fitted import BernoulliWeights
from sklearn_blr.models.linear_outputs import (
    LinearOutputs,
    WeightUncertainty,
    noise_variance_ratios,
)
from sklearn_blr.models.outputs import Outputs
from sklearn_blr.result import Component, FitResult, Member

__all__ = ["Posterior"]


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
    spread: WeightUncertainty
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
        return self.matrix @ self.weights.mean + self.offset

    @cached_property
    def _loadings(self) -> Array:
        std = self.weights.std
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
        return self.weights.from_uniform(uniform) @ self.matrix.T + self.offset


def part_of(result: FitResult, member: Member) -> Part:
    """Return one member's weights, in the units that `Posterior` reports."""
    component, outputs = member
    q = component.q
    if isinstance(q, BernoulliWeights):
        return _bernoulli_part(result, q, outputs)
    if not result.model.is_linear:
        units = sparse.eye_array(q.mean.size, format="csr")
        return GaussianPart(q.mean, WeightUncertainty(result.reported_covariance(component)), units)
    if not isinstance(outputs, LinearOutputs):  # A point estimate predicts as a network does.
        outputs = LinearOutputs(
            result.scaling, q.mean, q.covariance, component.prior.precisions, None
        )
    return _linear_part(result, component, outputs)


def _linear_part(result: FitResult, component: Component, outputs: LinearOutputs) -> GaussianPart:
    mean, spread, common_shift = outputs.weights, outputs.uncertainty, None
    n_classes = result.n_classes if result.n_classes > 2 else 0
    if (basis := component.likelihood.class_basis) is not None:
        assert isinstance(spread.covariance, DenseCovariance)
        mean, spread = basis.T @ mean, WeightUncertainty(spread.covariance.mixed_outputs(basis.T))
        # A shift with a flat prior is held at 0.
        prior = np.where(component.prior.precisions > 0, component.prior.precisions, math.inf)
        common_shift = DiagonalCovariance(1 / np.sqrt(prior * n_classes))
    elif n_classes:
        mean = mean - mean.mean(axis=0)
    units = outputs.design.to_user_units()
    mean = mean @ units.T
    if result.scaling.intercept and not result.n_classes:
        mean[:, -1] += outputs.output_centers
    return GaussianPart(mean.ravel(), spread, units, n_classes, common_shift)


def _bernoulli_part(result: FitResult, q: BernoulliWeights, outputs: Outputs) -> BernoulliPart:
    offset, n_outputs = np.zeros(q.mean.size), result.model.sizes[-1]
    if not result.model.is_linear:  # A binary weight's gain counts as part of the network.
        gain = np.where(q.off < 0, q.on, 1.0)
        signs = replace(q, on=q.on / gain, off=q.off / gain)
        return BernoulliPart(signs, sparse.eye_array(q.mean.size), offset)
    offset.reshape(n_outputs, -1)[:, -1] = outputs.output_centers * result.model.biases
    centering = np.diag(outputs.output_scales) - (result.n_classes > 2) / n_outputs
    return BernoulliPart(q, sparse.kron(centering, outputs.design.to_user_units()), offset)


def mean_layers(result: FitResult) -> list[Array]:
    """Return a network's mean weights ``(units, inputs + 1)``, from raw X to y or to the logits."""
    scales, centers = result.scaling.output_map(result.model.sizes[-1])
    layers = result.model.layers(result.only.q.mean)
    layers[0] = layers[0] @ result.scaling.design.to_user_units().T
    layers[-1] = scales[:, None] * layers[-1]
    if result.model.biases:
        layers[-1][:, -1] += centers
    if (basis := result.likelihood.class_basis) is not None:
        layers[-1] = basis.T @ layers[-1]
    return layers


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

    def __init__(self, result: FitResult) -> None:
        self._parts = [part_of(result, member) for member in result.members]
        self._weights = result.member_weights
        means = np.stack([part.mean for part in self._parts])
        self.mean = self._weights @ means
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
