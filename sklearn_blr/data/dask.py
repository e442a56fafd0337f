"""Run a function on each partition of a Dask array or data frame. No other module imports Dask.

Tasks are pure and no data is scattered, so the scheduler can recompute whatever a lost worker held.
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
from sklearn_blr.backend.allocator import reusing_memory
from sklearn_blr.backend.blocks import one_thread
from sklearn_blr.backend.checks import as_numpy
from sklearn_blr.data.shuffles import (
    IndexSummary,
    check_fixed_order,
    check_order_beside_memory,
    check_same_index_order,
    check_same_label_order,
    check_same_shuffles,
    check_same_splits,
    shuffles_in,
)
from sklearn_blr.data.source import Combine, T

# The number of results that one task of a tree reduction combines. A larger number needs fewer
# tasks, but holds more results in one worker's memory.
_FAN_IN = 8
# The classes of Dask expression that give the same rows wherever the partitions begin and end.
_ROW_WISE_STEPS = frozenset({"IO", "Elemwise", "Filter", "DropnaFrame"})


def is_dask(x: object) -> bool:
    """Return whether `x` is a Dask collection, without importing Dask."""
    return hasattr(type(x), "__dask_graph__")


def _is_frame(x: Any) -> bool:
    """Return whether `x` is a Dask data frame or series."""
    return is_dask(x) and hasattr(type(x), "map_partitions") and x.ndim > 0


def _has_rows(collection: Any) -> bool:
    """Return whether a Dask object has partitions of rows, which a lazy scalar has not.

    The attributes are looked up on the type, because a `Delayed` claims to have every attribute.
    """
    return _is_frame(collection) or (hasattr(type(collection), "chunks") and collection.ndim > 0)


def _refuse_without_rows(name: str, x: Any) -> None:
    """Raise if `x` is a Dask object that has no partitions of rows."""
    if is_dask(x) and not _has_rows(x):
        raise ValueError(
            f"{name} is a Dask {type(x).__name__} without partitions of rows. Compute it, or make "
            "it a Dask array or data frame, for example with from_delayed."
        )


def column_in_memory(name: str, column: Any) -> Array:
    """Return a column, such as y, as a NumPy array that can be paired with rows in memory.

    A Dask column is computed if the order of its rows is fixed, and is otherwise refused.
    """
    if is_dask(column) and _has_rows(column):
        check_order_beside_memory(name, _shuffles_of(column, _row_partitions(column)))
    return as_numpy(name, column)


def stand_in(X: Any) -> Any:
    """Return a dummy row of ones, with the columns of X and the dtype of its partitions.

    A frame's columns that are not numeric keep their own dtypes, so that they can be judged before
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
    # NumPy numbers its booleans, integers, float32 and float64 up to `float64.num`. Other dtypes,
    # including those of pandas, which have no number, count as float64.
    last = np.dtype(np.float64).num
    dtypes = [
        dtype if getattr(dtype, "num", math.inf) <= last else np.float64 for dtype in X.dtypes
    ]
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


def _constant(value: Any) -> Any:
    """Wrap `value` as one node of the graph, which Dask sends only once to each worker."""
    from dask import delayed

    return delayed(value, pure=False, traverse=False)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the lazy result of ``function(*arguments)``."""
    from dask import delayed

    return delayed(function, pure=False)(*arguments)


def _run(job: tuple[Callable[..., T], Callable[..., Any] | None], index: int, *parts: Any) -> T:
    """Run the function in `job` on partition `index`, and name the partition in any input error."""
    function, arrange = job
    if arrange is not None:
        parts = (arrange(index, *parts[0]), *parts[1:])
    try:
        with np.errstate(all="ignore"), one_thread(), reusing_memory():
            return function(*parts)
    except (TypeError, ValueError) as error:
        error.add_note(
            f"This happened in partition {index}. Row numbers start at 0 in each partition."
        )
        raise


def _computed(*tasks: Any) -> tuple[Any, ...]:
    """Compute lazy results from the graph as it stands, without optimising it."""
    import dask

    return dask.compute(*tasks, optimize_graph=False)


def _tree_reduction(combine: Combine[T], tasks: list[Any]) -> Any:
    """Combine lazy results in a fixed order, so that a sum does not depend on workers' timing."""
    join = partial(_joined, combine)
    while len(tasks) > 1:
        tasks = [_call(join, *tasks[i : i + _FAN_IN]) for i in range(0, len(tasks), _FAN_IN)]
    return tasks[0]


def _joined(combine: Combine[T], *results: T) -> T:
    with np.errstate(all="ignore"):
        return reduce(combine, results)


@dataclass(frozen=True)
class Blocks:
    """The arguments for one task on each partition.

    Each tuple in `arguments` holds the partition's number, and then the lazy or plain arguments of
    the task. `shuffles` names the shuffles that the rows come from. If there are any, the order of
    the rows may differ from one pass to the next. If there is an `arrange`, a task first calls it
    with the number and the items of the first argument, which it replaces by the result.
    """

    arguments: list[tuple[Any, ...]]
    shuffles: frozenset[str] = frozenset()
    arrange: Callable[..., Any] | None = None

    def __reduce__(self) -> Any:
        raise TypeError("A task must not refer to all the partitions.")

    def where(self, keep: Sequence[Any]) -> Blocks:
        """Return the partitions for which `keep` is true."""
        pairs = zip(self.arguments, keep, strict=True)
        return replace(self, arguments=[each for each, kept in pairs if kept])

    def with_argument(self, values: Sequence[Any]) -> Blocks:
        """Append one argument to each partition, from a sequence with one value for each."""
        pairs = zip(self.arguments, values, strict=True)
        return replace(self, arguments=[(*each, value) for each, value in pairs])

    @property
    def last_arguments(self) -> list[Any]:
        return [each[-1] for each in self.arguments]

    def tasks(self, function: Callable[..., Any]) -> list[Any]:
        """Return the lazy result of `function` for each partition."""
        job = _constant((function, self.arrange))
        return [_call(_run, job, *each) for each in self.arguments]

    def reduce(self, function: Callable[..., T], combine: Combine[T]) -> T:
        """Run `function` on each partition, and return its results merged by `combine`."""
        return _computed(_tree_reduction(combine, self.tasks(function)))[0]

    def reduce_and_persist(
        self, function: Callable[..., tuple[T, Any]], combine: Combine[T]
    ) -> tuple[T, Blocks]:
        """Run a `function` that returns a pair on each partition.

        The first items are combined as in `reduce`. The second items stay on the workers that made
        them, and are the arguments of the returned `Blocks`.
        """
        import dask

        pairs = self.tasks(function)
        total = _tree_reduction(combine, [pair[0] for pair in pairs])
        total, *kept = dask.persist(total, *(pair[1] for pair in pairs), optimize_graph=False)
        numbers = Blocks([each[:1] for each in self.arguments])
        return _computed(total)[0], numbers.with_argument(kept)


@dataclass(frozen=True)
class Table:
    """X and its columns, such as y and the weights, in matching partitions.

    `lengths` has the number of rows in each partition, or NaN where that is unknown. `index`
    describes a frame's index, once its lengths have been computed.
    """

    blocks: Blocks
    lengths: tuple[float, ...]
    index: IndexSummary | None = None

    @classmethod
    def of(cls, X: Any, **columns: Any) -> Table:
        """Align the `columns` with the partitions of X.

        A function of the resulting `blocks` receives one tuple: X, and then the columns in the
        order given. A column may be a Dask collection, an array in memory, a scalar or None.
        """
        for name, column in columns.items():
            _refuse_without_rows(name, column)
        if _is_frame(X):
            table, rest = cls._of_frames(X, columns)
        else:
            table, rest = cls._of_array(X), columns
        for name in rest:
            table = table._with_column(name, columns[name], X)
        order = [name for name in columns if name not in rest] + list(rest)
        apart = [name for name, column in columns.items() if _are_persisted_apart(X, column)]
        arrange = partial(_arranged, {name: order.index(name) for name in columns}, apart)
        arguments = [(each[0], each[1:]) for each in table.blocks.arguments]
        return replace(table, blocks=replace(table.blocks, arguments=arguments, arrange=arrange))

    @classmethod
    def _of_array(cls, X: Any) -> Table:
        pieces = _row_partitions(X)
        blocks = ((piece,) for piece in pieces)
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

    def _with_column(self, name: str, column: Any, X: Any) -> Table:
        """Add a column, and cut it to the partitions of X if its own differ.

        If lengths are unknown and the numbers of partitions are equal, the partitions are assumed
        to match. `_arranged` checks that when they are read.
        """
        count = len(self.lengths)
        if column is None or (not is_dask(column) and np.ndim(column) == 0):
            return replace(self, blocks=self.blocks.with_argument([column] * count))
        if is_dask(column):
            pieces = _row_partitions(column)
            check_same_shuffles(name, _shuffles_of(column, pieces), self.blocks.shuffles)
            first = self.blocks.arguments[0][1]
            check_same_splits(name, pieces[0].dask, (first if _is_frame(X) else first[0]).dask)
            lengths = (math.nan,) if _is_frame(column) else column.chunks[0]
            is_known = math.isfinite(sum(lengths) + sum(self.lengths))
            if len(pieces) == count and (lengths == self.lengths or not is_known):
                return replace(self, blocks=self.blocks.with_argument(pieces))
            lengths, index = _measured(lengths, [(piece,) for piece in pieces])
        else:
            check_same_shuffles(name, frozenset(), self.blocks.shuffles)
            index = IndexSummary.of(column) if _is_frame(X) else None
            column = as_numpy(name, column)
            lengths = (len(column),)
        X_lengths, X_index = _measured(self.lengths, [each[1] for each in self.blocks.arguments])
        X_index = X_index or self.index
        if sum(X_lengths) != sum(lengths):
            raise ValueError(
                f"X and {name} have inconsistent numbers of samples: {sum(X_lengths)} rows against "
                f"{sum(lengths)}."
            )
        if index and X_index:
            check_same_label_order(name, index, X_index, is_X_sorted=_is_sorted_by_dask(X))
        ranges = pairwise(accumulate(X_lengths, initial=0))
        if is_dask(column):
            bounds = np.cumsum([0, *lengths])
            cut = [_row_range(pieces, bounds, start, stop) for start, stop in ranges]
        else:
            cut = [_constant(column[start:stop]) for start, stop in ranges]
        return Table(self.blocks.with_argument(cut), X_lengths, X_index)

    def arrays(self, function: Callable[..., Sequence[Array]], examples: Sequence[Array]) -> Any:
        """Return a tuple of Dask arrays, computed by ``function(partition number, parts)``.

        Each array has its rows along the first axis. Its other axes and its dtype are those of the
        corresponding item of `examples`.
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
    """Return whether X and `column` are frames that were persisted separately.

    Each may have been shuffled differently, and their graphs no longer show that.
    """
    if not (_is_frame(X) and _is_frame(column)):
        return False
    first, second = (
        {step._name for step in frame.expr.walk() if type(step).__name__ == "FromGraph"}
        for frame in (X, column)
    )
    return first != second


def _is_sorted_by_dask(frame: Any) -> bool:
    """Return whether `from_pandas` has sorted a frame's rows by their index, as it does unasked."""
    return any(
        step.sort and not step.operand("frame").index.is_monotonic_increasing
        for step in frame.expr.walk()
        if type(step).__name__ == "FromPandas"
    )


def _arranged(
    positions: dict[str, int], apart: list[str], number: int, first: Any, *others: Any
) -> tuple[Any, ...]:
    """Return one partition's X and columns in order, after checking that their rows match.

    Each column must be a scalar or as long as X. A column that was persisted `apart` from X also
    has its index compared with that of X.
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


def _row_partitions(collection: Any) -> list[Any]:
    """Return a `Delayed` for each partition of rows, with all columns together.

    An array's graph is not optimised, because X and y would each get a copy of the tasks that they
    share.
    """
    if _is_frame(collection):
        return _partitions(next(_plans(_unchanged, collection)))
    whole_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return _with_aliases_repaired(list(whole_rows.to_delayed(optimize_graph=False).ravel()))


def _shuffles_of(collection: Any, pieces: list[Any]) -> frozenset[str]:
    """Return the names of the steps that leave a collection's rows in no fixed order.

    A `random_split` without a seed is one of them, if the optimiser rewrites it. Dask then draws a
    new split for each computation, so the name for it is new too.
    """
    names = shuffles_in(pieces[0].__dask_graph__())  # The pieces share one graph.
    for step in collection.expr.walk() if _is_frame(collection) else ():
        if type(step).__name__ == "Split" and not isinstance(step.random_state, Integral):
            names |= set() if step.optimize(fuse=False) is step else {uuid4().hex}
    return names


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
    """Return whether a step gives the same rows however the frame is partitioned.

    Dask counts `random_split` as elementwise, but that step has one seed for each partition.
    """
    class_names = {base.__name__ for base in type(step).__mro__}
    return bool(class_names & _ROW_WISE_STEPS) and "Split" not in class_names


def _is_aligned(plan: Any) -> bool:
    """Return whether the frames in a plan have equally many partitions, and the same shuffles."""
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


def _measured(lengths: tuple[Any, ...], tuples: list[Any]) -> tuple[Any, IndexSummary | None]:
    """Return the partitions' lengths, computed from the lazy `tuples` if they are unknown.

    That pass also gives the summary of a frame's index.
    """
    if math.isfinite(sum(lengths)):
        return lengths, None
    tasks = (_call(_measure, each) for each in tuples)
    lengths, indexes = zip(*_computed(*tasks), strict=True)
    return lengths, reduce(IndexSummary.joined, indexes) if all(indexes) else None


def _measure(parts: tuple[Any, ...]) -> tuple[int, IndexSummary | None]:
    return parts[0].shape[0], IndexSummary.of(parts[0])


def _row_range(pieces: list[Any], bounds: Array, start: int, stop: int) -> Any:
    """Return rows `start` to `stop`, lazily, of a column whose `pieces` begin at `bounds`."""
    first = min(int(np.searchsorted(bounds, start, side="right")) - 1, len(pieces) - 1)
    last = max(int(np.searchsorted(bounds, stop)), first + 1)
    skipped = int(bounds[first])
    return _call(partial(_rows_of, start - skipped, stop - skipped), *pieces[first:last])


def _rows_of(start: int, stop: int, *pieces: Any) -> Array:
    """Return these rows on the host. A mask is kept, so that it can be refused."""
    arrays = [np.asanyarray(to_host(piece)) for piece in pieces]
    is_masked = any(map(np.ma.isMaskedArray, arrays))
    concatenate: Callable[..., Array] = np.ma.concatenate if is_masked else np.concatenate
    return concatenate(arrays)[start:stop]
