"""Keep glibc from returning a task's temporary arrays to the system after every block.

Dask starts its workers with `MALLOC_TRIM_THRESHOLD_` set, so that freed memory is returned at once.
Each block then pays for fresh pages, which about doubles the time of a pass.
"""

from __future__ import annotations

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

# The numbers by which `mallopt` knows its settings, and the variables that set them at the start.
_SETTINGS = {-1: "MALLOC_TRIM_THRESHOLD_", -3: "MALLOC_MMAP_THRESHOLD_"}
_DEFAULT_BYTES = 2**17  # of both settings
# While a task runs, the heap keeps this many free bytes, and serves arrays of up to this many.
# They are the largest values to which glibc raises the settings by itself.
_TASK_BYTES = {-1: 2**26, -3: 2**25}

_lock = threading.Lock()
_running = set[object]()


@cache
def _glibc() -> Any:
    """Return glibc if the environment has turned off its own tuning, and otherwise None."""
    is_set = os.environ.get(_SETTINGS[-1], "").isdigit()
    return ctypes.CDLL(None) if is_set and platform.libc_ver()[0] == "glibc" else None


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Reuse freed memory within the context. The last one to end restores the settings."""
    if (libc := _glibc()) is None:
        yield
        return
    given = {key: os.environ.get(name, "") for key, name in _SETTINGS.items()}
    original = {key: int(text) if text.isdigit() else _DEFAULT_BYTES for key, text in given.items()}
    with _lock:
        _running.add(token := object())
        for key, size in _TASK_BYTES.items():
            libc.mallopt(key, ctypes.c_int(min(max(size, original[key]), 2**31 - 1)))
    try:
        yield
    finally:
        with _lock:
            _running.remove(token)
            if not _running:
                for key, size in original.items():
                    libc.mallopt(key, ctypes.c_int(min(size, 2**31 - 1)))
                libc.malloc_trim(ctypes.c_size_t(original[-1]))
