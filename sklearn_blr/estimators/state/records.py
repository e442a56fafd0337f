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
from sklearn_blr.latent.kalman.fit import Drifted
from sklearn_blr.likelihoods.registry import saved_model
from sklearn_blr.likelihoods.traits import FitContext
from sklearn_blr.result import Fitted, Learnt


def matrix_from_saved(entries: Array) -> SymmetricMatrix:
    """A saved matrix is a diagonal of shape (d,), or blocks of shape (blocks, size, size)."""
    return DiagonalMatrix(entries) if entries.ndim == 1 else DenseMatrix(entries)


def record_to_saved(record: Learnt) -> dict[str, Any]:
    """Return the fields of a record, with its likelihood as a name and values."""
    values = record.likelihood.values
    return {field.name: getattr(record, field.name) for field in fields(record)} | {
        "likelihood": record.traits.name,
        "link": record.traits.link,
        "noise_precision": values.pop("noise_precision", 1.0),
        "noise_dof": record.likelihood.noise_dof,
        "likelihood_values": values,
    }


def _with_likelihood(record: dict[str, Any]) -> dict[str, Any]:
    """Reverse `record_to_saved`."""
    is_joint = record.get("covariance_type") == "full"
    context = FitContext(record["scaling"], record["total_weight"], record["n_classes"], is_joint)
    link, values = record.pop("link"), record.pop("likelihood_values")
    likelihood = saved_model(record["likelihood"], link, context).with_values(values)
    require(
        likelihood.traits.link == link
        and likelihood.traits.is_for_classes == bool(context.n_classes)
    )
    require(values.keys() == likelihood.values.keys() - {"noise_precision"})
    noise = record.pop("noise_precision"), record.pop("noise_dof")
    return record | {"likelihood": likelihood.with_noise(*noise)}


def kalman_from_saved(record: dict[str, Any]) -> Drifted:
    return Drifted(**_with_likelihood(record))


def fit_to_saved(fitted: Fitted) -> dict[str, Any]:
    record = record_to_saved(fitted)
    covariance, row_space = fitted.covariance, None
    if isinstance(covariance, RowSpaceCovariance):
        prior = covariance.inner_prior(fitted.prior_precisions)
        row_space = {"space": covariance.space, "mean": fitted.inner_mean, "prior": prior}
        covariance = covariance.inner
    assert isinstance(covariance, DenseCovariance | DiagonalCovariance)
    root = covariance.stds if isinstance(covariance, DiagonalCovariance) else covariance.root
    return record | {"root": root, "row_space": row_space}


def fit_from_saved(record: dict[str, Any]) -> Fitted:
    record = _with_likelihood(record)
    root, row_space = record.pop("root"), record.pop("row_space")
    if root.ndim == 1:
        require(row_space is None)
        return Fitted(covariance=DiagonalCovariance(root), **record)
    covariance = DenseCovariance.from_root(root)
    if row_space is None:
        return Fitted(covariance=covariance, **record)
    in_row_space = RowSpaceCovariance(row_space["space"], covariance, float(row_space["prior"][0]))
    return Fitted(covariance=in_row_space, inner_mean=row_space["mean"], **record)
