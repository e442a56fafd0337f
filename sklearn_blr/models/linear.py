"""A generalised linear model. Under a Gaussian q each row's outputs are Gaussian too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, as_float, device_of, is_device_array, namespace, read_back
from sklearn_blr.backend.sparse import times_rows
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.data.scaling import Design
from sklearn_blr.families import Gaussian, MeanOnlyGaussian
from sklearn_blr.families.covariance import RowForms, SymmetricMatrix
from sklearn_blr.families.covariance.dense import FLOAT32_INFLATION
from sklearn_blr.families.covariance.row_forms import MIN_BLOCK_ROWS
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.models.base import DataTerm
from sklearn_blr.rule import Natural

# In the test for float32, a weight's variance counts as at least this share of its squared mean. A
# mean that is over 100 standard deviations from zero needs more digits too.
_MEAN_SQUARE_SHARE = 1e-4
# The rounding error of one row's loss, in machine epsilons. It is a generous bound, because too
# small a one would reject good steps near the solution.
_ROUNDING_EPSILONS = 30


class _Sums(NamedTuple):
    """The sums over a block of rows for one q. `largest_variance` is a maximum, not a sum."""

    loss: Array
    variance_loss: Array
    gradient: Array
    curvature: Array
    largest_variance: Array


def _combine(first: tuple[_Sums, ...], second: tuple[_Sums, ...]) -> tuple[_Sums, ...]:
    """Add the sums of two blocks of rows, separately for each q."""
    return tuple(map(_added, first, second))


def _added(a: _Sums, b: _Sums) -> _Sums:
    largest = namespace(a.loss).maximum(a.largest_variance, b.largest_variance)
    loss, variance_loss, gradient, curvature = (x + y for x, y in zip(a[:4], b[:4], strict=True))
    return _Sums(loss, variance_loss, gradient, curvature, largest)


@dataclass(frozen=True)
class LinearModel:
    """A `Model` whose outputs are linear in the weights.

    `design` is on the device of the rows. q is there or on the host, and its sites are where it is.

    If `row_variance` is None, the loss is averaged over q. If it is a number, that number stands in
    for the variance of every row's output, which saves most of the work. Zero takes the loss at the
    mean, and a positive number needs a model with one output.

    `allow_float32` lets each block of rows be computed in float32 while q is well conditioned. Sums
    across blocks are always float64.
    """

    design: Design
    likelihood: ObservationModel
    row_variance: float | None = None
    allow_float32: bool = False
    past: DataSite | None = None  # of a stream's discarded rows

    def data_term(self, q: Gaussian, rows: Source) -> DataTerm:
        return self.data_terms([q], rows)[0]

    def data_terms(self, posteriors: Sequence[Gaussian], rows: Source) -> list[DataTerm]:
        """Return the data term of each q, sharing the pass over the rows where possible.

        All the `posteriors` must have the same class, size and covariance structure.
        """
        if isinstance(posteriors[0], MeanOnlyGaussian):
            terms = [self._mean_only_term(q, rows) for q in posteriors]
        else:
            terms = self._full_terms(posteriors, rows)
        if self.past is None:
            return terms
        at_mean = self.row_variance is not None
        pairs = zip(terms, posteriors, strict=True)
        return [_with_past(term, self.past, q, at_mean=at_mean) for term, q in pairs]

    def _mean_only_term(self, q: Gaussian, rows: Source) -> DataTerm:
        """Return the data term of a q with a fixed covariance, which needs no curvature."""
        weights = self._by_output(q.mean, rows)
        total, gradient = rows.sum(partial(self._gradient, weights), self._gradient_hint(q.mean))
        loss = float(total)
        return DataTerm(
            Natural((-_flat(gradient),)), loss, 0.0, _rounding(loss, rows, q, "float64")
        )

    def _full_terms(self, posteriors: Sequence[Gaussian], rows: Source) -> list[DataTerm]:
        """Return each q's data term with its curvature, from one pass over the rows.

        If the structure stores only part of the curvature, the pass caches each row's curvature, so
        that a solver can still multiply by the whole matrix.
        """
        n_outputs = self.likelihood.n_outputs
        uses_float32 = not rows.is_sparse and all(map(self._suits_float32, posteriors))
        dtype = "float32" if uses_float32 else "float64"
        prepared = [
            (
                as_float(self._by_output(q.mean, rows), dtype),
                q.covariance.row_forms(n_outputs, rows.device, dtype),
            )
            for q in posteriors
        ]
        home = device_of(posteriors[0].mean)
        forms = posteriors[0].covariance.row_forms(n_outputs, home)
        block = partial(self._block_sums, prepared, dtype)
        hint = self._block_hint(forms, rows, dtype)._replace(stays=not home.is_host)
        cache = None
        if forms.is_partial:
            totals, cache = rows.reduce_and_cache(block, _combine, hint)
        else:
            totals = rows.reduce(lambda batch: block(batch)[0], _combine, hint)
        structure = posteriors[0].covariance.structure
        is_exact_step = cache is None and self.row_variance is None and self.likelihood.width > 0

        def term(index: int, sums: _Sums) -> DataTerm:
            scalars = read_back((sums.loss, sums.variance_loss, sums.largest_variance))
            loss, variance_loss, largest_variance = map(float, scalars)
            columns = slice(index * n_outputs, (index + 1) * n_outputs)
            contraction = 1.0
            if is_exact_step:
                # A step's error comes from the coupling of the mean and the covariance, which is
                # proportional to the standard deviation of the rows' outputs.
                largest_std = math.sqrt(max(largest_variance, 0.0))
                contraction = min(1.0, largest_std / self.likelihood.width / 2)
            product = (
                None
                if cache is None
                else partial(self._curvature_product, rows.with_cache(cache), columns)
            )
            return DataTerm(
                site=Natural(
                    (-_flat(sums.gradient), structure.matrix(forms.assemble(sums.curvature)))
                ),
                loss=loss,
                variance_loss=variance_loss,
                rounding=_rounding(loss, rows, posteriors[index], dtype) + self.likelihood.slack,
                contraction=contraction,
                curvature_product=product,
            )

        return [term(index, sums) for index, sums in enumerate(totals)]

    def row_fits(self, q: Gaussian, rows: Source, temperature: float) -> RowFits:
        """Return the mean and variance of each row's outputs, of which there are one or two."""
        weights = self._by_output(q.mean, rows)
        forms = q.covariance.row_forms(self.likelihood.n_outputs, rows.device)

        def block(batch: Batch) -> Array:
            scaled = self.design.rows(batch.X)
            xp, mean = namespace(weights), batch.shifted(scaled @ weights.T)
            return xp.concat(
                [mean, xp.reshape(forms.variance(scaled), (mean.shape[0], -1))], axis=1
            )

        return RowFits(rows.cache_rows(block, self._block_hint(forms, rows)), temperature)

    def grams(
        self, q: Gaussian, rows: Source, curvatures: Callable[[Batch], tuple[Array, ...]]
    ) -> list[SymmetricMatrix]:
        """Return ``X.T @ diag(weight * c) @ X`` for each array c that `curvatures` gives.

        X is the scaled design matrix. The results have the structure of q's precision.
        """
        forms = q.covariance.row_forms(1, rows.device)

        def block(batch: Batch) -> tuple[Array, ...]:
            scaled = self.design.rows(batch.X)
            return tuple(forms.curvature(scaled, _weighted(c, batch)) for c in curvatures(batch))

        totals = rows.sum(block, self._block_hint(forms, rows))
        return [q.covariance.structure.matrix(forms.assemble(total)) for total in totals]

    def _by_output(self, weights: Array, rows: Source) -> Array:
        """Return the weights on the device of the rows, with the shape (outputs, width)."""
        return rows.device.xp.reshape(rows.device.move(weights), (self.likelihood.n_outputs, -1))

    def _block_hint(self, forms: RowForms, rows: Source, dtype: str = "float64") -> BlockHint:
        width = self.design.width
        row_bytes = 8 * width + np.dtype(dtype).itemsize * forms.values_per_row
        return BlockHint(row_bytes, forms.min_rows(width), forms.sparse_sums(width, rows.device))

    def _gradient_hint(self, weights: Array) -> BlockHint:
        """Return the hint for a pass that gives no matrix, but a vector beside the `weights`."""
        width = self.design.width
        # X is read twice, so its block should fill only part of the cache.
        row_bytes = 24 * width + 64 * self.likelihood.n_outputs
        return BlockHint(row_bytes, MIN_BLOCK_ROWS, width, stays=is_device_array(weights))

    def _suits_float32(self, q: Gaussian) -> bool:
        """Return whether float32 is allowed, and would leave this q enough digits."""
        if not (self.allow_float32 and self.design.fits_float32):
            return False
        own = q.on_host
        spread = np.maximum(own.variance, _MEAN_SQUARE_SHARE * own.mean**2)
        return bool((own.precision_diagonal * spread).max() < FLOAT32_INFLATION)

    def _shortcut_terms(self, y: Array, outputs: Array) -> RowTerms:
        """Return the rows' terms with `row_variance` in place of the variance under q."""
        if not self.row_variance:
            return self.likelihood.terms(y, outputs)
        variance = namespace(outputs).full_like(outputs, self.row_variance)
        return self.likelihood.expected_terms(y, outputs, variance)

    def _gradient(self, weights: Array, batch: Batch) -> tuple[Array, Array]:
        """Return one block's summed loss and gradient."""
        terms = self._shortcut_terms(batch.y, batch.shifted(self.design.outputs(batch.X, weights)))
        gradient = self.design.gradient(batch.X, _weighted(terms.gradient, batch))
        return batch.weight @ terms.loss, gradient

    def _block_sums(
        self, prepared: list[tuple[Array, RowForms]], dtype: str, batch: Batch
    ) -> tuple[tuple[_Sums, ...], Array | None]:
        """Return one block's sums for each q, and the rows' curvatures to cache, if any.

        `prepared` holds each q's mean and forms. The cache has one column for each output of each
        q.
        """
        rows = self.design.rows(batch.X, dtype)
        sums, terms = zip(
            *(self._sums(*each, dtype, rows, batch) for each in prepared), strict=True
        )
        if not prepared[0][1].is_partial:
            return sums, None
        couplings = [each.curvature if each.coupling is None else each.coupling for each in terms]
        return sums, _weighted(namespace(batch.y).concat(couplings, axis=1), batch)

    def _sums(
        self, weights: Array, forms: RowForms, dtype: str, rows: Array, batch: Batch
    ) -> tuple[_Sums, RowTerms]:
        """Return one block's sums for one q, and the rows' terms that they came from."""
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

    def _curvature_product(self, rows: Source, columns: slice, vector: Array) -> Array:
        """Multiply `vector` by the whole curvature, using these `columns` of the row cache."""
        direction = self._by_output(vector, rows)

        def product(batch: Batch) -> tuple[Array]:
            assert batch.cache is not None
            outputs = self.design.outputs(batch.X, direction)
            change = self.likelihood.product(batch.cache[:, columns], outputs)
            return (self.design.gradient(batch.X, change),)

        return _flat(rows.sum(product, self._gradient_hint(vector))[0])


def _flat(values: Array) -> Array:
    return namespace(values).reshape(values, (-1,))


def _weighted(values: Array, batch: Batch) -> Array:
    """Multiply each row's values, along the first axis, by its sample weight."""
    return values * batch.weight[(slice(None),) + (None,) * (values.ndim - 1)]


def _rounding(loss: float, rows: Source, q: Gaussian, dtype: str) -> float:
    """Return a bound on the rounding error of the summed loss.

    The rows' errors are independent, so they grow as the square root of their number. The loss that
    q's variance adds is about 1/2 for each weight, and its errors do not cancel.
    """
    independent = rows.total_weight / math.sqrt(rows.n_rows)
    row_error = _ROUNDING_EPSILONS * float(np.finfo(dtype).eps)
    return 1e-14 * abs(loss) + row_error * (independent + q.mean.shape[0])


def _with_past(term: DataTerm, past: DataSite, q: Gaussian, *, at_mean: bool) -> DataTerm:
    """Add the quadratic loss of rows that the stream has discarded."""
    past_at_mean = past.at(q.mean)
    product = term.curvature_product
    variance_loss = 0.0 if at_mean else q.covariance.trace_with(past.curvature) / 2
    return replace(
        term,
        site=term.site + Natural((past_at_mean.linear, past.curvature)),
        loss=term.loss + past_at_mean.loss + variance_loss,
        variance_loss=term.variance_loss + variance_loss,
        rounding=term.rounding + 1e-14 * abs(past.loss),
        curvature_product=product and (lambda vector: product(vector) + past.curvature @ vector),
    )
