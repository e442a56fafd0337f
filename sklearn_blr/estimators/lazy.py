"""Lazy predictions for a Dask X. Each partition gets the result that it would get in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import get_tags
from sklearn.utils.multiclass import unique_labels

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.data.dask import Table, is_dask
from sklearn_blr.data.source import add
from sklearn_blr.estimators.dask import EstimatorSnapshot, check_totals, example_row
from sklearn_blr.estimators.validation.inputs import check_target, check_weights
from sklearn_blr.estimators.validation.labels import check_labels

F = TypeVar("F", bound=Callable[..., Any])


class LazyRows:
    """A fitted estimator and a Dask X, for running the estimator on each partition."""

    def __init__(self, estimator: Any, X: Any) -> None:
        self.X = X
        self.one_row = example_row(estimator, X)
        with estimator._predicting(self.one_row):
            self.snapshot = EstimatorSnapshot.of(estimator, *estimator._needed_to_predict)

    def map(self, function: Callable[..., Any], example: Sequence[Any] = (), **columns: Any) -> Any:
        """Return ``function(estimator, partition number, X, *columns)`` as Dask arrays.

        The result is one array, or a tuple if `function` returns a tuple. `function` is first
        called on a dummy row, with the values in `example` as its columns. That call gives the
        shapes of the results, and fails early on invalid arguments.
        """
        snapshot = self.snapshot
        first = function(snapshot.restored(), 0, self.one_row, *example)
        examples = _as_tuple(first)

        def partition(number: int, parts: tuple[Any, ...]) -> list[Array]:
            if not parts[0].shape[0]:
                return [each[:0] for each in examples]
            results = _as_tuple(function(snapshot.restored(), number, *map(to_host, parts)))
            return [a.astype(b.dtype, copy=False) for a, b in zip(results, examples, strict=True)]

        arrays = Table.of(self.X, **columns).arrays(partition, examples)
        return arrays if isinstance(first, tuple) else arrays[0]

    def draws(self, function: Callable[..., Array], rng: np.random.Generator) -> Any:
        """Return ``function(estimator, X, shared_rng, partition_rng)`` as a Dask array.

        `shared_rng` gives the same draws in every partition, as sampled weights need.
        `partition_rng` gives independent draws in each partition, as noise needs.
        """
        shared = deepcopy(rng)
        # This advances `rng` past the shared draws, so that the next call does not reuse them.
        function(self.snapshot.restored(), self.one_row, rng, deepcopy(rng))
        seed = int(rng.integers(2**63))

        def partition(estimator: Any, number: int, X: Any) -> Array:
            return function(estimator, X, deepcopy(shared), np.random.default_rng([seed, number]))

        return self.map(partition)

    def means(self, function: Callable[..., Sequence[Array]], y: Any, weight: Any) -> list[float]:
        """Return the weighted mean of each array that ``function(estimator, X, y)`` returns."""
        total, sums = self.sums(function, y, weight)
        return (sums / total).tolist()

    def sums(self, function: Callable[..., Sequence[Array]], y: Any, weight: Any) -> Any:
        """Return the total weight, and the weighted sum of each array that `function` returns.

        ``function(estimator, X, y)`` returns arrays with one number for each row.
        """
        snapshot = self.snapshot

        def partition(parts: tuple[Any, ...]) -> tuple[Any, ...]:
            X, y, weight = map(to_host, parts)
            estimator = snapshot.restored()
            if not (n_rows := X.shape[0]):
                return 0, 0.0, 0.0
            weight = check_weights(1.0 if weight is None else weight, n_rows, may_be_zero=True)
            assert weight is not None
            if get_tags(estimator).target_tags.required:
                y = check_target(estimator, y, n_rows)
            if is_classifier(estimator):
                # This refuses labels of another type than the classes, which could never match.
                unique_labels(check_labels(y).repeat(2), estimator.classes_.repeat(2))
            return n_rows, weight.sum(), np.stack(function(estimator, X, y)) @ weight

        blocks = Table.of(self.X, y=y, sample_weight=weight).blocks
        n_rows, total, sums = blocks.reduce(partition, add)
        check_totals(n_rows, total)
        return total, sums


def _as_tuple(result: Any) -> tuple[Array, ...]:
    return result if isinstance(result, tuple) else (result,)


def lazy_on_dask(method: F) -> F:
    """Make a prediction method return Dask arrays when X is a Dask collection.

    The method's result for a row must not depend on the other rows.
    """

    @wraps(method)
    def dispatched(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dask(X):
            return method(self, X, *args, **kwargs)
        return LazyRows(self, X).map(lambda model, _, rows: method(model, rows, *args, **kwargs))

    return cast(F, dispatched)


class LazyDistribution:
    """The result of `predict_dist` for a Dask X.

    The methods are those of the distribution that the same rows would get in memory, but they
    return Dask arrays. Their `y` may also be a Dask array or series.
    """

    def __init__(self, estimator: Any, X: Any) -> None:
        self._rows = LazyRows(estimator, X)
        self._example = estimator.predict_dist(self._rows.one_row)

    def __repr__(self) -> str:
        return f"LazyDistribution({type(self._example).__name__})"

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._example) if not name.startswith("_")]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(attribute := getattr(self._example, name)):
            return attribute

        def at_y(y: Any) -> Any:
            example = getattr(self._example, "classes", [1.0])[0] if np.ndim(y) else y
            example = np.ones((1, y.shape[1])) if np.ndim(y) == 2 else example
            return self._rows.map(lambda e, _, X, y: _method(e, X, name)(y), [example], y=y)

        def sample(n_samples: int = 1, random_state: Seed = None) -> Any:
            rng = generator(random_state)
            return self._rows.draws(
                lambda e, X, _, partition_rng: _method(e, X, name)(n_samples, partition_rng), rng
            )

        def other(*args: Any, **kwargs: Any) -> Any:
            return self._rows.map(lambda e, _, X: _method(e, X, name)(*args, **kwargs))

        return {"cdf": at_y, "logpdf": at_y, "crps": at_y, "sample": sample}.get(name, other)


def distribution_of(estimator: Any, X: Any) -> Any:
    """Return `predict_dist` for rows in memory, without its warning about point estimates."""
    with estimator._predicting(X) as X:
        return estimator._distribution(X)


def _method(estimator: Any, X: Any, name: str) -> Callable[..., Any]:
    """Return the method `name` of the predictive distribution at X."""
    return getattr(distribution_of(estimator, X), name)
