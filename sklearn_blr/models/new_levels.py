"""The uncertainty of a row that has no level of a factor that every training row had.

Such a row is of a new level, as `OneHotEncoder(handle_unknown="ignore")` encodes one. That level's
weight is one more draw from the factor's prior, so its variance adds to that of the row's outputs.

A term has columns for a new level, so it needs none of that. Only its draws need `NewRows`, so that
different new levels get different effects.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self
from zlib import crc32

import numpy as np

from sklearn_blr.backend import Array, Device, as_float, namespace
from sklearn_blr.backend.linalg import identity
from sklearn_blr.data.factors import absent_values
from sklearn_blr.data.scaling import Scaling

_NO_LEVEL = 1e-3  # A row's levels sum to 1 or to 0. This allows for the rounding of float32.


@dataclass(frozen=True)
class NewLevels:
    """F complete factors. A design row's levels sum to ``row @ members + constants``."""

    members: Array  # (width, F)
    constants: Array  # (F,)
    variances: Array  # (outputs, F), of a new level's effect on each output

    @classmethod
    def of(cls, scaling: Scaling, factors: tuple[Array, ...], variances: Array) -> Self:
        """Build it from each factor's columns, and `variances` (outputs, width) of the weights."""
        design, columns = scaling.design, scaling.columns
        absent = absent_values(columns)
        signs = np.where(columns.low < absent, -1.0, 1.0)
        members = np.zeros((design.width, len(factors)))
        for index, levels in enumerate(factors):
            members[levels, index] = signs[levels]
        constants = ((design.center - absent) / design.scale) @ members[: absent.size]
        # A level that no training row has is not scaled like the others, so it is left out.
        seen = (levels[columns.is_two_valued[levels]] for levels in factors)
        return cls(
            members, constants, np.stack([variances[:, each].mean(axis=1) for each in seen], 1)
        )

    def to(self, device: Device) -> Self:
        return type(self)(*map(device.move, (self.members, self.constants, self.variances)))

    def scaled(self, output_scales: Array) -> Self:
        return replace(self, variances=self.variances * output_scales[:, None] ** 2)

    def is_new(self, rows: Array) -> Array:
        """Return 1 where a row of the design matrix has no level of a factor, of shape (n, F)."""
        counts = rows @ self.members + self.constants
        return as_float(namespace(counts).abs(counts) < _NO_LEVEL)

    def added_to(self, variance: Array, rows: Array) -> Array:
        """Return the `variance` of these rows' outputs, with that of their new levels added."""
        extra = self.is_new(rows) @ self.variances.T
        if variance.ndim == 2:
            return variance + extra
        return variance + extra[..., None] * identity(extra.shape[1], extra)

    def effects(self, scores: Array) -> Array:
        """Turn standard normal `scores` (outputs, F, draws) into effects of new levels."""
        return np.sqrt(self.variances)[..., None] * scores


class NewRows(NamedTuple):
    """The r rows that have new levels of a term's factor, which has m weights for each level."""

    rows: Array  # (r,)
    codes: Array  # (r,), their positions in `labels`
    labels: list[Any]
    values: Array  # (r, m), which multiply the level's weights
    columns: Array  # (m,), of the weights that stand for a new level

    def changes(self, shifts: Array, covariance: Array, seed: int) -> Array:
        """Return what to add to these rows' outputs, (r, outputs, draws), to part their levels.

        All levels now share the draws `shifts`, (outputs, m, draws), which have this `covariance`.
        A level's own draws depend only on its label and the `seed`, so Dask partitions agree.
        """
        variances, axes = np.linalg.eigh(covariance)
        root, shape = axes * np.sqrt(np.maximum(variances, 0.0)), (len(axes), shifts.shape[2])
        keys = ([seed, int(self.columns[0]), crc32(repr(label).encode())] for label in self.labels)
        own = root @ np.stack([np.random.default_rng(key).standard_normal(shape) for key in keys])
        gaps = own.reshape(-1, *shifts.shape) - shifts
        return sum(
            values[:, None, None] * gaps[self.codes, :, j] for j, values in enumerate(self.values.T)
        )
