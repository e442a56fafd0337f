"""Run a distribution's methods on the GPU that holds its arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def on_own_device(method: F) -> F:
    """Make ``self._device`` the current device while the method runs.

    CuPy computes on the current GPU. A distribution's methods are called after the prediction has
    returned, when another GPU may be current. Every public method that computes needs this
    decorator.
    """

    @wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._device.active():
            return method(self, *args, **kwargs)

    return cast(F, wrapper)
