"""The posterior over the weights as users see it, in NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from sklearn_blr.backend import Array
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.families.covariance import DenseCovariance, DiagonalCovariance, EmpiricalCovariance
from sklearn_blr.families.covariance.kronecker import KroneckerCovariance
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
    """The distribution of one mixture component's d weights, in the units that are reported."""

    @property
    def mean(self) -> Array: ...

    def variance(self) -> Array: ...

    def centered_variance(self) -> Array:
        """Return the variances (d,) of the weights after their mean over classes is subtracted."""

    def covariance(self) -> Array: ...

    def sample(self, n_samples: int, rng: np.random.Generator) -> Array: ...


@dataclass(frozen=True)
class GaussianPart:
    """A component with Gaussian weights, Student-t weights if the noise is learnt, or draws."""

    mean: Array
    uncertainty: WeightUncertainty
    units: Array  # a sparse matrix that converts one output's weights from the fit's units
    n_classes: int = 0  # 0 unless each of three or more classes has its own weights
    # Softmax ignores a shift that is common to all classes, so a fit of the contrasts leaves it
    # out. This is the covariance of that shift, which equals its prior covariance.
    common_shift: DiagonalCovariance | None = None

    @cached_property
    def _variance_without_shift(self) -> Array:
        return self.uncertainty.covariance.variances_after(self.units)

    def variance(self) -> Array:
        if self.common_shift is None:
            return self._variance_without_shift
        shift = self.common_shift.variances_after(self.units)
        return self._variance_without_shift + np.tile(shift, self.n_classes)

    def centered_variance(self) -> Array:
        if not (count := self.n_classes) or self.common_shift is not None:
            return self._variance_without_shift
        variance = self._variance_without_shift.reshape(count, -1)  # The classes are independent.
        return ((1 - 2 / count) * variance + variance.sum(axis=0) / count**2).ravel()

    def covariance(self) -> Array:
        covariance = self.uncertainty.covariance.dense_after(self.units)
        if self.common_shift is None:
            return covariance
        return covariance + np.tile(
            self.common_shift.dense_after(self.units), (self.n_classes,) * 2
        )

    def transformed(self, matrix: Array) -> GaussianPart:
        mean = (matrix @ self.mean.reshape(-1, matrix.shape[1]).T).T.ravel()
        return replace(self, mean=mean, units=matrix @ self.units)

    def centered_draws(self) -> Array:
        """Return all draws, (d, draws), of a component that consists of draws."""
        covariance = self.uncertainty.covariance
        assert isinstance(covariance, EmpiricalCovariance)
        by_output = covariance.deviations.reshape(-1, self.units.shape[1], covariance.n_draws)
        return self.mean[:, None] + np.concatenate([self.units @ block for block in by_output])

    def sample(self, n_samples: int, rng: np.random.Generator) -> Array:
        ratios = noise_variance_ratios(self.uncertainty.noise_dof, n_samples, rng)
        draws = self.uncertainty.sample(rng, ratios).reshape(-1, self.units.shape[1], n_samples)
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

    def transformed(self, matrix: Array) -> BernoulliPart:
        by_output = sparse.block_diag([matrix] * (self.offset.size // matrix.shape[1]), "csr")
        return BernoulliPart(self.weights, by_output @ self.matrix, by_output @ self.offset)

    @cached_property
    def _loadings(self) -> Array:
        """The sparse matrix L for which the covariance is L L'. Each Bernoulli has a column."""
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


@dataclass(frozen=True)
class KroneckerPart:
    """A network's Gaussian weights, which are correlated within each layer."""

    mean: Array
    kronecker: KroneckerCovariance

    def variance(self) -> Array:
        return self.kronecker.diagonal()

    def centered_variance(self) -> Array:
        return self.variance()

    def covariance(self) -> Array:
        return self.kronecker.dense()

    def sample(self, n_samples: int, rng: np.random.Generator) -> Array:
        whitened = rng.standard_normal((n_samples, self.mean.size))
        return self.mean + self.kronecker.unwhiten_shifts(whitened)


def part_of(result: FitResult, member: Member, matrix: Array | None = None) -> Part:
    """Return the distribution of one component's weights, in the units that `Posterior` reports.

    For a linear model, a sparse `matrix` may multiply each output's weights.
    """
    component, outputs = member
    q = component.q
    part: GaussianPart | BernoulliPart
    if component.kronecker is not None:
        return KroneckerPart(q.mean, component.kronecker)
    if isinstance(q, BernoulliWeights):
        part = _bernoulli_part(result, q, outputs)
    elif result.model.is_linear:
        part = _linear_part(result, component, result.weights_of(component))
    else:
        units = sparse.eye_array(q.mean.size, format="csr")
        part = GaussianPart(q.mean, WeightUncertainty(result.reported_covariance(component)), units)
    return part if matrix is None else part.transformed(matrix)


def _linear_part(result: FitResult, component: Component, outputs: LinearOutputs) -> GaussianPart:
    """Return a linear model's weights in the user's units, with contrasts turned into classes."""
    mean = outputs.weights
    uncertainty = outputs.uncertainty
    common_shift = None
    n_classes = result.n_classes if result.traits.is_softmax(result.n_classes) else 0
    if (basis := component.likelihood.class_basis) is not None:
        assert isinstance(uncertainty.covariance, DenseCovariance)
        mean = basis.T @ mean
        uncertainty = WeightUncertainty(uncertainty.covariance.mixed_outputs(basis.T))
        # A shift with a flat prior is fixed at 0.
        prior = np.where(component.prior.precisions > 0, component.prior.precisions, math.inf)
        common_shift = DiagonalCovariance(1 / np.sqrt(prior * n_classes))
    elif n_classes:
        mean = mean - mean.mean(axis=0)
    units = outputs.design.to_user_units()
    mean = mean @ units.T
    if result.scaling.intercept and not result.n_classes:
        mean[:, -1] += outputs.output_centers
    return GaussianPart(mean.ravel(), uncertainty, units, n_classes, common_shift)


def _bernoulli_part(result: FitResult, q: BernoulliWeights, outputs: Outputs) -> BernoulliPart:
    """Return Bernoulli weights: a network's in scaled units, and a linear model's in the user's."""
    offset = np.zeros(q.mean.size)
    n_outputs = result.model.sizes[-1]
    if not result.model.is_linear:
        # A binary weight is reported as its sign, without the gain that multiplies it.
        gain = np.where(q.off < 0, q.on, 1.0)
        signs = replace(q, on=q.on / gain, off=q.off / gain)
        return BernoulliPart(signs, sparse.eye_array(q.mean.size), offset)
    offset.reshape(n_outputs, -1)[:, -1] = outputs.output_centers * result.model.biases
    centering = (
        np.diag(outputs.output_scales) - result.traits.is_softmax(result.n_classes) / n_outputs
    )
    return BernoulliPart(q, sparse.kron(centering, outputs.design.to_user_units()), offset)


def mean_layers(result: FitResult) -> list[Array]:
    """Return a network's mean weights, as one array (units, inputs + 1) for each layer.

    The scaling is folded in, so the layers map the user's X to y or to the logits.
    """
    scales, centers = result.scaling.output_map(result.model.sizes[-1])
    layers = result.model.layers(result.mode.q.mean)
    layers[0] = layers[0] @ result.scaling.design.to_user_units().T
    layers[-1] = scales[:, None] * layers[-1]
    if result.model.biases:
        layers[-1][:, -1] += centers
    if (basis := result.likelihood.class_basis) is not None:
        layers[-1] = basis.T @ layers[-1]
    return layers


class Posterior:
    """An estimator's `posterior_`: the distribution of all d weights.

    A linear model's weights are in the user's units. They are ordered class by class, with each
    class's intercept last. A network's weights act on scaled data. They are ordered layer by layer
    and unit by unit, with each unit's bias last.

    A linear softmax model's weights include the shift that is common to all classes, which keeps
    its prior. Under "gauss_newton", a network's softmax outputs are K - 1 orthonormal contrasts of
    the K classes. Under "bayesbinn" the weights are signs, without the gains that multiply them.

    Attributes
    ----------
    mean, std : ndarray of shape (d,)
    """

    def __init__(self, result: FitResult, matrix: Array | None = None) -> None:
        self._parts = [part_of(result, member, matrix) for member in result.members]
        self._weights = result.member_weights
        means = np.stack([part.mean for part in self._parts])
        self.mean = self._weights @ means
        self._deviations = means - self.mean

    def _mixed_std(self, variances: Iterable[Array]) -> Array:
        """Return the mixture's standard deviations (d,), given each component's variances."""
        return np.sqrt(self._weights @ (np.stack(list(variances)) + self._deviations**2))

    @cached_property
    def std(self) -> Array:
        return self._mixed_std(part.variance() for part in self._parts)

    @cached_property
    def centered_std(self) -> Array:
        """The standard deviations (d,) of the weights, centred over three or more classes."""
        return self._mixed_std(part.centered_variance() for part in self._parts)

    def covariance(self) -> Array:
        """Return the dense covariance matrix, of shape (d, d)."""
        pairs = zip(self._weights, self._parts, strict=True)
        within = sum(weight * part.covariance() for weight, part in pairs)
        return within + (self._deviations.T * self._weights) @ self._deviations

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Return draws of shape (n_samples, d). With a learnt noise they have Student-t tails."""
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


class JoinedPosterior(Posterior):
    """The `Posterior` of several targets, whose weights follow one another and are independent."""

    def __init__(self, parts: Sequence[Posterior]) -> None:
        self._targets = parts
        self.mean = np.concatenate([part.mean for part in parts])

    @cached_property
    def std(self) -> Array:
        return np.concatenate([part.std for part in self._targets])

    @cached_property
    def centered_std(self) -> Array:
        return self.std

    def covariance(self) -> Array:
        return block_diag(*(part.covariance() for part in self._targets))

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        rng = generator(random_state)
        return np.hstack([part.sample(n_samples, rng) for part in self._targets])
