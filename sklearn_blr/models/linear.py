"""A generalised linear model. Under a Gaussian q each row's outputs are Gaussian too."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.backend.blocks import map_blocks
from sklearn_blr.families import FixedGaussian, Gaussian
from sklearn_blr.families.gaussian import FLOAT32_INFLATION
from sklearn_blr.likelihoods.base import RowLoss, RowTerms
from sklearn_blr.models.base import Evidence
from sklearn_blr.models.design import Design
from sklearn_blr.models.layouts import DiagonalLayout, JointLayout, Layout, layout_of
from sklearn_blr.models.quadratic import DataSite
from sklearn_blr.rule import Natural
from sklearn_blr.sources import Batch, Rows

# Adding a block's sums to the total must stay cheap beside computing them.
_MIN_BLOCK_ROWS = 32
_MIN_DENSE_BLOCK_ROWS = 256


class _Sums(NamedTuple):
    loss: Array
    spread_loss: Array
    gradient: Array
    curvature: Array
    largest_variance: Array


def _combine(a: _Sums, b: _Sums) -> _Sums:
    largest = namespace(a.loss).maximum(a.largest_variance, b.largest_variance)
    loss, spread_loss, gradient, curvature = (x + y for x, y in zip(a[:4], b[:4], strict=True))
    return _Sums(loss, spread_loss, gradient, curvature, largest)


@dataclass(frozen=True)
class LinearModel:
    """Outputs are linear in the weights.

    `row_variance` is None for expectations under q. A number is used as every row's variance
    instead, which saves most of the work: 0 is the delta method, and a positive number needs a
    model with one output. `allow_float32` lets blocks of rows be float32 while q is well
    conditioned; sums across blocks are always float64.
    """

    design: Design
    loss: RowLoss
    row_variance: float | None = None
    allow_float32: bool = False
    past: DataSite | None = None  # of rows that are gone

    def site(self, q: Gaussian, rows: Rows) -> Evidence:
        evidence = self._own_site(q, rows)
        if self.past is None:
            return evidence
        return self.past.added_to(evidence, q, at_mean=self.row_variance is not None)

    def _own_site(self, q: Gaussian, rows: Rows) -> Evidence:
        xp = namespace(q.mean)
        weights = xp.reshape(q.mean, (self.loss.n_outputs, -1))
        if isinstance(q, FixedGaussian):
            loss, gradient = self._light_sum(partial(self._gradient, weights), rows)
            site = Natural((-xp.reshape(gradient, (-1,)),))
            return Evidence(site, float(loss), 0.0, _rounding(float(loss), rows, q, "float64"))

        dtype = "float64" if rows.is_sparse else self._dtype(q)
        layout = layout_of(q.root, self.loss.n_outputs, dtype, upper=True)
        couplings: list[tuple[slice, Array]] | None = [] if self._is_partial(layout) else None
        sums = rows.reduce(
            partial(self._sums, as_float(weights, dtype), layout, dtype, couplings),
            _combine,
            *self._block_size(layout, dtype),
        )
        loss = float(sums.loss)
        # Rows couple the mean to the covariance in proportion to their standard deviation.
        largest_std = math.sqrt(max(float(sums.largest_variance), 0.0))
        exact_step = couplings is None and self.row_variance is None and self.loss.width > 0
        return Evidence(
            site=Natural((-xp.reshape(sums.gradient, (-1,)), layout.assemble(sums.curvature))),
            loss=loss,
            spread_loss=float(sums.spread_loss),
            rounding=_rounding(loss, rows, q, dtype) + self.loss.slack,
            contraction=min(1.0, largest_std / self.loss.width / 2) if exact_step else 1.0,
            curvature_product=partial(self._product, rows, couplings) if couplings else None,
        )

    def moments(self, q: Gaussian, rows: Rows) -> list[Array]:
        """The mean and the variance of each row's outputs."""
        weights = namespace(q.mean).reshape(q.mean, (self.loss.n_outputs, -1))
        layout = layout_of(q.root, self.loss.n_outputs)

        def block(some: slice) -> tuple[Array, Array]:
            batch = rows.batch(some)
            scaled = self.design.rows(batch.X)
            return batch.shifted(scaled @ weights.T), layout.variance(scaled)

        return map_blocks(block, rows.blocks(*self._block_size(layout)), rows.place)

    def gram(self, q: Gaussian, rows: Rows, row_curvature: Array) -> Array:
        """The weighted sum of the rows' curvatures, shaped like q's precision."""
        layout = layout_of(q.root, self.loss.n_outputs)

        def block(batch: Batch) -> tuple[Array]:
            curvature = _weighted(row_curvature[batch.rows, ...], batch)
            return (layout.curvature(self.design.rows(batch.X), curvature),)

        return layout.assemble(rows.sum(block, *self._block_size(layout))[0])

    def _block_size(self, layout: Layout, dtype: str = "float64") -> tuple[int, int, int | None]:
        """The arguments of `Rows.blocks`."""
        row_bytes, width = np.dtype(dtype).itemsize * layout.values_per_row, self.design.width
        if isinstance(layout, DiagonalLayout):
            return row_bytes, _MIN_BLOCK_ROWS, width
        n_sums = None if isinstance(layout, JointLayout) else width**2
        return row_bytes, min(_MIN_DENSE_BLOCK_ROWS, 4 * width), n_sums

    def _light_sum(self, function: Callable[[Batch], tuple[Array, ...]], rows: Rows) -> Array:
        """For work that is linear in a row's width."""
        width = self.design.width
        return rows.sum(function, 4 * width + 64 * self.loss.n_outputs, _MIN_BLOCK_ROWS, width)

    def _is_partial(self, layout: Layout) -> bool:
        """Whether the layout leaves out part of the curvature."""
        if isinstance(layout, JointLayout):
            return False
        return isinstance(layout, DiagonalLayout) or self.loss.n_outputs > 1

    def _dtype(self, q: Gaussian) -> str:
        if not (self.allow_float32 and self.design.fits_float32):
            return "float64"
        xp = namespace(q.mean)
        inflation = q.precision_diagonal * xp.maximum(q.variance, 1e-4 * q.mean**2)
        return "float32" if float(xp.max(inflation)) < FLOAT32_INFLATION else "float64"

    def _shortcut_terms(self, y: Array, outputs: Array) -> RowTerms:
        if not self.row_variance:
            return self.loss.derivatives(y, outputs)
        variance = namespace(outputs).full_like(outputs, self.row_variance)
        return self.loss.expectation(y, outputs, variance)

    def _gradient(self, weights: Array, batch: Batch) -> tuple[Array, Array]:
        terms = self._shortcut_terms(batch.y, batch.shifted(self.design.outputs(batch.X, weights)))
        gradient = self.design.gradient(batch.X, _weighted(terms.gradient, batch))
        return batch.weight @ terms.loss, gradient

    def _sums(
        self,
        weights: Array,
        layout: Layout,
        dtype: str,
        couplings: list[tuple[slice, Array]] | None,
        batch: Batch,
    ) -> _Sums:
        xp = namespace(weights)
        rows = self.design.rows(batch.X, dtype)
        outputs = batch.shifted(as_float(rows @ weights.T))
        if self.row_variance is None:
            variance = layout.variance(rows)
            terms = self.loss.expectation(batch.y, outputs, variance)
        else:
            terms = self._shortcut_terms(batch.y, outputs)
            variance = xp.zeros_like(terms.curvature)
        if couplings is not None:
            coupling = terms.curvature if terms.coupling is None else terms.coupling
            couplings.append((batch.rows, _weighted(coupling, batch)))
        curvature = _weighted(terms.curvature, batch)
        return _Sums(
            loss=batch.weight @ terms.loss,
            spread_loss=0.5 * xp.sum(curvature * variance),
            gradient=as_float(as_float(_weighted(terms.gradient, batch), dtype).T @ rows),
            curvature=as_float(layout.curvature(rows, as_float(curvature, dtype))),
            largest_variance=xp.max(xp.where(curvature != 0, variance, 0.0)),
        )

    def _product(self, rows: Rows, couplings: list[tuple[slice, Array]], vector: Array) -> Array:
        xp = namespace(vector)
        direction = xp.reshape(vector, (self.loss.n_outputs, -1))
        if len(couplings) > 1:  # Threads finish in any order. Join their blocks once.
            ordered = sorted(couplings, key=lambda block: block[0].start)
            couplings[:] = [(slice(0, rows.n_rows), xp.concat([block for _, block in ordered]))]
        coupling = couplings[0][1]

        def product(batch: Batch) -> tuple[Array]:
            outputs = self.design.outputs(batch.X, direction)
            change = self.loss.product(coupling[batch.rows, ...], outputs)
            return (self.design.gradient(batch.X, change),)

        return xp.reshape(self._light_sum(product, rows)[0], (-1,))


def _weighted(values: Array, batch: Batch) -> Array:
    return values * batch.weight[(slice(None),) + (None,) * (values.ndim - 1)]


def _rounding(loss: float, rows: Rows, q: Gaussian, dtype: str) -> float:
    """Rows round independently. The variance's part, about 1/2 a weight, rounds as one."""
    independent = rows.total_weight / math.sqrt(rows.n_rows)
    return 1e-14 * abs(loss) + 30 * float(np.finfo(dtype).eps) * (independent + q.mean.shape[0])
