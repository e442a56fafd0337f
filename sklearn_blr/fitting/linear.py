"""Fit a linear model: choose the parts, run the rule, and record the result."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from sklearn_blr.backend import Array, namespace, to_host
from sklearn_blr.backend.blocks import borrow_blas_threads
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.fitting import starts
from sklearn_blr.fitting.fitted import DataSite, Fitted
from sklearn_blr.fitting.problem import Problem
from sklearn_blr.fitting.settings import LARGE_WORK, Settings
from sklearn_blr.fitting.warm import warm_candidate, warm_mean
from sklearn_blr.likelihoods.base import RowLoss
from sklearn_blr.likelihoods.gaussian import SquaredLoss
from sklearn_blr.likelihoods.logistic import LogisticLoss
from sklearn_blr.likelihoods.softmax import JointSoftmaxLoss, SeparateSoftmaxLoss
from sklearn_blr.loop import Plan, Result, run
from sklearn_blr.models.least_squares import diagonalize, root_by_gram, root_by_qr
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.objective import Objective, Strengths

# Rounding errors grow with the variance inflation, or with its square root after QR. These are
# where a Gram matrix keeps nine digits, where any method keeps six, and where it keeps two.
_GRAM_INFLATION = 1e7
_WARN_INFLATION = 1e10
_SINGULAR_INFLATION = 1e14
_SQUARED_LOSS_TOLERANCE = 1e-9
_FLOAT32_TOLERANCE = 1e-3
# Up to this size, factorising on one thread costs less than BLAS's idle threads take from a pass.
_ONE_THREAD_WEIGHTS = 1024

Runner = Callable[[Objective, Gaussian, Plan, Strengths | None], Result]


@dataclass(frozen=True)
class _Solution:
    """A result in the scaled coordinates of the design, whichever the rule ran in."""

    objective: Objective
    result: Result
    mean: Array
    root: Array
    data_site: DataSite
    free_energy: float


def fit_linear(
    problem: Problem,
    settings: Settings,
    covariance_type: str,
    previous: Fitted | None = None,
    *,
    verbose: bool = False,
) -> Fitted:
    """Fit from the documented start, or from a `previous` fit."""
    rows = problem.rows
    conjugate = not problem.n_classes and covariance_type != "diag"
    unit = "epoch" if settings.minibatch_for(rows.n_rows) else "step"
    with tqdm(desc="Fitting", unit=unit, total=settings.max_iter, disable=not verbose) as bar:

        def report(value: float, change: float) -> None:
            if verbose:
                bar.set_postfix(loss=f"{value:.6g}", change=f"{change:.1e}", refresh=False)
                bar.update()

        def runner(
            objective: Objective, q: Gaussian, plan: Plan, first: Strengths | None
        ) -> Result:
            return run(objective, q, plan, first_strengths=first, rng=settings.rng, report=report)

        try:
            if conjugate and not settings.minibatch_for(rows.n_rows):
                solution = _solve_least_squares(problem, settings, previous, runner)
            else:
                solution = _solve(problem, settings, covariance_type, previous, runner)
        except InvalidCandidate as error:
            raise ValueError(
                "The data and the prior do not determine the weights: columns of X are constant or "
                "collinear to within rounding, or outnumber the rows. Raise prior_precision or set "
                "it to 'auto', keep fit_intercept=True and standardize=True, or drop such columns."
            ) from error
    if not solution.result.converged:
        _warn_unconverged(solution.result, problem, unit)
    return _record(solution, problem, settings, covariance_type)


def _row_loss(problem: Problem, settings: Settings, covariance_type: str) -> RowLoss:
    if problem.n_classes <= 2:
        return LogisticLoss() if problem.n_classes else SquaredLoss()
    n_points = settings.points_for(problem.n_classes, problem.rows.total_weight)
    kind = JointSoftmaxLoss if covariance_type == "full" else SeparateSoftmaxLoss
    return kind(problem.n_classes, n_points)


def _strengths(problem: Problem, previous: Fitted | None) -> Strengths:
    prior, noise = problem.first_strengths
    if previous is not None and problem.learns_prior:
        prior = previous.prior_strength
    if previous is not None and problem.noise.hyperprior:
        noise = previous.noise_precision
    return Strengths(prior, noise)


def _solve(
    problem: Problem,
    settings: Settings,
    covariance_type: str,
    previous: Fitted | None,
    runner: Runner,
) -> _Solution:
    """Run the rule with a pass over the rows at every step."""
    rows, place = problem.rows, problem.rows.place
    design, loss = problem.scaling.design.to(place), _row_loss(problem, settings, covariance_type)
    n_blocks = {"full": 1, "block": loss.n_outputs, "diag": None}[covariance_type]
    n_weights = loss.n_outputs * design.width
    block_size = n_weights // (n_blocks or n_weights)
    work = n_weights * block_size + getattr(loss, "n_points", 0) * problem.n_classes * 10
    large = min(rows.n_rows, rows.total_weight) * work > LARGE_WORK
    plan = settings.plan(rows.n_rows, settings.solver.tolerance, large=large)
    # A squared loss has the same site at the mean as in expectation.
    at_mean = settings.solver.at_mean and problem.n_classes > 0
    float32 = large and plan.tolerance >= _FLOAT32_TOLERANCE and problem.n_classes > 0
    model = LinearModel(design, loss, 0.0 if at_mean else None, float32)
    prior = problem.prior(loss.n_outputs, place)
    objective = Objective(
        model, rows, prior, problem.noise, settings.temperature, at_mean, problem.offset
    )

    one_thread = large and block_size <= _ONE_THREAD_WEIGHTS
    with borrow_blas_threads() if one_thread else nullcontext():
        q = starts.unit_gaussian(place.move(np.zeros(n_weights)), n_blocks)
        hurry = large and n_blocks == 1 and settings.learning_rate is None and not plan.batch_size
        q, first_strengths = _start(objective, q, problem, previous, hurry=hurry)
        result = runner(objective, q, plan, first_strengths)
        q, point = result.q, result.point
        free_energy = result.loss_curve[-1] if result.loss_curve else point.value
        if at_mean:
            exact = replace(objective, model=replace(model, row_variance=None), at_mean=False)
            free_energy = exact.evaluate(q).value
    if result.converged:
        _check_inflation(float(place.xp.max(q.variance * q.precision_diagonal)))
    evidence = point.evidence
    site = DataSite(point.q.mean, evidence.loss - evidence.spread_loss, *evidence.site.parts)
    return _Solution(objective, result, q.mean, q.root, site, free_energy)


def _start(
    objective: Objective, q: Gaussian, problem: Problem, previous: Fitted | None, *, hurry: bool
) -> tuple[Gaussian, Strengths | None]:
    """The first candidate, and the strengths for a first step if it cannot tell them."""
    strengths = _strengths(problem, previous)
    if previous is not None:
        with suppress(InvalidCandidate):
            resumed, complete = warm_candidate(previous, problem, q)
            return resumed if complete else starts.curvature_start(
                objective, resumed, strengths
            ), None
    stride = starts.subsample_stride(objective.rows.n_rows, q.mean.shape[0])
    if hurry and stride:
        with suppress(InvalidCandidate):  # The subsample was too poor to start from.
            return starts.tall_start(objective, q, strengths, stride), None
    return starts.curvature_start(objective, q, strengths), strengths if problem.learns else None


def _solve_least_squares(
    problem: Problem, settings: Settings, previous: Fitted | None, runner: Runner
) -> _Solution:
    """Read the rows once, and run the rule in the basis that makes the problem diagonal."""
    rows, design = problem.rows, problem.scaling.design.to(problem.rows.place)
    xp = rows.place.xp
    if rows.n_rows > 2 * design.width and rows.n_rows * design.width**2 > LARGE_WORK / 10:
        with suppress(InvalidCandidate):
            root = root_by_gram(design, rows)
            solution, _ = _solve_reduced(root, problem, settings, previous, runner)
            site, noise = solution.data_site, solution.result.strengths.noise
            variance = xp.sum(solution.root[0, ...] ** 2, axis=1) * noise / settings.temperature
            inflation = float(xp.max(variance * xp.linalg.diagonal(site.curvature)[0, :]))
            unexplained = 2 * site.loss / max(float(root[:, -1] @ root[:, -1]), 1e-300)
            if inflation < _GRAM_INFLATION and unexplained > 1 / _GRAM_INFLATION:
                return solution
    solution, inflation = _solve_reduced(
        root_by_qr(design, rows), problem, settings, previous, runner
    )
    _check_inflation(math.sqrt(inflation))
    return solution


def _solve_reduced(
    root: Array, problem: Problem, settings: Settings, previous: Fitted | None, runner: Runner
) -> tuple[_Solution, float]:
    place, xp = problem.rows.place, namespace(root)
    prior, strengths = problem.prior(1, place), _strengths(problem, previous)
    ratio = 1.0 if problem.noise.hyperprior else settings.temperature / strengths.noise
    reduced = diagonalize(root, prior.shrunk, ratio)
    if not reduced.inflation < _SINGULAR_INFLATION**2:
        raise InvalidCandidate("The precision is singular to within rounding.")
    objective = Objective(
        reduced.model,
        reduced.rows,
        replace(prior, shrunk=reduced.prior_precisions),
        problem.noise,
        settings.temperature,
        offset=problem.offset - reduced.log_determinant,
    )
    mean = np.zeros(root.shape[1] - 1) if previous is None else warm_mean(previous, problem, 1)
    q = starts.unit_gaussian(reduced.inverse @ place.move(mean), None)
    q = starts.curvature_start(objective, q, strengths)
    plan = settings.plan(problem.rows.n_rows, _SQUARED_LOSS_TOLERANCE)
    plan = replace(plan, accelerate=settings.learning_rate is None)
    result = runner(objective, q, plan, strengths if problem.learns and not previous else None)

    mean, design = reduced.basis @ result.q.mean, root[:, :-1]
    error = root[:, -1] - design @ mean
    site = DataSite(
        mean, 0.5 * float(error @ error), error @ design, (design.T @ design)[None, ...]
    )
    covariance_root = xp.expand_dims(reduced.basis * result.q.root, axis=0)
    free_energy = result.loss_curve[-1] if result.loss_curve else result.point.value
    solution = _Solution(objective, result, mean, covariance_root, site, free_energy)
    return solution, reduced.inflation


def _check_inflation(inflation: float) -> None:
    if inflation > _SINGULAR_INFLATION:
        raise InvalidCandidate("The precision is singular to within rounding.")
    if inflation > _WARN_INFLATION:
        warnings.warn(
            "Columns of X are so nearly collinear (ill-conditioned) that the coefficients may have "
            f"only {16 - math.log10(inflation):.0f} correct digits. Raise prior_precision, or drop "
            "or orthogonalise such columns.",
            RuntimeWarning,
            stacklevel=2,
        )


def _warn_unconverged(result: Result, problem: Problem, unit: str) -> None:
    advice = "Raise max_iter or tol, or leave learning_rate and batch_size at 'auto'."
    if problem.n_classes and not problem.learns_prior:
        advice += " If the classes are separable, raise prior_precision or set it to 'auto'."
    warnings.warn(
        f"The fit did not converge in {len(result.loss_curve)} {unit}s: a full step would still "
        f"move the posterior by {result.change:.2g} standard deviations. {advice}",
        ConvergenceWarning,
        stacklevel=2,
    )


def _record(
    solution: _Solution, problem: Problem, settings: Settings, covariance_type: str
) -> Fitted:
    result, objective, site = solution.result, solution.objective, solution.data_site
    strength, noise = result.strengths
    hyperpriors = objective.prior.strength.hyperprior_loss(strength)
    hyperpriors += objective.noise.hyperprior_loss(noise)
    given = settings.prior_precision
    learns_noise = problem.noise.hyperprior is not None
    return Fitted(
        scaling=problem.scaling,
        total_weight=problem.rows.total_weight,
        n_classes=problem.n_classes,
        mean=to_host(solution.mean),
        root=to_host(solution.root),
        data_site=DataSite(
            to_host(site.anchor), site.loss, to_host(site.linear), to_host(site.curvature)
        ),
        prior_precisions=problem.fixed + strength * problem.shrunk,
        prior_strength=strength,
        prior_precision=np.asarray(strength * problem.prior_unit) if given is None else given,
        noise_precision=noise,
        noise_dof=2 + 2 * objective.noise_stiffness(result.point) if learns_noise else None,
        solver=settings.solver.name,
        covariance_type=covariance_type,
        elbo=hyperpriors - solution.free_energy,
        loss_curve=np.asarray(result.loss_curve),
        converged=result.converged,
        n_rejected=result.n_rejected,
    )
