"""Predictions of a linear model under a Gaussian, whose outputs are Gaussian too."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from sklearn_blr.backend import HOST, Array, Place, namespace, place_of
from sklearn_blr.fitting.fitted import Fitted
from sklearn_blr.models.layouts import Layout, layout_of
from sklearn_blr.posterior import Posterior
from sklearn_blr.predictors.base import Predictor, Summaries, finite, unchanged


class LinearPredictor(Predictor):
    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted)
        self._weights = fitted.mean.reshape(fitted.n_outputs, -1) * fitted.scaling.target_scale

    @cached_property
    def _root(self) -> Array:
        """q's root in the units of y, widened by the uncertainty of a learnt noise."""
        scale = self.fitted.scaling.target_scale
        if self.fitted.noise_dof is not None:
            return self.fitted.root * (
                scale / np.sqrt(1 - self._data_shares * (1 - 1 / self._widening))
            )
        return self.fitted.root if scale == 1 else self.fitted.root * scale

    @cached_property
    def _host_layout(self) -> Layout:
        return layout_of(self._root, self.fitted.n_outputs)

    @cached_property
    def _data_shares(self) -> Array:
        """For each column of the root, the share of its variance that scales with the noise's."""
        root, prior = self.fitted.root, self.fitted.prior_precisions
        shares = np.clip(1 - (prior * root**2 if root.ndim == 1 else prior @ root[0] ** 2), 0, 1)
        return self._widening * shares / (1 + shares * (self._widening - 1))

    def outputs(self, X: Array, weights: Array | None = None) -> Array:
        """``(n, outputs)`` at the posterior mean, or at other scaled `weights`."""
        place = place_of(X)
        design = self._design.to(place)
        weights = place.move(self._weights if weights is None else weights)

        def block(rows: Array) -> tuple[Array]:
            return (finite(design.outputs(rows, weights)) + self._center,)

        return self._map(X, design.width + weights.shape[0], block)[0]

    def map_moments(
        self, X: Array, function: Summaries = unchanged, layout: Layout | None = None
    ) -> list[Array]:
        place = place_of(X)
        design, weights = self._design.to(place), place.move(self._weights)
        spread = layout or self._layout(place)

        def block(rows: Array) -> Iterable[Array]:
            scaled = design.rows(rows)
            return function(scaled @ weights.T + self._center, finite(spread.variance(scaled)))

        return self._map(X, spread.values_per_row, block)

    def _layout(self, place: Place) -> Layout:
        if place == HOST:
            return self._host_layout
        return layout_of(place.move(self._root), self.fitted.n_outputs)

    def noise_dependent_variance(self, X: Array) -> Array:
        root = place_of(X).move(self._root * np.sqrt(self._data_shares))
        return self.map_moments(X, lambda _, variance: (variance[:, 0],), layout_of(root, 1))[0]

    def _noise_dependent_weights(self) -> Array:
        return self.posterior(noise_dependent=True).std ** 2

    def sample_outputs(self, X: Array, growth: Array, rng: np.random.Generator) -> Array:
        """A larger noise widens the weights that the data determine."""
        root, n_samples = self._root, growth.size
        noise = rng.standard_normal((root.shape[0], root.shape[-1], n_samples)[root.ndim == 1 :])
        if self.fitted.noise_dof is not None:
            noise *= np.sqrt(1 + self._data_shares[:, None] * (growth - 1))
        draws = root[:, None] * noise if root.ndim == 1 else root @ noise
        weights = self._weights[..., None] + draws.reshape(*self._weights.shape, n_samples)
        outputs = self.outputs(X, weights.mT.reshape(-1, self._design.width))
        return namespace(outputs).reshape(outputs, (X.shape[0], -1, n_samples))

    def posterior(self, *, noise_dependent: bool = False) -> Posterior:
        """With `noise_dependent`, only the spread that would grow with the noise."""
        fitted, to_user_units = self.fitted, self._design.to_user_units()
        mean, root, shared = self._weights, self._root, None
        if noise_dependent:
            root = root * np.sqrt(self._data_shares)
        root = root.reshape(*mean.shape, *root.shape[2:])
        if self.basis is not None:
            mean, root = self.basis.T @ mean, np.tensordot(self.basis.T, root, axes=1)
            # The data cannot see a common shift, so it keeps its prior. A flat one is held at 0.
            prior = fitted.prior_precisions
            shared = 1 / np.sqrt(np.where(prior > 0, prior, math.inf) * fitted.n_classes)
        elif fitted.n_classes > 2:
            mean = mean - mean.mean(axis=0)
        mean = mean @ to_user_units.T
        if self._design.intercept:
            mean[:, -1] += self._center
        return Posterior(mean, root, to_user_units, shared)
