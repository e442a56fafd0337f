"""Leave a row out by taking its site from the posterior's natural parameters.

A site involves only its row's outputs, so it is removed in their space, for all rows at once.
"""

from __future__ import annotations

import math
from dataclasses import replace

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.backend.linalg import identity, rounded_cholesky
from sklearn_blr.data import Rows
from sklearn_blr.likelihoods.base import RowTerms
from sklearn_blr.predictors import predictor_for
from sklearn_blr.predictors.linear import LinearPredictor
from sklearn_blr.result import Fitted
from sklearn_blr.solvers.table import SOLVER_SPECS

# Of the outputs' precision. If a row leaves less, it alone determined them.
_LEAST_REMAINDER = 1e-7


def left_out(fitted: Fitted, rows: Rows) -> list[Array]:
    """Without each row: its outputs' mean and variance, and the posterior's KL divergence.

    Last comes whether the row alone determined its outputs, which leaves the rest to rounding.
    """
    # A saved model does not know how many points its fit integrated with, so none uses them.
    loss = fitted.likelihood.configured(fitted.context).with_values(fitted.likelihood.values)
    known_noise = loss.with_noise(loss.noise.value, None)
    predictor = predictor_for(replace(fitted, likelihood=known_noise, score_variance=None))
    at_mean = SOLVER_SPECS[fitted.solver].at_mean
    assert isinstance(predictor, LinearPredictor)
    means, variances = predictor.training_moments(rows.X)
    scale, center = (like(part, means) for part in fitted.scaling.output_map(fitted.n_outputs))
    squares = scale[:, None] * scale if loss.is_joint else scale**2

    def block(some: slice) -> tuple[Array, ...]:
        batch = rows.batch(some)
        y = (batch.y - fitted.scaling.target_center) / fitted.scaling.target_scale
        mean = batch.shifted((means[some, ...] - center) / scale)
        variance = variances[some, ...] / squares
        terms = loss.terms(y, mean) if at_mean else loss.expected_terms(y, mean, variance)
        weight = batch.weight * fitted.likelihood.noise.value / fitted.loss_divisor
        remove = _remove_joint if loss.is_joint else _remove_separate
        shift, variance, divergence, remainders = remove(variance, terms, weight[:, None])
        is_lost = rows.device.xp.any(remainders <= _LEAST_REMAINDER, axis=1)
        return (mean + shift) * scale + center, variance * squares, divergence, is_lost

    row_bytes = 512 * math.prod(variances.shape[1:])
    return map_blocks(block, row_blocks(rows.n_rows, row_bytes, rows.device), rows.device)


def _remove_separate(variance: Array, terms: RowTerms, weight: Array) -> tuple[Array, ...]:
    xp, gradient = namespace(variance), weight * terms.gradient
    remainder = xp.maximum(1 - weight * terms.curvature * variance, _LEAST_REMAINDER)
    shift = variance / remainder * gradient
    divergence = xp.sum(remainder - 1 - xp.log(remainder) + shift * gradient, axis=1) / 2
    return shift, variance / remainder, divergence, remainder


def _remove_joint(variance: Array, terms: RowTerms, weight: Array) -> tuple[Array, ...]:
    xp, gradient, unit = (
        namespace(variance),
        weight * terms.gradient,
        identity(variance.shape[1], variance),
    )
    root = rounded_cholesky(variance)
    remainders, axes = xp.linalg.eigh(unit - root.mT @ (weight[..., None] * terms.curvature) @ root)
    remainders = xp.maximum(remainders, _LEAST_REMAINDER)
    root = root @ axes / xp.sqrt(remainders)[:, None, :]
    pull = (gradient[:, None, :] @ root)[:, 0, :]
    divergence = xp.sum(remainders - 1 - xp.log(remainders) + pull**2, axis=1) / 2
    return (root @ pull[..., None])[..., 0], root @ root.mT, divergence, remainders
