"""Find identical rows, by a random projection of their features and target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from sklearn_blr.backend import Array, as_float, device_of, is_sparse, like, namespace, to_host
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.data.source import Batch, BlockHint, Source

_ROUNDING = 1e-12  # Projections of identical rows differ by less than this share of the largest.


def _projections(batch: Batch, scaling: Scaling) -> Array:
    """Return one number for each row. The direction is the same at every call."""
    design = scaling.design.to(device_of(batch.y))
    direction = np.random.default_rng(0).standard_normal((1, design.width))
    X = batch.X if is_sparse(batch.X) else as_float(batch.X)
    return design.outputs(X, like(direction, batch.y))[:, 0] + batch.y


@dataclass(frozen=True)
class Repeats:
    """Every row's projection, sorted and on the host, and the cumulative weight in that order."""

    scaling: Scaling
    projections: Array  # (n,)
    cumulative: Array  # (n + 1,)

    @classmethod
    def of(cls, rows: Source, scaling: Scaling) -> Self:
        """Make one pass."""

        def block(batch: Batch) -> Array:
            return namespace(batch.y).stack([_projections(batch, scaling), batch.weight], axis=1)

        hint = BlockHint(8 * scaling.design.width, n_sums=1)
        pairs = rows.reduce(block, lambda *parts: namespace(parts[0]).concat(parts), hint)
        projections, weights = pairs[np.argsort(pairs[:, 0])].T
        return cls(scaling, projections, np.cumulative_sum(weights, include_initial=True))

    def _total_weights(self, projections: Array) -> Array:
        rounding = _ROUNDING * np.abs(self.projections[[0, -1]]).max()
        ends = np.searchsorted(self.projections, [projections - rounding, projections + rounding])
        return self.cumulative[ends[1]] - self.cumulative[ends[0]]

    def total_weights(self, batch: Batch) -> Array:
        """Return for each row the weight of all rows that equal it, including itself."""
        return like(self._total_weights(to_host(_projections(batch, self.scaling))), batch.y)

    @property
    def share(self) -> float:
        """The share of the weight that lies beyond the first copy of each distinct row."""
        totals = np.maximum(self._total_weights(self.projections), 1.0)
        return float(np.diff(self.cumulative) @ (1 - 1 / totals) / self.cumulative[-1])
