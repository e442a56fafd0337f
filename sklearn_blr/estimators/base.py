"""The base class of every estimator, and the argument checks that several of them share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import Array, Device, device_of, is_sparse, resolve_device
from sklearn_blr.data.dask import is_dask
from sklearn_blr.estimators import state
from sklearn_blr.estimators.validation.inputs import check_features, check_values
from sklearn_blr.predictive.arguments import check_levels
from sklearn_blr.terms.encoding import Encoding

F = TypeVar("F")
# scikit-learn's decorator has no annotations, and would erase those of the methods.
only_if: Callable[[Callable[[Any], bool]], Callable[[F], F]] = available_if


class BLREstimator(BaseEstimator):
    """An estimator that validates its rows, predicts on their device, and saves by the schema."""

    # The positions in X of the columns that are no features, which only a regressor can have.
    _exposure_index: int | None = None
    _offset_index: int | None = None
    _precision_index: int | None = None
    # How X becomes the model's columns, if it has terms or categories.
    _encoding: Encoding | None = None
    _fits_dask: ClassVar[bool] = False
    # The attributes that a Dask worker needs in order to predict.
    _needed_to_predict: ClassVar[tuple[str, ...]] = ()

    def _read_rows(self, X: Any, *, reset: bool) -> Array:
        """Return X as a dense array of finite numbers. `reset` records its columns for a fit."""
        self._refuse_dask(X)
        X = check_features(self, X, reset=reset)
        if is_sparse(X):
            raise TypeError(f"{type(self).__name__} does not take sparse X. Use X.toarray().")
        with device_of(X).active():
            check_values(self, X)
        return X

    def _refuse_dask(self, X: Any) -> None:
        if is_dask(X) and not self._fits_dask:
            raise TypeError(
                f"{type(self).__name__} reads rows in order, and does not take a Dask collection. "
                "Call X.compute(), or give one partition at a time."
            )

    @contextmanager
    def _predicting(self, X: Any) -> Iterator[Array]:
        """Yield the validated X, with its device as the current one."""
        check_is_fitted(self)
        X = self._read_rows(X, reset=False)
        with np.errstate(all="ignore"), device_of(X).active():
            yield X

    def __getstate__(self) -> dict[str, Any]:
        return state.export_attributes(self)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state.restore_attributes(self, stored)


def device_for(device: Any, X: Any) -> Device:
    """Return the device of a fit, given the `device` parameter and an X that may be Dask's."""
    if not is_dask(X):
        return resolve_device(device, X)
    if isinstance(device, str) and ":" in device:
        raise ValueError(
            f"Each Dask worker uses its own GPU, so device={device!r} cannot choose one. Use "
            "device='cuda' or None."
        )
    # That the client has a GPU says nothing of the workers, so "auto" goes by the chunks.
    return resolve_device(None if device == "auto" else device, getattr(X, "_meta", None))


def requested_quantiles(quantiles: Any, return_std: bool) -> Array | None:
    """Return the `quantiles` argument of a prediction as a vector, or None if there is none."""
    if quantiles is None:
        return None
    if return_std:
        raise ValueError("Ask for return_std or for quantiles, not both. predict_dist gives both.")
    return check_levels(quantiles, "quantiles").reshape(-1)
