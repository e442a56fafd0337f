"""The rule on a categorical candidate over experts, row after row: multiplicative weights.

Each row adds minus the rate times its losses to the natural parameters, so all rows' weights
come from one cumulative sum. Arrays have the experts first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, like, namespace, read_back
from sklearn_blr.backend.scan import scan
from sklearn_blr.families.mixture import Categorical
from sklearn_blr.loop import step
from sklearn_blr.rule import Natural

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 4096
_LEAST_GAP, _LEAST_LOGIT, _TOLERANCE = 1e-150, -700.0, 1e-11
_LEAST_PROBABILITY = 1e-300
# Among fewer rows, an ordinary loss often exceeds all the others together.
_ROWS_BEFORE_CAP = 10
# Of a loss. A squared normal error is ten times its mean about once in 600 rows.
_RANGE_OVER_MEAN = 10.0


def _log_loss(forecast: Array, y: Array, complement: Array = None) -> Array:
    xp, complement = namespace(y), 1 - forecast if complement is None else complement
    hit, miss = (xp.log(xp.maximum(p, _LEAST_PROBABILITY)) for p in (forecast, complement))
    return -y * hit - (1 - y) * miss


LOSSES: dict[str, Callable[[Array, Array], Array]] = {
    "squared_error": lambda forecast, y: (forecast - y) ** 2,
    "absolute_error": lambda forecast, y: abs(forecast - y),
    "log_loss": _log_loss,
}


class Ledger(NamedTuple):
    """What is kept of the rows so far, on the host.

    `gap` is how far the weighted losses have exceeded those of Bayes' mixture. Each expert's total
    is kept in two parts, its `largest` loss and the `rest`, as a subtraction would lose the
    rest to rounding.
    """

    largest: Array
    rest: Array
    own_loss: float = 0.0
    gap: float = 0.0
    n_rows: int = 0

    @property
    def expert_losses(self) -> Array:
        return self.largest + self.rest

    def weights(self, rate: float | None) -> Array:
        """The weights for the next row. A `rate` of None is the adaptive one."""
        if rate is not None:
            return _weights(self.expert_losses[:, None], rate)[:, 0]
        counts = np.full(1, float(self.n_rows))
        totals = _capped_totals(self.largest[:, None], self.rest[:, None], counts)
        rates = _rates(totals, np.full(1, self.gap), _gap_limits(totals, counts))
        return _weights(totals, rates)[:, 0]


def _capped_totals(largest: Array, rest: Array, counts: Array) -> Array:
    """Total losses after `counts` rows, in which no one row counts for more than all the others."""
    xp = namespace(rest)
    return rest + xp.where(counts < _ROWS_BEFORE_CAP, largest, xp.minimum(largest, rest))


def _gap_limits(totals: Array, counts: Array) -> Array:
    """The gaps that give the textbook rate for losses on the scale of the best expert's.

    That rate is ``sqrt(8 log(experts) / rows) / range``. AdaHedge's own follows the widest losses,
    so one absurd forecast would leave all the other experts' weights equal.
    """
    xp = namespace(totals)
    factor = _RANGE_OVER_MEAN * math.sqrt(_log_count(totals) / 8)
    return factor * xp.min(totals, axis=0) / xp.sqrt(xp.maximum(counts, 1.0))


def _rates(totals: Array, gaps: Array, limits: Array) -> Array:
    """AdaHedge's rates (de Rooij, van Erven, Grunwald and Koolen, 2014), with limited gaps."""
    xp = namespace(totals)
    return _log_count(totals) / xp.maximum(xp.minimum(gaps, limits), _LEAST_GAP)


def _log_count(losses: Array) -> float:
    return math.log(max(losses.shape[0], 2))


def _weights(totals: Array, rates: Array) -> Array:
    """The weights after such total losses."""
    return _weighed(namespace(totals).min(totals, axis=0) - totals, rates)[0]


def _weighed(leads: Array, rates: Array) -> tuple[Array, Array]:
    """The weights, and how far the loss of Bayes' mixture is from the best expert's.

    `leads` are the best total loss less each expert's.
    """
    xp = namespace(leads)
    site = xp.maximum(rates * leads, _LEAST_LOGIT)
    q = step(Categorical.from_logits(xp.zeros_like(leads)), Natural((site,)), 1.0)
    return q.weights, xp.max(q.log_weights, axis=0) / rates


def _adapted(totals: Array, counts: Array, gap: float) -> tuple[Array, Array]:
    """Each row's weights, and the last gap.

    A row's rate depends on the rows before it alone, so revising all rates at once settles at
    least one more each time. In practice a few revisions settle them all.
    """
    xp = namespace(totals)
    leads, limits = xp.min(totals, axis=0) - totals, _gap_limits(totals, counts)[:-1]
    losses = leads[:, :-1] - leads[:, 1:]  # They are measured from the best expert's.
    gaps = xp.full_like(totals[0, :], gap)
    for _ in range(losses.shape[1] + 1):
        rates = _rates(totals, gaps[:-1], limits)
        weights, before = _weighed(leads[:, :-1], rates)
        after = _weighed(leads[:, 1:], rates)[1]
        excess = xp.maximum(xp.sum(weights * losses, axis=0) - (after - before), 0.0)
        gaps, last = gap + xp.cumulative_sum(excess, include_initial=True), gaps
        if bool(xp.all(xp.abs(gaps - last) <= _TOLERANCE * gaps)):
            break
    return weights, gaps[-1]


def _own_losses(weights: Array, forecasts: Array, y: Array, loss: str) -> Array:
    xp = namespace(y)
    mixed = xp.sum(weights * forecasts, axis=0)
    if loss != "log_loss":
        return LOSSES[loss](mixed, y)
    # One less a forecast that rounds to one would lose the doubters' share, and with it the bound.
    return _log_loss(mixed, y, xp.sum(weights * (1 - forecasts), axis=0))


def _running_parts(ledger: Ledger, losses: Array) -> tuple[Array, Array]:
    """Each expert's largest loss and the sum of its others, before these rows and after each."""
    xp = namespace(losses)
    largest = xp.concat([like(ledger.largest, losses)[:, None], losses], axis=1)
    if bool(xp.any(losses > largest[:, :1])):
        largest = scan(xp.maximum, largest.T).T
    else:
        largest = xp.broadcast_to(largest[:, :1], largest.shape)
    rest = xp.cumulative_sum(xp.minimum(losses, largest[:, :-1]), axis=1, include_initial=True)
    return largest, rest + like(ledger.rest, losses)[:, None]


def play(ledger: Ledger, forecasts: Array, y: Array, loss: str, rate: float | None) -> Ledger:
    """Forecast each row from those before it. `forecasts` is ``(experts, rows)``."""
    xp, start = namespace(y), 0
    while start < y.shape[0]:
        size = min(max(ledger.n_rows, _SMALLEST_BLOCK), _LARGEST_BLOCK, y.shape[0] - start)
        rows, start = slice(start, start + size), start + size
        losses = LOSSES[loss](forecasts[:, rows], y[rows])
        largest, rest = _running_parts(ledger, losses)
        if rate is None:
            counts = like(ledger.n_rows + np.arange(size + 1), losses)
            weights, gap = _adapted(_capped_totals(largest, rest, counts), counts, ledger.gap)
        else:
            weights, gap = _weights((largest + rest)[:, :-1], rate), like(ledger.gap, losses)
        own = xp.sum(_own_losses(weights, forecasts[:, rows], y[rows], loss))
        largest, rest, own, gap = read_back((largest[:, -1], rest[:, -1], own, gap))
        own_loss, n_rows = ledger.own_loss + float(own), ledger.n_rows + size
        ledger = Ledger(largest.copy(), rest.copy(), own_loss, float(gap), n_rows)
    return ledger
