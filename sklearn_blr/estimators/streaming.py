"""`partial_fit`: its checks, its settings, and attributes that wait until they are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import HOST, Array, Device, resolve_device
from sklearn_blr.data import Rows
from sklearn_blr.estimators import state
from sklearn_blr.estimators.base import BLREstimator
from sklearn_blr.estimators.validation.groups import read_groups, with_groups
from sklearn_blr.estimators.validation.inputs import (
    check_target,
    check_values,
    check_weights,
    result_dtype,
)
from sklearn_blr.estimators.validation.parameters import SOLVERS, spec_of
from sklearn_blr.families.stochastic import MeanField
from sklearn_blr.inference.plan import choose, with_solver
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream import Stream
from sklearn_blr.inference.stream.stream import NETWORK_ROWS
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.likelihoods.registry import with_learnt_values
from sklearn_blr.result import Fitted
from sklearn_blr.solvers.table import SOLVER_SPECS, SolverSpec


def _learns_a_gaussian(spec: SolverSpec) -> bool:
    return not spec.is_stochastic or (spec.has_posterior and spec.family is MeanField)


def can_stream(estimator: Any) -> bool:
    """An unknown solver passes, to be refused with the other parameters."""
    solver = estimator.solver
    spec = spec_of(SOLVERS.get(solver) if isinstance(solver, str) else type(solver))
    if spec and not (_learns_a_gaussian(spec) or spec.is_online):
        raise AttributeError(
            f"partial_fit updates a Gaussian posterior, which solver={spec.name!r} does not "
            "learn. Use solver='auto' or 'ivon', or warm_start=True with fit."
        )
    return True


def _structure(model: Fitted | Settings, likelihood: Likelihood) -> dict[str, Any]:
    """The parameters that a stream cannot change, and its solver. None is not decided yet."""
    if isinstance(model, Settings):
        names = (model.traits.name, model.solver.name, model.fit_intercept)
        covariance_type = model.covariance_type
    else:
        names = (model.traits.name, model.solver, model.scaling.intercept)
        covariance_type = model.covariance_type if model.inner_mean is None else None
    return dict(zip(("likelihood", "solver", "fit_intercept"), names, strict=True)) | {
        "likelihood__quantile": getattr(likelihood, "quantile", None),
        "hidden_layer_sizes": model.hidden_layer_sizes,
        "activation": model.activation if model.hidden_layer_sizes else None,
        "covariance_type": covariance_type,
    }


def _stream_settings(
    settings: Settings, last: dict[str, Any], n_rows: int, n_features: int, n_classes: int
) -> Settings:
    """What is "auto" stays as in the `last` structure, which is empty at the start."""
    settings = replace(settings, is_stream=True)
    if not last:
        return choose(settings, max(n_rows, NETWORK_ROWS), n_features, n_classes)
    if settings.solver_is_auto:
        settings = replace(with_solver(settings, last["solver"]), solver_is_auto=False)
    if settings.covariance_type is None and not settings.solver.is_online:
        settings = replace(settings, covariance_type=last["covariance_type"])
    return choose(settings, n_rows, n_features, n_classes)


def _refuse_change(last: dict[str, Any], new: dict[str, Any]) -> None:
    """Solvers that learn a Gaussian can go on from one another, and an online one from itself."""
    for name, old in last.items():
        suits = old in (None, new[name])
        if name == "solver" and not SOLVER_SPECS[new[name]].is_online:
            suits = _learns_a_gaussian(SOLVER_SPECS[old])
        if not suits:
            raise ValueError(
                f"partial_fit cannot go on from a model that was fitted with {name}={old!r}. Call "
                "fit, or start from a clone."
            )


@dataclass(frozen=True)
class Pending:
    """The posterior of a stream, which is only worked out if it is asked for."""

    publish: Callable[[Fitted, Likelihood, str], Any]
    stream: Stream
    settings: Settings
    likelihood: Likelihood
    dtype: str
    device: Device

    @cached_property
    def model(self) -> Any:
        """An object with the fitted attributes."""
        with np.errstate(all="ignore"), self.device.active():
            fitted = self.stream.posterior(self.settings, self.device)
        return self.publish(fitted, self.likelihood, self.dtype)


class StreamingEstimator(BLREstimator):
    def _stream_classes(
        self, y: Array, classes: Any, settings: Settings, *, is_first: bool
    ) -> Settings:
        """As `_learn_classes`."""
        return settings

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        with state.all_or_nothing(self):
            (likelihood, settings), device = self._read_parameters(), resolve_device(self.device, X)
            is_first, old_exposure = not self._is_fitted, self._exposure_index
            X, settings = self._read_columns(X, settings, reset=is_first)
            if not is_first and old_exposure != self._exposure_index:
                raise ValueError("exposure_col has changed. Call fit, or start from a clone.")
            check_values(self, X)
            y = check_target(self, y, X.shape[0])
            weight = check_weights(sample_weight, X.shape[0], may_be_zero=not is_first)
            settings = self._stream_classes(y, classes, settings, is_first=is_first)
            y, weight = self._encode_target(y, weight, settings.traits, settings.class_weights)
            with device.active():
                rows = self._rows(X, y, weight, device)
                stream, settings = self._continued(likelihood, settings, rows)
                if not rows.total_weight:
                    check_weights(weight, rows.n_rows, may_be_zero=not is_first)
                    return self
                self._stream = stream.including(rows, settings)
            self._defer(settings, likelihood, result_dtype(X), device)
        return self

    def _continued(
        self, likelihood: Likelihood, settings: Settings, rows: Rows
    ) -> tuple[Stream, Settings]:
        """The stream so far, or one that starts from the last `fit` or from nothing."""
        stream, fitted, last = vars(self).get("_stream"), None, dict[str, Any]()
        if stream is not None:
            last = stream.structure
        elif self._is_fitted:
            fitted = self._predictor.fitted
            last = _structure(fitted, self.likelihood_)
        settings = _stream_settings(
            settings, last, rows.n_rows, rows.X.shape[1], settings.n_classes
        )
        _refuse_change(last, structure := _structure(settings, likelihood))
        return stream or Stream.after(fitted, structure, settings), settings

    def _defer(
        self, settings: Settings, likelihood: Likelihood, dtype: str, device: Device
    ) -> None:
        for name in state.PUBLISHED:
            self.__dict__.pop(name, None)
        self._pending = Pending(self._published, self._stream, settings, likelihood, dtype, device)

    @classmethod
    def _published(cls, fitted: Fitted, likelihood: Likelihood, dtype: str) -> Self:
        """An object with the fitted attributes, and no others."""
        model = cls.__new__(cls)
        model._publish(fitted, with_learnt_values(likelihood, fitted.likelihood), dtype)
        return model

    def __getattr__(self, name: str) -> Any:
        if name in state.PUBLISHED and "_pending" in vars(self):
            return getattr(self._pending.model, name)
        return object.__getattribute__(self, name)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        super().__setstate__(stored)
        if "_stream" in vars(self) and not self._is_fitted:  # Its weights were still undetermined.
            likelihood, settings = self._read_parameters()
            sizes = (1, self._stream.recent[0].X.shape[1], len(getattr(self, "classes_", ())))
            settings = _stream_settings(with_groups(settings, read_groups(self)), {}, *sizes)
            self._defer(settings, likelihood, "float64", HOST)
