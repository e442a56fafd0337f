"""What the ways of running the rule share: how they start it, and what they hand back."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from sklearn_blr.backend import Array
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.families.covariance import Covariance, SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.loop import Report
from sklearn_blr.result import Fitted
from sklearn_blr.solvers.full_batch import Result
from sklearn_blr.solvers.objective import Objective, Strengths

_FLOAT64_DIGITS = 16
_FEWEST_DIGITS = 2


@dataclass(frozen=True)
class Task:
    """A problem, how to solve it, and any `previous` fit to start from."""

    problem: Problem
    settings: Settings
    previous: Fitted | None
    report: Report

    @property
    def first_strengths(self) -> Strengths:
        prior, noise = 1.0, self.problem.noise.value
        if self.previous is not None and self.problem.learns_prior:
            prior = self.previous.prior_strengths["layer_1"]
        if self.previous and self.problem.noise.is_learnt and self.previous.traits.conjugate:
            noise = self.previous.likelihood.noise.value
        return Strengths(prior, noise)

    @property
    def cold_strengths(self) -> Strengths | None:
        """A mean of zero says nothing about learnt strengths, so its first step is given them."""
        return self.first_strengths if self.problem.learns else None


class Outcome(NamedTuple):
    """A record, with what the user may have to be warned of."""

    fitted: Fitted
    change: float
    digits: float


@dataclass(frozen=True)
class Solution:
    """A result in the scaled coordinates of the design, whichever the rule ran in."""

    objective: Objective
    loss: ObservationModel
    result: Result
    mean: Array
    covariance: Covariance
    data_site: DataSite
    free_energy: float
    digits: float  # about how many survive rounding
    score_variance: SymmetricMatrix | None = None


def surviving_digits(amplification: float) -> float:
    """Raises `InvalidCandidate` if rounding errors, so amplified, leave next to nothing."""
    if not amplification < 10 ** (_FLOAT64_DIGITS - _FEWEST_DIGITS):
        raise InvalidCandidate("The precision is singular to within rounding.")
    return _FLOAT64_DIGITS - math.log10(max(amplification, 1.0))
