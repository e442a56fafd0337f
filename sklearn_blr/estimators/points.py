"""Rows without a target, in memory or in Dask's partitions."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeAlias

from sklearn_blr.backend import HOST, Array, Device, to_host
from sklearn_blr.data import Rows
from sklearn_blr.data.columns import ColumnStatistics, column_statistics
from sklearn_blr.data.dask import Table
from sklearn_blr.data.partitions import PartitionMetadata, Partitions
from sklearn_blr.estimators.replica import Replica
from sklearn_blr.estimators.validation.inputs import check_weights

_Findings: TypeAlias = tuple[PartitionMetadata, ColumnStatistics | None]


def points(X: Array, weight: Array | None, device: Device) -> Rows:
    """From checked arrays."""
    y = device.xp.zeros(X.shape[0], dtype=device.xp.float64, device=device.handle)
    return Rows(device.hold(X), y, None if weight is None else device.move(weight))


def _read(replica: Replica, parts: tuple[Any, ...]) -> Rows:
    X = to_host(replica.restored()._read_rows(parts[0], reset=False))
    return points(X, check_weights(parts[1], X.shape[0], may_be_zero=True), HOST)


def _survey(replica: Replica, parts: tuple[Any, ...]) -> _Findings:
    if not parts[0].shape[0]:
        return PartitionMetadata((0,)), None
    rows = _read(replica, parts)
    return PartitionMetadata.of(rows), column_statistics(rows) if rows.total_weight else None


def _joined(first: _Findings, second: _Findings) -> _Findings:
    metadata = first[0].joined(second[0])
    if first[1] is None or second[1] is None:
        return metadata, first[1] or second[1]
    share = second[0].total_weight / metadata.total_weight
    return metadata, first[1].merged(second[1], share, forgets=False)


def partitioned_points(estimator: Any, X: Any, weight: Any) -> tuple[Partitions, ColumnStatistics]:
    """One pass checks them, and finds the columns' statistics."""
    blocks, replica = Table.of(X, sample_weight=weight).blocks, Replica.of(estimator)
    metadata, columns = blocks.reduce(partial(_survey, replica), _joined)
    if columns is None:
        raise ValueError("X has no row with a positive sample_weight. At least one is required.")
    return Partitions.without_empty(blocks, partial(_read, replica), metadata), columns
