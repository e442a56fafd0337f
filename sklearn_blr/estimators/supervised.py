"""What the regressor and the classifier share: `fit`, `partial_fit` and their fitted state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import HOST, Array, Device, checks, device_of, resolve_device
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.data import Rows, Source
from sklearn_blr.data.dask import is_dask, stand_in
from sklearn_blr.data.scaling import Scaling, scaling_of
from sklearn_blr.data.table import Table
from sklearn_blr.estimators import state
from sklearn_blr.estimators.attributes import as_kept, fitted_attributes, output_dtype
from sklearn_blr.estimators.base import BLREstimator, device_for
from sklearn_blr.estimators.dask import example_row, observe_partitions, read_partitions
from sklearn_blr.estimators.streaming import DeferredAttributes, stream_to_continue
from sklearn_blr.estimators.validation.inputs import (
    check_columns,
    check_features,
    check_target,
    check_values,
    check_weights,
    refuse_tiny_columns,
    refuse_values,
    result_dtype,
)
from sklearn_blr.estimators.validation.parameters import (
    PRIORS,
    check_prior_columns,
    read_settings,
)
from sklearn_blr.estimators.validation.reserved import (
    feature_names,
    reserved_columns,
    reserved_positions,
    split_reserved,
)
from sklearn_blr.estimators.validation.targets import refuse_one_sided, with_known
from sklearn_blr.estimators.validation.terms import (
    check_batch,
    learn_encoding,
    needs_encoding,
    with_priors,
)
from sklearn_blr.inference.fit import fit
from sklearn_blr.inference.integration import integrate
from sklearn_blr.inference.large.choice import with_large_structure
from sklearn_blr.inference.online import online_scaling
from sklearn_blr.inference.plan import plan
from sklearn_blr.inference.prior import prior_result
from sklearn_blr.inference.problem import Problem, build_problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream import Stream
from sklearn_blr.inference.stream.plan import plan_stream
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.likelihoods.registry import (
    built_in,
    read_likelihood,
    traits_of,
    with_learnt_values,
)
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.models.new_levels import NewRows
from sklearn_blr.models.outputs import NonFiniteOutput
from sklearn_blr.predictive.calibration import calibrated
from sklearn_blr.result import FitResult
from sklearn_blr.solvers.table import SOLVERS
from sklearn_blr.terms.observed import Observed


class PreparedFit(NamedTuple):
    """Everything that a fit needs, once the parameters and the rows have been validated."""

    problem: Problem
    start: FitResult | None  # The previous result, for a warm start.
    likelihood: Likelihood  # As the user gave it, before anything is learnt.
    dtype: str  # That of X.
    X: Array  # As `check_features` returns it.


class SupervisedEstimator(BLREstimator):
    """An estimator whose fit is a `FitResult`.

    A subclass lists its parameters, encodes the target, and predicts.
    """

    _for_classes: ClassVar[bool]
    _needed_to_predict = ("_result", "solver_")
    _result: FitResult
    _dtype: str
    # A user's subclass may have a constructor that does not pass these parameters on.
    half_life: float | None = None
    terms: Any = None

    # What a subclass defines.

    def _learn_classes(self, y: Array, weight: Array | None, settings: Settings) -> Settings:
        """Find a classifier's classes, and return the settings with their number and weights."""
        return settings

    def _read_order(self, y: Any, settings: Settings) -> Settings:
        """Return the settings with any order of the classes that the user's own y declares."""
        return settings

    def _stream_classes(
        self, y: Array, classes: Any, settings: Settings, *, is_first: bool
    ) -> Settings:
        """Do for one batch of `partial_fit` what `_learn_classes` does for `fit`."""
        return settings

    def _class_weights(self, y: Array, weight: Array | None) -> Array | None:
        """Return the weight of each fitted class, if a classifier has any."""
        return None

    def _encode_target(
        self, y: Array, weight: Array | None, traits: Traits, class_weights: Array | None
    ) -> tuple[Array, Array | None]:
        """Return y as float64, and each row's weight with that of its class multiplied in."""
        raise NotImplementedError

    def _distribution(self, X: Array) -> Any:
        """Return what `predict_dist` returns, for an X that has been validated."""
        raise NotImplementedError

    # Parameters.

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn.

        A likelihood, prior or solver that is given by name takes nested parameters too.
        """
        classes: dict[str, Any] = {
            "likelihood": built_in(for_classes=self._for_classes),
            "prior": PRIORS,
            "solver": SOLVERS,
        }
        for name in {key.partition("__")[0] for key in params if "__" in key} & classes.keys():
            if isinstance(value := params.get(name, getattr(self, name)), str):
                params[name] = checks.component(name, value, classes[name])
        return super().set_params(**params)

    def _read_parameters(self) -> tuple[Likelihood, Settings]:
        """Validate the parameters that do not depend on the data."""
        likelihood = read_likelihood(self.likelihood, for_classes=self._for_classes)
        return likelihood, read_settings(self, likelihood, for_classes=self._for_classes)

    @property
    def _traits(self) -> Traits | None:
        """The traits of the `likelihood` parameter, or None if it is invalid.

        Tags and `hasattr` read this, and they must not raise: only `fit` reports a bad parameter.
        """
        return traits_of(self.likelihood, for_classes=self._for_classes)

    @property
    def _link(self) -> str | None:
        """The link of the fitted model or, before a fit, that of the `likelihood` parameter."""
        if "_deferred" in vars(self):
            return self._deferred.settings.traits.link
        if self._is_fitted:
            return self._result.traits.link
        return traits.link if (traits := self._traits) else None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    # Fitting.

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the posterior. If this fails or is interrupted, the estimator is left as it was.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n, n_features)
            It may be CuPy's or Dask's, and so may y and the weights.
        y : array of shape (n,)
        sample_weight : array of shape (n,), default=None
            A weight counts as that many copies of the row.
        """
        with state.all_or_nothing(self), self._preparing(X, y, sample_weight) as prepared:
            self._fit_prepared(prepared)
        return self

    def _fit_prepared(self, prepared: PreparedFit) -> None:
        problem = prepared.problem
        result = fit(problem, prepared.start)
        result = integrate(result, problem.settings, problem)
        if problem.settings.calibrates:
            result = calibrated(result, problem.rows)
        self._set_new_result(result, prepared)

    @contextmanager
    def _preparing(
        self, X: Any, y: Any, sample_weight: Any, *, keeps_full: bool = False
    ) -> Iterator[PreparedFit]:
        """Validate everything and plan the fit. Yield it with its device as the current one.

        With `keeps_full`, no structure for large models replaces a full covariance.
        """
        likelihood, settings = self._read_parameters()
        settings, device = self._read_order(y, settings), device_for(self.device, X)
        previous = self._result if self.warm_start and self._is_fitted else None
        previous_columns = previous and self._model_columns
        checked, settings = self._read_columns(X, settings, reset=previous is None, encodes=True)
        if previous is not None:
            _check_warm_start(previous, settings)
            is_same_likelihood = settings.likelihood.is_like(previous.likelihood)
            if not is_same_likelihood or previous_columns != self._model_columns:
                previous = None
        with device.active():
            if is_dask(X):
                rows, scaling, settings = self._read_dask(X, y, sample_weight, settings)
            else:
                rows, scaling, settings = self._read_memory(
                    checked, y, sample_weight, settings, device
                )
            refuse_tiny_columns(self, scaling.columns)
            if settings.traits.has_bounds:
                refuse_one_sided(rows)
            if settings.solver.is_online:
                scaling = online_scaling(scaling, settings, previous)
            elif settings.covariance_is_auto and not (
                keeps_full and settings.covariance_type == "full"
            ):
                settings = with_large_structure(settings, rows, scaling)
            problem = build_problem(rows, scaling, settings)
            yield PreparedFit(problem, previous, likelihood, result_dtype(checked), checked)

    def _read_columns(
        self, X: Any, settings: Settings, *, reset: bool, encodes: bool
    ) -> tuple[Array, Settings]:
        """Return X as an array, and the settings with the parameters that name its columns.

        `reset` records the columns, and `encodes` learns their encoding anew. Of a Dask X, only a
        made-up row is returned.
        """
        is_lazy = is_dask(X) and not settings.is_stream
        checked = stand_in(X) if is_lazy else X
        if encodes:
            self.__dict__.pop("_encoding", None)
        learns = encodes and needs_encoding(self, checked)
        if learns:
            check_columns(self, checked, reset=reset)
        else:
            checked = check_features(self, checked, reset=reset)
        if hasattr(self, "exposure_col"):
            self.__dict__.update(reserved_positions(self, settings.traits))
        check_prior_columns(self, settings.prior_precision)
        if learns:

            def observe(function: Callable[[Table], Observed]) -> Observed:
                return observe_partitions(X, function) if is_lazy else function(Table.of(X))

            self._encoding = learn_encoding(self, settings, observe)
            checked = check_features(self, example_row(self, X) if is_lazy else X, reset=False)
        return checked, with_priors(self, settings)

    @property
    def _model_columns(self) -> tuple[Any, ...]:
        """What must be equal for one fit's weights to mean the same as another's."""
        encoding = self._encoding
        return reserved_columns(self), encoding and (
            encoding.terms,
            encoding.width,
            encoding.names(),
        )

    @property
    def _n_features(self) -> int:
        """The number of the model's columns, which have weights. An exposure has none."""
        if self._encoding is not None:
            return self._encoding.width
        return len(feature_names(self, range(self.n_features_in_)))

    @property
    def coef_names_(self) -> Array:
        """The name of each entry of `coef_`."""
        self.coef_  # noqa: B018 - This raises the error of an unfitted model, or of a network.
        if self._encoding is not None:
            return np.array(self._encoding.names(), dtype=object)
        unnamed = (f"x{index}" for index in range(self.n_features_in_))
        return np.array(feature_names(self, getattr(self, "feature_names_in_", unnamed)), object)

    def _read_memory(
        self, X: Array, y: Any, weight: Any, settings: Settings, device: Device
    ) -> tuple[Source, Scaling, Settings]:
        """Return rows that are in memory, their scaling, and the planned settings."""
        y, weight = check_target(self, y, X.shape[0]), check_weights(weight, X.shape[0])
        settings = self._learn_classes(y, weight, settings)
        y, weight = self._encode_target(y, weight, settings.traits, settings.class_weights)
        settings = plan(settings, X.shape[0], self._n_features, settings.n_classes)
        rows = self._rows(X, y, weight, device, settings.traits)
        scaling = scaling_of(rows, settings.traits.link, settings.fit_intercept)
        if not np.isfinite(scaling.columns.variance).all():
            refuse_values(self, X)
        return rows, scaling, settings

    def _read_dask(
        self, X: Any, y: Any, weight: Any, settings: Settings
    ) -> tuple[Source, Scaling, Settings]:
        """Return rows that are in Dask partitions, their scaling, and the planned settings."""
        settings = replace(settings, is_partitioned=True)
        plan(settings, 1, self._n_features, 0)  # Refuse what it can before any row is read.
        rows, scaling, settings = read_partitions(
            self, settings, X, y, weight, device_for(self.device, X)
        )
        return rows, scaling, plan(settings, rows.n_rows, self._n_features, settings.n_classes)

    def _rows(
        self, X: Array, y: Array, weight: Array | None, device: Device, traits: Traits
    ) -> Rows:
        """Return validated arrays as `Rows` on `device`. An X that has no room stays put."""
        X, known = split_reserved(self, X, traits)
        y, offset = with_known(device.move(y), known.to(device), traits)
        return Rows(
            device.move_if_room(X), y, None if weight is None else device.move(weight), offset
        )

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        """Add one batch of rows to the stream, or leave the estimator as it was."""
        with state.all_or_nothing(self):
            likelihood, settings = self._read_parameters()
            settings, device = self._read_order(y, settings), resolve_device(self.device, X)
            is_first = not self._is_fitted
            reserved = reserved_columns(self)
            raw, settings = X, replace(settings, is_stream=True)
            X, settings = self._read_columns(X, settings, reset=is_first, encodes=is_first)
            if not is_first:
                check_batch(self, raw)
            if not is_first and (changed := reserved.items() ^ reserved_columns(self).items()):
                raise ValueError(
                    f"{changed.pop()[1]} has changed. Call fit, or start from a clone."
                )
            check_values(self, X)
            y = check_target(self, y, X.shape[0])
            weight = check_weights(sample_weight, X.shape[0], may_be_zero=not is_first)
            settings = self._stream_classes(y, classes, settings, is_first=is_first)
            y, weight = self._encode_target(y, weight, settings.traits, settings.class_weights)
            with device.active():
                rows = self._rows(X, y, weight, device, settings.traits)
                stream, settings = stream_to_continue(self, likelihood, settings, rows)
                if not rows.total_weight:  # Class weights may have set every weight to zero.
                    check_weights(weight, rows.n_rows, may_be_zero=not is_first)
                    return self
                self._stream = stream.including(rows, settings)
            self._defer_attributes(settings, likelihood, result_dtype(X), device)
        return self

    # Fitted attributes.

    @property
    def _is_fitted(self) -> bool:
        return "_result" in vars(self) or "_deferred" in vars(self)

    def _set_new_result(self, result: FitResult, prepared: PreparedFit) -> None:
        """Take the result of `fit`, which ends any stream."""
        self.__dict__.pop("_stream", None)
        likelihood = with_learnt_values(prepared.likelihood, result.likelihood)
        self._set_fitted_attributes(result, likelihood, prepared.dtype)

    def _set_fitted_attributes(self, result: FitResult, likelihood: Likelihood, dtype: str) -> None:
        """Set every attribute that `result` implies, in place of those of an earlier fit."""
        self._drop_fitted_attributes()
        self.__dict__.update(fitted_attributes(as_kept(result), likelihood, dtype, self._encoding))

    def _defer_attributes(
        self, settings: Settings, likelihood: Likelihood, dtype: str, device: Device
    ) -> None:
        """Let `__getattr__` supply the stream's attributes, in place of any earlier ones."""
        self._drop_fitted_attributes()
        self._deferred = DeferredAttributes(
            self._stream, settings, likelihood, dtype, device, self._encoding
        )

    def _drop_fitted_attributes(self) -> None:
        for name in state.FROM_RESULT:
            self.__dict__.pop(name, None)

    def __getattr__(self, name: str) -> Any:
        deferred = vars(self).get("_deferred")
        if deferred is not None and name in state.FROM_RESULT:
            with suppress(KeyError):
                return deferred.including(name)[name]
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return state.export(self)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state.restore(self, stored)
        if "_stream" in vars(self) and not self._is_fitted:
            # The stream was saved before its rows determined the weights, so it has no result.
            self._defer_attributes(*self._loaded_settings(), "float64", HOST)

    def _loaded_settings(self) -> tuple[Settings, Likelihood]:
        """Return the settings that a loaded stream goes on with, and the public likelihood."""
        likelihood, settings = self._read_parameters()
        classes = getattr(self, "classes_", np.zeros(0))
        ranks = getattr(self, "_class_ranks", None)
        settings = replace(
            settings, class_weights=self._class_weights(classes, None), class_ranks=ranks
        )
        settings = with_priors(self, settings)
        structure = self._stream.structure
        return plan_stream(settings, structure, 1, self._n_features, classes.size), likelihood

    def _stream_without_rows(self) -> Stream | None:
        """Return any stream as it is saved."""
        if "_deferred" in vars(self):
            return self._deferred.saved_stream
        stream = vars(self).get("_stream")
        if stream is None or not stream.recent:
            return stream
        with np.errstate(all="ignore"):  # A file of format 3 had these rows.
            return stream.without_rows(self._loaded_settings()[0])

    # Prediction.

    @contextmanager
    def _predicting(self, X: Any, *, with_uncertainty: bool = False) -> Iterator[Array]:
        """Yield the validated X, with its device as the current one.

        X is not scanned for NaN and infinity, which would cost as much as the prediction. They show
        in the outputs, and only then is X searched for the column to name.
        """
        if not self._is_fitted:
            check_is_fitted(self, "_result")
        X = check_features(self, X, reset=False)
        if with_uncertainty:
            self._warn_without_posterior()
        try:
            with np.errstate(all="ignore"), device_of(X).active():
                yield X
        except NonFiniteOutput:
            refuse_values(self, X)

    def _or_prior(self, X: Any, n_classes: int = 0) -> Self:
        """Return the estimator or, if it has seen no row, a copy whose posterior is the prior."""
        if self._is_fitted:
            return self
        model = object.__new__(type(self))
        model.__dict__.update(vars(self))
        if needs_encoding(self, X):
            raise NotFittedError(
                "The priors of terms and categorical columns depend on the rows, so there is "
                "nothing to draw from yet. Call fit or partial_fit first."
            )
        settings = model._read_columns(X, model._read_parameters()[1], reset=True, encodes=False)[1]
        settings = plan_stream(settings, {}, 1, model._n_features, n_classes)
        model._result = prior_result(settings, model._n_features)
        return model

    def _new_rows(self, X: Any) -> list[NewRows] | None:
        """Return the rows of the user's X that have new levels, or None if there are no terms."""
        return None if self._encoding is None else list(self._encoding.new_rows(Table.of(X)))

    def _result_dtype(self, X: Array) -> str:
        """Return the dtype of predictions for X."""
        return output_dtype(self._result, result_dtype(X))

    def _warn_without_posterior(self) -> None:
        if not self._result.has_posterior:
            warn_caller(
                f"solver={self.solver_!r} learns no posterior, so its epistemic uncertainty is "
                "zero. Use solver='ivon', or 'auto', for one that does.",
                UserWarning,
            )


def _check_warm_start(previous: FitResult, settings: Settings) -> None:
    """Refuse a warm start from or to a network, if the architecture has changed."""
    model = previous.model
    earlier = {
        "hidden_layer_sizes": model.sizes[1:-1],
        "activation": model.activation,
        "fit_intercept": model.biases,
    }
    for name, old in earlier.items():
        if (settings.hidden_layer_sizes or not model.is_linear) and old != getattr(settings, name):
            raise ValueError(
                f"warm_start=True needs the network of the last fit, which had {name}={old!r}. "
                "Set warm_start=False to start afresh."
            )
