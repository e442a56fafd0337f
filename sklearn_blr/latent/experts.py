"""Multiplicative weights over K experts, computed for many rows at once.

The weights are the softmax of minus the rate times each expert's total loss. That is the closed
form of the learning rule for a categorical distribution, so nothing here calls `loop.step`. The
weights before every row come from one cumulative sum. Arrays have the experts on their first axis.

The adaptive rate is AdaHedge's (de Rooij, van Erven, Grunwald and Koolen, 2014): log(K) divided by
the cumulative mixability gap. A row's gap is the experts' weighted mean loss minus the mix loss,
``-log(sum(weights * exp(-rate * losses))) / rate``.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, like, namespace, read_back
from sklearn_blr.backend.scan import scan
from sklearn_blr.backend.special import log_sum_exp

# The fewest rows in a block. Blocks grow with the number of rows seen, because the adaptive rate
# changes fastest at the start, where a long block would need many fixed-point iterations.
_MIN_BLOCK_ROWS = 16
# The most rows in a block. It bounds the temporary arrays, of shape (K, rows).
_MAX_BLOCK_ROWS = 4096
# The smallest mixability gap, in units of loss. The first gap is 0, and the rate must be finite.
_LEAST_GAP = 1e-150
# The smallest log weight, relative to the largest. exp() gives subnormal numbers below -708.
_LEAST_LOGIT = -700.0
# The relative change at which the gaps have converged. It is just above the rounding of their sums.
_GAP_TOLERANCE = 1e-11
# The smallest probability in the log loss. It keeps the loss of a sure, wrong forecast finite.
_LEAST_PROBABILITY = 1e-300
# The number of rows from which an expert's largest loss is capped. Among fewer rows, an ordinary
# loss often exceeds all the others together.
_ROWS_BEFORE_CAP = 10
# The assumed range of the losses, as a multiple of the best expert's mean loss. A squared normal
# error exceeds ten times its mean about once in 600 rows.
_RANGE_OVER_MEAN = 10.0


def _log_loss(forecast: Array, y: Array, complement: Array = None) -> Array:
    """Return the binary cross-entropy. `complement` may give ``1 - forecast`` more precisely."""
    xp = namespace(y)
    complement = 1 - forecast if complement is None else complement
    log_forecast = xp.log(xp.maximum(forecast, _LEAST_PROBABILITY))
    log_complement = xp.log(xp.maximum(complement, _LEAST_PROBABILITY))
    return -y * log_forecast - (1 - y) * log_complement


LOSSES: dict[str, Callable[[Array, Array], Array]] = {
    "squared_error": lambda forecast, y: (forecast - y) ** 2,
    "absolute_error": lambda forecast, y: abs(forecast - y),
    "log_loss": _log_loss,
}


class CumulativeLosses(NamedTuple):
    """The summary of all rows so far, on the host.

    Each expert's total is kept in two parts. If the largest loss were subtracted from a total
    instead, one huge loss would round the others away.
    """

    largest: Array  # (K,), each expert's largest loss
    rest: Array  # (K,), the sum of each expert's other losses
    own_loss: float = 0.0  # the total loss of the combined forecasts
    gap: float = 0.0  # the cumulative mixability gap
    n_rows: int = 0

    @property
    def expert_losses(self) -> Array:
        return self.largest + self.rest

    def weights(self, rate: float | None) -> Array:
        """Return the weights for the next row, with shape (K,). A `rate` of None is adaptive."""
        if rate is not None:
            return _weights(self.expert_losses[:, None], rate)[:, 0]
        counts = np.full(1, float(self.n_rows))
        totals = _capped_totals(self.largest[:, None], self.rest[:, None], counts)
        rates = _adaptive_rates(totals, np.full(1, self.gap), _gap_limits(totals, counts))
        return _weights(totals, rates)[:, 0]


def add_rows(
    earlier: CumulativeLosses, forecasts: Array, y: Array, loss: str, rate: float | None
) -> CumulativeLosses:
    """Forecast each row with the weights from earlier rows, and return the new cumulative losses.

    `forecasts` has shape (K, rows). A `rate` of None is adaptive.
    """
    start = 0
    while start < y.shape[0]:
        size = min(max(earlier.n_rows, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS, y.shape[0] - start)
        rows = slice(start, start + size)
        earlier = _add_block(earlier, forecasts[:, rows], y[rows], loss, rate)
        start += size
    return earlier


def _add_block(
    earlier: CumulativeLosses, forecasts: Array, y: Array, loss: str, rate: float | None
) -> CumulativeLosses:
    """Do the work of `add_rows` for one block, with one transfer of results to the host."""
    n_rows = y.shape[0]
    losses = LOSSES[loss](forecasts, y)
    largest, rest = _running_parts(earlier, losses)
    if rate is None:
        counts = like(earlier.n_rows + np.arange(n_rows + 1), losses)
        weights, gap = _adahedge(_capped_totals(largest, rest, counts), counts, earlier.gap)
    else:
        weights = _weights((largest + rest)[:, :-1], rate)
        gap = like(earlier.gap, losses)
    own_loss = namespace(y).sum(_combined_losses(weights, forecasts, y, loss))
    largest, rest, own_loss, gap = read_back((largest[:, -1], rest[:, -1], own_loss, gap))
    return CumulativeLosses(
        largest=largest.copy(),
        rest=rest.copy(),
        own_loss=earlier.own_loss + float(own_loss),
        gap=float(gap),
        n_rows=earlier.n_rows + n_rows,
    )


def _running_parts(earlier: CumulativeLosses, losses: Array) -> tuple[Array, Array]:
    """Return `largest` and `rest` before these rows and after each, with shape (K, rows + 1)."""
    xp = namespace(losses)
    largest = xp.concat([like(earlier.largest, losses)[:, None], losses], axis=1)
    if bool(xp.any(losses > largest[:, :1])):
        largest = scan(xp.maximum, largest.T).T
    else:  # No row sets a new maximum, which is the usual case late in a stream.
        largest = xp.broadcast_to(largest[:, :1], largest.shape)
    # Each row adds its own loss to the rest, or else the maximum that it displaces.
    rest = xp.cumulative_sum(xp.minimum(losses, largest[:, :-1]), axis=1, include_initial=True)
    return largest, rest + like(earlier.rest, losses)[:, None]


def _capped_totals(largest: Array, rest: Array, counts: Array) -> Array:
    """Return the total losses after `counts` rows, with the largest loss capped at the rest."""
    xp = namespace(rest)
    return rest + xp.where(counts < _ROWS_BEFORE_CAP, largest, xp.minimum(largest, rest))


def _adahedge(totals: Array, counts: Array, first_gap: float) -> tuple[Array, Array]:
    """Return the weights before each row (K, rows), and the cumulative gap after the last row.

    `totals` (K, rows + 1) and `counts` are the total losses and the numbers of rows, before the
    block and after each of its rows. The rates and the gaps depend on each other, and are found by
    fixed-point iteration. A row's rate depends only on earlier rows, so each iteration makes at
    least one more rate exact. In practice a few iterations are enough.
    """
    xp = namespace(totals)
    advantages = xp.min(totals, axis=0) - totals
    limits = _gap_limits(totals, counts)[:-1]
    # These losses are measured from the change in the best total, which cancels in the gap.
    losses = advantages[:, :-1] - advantages[:, 1:]
    gaps = xp.full_like(totals[0, :], first_gap)
    for _ in range(losses.shape[1] + 1):
        rates = _adaptive_rates(totals, gaps[:-1], limits)
        before = _log_weights(advantages[:, :-1], rates)
        after = _log_weights(advantages[:, 1:], rates)
        weights = xp.exp(before)
        # The best expert's logit is 0, so its log weight is minus the softmax's log normaliser.
        mix_losses = xp.max(after, axis=0) / rates - xp.max(before, axis=0) / rates
        row_gaps = xp.maximum(xp.sum(weights * losses, axis=0) - mix_losses, 0.0)
        previous = gaps
        gaps = first_gap + xp.cumulative_sum(row_gaps, include_initial=True)
        if bool(xp.all(xp.abs(gaps - previous) <= _GAP_TOLERANCE * gaps)):
            break
    return weights, gaps[-1]


def _gap_limits(totals: Array, counts: Array) -> Array:
    """Return the gaps at which the adaptive rate equals Hedge's rate for the best expert's losses.

    Hedge's rate is ``sqrt(8 log(K) / rows) / range``. AdaHedge's rate falls with the range of all
    experts' losses, so without a limit one very poor expert would leave the others' weights equal.
    """
    xp = namespace(totals)
    factor = _RANGE_OVER_MEAN * math.sqrt(_log_n_experts(totals) / 8)
    return factor * xp.min(totals, axis=0) / xp.sqrt(xp.maximum(counts, 1.0))


def _adaptive_rates(totals: Array, gaps: Array, limits: Array) -> Array:
    """Return AdaHedge's rate for each cumulative gap, after capping the gap at its limit."""
    xp = namespace(totals)
    return _log_n_experts(totals) / xp.maximum(xp.minimum(gaps, limits), _LEAST_GAP)


def _log_n_experts(totals: Array) -> float:
    """Return log(K). A single expert counts as two, so that the rate is not zero."""
    return math.log(max(totals.shape[0], 2))


def _weights(totals: Array, rates: Array) -> Array:
    """Return the weights (K, rows) for the total losses in each column of `totals`."""
    xp = namespace(totals)
    return xp.exp(_log_weights(xp.min(totals, axis=0) - totals, rates))


def _log_weights(advantages: Array, rates: Array) -> Array:
    """Return the log weights, from the best expert's total loss minus each expert's (K, rows)."""
    logits = namespace(advantages).maximum(rates * advantages, _LEAST_LOGIT)
    return logits - log_sum_exp(logits, axis=0)


def _combined_losses(weights: Array, forecasts: Array, y: Array, loss: str) -> Array:
    """Return each row's loss of the weighted average of the forecasts."""
    xp = namespace(y)
    combined = xp.sum(weights * forecasts, axis=0)
    if loss != "log_loss":
        return LOSSES[loss](combined, y)
    # If the average rounds to 1, then 1 minus it drops the experts who disagree. That would break
    # the regret bound, so the complements are averaged separately.
    return _log_loss(combined, y, xp.sum(weights * (1 - forecasts), axis=0))
