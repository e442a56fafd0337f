"""Likelihoods: how an observation depends on the model's output.

Importing a likelihood here registers it under its name, and makes it public.
"""

from sklearn_blr.likelihoods import registry
from sklearn_blr.likelihoods.base import Likelihood as Likelihood

# Messages list the names in this order.
# isort: off
from sklearn_blr.likelihoods.gaussian import Gaussian as Gaussian
from sklearn_blr.likelihoods.student_t import StudentT as StudentT
from sklearn_blr.likelihoods.quantile import Quantile as Quantile
from sklearn_blr.likelihoods.heteroscedastic import Heteroscedastic as Heteroscedastic
from sklearn_blr.likelihoods.poisson import Poisson as Poisson
from sklearn_blr.likelihoods.negative_binomial import NegativeBinomial as NegativeBinomial
from sklearn_blr.likelihoods.gamma import Gamma as Gamma
from sklearn_blr.likelihoods.logistic import Logistic as Logistic
from sklearn_blr.likelihoods.probit import Probit as Probit
from sklearn_blr.likelihoods.hinge import Hinge as Hinge

__all__ = registry.register_all(globals())
