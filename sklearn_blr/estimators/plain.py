"""What the estimators of sequences, clusters and experts share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.backend import Array, device_of, is_sparse
from sklearn_blr.data.dask import is_dask
from sklearn_blr.estimators import state
from sklearn_blr.estimators.validation.inputs import check_features, check_values


class PlainEstimator(BaseEstimator):
    """An estimator whose saved state consists of its attributes alone."""

    _exposure_index = None
    _fits_dask: ClassVar[bool] = False
    _needed_to_predict: ClassVar[tuple[str, ...]] = ()

    def _read_rows(self, X: Any, *, reset: bool) -> Array:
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
        check_is_fitted(self)
        X = self._read_rows(X, reset=False)
        with np.errstate(all="ignore"), device_of(X).active():
            yield X

    def __getstate__(self) -> dict[str, Any]:
        return state.export_attributes(self)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state.restore_attributes(self, stored)
