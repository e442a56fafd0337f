"""Evidence halves with every `half_life` of weight that follows it."""

from __future__ import annotations

import math

from sklearn_blr.backend import Array, namespace


def kept_share(weight: float, half_life: float | None) -> float:
    return 1.0 if half_life is None else 0.5 ** (weight / half_life)


def faded(weight: Array, half_life: float | None) -> Array:
    """What consecutive rows weigh after the last. A weight's copies follow each other too."""
    if half_life is None:
        return weight
    xp, rate = namespace(weight), math.log(2) / half_life
    later = xp.sum(weight) - xp.cumulative_sum(weight)
    return xp.exp(-rate * xp.maximum(later, 0.0)) * xp.expm1(-rate * weight) / math.expm1(-rate)
