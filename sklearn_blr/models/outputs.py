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

# Takes arrays for a block of rows, such as their means and variances, and returns those to keep.
Summaries: TypeAlias = Callable[..., Iterable[Array]]
_MIN_BLOCK_ROWS = 64  # With fewer, Python's overhead would outweigh a block's work.


class NonFiniteOutput(ArithmeticError):
    """A row's output is NaN or infinite, because the row holds such a value or a huge one."""


def finite(values: Array) -> Array:
    """Return `values`, or raise `NonFiniteOutput` if their sum is not finite."""
    if not math.isfinite(float(namespace(values).sum(values))):
        raise NonFiniteOutput
    return values


def unchanged(*values: Array) -> Iterable[Array]:
    """Return the arguments. This is the `Summaries` function that keeps everything."""
    return values


class Outputs(ABC):
    """The outputs of a fitted model at new rows, under one component of its posterior.

    The work is done on the device of X. Outputs are float64, and the first is in the units of y.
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
        """Draw outputs ``(n, outputs, draws)``, with one draw of the weights for each noise ratio.

        A noise ratio is a draw of the noise variance, divided by its mean.
        """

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
    """Apply `function` to blocks of rows, and concatenate its results.

    `n_values` is the working memory of one row, in numbers, and sets the size of a block. If X is
    sparse and `function` keeps it so (`stays_sparse`), the stored entries set the size instead.
    """
    device = device_of(X)
    blocks = blocks_of(X, device, 8 * n_values, min_rows, X.shape[1] if stays_sparse else None)
    return map_blocks(lambda rows: function(row_slice(X, rows)), blocks, device)
