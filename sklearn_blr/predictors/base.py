"""What all predictors share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypeAlias

import numpy as np

from sklearn_blr.backend import Array, device_of, like, namespace
from sklearn_blr.backend.arrays import suits_float32
from sklearn_blr.backend.blocks import map_blocks
from sklearn_blr.backend.sparse import blocks_of, row_slice
from sklearn_blr.likelihoods.probabilities import Probabilities
from sklearn_blr.posterior import Part, Posterior, noise_variance_ratios
from sklearn_blr.predictive.compound import distribution_of_y, draws_of_y, mean_of_y
from sklearn_blr.predictive.regression import RegressionDistribution, student_dof
from sklearn_blr.result import Fitted

Summaries: TypeAlias = Callable[..., Iterable[Array]]


class NonFiniteOutput(ArithmeticError):
    """A row's output is NaN or infinite, so the row itself is or nearly is."""


def finite(values: Array) -> Array:
    if not math.isfinite(float(namespace(values).sum(values))):
        raise NonFiniteOutput
    return values


def unchanged(*values: Array) -> Iterable[Array]:
    return values


class Predictor(ABC):
    """Computes where X lives. Outputs are float64, in the units of y."""

    def __init__(self, fitted: Fitted) -> None:
        self.fitted = fitted
        self.likelihood, self.basis = fitted.likelihood, fitted.likelihood.class_basis
        self._design = fitted.scaling.design
        self._scale, self._center = fitted.scaling.output_map(fitted.n_outputs)

    @property
    def has_posterior(self) -> bool:
        return self.fitted.family != "point"

    def result_dtype(self, requested: str) -> str:
        """Return the dtype of results, which is X's unless float32 would round the intervals."""
        return "float64" if requested == "float32" and not self._suits_float32 else requested

    @cached_property
    def _suits_float32(self) -> bool:
        if self.fitted.n_classes:
            return True
        columns = self.fitted.scaling.columns
        typical_rows = columns.mean + np.sqrt(columns.variance) * np.array([[0.0], [1.0]])
        mean, variance = self.map_moments(typical_rows)
        variance = variance.reshape(2, -1)[:, 0] if self.has_posterior else self.noise_variance
        size = np.abs(mean[:, 0]).max() + self._scale[0]
        std = np.sqrt(np.max(variance))
        if self.fitted.traits.link == "log":
            size, std = np.exp(size), np.exp(size) * std
        return suits_float32(float(size), float(std))

    @abstractmethod
    def outputs(self, X: Array) -> Array:
        """Their posterior mean, ``(n, outputs)``."""

    @abstractmethod
    def map_moments(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        """Apply `function` to the mean and variance of the outputs, a block of rows at a time."""

    @abstractmethod
    def sample_outputs(self, X: Array, growth: Array, rng: np.random.Generator) -> Array:
        """``(n, outputs, draws)`` under one draw of the weights for each noise `growth`."""

    @abstractmethod
    def part(self) -> Part: ...

    def posterior(self) -> Posterior:
        return Posterior([self.part()], np.ones(1))

    @property
    def link(self) -> Callable[..., Probabilities]:
        """From what `map_logits` gives to the class probabilities."""
        return self.likelihood.probabilities

    @property
    def is_symmetric(self) -> bool:
        """Whether the outputs' mean alone tells which of two classes is the more likely."""
        return self.fitted.n_classes == 2

    def map_logits(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        return self.map_moments(X, function)

    def noise_dependent_variance(self, X: Array) -> Array:
        """The part of one output's variance that would grow with the noise's."""
        return 0.0

    def expected_target(self, X: Array, offset: Array | None) -> Array:
        """``(n,)``. `offset` is a known part of each row's output."""
        if self.fitted.traits.link == "identity":
            return self.outputs(X)[:, 0]
        mean, variance = self.map_moments(X)
        return mean_of_y(self.likelihood, _shifted(mean, offset), variance)

    def target_moments(self, X: Array, offset: Array | None, *, epistemic: bool) -> list[Array]:
        """The mean and the standard deviation, each ``(n,)``."""
        if not self.fitted.traits.conjugate:
            dist = self.target_distribution(X, offset, epistemic=epistemic)
            return [dist.mean(), dist.std()]
        mean, variance = (moment[:, 0] for moment in self.map_moments(X))
        return [mean, namespace(mean).sqrt(variance + (0.0 if epistemic else self.noise_variance))]

    @property
    def noise_variance(self) -> float:
        return self.likelihood.noise_variance

    def target_distribution(
        self, X: Array, offset: Array | None, dtype: str = "float64", *, epistemic: bool = False
    ) -> RegressionDistribution:
        mean, variance = self.map_moments(X)
        dependent = self.likelihood.noise_dof and self.noise_dependent_variance(X)
        return distribution_of_y(
            self.likelihood,
            _shifted(mean, offset),
            variance,
            dtype,
            epistemic=epistemic,
            noise_dependent=dependent,
        )

    def weight_distribution(self) -> RegressionDistribution:
        """Of each weight of a linear model, in the user's units and centred over the classes."""
        posterior = self.posterior()
        variance, dof = posterior.centered_std.ravel() ** 2, None
        if self.fitted.likelihood.noise_dof is not None:
            dof = student_dof(
                self.fitted.likelihood.noise_dof, variance, self._noise_dependent_weights()
            )
        return RegressionDistribution(posterior.mean, variance, 0.0, dof)

    def _noise_dependent_weights(self) -> Array:
        """The part of each weight's variance that would grow with the noise's."""
        return 0.0

    def sample_targets(
        self,
        X: Array,
        offset: Array | None,
        n_samples: int,
        rng: np.random.Generator,
        noise: np.random.Generator | None,
    ) -> Array:
        """``(n, draws)``. `rng` draws what all rows share, and `noise`, if any, what they do not.

        Each draw has its own noise variance, which is `growth` times the mean.
        """
        growth = noise_variance_ratios(self.fitted.likelihood.noise_dof, n_samples, rng)
        draws = self.sample_outputs(X, growth, rng)
        if not self.fitted.traits.conjugate:
            draws = draws if offset is None else draws + offset[:, None, None]
            return draws_of_y(self.likelihood, draws, noise)
        draws = draws[:, 0, :]
        if noise is None:
            return draws
        noise_std = (self.noise_variance * growth) ** 0.5
        return draws + like(noise_std * noise.standard_normal(draws.shape), draws)

    def _map(
        self,
        X: Array,
        n_values: int,
        function: Summaries,
        min_rows: int = 64,
        *,
        stays_sparse: bool = False,
    ) -> list[Array]:
        """`n_values` is the working memory of a row, unless it is sparse and `stays_sparse`."""
        device = device_of(X)
        blocks = blocks_of(X, device, 8 * n_values, min_rows, X.shape[1] if stays_sparse else None)
        return map_blocks(lambda rows: function(row_slice(X, rows)), blocks, device)


def _shifted(mean: Array, offset: Array | None) -> Array:
    return mean if offset is None else mean + offset[:, None]
