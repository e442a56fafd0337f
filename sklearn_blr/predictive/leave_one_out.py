"""Leave a row out by taking its site from the posterior's natural parameters.

A site involves only its row's outputs, so it is removed in their space, for all rows at once.
"""

from __future__ import annotations

import math

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.backend.linalg import identity, rounded_cholesky
from sklearn_blr.data import Rows
from sklearn_blr.likelihoods.base import RowTerms
from sklearn_blr.likelihoods.traits import FitContext
from sklearn_blr.models.linear_outputs import LinearOutputs
from sklearn_blr.result import FitResult
from sklearn_blr.solvers.table import SOLVER_SPECS

# Of the outputs' precision. If a row leaves less, it alone determined them.
_LEAST_REMAINDER = 1e-7


def left_out(result: FitResult, rows: Rows) -> list[Array]:
    """Return each row's outputs without that row: their mean and variance, and its influence.

    The influence is the KL divergence from the posterior to that without the row. Last comes
    whether the row alone determined its outputs, in which case the rest is only rounding error.
    """
    component, scaling = result.only, result.scaling
    # A saved model does not know how many points its fit integrated with, so none uses them.
    context = FitContext(scaling, result.total_weight, result.n_classes, result.likelihood.is_joint)
    likelihood = result.likelihood.configured(context).with_values(component.values)
    at_mean = SOLVER_SPECS[result.solver].at_mean
    q = component.q
    outputs = LinearOutputs(scaling, q.mean, q.covariance, component.prior.precisions, None)
    means, variances = outputs.training_moments(rows.X)
    scale, center = like(outputs.output_scales, means), like(outputs.output_centers, means)
    squares = scale[:, None] * scale if likelihood.is_joint else scale**2

    def block(some: slice) -> tuple[Array, ...]:
        batch = rows.batch(some)
        y = (batch.y - scaling.target_center) / scaling.target_scale
        mean = batch.shifted((means[some, ...] - center) / scale)
        variance = variances[some, ...] / squares
        terms = (
            likelihood.terms(y, mean) if at_mean else likelihood.expected_terms(y, mean, variance)
        )
        weight = batch.weight * likelihood.noise.value / result.loss_divisor
        remove = _remove_joint if likelihood.is_joint else _remove_separate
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
    whitened_gradient = (gradient[:, None, :] @ root)[:, 0, :]
    divergence = xp.sum(remainders - 1 - xp.log(remainders) + whitened_gradient**2, axis=1) / 2
    return (root @ whitened_gradient[..., None])[..., 0], root @ root.mT, divergence, remainders
