"""The rule on a whole mixture, which minimises ``E[f] / temperature - entropy``.

The mixture is cut off at the bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families.mixture import GaussianMixture, Gaussians
from sklearn_blr.loop import Progress, Report, run
from sklearn_blr.mixture import points_within
from sklearn_blr.rule import Natural
from sklearn_blr.search.function import Function
from sklearn_blr.search.sites import Sample, least_points, point_weights, standard_points, survey
from sklearn_blr.solvers.trust_region import trusted_step

_DEFAULT_RATE = 0.5
# The mean free energy of so many steps is compared with that of those before.
_WINDOW, _NOISY_WINDOW, _MUCH_NOISE = 8, 20, 0.003
_SLIGHT_FALL = 1e-3  # nats in a window
_LEAST_WITHIN = 0.6  # of a component's mass
_FLAT = 3  # So much wider than a descent may be, a component is flat between two bounds.
_COMPONENT_SLACK = 5  # A light component hardly shows in the misfit, so each has its own limit.


@dataclass(frozen=True)
class Look:
    """A mixture, and the function at its points ``(K, n, d)``.

    `counted` marks the points that lie within the bounds and have a value. `weights` are the
    points' shares of their components, and zero where q is cut off.
    """

    q: GaussianMixture
    points: Array
    excess: Array
    counted: Array
    weights: Array
    target: Natural

    @cached_property
    def masses(self) -> Array:
        return self.q.shares.weights * self.weights.sum(axis=1)

    def _mean_where_counted(self, values: Array) -> Array:
        sampled = self.counted | ~self.counted.any(axis=1, keepdims=True)
        return np.average(values, axis=1, weights=self.weights * sampled)

    @cached_property
    def component_means(self) -> Array:
        return self._mean_where_counted(self.excess)

    @cached_property
    def free_energy(self) -> float:
        total = self.masses.sum()
        energy = self.q.shares.weights @ np.vecdot(self.excess, self.weights)
        return float(energy / total - math.log(total))

    @cached_property
    def misfits(self) -> Array:
        """For each component, the root mean square of ``log q - log p``, up to a constant."""
        mean = np.average(self.component_means, weights=self.masses)
        return np.sqrt(self._mean_where_counted((self.excess - mean) ** 2))

    @property
    def misfit(self) -> float:
        """When it is small, KL(q, p) is half its square."""
        return math.sqrt(np.average(self.misfits**2, weights=self.masses))


def joint_rate(learning_rate: float | None) -> float:
    """Past 1, a step would go beyond what its points can vouch for."""
    return min(learning_rate or _DEFAULT_RATE, 1.0)


class Settled(NamedTuple):
    """`excess` is each component's mean of ``f / temperature + log q`` within the bounds."""

    look: Look
    excess: Array
    converged: bool


Revision: TypeAlias = Callable[[Look, GaussianMixture], GaussianMixture]


def _unchanged(look: Look, moved: GaussianMixture) -> GaussianMixture:
    return moved


@dataclass
class JointFit:
    """The losses are ``(f - floor) / temperature``. `tolerance` is for `Look.misfit`."""

    function: Function
    floor: float
    temperature: float
    rate: float
    tolerance: float
    learn_weights: bool
    least_total: int  # of points in a step
    rng: np.random.Generator
    report: Report
    n_steps: int = 0
    _energies: list[float] = field(default_factory=list)  # since the components last changed

    def n_points(self, n_components: int) -> int:
        """For each component."""
        least = least_points(self.function.domain.size, gradients=self.function.has_gradient)
        return max(least, 32, 1 << (self.least_total // n_components - 1).bit_length())

    def affordable_steps(self, n_components: int) -> int:
        return self.function.remaining // (n_components * self.n_points(n_components))

    def _sample(self, q: GaussianMixture) -> Sample:
        """A component with most of its points out of bounds gets others, within them."""
        domain, (means, roots) = self.function.domain, (q.components.means, q.components.roots)
        z = standard_points(domain.size, self.n_points(len(means)), self.rng)
        points = q.components.points(z)
        weights = domain.contains(points) * point_weights(z)
        moved = weights.sum(axis=1) < _LEAST_WITHIN
        for k in np.flatnonzero(moved):
            points[k], masses = points_within(means[k], roots[k], domain.low, domain.high, z)
            weights[k] = masses * point_weights(z)
        return Sample(z, domain.clip(points), weights, moved)

    def look(self, q: GaussianMixture) -> Look:
        function, sample = self.function, self._sample(q)
        values, gradients = function.evaluate(sample.points, gradients=function.has_gradient)
        losses = np.clip((values - self.floor) / self.temperature, -1e100, None)
        losses[losses > 1e100] = math.inf  # Their squares would overflow.
        counted = (sample.weights > 0) & np.isfinite(losses)
        gradients = None if gradients is None else gradients / self.temperature
        target, excess = survey(q, sample, np.where(sample.weights > 0, losses, np.inf), gradients)
        return Look(q, sample.points, excess, counted, sample.weights, target)

    def advance(self, look: Look, rate: float) -> GaussianMixture:
        moved = trusted_step(look.q, look.target, rate)
        means, roots = moved.components.means, moved.components.roots
        domain = self.function.domain
        roots = roots / np.maximum(moved.components.stds / (_FLAT * domain.widest), 1)[..., None]
        self.n_steps += 1
        shares = moved.shares if self.learn_weights else look.q.shares
        return GaussianMixture(Gaussians(domain.clip(means), roots), shares)

    def is_exact(self, look: Look) -> bool:
        return look.misfit <= self.tolerance and bool(
            look.misfits.max() <= _COMPONENT_SLACK * self.tolerance
        )

    def _has_stalled(self) -> bool:
        if len(self._energies) < 2 * _WINDOW:
            return False
        noise = np.diff(self._energies[-_WINDOW:]).std() / math.sqrt(_WINDOW)
        window = _NOISY_WINDOW if noise > _MUCH_NOISE else _WINDOW
        if len(self._energies) < 2 * window:
            return False
        earlier, later = np.reshape(self._energies[-2 * window :], (2, window))
        return bool(
            earlier.mean() - later.mean() < _SLIGHT_FALL * self.rate + min(noise, _MUCH_NOISE)
        )

    def settle(
        self,
        q: GaussianMixture,
        max_steps: int,
        n_averaged: int,
        *,
        revise: Revision = _unchanged,
        restrain: Revision = _unchanged,
    ) -> Settled:
        """Step until q is exact or stops improving, and tell whether it got there.

        `restrain` sees each step's start and end. So does `revise`, which may change the number of
        components, but not at the end, where falling rates average the points' noise away.
        """
        self._energies.clear()

        def update(look: Look) -> Look | None:
            count = len(look.points)
            if self.affordable_steps(count) <= n_averaged:
                return None
            following = revise(look, restrain(look, self.advance(look, self.rate)))
            if len(following.components.means) > count:
                self._energies.clear()
            return self.look(following)

        def measure(look: Look) -> Progress:
            self._energies.append(look.free_energy)
            settled = self.is_exact(look) or self._has_stalled()
            return Progress(look.free_energy, look.misfit, settled)

        look, progress, _ = run(self.look(q), update, measure, max_steps, self.report)
        n_final = 2 if self.is_exact(look) else n_averaged
        means = [look.component_means]
        for n_done in range(min(n_final, self.affordable_steps(len(look.points)))):
            look = self.look(restrain(look, self.advance(look, 1 / (1 / self.rate + n_done))))
            means.append(look.component_means)
        excess = np.mean(means[len(means) // 2 :], axis=0) + self.floor / self.temperature
        return Settled(look, excess, progress.converged)
