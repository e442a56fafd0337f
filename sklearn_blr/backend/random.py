"""Random numbers are drawn on the host, so a seed means the same on every device."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from sklearn_blr.backend.arrays import Array, like

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None


def generator(random_state: Seed) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):
        random_state = int(random_state.randint(2**31 - 1))
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "random_state must be None, a non-negative integer, a RandomState or a Generator; "
            f"got {random_state!r}."
        ) from error


def normal_like(rng: np.random.Generator, reference: Array) -> Array:
    """Standard normal draws with the shape, dtype and device of the vector `reference`.

    Box and Muller's transform vectorises, and so takes a third of the time of NumPy's ziggurat.
    """
    (size,) = reference.shape
    area, turn = rng.random((2, -(-size // 2)), dtype=np.float32)
    radius, angle = np.sqrt(-2 * np.log(1 - area)), 2 * np.pi * turn
    return like(np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size], reference)


def uniform_like(rng: np.random.Generator, reference: Array) -> Array:
    """As `normal_like`, in the open interval (0, 1)."""
    return like(np.maximum(rng.random(reference.shape, dtype=np.float32), 2.0**-25), reference)
