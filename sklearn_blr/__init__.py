"""scikit-learn estimators that say how sure they are, from the Bayesian learning rule."""

from sklearn_blr import likelihoods, metrics, plots, priors, solvers, terms
from sklearn_blr.checking import compare, diagnose
from sklearn_blr.effects import contrast, effect
from sklearn_blr.estimators.classifier import BLRClassifier
from sklearn_blr.estimators.experts import BLRExpertAggregator
from sklearn_blr.estimators.gaussian_mixture import BLRGaussianMixture
from sklearn_blr.estimators.hidden_markov import BLRHiddenMarkovModel
from sklearn_blr.estimators.kalman import BLRKalmanRegressor
from sklearn_blr.estimators.mixture_optimizer import BLRMixtureOptimizer
from sklearn_blr.estimators.regressor import BLRRegressor
from sklearn_blr.exports import to_arviz
from sklearn_blr.inspection import leave_one_out, predict_dist, summary
from sklearn_blr.persistence import load, save

__version__ = "0.1.0"

__all__ = [
    "BLRClassifier",
    "BLRExpertAggregator",
    "BLRGaussianMixture",
    "BLRHiddenMarkovModel",
    "BLRKalmanRegressor",
    "BLRMixtureOptimizer",
    "BLRRegressor",
    "compare",
    "contrast",
    "diagnose",
    "effect",
    "leave_one_out",
    "likelihoods",
    "load",
    "metrics",
    "plots",
    "predict_dist",
    "priors",
    "save",
    "solvers",
    "summary",
    "terms",
    "to_arviz",
]
