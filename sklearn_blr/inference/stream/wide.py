"""Make the `GramCurvature` of a stream that is too large for a dense site."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array, is_sparse, to_host
from sklearn_blr.data import Rows
from sklearn_blr.data.scaling import Scaling, arrow
from sklearn_blr.families.covariance import (
    Diagonal,
    Gram,
    GramCurvature,
    LowRankCovariance,
    RowSpaceCovariance,
)
from sklearn_blr.inference.large.choice import is_mostly_dense
from sklearn_blr.models.linear_outputs import LinearOutputs
from sklearn_blr.result import FitResult

_FACTOR_ENTRIES = 2**23  # The most numbers that a wide fit's curvature is reduced to.
_COMMON_SHARE = 0.1  # of the rows. A column that is zero less often is no level or word.
# A table with more entries in a row's other columns counts as text, and not as a few factors.
_MOST_FACTORS = 6
# Text keeps the correlations only of this many words, each seen at least so often. Those of a rare
# word would spell out the rows that have it.
_N_CORRELATED_WORDS, _LEAST_OCCURRENCES = 2000, 10
# A classifier's rows enter the Gram matrix with at least this curvature, before all are scaled back
# to their total. Rows that are all far from the boundary then count alike.
_LEAST_CLASS_CURVATURE = 0.01


def empty_curvature(scaling: Scaling, n_outputs: int) -> GramCurvature:
    """Return the curvature of no rows. Only a dense table's columns are centred in it."""
    design, size = scaling.design, scaling.columns.mean.size + 1
    origin = design.center * is_mostly_dense(scaling)
    last_row = np.append((origin - design.center) / design.scale, 1.0)[: design.width]
    units = arrow(1 / design.scale, last_row, design.width)
    return GramCurvature(
        Gram.of_diagonal(np.zeros(size)), np.ones((n_outputs, size)), origin, units
    )


def with_rows(curvature: GramCurvature, rows: Rows, result: FitResult) -> GramCurvature:
    """Return the `curvature` plus that of these scaled `rows`, under the `result`'s posterior."""
    rows, scaling, mode = rows.mapped(to_host), result.scaling, result.mode
    batch, shares = rows.batch(slice(None)), scaling.columns.nonzero
    # With no target in the scaling, the outputs stay on the scaled problem.
    outputs = LinearOutputs(
        replace(scaling, target=None), mode.q.mean, mode.q.covariance, 0.0, None
    )
    mean, variance = outputs.map_moments(rows.X)
    if result.traits.has_unreliable_curvature:
        terms = mode.likelihood.terms(batch.y, batch.shifted(mean))
    else:
        terms = mode.likelihood.expected_terms(batch.y, batch.shifted(mean), variance)
    curvatures = batch.weight[:, None] * np.maximum(terms.curvature, 0.0)
    shared = curvatures.mean(axis=1)
    if result.n_classes:
        raised = shared + _LEAST_CLASS_CURVATURE * batch.weight / curvatures.shape[1]
        shared = raised * (shared.sum() / raised.sum())
    is_correlated = np.ones(shares.size, bool)
    if shares[shares < _COMMON_SHARE].sum() > _MOST_FACTORS:
        is_correlated = shares * result.total_weight >= _LEAST_OCCURRENCES
        is_correlated[np.argsort(-shares, kind="stable")[_N_CORRELATED_WORDS:]] = False
    X = rows.X if is_sparse(rows.X) or is_mostly_dense(scaling) else sparse.csr_array(rows.X)
    return curvature.with_rows(X, curvatures, shared, is_correlated)


def curvature_of_fit(result: FitResult) -> GramCurvature:
    """Return the curvature of a wide or large fit's rows, from its posterior alone."""
    mode, shape = result.mode, (result.model.sizes[-1], result.scaling.design.width)
    covariance, site = mode.q.covariance, mode.data_site
    assert site is not None
    if isinstance(covariance, RowSpaceCovariance):
        factor = covariance.space.map_leading_back(site.curvature, _FACTOR_ENTRIES // shape[1] + 1)
        diagonal = covariance.space.map_curvature_back(site.curvature, Diagonal()).diagonal()
        rest = diagonal - np.sum(factor**2, axis=0)
        return _of_parts(result.scaling, rest[None], factor, np.ones(len(factor)))
    assert isinstance(covariance, LowRankCovariance)
    scale, prior = (
        mode.likelihood.noise.value / result.loss_divisor,
        mode.prior.precisions.reshape(-1, shape[1]),
    )
    if shape[0] == 1 and covariance.basis is None:
        diagonal, factor, signs = covariance.precision_parts()
        return _of_parts(result.scaling, (diagonal - prior) / scale, factor / scale**0.5, signs)
    # Several outputs keep each weight's variance, and lose the correlations.
    diagonals = (1 / covariance.diagonal().reshape(shape) - prior) / scale
    return _of_parts(result.scaling, diagonals, np.zeros((0, shape[1])), np.zeros(0))


def _of_parts(scaling: Scaling, diagonals: Array, factor: Array, signs: Array) -> GramCurvature:
    """Return ``diag(diagonals[k]) + factor.T @ diag(signs) @ factor``, in the design's weights."""
    empty, design = empty_curvature(scaling, len(diagonals)), scaling.design
    n_features, diagonals = design.scale.size, np.maximum(diagonals, 0.0)
    shared = diagonals.mean(axis=0)
    if design.intercept:  # The own coordinates have another intercept.
        factor = np.vstack([factor, np.sqrt(shared[-1]) * np.eye(1, design.width, n_features)])
        signs = np.append(signs, 1.0)
    constants = factor[:, n_features:].sum(axis=1, keepdims=True)
    slopes = factor[:, :n_features] * design.scale + constants * (design.center - empty.origin)
    diagonal = Gram.of_diagonal(np.append(shared[:n_features] * design.scale**2, 0.0))
    gram = replace(diagonal, factor=np.hstack([slopes, constants]), signs=signs)
    gains = np.ones_like(empty.gains)
    gains[:, : design.width] = np.sqrt(np.where(shared > 0, diagonals / shared, 1.0))
    return replace(empty, gram=gram, gains=gains)
