"""All that a fitted linear model is: numbers, strings and NumPy arrays, in scaled coordinates."""

from __future__ import annotations

from dataclasses import dataclass

from sklearn_blr.backend import Array
from sklearn_blr.fitting.problem import Scaling


@dataclass(frozen=True)
class DataSite:
    """The data's natural parameters apart from the prior's, at unit noise and temperature.

    With d = w - anchor, the rows' loss is ``loss - linear @ d + d @ curvature @ d / 2``: exactly
    for a squared loss and a full covariance, else as the rule approximates it.
    """

    anchor: Array
    loss: float
    linear: Array
    curvature: Array


@dataclass(frozen=True)
class Fitted:
    scaling: Scaling
    total_weight: float
    n_classes: int  # 0 for regression
    # Output by output, the intercept last. A full softmax has the K - 1 contrasts as outputs.
    mean: Array
    root: Array  # of the covariance: (blocks, n, n), or standard deviations
    data_site: DataSite
    prior_precisions: Array  # of one output's weights
    prior_strength: float
    prior_precision: Array  # in the units of the estimator's parameter
    noise_precision: float
    noise_dof: float | None  # None if the noise was not learnt
    solver: str
    covariance_type: str
    elbo: float
    loss_curve: Array
    converged: bool
    n_rejected: int

    @property
    def n_outputs(self) -> int:
        return self.mean.size // self.prior_precisions.size

    @property
    def has_contrasts(self) -> bool:
        return self.n_classes > 2 and self.n_outputs < self.n_classes
