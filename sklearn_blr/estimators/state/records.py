"""Convert between the objects of a fit and the flat records that the schema saves."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from sklearn_blr.backend import Array
from sklearn_blr.estimators.state.saved_types import require
from sklearn_blr.families.covariance import (
    DenseCovariance,
    DenseMatrix,
    DiagonalCovariance,
    DiagonalMatrix,
    RowSpaceCovariance,
    SymmetricMatrix,
)
from sklearn_blr.fitting.fitted import Fitted


def matrix_from_saved(entries: Array) -> SymmetricMatrix:
    """A saved matrix is a diagonal of shape (d,), or blocks of shape (blocks, size, size)."""
    return DiagonalMatrix(entries) if entries.ndim == 1 else DenseMatrix(entries)


def fit_to_saved(fitted: Fitted) -> dict[str, Any]:
    record = {field.name: getattr(fitted, field.name) for field in fields(fitted)}
    covariance, row_space = fitted.covariance, None
    if isinstance(covariance, RowSpaceCovariance):
        prior = covariance.inner_prior(fitted.prior_precisions)
        row_space = {"space": covariance.space, "mean": fitted.inner_mean, "prior": prior}
        covariance = covariance.inner
    assert isinstance(covariance, DenseCovariance | DiagonalCovariance)
    root = covariance.stds if isinstance(covariance, DiagonalCovariance) else covariance.root
    return record | {"root": root, "row_space": row_space}


def fit_from_saved(record: dict[str, Any]) -> Fitted:
    root, row_space = record.pop("root"), record.pop("row_space")
    if root.ndim == 1:
        require(row_space is None)
        return Fitted(covariance=DiagonalCovariance(root), **record)
    covariance = DenseCovariance.from_root(root)
    if row_space is None:
        return Fitted(covariance=covariance, **record)
    in_row_space = RowSpaceCovariance(row_space["space"], covariance, row_space["prior"][0])
    return Fitted(covariance=in_row_space, inner_mean=row_space["mean"], **record)
