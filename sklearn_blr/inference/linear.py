"""Fit a linear model by exact passes or by reduction, and record the result."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from sklearn.exceptions import NotFittedError

from sklearn_blr.families import InvalidCandidate
from sklearn_blr.inference.full_batch import solve_by_passes
from sklearn_blr.inference.hyperparameters.hierarchy import fit_hierarchy
from sklearn_blr.inference.least_squares import solve_by_reduction
from sklearn_blr.inference.row_space import lifted, narrowed, span_of
from sklearn_blr.inference.solution import Outcome, Solution, Task
from sklearn_blr.result import Fitted


class Undetermined(NotFittedError):
    """More rows, or a prior that is not flat, would help.

    It is an `AttributeError` too, so `hasattr` is false for the attributes of such a stream.
    """


def fit_linear(task: Task) -> Outcome:
    try:
        return fit_hierarchy(task, _fit) if task.settings.has_hierarchy else _fit(task)
    except InvalidCandidate as error:
        raise Undetermined(
            "The data and the prior do not determine the weights: columns of X are constant, "
            "collinear to within rounding or more than the rows, or they separate the classes. "
            "Raise prior_precision or set it to 'auto', keep fit_intercept=True and "
            "standardize=True, or drop such columns."
        ) from error


def _fit(task: Task) -> Outcome:
    """Under a Gaussian prior."""
    problem, n_features = task.problem, task.problem.scaling.columns.mean.size
    if not task.settings.narrows(problem.rows.n_rows, n_features):
        return _fit_directly(task)
    span = span_of(problem)
    outcome = _fit_directly(replace(task, problem=narrowed(problem, span), previous=None))
    return outcome._replace(fitted=lifted(outcome.fitted, problem, span))


def _fit_directly(task: Task) -> Outcome:
    problem, settings = task.problem, task.settings
    is_whole = (
        not settings.minibatch_for(problem.rows.n_rows) and settings.covariance_type != "diag"
    )
    reducible = problem.traits.conjugate and is_whole
    solution = solve_by_reduction(task) if reducible else solve_by_passes(task)
    return Outcome(_record(solution, task), solution.result.change, solution.digits)


def _record(solution: Solution, task: Task) -> Fitted:
    problem, settings = task.problem, task.settings
    result, objective, site = solution.result, solution.objective, solution.data_site
    strength, noise = result.strengths
    hyperpriors = objective.prior.strength.hyperprior_loss(strength)
    hyperpriors += objective.noise.hyperprior_loss(noise)
    given = settings.prior_precision
    stated = np.asarray(strength * problem.prior_unit) if given is None else given
    if settings.groups is not None and (settings.named_precisions or not stated.ndim):
        stated = settings.groups.by_label(np.broadcast_to(stated, settings.groups.index.shape))
    return Fitted(
        scaling=problem.scaling,
        total_weight=problem.total_weight,
        n_outputs=solution.mean.shape[0] // problem.shrunk.size,
        hidden_layer_sizes=(),
        activation=settings.activation,
        family="gaussian",
        mean=solution.mean,
        covariance=solution.covariance.compact(),
        switches=None,
        data_site=site,
        prior_precisions=problem.fixed + strength * problem.shrunk,
        prior_strengths={"layer_1": strength},
        prior_precision=stated,
        solver=settings.solver.name,
        covariance_type=settings.covariance_type,
        elbo=hyperpriors - solution.free_energy,
        loss_curve=np.asarray(result.loss_curve),
        converged=result.converged,
        n_rejected=result.n_rejected,
        prior_center=problem.center,
        score_variance=solution.score_variance,
        n_classes=problem.n_classes,
        likelihood=solution.loss.with_noise(noise, 2 * objective.noise_stiffness(result.point)),
    )
