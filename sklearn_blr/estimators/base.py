"""What the regressor and the classifier share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import HOST, Array, Place, place_of, resolve_device
from sklearn_blr.caller import warn_caller
from sklearn_blr.estimators import state
from sklearn_blr.estimators.exposure import exposure_index, split_exposure
from sklearn_blr.estimators.groups import read_groups
from sklearn_blr.estimators.inputs import (
    check_features,
    check_target,
    check_values,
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
    read_likelihood,
    read_settings,
)
from sklearn_blr.estimators.streaming import Pending, stream_settings
from sklearn_blr.fitting import driver
from sklearn_blr.fitting.choice import choose
from sklearn_blr.fitting.fitted import Fitted
from sklearn_blr.fitting.problem import Problem, pose
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.likelihoods.table import Kind, kind_of
from sklearn_blr.models.scaling import scaling_of
from sklearn_blr.predictive.arguments import check_levels
from sklearn_blr.predictors import NonFiniteOutput, Predictor, predictor_for
from sklearn_blr.predictors.network import NetworkPredictor
from sklearn_blr.sources import Rows
from sklearn_blr.streaming import Stream

F = TypeVar("F")
# scikit-learn's decorator has no annotations, and would erase those of the methods.
only_if: Callable[[Callable[[Any], bool]], Callable[[F], F]] = available_if


class Posed(NamedTuple):
    """All that a fit needs, checked."""

    problem: Problem
    settings: Settings
    previous: Fitted | None
    likelihood: BaseEstimator
    dtype: str


class BLREstimator(BaseEstimator):
    """Subclasses list their parameters, encode the target and predict."""

    _likelihoods: ClassVar[tuple[Kind, ...]]
    _predictor: Predictor
    _exposure_index: int | None = None

    def _learn_classes(self, y: Array, weight: Array | None) -> int:
        """For `fit`. Returns their number."""
        return 0

    def _stream_classes(self, y: Array, classes: Any, *, is_first: bool) -> int:
        """The same, for `partial_fit`."""
        return 0

    def _encode_target(
        self, y: Array, weight: Array | None, settings: Settings
    ) -> tuple[Array, Array | None]:
        """y as float64, and the rows' final weights."""
        raise NotImplementedError

    @property
    def _kind(self) -> Kind | None:
        """None if the likelihood is invalid, which only `fit` may complain of."""
        with suppress(ValueError):
            return kind_of(read_likelihood(self.likelihood, self._likelihoods), self._likelihoods)
        return None

    def _distribution(self, X: Array) -> Any:
        """`predict_dist` for rows that have been checked."""
        raise NotImplementedError

    def _shape_coefficients(self, coefficients: Array, intercepts: Array) -> tuple[Array, Any]:
        return coefficients, intercepts

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A part that is given by name takes nested parameters too."""
        parts: dict[str, Any] = {
            "likelihood": {kind.name: kind.parameters for kind in self._likelihoods},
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
        with self._all_or_nothing(), self._posing(X, y, sample_weight) as posed:
            self._adopt(driver.fit(posed.problem, posed.settings, posed.previous), posed)
        return self

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = dict(vars(self))
        try:
            with np.errstate(all="ignore"):  # Results are checked, and bad steps are rejected.
                yield
        except BaseException:
            self.__dict__ = before
            raise

    @property
    def _is_fitted(self) -> bool:
        """A stream's posterior may still be pending."""
        return "_predictor" in vars(self) or "_pending" in vars(self)

    def _read_parameters(self) -> tuple[BaseEstimator, Settings]:
        likelihood = read_likelihood(self.likelihood, self._likelihoods)
        return likelihood, read_settings(self, likelihood, self._likelihoods)

    def _read_columns(self, X: Any, settings: Settings, *, reset: bool) -> tuple[Array, Settings]:
        """X, and the settings with what depends on its columns."""
        X = check_features(self, X, reset=reset)
        if hasattr(self, "exposure_col"):
            self._exposure_index = exposure_index(self, settings.likelihood.link)
        check_prior_columns(self, settings.prior_precision)
        groups = read_groups(self)
        return X, settings if groups is None else replace(settings, groups=groups)

    def _rows(self, X: Array, y: Array, weight: Array | None, place: Place) -> Rows:
        """From checked arrays. A sparse X stays on the host."""
        X, offset = split_exposure(self, X)
        parts = (None if part is None else place.move(part) for part in (y, weight, offset))
        return Rows(X if sparse.issparse(X) else place.move(X), *parts)

    @contextmanager
    def _posing(self, X: Any, y: Any, sample_weight: Any) -> Iterator[Posed]:
        """Check the parameters and the rows, and make the fit's device current."""
        (likelihood, settings), place = self._read_parameters(), resolve_device(self.device, X)
        previous = self._predictor.fitted if self.warm_start and self._is_fitted else None
        old_exposure = self._exposure_index
        X, settings = self._read_columns(X, settings, reset=previous is None)
        if previous is not None:
            _check_warm_start(previous, settings)
            is_same = previous.likelihood == settings.likelihood.name
            previous = previous if is_same and old_exposure == self._exposure_index else None
        y, weight = check_target(self, y, X.shape[0]), check_weights(sample_weight, X.shape[0])
        n_classes = self._learn_classes(y, weight)
        y, weight = self._encode_target(y, weight, settings)
        n_features = X.shape[1] - (self._exposure_index is not None)
        settings = choose(settings, X.shape[0], n_features, n_classes)

        with place.active():
            rows = self._rows(X, y, weight, place)
            scaling = scaling_of(rows, settings.likelihood.link, settings.fit_intercept)
            if not np.isfinite(scaling.columns.variance).all():
                refuse_values(self, X)
            refuse_tiny_columns(self, scaling.columns)
            problem = pose(rows, scaling, settings)
            yield Posed(problem, settings, previous, likelihood, result_dtype(X))

    def _adopt(self, fitted: Fitted, posed: Posed) -> None:
        self.__dict__.pop("_stream", None)
        self._publish(fitted, _with_learnt_values(posed.likelihood, fitted), posed.dtype)

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        with self._all_or_nothing():
            (likelihood, settings), place = self._read_parameters(), resolve_device(self.device, X)
            stream, old_exposure = vars(self).get("_stream"), self._exposure_index
            is_first = stream is None and not self._is_fitted
            X, settings = self._read_columns(X, settings, reset=is_first)
            if not is_first and old_exposure != self._exposure_index:
                raise ValueError("exposure_col has changed. Call fit, or start from a clone.")
            check_values(self, X)
            y = check_target(self, y, X.shape[0])
            weight = check_weights(sample_weight, X.shape[0], may_be_zero=not is_first)
            n_classes = self._stream_classes(y, classes, is_first=is_first)
            y, weight = self._encode_target(y, weight, settings)
            with place.active():
                rows = self._rows(X, y, weight, place)
                last = None if is_first else stream.fitted if stream else self._predictor.fitted
                settings = stream_settings(settings, last, rows.n_rows, rows.X.shape[1], n_classes)
                if stream is None:
                    stream = Stream() if last is None else Stream.after(last, settings)
                if not rows.total_weight:
                    check_weights(weight, rows.n_rows, may_be_zero=not is_first)
                    return self
                self._stream = stream.including(rows, settings)
            self._defer(settings, likelihood, result_dtype(X), place)
        return self

    def _defer(
        self, settings: Settings, likelihood: BaseEstimator, dtype: str, place: Place
    ) -> None:
        for name in state.PUBLISHED:
            self.__dict__.pop(name, None)
        self._pending = Pending(self._published, self._stream, settings, likelihood, dtype, place)

    @classmethod
    def _published(cls, fitted: Fitted, likelihood: BaseEstimator, dtype: str) -> Self:
        """An object with the fitted attributes, and no others."""
        model = cls.__new__(cls)
        model._publish(fitted, _with_learnt_values(likelihood, fitted), dtype)
        return model

    def __getattr__(self, name: str) -> Any:
        if name in state.PUBLISHED and "_pending" in vars(self):
            return getattr(self._pending.model, name)
        return object.__getattribute__(self, name)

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
        if not self._is_fitted:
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
        if "_stream" in vars(self) and not self._is_fitted:  # Its weights were still undetermined.
            (likelihood, settings), n_features = (
                self._read_parameters(),
                self._stream.recent[0].X.shape[1],
            )
            settings = replace(settings, groups=read_groups(self))
            settings = stream_settings(
                settings, None, 1, n_features, len(getattr(self, "classes_", ()))
            )
            self._defer(settings, likelihood, "float64", HOST)


def _with_learnt_values(likelihood: BaseEstimator, fitted: Fitted) -> BaseEstimator:
    learnt = fitted.likelihood_parameters if fitted.likelihood != "custom" else {}
    if fitted.likelihood == "gaussian":
        learnt = {"scale": fitted.scaling.target_scale / float(np.sqrt(fitted.noise_precision))}
    unset = [name for name in learnt if getattr(likelihood, name, 0) is None]
    likelihood = clone(likelihood)
    vars(likelihood).update({name: learnt[name] for name in unset})
    return likelihood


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
