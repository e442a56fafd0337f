"""Fit drifting weights: settle the sites, and learn the noises by their free energy."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from sklearn_blr.backend import Array, clip, namespace, read_back, to_host
from sklearn_blr.data import Rows
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.kalman.paths import Observed, Path, Settled, settle
from sklearn_blr.latent.kalman.smoother import Drift
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.learning import Coordinates
from sklearn_blr.likelihoods.robust import robust_spread
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.loop import Progress, Report
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.rule import Natural

_VARIANCES, _PRECISIONS = (1e-24, 1e4), (1e-30, 1e16)  # the ranges, in scaled units
_FIRST_DRIFT = 0.03  # of the variance that one row leaves in its output
_DIFFERENCE, _MAX_ROUNDS, _WILD, _FEW_STEPS = 1e-4, 12, 10.0, 8


@dataclass(frozen=True)
class Series:
    """In scaled units. y is any valid value where it is not `seen`; a variance is NaN if learnt."""

    X: Array
    y: Array
    seen: Array  # ones and zeros
    link: str
    drift: Drift
    loss: ObservationModel
    noise: Precision  # that multiplies the loss
    tolerance: float
    max_updates: int

    def row_fits(self, q: Path) -> RowFits:
        """Return the mean and variance under q of the output at each observed step."""
        rows = Rows(namespace(self.X).concat(q.outputs, axis=1), self.y, self.seen)
        return RowFits(rows.take(np.flatnonzero(to_host(self.seen))), 1.0)


class Tracked(NamedTuple):
    settled: Settled
    loss: ObservationModel
    noise: float
    free_energy: float
    curve: list[float]
    converged: bool


def _first_sites(series: Series) -> tuple[Natural, float]:
    """As if each output were measured, wild ones nearer the rest. And the noise's precision."""
    xp, values = namespace(series.y), to_host(series.y)[to_host(series.seen) > 0]
    if series.drift.start is not None and series.y.shape[0] <= _FEW_STEPS:
        # The past is a better guide than so few rows, which may all be wild.
        return Natural((xp.zeros_like(series.y),) * 2), series.noise.value
    values, noise = values if values.size else np.ones(1), series.noise.value
    if series.link == "log":
        outputs = xp.log(xp.maximum(series.y, 0.1 * float(np.median(np.abs(values))) or 0.1))
    else:
        middle = float(np.median(values))
        reach = _WILD * robust_spread(values, np.ones_like(values))
        outputs = clip(series.y, middle - reach, middle + reach)
    if series.noise.hyperprior and values.size > 2:
        noise = min(2 / max(float(np.mean(np.diff(values) ** 2)), 1e-6), series.noise.high)
    typical = series.loss.terms(series.y, outputs[:, None]).curvature[:, 0]
    curvature = noise * series.seen * typical
    return Natural((curvature * outputs, curvature)), noise


@dataclass
class _Search:
    """Over the logs of the learnt variances, of the noise's precision, and of a density's own."""

    series: Series
    q: Path
    noise: float
    report: Report
    best: Tracked | None = None
    curve: list[float] = field(default_factory=list)

    @property
    def _learnt(self) -> Array:
        return np.isnan(self.series.drift.variances)

    @property
    def _density(self) -> Coordinates | None:
        loss = self.series.loss
        return loss.learnt if loss.traits.includes_normalizer else None

    def start(self) -> tuple[Array, Array]:
        """The logs, and their bounds."""
        values, ranges = list(self.q.drift.variances[self._learnt]), [_VARIANCES] * self._n_drifts
        if self.series.noise.hyperprior:
            low, high = _PRECISIONS
            values.append(self.noise)
            ranges.append((low, min(high, self.series.noise.high)))
        if loss := self._density:
            values += list(np.exp(loss.point))
            ranges += list(np.exp(np.transpose(loss.bounds())))
        bounds = np.log(np.reshape(ranges, (-1, 2)))
        return np.clip(np.log(values), *bounds.T), bounds

    @property
    def _n_drifts(self) -> int:
        return int(self._learnt.sum())

    def _observed(self, logs: Array) -> tuple[Observed, float, float]:
        """With the noise's precision, and the part of the free energy that q does not change."""
        series, own = self.series, np.exp(logs[self._n_drifts :]).tolist()
        noise = own.pop(0) if series.noise.hyperprior else series.noise.value
        loss, constant = series.loss, series.noise.loss(noise, 0.0)
        if density := self._density:
            values = density.values_at(logs[-len(own) :])
            loss = loss.with_values(values)
            constant += density.hyperprior_loss(values)
        return Observed(series.y, noise * series.seen, loss), noise, constant

    def evaluate(self, logs: Array) -> Tracked:
        """It starts from the sites of the best so far."""
        variances = self.series.drift.variances.copy()
        variances[self._learnt] = np.exp(logs[: self._n_drifts])
        (observed, noise, constant), tolerance = self._observed(logs), self.series.tolerance / 10
        q = replace(self.q, drift=self.q.drift._replace(variances=variances))
        try:
            settled = settle(q, observed, tolerance)
        except InvalidCandidate:  # A site that pushes outwards may overwhelm a wider drift.
            settled = settle(q.with_natural(_without_negatives(self.q)), observed, tolerance)
        value, converged = settled.free_energy + constant, settled.change <= 10 * tolerance
        tracked = Tracked(settled, observed.loss, noise, value, self.curve, converged)
        if self.best is None or value < self.best.free_energy:
            self.best, self.q, self.noise = tracked, settled.q, noise
        return tracked

    def gradient(self, logs: Array, q: Path) -> Array:
        """At the best q, its own change costs nothing."""
        xp, costs, constants = namespace(q.X), [], []
        for shift in _DIFFERENCE * np.eye(logs.size)[self._n_drifts :]:
            for observed, _, constant in map(self._observed, (logs + shift, logs - shift)):
                costs.append(xp.sum(observed.terms(*q.outputs).loss))
                constants.append(constant)
        drifts, *costs = read_back((q.variance_gradient(), *costs))
        own = np.add(costs, constants).reshape(-1, 2) @ [1, -1] / (2 * _DIFFERENCE)
        return np.concatenate([(drifts * q.drift.variances)[self._learnt], own])

    def run(self) -> Tracked:
        logs, bounds = self.start()
        self.best, first = None, len(self.curve)
        tracked = self.evaluate(logs)
        if not logs.size:
            self.curve.append(tracked.free_energy)
            return tracked
        gradient = self.gradient(logs, tracked.settled.q)
        unit, enough = max(math.hypot(*gradient), 1.0), self.series.tolerance**2 / 2

        def scaled(point: Array) -> tuple[float, Array]:
            """So that the first step has a length of one."""
            if np.array_equal(point, logs):
                return 0.0, gradient / unit
            with suppress(InvalidCandidate):
                found = self.evaluate(point)
                slope = self.gradient(point, found.settled.q)
                return (found.free_energy - tracked.free_energy) / unit, slope / unit
            return 1.0, 0 * point

        def watch(_: Array) -> None:
            assert self.best is not None
            self.curve.append(self.best.free_energy)
            recent = [math.inf] * 3 + self.curve[first:]
            fall = recent[-3] - recent[-1]
            self.report(Progress(recent[-1], math.sqrt(2 * fall), fall <= enough))
            if fall <= enough:
                raise StopIteration

        allowed = self.series.max_updates - first
        options = {"maxiter": allowed, "ftol": 0.0, "gtol": enough / unit, "maxls": 10}
        result = minimize(
            scaled,
            logs,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            callback=watch,
            options=options,
        )
        best: Any = self.best
        return best._replace(converged=best.converged and result.status != 1)


def _without_negatives(q: Path) -> Natural:
    xp, (pull, curvature) = namespace(q.X), q.sites.parts
    positive = xp.maximum(curvature, 0.0)
    return Natural((pull + (positive - curvature) * q.outputs[0][:, 0], positive))


def track(series: Series, report: Report) -> Tracked:
    """A loss that is no density has a formula for its scale, which alternates with the search."""
    sites, noise = _first_sites(series)
    xp, variances = namespace(series.X), series.drift.variances
    typical = float(xp.sum(sites.parts[1])) / max(float(xp.sum(series.seen)), 1.0)
    first = _FIRST_DRIFT / (variances.size * max(typical, 1e-4))
    drift = series.drift._replace(variances=np.where(np.isnan(variances), first, variances))
    search = _Search(series, Path(drift, series.X, sites), noise, report)
    for _ in range(_MAX_ROUNDS):
        tracked, loss = search.run(), search.series.loss
        if loss.learnt is None or loss.traits.includes_normalizer:
            return tracked
        loss, change = loss.updated(series.row_fits(tracked.settled.q))
        if not change or len(search.curve) >= series.max_updates:
            return tracked._replace(converged=tracked.converged and not change)
        search.series = replace(series, loss=loss)
    return tracked._replace(converged=False)
