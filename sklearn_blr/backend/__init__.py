"""The array-API shim: the only code that knows whether an array is NumPy's or CuPy's."""

from sklearn_blr.backend.arrays import (
    HOST,
    Array,
    Place,
    as_float,
    clip,
    is_device_array,
    is_sparse,
    like,
    namespace,
    place_of,
    read_back,
    resolve_device,
    scaled_columns,
    to_host,
)

__all__ = [
    "HOST",
    "Array",
    "Place",
    "as_float",
    "clip",
    "is_device_array",
    "is_sparse",
    "like",
    "namespace",
    "place_of",
    "read_back",
    "resolve_device",
    "scaled_columns",
    "to_host",
]
