"""Where the rule starts. A start can cost or save time, but never changes the fixed point."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array, namespace
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.families import Gaussian, InvalidCandidate, MeanOnlyGaussian
from sklearn_blr.families.covariance import Dense, Diagonal, DiagonalMatrix
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.warm_start import (
    has_same_covariance,
    warm_covariance,
    warm_gaussian,
    warm_mean,
)
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.priors.features import SHARED_SCALE
from sklearn_blr.result import FitResult
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.full_batch import solve
from sklearn_blr.solvers.objective import Objective, Scales
from sklearn_blr.solvers.options import SolverOptions

# The share of y's variance that a network or a sparse prior starts by calling noise. A start that
# calls all of it noise would shrink the weights before they explain any of it.
FIRST_NOISE_SHARE = 0.1
_SUBSAMPLE_ROWS_PER_WEIGHT = 20
_MAX_STRIDE = 32
_MIN_STRIDE = 4
_KEPT_ROWS_PER_WEIGHT, _KEPT_ROWS = 100, 50_000  # that workers hold, however many rows there are
_VARIANCE_ROWS = 2000
_NEGLIGIBLE_VARIANCE = 0.005
_SUBSAMPLE_PLAN = SolverOptions(rate=1.0, max_updates=10, tolerance=3.0)
_MEAN_PLAN = SolverOptions(rate=1.0, max_updates=12, tolerance=0.5, accelerate=True)


def first_scales(problem: Problem, start: FitResult | None) -> Scales:
    """Return the prior's scale and the noise's precision that a fit starts at."""
    prior, noise = problem.prior.scale.value, problem.noise.value
    if start is not None and problem.prior.scale.is_learnt:
        prior = start.only.prior.scales[SHARED_SCALE]
    if start is not None and problem.noise.is_learnt and start.traits.conjugate:
        noise = start.likelihood.noise.value
    return Scales(prior, noise)


def _if_learnt(problem: Problem, scales: Scales) -> Scales | None:
    """A mean of zero says nothing about learnt scales, so a step from there is given them."""
    return scales if problem.prior.scale.is_learnt or problem.noise.is_learnt else None


def first_gaussian(
    problem: Problem, objective: Objective, start: FitResult | None, *, may_subsample: bool
) -> tuple[Gaussian, Scales | None]:
    """Return a linear model's first q, and the scales for its first step if q cannot tell them.

    A better start that turns out invalid, as a poor subsample's can, only costs time.
    """
    mean, scales = np.zeros(problem.model.n_weights), first_scales(problem, start)
    mean[-1] = problem.first_output
    q = Gaussian.unit(mean, problem.settings.structure(problem.likelihood.n_outputs))
    if start is not None:
        with suppress(InvalidCandidate):
            resumed, has_covariance = warm_gaussian(start, problem, q)
            return resumed if has_covariance else curvature_start(objective, resumed, scales), None
    if may_subsample and (stride := subsample_stride(objective.rows, mean.size)):
        with suppress(InvalidCandidate):
            return subsample_start(objective, q, scales, stride), None
    return curvature_start(objective, q, scales), _if_learnt(problem, scales)


def first_diagonal_gaussian(
    problem: Problem, objective: Objective, start: FitResult | None, to_basis: Array
) -> tuple[Gaussian, Scales | None]:
    """Act as `first_gaussian` in the basis of a least-squares fit, which `to_basis` leads to."""
    mean = np.zeros(problem.model.n_weights) if start is None else warm_mean(start, problem)
    mean = mean if problem.prior.mean is None else mean - problem.prior.mean
    q, scales = Gaussian.unit(to_basis @ mean, Diagonal()), first_scales(problem, start)
    if start is None or not has_same_covariance(start, Dense(), mean.size):
        given = _if_learnt(problem, scales) if start is None else None
        return curvature_start(objective, q, scales), given
    variances = warm_covariance(start, problem).variances_after(to_basis)
    return Gaussian(q.mean, DiagonalMatrix(1 / variances).factorize()), None


def curvature_start(objective: Objective, q: Gaussian, scales: Scales) -> Gaussian:
    """The mean of `q`, with the prior's precision plus the loss's curvature at that mean."""
    model = objective.model
    if isinstance(model, LinearModel):
        # The conditioning is not known yet.
        model = replace(model, row_variance=0.0, allow_float32=False)
    target = objective.update(q, model.data_term(q, objective.rows).site, scales).target
    return q.with_shift(Natural((q.natural().parts[0], target.parts[1])))


def subsample_stride(rows: Source, n_weights: int) -> int | None:
    """The stride of `subsample_start`, or None if there are too few rows for it to pay."""
    stride = min(rows.n_rows // (_SUBSAMPLE_ROWS_PER_WEIGHT * n_weights), _MAX_STRIDE)
    if rows.is_partitioned:
        stride = max(stride, rows.n_rows // max(_KEPT_ROWS_PER_WEIGHT * n_weights, _KEPT_ROWS))
    # An odd stride does not lock onto alternating rows.
    return stride - 1 + stride % 2 if stride >= _MIN_STRIDE else None


def subsample_start(objective: Objective, q: Gaussian, scales: Scales, stride: int) -> Gaussian:
    """Come so close by cheaper cases of the rule that one exact pass usually confirms the fit.

    1. Newton's method on a subsample gives a mean and a covariance.
    2. With that covariance fixed, the mean moves on all rows, at O(weights) a row.
    3. If the rows' variances matter, one step learns the curvature from all rows with every row at
       the typical variance, so that the exact pass computes them from a good covariance.

    Partitions may be read from disk, where no pass is cheap, so for them it ends after the first.
    """
    model, rows = objective.model, objective.rows
    assert isinstance(model, LinearModel)
    at_mean = replace(model, row_variance=0.0)
    sample = replace(objective, model=at_mean, rows=rows.every(stride), at_mean=True)
    q = sample.update(q, at_mean.data_term(q, sample.rows).site, scales).take(q, 1.0)
    rough = solve(sample, q, _SUBSAMPLE_PLAN)

    share = rows.total_weight / max(sample.rows.total_weight, 1e-300)
    site = Natural((q.natural().parts[0], rough.evaluation.data_term.site.parts[1]))
    target = objective.update(q, share * _cover_rare_columns(site), rough.scales).target
    q = Gaussian(rough.q.mean, target.parts[1].factorize())
    if rows.is_partitioned:
        return q
    cheap = replace(objective, model=at_mean, at_mean=False)
    q = replace(q, mean=solve(cheap, MeanOnlyGaussian(q.mean, q.covariance), _MEAN_PLAN).q.mean)
    typical = (
        0.0 if objective.at_mean else objective.temperature * _typical_variance(model, rows, q)
    )
    if typical < _NEGLIGIBLE_VARIANCE:
        return q
    cheap = replace(cheap, model=replace(model, row_variance=typical))
    evaluation = cheap.evaluate(q)
    return cheap.update(q, evaluation.data_term.site, evaluation.scales).take(q, 1.0)


def _cover_rare_columns(site: Natural) -> Natural:
    """A column that the subsample missed would get wild steps: give it a typical curvature."""
    linear, curvature = site.parts
    xp, diagonal = namespace(linear), curvature.diagonal()
    typical = xp.sort(diagonal)[diagonal.shape[0] // 2]
    missing = xp.where(diagonal < 1e-3 * typical, typical, 0.0)
    return Natural((linear, curvature + curvature.structure.embed(missing)))


def _typical_variance(model: LinearModel, rows: Source, q: Gaussian) -> float:
    """The rows' variances, weighted by their curvatures, sum to about the number of weights."""
    if model.likelihood.n_outputs > 1:
        return 0.0
    few, weights = rows.every(max(1, rows.n_rows // _VARIANCE_ROWS)), rows.device.move(q.mean)

    def total(batch: Batch) -> tuple[Array]:
        outputs = batch.shifted(model.design.outputs(batch.X, weights[None, :]))
        return (batch.weight @ model.likelihood.terms(batch.y, outputs).curvature[:, 0],)

    curvature = float(few.sum(total, BlockHint(8 * q.mean.size))[0]) * rows.n_rows / few.n_rows
    return min(q.mean.shape[0] / curvature, 1.0) if curvature > 0 else 0.0
