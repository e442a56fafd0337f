"""Fit a model with drifting weights: scale the data, learn the noises, and convert the result.

There are d weights, of which any intercept is the last.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import (
    Array,
    as_float,
    device_of,
    namespace,
    read_back,
    scaled_columns,
    to_host,
)
from sklearn_blr.backend.scan import scan
from sklearn_blr.data import Rows
from sklearn_blr.data.scaling import Scaling, scaled_target, scaling_of
from sklearn_blr.latent.kalman.noises import NoiseFit, Series, learn_noises, with_limits
from sklearn_blr.latent.kalman.paths import Path
from sklearn_blr.latent.kalman.smoother import Drift
from sklearn_blr.latent.kalman.uncertainty import Excess, learnt_excess, reported_variances
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.gaussian import variance_inflation
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.loop import Report
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.rule import Natural

# The default `tol`, in standard errors. A smaller change would not show in any interval.
_TOLERANCE = 0.01
# The default `max_iter`. L-BFGS has only a few coordinates, so this only ends fits that are stuck.
_MAX_UPDATES = 200
# A column whose mean is this many standard deviations from 0 is centred. The smoother works with
# squares, so such an offset costs it eight of its sixteen digits.
_FAR_OFFSET = 1e4
# Under a flat prior, counts of zero can send a weight to minus infinity. Each first weight then
# gets a normal prior, under which its largest effect on the log rate has this variance. Two
# standard deviations are a factor of 500 in the rate.
_START_VARIANCE = 10.0


@dataclass(frozen=True)
class KalmanResult:
    """What prediction and filtering need of a fit. The d weights are in scaled units."""

    scaling: Scaling
    total_weight: float  # the number of observed rows so far
    likelihood: ObservationModel
    transition: Array  # (d, d)
    variances: Array  # (d,), of the process noise
    mean: Array  # (d,), of the weights at the last step
    covariance: Array  # (d, d), of the weights at the last step
    elbo: float  # of all rows so far
    excess: Excess | None = None  # from the uncertainty of the learnt process noises

    @property
    def traits(self) -> Traits:
        return self.likelihood.traits

    @property
    def next_drift(self) -> Drift:
        """The state equation, starting from the distribution of the next step's weights."""
        return Drift(self.transition, self.variances).after(self.mean, self.covariance)

    def outputs(
        self, X: Array, centering: Array | None, *, consecutive: bool
    ) -> tuple[Array, Array]:
        """Return the mean and the variance of each row's output, each (n, 1), in the user's units.

        If `consecutive`, the rows are the next n time steps. Otherwise each is the next step.
        """
        scaling = self.scaling
        rows = _scaled_design(X, scaling, centering)
        xp = namespace(rows)
        covariance, variances = self.excess or (0.0, 0.0)
        drift = Drift(self.transition, self.variances + variances)
        drift = drift.after(self.mean, self.covariance + covariance)
        if consecutive:
            no_sites = Natural((xp.zeros_like(rows[:, 0]),) * 2)
            mean, variance = Path(drift, rows, no_sites).outputs
        else:
            weights, covariance = map(device_of(rows).move, drift.start or ())
            mean = rows @ weights[:, None]
            variance = xp.sum(rows @ covariance * rows, axis=1, keepdims=True)
        variance = xp.maximum(variance, 0.0) * variance_inflation(self.likelihood.noise_dof)
        return (
            scaling.target_center + scaling.target_scale * mean,
            scaling.target_scale**2 * variance,
        )


class KalmanSettings(NamedTuple):
    """The estimator's validated parameters. None stands for "auto"."""

    likelihood: ObservationModel  # with the values that the user gave
    fit_intercept: bool
    tol: float | None
    max_iter: int | None


class _Summary(NamedTuple):
    """The first fields of `KalmanResult`, which a fit and the filter obtain in different ways."""

    scaling: Scaling
    total_weight: float
    likelihood: ObservationModel


class KalmanFit(NamedTuple):
    """The outcome of one call of `fit` or `partial_fit` on T steps."""

    result: KalmanResult
    centering: Array | None  # as `_centering` returns it
    means: Array  # (T, d), of the smoothed weights, in the user's units
    stds: Array  # (T, d), likewise
    curve: list[float]  # the free energy after each update
    converged: bool
    is_determined: bool  # whether the rows determine every direction of the weights
    row_fits: Callable[[], RowFits]  # It gives the smoothed outputs of the observed steps.
    q: Path  # the posterior, in scaled units
    lacks_counts: bool = False  # whether too few counts are positive to learn the noises


def _centering(scaling: Scaling, transition: Array) -> Array | None:
    """Return a (d, d) change of basis that centres columns such as timestamps, or None.

    The design becomes ``[X, 1] @ centering``, and the user's weights are `centering` times the
    weights of that design.

    Only columns far from zero are centred, because centring changes what the intercept's drift
    means. The intercept, or else a constant column, absorbs the offsets. The change of basis must
    commute with the transition. So a centred column's weight must be a random walk, and the
    constant column's weight must affect no other weight.
    """
    columns = scaling.columns
    basis = np.eye(len(transition))
    means = np.append(columns.mean, np.ones(int(scaling.intercept)))
    is_constant = np.append(columns.low == columns.high, np.ones(int(scaling.intercept), bool))
    is_far = np.zeros_like(is_constant)
    is_far[: columns.mean.size] = np.abs(columns.mean) > _FAR_OFFSET * np.sqrt(columns.variance)
    matches_identity = transition == basis
    is_far &= ~is_constant & matches_identity.all(axis=1)
    constants = np.flatnonzero(is_constant & (means != 0) & matches_identity.all(axis=0))
    if not (is_far.any() and constants.size):
        return None
    basis[constants[-1], is_far] = -means[is_far] / means[constants[-1]]
    return basis


def _column_sizes(scaling: Scaling, centering: Array | None) -> Array:
    """Return the root mean square of each column of the design, or 1 for a column of zeros."""
    extra = int(scaling.intercept)
    means = np.append(scaling.columns.mean, np.ones(extra))
    means = means if centering is None else means @ centering
    sizes = np.sqrt(np.append(scaling.columns.variance, np.zeros(extra)) + means**2)
    return np.where(sizes > 0, sizes, 1.0)


def weight_units(scaling: Scaling, centering: Array | None) -> Array:
    """Return the size of one unit of each scaled weight in the user's units, of shape (d,)."""
    return scaling.target_scale / _column_sizes(scaling, centering)


def reporting_basis(scaling: Scaling, centering: Array | None) -> Array | None:
    """Return the matrix that undoes the `centering` of scaled weights, or None if there is none."""
    units = weight_units(scaling, centering)
    return None if centering is None else centering * units / units[:, None]


def _scaled_design(X: Array, scaling: Scaling, centering: Array | None) -> Array:
    """Return the design (n, d) in float64, centred if needed, and divided by `_column_sizes`."""
    device = device_of(X)
    width = X.shape[1]
    sizes = device.move(_column_sizes(scaling, centering))
    # If the columns are to be centred, they can be scaled only afterwards.
    scale = sizes[:width] if centering is None else device.xp.ones_like(sizes[:width])
    design = scaled_columns(X, 0 * scale, scale, ones=scaling.intercept, dtype="float64")
    return design if centering is None else design @ device.move(centering) / sizes


def _depends_on_zeros_alone(series: Series) -> bool:
    """Return whether some direction of the weights affects only rows whose count is zero."""
    X = series.X
    is_positive = series.seen * as_float(series.y > 0)
    grams = read_back(((X.T * is_positive) @ X, (X.T * series.seen) @ X))
    positive_rank, seen_rank = np.linalg.matrix_rank(np.stack(grams), hermitian=True)
    return bool(positive_rank < seen_rank)


def _largest_squared_effects(series: Series) -> Array:
    """Return the largest squared effect that each first weight has on any step's output.

    The shape is (d,), and values below 1 are raised to 1.
    """
    X = to_host(series.X)
    transition = series.drift.transition
    steps = np.broadcast_to(transition, (len(X) - 1, *transition.shape))
    later = (X[1:, None, :] @ scan(np.matmul, steps))[:, 0, :]
    return np.max(np.vstack([X[:1], later]) ** 2, axis=0, initial=1.0)


def _with_fixed_noises(series: Series) -> Series:
    """Return the series with nothing left to learn.

    The unknown process variances are set so that, over the whole series, they add a variance of
    about 1 at most to an output.
    """
    given = series.drift.variances
    small = 1 / (series.y.shape[0] * given.size * _largest_squared_effects(series))
    drift = series.drift._replace(variances=np.where(np.isnan(given), small, given))
    likelihood = series.likelihood.fixed_at(series.likelihood.values)
    return replace(series, drift=drift, likelihood=likelihood)


def _initial_likelihood(
    likelihood: ObservationModel, observed: Rows, scaling: Scaling
) -> ObservationModel:
    """Return the likelihood with the hyperparameters that suit a constant output."""
    if likelihood.traits.link == "log":
        # A dispersion must be measured around y's level, even if that is left to a constant column.
        scaling = replace(scaling, intercept=True)
    likelihood = likelihood.configured(FitContext(scaling, observed.total_weight))
    rows = scaled_target(observed, scaling)
    output = likelihood.initial_output(rows) if scaling.intercept else 0.0
    return likelihood.initialized(rows, output, 1.0)


def _noise_dof(series: Series, fit: NoiseFit) -> float | None:
    """Return the degrees of freedom of a learnt Gaussian noise, or None if there is none."""
    if not series.noise.hyperprior:
        return None
    energy = series.energy(fit.evaluation.q, fit.noise)
    return 2 * series.noise.evidence_curvature(fit.noise, energy)


def fit_drift(
    X: Array,
    y: Array,
    drift: Drift,
    settings: KalmanSettings,
    report: Report,
    *,
    needs_intervals: bool = True,
) -> KalmanFit:
    """Learn the noises and smooth the weights, from a flat prior on the first step's weights.

    y is a NumPy array with NaN where it is missing, and `drift` is in the user's units.
    """
    link = settings.likelihood.traits.link
    seen = np.flatnonzero(~np.isnan(y))
    observed = Rows(X, device_of(X).move(y))
    observed = observed if seen.size == y.size else observed.take(seen)
    scaling = scaling_of(observed, link, settings.fit_intercept)
    likelihood = _initial_likelihood(settings.likelihood, observed, scaling)

    centering = _centering(scaling, drift.transition)
    units = weight_units(scaling, centering)
    drift = Drift(drift.transition * units / units[:, None], drift.variances / units**2)
    design = _scaled_design(X, scaling, centering)
    series = _series(design, y, scaling, drift, likelihood, likelihood.noise, settings)
    # The flat prior has a density of 1 in the user's units, so the ELBO needs this log Jacobian.
    initial_elbo = float(np.log(units).sum())

    has_zeros = link == "log" and bool(np.any(y == 0))
    if has_zeros and _depends_on_zeros_alone(series):
        start = np.zeros(units.size), np.diag(_START_VARIANCE / _largest_squared_effects(series))
        series = replace(series, drift=drift._replace(start=start))
        initial_elbo = 0.0
    lacks_counts = has_zeros and bool(np.sum(y > 0) <= units.size)
    if lacks_counts:
        series = _with_fixed_noises(series)

    fit = learn_noises(series, report)
    if np.isnan(series.drift.variances).any():
        fit = with_limits(series, fit, fit.evaluation.q.moderate_variances())
    likelihood = fit.likelihood.with_noise(fit.noise, _noise_dof(series, fit))
    summary = _Summary(scaling, float(seen.size), likelihood)
    outcome = _outcome(summary, centering, series, fit, initial_elbo)
    if needs_intervals and (
        excess := learnt_excess(series, fit, reporting_basis(scaling, centering))
    ):
        outcome = widened(outcome, *excess)
    return outcome._replace(lacks_counts=lacks_counts)


def widened(fit: KalmanFit, path: Array, excess: Excess) -> KalmanFit:
    """Return the fit with the `excess`, and with the scaled variances `path` in its last steps."""
    result = fit.result
    units = weight_units(result.scaling, fit.centering)
    added = np.sqrt(path * variance_inflation(result.likelihood.noise_dof)) * units
    stds = np.concatenate([fit.stds[: -len(path)], np.hypot(fit.stds[-len(path) :], added)])
    return fit._replace(result=replace(result, excess=excess), stds=stds)


def continue_filter(
    X: Array,
    y: Array,
    last: KalmanResult,
    centering: Array | None,
    settings: KalmanSettings,
    report: Report,
) -> KalmanFit:
    """Run the Kalman filter over the steps that follow the `last` result, with its noises fixed."""
    likelihood = settings.likelihood.configured(FitContext(last.scaling, last.total_weight))
    likelihood = likelihood.fixed_at(last.likelihood.values)
    noise = replace(likelihood.noise, count=0.0)
    design = _scaled_design(X, last.scaling, centering)
    series = _series(design, y, last.scaling, last.next_drift, likelihood, noise, settings)
    total_weight = last.total_weight + float(np.sum(~np.isnan(y)))
    summary = _Summary(last.scaling, total_weight, last.likelihood)
    return _outcome(summary, centering, series, learn_noises(series, report), last.elbo)


def relearn_noises(
    X: Array,
    y: Array,
    last: KalmanResult,
    centering: Array | None,
    is_learnt: Array,
    learns_likelihood: bool,
    settings: KalmanSettings,
    report: Report,
) -> KalmanFit:
    """Do what `continue_filter` does, but learn the marked process variances from these steps.

    The `last` step comes first, as a missing one, so that the drift since then is learnt too.
    """
    n_seen = float(np.sum(~np.isnan(y)))
    likelihood = settings.likelihood.configured(FitContext(last.scaling, n_seen))
    likelihood = likelihood.with_values(last.likelihood.values)
    if not learns_likelihood:
        likelihood = likelihood.fixed_at(last.likelihood.values)
    design = _scaled_design(X, last.scaling, centering)
    design, y = namespace(design).concat([design[:1, :], design]), np.append(np.nan, y)
    variances = np.where(is_learnt, np.nan, last.variances)
    drift = Drift(last.transition, variances, (last.mean, last.covariance))
    series = _series(design, y, last.scaling, drift, likelihood, likelihood.noise, settings)
    fit = with_limits(series, learn_noises(series, report), last.variances)
    likelihood = fit.likelihood.with_noise(fit.noise, _noise_dof(series, fit))
    summary = _Summary(
        last.scaling,
        last.total_weight + n_seen,
        likelihood if learns_likelihood else last.likelihood,
    )
    return _outcome(summary, centering, series, fit, last.elbo)


def _series(
    design: Array,
    y: Array,
    scaling: Scaling,
    drift: Drift,
    likelihood: ObservationModel,
    noise: Precision,
    settings: KalmanSettings,
) -> Series:
    """Return the series on the design's device, with y scaled and its gaps filled."""
    device = device_of(design)
    seen = ~np.isnan(y)
    y = np.where(seen, (y - scaling.target_center) / scaling.target_scale, 1.0)
    return Series(
        design,
        device.move(y),
        as_float(device.move(seen)),
        drift,
        likelihood,
        noise,
        _TOLERANCE if settings.tol is None else settings.tol,
        settings.max_iter or _MAX_UPDATES,
    )


def _outcome(
    summary: _Summary, centering: Array | None, series: Series, fit: NoiseFit, initial_elbo: float
) -> KalmanFit:
    """Copy a fit to the host, and convert its path to the user's units.

    The ELBO of these rows is added to `initial_elbo`.
    """
    xp = namespace(series.X)
    q = fit.evaluation.q
    mean, covariance = q.smoothed.marginals.moments()
    units = weight_units(summary.scaling, centering)
    variances = reported_variances(covariance, reporting_basis(summary.scaling, centering))
    means, variances, last_covariance, n_seen = read_back(
        (mean, variances, covariance[-1, ...], xp.sum(series.seen))
    )
    normalizer = fit.likelihood.constant(1.0) - math.log(fit.noise) / 2
    result = KalmanResult(
        *summary,
        transition=q.drift.transition,
        variances=q.drift.variances,
        mean=means[-1].copy(),
        covariance=(last_covariance + last_covariance.T) / 2,
        elbo=initial_elbo - fit.evaluation.free_energy - float(n_seen) * normalizer,
    )
    inflation = variance_inflation(summary.likelihood.noise_dof)
    stds = np.sqrt(np.maximum(variances, 0) * inflation) * units
    means = means * units
    means = means if centering is None else means @ centering.T
    means[:, -1] += summary.scaling.target_center
    return KalmanFit(
        result,
        centering,
        means,
        stds,
        fit.curve,
        fit.converged,
        is_determined=not q.smoothed.n_unseen,
        row_fits=partial(series.row_fits, q),
        q=q,
    )
