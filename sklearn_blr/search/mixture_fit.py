"""Run the Bayesian learning rule on a mixture q, to minimise ``E[f] / temperature - entropy``.

The mixture is truncated at the bounds. `sites` defines the log ratio, which is used throughout.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families.mixture import GaussianMixture
from sklearn_blr.loop import Progress, Report, run
from sklearn_blr.rule import Natural
from sklearn_blr.search.function import Function
from sklearn_blr.search.sites import (
    Sample,
    estimate_target,
    min_points,
    point_weights,
    whitened_points,
)
from sklearn_blr.solvers.trust_region import trusted_step

# The most components to fit together. A step's work grows with the square of their number.
MAX_COMPONENTS = 256
# The default limit on the misfit, in nats. It corresponds to a KL divergence of about 0.001.
DEFAULT_TOLERANCE = 0.05
# A light component hardly shows in the overall misfit. Its own may be this many times the limit.
_COMPONENT_SLACK = 5
# A rate of 1 is exact on a Gaussian density. Half of that damps the noise of estimated sites.
_DEFAULT_RATE = 0.5
# The fewest points for a component in a step, so that sites in few dimensions are not too noisy.
MIN_COMPONENT_POINTS = 32
# A component with less of its mass than this within the bounds gets importance samples, because too
# few of its usual points would count.
_MIN_MASS_INSIDE = 0.6
# A standard deviation may reach this many times `Domain.max_std`. Such a component is practically
# uniform between two bounds.
_MAX_STD_FACTOR = 3
# Larger losses than this count as infinite, so that their squares cannot overflow.
_MAX_LOSS = 1e100

# The test for stalling compares the mean free energies of two successive windows of this many
# steps. A longer window has less noise, but stops later.
_WINDOW = 8
# The longer window, in steps, that is used when the free energy is noisy.
_NOISY_WINDOW = 20
# The standard error of a window, in nats, above which the free energy is noisy. It is also the most
# that noise adds to the threshold, so that noise cannot hide real progress.
_HIGH_NOISE = 0.003
# The fit has stalled if a window gains less than this many nats at a rate of 1. That is about the
# KL divergence which the default tolerance accepts.
_MIN_DECREASE = 1e-3


@dataclass(frozen=True)
class SampledEvaluation:
    """A mixture q, with what the function's values at its `points` ``(K, n, d)`` say about it.

    The other arrays have shape ``(K, n)``. `is_valid` marks the points that lie within the bounds
    and have a finite value. `weights` are the quadrature weights. For each component, they sum to
    its probability of lying within the bounds.
    """

    q: GaussianMixture
    points: Array
    log_ratios: Array
    is_valid: Array
    weights: Array
    target: Natural

    @cached_property
    def masses(self) -> Array:
        """Each component's weight times its probability of lying within the bounds."""
        return self.q.mixing.weights * self.weights.sum(axis=1)

    def _mean_over_valid(self, values: Array) -> Array:
        """Average over each component's valid points, or over all if it has no valid one."""
        is_used = self.is_valid | ~self.is_valid.any(axis=1, keepdims=True)
        return np.average(values, axis=1, weights=self.weights * is_used)

    @cached_property
    def mean_log_ratios(self) -> Array:
        """The mean log ratio under each component, of shape ``(K,)``."""
        return self._mean_over_valid(self.log_ratios)

    @cached_property
    def free_energy(self) -> float:
        """The free energy of q, truncated at the bounds and normalised there."""
        total = self.masses.sum()
        expectation = self.q.mixing.weights @ np.vecdot(self.log_ratios, self.weights)
        return float(expectation / total - math.log(total))

    @cached_property
    def component_misfits(self) -> Array:
        """The root mean square of the centred log ratio under each component, in nats."""
        mean = np.average(self.mean_log_ratios, weights=self.masses)
        return np.sqrt(self._mean_over_valid((self.log_ratios - mean) ** 2))

    @property
    def misfit(self) -> float:
        """The standard deviation of the log ratio. If it is small, KL(q, p) is half its square."""
        return math.sqrt(np.average(self.component_misfits**2, weights=self.masses))


def mixture_rate(learning_rate: float | None) -> float:
    """Return the rate to use. It is at most 1, as a longer step would pass the noisy target."""
    return min(learning_rate or _DEFAULT_RATE, 1.0)


class MixtureRun(NamedTuple):
    """The last evaluation of a fit, and whether the fit converged.

    `mean_log_ratios`, ``(K,)``, is each component's mean of ``f / temperature + log q`` within the
    bounds, averaged over the last steps.
    """

    evaluation: SampledEvaluation
    mean_log_ratios: Array
    converged: bool


# A function that takes the evaluation before a step and the mixture after it, and returns the
# mixture to continue with.
Adjustment: TypeAlias = Callable[[SampledEvaluation, GaussianMixture], GaussianMixture]


def _unchanged(before: SampledEvaluation, after: GaussianMixture) -> GaussianMixture:
    return after


@dataclass
class MixtureFit:
    """The options and the progress of the rule on a mixture, for one function."""

    function: Function
    # The loss is ``(f - offset) / temperature``. An offset near the lowest value preserves digits.
    offset: float
    temperature: float
    rate: float
    # The limit on `SampledEvaluation.misfit`.
    tolerance: float
    learn_weights: bool
    # The fewest points in a step, over all components.
    min_total_points: int
    rng: np.random.Generator
    report: Report
    n_steps: int = 0
    # The free energy after each step since the number of components last grew.
    _energies: list[float] = field(default_factory=list)

    def n_points(self, n_components: int) -> int:
        """Return the number of points for each component in a step, a power of two."""
        for_site = min_points(self.function.domain.size, gradients=self.function.has_gradient)
        for_total = 1 << (self.min_total_points // n_components - 1).bit_length()
        return max(for_site, MIN_COMPONENT_POINTS, for_total)

    def affordable_steps(self, n_components: int) -> int:
        """Return the number of steps that the remaining evaluations allow."""
        return self.function.remaining // (n_components * self.n_points(n_components))

    def _sample(self, q: GaussianMixture) -> Sample:
        """Choose the points at which to evaluate the function, all within the bounds."""
        domain = self.function.domain
        z = whitened_points(domain.size, self.n_points(q.n_components), self.rng)
        points = q.components.points(z)
        weights = domain.contains(points) * point_weights(z)
        is_truncated = weights.sum(axis=1) < _MIN_MASS_INSIDE
        for k in np.flatnonzero(is_truncated).tolist():
            points[k], importance = q.components.truncated_points(k, domain.low, domain.high, z)
            weights[k] = importance * point_weights(z)
        return Sample(z, domain.clip(points), weights, is_truncated)

    def evaluate(self, q: GaussianMixture) -> SampledEvaluation:
        """Evaluate the function at fresh points of every component, and estimate the target."""
        function = self.function
        sample = self._sample(q)
        values, gradients = function.evaluate(sample.points, gradients=function.has_gradient)
        losses = np.clip((values - self.offset) / self.temperature, -_MAX_LOSS, None)
        losses[losses > _MAX_LOSS] = math.inf
        losses = np.where(sample.weights > 0, losses, np.inf)
        gradients = None if gradients is None else gradients / self.temperature
        target, log_ratios = estimate_target(q, sample, losses, gradients)
        is_valid = np.isfinite(losses)
        return SampledEvaluation(q, sample.points, log_ratios, is_valid, sample.weights, target)

    def _step(self, evaluation: SampledEvaluation, rate: float) -> GaussianMixture:
        """Take a step of the rule, and then limit the means and widths to suit the bounds."""
        domain = self.function.domain
        moved = trusted_step(evaluation.q, evaluation.target, rate)
        self.n_steps += 1
        components = moved.components.with_stds_at_most(_MAX_STD_FACTOR * domain.max_std)
        components = components.with_means(domain.clip(components.means))
        mixing = moved.mixing if self.learn_weights else evaluation.q.mixing
        return GaussianMixture(components, mixing)

    def _meets_tolerance(self, evaluation: SampledEvaluation) -> bool:
        return evaluation.misfit <= self.tolerance and bool(
            evaluation.component_misfits.max() <= _COMPONENT_SLACK * self.tolerance
        )

    def _has_stalled(self) -> bool:
        """Return whether the free energy has stopped falling, given its noise."""
        if len(self._energies) < 2 * _WINDOW:
            return False
        noise = np.diff(self._energies[-_WINDOW:]).std() / math.sqrt(_WINDOW)
        window = _NOISY_WINDOW if noise > _HIGH_NOISE else _WINDOW
        if len(self._energies) < 2 * window:
            return False
        earlier, later = np.reshape(self._energies[-2 * window :], (2, window))
        threshold = _MIN_DECREASE * self.rate + min(noise, _HIGH_NOISE)
        return bool(earlier.mean() - later.mean() < threshold)

    def solve(
        self,
        q: GaussianMixture,
        max_steps: int,
        n_averaged: int,
        *,
        constrain: Adjustment = _unchanged,
        resize: Adjustment = _unchanged,
    ) -> MixtureRun:
        """Take steps until q meets the tolerance or stops improving.

        Up to `n_averaged` further steps follow at falling rates, to average out the sampling noise.
        `constrain` is applied after every step. `resize` may change the number of components, so it
        is not applied during the averaging.
        """
        self._energies.clear()

        def update(current: SampledEvaluation) -> SampledEvaluation | None:
            count = current.q.n_components
            if self.affordable_steps(count) <= n_averaged:
                return None
            moved = resize(current, constrain(current, self._step(current, self.rate)))
            if moved.n_components > count:
                self._energies.clear()
            return self.evaluate(moved)

        def measure(current: SampledEvaluation) -> Progress:
            self._energies.append(current.free_energy)
            converged = self._meets_tolerance(current) or self._has_stalled()
            return Progress(current.free_energy, current.misfit, converged)

        last, (_, _, converged), _ = run(self.evaluate(q), update, measure, max_steps, self.report)
        # A q that meets the tolerance has almost no sampling noise left to average.
        n_final = 2 if self._meets_tolerance(last) else n_averaged
        history = [last.mean_log_ratios]
        for n_done in range(min(n_final, self.affordable_steps(last.q.n_components))):
            falling_rate = 1 / (1 / self.rate + n_done)
            last = self.evaluate(constrain(last, self._step(last, falling_rate)))
            history.append(last.mean_log_ratios)
        mean_log_ratios = np.mean(history[len(history) // 2 :], axis=0)
        return MixtureRun(last, mean_log_ratios + self.offset / self.temperature, converged)
