"""The posterior over each row's class probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, Device, as_float, device_of, namespace
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.backend.checks import distinct_labels
from sklearn_blr.backend.linalg import vecdot
from sklearn_blr.likelihoods.probabilities import Probabilities
from sklearn_blr.predictive.arguments import central_levels, check_levels, one_per_row
from sklearn_blr.predictive.device import on_own_device

# A row's working memory in bytes for each class, which allows for 32 quadrature nodes in float64.
_BYTES_PER_CLASS = 256
# A row's working memory in bytes for each stored logit, which allows for four float64 temporaries.
_BYTES_PER_LOGIT = 32


def entropy_of(log_probability: Array) -> Array:
    """Return the entropy in nats of distributions given as log probabilities on the last axis."""
    xp = namespace(log_probability)
    return -vecdot(xp.exp(log_probability), log_probability)


class ClassDistribution:
    """The posterior over the K class probabilities of each of n rows.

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
        self._link = link  # Turns a block of each array in `logits` into `Probabilities`.
        self._logits = logits
        self._dtype = dtype

    @property
    def _device(self) -> Device:
        return device_of(self._logits[0])

    def __len__(self) -> int:
        return self._logits[0].shape[0]

    def __repr__(self) -> str:
        return f"ClassDistribution({len(self)} rows, {len(self.classes)} classes)"

    def _map(self, summary: Callable[[Probabilities], Array]) -> Array:
        """Compute a `summary` of the probabilities block by block, and join the results."""

        def block(rows: slice) -> tuple[Array]:
            probabilities = self._link(*(part[rows, ...] for part in self._logits))
            return (as_float(summary(probabilities), self._dtype),)

        device = self._device
        row_bytes = max(
            _BYTES_PER_CLASS * len(self.classes),
            _BYTES_PER_LOGIT * math.prod(self._logits[0].shape[1:]),
        )
        return map_blocks(block, row_blocks(len(self), row_bytes, device), device)[0]

    @on_own_device
    def mean(self) -> Array:
        """Return the predictive probabilities, of shape (n, K)."""
        return self._map(lambda probabilities: probabilities.mean())

    @on_own_device
    def std(self) -> Array:
        """Return the posterior standard deviation of each probability, of shape (n, K)."""
        return self._map(lambda probabilities: probabilities.std())

    @on_own_device
    def ppf(self, q: Any) -> Array:
        """Return quantiles of each probability, of shape (n, K). A 1-D `q` adds a last axis."""
        levels = check_levels(q)
        quantiles = self._map(lambda probabilities: probabilities.quantiles(levels.reshape(-1)))
        return quantiles if levels.ndim else quantiles[..., 0]

    @on_own_device
    def interval(self, coverage: float = 0.9) -> tuple[Array, Array]:
        """Return a central credible interval ``(low, high)`` for each probability, each (n, K)."""
        bounds = self.ppf(central_levels(coverage))
        return bounds[..., 0], bounds[..., 1]

    @on_own_device
    def logpdf(self, y: Any) -> Array:
        """Return the log predictive probability of `y`, of shape (n,).

        `y` is one label, or one label for each row.
        """
        labels = one_per_row(y, len(self))
        if labels.dtype.hasobject:  # Only an array of objects can mix text with missing values.
            distinct_labels(labels)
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
        """Return the entropy of the predictive probabilities in nats, of shape (n,)."""
        return self._map(lambda probabilities: entropy_of(probabilities.log_mean()))

    @on_own_device
    def mutual_information(self) -> Array:
        """Return the mutual information between the label and the weights, of shape (n,).

        This is the part of `entropy` that knowing the weights would remove.
        """

        def information(probabilities: Probabilities) -> Array:
            entropy = entropy_of(probabilities.log_mean())
            xp = namespace(entropy)
            return entropy - xp.minimum(xp.maximum(probabilities.expected_entropy(), 0.0), entropy)

        return self._map(information)
