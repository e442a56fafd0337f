"""Validate loaded state: check that its arrays have the shapes of one model."""

from __future__ import annotations

from typing import Any

import numpy as np

from sklearn_blr.data.cells import Cells
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.estimators.state.records import weights_to_saved
from sklearn_blr.estimators.state.saved_types import csr_matrix, require
from sklearn_blr.estimators.state.schema import COLUMN_STATISTICS
from sklearn_blr.families.covariance import (
    DenseCovariance,
    GramCurvature,
    LowRankCovariance,
    RowSpace,
    SymmetricMatrix,
)
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.families.fitted import BernoulliWeights, Draws, LowRankGaussian, RowSpaceGaussian
from sklearn_blr.inference.stream import Stream
from sklearn_blr.inference.stream.cell_targets import N_LABELS
from sklearn_blr.models.network.activations import ACTIVATIONS
from sklearn_blr.priors.marginal import NORMAL_SCORES
from sklearn_blr.result import Component, FitResult
from sklearn_blr.terms.covariates import Splines
from sklearn_blr.terms.encoding import PRIOR_KINDS, Encoding


def _check_vectors(size: int, *vectors: Any) -> None:
    require(all(vector is None or vector.shape == (size,) for vector in vectors))


def _check_blocks(size: int, blocks: Any) -> None:
    """Require square blocks along a diagonal of this size, or the diagonal alone."""
    width = blocks.shape[-1]
    require(blocks.shape in ((size,), (size / width, width, width)))


def _check_alike(array: Any, matrix: SymmetricMatrix | None) -> None:
    require(matrix is None or matrix.entries.shape == array.shape)


def _check_site(size: int, site: DataSite) -> None:
    _check_vectors(size, site.anchor, site.linear)
    _check_blocks(size, site.curvature.entries)


def _check_scaling(scaling: Scaling, n_features: int) -> None:
    _check_vectors(n_features, *COLUMN_STATISTICS.write(scaling.columns).values())
    if scaling.target is not None:
        _check_vectors(1, *COLUMN_STATISTICS.write(scaling.target).values())


def _check_row_space(space: RowSpace, width: int) -> None:
    n_rows, _ = space.loadings.shape
    _check_vectors(width, space.prior_std)
    if isinstance(space.stored, tuple):
        *entries, factor, offset = space.stored
        require(factor.ndim == 1 and factor.size <= width and offset.shape == (width,))
        csr_matrix(tuple(entries), (n_rows, factor.size))
    else:
        require(space.stored.shape == (n_rows, width))


def _check_low_rank(covariance: LowRankCovariance, n_outputs: int, width: int) -> None:
    left = covariance.root if covariance.left is None else covariance.left
    require(
        covariance.stds.shape == covariance.root.shape[:2] == left.shape[:2] == (n_outputs, width)
    )
    require(left.shape == covariance.dual.shape)
    require(covariance.basis is None or covariance.basis.shape == (width, width))
    if (levels := covariance.levels) is not None:
        _check_level_columns(levels.columns, width)
        require(levels.offsets.shape == levels.scales.shape == levels.columns.shape)
        require(
            levels.matrices.shape == (n_outputs, *levels.columns.shape, levels.columns.shape[1])
        )


def _reserved(estimator: Any) -> list[int]:
    indices = estimator._exposure_index, estimator._offset_index, estimator._precision_index
    return [index for index in indices if index is not None]


def _check_level_columns(columns: Any, width: int) -> None:
    require(columns.size and columns.max() < width)


def _check_encoding(encoding: Encoding, n_columns: int) -> None:
    """Require blocks that read columns of X, and give as many values as they have names."""
    for block in encoding.blocks:
        require(block.prior in PRIOR_KINDS and (block.covariates or block.factor))
        require(len(block.names) == max((each.width for each in block.covariates), default=1))
        _check_vectors(block.width, block.mean, block.std)
        for part in (*block.covariates, *filter(None, [block.factor])):
            require(part.columns and max(part.columns) < n_columns)
            if isinstance(part, Splines):
                require(len(part.heights) == part.knots.size and np.all(np.diff(part.knots) > 0))
    require(all(column < n_columns for column in encoding.passed))


def check_shapes(result: FitResult, estimator: Any) -> None:
    """Require that a result's arrays fit each other and the estimator's attributes."""
    model, component = result.model, result.mode
    if estimator._encoding is not None:
        _check_encoding(estimator._encoding, estimator.n_features_in_)
    _check_scaling(result.scaling, estimator._n_features)
    require(
        model.sizes[-1] == result.likelihood.n_outputs
        and model.activation in ACTIVATIONS
        and len(getattr(estimator, "classes_", ())) == result.n_classes
        and all(index < estimator.n_features_in_ for index in _reserved(estimator))
    )
    q, width, size = component.q, result.scaling.design.width, model.n_weights
    if isinstance(q, BernoulliWeights):
        _check_vectors(size, q.on, q.off, q.index)
    _check_vectors(size, q.mean, component.prior.mean, component.tangent)
    precisions = component.prior.precisions
    has_own_scales = result.traits.n_outputs > 1 and precisions.size == size
    _check_vectors(width if model.is_linear and not has_own_scales else size, precisions)
    if isinstance(q, RowSpaceGaussian):
        _check_row_space(q.covariance.space, width)
        size = q.inner_mean.size
    if isinstance(q, LowRankGaussian):
        _check_low_rank(q.covariance, model.sizes[-1], width)
    for correlation in component.prior.correlations:
        _check_level_columns(correlation.columns, precisions.size)
        require(correlation.matrix.shape == correlation.columns.shape[1:] * 2)
    if (uncertainty := component.value_uncertainty) is not None:
        count = len(uncertainty.names)
        require(
            uncertainty.root.shape == (count, count) and uncertainty.shifts.shape == (size, count)
        )
        require(set(uncertainty.names) <= component.likelihood.values.keys())
    if result.calibration is not None:
        _check_vectors(model.sizes[-1], result.calibration.base)
    require(model.is_linear or not (result.calibration or result.factors))
    is_level = result.scaling.columns.is_two_valued
    require(
        all(levels.max() < is_level.size and is_level[levels].any() for levels in result.factors)
    )
    root = weights_to_saved(component)["root"]
    _check_blocks(size, root)
    _check_alike(root, component.score_variance)
    if component.data_site is not None:
        _check_site(size, component.data_site)
    _check_vectors(NORMAL_SCORES.size, *(each.log_quantiles for each in result.marginals or ()))
    if result.plug_in is not None:
        require(model.is_linear)
        for each in result.components:
            _check_integrated(each, model.n_weights, size)


def _check_integrated(component: Component, n_weights: int, inner_size: int) -> None:
    q = component.q
    _check_vectors(n_weights, q.mean)
    if isinstance(q, RowSpaceGaussian):
        _check_vectors(inner_size, q.inner_mean)
        require(q.covariance.inner.root.shape == (1, inner_size, inner_size))
    elif isinstance(q, Draws):
        require(len(q.values) > 0)
    else:
        assert isinstance(q.covariance, DenseCovariance)
        require(q.covariance.root.shape == (1, n_weights, n_weights))


def check_stream(stream: Stream, estimator: Any) -> None:
    for rows in stream.recent:
        require(rows.X.shape[1:] == (estimator._n_features,))
        _check_vectors(rows.n_rows, rows.y, rows.weight, rows.offset)
    if (past := stream.summary.past) is not None:
        _check_scaling(past.scaling, estimator._n_features)
        size, curvature = past.site.anchor.size, past.site.curvature
        if isinstance(curvature, GramCurvature):
            _check_vectors(size, past.site.linear)
            _check_gram_curvature(curvature, size, past.scaling)
        else:
            _check_site(size, past.site)
            _check_alike(curvature.entries, past.score_variance)
    if (cells := stream.summary.cells) is not None:
        n_classes = len(getattr(estimator, "classes_", ()))
        # A cell has the features, then any offset, and then a regressor's y.
        n_extra = cells.means.shape[1] - estimator._n_features - (not n_classes)
        require(0 <= n_extra <= min(len(_reserved(estimator)), 1))
        check_cells(cells, cells.means.shape[1])
        require(cells.labels.max() < (n_classes or N_LABELS))
    if stream.result is not None:
        check_shapes(stream.result, estimator)


def _check_gram_curvature(curvature: GramCurvature, n_weights: int, scaling: Scaling) -> None:
    gram, size, width = curvature.gram, scaling.columns.mean.size + 1, scaling.design.width
    _check_vectors(size - 1, curvature.origin)
    require(gram.entries.shape == (size, size) and gram.factor.shape == (gram.signs.size, size))
    require(curvature.gains.shape == (n_weights / width, size))
    require(curvature.units.shape == (size, width))


def check_cells(cells: Cells, n_columns: int) -> None:
    """Require at least one cell, with the arrays that their kind has."""
    n_cells, matrix = cells.counts.size, (n_columns, n_columns)
    shapes = {"full": (n_cells, *matrix), "tied": (1, *matrix), "diag": (n_cells, n_columns)}
    require(n_cells and cells.covariances.shape == shapes.get(cells.kind))
    _check_vectors(n_cells, cells.squares, cells.labels)
    require(cells.means.shape == (n_cells, n_columns))
