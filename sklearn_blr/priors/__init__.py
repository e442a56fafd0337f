"""Priors over the weights, and the hyperparameters that priors and likelihoods share."""

from sklearn_blr.priors.parameters import ARD, Gaussian, Horseshoe

__all__ = ["ARD", "Gaussian", "Horseshoe"]

# Pickles record this path, which outlives any move of a file.
for _name in __all__:
    globals()[_name].__module__ = __name__
