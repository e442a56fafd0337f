"""Choose how to fit a linear model under a Gaussian prior."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

from sklearn.exceptions import NotFittedError

from sklearn_blr.backend import Array
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.inference.full_batch import fit_full_batch
from sklearn_blr.inference.least_squares import fit_least_squares
from sklearn_blr.inference.plan import uses_row_space
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.row_space import mapped_back, projected, row_space_of
from sklearn_blr.result import Component, FitResult

Driver: TypeAlias = Callable[[Problem, FitResult | None], Component]


class Undetermined(NotFittedError):
    """The rows and the prior do not determine the weights.

    More rows, or a prior that is not flat, would help. This error is also an `AttributeError`, so
    `hasattr` is false for the fitted attributes of a stream that raises it.
    """


@contextmanager
def explaining_undetermined() -> Iterator[None]:
    """Turn a singular precision into an error that says what to do about it."""
    try:
        yield
    except InvalidCandidate as error:
        raise Undetermined(
            "The data and the prior do not determine the weights: columns of X are constant, "
            "collinear to within rounding or more than the rows, or they separate the classes. "
            "Raise prior_precision or set it to 'auto', keep fit_intercept=True and "
            "standardize=True, or drop such columns."
        ) from error


def linear_driver(problem: Problem) -> Driver:
    """Return the function that fits this linear problem. The choice does not change the optimum."""
    if uses_row_space(problem.settings, problem.rows.n_rows, problem.model.sizes[0]):
        return _fit_in_row_space
    return _direct_driver(problem)


def _direct_driver(problem: Problem) -> Driver:
    """Return the driver that works on the problem's own features, and not in the row space."""
    settings = problem.settings
    is_dense = settings.covariance_type != "diag"
    takes_all_rows = not settings.minibatch_for(problem.rows.n_rows)
    if problem.traits.conjugate and is_dense and takes_all_rows:
        return fit_least_squares
    return fit_full_batch


def _fit_in_row_space(problem: Problem, start: FitResult | None) -> Component:
    """Project the problem to the row space, fit it there, and map the result back.

    `start` is ignored, because an earlier fit lies in the space of other rows.
    """
    space = row_space_of(problem)
    inner = projected(problem, space)
    return mapped_back(_direct_driver(inner)(inner, None), problem.prior, space)


def fit_fixed(problem: Problem, values: Mapping[str, Array], start: FitResult | None) -> Component:
    """Fit a linear model with the named hyperparameters fixed at these values.

    An outer loop that learns hyperparameters calls this function. It raises `InvalidCandidate` if
    the posterior precision is singular.
    """
    problem = problem.resumed_from(start).fixed_at(values)
    return linear_driver(problem)(problem, start)
