"""Predictive distributions, one for each row. `predict_dist` returns these."""

from sklearn_blr.predictive.classes import ClassDistribution
from sklearn_blr.predictive.regression import RegressionDistribution

__all__ = ["ClassDistribution", "RegressionDistribution"]
