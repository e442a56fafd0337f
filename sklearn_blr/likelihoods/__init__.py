"""Likelihoods: how an observation depends on the model's output."""

from sklearn_blr.likelihoods.gaussian import Gaussian
from sklearn_blr.likelihoods.logistic import Logistic

__all__ = ["Gaussian", "Logistic"]
