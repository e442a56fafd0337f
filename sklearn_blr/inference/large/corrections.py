"""Turn the covariance of a large fit's last iteration into the one that the model keeps."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array, namespace
from sklearn_blr.data import Batch, BlockHint
from sklearn_blr.families.covariance import (
    LowRankCovariance,
)
from sklearn_blr.inference.large.rows import MEAN, VARIANCE, RowVariances, row_curvatures
from sklearn_blr.inference.large.state import State
from sklearn_blr.inference.sandwich import sandwich_sums
from sklearn_blr.likelihoods.class_weights import ScoreVariance

# The row factors that are tried. One above 1 would only reflect that rare columns know their rows.
_ROW_FACTORS = np.geomspace(0.05, 1.0, 12)


def with_final_covariance(state: State) -> State:
    """Return the state with any sandwich estimate, and with an implicit covariance corrected."""
    factors = _sandwich_factors(state)
    if np.any(factors != 1) or not state.inverse.is_exact:
        state = state.inverted(factors, is_final=True)
    if not state.inverse.is_exact:
        state = _with_row_factor(state, factors)
    return state


def _sandwich_factors(state: State) -> Array:
    """Return the factors (K, 1) on the curvature that give a sandwich estimate's mean variance.

    They are 1 unless the loss is no likelihood, or has class weights. This is the first-order
    correction of Rao and Scott (1981), which needs no second matrix.
    """
    problem, rows = state.problem, state.rows
    if not problem.traits.needs_sandwich and problem.class_weights is None:
        return np.ones((rows.n_outputs, 1))
    hint = BlockHint(512 * rows.n_outputs, n_sums=1)
    (used,) = rows.rows.sum(
        lambda batch: (namespace(batch.y).sum(row_curvatures(batch), axis=0),), hint
    )
    if problem.traits.needs_sandwich:
        curvature, scores = sandwich_sums(problem, rows.likelihood, rows.fits(problem.temperature))
    else:
        assert problem.class_weights is not None
        model = ScoreVariance(rows.likelihood, problem.class_weights / problem.design_effect)

        def block(batch: Batch) -> tuple[Array]:
            assert batch.cache is not None
            moments = batch.cache[:, MEAN, :], batch.cache[:, VARIANCE, :]
            return (batch.weight @ model.expected_terms(batch.y, *moments).curvature,)

        curvature, (scores,) = used, rows.rows.sum(block, hint)
    is_valid = (curvature > 0) & (scores > 0) & (used > 0)  # An exact fit gives no estimate.
    return np.where(is_valid, curvature**2 / np.where(is_valid, scores * used, 1.0), 1.0)[:, None]


def _with_row_factor(state: State, sandwich_factors: Array) -> State:
    """Return the state with the `row_factor` of its approximate covariance, from one pass.

    Weighted by their curvatures, the training rows' variances must sum to the effective number of
    parameters. Each is that of a new row, reduced by the row's own curvature.
    """
    covariance, rows = state.inverse.covariance, state.rows
    assert isinstance(covariance, LowRankCovariance)
    design, scale = (
        rows.design,
        rows.device.move(sandwich_factors.T * state.curvature_scale),
    )
    whole, exact = (
        each.output_variance(rows.n_outputs, rows.device)
        for each in (covariance, covariance.exact_part())
    )

    def block(batch: Batch) -> tuple[Array, ...]:
        xp, scaled = namespace(batch.y), design.rows(batch.X)
        curvature = scale * row_curvatures(batch)
        fixed = curvature * exact.variance(scaled)
        rest = xp.maximum(curvature * whole.variance(scaled) - fixed, 0.0)
        # The exact directions' variance already allows for the row.
        left = xp.maximum(1 - fixed, 0.0)
        return tuple(
            xp.sum(1 - left / (1 + float(c) * rest / xp.maximum(left, 1e-12))) for c in _ROW_FACTORS
        )

    totals = rows.rows.sum(block, RowVariances(design, whole).hint(rows.source))
    factor = float(
        np.interp(state.problem.row_share * state.n_effective, np.array(totals), _ROW_FACTORS)
    )
    inverse = state.inverse._replace(covariance=replace(covariance, row_factor=factor))
    return replace(state, last_inverse=inverse)
