"""Approximate leave-one-out predictions, from the cavity distribution of each row.

The cavity is the posterior with one row's site subtracted from its natural parameters. A site
involves only its row's outputs, so the subtraction is done in the space of those outputs, for all
rows at once.
"""

from __future__ import annotations

import math

import numpy as np

from sklearn_blr.backend import HOST, Array, as_float, like, namespace, to_host
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.backend.linalg import identity, rounded_cholesky
from sklearn_blr.backend.special import log_sum_exp
from sklearn_blr.data import Rows
from sklearn_blr.families.fitted import Draws, LowRankGaussian
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.likelihoods.traits import FitContext
from sklearn_blr.models.linear_outputs import LinearOutputs
from sklearn_blr.result import Component, FitResult
from sklearn_blr.solvers.table import SOLVER_SPECS

# If less than this share of the outputs' precision remains without a row, then that row alone
# determined its outputs. The share is 1 minus the leverage, and below this it is mostly rounding.
_LEAST_REMAINDER = 1e-7
_LEAST_ROUGH_REMAINDER = 0.2  # Few quadrature points could make a smaller one by their own error.
# A density of zero counts as this in a component's weight, which would otherwise be infinite.
_LEAST_LOG_DENSITY = -1e100
_IMPLICIT_TYPES = ("implicit", "rotated")
_IMPLICIT_ITERATIONS = 2  # A row's variance and its curvature depend on each other, but weakly.


def left_out(
    result: FitResult, component: Component, rows: Rows, *, is_rough: bool = False
) -> list[Array]:
    """Return four arrays that describe each row's outputs under a Gaussian without that row.

    The first two are the outputs' mean (n, outputs) and variance, in the user's units. The third is
    the row's influence (n,), which is the KL divergence from the full posterior to the one without
    the row. The fourth (n,) is True if the row alone determined its outputs. The other results are
    then only rounding error.

    With `is_rough`, softmax is integrated as in the fit, which is faster.
    """
    scaling = result.scaling
    # A saved model does not record its number of quadrature points. The default is always used, so
    # that saving does not change the result.
    context = FitContext(scaling, result.total_weight, result.n_classes, result.likelihood.is_joint)
    is_as_fitted = is_rough or not result.traits.is_softmax(result.n_classes)
    likelihood = result.likelihood if is_as_fitted else result.likelihood.configured(context)
    likelihood = likelihood.with_values(component.values)
    at_mean = SOLVER_SPECS[result.solver].at_mean
    q, outputs = component.q, result.outputs_of(component)
    if result.model.is_linear:
        covariance = q.covariance.for_rows() if isinstance(q, LowRankGaussian) else q.covariance
        outputs = LinearOutputs(scaling, q.mean, covariance, component.prior.precisions, None)
        means, variances = outputs.training_moments(rows.X)
    else:  # These are the moments of the linearised network.
        means, variances = outputs.map_moments(rows.X)
    is_implicit = result.covariance_type in _IMPLICIT_TYPES
    scale, center = like(outputs.output_scales, means), like(outputs.output_centers, means)
    variance_scale = scale[:, None] * scale if likelihood.is_joint else scale**2

    least = _LEAST_ROUGH_REMAINDER if is_rough else _LEAST_REMAINDER
    dtype = "float32" if is_rough and likelihood.n_logits else "float64"

    def block(indices: slice) -> tuple[Array, ...]:
        batch = rows.batch(indices)
        y = scaling.scaled_y(batch.y)
        mean = batch.shifted((means[indices, ...] - center) / scale)
        variance = variances[indices, ...] / variance_scale
        weight = batch.weight * likelihood.noise.value / result.loss_divisor

        def terms_at(variance: Array) -> RowTerms:
            if at_mean:
                return likelihood.terms(y, mean)
            return likelihood.expected_terms(y, mean, as_float(variance, dtype))

        terms, of_new_row = terms_at(variance), variance
        # An implicit covariance does not know single rows, so each row's own site is added first.
        for _ in range(_IMPLICIT_ITERATIONS * is_implicit):
            variance = of_new_row / (1 + weight[:, None] * abs(terms.curvature) * of_new_row)
            terms = terms_at(variance)
        remove = _remove_joint if likelihood.is_joint else _remove_separate
        shift, variance, divergence, remainders = remove(variance, terms, weight[:, None], least)
        is_undetermined = rows.device.xp.any(remainders <= _LEAST_REMAINDER, axis=1)
        return (
            (mean + shift) * scale + center,
            variance * variance_scale,
            divergence,
            is_undetermined,
        )

    # Quadrature needs about 64 numbers for each entry of a row's variance.
    row_bytes = 512 * math.prod(variances.shape[1:])
    return map_blocks(block, row_blocks(rows.n_rows, row_bytes, rows.device), rows.device)


def reweighted(
    weights: Array, log_densities: Array, influences: Array, exponents: Array
) -> tuple[Array, Array]:
    """Return each row's left-out log density and influence under a mixture, each of shape (n,).

    The arguments are the M components' `weights` on the host, their own results of shape (n, M),
    and the power (n,) to which each row's likelihood was raised. Leaving a row out also changes the
    weights: each is divided by what the row contributed to that component's evidence.
    """
    xp, log_weights = namespace(log_densities), like(np.log(weights), log_densities)
    changes = -exponents[:, None] * xp.maximum(log_densities, _LEAST_LOG_DENSITY)
    changes -= log_sum_exp(log_weights + changes, axis=1)
    log_density = log_sum_exp(log_weights + changes + log_densities, axis=1)[:, 0]
    return log_density, xp.maximum((influences - changes) @ xp.exp(log_weights), 0.0)


def left_out_by_draws(result: FitResult, rows: Rows) -> tuple[Array, Array]:
    """Act as `reweighted` for a posterior of draws, by truncated importance sampling.

    Each draw's weight is cut at the root of their number times the mean (Ionides, 2008), because a
    single draw could otherwise decide an influential row's score.
    """
    scaling, device = result.scaling, rows.device
    rows = rows.mapped(to_host)
    n_draws = sum(len(each.q.values) for each in result.components if isinstance(each.q, Draws))

    def block(indices: slice) -> tuple[Array, Array]:
        batch = rows.batch(indices)
        y = scaling.scaled_y(batch.y)
        losses = []
        for component in result.components:
            assert isinstance(component.q, Draws)
            draws = component.q.values
            outputs = scaling.design.outputs(batch.X, draws.reshape(-1, scaling.design.width))
            outputs = batch.shifted(outputs.reshape(len(y), len(draws), -1).mT).swapaxes(0, 1).mT
            losses.append(component.likelihood.chain_losses(y, outputs, {}))
        logs = -np.concatenate(losses).T - result.likelihood.constant(1.0)
        changes = -(batch.weight / result.loss_divisor)[:, None] * np.maximum(
            logs, _LEAST_LOG_DENSITY
        )
        changes -= log_sum_exp(changes, axis=1)
        influence = -changes.mean(axis=1) - math.log(n_draws)
        changes = np.minimum(changes, -math.log(n_draws) / 2)
        log_density = log_sum_exp(changes + logs, axis=1) - log_sum_exp(changes, axis=1)
        return log_density[:, 0], np.maximum(influence, 0.0)

    row_bytes = 64 * n_draws * result.model.sizes[-1]
    log_density, influence = map_blocks(block, row_blocks(rows.n_rows, row_bytes, HOST), HOST)
    return device.move(log_density), device.move(influence)


def _remove_separate(
    variance: Array, terms: RowTerms, weight: Array, least: float
) -> tuple[Array, ...]:
    """Remove each row's site from independent outputs with this `variance` (n, outputs).

    The results are the shift of the mean, the new variance, the KL divergence (n,), and the share
    of each output's precision that remains, which is at `least` this.
    """
    xp = namespace(variance)
    gradient = weight * terms.gradient
    remainder = xp.maximum(1 - weight * terms.curvature * variance, least)
    shift = variance / remainder * gradient
    divergence = xp.sum(remainder - 1 - xp.log(remainder) + shift * gradient, axis=1) / 2
    return shift, variance / remainder, divergence, remainder


def _remove_joint(
    variance: Array, terms: RowTerms, weight: Array, least: float
) -> tuple[Array, ...]:
    """Return what `_remove_separate` does, for covariances of shape (n, outputs, outputs).

    The remaining shares are those along the eigenvectors of the whitened site.
    """
    xp = namespace(variance)
    gradient = weight * terms.gradient
    unit = identity(variance.shape[1], variance)
    factor = rounded_cholesky(variance)
    remainders, eigenvectors = xp.linalg.eigh(
        unit - factor.mT @ (weight[..., None] * terms.curvature) @ factor
    )
    remainders = xp.maximum(remainders, least)
    factor = factor @ eigenvectors / xp.sqrt(remainders)[:, None, :]
    whitened_gradient = (gradient[:, None, :] @ factor)[:, 0, :]
    divergence = xp.sum(remainders - 1 - xp.log(remainders) + whitened_gradient**2, axis=1) / 2
    return (
        (factor @ whitened_gradient[..., None])[..., 0],
        factor @ factor.mT,
        divergence,
        remainders,
    )
