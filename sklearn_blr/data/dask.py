"""Run a function on each partition of a Dask array or data frame. Nothing else imports Dask.

Tasks are pure and no data is scattered, so the scheduler can redo whatever a lost worker held.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any
from uuid import uuid4

import numpy as np

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.blocks import one_thread
from sklearn_blr.backend.checks import as_numpy
from sklearn_blr.data.shuffles import (
    check_fixed_order,
    check_same_index_order,
    check_same_shuffles,
    check_same_splits,
    shuffles_in,
)
from sklearn_blr.data.source import Combine, T

_FAN_IN = 8
# The kinds of step in a frame whose rows are the same wherever its partitions begin and end.
_ROW_WISE_STEPS = frozenset({"IO", "Elemwise", "Filter", "DropnaFrame"})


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
    """One row of ones, with the columns of X and the dtype that its partitions will have.

    A frame's columns that are not numeric keep their own dtypes, so that they can be refused before
    any partition is read.
    """
    _refuse_without_rows("X", X)
    if getattr(X, "ndim", None) != 2 or not (_is_frame(X) or X.shape[1] > 0):
        raise ValueError(
            "X must be a Dask data frame, or a 2-D Dask array with a known number of columns; got "
            f"{type(X).__name__} with {getattr(X, 'ndim', 'no')} dimensions."
        )
    if not _is_frame(X):
        return np.ones((1, X.shape[1]), np.float32 if X.dtype == np.float32 else np.float64)
    dtypes = [kind if getattr(kind, "num", 24) < 13 else np.float64 for kind in X.dtypes]
    row = type(X._meta)(np.ones((1, len(dtypes)), np.result_type(bool, *dtypes)), None, X.columns)
    for position, dtype in enumerate(X.dtypes):
        if dtype.kind not in "biufc":
            row.isetitem(position, _one_value(X._meta.iloc[:, position]))
    return row


def _one_value(empty: Any) -> Any:
    """Return a series of one value, with the dtype of an empty series."""
    from dask.dataframe.utils import meta_nonempty

    if empty.dtype == object:  # Objects may be numbers, which only the partitions can tell.
        return type(empty)([1.0], dtype=object)
    return meta_nonempty(empty).iloc[:1].reset_index(drop=True)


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
    """Each partition's number, and then lazy or plain arguments for a function of it.

    If the rows come from any `shuffles`, their order may differ from one pass to the next.
    """

    arguments: list[tuple[Any, ...]]
    shuffles: frozenset[str] = frozenset()

    def __reduce__(self) -> Any:
        raise TypeError("A task must not refer to all the partitions.")

    def where(self, keep: Sequence[Any]) -> Blocks:
        pairs = zip(self.arguments, keep, strict=True)
        return replace(self, arguments=[each for each, kept in pairs if kept])

    def with_argument(self, values: Sequence[Any]) -> Blocks:
        """With one more argument."""
        pairs = zip(self.arguments, values, strict=True)
        return replace(self, arguments=[(*each, value) for each, value in pairs])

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
        return _computed(total)[0], numbers.with_argument(kept)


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
        apart = [name for name, column in columns.items() if _are_persisted_apart(X, column)]
        arrange = partial(_arranged, {name: order.index(name) for name in columns}, apart)
        arguments = [(each[0], _call(arrange, *each)) for each in table.blocks.arguments]
        return replace(table, blocks=replace(table.blocks, arguments=arguments))

    @classmethod
    def _of_array(cls, X: Any) -> Table:
        pieces = _blocks(X)
        blocks = (_call(_packed, piece) for piece in pieces)
        return cls(Blocks(list(enumerate(blocks)), _shuffles_of(X, pieces)), X.chunks[0])

    @classmethod
    def _of_frames(cls, X: Any, columns: dict[str, Any]) -> tuple[Table, dict[str, Any]]:
        """Pack X with the columns that can share its tasks, and return the other columns too."""
        same = {n: c for n, c in columns.items() if _is_frame(c) and c.npartitions == X.npartitions}
        pieces = _packed_frames(X, *same.values())
        if pieces is None:  # Find the column that is at fault, so that the refusal names it.
            same = {n: c for n, c in same.items() if _packed_frames(X, c)}
            pieces = _packed_frames(X, *same.values())
        if pieces is None:
            same, pieces = {}, _packed_frames(X)
        assert pieces is not None
        blocks = Blocks(list(enumerate(pieces)), _shuffles_of(X, pieces))
        rest = {name: column for name, column in columns.items() if name not in same}
        return cls(blocks, (math.nan,) * len(pieces)), rest

    def _with_column(self, name: str, column: Any) -> Table:
        """Partitions that are as many are taken to match. A task refuses them if they do not."""
        count = len(self.lengths)
        if column is None or (not is_dask(column) and np.ndim(column) == 0):
            return replace(self, blocks=self.blocks.with_argument([column] * count))
        if is_dask(column):
            pieces = _blocks(column)
            check_same_shuffles(name, _shuffles_of(column, pieces), self.blocks.shuffles)
            check_same_splits(name, pieces[0].dask, self.blocks.arguments[0][1].dask)
            lengths = (math.nan,) if _is_frame(column) else column.chunks[0]
            is_known = math.isfinite(sum(lengths) + sum(self.lengths))
            if len(pieces) == count and (lengths == self.lengths or not is_known):
                return replace(self, blocks=self.blocks.with_argument(pieces))
            lengths = _measured(lengths, [_call(_packed, piece) for piece in pieces])
        else:
            check_same_shuffles(name, frozenset(), self.blocks.shuffles)
            column = as_numpy(name, column)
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
        return Table(self.blocks.with_argument(cut), wanted)

    def arrays(self, function: Callable[..., Sequence[Array]], examples: Sequence[Array]) -> Any:
        """Dask arrays, from a function of a partition's number and tuple.

        They are shaped like the `examples`, with the rows along the first axis.
        """
        from dask.array import concatenate, from_delayed

        check_fixed_order(self.blocks.shuffles)
        numbers = [each[0] for each in self.blocks.arguments]
        tasks = self.blocks.with_argument(numbers).tasks(
            lambda parts, number: function(number, parts)
        )

        def array(position: int, example: Array) -> Any:
            pieces = [
                from_delayed(task[position], (length, *example.shape[1:]), meta=example[:0])
                for task, length in zip(tasks, self.lengths, strict=True)
            ]
            return concatenate(pieces, allow_unknown_chunksizes=True)

        return tuple(array(position, example) for position, example in enumerate(examples))


def _are_persisted_apart(X: Any, column: Any) -> bool:
    """Such frames may each have had a shuffle of their own, of which no task is left."""
    if not (_is_frame(X) and _is_frame(column)):
        return False
    first, second = (
        {step._name for step in frame.expr.walk() if type(step).__name__ == "FromGraph"}
        for frame in (X, column)
    )
    return first != second


def _arranged(
    positions: dict[str, int], apart: list[str], number: int, first: Any, *others: Any
) -> tuple[Any, ...]:
    """X and then its columns, which must be as long, or scalars.

    The columns that were persisted `apart` from X have their index compared with its index.
    """
    X, parts = first[0], (*first[1:], *others)
    for name, position in positions.items():
        if (shape := np.shape(parts[position])) and shape[0] != X.shape[0]:
            raise ValueError(
                f"X and {name} have inconsistent numbers of samples in partition {number}: "
                f"{X.shape[0]} rows against {shape[0]}. Take them from one data frame, or give "
                "them known lengths with compute_chunk_sizes()."
            )
        if name in apart:
            check_same_index_order(name, parts[position], X)
    return X, *(parts[position] for position in positions.values())


def _blocks(collection: Any) -> list[Any]:
    """An array is not optimised: X and y would each get a copy of the work that they share."""
    if _is_frame(collection):
        return _partitions(next(_plans(_unchanged, collection)))
    whole_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return _with_aliases_repaired(list(whole_rows.to_delayed(optimize_graph=False).ravel()))


def _shuffles_of(collection: Any, pieces: list[Any]) -> frozenset[str]:
    """Return the names of the steps that leave a collection's rows in no fixed order.

    A `random_split` without a seed is one of them, if the optimiser rewrites it. Dask then draws a
    new split for each computation, so the name for it is new too.
    """
    found = shuffles_in(pieces[0].__dask_graph__())  # The pieces share one graph.
    for step in collection.expr.walk() if _is_frame(collection) else ():
        if type(step).__name__ == "Split" and not isinstance(step.random_state, Integral):
            found |= set() if step.optimize(fuse=False) is step else {uuid4().hex}
    return found


def _packed_frames(*frames: Any) -> list[Any] | None:
    """Return a lazy tuple of the frames for each partition, or None if their rows may not match.

    They become one expression, so that files are read once and only the wanted columns are. The
    optimiser may still give each frame its own shuffle, or drop partitions of only one, so its
    result is checked.
    """
    from dask.dataframe import map_partitions

    options = {"meta": (None, object), "enforce_metadata": False, "align_dataframes": False}
    plans = _plans(partial(map_partitions, _packed, **options), *frames)
    return next((_partitions(plan) for plan in plans if _is_aligned(plan)), None)


def _plans(combine: Callable[..., Any], *frames: Any) -> Iterator[Any]:
    """Yield lowered expressions for the frame ``combine(*frames)``, the most optimised first.

    Dask's own plan merges small Parquet partitions, and differently for each choice of columns.
    Where that could change the rows, as before `sample` or `tail`, it is followed, so that they are
    the rows which Dask computes for the user. Otherwise predictions keep the partitions of X.
    """
    if not all(_is_row_wise(step) for frame in frames for step in frame.expr.walk()):
        # Without a step in between, Dask would repartition the other frames when it merges one.
        apart = (f.map_partitions(_unchanged, meta=f._meta, enforce_metadata=False) for f in frames)
        yield combine(*apart).expr.optimize(fuse=False)
    expression = combine(*frames).expr
    yield expression.simplify().lower_completely()
    yield expression.lower_completely()


def _unchanged(value: T) -> T:
    return value


def _is_row_wise(step: Any) -> bool:
    """`random_split` counts as elementwise in Dask, but it has one seed for each partition."""
    kinds = {kind.__name__ for kind in type(step).__mro__}
    return bool(kinds & _ROW_WISE_STEPS) and "Split" not in kinds


def _is_aligned(plan: Any) -> bool:
    """Whether the frames that a plan packs have as many partitions, and the same shuffles."""
    from dask.optimization import cull

    frames = plan.dependencies()
    if len({frame.npartitions for frame in frames}) > 1:
        return False
    if len(frames) == 1 or not shuffles_in(graph := plan.__dask_graph__()):
        return True
    return len({shuffles_in(cull(graph, frame.__dask_keys__())[0]) for frame in frames}) == 1


def _partitions(plan: Any) -> list[Any]:
    """Return a `Delayed` for each partition of a lowered expression."""
    from dask.dataframe import Series

    return _with_aliases_repaired(Series(plan).to_delayed(optimize_graph=False))


def _with_aliases_repaired(pieces: list[Any]) -> list[Any]:
    """Work around a fault in Dask's `.loc`, whose aliases carry the key of their target.

    Schedulers report such an alias as a missing dependency, or wait for it for ever.
    """
    from dask.delayed import Delayed
    from dask.highlevelgraph import HighLevelGraph

    graph = pieces[0].__dask_graph__()
    repaired = {
        key: type(task)(key, task.target)
        for key, task in graph.items()
        if type(task).__name__ == "Alias" and task.key != key
    }
    if not repaired:
        return pieces
    layer = f"repaired-{uuid4().hex}"
    graph = HighLevelGraph.from_collections(layer, dict(graph) | repaired)
    return [Delayed(piece.key, graph, layer=layer) for piece in pieces]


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
    """Return these rows on the host. A mask is kept, so that it can be refused."""
    arrays = [np.asanyarray(to_host(piece)) for piece in pieces]
    is_masked = any(map(np.ma.isMaskedArray, arrays))
    concatenate: Callable[..., Array] = np.ma.concatenate if is_masked else np.concatenate
    return concatenate(arrays)[start:stop]
