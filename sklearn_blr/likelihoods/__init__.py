"""Likelihoods: how an observation depends on the model's output."""

from sklearn_blr.likelihoods.gaussian import Gaussian
from sklearn_blr.likelihoods.logistic import Logistic

__all__ = ["Gaussian", "Logistic"]

# Pickles record this path, which outlives any move of a file.
for _name in __all__:
    globals()[_name].__module__ = __name__
