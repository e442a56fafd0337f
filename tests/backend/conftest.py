import array_api_strict
import numpy as np
import pytest

from sklearn_blr.backend import Device, resolve_device, to_host


@pytest.fixture
def strict(monkeypatch):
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
    monkeypatch.setattr("sklearn_blr.inference.full_batch._DEVICE_POSTERIOR_ENTRIES", 0)
