"""The passes over the rows that a large fit makes. Weights have the shape (K outputs, d)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from sklearn_blr.backend import Array, Device, as_float, device_of, namespace, to_host
from sklearn_blr.backend.blocks import even_slices
from sklearn_blr.backend.sparse import squared, times_rows
from sklearn_blr.data import Batch, BlockHint, Rows, Source
from sklearn_blr.data.scaling import Design
from sklearn_blr.data.source import add
from sklearn_blr.families.covariance import RowVariance
from sklearn_blr.families.covariance.row_forms import MIN_BLOCK_ROWS
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_fits import RowFits

# The row cache has the shape (n, 4, K). These are its four entries for each output. The last two
# are as in `RowTerms`, times the row's weight.
MEAN, VARIANCE, CURVATURE, COUPLING = range(4)
# The most columns that one pass multiplies by, over all outputs. It bounds a block's memory.
_MAX_COLUMNS = 256
# Products with many dense columns are inefficient in blocks of fewer rows.
_MIN_PRODUCT_ROWS = 256


@dataclass(frozen=True)
class EvaluatedRows:
    """The rows' expected loss at one mean of the weights, with each row's terms in a cache."""

    design: Design  # on the device of the rows
    likelihood: ObservationModel
    source: Source
    cache: Source
    weights: Array  # the mean that they were evaluated at
    loss: float
    variance_loss: float  # the part of the loss that is due to the outputs' variances
    total_curvature: float
    gradient: Array
    # The site of a stream's discarded rows, for any values of the likelihood, and for these. The
    # loss, the gradient and every product include it.
    past_site: Callable[[ObservationModel], DataSite | None] = lambda _: None
    past: DataSite | None = None

    def with_past(self, past_site: Callable[[ObservationModel], DataSite | None]) -> EvaluatedRows:
        """Return the evaluation with a stream's discarded rows added, if there are any."""
        if (site := past_site(self.likelihood)) is None:
            return self
        site = site.at(self.weights.ravel())
        # An intercept's curvature is the sum of the rows' own.
        total = float(site.curvature.diagonal().reshape(self.weights.shape)[:, -1].sum())
        return replace(
            self,
            loss=self.loss + site.loss,
            total_curvature=self.total_curvature + total,
            gradient=self.gradient - site.linear.reshape(self.weights.shape),
            past_site=past_site,
            past=site,
        )

    def _past_times(self, columns: Array) -> Array:
        """Multiply each output's `columns`, (K, d, m), by the discarded rows' curvature."""
        if self.past is None:
            return 0.0
        rows = to_host(columns).reshape(-1, columns.shape[2]).T
        return device_of(columns).move(
            self.past.curvature.times_rows(rows).T.reshape(columns.shape)
        )

    @cached_property
    def rows(self) -> Source:
        """The rows, whose batches carry the cache."""
        return self.source.with_cache(self.cache)

    @property
    def n_outputs(self) -> int:
        return self.likelihood.n_outputs

    @property
    def device(self) -> Device:
        return self.source.device

    def sum_on_device(
        self, function: Callable[[Batch], tuple[Array, ...]], hint: BlockHint
    ) -> tuple[Array, ...]:
        """Make one pass with the cache, and return its sums on the `device`."""
        hint = hint._replace(stays=not self.source.is_partitioned)
        return tuple(map(self.device.move, self.rows.sum(function, hint)))

    def again(
        self, likelihood: ObservationModel, weights: Array, variances: RowVariances | float | None
    ) -> EvaluatedRows:
        """Evaluate the same rows anew. With None, their `variances` stay as they are."""
        reading = self.source if isinstance(variances, float) else self.rows
        rows = evaluate(self.design, likelihood, reading, weights, variances)
        return replace(rows, source=self.source).with_past(self.past_site)

    def fits(self, temperature: float) -> RowFits:
        """Return the mean and the variance of each row's outputs."""

        def moments_of(part: Rows) -> Rows:
            both = namespace(part.X).reshape(part.X[:, :2, :], (part.n_rows, -1))
            return Rows(both, part.y, part.weight)

        moments = self.cache.altered(moments_of)
        return RowFits(moments, temperature)

    def _times(self, row_product: Callable[[Array, Array], Array], columns: Array) -> Array:
        """Return ``X.T @ row_product(cache, X @ columns)``, for `columns` of shape (K, d, m)."""
        design, (n_outputs, width, n_columns) = self.design, columns.shape
        directions = self.device.xp.reshape(columns.mT, (-1, width))

        def block(batch: Batch) -> tuple[Array]:
            xp, n_rows = namespace(directions), batch.y.shape[0]
            outputs = xp.reshape(design.outputs(batch.X, directions), (n_rows, n_outputs, -1))
            changes = xp.reshape(row_product(batch.cache, outputs), (n_rows, -1))
            return (design.gradient(batch.X, changes),)

        row_bytes = 8 * (width + 2 * n_outputs * n_columns)
        min_rows = min(max(MIN_BLOCK_ROWS, 2 * n_outputs * n_columns), _MIN_PRODUCT_ROWS)
        (total,) = self.sum_on_device(block, BlockHint(row_bytes, min_rows, width))
        total = self.device.xp.reshape(total, (n_outputs, n_columns, width)).mT
        total += self._past_times(columns)
        return total

    def times(self, columns: Array) -> Array:
        """Multiply each output's `columns`, (K, d, m) on the `device`, by its own curvature."""
        product = namespace(columns).empty_like(columns)
        n_columns = columns.shape[2]
        n_passes = min(-(-self.n_outputs * n_columns // _MAX_COLUMNS), n_columns)
        for some in even_slices(n_columns, n_passes):
            product[..., some] = self._times(_own_product, columns[..., some])
        return product

    def coupled_times(self, weights: Array) -> Array:
        """Multiply `weights` on the `device` by the whole curvature, which may couple outputs."""
        return self._times(partial(_coupled_product, self.likelihood), weights[..., None])[..., 0]

    def diagonal(self, basis: Array | None = None) -> Array:
        """Return the curvature's diagonal, (K, d), in the weights or in the columns of `basis`."""
        design, past = self.design, 0.0
        if self.past is not None and basis is None:
            past = self.past.curvature.diagonal().reshape(self.weights.shape)
        elif self.past is not None and basis is not None:
            columns = np.broadcast_to(to_host(basis), (self.n_outputs, *basis.shape))
            past = np.sum(columns * self._past_times(columns), axis=1)

        def block(batch: Batch) -> tuple[Array]:
            rows = design.rows(batch.X)
            rows = rows if basis is None else rows @ basis
            return (times_rows(row_curvatures(batch).T, squared(rows)),)

        n_sums = design.width if basis is None else None
        return self.rows.sum(block, BlockHint(24 * design.width, MIN_BLOCK_ROWS, n_sums))[0] + past


def row_curvatures(batch: Batch) -> Array:
    """Return the cached curvature of each row's outputs, times its weight, of shape (n, K)."""
    assert batch.cache is not None
    return batch.cache[:, CURVATURE, :]


def _own_product(cache: Array, outputs: Array) -> Array:
    return cache[:, CURVATURE, :][..., None] * outputs


def _coupled_product(likelihood: ObservationModel, cache: Array, outputs: Array) -> Array:
    return likelihood.product(cache[:, COUPLING, :], outputs[..., 0])


@dataclass(frozen=True)
class RowVariances:
    """Gives the variance of each row's outputs from a covariance, for `evaluate`.

    An approximate covariance does not know single rows, so it gives a training row the variance of
    a new one. The row's own curvature, times the `curvature_scale`, is then added to its precision.
    """

    design: Design
    forms: RowVariance
    dtype: str = "float64"
    factor: float = 1.0
    curvature_scale: float = 0.0
    rate: float = 1.0  # The cached variances move this share of the way to the covariance's.

    def __call__(self, batch: Batch) -> Array:
        variance = self.factor * as_float(
            self.forms.variance(self.design.rows(batch.X, self.dtype))
        )
        variance = variance / (1 + self.curvature_scale * row_curvatures(batch) * variance)
        assert batch.cache is not None
        return self.rate * variance + (1 - self.rate) * batch.cache[:, VARIANCE, :]

    def hint(self, rows: Source) -> BlockHint:
        n_sums = self.forms.sparse_sums(self.design.width, rows.device)
        return BlockHint(8 * self.forms.values_per_row, _MIN_PRODUCT_ROWS, n_sums)


def evaluate(
    design: Design,
    likelihood: ObservationModel,
    rows: Source,
    weights: Array,
    variances: RowVariances | float | None,
) -> EvaluatedRows:
    """Evaluate the rows at these `weights`, in one pass.

    The outputs' `variances` come from a covariance, or are one number, or with None are those in
    the `rows`' cache. At the number zero, the loss is taken at the mean.
    """
    moved = rows.device.move(weights)

    def block(batch: Batch) -> tuple[tuple[Array, ...], Array]:
        xp, mean = namespace(moved), batch.shifted(design.outputs(batch.X, moved))
        if variances is None:
            assert batch.cache is not None
            variance = batch.cache[:, VARIANCE, :]
        else:
            variance = variances(batch) if callable(variances) else xp.full_like(mean, variances)
        if variances == 0:
            terms = likelihood.terms(batch.y, mean)
        else:  # Softmax then integrates in float32, which is far more exact than its points.
            dtype = "float32" if likelihood.n_logits else "float64"
            terms = likelihood.expected_terms(batch.y, mean, as_float(variance, dtype))
        weight = batch.weight[:, None]
        # An outlier's negative curvature counts as zero, which keeps every precision valid.
        curvature = weight * xp.maximum(terms.curvature, 0.0)
        coupling = curvature if terms.coupling is None else weight * terms.coupling
        gradient = design.gradient(batch.X, weight * terms.gradient)
        sums = (
            batch.weight @ terms.loss,
            xp.sum(curvature * variance) / 2,
            xp.sum(curvature),
            gradient,
        )
        return sums, xp.stack([mean, variance, curvature, coupling], axis=1)

    hint = BlockHint(8 * design.width + 128 * len(weights), MIN_BLOCK_ROWS, design.width)
    if isinstance(variances, RowVariances):
        hint = variances.hint(rows)
    (*numbers, gradient), cache = rows.reduce_and_cache(block, add, hint)
    loss, variance_loss, total = map(float, numbers)
    return EvaluatedRows(
        design, likelihood, rows, cache, weights, loss, variance_loss, total, gradient
    )
