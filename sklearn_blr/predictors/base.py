"""What all predictors share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

import numpy as np

from sklearn_blr.backend import Array, namespace, place_of
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.fitting.fitted import Fitted
from sklearn_blr.likelihoods.softmax import contrasts
from sklearn_blr.posterior import Posterior
from sklearn_blr.predictive.classes import Probabilities
from sklearn_blr.predictive.links import LogisticNormal, SoftmaxNormal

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
        self.basis = contrasts(fitted.n_classes) if fitted.has_contrasts else None
        scaling = fitted.scaling
        self._design, self._center = scaling.design, scaling.target_center
        # The mean of a learnt noise variance, over the square of its Student-t's scale.
        self._widening = 1.0 if fitted.noise_dof is None else 1 + 2 / (fitted.noise_dof - 2)
        self.noise_variance = self._widening * scaling.target_scale**2 / fitted.noise_precision

    @abstractmethod
    def outputs(self, X: Array) -> Array:
        """Their posterior mean, ``(n, outputs)``."""

    @abstractmethod
    def map_moments(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        """Apply `function` to the mean and variance of the outputs, a block of rows at a time."""

    @abstractmethod
    def sample_outputs(self, X: Array, growth: Array, rng: np.random.Generator) -> Array:
        """``(n, outputs, draws)`` under one draw of the weights for each `noise_growth`."""

    @abstractmethod
    def posterior(self) -> Posterior: ...

    @property
    def link(self) -> Callable[..., Probabilities]:
        """From what `map_logits` gives to the class probabilities."""
        if self.fitted.n_classes == 2:
            return LogisticNormal
        return partial(SoftmaxNormal, basis=self.basis)

    def map_logits(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        return self.map_moments(X, function)

    def noise_dependent_variance(self, X: Array) -> Array:
        """The part of one output's variance that would grow with the noise's."""
        return 0.0

    def noise_growth(self, n_samples: int, rng: np.random.Generator) -> Array:
        """Draws of the noise's variance, over its mean."""
        dof = self.fitted.noise_dof
        return np.ones(n_samples) if dof is None else (dof - 2) / rng.chisquare(dof, n_samples)

    def _map(self, X: Array, n_values: int, function: Summaries, min_rows: int = 64) -> list[Array]:
        place = place_of(X)
        blocks = row_blocks(X.shape[0], 8 * n_values, place, min_rows)
        return map_blocks(lambda rows: function(X[rows, :]), blocks, place)
