"""The loss of a problem, and where its output and its own parameters start."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from sklearn_blr.backend import Array, namespace
from sklearn_blr.fitting.fitted import Learnt
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.likelihoods.base import RowLoss, robust_spread
from sklearn_blr.likelihoods.custom import CustomLoss
from sklearn_blr.likelihoods.gaussian import HeteroscedasticLoss
from sklearn_blr.likelihoods.learning import LearningLoss, RowFit, RowFits, learnt_loss
from sklearn_blr.likelihoods.softmax import JointSoftmaxLoss, SeparateSoftmaxLoss
from sklearn_blr.models.scaling import Scaling, scaling_of
from sklearn_blr.sources import Batch, Rows, Source, Work


def _loss(scaling: Scaling, settings: Settings, total_weight: float) -> RowLoss:
    is_joint, n_classes = settings.covariance_type == "full", settings.n_classes
    if n_classes > 2:
        n_points = settings.points_for(n_classes, total_weight)
        return (JointSoftmaxLoss if is_joint else SeparateSoftmaxLoss)(n_classes, n_points)
    if settings.likelihood.loss is HeteroscedasticLoss:
        return HeteroscedasticLoss(is_joint, scaling.least_noise(total_weight))
    loss = settings.likelihood.loss()
    if not isinstance(loss, LearningLoss):
        return loss
    return replace(
        _with_settings(loss, scaling, settings), least_noise=scaling.least_noise(total_weight)
    )


def loss_of(fitted: Learnt, settings: Settings) -> RowLoss:
    """The loss as a fit left it."""
    loss: Any = _loss(fitted.scaling, settings, fitted.total_weight)
    return replace(loss, **fitted.likelihood_parameters) if fitted.likelihood_parameters else loss


def loss_for(
    rows: Source, scaling: Scaling, settings: Settings, count: float
) -> tuple[RowLoss, float]:
    """The loss and its first output. `rows` have the scaled y, and `count` is all that are seen."""
    loss = _loss(scaling, settings, count * settings.temperature)
    first = loss.first_output(rows) if scaling.intercept else 0.0
    if not (isinstance(loss, CustomLoss) or learnt_loss(loss)):
        return loss, first
    notes = rows.noted(partial(_constant_moments, first), Work(64, n_sums=0))
    fits, (y, weight) = RowFits(notes, settings.temperature), notes.distribution(lambda b: b.y)
    if isinstance(loss, CustomLoss):
        _check_values(loss, fits)
        if loss.link == "identity":
            loss = replace(loss, resolution=loss.unit * (robust_spread(y, weight) or 1))
    if (learning := learnt_loss(loss)) is None:
        return loss, first
    if scaling.target is None:  # Under a log link, the noise is relative to y's level.
        learning = replace(learning, least_noise=_least_relative_noise(y, weight))
    if "scale" in learning.unknown:  # Outliers can make y's own scale absurd.
        spread = robust_spread(y - first, weight) or 1.0
        learning = learning.at(learning.logs_in({"scale": spread * learning.unit}))
    elif y.max() > y.min() or scaling.target is not None:
        learning = learning.relearnt(fits)[0]
    return replace(learning, first_logs=learning.logs), first


def _least_relative_noise(y: Array, weight: Array) -> float:
    """Return `Scaling.least_noise` as a share of y's mean, for a y that is not scaled."""
    values = scaling_of(Rows(y[:, None], y, weight), "identity", intercept=True)
    level = values.target_center / values.target_scale
    return values.least_noise(float(weight.sum())) / max(level, 1.0)


def _constant_moments(output: float, batch: Batch) -> Array:
    zeros = namespace(batch.y).zeros_like(batch.y[:, None])
    return namespace(zeros).concat([batch.shifted(zeros + output), zeros], axis=1)


def _with_settings(loss: LearningLoss, scaling: Scaling, settings: Settings) -> LearningLoss:
    kind, values = settings.likelihood, dict[str, Any](settings.likelihood_values)
    unknown = tuple(name for name in loss.ranges if name not in values)
    if isinstance(loss, CustomLoss):
        values = {"likelihood": settings.custom_likelihood, "link": kind.link}
        values["center"] = scaling.target_center
        unknown = ("dispersion",) if kind.needs_calibration and kind.link != "margin" else ()
    return replace(loss, unit=scaling.target_scale, unknown=unknown, **values)


def _check_values(loss: CustomLoss, fits: RowFits) -> None:
    def total(fit: RowFit) -> tuple[Array]:
        return (fit.weight @ loss.values(fit.y, fit.mean[:, 0]),)

    if not math.isfinite(fits.sum(total)[0]):
        raise ValueError(
            f"{type(loss.likelihood).__name__}.loss(y, f) is NaN or infinite for some row at the "
            "start. It must be finite for every y and every real f; for a positive prediction, "
            "set link = 'log' and use exp(f)."
        )
