"""The mean and variance of each row's output under q, from which a likelihood learns its values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

from sklearn_blr.backend import Array, namespace
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.likelihoods.robust import robust_std, weighted_quantiles


class RowFit(NamedTuple):
    """A block of rows as a candidate sees them. Weights are over the temperature."""

    y: Array
    weight: Array
    mean: Array
    variance: Array

    @classmethod
    def of(cls, batch: Batch, temperature: float = 1.0, added_variance: float = 0.0) -> RowFit:
        moments = batch.X if batch.cache is None else batch.cache
        variance = moments[:, 1:] + added_variance
        return cls(batch.y, batch.weight / temperature, moments[:, :1], variance)


@dataclass(frozen=True)
class RowFits:
    """All of them. The `cache` are the mean and the variance of each row's output."""

    cache: Source
    temperature: float
    added_variance: float = 0.0
    block_hint: ClassVar[BlockHint] = BlockHint(512)  # bytes a row, for its quadrature nodes

    @classmethod
    def of_constant(cls, rows: Source, output: float, temperature: float) -> RowFits:
        """Return the fits of a model whose output is this constant, plus each row's offset."""

        def moments(batch: Batch) -> Array:
            zeros = namespace(batch.y).zeros_like(batch.y[:, None])
            return namespace(zeros).concat([batch.shifted(zeros + output), zeros], axis=1)

        return cls(rows.cache_rows(moments, BlockHint(64, n_sums=0)), temperature)

    @property
    def total_weight(self) -> float:
        return self.cache.total_weight / self.temperature

    def _of_batches(self, function: Callable[[RowFit], Any]) -> Callable[[Batch], Any]:
        view = partial(RowFit.of, temperature=self.temperature, added_variance=self.added_variance)
        return lambda batch: function(view(batch))

    def sum(self, function: Callable[[RowFit], tuple[Array, ...]]) -> tuple[Array, ...]:
        return self.cache.sum(self._of_batches(function), self.block_hint)

    def distribution(self, function: Callable[[RowFit], Array]) -> tuple[Array, Array]:
        return self.cache.distribution(self._of_batches(function))


def residual_std(fits: RowFits) -> float:
    """Robust to outliers. It counts the outputs' own spread, or an overfit would shrink it."""
    own = weighted_quantiles(*fits.distribution(lambda fit: fit.variance[:, 0]), [0.5])[0]
    spread = robust_std(*fits.distribution(lambda fit: fit.y - fit.mean[:, 0]))
    return math.sqrt(spread**2 + own)


def smoothing_variance(link: str, fits: RowFits) -> float:
    """Enough to estimate a kink's curvature from many rows: Hall and Sheather's bandwidth."""
    spread = residual_std(fits) if link == "identity" else 0.5
    return (1.3 * spread * max(fits.total_weight, 1.0) ** (-1 / 3)) ** 2
