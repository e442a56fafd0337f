"""Find the shuffles, sorts and joins in a Dask graph, and refuse rows that they may mismatch.

All three are called shuffles here. The order in which they leave the rows is not fixed. It depends
on which task finishes first, and on how Dask's optimiser merges the partitions, which it does
differently for each choice of columns. Two collections therefore have their rows in the same order
only if they are computed together from the very same shuffles.

Tasks are recognised by name, because an array that was made from a frame has nothing but its tasks.
A persisted collection has none left, so its order counts as fixed.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_SHUFFLE_KEY = re.compile(
    r"""(
        shuffle-partition                                # The shuffle on disk.
        | shuffle-transfer | hash-join-transfer          # The peer-to-peer shuffle and join.
        | group-(stage-\d+-)?(task|simple)shuffle        # The shuffles by tasks.
        | inter-broadcastjoin | blockwisemerge | sort_index
    )-[0-9a-f]{32}""",
    re.VERBOSE,
)
# These steps have keys that many others share, so their functions are matched: a sort within each
# partition, and the aggregations of groupby, which sort the groups of each partition.
_SHUFFLE_FUNCTION = re.compile(r"dask\..*(groupby:.*|:SortValuesBlockwise\.operation)")
_SPLIT_KEY = re.compile(r"pd_split-[0-9a-f]{32}")

_CAUSE = (
    "comes from a Dask shuffle, sort or join (as in sort_values, set_index, merge, drop_duplicates "
    "or groupby), or from a random_split without a random_state. Dask may order such rows "
    "differently each time that it computes them"
)
_FIX_THE_ORDER = "Call frame = frame.persist() after that step, or write the frame to files"


def shuffles_in(graph: Mapping[Any, Any]) -> frozenset[str]:
    """Return the names of the graph's shuffles. Equal names stand for the same tasks."""
    return frozenset(name for name, function, _ in _steps(graph) if _is_shuffle(name, function))


def _is_shuffle(name: str, function: Any) -> bool:
    """Return whether a step of the graph is a shuffle, judged by its name or its function."""
    path = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"
    return bool(_SHUFFLE_KEY.fullmatch(name) or _SHUFFLE_FUNCTION.fullmatch(path))


def _steps(graph: Mapping[Any, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the function and one task of each step that is still to be computed."""
    seen = set()  # The tasks of one step differ only in their partition, so one is enough.
    for key, task in graph.items():
        if (name := key[0] if isinstance(key, tuple) else key) in seen:
            continue
        function, arguments = _function_and_arguments(task)
        if callable(function):
            seen.add(name)
            yield str(name), function, task
            if arguments and isinstance(arguments[0], dict):  # Fused steps are a graph too.
                yield from _steps(arguments[0])


def _function_and_arguments(task: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return the function and arguments of a task, in Dask's tuple form or its class form."""
    if isinstance(task, tuple) and task:
        return task[0], task[1:]
    if type(task).__module__.startswith("dask."):
        return getattr(task, "func", None), getattr(task, "args", ())
    return None, ()


def check_same_shuffles(name: str, of_column: frozenset[str], of_X: frozenset[str]) -> None:
    """Refuse a column, such as y, whose rows may be in another order than those of X."""
    if of_column != of_X:
        raise ValueError(
            f"The rows of X and {name} may not match. {'X' if of_X - of_column else name} "
            f"{_CAUSE}. Pass X and {name} as columns of the same Dask frame, without .values or "
            f"to_dask_array(). Or {_FIX_THE_ORDER.lower()}, and take both from it."
        )


def check_order_beside_memory(name: str, of_column: frozenset[str]) -> None:
    """Refuse a shuffled column, such as y, that would be paired with rows in memory."""
    if of_column:
        raise ValueError(
            f"The rows of X and {name} may not match. X is in memory, and {name} {_CAUSE}. Call "
            f"frame = frame.compute() or frame = frame.persist(), and take both X and {name} from "
            "the result."
        )


def check_same_splits(name: str, of_column: Mapping[Any, Any], of_X: Mapping[Any, Any]) -> None:
    """Refuse two graphs that hold the same `random_split`, each with its own random numbers."""
    if not (seeds := _split_seeds(of_column)):
        return
    for step, seed in _split_seeds(of_X).items():
        if not np.array_equal(seeds.get(step, seed), seed):
            raise ValueError(
                f"The rows of X and {name} may not match, because Dask has drawn their "
                "random_split twice. Give random_split an integer random_state."
            )


def _split_seeds(graph: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the `random_state` of each `random_split` in the graph, by the name of its step."""
    splits = ((name, task) for name, _, task in _steps(graph) if _SPLIT_KEY.fullmatch(name))
    return {name: task.kwargs.get("random_state") for name, task in splits}


def check_same_index_order(name: str, column: Any, X: Any) -> None:
    """Refuse pandas partitions whose indexes hold the same labels in different orders."""
    index = getattr(column, "index", X.index)  # A column that was repartitioned has no index.
    if not index.equals(X.index) and index.isin(X.index).all() and X.index.isin(index).all():
        raise ValueError(
            f"The rows of X and {name} may not match: they were persisted separately, and have the "
            f"same index in different orders. Call frame = frame.persist(), and take both from it. "
            f"To pair them as they stand, pass {name}.to_dask_array()."
        )


class IndexSummary(NamedTuple):
    """Checksums of a pandas index, which can be joined across partitions. Sums are modulo 2**64."""

    n_rows: int
    labels: int  # the sum of the labels' hashes
    order: int  # the same sum, with each hash multiplied by its position
    start: int | None  # the first label, if the labels count up from it

    @classmethod
    def of(cls, rows: Any) -> IndexSummary | None:
        """Return the summary of a pandas frame or series, and None for anything else."""
        if not type(index := getattr(rows, "index", None)).__module__.startswith("pandas"):
            return None
        assert index is not None
        hashes = sys.modules["pandas"].util.hash_pandas_object(index).to_numpy()
        positions = np.arange(len(index))
        is_integer = len(index) and isinstance(index.dtype, np.dtype) and index.dtype.kind == "i"
        start = int(index[0]) if is_integer and np.all(index - positions == index[0]) else None
        return cls(len(index), int(hashes.sum()), int(hashes @ positions.view(np.uint64)), start)

    def joined(self, later: IndexSummary) -> IndexSummary:
        if not (self.n_rows and later.n_rows):
            return self if self.n_rows else later
        counts_on = self.start is not None and later.start == self.start + self.n_rows
        return IndexSummary(
            self.n_rows + later.n_rows,
            (self.labels + later.labels) % 2**64,
            (self.order + later.order + self.n_rows * later.labels) % 2**64,
            self.start if counts_on else None,
        )


def check_same_label_order(
    name: str, of_column: IndexSummary, of_X: IndexSummary, *, is_X_sorted: bool
) -> None:
    """Refuse a column whose whole index holds the labels of X in another order.

    An index that counts from 0 may have been reset, and then says nothing about the rows. That is
    not so if it comes from a sort of X.
    """
    may_be_reset = of_column.start == 0 or (of_X.start == 0 and not is_X_sorted)
    if of_column.labels == of_X.labels and of_column.order != of_X.order and not may_be_reset:
        raise ValueError(
            f"The rows of X and {name} may not match: they have the same index in different "
            "orders. A shuffle does that, and so does from_pandas without sort=False. Put both in "
            "one frame, call frame = frame.persist() after any shuffle, and take both from it. To "
            f"pair them as they stand, pass {name}.values."
        )


def check_fixed_order(of_X: frozenset[str]) -> None:
    """Refuse lazy predictions for a shuffled X, because they could not be paired with its rows."""
    if of_X:
        raise ValueError(
            f"Lazy predictions may not match the rows of X. X {_CAUSE}. {_FIX_THE_ORDER}, and "
            "take X from it. Or predict inside frame.map_partitions, which keeps each row with "
            "its prediction."
        )
