"""What `partial_fit` needs beyond `fit`: its settings, and attributes that wait to be read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from sklearn_blr.backend import Place
from sklearn_blr.estimators.parameters import SOLVERS, recipe_of
from sklearn_blr.families.stochastic import MeanField
from sklearn_blr.fitting.choice import choose, with_solver
from sklearn_blr.fitting.fitted import Fitted
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.streaming import Stream
from sklearn_blr.streaming.stream import NETWORK_ROWS


def can_stream(estimator: Any) -> bool:
    """An unknown solver passes, to be refused with the other parameters."""
    solver = estimator.solver
    recipe = recipe_of(SOLVERS.get(solver) if isinstance(solver, str) else type(solver))
    if (
        recipe
        and recipe.is_stochastic
        and not (recipe.has_posterior and recipe.family is MeanField)
    ):
        raise AttributeError(
            f"partial_fit updates a Gaussian posterior, which solver={recipe.name!r} does not "
            "learn. Use solver='auto' or 'ivon', or warm_start=True with fit."
        )
    return True


def stream_settings(
    settings: Settings, last: Fitted | None, n_rows: int, n_features: int, n_classes: int
) -> Settings:
    """What is "auto" stays as it was in the `last` fit."""
    settings = replace(settings, is_stream=True)
    if last is None:
        return choose(settings, max(n_rows, NETWORK_ROWS), n_features, n_classes)
    if settings.solver_is_auto:
        settings = replace(with_solver(settings, last.solver), solver_is_auto=False)
    if settings.covariance_type is None and last.narrowed is None:
        settings = replace(settings, covariance_type=last.covariance_type)
    settings = choose(settings, n_rows, n_features, n_classes)
    same: dict[str, tuple[Any, Any]] = {
        "likelihood": (last.likelihood, settings.likelihood.name),
        "hidden_layer_sizes": (last.hidden_layer_sizes, settings.hidden_layer_sizes),
        "fit_intercept": (last.scaling.intercept, settings.fit_intercept),
    }
    if last.hidden_layer_sizes:
        same["activation"] = (last.activation, settings.activation)
    if last.narrowed is None:
        same["covariance_type"] = (last.covariance_type, settings.covariance_type)
    if last.family != "gaussian":
        same["solver"] = (last.solver, None)
    for name, (old, new) in same.items():
        if old != new:
            raise ValueError(
                f"partial_fit cannot go on from a model that was fitted with {name}={old!r}. Call "
                "fit, or start from a clone."
            )
    return settings


@dataclass(frozen=True)
class Pending:
    """The posterior of a stream, which is only worked out if it is asked for."""

    publish: Callable[[Fitted, BaseEstimator, str], Any]
    stream: Stream
    settings: Settings
    likelihood: BaseEstimator
    dtype: str
    place: Place

    @cached_property
    def model(self) -> Any:
        """An object with the fitted attributes."""
        with np.errstate(all="ignore"), self.place.active():
            fitted = self.stream.posterior(self.settings, self.place)
        return self.publish(fitted, self.likelihood, self.dtype)
