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
from sklearn_blr.predictors import NonFiniteOutput, Predictor, predictor_for
from sklearn_blr.predictors.network import NetworkPredictor
from sklearn_blr.result import Fitted


class FittedEstimator(BaseEstimator):
    _predictor: Predictor
    _exposure_index: int | None = None
    _needed_to_predict = ("_predictor", "solver_")

    @property
    def _is_fitted(self) -> bool:
        """A stream's posterior may still be pending."""
        return "_predictor" in vars(self) or "_pending" in vars(self)

    def _result_dtype(self, X: Array) -> str:
        return self._predictor.result_dtype(result_dtype(X))

    def _distribution(self, X: Array) -> Any:
        """`predict_dist` for rows that have been checked."""
        raise NotImplementedError

    def _shape_coefficients(self, coefficients: Array, intercepts: Array) -> tuple[Array, Any]:
        return coefficients, intercepts

    def _publish(self, fitted: Fitted, likelihood: BaseEstimator, dtype: str) -> None:
        """Set every fitted attribute that the record implies, and drop those of another model."""
        for name in state.PUBLISHED:
            self.__dict__.pop(name, None)
        self._predictor = predictor_for(fitted)
        self._dtype = self._predictor.result_dtype(dtype)
        self._publish_posterior()
        if fitted.hidden_layer_sizes:
            assert isinstance(self._predictor, NetworkPredictor)
            layers = list(map(self._split, self._predictor.layers(), fitted.network.sizes))
            self.coefs_, self.intercepts_ = [w.T for w, _ in layers], [b for _, b in layers]
        self.prior_precision_ = _plain(fitted.prior_precision)
        self.likelihood_ = likelihood
        self.solver_ = fitted.solver
        self.covariance_type_ = fitted.covariance_type
        self.elbo_ = fitted.elbo
        self.loss_curve_ = fitted.loss_curve.tolist()
        self.n_iter_ = len(self.loss_curve_)
        self.n_rejected_steps_ = fitted.n_rejected
        self.converged_ = fitted.converged

    def _publish_posterior(self) -> None:
        fitted = self._predictor.fitted
        self.posterior_ = self._predictor.posterior()
        if not fitted.hidden_layer_sizes:
            width, n_features = fitted.scaling.design.width, fitted.network.sizes[0]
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
            check_is_fitted(self, "_predictor")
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
        if not self._predictor.has_posterior:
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
