"""Turn rows of X into the columns of a model's terms, and describe those columns' priors.

The columns come in *blocks*, each with one kind of prior. A random effect's block ends with the
columns of one more level, which no training row has. Their weights therefore keep their prior, and
a row of a new level uses them. They are not reported.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, groupby, pairwise
from operator import mul
from typing import Any

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array
from sklearn_blr.data.table import Table
from sklearn_blr.models.new_levels import NewRows
from sklearn_blr.priors.terms import RandomEffects, TermPriors
from sklearn_blr.terms.covariates import Covariate, Factor, Numbers, Splines, level_name

# The columns are stored sparsely if they number more than this, plus `_DENSE_RATIO` times the
# non-zeros of a row. Narrower tables are faster when they are dense.
_DENSE_WIDTH, _DENSE_RATIO = 64, 4
# The hyperprior of a spline's size is this many times wider than that of other terms. Its prior
# favours slow waves, so a curve with fast ones needs a scale well above its own size.
_SPLINE_SCALE = 5.0
# How a block's weights are shrunk:
# - "shared": as the estimator's `prior` says;
# - "unshrunk": not at all;
# - "given": by the block's `mean` and `std`;
# - "learnt": by a scale of their own;
# - "correlated": the same, and each level's weight is correlated with those of the blocks before;
# - "unknown": the weight is that of an unknown value in a column of two levels.
PRIOR_KINDS = ("shared", "unshrunk", "given", "learnt", "correlated", "unknown")


@dataclass(frozen=True)
class Block:
    """Columns that are the product of the `covariates`, once for each level of any `factor`.

    Unless its weights are learnt or shared, the factor's first level has no columns.
    """

    term: str  # the name of the term that it belongs to
    label: str  # the name of its prior's scale
    names: list[str]  # of one level's columns
    prior: str  # one of `PRIOR_KINDS`
    covariates: tuple[Covariate, ...] = ()
    factor: Factor | None = None
    mean: Array | None = None
    std: Array | None = None

    @property
    def is_learnt(self) -> bool:
        return self.prior in ("learnt", "correlated")

    @property
    def is_random(self) -> bool:
        """Whether it has the columns of a new level."""
        return self.factor is not None and self.is_learnt

    @property
    def has_splines(self) -> bool:
        return any(isinstance(each, Splines) for each in self.covariates)

    @property
    def _first_level(self) -> int:
        return int(self.prior in ("unshrunk", "given"))

    @property
    def width(self) -> int:
        if self.factor is None:
            return len(self.names)
        return len(self.names) * (len(self.factor.levels) - self._first_level + self.is_random)

    @property
    def n_reported(self) -> int:
        """How many of its first columns the user sees."""
        return 0 if self.prior == "unknown" else self.width - self.is_random * len(self.names)

    def column_names(self) -> list[str]:
        if self.factor is None:
            return self.names[: self.n_reported]
        return [
            f"{self.factor.name}[{level_name(level)}]{': ' if name else ''}{name}"
            for level in self.factor.levels[self._first_level :]
            for name in self.names
        ]

    def sources(self) -> Array:
        """Return the column of X that each of its columns comes from, or one of several."""
        if not self.covariates:
            assert self.factor is not None
            return np.full(self.width, self.factor.columns[0])
        return np.resize(self.covariates[0].columns, self.width)

    def one_level(self, table: Table) -> Array:
        """Return the values that each row has in the columns of its own level."""
        if not self.covariates:
            return np.ones((table.shape[0], 1))
        return reduce(mul, (each.values(table) for each in self.covariates))

    def values(self, table: Table, levels: dict[int, tuple[Array, list[Any]]]) -> Array:
        """Return its columns, dense or as CSR. `levels` has each factor's `codes`, by identity."""
        values = self.one_level(table)
        if self.factor is None:
            return values
        codes, new = levels[id(self.factor)]
        if new and self._first_level:
            self.factor.refuse_as_fixed(new[0])
        size = len(self.names)
        starts = (np.minimum(codes, len(self.factor.levels)) - self._first_level) * size
        has_level = (starts >= 0) & (starts < self.width)
        indices = (starts[has_level, None] + np.arange(size)).ravel()
        pointers = np.append(0, np.cumsum(has_level * size))
        entries = values[has_level].ravel(), indices, pointers
        return sparse.csr_array(entries, (len(codes), self.width))


@dataclass(frozen=True)
class Encoding:
    """A fitted model's columns. The `passed` columns of X, such as an exposure, follow them."""

    blocks: tuple[Block, ...]
    passed: tuple[int, ...]
    terms: str  # a description of the `terms` parameter, to tell whether that has changed

    @cached_property
    def spans(self) -> list[tuple[Block, Array]]:
        """Each block, with the positions of its columns."""
        ends = pairwise(accumulate((block.width for block in self.blocks), initial=0))
        return [(block, np.arange(*span)) for block, span in zip(self.blocks, ends, strict=True)]

    @cached_property
    def sources(self) -> Array:
        """The column of X that each encoded column comes from, without the `passed` ones."""
        return np.concatenate([block.sources() for block in self.blocks])

    @property
    def width(self) -> int:
        return self.sources.size

    @cached_property
    def factors(self) -> list[Factor]:
        """Every factor whose levels the columns depend on."""
        parts = (part for block in self.blocks for part in (block, *block.covariates))
        factors = (getattr(part, "factor", None) for part in parts)
        return list({each.columns: each for each in factors if each is not None}.values())

    @cached_property
    def is_identity(self) -> bool:
        """Whether the encoded columns are those of X, so that X needs no copy."""
        is_plain = all(
            block.factor is None and [type(each) for each in block.covariates] == [Numbers]
            for block in self.blocks
        )
        return is_plain and not self.passed and bool(np.all(np.diff(self.sources) == 1))

    def names(self) -> list[str]:
        """Return the names of the weights that are reported."""
        return [name for block in self.blocks for name in block.column_names()]

    def _levels(self, table: Table, blocks: Any) -> dict[int, tuple[Array, list[Any]]]:
        """Return the `codes` of these blocks' factors. Each column of X is read only once."""
        factors = [block.factor for block in blocks if block.factor is not None]
        codes = {key: f.codes(table) for key, f in {f.columns: f for f in factors}.items()}
        return {id(factor): codes[factor.columns] for factor in factors}

    def transform(self, table: Table) -> Array:
        """Return the encoded rows, as an array or in CSR format."""
        levels = self._levels(table, self.blocks)
        parts = [block.values(table, levels) for block in self.blocks]
        parts += [table.numbers(self.passed)] if self.passed else []
        n_entries = sum(len(block.names) for block in self.blocks)
        if table.is_sparse or self.width > _DENSE_WIDTH + _DENSE_RATIO * n_entries:
            encoded = sparse.hstack(list(map(sparse.csr_array, parts)), format="csr")
            encoded.sum_duplicates()
            return encoded
        return np.hstack([part.toarray() if sparse.issparse(part) else part for part in parts])

    def with_known_levels(self, row: Any) -> Any:
        """Return a copy of a made-up row, a pandas frame or an array, whose levels are known."""
        row = row.copy()
        for factor in sorted(self.factors, key=lambda each: -len(each.columns)):
            first = factor.levels[0]
            labels = first if isinstance(first, tuple) else [first]
            for column, label in zip(factor.columns, labels, strict=True):
                if isinstance(row, np.ndarray):
                    row[0, column] = np.nan if label is None else label
                else:
                    row.isetitem(column, [label])
        return row

    def term_columns(self, term: str, table: Table) -> tuple[Array, Array]:
        """Return the positions (m,) of one term's columns, and their dense values (n, m)."""
        blocks, spans = zip(*(pair for pair in self.spans if pair[0].term == term), strict=True)
        levels = self._levels(table, blocks)
        parts = [sparse.csr_array(block.values(table, levels)) for block in blocks]
        return np.concatenate(spans), sparse.hstack(parts).toarray()

    def new_rows(self, table: Table) -> Iterator[NewRows]:
        """Yield the rows with new levels, for each factor of a random effect that has any."""
        for factor in self.factors:
            own = [
                (block, span[block.n_reported :])
                for block, span in self.spans
                if block.is_random and block.factor and block.factor.columns == factor.columns
            ]
            codes, labels = factor.codes(table)
            if own and labels:
                rows = np.flatnonzero(codes >= len(factor.levels))
                values = np.hstack([block.one_level(table)[rows] for block, _ in own])
                columns = np.concatenate([span for _, span in own])
                yield NewRows(rows, codes[rows] - len(factor.levels), labels, values, columns)

    @cached_property
    def random_effects(self) -> tuple[RandomEffects, ...]:
        """The intercepts and slopes of each `Group`."""
        found = []
        for name, pairs in groupby(self.spans, lambda pair: pair[0].term):
            blocks, spans = zip(*pairs, strict=True)
            if all(block.is_random for block in blocks):
                centers = [getattr(block.covariates[0], "center", 0.0) for block in blocks[1:]]
                names = [block.names[0] or "intercept" for block in blocks]
                is_correlated = blocks[-1].prior == "correlated"
                columns = np.stack(spans, axis=1)
                found.append(RandomEffects(name, names, columns, np.array(centers), is_correlated))
        return tuple(found)

    def reporting_matrix(self, *, intercept: bool) -> Array:
        """Return the sparse matrix that maps one output's weights to those that are reported.

        It drops the weights of new levels. It also moves each level's intercept from the centre of
        the slopes' columns to their zero.
        """
        size = self.width + intercept
        matrix = sparse.eye_array(size, format="csr")
        for effects in self.random_effects:
            intercepts, slopes = effects.columns[:, 0], effects.columns[:, 1:]
            cells = intercepts.repeat(slopes.shape[1]), slopes.ravel()
            matrix -= sparse.csr_array(
                (np.resize(effects.centers, slopes.size), cells), (size,) * 2
            )
        reported = [span[: block.n_reported] for block, span in self.spans]
        return matrix[np.concatenate([*reported, np.arange(self.width, size)])]

    def priors(self, given_stds: dict[Any, float]) -> TermPriors:
        """Return the columns' priors. `given_stds` fixes some learnt scales, by their labels."""
        kinds = np.repeat([b.prior for b in self.blocks], [b.width for b in self.blocks])
        index, mean, std = np.full(self.width, -1), np.zeros(self.width), np.zeros(self.width)
        labels: list[str] = []
        hyperprior_scales = []
        for block, span in self.spans:
            if block.prior == "given":
                mean[span], std[span] = block.mean, block.std
            elif block.is_learnt and block.label in given_stds:
                std[span] = given_stds[block.label]
            elif block.is_learnt:
                index[span] = len(labels)
                labels.append(block.label)
                hyperprior_scales.append(_SPLINE_SCALE if block.has_splines else 1.0)
        return TermPriors(
            kinds == "shared",
            kinds == "unknown",
            mean,
            std,
            labels,
            index,
            np.array(hyperprior_scales),
            self.random_effects,
        )
