"""Likelihoods: how an observation depends on the model's output."""

from sklearn_blr.likelihoods.base import Likelihood
from sklearn_blr.likelihoods.gaussian import Gaussian, Heteroscedastic
from sklearn_blr.likelihoods.kinked import Hinge, Quantile
from sklearn_blr.likelihoods.log_link import Gamma, NegativeBinomial, Poisson
from sklearn_blr.likelihoods.logistic import Logistic
from sklearn_blr.likelihoods.probit import Probit
from sklearn_blr.likelihoods.student_t import StudentT

__all__ = [
    "Gamma",
    "Gaussian",
    "Heteroscedastic",
    "Hinge",
    "Likelihood",
    "Logistic",
    "NegativeBinomial",
    "Poisson",
    "Probit",
    "Quantile",
    "StudentT",
]

# Pickles record this path, which outlives any move of a file.
for _name in __all__:
    globals()[_name].__module__ = __name__
