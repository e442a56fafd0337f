"""Functions of a row from which a term's columns are built. Each gives values (n, m)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

import numpy as np
from scipy.interpolate import CubicSpline

from sklearn_blr.backend import Array
from sklearn_blr.data.table import Table


def level_name(label: Any) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(level_name, label))
    return "missing" if label is None else str(label)


def _kinds(labels: list[Any]) -> set[tuple[int, bool]]:
    """Return, for each column of these labels, whether it holds text, numbers or both."""
    rows = (label if isinstance(label, tuple) else (label,) for label in labels)
    return {
        (at, isinstance(part, str))
        for row in rows
        for at, part in enumerate(row)
        if part is not None
    }


@dataclass(frozen=True)
class Factor:
    """The levels of a categorical column, or of the combination of several."""

    name: str
    columns: tuple[int, ...]
    levels: list[Any]

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {label: index for index, label in enumerate(self.levels)}

    @cached_property
    def _kinds(self) -> set[tuple[int, bool]]:
        return _kinds(self.levels)

    def codes(self, table: Table) -> tuple[Array, list[Any]]:
        """Return each row's level (n,), and the new labels, which are numbered after the known."""
        codes, labels = table.labels(self.columns)
        known = self._positions
        new = list(dict.fromkeys(label for label in labels if label not in known))
        # Numbers that arrive as text would otherwise all pass as new levels.
        if new and any((at, not text) in self._kinds for at, text in _kinds(new) - self._kinds):
            raise ValueError(
                f"Column {self.name!r} had levels such as {self.levels[0]!r} in fit, and now has "
                f"{new[0]!r}. Convert it to the type that it had in fit."
            )
        added = {label: len(known) + index for index, label in enumerate(new)}
        positions = [known[label] if label in known else added[label] for label in labels]
        return np.array(positions, dtype=np.intp)[codes], new

    def refuse_as_fixed(self, label: Any) -> NoReturn:
        raise ValueError(
            f"Column {self.name!r} has the level {label!r}, which fit did not see. Its levels have "
            "weights that are not shrunk, so nothing is known about a new one. Drop those rows, or "
            f"fit with Group({self.name!r})."
        )


@dataclass(frozen=True)
class Numbers:
    """Numeric columns of X, less a `center`."""

    columns: tuple[int, ...]
    center: float = 0.0

    @property
    def width(self) -> int:
        return len(self.columns)

    def values(self, table: Table) -> Array:
        if self.width > 1:  # Only these can stay sparse, and they are never centred.
            return table.numbers(self.columns)
        return table.vector(self.columns[0])[:, None] - self.center


@dataclass(frozen=True)
class Indicator:
    """1 in the rows that have one `level` of a factor, and 0 in those with another known level."""

    factor: Factor
    level: int | None  # None is no level, so that only a new one gives a value.
    if_new: float | None  # the value at a new level, or None to refuse one
    center: float = 0.0
    width = 1

    @property
    def columns(self) -> tuple[int, ...]:
        return self.factor.columns

    def values(self, table: Table) -> Array:
        codes, new = self.factor.codes(table)
        if new and self.if_new is None:
            self.factor.refuse_as_fixed(new[0])
        is_new = codes >= len(self.factor.levels)
        return np.where(is_new, self.if_new or 0.0, codes == self.level)[:, None] - self.center


@dataclass(frozen=True)
class Splines:
    """m cubic splines of one column, which pass through `heights` (knots, m) at the `knots`.

    Periodic ones repeat from the last knot. The others are natural splines, which go on straight.
    """

    column: int
    knots: Array
    heights: Array
    is_periodic: bool

    @property
    def columns(self) -> tuple[int, ...]:
        return (self.column,)

    @property
    def width(self) -> int:
        return self.heights.shape[1]

    @cached_property
    def _splines(self) -> CubicSpline:
        # On the unit interval, the cubes of distances neither overflow nor underflow.
        ends = "periodic" if self.is_periodic else "natural"
        return CubicSpline(self._relative(self.knots), self.heights, bc_type=ends)

    def _relative(self, x: Array) -> Array:
        return (x - self.knots[0]) / (self.knots[-1] - self.knots[0])

    def values(self, table: Table) -> Array:
        x = self._relative(table.vector(self.column))
        if self.is_periodic:
            return self._splines(x)
        inside = np.clip(x, 0.0, 1.0)
        values, outside = self._splines(inside), np.flatnonzero(x != inside)
        values[outside] += (x - inside)[outside, None] * self._splines(inside[outside], 1)
        return values


Covariate: TypeAlias = Numbers | Indicator | Splines
