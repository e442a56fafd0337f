"""The rule on a whole mixture, which minimises ``E[f] / temperature - entropy``.

Past a bound, the function counts as its mirror image. The result is cut off at the bounds again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.control.trust import trusted_step
from sklearn_blr.families.mixture import GaussianMixture, Gaussians
from sklearn_blr.loop import Progress, Report, run
from sklearn_blr.models.function import least_points, standard_points, survey
from sklearn_blr.rule import Natural
from sklearn_blr.search.function import Function

DEFAULT_RATE = 0.5
_WINDOW = 8  # steps, whose mean free energy is compared with that of those before
_SLIGHT_FALL = 1e-3  # nats in a window
_COMPONENT_SLACK = 5  # A light component hardly shows in the misfit, so each has its own limit.


@dataclass(frozen=True)
class Look:
    """A mixture, and the function at its points ``(K, n, d)``.

    `counted` marks the points that lie within the bounds and have a value.
    """

    q: GaussianMixture
    points: Array
    excess: Array
    counted: Array
    target: Natural

    @cached_property
    def component_means(self) -> Array:
        return np.mean(self.excess, axis=1, where=self._sampled)

    @cached_property
    def _sampled(self) -> Array:
        return self.counted | ~self.counted.any(axis=1, keepdims=True)

    @cached_property
    def free_energy(self) -> float:
        return float(self.q.shares.weights @ self.excess.mean(axis=1))

    @cached_property
    def misfits(self) -> Array:
        """For each component, the root mean square of ``log q - log p``, up to a constant."""
        mean = self.q.shares.weights @ self.component_means
        return np.sqrt(np.mean((self.excess - mean) ** 2, axis=1, where=self._sampled))

    @property
    def misfit(self) -> float:
        """When it is small, KL(q, p) is half its square."""
        return math.sqrt(self.q.shares.weights @ self.misfits**2)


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

    def look(self, q: GaussianMixture) -> Look:
        function, (count, size) = self.function, q.components.means.shape
        z = standard_points(size, self.n_points(count), self.rng)
        points = q.components.points(z)
        inside, signs = function.domain.reflect(points)
        values, gradients = function.evaluate(inside, gradients=function.has_gradient)
        losses = np.clip((values - self.floor) / self.temperature, -1e100, None)
        losses[losses > 1e100] = math.inf  # Their squares would overflow.
        gradients = None if gradients is None else gradients * signs / self.temperature
        target, excess = survey(q, z, losses, gradients)
        counted = function.domain.contains(points) & np.isfinite(losses)
        return Look(q, points, excess, counted, target)

    def advance(self, look: Look, rate: float) -> GaussianMixture:
        moved = trusted_step(look.q, look.target, rate)
        means, roots = moved.components.means, moved.components.roots
        domain = self.function.domain
        roots = roots / np.maximum(moved.components.stds / domain.widest, 1)[..., None]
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
        earlier, later = np.reshape(self._energies[-2 * _WINDOW :], (2, _WINDOW))
        noise = np.diff(later).std() / math.sqrt(_WINDOW)
        return bool(earlier.mean() - later.mean() < _SLIGHT_FALL * self.rate + noise)

    def settle(
        self,
        q: GaussianMixture,
        max_steps: int,
        n_averaged: int,
        revise: Callable[[Look, GaussianMixture], GaussianMixture],
    ) -> tuple[Look, bool]:
        """Step until q is exact or stops improving, and tell whether it got there.

        `revise` sees each step's start and end, and may change the components. At the end, falling
        rates average the points' noise away.
        """
        self._energies.clear()

        def update(look: Look) -> Look | None:
            count = len(look.points)
            if self.affordable_steps(count) <= n_averaged:
                return None
            following = revise(look, self.advance(look, self.rate))
            if len(following.components.means) > count:
                self._energies.clear()
            return self.look(following)

        def measure(look: Look) -> Progress:
            self._energies.append(look.free_energy)
            settled = self.is_exact(look) or self._has_stalled()
            return Progress(look.free_energy, look.misfit, settled)

        look, progress, _ = run(self.look(q), update, measure, max_steps, self.report)
        n_final = 2 if self.is_exact(look) else n_averaged
        for n_done in range(min(n_final, self.affordable_steps(len(look.points)))):
            rate = 1 / (1 / self.rate + n_done)
            look = self.look(self.advance(look, rate))
        return look, progress.settled
