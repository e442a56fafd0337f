"""Build the blocks of columns that each term stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.terms.covariates import Covariate, Factor, Indicator, Numbers, Splines, level_name
from sklearn_blr.terms.encoding import Block
from sklearn_blr.terms.observed import Observed
from sklearn_blr.terms.resolution import (
    LEAST_KNOTS,
    Columns,
    GroupTerm,
    LinearTerm,
    SmoothTerm,
    Term,
)
from sklearn_blr.terms.splines import penalized_splines, smoothest_products

# A column is an identifier if this share of its rows have different labels. A table with fewer
# than `_IDENTIFIER_ROWS` rows can have that by chance.
_IDENTIFIER_SHARE, _IDENTIFIER_ROWS = 0.9, 20
# A surface has this many products of its two columns' splines for each knot. With 20 knots, they
# resolve about seven half waves in both directions at once.
_PRODUCTS_PER_KNOT = 4
# Each level's covariance has a number for each pair of its weights, so more would not be learnt.
_MOST_CORRELATED = 10


@dataclass(frozen=True)
class BlockBuilder:
    """Builds blocks from what the rows have shown."""

    columns: Columns
    observed: Observed
    learns_groups: bool  # If not, a categorical column becomes plain one-hot columns.
    is_stream: bool  # Later rows may then have levels that only a column's type lists so far.
    has_free_noise: bool  # A level for each row could then not be told from that noise.

    def blocks(self, terms: Sequence[Term]) -> tuple[Block, ...]:
        """Return the blocks of the `terms` and of all other columns, in the order of X."""
        placed = list[tuple[tuple[int, int], list[Block]]]()
        for term in terms:
            if isinstance(term, LinearTerm):
                pairs = zip(term.columns, self._linear(term), strict=True)
                placed += [((column, 0), [block]) for column, block in pairs]
            else:
                blocks = self._group(term) if isinstance(term, GroupTerm) else self._smooth(term)
                placed.append(((max(term.columns), len(term.columns)), blocks))
        taken = {column for term in terms for column in term.columns} | self.columns.reserved.keys()
        factors = self.observed.categorical | {
            term.by for term in terms if isinstance(term, SmoothTerm) and term.by is not None
        }
        placed += [((column, 0), self._unnamed_factor(column)) for column in factors - taken]
        others = taken | factors
        for is_other, run in groupby(range(self.columns.count), others.__contains__):
            if not is_other:
                numbers = Numbers(tuple(run))
                names = list(map(self.columns.name, numbers.columns))
                placed.append(
                    ((numbers.columns[0], 0), [Block("", "", names, "shared", (numbers,))])
                )
        return tuple(block for _, own in sorted(placed, key=lambda pair: pair[0]) for block in own)

    def _factor(
        self, columns: tuple[int, ...], given: Sequence[Any] = (), *, only_present: bool = False
    ) -> Factor:
        name = ":".join(map(self.columns.name, columns))
        return Factor(
            name, columns, self.observed.levels(columns, given, only_present=only_present)
        )

    def _refuse_identifier(self, factor: Factor) -> None:
        n_rows, n_levels = self.observed.n_rows, len(self.observed.labels[factor.columns].present)
        has_more_rows = self.is_stream and n_levels < len(factor.levels)
        if n_levels > _IDENTIFIER_SHARE * n_rows >= _IDENTIFIER_SHARE * _IDENTIFIER_ROWS:
            if has_more_rows:
                return
            raise ValueError(
                f"Column {factor.name!r} has {n_levels:,} levels in {n_rows:,} rows, as an "
                "identifier or free text would. Drop it, convert it to numbers if it holds them, "
                "or turn its words into columns with a TfidfVectorizer."
            )

    def _unnamed_factor(self, column: int) -> list[Block]:
        """Return the blocks of a categorical column that no term names."""
        factor = self._factor((column,))
        self._refuse_identifier(factor)
        name = factor.name
        if len(factor.levels) > 2:
            return [
                Block(name, name, [""], "learnt" if self.learns_groups else "shared", (), factor)
            ]
        # An unknown value lies between the two, and has a weight of its own for what is not known.
        last = Indicator(factor, len(factor.levels) - 1, if_new=len(factor.levels) ** -1)
        blocks = [Block("", "", [f"{name}[{level_name(factor.levels[-1])}]"], "shared", (last,))]
        unknown = Block("", "", [name], "unknown", (Indicator(factor, None, if_new=1.0),))
        return [*blocks, unknown] if self.learns_groups else blocks

    def _fixed_factor(self, column: int) -> Factor:
        """Return a factor whose levels are compared with the first."""
        factor = self._factor((column,), only_present=not self.is_stream)
        self._refuse_identifier(factor)
        if len(factor.levels) < 2:
            raise ValueError(
                f"Column {factor.name!r} has only the level {factor.levels[0]!r}, so there is none "
                "to compare it with. Drop it or, in a stream, give it a categorical dtype that "
                "lists every level."
            )
        return factor

    def _linear(self, term: LinearTerm) -> list[Block]:
        """Return one block for each of the term's columns."""
        prior, blocks = "unshrunk" if term.std is None else "given", []
        for column in term.columns:
            name = self.columns.name(column)
            if column in self.observed.categorical:
                blocks.append(Block(name, "", [""], prior, (), self._fixed_factor(column)))
            else:
                blocks.append(Block(name, "", [name], prior, (Numbers((column,)),)))
        if term.std is None:
            return blocks
        ends = np.cumsum([block.width for block in blocks])
        for values in (term.mean, term.std):
            if values.size not in (1, ends[-1]):
                names = [name for block in blocks for name in block.column_names()]
                raise ValueError(
                    f"Linear's mean and std must be one number, or one for each of the weights "
                    f"{names!r:.200}; got {values.size} numbers."
                )
        means, stds = (np.split(np.resize(v, ends[-1]), ends[:-1]) for v in (term.mean, term.std))
        triples = zip(blocks, means, stds, strict=True)
        return [replace(block, mean=mean, std=std) for block, mean, std in triples]

    def _center(self, column: int) -> float:
        values = self.observed.values[column]
        return float(values.mean()) if values.size else 0.0

    def _slopes(self, column: int, *, is_centered: bool) -> list[tuple[str, Covariate]]:
        """Return the name and the covariate of each slope that a column has."""
        if column not in self.observed.categorical:
            center = self._center(column) * is_centered
            return [(self.columns.name(column), Numbers((column,), center))]
        factor = self._fixed_factor(column)
        center = is_centered / len(factor.levels)
        return [
            (f"{factor.name}[{level_name(label)}]", Indicator(factor, level, None, center))
            for level, label in enumerate(factor.levels[1:], start=1)
        ]

    def _group(self, term: GroupTerm) -> list[Block]:
        """Return the block of the intercepts, and one for each slope.

        Correlated slopes are centred, so that the prior does not depend on where a column's zero
        is. For independent ones, that zero is part of the model that the user asked for.
        """
        factor = self._factor(term.columns, term.levels)
        if self.has_free_noise:
            self._refuse_identifier(factor)
        name, prior = factor.name, "correlated" if term.is_correlated else "learnt"
        blocks = [Block(name, name, [""], "learnt", (), factor)]
        for column in term.slopes:
            for slope, covariate in self._slopes(column, is_centered=term.is_correlated):
                blocks.append(Block(name, f"{name}: {slope}", [slope], prior, (covariate,), factor))
        if term.is_correlated and len(blocks) > _MOST_CORRELATED:
            raise ValueError(
                f"Group({name!r}) has {len(blocks) - 1} slopes, and correlations are limited to "
                f"{_MOST_CORRELATED - 1}. Use fewer slopes, or correlated=False."
            )
        return blocks

    def _knots(self, term: SmoothTerm, index: int) -> Array:
        column, period, bounds = term.columns[index], term.periods[index], term.bounds[index]
        name = self.columns.name(column)
        if column in self.observed.categorical:
            raise ValueError(
                f"A Smooth needs numbers, but column {name!r} holds categories. Use "
                f"Group({name!r}) or Smooth(..., by={name!r}), or convert it to numbers."
            )
        values = self.observed.values[column]
        if values.size < LEAST_KNOTS and not (self.is_stream and (period or bounds is not None)):
            raise ValueError(
                f"A Smooth needs at least {LEAST_KNOTS} distinct values, and column {name!r} has "
                f"{values.size}. Use Linear({name!r}) or Group({name!r}) or, in a stream, give "
                "the Smooth its bounds."
            )
        if period is not None:
            return np.linspace(0.0, period, term.n_basis + 1)
        if bounds is not None:
            return np.linspace(bounds[0], bounds[1], term.n_basis)
        return np.quantile(values, np.linspace(0.0, 1.0, min(term.n_basis, values.size)))

    def _smooth(self, term: SmoothTerm) -> list[Block]:
        """Return the blocks of a curve or a surface.

        Each column has a straight part and a curved part. A surface also has their four products,
        each with its own scale (Wood, Scheipl and Faraway, 2013).
        """
        names = list(map(self.columns.name, term.columns))
        title = f"s({', '.join(names)})"
        margins = list[list[tuple[str, Numbers | Splines]]]()
        for index, (name, column) in enumerate(zip(names, term.columns, strict=True)):
            knots, is_periodic = self._knots(term, index), term.periods[index] is not None
            curved = f"s({name})", penalized_splines(column, knots, is_periodic=is_periodic)
            straight = name, Numbers((column,), float(knots.mean()))
            margins.append([curved] if is_periodic else [straight, curved])
        parts: list[tuple[str, tuple[Covariate, ...]]]
        parts = [(name, (covariate,)) for margin in margins for name, covariate in margin]
        for left_name, left in margins[0] if len(margins) == 2 else ():
            for right_name, right in margins[1]:
                pair = left, right
                if isinstance(left, Splines) and isinstance(right, Splines):
                    pair = smoothest_products(left, right, _PRODUCTS_PER_KNOT * term.n_basis)
                parts.append((f"{left_name} * {right_name}", pair))
        blocks = [_smooth_block(title, label, covariates) for label, covariates in parts]
        if term.by is None:
            return list(map(_uncentered, blocks))
        factor = self._factor((term.by,))
        by_level = [
            replace(block, label=f"{factor.name}: {block.label}", prior="learnt", factor=factor)
            for block in blocks
        ]
        return [*map(_uncentered, blocks), *by_level]


def _smooth_block(term: str, label: str, covariates: tuple[Covariate, ...]) -> Block:
    if all(isinstance(each, Numbers) for each in covariates):
        return Block(term, label, [label], "unshrunk", covariates)
    width = max(each.width for each in covariates)
    return Block(term, label, [f"{label}[{j}]" for j in range(width)], "learnt", covariates)


def _uncentered(block: Block) -> Block:
    """Return a curve's straight part as the column itself, so that the intercept is at its zero."""
    if block.prior != "unshrunk" or len(block.covariates) > 1:
        return block
    return replace(block, covariates=(Numbers(block.covariates[0].columns),))
