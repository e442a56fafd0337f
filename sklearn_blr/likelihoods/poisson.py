"""Counts whose variance equals their mean. The expected loss has a closed form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.backend.fusion import fused
from sklearn_blr.backend.special import gammaln
from sklearn_blr.likelihoods.counts import CountModel
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.row_terms import RowTerms, one_output
from sklearn_blr.likelihoods.traits import Traits

_TRAITS = Traits(
    "poisson",
    "log",
    support="counts",
    includes_normalizer=True,
    overdispersion_advice="Use likelihood='negative_binomial'.",
)


@fused
def _poisson_terms(mean: Array, y: Array, variance: Array | float) -> tuple[Array, Array, Array]:
    rate = namespace(mean).exp(mean + variance / 2)
    return rate - y * mean + gammaln(y + 1), rate - y, rate


@dataclass(frozen=True)
class PoissonModel(CountModel):
    """y is Poisson with the mean exp(f)."""

    curvature_slopes: ClassVar = ((1.0,),)

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def _terms_at(self, y: Array, mean: Array, variance: Array | float) -> RowTerms:
        """Return the expected terms in closed form, for outputs with these moments, each (n,)."""
        return one_output(*_poisson_terms(mean, y, variance))

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        return self._terms_at(y, outputs[:, 0], 0.0)

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        return np.exp(outputs[0]) - y * outputs[0] + gammaln(y + 1)

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        return np.exp(outputs) - y

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return self._terms_at(y, mean[:, 0], as_float(variance[:, 0]))


class Poisson(Likelihood):
    """Counts whose variance equals their mean."""

    link = "log"
    _model = PoissonModel
