"""A loss's own parameters, such as a dispersion, learnt from the rows' outputs between steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sklearn_blr.backend import Array, place_of
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.likelihoods.base import RowLoss

_DIFFERENCE = 0.01  # in the log of a parameter
_MAX_STEP, _MAX_STEPS, _MAX_HALVINGS = 2.0, 30, 6
_ENOUGH = 0.5  # standard errors. After a Newton step so short, next to nothing is left.
# Of the first noise variance. With less, an exact fit's precision could be singular.
_LEAST_NOISE = 1e-9
_CLOSE_ENOUGH = 0.02  # for the log of a scale that only tempers a loss


class RowFit(NamedTuple):
    """The rows as a candidate sees them. Weights are over the temperature."""

    y: Array
    weight: Array
    mean: Array
    variance: Array


class Range(NamedTuple):
    """Of a positive parameter, which grows as this `power` of the noise's variance."""

    low: float
    high: float
    power: float
    prior: Callable[[float], float] = lambda value: 0.0  # minus the log density of its log


def half_cauchy_variance(variance: float) -> float:
    """The `prior` of a variance whose root is half-Cauchy: it keeps one off zero, but barely."""
    return math.log1p(variance) - 0.5 * math.log(variance)


@dataclass(frozen=True)
class LearningLoss(RowLoss):
    """Its parameters are fields, in the user's units. `unit` is the scale of y in a fit."""

    unit: float = field(default=1.0, kw_only=True)
    unknown: tuple[str, ...] = field(default=(), kw_only=True)
    first_logs: Array = field(default=None, kw_only=True)  # of those, before X explained anything
    is_density: ClassVar[bool] = True

    @property
    def ranges(self) -> dict[str, Range]:
        raise NotImplementedError

    @property
    def parameters(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in self.ranges}

    @property
    def logs(self) -> Array:
        """Of the unknown parameters."""
        return np.log([getattr(self, name) for name in self.unknown])

    def logs_in(self, parameters: dict[str, float]) -> Array:
        """As `logs`, with the values of another fit."""
        return np.log([parameters.get(name, getattr(self, name)) for name in self.unknown])

    def _bounds(self) -> Array:
        low, high = np.log([self.ranges[name][:2] for name in self.unknown]).T
        if self.first_logs is None:
            return low, high
        quietest = self.first_logs + self._powers * math.log(_LEAST_NOISE)
        low = np.where(self._powers > 0, np.maximum(low, quietest), low)
        return low, np.where(self._powers < 0, np.minimum(high, quietest), high)

    @property
    def _powers(self) -> Array:
        return np.array([self.ranges[name].power for name in self.unknown])

    def at(self, logs: Array) -> Self:
        values: Any = np.exp(np.clip(logs, *self._bounds())).tolist()
        return replace(self, **dict(zip(self.unknown, values, strict=True)))

    def averaged(self, logs: Array, share: float) -> Self:
        """With other values, where its own have this share. It is variances that average."""
        powers, own = self._powers, self.logs
        unit = np.where(powers == 0, 1.0, powers)
        mean = np.log(share * np.exp((own - logs) / unit) + 1 - share) * unit
        return self.at(logs + np.where(powers == 0, share * (own - logs), mean))

    def noise_over(self, logs: Array) -> float:
        """Its noise's variance, over that at other values."""
        scales = self._powers != 0
        return math.exp(np.sum((self.logs - logs)[scales] / self._powers[scales]))

    def with_noise_times(self, factor: float) -> Self:
        return self.at(self.logs + self._powers * math.log(factor))

    def _cost(self, fit: RowFit, logs: Array) -> float:
        values: Any = dict(zip(self.unknown, np.exp(logs).tolist(), strict=True))
        loss, place = replace(self, **values), place_of(fit.y)

        def block(rows: slice) -> tuple[Array]:
            y, weight, mean, variance = (part[rows, ...] for part in fit)
            return (weight[None, :] @ loss.expectation(y, mean, variance).loss,)

        sums = map_blocks(block, row_blocks(fit.y.shape[0], 512, place), place)[0]
        return float(place.xp.sum(sums)) + sum(self.ranges[n].prior(v) for n, v in values.items())

    def relearnt(self, fit: RowFit) -> tuple[Self, float]:
        """With the least expected loss, and how many standard errors that is away."""
        logs, (low, high), moved = self.logs, self._bounds(), 0.0
        cost = self._cost(fit, logs)
        for _ in range(_MAX_STEPS):
            gradient, hessian = _differences(lambda point: self._cost(fit, point), logs, cost)
            if not np.isfinite(hessian).all():
                break
            margin = 1e-9  # A bound comes back from exp and log a little off.
            free = np.where(gradient > 0, logs > low + margin, logs < high - margin)
            sizes, axes = np.linalg.eigh(hessian * np.outer(free, free))
            step = -axes @ (axes.T @ (gradient * free) / np.maximum(np.abs(sizes), 1e-6))
            length = math.sqrt(max(-float(step @ gradient), 0.0))
            step /= max(np.abs(step).max() / _MAX_STEP, 1.0)
            for halvings in range(_MAX_HALVINGS):
                trial = np.clip(logs + step / 2**halvings, low, high)
                if length < _ENOUGH:
                    return self.at(trial), moved + length
                if (trial_cost := self._cost(fit, trial)) < cost:
                    break
            else:
                break
            logs, cost, moved = trial, trial_cost, moved + length
        return self.at(logs), moved

    def _rescaled(self, value: float, fit: RowFit) -> tuple[Self, float]:
        """`relearnt` for one parameter that has a formula. Its last digits do not matter.

        The first value counts as one more row, or with few rows nothing would hold it.
        """
        if not 0 < value < math.inf:
            return self, 0.0
        logs = np.log([value])
        if self.first_logs is not None:
            logs += (self.first_logs - logs) / (1 + float(place_of(fit.y).xp.sum(fit.weight)))
        best = self.at(logs)
        gap = float(np.abs(best.logs - self.logs).max())
        return best, 10 * gap * (gap > _CLOSE_ENOUGH)


def learnt_loss(loss: RowLoss) -> LearningLoss | None:
    """The loss, if it has parameters to learn."""
    return loss if isinstance(loss, LearningLoss) and loss.unknown else None


def _differences(
    cost: Callable[[Array], float], point: Array, middle: float
) -> tuple[Array, Array]:
    """The gradient and the Hessian."""
    steps = _DIFFERENCE * np.eye(point.size)
    above, below = (np.array([cost(point + sign * step) for step in steps]) for sign in (1, -1))
    hessian = np.diag(above + below - 2 * middle)
    for i, j in combinations(range(point.size), 2):
        corner = cost(point + steps[i] + steps[j])
        hessian[i, j] = hessian[j, i] = corner - above[i] - above[j] + middle
    return (above - below) / (2 * _DIFFERENCE), hessian / _DIFFERENCE**2
