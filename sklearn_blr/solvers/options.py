"""How long a solver runs, and at what rate."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sklearn_blr.loop import Report, silent


@dataclass(frozen=True)
class SolverOptions:
    """The options of the full-batch and Gauss-Newton solvers.

    An update is one step on all rows, or one epoch if there is a `batch_size`.
    """

    rate: float
    max_updates: int
    tolerance: float  # in posterior standard deviations
    accelerate: bool = False  # Whether L-BFGS extrapolates the steps.
    # Whether `tolerance` applies to the error that is estimated to remain after the closing step.
    anticipate: bool = False
    batch_size: int | None = None
    rng: np.random.Generator | None = None  # shuffles the rows into minibatches
    report: Report = silent
