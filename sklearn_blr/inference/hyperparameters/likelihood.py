"""Run the rule on a linear model in rounds, and between them learn the loss's own parameters."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families import Gaussian
from sklearn_blr.inference.hyperparameters.second_optimum import run_to_best_optimum
from sklearn_blr.inference.solution import Task
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.solvers.full_batch import Result, SolverOptions, descend
from sklearn_blr.solvers.objective import Objective, Strengths

_ROUGHEST_TOLERANCE = 1.0
_LEAST_TOLERANCE = 1e-3  # of the parameters, in standard errors
_MAX_LEAP = 10.0


def row_fits(objective: Objective, q: Gaussian) -> RowFits:
    assert isinstance(objective.model, LinearModel)
    return objective.model.row_fits(q, objective.rows, objective.temperature)


def run_in_rounds(
    task: Task, objective: Objective, q: Gaussian, plan: SolverOptions, first: Strengths | None
) -> tuple[Objective, Result]:
    """The objective has the learnt loss. A round is only as exact as its parameters are."""
    if (loss := task.problem.likelihood).learnt is None:
        return objective, run_to_best_optimum(task, objective, q, plan, first)
    curve, n_rejected, tolerance = list[float](), 0, max(plan.tolerance, _ROUGHEST_TOLERANCE)
    enough, last_step = max(10 * plan.tolerance, _LEAST_TOLERANCE), None
    longest, leapt = _MAX_LEAP, None
    while True:
        part = replace(plan, tolerance=tolerance, max_updates=plan.max_updates - len(curve))
        if is_exact := tolerance == plan.tolerance:
            result = run_to_best_optimum(task, objective, q, part, first)
        else:
            result = descend(objective, q, part, first, rng=task.settings.rng, report=task.report)
        q, first = result.q, None
        curve, n_rejected = curve + result.loss_curve, n_rejected + result.n_rejected
        best, change = task.problem.relearnt(loss, row_fits(objective, q))
        converged = result.converged and is_exact and change <= enough
        if converged or not result.loss_curve or len(curve) >= plan.max_updates:
            change = max(change, result.change)
            return objective, replace(
                result, loss_curve=curve, converged=converged, change=change, n_rejected=n_rejected
            )
        assert best.learnt is not None and loss.learnt is not None
        step = best.learnt.point - loss.learnt.point
        if leapt is not None and step @ leapt < 0:  # Leaping as far again could cycle for ever.
            longest = max(longest / 2, 1.0)
        leap = min(_leap(step, last_step), longest)
        leapt = step if leap > 1 else None
        loss, last_step = (
            loss.moved_to(loss.learnt.point + leap * step),
            None if leap > 1 else leap * step,
        )
        model: Any = objective.model
        past = task.problem.past_site(loss)
        objective = replace(objective, model=replace(model, loss=loss, past=past))
        rough = 0.0 if change < 30 * enough else min(change / 30, _ROUGHEST_TOLERANCE)
        tolerance = max(rough, plan.tolerance)


def _leap(step: Array, last: Array | None) -> float:
    """Where the weights absorb most of each change, the rounds crawl: sum their series.

    The same sum shortens a step that turns back.
    """
    if last is None or not last.any():
        return 1.0
    ratio, length = float(step @ last / (last @ last)), math.hypot(*step)
    if ratio < -0.5:
        return 1 / (1 - ratio)
    if ratio < 0.5 or not np.allclose(step, ratio * last, atol=0.2 * length):
        return 1.0
    return max(min(1 / max(1 - ratio, 1 / _MAX_LEAP), 1 / length), 1.0)
