"""A generalised linear model. Under a Gaussian q each row's outputs are Gaussian too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import HOST, Array, as_float, namespace
from sklearn_blr.backend.sparse import times_rows
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.data.scaling import Design
from sklearn_blr.families import Gaussian, MeanOnlyGaussian
from sklearn_blr.families.covariance import RowForms, SymmetricMatrix
from sklearn_blr.families.covariance.dense import FLOAT32_INFLATION
from sklearn_blr.families.covariance.row_forms import MIN_BLOCK_ROWS
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.likelihoods.base import ObservationModel, RowTerms
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.models.base import DataTerm
from sklearn_blr.rule import Natural


class _Sums(NamedTuple):
    loss: Array
    variance_loss: Array
    gradient: Array
    curvature: Array
    largest_variance: Array


def _combine(first: tuple[_Sums, ...], second: tuple[_Sums, ...]) -> tuple[_Sums, ...]:
    return tuple(map(_joined, first, second))


def _joined(a: _Sums, b: _Sums) -> _Sums:
    largest = namespace(a.loss).maximum(a.largest_variance, b.largest_variance)
    loss, variance_loss, gradient, curvature = (x + y for x, y in zip(a[:4], b[:4], strict=True))
    return _Sums(loss, variance_loss, gradient, curvature, largest)


@dataclass(frozen=True)
class LinearModel:
    """Outputs are linear in the weights. q and the sites are on the host, and `design` by the rows.

    `row_variance` is None for expectations under q. A number is used as every row's variance
    instead, which saves most of the work: 0 is the delta method, and a positive number needs a
    model with one output. `allow_float32` lets blocks of rows be float32 while q is well
    conditioned; sums across blocks are always float64.
    """

    design: Design
    likelihood: ObservationModel
    row_variance: float | None = None
    allow_float32: bool = False
    past: DataSite | None = None  # of rows that are gone

    def data_term(self, q: Gaussian, rows: Source) -> DataTerm:
        return self.data_terms([q], rows)[0]

    def data_terms(self, candidates: Sequence[Gaussian], rows: Source) -> list[DataTerm]:
        """Of candidates of one family and shape, from one pass over the rows."""
        if isinstance(candidates[0], MeanOnlyGaussian):
            found = [self._gradient_site(q, rows) for q in candidates]
        else:
            found = self._full_sites(candidates, rows)
        if self.past is None:
            return found
        at_mean, pairs = self.row_variance is not None, zip(found, candidates, strict=True)
        return [_with_past(term, self.past, q, at_mean=at_mean) for term, q in pairs]

    def _gradient_site(self, q: Gaussian, rows: Source) -> DataTerm:
        weights = self._by_output(q.mean, rows)
        loss, gradient = rows.sum(partial(self._gradient, weights), self._light_hint)
        rounding = _rounding(float(loss), rows, q, "float64")
        return DataTerm(Natural((-gradient.ravel(),)), float(loss), 0.0, rounding)

    def _full_sites(self, candidates: Sequence[Gaussian], rows: Source) -> list[DataTerm]:
        n_outputs = self.likelihood.n_outputs
        is_coarse = not rows.is_sparse and all(map(self._suits_float32, candidates))
        dtype = "float32" if is_coarse else "float64"
        views = [
            (
                as_float(self._by_output(q.mean, rows), dtype),
                q.covariance.row_forms(n_outputs, rows.device, dtype),
            )
            for q in candidates
        ]
        forms, block = (
            candidates[0].covariance.row_forms(n_outputs, HOST),
            partial(self._block, views, dtype),
        )
        work, cache = self._work(forms, rows, dtype), None
        if forms.is_partial:
            totals, cache = rows.reduce_and_cache(block, _combine, work)
        else:
            totals = rows.reduce(lambda batch: block(batch)[0], _combine, work)
        structure = candidates[0].covariance.structure
        exact_step = cache is None and self.row_variance is None and self.likelihood.width > 0

        def term(index: int, sums: _Sums) -> DataTerm:
            loss, own = float(sums.loss), slice(index * n_outputs, (index + 1) * n_outputs)
            # Rows couple the mean to the covariance in proportion to their standard deviation.
            largest_std = math.sqrt(max(float(sums.largest_variance), 0.0))
            product = None if cache is None else partial(self._product, rows.with_cache(cache), own)
            return DataTerm(
                site=Natural(
                    (-sums.gradient.ravel(), structure.matrix(forms.assemble(sums.curvature)))
                ),
                loss=loss,
                variance_loss=float(sums.variance_loss),
                rounding=_rounding(loss, rows, candidates[index], dtype) + self.likelihood.slack,
                contraction=min(1.0, largest_std / self.likelihood.width / 2)
                if exact_step
                else 1.0,
                curvature_product=product,
            )

        return [term(index, sums) for index, sums in enumerate(totals)]

    def row_fits(self, q: Gaussian, rows: Source, temperature: float) -> RowFits:
        """For a model with one output."""
        weights, forms = self._by_output(q.mean, rows), q.covariance.row_forms(1, rows.device)

        def block(batch: Batch) -> Array:
            scaled = self.design.rows(batch.X)
            moments = [batch.shifted(scaled @ weights.T), forms.variance(scaled)]
            return namespace(weights).concat(moments, axis=1)

        return RowFits(rows.cache_rows(block, self._work(forms, rows)), temperature)

    def grams(
        self, q: Gaussian, rows: Source, curvatures: Callable[[Batch], tuple[Array, ...]]
    ) -> list[SymmetricMatrix]:
        """Weighted sums of several curvatures of each row, shaped like q's precision."""
        forms = q.covariance.row_forms(1, rows.device)

        def block(batch: Batch) -> tuple[Array, ...]:
            scaled = self.design.rows(batch.X)
            return tuple(forms.curvature(scaled, _weighted(c, batch)) for c in curvatures(batch))

        totals = rows.sum(block, self._work(forms, rows))
        return [q.covariance.structure.matrix(forms.assemble(total)) for total in totals]

    def _by_output(self, weights: Array, rows: Source) -> Array:
        return rows.device.move(weights.reshape(self.likelihood.n_outputs, -1))

    def _work(self, forms: RowForms, rows: Source, dtype: str = "float64") -> BlockHint:
        row_bytes, width = np.dtype(dtype).itemsize * forms.values_per_row, self.design.width
        return BlockHint(row_bytes, forms.min_rows(width), forms.sparse_sums(width, rows.device))

    @property
    def _light_hint(self) -> BlockHint:
        """That is linear in a row's width."""
        width = self.design.width
        return BlockHint(8 * width + 64 * self.likelihood.n_outputs, MIN_BLOCK_ROWS, width)

    def _suits_float32(self, q: Gaussian) -> bool:
        if not (self.allow_float32 and self.design.fits_float32):
            return False
        inflation = q.precision_diagonal * np.maximum(q.variance, 1e-4 * q.mean**2)
        return bool(inflation.max() < FLOAT32_INFLATION)

    def _shortcut_terms(self, y: Array, outputs: Array) -> RowTerms:
        if not self.row_variance:
            return self.likelihood.terms(y, outputs)
        variance = namespace(outputs).full_like(outputs, self.row_variance)
        return self.likelihood.expected_terms(y, outputs, variance)

    def _gradient(self, weights: Array, batch: Batch) -> tuple[Array, Array]:
        terms = self._shortcut_terms(batch.y, batch.shifted(self.design.outputs(batch.X, weights)))
        gradient = self.design.gradient(batch.X, _weighted(terms.gradient, batch))
        return batch.weight @ terms.loss, gradient

    def _block(
        self, views: list[tuple[Array, RowForms]], dtype: str, batch: Batch
    ) -> tuple[tuple[_Sums, ...], Array | None]:
        """Each candidate's sums, and side by side the rows' couplings that those leave out."""
        rows = self.design.rows(batch.X, dtype)
        sums, terms = zip(*(self._sums(*view, dtype, rows, batch) for view in views), strict=True)
        if not views[0][1].is_partial:
            return sums, None
        couplings = [each.curvature if each.coupling is None else each.coupling for each in terms]
        return sums, _weighted(namespace(batch.y).concat(couplings, axis=1), batch)

    def _sums(
        self, weights: Array, forms: RowForms, dtype: str, rows: Array, batch: Batch
    ) -> tuple[_Sums, RowTerms]:
        xp = namespace(weights)
        outputs = batch.shifted(as_float(rows @ weights.T))
        if self.row_variance is None:
            variance = forms.variance(rows)
            terms = self.likelihood.expected_terms(batch.y, outputs, variance)
        else:
            terms = self._shortcut_terms(batch.y, outputs)
            variance = xp.zeros_like(terms.curvature)
        curvature, gradient = _weighted(terms.curvature, batch), _weighted(terms.gradient, batch)
        sums = _Sums(
            loss=batch.weight @ terms.loss,
            variance_loss=0.5 * xp.sum(curvature * variance),
            gradient=as_float(times_rows(as_float(gradient, dtype).T, rows)),
            curvature=as_float(forms.curvature(rows, as_float(curvature, dtype))),
            largest_variance=xp.max(xp.where(curvature != 0, variance, 0.0)),
        )
        return sums, terms

    def _product(self, rows: Source, columns: slice, vector: Array) -> Array:
        """The rows' couplings are in those `columns` of their notes."""
        direction = self._by_output(vector, rows)

        def product(batch: Batch) -> tuple[Array]:
            assert batch.cache is not None
            outputs = self.design.outputs(batch.X, direction)
            change = self.likelihood.product(batch.cache[:, columns], outputs)
            return (self.design.gradient(batch.X, change),)

        return rows.sum(product, self._light_hint)[0].ravel()


def _weighted(values: Array, batch: Batch) -> Array:
    return values * batch.weight[(slice(None),) + (None,) * (values.ndim - 1)]


def _rounding(loss: float, rows: Source, q: Gaussian, dtype: str) -> float:
    """Rows round independently. The variance's part, about 1/2 a weight, rounds as one."""
    independent = rows.total_weight / math.sqrt(rows.n_rows)
    return 1e-14 * abs(loss) + 30 * float(np.finfo(dtype).eps) * (independent + q.mean.shape[0])


def _with_past(term: DataTerm, past: DataSite, q: Gaussian, *, at_mean: bool) -> DataTerm:
    """Add the quadratic loss of rows that the stream has discarded."""
    here, product = past.at(q.mean), term.curvature_product
    variance_loss = 0.0 if at_mean else q.covariance.trace_with(past.curvature) / 2
    return replace(
        term,
        site=term.site + Natural((here.linear, past.curvature)),
        loss=term.loss + here.loss + variance_loss,
        variance_loss=term.variance_loss + variance_loss,
        rounding=term.rounding + 1e-14 * abs(past.loss),
        curvature_product=product and (lambda vector: product(vector) + past.curvature @ vector),
    )
