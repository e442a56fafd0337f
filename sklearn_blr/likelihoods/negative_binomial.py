"""Counts that vary more than Poisson counts do."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend.special import betaln
from sklearn_blr.likelihoods.base import QUADRATURE_SLACK
from sklearn_blr.likelihoods.counts import CountModel
from sklearn_blr.likelihoods.logistic import softplus_terms
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter
from sklearn_blr.priors.hyperpriors import HalfCauchy

_TRAITS = Traits("negative_binomial", "log", support="counts", includes_normalizer=True)
# The smallest learnt dispersion. Counts of any practical size are then Poisson.
_LEAST_DISPERSION = 1e-12
# The largest learnt dispersion. Nearly all counts are then zero.
_MOST_DISPERSION = 1e4


@dataclass(frozen=True)
class NegativeBinomialModel(CountModel):
    """y is negative binomial with the mean exp(f).

    Its loss is that of a logistic regression with y successes and ``1 / dispersion`` failures.
    """

    dispersion: float = 1.0
    slack: ClassVar[float] = QUADRATURE_SLACK

    @property
    def traits(self) -> Traits:
        return _TRAITS

    @property
    def overdispersion(self) -> float:
        return self.dispersion

    def declared(self) -> tuple[Hyperparameter, ...]:
        return (
            Hyperparameter(
                "dispersion",
                self.dispersion,
                HalfCauchy(),
                low=_LEAST_DISPERSION,
                high=_MOST_DISPERSION,
                noise_power=1.0,
            ),
        )

    def pointwise(self, y: Array, f: Array) -> tuple[Array, Array, Array]:
        """Return the terms without the normaliser, which would be recomputed at every node."""
        logit = f + math.log(self.dispersion)
        total = y + 1 / self.dispersion
        softplus, sigmoid, slope = softplus_terms(logit)
        return total * softplus - y * logit, total * sigmoid - y, total * slope

    def zero_loss(self, f: Array) -> tuple[Array, Array]:
        softplus, sigmoid, _ = softplus_terms(f + namespace(f).log(like(self.dispersion, f)))
        return softplus / self.dispersion, sigmoid / self.dispersion

    def _normalized(self, y: Array, terms: RowTerms) -> RowTerms:
        """Return the terms with the normaliser added to the loss."""
        failures = like(1 / self.dispersion, y)
        normalizer = namespace(y).log(y + failures) + betaln(failures, y + 1)
        return terms._replace(loss=terms.loss + normalizer)

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        return self._normalized(y, super().terms(y, outputs))

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        dispersion = np.reshape(values.get("dispersion", self.dispersion), (-1, 1))
        logits, failures = outputs[0] + np.log(dispersion), 1 / dispersion
        counts, positions = np.unique(y, return_inverse=True)  # Few counts are distinct.
        normalizers = np.log(counts + failures) + special.betaln(failures, counts + 1)
        softplus = np.maximum(logits, 0.0) + np.log1p(np.exp(-np.abs(logits)))
        return (y + failures) * softplus - y * logits + normalizers[:, positions]

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        failures = 1 / values.get("dispersion", self.dispersion)
        return (y + failures) / (1 + failures * np.exp(-outputs)) - y

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return self._normalized(y, super().expected_terms(y, mean, variance))


class NegativeBinomial(Likelihood):
    """Counts whose variance is ``mean + dispersion * mean**2``.

    Parameters
    ----------
    dispersion : float, default=None
        `None` learns it.
    """

    link = "log"

    def __init__(self, dispersion: float | None = None) -> None:
        self.dispersion = dispersion

    _model = NegativeBinomialModel
