"""A network's covariance with independent layers, each diagonal in a Kronecker-factored basis.

This is the form of eigenvalue-corrected K-FAC (George et al., 2018). It correlates all weights of a
layer, and stores only one square matrix over its units and one over its inputs.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from sklearn_blr.backend import Array


def between(left: Array | None, matrix: Array, right: Array | None) -> Array:
    """Return ``left @ matrix @ right.T``, where None stands for the identity."""
    matrix = matrix if left is None else left @ matrix
    return matrix if right is None else matrix @ right.T


def squares(basis: Array | None) -> Array | None:
    """Return the square of each entry of a basis, which carries variances out of that basis."""
    return None if basis is None else basis**2


@dataclass(frozen=True)
class KroneckerBlock:
    """One layer, whose weights deviate from their mean by ``unit_basis @ Z @ input_basis.T``.

    The entries of Z, of shape (units, inputs), are independent. Each basis has orthonormal columns,
    or is None for the identity.
    """

    unit_basis: Array | None
    input_basis: Array | None
    stds: Array  # of Z
    # A row's mean squared derivative of the outputs in Z. A stream continues from it.
    gram: Array

    def variances(self) -> Array:
        return between(squares(self.unit_basis), self.stds**2, squares(self.input_basis))

    def dense(self) -> Array:
        pairs = zip((self.unit_basis, self.input_basis), self.stds.shape, strict=True)
        root = np.kron(*(np.eye(size) if basis is None else basis for basis, size in pairs))
        root *= self.stds.ravel()
        return root @ root.T


@dataclass(frozen=True)
class KroneckerCovariance:
    """The covariance of all d weights of a network, on the host."""

    blocks: tuple[KroneckerBlock, ...]

    def diagonal(self) -> Array:
        return np.concatenate([block.variances().ravel() for block in self.blocks])

    def dense(self) -> Array:
        """Return the whole covariance matrix, of shape (d, d)."""
        return block_diag(*(block.dense() for block in self.blocks))

    def unwhiten_shifts(self, whitened: Array) -> Array:
        """Turn standard normal numbers ``(..., d)`` into deviations from the mean."""
        leading, shifts = whitened.shape[:-1], []
        bounds = np.cumsum([block.stds.size for block in self.blocks])[:-1]
        for block, part in zip(self.blocks, np.split(whitened, bounds, axis=-1), strict=True):
            scaled = part.reshape(*leading, *block.stds.shape) * block.stds
            shift = between(block.unit_basis, scaled, block.input_basis)
            shifts.append(shift.reshape(part.shape))
        return np.concatenate(shifts, axis=-1)
