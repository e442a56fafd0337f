"""Approximate posteriors q over the weights.

A family converts to and from natural parameters, and refuses invalid ones. It never sees a learning
rate.
"""

from sklearn_blr.families.base import Family, InvalidCandidate
from sklearn_blr.families.gaussian import Gaussian, MeanOnlyGaussian

__all__ = ["Family", "Gaussian", "InvalidCandidate", "MeanOnlyGaussian"]
