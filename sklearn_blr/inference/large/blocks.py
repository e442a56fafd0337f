"""A dense covariance for each output."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.backend.linalg import weighted_gram
from sklearn_blr.data import Batch, BlockHint
from sklearn_blr.families.covariance import DenseCovariance, DenseMatrix
from sklearn_blr.families.covariance.dense import FLOAT32_INFLATION
from sklearn_blr.inference.large.rows import EvaluatedRows, row_curvatures
from sklearn_blr.inference.large.structure import Inverse, Inverter
from sklearn_blr.priors.features import FeaturePrior

# A block of rows has this many for each column, so that its products outweigh adding its sums.
_ROWS_PER_COLUMN = 4


def curvature_blocks(rows: EvaluatedRows, dtype: str = "float64") -> DenseMatrix:
    """Return each output's own curvature, from one pass."""
    design = rows.design

    def block(batch: Batch) -> tuple[Array, ...]:
        scaled = design.rows(batch.X, dtype)
        curvatures = as_float(row_curvatures(batch), dtype)
        return tuple(
            weighted_gram(scaled, each)
            for each in namespace(curvatures).unstack(curvatures, axis=1)
        )

    width = design.width
    n_sums = width**2 if rows.source.device.is_host else None
    blocks = rows.rows.sum(block, BlockHint(16 * width, _ROWS_PER_COLUMN * width, n_sums))
    curvature = np.stack(blocks, dtype=float)
    if rows.past is not None:
        curvature += rows.past.curvature.entries
    return DenseMatrix(curvature)


@dataclass
class Blocks:
    """The `LargeStructure` of dense blocks. It works in float32 while they are well conditioned."""

    allows_float32: bool
    dtype: str = "float64"

    def inverter(self, rows: EvaluatedRows) -> Inverter:
        curvature = curvature_blocks(rows, self.dtype).entries

        def invert(features: FeaturePrior, scale: Array, is_final: bool) -> Inverse:
            priors = features.matrices_by_output()
            roots = np.empty_like(curvature)
            for output, block in enumerate(curvature):  # One at a time needs less memory.
                roots[output] = (
                    DenseMatrix(
                        scale[output] * block[None] + priors[output % len(priors)].toarray()
                    )
                    .factorize_on(rows.source.device)
                    .root
                )
            covariance = DenseCovariance(roots, is_upper=True)
            variances = covariance.diagonal().reshape(len(roots), -1)
            inflation = np.max(
                variances
                * (scale * np.linalg.diagonal(curvature) + [each.diagonal() for each in priors])
            )
            is_safe = self.allows_float32 and inflation < FLOAT32_INFLATION
            self.dtype = "float32" if is_safe else "float64"
            return Inverse(
                covariance, variances, -covariance.log_det(), inflation, dtype=self.dtype
            )

        return invert
