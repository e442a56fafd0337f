"""For a squared loss: read the rows once, and run the rule in the basis where it is diagonal."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array, namespace
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import (
    Dense,
    DenseMatrix,
    Diagonal,
    DiagonalCovariance,
    DiagonalMatrix,
)
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference import initialize
from sklearn_blr.inference.hyperparameters.second_optimum import run_to_best_optimum
from sklearn_blr.inference.settings import LARGE_WORK
from sklearn_blr.inference.solution import Solution, Task, surviving_digits
from sklearn_blr.inference.warm_start import has_same_covariance, warm_covariance, warm_mean
from sklearn_blr.models.least_squares import diagonalize, root_by_gram, root_by_qr, root_of_site
from sklearn_blr.solvers.objective import Objective, Strengths

# A Gram matrix's rounding may be amplified this much, which leaves nine digits.
_GRAM_AMPLIFICATION = 1e7
# The inflation is one column's, and a small coefficient has fewer digits than a large one.
_DIGITS_MARGIN = 1.5
_TOLERANCE = 1e-9  # Steps cost next to nothing here.


def solve_by_reduction(task: Task) -> Solution:
    rows = task.problem.rows
    design = task.problem.scaling.design.to(rows.device)
    if rows.n_rows > 2 * design.width and rows.n_rows * design.width**2 > LARGE_WORK:
        with suppress(InvalidCandidate):
            root = root_by_gram(design, rows)
            solution = _solve(task, root)
            if _gram_amplification(solution, root) < _GRAM_AMPLIFICATION:
                return solution
    return _solve(task, root_by_qr(design, rows))


def _gram_amplification(solution: Solution, root: Array) -> float:
    """Collinear columns amplify rounding in the weights, and a near-exact fit in the residuals."""
    xp = namespace(root)
    squares = xp.sum(root**2, axis=0)
    data_strength = solution.result.strengths.noise / solution.objective.temperature
    inflation = data_strength * xp.max(squares[:-1] * solution.covariance.diagonal())
    return max(float(inflation), float(squares[-1]) / max(2 * solution.data_site.loss, 1e-300))


def _start(task: Task, objective: Objective, inverse: Array) -> tuple[Gaussian, Strengths | None]:
    """As by passes. `inverse` takes scaled weights to the diagonal basis."""
    problem, previous = task.problem, task.previous
    mean = np.zeros(inverse.shape[0]) if previous is None else warm_mean(previous, problem, 1)
    mean = mean if problem.center is None else mean - problem.center
    q = Gaussian.unit(inverse @ mean, Diagonal())
    if previous is None or not has_same_covariance(previous, Dense(), mean.size):
        first = task.cold_strengths if previous is None else None
        return initialize.curvature_start(objective, q, task.first_strengths), first
    variances = warm_covariance(previous, problem).variances_after(inverse)
    return Gaussian(q.mean, DiagonalMatrix(1 / variances).factorize()), None


def _solve(task: Task, root: Array) -> Solution:
    problem, settings, strengths = task.problem, task.settings, task.first_strengths
    prior = problem.prior(1)
    ratio = 1.0 if problem.noise.hyperprior else settings.temperature / strengths.noise
    if (past := problem.past_site(problem.likelihood)) is not None:
        root = np.concat([root_of_site(past), root])
    design, center = root[:, :-1], prior.center + np.zeros_like(prior.shrunk)
    centered = np.concat([design, (root[:, -1] - design @ center)[:, None]], axis=1)
    reduced = diagonalize(centered, prior.shrunk, ratio)
    digits = surviving_digits(math.sqrt(reduced.inflation)) - _DIGITS_MARGIN
    objective = Objective(
        reduced.model,
        reduced.rows,
        replace(prior, shrunk=reduced.prior_precisions, center=0.0),
        problem.noise,
        settings.temperature,
        offset=problem.offset - reduced.log_determinant,
    )
    q, first = _start(task, objective, reduced.inverse)
    plan = settings.plan(problem.rows.n_rows, _TOLERANCE)
    plan = replace(plan, accelerate=settings.learning_rate is None)
    result = run_to_best_optimum(task, objective, q, plan, first)

    mean = center + reduced.basis @ result.q.mean
    error = root[:, -1] - design @ mean
    site = DataSite(
        mean,
        0.5 * float(error @ error),
        error @ design,
        DenseMatrix((design.T @ design)[None, ...]),
    )
    assert isinstance(result.q.covariance, DiagonalCovariance)
    covariance = result.q.covariance.in_basis(reduced.basis)
    return Solution(
        objective, problem.likelihood, result, mean, covariance, site, result.value, digits
    )
