"""The interface through which a mixture or a hidden Markov model uses its K components."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from sklearn_blr.backend import Array, Device
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.families import Family
from sklearn_blr.rule import Natural

# The fewest rows in a block, however much memory a row needs. Smaller blocks would spend their time
# on reading the components' parameters.
_MIN_BLOCK_ROWS = 64


class DensityEvaluator(Protocol):
    """The components' parameters on the device of the rows, ready to process blocks of n rows."""

    @property
    def values_per_row(self) -> int:
        """Return the number of temporary values that one row needs, which sets the block size."""

    def features(self, X: Array) -> Array:
        """Transform a block of rows into the input of the other two methods."""

    def log_densities(self, features: Array) -> Array:
        """Return each row's expected log density under each component, with shape (K, n)."""

    def sums(self, features: Array, responsibilities: Array) -> tuple[Array, ...]:
        """Return the sufficient statistics, with rows weighted by `responsibilities` (K, n)."""


class Emissions(Family, Protocol):
    """The posterior of the parameters of each component's distribution over rows."""

    def evaluator(self, device: Device) -> DensityEvaluator: ...

    def site(self, sums: tuple[Array, ...]) -> Natural:
        """Convert the evaluator's sums to natural parameters."""

    def divergence(self) -> float:
        """Return the KL divergence from the prior, or 0 without a prior."""


def block_hint(evaluator: DensityEvaluator) -> BlockHint:
    """Return the bytes that the `evaluator` needs for each row, and the smallest block."""
    return BlockHint(8 * evaluator.values_per_row, _MIN_BLOCK_ROWS)


def data_site(q: Emissions, rows: Source, responsibilities: Callable[[Batch], Array]) -> Natural:
    """Return the site of all rows, given a function for each block's responsibilities (K, n)."""
    evaluator = q.evaluator(rows.device)

    def block_sums(batch: Batch) -> tuple[Array, ...]:
        return evaluator.sums(evaluator.features(batch.X), responsibilities(batch) * batch.weight)

    return q.site(rows.sum(block_sums, block_hint(evaluator)))
