"""The block of the precision that joins a factor's levels to the core, dense or sparse.

With crossed factors, each level meets few of the core's columns. Centring those columns fills the
block, but only by adding multiples of the intercept's column, which is the last. The sparse form
keeps those multiples apart.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array, device_of, is_device_array, namespace
from sklearn_blr.backend.linalg import times_upper

# On the host, sparse products are faster if the core is this wide, and at most this share of the
# block is used.
_LEAST_SPARSE_WIDTH, _MOST_SPARSE_SHARE = 128, 0.05
# An entry is rounding if, without its centring, it is less than this share of that centring.
_ROUNDING = 1e-11


@dataclass(frozen=True)
class DenseCross:
    values: Array  # (K, levels, k, core)

    def times(self, matrices: Array) -> Self:
        """Multiply each level's k rows by its own matrix, of `matrices` (K, levels, k, k)."""
        is_scalar, matrices = matrices.shape[-1] == 1, device_of(self.values).move(matrices)
        return type(self)(matrices * self.values if is_scalar else matrices @ self.values)

    @property
    def _stacked(self) -> Array:
        n_outputs, *_, width = self.values.shape
        return namespace(self.values).reshape(self.values, (n_outputs, -1, width))

    def gram(self) -> Array:
        """Return each output's block's transpose times that block, (K, core, core)."""
        return self._stacked.mT @ self._stacked

    def times_upper(self, roots: Array) -> Array:
        """Return each output's block times its upper triangular root, (K, levels * k, core)."""
        return times_upper(self._stacked, roots)


@dataclass(frozen=True)
class SparseCross:
    """Like `DenseCross`, where each output has the block ``part + part[:, -1:] * offsets``."""

    parts: list[Array]  # (levels * k, core) for each output
    offsets: Array  # (core,)

    def times(self, matrices: Array) -> Self:
        steps = np.arange(matrices.shape[1] + 1)
        blocks = (sparse.bsr_array((each, steps[:-1], steps)).tocsr() for each in matrices)
        return type(self)([a @ b for a, b in zip(blocks, self.parts, strict=True)], self.offsets)

    def gram(self) -> Array:
        grams = np.stack([(part.T @ part).toarray() for part in self.parts])
        grams += grams[:, :, -1:] * self.offsets
        grams += self.offsets[:, None] * grams[:, -1:, :]
        return grams

    def times_upper(self, roots: Array) -> Array:
        roots = roots.copy()
        roots[:, -1] += self.offsets @ roots
        return np.stack([part @ root for part, root in zip(self.parts, roots, strict=True)])


def cross_block(values: Array, offsets: Array | None) -> DenseCross | SparseCross:
    """Return the faster form of `values` (K, levels, k, core), given its columns' `offsets`."""
    width = values.shape[-1]
    if offsets is None or width < _LEAST_SPARSE_WIDTH or is_device_array(values):
        return DenseCross(values)
    parts = []
    for block in values.reshape(len(values), -1, width):
        centring = block[:, -1:] * offsets
        rest = block - centring
        rest[np.abs(rest) <= _ROUNDING * np.abs(centring, out=centring)] = 0.0
        if np.count_nonzero(rest) > _MOST_SPARSE_SHARE * rest.size:
            return DenseCross(values)
        parts.append(sparse.csr_array(rest))
    return SparseCross(parts, offsets)
