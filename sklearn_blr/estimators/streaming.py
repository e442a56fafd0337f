"""`partial_fit`: its checks, its settings, and attributes that wait until they are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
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
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream import Stream
from sklearn_blr.inference.stream.plan import (
    learns_a_gaussian,
    plan_stream,
    refuse_change,
    structure_of_result,
    structure_of_settings,
)
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.likelihoods.registry import with_learnt_values
from sklearn_blr.result import FitResult


def can_stream(estimator: Any) -> bool:
    """An unknown solver passes, to be refused with the other parameters."""
    solver = estimator.solver
    spec = spec_of(SOLVERS.get(solver) if isinstance(solver, str) else type(solver))
    if spec and not (learns_a_gaussian(spec) or spec.is_online):
        raise AttributeError(
            f"partial_fit updates a Gaussian posterior, which solver={spec.name!r} does not "
            "learn. Use solver='auto' or 'ivon', or warm_start=True with fit."
        )
    return True


@dataclass(frozen=True)
class Pending:
    """The posterior of a stream, which is only worked out if it is asked for."""

    publish: Callable[[FitResult, Likelihood, str], Any]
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
            fitted = self._result
            last = structure_of_result(fitted, self.likelihood_)
        settings = plan_stream(settings, last, rows.n_rows, rows.X.shape[1], settings.n_classes)
        refuse_change(last, structure := structure_of_settings(settings, likelihood))
        return stream or Stream.after(fitted, structure, settings), settings

    def _defer(
        self, settings: Settings, likelihood: Likelihood, dtype: str, device: Device
    ) -> None:
        for name in state.PUBLISHED:
            self.__dict__.pop(name, None)
        self._pending = Pending(self._published, self._stream, settings, likelihood, dtype, device)

    @classmethod
    def _published(cls, fitted: FitResult, likelihood: Likelihood, dtype: str) -> Self:
        """An object with the fitted attributes, and no others."""
        model = cls.__new__(cls)
        model._set_fitted_attributes(
            fitted, with_learnt_values(likelihood, fitted.likelihood), dtype
        )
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
            settings = plan_stream(with_groups(settings, read_groups(self)), {}, *sizes)
            self._defer(settings, likelihood, "float64", HOST)
