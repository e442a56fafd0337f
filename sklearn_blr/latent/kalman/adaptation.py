"""Keep learning a Kalman filter's noises while it runs.

The filter keeps a *window* of its recent rows in memory, with its state before them. From time to
time, and at once if new rows are surprising, it learns the noises on that window. Values that are
clearly better there replace the present ones, so the filter follows a change. Otherwise they are
averaged in, so the noises of a steady series become better known. The window is then filtered
again. Under heavy tails that is done even if all noises are given, because later rows can show that
supposed outliers were a shift.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from sklearn_blr.backend import Array, Device, device_of, to_host
from sklearn_blr.data import Rows
from sklearn_blr.data.scaling import Scaling, scaling_of
from sklearn_blr.latent.kalman.fit import (
    KalmanFit,
    KalmanResult,
    KalmanSettings,
    continue_filter,
    relearn_noises,
    reporting_basis,
    weight_units,
    widened,
)
from sklearn_blr.latent.kalman.paths import Path
from sklearn_blr.latent.kalman.uncertainty import Excess, carried_excess
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.traits import FitContext
from sklearn_blr.loop import Report, silent

# The rows that stay in the window after the noises are learnt. More would detect a slower drift,
# and would keep the intervals wide for longer after a jump.
WINDOW_ROWS = 256
# The noises are learnt after at most so many rows, or so many for each weight if that is more.
# After a change they are learnt again sooner, at intervals that double from the least one.
_LEAST_INTERVAL, _MOST_INTERVAL, _INTERVAL_PER_WEIGHT = 8, 32, 8
# Rows are surprising if their log evidence is below the usual by this many nats, plus the second
# value times the square root of their number. A steady series rarely gets that far.
_SURPRISE, _SURPRISE_PER_ROOT = 4.0, 2.0
# These are the log odds against a change. Noises must gain as many nats, beyond the half that each
# gains by chance, to count as much as the present ones. A short window must gain more.
_ODDS_AGAINST_CHANGE, _ODDS_AGAINST_JUMP = 1.0, 3.0
# Fewer observed rows cannot tell the process noise from the observations' own. They can still show
# a jump, which the state then follows.
_LEAST_LEARNING_ROWS = 32
_MEMORY_ROWS = 4096  # The noises are averaged over about this many rows, and so can change slowly.
# The filter stops carrying the uncertainty of its first process noises once that adds less than
# this share to every weight's variance.
_NEGLIGIBLE_EXCESS = 0.02


@dataclass(frozen=True)
class Window:
    """The rows since the state `start`, on the host. Without a `start`, they are the first ones."""

    start: KalmanResult | None
    X: Array
    y: Array  # with NaN where it is missing
    usual_evidence: float = 0.0  # the log evidence of an average observed row
    n_pending: int = 0  # the rows since the noises were last learnt
    surprise: float = 0.0  # by how many nats those fell short of the usual
    interval: int = _MOST_INTERVAL

    @classmethod
    def after(cls, last: KalmanResult, n_features: int) -> Self:
        """Return the empty window of a filter that has been fitted or loaded."""
        return cls(last, np.zeros((0, n_features)), np.zeros(0), last.elbo / last.total_weight)

    def including(self, X: Array, y: Array) -> Self:
        return replace(
            self,
            X=np.concatenate([self.X, to_host(X)]),
            y=np.append(self.y, y),
            n_pending=self.n_pending + y.size,
        )

    @property
    def n_seen(self) -> int:
        return int(np.sum(~np.isnan(self.y)))


def learns_noises(last: KalmanResult, is_learnt: Array, settings: KalmanSettings) -> bool:
    """Return whether the user has left any process variance or observation noise to be learnt."""
    likelihood = settings.likelihood.configured(FitContext(last.scaling, last.total_weight))
    return bool(is_learnt.any()) or any(each.is_learnt for each in likelihood.hyperparameters)


def adapt(
    X: Array,
    y: Array,
    last: KalmanResult,
    window: Window,
    centering: Array | None,
    is_learnt: Array,
    settings: KalmanSettings,
    report: Report,
) -> tuple[KalmanFit, Window]:
    """Filter more rows, and learn the noises if that is due. Return the fit and the next window.

    The fit's last rows are these. `is_learnt` marks the process variances that may change.
    """
    assert window.start is not None
    if last.total_weight < WINDOW_ROWS and not np.isnan(y).all():  # It was saved very young.
        scaling = _merged_scaling(last, X, y)
        last, start = (_rescaled(r, scaling, centering, settings) for r in (last, window.start))
        window = replace(window, start=start, interval=min(window.interval, window.n_seen + 1))
    fit = continue_filter(X, y, last, centering, settings, report)
    n_new = fit.result.total_weight - last.total_weight
    shortfall = n_new * window.usual_evidence - (fit.result.elbo - last.elbo)
    window = replace(window.including(X, y), surprise=max(window.surprise + shortfall, 0.0))
    is_surprised = window.surprise > _SURPRISE + _SURPRISE_PER_ROOT * math.sqrt(window.n_pending)
    # Under a loss that expects outliers, a few surprising rows are just that.
    is_early = last.traits.has_unreliable_curvature and window.n_seen < _LEAST_INTERVAL
    q = fit.q
    if not is_early and (is_surprised or window.n_pending >= window.interval):
        fit, window = _relearnt(window, last, device_of(X), centering, is_learnt, settings, report)
    return _with_excess(fit, q, last, is_learnt), window


def _with_excess(fit: KalmanFit, q: Path, last: KalmanResult, is_learnt: Array) -> KalmanFit:
    """Carry the `last` excess over the new steps, which q filters with the last noises.

    The least process variance that n rows can detect falls as 1 / n², and so does its excess. What
    the learnt variance has gained since is no longer part of the excess.
    """
    if last.excess is None or not is_learnt.any():
        return fit
    result = fit.result
    variances = last.excess.variances * (last.total_weight / result.total_weight) ** 2
    variances = np.clip(variances - (result.variances - last.variances), 0, variances * is_learnt)
    basis = reporting_basis(result.scaling, fit.centering)
    path, excess = carried_excess(last.excess._replace(variances=variances), q, basis)
    fit = widened(fit, path, excess)
    if np.all(np.diag(excess.covariance) < _NEGLIGIBLE_EXCESS * np.diag(result.covariance)):
        return fit._replace(result=result)
    return fit


def _relearnt(
    window: Window,
    last: KalmanResult,
    device: Device,
    centering: Array | None,
    is_learnt: Array,
    settings: KalmanSettings,
    report: Report,
) -> tuple[KalmanFit, Window]:
    """Return the window's fit under new noises, and the window without its oldest rows."""
    assert window.start is not None
    X, y, n_seen = device.move(window.X), window.y, window.n_seen
    start = replace(window.start, variances=last.variances, likelihood=last.likelihood)
    fit, has_changed = continue_filter(X, y, start, centering, settings, silent), False
    is_long = n_seen >= _LEAST_LEARNING_ROWS
    if n_seen and learns_noises(start, is_learnt, settings):
        learnt = relearn_noises(X, y, start, centering, is_learnt, is_long, settings, report)
        if not start.traits.normalized:  # Losses of different scales cannot be compared.
            same_loss = replace(start, likelihood=learnt.result.likelihood)
            fit = continue_filter(X, y, same_loss, centering, settings, silent)
        gain = learnt.result.elbo - fit.result.elbo - is_learnt.sum() / 2
        has_changed = gain > _ODDS_AGAINST_JUMP
        if (
            has_changed
            and is_long
            and _is_shift(X, y, start, learnt, centering, is_learnt, settings)
        ):
            has_changed = False
        elif has_changed:
            fit = learnt
        elif is_long:
            share = min(window.n_pending / min(fit.result.total_weight, _MEMORY_ROWS), 1.0)
            average = _averaged(
                start, learnt.result, share, float(expit(gain - _ODDS_AGAINST_CHANGE))
            )
            fit = continue_filter(X, y, average, centering, settings, silent)
            fit = fit._replace(curve=learnt.curve)
    start = replace(start, variances=fit.result.variances, likelihood=fit.result.likelihood)
    usual = (fit.result.elbo - start.elbo) / n_seen if is_long else window.usual_evidence
    if not is_long:
        fit = fit._replace(result=replace(fit.result, variances=last.variances))
    if (n_old := y.size - WINDOW_ROWS) > 0:
        start = continue_filter(X[:n_old, :], y[:n_old], start, centering, settings, silent).result
    longest = max(_MOST_INTERVAL, _INTERVAL_PER_WEIGHT * is_learnt.size)
    interval = _LEAST_INTERVAL if has_changed else min(2 * window.interval, longest)
    X, y = window.X[-WINDOW_ROWS:].copy(), y[-WINDOW_ROWS:].copy()
    return fit, Window(start, X, y, usual, interval=interval)


def _is_shift(
    X: Array,
    y: Array,
    start: KalmanResult,
    learnt: KalmanFit,
    centering: Array | None,
    is_learnt: Array,
    settings: KalmanSettings,
) -> bool:
    """Return whether the window's rows owe their `learnt` noise to a shift of the weights.

    If a given process noise is too small for a shift, a window can explain it only by more noise.
    With heavy tails, that noise would then keep the weights from following the shift.
    """
    may_drift = is_learnt | (start.variances > 0)
    if not start.traits.multimodal or np.array_equal(may_drift, is_learnt):
        return False
    free = relearn_noises(X, y, start, centering, may_drift, True, settings, silent)
    by_chance = np.sum(may_drift & ~is_learnt) / 2
    return bool(free.result.elbo - learnt.result.elbo - by_chance > _ODDS_AGAINST_JUMP)


def _averaged(old: KalmanResult, new: KalmanResult, share: float, change: float) -> KalmanResult:
    """Return the `old` state with its noises' variances moved this `share` of the way to `new`.

    A larger process noise moves by the probability of a `change`, if that is more. Too small a one
    makes the intervals wrong, and too large a one only makes them wide.
    """
    likelihood: ObservationModel = new.likelihood
    if likelihood.learnt is not None:
        likelihood = likelihood.moved_to(likelihood.learnt.averaged(old.likelihood.values, share))
    if likelihood.noise.is_learnt:
        variance = share / likelihood.noise.value + (1 - share) / old.likelihood.noise.value
        dof = max(old.likelihood.noise_dof or 0.0, likelihood.noise_dof or 0.0)
        likelihood = likelihood.with_noise(1 / variance, dof)
    rises = new.variances - old.variances
    variances = old.variances + np.where(rises > 0, max(share, change), share) * rises
    return replace(old, variances=variances, likelihood=likelihood)


def _merged_scaling(last: KalmanResult, X: Array, y: Array) -> Scaling:
    """Return the scaling of the rows so far together with the observed ones of these."""
    rows = Rows(X, device_of(X).move(y)).take(np.flatnonzero(~np.isnan(y)))
    scaling = scaling_of(rows, last.traits.link, last.scaling.intercept)
    share = rows.n_rows / (rows.n_rows + last.total_weight)
    return last.scaling.merged(scaling, share, forgets=False)


def _rescaled(
    state: KalmanResult, scaling: Scaling, centering: Array | None, settings: KalmanSettings
) -> KalmanResult:
    """Return the same state and noises in the units of another `scaling`."""
    units = weight_units(scaling, centering)
    ratios = weight_units(state.scaling, centering) / units
    mean = ratios * state.mean
    mean[-1] += (state.scaling.target_center - scaling.target_center) / units[-1]
    likelihood = settings.likelihood.configured(FitContext(scaling, state.total_weight))
    noise = state.likelihood.noise.value * (scaling.target_scale / state.scaling.target_scale) ** 2
    likelihood = likelihood.with_values(state.likelihood.values)
    squares, excess = np.outer(ratios, ratios), state.excess
    return replace(
        state,
        scaling=scaling,
        likelihood=likelihood.with_noise(noise, state.likelihood.noise_dof),
        transition=state.transition * ratios[:, None] / ratios,
        variances=state.variances * ratios**2,
        mean=mean,
        covariance=state.covariance * squares,
        excess=excess and Excess(excess.covariance * squares, excess.variances * ratios**2),
    )
