"""Exponential forgetting: a row's weight halves with each `half_life` of later sample weight."""

from __future__ import annotations

import math
from dataclasses import replace

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.data import Batch, Rows
from sklearn_blr.inference.settings import Settings


def kept_share(weight: float, half_life: float | None) -> float:
    """Return the share of its weight that a row keeps after this much later sample `weight`."""
    return 1.0 if half_life is None else 0.5 ** (weight / half_life)


def with_forgetting(rows: Rows, settings: Settings) -> tuple[float, Rows]:
    """Return the share of their weight that earlier rows keep, and these rows once decayed."""
    if settings.half_life is None:
        return 1.0, rows
    kept, weight = forgetting(rows.batch(slice(None)), settings)
    return kept, replace(rows, weight=weight)


def forgetting(batch: Batch, settings: Settings) -> tuple[float, Array]:
    """Return the share of their weight that earlier rows keep, and this batch's decayed weights.

    A sample weight counts consecutive copies of a row, so the later copies age the earlier ones. A
    class weight counts no copies, and so does not age other rows.
    """
    if settings.half_life is None:
        return 1.0, batch.weight
    xp = namespace(batch.y)
    rate = math.log(2) / settings.half_life
    class_weight = 1.0
    if settings.class_weights is not None:
        positive = like([weight or 1.0 for weight in settings.class_weights], batch.y)
        class_weight = xp.take(positive, xp.astype(batch.y, xp.int64))
    copies = batch.weight / class_weight
    later = xp.maximum(xp.sum(copies) - xp.cumulative_sum(copies), 0.0)
    faded = xp.exp(-rate * later) * xp.expm1(-rate * copies) / math.expm1(-rate)
    return kept_share(float(xp.sum(copies)), settings.half_life), class_weight * faded
