"""What the regressor and the classifier share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import Array, place_of, resolve_device
from sklearn_blr.caller import warn_caller
from sklearn_blr.estimators import state
from sklearn_blr.estimators.inputs import (
    check_features,
    check_target,
    check_weights,
    refuse_tiny_columns,
    refuse_values,
    result_dtype,
)
from sklearn_blr.estimators.parameters import (
    PRIORS,
    SOLVERS,
    check_prior_columns,
    component,
    read_settings,
)
from sklearn_blr.fitting import driver
from sklearn_blr.fitting.choice import choose
from sklearn_blr.fitting.fitted import Fitted
from sklearn_blr.fitting.problem import Problem, Scaling, pose
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.models.columns import column_statistics
from sklearn_blr.predictive.arguments import check_levels
from sklearn_blr.predictors import NonFiniteOutput, Predictor, predictor_for
from sklearn_blr.predictors.network import NetworkPredictor
from sklearn_blr.sources import Rows


class Posed(NamedTuple):
    """All that a fit needs, checked."""

    problem: Problem
    settings: Settings
    previous: Fitted | None
    likelihood: BaseEstimator
    dtype: str


class BLREstimator(BaseEstimator):
    """Subclasses list their parameters, encode the target and predict."""

    _likelihoods: ClassVar[dict[str, type[BaseEstimator]]]
    _predictor: Predictor

    def _encode_target(self, y: Array, weight: Array | None) -> tuple[Array, Array | None, int]:
        """y as float64, the rows' final weights, and the number of classes or 0."""
        raise NotImplementedError

    def _distribution(self, X: Array) -> Any:
        """`predict_dist` for rows that have been checked."""
        raise NotImplementedError

    def _shape_coefficients(self, coefficients: Array, intercepts: Array) -> tuple[Array, Any]:
        return coefficients, intercepts

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A part that is given by name takes nested parameters too."""
        parts: dict[str, Any] = {
            "likelihood": self._likelihoods,
            "prior": PRIORS,
            "solver": SOLVERS,
        }
        for name in {key.partition("__")[0] for key in params if "__" in key} & parts.keys():
            if isinstance(value := params.get(name, getattr(self, name)), str):
                params[name] = component(name, value, parts[name])
        return super().set_params(**params)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the posterior. If this fails or is interrupted, the estimator is left as it was.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n, n_features)
        y : array of shape (n,)
        sample_weight : array of shape (n,), default=None
            A weight counts as that many copies of the row.
        """
        before = dict(vars(self))
        try:
            with np.errstate(all="ignore"):  # Results are checked, and bad steps are rejected.
                self._fit(X, y, sample_weight)
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        with self._posing(X, y, sample_weight) as posed:
            self._adopt(driver.fit(posed.problem, posed.settings, posed.previous), posed)

    @contextmanager
    def _posing(self, X: Any, y: Any, sample_weight: Any) -> Iterator[Posed]:
        """Check the parameters and the rows, and make the fit's device current."""
        likelihood = component("likelihood", self.likelihood, self._likelihoods)
        settings = read_settings(self, likelihood)
        place = resolve_device(self.device, X)
        previous = None
        if self.warm_start and "_predictor" in vars(self):
            previous = self._predictor.fitted
            _check_warm_start(previous, settings)
        X = check_features(self, X, reset=previous is None)
        n_rows, n_features = X.shape
        check_prior_columns(self, settings.prior_precision)
        y, weight = check_target(self, y, n_rows), check_weights(sample_weight, n_rows)
        y, weight, n_classes = self._encode_target(y, weight)
        settings = choose(settings, n_rows, n_features, n_classes)

        with place.active():
            rows = Rows(
                X if sparse.issparse(X) else place.move(X),
                place.move(y),
                None if weight is None else place.move(weight),
            )
            columns = column_statistics(rows)
            if not np.isfinite(columns.variance).all():
                refuse_values(self, X)
            refuse_tiny_columns(self, columns)
            target = None if n_classes else column_statistics(replace(rows, X=rows.y[:, None]))
            scaling = Scaling(columns, target, settings.fit_intercept)
            problem = pose(rows, scaling, n_classes, settings)
            yield Posed(problem, settings, previous, likelihood, result_dtype(X))

    def _adopt(self, fitted: Fitted, posed: Posed) -> None:
        likelihood = clone(posed.likelihood)
        if not fitted.n_classes and posed.settings.noise_scale is None:
            likelihood.scale = float(fitted.scaling.target_scale / np.sqrt(fitted.noise_precision))
        self._publish(fitted, likelihood, posed.dtype)

    def _publish(self, fitted: Fitted, likelihood: BaseEstimator, dtype: str) -> None:
        """Set every fitted attribute that the record implies, and drop those of another model."""
        for name in state.PUBLISHED:
            self.__dict__.pop(name, None)
        self._predictor, self._dtype = predictor_for(fitted), dtype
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
        if "_predictor" not in vars(self):
            check_is_fitted(self, "_predictor")
        X = check_features(self, X, reset=False)
        if spread:
            self._warn_without_posterior()
        place = place_of(X)
        try:
            with np.errstate(all="ignore"), place.active():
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return state.export(self)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state.restore(self, stored)


def _plain(precision: Array | dict[str, Array]) -> Any:
    if isinstance(precision, dict):
        return {label: _plain(value) for label, value in precision.items()}
    return precision.copy() if precision.ndim else float(precision)


def _check_warm_start(previous: Fitted, settings: Settings) -> None:
    for name in ("hidden_layer_sizes", "activation", "fit_intercept"):
        old = previous.scaling.intercept if name == "fit_intercept" else getattr(previous, name)
        has_layers = previous.hidden_layer_sizes or settings.hidden_layer_sizes
        if has_layers and old != getattr(settings, name):
            raise ValueError(
                f"warm_start=True needs the network of the last fit, which had {name}={old!r}. "
                "Set warm_start=False to start afresh."
            )


def requested_quantiles(quantiles: Any, return_std: bool) -> Array | None:
    if quantiles is None:
        return None
    if return_std:
        raise ValueError("Ask for return_std or for quantiles, not both. predict_dist gives both.")
    return check_levels(quantiles, "quantiles").reshape(-1)
