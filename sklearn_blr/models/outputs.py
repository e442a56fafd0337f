"""The distribution of a fitted model's outputs at new rows."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from sklearn_blr.backend import Array, device_of, namespace
from sklearn_blr.backend.blocks import map_blocks
from sklearn_blr.backend.sparse import blocks_of, row_slice
from sklearn_blr.data.scaling import Scaling

# Takes a block of rows' arrays, such as their means and variances, and returns those to keep.
Summaries: TypeAlias = Callable[..., Iterable[Array]]
_MIN_BLOCK_ROWS = 64  # With fewer, Python's overhead would outweigh a block's work.


class NonFiniteOutput(ArithmeticError):
    """A row's output is NaN or infinite, so the row itself is or nearly is."""


def finite(values: Array) -> Array:
    if not math.isfinite(float(namespace(values).sum(values))):
        raise NonFiniteOutput
    return values


def unchanged(*values: Array) -> Iterable[Array]:
    return values


class Outputs(ABC):
    """A model together with one component of its posterior.

    It computes where X lives. Outputs are float64, and the first is in the units of y.
    """

    def __init__(self, scaling: Scaling, n_outputs: int) -> None:
        self.design = scaling.design
        self.output_scales, self.output_centers = scaling.output_map(n_outputs)

    @abstractmethod
    def mean(self, X: Array) -> Array:
        """Return the posterior mean of the outputs, of shape (n, outputs)."""

    @abstractmethod
    def map_moments(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        """Apply `function` to the mean and variance of the outputs, a block of rows at a time."""

    @abstractmethod
    def sample(self, X: Array, noise_ratios: Array, rng: np.random.Generator) -> Array:
        """Return ``(n, outputs, draws)``, with one draw of the weights for each noise ratio."""

    def noise_dependent_variance(self, X: Array) -> Array:
        """Return the part of one output's variance that is proportional to the noise variance."""
        return 0.0


def map_rows(
    X: Array,
    n_values: int,
    function: Summaries,
    min_rows: int = _MIN_BLOCK_ROWS,
    *,
    stays_sparse: bool = False,
) -> list[Array]:
    """Apply `function` to blocks of rows, and join its results.

    `n_values` is the working memory of a row in numbers, unless it is sparse and `stays_sparse`.
    """
    device = device_of(X)
    blocks = blocks_of(X, device, 8 * n_values, min_rows, X.shape[1] if stays_sparse else None)
    return map_blocks(lambda rows: function(row_slice(X, rows)), blocks, device)
