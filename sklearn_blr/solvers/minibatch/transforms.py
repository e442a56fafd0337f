"""The curvature estimates and update transforms from which the minibatch solvers are built.

A *curvature* estimates the precision of the rule's target. An *update transform* modifies the plain
rule, by changing the arguments of `loop.step` just before a step. Both work with means over rows,
as `families.stochastic` does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from sklearn_blr.backend import Array, clip, namespace
from sklearn_blr.rule import Natural


class MinibatchStatistics(NamedTuple):
    """What a step has computed from one minibatch. Each array has one entry for each weight."""

    q: Any  # before the step
    n_steps: int  # so far, this one included
    negative_gradient: Array  # of the rows' loss
    total_negative_gradient: Array  # of the rows' loss plus the prior's
    prior_negative_gradient: Array
    prior_precision: Array
    squares: Array  # the mean of the rows' squared gradients, if the curvature needs it
    score: Array  # as in `Draw`


# Estimates the diagonal of the target's precision from one minibatch at one draw of the weights.
Curvature: TypeAlias = Callable[[MinibatchStatistics], Array]


def stein(statistics: MinibatchStatistics) -> Array:
    """Estimate the Hessian's diagonal by Stein's lemma: unbiased, but noisy and often negative."""
    return statistics.prior_precision - statistics.negative_gradient * statistics.score


def squared_row_gradients(statistics: MinibatchStatistics) -> Array:
    """Return the diagonal of the empirical Fisher matrix, plus the prior's precision."""
    return statistics.squares + statistics.prior_precision


def squared_gradient(statistics: MinibatchStatistics) -> Array:
    """Return the square of the minibatch's mean gradient, plus the prior's precision.

    That square is smaller than the mean of the rows' squares by a factor of about the batch size.
    """
    return statistics.negative_gradient * statistics.negative_gradient + statistics.prior_precision


def squared_total_gradient(statistics: MinibatchStatistics) -> Array:
    """Return the square of the mean gradient with the prior's included, as with weight decay."""
    return statistics.total_negative_gradient * statistics.total_negative_gradient


class StepArguments(NamedTuple):
    """The arguments of `loop.step`."""

    target: Natural
    rate: float
    read: Callable[[Natural], Any] | None = None

    def with_part(self, index: int, part: Array) -> StepArguments:
        """Return these arguments with the target's linear part (0) or precision (1) replaced."""
        parts = self.target.parts
        target = Natural((*parts[:index], part, *parts[index + 1 :]))
        return StepArguments(target, self.rate, self.read)


class UpdateTransform(Protocol):
    """A modification of the plain rule, which may carry a memory from one step to the next."""

    def __call__(
        self, update: StepArguments, statistics: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        """Return the modified update, and the memory for the next step. At first that is None."""


@dataclass(frozen=True)
class NaturalMomentum:
    """Add ``momentum * (current - previous)`` to the natural parameters after the step.

    For a fixed covariance this is the heavy-ball method.
    """

    momentum: float

    def __call__(
        self, update: StepArguments, statistics: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        if memory is None or not self.momentum:
            return update, statistics.q
        momentum_term = (self.momentum / update.rate) * statistics.q.since(memory)
        return update._replace(target=update.target + momentum_term), statistics.q


@dataclass(frozen=True)
class AveragedGradient:
    """Adam's momentum: replace the gradient by its moving average, corrected for starting at 0.

    Unless `with_prior`, only the rows' gradient is averaged, and the prior's current one is added.
    """

    decay: float
    with_prior: bool = True

    def __call__(
        self, update: StepArguments, statistics: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        negative_gradient = (
            statistics.total_negative_gradient if self.with_prior else statistics.negative_gradient
        )
        total = self.decay * (0.0 if memory is None else memory)
        total += negative_gradient
        average = (1 - self.decay) / (1 - self.decay**statistics.n_steps) * total
        if not self.with_prior:
            average += statistics.prior_negative_gradient
        return update.with_part(0, average), total


@dataclass(frozen=True)
class SeparateRates:
    """Move the precision at this `rate`, and only the mean at the learning rate."""

    rate: float

    def __call__(
        self, update: StepArguments, statistics: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        linear = (update.rate / self.rate) * update.target.parts[0]
        return StepArguments(update.with_part(0, linear).target, self.rate, update.read), None


def keep_positive(
    update: StepArguments, statistics: MinibatchStatistics, memory: Any
) -> tuple[StepArguments, Any]:
    """Add the second-order term of Lin et al. (2020) to the target's precision.

    The new precision is then at least half of the old one, even if the estimate is negative.
    """
    current, target = statistics.q.precision, update.target.parts[1]
    gap = target - current
    gap *= gap
    gap /= current
    gap *= update.rate / 2
    gap += target
    return update.with_part(1, gap), None


@dataclass(frozen=True)
class SquareRoot:
    """Divide the mean's step by the square root of the precision, as RMSprop and Adam do.

    The step then does not depend on the scale of the loss. `debias` corrects the precision for
    starting at zero. `epsilon` is added to the square root. If it is None, the prior's precision is
    taken out from under the root and added in its place.
    """

    epsilon: float | None
    debias: bool

    def __call__(
        self, update: StepArguments, statistics: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        xp = namespace(statistics.negative_gradient)
        correction = math.sqrt(1 - (1 - update.rate) ** statistics.n_steps) if self.debias else 1.0
        floor = statistics.prior_precision if self.epsilon is None else self.epsilon

        def read(value: Natural) -> Any:
            linear, precision = value.parts
            root = xp.sqrt(
                xp.maximum(precision - floor, 0.0) if self.epsilon is None else precision
            )
            root *= 1 / correction
            root += floor
            return statistics.q.moved(linear / root, precision)

        return StepArguments(update.target, update.rate, read), None


@dataclass(frozen=True)
class Clipped:
    """Clip each weight's step to `limit` times the learning rate.

    Otherwise one large gradient could ruin the fit, if the curvature was estimated from small ones.
    This transform must come before `SeparateRates`, which replaces the update's rate.
    """

    limit: float | None

    def __call__(
        self, update: StepArguments, statistics: MinibatchStatistics, memory: Any
    ) -> tuple[StepArguments, Any]:
        if self.limit is None:
            return update, None
        bound = self.limit * update.rate

        def read(value: Natural) -> Any:
            linear, precision = value.parts
            return statistics.q.moved(clip(linear / precision, -bound, bound), precision)

        return StepArguments(update.target, update.rate, read), None
