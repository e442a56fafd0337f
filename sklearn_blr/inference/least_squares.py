"""Fit a linear model with Gaussian noise from a reduction of the rows.

The rows are reduced to a small matrix with the same Gram matrix. The rule then runs in the basis
where the problem is diagonal, so each step takes time linear in the number of weights.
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
from sklearn_blr.priors.correlations import precision_root
from sklearn_blr.result import Component, FitResult
from sklearn_blr.solvers.full_batch import solve
from sklearn_blr.solvers.objective import Objective

# The largest factor by which a fit may amplify the rounding errors of a Gram matrix. Nine digits
# then stay correct. Past this factor the fit is repeated with a QR factorisation.
_GRAM_AMPLIFICATION = 1e7
# Digits taken off the estimated accuracy. The estimate uses the variance inflation of one column,
# and a small coefficient has fewer correct digits than a large one.
_DIGITS_MARGIN = 1.5
# The value of tol="auto", in posterior standard deviations. Steps are cheap, so it can be tight.
_TOLERANCE = 1e-9


def fit_least_squares(problem: Problem, start: FitResult | None) -> Component:
    """Fit from a large table's Gram matrix if that is accurate enough, and else by QR."""
    rows = problem.rows
    design = problem.scaling.design.to(rows.device)
    if problem.reduced_rows is not None or suits_gram(problem):
        with suppress(InvalidCandidate):
            reduced_rows = problem.reduced_rows
            reduced_rows = root_by_gram(design, rows) if reduced_rows is None else reduced_rows
            component = _fit(problem, start, reduced_rows)
            if _gram_amplification(problem, component, reduced_rows) < _GRAM_AMPLIFICATION:
                return component
    return _fit(problem, start, root_by_qr(design, rows))


def suits_gram(problem: Problem) -> bool:
    """Return whether the table is large enough for a Gram matrix to save much time over QR."""
    n_rows, width = problem.rows.n_rows, problem.scaling.design.width
    return n_rows > 2 * width and n_rows * width**2 > LARGE_WORK


def _gram_amplification(problem: Problem, component: Component, reduced_rows: Array) -> float:
    """Return the factor by which the fit amplified the rounding errors of the Gram matrix.

    Collinear columns amplify the errors in the weights. A nearly exact fit amplifies those in the
    residuals.
    """
    assert component.data_site is not None
    xp = namespace(reduced_rows)
    squares = xp.sum(reduced_rows**2, axis=0)
    data_scale = component.likelihood.noise.value / problem.temperature
    inflation = data_scale * xp.max(squares[:-1] * component.gaussian.variance)
    return max(float(inflation), float(squares[-1]) / max(2 * component.data_site.loss, 1e-300))


def _fit(problem: Problem, start: FitResult | None, reduced_rows: Array) -> Component:
    """Fit from `reduced_rows`, ``(n, weights + 1)``, whose Gram matrix is that of ``[X, y]``."""
    if (past := problem.past_site(problem.likelihood)) is not None:
        reduced_rows = np.concat([root_of_site(past), reduced_rows])
    prior = problem.prior.over_outputs(1)
    X, y = reduced_rows[:, :-1], reduced_rows[:, -1]
    center = prior.mean + np.zeros_like(prior.base)
    ratio = 1.0 if problem.noise.is_learnt else problem.temperature / problem.noise.value
    prior_root = precision_root(problem.prior.correlations, prior.base).toarray()
    basis = diagonalize(np.concat([X, (y - X @ center)[:, None]], axis=1), prior_root, ratio)
    digits = surviving_digits(math.sqrt(basis.inflation)) - _DIGITS_MARGIN
    # In the new basis, every coordinate may have some of the prior's precision.
    term = replace(prior.terms[0], indices=np.arange(prior.base.size))
    objective = Objective(
        basis.model,
        basis.rows,
        replace(prior, base=basis.prior_precisions, terms=(term,), mean=0.0, coupling=None),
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
    residuals = y - X @ q.mean
    site = DataSite(
        q.mean, 0.5 * float(residuals @ residuals), residuals @ X, DenseMatrix((X.T @ X)[None, ...])
    )
    component = linear_component(problem, objective, run, q, site, problem.likelihood, run.value)
    return component.with_diagnostics(digits=digits)
