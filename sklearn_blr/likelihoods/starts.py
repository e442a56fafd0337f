"""What the start of a fit takes from y alone, under a log or a logit link."""

from __future__ import annotations

import math

from sklearn_blr.backend import Array, namespace
from sklearn_blr.data import Batch, BlockHint, Rows, Source
from sklearn_blr.data.scaling import scaling_of
from sklearn_blr.data.target import values_and_sizes
from sklearn_blr.likelihoods.traits import Traits


def constant_output(rows: Source, traits: Traits) -> float:
    """Return the constant log or logit that reproduces the total of y, nearly so if that is 0."""

    def sums(batch: Batch) -> tuple[Array, Array]:
        xp, (y, sizes) = namespace(batch.y), values_and_sizes(batch.y)
        shift = batch.shifted(xp.zeros_like(y[:, None]))[:, 0]
        if traits.sizes == "trials":
            return batch.weight @ y, batch.weight @ (sizes + 0 * y)
        weight = batch.weight * sizes
        return weight @ y, weight @ xp.exp(shift if traits.link == "log" else 0 * shift)

    total, exposure = map(float, rows.sum(sums, BlockHint(32, n_sums=2)))
    if traits.link == "log":
        return math.log(total if total > 0 else 0.5) - math.log(exposure)
    extra = 0.0 if 0 < total < exposure else 0.5
    return math.log((total + extra) / (max(exposure - total, 0.0) + extra))


def least_relative_noise(y: Array, weight: Array) -> float:
    """Return `Scaling.least_noise` as a share of y's mean, for a y that is not scaled."""
    values = scaling_of(Rows(y[:, None], y, weight), "identity", intercept=True)
    level = values.target_center / values.target_scale
    return values.least_noise(float(weight.sum())) / max(level, 1.0)
