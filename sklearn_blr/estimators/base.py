"""What the regressor and the classifier share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from sklearn_blr.backend import HOST, Array, Device, checks, resolve_device
from sklearn_blr.data import Rows, Source
from sklearn_blr.data.dask import is_dask, stand_in
from sklearn_blr.data.scaling import Scaling, scaling_of
from sklearn_blr.estimators.dask import read_partitions
from sklearn_blr.estimators.published import FittedEstimator
from sklearn_blr.estimators.state import all_or_nothing
from sklearn_blr.estimators.validation.exposure import exposure_index, split_exposure
from sklearn_blr.estimators.validation.groups import read_groups, with_groups
from sklearn_blr.estimators.validation.inputs import (
    check_features,
    check_target,
    check_weights,
    refuse_tiny_columns,
    refuse_values,
    result_dtype,
)
from sklearn_blr.estimators.validation.parameters import (
    PRIORS,
    SOLVERS,
    check_prior_columns,
    read_settings,
)
from sklearn_blr.inference.fit import fit
from sklearn_blr.inference.online import online_scaling
from sklearn_blr.inference.plan import plan
from sklearn_blr.inference.problem import Problem, build_problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.likelihoods.registry import (
    built_in,
    read_likelihood,
    traits_of,
    with_learnt_values,
)
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.predictive.arguments import check_levels
from sklearn_blr.result import FitResult

F = TypeVar("F")
# scikit-learn's decorator has no annotations, and would erase those of the methods.
only_if: Callable[[Callable[[Any], bool]], Callable[[F], F]] = available_if


class Prepared(NamedTuple):
    """What a fit needs, after validation."""

    problem: Problem
    start: FitResult | None  # for a warm start
    likelihood: Likelihood
    dtype: str  # of X


class BLREstimator(FittedEstimator):
    """Subclasses list their parameters, encode the target and predict."""

    _for_classes: ClassVar[bool]
    half_life: float | None = None  # for a subclass whose constructor is older than this parameter

    def _learn_classes(self, y: Array, weight: Array | None, settings: Settings) -> Settings:
        """Find a classifier's classes, and return the settings with their number and weights."""
        return settings

    def _class_weights(self, y: Array, weight: Array | None) -> Array | None:
        """Return the weight of each fitted class, if a classifier has any."""
        return None

    def _encode_target(
        self, y: Array, weight: Array | None, traits: Traits, class_weights: Array | None
    ) -> tuple[Array, Array | None]:
        """y as float64, and the rows' final weights."""
        raise NotImplementedError

    @property
    def _traits(self) -> Traits | None:
        """Those of the `likelihood` parameter, or None if it is invalid, as only `fit` may say."""
        return traits_of(self.likelihood, for_classes=self._for_classes)

    @property
    def _link(self) -> str | None:
        """The link of the fitted model or, before a fit, that of the `likelihood` parameter."""
        if "_pending" in vars(self):
            return self._pending.settings.traits.link
        if self._is_fitted:
            return self._result.traits.link
        return kind.link if (kind := self._traits) else None

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A part that is given by name takes nested parameters too."""
        parts: dict[str, Any] = {
            "likelihood": built_in(for_classes=self._for_classes),
            "prior": PRIORS,
            "solver": SOLVERS,
        }
        for name in {key.partition("__")[0] for key in params if "__" in key} & parts.keys():
            if isinstance(value := params.get(name, getattr(self, name)), str):
                params[name] = checks.component(name, value, parts[name])
        return super().set_params(**params)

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
        with all_or_nothing(self), self._preparing(X, y, sample_weight) as prepared:
            self._set_new_result(fit(prepared.problem, prepared.start), prepared)
        return self

    def _read_parameters(self) -> tuple[Likelihood, Settings]:
        likelihood = read_likelihood(self.likelihood, for_classes=self._for_classes)
        return likelihood, read_settings(self, likelihood, for_classes=self._for_classes)

    def _read_columns(self, X: Any, settings: Settings, *, reset: bool) -> tuple[Array, Settings]:
        """X, and the settings with what depends on its columns."""
        X = check_features(self, X, reset=reset)
        if hasattr(self, "exposure_col"):
            self._exposure_index = exposure_index(self, settings.traits.link)
        check_prior_columns(self, settings.prior_precision)
        return X, with_groups(settings, read_groups(self))

    def _rows(self, X: Array, y: Array, weight: Array | None, device: Device) -> Rows:
        """From checked arrays. An X without room in `device` stays on the host."""
        X, offset = split_exposure(self, X)
        parts = (None if part is None else device.move(part) for part in (y, weight, offset))
        return Rows(device.move_if_room(X), *parts)

    @contextmanager
    def _preparing(self, X: Any, y: Any, sample_weight: Any) -> Iterator[Prepared]:
        """Check the parameters and the rows, and make the fit's device current."""
        (likelihood, settings), device = self._read_parameters(), device_for(self.device, X)
        previous = self._result if self.warm_start and self._is_fitted else None
        old_exposure = self._exposure_index
        lazy, X = (X, stand_in(X)) if is_dask(X) else (None, X)
        X, settings = self._read_columns(X, settings, reset=previous is None)
        if previous is not None:
            _check_warm_start(previous, settings)
            is_same = settings.likelihood.is_like(previous.likelihood)
            previous = previous if is_same and old_exposure == self._exposure_index else None
        with device.active():
            if lazy is None:
                rows, scaling, settings = self._in_memory(X, y, sample_weight, settings, device)
            else:
                rows, scaling, settings = self._partitioned(lazy, y, sample_weight, settings)
            refuse_tiny_columns(self, scaling.columns)
            problem = build_problem(rows, online_scaling(scaling, settings, previous), settings)
            yield Prepared(problem, previous, likelihood, result_dtype(X))

    @property
    def _n_features(self) -> int:
        return self.n_features_in_ - (self._exposure_index is not None)

    def _in_memory(
        self, X: Array, y: Any, weight: Any, settings: Settings, device: Device
    ) -> tuple[Source, Scaling, Settings]:
        y, weight = check_target(self, y, X.shape[0]), check_weights(weight, X.shape[0])
        settings = self._learn_classes(y, weight, settings)
        y, weight = self._encode_target(y, weight, settings.traits, settings.class_weights)
        settings = plan(settings, X.shape[0], self._n_features, settings.n_classes)
        rows = self._rows(X, y, weight, device)
        scaling = scaling_of(rows, settings.traits.link, settings.fit_intercept)
        if not np.isfinite(scaling.columns.variance).all():
            refuse_values(self, X)
        return rows, scaling, settings

    def _partitioned(
        self, X: Any, y: Any, weight: Any, settings: Settings
    ) -> tuple[Source, Scaling, Settings]:
        settings = replace(settings, is_partitioned=True)
        plan(settings, 1, self._n_features, 0)  # Refuse what it can before any row is read.
        rows, scaling, settings = read_partitions(self, settings, X, y, weight)
        return rows, scaling, plan(settings, rows.n_rows, self._n_features, settings.n_classes)

    def _set_new_result(self, result: FitResult, prepared: Prepared) -> None:
        self.__dict__.pop("_stream", None)
        likelihood = with_learnt_values(prepared.likelihood, result.likelihood)
        self._set_fitted_attributes(result, likelihood, prepared.dtype)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def device_for(device: Any, X: Any) -> Device:
    if not is_dask(X):
        return resolve_device(device, X)
    if device not in (None, "cpu", "auto"):
        raise ValueError(
            f"A fit of a Dask X runs on the workers' CPUs; got device={device!r}. Use device=None, "
            "or pass X as a NumPy array, which may be mapped from a file and larger than the GPU."
        )
    return HOST


def _check_warm_start(previous: FitResult, settings: Settings) -> None:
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


def requested_quantiles(quantiles: Any, return_std: bool) -> Array | None:
    if quantiles is None:
        return None
    if return_std:
        raise ValueError("Ask for return_std or for quantiles, not both. predict_dist gives both.")
    return check_levels(quantiles, "quantiles").reshape(-1)
