"""Fit a linear model: choose how to run the rule, say what went wrong, and record the result."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend import to_host
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.fitting.by_passes import solve_by_passes
from sklearn_blr.fitting.by_reduction import solve_by_reduction
from sklearn_blr.fitting.fitted import DataSite, Fitted
from sklearn_blr.fitting.problem import Problem
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.fitting.solution import Solution, Task

_SILENT_DIGITS = 6
_LEAST_DOF = 3.0  # A Student-t needs more than 2 to have a variance.
_CALLER_OF_FIT = 5  # as a stack level


def fit_linear(
    problem: Problem, settings: Settings, covariance_type: str, previous: Fitted | None
) -> Fitted:
    """Fit from the documented start, or from a `previous` fit."""
    minibatch = settings.minibatch_for(problem.rows.n_rows)
    reducible = not (problem.n_classes or minibatch or covariance_type == "diag")
    unit = "epoch" if minibatch else "step"
    with _progress(settings, unit) as report:
        task = Task(problem, settings, covariance_type, previous, report)
        try:
            solution = solve_by_reduction(task) if reducible else solve_by_passes(task)
        except InvalidCandidate as error:
            raise ValueError(
                "The data and the prior do not determine the weights: columns of X are constant, "
                "collinear to within rounding or more than the rows, or they separate the classes. "
                "Raise prior_precision or set it to 'auto', keep fit_intercept=True and "
                "standardize=True, or drop such columns."
            ) from error
    _warn_of_doubts(solution, problem, unit)
    return _record(solution, task)


@contextmanager
def _progress(settings: Settings, unit: str) -> Iterator[Callable[[float, float], None]]:
    if not settings.verbose:  # Even a disabled bar starts a thread.
        yield lambda value, change: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc="Fitting", unit=unit, total=settings.max_iter) as bar:

        def report(value: float, change: float) -> None:
            bar.set_postfix(loss=f"{value:.6g}", change=f"{change:.1e}", refresh=False)
            bar.update()

        yield report


def _warn_of_doubts(solution: Solution, problem: Problem, unit: str) -> None:
    result = solution.result
    if not result.converged:
        advice = "Raise max_iter or tol, or leave learning_rate and batch_size at 'auto'."
        if problem.n_classes and not problem.learns_prior:
            advice = (
                f"If the classes are separable, raise prior_precision or set it to 'auto'. {advice}"
            )
        warnings.warn(
            f"The fit did not converge in {len(result.loss_curve)} {unit}s: a full step would "
            f"still move the posterior by {result.change:.2g} standard deviations. {advice}",
            ConvergenceWarning,
            stacklevel=_CALLER_OF_FIT,
        )
    elif solution.digits < _SILENT_DIGITS:
        warnings.warn(
            "Columns of X are so nearly collinear (ill-conditioned) that the coefficients may have "
            f"only {solution.digits:.0f} correct digits. Raise prior_precision, or drop or "
            "orthogonalise such columns.",
            RuntimeWarning,
            stacklevel=_CALLER_OF_FIT,
        )


def _record(solution: Solution, task: Task) -> Fitted:
    problem, settings = task.problem, task.settings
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
        noise_dof=max(2 * objective.noise_stiffness(result.point), _LEAST_DOF)
        if learns_noise
        else None,
        solver=settings.solver.name,
        covariance_type=task.covariance_type,
        elbo=hyperpriors - solution.free_energy,
        loss_curve=np.asarray(result.loss_curve),
        converged=result.converged,
        n_rejected=result.n_rejected,
    )
