"""What a record's likelihood says about y, given a row's outputs."""

from __future__ import annotations

from collections.abc import Callable

from sklearn_blr.fitting.fitted import Learnt
from sklearn_blr.predictive import observations as o

_OBSERVATIONS: dict[str, Callable[..., o.Observation]] = {
    "student_t": o.StudentTNoise,
    "heteroscedastic": o.VaryingNoise,
    "poisson": o.PoissonCounts,
    "negative_binomial": o.NegativeBinomialCounts,
    "gamma": o.GammaAmounts,
}
_LOSSES = {"quantile": "Quantile", "custom": "Your Likelihood"}


def observation_for(fitted: Learnt) -> o.Observation | None:
    """None for classes, and for Gaussian noise, whose own uncertainty the predictors carry."""
    if fitted.n_classes or fitted.likelihood == "gaussian":
        return None
    if fitted.likelihood in _LOSSES:
        return o.NoObservation(_LOSSES[fitted.likelihood], fitted.link)
    return _OBSERVATIONS[fitted.likelihood](**fitted.likelihood_parameters)
