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
from sklearn_blr.families.mixture import Categorical
from sklearn_blr.loop import step
from sklearn_blr.rule import Natural

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 4096
_LEAST_GAP, _LEAST_LOGIT, _TOLERANCE = 1e-150, -700.0, 1e-11
_LEAST_PROBABILITY = 1e-300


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
    """On the host. `gap` is how far the weighted losses have exceeded Bayes' mixture's."""

    expert_losses: Array
    own_loss: float = 0.0
    gap: float = 0.0
    n_rows: int = 0

    def rate(self, fixed: float | None) -> float:
        """Unless it is fixed, AdaHedge's (de Rooij, van Erven, Grunwald and Koolen, 2014)."""
        return fixed or _log_count(self.expert_losses) / max(self.gap, _LEAST_GAP)

    def weights(self, fixed: float | None) -> Array:
        return _weighed(self.expert_losses[:, None], self.rate(fixed))[0][:, 0]


def _log_count(losses: Array) -> float:
    return math.log(max(losses.shape[0], 2))


def _weighed(totals: Array, rates: Array) -> tuple[Array, Array]:
    """The weights after such total losses, and the loss so far of Bayes' mixture at such rates."""
    xp = namespace(totals)
    best = xp.min(totals, axis=0)
    site = xp.maximum(rates * (best - totals), _LEAST_LOGIT)
    q = step(Categorical.from_logits(xp.zeros_like(totals)), Natural((site,)), 1.0)
    return q.weights, best + xp.max(q.log_weights, axis=0) / rates


def _adapted(losses: Array, totals: Array, gap: float) -> tuple[Array, Array]:
    """Each row's weights, and the last gap.

    A row's rate depends on the rows before it alone, so revising all rates at once settles at
    least one more each time. In practice a few revisions settle them all.
    """
    xp = namespace(losses)
    gaps = xp.full_like(totals[0, :], gap)
    for _ in range(losses.shape[1] + 1):
        rates = _log_count(losses) / xp.maximum(gaps[:-1], _LEAST_GAP)
        (weights, before), after = (
            _weighed(totals[:, :-1], rates),
            _weighed(totals[:, 1:], rates)[1],
        )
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


def play(ledger: Ledger, forecasts: Array, y: Array, loss: str, rate: float | None) -> Ledger:
    """Forecast each row from those before it. `forecasts` is ``(experts, rows)``."""
    xp, start = namespace(y), 0
    while start < y.shape[0]:
        size = min(max(ledger.n_rows, _SMALLEST_BLOCK), _LARGEST_BLOCK, y.shape[0] - start)
        rows, start = slice(start, start + size), start + size
        losses = LOSSES[loss](forecasts[:, rows], y[rows])
        sums = xp.cumulative_sum(losses, axis=1, include_initial=True)
        totals = sums + like(ledger.expert_losses - np.min(ledger.expert_losses), sums)[:, None]
        if rate is None:
            weights, gap = _adapted(losses, totals, ledger.gap)
        else:
            weights, gap = _weighed(totals[:, :-1], rate)[0], like(ledger.gap, sums)
        own = xp.sum(_own_losses(weights, forecasts[:, rows], y[rows], loss))
        sums, own, gap = read_back((sums[:, -1], own, gap))
        own_loss, n_rows = ledger.own_loss + float(own), ledger.n_rows + size
        ledger = Ledger(ledger.expert_losses + sums, own_loss, float(gap), n_rows)
    return ledger
