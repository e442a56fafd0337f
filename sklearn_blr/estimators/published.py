"""An estimator once it is fitted: its attributes, the start of every prediction, and its state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import Array, device_of
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.estimators import state
from sklearn_blr.estimators.validation.inputs import (
    check_features,
    refuse_values,
    result_dtype,
)
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.models.outputs import NonFiniteOutput
from sklearn_blr.posterior import Posterior, mean_layers
from sklearn_blr.result import FitResult


class FittedEstimator(BaseEstimator):
    _result: FitResult
    _exposure_index: int | None = None
    _needed_to_predict = ("_result", "solver_")

    @property
    def _is_fitted(self) -> bool:
        """A stream's posterior may still be pending."""
        return "_result" in vars(self) or "_pending" in vars(self)

    def _result_dtype(self, X: Array) -> str:
        return self._fitting_dtype(result_dtype(X))

    def _fitting_dtype(self, dtype: str) -> str:
        """Return `dtype`, unless it is float32 and that would round the model's intervals."""
        return "float64" if dtype == "float32" and not self._result.suits_float32 else dtype

    def _distribution(self, X: Array) -> Any:
        """`predict_dist` for rows that have been checked."""
        raise NotImplementedError

    def _shape_coefficients(self, coefficients: Array, intercepts: Array) -> tuple[Array, Any]:
        return coefficients, intercepts

    def _set_fitted_attributes(self, result: FitResult, likelihood: Likelihood, dtype: str) -> None:
        """Set every attribute that the `result` implies, and drop those of another model."""
        for name in state.PUBLISHED:
            self.__dict__.pop(name, None)
        self._set_posterior(result, dtype)
        if not result.model.is_linear:
            layers = list(map(self._split, mean_layers(result), result.model.sizes))
            self.coefs_, self.intercepts_ = [w.T for w, _ in layers], [b for _, b in layers]
        diagnostics = result.diagnostics
        self.prior_precision_ = _plain(result.only.prior.reported)
        self.likelihood_ = likelihood
        self.solver_ = result.solver
        self.covariance_type_ = result.covariance_type
        self.elbo_ = diagnostics.elbo
        self.loss_curve_ = diagnostics.loss_curve.tolist()
        self.n_iter_ = len(self.loss_curve_)
        self.n_rejected_steps_ = diagnostics.n_rejected
        self.converged_ = diagnostics.converged

    def _set_posterior(self, result: FitResult, dtype: str) -> None:
        """Set what predictions read, and the attributes that describe the weights."""
        self._result = result
        self._dtype = self._fitting_dtype(dtype)
        self.posterior_ = Posterior(result)
        if result.model.is_linear:
            width, n_features = result.scaling.design.width, result.model.sizes[0]
            (self.coef_, self.intercept_), (self.coef_std_, self.intercept_std_) = (
                self._shape_coefficients(*self._split(part.reshape(-1, width), n_features))
                for part in (self.posterior_.mean, self.posterior_.centered_std)
            )

    def _split(self, layer: Array, n_inputs: int) -> tuple[Array, Array]:
        """The biases are zero without an intercept."""
        slopes, biases = layer[:, :n_inputs], layer[:, n_inputs:].sum(axis=1)
        return slopes.astype(self._dtype), biases.astype(self._dtype)

    @contextmanager
    def _predicting(self, X: Any, *, spread: bool = False) -> Iterator[Array]:
        """Check X, make its device current, and explain any output that is not finite."""
        if not self._is_fitted:
            check_is_fitted(self, "_result")
        X = check_features(self, X, reset=False)
        if spread:
            self._warn_without_posterior()
        device = device_of(X)
        try:
            with np.errstate(all="ignore"), device.active():
                yield X
        except NonFiniteOutput:
            refuse_values(self, X)

    def _warn_without_posterior(self) -> None:
        if not self._result.has_posterior:
            warn_caller(
                f"solver={self.solver_!r} learns no posterior, so its epistemic uncertainty is "
                "zero. Use solver='ivon', or 'auto', for one that does.",
                UserWarning,
            )

    def __getstate__(self) -> dict[str, Any]:
        return state.export(self)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state.restore(self, stored)


def _plain(precision: Array | dict[str, Array]) -> Any:
    if isinstance(precision, dict):
        return {label: _plain(value) for label, value in precision.items()}
    return precision.copy() if precision.ndim else float(precision)
