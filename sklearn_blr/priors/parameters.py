"""The public classes that name a prior and hold its parameters."""

from __future__ import annotations

from typing import Any

from sklearn.base import BaseEstimator


class Gaussian(BaseEstimator):
    """Independent zero-mean normal weights, with the estimator's `prior_precision`.

    Parameters
    ----------
    groups : sequence, callable or None, default=None
        One label for each feature, or a function from a feature's name to its label. Each group
        learns its own precision, and features labelled `None` are not shrunk.
    """

    groups: Any = None  # for objects pickled before there was this parameter

    def __init__(self, groups: Any = None) -> None:
        self.groups = groups


class ARD(BaseEstimator):
    """Automatic relevance determination: each feature, and each hidden unit, learns a precision."""


class Horseshoe(BaseEstimator):
    """A sparse prior, under which most weights are near zero and a few are large.

    A weight's standard deviation is a global scale times its feature's local scale. Both scales are
    half-Cauchy.
    """
