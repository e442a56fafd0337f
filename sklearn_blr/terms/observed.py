"""What the terms must learn from the rows before a fit: levels, and the values of some columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data.table import Table, label_order
from sklearn_blr.terms.resolution import Columns, GroupTerm, SmoothTerm, Term

# A Dask partition reports at most so many of a column's values. They place a knot to about 1%.
_MAX_VALUES = 4096
# Multiplying by this odd number, which is 2**64 over the golden ratio, scrambles a value's bits.
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class Labels(NamedTuple):
    """The labels of a column, or of a combination of columns."""

    present: frozenset[Any]
    declared: list[Any]  # by the column's type


def _thinned(values: Array) -> Array:
    """Return the two ends of sorted `values`, and those with the smallest hashes.

    The choice looks random, and does not depend on how the rows are split into partitions.
    """
    if values.size <= _MAX_VALUES:
        return values
    bits = values.view(np.uint64)
    hashes = (bits ^ (bits >> np.uint64(32))) * _HASH_FACTOR
    return np.union1d(values[np.argpartition(hashes, _MAX_VALUES)[:_MAX_VALUES]], values[[0, -1]])


@dataclass(frozen=True)
class Observed:
    """A summary of some rows. Those of Dask partitions can be merged."""

    n_rows: int
    categorical: frozenset[int]  # the columns whose type says so
    labels: dict[tuple[int, ...], Labels]
    values: dict[int, Array]  # the distinct finite values of a column, in order

    @classmethod
    def of(cls, table: Table, terms: Sequence[Term], columns: Columns) -> Self:
        features = (each for each in range(columns.count) if each not in columns.reserved)
        categorical = frozenset(filter(table.is_categorical, features))
        factors: set[tuple[int, ...]] = {(column,) for column in categorical}
        numeric = set[int]()
        for term in terms:
            if isinstance(term, GroupTerm):
                factors.add(term.columns)
                numeric.update(term.slopes)
            elif isinstance(term, SmoothTerm):
                factors.update([] if term.by is None else [(term.by,)])
                numeric.update(term.columns)
        labels = {
            key: Labels(
                frozenset(table.labels(key)[1]),
                table.declared_labels(*key) if len(key) == 1 else [],
            )
            for key in factors
        }
        # NaN and infinity are refused later, with the other columns' bad values.
        vectors = {column: table.vector(column) for column in numeric - categorical}
        values = {column: np.unique(x[np.isfinite(x)]) for column, x in vectors.items()}
        return cls(table.shape[0], categorical, labels, values)

    def thinned(self) -> Self:
        """Return the summary in a size that does not grow with the number of rows."""
        return replace(self, values={key: _thinned(each) for key, each in self.values.items()})

    def merged(self, other: Self) -> Self:
        if mixed := self.categorical ^ other.categorical:
            raise ValueError(
                f"Column {min(mixed)} of X holds numbers in one partition and categories in "
                "another. Give it one type, with astype."
            )
        labels = {
            key: Labels(
                own.present | other.labels[key].present,
                list(dict.fromkeys(own.declared + other.labels[key].declared)),
            )
            for key, own in self.labels.items()
        }
        values = {key: np.union1d(own, other.values[key]) for key, own in self.values.items()}
        n_rows = self.n_rows + other.n_rows
        return replace(self, n_rows=n_rows, labels=labels, values=values).thinned()

    def levels(self, columns: tuple[int, ...], given: Sequence[Any], *, only_present: bool) -> Any:
        """Return a factor's levels: those `given` or declared in their order, and then the rest."""
        present, declared = self.labels[columns]
        listed = [each for each in (*given, *declared) if each in present or not only_present]
        return list(dict.fromkeys([*listed, *sorted(present, key=label_order)]))
