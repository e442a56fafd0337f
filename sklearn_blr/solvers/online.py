"""Online convex optimisation: online gradient descent and the online Newton step.

Each row updates the weights once, and they are then projected back into a ball around zero. Before
the projection, an update can be derived as a step of the rule at rate 1 with the previous Gaussian
as the prior. The code uses the closed forms, and does not call the rule. Each update needs the
previous one, so they all run on the host.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import brentq

from sklearn_blr.backend import HOST, Array, to_host
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.sparse import dense
from sklearn_blr.data import Rows
from sklearn_blr.data.scaling import Design
from sklearn_blr.families.covariance import DenseMatrix, DiagonalMatrix, SymmetricMatrix
from sklearn_blr.likelihoods.base import ObservationModel

# The learning rate of the online Newton step for classes, if the user gives none. The outer product
# of the gradient is divided by it, so a larger rate keeps the steps long for more rows.
_NEWTON_RATE = 2.0


@dataclass(frozen=True)
class OnlineGradient:
    """The state of online gradient descent, whose step size is ``1 / sqrt(squares)``.

    With a `learning_rate`, each row adds ``1 / learning_rate**2`` to `squares`. Without one, each
    row adds the squared length of its gradient, divided by the squared `radius`.
    """

    mean: Array
    squares: float
    radius: float
    learning_rate: float | None

    def updated(self, direction: Array, slope: float, curvature: float) -> Self:
        """Return the state after a row whose gradient is ``slope * direction``."""
        gradient = slope * direction
        if self.learning_rate:
            squares = self.squares + self.learning_rate**-2
        else:
            squares = self.squares + float(gradient @ gradient) / self.radius**2
        if math.isinf(self.squares):  # This would freeze the weights. NaN makes the fit fail.
            squares = math.nan
        mean = self.mean - gradient / math.sqrt(squares) if squares else self.mean
        mean = mean / max(math.sqrt(mean @ mean) / self.radius, 1.0)
        return type(self)(mean, squares, self.radius, self.learning_rate)

    @property
    def precision(self) -> SymmetricMatrix:
        """The inverse of the step size, times the identity."""
        return DiagonalMatrix(np.full(self.mean.size, math.sqrt(self.squares)))


@dataclass(frozen=True)
class OnlineNewton:
    """The state of the online Newton step. `covariance` is the inverse curvature, (d, d)."""

    mean: Array
    covariance: Array
    radius: float

    def updated(self, direction: Array, slope: float, curvature: float) -> Self:
        """Return the state after a row whose gradient is ``slope * direction``.

        The row adds `curvature` times the outer product of `direction` to the precision. The
        Sherman-Morrison formula gives the new covariance.
        """
        gain = self.covariance @ direction
        shrinkage = 1 / (1 + curvature * float(gain @ direction))
        covariance = self.covariance - (curvature * shrinkage * gain)[:, None] * gain
        mean = _projected(self.mean - slope * shrinkage * gain, covariance, self.radius)
        return type(self)(mean, covariance, self.radius)

    @property
    def precision(self) -> SymmetricMatrix:
        return DenseMatrix(np.linalg.inv(self.covariance)[None])


def _projected(mean: Array, covariance: Array, radius: float) -> Array:
    """Return the point of the ball that is nearest to `mean` in the precision's norm.

    That point is ``inverse(I + multiplier * covariance) @ mean``, for the Lagrange multiplier that
    puts it on the ball's surface.
    """
    if not radius**2 < mean @ mean < math.inf:
        return mean
    variances, axes = np.linalg.eigh(covariance)
    variances = np.maximum(variances, 1e-16 * variances[-1])  # Rounding can make one negative.
    coordinates = mean @ axes
    upper_bound = 2 * math.hypot(*coordinates) / radius / variances[0]

    def secular(multiplier: float) -> float:
        """Return a nearly linear function that is positive while the point is outside the ball."""
        return 1 / radius - 1 / math.hypot(*(coordinates / (1 + multiplier * variances)))

    multiplier = 0.0
    if secular(0.0) > 0:
        multiplier = brentq(secular, 0.0, upper_bound, xtol=1e-300, maxiter=500)
    return axes @ (coordinates / (1 + multiplier * variances))


def sweep(
    q: OnlineGradient | OnlineNewton,
    design: Design,
    likelihood: ObservationModel,
    rows: Rows,
    rate: float | None,
) -> tuple[OnlineGradient | OnlineNewton, float]:
    """Update q row by row. Return it, and the sum of each row's loss before its update."""
    total = 0.0
    # A regressor's own curvature gives recursive least squares. Other losses take the gradient's
    # outer product, as the regret bound requires.
    takes_outer_product = rate or likelihood.traits.is_for_classes
    for block in row_blocks(rows.n_rows, 8 * design.width, HOST):
        X, ys, weights = map(to_host, rows.batch(block)[:3])
        for x, y, weight in zip(dense(design.rows(X)), ys[:, None], weights.tolist(), strict=True):
            if not weight:
                continue
            terms = likelihood.terms(y, (q.mean.reshape(-1, x.size) @ x)[None])
            total += weight * float(terms.loss[0])
            if takes_outer_product:
                gradient = (terms.gradient.T * x).ravel()
                q = q.updated(gradient, weight, weight / (rate or _NEWTON_RATE))
            else:
                q = q.updated(x, weight * terms.gradient[0, 0], weight * terms.curvature[0, 0])
    return q, total
