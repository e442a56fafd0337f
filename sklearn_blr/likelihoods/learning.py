"""A loss's own parameters, such as a dispersion, learnt from the rows' outputs between steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.likelihoods.base import RowLoss
from sklearn_blr.sources import Batch, Source, Work

_DIFFERENCE = 0.01  # in the log of a parameter
_MAX_STEP, _MAX_STEPS, _MAX_HALVINGS = 2.0, 30, 6
_ENOUGH = 0.5  # standard errors. After a Newton step so short, next to nothing is left.
# Of the first noise variance. With less, an exact fit's precision could be singular.
_LEAST_NOISE = 1e-9
_CLOSE_ENOUGH = 0.02  # for the log of a scale that only tempers a loss


class RowFit(NamedTuple):
    """A block of rows as a candidate sees them. Weights are over the temperature."""

    y: Array
    weight: Array
    mean: Array
    variance: Array

    @classmethod
    def of(cls, batch: Batch, temperature: float = 1.0, added_variance: float = 0.0) -> RowFit:
        moments = batch.X if batch.notes is None else batch.notes
        variance = moments[:, 1:] + added_variance
        return cls(batch.y, batch.weight / temperature, moments[:, :1], variance)


@dataclass(frozen=True)
class RowFits:
    """All of them. The `notes` are the mean and the variance of each row's output."""

    notes: Source
    temperature: float
    added_variance: float = 0.0

    @property
    def total_weight(self) -> float:
        return self.notes.total_weight / self.temperature

    def _of_batches(self, function: Callable[[RowFit], Any]) -> Callable[[Batch], Any]:
        view = partial(RowFit.of, temperature=self.temperature, added_variance=self.added_variance)
        return lambda batch: function(view(batch))

    def sum(self, function: Callable[[RowFit], tuple[Array, ...]]) -> tuple[Array, ...]:
        return self.notes.sum(self._of_batches(function), Work(512))

    def distribution(self, function: Callable[[RowFit], Array]) -> tuple[Array, Array]:
        return self.notes.distribution(self._of_batches(function))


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
    least_noise: float = field(default=0.0, kw_only=True)  # a bound on its sd, as a share of `unit`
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

    def bounds(self) -> Array:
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
        values: Any = np.exp(np.clip(logs, *self.bounds())).tolist()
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

    def _costs(self, fits: RowFits, points: Array) -> Array:
        """At several values of the `logs`, in one pass."""
        values: Any = [dict(zip(self.unknown, row, strict=True)) for row in np.exp(points).tolist()]
        losses = [replace(self, **each) for each in values]

        def block(fit: RowFit) -> tuple[Array, ...]:
            terms = (loss.expectation(fit.y, fit.mean, fit.variance) for loss in losses)
            return tuple(fit.weight @ each.loss for each in terms)

        priors = [sum(self.ranges[name].prior(v) for name, v in each.items()) for each in values]
        return np.add(fits.sum(block), priors)

    def relearnt(self, fits: RowFits) -> tuple[Self, float]:
        """With the least expected loss, and how many standard errors that is away."""
        logs, (low, high), moved = self.logs, self.bounds(), 0.0
        costs, cost = partial(self._costs, fits), None
        for _ in range(_MAX_STEPS):
            cost, gradient, hessian = _differences(costs, logs, cost)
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
                if (trial_cost := costs([trial])[0]) < cost:
                    break
            else:
                break
            logs, cost, moved = trial, trial_cost, moved + length
        return self.at(logs), moved

    def _rescaled(self, value: float, fits: RowFits) -> tuple[Self, float]:
        """`relearnt` for one parameter that has a formula. Its last digits do not matter.

        The first value counts as one more row, or with few rows nothing would hold it.
        """
        if not 0 < value < math.inf:
            return self, 0.0
        logs = np.log([value])
        if self.first_logs is not None:
            logs += (self.first_logs - logs) / (1 + fits.total_weight)
        best = self.at(logs)
        gap = float(np.abs(best.logs - self.logs).max())
        return best, 10 * gap * (gap > _CLOSE_ENOUGH)


def learnt_loss(loss: RowLoss) -> LearningLoss | None:
    """The loss, if it has parameters to learn."""
    return loss if isinstance(loss, LearningLoss) and loss.unknown else None


def _differences(
    costs: Callable[[Array], Array], point: Array, middle: float | None
) -> tuple[float, Array, Array]:
    """The cost at the `point`, which may be known already, its gradient and its Hessian."""
    size, pairs = point.size, list(combinations(range(point.size), 2))
    steps = _DIFFERENCE * np.eye(size)
    shifts = [*steps, *-steps, *(steps[i] + steps[j] for i, j in pairs)]
    values = costs(point + np.array(shifts + [0 * point] * (middle is None)))
    above, below, corners = np.split(values, [size, 2 * size])
    middle = float(values[-1]) if middle is None else middle
    hessian = np.diag(above + below - 2 * middle)
    for (i, j), corner in zip(pairs, corners, strict=False):
        hessian[i, j] = hessian[j, i] = corner - above[i] - above[j] + middle
    return middle, (above - below) / (2 * _DIFFERENCE), hessian / _DIFFERENCE**2
