"""Counts and positive amounts, whose expected value is exp(output)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.backend.special import betaln, gammaln
from sklearn_blr.likelihoods.base import (
    Likelihood,
    RowLoss,
    RowTerms,
    by_nodes,
    one_output,
)
from sklearn_blr.likelihoods.learning import LearningLoss, Range, half_cauchy_variance
from sklearn_blr.likelihoods.logistic import softplus_terms
from sklearn_blr.sources import Batch, Source, Work

_STIRLING_SHAPE = 1e4  # From here the exact normaliser cancels, and the series is exact.


class Poisson(Likelihood):
    """Counts whose variance equals their mean."""

    link = "log"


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


class Gamma(Likelihood):
    """Positive amounts whose variance is ``mean**2 / shape``.

    Parameters
    ----------
    shape : float, default=None
        `None` learns it.
    """

    link = "log"

    def __init__(self, shape: float | None = None) -> None:
        self.shape = shape


def log_rate(rows: Source) -> float:
    """The constant output that matches y's total, or half a count if that is zero."""

    def sums(batch: Batch) -> tuple[Array, Array]:
        xp, weight, offset = namespace(batch.y), batch.weight, batch.offset
        return weight @ batch.y, xp.sum(weight) if offset is None else weight @ xp.exp(offset)

    total, exposure = rows.sum(sums, Work(32, n_sums=2))
    return math.log(total if total > 0 else 0.5) - math.log(float(exposure))


class PoissonLoss(RowLoss):
    is_density = True
    curvature_slopes = ((1.0,),)

    def _terms(self, y: Array, mean: Array, variance: Array | float) -> RowTerms:
        rate = namespace(mean).exp(mean + variance / 2)
        return one_output(rate - y * mean + gammaln(y + 1), rate - y, rate)

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        return self._terms(y, outputs[:, 0], 0.0)

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return self._terms(y, mean[:, 0], as_float(variance[:, 0]))

    def first_output(self, rows: Source) -> float:
        return log_rate(rows)


@dataclass(frozen=True)
class NegativeBinomialLoss(LearningLoss):
    """A logistic loss with y successes and 1 / dispersion failures."""

    dispersion: float = 1.0
    slack: ClassVar[float] = 1e-4

    @property
    def ranges(self) -> dict[str, Range]:
        return {"dispersion": Range(1e-12, 1e4, 1.0, half_cauchy_variance)}

    def _terms(self, y: Array, f: Array) -> tuple[Array, Array, Array]:
        """Without the normaliser."""
        logit, total = f + math.log(self.dispersion), y + 1 / self.dispersion
        softplus, sigmoid, slope = softplus_terms(logit)
        return total * softplus - y * logit, total * sigmoid - y, total * slope

    def _normalized(self, y: Array, terms: RowTerms) -> RowTerms:
        failures = like(1 / self.dispersion, y)
        normalizer = namespace(y).log(y + failures) + betaln(failures, y + 1)
        return terms._replace(loss=terms.loss + normalizer)

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        return self._normalized(y, one_output(*self._terms(y, outputs[:, 0])))

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return self._normalized(y, by_nodes(lambda f: self._terms(y, f), mean, variance, 1.0))

    def first_output(self, rows: Source) -> float:
        return log_rate(rows)


@dataclass(frozen=True)
class GammaLoss(LearningLoss):
    shape: float = 1.0
    curvature_slopes: ClassVar = ((-1.0,),)

    @property
    def ranges(self) -> dict[str, Range]:
        return {"shape": Range(1e-3, max(self.least_noise, 1e-5) ** -2, -1.0, half_cauchy_variance)}

    def _terms(self, y: Array, mean: Array, variance: Array | float) -> RowTerms:
        xp, shape = namespace(mean), self.shape
        normalizer = shape - shape * math.log(shape) + math.lgamma(shape)
        if shape > _STIRLING_SHAPE:
            normalizer = math.log(2 * math.pi / shape) / 2 + 1 / (12 * shape)
        log_y = xp.log(y)
        excess = xp.expm1(log_y - mean + variance / 2)
        loss = shape * (excess - (log_y - mean)) + log_y + normalizer
        return one_output(loss, -shape * excess, shape * xp.exp(log_y - mean + variance / 2))

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        return self._terms(y, outputs[:, 0], 0.0)

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        return self._terms(y, mean[:, 0], as_float(variance[:, 0]))

    def first_output(self, rows: Source) -> float:
        return log_rate(rows)
