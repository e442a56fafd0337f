"""The rule on a Gaussian over the whole path of drifting weights (Khan and Lin, 2017).

Its natural parameters are the drift's, which are fixed, plus one site for each time step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from sklearn_blr.backend import Array, like, namespace, read_back
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.kalman.smoother import Drift, Smoothed, smooth
from sklearn_blr.likelihoods.base import ObservationModel, RowTerms
from sklearn_blr.loop import Progress, run, silent, step
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.backtracking import backtrack, halved_rates

_MAX_STEPS, _LEAST_RATE, _RECOVERY = 300, 1e-4, 1.5


@dataclass(frozen=True)
class Path:
    """The `sites` are each step's pull and curvature in its output. It is smoothed when asked."""

    drift: Drift
    X: Array
    sites: Natural

    def natural(self) -> Natural:
        return self.sites

    def with_natural(self, value: Natural) -> Self:
        return replace(self, sites=value)

    @cached_property
    def smoothed(self) -> Smoothed:
        return smooth(self.drift, self.X, *self.sites.parts)

    @cached_property
    def outputs(self) -> tuple[Array, Array]:
        """The mean and the variance of each step's output, as columns."""
        rows, marginals = self.X[:, None, :], self.smoothed.marginals
        return (rows @ marginals.mean)[:, 0, :], (rows @ marginals.covariance @ rows.mT)[:, 0, :]

    @cached_property
    def _surprise(self) -> Array:
        """The mean of a step's noise, over that noise's covariance."""
        mean, _, pull, precision = self.smoothed.marginals
        return (pull - precision @ mean)[..., 0]

    def drift_energy(self) -> Array:
        """Minus the log density of the mean path under the drift, without its normaliser."""
        xp, first = namespace(self.X), self._surprise[0, :]
        energy = (xp.sum(self._surprise**2, axis=0) - first**2) @ like(self.drift.variances, first)
        if self.drift.start is not None:
            energy = energy + first @ like(self.drift.start[1], first) @ first
        return energy / 2

    def divergence(self) -> Array:
        """From the drift's distribution. Each term is small, however sharp the sites are."""
        explained = self.sites.parts[1] @ self.outputs[1][:, 0]
        return self.drift_energy() + (self.smoothed.log_determinant - explained) / 2

    def variance_gradient(self) -> Array:
        """Of the free energy in the drift's variances, if the sites have settled."""
        xp, (_, covariance, _, precision) = namespace(self.X), self.smoothed.marginals
        returned = xp.sum((precision @ covariance) * precision.mT, axis=2)
        terms = xp.linalg.diagonal(precision) - returned - self._surprise**2
        return (xp.sum(terms, axis=0) - terms[0, :]) / 2


@dataclass(frozen=True)
class Observed:
    """`weight` is 0 where y is missing, and else the precision that multiplies the loss."""

    y: Array
    weight: Array
    loss: ObservationModel

    def terms(self, mean: Array, variance: Array) -> RowTerms:
        """Weighted, with one number for each step. A gap's output may be too wide to integrate."""
        xp = namespace(mean)
        mean, variance = (xp.where(self.weight[:, None] > 0, v, 0.0) for v in (mean, variance))
        loss, gradient, curvature, _ = self.loss.expected_terms(self.y, mean, variance)
        return RowTerms(*(self.weight * v for v in (loss, gradient[:, 0], curvature[:, 0])))


class Settled(NamedTuple):
    q: Path
    target: Natural
    free_energy: float
    change: float  # in the outputs' standard deviations, had the last step been whole
    rate: float = 1.0


def _evaluated(q: Path, observed: Observed, before: Path | None = None) -> Settled:
    xp, (mean, variance) = namespace(q.X), q.outputs
    terms, change = observed.terms(mean, variance), xp.zeros_like(variance)
    if before is not None:
        known = xp.where(variance > 0, variance, math.inf)
        change = xp.abs(mean - before.outputs[0]) / xp.sqrt(known)
        change += xp.abs(variance - before.outputs[1]) / known
    found = (xp.sum(terms.loss) + q.divergence(), xp.max(change), xp.min(variance))
    free_energy, change, least = map(float, read_back(found))
    if not math.isfinite(free_energy) or least < 0:
        raise InvalidCandidate("The sites give no distribution.")
    target = Natural((terms.curvature * mean[:, 0] - terms.gradient, terms.curvature))
    return Settled(q, target, free_energy, change)


def settle(q: Path, observed: Observed, tolerance: float) -> Settled:
    """Step until the outputs stop moving, more gently after a step that does harm."""
    if observed.loss.traits.conjugate:  # Its sites do not depend on q: one step is exact.
        sites = Natural((observed.weight * observed.y, observed.weight))
        return _evaluated(step(q, sites, 1.0), observed)

    def update(state: Settled) -> Settled | None:
        slack = observed.loss.slack + 1e-12 * abs(state.free_energy)

        def attempt(rate: float) -> Settled | None:
            new = _evaluated(step(state.q, state.target, rate), observed, state.q)
            # With large counts the rounding of the free energy exceeds a last step's gain.
            is_last = new.change <= rate * tolerance
            if not is_last and new.free_energy > state.free_energy + slack:
                return None
            has_helped = new.free_energy <= state.free_energy
            following = min(rate * _RECOVERY, 1.0) if has_helped else rate / 2
            return new._replace(change=new.change / rate, rate=following)

        accepted = backtrack(halved_rates(state.rate, _LEAST_RATE), attempt)
        return None if accepted is None else accepted[0]

    return run(
        _evaluated(q, observed)._replace(change=math.inf),
        update,
        lambda state: Progress(state.free_energy, state.change, state.change <= tolerance),
        _MAX_STEPS,
        silent,
    )[0]
