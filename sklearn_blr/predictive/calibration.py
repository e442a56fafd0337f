"""Correct how sharp a linear classifier's predictions are, if left-out rows clearly ask for it.

A prior of independent weights describes text and well-separated classes poorly, so that even the
exact posterior predicts too timidly there. Each row is scored under the posterior without it, which
needs no refit, at each of several factors.

Identical rows, like a weight above 1, can be independent observations or copies of one. If copies
stayed in the posterior, each would predict the others. So such rows are scored in both ways, and a
factor counts only as far as it helps in both.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import ndtri

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.linalg import rounded_cholesky, vecdot
from sklearn_blr.backend.quadrature import normal_points
from sklearn_blr.data import Batch, BlockHint, Rows, Source
from sklearn_blr.data.repeats import Repeats
from sklearn_blr.families.fitted import Draws
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.softmax import one_hot
from sklearn_blr.models.calibrated_outputs import Calibration, mean_variance
from sklearn_blr.predictive.leave_one_out import left_out
from sklearn_blr.result import FitResult

_LOG_FACTORS = np.arange(-2, 6) * math.log(3) / 2  # from a third to 16
_N_POINTS = 128  # of the quadrature, for three or more classes
_LARGEST_MARGIN = 75.0  # Sums of its exponential still fit in float32.
# The evidence is clear if the left-out log loss falls by this many nats in all, which chance gives
# once in a thousand times. The fall must also be this many standard errors, so that it does not
# come from a few rows, and this many nats for each row, so that it matters.
_CLEAR_NATS = 5.5
_CLEAR_ERRORS = 2.5
_USEFUL_NATS_PER_ROW = 0.002
# With more rows than this for each weight, the fit itself makes the predictions as sharp as they
# should be, so no rows are read.
_TALL_ROWS_PER_WEIGHT = 30
_LEAST_WEIGHTS = 16  # The same holds with fewer weights than this.
# Copies weaken the learnt prior. Past this share of them, it can be too weak for the left-out
# scores to be trusted.
_MOST_REPEATED_SHARE = 0.2
# The whole factor applies down to this many sds below the mean of the log of the rows' variances.
_FAMILIAR_STDS = 2.0
_TINY_VARIANCE = 1e-3  # Without an intercept, a row of zeros has no variance and so no log.
_MOST_ROWS = 4096  # About so many are scored. They give the factor to a few percent.


def _losses(
    likelihood: ObservationModel,
    candidates: list[Calibration],
    y: Array,
    mean: Array,
    variance: Array,
) -> Array:
    """Return the predictive log loss (candidates, n) of rows whose outputs have these moments."""
    xp = namespace(mean)
    if likelihood.n_outputs == 1:
        logs = (likelihood.probabilities(*c.applied(mean, variance)).log_mean() for c in candidates)
        return -xp.stack([vecdot(one_hot(y, 2), each) for each in logs])
    # Softmax is integrated in float32 and with few points, because this is done for each candidate.
    points, weights = normal_points(likelihood.n_outputs, _N_POINTS, cover_tails=False)
    points, weights = like(points.T, mean), like(weights, mean)
    spread = (
        rounded_cholesky(variance) @ points
        if likelihood.is_joint
        else xp.sqrt(variance)[..., None] * points
    )
    spread = likelihood.to_logits(spread)
    observed = one_hot(y, spread.shape[1])[:, None, :]
    spread, losses = as_float(spread - observed @ spread, "float32"), []
    for candidate in candidates:
        logits = likelihood.to_logits(candidate.applied(mean, variance)[0][..., None])
        margins = candidate.factor**0.5 * spread + as_float(logits - observed @ logits, "float32")
        odds = xp.sum(xp.exp(xp.minimum(margins, _LARGEST_MARGIN)), axis=1)
        losses.append(-xp.log(1 / as_float(odds) @ weights))
    return xp.stack(losses)


def _base_outputs(result: FitResult, rows: Source) -> Array:
    """Return the outputs of a model that knows only each class's share of the rows."""
    n_classes, likelihood = result.n_classes, result.likelihood
    if not result.scaling.intercept:
        return np.zeros(likelihood.n_outputs)
    hint = BlockHint(16 * n_classes, n_sums=n_classes)
    (totals,) = rows.sum(lambda batch: (batch.weight @ one_hot(batch.y, n_classes),), hint)
    shares = (totals + 1) / (totals + 1).sum()
    if n_classes == 2:
        is_probit = result.traits.link == "probit"
        return ndtri(shares[1:]) if is_probit else np.diff(np.log(shares))
    logits = np.log(shares) - np.log(shares).mean()
    return logits if likelihood.class_basis is None else likelihood.class_basis @ logits


def _is_eligible(result: FitResult) -> bool:
    """Return whether left-out rows can be scored, and might show anything."""
    return (
        result.model.is_linear
        and result.traits.normalized
        and not result.traits.is_ordered  # A factor on the output would not suit its cut points.
        and result.diagnostics.converged
        and result.mode.q.covariance.keeps_correlations
        # Draws come from a small table, and the mode's Gaussian would misjudge them.
        and not isinstance(result.components[0].q, Draws)
        and result.model.n_weights >= _LEAST_WEIGHTS
        and result.total_weight < _TALL_ROWS_PER_WEIGHT * result.model.n_weights
    )


def calibrated(result: FitResult, rows: Source) -> FitResult:
    """Return a classifier's `result` with a `Calibration`, or as it is. `rows` are the fit's."""
    if not _is_eligible(result):
        return result
    repeats = Repeats.of(rows, result.scaling)
    if repeats.share > _MOST_REPEATED_SHARE:
        return result
    base, mode = _base_outputs(result, rows), result.with_only(result.mode)
    candidates = [Calibration(math.exp(each), base) for each in _LOG_FACTORS]

    def scores(batch: Batch, removed: Array) -> tuple[Array, Array]:
        """Return each candidate's total gain, and its squares, with this weight left out.

        The second result has the sums of the logs of the rows' variances, and of their squares.
        """
        xp, part = namespace(batch.y), Rows(batch.X, batch.y, removed)
        mean, variance, *_ = left_out(mode, mode.mode, part, is_rough=True)
        by_block = (
            _losses(
                mode.likelihood, candidates, batch.y[some], mean[some, ...], variance[some, ...]
            )
            for some in row_blocks(part.n_rows, 16 * _N_POINTS * result.n_classes, part.device)
        )
        losses = xp.concat(list(by_block), axis=1)
        gains = losses[int(np.argmin(np.abs(_LOG_FACTORS))), :] - losses
        logs = xp.log(xp.maximum(mean_variance(variance), _TINY_VARIANCE))
        totals = xp.stack([gains @ batch.weight, gains**2 @ (batch.weight * removed)])
        return totals, xp.stack([logs, logs**2]) @ batch.weight

    def block(batch: Batch) -> tuple[Array, ...]:
        xp, identical = namespace(batch.y), repeats.total_weights(batch)
        as_copies, logs = scores(batch, identical)
        if not bool(xp.any(identical > 1 + 1e-6)):
            return as_copies, as_copies, logs
        return as_copies, scores(batch, xp.minimum(identical, 1.0))[0], logs

    if stride := rows.n_rows // _MOST_ROWS:
        rows = rows.every(stride | 1)
    (copy_gains, squares), (independent_gains, _), logs = rows.sum(block, BlockHint(1, n_sums=1))
    gains = np.minimum(copy_gains, independent_gains)
    count, best = rows.total_weight / result.design_effect, int(np.argmax(gains))
    gain, square = gains[best] / result.design_effect, squares[best] / result.design_effect**2
    error = math.sqrt(max(square - gain**2 / count, 0.0))
    if not gain > max(_CLEAR_NATS, _CLEAR_ERRORS * error, _USEFUL_NATS_PER_ROW * count):
        return result
    fine = np.linspace(_LOG_FACTORS[0], _LOG_FACTORS[-1], 200)
    factor = math.exp(fine[np.argmax(CubicSpline(_LOG_FACTORS, gains)(fine))])
    mean_log, mean_square = logs / rows.total_weight
    least_log = mean_log - _FAMILIAR_STDS * math.sqrt(max(mean_square - mean_log**2, 0.0))
    return replace(result, calibration=Calibration(factor, base, math.exp(least_log)))
