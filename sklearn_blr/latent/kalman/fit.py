"""Fit drifting weights in scaled coordinates, and read the record of such a fit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sklearn_blr.backend import (
    Array,
    as_float,
    device_of,
    like,
    namespace,
    read_back,
    scaled_columns,
    to_host,
)
from sklearn_blr.backend.scan import scan
from sklearn_blr.data import Rows
from sklearn_blr.data.scaling import Scaling, scaled_target, scaling_of
from sklearn_blr.latent.kalman.noises import Series, Tracked, track
from sklearn_blr.latent.kalman.paths import Path
from sklearn_blr.latent.kalman.smoother import Drift
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.gaussian import variance_inflation
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.loop import Report
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.rule import Natural

_TOLERANCE, _MAX_UPDATES = 0.01, 200
# A column whose mean is this many standard deviations from 0 is centred. The smoother works with
# squares, so such an offset costs it eight of its sixteen digits.
_FAR_OFFSET = 1e4
# Of each first weight's largest effect on the log rate, where counts of zero would send a flat
# start to minus infinity. Two standard deviations are a factor of 500 in the rate.
_START_VARIANCE = 10.0


@dataclass(frozen=True)
class KalmanResult:
    """How the scaled weights move, and their distribution at the last step."""

    scaling: Scaling
    total_weight: float
    likelihood: ObservationModel
    transition: Array
    variances: Array
    mean: Array
    covariance: Array
    elbo: float

    @property
    def traits(self) -> Traits:
        return self.likelihood.traits

    @property
    def ahead(self) -> Drift:
        return Drift(self.transition, self.variances).after(self.mean, self.covariance)

    def outputs(self, X: Array, centering: Array | None, *, in_turn: bool) -> tuple[Array, Array]:
        """Their mean and variance, as columns in the user's units, at the next step or steps."""
        rows, scaling = _scaled(X, self.scaling, centering), self.scaling
        if in_turn:
            nothing = Natural((namespace(rows).zeros_like(rows[:, 0]),) * 2)
            mean, variance = Path(self.ahead, rows, nothing).outputs
        else:
            weights, covariance = map(device_of(rows).move, self.ahead.start or ())
            mean = rows @ weights[:, None]
            variance = namespace(rows).sum(rows @ covariance * rows, axis=1, keepdims=True)
        variance = namespace(rows).maximum(variance, 0.0) * variance_inflation(
            self.likelihood.noise_dof
        )
        return (
            scaling.target_center + scaling.target_scale * mean,
            scaling.target_scale**2 * variance,
        )


class KalmanSettings(NamedTuple):
    """The estimator's validated parameters. None stands for "auto"."""

    likelihood: ObservationModel  # with the values that are given
    fit_intercept: bool
    tol: float | None
    max_iter: int | None


class _Learnt(NamedTuple):
    """The fields of `KalmanResult` that the filter leaves as the first fit set them."""

    scaling: Scaling
    total_weight: float
    likelihood: ObservationModel


class Followed(NamedTuple):
    """A record, with each step's weights in the user's units."""

    record: KalmanResult
    centering: Array | None
    means: Array
    stds: Array
    curve: list[float]
    converged: bool
    is_determined: bool
    row_fits: Callable[[], RowFits]
    lacks_counts: bool = False  # Too few counts are positive to learn the noises from.


def _centering(scaling: Scaling, transition: Array) -> Array | None:
    """The change of basis that centres columns such as timestamps, or None if there are none.

    The design becomes ``[X, 1] @ centering``, and the user's weights are `centering` times its own.

    Other columns stay as they are, as centring changes what the intercept's drift means. The
    intercept, or else a constant column, takes the offsets. That commutes with the transition if
    the centred column's weight is a random walk, and the constant's weight feeds no other.
    """
    columns, identity = scaling.columns, np.eye(len(transition))
    means = np.append(columns.mean, np.ones(int(scaling.intercept)))
    is_constant = np.append(columns.low == columns.high, np.ones(int(scaling.intercept), bool))
    is_far = np.zeros_like(is_constant)
    is_far[: columns.mean.size] = np.abs(columns.mean) > _FAR_OFFSET * np.sqrt(columns.variance)
    is_unmoved = transition == identity
    is_far &= ~is_constant & is_unmoved.all(axis=1)
    anchors = np.flatnonzero(is_constant & (means != 0) & is_unmoved.all(axis=0))
    if not (is_far.any() and anchors.size):
        return None
    identity[anchors[-1], is_far] = -means[is_far] / means[anchors[-1]]
    return identity


def _sizes(scaling: Scaling, centering: Array | None) -> Array:
    """The root mean square of each column of the design."""
    extra = int(scaling.intercept)
    means = np.append(scaling.columns.mean, np.ones(extra))
    means = means if centering is None else means @ centering
    sizes = np.sqrt(np.append(scaling.columns.variance, np.zeros(extra)) + means**2)
    return np.where(sizes > 0, sizes, 1.0)


def weight_units(scaling: Scaling, centering: Array | None) -> Array:
    """What one unit of each scaled weight is in the user's units."""
    return scaling.target_scale / _sizes(scaling, centering)


def _scaled(X: Array, scaling: Scaling, centering: Array | None) -> Array:
    device, width = device_of(X), X.shape[1]
    sizes = device.move(_sizes(scaling, centering))
    first = sizes[:width] if centering is None else device.xp.ones_like(sizes[:width])
    design = scaled_columns(X, 0 * first, first, ones=scaling.intercept, dtype="float64")
    return design if centering is None else design @ device.move(centering) / sizes


def _is_held_by_zeros(series: Series) -> bool:
    """Whether some direction of the weights shows only in rows whose count is zero."""
    X, counted = series.X, series.seen * as_float(series.y > 0)
    grams = read_back(((X.T * counted) @ X, (X.T * series.seen) @ X))
    positive, seen = np.linalg.matrix_rank(np.stack(grams), hermitian=True)
    return bool(positive < seen)


def _largest_effects(series: Series) -> Array:
    """The square of the most that a unit of each first weight adds to an output, or 1 if less."""
    X, transition = to_host(series.X), series.drift.transition
    steps = np.broadcast_to(transition, (len(X) - 1, *transition.shape))
    later = (X[1:, None, :] @ scan(np.matmul, steps))[:, 0, :]
    return np.max(np.vstack([X[:1], later]) ** 2, axis=0, initial=1.0)


def _fixed(loss: ObservationModel) -> ObservationModel:
    return loss.fixed_at(loss.values)


def _without_learning(series: Series) -> Series:
    """With every noise fixed. Over the series, unknown drifts add a variance of about 1 at most."""
    given, n_steps = series.drift.variances, series.y.shape[0]
    small = 1 / (n_steps * given.size * _largest_effects(series))
    drift = series.drift._replace(variances=np.where(np.isnan(given), small, given))
    return replace(series, drift=drift, loss=_fixed(series.loss))


def fit_drift(
    X: Array, y: Array, drift: Drift, settings: KalmanSettings, report: Report
) -> Followed:
    """From a flat start. y is on the host and NaN where missing; `drift` is in the user's units."""
    device, seen = device_of(X), np.flatnonzero(~np.isnan(y))
    observed = Rows(X, device.move(y))
    observed = observed if seen.size == y.size else observed.take(seen)
    scaling = scaling_of(observed, settings.likelihood.traits.link, settings.fit_intercept)
    # A dispersion starts from y's own level even if a column, and no intercept, is to carry that.
    levelled = (
        replace(scaling, intercept=True) if settings.likelihood.traits.link == "log" else scaling
    )
    likelihood = settings.likelihood.configured(FitContext(levelled, observed.total_weight))
    rows = scaled_target(observed, levelled)
    first_output = likelihood.initial_output(rows) if levelled.intercept else 0.0
    likelihood = likelihood.initialized(rows, first_output, 1.0)
    centering = _centering(scaling, drift.transition)
    units = weight_units(scaling, centering)
    drift = Drift(drift.transition * units / units[:, None], drift.variances / units**2)
    design = _scaled(X, scaling, centering)
    series = _series(design, y, scaling, drift, likelihood, likelihood.noise, settings)
    log_start = float(np.log(units).sum())  # A flat start has a density of one in the user's units.
    has_zeros = settings.likelihood.traits.link == "log" and bool(np.any(y == 0))
    if has_zeros and _is_held_by_zeros(series):
        start = np.zeros(units.size), np.diag(_START_VARIANCE / _largest_effects(series))
        series, log_start = replace(series, drift=drift._replace(start=start)), 0.0
    lacks_counts = has_zeros and bool(np.sum(y > 0) <= units.size)
    if lacks_counts:
        series = _without_learning(series)
    tracked, dof = track(series, report), None
    if likelihood.noise.hyperprior:
        q = tracked.settled.q
        errors = series.seen * (series.y - q.outputs[0][:, 0])
        energy = float(errors @ errors / 2 + q.drift_energy() / tracked.noise)
        dof = 2 * likelihood.noise.evidence_curvature(tracked.noise, energy)
    learnt = _Learnt(
        scaling=scaling,
        total_weight=float(seen.size),
        likelihood=tracked.loss.with_noise(tracked.noise, dof),
    )
    return _followed(learnt, centering, series, tracked, log_start)._replace(
        lacks_counts=lacks_counts
    )


def follow_on(
    X: Array,
    y: Array,
    last: KalmanResult,
    centering: Array | None,
    settings: KalmanSettings,
    report: Report,
) -> Followed:
    """Kalman's filter: the `last` step is the start, and nothing else is learnt again."""
    loss = settings.likelihood.configured(FitContext(last.scaling, last.total_weight))
    loss = loss.fixed_at(last.likelihood.values)
    design = _scaled(X, last.scaling, centering)
    series = _series(
        design, y, last.scaling, last.ahead, loss, replace(loss.noise, count=0.0), settings
    )
    learnt = _Learnt(last.scaling, last.total_weight + float(np.sum(~np.isnan(y))), last.likelihood)
    return _followed(learnt, centering, series, track(series, report), last.elbo)


def _series(
    design: Array,
    y: Array,
    scaling: Scaling,
    drift: Drift,
    loss: ObservationModel,
    noise: Precision,
    settings: KalmanSettings,
) -> Series:
    device, seen = device_of(design), ~np.isnan(y)
    y = np.where(seen, (y - scaling.target_center) / scaling.target_scale, 1.0)
    return Series(
        design,
        device.move(y),
        as_float(device.move(seen)),
        settings.likelihood.traits.link,
        drift,
        loss,
        noise,
        _TOLERANCE if settings.tol is None else settings.tol,
        settings.max_iter or _MAX_UPDATES,
    )


def _followed(
    learnt: _Learnt, centering: Array | None, series: Series, tracked: Tracked, elbo: float
) -> Followed:
    """`elbo` is what comes before these rows' own."""
    q, scaling, xp = tracked.settled.q, learnt.scaling, namespace(series.X)
    mean, covariance, *_ = q.smoothed.marginals
    units, variances = weight_units(scaling, centering), xp.linalg.diagonal(covariance)
    if centering is not None:
        to_user = like(centering * units / units[:, None], covariance)
        variances = xp.sum(to_user @ covariance * to_user, axis=2)
    means, variances, last, count = read_back(
        (mean[..., 0], variances, covariance[-1, ...], xp.sum(series.seen))
    )
    normalizer = tracked.loss.constant(1.0) - math.log(tracked.noise) / 2
    own: dict[str, Any] = {
        "transition": q.drift.transition,
        "variances": q.drift.variances,
        "mean": means[-1].copy(),
        "covariance": (last + last.T) / 2,
        "elbo": elbo - tracked.settled.free_energy - float(count) * normalizer,
    }
    means, stds = (
        means * units,
        np.sqrt(np.maximum(variances, 0) * variance_inflation(learnt.likelihood.noise_dof)) * units,
    )
    means = means if centering is None else means @ centering.T
    means[:, -1] += scaling.target_center
    record, is_determined = KalmanResult(*learnt, **own), not q.smoothed.n_unseen
    return Followed(
        record,
        centering,
        means,
        stds,
        tracked.curve,
        tracked.converged,
        is_determined,
        partial(series.row_fits, q),
    )
