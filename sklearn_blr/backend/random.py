"""Random numbers. All but long vectors are drawn on the host, so a seed means the same anywhere."""

from __future__ import annotations

from typing import Any, TypeAlias

import array_api_compat as compat
import numpy as np

from sklearn_blr.backend.arrays import Array, clip, like

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None

_LONG_VECTOR = 2**14  # From here the host would take longer to draw than a GPU to take a step.


def generator(random_state: Seed) -> np.random.Generator:
    """Return the generator that a `random_state` parameter stands for.

    As in scikit-learn, None draws from NumPy's global state, which `numpy.random.seed` sets. That
    state only advances if something is drawn, so a deterministic fit leaves it alone.
    """
    if random_state is None:
        return np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]
    if isinstance(random_state, np.random.RandomState):
        random_state = int(random_state.randint(2**31 - 1))
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "random_state must be None, a non-negative integer, a RandomState or a Generator; "
            f"got {random_state!r}."
        ) from error


def generator_for(rng: np.random.Generator, reference: Array) -> Any:
    """For many draws like the vector `reference`: `rng`, or one on the GPU that it seeds."""
    if not compat.is_cupy_array(reference) or reference.shape[0] < _LONG_VECTOR:
        return rng
    import cupy

    return cupy.random.default_rng(int(rng.integers(2**63)))


def normal_like(rng: Any, reference: Array) -> Array:
    """Standard normal draws with the shape, dtype and device of the vector `reference`.

    Box and Muller's transform vectorises, and so takes a third of the time of NumPy's ziggurat.
    """
    if not isinstance(rng, np.random.Generator):
        return rng.standard_normal(reference.shape, dtype=reference.dtype)
    (size,) = reference.shape
    area, turn = rng.random((2, -(-size // 2)), dtype=np.float32)
    radius, angle = np.sqrt(-2 * np.log(1 - area)), 2 * np.pi * turn
    return like(np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size], reference)


def uniform_like(rng: Any, reference: Array) -> Array:
    """As `normal_like`, in the open interval (0, 1)."""
    draws = rng.random(reference.shape, dtype=np.float32)
    return like(clip(draws, 2.0**-25, 1 - 2.0**-24), reference)
