"""The user's function: counted, checked, kept within its budget, and in unit coordinates."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from sklearn_blr.backend import Array, Device, to_host
from sklearn_blr.search.domain import Domain


class BudgetSpent(Exception):
    """The points asked for are more than may still be evaluated. None of them was."""


@dataclass(frozen=True)
class Callables:
    """As in `scipy.optimize.minimize`. The loss is `sign` times `fun`, which errors call `name`."""

    fun: Callable[..., Any]
    args: tuple[Any, ...]
    jac: Callable[..., Any] | bool
    hess: Callable[..., Any] | None
    hessp: Callable[..., Any] | None
    vectorized: bool
    name: str = "fun"
    sign: float = 1.0


@dataclass
class Function:
    """What is not finite, or reaches `ceiling`, counts as infinitely bad. Results are NumPy's."""

    callables: Callables
    domain: Domain
    device: Device
    limit: int
    n_values: int = 0
    n_gradients: int = 0
    n_hessians: int = 0
    best_value: float = math.inf
    best_point: Array = None
    ceiling: float = math.inf
    # The search silences NumPy's warnings, but the user's code runs with the user's settings.
    _error_state: Any = field(default_factory=np.geterr)

    @property
    def remaining(self) -> int:
        return max(self.limit - self.n_values, 0)

    @property
    def has_gradient(self) -> bool:
        return bool(self.callables.jac)

    @property
    def has_hessian(self) -> bool:
        return bool(self.callables.hess or self.callables.hessp)

    @contextmanager
    def reserving(self, count: int) -> Iterator[None]:
        """Keep so many evaluations for later."""
        self.limit -= count
        try:
            yield
        finally:
            self.limit += count

    def values(self, points: Array) -> Array:
        """At `points` ``(..., d)``, which must lie within the bounds."""
        return self.evaluate(points, gradients=False)[0]

    def evaluate(self, points: Array, *, gradients: bool) -> tuple[Array, Array]:
        """Values, and gradients or None. A value with its gradient is one evaluation."""
        flat = points.reshape(-1, self.domain.size)
        if len(flat) > self.remaining:
            raise BudgetSpent
        if not len(flat):
            return np.empty(points.shape[:-1]), np.empty(points.shape)
        x = self.domain.to_user(flat)
        self.n_values += len(x)
        self.n_gradients += len(x) * gradients
        with np.errstate(**self._error_state), self.device.active():
            if self.callables.vectorized:
                values, slopes = self._call(x, gradients)
            else:
                values, slopes = zip(*[self._call(row, gradients) for row in x], strict=True)
        values = self.callables.sign * np.asarray(values)
        values[~np.isfinite(values) | (values >= self.ceiling)] = math.inf
        if values[lowest := values.argmin()] < self.best_value:
            self.best_value, self.best_point = float(values[lowest]), flat[lowest].copy()
        if not gradients:
            return values.reshape(points.shape[:-1]), None
        slopes = np.asarray(slopes)[:, self.domain.free] * (self.callables.sign * self.domain.scale)
        return values.reshape(points.shape[:-1]), slopes.reshape(points.shape)

    def _run(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """Each call gets its own copy, which it may overwrite."""
        return function(*(self.device.move(x.copy()) for x in arrays), *self.callables.args)

    def _call(self, x: Array, gradients: bool) -> tuple[Any, Any]:
        name, jac = self.callables.name, self.callables.jac
        value, slope = self._run(self.callables.fun, x), None
        if jac is True:
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise ValueError(f"With jac=True, {name} must return (value, gradient).")
            value, slope = value
        if not (x.ndim == 1 and isinstance(value, float)):
            value = _numbers(value, x.shape[:-1], name, x)
        if not gradients:
            return value, None
        if callable(jac):
            undefined = x.ndim == 1 and not math.isfinite(value)
            slope = np.zeros_like(x) if undefined else self._run(jac, x)
        return value, _numbers(slope, x.shape, "jac", x)

    def hessian(self, point: Array) -> Array:
        """`hess` and `hessp` take one point, even if the function is vectorised."""
        x, hess, hessp = self.domain.to_user(point), self.callables.hess, self.callables.hessp
        self.n_hessians += 1
        with np.errstate(**self._error_state), self.device.active():
            if hess is not None:
                matrix = self._run(hess, x)
                if sparse.issparse(matrix) or isinstance(matrix, LinearOperator):
                    matrix = matrix @ np.eye(matrix.shape[1])
                matrix = _numbers(matrix, (x.size, x.size), "hess", x)
            else:
                assert hessp is not None
                products = [self._run(hessp, x, axis) for axis in np.eye(x.size)]
                matrix = np.array([_numbers(row, x.shape, "hessp", x) for row in products])
        free, scale = self.domain.free, self.domain.scale
        return self.callables.sign * matrix[np.ix_(free, free)] * np.outer(scale, scale)


def _numbers(result: Any, shape: tuple[int, ...], name: str, x: Array) -> Array:
    """A copy of `result`, with `shape`. Axes of length 1 are forgiven."""
    try:
        array = np.asarray(to_host(result))
    except ValueError:  # a ragged sequence
        array = np.asarray(None)
    is_real = array.dtype.kind in "biuf"
    if is_real and array.squeeze().shape == tuple(length for length in shape if length != 1):
        return array.astype(np.float64).reshape(shape)
    wanted = f"real numbers of shape {shape}" if shape else "one real number"
    got = f"shape {array.shape}" if is_real else f"{type(result).__name__} {result!r:.60}"
    advice = " Set vectorized=False if it takes one point at a time." if x.ndim == 2 else ""
    raise ValueError(f"{name} must return {wanted} for x of shape {x.shape}; got {got}.{advice}")
