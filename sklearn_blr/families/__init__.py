"""Candidate distributions q over the weights.

A family changes coordinates and refuses invalid values. It never sees a learning rate.
"""

from sklearn_blr.families.base import Family, InvalidCandidate
from sklearn_blr.families.gaussian import DenseGaussian, DiagonalGaussian, FixedGaussian, Gaussian

__all__ = [
    "DenseGaussian",
    "DiagonalGaussian",
    "Family",
    "FixedGaussian",
    "Gaussian",
    "InvalidCandidate",
]
