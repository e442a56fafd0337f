"""Prepare a fit on Dask partitions: the first pass, and the estimator's snapshot for the tasks.

The first pass validates every partition and merges what a fit must know before it starts: the
number of rows, the statistics of the columns, and a classifier's labels.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
from sklearn.base import is_classifier

from sklearn_blr.backend import Array, Device
from sklearn_blr.data import Rows, table
from sklearn_blr.data.columns import ColumnStatistics, column_statistics
from sklearn_blr.data.dask import Blocks, Table, stand_in
from sklearn_blr.data.partitions import PartitionMetadata, Partitions, on_device
from sklearn_blr.data.scaling import Scaling, scaling_of
from sklearn_blr.estimators.state import FROM_RESULT
from sklearn_blr.estimators.state.routing import REQUESTS_ATTRIBUTE
from sklearn_blr.estimators.validation.inputs import (
    check_features,
    check_target,
    check_values,
    check_weights,
    refuse_values,
)
from sklearn_blr.estimators.validation.labels import check_labels, known_labels
from sklearn_blr.inference.settings import Settings
from sklearn_blr.terms.observed import Observed

Statistics = TypeVar("Statistics", Scaling, ColumnStatistics)


@dataclass(frozen=True)
class EstimatorSnapshot:
    """The attributes of an estimator that a Dask task needs.

    Tasks take a snapshot, so that a later fit cannot change a result that is still lazy.
    """

    estimator_class: Any
    attributes: dict[str, Any]

    @classmethod
    def of(cls, estimator: Any, *fitted_attributes: str) -> EstimatorSnapshot:
        """Take a snapshot that has, of the public fitted attributes, only those that are named.

        A stream's buffer is left out because it is large. Metadata routing requests are left out
        because they may refer to the whole estimator.
        """
        dropped = FROM_RESULT | {"_stream", REQUESTS_ATTRIBUTE}
        kept = {name: value for name, value in vars(estimator).items() if name not in dropped}
        named = {name: getattr(estimator, name) for name in fitted_attributes}
        return cls(type(estimator), kept | named)

    def restored(self) -> Any:
        """Return a new estimator with these attributes, which a task is free to change."""
        estimator = self.estimator_class.__new__(self.estimator_class)
        vars(estimator).update(self.attributes)
        return estimator


@dataclass(frozen=True)
class _Summary(Generic[Statistics]):
    """What the first pass finds in one partition, or in several consecutive ones."""

    metadata: PartitionMetadata
    statistics: Statistics | None  # None if no row has a positive weight.
    label_weights: dict[Any, float] = field(default_factory=dict)  # The total of each label.
    label_dtypes: frozenset[Any] = frozenset()

    def merged(self, other: _Summary[Statistics]) -> _Summary[Statistics]:
        """Return the summary of these partitions followed by the `other` ones."""
        metadata = self.metadata.joined(other.metadata)
        statistics = self.statistics or other.statistics
        if self.statistics and other.statistics:
            share = other.metadata.total_weight / metadata.total_weight
            statistics = self.statistics.merged(other.statistics, share, forgets=False)
        label_weights = dict(self.label_weights)
        for label, weight in other.label_weights.items():
            label_weights[label] = label_weights.get(label, 0) + weight
        return _Summary(metadata, statistics, label_weights, self.label_dtypes | other.label_dtypes)


def _first_pass(
    blocks: Blocks, device: Device, summarize: Callable[[tuple[Any, ...]], _Summary[Statistics]]
) -> _Summary[Statistics]:
    """Summarise each partition that has rows, and merge the summaries in order."""

    def on_partition(parts: tuple[Any, ...]) -> Any:
        return summarize(parts) if parts[0].shape[0] else _Summary(PartitionMetadata((0,)), None)

    return blocks.reduce(on_device(device, on_partition), _Summary.merged)


def observe_partitions(X: Any, observe: Callable[[table.Table], Observed]) -> Observed:
    """Make the pass from which terms learn their levels and ranges."""

    def on_partition(parts: tuple[Any, ...]) -> Observed | None:
        return observe(table.Table.of(parts[0])).thinned() if parts[0].shape[0] else None

    def merged(first: Observed | None, second: Observed | None) -> Observed | None:
        return first.merged(second) if first and second else first or second

    observed = Table.of(X).blocks.reduce(on_partition, merged)
    check_totals(observed.n_rows if observed else 0, 1.0)
    assert observed is not None
    return observed


def example_row(estimator: Any, X: Any) -> Any:
    """Return a made-up row with the columns of a Dask X, which the estimator accepts."""
    row, encoding = stand_in(X), estimator._encoding
    if encoding is None or row.shape[1] != estimator.n_features_in_:
        return row
    return encoding.with_known_levels(row)


def check_totals(n_rows: int, total_weight: float) -> None:
    """Raise if all partitions are empty, or if all rows have zero weight."""
    if not n_rows:
        raise ValueError("Every partition of X is empty. At least one row is required.")
    check_weights([total_weight], 1)


@dataclass(frozen=True)
class _SupervisedReader:
    """Validates and encodes a partition's X, y and weights, as `fit` does for rows in memory."""

    snapshot: EstimatorSnapshot
    settings: Settings
    device: Device

    def _validated(self, estimator: Any, parts: tuple[Any, ...]) -> tuple[Array, Array, Array]:
        X, y, weight = parts
        n_rows = X.shape[0]
        return (
            check_features(estimator, X, reset=False),
            check_target(estimator, y, n_rows),
            check_weights(weight, n_rows, may_be_zero=True),
        )

    def _encoded(self, estimator: Any, y: Array, weight: Array | None) -> tuple[Array, Array]:
        settings = self.settings
        return estimator._encode_target(y, weight, settings.traits, settings.class_weights)

    def read(self, parts: tuple[Any, ...]) -> Rows:
        estimator = self.snapshot.restored()
        X, y, weight = self._validated(estimator, parts)
        return estimator._rows(
            X, *self._encoded(estimator, y, weight), self.device, self.settings.traits
        )

    def summarize(self, parts: tuple[Any, ...], *, finds_labels: bool) -> _Summary[Scaling]:
        """Summarise a partition. With `finds_labels`, the classes need not be known yet."""
        estimator = self.snapshot.restored()
        X, y, weight = self._validated(estimator, parts)
        label_weights = dict[Any, float]()
        label_dtypes = frozenset[Any]()
        if finds_labels:
            labels = check_labels(y)
            y = known_labels(y, labels)
            totals, y = np.bincount(y, weight), y.astype(np.float64)
            label_weights = dict(zip(labels.tolist(), totals.tolist(), strict=True))
            label_dtypes = frozenset([labels.dtype])
        else:
            y, weight = self._encoded(estimator, y, weight)
        rows = estimator._rows(X, y, weight, self.device, self.settings.traits)
        scaling = None
        if rows.total_weight:
            scaling = scaling_of(rows, self.settings.traits.link, self.settings.fit_intercept)
            if not np.isfinite(scaling.columns.variance).all():
                refuse_values(estimator, X)
        else:
            check_values(estimator, X)
        return _Summary(PartitionMetadata.of(rows), scaling, label_weights, label_dtypes)


def read_partitions(
    estimator: Any, settings: Settings, X: Any, y: Any, sample_weight: Any, device: Device
) -> tuple[Partitions, Scaling, Settings]:
    """Make the first pass for a regressor or classifier, and return the rows and their scaling.

    A classifier learns its classes here, and the returned settings have their number and weights.
    """
    if y is None:
        check_target(estimator, y, 0)  # This raises the usual error.
    blocks = Table.of(X, y=y, sample_weight=sample_weight).blocks
    reader = _SupervisedReader(EstimatorSnapshot.of(estimator), settings, device)
    summary = _first_pass(
        blocks, device, partial(reader.summarize, finds_labels=is_classifier(estimator))
    )
    check_totals(sum(summary.metadata.lengths), summary.metadata.total_weight)
    if is_classifier(estimator):
        settings = _with_classes(estimator, summary, settings)
        reader = _SupervisedReader(EstimatorSnapshot.of(estimator), settings, device)
        if settings.class_weights is not None:  # The scaling depends on the rows' final weights.
            summary = _first_pass(blocks, device, partial(reader.summarize, finds_labels=False))
    assert summary.statistics is not None
    rows = Partitions.without_empty(blocks, reader.read, summary.metadata, device)
    return rows, summary.statistics, settings


def _with_classes(estimator: Any, summary: _Summary[Scaling], settings: Settings) -> Settings:
    """Let the estimator learn its classes and their weights from each label's total weight."""
    labels = np.array(list(summary.label_weights), dtype=np.result_type(*summary.label_dtypes))
    totals = np.array(list(summary.label_weights.values()), dtype=np.float64)
    # Each label goes in twice. If all values were distinct, scikit-learn would warn that y may be
    # a regression target.
    return estimator._learn_classes(labels.repeat(2), totals.repeat(2) / 2, settings)


def read_unlabelled_partitions(
    estimator: Any, X: Any, sample_weight: Any, device: Device
) -> tuple[Partitions, ColumnStatistics]:
    """Make the first pass for an estimator without y. Return the rows and their statistics."""
    blocks = Table.of(X, sample_weight=sample_weight).blocks
    snapshot = EstimatorSnapshot.of(estimator)

    def read(parts: tuple[Any, ...]) -> Rows:
        X = snapshot.restored()._read_rows(parts[0], reset=False)
        return Rows.unlabelled(X, check_weights(parts[1], X.shape[0], may_be_zero=True), device)

    def summarize(parts: tuple[Any, ...]) -> _Summary[ColumnStatistics]:
        rows = read(parts)
        columns = column_statistics(rows) if rows.total_weight else None
        return _Summary(PartitionMetadata.of(rows), columns)

    summary = _first_pass(blocks, device, summarize)
    if summary.statistics is None:
        raise ValueError("X has no row with a positive sample_weight. At least one is required.")
    return Partitions.without_empty(blocks, read, summary.metadata, device), summary.statistics
