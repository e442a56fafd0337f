"""What a model needs of a likelihood."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from sklearn_blr.backend import Array


class RowTerms(NamedTuple):
    """Each row's loss ``(n,)``, and its gradient ``(n, outputs)`` and curvature in the outputs.

    The curvature is ``(n, outputs, outputs)`` for a loss that is `joint`, else ``(n, outputs)``.
    Where that leaves out how the outputs interact, `coupling` holds what `RowLoss.product` needs.
    """

    loss: Array
    gradient: Array
    curvature: Array
    coupling: Array | None = None


class RowLoss(Protocol):
    """Minus the log-likelihood of a row as a function of its outputs. It sees no X or weights."""

    @property
    def n_outputs(self) -> int: ...

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        """The terms at the given outputs: the delta method."""

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        """The terms averaged over Gaussian outputs; `variance` is shaped like the curvature.

        The curvature is twice the derivative of the expected loss in the variance. A float32
        `variance` allows the costly work to be float32 too; the terms are float64.
        """

    def product(self, coupling: Array, direction: Array) -> Array:
        """Each row's curvature matrix times a direction ``(n, outputs)``."""
