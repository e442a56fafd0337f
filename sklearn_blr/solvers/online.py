"""Online convex optimisation: one step of the rule for each row, with the last q as its prior.

After each step the mean is projected back into a ball, in q's own metric, which is no part of the
rule. Each step needs the one before it, so they run on the host.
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
from sklearn_blr.loop import step
from sklearn_blr.rule import Natural


@dataclass(frozen=True)
class OnlineGradient:
    """Online gradient descent. The covariance is the rate, which falls as the squares grow.

    Each step adds its gradient's squared length over the radius's, or else 1 / learning_rate**2.
    """

    mean: Array
    squares: float
    radius: float
    learning_rate: float | None

    def natural(self) -> Natural:
        return Natural((0.0, self.squares))

    def with_natural(self, value: Natural) -> Self:
        descent, squares = value.parts
        mean = self.mean + descent / math.sqrt(squares) if squares else self.mean
        mean = mean / max(math.sqrt(mean @ mean) / self.radius, 1.0)
        return type(self)(mean, squares, self.radius, self.learning_rate)

    def updated(self, direction: Array, slope: float, curvature: float) -> Self:
        descent, rate = -slope * direction, self.learning_rate
        growth = rate**-2 if rate else float(descent @ descent) / self.radius**2
        return step(self, Natural((descent, self.squares + growth)), 1.0)

    @property
    def precision(self) -> SymmetricMatrix:
        return DiagonalMatrix(np.full(self.mean.size, math.sqrt(self.squares)))


@dataclass(frozen=True)
class OnlineNewton:
    """The online Newton step. Natural parameters are those along `direction`, less q's own."""

    mean: Array
    covariance: Array
    radius: float
    direction: Array = None

    def natural(self) -> Natural:
        return Natural((0.0, 0.0))

    def with_natural(self, value: Natural) -> Self:
        (descent, curvature), gain = value.parts, self.covariance @ self.direction
        left = 1 / (1 + curvature * float(gain @ self.direction))
        covariance = self.covariance - (curvature * left * gain)[:, None] * gain
        mean = _projected(self.mean + descent * left * gain, covariance, self.radius)
        return type(self)(mean, covariance, self.radius)

    def updated(self, direction: Array, slope: float, curvature: float) -> Self:
        q = type(self)(self.mean, self.covariance, self.radius, direction)
        return step(q, Natural((-slope, curvature)), 1.0)

    @property
    def precision(self) -> SymmetricMatrix:
        return DenseMatrix(np.linalg.inv(self.covariance)[None])


def _projected(mean: Array, covariance: Array, radius: float) -> Array:
    """The point of the ball that is nearest in the precision's norm."""
    if not radius**2 < mean @ mean < math.inf:
        return mean
    variances, axes = np.linalg.eigh(covariance)
    variances, along = np.maximum(variances, 1e-16 * variances[-1]), mean @ axes
    most = 2 * math.hypot(*along) / radius / variances[0]

    def excess(pull: float) -> float:
        return 1 / radius - 1 / math.hypot(*(along / (1 + pull * variances)))

    pull = brentq(excess, 0.0, most, xtol=1e-300, maxiter=500) if excess(0.0) > 0 else 0.0
    return axes @ (along / (1 + pull * variances))


def sweep(
    q: OnlineGradient | OnlineNewton,
    design: Design,
    likelihood: ObservationModel,
    rows: Rows,
    rate: float | None,
) -> tuple[OnlineGradient | OnlineNewton, float]:
    """Take a step for each row, and return q with the sum of each row's loss before its step."""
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
                q = q.updated(gradient, weight, weight / (rate or 2.0))
            else:
                q = q.updated(x, weight * terms.gradient[0, 0], weight * terms.curvature[0, 0])
    return q, total
