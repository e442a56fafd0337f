"""Fit a linear model with an online solver, which takes the rows one by one."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.families.fitted import PointMass
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.loop import Progress
from sklearn_blr.priors.features import SHARED_SCALE
from sklearn_blr.result import Component, Diagnostics, FitResult, PriorValues
from sklearn_blr.solvers.online import OnlineGradient, OnlineNewton, sweep
from sklearn_blr.solvers.table import Online

# The least noise variance, as a share of y's variance. It keeps an exact fit's precision finite.
_LEAST_NOISE = 1e-20
# The values of solver__radius="auto", which bounds the norm of the scaled weights. For gradient
# descent the radius also sets the learning rate, so it is about as small as typical weights allow.
_REGRESSION_RADIUS = 2.0
_CLASSIFICATION_RADIUS = 5.0  # Logits need larger weights than a scaled y does.
_NEWTON_RADIUS = 30.0  # Newton's step does not depend on the radius, which only stops divergence.


def online_scaling(scaling: Scaling, settings: Settings, previous: FitResult | None) -> Scaling:
    """Return the scaling that an online solver uses, in place of the rows' own `scaling`.

    An online solver bounds the norm of the scaled weights, so it keeps the scaling of its
    `previous` result. With standardize=False it neither centres nor scales.
    """
    if previous is not None and previous.solver == settings.solver.name:
        return previous.scaling
    if settings.standardize:
        return scaling

    raw = ColumnStatistics.standard
    return Scaling(raw(scaling.columns.mean.size), scaling.target and raw(1), scaling.intercept)


def _first_q(problem: Problem, site: DataSite | None) -> OnlineGradient | OnlineNewton:
    """Return the solver's first state, or the state that an earlier fit stored in `site`."""
    settings, n_weights = problem.settings, problem.model.n_weights
    mean = np.zeros(n_weights) if site is None else site.anchor
    radius = settings.solver_parameters.radius
    if settings.solver.curvature is Online.RATE:
        if radius == "auto":
            radius = _CLASSIFICATION_RADIUS if settings.n_classes else _REGRESSION_RADIUS
        squares = 0.0 if site is None else float(site.curvature.diagonal()[0]) ** 2
        return OnlineGradient(mean, squares, radius, settings.learning_rate)
    if site is None:
        precision = settings.solver_parameters.initial_precision * np.eye(n_weights)
    else:
        precision = site.curvature.dense()
    return OnlineNewton(
        mean, np.linalg.inv(precision), _NEWTON_RADIUS if radius == "auto" else radius
    )


def fit_online(problem: Problem, start: FitResult | None) -> FitResult:
    """Run an online solver over the rows in their order.

    The rows are read once, unless `max_iter` is given and they are not part of a stream.
    """
    settings, weight = problem.settings, problem.total_weight
    site, earlier_weight = None, 0.0
    if start is not None and start.solver == settings.solver.name:
        site, earlier_weight = start.mode.data_site, start.total_weight
    q, curve = _first_q(problem, site), []
    for _ in range(1 if settings.is_stream else settings.max_iter or 1):
        q, total_loss = sweep(
            q,
            problem.scaling.design,
            problem.likelihood,
            problem.rows_in_memory,
            settings.learning_rate,
        )
        curve.append(total_loss / weight)
        problem.report(Progress(curve[-1], math.nan, False))
    total_loss += site.loss if site else 0.0
    weight = earlier_weight + weight
    if not (math.isfinite(total_loss) and np.isfinite(q.mean).all()):
        raise ValueError(
            f"solver={settings.solver.name!r} overflowed. Lower solver__radius or learning_rate, "
            "or set standardize=True."
        )
    noise = problem.noise.value
    if problem.noise.is_learnt:
        # The noise is estimated from the error of each prediction made before its row was seen.
        least_variance = max(problem.scaling.least_noise(weight) ** 2, _LEAST_NOISE)
        noise = 1 / max(2 * total_loss / weight, least_variance)
    component = Component(
        PointMass(q.mean),
        problem.likelihood.with_noise(noise, None),
        PriorValues(np.zeros(problem.prior.width), {SHARED_SCALE: 1.0}, np.zeros(())),
        DataSite(q.mean, total_loss, np.zeros_like(q.mean), q.precision),
        Diagnostics(None, np.array(curve), converged=True),
    )
    return replace(problem.result(component), total_weight=weight)
