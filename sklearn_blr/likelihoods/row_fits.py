"""The mean and variance of each row's output under q, from which a likelihood is learnt."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.likelihoods.robust import robust_std, weighted_quantiles

# The bandwidth for a loss's curvature is this times the residuals' standard deviation, divided by
# the cube root of the number of rows. That rate is Hall and Sheather's. A larger factor gives a
# steadier but more biased estimate.
_BANDWIDTH_FACTOR = 1.3
# This stands in for the residuals' standard deviation if the output is a log or a margin. Those
# outputs have no residuals, and their losses bend over a distance of about 1.
_UNITLESS_STD = 0.5


class RowFit(NamedTuple):
    """A block of rows, with the mean and the variance of each row's output under q."""

    y: Array  # in a form of `data.target`
    weight: Array  # (n,): the sample weight divided by the temperature
    mean: Array  # (n, outputs), of which there are one or two
    variance: Array  # (n, outputs), or (n, 2, 2) if two are correlated

    @classmethod
    def of(cls, batch: Batch, temperature: float = 1.0, added_variance: float = 0.0) -> RowFit:
        """Read the moments from the batch's row cache or, if it has none, from its X."""
        moments = batch.X if batch.cache is None else batch.cache
        n_outputs = 1 if moments.shape[1] == 2 else 2
        variance = moments[:, n_outputs:] + added_variance
        if variance.shape[1] > n_outputs:
            variance = namespace(variance).reshape(variance, (-1, n_outputs, n_outputs))
        return cls(batch.y, batch.weight / temperature, moments[:, :n_outputs], variance)


@dataclass(frozen=True)
class RowFits:
    """All rows of a fit with the moments of their outputs, which are read as `RowFit` blocks."""

    # The two moments are the columns of its row cache or, if it has none, of its X.
    cache: Source
    temperature: float
    added_variance: float = 0.0
    # The effective number of parameters that were fitted to these rows. It is given only if each
    # row's own variance is unknown, as for a network. `added_variance` is then their average.
    n_effective: float | None = None
    block_hint: ClassVar[BlockHint] = BlockHint(512)  # bytes a row, for its quadrature nodes

    @classmethod
    def of_constant(
        cls, rows: Source, output: float, temperature: float, n_outputs: int = 1
    ) -> RowFits:
        """Return the fits of a model whose first output is this constant, plus any offset."""

        def moments(batch: Batch) -> Array:
            constants = like(output * np.eye(1, n_outputs), batch.weight)
            mean = batch.shifted(0 * batch.weight[:, None] + constants)
            return namespace(mean).concat([mean, 0 * mean], axis=1)

        return cls(rows.cache_rows(moments, BlockHint(64, n_sums=0)), temperature)

    @property
    def total_weight(self) -> float:
        return self.cache.total_weight / self.temperature

    def _of_batches(self, function: Callable[[RowFit], Any]) -> Callable[[Batch], Any]:
        view = partial(RowFit.of, temperature=self.temperature, added_variance=self.added_variance)
        return lambda batch: function(view(batch))

    def sum(self, function: Callable[[RowFit], tuple[Array, ...]]) -> tuple[Array, ...]:
        """Return the sums over all blocks of what `function` returns."""
        return self.cache.sum(self._of_batches(function), self.block_hint)

    def distribution(self, function: Callable[[RowFit], Array]) -> tuple[Array, Array]:
        """Return NumPy values and weights that describe `function`'s values over the rows."""
        return self.cache.distribution(self._of_batches(function))


def residual_std(fits: RowFits) -> float:
    """Return a robust estimate of the residuals' standard deviation, in scaled units.

    The outputs' posterior variance is included, because an overfit would otherwise shrink the
    estimate.
    """
    output_variance = weighted_quantiles(*fits.distribution(lambda fit: fit.variance[:, 0]), [0.5])[
        0
    ]
    std = robust_std(*fits.distribution(lambda fit: fit.y - fit.mean[:, 0]))
    return math.sqrt(std**2 + output_variance)


def smoothing_variance(link: str, fits: RowFits) -> float:
    """Return the variance of a Gaussian kernel that estimates a non-smooth loss's curvature."""
    std = residual_std(fits) if link == "identity" else _UNITLESS_STD
    return (_BANDWIDTH_FACTOR * std * max(fits.total_weight, 1.0) ** (-1 / 3)) ** 2
