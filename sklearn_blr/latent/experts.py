"""Multiplicative weights over K experts, computed for many rows at once.

The weights are the softmax of minus the rate times each expert's total loss. That is the closed
form of the learning rule for a categorical distribution, so nothing here calls `loop.step`. The
weights before every row come from one cumulative sum. Arrays have the experts on their first axis.

The adaptive rate is AdaHedge's (de Rooij, van Erven, Grunwald and Koolen, 2014): log(K) divided by
the cumulative mixability gap. A row's gap is the experts' weighted mean loss minus the mix loss,
``-log(sum(weights * exp(-rate * losses))) / rate``.

With the adaptive rate, outliers are handled in two ways. An outlying y gives every expert a huge
loss, so that row's losses are scaled down together. An outlying forecast gives one expert a huge
loss, so each expert's largest loss is capped.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, like, namespace, read_back, to_host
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
# The bound on a row's smallest loss, as a multiple of the median expert's mean loss. A squared
# normal error exceeds it about once in 100,000 rows. Bounded rows count towards that mean, which
# stays finite while they are fewer than one in 20.
_BOUND_OVER_MEAN = 20.0
# The number of first rows that are bounded together, once all of them have arrived. They have no
# earlier rows to be compared with. Their upper quartile withstands seven outliers.
_N_FIRST_ROWS = 32
# The relative change at which the rows' factors have converged. It is just above their rounding.
_FACTOR_TOLERANCE = 1e-13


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

    The adaptive rate uses totals in which outlying rows are scaled down. Each such total is kept
    in two parts. If the largest loss were subtracted from a total instead, one huge loss would
    round the others away.
    """

    expert_losses: Array  # (K,), each expert's plain total loss
    largest: Array  # (K,), each expert's largest scaled loss
    rest: Array  # (K,), the sum of each expert's other scaled losses
    own_loss: float = 0.0  # the total loss of the combined forecasts
    gap: float = 0.0  # the cumulative mixability gap
    n_rows: int = 0
    first_losses: Array | None = None  # (K, n_rows), while the first rows are still to be bounded

    @classmethod
    def empty(cls, n_experts: int) -> CumulativeLosses:
        """Return the summary of no rows."""
        zeros = np.zeros(n_experts)
        return cls(zeros, zeros, zeros, first_losses=np.zeros((n_experts, 0)))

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
        if earlier.n_rows < _N_FIRST_ROWS:  # A block must end where the first rows do.
            size = min(size, _N_FIRST_ROWS - earlier.n_rows)
        rows = slice(start, start + size)
        earlier = _add_block(earlier, forecasts[:, rows], y[rows], loss, rate)
        start += size
    return earlier


def _add_block(
    earlier: CumulativeLosses, forecasts: Array, y: Array, loss: str, rate: float | None
) -> CumulativeLosses:
    """Do the work of `add_rows` for one block, and transfer its results to the host together."""
    xp = namespace(y)
    # Flattening puts each expert's forecasts side by side in memory, which speeds up reductions.
    forecasts = xp.reshape(xp.reshape(forecasts, (-1,)), forecasts.shape)
    losses = LOSSES[loss](forecasts, y)
    if rate is None:
        counts = like(earlier.n_rows + np.arange(y.shape[0] + 1), losses)
        largest, rest = _running_parts(earlier, _bounded_losses(earlier, losses, counts))
        weights, gap = _adahedge(_capped_totals(largest, rest, counts), counts, earlier.gap)
        largest, rest = largest[:, -1], rest[:, -1]
    else:
        totals = xp.cumulative_sum(losses, axis=1, include_initial=True)[:, :-1]
        weights = _weights(totals + like(earlier.expert_losses, losses)[:, None], rate)
    sums = (xp.sum(losses, axis=1), xp.sum(_combined_losses(weights, forecasts, y, loss)))
    if rate is None:
        (added, own_loss), (largest, rest, gap) = read_back((sums, (largest, rest, gap)))
    else:
        added, own_loss = read_back(sums)
        largest, rest, gap = earlier.largest, earlier.rest + added, earlier.gap
    later = CumulativeLosses(
        expert_losses=earlier.expert_losses + added,
        largest=largest.copy(),
        rest=rest.copy(),
        own_loss=earlier.own_loss + float(own_loss),
        gap=float(gap),
        n_rows=earlier.n_rows + y.shape[0],
    )
    if rate is not None or earlier.first_losses is None:
        return later
    return _with_first_losses(later, np.hstack([earlier.first_losses, to_host(losses)]))


def _with_first_losses(summary: CumulativeLosses, losses: Array) -> CumulativeLosses:
    """Keep the `losses` (K, rows) of all rows so far, or bound them if there are enough.

    The upper quartile of an expert's losses stands in for their mean, which outliers would inflate.
    """
    n_rows = losses.shape[1]
    if n_rows < _N_FIRST_ROWS:
        return summary._replace(first_losses=losses)
    bound = _BOUND_OVER_MEAN * _median_expert(np.sort(losses)[:, 3 * n_rows // 4, None])
    factors = _row_factors(losses.min(axis=0), bound)
    if np.all(factors == 1):
        return summary
    # The outliers have also inflated the gap, so run through the rows again.
    largest, rest = _running_parts(CumulativeLosses.empty(len(losses)), losses * factors)
    counts = np.arange(n_rows + 1.0)
    _, gap = _adahedge(_capped_totals(largest, rest, counts), counts, 0.0)
    return summary._replace(largest=largest[:, -1].copy(), rest=rest[:, -1].copy(), gap=float(gap))


def _bounded_losses(earlier: CumulativeLosses, losses: Array, counts: Array) -> Array:
    """Return the losses (K, rows), with each row scaled so that its smallest is within a bound.

    Scaling keeps the ratios between the experts' losses. They are close to 1 for an outlying y, so
    that row hardly moves the weights. An expert who foresaw an extreme y keeps the advantage.

    A row's bound depends on the scaled losses of the earlier rows, so the factors are found by
    fixed-point iteration. Each iteration makes at least one more factor exact.
    """
    if earlier.n_rows < _N_FIRST_ROWS:
        return losses
    xp = namespace(losses)
    smallest = xp.min(losses, axis=0)
    multiples = _BOUND_OVER_MEAN / counts[:-1]
    # Totals only grow, so those before the block give bounds that are too low, if anything.
    first_totals = earlier.rest + np.minimum(earlier.largest, earlier.rest)
    bounds = multiples * float(_median_expert(first_totals[:, None])[0])
    if bool(xp.all(smallest <= bounds)):
        return losses
    factors = _row_factors(smallest, bounds)
    for _ in range(losses.shape[1]):
        totals = _capped_totals(*_running_parts(earlier, losses * factors), counts)
        previous = factors
        factors = _row_factors(smallest, multiples * _median_expert(totals[:, :-1]))
        if bool(xp.all(xp.abs(factors - previous) <= _FACTOR_TOLERANCE * factors)):
            break
    return losses * factors


def _median_expert(values: Array) -> Array:
    """Return the upper median of `values` (K, rows) over the experts, with shape (rows,).

    Neither one perfect expert nor a minority of absurd ones can set it.
    """
    return namespace(values).sort(values, axis=0)[values.shape[0] // 2, :]


def _row_factors(smallest: Array, bounds: Array) -> Array:
    """Return the factors that bring each row's `smallest` loss within its bound.

    A bound of 0 means that the experts have made no errors to compare with, so it is ignored.
    """
    xp = namespace(smallest)
    exceeds = (smallest > bounds) & (bounds > 0)
    return xp.where(exceeds, bounds / xp.where(exceeds, smallest, 1.0), 1.0)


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
