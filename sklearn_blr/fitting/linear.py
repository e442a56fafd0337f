"""Fit a linear model by exact passes or by reduction, and record the result."""

from __future__ import annotations

import numpy as np

from sklearn_blr.backend import to_host
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.fitting.by_passes import solve_by_passes
from sklearn_blr.fitting.by_reduction import solve_by_reduction
from sklearn_blr.fitting.fitted import DataSite, Fitted
from sklearn_blr.fitting.solution import Outcome, Solution, Task


def fit_linear(task: Task) -> Outcome:
    problem, settings = task.problem, task.settings
    minibatch = settings.minibatch_for(problem.rows.n_rows)
    reducible = not (problem.n_classes or minibatch or settings.covariance_type == "diag")
    try:
        solution = solve_by_reduction(task) if reducible else solve_by_passes(task)
    except InvalidCandidate as error:
        raise ValueError(
            "The data and the prior do not determine the weights: columns of X are constant, "
            "collinear to within rounding or more than the rows, or they separate the classes. "
            "Raise prior_precision or set it to 'auto', keep fit_intercept=True and "
            "standardize=True, or drop such columns."
        ) from error
    return Outcome(_record(solution, task), solution.result.change, solution.digits)


def _record(solution: Solution, task: Task) -> Fitted:
    problem, settings = task.problem, task.settings
    result, objective, site = solution.result, solution.objective, solution.data_site
    strength, noise = result.strengths
    hyperpriors = objective.prior.strength.hyperprior_loss(strength)
    hyperpriors += objective.noise.hyperprior_loss(noise)
    given = settings.prior_precision
    return Fitted(
        scaling=problem.scaling,
        total_weight=problem.rows.total_weight,
        n_classes=problem.n_classes,
        n_outputs=solution.mean.shape[0] // problem.shrunk.size,
        hidden_layer_sizes=(),
        activation=settings.activation,
        family="gaussian",
        mean=to_host(solution.mean),
        root=to_host(solution.root),
        switches=None,
        data_site=DataSite(
            to_host(site.anchor), site.loss, to_host(site.linear), to_host(site.curvature)
        ),
        prior_precisions=problem.fixed + strength * problem.shrunk,
        prior_strengths={"layer_1": strength},
        prior_precision=np.asarray(strength * problem.prior_unit) if given is None else given,
        noise_precision=noise,
        noise_dof=task.noise_dof(2 * objective.noise_stiffness(result.point)),
        solver=settings.solver.name,
        covariance_type=settings.covariance_type,
        elbo=hyperpriors - solution.free_energy,
        loss_curve=np.asarray(result.loss_curve),
        converged=result.converged,
        n_rejected=result.n_rejected,
    )
