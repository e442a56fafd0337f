"""A Gaussian posterior over the whole path of drifting weights, for fixed noise variances.

The method is conjugate-computation variational inference (Khan and Lin, 2017). The natural
parameters of q are those of the state equation, which are fixed, plus one site for each time step.
The Bayesian learning rule updates the sites, and the Kalman smoother turns them into marginals.

There are T time steps and d weights.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from sklearn_blr.backend import Array, like, namespace, read_back
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.kalman.smoother import Drift, Smoothed, smooth
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.loop import Progress, run, silent, step
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.backtracking import backtrack, halved_rates

# Steps of the rule for one setting of the noises. The limit only ends runs that do not converge.
_MAX_STEPS = 300
# Backtracking gives up below this learning rate, at which a step would change next to nothing.
_LEAST_RATE = 1e-4
# A step that lowers the free energy multiplies the rate by this. The factor is below 2, so that a
# rate which had to be halved is not tried again at once.
_RATE_GROWTH = 1.5
# The relative rounding error of the free energy, which is a sum over many steps.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Path:
    """The approximate posterior q over the weights at every step. The smoother runs on demand."""

    drift: Drift
    X: Array  # (T, d)
    # Each step's site in its output: the precision times the mean, and the precision. Each is (T,).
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
        """The mean and the variance of each step's output, each of shape (T, 1)."""
        return self.smoothed.marginals.outputs(self.X)

    @cached_property
    def scaled_disturbances(self) -> Array:
        """The mean of the noise that enters each step, divided by its variance, (T, d)."""
        return self.smoothed.marginals.disturbances()

    def drift_energy(self) -> Array:
        """Return minus the log prior density of the mean path, without its normaliser."""
        xp = namespace(self.X)
        first = self.scaled_disturbances[0, :]
        later_squares = xp.sum(self.scaled_disturbances**2, axis=0) - first**2
        energy = later_squares @ like(self.drift.variances, first)
        if self.drift.start is not None:
            energy = energy + first @ like(self.drift.start[1], first) @ first
        return energy / 2

    def divergence(self) -> Array:
        """Return the KL divergence of q from the prior over paths.

        In this form no large terms cancel, however precise the sites are.
        """
        effective_parameters = self.sites.parts[1] @ self.outputs[1][:, 0]
        return self.drift_energy() + (self.smoothed.log_determinant - effective_parameters) / 2

    @cached_property
    def _disturbance_variances(self) -> Array:
        return self.smoothed.marginals.disturbance_variances()

    def variance_gradient(self) -> Array:
        """Return the free energy's gradient in the d process variances, for converged sites."""
        terms = self._disturbance_variances - self.scaled_disturbances**2
        return (namespace(terms).sum(terms, axis=0) - terms[0, :]) / 2

    def variance_sensitivity(self) -> Array:
        """Return the derivative of the smoother's log determinant in each process variance."""
        terms = self._disturbance_variances
        return namespace(terms).sum(terms, axis=0) - terms[0, :]

    def moderate_variances(self) -> Array:
        """Return d process variances that each add about 1 at most to an output's variance."""
        xp = namespace(self.X)
        largest_squares = read_back(xp.maximum(xp.max(self.X**2, axis=0), 1.0))
        return 1 / self.drift.summed_squares(largest_squares, self.X.shape[0])

    def effective_steps(self) -> Array:
        """Return each weight's effective number of parameters, beyond its first value."""
        sensitivity = self.variance_sensitivity()
        return sensitivity * like(self.drift.variances, sensitivity)


@dataclass(frozen=True)
class Observations:
    """The targets of a series, with their likelihood."""

    y: Array  # (T,)
    weight: Array  # (T,): the precision that multiplies the loss, or 0 where y is missing
    likelihood: ObservationModel

    def terms(self, mean: Array, variance: Array) -> RowTerms:
        """Return each step's weighted expected loss, gradient and curvature, each of shape (T,)."""
        xp = namespace(mean)
        # Where y is missing, the output's variance may be so large that the loss would overflow.
        mean, variance = (xp.where(self.weight[:, None] > 0, v, 0.0) for v in (mean, variance))
        loss, gradient, curvature, _ = self.likelihood.expected_terms(self.y, mean, variance)
        return RowTerms(*(self.weight * v for v in (loss, gradient[:, 0], curvature[:, 0])))


class Evaluation(NamedTuple):
    """A posterior with its free energy, and what the next step needs."""

    q: Path
    target: Natural  # the sites that a step at rate 1 would give
    free_energy: float
    # How far the last step would have moved the outputs at rate 1, in their standard deviations.
    change: float
    rate: float = 1.0  # the learning rate to try next


def _evaluate(q: Path, observations: Observations, previous: Path | None = None) -> Evaluation:
    """Evaluate q, and measure its change from `previous`. Raise if q is not a distribution."""
    xp = namespace(q.X)
    mean, variance = q.outputs
    terms = observations.terms(mean, variance)
    change = xp.zeros_like(variance)
    if previous is not None:
        divisor = xp.where(variance > 0, variance, math.inf)
        change = xp.abs(mean - previous.outputs[0]) / xp.sqrt(divisor)
        change += xp.abs(variance - previous.outputs[1]) / divisor
    scalars = (xp.sum(terms.loss) + q.divergence(), xp.max(change), xp.min(variance))
    free_energy, change, least_variance = map(float, read_back(scalars))
    if not math.isfinite(free_energy) or least_variance < 0:
        raise InvalidCandidate("The sites do not define a proper distribution.")
    target = Natural((terms.curvature * mean[:, 0] - terms.gradient, terms.curvature))
    return Evaluation(q, target, free_energy, change)


def fit_sites(q: Path, observations: Observations, tolerance: float) -> Evaluation:
    """Update the sites until the outputs move by less than `tolerance` standard deviations.

    A step that raises the free energy is tried again at half the rate. The sites of a Gaussian
    likelihood do not depend on q, so they are set directly.
    """
    if observations.likelihood.traits.conjugate:
        sites = Natural((observations.weight * observations.y, observations.weight))
        return _evaluate(q.with_natural(sites), observations)

    def update(state: Evaluation) -> Evaluation | None:
        slack = observations.likelihood.slack + _ROUNDING * abs(state.free_energy)

        def attempt(rate: float) -> Evaluation | None:
            new = _evaluate(step(state.q, state.target, rate), observations, state.q)
            # A step within the tolerance is always accepted. With large counts, the rounding
            # error of the free energy exceeds what such a step gains.
            is_last = new.change <= rate * tolerance
            if not is_last and new.free_energy > state.free_energy + slack:
                return None
            has_improved = new.free_energy <= state.free_energy
            next_rate = min(rate * _RATE_GROWTH, 1.0) if has_improved else rate / 2
            return new._replace(change=new.change / rate, rate=next_rate)

        accepted = backtrack(halved_rates(state.rate, _LEAST_RATE), attempt)
        return None if accepted is None else accepted[0]

    return run(
        _evaluate(q, observations)._replace(change=math.inf),
        update,
        lambda state: Progress(state.free_energy, state.change, state.change <= tolerance),
        _MAX_STEPS,
        silent,
    )[0]
