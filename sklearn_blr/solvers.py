"""The named solvers. Each is the one rule with a choice of expectation and of departures."""

from __future__ import annotations

from dataclasses import dataclass

from sklearn.base import BaseEstimator

__all__ = ["VON", "Newton"]


class VON(BaseEstimator):
    """Variational online Newton: the rule with exact expectations under a Gaussian candidate.

    Parameters
    ----------
    n_points : int or "auto", default="auto"
        The number of fixed points that integrate each row's softmax: a power of two, at least 16.
        "auto" takes up to 1,024, and fewer for many rows or classes. Other likelihoods need none.
    """

    def __init__(self, n_points: int | str = "auto") -> None:
        self.n_points = n_points


class Newton(BaseEstimator):
    """Newton's method: the rule with expectations taken at the mean. Laplace's approximation."""


@dataclass(frozen=True)
class Recipe:
    """One row of the table of solvers. Nothing below it knows a solver's name."""

    name: str
    parameters: type[BaseEstimator]
    at_mean: bool  # the delta method in place of expectations under q
    accelerates: bool  # whether learning_rate="auto" extrapolates (see `acceleration`)
    tolerance: float  # of tol="auto", for a fit that is not large


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("von", VON, at_mean=False, accelerates=True, tolerance=1e-4),
        Recipe("newton", Newton, at_mean=True, accelerates=False, tolerance=1e-6),
    )
}
