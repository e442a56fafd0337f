"""The exact covariance of a model with one large factor, by eliminating that factor's levels.

No row has two levels of a factor, so their part of the precision is diagonal or, with random
slopes, has a small block for each level. The other weights are the *core*. Its precision, with the
levels integrated out, is a Schur complement. Given the core, the levels are independent.

Centring the levels' columns would fill their block. So the work is done for uncentred levels, and
for the intercept that goes with them. That intercept gets the weak prior of the centred one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array, namespace, to_host
from sklearn_blr.backend.indexing import interleaved, take
from sklearn_blr.backend.sparse import gram_columns, times_rows
from sklearn_blr.data import Batch, BlockHint
from sklearn_blr.data.factors import absent_values
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.covariance import DenseMatrix, DiagonalMatrix, LowRankCovariance
from sklearn_blr.families.covariance.low_rank import LevelCorrelations
from sklearn_blr.inference.large.cross import cross_block
from sklearn_blr.inference.large.rows import EvaluatedRows, row_curvatures
from sklearn_blr.inference.large.structure import Inverse, Inverter, densified_on
from sklearn_blr.priors.features import FeaturePrior


@dataclass(frozen=True)
class Schur:
    """The `LargeStructure` that eliminates the columns `levels`, of shape (levels, k)."""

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

    @cached_property
    def _core_offsets(self) -> Array | None:
        """The usual value of each mostly-zero column of the core, and 0 for the others.

        It is None without an intercept, because no column is then centred.
        """
        if not self.scaling.intercept:
            return None
        design, is_rare = self.scaling.design, self.scaling.columns.nonzero < 0.5
        return np.append(is_rare * -design.center / design.scale, 0.0)[self.core]

    @cached_property
    def _layout(self) -> LevelCorrelations:
        """The levels' columns and units, without any correlations yet."""
        scales = self.scaling.design.scale[self.levels]
        return LevelCorrelations(self.levels, np.zeros(0), self.offsets, scales)

    def _sums(self, rows: EvaluatedRows) -> tuple[Array, Array, Array]:
        """Return the curvature of the uncentred levels, of those with the core, and of the core.

        The shapes are (K, levels, k, k), (K, levels, k, core) and (K, core, core). The first is on
        the host, and the others are on the device of the rows.
        """
        design, core, layout = rows.design, self.core, self._layout
        size, n_outputs = self.levels.shape[1], rows.n_outputs
        # A design row times these gives the raw values that the row has in its level's columns.
        readers = [layout.raw_sums(layout.scales.T[[a]], a, design.width) for a in range(size)]
        reader = rows.device.move(np.concatenate(readers).T)

        def block(batch: Batch) -> tuple[Array, ...]:
            scaled, curvatures = design.rows(batch.X), row_curvatures(batch)
            xp = namespace(curvatures)
            grams = (gram_columns(scaled, each, core) for each in xp.unstack(curvatures, axis=1))
            factors = xp.concat([xp.ones_like(curvatures[:, :1]), scaled @ reader], axis=1)
            weighted = xp.reshape(
                curvatures[:, :, None] * factors[:, None, :], (factors.shape[0], -1)
            )
            return times_rows(weighted.T, scaled), *grams

        # A block has as many dense rows as its sums have columns, so that adding them costs little.
        hint = BlockHint(8 * design.width, 2 * core.size, design.width * core.size // 8)
        totals, *by_output = rows.sum_on_device(block, hint)
        xp, move = rows.device.xp, rows.device.move
        totals = to_host(totals).reshape(n_outputs, 1 + size, -1)
        own = np.moveaxis(totals[:, 1:, self.levels], 1, 3)
        cross, within = (
            xp.stack([take(gram, columns, axis=0) for gram in by_output])
            for columns in (self.levels, core)
        )
        if self.scaling.intercept:
            own = own - self.offsets[..., None] * totals[:, None, None, 1:, -1]
            cross -= move(self.offsets[..., None]) * move(totals[:, 0, core][:, None, None, :])
        own = own / layout.scales[:, None, :]
        return (own + own.mT) / 2, cross, within

    def inverter(self, rows: EvaluatedRows) -> Inverter:
        own, dense, within = self._sums(rows)
        levels, core, device = self.levels, self.core, rows.device
        cross = cross_block(dense, self._core_offsets)
        shape = (rows.n_outputs, self.scaling.design.width)
        # The centred intercept is the uncentred one less ``offsets @ levels``.
        left, dual = np.zeros((2, *shape, 1))
        left[:, -1], dual[:, levels, 0] = self.scaling.intercept, self.offsets
        left, dual, xp = device.move(left), device.move(dual), device.xp
        pairs = np.broadcast_arrays(levels[:, :, None], levels[:, None, :])

        def invert(features: FeaturePrior, scale: Array, is_final: bool) -> Inverse:
            priors = features.matrices_by_output()
            of_levels = np.reshape(
                [each[pairs[0].ravel(), pairs[1].ravel()] for each in priors], (-1, *pairs[0].shape)
            )
            given_core = _roots(scale[..., None, None] * own + of_levels)
            loadings = cross.times(scale[..., None, None] * given_core.mT)
            of_core = xp.stack([densified_on(device, each[core][:, core]) for each in priors])
            precision = DenseMatrix(device.move(scale[..., None]) * within + of_core)
            marginal = (precision - DenseMatrix(loadings.gram())).factorize()
            inflation = float(xp.max(marginal.diagonal() * precision.diagonal()))
            parts = [marginal.root, loadings.times(-given_core).times_upper(marginal.root)]
            root = interleaved(parts, [core, levels.ravel()], axis=1)
            if self.scaling.intercept:
                root[:, -1:, :] -= dual.mT @ root
            stds = np.zeros(shape)
            stds[:, levels] = np.linalg.norm(given_core, axis=3)
            covariance = LowRankCovariance(device.move(stds), root, dual, left)
            if levels.shape[1] > 1:
                rows = given_core / stds[:, levels, None]
                covariance = replace(
                    covariance, levels=replace(self._layout, matrices=rows @ rows.mT)
                )
            log_det = -marginal.log_det() - 2 * float(np.log(np.linalg.diagonal(given_core)).sum())
            variances = to_host(covariance.diagonal()).reshape(shape)
            return Inverse(covariance, variances, log_det, inflation)

        return invert


def _roots(precisions: Array) -> Array:
    """Return a triangular square root of the inverse of each small matrix, (..., k, k)."""
    size = precisions.shape[-1]
    if size == 1:  # LAPACK's overhead for each matrix would be most of the work.
        return DiagonalMatrix(precisions).factorize().stds
    return (
        DenseMatrix(precisions.reshape(-1, size, size)).factorize().root.reshape(precisions.shape)
    )
