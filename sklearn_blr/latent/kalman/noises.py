"""Learn the process noise and the observation noise of a model with drifting weights.

L-BFGS minimises the free energy over the logs of the noises, and `fit_sites` finds the posterior at
each point. For a Gaussian likelihood, that maximises the marginal likelihood times the noise's
hyperprior. The search itself does not use the Bayesian learning rule.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import median_filter
from scipy.optimize import minimize

from sklearn_blr.backend import Array, like, namespace, read_back, to_host
from sklearn_blr.data import Rows
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.kalman.paths import Evaluation, Observations, Path, fit_sites
from sklearn_blr.latent.kalman.smoother import Drift
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.learning import Coordinates
from sklearn_blr.likelihoods.robust import robust_std
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.loop import Progress, Report
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.rule import Natural

# The search ranges, in scaled units. They run from a drift or a noise that rounding hides to one
# that swamps the data, and keep the smoother's products within the range of float64.
_DRIFT_VARIANCE_RANGE = (1e-24, 1e4)
_NOISE_PRECISION_RANGE = (1e-30, 1e16)
# The process variances start with this sum, as a share of a typical site's variance. A single
# level is then smoothed over about six steps, midway between no drift and no smoothing.
_INITIAL_DRIFT_SHARE = 0.03
# These floors, in scaled units, keep the initial values finite if y is constant or all missing.
_LEAST_SITE_PRECISION = 1e-4
_LEAST_SQUARED_DIFFERENCE = 1e-6
# The initial sites clip y at this many robust standard deviations from its median, so that gross
# outliers do not distort the first path.
_OUTLIER_DEVIATIONS = 10.0
# A second start clips y around the median of this many neighbouring rows. That follows any shift
# which lasts for over half as many. The first start catches up with a shorter one, if it is likely.
_NEIGHBORS = 15
# Under a log link, the initial sites raise y to this share of its median, as a zero has no log.
_LEAST_SHARE_OF_MEDIAN = 0.1
# A filter's batch of at most this many steps starts without sites. So few rows may all be
# outliers, and the earlier rows are then the better guide.
_FEW_STEPS = 8
# The step of the central differences, in a log. It balances truncation against rounding.
_DIFFERENCE_STEP = 1e-4
# The sites converge this many times more tightly than the noises, as the gradient assumes them
# to be exact.
_SITE_TOLERANCE_RATIO = 10
# Evaluations in one line search. Each runs the smoother, so this is half of SciPy's default.
_MAX_LINE_SEARCH_STEPS = 10
# Alternations between L-BFGS and the update of a loss's scale. Each is a whole search, so a scale
# that still moves after so many is reported as not converged.
_MAX_OUTER_ITERATIONS = 12
# A process noise with fewer effective steps than this has no effect on the observed rows.
_LEAST_EFFECTIVE_STEPS = 1e-6


@dataclass(frozen=True)
class Series:
    """A time series of T steps and its model, in scaled units."""

    X: Array  # (T, d)
    y: Array  # (T,), with any valid value where it is missing
    seen: Array  # (T,): 1 where y is observed, and 0 where it is missing
    drift: Drift  # Its variances are NaN where they are to be learnt.
    likelihood: ObservationModel
    noise: Precision  # the precision that multiplies the loss
    tolerance: float  # in standard errors
    max_updates: int  # of L-BFGS

    def row_fits(self, q: Path) -> RowFits:
        """Return the mean and variance under q of the output at each observed step."""
        rows = Rows(namespace(self.X).concat(q.outputs, axis=1), self.y, self.seen)
        return RowFits(rows.take(np.flatnonzero(to_host(self.seen))), 1.0)

    def energy(self, q: Path, noise: float) -> float:
        """Return what a Gaussian `noise` precision multiplies, if the drift scales with it."""
        errors = self.seen * (self.y - q.outputs[0][:, 0])
        return float(errors @ errors / 2 + q.drift_energy() / noise)


class NoiseFit(NamedTuple):
    """The posterior at one setting of the noises. The process variances are part of q's drift."""

    evaluation: Evaluation
    likelihood: ObservationModel
    noise: float  # the precision that multiplies the loss
    free_energy: float  # including the hyperpriors and the normaliser of `noise`
    curve: list[float]  # the free energy after each update
    converged: bool


def _initial_outputs(series: Series) -> list[Array]:
    """Return the outputs that y suggests, on the host, for each start that is to be tried.

    Under heavy tails, a lasting shift and a run of outliers are separate optima. So if the first
    start clips such a run, a second start follows it.
    """
    y, is_seen = to_host(series.y), to_host(series.seen) > 0
    values = y[is_seen] if is_seen.any() else np.ones(1)
    if series.likelihood.traits.link == "log":
        typical_size = float(np.median(np.abs(values))) or 1.0
        return [np.log(np.maximum(y, _LEAST_SHARE_OF_MEDIAN * typical_size))]
    median = float(np.median(values))
    limit = _OUTLIER_DEVIATIONS * robust_std(values, np.ones_like(values))
    centers = [np.full(y.size, median)]
    if series.likelihood.traits.multimodal and values.size > _FEW_STEPS:
        local = centers[0].copy()
        local[is_seen] = median_filter(values, _NEIGHBORS, mode="mirror")
        if np.any(np.abs(local - median) > limit):
            centers.append(local)
    return [np.clip(y, center - limit, center + limit) for center in centers]


def _initial_sites(series: Series, outputs: Array) -> tuple[Natural, float]:
    """Return sites that treat the `outputs` as measurements, and a noise precision."""
    xp = namespace(series.y)
    noise = series.noise.value
    # A search without sites would start at a drift so large that a log link overflows.
    needs_sites = series.likelihood.traits.link == "log" and np.isnan(series.drift.variances).any()
    if series.drift.start is not None and series.y.shape[0] <= _FEW_STEPS and not needs_sites:
        return Natural((xp.zeros_like(series.y),) * 2), noise
    values = to_host(series.y)[to_host(series.seen) > 0]
    if series.noise.hyperprior and values.size > 2:
        # Differencing removes a slow drift, and doubles the noise variance.
        squared_difference = max(float(np.mean(np.diff(values) ** 2)), _LEAST_SQUARED_DIFFERENCE)
        noise = min(2 / squared_difference, series.noise.high)
    loss_curvature = series.likelihood.terms(series.y, outputs[:, None]).curvature[:, 0]
    curvature = noise * series.seen * loss_curvature
    return Natural((curvature * outputs, curvature)), noise


@dataclass
class _Search:
    """An L-BFGS search for the noises, which remembers its best result.

    A point holds the logs of the learnt process variances, then that of a learnt noise precision,
    and then those of the likelihood's other learnt hyperparameters.
    """

    series: Series
    q: Path  # the best so far, from whose sites each evaluation starts
    noise: float
    report: Report
    best: NoiseFit | None = None
    curve: list[float] = field(default_factory=list)

    @property
    def _is_learnt(self) -> Array:
        """Which of the process variances are learnt."""
        return np.isnan(self.series.drift.variances)

    @property
    def _n_drifts(self) -> int:
        return int(self._is_learnt.sum())

    @property
    def _likelihood_coordinates(self) -> Coordinates | None:
        """The likelihood's hyperparameters, if the free energy can be minimised in them."""
        likelihood = self.series.likelihood
        return likelihood.learnt if likelihood.traits.includes_normalizer else None

    def start(self) -> tuple[Array, Array]:
        """Return the first point, and the bounds of its coordinates, of shape (coordinates, 2)."""
        values = list(self.q.drift.variances[self._is_learnt])
        ranges = [_DRIFT_VARIANCE_RANGE] * self._n_drifts
        if self.series.noise.hyperprior:
            low, high = _NOISE_PRECISION_RANGE
            values.append(self.noise)
            ranges.append((low, min(high, self.series.noise.high)))
        if coordinates := self._likelihood_coordinates:
            values += list(np.exp(coordinates.point))
            ranges += list(np.exp(np.transpose(coordinates.bounds())))
        bounds = np.log(np.reshape(ranges, (-1, 2)))
        return np.clip(np.log(values), *bounds.T), bounds

    def _observations(self, point: Array) -> tuple[Observations, float, float]:
        """Return the observations, the noise precision, and the free energy's terms without q."""
        series = self.series
        remaining = np.exp(point[self._n_drifts :]).tolist()
        noise = remaining.pop(0) if series.noise.hyperprior else series.noise.value
        likelihood = series.likelihood
        constant = series.noise.loss(noise, 0.0)
        if coordinates := self._likelihood_coordinates:
            values = coordinates.values_at(point[-len(remaining) :])
            likelihood = likelihood.with_values(values)
            constant += coordinates.hyperprior_loss(values)
        return Observations(series.y, noise * series.seen, likelihood), noise, constant

    def evaluate(self, point: Array) -> NoiseFit:
        """Fit the sites at this point, and keep the result if it is the best so far."""
        variances = self.series.drift.variances.copy()
        variances[self._is_learnt] = np.exp(point[: self._n_drifts])
        observations, noise, constant = self._observations(point)
        tolerance = self.series.tolerance / _SITE_TOLERANCE_RATIO
        evaluation = refit_sites(self.q, variances, observations, tolerance)
        value = evaluation.free_energy + constant
        converged = evaluation.change <= _SITE_TOLERANCE_RATIO * tolerance
        fit = NoiseFit(evaluation, observations.likelihood, noise, value, self.curve, converged)
        if self.best is None or value < self.best.free_energy:
            self.best = fit
            self.q = evaluation.q
            self.noise = noise
        return fit

    def gradient(self, point: Array, q: Path) -> Array:
        """Return the gradient of the free energy at this point, whose optimal posterior is q.

        By the envelope theorem q can be treated as fixed. The process variances have a formula,
        and the other coordinates take central differences.
        """
        xp = namespace(q.X)
        losses, constants = [], []
        for shift in _DIFFERENCE_STEP * np.eye(point.size)[self._n_drifts :]:
            for observations, _, constant in map(
                self._observations, (point + shift, point - shift)
            ):
                losses.append(xp.sum(observations.terms(*q.outputs).loss))
                constants.append(constant)
        in_variances, *losses = read_back((q.variance_gradient(), *losses))
        in_others = np.add(losses, constants).reshape(-1, 2) @ [1, -1] / (2 * _DIFFERENCE_STEP)
        return np.concatenate([(in_variances * q.drift.variances)[self._is_learnt], in_others])

    def standard_errors(self, point: Array, q: Path) -> Array:
        """Return rough standard errors of the coordinates, of at most 1.

        L-BFGS needs fewer updates in these units. A log variance has an information of half its
        number of observations. For a random walk that is half of its effective steps.
        """
        effective, n_seen = read_back((q.effective_steps(), namespace(q.X).sum(self.series.seen)))
        information = np.full(point.size, (n_seen - effective.sum()) / 2)
        information[: self._n_drifts] = effective[self._is_learnt] / 4
        return np.fmax(information, 1.0) ** -0.5

    def run(self) -> NoiseFit:
        """Minimise the free energy, and return the best fit that was evaluated."""
        start, bounds = self.start()
        self.best = None
        n_earlier_updates = len(self.curve)
        first = self.evaluate(start)
        if not start.size:
            self.curve.append(first.free_energy)
            return first
        first_gradient = self.gradient(start, first.evaluation.q)
        errors = self.standard_errors(start, first.evaluation.q)
        # Dividing the objective by this gives the first step a length of at most 1, in the logs.
        unit = max(math.hypot(*(errors**2 * first_gradient)), 1.0)
        # The free energy falls by this much over the last `tolerance` standard errors.
        least_decrease = self.series.tolerance**2 / 2

        def objective(shift: Array) -> tuple[float, Array]:
            """Evaluate the point that is `shift` standard errors from the start."""
            if not shift.any():
                return 0.0, errors * first_gradient / unit
            point = start + errors * shift
            with suppress(InvalidCandidate):
                fit = self.evaluate(point)
                gradient = self.gradient(point, fit.evaluation.q)
                return (fit.free_energy - first.free_energy) / unit, errors * gradient / unit
            return 1.0, 0 * point  # A value above the start's makes the line search step back.

        def after_update(_: Array) -> None:
            """Report progress, and stop once two updates together have gained too little."""
            assert self.best is not None
            self.curve.append(self.best.free_energy)
            recent = [math.inf] * 3 + self.curve[n_earlier_updates:]
            decrease = recent[-3] - recent[-1]
            self.report(Progress(recent[-1], math.sqrt(2 * decrease), decrease <= least_decrease))
            if decrease <= least_decrease:
                raise StopIteration

        result = minimize(
            objective,
            np.zeros(start.size),
            jac=True,
            method="L-BFGS-B",
            bounds=(bounds - start[:, None]) / errors[:, None],
            callback=after_update,
            options={
                "maxiter": self.series.max_updates - n_earlier_updates,
                "ftol": 0.0,
                "gtol": least_decrease / unit,
                "maxls": _MAX_LINE_SEARCH_STEPS,
            },
        )
        best: Any = self.best
        reached_limit = result.status == 1
        return best._replace(converged=best.converged and not reached_limit)


def refit_sites(
    q: Path, variances: Array, observations: Observations, tolerance: float
) -> Evaluation:
    """Return the posterior under other process `variances`, starting from q's sites."""
    moved = replace(q, drift=q.drift._replace(variances=variances))
    try:
        return fit_sites(moved, observations, tolerance)
    except InvalidCandidate:
        # With more drift, a site of negative precision can make q improper.
        moved = moved.with_natural(_without_negative_precisions(q))
        return fit_sites(moved, observations, tolerance)


def _without_negative_precisions(q: Path) -> Natural:
    """Return q's sites with negative precisions set to 0, and the same slopes at q's mean."""
    information, curvature = q.sites.parts
    positive = namespace(q.X).maximum(curvature, 0.0)
    return Natural((information + (positive - curvature) * q.outputs[0][:, 0], positive))


def with_limits(series: Series, fit: NoiseFit, limits: Array) -> NoiseFit:
    """Lower to their `limits` the learnt process variances of which the rows say nothing.

    The search leaves those at their start. For a rare dummy column that is far too large, and under
    a log link it would inflate the forecasts' means.
    """
    q = fit.evaluation.q
    is_unknown = np.isnan(series.drift.variances) & (q.drift.variances > limits)
    is_unknown &= np.abs(read_back(q.effective_steps())) < _LEAST_EFFECTIVE_STEPS
    if not is_unknown.any():
        return fit
    variances = np.where(is_unknown, limits, q.drift.variances)
    observations = Observations(series.y, fit.noise * series.seen, fit.likelihood)
    return fit._replace(evaluation=refit_sites(q, variances, observations, series.tolerance))


def learn_noises(series: Series, report: Report) -> NoiseFit:
    """Return the posterior at the noises that minimise the free energy.

    A loss without a normaliser, such as the pinball loss, cannot learn its scale from the free
    energy. Its own formula for the scale then alternates with the search.
    """
    starts = (like(outputs, series.y) for outputs in _initial_outputs(series))
    fits = (_learnt_from(series, *_initial_sites(series, outputs), report) for outputs in starts)
    return min(fits, key=lambda fit: fit.free_energy)


def _learnt_from(series: Series, sites: Natural, noise: float, report: Report) -> NoiseFit:
    """Do what `learn_noises` does, from these sites and this noise precision."""
    xp = namespace(series.X)
    variances = series.drift.variances
    site_precision = float(xp.sum(sites.parts[1])) / max(float(xp.sum(series.seen)), 1.0)
    initial = _INITIAL_DRIFT_SHARE / (variances.size * max(site_precision, _LEAST_SITE_PRECISION))
    drift = series.drift._replace(variances=np.where(np.isnan(variances), initial, variances))
    search = _Search(series, Path(drift, series.X, sites), noise, report)
    for _ in range(_MAX_OUTER_ITERATIONS):
        fit = search.run()
        likelihood = search.series.likelihood
        if likelihood.learnt is None or likelihood.traits.includes_normalizer:
            return fit
        likelihood, change = likelihood.updated(series.row_fits(fit.evaluation.q))
        if not change or len(search.curve) >= series.max_updates:
            return fit._replace(converged=fit.converged and not change)
        search.series = replace(series, likelihood=likelihood)
    return fit._replace(converged=False)
