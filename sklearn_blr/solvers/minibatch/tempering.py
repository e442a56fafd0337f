"""The departure of a cold posterior: how much of its variance a network's candidate keeps.

Independent draws cannot follow the narrow ridges of a network's posterior, so they cost it a fit
that the data would allow: the cleaner the data, the more. The draws therefore keep a share of the
variance: the square of the share of the loss that the network leaves unexplained, which on pure
noise is all of it. That loss, which also gives the noise, is measured on rows held out for a while.
On the fitted rows, overfitting would lower it, and so feed itself.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from sklearn_blr.backend import Array, to_host
from sklearn_blr.data import Rows
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.priors.gaussian import GaussianPrior

LEAST_SPREAD = 0.02
_HELD_SHARE, _MOST_HELD, _FEWEST_HELD = 0.15, 2048, 3
# Shares of the epochs. At first nothing is explained yet, and a warm q would keep it so.
_FIRST_LOOK, _LAST_LOOK = 0.2, 0.7


@dataclass(frozen=True)
class Validation:
    """`kept` has all the rows, with no weight on those that are `held_out`."""

    kept: Rows
    held_out: Rows
    constant_misfit: float  # of the best constant prediction, as `log_misfit` has it
    warmest_strength: float  # of the prior's learnt groups, when nothing is explained

    def length(self, n_epochs: int) -> int:
        """The epochs for which the rows are held out."""
        return int(_LAST_LOOK * n_epochs)

    def is_due(self, epochs_done: int, n_epochs: int, interval: int) -> bool:
        is_open = _FIRST_LOOK * n_epochs <= epochs_done <= max(self.length(n_epochs), 1)
        return is_open and not epochs_done % interval

    def loss(self, model: NetworkModel, weights: Array) -> float:
        return model.loss(weights, self.held_out) / self.held_out.total_weight

    def spread(self, misfit: float) -> float:
        return max(math.exp(2 * min(misfit - self.constant_misfit, 0.0)), LEAST_SPREAD)

    def prior(self, prior: GaussianPrior, spread: float) -> GaussianPrior:
        return prior.with_values(dict.fromkeys(prior.values, self.warmest_strength**spread))


def hold_out(
    rows: Rows, constant_misfit: float, warmest_strength: float, rng: np.random.Generator
) -> Validation | None:
    """None if the rows are too few to spare any."""
    weight = to_host(rows.batch(slice(None)).weight)
    counted = np.flatnonzero(weight)
    size = min(int(_HELD_SHARE * counted.size), _MOST_HELD)
    if size < _FEWEST_HELD:
        return None
    held_out, kept = rng.choice(counted, size, replace=False), weight.copy()
    kept[held_out] = 0
    kept_rows = replace(rows, weight=rows.device.move(kept))
    return Validation(kept_rows, rows.take(held_out), constant_misfit, warmest_strength)
