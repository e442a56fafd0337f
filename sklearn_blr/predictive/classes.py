"""The posterior over each row's class probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, Device, as_float, device_of, namespace
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.likelihoods.probabilities import Probabilities
from sklearn_blr.predictive.arguments import central_levels, check_levels, one_per_row
from sklearn_blr.predictive.device import on_own_device


def entropy_of(log_probability: Array) -> Array:
    xp = namespace(log_probability)
    return -xp.vecdot(xp.exp(log_probability), log_probability)


class ClassDistribution:
    """For each of n rows, the posterior over its K class probabilities.

    Results are in the array type, device and dtype of X.

    Attributes
    ----------
    classes : ndarray of shape (K,)
        The labels, in the order of the columns.
    """

    def __init__(
        self,
        link: Callable[..., Probabilities],
        logits: Sequence[Array],
        classes: Array,
        dtype: str = "float64",
    ) -> None:
        self.classes = classes
        self._link, self._logits, self._dtype = link, logits, dtype

    @property
    def _device(self) -> Device:
        return device_of(self._logits[0])

    def __len__(self) -> int:
        return self._logits[0].shape[0]

    def __repr__(self) -> str:
        return f"ClassDistribution({len(self)} rows, {len(self.classes)} classes)"

    def _map(self, summary: Callable[[Probabilities], Array]) -> Array:
        def block(rows: slice) -> tuple[Array]:
            probabilities = self._link(*(part[rows, ...] for part in self._logits))
            return (as_float(summary(probabilities), self._dtype),)

        device = self._device
        row_bytes = max(256 * len(self.classes), 32 * math.prod(self._logits[0].shape[1:]))
        return map_blocks(block, row_blocks(len(self), row_bytes, device), device)[0]

    @on_own_device
    def mean(self) -> Array:
        """The predictive probabilities, of shape (n, K)."""
        return self._map(lambda probabilities: probabilities.mean())

    @on_own_device
    def std(self) -> Array:
        """The posterior standard deviation of each probability, of shape (n, K)."""
        return self._map(lambda probabilities: probabilities.std())

    @on_own_device
    def ppf(self, q: Any) -> Array:
        """Quantiles of each probability, of shape (n, K). A 1-D `q` adds a last axis."""
        levels = check_levels(q)
        quantiles = self._map(lambda probabilities: probabilities.quantiles(levels.reshape(-1)))
        return quantiles if levels.ndim else quantiles[..., 0]

    @on_own_device
    def interval(self, coverage: float = 0.9) -> tuple[Array, Array]:
        """A central credible interval for each probability: ``(low, high)``, each (n, K)."""
        bounds = self.ppf(central_levels(coverage))
        return bounds[..., 0], bounds[..., 1]

    @on_own_device
    def logpdf(self, y: Any) -> Array:
        """The log predictive probability of label `y`, or of one label for each row: (n,)."""
        labels = one_per_row(y, len(self))
        matches = labels[:, None] == self.classes
        known = matches.any(axis=1)
        if not known.all():
            raise ValueError(
                f"y holds the label {labels[~known].tolist()[0]!r}, which is not among the "
                f"model's classes {self.classes.tolist()}."
            )
        device = self._device
        log_mean = self._map(lambda probabilities: probabilities.log_mean())
        columns = device.move(np.argmax(matches, axis=1)[:, None])
        return device.xp.take_along_axis(log_mean, columns, axis=1)[:, 0]

    @on_own_device
    def entropy(self) -> Array:
        """The entropy of the predictive probabilities in nats, of shape (n,)."""
        return self._map(lambda probabilities: entropy_of(probabilities.log_mean()))

    @on_own_device
    def mutual_information(self) -> Array:
        """The part of `entropy` that knowing the weights would remove, of shape (n,)."""

        def information(probabilities: Probabilities) -> Array:
            entropy = entropy_of(probabilities.log_mean())
            xp = namespace(entropy)
            return entropy - xp.minimum(xp.maximum(probabilities.expected_entropy(), 0.0), entropy)

        return self._map(information)
