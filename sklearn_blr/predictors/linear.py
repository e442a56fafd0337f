"""Predictions of a linear model under a Gaussian, whose outputs are Gaussian too."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from sklearn_blr.backend import HOST, Array, Place, like, namespace, place_of
from sklearn_blr.fitting.fitted import Fitted
from sklearn_blr.models.layouts import Layout, layout_of, sparse_sums
from sklearn_blr.models.span import SpanLayout
from sklearn_blr.posterior import NoiseUncertainty, Posterior
from sklearn_blr.predictors.base import Predictor, Summaries, finite, unchanged


class LinearPredictor(Predictor):
    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted)
        self._weights = fitted.mean.reshape(fitted.n_outputs, -1) * self._scale[:, None]
        self._prior_precisions = fitted.prior_precisions  # in the coordinates of the root

    @cached_property
    def _root(self) -> Array:
        """q's root in the units of y, widened by the uncertainty of a learnt noise."""
        root = self.fitted.posterior_root
        if self.fitted.noise_dof is not None:
            return root * (self._scale / np.sqrt(1 - self._data_shares * (1 - 1 / self._widening)))
        if np.all(self._scale == 1):
            return root
        by_output = root.reshape(self._scale.size, -1) * self._scale[:, None]
        return by_output.reshape(root.shape)

    @cached_property
    def _host_layout(self) -> Layout | SpanLayout:
        return self._layout_of(self._root, HOST)

    def _layout_of(
        self, root: Array, place: Place, *, in_span: bool = False
    ) -> Layout | SpanLayout:
        """`in_span` drops what lies outside the span of the rows, where that is kept apart."""
        return layout_of(place.move(root), self.fitted.n_outputs)

    @cached_property
    def _data_shares(self) -> Array:
        """For each column of the root, the share of its variance that scales with the noise's."""
        root, prior = self.fitted.root, self._prior_precisions
        shares = np.clip(1 - (prior * root**2 if root.ndim == 1 else prior @ root[0] ** 2), 0, 1)
        return self._widening * shares / (1 + shares * (self._widening - 1))

    @cached_property
    def _noise_uncertainty(self) -> NoiseUncertainty | None:
        dof = self.fitted.noise_dof
        return None if dof is None else NoiseUncertainty(dof, self._data_shares)

    def outputs(self, X: Array) -> Array:
        return self._outputs(X, self._weights, self._center)

    def _outputs(self, X: Array, weights: Array, center: Array) -> Array:
        place = place_of(X)
        design, weights, center = self._design.to(place), place.move(weights), place.move(center)

        def block(rows: Array) -> tuple[Array]:
            return (finite(design.outputs(rows, weights)) + center,)

        return self._map(X, design.width + weights.shape[0], block, stays_sparse=True)[0]

    def map_moments(
        self, X: Array, function: Summaries = unchanged, layout: Layout | SpanLayout | None = None
    ) -> list[Array]:
        place = place_of(X)
        design, weights = self._design.to(place), place.move(self._weights)
        center = like(self._center, weights)
        spread = layout or (
            self._host_layout if place == HOST else self._layout_of(self._root, place)
        )

        def block(rows: Array) -> Iterable[Array]:
            scaled = design.rows(rows)
            return function(scaled @ weights.T + center, finite(spread.variance(scaled)))

        stays_sparse = sparse_sums(spread, design.width, place) is not None
        return self._map(X, spread.values_per_row, block, stays_sparse=stays_sparse)

    def training_moments(self, X: Array) -> list[Array]:
        """Of the fit's own rows. They lie in their span, and rounding would say otherwise."""
        return self.map_moments(X, layout=self._layout_of(self._root, place_of(X), in_span=True))

    def noise_dependent_variance(self, X: Array) -> Array:
        root = self._root * np.sqrt(self._data_shares)
        layout = self._layout_of(root, place_of(X), in_span=True)
        return self.map_moments(X, lambda _, variance: (variance[:, 0],), layout)[0]

    def _noise_dependent_weights(self) -> Array:
        return self.posterior(noise_dependent=True).std ** 2

    def sample_outputs(self, X: Array, growth: Array, rng: np.random.Generator) -> Array:
        """A larger noise widens the weights that the data determine."""
        root, n_samples = self._root, growth.size
        noise = rng.standard_normal((root.shape[0], root.shape[-1], n_samples)[root.ndim == 1 :])
        if self._noise_uncertainty is not None:
            noise *= self._noise_uncertainty.std_factors(growth)
        shifts = self._shifts(root[:, None] * noise if root.ndim == 1 else root @ noise, rng)
        weights = self._weights[..., None] + shifts.reshape(*self._weights.shape, n_samples)
        weights, center = weights.mT.reshape(-1, self._design.width), self._center.repeat(n_samples)
        outputs = self._outputs(X, weights, center)
        return namespace(outputs).reshape(outputs, (X.shape[0], -1, n_samples))

    def _shifts(self, draws: Array, rng: np.random.Generator) -> Array:
        """Of the weights, from draws in the coordinates of the root."""
        return draws

    def _in_user_units(self, mean: Array, to_user_units: Array) -> Array:
        mean = mean @ to_user_units.T
        if self._design.intercept and not self.fitted.n_classes:
            mean[:, -1] += self._center
        return mean

    def posterior(self, *, noise_dependent: bool = False) -> Posterior:
        """With `noise_dependent`, only the spread that would grow with the noise."""
        fitted, to_user_units = self.fitted, self._design.to_user_units()
        mean, root, shared = self._weights, self._root, None
        if noise_dependent:
            root = root * np.sqrt(self._data_shares)
        if root.ndim > 1 and len(root) < len(mean):
            shared = np.zeros(mean.shape[1])
        root = root.reshape(*mean.shape, *root.shape[2:])
        if self.basis is not None:
            mean, root = self.basis.T @ mean, np.tensordot(self.basis.T, root, axes=1)
            # The data cannot see a common shift, so it keeps its prior. A flat one is held at 0.
            prior = fitted.prior_precisions
            shared = 1 / np.sqrt(np.where(prior > 0, prior, math.inf) * fitted.n_classes)
        elif fitted.n_classes > 2:
            mean = mean - mean.mean(axis=0)
        mean = self._in_user_units(mean, to_user_units)
        return Posterior(
            mean,
            root,
            to_user_units,
            shared,
            are_classes=fitted.n_classes > 2,
            noise=self._noise_uncertainty,
        )
