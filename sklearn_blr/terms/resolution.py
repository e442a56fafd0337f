"""Check the `terms` parameter, and express its columns as positions in X."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from sklearn_blr.backend import Array, checks
from sklearn_blr.data.table import plain_label
from sklearn_blr.terms.parameters import Group, Linear, Smooth

# A cubic spline needs this many knots to have two ways of bending.
LEAST_KNOTS = 4
# With more knots, a spline's finest basis functions have a prior variance that is lost in rounding.
_MOST_KNOTS = 500


@dataclass(frozen=True)
class LinearTerm:
    columns: tuple[int, ...]
    mean: Array
    std: Array | None


@dataclass(frozen=True)
class GroupTerm:
    columns: tuple[int, ...]
    slopes: tuple[int, ...] = ()
    is_correlated: bool = False
    levels: tuple[Any, ...] = ()


@dataclass(frozen=True)
class SmoothTerm:
    columns: tuple[int, ...]
    n_basis: int
    by: int | None
    periods: tuple[float | None, ...]  # one for each column
    bounds: tuple[Array | None, ...]


Term: TypeAlias = LinearTerm | GroupTerm | SmoothTerm


def as_list(terms: Any) -> list[Any]:
    """Return the `terms` parameter as a list, or raise if it is no term or sequence of them."""
    items = [] if terms is None else list(terms) if isinstance(terms, list | tuple) else [terms]
    if not all(isinstance(item, Linear | Group | Smooth) for item in items):
        raise ValueError(
            "terms must be None, or a list of Linear, Group and Smooth objects from "
            f"sklearn_blr.terms; got {terms!r:.100}."
        )
    return items


def description(terms: Any) -> str:
    """Return a text that differs whenever the `terms` parameter does."""

    def values(term: Any) -> list[Any]:
        return [np.array(value, dtype=object).tolist() for value in term.get_params().values()]

    return repr([(type(term).__name__, values(term)) for term in as_list(terms)])


def column_position(parameter: str, column: Any, names: Sequence[str] | None, count: int) -> int:
    """Return the position of a `column` that is given by name or index, among `count` columns."""
    is_index = isinstance(column, Integral) and not isinstance(column, bool)
    if is_index and -count <= int(column) < count:
        return int(column) % count
    if not isinstance(column, str):
        raise ValueError(
            f"{parameter} must be the name or the index of one of X's {count} columns; "
            f"got {column!r}."
        )
    if names is None:
        raise ValueError(
            f"{parameter}={column!r} is a name, but X has no column names. Give its index, or in "
            "a Pipeline call set_output(transform='pandas')."
        )
    if column in (names := list(names)):
        return names.index(column)
    similar = [name for name in names if name.lower().endswith(column.lower())]
    raise ValueError(
        f"{parameter}={column!r} is not a column of X. "
        + (f"Is it {similar[0]!r}?" if similar else f"The first are {names[:10]}.")
    )


@dataclass(frozen=True)
class Columns:
    """The columns of X. `reserved` has the parameter that sets each of some of them aside."""

    count: int
    names: Sequence[str] | None
    reserved: dict[int, str]

    def name(self, position: int) -> str:
        return f"x{position}" if self.names is None else str(self.names[position])

    def positions(self, parameter: str, value: Any) -> tuple[int, ...]:
        """Return the positions of one column, or of a sequence of different ones."""
        items = value if np.iterable(value) and not isinstance(value, str) else [value]
        found = tuple(column_position(parameter, item, self.names, self.count) for item in items)
        for index, position in enumerate(found):
            if position in found[:index]:
                raise ValueError(f"{parameter} names {self.name(position)!r} twice. Name it once.")
            if position in self.reserved:
                raise ValueError(
                    f"Column {self.name(position)!r} is named by both {parameter} and "
                    f"{self.reserved[position]}. To use it in both ways, add a copy of it to X."
                )
        return found


def resolved(terms: Any, columns: Columns) -> list[Term]:
    """Return the user's terms, and a `LinearTerm` for each slope that no other term names."""
    found: list[Term] = []
    owners = dict[frozenset[int], Any]()
    for given in as_list(terms):
        term: Term
        if isinstance(given, Group):
            term = _group(given, columns)
            claims = [frozenset(term.columns)]
        else:
            term = _linear(given, columns) if isinstance(given, Linear) else _smooth(given, columns)
            claims = [frozenset([column]) for column in term.columns]
        if not term.columns:
            raise ValueError(f"{given!r} names no column. Name one, or drop that term.")
        for claim in claims:
            if claim in owners:
                raise ValueError(
                    f"Column {':'.join(map(columns.name, sorted(claim)))!r} is named by two terms, "
                    f"{owners[claim]!r} and {given!r}. Keep one of them."
                )
            owners[claim] = given
        found.append(term)
    slopes = [slope for term in found if isinstance(term, GroupTerm) for slope in term.slopes]
    unnamed = [slope for slope in dict.fromkeys(slopes) if frozenset([slope]) not in owners]
    return found + [LinearTerm((slope,), np.zeros(()), None) for slope in unnamed]


def _finite_numbers(parameter: str, value: Any, expected: str) -> Array:
    try:
        numbers = np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        numbers = np.asarray(np.nan)
    if numbers.ndim > 1 or not np.isfinite(numbers).all():
        raise ValueError(f"{parameter} must be {expected}; got {value!r}.")
    return numbers


def _linear(term: Linear, columns: Columns) -> LinearTerm:
    positions = columns.positions("Linear's columns", term.columns)
    mean = _finite_numbers("Linear's mean", term.mean, "a number, or one for each weight")
    if term.std is None:
        if mean.any():
            raise ValueError(f"{term!r} has a mean but no std, so it has no prior. Give std too.")
        return LinearTerm(positions, mean, None)
    expected = "None, a positive number, or one for each weight"
    if np.any((std := _finite_numbers("Linear's std", term.std, expected)) <= 0):
        raise ValueError(f"Linear's std must be {expected}; got {term.std!r}.")
    return LinearTerm(positions, mean, std)


def _group(term: Group, columns: Columns) -> GroupTerm:
    positions = columns.positions("Group's column", term.column)
    slopes = columns.positions("Group's slopes", () if term.slopes is None else term.slopes)
    if both := set(slopes) & set(positions):
        raise ValueError(
            f"Column {columns.name(both.pop())!r} is constant within each of its own levels, so it "
            "cannot have a slope there. Remove it from slopes."
        )
    checks.flag("Group's correlated", term.correlated)
    given = () if term.levels is None else term.levels
    size = () if len(positions) == 1 else (len(positions),)
    if isinstance(given, str) or not np.iterable(given) or any(np.shape(v) != size for v in given):
        raise ValueError(
            "Group's levels must be None or a list of labels, each of which is a tuple if the "
            f"group has several columns; got {term.levels!r:.100}."
        )
    levels = tuple(tuple(map(plain_label, v)) if size else plain_label(v) for v in given)
    return GroupTerm(positions, slopes, bool(term.correlated and slopes), levels)


def _smooth(term: Smooth, columns: Columns) -> SmoothTerm:
    positions = columns.positions("Smooth's columns", term.columns)
    if len(positions) > 2:
        raise ValueError(
            f"A Smooth takes one column or two, and {term!r} has {len(positions)}. Give each "
            "column a Smooth of its own, or use hidden_layer_sizes."
        )
    if not LEAST_KNOTS <= checks.count("Smooth's n_basis", term.n_basis) <= _MOST_KNOTS:
        raise ValueError(
            f"Smooth's n_basis must be from {LEAST_KNOTS} to {_MOST_KNOTS}; got {term.n_basis}."
        )
    by = () if term.by is None else columns.positions("Smooth's by", term.by)
    if len(by) > 1 or set(by) & set(positions):
        raise ValueError(f"Smooth's by must be one other column; got {term.by!r}.")

    def by_column(name: str) -> list[Any]:
        value = getattr(term, name)
        if value is None or len(positions) == 1:
            return [value] * len(positions)
        if not (np.iterable(value) and len(list(value)) == 2):
            raise ValueError(
                f"With two columns, Smooth's {name} must be a pair, with a value or None for "
                f"each; got {value!r}."
            )
        return list(value)

    periods = tuple(
        None if period is None else checks.positive("Smooth's period", period, "None or ")
        for period in by_column("period")
    )
    bounds = tuple(None if each is None else _range(each) for each in by_column("bounds"))
    return SmoothTerm(positions, int(term.n_basis), by[0] if by else None, periods, bounds)


def _range(value: Any) -> Array:
    expected = "None or (low, high), with low below high"
    bounds = _finite_numbers("Smooth's bounds", value, expected)
    if bounds.shape != (2,) or bounds[0] >= bounds[1]:
        raise ValueError(f"Smooth's bounds must be {expected}; got {value!r}.")
    return bounds
