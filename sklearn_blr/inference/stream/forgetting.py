"""Evidence halves with every `half_life` of sample weight that follows it."""

from __future__ import annotations

import math

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.data import Batch
from sklearn_blr.inference.settings import Settings


def kept_share(weight: float, half_life: float | None) -> float:
    return 1.0 if half_life is None else 0.5 ** (weight / half_life)


def forgetting(batch: Batch, settings: Settings) -> tuple[float, Array]:
    """Return the share of earlier evidence that outlasts these rows, and their own faded weights.

    The copies that a sample weight stands for follow each other too. A class weight stands for no
    copies, so it does not age other rows.
    """
    if settings.half_life is None:
        return 1.0, batch.weight
    xp, rate, class_weight = namespace(batch.y), math.log(2) / settings.half_life, 1.0
    if settings.class_weights is not None:
        positive = like([weight or 1.0 for weight in settings.class_weights], batch.y)
        class_weight = xp.take(positive, xp.astype(batch.y, xp.int64))
    copies = batch.weight / class_weight
    later = xp.maximum(xp.sum(copies) - xp.cumulative_sum(copies), 0.0)
    faded = xp.exp(-rate * later) * xp.expm1(-rate * copies) / math.expm1(-rate)
    return kept_share(float(xp.sum(copies)), settings.half_life), class_weight * faded
