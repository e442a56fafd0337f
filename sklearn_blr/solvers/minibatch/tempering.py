"""Posterior tempering: choose a factor on the variance of a network's mean-field posterior.

A network's weights are strongly correlated under the true posterior, and independent draws ignore
that. At their full variance the draws make the network underfit, and more so on cleaner data. The
variance is therefore multiplied by a factor, the solvers' `spread`. It is the square of the share
of the loss that the network leaves unexplained, so it is 1 on pure noise.

That loss also gives the noise level. It is measured on validation rows, which are held out for part
of the fit. On the training rows, overfitting would lower the factor, and a lower factor would allow
more overfitting. This is a heuristic, and no part of the rule.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from sklearn_blr.backend import Array, to_host
from sklearn_blr.data import Rows
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.priors.gaussian import GaussianPrior

# The smallest variance factor. It keeps some uncertainty even where the network fits exactly.
LEAST_VARIANCE_SCALE = 0.02
# The share of the rows that is held out. More would measure the loss better, but train on less.
_VALIDATION_SHARE = 0.15
_MAX_VALIDATION_ROWS = 2048  # These give the mean loss to a few percent, which is enough.
_MIN_VALIDATION_ROWS = 3  # With fewer, the noise's Student-t would have no finite variance.
# The share of the epochs before the first validation. Until then the network explains little, so
# the factor would come out large, and the noisy draws would keep the network from improving.
_FIRST_VALIDATION = 0.2
# The share of the epochs after which the validation rows join the training rows.
_LAST_VALIDATION = 0.7


@dataclass(frozen=True)
class Validation:
    """The split into training and validation rows, and what the validation loss implies."""

    training: Rows  # all rows, with zero weight on those that are held out
    held_out: Rows
    constant_misfit: float  # the `log_misfit` of the best constant prediction
    untempered_scale: float  # the precision scale of the prior's learnt groups at a factor of 1

    def length(self, n_epochs: int) -> int:
        """Return the number of epochs for which the rows are held out."""
        return int(_LAST_VALIDATION * n_epochs)

    def is_due(self, epochs_done: int, n_epochs: int, interval: int) -> bool:
        """Return whether to measure the validation loss now. `interval` is in epochs."""
        is_open = _FIRST_VALIDATION * n_epochs <= epochs_done <= max(self.length(n_epochs), 1)
        return is_open and not epochs_done % interval

    def loss(self, model: NetworkModel, weights: Array) -> float:
        """Return the mean loss of the validation rows at these weights."""
        return model.loss(weights, self.held_out) / self.held_out.total_weight

    def variance_scale(self, misfit: float) -> float:
        """Return the variance factor for this `log_misfit` of the validation rows."""
        return max(math.exp(2 * min(misfit - self.constant_misfit, 0.0)), LEAST_VARIANCE_SCALE)

    def prior(self, prior: GaussianPrior, variance_scale: float) -> GaussianPrior:
        """Return the prior for this variance factor.

        The learnt groups' precision scale goes from 1 at a factor of 0 to `untempered_scale` at 1.
        """
        return prior.with_values(dict.fromkeys(prior.values, self.untempered_scale**variance_scale))


def hold_out(
    rows: Rows, constant_misfit: float, untempered_scale: float, rng: np.random.Generator
) -> Validation | None:
    """Choose validation rows at random, or return None if there are too few rows to spare any."""
    weight = to_host(rows.batch(slice(None)).weight)
    weighted = np.flatnonzero(weight)
    size = min(int(_VALIDATION_SHARE * weighted.size), _MAX_VALIDATION_ROWS)
    if size < _MIN_VALIDATION_ROWS:
        return None
    held_out = rng.choice(weighted, size, replace=False)
    training_weight = weight.copy()
    training_weight[held_out] = 0
    training = replace(rows, weight=rows.device.move(training_weight))
    return Validation(training, rows.take(held_out), constant_misfit, untempered_scale)
