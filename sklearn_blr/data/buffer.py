"""The recent rows of a stream, which are kept in memory until they join its summary."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from sklearn_blr.backend import HOST, Array, Device, as_float, is_sparse, to_host
from sklearn_blr.data import Rows

# The size of the buffer, or twice the features if that is more. A larger buffer comes closer to
# `fit`, but makes each refit slower.
BUFFER_ROWS = 1024
# A squared loss's summary is exact, so a small buffer loses nothing.
_EXACT_BUFFER_ROWS = 128
_MAX_ENTRIES = 2**23  # Past this many entries of X, the buffer is full however few its rows are.
_MAX_BATCHES = 16  # More are joined into one, so that handling them does not slow each call.


def is_full(batches: Sequence[Rows], *, is_exact: bool) -> bool:
    """Return whether these batches fill the buffer."""
    n_rows, n_features = sum(rows.n_rows for rows in batches), batches[0].X.shape[1]
    capacity = max(_EXACT_BUFFER_ROWS if is_exact else BUFFER_ROWS, 2 * n_features)
    return n_rows >= capacity or sum(map(_n_entries, batches)) >= _MAX_ENTRIES


def is_large(rows: Rows) -> bool:
    """Return whether one batch is too large for a copy of it to be kept for a while."""
    return rows.n_rows > 4 * BUFFER_ROWS or _n_entries(rows) >= _MAX_ENTRIES


def _n_entries(rows: Rows) -> int:
    return rows.n_entries or rows.n_rows * rows.X.shape[1]


def appended(batches: Sequence[Rows], rows: Rows) -> tuple[Rows, ...]:
    """Return the batches and a host copy of the `rows`, as the caller may reuse its arrays."""
    batches = (*batches, rows.mapped(lambda part: to_host(part).copy()))
    return batches if len(batches) <= _MAX_BATCHES else (joined(batches, HOST),)


def joined(batches: Sequence[Rows], device: Device) -> Rows:
    """Concatenate batches of rows, and move them to `device`."""

    def join(values: Sequence[Array]) -> Array:
        if values[0] is None:
            return None
        if len(values) == 1:
            return device.move_if_room(values[0])
        if any(map(is_sparse, values)):
            matrices = [sparse.csr_array(to_host(part)) for part in values]
            return device.move_if_room(sparse.vstack(matrices, format="csr"))
        *kept, newest = values  # Only the newest can be on a device.
        blocks = np.concatenate(kept), newest
        return device.xp.concat([as_float(device.move(block)) for block in blocks])

    if any(rows.is_weighted for rows in batches):
        batches = [replace(rows, weight=rows.batch(slice(None)).weight) for rows in batches]
    return Rows(*map(join, zip(*(rows.parts for rows in batches), strict=True)))
