"""Choose the first approximate posterior q of a linear model.

The first q comes from an earlier fit, from a subsample, or from the curvature at constant outputs.
The choice affects the number of steps, but not the objective that they minimise.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array, Device, namespace
from sklearn_blr.data import Batch, BlockHint, Rows, Source
from sklearn_blr.families import Gaussian, InvalidCandidate, MeanOnlyGaussian
from sklearn_blr.families.covariance import Dense, Diagonal, DiagonalMatrix
from sklearn_blr.inference.importance_rows import (
    constant_scores,
    importance_sample,
    is_concentrated,
    row_scores,
)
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
from sklearn_blr.solvers.full_batch import Run, solve
from sklearn_blr.solvers.objective import Objective, Scales
from sklearn_blr.solvers.options import SolverOptions

# A network or a hierarchical prior starts with a noise variance of this share of y's variance.
# Starting with all of it would shrink the weights before they could explain any of y.
FIRST_NOISE_SHARE = 0.1

# The subsample takes one row in every *stride* rows.
_SUBSAMPLE_ROWS_PER_WEIGHT = 20  # Fewer rows would give too noisy a covariance.
_MAX_STRIDE = 32  # At this stride the subsample is already cheap beside one pass over all rows.
_MIN_STRIDE = 4  # At a smaller stride, fitting the subsample costs more than it saves.
# Dask's workers keep the subsample in memory, so its size must not grow with the table. It is
# limited to about the larger of these two numbers of rows.
_DASK_SUBSAMPLE_ROWS_PER_WEIGHT = 100
_DASK_SUBSAMPLE_ROWS = 50_000
# The subsample's optimum is itself several standard deviations from the full one, so this fit can
# be rough.
_SUBSAMPLE_OPTIONS = SolverOptions(rate=1.0, max_updates=10, tolerance=3.0)
# The mean is then refined to half a standard deviation. The exact steps do the rest.
_MEAN_OPTIONS = SolverOptions(rate=1.0, max_updates=12, tolerance=0.5, accelerate=True)
# The share of the rows in an importance sample. Its optimum is within about 0.2 sds of theirs.
_IMPORTANT_SHARE = 1 / 8
_IMPORTANCE_OPTIONS = SolverOptions(rate=1.0, max_updates=12, tolerance=0.3, accelerate=True)
_VARIANCE_ROWS = 2000  # Enough rows to estimate a mean curvature roughly.
# A typical variance of the outputs below this changes the curvature too little to be worth a pass.
_NEGLIGIBLE_VARIANCE = 0.005
# A column counts as missed by the subsample if its curvature is below this share of the median.
_RARE_COLUMN_SHARE = 1e-3


def first_scales(problem: Problem, start: FitResult | None) -> Scales:
    """Return the prior's scale and the noise's precision that a fit starts at."""
    prior, noise = problem.prior.scale.value, problem.noise.value
    if start is not None and problem.prior.scale.is_learnt:
        prior = start.mode.prior.scales[SHARED_SCALE]
    if start is not None and problem.noise.is_learnt and start.traits.conjugate:
        noise = start.likelihood.noise.value
    return Scales(prior, noise)


def _if_learnt(problem: Problem, scales: Scales) -> Scales | None:
    """Return the `scales` if either is learnt, and otherwise None.

    The solver normally estimates learnt scales from q. A q whose mean is zero says nothing about
    them, so the first step from such a q is given the scales.
    """
    return scales if problem.prior.scale.is_learnt or problem.noise.is_learnt else None


def first_gaussian(
    problem: Problem,
    objective: Objective,
    start: FitResult | None,
    device: Device,
    *,
    may_subsample: bool,
) -> tuple[Gaussian, Scales | None]:
    """Return a linear model's first q, and the scales for its first step if q cannot supply them.

    q is on the `device`. If a warm start or a subsample gives an invalid q, the fit starts from
    constant outputs.
    """
    scales = first_scales(problem, start)
    mean = np.zeros(problem.model.n_weights)
    mean[problem.prior.width - 1] = problem.first_output
    structure = problem.settings.structure(problem.likelihood.n_outputs)
    if start is not None:
        with suppress(InvalidCandidate):
            resumed, has_covariance = warm_gaussian(start, problem, Gaussian.unit(mean, structure))
            resumed = resumed.to(device)
            return resumed if has_covariance else curvature_start(objective, resumed, scales), None
    q = Gaussian.unit(device.move(mean), structure)
    if may_subsample and (stride := subsample_stride(objective.rows, mean.size)):
        with suppress(InvalidCandidate):
            return subsample_start(objective, q, scales, stride), None
    return curvature_start(objective, q, scales), _if_learnt(problem, scales)


def first_diagonal_gaussian(
    problem: Problem, objective: Objective, start: FitResult | None, to_basis: Array
) -> tuple[Gaussian, Scales | None]:
    """Return what `first_gaussian` does, in the diagonalising basis of a least-squares fit.

    `to_basis` is the square matrix that maps weights to that basis.
    """
    mean = np.zeros(problem.model.n_weights) if start is None else warm_mean(start, problem)
    mean = mean if problem.prior.mean is None else mean - problem.prior.mean
    q = Gaussian.unit(to_basis @ mean, Diagonal())
    scales = first_scales(problem, start)
    if start is None or not has_same_covariance(start, Dense(), mean.size):
        given = _if_learnt(problem, scales) if start is None else None
        return curvature_start(objective, q, scales), given
    variances = warm_covariance(start, problem).variances_after(to_basis)
    return Gaussian(q.mean, DiagonalMatrix(1 / variances).factorize()), None


def curvature_start(objective: Objective, q: Gaussian, scales: Scales) -> Gaussian:
    """Return `q` with its precision set to the prior's plus the loss's curvature at q's mean."""
    model = objective.model
    if isinstance(model, LinearModel):
        # The conditioning is not known yet, so float32 might be too coarse.
        likelihood = model.likelihood.for_first_precision
        model = replace(model, likelihood=likelihood, row_variance=0.0, allow_float32=False)
    target = objective.update(q, model.data_term(q, objective.rows).site, scales).target
    return q.with_shift(Natural((q.natural().parts[0], target.parts[1])))


def subsample_stride(rows: Source, n_weights: int) -> int | None:
    """Return the stride for `subsample_start`, or None if there are too few rows for it to pay."""
    stride = min(rows.n_rows // (_SUBSAMPLE_ROWS_PER_WEIGHT * n_weights), _MAX_STRIDE)
    if rows.is_partitioned:
        most_rows = max(_DASK_SUBSAMPLE_ROWS_PER_WEIGHT * n_weights, _DASK_SUBSAMPLE_ROWS)
        stride = max(stride, rows.n_rows // most_rows)
    # The stride is made odd. If two classes alternate, an even one would see only one of them.
    return stride - 1 + stride % 2 if stride >= _MIN_STRIDE else None


def subsample_start(objective: Objective, q: Gaussian, scales: Scales, stride: int) -> Gaussian:
    """Return a q so close to the optimum that one exact pass usually confirms the fit.

    Three cheaper versions of the rule are run in turn:

    1. Newton's method on a subsample gives a mean and a covariance.
    2. With that covariance fixed, the mean is fitted to all rows, at O(weights) for each row.
    3. If the outputs' variances matter, one step learns the curvature from all rows. That step
       gives every row the same typical variance. The exact pass then computes each row's own
       variance from a good covariance.

    On Dask only the first stage runs. Partitions may be read from disk, so no pass is cheap. If few
    rows hold most of the information, importance samples take the place of these stages.
    """
    model, rows = objective.model, objective.rows
    assert isinstance(model, LinearModel)
    model = replace(model, likelihood=model.likelihood.up_to_constant)
    objective = replace(objective, model=model)
    if isinstance(rows, Rows) and model.likelihood.n_outputs == 1:
        scores = constant_scores(model.likelihood, rows, stride)
        if is_concentrated(scores):
            first = importance_sample(rows, scores, rows.n_rows // stride)
            return _importance_start(objective, _rough_fit(objective, first, q, scales).q)
    at_mean, sample = replace(model, row_variance=0.0), rows.every(stride)
    rough = _rough_fit(objective, sample, q, scales)
    weight_ratio = rows.total_weight / max(sample.total_weight, 1e-300)
    site = Natural((q.natural().parts[0], rough.evaluation.data_term.site.parts[1]))
    target = objective.update(q, weight_ratio * _cover_rare_columns(site), rough.scales).target
    q = Gaussian(rough.q.mean, target.parts[1].factorize())
    if rows.is_partitioned:
        return q
    cheap = replace(objective, model=at_mean, at_mean=False)
    q = replace(q, mean=solve(cheap, MeanOnlyGaussian(q.mean, q.covariance), _MEAN_OPTIONS).q.mean)
    typical_variance = (
        0.0 if objective.at_mean else objective.temperature * _typical_variance(model, rows, q)
    )
    if typical_variance < _NEGLIGIBLE_VARIANCE:
        return q
    cheap = replace(cheap, model=replace(model, row_variance=typical_variance))
    evaluation = cheap.evaluate(q)
    return cheap.update(q, evaluation.data_term.site, evaluation.scales).take(q, 1.0)


def _rough_fit(objective: Objective, sample: Source, q: Gaussian, scales: Scales) -> Run:
    """Run Newton's method on a `sample` of the rows."""
    assert isinstance(objective.model, LinearModel)
    model = replace(objective.model, row_variance=0.0)
    objective = replace(objective, model=model, rows=sample, at_mean=True)
    q = objective.update(q, model.data_term(q, sample).site, scales).take(q, 1.0)
    return solve(objective, q, _SUBSAMPLE_OPTIONS)


def _importance_start(objective: Objective, q: Gaussian) -> Gaussian:
    """Return the fit to the rows that matter most under a rough `q`."""
    model, rows = objective.model, objective.rows
    assert isinstance(model, LinearModel) and isinstance(rows, Rows)
    scores = row_scores(model, rows, q.mean)
    if not np.isfinite(scores.sum()):
        raise InvalidCandidate("The rough fit overflows on some rows.")
    sample = importance_sample(rows, scores, int(_IMPORTANT_SHARE * rows.n_rows))
    return solve(replace(objective, rows=sample), q, _IMPORTANCE_OPTIONS).q


def _cover_rare_columns(site: Natural) -> Natural:
    """Return the site with the median curvature added for each column that the subsample missed.

    Such a column has almost no curvature, so its weight would otherwise take huge steps.
    """
    linear, curvature = site.parts
    xp, diagonal = namespace(linear), curvature.diagonal()
    typical = xp.sort(diagonal)[diagonal.shape[0] // 2]
    missing = xp.where(diagonal < _RARE_COLUMN_SHARE * typical, typical, 0.0)
    return Natural((linear, curvature + curvature.structure.embed(missing)))


def _typical_variance(model: LinearModel, rows: Source, q: Gaussian) -> float:
    """Estimate the variance of a typical row's output under q, up to 1. Several outputs give 0.

    The estimate needs no covariance: weighted by their curvatures, the rows' variances sum to about
    the number of weights.
    """
    if model.likelihood.n_outputs > 1:
        return 0.0
    sample = rows.every(max(1, rows.n_rows // _VARIANCE_ROWS))
    weights = rows.device.move(q.mean)

    def total(batch: Batch) -> tuple[Array]:
        outputs = batch.shifted(model.design.outputs(batch.X, weights[None, :]))
        return (batch.weight @ model.likelihood.terms(batch.y, outputs).curvature[:, 0],)

    curvature = (
        float(sample.sum(total, BlockHint(8 * q.mean.shape[0]))[0]) * rows.n_rows / sample.n_rows
    )
    return min(q.mean.shape[0] / curvature, 1.0) if curvature > 0 else 0.0
