"""Where arrays live, and how they move."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import array_api_compat as compat
import numpy as np
from scipy import sparse

from sklearn_blr.backend.device_memory import free_bytes, upload
from sklearn_blr.backend.device_sparse import DeviceSparse

Array: TypeAlias = Any
T = TypeVar("T")

# Of a GPU's free memory. The rest is for the work on blocks.
_RESIDENT_SHARE = 0.6
# Rounding by this share of a standard deviation changes an interval's coverage by under 0.1%.
_HARMLESS_ROUNDING = 0.05
# Far enough inside float32's range (1e-38 to 3e38) to leave room for tails and unusual rows.
_FLOAT32_REACH = 1e30


def is_device_array(x: object) -> bool:
    """Whether `x` is computed on in its own library. All else is converted to NumPy."""
    if isinstance(x, np.ndarray):
        return False
    if isinstance(x, DeviceSparse):
        return True
    return compat.is_cupy_array(x) or type(x).__module__.startswith("array_api_strict")


def is_cupy_sparse(x: object) -> bool:
    return type(x).__module__.startswith("cupyx.scipy.sparse")


def is_sparse(x: object) -> bool:
    return not isinstance(x, np.ndarray) and (isinstance(x, DeviceSparse) or sparse.issparse(x))


def namespace(x: Array) -> Any:
    # NumPy 2 follows the standard itself, and the wrappers cost as much as a small operation.
    if not is_device_array(x):
        return np
    return compat.array_namespace(x.data if isinstance(x, DeviceSparse) else x)


def to_host(x: Any) -> Any:
    """A device array as a NumPy array; anything else as it is."""
    if not is_device_array(x):
        return x
    if isinstance(x, DeviceSparse):
        return sparse.csr_array((to_host(x.data), to_host(x.indices), x.indptr), x.shape)
    return x.get() if compat.is_cupy_array(x) else np.from_dlpack(x).copy()


def read_back(values: T) -> T:
    """A device's array, or nested tuples of them, on the host as float64, in one transfer.

    Each transfer waits until the device has finished all its work, and leaves it idle.
    """
    arrays = list(_leaves(values))
    if not (arrays and is_device_array(arrays[0])):
        return values
    xp = namespace(arrays[0])
    flat = to_host(xp.concat([xp.reshape(as_float(array), (-1,)) for array in arrays]))
    pieces = iter(np.split(flat, np.cumsum([math.prod(array.shape) for array in arrays])))

    def rebuilt(value: Any) -> Any:
        if not isinstance(value, tuple):
            return next(pieces).reshape(value.shape)
        return getattr(value, "_make", tuple)(map(rebuilt, value))

    return rebuilt(values)


def _leaves(value: Any) -> Iterator[Array]:
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


@dataclass(frozen=True)
class Device:
    """An array library and one of its devices."""

    xp: Any
    handle: Any  # the library's own object for the device

    @property
    def is_host(self) -> bool:
        return self.xp is np

    def move(self, x: Array) -> Array:
        """`x` in this place, copied only if it lives elsewhere."""
        if is_device_array(x) and device_of(x) == self:
            return x
        if is_sparse(x):
            return to_host(x) if self.is_host else DeviceSparse.of(to_host(x), self.xp, self.handle)
        return upload(to_host(x), self.xp, self.handle)

    def free_bytes(self) -> float:
        return free_bytes(self.xp, self.handle)

    def has_room(self, n_bytes: int) -> bool:
        """Whether so many more bytes can stay here, and leave enough for the work on blocks."""
        return n_bytes <= _RESIDENT_SHARE * self.free_bytes()

    def move_if_room(self, X: Array) -> Array:
        """As `move`, but the result is on the host if there is no room for X here."""
        if self.is_host or device_of(X) == self:
            return self.move(X)
        X = to_host(X)  # From another GPU it comes by way of the host in any case.
        size = 24 * X.nnz if is_sparse(X) else X.nbytes
        return self.move(X) if self.has_room(size) else X

    def active(self) -> AbstractContextManager[Any]:
        """CuPy launches kernels on the current device, wherever their operands live."""
        if compat.is_cupy_namespace(self.xp):
            return type(self.handle)(self.handle.id)  # Device objects are not thread-safe.
        return nullcontext()


HOST = Device(np, "cpu")


def device_of(x: Array) -> Device:
    if isinstance(x, np.ndarray):
        return HOST
    if isinstance(x, DeviceSparse) or is_cupy_sparse(x):
        x = x.data
    return Device(namespace(x), compat.device(x)) if is_device_array(x) else HOST


def like(values: Any, reference: Array) -> Array:
    """Host values with the library, device and dtype of `reference`."""
    device = device_of(reference)
    return upload(values, device.xp, device.handle, reference.dtype)


def as_float(x: Array, dtype: str = "float64") -> Array:
    xp = namespace(x)
    return xp.astype(x, getattr(xp, dtype), copy=False)


def suits_float32(size: float, std: float) -> bool:
    """Return whether float32 can hold values of this `size` that are known to within `std`."""
    rounding = size * float(np.finfo(np.float32).eps) / 2
    return rounding <= _HARMLESS_ROUNDING * std and 1 / _FLOAT32_REACH < size < _FLOAT32_REACH


def clip(x: Array, low: float, high: float) -> Array:
    """For work that must not wait: on CuPy, `xp.clip` indexes by masks, and reads their counts."""
    if not is_device_array(x) or compat.is_cupy_array(x):
        return x.clip(low, high)
    xp = namespace(x)
    return xp.minimum(xp.maximum(x, low), high)


def resolve_device(device: object, X: Array) -> Device:
    """The place that an estimator's `device` parameter asks for."""
    if device is None:
        return device_of(X)
    if not isinstance(device, str) or not re.fullmatch(r"cpu|auto|cuda(:\d+)?", device):
        raise ValueError(f"device must be None, 'cpu', 'auto', 'cuda' or 'cuda:N'; got {device!r}.")
    if device == "cpu":
        return HOST
    if compat.is_cupy_namespace(device_of(X).xp) and ":" not in device:
        return device_of(X)
    try:
        return _gpu(device)
    except ValueError:
        if device == "auto":
            return device_of(X)
        raise


def _gpu(device: str) -> Device:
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

    return Device(xp, cupy.cuda.Device(index if ":" in device else None))


def scaled_columns(X: Array, center: Array, scale: Array, *, ones: bool, dtype: str) -> Array:
    """``(X - center) / scale`` for a dense X, in the place of `center`, then a column of ones.

    The subtraction is in float64 whatever `dtype` is, so large offsets cost no digits.
    """
    device = device_of(center)
    xp, (n_rows, n_columns) = device.xp, X.shape
    X = X if device.is_host else device.move(X)
    if not (device.is_host or compat.is_cupy_array(X)):
        scaled = as_float((as_float(X) - center) / scale, dtype)
        extra = xp.ones((n_rows, int(ones)), dtype=scaled.dtype, device=device.handle)
        return xp.concat([scaled, extra], axis=1)
    # The same without temporaries, in the memory order of X. The standard has no `out`.
    by_column = abs(X.strides[0]) < abs(X.strides[1])
    out = xp.empty((n_rows, n_columns + ones), dtype=dtype, order="F" if by_column else "C")
    xp.subtract(X, center, out=out[:, :n_columns], casting="unsafe")
    out[:, n_columns:] = 1
    factor = xp.ones(n_columns + ones, dtype=dtype)
    factor[:n_columns] = 1 / scale
    out *= factor
    return out
