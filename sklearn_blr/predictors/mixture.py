"""Predictions of a mixture, from those of its components."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sklearn_blr.backend import Array, device_of
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.likelihoods.probabilities import Probabilities
from sklearn_blr.posterior import Part, Posterior
from sklearn_blr.predictive import RegressionDistribution
from sklearn_blr.predictive.mixed import (
    MixedProbabilities,
    MixedRegressionDistribution,
    average,
    mixed_moments,
)
from sklearn_blr.predictors.base import Predictor, Summaries, unchanged

_MIN_BLOCK_ROWS, _VALUES_PER_OUTPUT = 1024, 256


class MixedPredictor(Predictor):
    """The parts are fits of one model to the same rows, so any tells what kind they all are."""

    def __init__(self, parts: Sequence[Predictor], weights: Array) -> None:
        super().__init__(parts[0].fitted)
        self._parts = [part for part, weight in zip(parts, weights, strict=True) if weight > 0]
        self._weights = weights[weights > 0]

    @property
    def noise_variance(self) -> float:
        return average(self._weights, (part.noise_variance for part in self._parts))

    @property
    def is_symmetric(self) -> bool:
        return False

    @property
    def has_posterior(self) -> bool:
        """Several point estimates have a spread between them."""
        return True

    def outputs(self, X: Array) -> Array:
        return average(self._weights, (part.outputs(X) for part in self._parts))

    def map_moments(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        means, variances = zip(*(part.map_moments(X) for part in self._parts), strict=True)
        return list(function(*mixed_moments(self._weights, means, variances)))

    @property
    def link(self) -> Callable[..., Probabilities]:
        return partial(MixedProbabilities.from_logits, self._parts[0].link, self._weights)

    def map_logits(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        device, n_outputs = device_of(X), len(self._parts) * self.fitted.n_outputs
        blocks = row_blocks(X.shape[0], 8 * _VALUES_PER_OUTPUT * n_outputs, device, _MIN_BLOCK_ROWS)
        pieces = [
            function(*(logits for part in self._parts for logits in part.map_logits(X[rows, :])))
            for rows in blocks
        ]
        return [device.xp.concat(column, axis=0) for column in zip(*pieces, strict=True)]

    def expected_target(self, X: Array, offset: Array | None) -> Array:
        return average(self._weights, (part.expected_target(X, offset) for part in self._parts))

    def target_distribution(
        self, X: Array, offset: Array | None, dtype: str = "float64", *, epistemic: bool = False
    ) -> RegressionDistribution:
        parts = [part.target_distribution(X, offset, epistemic=epistemic) for part in self._parts]
        return MixedRegressionDistribution(parts, self._weights, dtype)

    def weight_distribution(self) -> RegressionDistribution:
        parts = [part.weight_distribution() for part in self._parts]
        return MixedRegressionDistribution(parts, self._weights)

    def sample_outputs(self, X: Array, growth: Array, rng: np.random.Generator) -> Array:
        def draw(part: Predictor, columns: Array) -> Array:
            return part.sample_outputs(X, growth[columns], rng)

        return self._sample(draw, growth.size, rng)

    def sample_targets(
        self,
        X: Array,
        offset: Array | None,
        n_samples: int,
        rng: np.random.Generator,
        noise: np.random.Generator | None,
    ) -> Array:
        def draw(part: Predictor, columns: Array) -> Array:
            return part.sample_targets(X, offset, columns.size, rng, noise)

        return self._sample(draw, n_samples, rng)

    def _sample(
        self, draw: Callable[[Predictor, Array], Array], n_samples: int, rng: np.random.Generator
    ) -> Array:
        """Each draw, along the last axis, comes from one component."""
        chosen = rng.choice(len(self._parts), size=n_samples, p=self._weights)
        columns = {index: np.flatnonzero(chosen == index) for index in np.unique(chosen)}
        draws = [draw(self._parts[index], some) for index, some in columns.items()]
        device, order = device_of(draws[0]), np.argsort(np.concatenate(list(columns.values())))
        return device.xp.take(device.xp.concat(draws, axis=-1), device.move(order), axis=-1)

    def posterior(self) -> Posterior:
        return Posterior([part.part() for part in self._parts], self._weights)

    def part(self) -> Part:
        raise NotImplementedError
