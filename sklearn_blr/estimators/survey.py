"""The first pass over Dask partitions. It checks them, and finds the classes and the scaling."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier

from sklearn_blr.backend import HOST, Array, to_host
from sklearn_blr.data import Rows
from sklearn_blr.data.dask import Table
from sklearn_blr.data.partitions import PartitionMetadata, Partitions
from sklearn_blr.data.scaling import Scaling, scaling_of
from sklearn_blr.estimators.replica import Replica
from sklearn_blr.estimators.validation.inputs import (
    check_features,
    check_target,
    check_values,
    check_weights,
    refuse_values,
)
from sklearn_blr.estimators.validation.labels import check_labels, known_labels
from sklearn_blr.inference.settings import Settings


class _Findings(NamedTuple):
    metadata: PartitionMetadata
    scaling: Scaling | None  # None without any weight
    label_weights: dict[Any, float]
    label_dtypes: frozenset[Any] = frozenset()

    def joined(self, other: _Findings) -> _Findings:
        metadata, scaling = self.metadata.joined(other.metadata), self.scaling or other.scaling
        if self.scaling and other.scaling:
            share = other.metadata.total_weight / metadata.total_weight
            scaling = self.scaling.merged(other.scaling, share, forgets=False)
        own = self.label_weights
        weights = own | {label: own.get(label, 0) + w for label, w in other.label_weights.items()}
        return _Findings(metadata, scaling, weights, self.label_dtypes | other.label_dtypes)


@dataclass(frozen=True)
class _Reader:
    """Makes `Rows` of a partition, as the estimator does of a table in memory."""

    replica: Replica
    settings: Settings

    def _checked(self, estimator: Any, parts: tuple[Any, ...]) -> tuple[Array, Array, Array]:
        X, y, weight = parts
        if not (n_rows := X.shape[0]):
            return None, None, None
        X = to_host(check_features(estimator, X, reset=False))
        return (
            X,
            check_target(estimator, y, n_rows),
            check_weights(weight, n_rows, may_be_zero=True),
        )

    def read(self, parts: tuple[Any, ...]) -> Rows:
        estimator = self.replica.restored()
        X, y, weight = self._checked(estimator, parts)
        return estimator._rows(
            X,
            *estimator._encode_target(y, weight, self.settings.traits, self.settings.class_weights),
            HOST,
        )

    def survey(self, parts: tuple[Any, ...], *, finds_labels: bool) -> _Findings:
        estimator, settings = self.replica.restored(), self.settings
        X, y, weight = self._checked(estimator, parts)
        if X is None:
            return _Findings(PartitionMetadata((0,)), None, {})
        found = _Findings(PartitionMetadata(()), None, {})
        if finds_labels:
            labels = check_labels(y)
            totals = np.bincount(y := known_labels(y, labels), weight).tolist()
            by_label = dict(zip(labels.tolist(), totals, strict=True))
            found = found._replace(label_weights=by_label, label_dtypes=frozenset([labels.dtype]))
        else:
            y, weight = estimator._encode_target(y, weight, settings.traits, settings.class_weights)
        rows = estimator._rows(X, y, weight, HOST)
        if not rows.total_weight:
            check_values(estimator, X)
            return found._replace(metadata=PartitionMetadata.of(rows))
        scaling = scaling_of(rows, settings.traits.link, settings.fit_intercept)
        if not np.isfinite(scaling.columns.variance).all():
            refuse_values(estimator, X)
        return found._replace(metadata=PartitionMetadata.of(rows), scaling=scaling)


def check_totals(n_rows: int, total_weight: float) -> None:
    """Some partitions may be empty or weightless, but not all."""
    if not n_rows:
        raise ValueError("Every partition of X is empty. At least one row is required.")
    check_weights([total_weight], 1)


def survey(
    estimator: Any, settings: Settings, X: Any, y: Any, sample_weight: Any
) -> tuple[Partitions, Scaling, Settings]:
    """The rows, their scaling, and the settings with the classes, which the estimator learns."""
    if y is None:
        check_target(estimator, y, 0)
    blocks = Table.of(X, y=y, sample_weight=sample_weight).blocks

    def look(reader: _Reader, *, finds_labels: bool) -> _Findings:
        return blocks.reduce(partial(reader.survey, finds_labels=finds_labels), _Findings.joined)

    reader = _Reader(Replica.of(estimator), settings)
    found = look(reader, finds_labels=is_classifier(estimator))
    check_totals(sum(found.metadata.lengths), found.metadata.total_weight)
    if is_classifier(estimator):
        settings = _with_classes(estimator, found, settings)
        reader = _Reader(Replica.of(estimator), settings)
        if settings.class_weights is not None:  # The scaling depends on the rows' final weights.
            found = look(reader, finds_labels=False)
    assert found.scaling is not None
    return Partitions.without_empty(blocks, reader.read, found.metadata), found.scaling, settings


def _with_classes(estimator: Any, found: _Findings, settings: Settings) -> Settings:
    """Let the estimator learn its classes and their weights from each label's total weight."""
    labels = np.array(list(found.label_weights), dtype=np.result_type(*found.label_dtypes))
    totals = np.array(list(found.label_weights.values()), dtype=np.float64)
    # Each label twice, or scikit-learn would suspect a real target.
    return estimator._learn_classes(labels.repeat(2), totals.repeat(2) / 2, settings)
