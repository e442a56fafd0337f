"""Arrays, devices and numerical routines. Only this package tells NumPy arrays from CuPy's."""

from sklearn_blr.backend.arrays import (
    HOST,
    Array,
    Device,
    as_float,
    clip,
    constant,
    device_of,
    is_device_array,
    is_sparse,
    like,
    namespace,
    read_back,
    resolve_device,
    scaled_columns,
    to_host,
)

__all__ = [
    "HOST",
    "Array",
    "Device",
    "as_float",
    "clip",
    "constant",
    "device_of",
    "is_device_array",
    "is_sparse",
    "like",
    "namespace",
    "read_back",
    "resolve_device",
    "scaled_columns",
    "to_host",
]
