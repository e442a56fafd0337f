"""Where the rule starts. A start can cost or save time, but never changes the fixed point."""

from __future__ import annotations

from dataclasses import replace

from sklearn_blr.backend import Array, namespace
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.families import Gaussian, MeanOnlyGaussian
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.full_batch import SolverOptions, descend
from sklearn_blr.solvers.objective import Objective, Strengths

_SUBSAMPLE_ROWS_PER_WEIGHT = 20
_MAX_STRIDE = 32
_MIN_STRIDE = 4
_KEPT_ROWS_PER_WEIGHT, _KEPT_ROWS = 100, 50_000  # that workers hold, however many rows there are
_VARIANCE_ROWS = 2000
_NEGLIGIBLE_VARIANCE = 0.005
_SUBSAMPLE_PLAN = SolverOptions(rate=1.0, max_updates=10, tolerance=3.0)
_MEAN_PLAN = SolverOptions(rate=1.0, max_updates=12, tolerance=0.5, accelerate=True)


def curvature_start(objective: Objective, q: Gaussian, strengths: Strengths) -> Gaussian:
    """The mean of `q`, with the prior's precision plus the loss's curvature at that mean."""
    model = objective.model
    if isinstance(model, LinearModel):
        # The conditioning is not known yet.
        model = replace(model, row_variance=0.0, allow_float32=False)
    target = objective.move(q, model.site(q, objective.rows).site, strengths).target
    return q.with_shift(Natural((q.natural().parts[0], target.parts[1])))


def subsample_stride(rows: Source, n_weights: int) -> int | None:
    """The stride of `tall_start`, or None if there are too few rows for it to pay."""
    stride = min(rows.n_rows // (_SUBSAMPLE_ROWS_PER_WEIGHT * n_weights), _MAX_STRIDE)
    if rows.is_partitioned:
        stride = max(stride, rows.n_rows // max(_KEPT_ROWS_PER_WEIGHT * n_weights, _KEPT_ROWS))
    # An odd stride does not lock onto alternating rows.
    return stride - 1 + stride % 2 if stride >= _MIN_STRIDE else None


def tall_start(objective: Objective, q: Gaussian, strengths: Strengths, stride: int) -> Gaussian:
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
    q = sample.move(q, at_mean.site(q, sample.rows).site, strengths).take(q, 1.0)
    rough = descend(sample, q, _SUBSAMPLE_PLAN)

    share = rows.total_weight / max(sample.rows.total_weight, 1e-300)
    site = Natural((q.natural().parts[0], rough.point.evidence.site.parts[1]))
    target = objective.move(q, share * _cover_rare_columns(site), rough.strengths).target
    q = Gaussian(rough.q.mean, target.parts[1].factorize())
    if rows.is_partitioned:
        return q
    cheap = replace(objective, model=at_mean, at_mean=False)
    q = replace(q, mean=descend(cheap, MeanOnlyGaussian(q.mean, q.covariance), _MEAN_PLAN).q.mean)
    typical = (
        0.0 if objective.at_mean else objective.temperature * _typical_variance(model, rows, q)
    )
    if typical < _NEGLIGIBLE_VARIANCE:
        return q
    cheap = replace(cheap, model=replace(model, row_variance=typical))
    point = cheap.evaluate(q)
    return cheap.move(q, point.evidence.site, point.strengths).take(q, 1.0)


def _cover_rare_columns(site: Natural) -> Natural:
    """A column that the subsample missed would get wild steps: give it a typical curvature."""
    linear, curvature = site.parts
    xp, diagonal = namespace(linear), curvature.diagonal()
    typical = xp.sort(diagonal)[diagonal.shape[0] // 2]
    missing = xp.where(diagonal < 1e-3 * typical, typical, 0.0)
    return Natural((linear, curvature + curvature.structure.embed(missing)))


def _typical_variance(model: LinearModel, rows: Source, q: Gaussian) -> float:
    """The rows' variances, weighted by their curvatures, sum to about the number of weights."""
    if model.loss.n_outputs > 1:
        return 0.0
    few, weights = rows.every(max(1, rows.n_rows // _VARIANCE_ROWS)), rows.device.move(q.mean)

    def total(batch: Batch) -> tuple[Array]:
        outputs = batch.shifted(model.design.outputs(batch.X, weights[None, :]))
        return (batch.weight @ model.loss.terms(batch.y, outputs).curvature[:, 0],)

    curvature = float(few.sum(total, BlockHint(8 * q.mean.size))[0]) * rows.n_rows / few.n_rows
    return min(q.mean.shape[0] / curvature, 1.0) if curvature > 0 else 0.0
