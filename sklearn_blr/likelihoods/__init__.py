"""Likelihoods: how an observation depends on the model's output.

Importing a likelihood here registers it under its name, and makes it public.
"""

from sklearn_blr.likelihoods import registry
from sklearn_blr.likelihoods.public import Likelihood as Likelihood

# Messages list the names in this order.
# isort: off
from sklearn_blr.likelihoods.gaussian import Gaussian as Gaussian
from sklearn_blr.likelihoods.student_t import StudentT as StudentT
from sklearn_blr.likelihoods.quantile import Quantile as Quantile
from sklearn_blr.likelihoods.heteroscedastic import Heteroscedastic as Heteroscedastic
from sklearn_blr.likelihoods.poisson import Poisson as Poisson
from sklearn_blr.likelihoods.negative_binomial import NegativeBinomial as NegativeBinomial
from sklearn_blr.likelihoods.gamma import Gamma as Gamma
from sklearn_blr.likelihoods.binomial import Binomial as Binomial
from sklearn_blr.likelihoods.tweedie import Tweedie as Tweedie
from sklearn_blr.likelihoods.beta import Beta as Beta
from sklearn_blr.likelihoods.log_normal import LogNormal as LogNormal
from sklearn_blr.likelihoods.weibull import Weibull as Weibull
from sklearn_blr.likelihoods.zero_inflated import ZeroInflated as ZeroInflated
from sklearn_blr.likelihoods.censored import Censored as Censored
from sklearn_blr.likelihoods.logistic import Logistic as Logistic
from sklearn_blr.likelihoods.probit import Probit as Probit
from sklearn_blr.likelihoods.hinge import Hinge as Hinge
from sklearn_blr.likelihoods.ordinal import Ordinal as Ordinal

__all__ = registry.register_all(globals())
