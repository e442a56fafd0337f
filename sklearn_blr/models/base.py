"""What the objective needs of a model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from sklearn_blr.backend import Array
from sklearn_blr.data import Source
from sklearn_blr.families import Gaussian
from sklearn_blr.rule import Natural


@dataclass(frozen=True)
class DataTerm:
    """The data's site and expected loss at one q, each a weighted sum over the rows."""

    site: Natural
    loss: float
    variance_loss: float  # the part of the loss that is due to q's variance, to second order
    rounding: float  # how far rounding may have moved the loss
    # An estimate of the error that remains after a step at rate 1, as a share of the step's length.
    contraction: float = 1.0
    # Multiplies a vector by the whole curvature. It is set if the site holds only diagonal blocks.
    curvature_product: Callable[[Array], Array] | None = None


class Model(Protocol):
    """A model that a full-batch solver can fit. It holds no fitted state."""

    def data_term(self, q: Gaussian, rows: Source) -> DataTerm:
        """Return the data's site and loss at `q`, from one pass over the rows."""
