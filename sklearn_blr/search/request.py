"""Check the arguments of `minimize` and `approximate`, before anything is evaluated."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from scipy.optimize import Bounds, OptimizeWarning

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.search.domain import Domain
from sklearn_blr.search.function import Callables

# The most variables. Each minimum gets a full covariance matrix, which takes 8 MB at this size.
MAX_DIMENSIONS = 1000
_DIFFERENCE_SCHEMES = ("2-point", "3-point", "cs")
# A bound beyond this counts as infinite, because the distance between bounds could overflow.
_MAX_FINITE_BOUND = 1e300


@dataclass(frozen=True)
class Options:
    """The checked constructor parameters of `BLRMixtureOptimizer`. None stands for "auto"."""

    n_components: int | None
    learn_weights: bool | None
    learning_rate: float | None
    temperature: float | None
    max_iter: int | None
    tol: float | None
    rng: np.random.Generator
    verbose: bool


def read_callables(
    name: str, fun: Any, args: Any, jac: Any, hess: Any, hessp: Any, vectorized: Any
) -> Callables:
    """Check the user's function, which errors call `name`, and its derivatives."""
    if not callable(fun):
        raise ValueError(f"{name} must be a function; got {fun!r:.60}.")
    if not isinstance(vectorized, bool | np.bool_):
        raise ValueError(f"vectorized must be True or False; got {vectorized!r:.60}.")
    returns_gradient = isinstance(jac, bool | np.bool_) and bool(jac)
    return Callables(
        fun=fun,
        args=args if isinstance(args, tuple) else (args,),
        jac=returns_gradient or _derivative("jac", jac) or False,
        hess=_derivative("hess", hess),
        hessp=_derivative("hessp", hessp),
        vectorized=bool(vectorized),
        name=name,
    )


def _derivative(name: str, value: Any) -> Callable[..., Any] | None:
    """Return the derivative's function, or None. SciPy's difference schemes count as None."""
    if callable(value):
        function: Callable[..., Any] = value
        return function
    if value is None or value is False or (isinstance(value, str) and value in _DIFFERENCE_SCHEMES):
        return None
    raise ValueError(f"{name} must be a function or None; got {value!r:.60}.")


def refuse_constraints(constraints: Any) -> None:
    """Raise a ValueError unless `constraints` is None or empty, as SciPy passes by default."""
    if constraints is not None and not (isinstance(constraints, tuple | list) and not constraints):
        raise ValueError(
            "constraints are not supported. Use bounds, or let fun return inf where a point is "
            "not allowed."
        )


def warn_of_unknown(options: dict[str, Any]) -> None:
    """Warn of ignored options, with SciPy's category and first words so that filters match."""
    if options:
        warn_caller(
            f"Unknown solver options: {', '.join(options)}. They are ignored. This method takes "
            "maxiter, maxfev, tol, disp and vectorized.",
            OptimizeWarning,
        )


def read_budget(maxfev: Any, default: int) -> int:
    return default if maxfev is None else read_count("maxfev", maxfev)


def read_count(name: str, value: Any) -> int:
    """Return `value` as a positive integer. A whole float, such as 1e5, is accepted."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 1 <= value < math.inf and value % 1 == 0):
        raise ValueError(f"{name} must be None or a positive integer; got {value!r:.60}.")
    return int(value)


def read_domain(x0: Any, bounds: Any) -> Domain:
    """Check `x0` and `bounds`. A start outside the bounds is moved onto them, as in SciPy."""
    if x0 is None and bounds is None:
        raise ValueError("Give x0, bounds or both, to say where the search should look.")
    start = None if x0 is None else _read_start(x0)
    lower, upper = _read_bounds([(None, None)] if bounds is None else bounds)
    if start is not None:
        if lower.size not in (1, start.size):
            raise ValueError(
                f"bounds has {lower.size} pairs, but x0 has {start.size} numbers. Give one "
                "(low, high) pair for each."
            )
        lower, upper = (np.broadcast_to(edge, start.shape).copy() for edge in (lower, upper))
        start = np.clip(start, lower, upper)
    elif (unbounded := np.flatnonzero(np.isinf(upper - lower))).size:
        raise ValueError(f"bounds[{unbounded[0]}] is not finite. Give x0 too, or finite bounds.")
    if lower.size > MAX_DIMENSIONS:
        raise ValueError(
            f"There are {lower.size} variables, and the limit is {MAX_DIMENSIONS}. For a single "
            "minimum, use scipy.optimize.minimize(method='L-BFGS-B')."
        )
    if np.all(lower == upper):
        raise ValueError("bounds fix every variable. Give at least one a low below its high.")
    return Domain(lower, upper, start)


def _real_array(value: Any) -> Array | None:
    """Return `value` as a float array, or None if it cannot be converted."""
    try:
        array = np.asarray(to_host(value))
        return array.astype(np.float64) if array.dtype.kind in "biufO" else None
    except (TypeError, ValueError):
        return None


def _read_start(x0: Any) -> Array:
    start = _real_array(x0)
    if start is None or start.ndim > 1 or not start.size or not np.isfinite(start).all():
        raise ValueError(f"x0 must be one point, a flat list of finite numbers; got {x0!r:.60}.")
    return np.atleast_1d(start)


def _read_bounds(bounds: Any) -> tuple[Array, Array]:
    """Return the lower and upper bounds as arrays, with infinity where a bound is None."""
    given = np.column_stack([bounds.lb, bounds.ub]) if isinstance(bounds, Bounds) else bounds
    pairs = _real_array(given)
    if pairs is None or pairs.ndim != 2 or pairs.shape[1] != 2 or not pairs.size:
        raise ValueError(
            "bounds must hold a (low, high) pair for each variable, such as [(0, 1), (-5, None)], "
            f"or be a scipy.optimize.Bounds; got {bounds!r:.60}."
        )
    is_open = np.equal(np.asarray(to_host(given)), np.array(None))
    pairs = np.where(is_open, [-math.inf, math.inf], pairs)
    lower, upper = np.where(
        np.abs(pairs) > _MAX_FINITE_BOUND, np.copysign(math.inf, pairs), pairs
    ).T
    (wrong,) = np.nonzero(~(lower <= upper) | (lower == math.inf) | (upper == -math.inf))
    if wrong.size:
        index = wrong[0]
        raise ValueError(
            f"bounds[{index}] is ({lower[index]:g}, {upper[index]:g}), which holds no number. Give "
            "(low, high) with low <= high."
        )
    return lower, upper
