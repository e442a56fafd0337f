"""Online convex optimisation: one step of the rule for each row, with the last q as its prior.

The departure is a projection, in q's own metric, back into a ball. Each step needs the one before
it, so they run on the host.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.optimize import brentq

from sklearn_blr.backend import HOST, Array, to_host
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.sparse import dense
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.covariance import (
    DenseMatrix,
    DiagonalCovariance,
    DiagonalMatrix,
    SymmetricMatrix,
)
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.solution import Outcome, Task
from sklearn_blr.loop import Progress, step
from sklearn_blr.result import Fitted
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.table import Online

_LEAST_NOISE = 1e-20


@dataclass(frozen=True)
class _Isotropic:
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
class _Full:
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


def online_scaling(scaling: Scaling, settings: Settings, previous: Fitted | None) -> Scaling:
    """The ball is in these coordinates, so they never change. Unstandardised, they are raw."""
    if not settings.solver.is_online:
        return scaling
    if previous is not None and previous.solver == settings.solver.name:
        return previous.scaling
    if settings.standardize:
        return scaling

    def raw(size: int) -> ColumnStatistics:
        return ColumnStatistics(np.zeros(size), np.ones(size), *np.full((2, size), np.nan))

    return Scaling(raw(scaling.columns.mean.size), scaling.target and raw(1), scaling.intercept)


def _candidate(task: Task, site: DataSite | None) -> _Isotropic | _Full:
    settings, size = task.settings, task.problem.likelihood.n_outputs * task.problem.shrunk.size
    mean, radius = np.zeros(size) if site is None else site.anchor, settings.options.radius
    if settings.solver.curvature is Online.RATE:
        radius = (5.0 if settings.n_classes else 2.0) if radius == "auto" else radius
        squares = 0.0 if site is None else float(site.curvature.diagonal()[0]) ** 2
        return _Isotropic(mean, squares, radius, settings.learning_rate)
    precision = (
        settings.options.initial_precision * np.eye(size)
        if site is None
        else site.curvature.dense()
    )
    return _Full(mean, np.linalg.inv(precision), 30.0 if radius == "auto" else radius)


def _sweep(task: Task, q: Any) -> tuple[Any, float]:
    """With the sum of each row's loss just before its step."""
    rows, design, total = task.problem.rows_in_memory, task.problem.scaling.design, 0.0
    rate, is_outer = task.settings.learning_rate, bool(task.settings.n_classes)
    for block in row_blocks(rows.n_rows, 8 * design.width, HOST):
        X, ys, weights = map(to_host, rows.batch(block)[:3])
        for x, y, weight in zip(dense(design.rows(X)), ys[:, None], weights.tolist(), strict=True):
            if not weight:
                continue
            terms = task.problem.likelihood.terms(y, (q.mean.reshape(-1, x.size) @ x)[None])
            total += weight * float(terms.loss[0])
            if rate or is_outer:
                gradient = (terms.gradient.T * x).ravel()
                q = q.updated(gradient, weight, weight / (rate or 2.0))
            else:
                q = q.updated(x, weight * terms.gradient[0, 0], weight * terms.curvature[0, 0])
    return q, total


def fit_online(task: Task) -> Outcome:
    """`max_iter` sweeps over the rows in their order, or one."""
    problem, settings, previous = task.problem, task.settings, task.previous
    previous = previous if previous and previous.solver == settings.solver.name else None
    site, seen = (previous.data_site, previous.total_weight) if previous else (None, 0.0)
    q, curve, weight = _candidate(task, site), [], problem.total_weight
    for _ in range(1 if settings.is_stream else settings.max_iter or 1):
        q, total = _sweep(task, q)
        curve.append(total / weight)
        task.report(Progress(curve[-1], math.nan, False))
    total += site.loss if site else 0.0
    if not (math.isfinite(total) and np.isfinite(q.mean).all()):
        raise ValueError(
            f"solver={settings.solver.name!r} overflowed. Lower solver__radius or learning_rate, "
            "or set standardize=True."
        )
    noise = problem.noise.value
    if problem.noise.hyperprior:  # The errors of forecasts made before each row was seen
        least = max(problem.scaling.least_noise(seen + weight) ** 2, _LEAST_NOISE)
        noise = 1 / max(2 * total / (seen + weight), least)
    fitted = Fitted(
        scaling=problem.scaling,
        total_weight=seen + weight,
        n_outputs=problem.likelihood.n_outputs,
        hidden_layer_sizes=(),
        activation=settings.activation,
        family="point",
        mean=q.mean,
        covariance=DiagonalCovariance(np.zeros_like(q.mean)),
        switches=None,
        data_site=DataSite(q.mean, total, np.zeros_like(q.mean), q.precision),
        prior_precisions=np.zeros_like(problem.shrunk),
        prior_strengths={"layer_1": 1.0},
        prior_precision=np.zeros(()),
        solver=settings.solver.name,
        covariance_type=None,
        elbo=None,
        loss_curve=np.array(curve),
        converged=True,
        n_rejected=0,
        n_classes=problem.n_classes,
        likelihood=problem.likelihood.with_noise(noise, None),
    )
    return Outcome(fitted, 0.0, math.inf)
