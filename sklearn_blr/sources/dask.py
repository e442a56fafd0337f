"""Run a function on each partition of a Dask array or data frame. Nothing else imports Dask.

Tasks are pure and no data is scattered, so the scheduler can redo whatever a lost worker held.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.blocks import one_thread
from sklearn_blr.sources.base import Combine, T

_FAN_IN = 8


def is_dask(x: object) -> bool:
    return hasattr(type(x), "__dask_graph__")


def _is_frame(x: Any) -> bool:
    return is_dask(x) and hasattr(type(x), "map_partitions") and x.ndim > 0


def _refuse_without_rows(name: str, x: Any) -> None:
    """A lazy scalar or a `Delayed`, which makes up any attribute, so that its type is asked."""
    if is_dask(x) and not (_is_frame(x) or (hasattr(type(x), "chunks") and x.ndim)):
        raise ValueError(
            f"{name} is a Dask {type(x).__name__} without partitions of rows. Compute it, or make "
            "it a Dask array or data frame, for example with from_delayed."
        )


def stand_in(X: Any) -> Any:
    """One row of ones, with the columns of X and the dtype that its partitions will have."""
    _refuse_without_rows("X", X)
    if getattr(X, "ndim", None) != 2 or not (_is_frame(X) or X.shape[1] > 0):
        raise ValueError(
            "X must be a Dask data frame, or a 2-D Dask array with a known number of columns; got "
            f"{type(X).__name__} with {getattr(X, 'ndim', 'no')} dimensions."
        )
    if not _is_frame(X):
        return np.ones((1, X.shape[1]), np.float32 if X.dtype == np.float32 else np.float64)
    dtypes = [kind if getattr(kind, "num", 24) < 13 else np.float64 for kind in X.dtypes]
    return type(X._meta)(np.ones((1, len(dtypes)), np.result_type(bool, *dtypes)), None, X.columns)


def _packed(*parts: Any) -> tuple[Any, ...]:
    return parts


def _node(value: Any) -> Any:
    """Sent once to each worker, however many tasks take it."""
    from dask import delayed

    return delayed(value, pure=False, traverse=False)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    from dask import delayed

    return delayed(function, pure=False)(*arguments)


def _run(job: tuple[Callable[..., T]], index: int, *parts: Any) -> T:
    try:
        with np.errstate(all="ignore"), one_thread():
            return job[0](*parts)
    except (TypeError, ValueError) as error:
        error.add_note(f"That is in partition {index}, whose rows count from 0.")
        raise


def _computed(*tasks: Any) -> tuple[Any, ...]:
    import dask

    return dask.compute(*tasks, optimize_graph=False)


def _tree(combine: Combine[T], tasks: list[Any]) -> Any:
    """In a fixed order, so that a sum does not depend on which worker was first."""
    join = partial(_joined, combine)
    while len(tasks) > 1:
        tasks = [_call(join, *tasks[i : i + _FAN_IN]) for i in range(0, len(tasks), _FAN_IN)]
    return tasks[0]


def _joined(combine: Combine[T], *results: T) -> T:
    with np.errstate(all="ignore"):
        return reduce(combine, results)


@dataclass(frozen=True)
class Blocks:
    """Each partition's number, and then lazy or plain arguments for a function of it."""

    arguments: list[tuple[Any, ...]]

    def __reduce__(self) -> Any:
        raise TypeError("A task must not refer to all the partitions.")

    def where(self, keep: Sequence[Any]) -> Blocks:
        return Blocks([each for each, kept in zip(self.arguments, keep, strict=True) if kept])

    def beside(self, values: Sequence[Any]) -> Blocks:
        """With one more argument."""
        return Blocks([(*each, value) for each, value in zip(self.arguments, values, strict=True)])

    @property
    def last(self) -> list[Any]:
        return [each[-1] for each in self.arguments]

    def tasks(self, function: Callable[..., Any]) -> list[Any]:
        job = _node((function,))
        return [_call(_run, job, *each) for each in self.arguments]

    def reduce(self, function: Callable[..., T], combine: Combine[T]) -> T:
        return _computed(_tree(combine, self.tasks(function)))[0]

    def keep(self, function: Callable[..., tuple[T, Any]], combine: Combine[T]) -> tuple[T, Blocks]:
        """As `reduce` for the first of each pair. The second stays with the worker that made it."""
        import dask

        pairs = self.tasks(function)
        total = _tree(combine, [pair[0] for pair in pairs])
        total, *kept = dask.persist(total, *(pair[1] for pair in pairs), optimize_graph=False)
        numbers = Blocks([each[:1] for each in self.arguments])
        return _computed(total)[0], numbers.beside(kept)


@dataclass(frozen=True)
class Table:
    """X and its columns, such as y, in matching partitions. A length is NaN if it is unknown."""

    blocks: Blocks
    lengths: tuple[float, ...]

    @classmethod
    def of(cls, X: Any, **columns: Any) -> Table:
        """A function of its `blocks` is given one tuple: X and the columns, in this order."""
        for name, column in columns.items():
            _refuse_without_rows(name, column)
        if _is_frame(X):
            table, rest = cls._of_frames(X, columns)
        else:
            table, rest = cls._of_array(X), columns
        for name in rest:
            table = table._with_column(name, columns[name])
        order = [name for name in columns if name not in rest] + list(rest)
        arrange = partial(_arranged, {name: order.index(name) for name in columns})
        arguments = [(each[0], _call(arrange, *each)) for each in table.blocks.arguments]
        return replace(table, blocks=Blocks(arguments))

    @classmethod
    def _of_array(cls, X: Any) -> Table:
        blocks = (_call(_packed, block) for block in _blocks(X))
        return cls(Blocks(list(enumerate(blocks))), X.chunks[0])

    @classmethod
    def _of_frames(cls, X: Any, columns: dict[str, Any]) -> tuple[Table, dict[str, Any]]:
        """As one expression, so that files are read once and only the wanted columns are.

        Dask's full optimisation would merge small partitions, and differently for X and for y.
        """
        from dask.dataframe import map_partitions

        same = {n: c for n, c in columns.items() if _is_frame(c) and c.npartitions == X.npartitions}
        options = {"enforce_metadata": False, "align_dataframes": False}
        packed = map_partitions(_packed, X, *same.values(), meta=(None, object), **options)
        blocks = packed.simplify().to_delayed(optimize_graph=False)
        rest = {name: column for name, column in columns.items() if name not in same}
        return cls(Blocks(list(enumerate(blocks))), (math.nan,) * len(blocks)), rest

    def _with_column(self, name: str, column: Any) -> Table:
        """Partitions that are as many are taken to match. A task refuses them if they do not."""
        count = len(self.lengths)
        if column is None or (not is_dask(column) and np.ndim(column) == 0):
            return replace(self, blocks=self.blocks.beside([column] * count))
        if is_dask(column):
            pieces = _blocks(column)
            lengths = (math.nan,) if _is_frame(column) else column.chunks[0]
            is_known = math.isfinite(sum(lengths) + sum(self.lengths))
            if len(pieces) == count and (lengths == self.lengths or not is_known):
                return replace(self, blocks=self.blocks.beside(pieces))
            lengths = _measured(lengths, [_call(_packed, piece) for piece in pieces])
        else:
            column = np.asarray(to_host(column))
            lengths = (len(column),)
        wanted = _measured(self.lengths, [each[1] for each in self.blocks.arguments])
        if sum(wanted) != sum(lengths):
            raise ValueError(
                f"X and {name} have inconsistent numbers of samples: {sum(wanted)} rows against "
                f"{sum(lengths)}."
            )
        ranges = pairwise(accumulate(wanted, initial=0))
        if is_dask(column):
            bounds = np.cumsum([0, *lengths])
            cut = [_cut(pieces, bounds, start, stop) for start, stop in ranges]
        else:
            cut = [_node(column[start:stop]) for start, stop in ranges]
        return Table(self.blocks.beside(cut), wanted)

    def arrays(self, function: Callable[..., Sequence[Array]], examples: Sequence[Array]) -> Any:
        """Dask arrays, from a function of a partition's number and tuple.

        They are shaped like the `examples`, with the rows along the first axis.
        """
        from dask.array import concatenate, from_delayed

        numbers = [each[0] for each in self.blocks.arguments]
        tasks = self.blocks.beside(numbers).tasks(lambda parts, number: function(number, parts))

        def array(position: int, example: Array) -> Any:
            pieces = [
                from_delayed(task[position], (length, *example.shape[1:]), meta=example[:0])
                for task, length in zip(tasks, self.lengths, strict=True)
            ]
            return concatenate(pieces, allow_unknown_chunksizes=True)

        return tuple(array(position, example) for position, example in enumerate(examples))


def _arranged(positions: dict[str, int], number: int, first: Any, *others: Any) -> tuple[Any, ...]:
    """X and then its columns, which must be as long, or scalars."""
    X, parts = first[0], (*first[1:], *others)
    for name, position in positions.items():
        if (shape := np.shape(parts[position])) and shape[0] != X.shape[0]:
            raise ValueError(
                f"X and {name} have inconsistent numbers of samples in partition {number}: "
                f"{X.shape[0]} rows against {shape[0]}. Take them from one data frame, or give "
                "them known lengths with compute_chunk_sizes()."
            )
    return X, *(parts[position] for position in positions.values())


def _blocks(collection: Any) -> list[Any]:
    """Not optimised: X and y would each get a copy of the work that they share."""
    if _is_frame(collection):
        return collection.to_delayed(optimize_graph=False)
    whole_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return list(whole_rows.to_delayed(optimize_graph=False).ravel())


def _measured(lengths: tuple[Any, ...], tuples: list[Any]) -> tuple[int, ...]:
    if math.isfinite(sum(lengths)):
        return lengths
    return _computed(*(_call(_length, each) for each in tuples))


def _length(parts: tuple[Any, ...]) -> int:
    return parts[0].shape[0]


def _cut(pieces: list[Any], bounds: Array, start: int, stop: int) -> Any:
    """Rows `start` to `stop` of pieces that begin at these `bounds`."""
    first = min(int(np.searchsorted(bounds, start, side="right")) - 1, len(pieces) - 1)
    last, skipped = max(int(np.searchsorted(bounds, stop)), first + 1), int(bounds[first])
    return _call(partial(_rows_of, start - skipped, stop - skipped), *pieces[first:last])


def _rows_of(start: int, stop: int, *pieces: Any) -> Array:
    return np.concatenate([np.asarray(piece) for piece in pieces])[start:stop]
