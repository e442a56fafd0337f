"""The exact covariance of a model with one large factor, by eliminating that factor's levels.

No row has two levels of a factor, so their block of the precision is diagonal. The other weights
are the *core*. Its precision, with the levels integrated out, is a Schur complement. Given the
core, the levels are independent.

Centring the levels' columns would fill their block. So the work is done for uncentred levels, and
for the intercept that goes with them. That intercept gets the weak prior of the centred one.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.linalg import times_upper
from sklearn_blr.backend.sparse import gram_columns, times_rows
from sklearn_blr.data import Batch, BlockHint
from sklearn_blr.data.factors import absent_values
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.covariance import DenseMatrix, DiagonalMatrix, LowRankCovariance
from sklearn_blr.inference.large.rows import EvaluatedRows, row_curvatures
from sklearn_blr.inference.large.structure import Inverse, Inverter


@dataclass(frozen=True)
class Schur:
    """The `LargeStructure` that eliminates the columns `levels`."""

    scaling: Scaling
    levels: Array

    @cached_property
    def core(self) -> Array:
        return np.setdiff1d(np.arange(self.scaling.design.width), self.levels)

    @cached_property
    def offsets(self) -> Array:
        """The value of each level's centred column in the rows that lack the level."""
        design, absent = self.scaling.design, absent_values(self.scaling.columns)
        return ((absent - design.center) / design.scale)[self.levels]

    def _sums(self, rows: EvaluatedRows) -> tuple[Array, Array, Array]:
        """Return the curvature of the uncentred levels, of those with the core, and of the core.

        The shapes are (K, levels), (K, levels, core) and (K, core, core).
        """
        design, core = rows.design, self.core

        def block(batch: Batch) -> tuple[Array, ...]:
            scaled, curvatures = design.rows(batch.X), row_curvatures(batch)
            outputs = namespace(curvatures).unstack(curvatures, axis=1)
            grams = (gram_columns(scaled, each, core) for each in outputs)
            return times_rows(curvatures.T, scaled), *grams

        # A block has as many dense rows as its sums have columns, so that adding them costs little.
        hint = BlockHint(8 * design.width, 2 * core.size, design.width * core.size // 8)
        totals, *by_output = rows.rows.sum(block, hint)
        own, cross = totals[:, self.levels], np.stack([gram[self.levels] for gram in by_output])
        if self.scaling.intercept:
            own -= self.offsets * totals[:, -1:]
            cross -= self.offsets[:, None] * totals[:, None, core]
        # An uncentred level is 0 or else 1 or -1, so its sum of squares is the size of its sum.
        return np.abs(own), cross, np.stack([gram[core] for gram in by_output])

    def inverter(self, rows: EvaluatedRows) -> Inverter:
        own, cross, within = self._sums(rows)
        levels, core = self.levels, self.core
        shape = (rows.n_outputs, self.scaling.design.width)
        # The centred intercept is the uncentred one less ``offsets @ levels``.
        left, dual = np.zeros((2, *shape, 1))
        left[:, -1], dual[:, levels, 0] = self.scaling.intercept, self.offsets

        def invert(prior: Array, scale: Array, is_final: bool) -> Inverse:
            given_core = DiagonalMatrix(scale * own + prior[levels]).factorize().stds[..., None]
            loadings = cross * (scale[..., None] * given_core)
            precision = scale[..., None] * within + np.diag(prior[core])
            marginal = DenseMatrix(precision - loadings.mT @ loadings).factorize()
            inflation = np.max(marginal.diagonal() * np.linalg.diagonal(precision).ravel())
            loadings *= -given_core
            root, stds = np.empty((*shape, core.size)), np.zeros(shape)
            root[:, core], root[:, levels] = marginal.root, times_upper(loadings, marginal.root)
            root[:, -1] -= self.scaling.intercept * (dual.mT @ root)[:, 0]
            stds[:, levels] = given_core[..., 0]
            covariance = LowRankCovariance(stds, root, dual, left)
            log_det = -marginal.log_det() - 2 * float(np.log(given_core).sum())
            return Inverse(covariance, covariance.diagonal().reshape(shape), log_det, inflation)

        return invert
