"""How a Gaussian's covariance is stored. No code outside this package reads a square root."""

from sklearn_blr.backend import Array
from sklearn_blr.families.covariance.base import (
    Covariance,
    RowForms,
    RowVariance,
    StoredCovariance,
    Structure,
    SymmetricMatrix,
)
from sklearn_blr.families.covariance.dense import Dense, DenseCovariance, DenseMatrix
from sklearn_blr.families.covariance.diagonal import Diagonal, DiagonalCovariance, DiagonalMatrix
from sklearn_blr.families.covariance.empirical import EmpiricalCovariance
from sklearn_blr.families.covariance.gram import Gram, GramCurvature
from sklearn_blr.families.covariance.low_rank import LowRankCovariance
from sklearn_blr.families.covariance.row_space import RowSpace, RowSpaceCovariance

__all__ = [
    "Covariance",
    "Dense",
    "DenseCovariance",
    "DenseMatrix",
    "Diagonal",
    "DiagonalCovariance",
    "DiagonalMatrix",
    "EmpiricalCovariance",
    "Gram",
    "GramCurvature",
    "LowRankCovariance",
    "RowForms",
    "RowSpace",
    "RowSpaceCovariance",
    "RowVariance",
    "StoredCovariance",
    "Structure",
    "SymmetricMatrix",
    "as_symmetric_matrix",
]


def as_symmetric_matrix(array: Array) -> SymmetricMatrix:
    """Wrap a user's array, which is a diagonal of shape (d,) or a whole matrix of shape (d, d)."""
    return DiagonalMatrix(array) if array.ndim == 1 else DenseMatrix(array[None, ...])
