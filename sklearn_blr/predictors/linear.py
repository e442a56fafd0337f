"""Predictions of a linear model under a Gaussian, whose outputs are Gaussian too."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from sklearn_blr.backend import HOST, Array, device_of, like, namespace
from sklearn_blr.families.covariance import (
    DenseCovariance,
    DiagonalCovariance,
    RowVariance,
    StoredCovariance,
)
from sklearn_blr.posterior import GaussianPart, WeightSpread
from sklearn_blr.predictors.base import Predictor, Summaries, finite, unchanged
from sklearn_blr.result import Fitted


class LinearPredictor(Predictor):
    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted)
        self._weights = fitted.mean.reshape(fitted.n_outputs, -1) * self._scale[:, None]

    @cached_property
    def _spread(self) -> WeightSpread:
        """The covariance of the weights, for outputs in the units of y."""
        fitted, covariance = self.fitted, self.fitted.posterior_covariance
        if fitted.likelihood.noise_dof is None:
            return WeightSpread(covariance.scaled(self._scale))
        prior = fitted.prior_precisions
        return WeightSpread.with_learnt_noise(
            covariance, prior, self._scale, fitted.likelihood.noise_dof
        )

    @cached_property
    def _host_variance(self) -> RowVariance:
        return self._spread.covariance.output_variance(self.fitted.n_outputs, HOST)

    def outputs(self, X: Array) -> Array:
        return self._outputs(X, self._weights, self._center)

    def _outputs(self, X: Array, weights: Array, center: Array) -> Array:
        device = device_of(X)
        design, weights, center = self._design.to(device), device.move(weights), device.move(center)

        def block(rows: Array) -> tuple[Array]:
            return (finite(design.outputs(rows, weights)) + center,)

        return self._map(X, design.width + weights.shape[0], block, stays_sparse=True)[0]

    def map_moments(
        self, X: Array, function: Summaries = unchanged, covariance: StoredCovariance | None = None
    ) -> list[Array]:
        device = device_of(X)
        design, weights = self._design.to(device), device.move(self._weights)
        center = like(self._center, weights)
        if covariance is None and device == HOST:
            spread = self._host_variance
        else:
            covariance = covariance or self._spread.covariance
            spread = covariance.output_variance(self.fitted.n_outputs, device)

        def block(rows: Array) -> Iterable[Array]:
            scaled = design.rows(rows)
            return function(scaled @ weights.T + center, finite(spread.variance(scaled)))

        stays_sparse = spread.sparse_sums(design.width, device) is not None
        return self._map(X, spread.values_per_row, block, stays_sparse=stays_sparse)

    def training_moments(self, X: Array) -> list[Array]:
        """Of the fit's own rows. They lie in their span, and rounding would say otherwise."""
        return self.map_moments(X, covariance=self._spread.covariance.seen_by_rows())

    def noise_dependent_variance(self, X: Array) -> Array:
        covariance = self._spread.noise_dependent
        return self.map_moments(X, lambda _, variance: (variance[:, 0],), covariance)[0]

    def _noise_dependent_weights(self) -> Array:
        return self._spread.noise_dependent.variances_after(self._design.to_user_units())

    def sample_outputs(self, X: Array, growth: Array, rng: np.random.Generator) -> Array:
        """A larger noise widens the weights that the data determine."""
        shifts, n_samples = self._spread.sample(rng, growth), growth.size
        weights = self._weights[..., None] + shifts.reshape(*self._weights.shape, n_samples)
        weights, center = weights.mT.reshape(-1, self._design.width), self._center.repeat(n_samples)
        outputs = self._outputs(X, weights, center)
        return namespace(outputs).reshape(outputs, (X.shape[0], -1, n_samples))

    def part(self) -> GaussianPart:
        fitted, units = self.fitted, self._design.to_user_units()
        mean, spread, common_shift = self._weights, self._spread, None
        if self.basis is not None:
            assert isinstance(spread.covariance, DenseCovariance)
            mean = self.basis.T @ mean
            spread = WeightSpread(spread.covariance.mixed_outputs(self.basis.T))
            # A shift with a flat prior is held at 0.
            prior = np.where(fitted.prior_precisions > 0, fitted.prior_precisions, math.inf)
            common_shift = DiagonalCovariance(1 / np.sqrt(prior * fitted.n_classes))
        elif fitted.n_classes > 2:
            mean = mean - mean.mean(axis=0)
        mean = mean @ units.T
        if self._design.intercept and not fitted.n_classes:
            mean[:, -1] += self._center
        n_classes = fitted.n_classes if fitted.n_classes > 2 else 0
        return GaussianPart(mean.ravel(), spread, units, n_classes, common_shift)
