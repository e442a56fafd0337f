"""Where arrays live, and how they move."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import array_api_compat as compat
import numpy as np
from scipy import sparse

Array: TypeAlias = Any


def is_device_array(x: object) -> bool:
    """Whether `x` is computed on in its own library. All else is converted to NumPy."""
    if isinstance(x, np.ndarray):
        return False
    return compat.is_cupy_array(x) or type(x).__module__.startswith("array_api_strict")


def namespace(x: Array) -> Any:
    # NumPy 2 follows the standard itself, and the wrappers cost as much as a small operation.
    return compat.array_namespace(x) if is_device_array(x) else np


def to_host(x: Any) -> Any:
    """A device array as a NumPy array; anything else as it is."""
    if not is_device_array(x):
        return x
    return x.get() if compat.is_cupy_array(x) else np.from_dlpack(x).copy()


@dataclass(frozen=True)
class Place:
    """An array library and one of its devices."""

    xp: Any
    device: Any

    @property
    def is_host(self) -> bool:
        return self.xp is np

    def move(self, x: Array) -> Array:
        """`x` in this place, copied only if it lives elsewhere."""
        if is_device_array(x) and place_of(x) == self:
            return x
        return self.xp.asarray(to_host(x), device=self.device)

    def active(self) -> AbstractContextManager[Any]:
        """CuPy launches kernels on the current device, wherever their operands live."""
        if compat.is_cupy_namespace(self.xp):
            return type(self.device)(self.device.id)  # Device objects are not thread-safe.
        return nullcontext()


HOST = Place(np, "cpu")


def place_of(x: Array) -> Place:
    return Place(namespace(x), compat.device(x)) if is_device_array(x) else HOST


def like(values: Any, reference: Array) -> Array:
    """Host values with the library, device and dtype of `reference`."""
    place = place_of(reference)
    return place.xp.asarray(values, dtype=reference.dtype, device=place.device)


def as_float(x: Array, dtype: str = "float64") -> Array:
    xp = namespace(x)
    return xp.astype(x, getattr(xp, dtype), copy=False)


def resolve_device(device: object, X: Array) -> Place:
    """The place that an estimator's `device` parameter asks for."""
    if device is None:
        return place_of(X)
    if not isinstance(device, str) or not re.fullmatch(r"cpu|auto|cuda(:\d+)?", device):
        raise ValueError(f"device must be None, 'cpu', 'auto', 'cuda' or 'cuda:N'; got {device!r}.")
    if device == "cpu":
        return HOST
    if compat.is_cupy_array(X) and ":" not in device:
        return place_of(X)
    try:
        return _gpu(device)
    except ValueError:
        if device == "auto":
            return place_of(X)
        raise


def _gpu(device: str) -> Place:
    try:
        import cupy
    except ImportError as error:
        raise ValueError(
            f"device={device!r} needs a GPU and CuPy, which is not installed. Install this "
            "package's 'cuda12' or 'cuda13' extra, or use device='cpu'."
        ) from error
    count = cupy.cuda.runtime.getDeviceCount() if cupy.is_available() else 0
    index = int(device.partition(":")[2] or 0)
    if index >= count:
        raise ValueError(
            f"device={device!r} needs a GPU that is not there: CuPy finds {count}. "
            "Use device='cpu' or device='auto'."
        )
    from array_api_compat import cupy as xp

    return Place(xp, cupy.cuda.Device(index if ":" in device else None))


def scaled_columns(X: Array, center: Array, scale: Array, *, ones: bool, dtype: str) -> Array:
    """``(X - center) / scale`` as a dense array in the place of `center`, then a column of ones.

    The subtraction is in float64 whatever `dtype` is, so large offsets cost no digits.
    """
    place = place_of(center)
    xp = place.xp
    if sparse.issparse(X):
        X = X.toarray()
    n_rows, n_columns = X.shape
    if not place.is_host:
        scaled = as_float((as_float(place.move(X)) - center) / scale, dtype)
        extra = xp.ones((n_rows, int(ones)), dtype=scaled.dtype, device=place.device)
        return xp.concat([scaled, extra], axis=1)
    # The same without temporaries, in the memory order of X.
    by_column = abs(X.strides[0]) < abs(X.strides[1])
    out = np.empty((n_rows, n_columns + ones), dtype=dtype, order="F" if by_column else "C")
    np.subtract(X, center, out=out[:, :n_columns], casting="unsafe")
    out[:, n_columns:] = 1
    factor = np.ones(n_columns + ones, dtype=dtype)
    factor[:n_columns] = 1 / scale
    out *= factor
    return out
