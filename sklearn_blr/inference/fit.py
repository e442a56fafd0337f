"""Fit a model: choose how to run the rule, show its progress, and say if it stopped short."""

from __future__ import annotations

import math
from dataclasses import replace

from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.inference.dispersion import warn_of_overdispersion
from sklearn_blr.inference.linear import fit_linear
from sklearn_blr.inference.network import fit_network
from sklearn_blr.inference.network_task import NetworkTask
from sklearn_blr.inference.online import fit_online
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.solution import Task
from sklearn_blr.result import Fitted
from sklearn_blr.solvers.progress import progress_bar

_SILENT_DIGITS = 6


def fit(problem: Problem, settings: Settings, previous: Fitted | None) -> Fitted:
    """Fit from the documented start, or from a `previous` fit."""
    stochastic, problem = settings.solver.is_stochastic, problem.resumed_from(previous)
    unit = "epoch" if stochastic or settings.minibatch_for(problem.rows.n_rows) else "step"
    temperature = settings.temperature
    settings = replace(settings, temperature=temperature * problem.design_effect)
    with progress_bar(settings.verbose, "Fitting", unit, settings.max_iter) as report:
        if settings.solver.is_online:
            outcome = fit_online(Task(problem, settings, previous, report))
        elif stochastic or settings.hidden_layer_sizes:
            outcome = fit_network(NetworkTask(problem, settings, previous, report))
        else:
            outcome = fit_linear(Task(problem, settings, previous, report))
    fitted, change, digits = outcome
    fitted = replace(fitted, temperature=temperature, design_effect=problem.design_effect)
    if not fitted.converged:
        distance = (
            f": a full step would still move the posterior by {change:.2g} standard deviations"
        )
        # A hierarchy's own updates are no steps of the rule.
        count = "" if settings.has_hierarchy else f" in {len(fitted.loss_curve)} {unit}s"
        warn_caller(
            f"The fit did not converge{count}"
            f"{distance if math.isfinite(change) else ''}. {_advice(problem, settings)}",
            ConvergenceWarning,
        )
    elif digits < _SILENT_DIGITS:
        warn_caller(
            "Columns of X are so nearly collinear (ill-conditioned) that the coefficients may have "
            f"only {digits:.0f} correct digits. Raise prior_precision, or drop or "
            "orthogonalise such columns.",
            RuntimeWarning,
        )
    if fitted.converged and problem.traits.overdispersion_advice:
        warn_of_overdispersion(problem, fitted)
    return fitted


def _advice(problem: Problem, settings: Settings) -> str:
    if settings.solver.is_stochastic:
        return "Raise max_iter or tol, or try another learning_rate."
    advice = "Raise max_iter or tol, or leave learning_rate and batch_size at 'auto'."
    if settings.has_hierarchy:
        causes = "An exact fit, duplicated columns or ARD on few rows"
        return f"{causes} can keep the prior from settling. {advice}"
    if problem.n_classes and not problem.learns_prior:
        return f"If the classes are separable, raise prior_precision or set it to 'auto'. {advice}"
    return advice
