"""The class probabilities of a linear classifier whose posterior is a set of draws."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from sklearn_blr.backend import Array, device_of
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.probabilities import Probabilities, SoftmaxDraws
from sklearn_blr.models.linear_outputs import DrawnOutputs

_BYTES_PER_LOGIT = 32  # of working memory, which allows for four float64 temporaries


@dataclass(frozen=True)
class DrawnProbabilities:
    """The `Probabilities` at `rows` of the design matrix, of shape (n, width).

    A row has thousands of logits, so they are not kept, but computed for a few rows at a time.
    """

    outputs: DrawnOutputs
    likelihood: ObservationModel
    rows: Array

    def _map(self, summary: Callable[[Probabilities], Array], *, use_all: bool = False) -> Array:
        device = device_of(self.rows)
        draws = device.move(self.outputs.all_draws if use_all else self.outputs.leading_draws)
        n_outputs, width, n_draws = draws.shape
        matrix = device.xp.reshape(device.xp.permute_dims(draws, (1, 0, 2)), (width, -1))
        results = []
        for some in row_blocks(self.rows.shape[0], _BYTES_PER_LOGIT * matrix.shape[1], device):
            outputs = device.xp.reshape(self.rows[some, :] @ matrix, (-1, n_outputs, n_draws))
            results.append(summary(SoftmaxDraws(self.likelihood.to_logits(outputs))))
        return device.xp.concat(results)

    def mean(self) -> Array:
        return self._map(lambda draws: draws.mean())

    def log_mean(self) -> Array:
        return self._map(lambda draws: draws.log_mean())

    def std(self) -> Array:
        return self._map(lambda draws: draws.std())

    def quantiles(self, levels: Array) -> Array:
        # Quantiles in the tails need more draws than means do.
        return self._map(lambda draws: draws.quantiles(levels), use_all=True)

    def expected_entropy(self) -> Array:
        return self._map(lambda draws: draws.expected_entropy())
