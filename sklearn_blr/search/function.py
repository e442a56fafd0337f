"""Call the user's function in unit coordinates, check its results, and enforce the budget."""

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
    """Raised when a batch has more points than the budget allows. None of them is evaluated."""


@dataclass(frozen=True)
class Callables:
    """The user's function and its derivatives, as `scipy.optimize.minimize` takes them.

    The search minimises `sign` times `fun`. Error messages refer to `fun` by `name`.
    """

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
    """The function to minimise, with counts of its calls and the best point seen.

    At most `limit` points are evaluated. A value that is not finite, or is at least `ceiling`, is
    returned as infinity. The user's code runs on `device`, but all results are NumPy arrays.
    """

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
        """The number of points that may still be evaluated."""
        return max(self.limit - self.n_values, 0)

    @property
    def has_gradient(self) -> bool:
        return bool(self.callables.jac)

    @property
    def has_hessian(self) -> bool:
        return bool(self.callables.hess or self.callables.hessp)

    @contextmanager
    def reserving(self, count: int) -> Iterator[None]:
        """Lower the budget by `count` evaluations within a ``with`` block."""
        self.limit -= count
        try:
            yield
        finally:
            self.limit += count

    def values(self, points: Array) -> Array:
        """Return the values at `points`, ``(..., d)``, which must lie within the bounds."""
        return self.evaluate(points, gradients=False)[0]

    def evaluate(self, points: Array, *, gradients: bool) -> tuple[Array, Array]:
        """Return the values, and the gradients or None. Each point counts as one evaluation."""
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
                values, derivatives = self._call(x, gradients)
            else:
                values, derivatives = zip(*[self._call(row, gradients) for row in x], strict=True)
        values = self.callables.sign * np.asarray(values)
        values[~np.isfinite(values) | (values >= self.ceiling)] = math.inf
        if values[lowest := values.argmin()] < self.best_value:
            self.best_value = float(values[lowest])
            self.best_point = flat[lowest].copy()
        if not gradients:
            return values.reshape(points.shape[:-1]), None
        derivatives = np.asarray(derivatives)[:, self.domain.free] * (
            self.callables.sign * self.domain.scale
        )
        return values.reshape(points.shape[:-1]), derivatives.reshape(points.shape)

    def _run(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """Call the user's code on copies of the arrays, so that it may overwrite them."""
        copies = [x.copy() for x in arrays]
        # On the host, moving would change nothing, but would take longer than a cheap function.
        if not self.device.is_host:
            copies = [self.device.move(x) for x in copies]
        return function(*copies, *self.callables.args)

    def _call(self, x: Array, gradients: bool) -> tuple[Any, Any]:
        """Return the checked value, and the gradient or None, at one point or a batch."""
        name, jac = self.callables.name, self.callables.jac
        value = self._run(self.callables.fun, x)
        gradient = None
        if jac is True:
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise ValueError(f"With jac=True, {name} must return (value, gradient).")
            value, gradient = value
        if not (x.ndim == 1 and isinstance(value, float)):
            value = _checked_array(value, x.shape[:-1], name, x)
        if not gradients:
            return value, None
        if callable(jac):
            undefined = x.ndim == 1 and not math.isfinite(value)
            gradient = np.zeros_like(x) if undefined else self._run(jac, x)
        return value, _checked_array(gradient, x.shape, "jac", x)

    def hessian(self, point: Array) -> Array:
        """Return the Hessian ``(d, d)`` at one point, from the user's `hess` or `hessp`."""
        x = self.domain.to_user(point)
        hess, hessp = self.callables.hess, self.callables.hessp
        self.n_hessians += 1
        with np.errstate(**self._error_state), self.device.active():
            if hess is not None:
                matrix = self._run(hess, x)
                if sparse.issparse(matrix) or isinstance(matrix, LinearOperator):
                    matrix = matrix @ np.eye(matrix.shape[1])
                matrix = _checked_array(matrix, (x.size, x.size), "hess", x)
            else:
                assert hessp is not None
                products = [self._run(hessp, x, axis) for axis in np.eye(x.size)]
                matrix = np.array([_checked_array(row, x.shape, "hessp", x) for row in products])
        free, scale = self.domain.free, self.domain.scale
        return self.callables.sign * matrix[np.ix_(free, free)] * np.outer(scale, scale)


def _checked_array(result: Any, shape: tuple[int, ...], name: str, x: Array) -> Array:
    """Return `result` as a new float array of `shape`, ignoring any axes of length 1."""
    try:
        array = np.asarray(to_host(result))
    except ValueError:  # NumPy refuses a ragged sequence.
        array = np.asarray(None)
    is_real = array.dtype.kind in "biuf"
    if is_real and array.squeeze().shape == tuple(length for length in shape if length != 1):
        return array.astype(np.float64).reshape(shape)
    wanted = f"real numbers of shape {shape}" if shape else "one real number"
    got = f"shape {array.shape}" if is_real else f"{type(result).__name__} {result!r:.60}"
    advice = " Set vectorized=False if it takes one point at a time." if x.ndim == 2 else ""
    raise ValueError(f"{name} must return {wanted} for x of shape {x.shape}; got {got}.{advice}")
