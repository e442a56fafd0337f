"""What the two ways of running the rule share: how they start it, and what they hand back."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from sklearn_blr.backend import Array
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.fitting.fitted import DataSite, Fitted
from sklearn_blr.fitting.problem import Problem
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.loop import Result
from sklearn_blr.objective import Objective, Strengths

_FLOAT64_DIGITS = 16
_FEWEST_DIGITS = 2


@dataclass(frozen=True)
class Task:
    """A problem, how to solve it, and any `previous` fit to start from."""

    problem: Problem
    settings: Settings
    covariance_type: str
    previous: Fitted | None
    report: Callable[[float, float], None]

    @property
    def first_strengths(self) -> Strengths:
        prior, noise = 1.0, self.problem.noise.initial
        if self.previous is not None and self.problem.learns_prior:
            prior = self.previous.prior_strength
        if self.previous is not None and self.problem.noise.hyperprior:
            noise = self.previous.noise_precision
        return Strengths(prior, noise)

    @property
    def cold_strengths(self) -> Strengths | None:
        """A mean of zero says nothing about learnt strengths, so its first step is given them."""
        return self.first_strengths if self.problem.learns else None


@dataclass(frozen=True)
class Solution:
    """A result in the scaled coordinates of the design, whichever the rule ran in."""

    objective: Objective
    result: Result
    mean: Array
    root: Array
    data_site: DataSite
    free_energy: float
    digits: float  # about how many survive rounding


def surviving_digits(amplification: float) -> float:
    """Raises `InvalidCandidate` if rounding errors, so amplified, leave next to nothing."""
    if not amplification < 10 ** (_FLOAT64_DIGITS - _FEWEST_DIGITS):
        raise InvalidCandidate("The precision is singular to within rounding.")
    return _FLOAT64_DIGITS - math.log10(max(amplification, 1.0))
