"""The number of successes in a known number of trials."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.likelihoods.elementwise import IntegratedModel
from sklearn_blr.likelihoods.integration import add_deviations
from sklearn_blr.likelihoods.links import logit_normal_moments
from sklearn_blr.likelihoods.logistic import expected_softplus_terms, softplus_terms
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.traits import Traits

_TRAITS = Traits(
    "binomial",
    "logit",
    support="counts",
    sizes="trials",
    includes_normalizer=True,
    overdispersion_advice="Add a Group with a level for each row, or fit the shares with 'beta'.",
)


@dataclass(frozen=True)
class BinomialModel(IntegratedModel):
    """y counts the successes in `size` trials, each of which has the probability sigmoid(f)."""

    slack: ClassVar[float] = 0.0

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def _kernel_from(
        self, y: Array, size: Array, f: Array, variance: Array | None
    ) -> tuple[Array, Array, Array]:
        # Counting the less likely outcome keeps the digits of a probability near 1.
        xp = namespace(f)
        is_likely, logit = f > 0, -xp.abs(f)
        count = xp.where(is_likely, size - y, y)
        terms = (
            softplus_terms(logit) if variance is None else expected_softplus_terms(logit, variance)
        )
        slope = size * terms[1] - count
        return size * terms[0] - count * logit, xp.where(is_likely, -slope, slope), size * terms[2]

    def kernel(self, y: Array, size: Array, f: Array) -> tuple[Array, Array, Array]:
        return self._kernel_from(y, size, f, None)

    def expected_kernel(
        self, y: Array, size: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        return self._kernel_from(y, size, mean, variance)

    def normalizer(self, y: Array, size: Array) -> Array:
        return sf.betaln(y + 1, size - y + 1) + namespace(y).log1p(size + 0 * y)

    def is_possible(self, y: Array, size: Array) -> Array:
        return (y >= 0) & (y <= size)

    def conditional_cdf(self, y: Array, size: Array, f: Array) -> Array:
        xp, is_inside = namespace(f), (y >= 0) & (y < size)
        failures, successes = xp.where(is_inside, size - y, 1.0), xp.where(is_inside, y + 1, 1.0)
        mass = sf.betainc(failures, successes, sf.expit(-f))
        return xp.where(is_inside, mass, xp.astype(y >= 0, f.dtype))

    def typical_output(self, y: Array, size: Array) -> tuple[Array, Array]:
        xp = namespace(y)
        successes, failures = xp.maximum(y + 1, 0.5), xp.maximum(size - y, 0.5)
        width = xp.sqrt(1 / successes + 1 / failures)
        # Outside the support the cdf is constant, which the cheapest rule integrates exactly.
        is_inside = (y >= 0) & (y < size)
        return xp.log(successes / failures), xp.where(is_inside, width, 1e150)

    @property
    def mean_factor(self) -> Array:
        return self.size

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        trials = np.round(self.size).astype(np.int64)
        return rng.binomial(trials, sf.expit(outputs[:, 0, :])).astype(np.float64)

    def noise_std(self, *moments: Array) -> Array:
        return (self.size * logit_normal_moments(*moments)[2]) ** 0.5

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(moments[0]), moments
        z, median = like(sf.normal_ppf(levels), sd), sf.expit(center)
        shares = sf.expit(center + sd * z)
        noise = xp.sqrt(self.size * shares * (1 - shares))
        quantiles = self.size * median + add_deviations(self.size * (shares - median), noise * z)
        # The Cornish-Fisher term keeps the tail of a rare outcome.
        quantiles = quantiles + (1 - 2 * shares) * xp.maximum(z**2 - 1, 0.0) / 6
        return xp.minimum(xp.maximum(quantiles, 0.0), self.size + 0 * sd)


class Binomial(Likelihood):
    """Numbers of successes. `exposure_col` names the column of trials; without it each row has one.

    The model's output is the logit of a trial's chance, and `predict` gives the expected successes.
    """

    link = "logit"
    _model = BinomialModel
