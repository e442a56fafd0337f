import inspect
from abc import ABC
from typing import SupportsIndex

import array_api_strict
import numpy as np
import pytest

from sklearn_blr.backend import Device, resolve_device, to_host


class HasIndex(ABC):  # noqa: B024
    """`SupportsIndex`, but `isinstance` remembers its answer for each class."""

    @classmethod
    def __subclasshook__(cls, other):
        return issubclass(other, SupportsIndex)


@pytest.fixture
def remembered_checks(monkeypatch):
    """Let array-api-strict validate each dtype once for each device, and not for every array.

    It refuses the same operations, in about half the time.
    """
    array, dtype = type(array_api_strict.asarray(0)), type(array_api_strict.float64)
    new, equals, valid = array._new, dtype.__eq__, {}

    def quick_new(x, /, device):
        x = np.asarray(x) if isinstance(x, np.generic) else x
        if (key := (x.dtype, device)) not in valid:
            valid[key] = new(x, device=device)
        result = object.__new__(array)
        result._array, result._dtype, result._device = x, valid[key]._dtype, valid[key]._device
        return result

    def quick_equals(self, other):
        return self._np_dtype == other._np_dtype if type(other) is dtype else equals(self, other)

    # These are private names. A version that stores an array differently is left as it is.
    if set(getattr(array, "__slots__", ())) == {"_array", "_dtype", "_device", "__weakref__"}:
        monkeypatch.setattr(array, "_new", staticmethod(quick_new))
        monkeypatch.setattr(dtype, "__eq__", quick_equals)
        monkeypatch.setattr(inspect.getmodule(array), "SupportsIndex", HasIndex, raising=False)


@pytest.fixture
def strict(monkeypatch, remembered_checks):
    """array-api-strict's second device, which also answers to ``device="cuda"``."""
    device = Device(array_api_strict, array_api_strict.Device("device1"))

    def argument(x):
        assert not isinstance(x, np.ndarray), "CuPy's special functions refuse NumPy arrays."
        return to_host(x)

    monkeypatch.setattr("sklearn_blr.backend.arrays._gpu", lambda _: device)
    monkeypatch.setattr("sklearn_blr.backend.special.to_host", argument)
    return device


@pytest.fixture
def gpu():
    device = resolve_device("auto", None)
    if device.is_host:
        pytest.skip("No GPU, or no CuPy.")
    return device


@pytest.fixture(params=["strict", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("strict" if request.param == "strict" else "gpu")


@pytest.fixture
def limit_blocks(monkeypatch):
    """Call it with the most rows that a block on a device may have."""

    def limit(n_rows):
        monkeypatch.setattr("sklearn_blr.backend.blocks._DEVICE_ROW_BYTES", 2**20)
        monkeypatch.setattr("sklearn_blr.backend.blocks._DEVICE_BLOCK_BYTES", n_rows * 2**20)

    return limit


@pytest.fixture
def posterior_on_device(monkeypatch):
    """Even a small fit keeps its posterior on the device."""
    monkeypatch.setattr("sklearn_blr.inference.problem._DEVICE_ENTRIES", 0)
