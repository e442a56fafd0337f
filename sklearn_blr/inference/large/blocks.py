"""A dense covariance for each output."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace, to_host
from sklearn_blr.backend.linalg import weighted_gram
from sklearn_blr.data import Batch, BlockHint
from sklearn_blr.families.covariance import DenseCovariance, DenseMatrix
from sklearn_blr.families.covariance.dense import FLOAT32_INFLATION
from sklearn_blr.inference.large.rows import EvaluatedRows, row_curvatures
from sklearn_blr.inference.large.structure import Inverse, Inverter, densified_on
from sklearn_blr.priors.features import FeaturePrior

# A block of rows has this many for each column, so that its products outweigh adding its sums.
_ROWS_PER_COLUMN = 4


def curvature_blocks(rows: EvaluatedRows, dtype: str = "float64") -> DenseMatrix:
    """Return each output's own curvature, from one pass, on the device of the rows."""
    design = rows.design

    def block(batch: Batch) -> tuple[Array, ...]:
        scaled = design.rows(batch.X, dtype)
        curvatures = as_float(row_curvatures(batch), dtype)
        return tuple(
            weighted_gram(scaled, each)
            for each in namespace(curvatures).unstack(curvatures, axis=1)
        )

    width = design.width
    n_sums = width**2 if rows.device.is_host else None
    blocks = rows.sum_on_device(block, BlockHint(16 * width, _ROWS_PER_COLUMN * width, n_sums))
    curvature = as_float(rows.device.xp.stack(blocks))
    if rows.past is not None:
        curvature += rows.device.move(rows.past.curvature.entries)
    return DenseMatrix(curvature)


@dataclass
class Blocks:
    """The `LargeStructure` of dense blocks. It works in float32 while they are well conditioned."""

    allows_float32: bool
    dtype: str = "float64"

    def inverter(self, rows: EvaluatedRows) -> Inverter:
        curvature, device = curvature_blocks(rows, self.dtype).entries, rows.device
        diagonal = to_host(device.xp.linalg.diagonal(curvature))

        def invert(features: FeaturePrior, scale: Array, is_final: bool) -> Inverse:
            priors, roots = features.matrices_by_output(), device.xp.empty_like(curvature)
            for output, (factor,) in enumerate(scale.tolist()):  # One at a time needs less memory.
                prior = densified_on(device, priors[output % len(priors)])
                own = (slice(output, output + 1), ...)
                roots[own] = DenseMatrix(factor * curvature[own] + prior).factorize().root
            covariance = DenseCovariance(roots, is_upper=True)
            variances = to_host(covariance.diagonal()).reshape(diagonal.shape)
            inflation = np.max(
                variances * (scale * diagonal + [each.diagonal() for each in priors])
            )
            is_safe = self.allows_float32 and inflation < FLOAT32_INFLATION
            self.dtype = "float32" if is_safe else "float64"
            return Inverse(
                covariance, variances, -covariance.log_det(), inflation, dtype=self.dtype
            )

        return invert
