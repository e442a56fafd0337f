"""Plan a stream's next update, and refuse parameters that cannot change in mid-stream."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sklearn_blr.families.fitted import RowSpaceGaussian
from sklearn_blr.families.stochastic import MeanField
from sklearn_blr.inference.plan import plan, with_solver
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream.stream import NETWORK_ROWS
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.result import FitResult
from sklearn_blr.solvers.table import SOLVER_SPECS, SolverSpec


def learns_a_gaussian(spec: SolverSpec) -> bool:
    return not spec.is_stochastic or (spec.has_posterior and spec.family is MeanField)


def structure_of_settings(settings: Settings, likelihood: Likelihood) -> dict[str, Any]:
    """Return the parameters that a stream cannot change, and its solver. None is undecided."""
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
    """Act as `structure_of_settings` for a fit. One in the row space leaves the covariance open."""
    is_in_row_space = isinstance(result.only.q, RowSpaceGaussian)
    return {
        "likelihood": result.traits.name,
        "solver": result.solver,
        "fit_intercept": result.scaling.intercept,
        "likelihood__quantile": getattr(likelihood, "quantile", None),
        "hidden_layer_sizes": result.model.sizes[1:-1],
        "activation": None if result.model.is_linear else result.model.activation,
        "covariance_type": None if is_in_row_space else result.covariance_type,
    }


def plan_stream(
    settings: Settings, last: dict[str, Any], n_rows: int, n_features: int, n_classes: int
) -> Settings:
    """What is "auto" stays as in the `last` structure, which is empty at the start."""
    settings = replace(settings, is_stream=True)
    if not last:
        return plan(settings, max(n_rows, NETWORK_ROWS), n_features, n_classes)
    if settings.solver_is_auto:
        settings = replace(with_solver(settings, last["solver"]), solver_is_auto=False)
    if settings.covariance_type is None and not settings.solver.is_online:
        settings = replace(settings, covariance_type=last["covariance_type"])
    return plan(settings, n_rows, n_features, n_classes)


def refuse_change(last: dict[str, Any], new: dict[str, Any]) -> None:
    """Solvers that learn a Gaussian can go on from one another, and an online one from itself."""
    for name, old in last.items():
        suits = old in (None, new[name])
        if name == "solver" and not SOLVER_SPECS[new[name]].is_online:
            suits = learns_a_gaussian(SOLVER_SPECS[old])
        if not suits:
            raise ValueError(
                f"partial_fit cannot go on from a model that was fitted with {name}={old!r}. Call "
                "fit, or start from a clone."
            )
