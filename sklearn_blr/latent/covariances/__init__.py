"""The covariance matrices of a mixture's components, with one class for each way to store them.

Only this package reads their Cholesky factors, or knows whether they are full or diagonal.
"""

from sklearn_blr.latent.covariances.base import Covariances, GaussianEvaluator, StudentTails
from sklearn_blr.latent.covariances.diagonal import DiagonalCovariances
from sklearn_blr.latent.covariances.full import FullCovariances
from sklearn_blr.latent.covariances.types import COVARIANCE_TYPES, CovarianceType

__all__ = [
    "COVARIANCE_TYPES",
    "CovarianceType",
    "Covariances",
    "DiagonalCovariances",
    "FullCovariances",
    "GaussianEvaluator",
    "StudentTails",
]
