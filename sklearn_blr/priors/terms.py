"""What a linear model's terms say about the prior of each of its columns."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data.columns import ColumnStatistics


@dataclass(frozen=True)
class RandomEffects:
    """The k weights that each level of a factor has: an intercept, and then any slopes."""

    label: str
    names: list[str]  # of the k weights
    columns: Array  # (levels, k)
    centers: Array  # (k - 1,), which were subtracted from the slopes' columns
    is_correlated: bool


@dataclass(frozen=True)
class TermPriors:
    """Arrays have an entry for each column. A column that none of them marks is not shrunk."""

    is_shared: Array  # The estimator's own `prior` applies to these.
    is_unknown: Array  # These stand for an unknown value in a column of two levels.
    mean: Array  # of a given prior, in the user's units
    std: Array  # of a given prior, or 0
    labels: list[str]  # of the scales that the terms learn
    index: Array  # each column's position in `labels`, or -1
    hyperprior_scales: Array  # for each label, the size of its term that the hyperprior expects
    random_effects: tuple[RandomEffects, ...]

    @cached_property
    def correlated(self) -> tuple[RandomEffects, ...]:
        return tuple(each for each in self.random_effects if each.is_correlated)

    @property
    def has_slopes(self) -> bool:
        return any(each.columns.shape[1] > 1 for each in self.random_effects)

    def unit_stds(self, columns: ColumnStatistics) -> Array:
        """Return, for each label, the sd of its weights at which its scale counts as 1.

        With that sd, the term adds its `hyperprior_scales` to the sd of a typical row's output. So
        the hyperprior does not depend on the columns' units.
        """
        is_learnt = self.index >= 0
        squares = (columns.variance + columns.mean**2)[is_learnt]
        totals = np.bincount(self.index[is_learnt], squares, len(self.labels))
        return self.hyperprior_scales / np.sqrt(np.where(totals > 0, totals, 1.0))
