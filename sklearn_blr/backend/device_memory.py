"""Measure a GPU's free memory, and copy arrays from the host into it."""

from __future__ import annotations

import math
from typing import Any

import array_api_compat as compat
import numpy as np

# Arrays of more bytes than this are uploaded without pinned host memory. `cupy.asarray` pins a
# buffer, rounded up to a power of two, and then keeps it. In return the host does not wait for the
# GPU, which matters only for the small arrays of each step.
_MAX_PINNED_BYTES = 2**20
# An array that must first be made contiguous or converted is uploaded in pieces of at most this
# many bytes, so that a memory-mapped file is never loaded whole.
_PIECE_BYTES = 2**24
# The fraction of free memory that one block is sized for. The fraction is small because estimates
# leave out temporary arrays, which take several times as much, and because the pool fragments.
_WORK_SHARE = 1 / 16
# The fewest bytes that a block is shrunk to. Smaller blocks would need more kernel launches, and
# would save no more than the pool loses to fragmentation.
_MIN_WORK_BYTES = 2**20


def free_bytes(xp: Any, device: Any) -> float:
    """Return the bytes that CuPy can allocate on `device`, or infinity for other libraries."""
    if not compat.is_cupy_namespace(xp):
        return math.inf
    import cupy

    with cupy.cuda.Device(device.id):  # A memory pool reports on the current device.
        free = device.mem_info[0]
        pool = getattr(cupy.cuda.get_allocator(), "__self__", None)
        if not isinstance(pool, cupy.cuda.MemoryPool):
            return free
        limit = pool.get_limit() or math.inf
        return max(min(free + pool.free_bytes(), limit - pool.used_bytes()), 0)


def work_bytes(xp: Any, device: Any, wanted: int) -> int:
    """Return the working memory for one block: the `wanted` bytes, or fewer if memory is short."""
    if wanted <= _MIN_WORK_BYTES:
        return wanted
    available = max(_WORK_SHARE * free_bytes(xp, device), _MIN_WORK_BYTES)
    # A power of two keeps the blocks, and so the rounding of sums, the same from pass to pass.
    return wanted if available >= wanted else 2 ** int(math.log2(available))


def upload(values: Any, xp: Any, device: Any, dtype: Any = None) -> Any:
    """Return ``xp.asarray(values)`` on `device`, without pinning host memory for a large array."""
    if xp is np or not (
        isinstance(values, np.ndarray)
        and values.nbytes > _MAX_PINNED_BYTES
        and compat.is_cupy_namespace(xp)
    ):
        return xp.asarray(values, dtype=dtype, device=device)
    by_column = abs(values.strides[0]) < abs(values.strides[-1])
    dtype = values.dtype.newbyteorder("=") if dtype is None else dtype
    import cupy

    with cupy.cuda.Device(device.id):
        result = cupy.empty(values.shape, dtype, order="F" if by_column else "C")
        _fill(*((result.T, values.T) if by_column else (result, values)))
    return result


def _fill(target: Any, values: Any) -> None:
    """Copy host `values` into a C-contiguous CuPy array of the same shape."""
    is_ready = values.flags.c_contiguous and values.dtype == target.dtype
    if is_ready or target.nbytes <= _PIECE_BYTES:
        target.set(np.ascontiguousarray(values, dtype=target.dtype))
    elif half := len(values) // 2:
        _fill(target[:half], values[:half])
        _fill(target[half:], values[half:])
    else:
        _fill(target[0], values[0])
