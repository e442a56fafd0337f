"""Predictions of a linear model whose covariance is kept in the span of its rows."""

from __future__ import annotations

import numpy as np

from sklearn_blr.backend import HOST, Array, Place
from sklearn_blr.fitting.fitted import Fitted
from sklearn_blr.models.span import SpanLayout
from sklearn_blr.posterior import Posterior, SpanPosterior
from sklearn_blr.predictors.linear import LinearPredictor


class WidePredictor(LinearPredictor):
    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted)
        assert fitted.narrowed is not None
        self._span, self._prior_precisions = fitted.narrowed.span, fitted.narrowed.prior_precisions
        self._outside_std = fitted.scaling.target_scale / float(self._prior_precisions[0]) ** 0.5

    def _layout_of(self, root: Array, place: Place, *, in_span: bool = False) -> SpanLayout:
        """Outside the span only the prior speaks, and it does not depend on the noise."""
        outside_std = 0.0 if in_span else self._outside_std
        return SpanLayout(self._span.to(place), place.move(root[0]), outside_std)

    def _shifts(self, draws: Array, rng: np.random.Generator) -> Array:
        return self._layout_of(self._root, HOST).shifts(draws[0], rng)

    def posterior(self, *, noise_dependent: bool = False) -> Posterior:
        root = self._root * (np.sqrt(self._data_shares) if noise_dependent else 1.0)
        layout = self._layout_of(root, HOST, in_span=noise_dependent)
        to_user_units = self._design.to_user_units()
        return SpanPosterior(
            self._in_user_units(self._weights, to_user_units)[0],
            layout,
            to_user_units,
            self._noise_uncertainty,
        )
