"""Fit a linear model with Gaussian noise from one reading of the rows.

The rows are reduced to a square root of their Gram matrix. The rule then runs in the basis where
the problem is diagonal, so that a step costs next to nothing.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array, namespace
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import DenseMatrix, DiagonalCovariance
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.full_batch import (
    LARGE_WORK,
    linear_component,
    solver_options,
    surviving_digits,
)
from sklearn_blr.inference.hyperparameters.mackay import look_ahead
from sklearn_blr.inference.hyperparameters.second_optimum import try_weaker_prior
from sklearn_blr.inference.initialize import first_diagonal_gaussian
from sklearn_blr.inference.problem import Problem
from sklearn_blr.models.least_squares import diagonalize, root_by_gram, root_by_qr, root_of_site
from sklearn_blr.result import Component, FitResult
from sklearn_blr.solvers.full_batch import solve
from sklearn_blr.solvers.objective import Objective

# A Gram matrix's rounding may be amplified this much, which leaves nine digits.
_GRAM_AMPLIFICATION = 1e7
# The variance inflation is one column's, and a small coefficient has fewer digits than a large one.
_DIGITS_MARGIN = 1.5
_TOLERANCE = 1e-9  # standard deviations. Steps are so cheap here that it may be tight.


def fit_least_squares(problem: Problem, start: FitResult | None) -> Component:
    """Use the Gram matrix of a large table if that is accurate enough, and else a QR factor."""
    rows = problem.rows
    design = problem.scaling.design.to(rows.device)
    if rows.n_rows > 2 * design.width and rows.n_rows * design.width**2 > LARGE_WORK:
        with suppress(InvalidCandidate):
            reduced_rows = root_by_gram(design, rows)
            component = _fit(problem, start, reduced_rows)
            if _gram_amplification(problem, component, reduced_rows) < _GRAM_AMPLIFICATION:
                return component
    return _fit(problem, start, root_by_qr(design, rows))


def _gram_amplification(problem: Problem, component: Component, reduced_rows: Array) -> float:
    """Collinear columns amplify rounding in the weights, and a near-exact fit in the residuals."""
    assert component.data_site is not None
    xp = namespace(reduced_rows)
    squares = xp.sum(reduced_rows**2, axis=0)
    data_scale = component.likelihood.noise.value / problem.temperature
    inflation = data_scale * xp.max(squares[:-1] * component.gaussian.variance)
    return max(float(inflation), float(squares[-1]) / max(2 * component.data_site.loss, 1e-300))


def _fit(problem: Problem, start: FitResult | None, reduced_rows: Array) -> Component:
    """`reduced_rows` has the same Gram matrix as the scaled ``[X, y]``."""
    if (past := problem.past_site(problem.likelihood)) is not None:
        reduced_rows = np.concat([root_of_site(past), reduced_rows])
    prior, X, y = problem.prior.over_outputs(1), reduced_rows[:, :-1], reduced_rows[:, -1]
    center = prior.mean + np.zeros_like(prior.base)
    ratio = 1.0 if problem.noise.is_learnt else problem.temperature / problem.noise.value
    basis = diagonalize(np.concat([X, (y - X @ center)[:, None]], axis=1), prior.base, ratio)
    digits = surviving_digits(math.sqrt(basis.inflation)) - _DIGITS_MARGIN
    # In the new basis, every coordinate may have some of the prior's precision.
    term = replace(prior.terms[0], indices=np.arange(prior.base.size))
    objective = Objective(
        basis.model,
        basis.rows,
        replace(prior, base=basis.prior_precisions, terms=(term,), mean=0.0),
        problem.noise,
        problem.temperature,
        constant=problem.constant - basis.log_determinant,
        look_ahead=look_ahead,
    )
    q, scales = first_diagonal_gaussian(problem, objective, start, basis.inverse)
    options = solver_options(problem, _TOLERANCE)
    options = replace(options, accelerate=problem.settings.learning_rate is None)
    run = try_weaker_prior(objective, solve(objective, q, options, scales), options)

    assert isinstance(run.q.covariance, DiagonalCovariance)
    q = Gaussian(center + basis.basis @ run.q.mean, run.q.covariance.in_basis(basis.basis))
    error = y - X @ q.mean
    site = DataSite(
        q.mean, 0.5 * float(error @ error), error @ X, DenseMatrix((X.T @ X)[None, ...])
    )
    component = linear_component(problem, objective, run, q, site, problem.likelihood, run.value)
    return component.with_diagnostics(digits=digits)
