"""Run the rule with a pass over the rows at every step. This serves any likelihood."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from sklearn_blr.backend import namespace
from sklearn_blr.backend.blocks import borrow_blas_threads
from sklearn_blr.data import Source
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import Dense, Diagonal, Structure, SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference import initialize
from sklearn_blr.inference.hyperparameters.likelihood import run_in_rounds
from sklearn_blr.inference.sandwich import sandwich_covariance
from sklearn_blr.inference.settings import LARGE_WORK, Settings
from sklearn_blr.inference.solution import Solution, Task, surviving_digits
from sklearn_blr.inference.warm_start import warm_candidate
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.solvers.objective import Evaluation, Objective, Strengths

# float32 blocks pay above this many multiplications in a pass, and can meet this tolerance.
_FLOAT32_WORK = 1e8
_FLOAT32_TOLERANCE = 1e-3
# On sparse rows a product costs half a pass, so a large fit solves roughly and steps again.
_MANY_ENTRIES, _ROUGH_SOLVE = 5e5, 0.2
# Up to this size, factorising on one thread costs less than BLAS's idle threads take from a pass.
_ONE_THREAD_WEIGHTS = 1024


def structure_for(settings: Settings, n_outputs: int) -> Structure:
    if settings.covariance_type == "diag":
        return Diagonal()
    return Dense(n_outputs if settings.covariance_type == "block" else 1)


def _work(task: Task) -> tuple[float, int]:
    """The multiplications in a pass, and the weights in a block of the covariance."""
    rows, loss = task.problem.rows, task.problem.likelihood
    n_logits = loss.n_logits
    n_weights = loss.n_outputs * task.problem.scaling.design.width
    block_size = structure_for(task.settings, loss.n_outputs).block_size(n_weights)
    return min(rows.n_rows, rows.total_weight) * (n_weights * block_size + n_logits), block_size


def pass_objective(task: Task, tolerance: float, *, at_mean: bool = False) -> Objective:
    problem, device, loss = task.problem, task.problem.rows.device, task.problem.likelihood
    # A residual can be far smaller than float32 resolves.
    is_coarse = tolerance >= _FLOAT32_TOLERANCE and problem.traits.link != "identity"
    float32 = is_coarse and _work(task)[0] > _FLOAT32_WORK
    design = problem.scaling.design.to(device)
    objective = Objective(
        LinearModel(design, loss, 0.0 if at_mean else None, float32, problem.past_site(loss)),
        problem.rows,
        problem.prior(loss.n_outputs),
        problem.noise,
        task.settings.temperature,
        at_mean,
        problem.offset,
        n_shiftable=loss.n_outputs if loss.ignores_common_shift else 0,
    )
    if (problem.rows.n_entries or 0) > _MANY_ENTRIES:
        return replace(objective, solve_tolerance=_ROUGH_SOLVE)
    return objective


def solve_by_passes(task: Task) -> Solution:
    problem, settings = task.problem, task.settings
    rows, loss, (work, block_size) = problem.rows, problem.likelihood, _work(task)
    structure = structure_for(settings, loss.n_outputs)
    large = work > LARGE_WORK or rows.is_partitioned  # A pass then has a price of its own.
    plan = settings.plan(rows.n_rows, settings.ordinary_tolerance, large=large)
    # A squared loss has the same site at the mean as in expectation.
    at_mean = settings.solver.at_mean and not problem.traits.conjugate
    objective = pass_objective(task, plan.tolerance, at_mean=at_mean)

    borrows = large and block_size <= _ONE_THREAD_WEIGHTS and rows.device.is_host
    with borrow_blas_threads() if borrows else nullcontext():
        mean = np.zeros(loss.n_outputs * problem.scaling.design.width)
        mean[-1] = problem.first_output
        q = Gaussian.unit(mean, structure)
        hurry = (
            large
            and structure == Dense(1)
            and settings.learning_rate is None
            and not plan.batch_size
        )
        q, first = _start(task, objective, q, hurry=hurry and problem.past is None)
        _digits(q)  # Refuse a singular problem before the long work.
        objective, result = run_in_rounds(task, objective, q, plan, first)
        q, covariance, free_energy, model = (
            result.q,
            result.q.covariance,
            result.value,
            objective.model,
        )
        assert isinstance(model, LinearModel)
        if at_mean:
            exact = replace(objective, model=replace(model, row_variance=None), at_mean=False)
            free_energy = exact.evaluate(q).value
        if problem.traits.needs_sandwich and problem.past is None:
            covariance, scores = sandwich_covariance(objective, result, problem), None
        else:
            scores = problem.score_variance(partial(_curvature, model, q, rows))
    site = data_site_at(result.point)
    if problem.traits.has_unreliable_curvature:  # The site must also hold away from this q.
        typical = replace(model, row_variance=0.0).site(result.point.q, rows).site.parts[1]
        if problem.n_classes:  # At the mean, separable rows may all be far from the kink.
            typical = 0.5 * (typical + site.curvature)
        site = replace(site, curvature=typical)
    return Solution(
        objective, model.loss, result, q.mean, covariance, site, free_energy, _digits(q), scores
    )


def _curvature(
    model: LinearModel, q: Gaussian, rows: Source, loss: ObservationModel
) -> SymmetricMatrix:
    """Return the curvature of another `loss`, summed over the rows."""
    return replace(model, loss=loss, past=None, allow_float32=False).site(q, rows).site.parts[1]


def data_site_at(point: Evaluation) -> DataSite:
    evidence = point.evidence
    return DataSite(point.q.mean, evidence.loss - evidence.spread_loss, *evidence.site.parts)


def _digits(q: Gaussian) -> float:
    return surviving_digits(float(namespace(q.mean).max(q.variance * q.precision_diagonal)))


def _start(
    task: Task, objective: Objective, q: Gaussian, *, hurry: bool
) -> tuple[Gaussian, Strengths | None]:
    """The first candidate, and the strengths for a first step if it cannot tell them.

    A better start that turns out invalid, as a poor subsample's can, only costs time.
    """
    strengths = task.first_strengths
    if task.previous is not None:
        with suppress(InvalidCandidate):
            resumed, has_covariance = warm_candidate(task.previous, task.problem, q)
            if not has_covariance:
                resumed = initialize.curvature_start(objective, resumed, strengths)
            return resumed, None
    stride = initialize.subsample_stride(objective.rows, q.mean.shape[0])
    if hurry and stride:
        with suppress(InvalidCandidate):
            return initialize.tall_start(objective, q, strengths, stride), None
    return initialize.curvature_start(objective, q, strengths), task.cold_strengths
