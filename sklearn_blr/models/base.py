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
    """What the rows say at one q, summed with their weights."""

    site: Natural
    loss: float
    variance_loss: float  # the part of the loss that is due to q's variance, to second order
    rounding: float  # how far rounding may have moved the loss
    # An estimate of the share of a full step's length that is still to go after it.
    contraction: float = 1.0
    # The whole curvature times a vector, where the site holds only its diagonal blocks.
    curvature_product: Callable[[Array], Array] | None = None


class Model(Protocol):
    def data_term(self, q: Gaussian, rows: Source) -> DataTerm: ...
