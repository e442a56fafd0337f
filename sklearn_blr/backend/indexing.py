"""Index an array on any device by positions that the host holds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sklearn_blr.backend.arrays import Array, device_of


def take(array: Array, positions: Array, axis: int) -> Array:
    """Return what `np.take` does, for `positions` of any shape."""
    device = device_of(array)
    taken = device.xp.take(array, device.move(positions.ravel()), axis=axis)
    shape = (*array.shape[:axis], *positions.shape, *array.shape[axis + 1 :])
    return device.xp.reshape(taken, shape)


def interleaved(parts: Sequence[Array], positions: Sequence[Array], axis: int) -> Array:
    """Join the `parts` along `axis`, each at its own `positions`. Together those must fill it."""
    device, order = device_of(parts[0]), np.concatenate(positions)
    if not device.is_host:  # The array API cannot assign to positions.
        return take(device.xp.concat(parts, axis=axis), np.argsort(order), axis)
    whole = np.empty((*parts[0].shape[:axis], order.size, *parts[0].shape[axis + 1 :]))
    for part, own in zip(parts, positions, strict=True):
        whole[(*[slice(None)] * axis, own)] = part
    return whole
