"""Learn a likelihood's hyperparameters, such as a dispersion, by Newton's method.

The posterior is fixed meanwhile. This optimisation does not use the Bayesian learning rule.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.priors.hyperparameters import Hyperparameter

# Steps are in unconstrained coordinates, which for a positive parameter means its log.

# The step of the finite differences. The gradient is then accurate to about 1e-5.
DIFFERENCE = 0.01
# A step may change a value by a factor of about seven. A quadratic model is unreliable beyond that.
_MAX_STEP = 2.0
# So many of the longest steps change a value by 26 orders of magnitude, which crosses its range.
_MAX_STEPS = 30
# Trials of one step, each half as long as the last. Each costs a pass over the rows.
_MAX_HALVINGS = 6
# A Newton step of fewer standard errors is the last, because it leaves a negligible error.
_SHORT_STEP = 0.5
# This floor on the curvature keeps a step finite along a direction in which the cost is flat.
_LEAST_CURVATURE = 1e-6
# A coordinate this close to a bound counts as on it, because exp and log round it slightly.
_BOUND_MARGIN = 1e-9
# The noise variance may fall to this share of its starting value. With less, the posterior
# precision of an exact fit could be singular.
_LEAST_NOISE = 1e-9


Derivatives: TypeAlias = tuple[float, Array, Array]  # a cost, with its gradient and its Hessian


@dataclass(frozen=True)
class Coordinates:
    """A likelihood's learnt hyperparameters as one point of unconstrained coordinates."""

    parameters: tuple[Hyperparameter, ...]
    first: Array | None  # the starting point, which suits a constant output

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.parameters)

    @property
    def point(self) -> Array:
        return self.point_of({})

    def point_of(self, values: Mapping[str, float]) -> Array:
        """Return the point of these values. A parameter that they lack keeps its current value."""
        return np.array(
            [p.transform.unconstrain(values.get(p.name, p.value)) for p in self.parameters]
        )

    def values_at(self, point: Array) -> dict[str, float]:
        pairs = zip(self.parameters, point, strict=True)
        return {p.name: float(p.transform.constrain(coordinate)) for p, coordinate in pairs}

    def hyperprior_loss(self, values: Mapping[str, float]) -> float:
        return sum(p.hyperprior_loss(values[p.name]) for p in self.parameters)

    def hyperprior_derivatives(self, point: Array | None = None) -> tuple[float, Array, Array]:
        """Return the `hyperprior_loss` at a point, with its gradient and Hessian there."""
        point = self.point if point is None else point
        below, middle, above = (
            np.array([p.hyperprior_loss(values[p.name]) for p in self.parameters])
            for values in (self.values_at(point + step) for step in (-DIFFERENCE, 0, DIFFERENCE))
        )
        curvatures = (above + below - 2 * middle) / DIFFERENCE**2
        return float(middle.sum()), (above - below) / (2 * DIFFERENCE), np.diag(curvatures)

    @property
    def _powers(self) -> Array:
        """The power of the noise variance to which each parameter is proportional, or 0."""
        return np.array([p.noise_power for p in self.parameters])

    def bounds(self) -> tuple[Array, Array]:
        """Return each coordinate's lower and upper bound, including the floor on the noise."""
        low, high = np.transpose(
            [p.transform.unconstrain([p.low, p.high]) for p in self.parameters]
        )
        if self.first is None:
            return low, high
        at_least_noise = self.first + self._powers * math.log(_LEAST_NOISE)
        low = np.where(self._powers > 0, np.maximum(low, at_least_noise), low)
        return low, np.where(self._powers < 0, np.minimum(high, at_least_noise), high)

    @property
    def has_noise_at_bound(self) -> bool:
        """Whether a parameter that sets the noise's size is at a bound, as in an exact fit."""
        low, high = self.bounds()
        is_at_bound = np.minimum(self.point - low, high - self.point) < DIFFERENCE
        return bool(np.any(is_at_bound & (self._powers != 0)))

    def with_noise_times(self, factor: float) -> Array:
        """Return the point at which the noise's variance is multiplied by `factor`."""
        return self.point + self._powers * math.log(factor)

    def noise_ratio(self, values: Mapping[str, float]) -> float:
        """Return the noise's variance at this point, divided by that at other `values`."""
        scales = self._powers != 0
        return math.exp(np.sum((self.point - self.point_of(values))[scales] / self._powers[scales]))

    def averaged(self, values: Mapping[str, float], share: float) -> Array:
        """Return the average with other `values`, in which this point has the given `share`.

        A parameter that sets the size of the noise is averaged as a variance.
        """
        powers = self._powers
        own, other = self.point, self.point_of(values)
        unit = np.where(powers == 0, 1.0, powers)
        mean = np.log(share * np.exp((own - other) / unit) + 1 - share) * unit
        return other + np.where(powers == 0, share * (own - other), mean)


class Minimum(NamedTuple):
    """What `minimize_cost` finds."""

    point: Array
    distance: float  # from the start, in standard errors
    standard_errors: Array  # of the point's coordinates


def minimize_cost(
    cost_at: Callable[[Array], float],
    derivatives: Callable[[Array], Derivatives],
    start: Coordinates,
) -> Minimum:
    """Return the point of least cost within the bounds.

    The method is projected Newton. Each call of the two functions is a pass over the rows.
    """
    point = start.point
    low, high = start.bounds()
    distance = 0.0
    for _ in range(_MAX_STEPS):
        cost, gradient, hessian = derivatives(point)
        if not np.isfinite(hessian).all():
            break
        # A coordinate stays fixed if it is at a bound, and the gradient points out of the range.
        is_free = np.where(gradient > 0, point > low + _BOUND_MARGIN, point < high - _BOUND_MARGIN)
        eigenvalues, eigenvectors = np.linalg.eigh(hessian * np.outer(is_free, is_free))
        step = -eigenvectors @ (
            eigenvectors.T
            @ (gradient * is_free)
            / np.maximum(np.abs(eigenvalues), _LEAST_CURVATURE)
        )
        length = math.sqrt(max(-float(step @ gradient), 0.0))
        step /= max(np.abs(step).max() / _MAX_STEP, 1.0)
        for halvings in range(_MAX_HALVINGS):
            trial = np.clip(point + step / 2**halvings, low, high)
            if length < _SHORT_STEP:
                return Minimum(trial, distance + length, _standard_errors(hessian))
            if cost_at(trial) < cost:
                break
        else:
            break
        point = trial
        distance += length
    return Minimum(point, distance, _standard_errors(hessian))


def _standard_errors(hessian: Array) -> Array:
    """Return each coordinate's standard error, which is at most about 1 where the cost is flat."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(hessian, posinf=0.0, neginf=0.0))
    return np.sqrt(eigenvectors**2 @ (1 / np.maximum(eigenvalues, 1.0)))


def stencil(size: int) -> Array:
    """Return the shifts of a point from which `differences` takes the derivatives.

    They are a step up each coordinate, a step down each, a step up each pair, and no step.
    """
    steps = DIFFERENCE * np.eye(size)
    corners = (steps[i] + steps[j] for i, j in combinations(range(size), 2))
    return np.array([*steps, *-steps, *corners, np.zeros(size)])


@cache
def differences(size: int) -> tuple[Array, Array]:
    """Return the matrices that turn costs at the `stencil` into a gradient and a flat Hessian."""
    costs = np.eye(len(stencil(size)))
    above, below, corners, (middle,) = np.split(costs, [size, 2 * size, -1])
    hessian = np.eye(size)[..., None] * (above + below - 2 * middle)
    for (i, j), corner in zip(combinations(range(size), 2), corners, strict=True):
        hessian[i, j] = hessian[j, i] = corner - above[i] - above[j] + middle
    return (above - below) / (2 * DIFFERENCE), hessian.reshape(size**2, -1) / DIFFERENCE**2
