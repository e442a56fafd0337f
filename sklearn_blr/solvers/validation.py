"""Check the parameters of a solver object.

A parameter name means the same in every solver, so there is one check for each name. The exception
is `SGD.preconditioner`, whose shape can be checked only once the number of weights is known.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from sklearn.base import BaseEstimator

from sklearn_blr.backend import checks
from sklearn_blr.solvers.minibatch.epochs import SCHEDULES

# The range of `VON.n_points`. Fewer points integrate a softmax too coarsely, and the work for each
# row grows in proportion to their number.
_MIN_POINTS = 16
_MAX_POINTS = 2**16


def check_solver_parameters(solver: BaseEstimator) -> None:
    """Raise a `ValueError` that names the first invalid parameter of `solver`.

    Valid numbers are converted to Python's own types in place, so pass a clone of a user's object.
    """
    for name, check in _CHECKS.items():
        if hasattr(solver, name):
            setattr(solver, name, check(f"solver__{name}", getattr(solver, name)))


def _auto_or_share(name: str, value: Any) -> float | str:
    return value if checks.is_auto(value) else checks.share(name, value, "'auto', or ")


def _auto_or_positive(name: str, value: Any) -> float | str:
    return checks.auto_or_positive(name, value) or "auto"


def _none_or_positive(name: str, value: Any) -> float | None:
    return None if value is None else checks.positive(name, value, "None or ")


def _n_points(name: str, value: Any) -> int | str:
    count = checks.auto_or_count(name, value)
    if count is not None and not (_MIN_POINTS <= count <= _MAX_POINTS and count.bit_count() == 1):
        raise ValueError(
            f"{name} must be 'auto' or a power of two from {_MIN_POINTS} to {_MAX_POINTS}; "
            f"got {value!r}."
        )
    return count or "auto"


# Each check takes the parameter's name, for its message, and the value. It returns the value.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "curvature_decay": _auto_or_share,
    "dropout_rate": checks.share,
    "epsilon": checks.positive,
    "initial_curvature": checks.positive,
    "initial_precision": checks.positive,
    "max_step": _none_or_positive,
    "momentum": checks.share,
    "n_points": _n_points,
    "n_samples": checks.count,
    "radius": _auto_or_positive,
    "relaxation": checks.positive,
    "spread": _auto_or_positive,
    "schedule": partial(checks.one_of, SCHEDULES),
}
