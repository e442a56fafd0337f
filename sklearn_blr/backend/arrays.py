"""Find the device that holds an array, and move arrays between the host and devices."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import array_api_compat as compat
import numpy as np
from scipy import sparse

from sklearn_blr.backend.device_memory import free_bytes, upload
from sklearn_blr.backend.device_sparse import DeviceSparse

Array: TypeAlias = Any
T = TypeVar("T")

# The largest fraction of a GPU's free memory that a copy of X may take. The rest is left for the
# temporary arrays of each block.
_RESIDENT_SHARE = 0.6
# The most bytes that an entry of a `DeviceSparse` takes: 8 each for its value and its column.
_SPARSE_ENTRY_BYTES = 16
# A rounding error of this many standard deviations changes an interval's coverage by under 0.1%.
_HARMLESS_ROUNDING = 0.05
# The largest magnitude to return in float32, and the inverse of the smallest. This is far enough
# inside float32's range (1e-38 to 3e38) to leave room for tails and unusual rows.
_FLOAT32_LIMIT = 1e30
# The namespace of each type of device array seen so far. Finding one takes longer than a small sum.
_NAMESPACES: dict[type, Any] = {}


def is_device_array(x: object) -> bool:
    """Return whether `x` is computed on in its own library. Other input is converted to NumPy."""
    if isinstance(x, np.ndarray):
        return False
    if isinstance(x, DeviceSparse):
        return True
    return is_cupy(x) or type(x).__module__.startswith("array_api_strict")


def is_cupy(x: object) -> bool:
    """Return whether `x` is a CuPy array, or stands for one while `cupy.fuse` traces a function."""
    return compat.is_cupy_array(x) or type(x).__module__.startswith("cupy._core")


def is_cupy_sparse(x: object) -> bool:
    return type(x).__module__.startswith("cupyx.scipy.sparse")


def is_sparse(x: object) -> bool:
    """Return whether `x` is a SciPy sparse matrix or a `DeviceSparse`."""
    return not isinstance(x, np.ndarray) and (isinstance(x, DeviceSparse) or sparse.issparse(x))


def namespace(x: Array) -> Any:
    """Return the array API namespace of `x`, which is NumPy for anything on the host."""
    # NumPy 2 follows the standard itself. array-api-compat's wrappers would add overhead.
    if not is_device_array(x):
        return np
    if is_cupy(x) and not compat.is_cupy_array(x):
        return sys.modules["cupy"]
    x = x.data if isinstance(x, DeviceSparse) else x
    if type(x) not in _NAMESPACES:
        _NAMESPACES[type(x)] = compat.array_namespace(x)
    return _NAMESPACES[type(x)]


def to_host(x: Any) -> Any:
    """Return a device array as a NumPy array or SciPy matrix, and anything else unchanged."""
    if not is_device_array(x):
        return x
    if isinstance(x, DeviceSparse):
        return x.as_scipy(to_host)
    return x.get() if compat.is_cupy_array(x) else np.from_dlpack(x).copy()


def read_back(values: T) -> T:
    """Copy a device array, or nested tuples of them, to the host in one float64 transfer.

    Each transfer waits until the device has finished all its work, so one is faster than several.
    Values that are already on the host are returned unchanged.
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
    """Yield the arrays in nested tuples, depth first."""
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


@dataclass(frozen=True)
class Device:
    """An array library and one of its devices."""

    xp: Any
    handle: Any  # The library's own object for the device.

    def __hash__(self) -> int:
        return hash(repr(self.handle))  # CuPy's own objects have no hash.

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_host:
            return resolve_device, ("cpu", None)
        if compat.is_cupy_namespace(self.xp):
            return _gpu, ("cuda",)  # A Dask worker has a GPU of its own, whichever the client's is.
        return Device, (self.xp, self.handle)

    def __deepcopy__(self, memo: Any) -> Device:
        return self  # Without this, a copy would follow `__reduce__` to the current GPU.

    @property
    def is_host(self) -> bool:
        return self.xp is np

    def move(self, x: Array) -> Array:
        """Return `x` on this device. The array is copied only if it is elsewhere."""
        if is_device_array(x) and device_of(x) == self:
            return x
        if is_sparse(x):
            return to_host(x) if self.is_host else DeviceSparse.of(to_host(x), self.xp, self.handle)
        return upload(to_host(x), self.xp, self.handle)

    def free_bytes(self) -> float:
        return free_bytes(self.xp, self.handle)

    def has_room(self, n_bytes: int) -> bool:
        """Return whether `n_bytes` more can stay here, and leave enough for temporary arrays."""
        return n_bytes <= _RESIDENT_SHARE * self.free_bytes()

    def move_if_room(self, X: Array) -> Array:
        """Return X on this device if there is room for it, and otherwise on the host."""
        if self.is_host or device_of(X) == self:
            return self.move(X)
        X = to_host(X)  # A copy from another GPU passes through the host in any case.
        size = _SPARSE_ENTRY_BYTES * X.nnz if is_sparse(X) else X.nbytes
        return self.move(X) if self.has_room(size) else X

    def active(self) -> AbstractContextManager[Any]:
        """Return a context manager that makes this device current.

        CuPy launches kernels on the current device, whichever device holds their operands.
        """
        if compat.is_cupy_namespace(self.xp):
            return type(self.handle)(self.handle.id)  # Device objects are not thread-safe.
        return nullcontext()


HOST = Device(np, "cpu")


def device_of(x: Array) -> Device:
    """Return the device that holds `x`. Anything but a device array counts as on the host."""
    if isinstance(x, np.ndarray):
        return HOST
    if isinstance(x, DeviceSparse) or is_cupy_sparse(x):
        x = x.data
    return Device(namespace(x), compat.device(x)) if is_device_array(x) else HOST


def like(values: Any, reference: Array) -> Array:
    """Return host `values` as an array with the library, device and dtype of `reference`."""
    device = device_of(reference)
    return upload(values, device.xp, device.handle, reference.dtype)


def constant(values: Array, reference: Array) -> Array:
    """Return what `like` does, for a small table that every step needs and none may change.

    It is uploaded only once.
    """
    if isinstance(reference, np.ndarray):
        return np.asarray(values, reference.dtype)
    content = np.asarray(values, np.float64).tobytes()
    return _uploaded(content, np.shape(values), device_of(reference), reference.dtype)


@lru_cache(maxsize=64)
def _uploaded(content: bytes, shape: tuple[int, ...], device: Device, dtype: Any) -> Array:
    return upload(np.frombuffer(content).reshape(shape).copy(), device.xp, device.handle, dtype)


def as_float(x: Array, dtype: str = "float64") -> Array:
    """Return `x` in the named floating-point dtype, copied only if its dtype differs."""
    xp = namespace(x)
    return xp.astype(x, getattr(xp, dtype), copy=False)


def suits_float32(size: float, std: float) -> bool:
    """Return whether float32 can hold values of this `size` that are known to within `std`."""
    rounding = size * float(np.finfo(np.float32).eps) / 2
    return rounding <= _HARMLESS_ROUNDING * std and 1 / _FLOAT32_LIMIT < size < _FLOAT32_LIMIT


def clip(x: Array, low: float, high: float) -> Array:
    """Clip `x` to ``[low, high]`` without making the host wait for a GPU.

    On CuPy, `xp.clip` indexes by boolean masks, and so reads their counts back to the host.
    """
    if not is_device_array(x) or compat.is_cupy_array(x):
        return x.clip(low, high)
    xp = namespace(x)
    return xp.minimum(xp.maximum(x, low), high)


def resolve_device(device: object, X: Array) -> Device:
    """Return the device that an estimator's `device` parameter selects for this X."""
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
    """Return the GPU named "auto", "cuda" or "cuda:N". Raise ValueError if it is unavailable."""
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
    """Return ``(X - center) / scale`` for a dense X, on the device of `center`.

    With `ones`, a column of ones is appended. The subtraction is in float64 whatever `dtype` is, so
    a large offset loses no digits.
    """
    device = device_of(center)
    xp = device.xp
    n_rows, n_columns = X.shape
    X = X if device.is_host else device.move(X)
    if not (device.is_host or compat.is_cupy_array(X)):
        scaled = as_float((as_float(X) - center) / scale, dtype)
        extra = xp.ones((n_rows, int(ones)), dtype=scaled.dtype, device=device.handle)
        return xp.concat([scaled, extra], axis=1)
    # NumPy and CuPy have an `out` argument, which avoids temporary arrays. The result takes the
    # memory order of X, so that the copy is sequential.
    by_column = abs(X.strides[0]) < abs(X.strides[1])
    out = xp.empty((n_rows, n_columns + ones), dtype=dtype, order="F" if by_column else "C")
    xp.subtract(X, center, out=out[:, :n_columns], casting="unsafe")
    out[:, n_columns:] = 1
    factor = xp.ones(n_columns + ones, dtype=dtype)
    factor[:n_columns] = 1 / scale
    out *= factor
    return out
