"""Convert between the objects of a fit and the flat records that the schema saves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.estimators.state.saved_types import require
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import (
    DenseCovariance,
    DenseMatrix,
    DiagonalCovariance,
    DiagonalMatrix,
    RowSpaceCovariance,
    SymmetricMatrix,
)
from sklearn_blr.families.covariance.kronecker import KroneckerCovariance
from sklearn_blr.families.fitted import (
    BernoulliWeights,
    Draws,
    FittedWeights,
    LowRankGaussian,
    PointMass,
    RowSpaceGaussian,
)
from sklearn_blr.latent.kalman.fit import KalmanResult
from sklearn_blr.likelihoods.registry import saved_model
from sklearn_blr.likelihoods.traits import FitContext
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.result import Component, Diagnostics, FitResult, PriorValues


def matrix_from_saved(entries: Array) -> SymmetricMatrix:
    """A saved matrix is a diagonal of shape (d,), or blocks of shape (blocks, size, size)."""
    return DiagonalMatrix(entries) if entries.ndim == 1 else DenseMatrix(entries)


def _shared_to_saved(record: FitResult | KalmanResult) -> dict[str, Any]:
    """Return what both kinds of record save: the units, and the likelihood as a name and values."""
    values = record.likelihood.values
    return {
        "scaling": record.scaling,
        "total_weight": record.total_weight,
        "likelihood": record.traits.name,
        "link": record.traits.link,
        "noise_precision": values.pop("noise_precision", 1.0),
        "noise_dof": record.likelihood.noise_dof,
        "likelihood_values": values,
    }


def _with_likelihood(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record with a likelihood object in place of its name and values."""
    is_joint = record.get("covariance_type") == "full"
    context = FitContext(
        record["scaling"],
        record["total_weight"],
        record["n_classes"],
        is_joint,
        class_ranks=record.get("class_ranks"),
    )
    link, values = record.pop("link"), record.pop("likelihood_values")
    likelihood = saved_model(record["likelihood"], link, context).with_values(values)
    require(
        likelihood.traits.link == link
        and likelihood.traits.is_for_classes == bool(context.n_classes)
    )
    require(values.keys() == likelihood.values.keys() - {"noise_precision"})
    noise = record.pop("noise_precision"), record.pop("noise_dof")
    return record | {"likelihood": likelihood.with_noise(*noise)}


def kalman_to_saved(record: KalmanResult) -> dict[str, Any]:
    own = {field.name: getattr(record, field.name) for field in fields(record)}
    return own | _shared_to_saved(record) | {"n_classes": 0}


def kalman_from_saved(record: dict[str, Any]) -> KalmanResult:
    record = _with_likelihood(record)
    require(not record.pop("n_classes"))
    return KalmanResult(**record)


def weights_to_saved(component: Component) -> dict[str, Any]:
    """Return q as its family's name, its mean, and a square root of its covariance."""
    q, covariance, row_space = component.q, component.q.covariance, None
    if isinstance(q, RowSpaceGaussian):
        prior = q.covariance.inner_prior(component.prior.precisions)
        row_space = {"space": q.covariance.space, "mean": q.inner_mean, "prior": prior}
        covariance = q.covariance.inner
    low_rank = None
    if isinstance(q, LowRankGaussian):
        low_rank, covariance = q.covariance, DiagonalCovariance(q.covariance.diagonal() ** 0.5)
    assert isinstance(covariance, DenseCovariance | DiagonalCovariance)
    is_bernoulli = isinstance(q, BernoulliWeights)
    return {
        "family": "switches"
        if is_bernoulli
        else "point"
        if isinstance(q, PointMass)
        else "gaussian",
        "mean": q.mean,
        "root": covariance.stds if isinstance(covariance, DiagonalCovariance) else covariance.root,
        "bernoulli": q if is_bernoulli else None,
        "row_space": row_space,
        "low_rank": low_rank,
    }


def _weights_from_saved(record: dict[str, Any]) -> FittedWeights:
    family, mean, root, row_space = (record[key] for key in ("family", "mean", "root", "row_space"))
    require(np.isfinite(mean).all() and np.isfinite(root).all())
    if (low_rank := record.get("low_rank")) is not None:
        require(family == "gaussian" and row_space is None)
        return LowRankGaussian(mean, low_rank)
    if family != "gaussian":
        require(family in ("point", "switches") and root.shape == mean.shape and row_space is None)
        require((family == "point") == (record["bernoulli"] is None))
        return record["bernoulli"] or PointMass(mean)
    if root.ndim == 1:
        require(row_space is None)
        return Gaussian(mean, DiagonalCovariance(root))
    covariance = DenseCovariance.from_root(root)
    if row_space is None:
        return Gaussian(mean, covariance)
    in_row_space = RowSpaceCovariance(row_space["space"], covariance, float(row_space["prior"][0]))
    return RowSpaceGaussian(mean, in_row_space, row_space["mean"])


def _integrated_to_saved(result: FitResult) -> tuple[dict[str, Any], ...] | None:
    """Return what sets each component apart from the mode, if the two differ."""
    if result.plug_in is None:
        return None
    records = []
    for weight, component in zip(result.weights, result.components, strict=True):
        q, values = component.q, component.likelihood.values
        record = {
            "weight": float(weight),
            "prior_precisions": component.prior.precisions,
            "prior_correlations": component.prior.correlations,
            "noise_precision": values.pop("noise_precision", 1.0),
            "noise_dof": component.likelihood.noise_dof,
            "likelihood_values": values,
            "draws": q.values if isinstance(q, Draws) else None,
            "gaussian": None,
        }
        if not isinstance(q, Draws):
            saved = weights_to_saved(component)
            inner = saved["row_space"] and {
                key: saved["row_space"][key] for key in ("mean", "prior")
            }
            record["gaussian"] = {"mean": q.mean, "root": saved["root"], "inner": inner}
        records.append(record)
    return tuple(records)


def _component_from_saved(mode: Component, record: dict[str, Any]) -> Component:
    """Reverse `_integrated_to_saved` for one component. A row space is the mode's."""
    q: FittedWeights
    require((record["draws"] is None) != (record["gaussian"] is None))
    if (gaussian := record["gaussian"]) is None:
        q = Draws(record["draws"])
    else:
        row_space = gaussian["inner"]
        if row_space is not None:
            require(isinstance(mode.q, RowSpaceGaussian))
            assert isinstance(mode.q, RowSpaceGaussian)
            row_space = row_space | {"space": mode.q.covariance.space}
        q = _weights_from_saved(gaussian | {"family": "gaussian", "row_space": row_space})
    require(
        record["likelihood_values"].keys() == mode.likelihood.values.keys() - {"noise_precision"}
    )
    require(record["prior_precisions"].shape == mode.prior.precisions.shape)
    likelihood = mode.likelihood.with_values(record["likelihood_values"])
    likelihood = likelihood.with_noise(record["noise_precision"], record["noise_dof"])
    component = mode.varied(q, record["prior_precisions"])
    prior = replace(component.prior, correlations=record["prior_correlations"])
    component = replace(component, prior=prior, likelihood=likelihood)
    # A dense component of a fit in the row space has any sandwich estimate in its covariance.
    is_like_mode = isinstance(q, RowSpaceGaussian) == isinstance(mode.q, RowSpaceGaussian)
    return component if is_like_mode else replace(component, score_variance=None)


def fit_to_saved(result: FitResult) -> dict[str, Any]:
    """Return an estimator's own result as one flat record, most of which describes its mode."""
    result = result.without_rows()
    component, model = result.mode, result.model
    prior, diagnostics = component.prior, result.diagnostics
    return {
        **_shared_to_saved(result),
        **weights_to_saved(component),
        "n_classes": result.n_classes,
        "n_outputs": model.sizes[-1],
        "hidden_layer_sizes": model.sizes[1:-1],
        "activation": model.activation,
        "data_site": component.data_site,
        "prior_precisions": prior.precisions,
        "prior_scales": prior.scales,
        "prior_precision": prior.reported,
        "prior_mean": prior.mean,
        "prior_correlations": prior.correlations,
        "solver": result.solver,
        "covariance_type": result.covariance_type,
        "elbo": diagnostics.elbo,
        "loss_curve": diagnostics.loss_curve,
        "converged": diagnostics.converged,
        "n_rejected": diagnostics.n_rejected,
        "tangent": component.tangent,
        "value_uncertainty": component.value_uncertainty,
        "class_ranks": getattr(component.likelihood, "ranks", None),
        "kronecker": component.kronecker and component.kronecker.blocks,
        "temperature": result.temperature,
        "design_effect": result.design_effect,
        "score_variance": component.score_variance,
        "likelihood_stds": dict(component.likelihood.log_stds),
        "marginals": result.marginals,
        "factors": result.factors,
        "calibration": result.calibration,
        "integrated": _integrated_to_saved(result),
    }


def _kronecker_from_saved(record: dict[str, Any]) -> KroneckerCovariance | None:
    if (blocks := record["kronecker"]) is None:
        return None
    require(record["family"] == "gaussian" and len(blocks) == len(record["hidden_layer_sizes"]) + 1)
    require(all(block.gram.shape == block.stds.shape for block in blocks))
    return KroneckerCovariance(blocks)


def fit_from_saved(record: dict[str, Any]) -> FitResult:
    """Reverse `fit_to_saved`."""
    record, scaling = _with_likelihood(record), record["scaling"]

    def values(*keys: str) -> Iterator[Any]:
        return (record[key] for key in keys)

    prior_keys = (
        "prior_precisions",
        "prior_scales",
        "prior_precision",
        "prior_mean",
        "prior_correlations",
    )
    component = Component(
        _weights_from_saved(record),
        replace(record["likelihood"], log_stds=record["likelihood_stds"]),
        PriorValues(*values(*prior_keys)),
        record["data_site"],
        Diagnostics(*values("elbo", "loss_curve", "converged", "n_rejected")),
        record["score_variance"],
        record["tangent"],
        _kronecker_from_saved(record),
        record["value_uncertainty"],
    )
    sizes = (scaling.columns.mean.size, *record["hidden_layer_sizes"], record["n_outputs"])
    result = FitResult(
        Network(sizes, record["activation"], scaling.intercept),
        scaling,
        (component,),
        np.ones(1),
        component.diagnostics,
        *values(
            "total_weight", "n_classes", "solver", "covariance_type", "temperature", "design_effect"
        ),
    )
    result = replace(result, factors=record["factors"], calibration=record["calibration"])
    if (integrated := record["integrated"]) is None:
        return replace(result, marginals=record["marginals"])
    components = tuple(_component_from_saved(component, each) for each in integrated)
    weights = np.array([each["weight"] for each in integrated], dtype=float)
    require(abs(weights.sum() - 1) < 1e-9)
    return result.integrated(components, weights, record["marginals"])
