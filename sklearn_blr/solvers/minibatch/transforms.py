"""What the minibatch solvers choose, and where they depart from the plain rule.

A *curvature* estimates the target's precision. A *departure* changes the update that is about to be
taken. Both are in the units of `families.stochastic`: means over rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from sklearn_blr.backend import Array, clip, namespace
from sklearn_blr.rule import Natural


class MinibatchStatistics(NamedTuple):
    """What one minibatch shows. A descent is minus a gradient."""

    q: Any
    n_steps: int  # so far, this one included
    descent: Array  # of the rows' loss
    total_descent: Array  # with the prior's
    prior_descent: Array
    prior_precision: Array
    squares: Array  # of the rows' gradients, if the curvature asks for them
    score: Array


Curvature: TypeAlias = Callable[[MinibatchStatistics], Array]


def stein(seen: MinibatchStatistics) -> Array:
    """Unbiased for the Hessian's diagonal, but noisy and often negative."""
    return seen.prior_precision - seen.descent * seen.score


def squared_row_gradients(seen: MinibatchStatistics) -> Array:
    """The empirical Fisher matrix's diagonal."""
    return seen.squares + seen.prior_precision


def squared_gradient(seen: MinibatchStatistics) -> Array:
    """Of the minibatch's mean, which is smaller than the rows' by about the batch size."""
    return seen.descent * seen.descent + seen.prior_precision


def squared_total_gradient(seen: MinibatchStatistics) -> Array:
    """The same, with the prior counted as one more loss: weight decay."""
    return seen.total_descent * seen.total_descent


class StepArguments(NamedTuple):
    """The arguments of `loop.step`."""

    target: Natural
    rate: float
    read: Callable[[Natural], Any] | None = None

    def with_part(self, index: int, part: Array) -> StepArguments:
        parts = self.target.parts
        return self._replace(target=Natural((*parts[:index], part, *parts[index + 1 :])))


class UpdateTransform(Protocol):
    def __call__(
        self, update: StepArguments, seen: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        """The changed update, and the `memory` for the next step. It starts as None."""


@dataclass(frozen=True)
class NaturalMomentum:
    """Adds ``strength * (current - previous)`` to the rule. For a fixed covariance: heavy ball."""

    strength: float

    def __call__(
        self, update: StepArguments, seen: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        if memory is None or not self.strength:
            return update, seen.q
        push = (self.strength / update.rate) * seen.q.since(memory)
        return update._replace(target=update.target + push), seen.q


@dataclass(frozen=True)
class AveragedGradient:
    """Momentum on the mean alone: the gradient's moving average, corrected for its zero start."""

    decay: float
    with_prior: bool = True

    def __call__(
        self, update: StepArguments, seen: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        descent = seen.total_descent if self.with_prior else seen.descent
        total = self.decay * (0.0 if memory is None else memory)
        total += descent
        average = (1 - self.decay) / (1 - self.decay**seen.n_steps) * total
        if not self.with_prior:
            average += seen.prior_descent
        return update.with_part(0, average), total


@dataclass(frozen=True)
class SeparateRates:
    """The precision moves at its own `rate`, and only the mean at the learning rate."""

    rate: float

    def __call__(
        self, update: StepArguments, seen: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        linear = (update.rate / self.rate) * update.target.parts[0]
        return update.with_part(0, linear)._replace(rate=self.rate), None


def keep_positive(
    update: StepArguments, seen: MinibatchStatistics, memory: Any
) -> tuple[StepArguments, Any]:
    """A second-order term that keeps at least half of the precision (Lin et al., 2020)."""
    current, target = seen.q.precision, update.target.parts[1]
    gap = target - current
    gap *= gap
    gap /= current
    return update.with_part(1, target + (update.rate / 2) * gap), None


@dataclass(frozen=True)
class SquareRoot:
    """Divide the mean's step by the root of the precision, which makes it free of the loss's scale.

    `debias` corrects for a start at zero. Without `epsilon` the prior's precision takes its place,
    and stays outside the root.
    """

    epsilon: float | None
    debias: bool

    def __call__(
        self, update: StepArguments, seen: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        xp = namespace(seen.descent)
        correction = math.sqrt(1 - (1 - update.rate) ** seen.n_steps) if self.debias else 1.0
        floor = seen.prior_precision if self.epsilon is None else self.epsilon

        def read(value: Natural) -> Any:
            linear, precision = value.parts
            root = xp.sqrt(
                xp.maximum(precision - floor, 0.0) if self.epsilon is None else precision
            )
            root *= 1 / correction
            root += floor
            return seen.q.moved(linear / root, precision)

        return update._replace(read=read), None


@dataclass(frozen=True)
class Clipped:
    """No weight moves further in a step than `limit` times the learning rate.

    A curvature that has seen only small gradients would otherwise let one large one wreck the fit.
    It comes before `SeparateRates`.
    """

    limit: float | None

    def __call__(
        self, update: StepArguments, seen: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        if self.limit is None:
            return update, None
        bound = self.limit * update.rate

        def read(value: Natural) -> Any:
            linear, precision = value.parts
            return seen.q.moved(clip(linear / precision, -bound, bound), precision)

        return update._replace(read=read), None
