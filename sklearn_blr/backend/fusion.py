"""Run elementwise arithmetic as one GPU kernel, from the source that NumPy runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import array_api_compat as compat

from sklearn_blr.backend.arrays import Array

F = TypeVar("F", bound=Callable[..., Any])


def fused(function: F) -> F:
    """Make `cupy.fuse` compile `function` if its first argument is a CuPy array.

    The function takes arrays that broadcast, does only elementwise arithmetic, and returns arrays
    of their common shape. Unfused, each operation would pass over the GPU's memory once.
    """

    @cache
    def kernel() -> Any:
        import cupy

        return cupy.fuse(function)

    @wraps(function)
    def dispatched(*arrays: Array) -> Any:
        return (kernel() if compat.is_cupy_array(arrays[0]) else function)(*arrays)

    return cast(F, dispatched)
