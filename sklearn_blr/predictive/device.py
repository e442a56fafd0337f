"""Run a distribution's methods on the GPU that holds its arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def on_own_device(method: F) -> F:
    """Make the device of ``self._device`` current during the call.

    CuPy computes on the current GPU, and a distribution outlives the prediction that made its GPU
    current. Every public method that computes needs this decorator.
    """

    @wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._device.active():
            return method(self, *args, **kwargs)

    return cast(F, wrapper)
