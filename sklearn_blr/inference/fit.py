"""Fit a model: run the driver that suits the problem, and warn if its result cannot be trusted.

A *driver* is a function that builds a solver's objective and starting point, runs the solver, and
records the result.
"""

from __future__ import annotations

import math
from dataclasses import replace

from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.inference.dispersion import warn_of_overdispersion
from sklearn_blr.inference.gauss_newton import fit_by_gauss_newton
from sklearn_blr.inference.hierarchy import fit_hierarchy
from sklearn_blr.inference.hyperparameters.coupling import with_value_uncertainty
from sklearn_blr.inference.large.fit import fit_large
from sklearn_blr.inference.linear import explaining_undetermined, linear_driver
from sklearn_blr.inference.minibatch import fit_by_minibatches
from sklearn_blr.inference.online import fit_online
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.revised_prior import with_revised_prior
from sklearn_blr.result import FitResult
from sklearn_blr.solvers.progress import progress_bar

# A fit warns if rounding leaves the weights fewer correct digits than this, which is about the
# precision of float32.
_ENOUGH_DIGITS = 6


def fit(problem: Problem, start: FitResult | None = None) -> FitResult:
    """Fit the problem and return the result. `start` is an earlier result to start from."""
    result = fit_quietly(problem, start)
    warn_if_unreliable(problem, result)
    return result


def _unit(problem: Problem) -> str:
    """Return the word for one of this fit's updates."""
    settings = problem.settings
    has_epochs = settings.solver.is_stochastic or settings.minibatch_for(problem.rows.n_rows)
    return "epoch" if has_epochs else "step"


def fit_quietly(problem: Problem, start: FitResult | None) -> FitResult:
    """Do what `fit` does without its warnings, for a result that may yet be revised."""
    settings = problem.settings
    with progress_bar(settings.verbose, "Fitting", _unit(problem), settings.max_iter) as report:
        problem = replace(problem.resumed_from(start), report=report)
        if settings.solver.is_online:
            result = fit_online(problem, start)
        elif settings.solver.is_stochastic:
            result = problem.result(fit_by_minibatches(problem, start))
        elif settings.hidden_layer_sizes:
            result = problem.result(fit_by_gauss_newton(problem, start))
        else:
            with explaining_undetermined():
                result = with_revised_prior(problem, _fit_linear(problem, start), _fit_linear)
    if settings.hidden_layer_sizes or not settings.solver.has_posterior:
        return result
    return replace(with_value_uncertainty(result, problem), factors=problem.factors)


def _fit_linear(problem: Problem, start: FitResult | None) -> FitResult:
    if problem.settings.is_large:
        return fit_large(problem, start)
    driver = fit_hierarchy if problem.settings.has_hierarchy else linear_driver(problem)
    return problem.result(driver(problem, start))


def warn_if_unreliable(problem: Problem, result: FitResult) -> None:
    """Warn of non-convergence, ill-conditioning or overdispersion."""
    diagnostics = result.diagnostics
    if not diagnostics.converged:
        change, n_steps = diagnostics.change, len(diagnostics.loss_curve)
        distance = (
            f": a full step would still move the posterior by {change:.2g} standard deviations"
        )
        # The loss curve omits the updates of a hierarchical prior, so its length would mislead.
        count = "" if problem.settings.has_hierarchy else f" in {n_steps} {_unit(problem)}s"
        warn_caller(
            f"The fit did not converge{count}"
            f"{distance if math.isfinite(change) else ''}. {_convergence_advice(problem)}",
            ConvergenceWarning,
        )
        return
    if diagnostics.digits < _ENOUGH_DIGITS:
        warn_caller(
            "Columns of X are so nearly collinear (ill-conditioned) that the coefficients may have "
            f"only {diagnostics.digits:.0f} correct digits. Raise prior_precision, or drop or "
            "orthogonalise such columns.",
            RuntimeWarning,
        )
    if problem.traits.overdispersion_advice:
        warn_of_overdispersion(problem, result.mode)


def _convergence_advice(problem: Problem) -> str:
    """Return the sentences that tell the user how to make this fit converge."""
    settings = problem.settings
    if settings.solver.is_stochastic:
        return "Raise max_iter or tol, or try another learning_rate."
    advice = "Raise max_iter or tol, or leave learning_rate and batch_size at 'auto'."
    if settings.has_hierarchy:
        causes = "An exact fit, duplicated columns or ARD on few rows"
        return f"{causes} can keep the prior from converging. {advice}"
    if settings.n_classes and not problem.prior.scale.is_learnt:
        return f"If the classes are separable, raise prior_precision or set it to 'auto'. {advice}"
    return advice
