"""Fit drifting weights in scaled coordinates, and read the record of such a fit."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace, place_of, read_back, scaled_columns
from sklearn_blr.fitting.fitted import Learnt
from sklearn_blr.fitting.losses import loss_of
from sklearn_blr.fitting.problem import pose
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.fitting.solution import LEAST_DOF
from sklearn_blr.latent.drifting import Series, Tracked, track
from sklearn_blr.latent.paths import Path
from sklearn_blr.latent.smoother import Drift
from sklearn_blr.likelihoods.base import RowLoss
from sklearn_blr.likelihoods.learning import LearningLoss
from sklearn_blr.loop import Report
from sklearn_blr.models.scaling import Scaling, scaling_of
from sklearn_blr.precisions import Precision
from sklearn_blr.rule import Natural
from sklearn_blr.sources import Rows

_TOLERANCE, _MAX_UPDATES = 0.01, 200


@dataclass(frozen=True)
class Drifted(Learnt):
    """How the scaled weights move, and their distribution at the last step."""

    transition: Array
    variances: Array
    mean: Array
    covariance: Array
    elbo: float

    @property
    def ahead(self) -> Drift:
        return Drift(self.transition, self.variances).after(self.mean, self.covariance)

    def outputs(self, X: Array, *, in_turn: bool) -> tuple[Array, Array]:
        """Their mean and variance, as columns in the user's units, at the next step or steps."""
        rows, scaling = _scaled(X, self.scaling), self.scaling
        if in_turn:
            nothing = Natural((namespace(rows).zeros_like(rows[:, 0]),) * 2)
            mean, variance = Path(self.ahead, rows, nothing).outputs
        else:
            weights, covariance = map(place_of(rows).move, self.ahead.start or ())
            mean = rows @ weights[:, None]
            variance = namespace(rows).sum(rows @ covariance * rows, axis=1, keepdims=True)
        variance = namespace(rows).maximum(variance, 0.0) * self.widening
        return (
            scaling.target_center + scaling.target_scale * mean,
            scaling.target_scale**2 * variance,
        )


class Followed(NamedTuple):
    """A record, with each step's weights in the user's units."""

    record: Drifted
    means: Array
    stds: Array
    curve: list[float]
    converged: bool
    is_determined: bool


def _sizes(scaling: Scaling) -> Array:
    """The columns are not centred, as that would mix the weights' drifts."""
    sizes = np.sqrt(scaling.columns.variance + scaling.columns.mean**2)
    return np.where(sizes > 0, sizes, 1.0)


def weight_units(scaling: Scaling) -> Array:
    """What one unit of each scaled weight is in the user's units."""
    return scaling.target_scale / np.append(_sizes(scaling), np.ones(int(scaling.intercept)))


def _scaled(X: Array, scaling: Scaling) -> Array:
    sizes = place_of(X).move(_sizes(scaling))
    return scaled_columns(X, 0 * sizes, sizes, ones=scaling.intercept, dtype="float64")


def fit_drift(X: Array, y: Array, drift: Drift, settings: Settings, report: Report) -> Followed:
    """From a flat start. y is on the host and NaN where missing; `drift` is in the user's units."""
    place, seen = place_of(X), np.flatnonzero(~np.isnan(y))
    rows = Rows(X, place.move(y))
    rows = rows if seen.size == y.size else rows.take(seen)
    scaling = scaling_of(rows, settings.likelihood.link, settings.fit_intercept)
    # A dispersion starts from y's own level even if a column, and no intercept, is to carry that.
    levelled = replace(scaling, intercept=True) if settings.likelihood.link == "log" else scaling
    problem, units = pose(rows, levelled, settings), weight_units(scaling)
    drift = Drift(drift.transition * units / units[:, None], drift.variances / units**2)
    series = _series(X, y, scaling, drift, problem.loss, problem.noise, settings)
    tracked, dof = track(series, report), None
    if problem.noise.hyperprior:
        q = tracked.settled.q
        errors = series.seen * (series.y - q.outputs[0][:, 0])
        energy = float(errors @ errors / 2 + q.drift_energy() / tracked.noise)
        dof = max(2 * problem.noise.stiffness(tracked.noise, energy), LEAST_DOF)
    learnt = Learnt(
        scaling=scaling,
        total_weight=float(seen.size),
        noise_precision=tracked.noise,
        noise_dof=dof,
        **problem.record_fields(tracked.loss),
    )
    # The flat start has a density of one in the user's units.
    return _followed(learnt, series, tracked, float(np.log(units).sum()))


def follow_on(X: Array, y: Array, last: Drifted, settings: Settings, report: Report) -> Followed:
    """Kalman's filter: the `last` step is the start, and nothing else is learnt again."""
    loss = loss_of(last, settings)
    loss = replace(loss, unknown=()) if isinstance(loss, LearningLoss) else loss
    noise = Precision(last.noise_precision)
    series = _series(X, y, last.scaling, last.ahead, loss, noise, settings)
    last = replace(last, total_weight=last.total_weight + float(np.sum(~np.isnan(y))))
    return _followed(last, series, track(series, report), last.elbo)


def _series(
    X: Array,
    y: Array,
    scaling: Scaling,
    drift: Drift,
    loss: RowLoss,
    noise: Precision,
    settings: Settings,
) -> Series:
    place, seen = place_of(X), ~np.isnan(y)
    y = np.where(seen, (y - scaling.target_center) / scaling.target_scale, 1.0)
    return Series(
        _scaled(X, scaling),
        place.move(y),
        as_float(place.move(seen)),
        settings.likelihood.link,
        drift,
        loss,
        noise,
        _TOLERANCE if settings.tol is None else settings.tol,
        settings.max_iter or _MAX_UPDATES,
    )


def _followed(learnt: Learnt, series: Series, tracked: Tracked, elbo: float) -> Followed:
    """`elbo` is what comes before these rows' own."""
    q, scaling, xp = tracked.settled.q, learnt.scaling, namespace(series.X)
    mean, covariance, *_ = q.smoothed.marginals
    means, variances, last, count = read_back(
        (mean[..., 0], xp.linalg.diagonal(covariance), covariance[-1, ...], xp.sum(series.seen))
    )
    normalizer = math.log(scaling.target_scale) * tracked.loss.is_density
    if learnt.likelihood == "gaussian":
        normalizer = math.log(scaling.target_scale * math.sqrt(2 * math.pi / tracked.noise))
    own: dict[str, Any] = {
        "transition": q.drift.transition,
        "variances": q.drift.variances,
        "mean": means[-1].copy(),
        "covariance": (last + last.T) / 2,
        "elbo": elbo - tracked.settled.free_energy - float(count) * normalizer,
    }
    units = weight_units(scaling)
    means, stds = means * units, np.sqrt(np.maximum(variances, 0) * learnt.widening) * units
    means[:, -1] += scaling.target_center
    record, is_determined = Drifted(**(vars(learnt) | own)), not q.smoothed.n_unseen
    return Followed(record, means, stds, tracked.curve, tracked.converged, is_determined)
