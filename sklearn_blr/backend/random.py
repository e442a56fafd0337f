"""Draw random numbers.

All but long vectors are drawn on the host, so that a seed gives the same numbers on any device.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import array_api_compat as compat
import numpy as np

from sklearn_blr.backend.arrays import Array, clip, like

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None

# Vectors with at least this many entries are drawn on the GPU that holds them. The host would take
# longer to draw them than the GPU takes for a step.
_LONG_VECTOR = 2**14


def generator(random_state: Seed) -> np.random.Generator:
    """Return the generator that a `random_state` parameter stands for.

    As in scikit-learn, None draws from NumPy's global state, which `numpy.random.seed` sets. That
    state only supplies a seed. The global bit generator has no seed sequence once it is seeded, and
    both `Generator.spawn` and SciPy's quasi-random engines need one.
    """
    if random_state is None:
        random_state = int(_global_generator().integers(2**63))
    if isinstance(random_state, np.random.RandomState):
        random_state = int(random_state.randint(2**31 - 1))
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "random_state must be None, a non-negative integer, a RandomState or a Generator; "
            f"got {random_state!r}."
        ) from error


def generator_if_needed(random_state: Seed) -> np.random.Generator:
    """Return a generator for a fit that may draw nothing.

    With None, NumPy's global state advances only when numbers are drawn, so a deterministic fit
    leaves it alone. The result may be unable to spawn. Code that spawns must take its generator
    from `generator`.
    """
    return _global_generator() if random_state is None else generator(random_state)


def _global_generator() -> np.random.Generator:
    """Return a generator that shares NumPy's global state."""
    return np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]


def generator_for(rng: np.random.Generator, reference: Array) -> Any:
    """Return the generator for repeated draws shaped like the vector `reference`.

    For a long CuPy vector, this is a GPU generator that is seeded from `rng`. Otherwise it is
    `rng`.
    """
    if not compat.is_cupy_array(reference) or reference.shape[0] < _LONG_VECTOR:
        return rng
    import cupy

    return cupy.random.default_rng(int(rng.integers(2**63)))


def normal_like(rng: Any, reference: Array) -> Array:
    """Return standard normal draws with the shape, dtype and device of the vector `reference`.

    The host uses the Box-Muller transform. That vectorises, and so takes a third of the time of
    NumPy's ziggurat method.
    """
    if not isinstance(rng, np.random.Generator):
        return rng.standard_normal(reference.shape, dtype=reference.dtype)
    (size,) = reference.shape
    radial, angular = rng.random((2, -(-size // 2)), dtype=np.float32)
    radius = np.sqrt(-2 * np.log(1 - radial))
    angle = 2 * np.pi * angular
    return like(np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size], reference)


def uniform_like(rng: Any, reference: Array) -> Array:
    """Return uniform draws in (0, 1) with the shape, dtype and device of `reference`."""
    draws = rng.random(reference.shape, dtype=np.float32)
    # The draws are multiples of 2**-24 and may be 0, whose logarithm would be infinite.
    return like(clip(draws, 2.0**-25, 1 - 2.0**-24), reference)
