"""Plan a stream's next update, and refuse parameters that cannot change in mid-stream."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sklearn_blr.data.buffer import BUFFER_ROWS
from sklearn_blr.families.fitted import LowRankGaussian, RowSpaceGaussian
from sklearn_blr.families.stochastic import MeanField
from sklearn_blr.inference.plan import plan, with_solver
from sklearn_blr.inference.settings import Settings
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.result import FitResult
from sklearn_blr.solvers.table import SOLVER_SPECS, SolverSpec


def learns_a_gaussian(spec: SolverSpec) -> bool:
    """Return whether the solver ends with a Gaussian posterior, which a stream can continue."""
    return not spec.is_stochastic or (spec.has_posterior and spec.family is MeanField)


def structure_of_settings(settings: Settings, likelihood: Likelihood) -> dict[str, Any]:
    """Return the parameters that a stream cannot change, and its solver. None means undecided."""
    return {
        "likelihood": settings.traits.name,
        "solver": settings.solver.name,
        "fit_intercept": settings.fit_intercept,
        "likelihood__quantile": getattr(likelihood, "quantile", None),
        "hidden_layer_sizes": settings.hidden_layer_sizes,
        "activation": settings.activation if settings.hidden_layer_sizes else None,
        "covariance_type": settings.covariance_type,
    }


def structure_of_result(result: FitResult, likelihood: Likelihood) -> dict[str, Any]:
    """Return the same parameters as `structure_of_settings`, for a fitted model.

    A wide or large fit leaves the covariance type undecided, because its own structure depends on
    its rows.
    """
    is_undecided = isinstance(result.mode.q, RowSpaceGaussian | LowRankGaussian)
    return {
        "likelihood": result.traits.name,
        "solver": result.solver,
        "fit_intercept": result.scaling.intercept,
        "likelihood__quantile": getattr(likelihood, "quantile", None),
        "hidden_layer_sizes": result.model.sizes[1:-1],
        "activation": None if result.model.is_linear else result.model.activation,
        "covariance_type": None if is_undecided else result.covariance_type,
    }


def plan_stream(
    settings: Settings, last: dict[str, Any], n_rows: int, n_features: int, n_classes: int
) -> Settings:
    """Return the settings with the solver and the covariance type decided, as `plan` does.

    `last` is the result of `structure_of_settings` for the previous call, and is empty for the
    first one. Each "auto" keeps the value that it has there.
    """
    settings = replace(settings, is_stream=True, may_have_past=True)
    if not last:  # Plan for a full buffer, however few the first rows are.
        return plan(settings, max(n_rows, BUFFER_ROWS), n_features, n_classes)
    is_auto = settings.solver_is_auto
    if is_auto and (settings.hidden_layer_sizes or settings.solver.name != last["solver"]):
        # `plan` must not choose again.
        settings = replace(with_solver(settings, last["solver"]), solver_is_auto=False)
    if settings.covariance_type is None and not settings.solver.is_online:
        settings = replace(settings, covariance_type=last["covariance_type"])
    return replace(plan(settings, n_rows, n_features, n_classes), solver_is_auto=is_auto)


def refuse_change(last: dict[str, Any], new: dict[str, Any]) -> None:
    """Raise `ValueError` if the `new` parameters cannot continue a stream that had the `last`.

    The solver may change if the last one learnt a Gaussian and the new one is not online.
    """
    for name, old in last.items():
        is_allowed = old in (None, new[name])
        if name == "solver" and not SOLVER_SPECS[new[name]].is_online:
            is_allowed = learns_a_gaussian(SOLVER_SPECS[old])
        if not is_allowed:
            raise ValueError(
                f"partial_fit cannot go on from a model that was fitted with {name}={old!r}. Call "
                "fit, or start from a clone."
            )
