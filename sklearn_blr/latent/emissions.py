"""What a mixture or a chain needs of its components, and where they start."""

from __future__ import annotations

import warnings
from typing import Any, Protocol

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend import Array, Place, as_float, namespace, to_host
from sklearn_blr.backend.blocks import steady_blas
from sklearn_blr.families import Family
from sklearn_blr.latent.normals import Normals, NormalWishart
from sklearn_blr.latent.shapes import Shapes
from sklearn_blr.loop import step
from sklearn_blr.models.columns import ColumnStatistics
from sklearn_blr.rule import Natural
from sklearn_blr.sources import Batch, Rows, Source, Work

_CLUSTERED_ROWS, _MIN_BLOCK_ROWS = 50_000, 64


class Reader(Protocol):
    """The components, where the rows are. `shares` and densities are ``(components, rows)``."""

    @property
    def values_per_row(self) -> int: ...

    def features(self, X: Array) -> Array: ...

    def log_densities(self, features: Array) -> Array:
        """Their expectations under the candidate."""

    def sums(self, features: Array, shares: Array) -> tuple[Array, ...]: ...


class Emissions(Family, Protocol):
    def reader(self, place: Place) -> Reader: ...

    def site(self, sums: tuple[Array, ...]) -> Natural: ...

    def divergence(self) -> float: ...


def work_of(reader: Reader) -> Work:
    return Work(8 * reader.values_per_row, _MIN_BLOCK_ROWS)


def cluster_centers(rows: Source, count: int, seed: np.random.RandomState, scale: Array) -> Array:
    """By k-means on a bounded subsample, in units of `scale`."""

    def cluster(some: Rows) -> Array:
        from sklearn.cluster import KMeans  # It is slow to import.

        X, weight = as_float(to_host(some.X)) / scale, to_host(some.weight)
        if weight is not None and not weight.any():  # The subsample missed every row that counts.
            weight = None
        # It warns of duplicate rows, and sets BLAS's limit.
        with steady_blas(), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            found = KMeans(count, n_init=1, random_state=seed).fit(X, sample_weight=weight)
        return found.cluster_centers_ * scale

    stride = -(-rows.n_rows // max(_CLUSTERED_ROWS, 10 * count))
    return rows.every(stride | 1).gathered(cluster)


def nearest(centers: Array, scale: Array, place: Place) -> Any:
    """A function from rows to ones and zeros ``(centers, rows)``."""
    reader = Shapes(centers, np.broadcast_to(scale**2, centers.shape)).reader(place)
    labels = place.move(np.arange(len(centers))[:, None])
    return lambda X: as_float(
        namespace(labels).argmin(reader.distances(reader.features(X)), axis=0) == labels
    )


def taught(q: Any, rows: Source, shares: Any) -> Any:
    """After a step at rate 1, with the shares that a function gives each `Batch`."""
    reader = q.reader(rows.place)

    def block(batch: Batch) -> tuple[Array, ...]:
        return reader.sums(reader.features(batch.X), shares(batch) * batch.weight)

    return step(q, q.site(rows.sum(block, work_of(reader))), 1.0)


def blank_normals(
    centers: Array, columns: ColumnStatistics, covariance_type: str, floor: Array
) -> Normals:
    """Only coordinates, for the first step."""
    variances = np.broadcast_to(columns.std**2 + floor, centers.shape)
    if covariance_type in ("full", "tied"):
        variances = variances[..., None] * np.eye(centers.shape[1])
    return Normals.at(Shapes(centers, variances), covariance_type, floor)


def data_prior(rows: Source, columns: ColumnStatistics) -> NormalWishart:
    """The rows' own mean and covariance, worth one row and as few as a Wishart allows."""
    size, total = columns.mean.size, rows.total_weight
    whole = blank_normals(columns.mean[None], columns, "full", 0 * columns.mean)
    whole = taught(whole, rows, lambda batch: namespace(batch.y).ones_like(batch.y[None, :]))
    covariance = whole.spreads[0] * (total / (total - 1) if total > 1 else 1.0)
    scatter = covariance + np.diag(1e-12 * columns.std**2)  # A column may be constant.
    return NormalWishart(columns.mean, np.ones(()), np.asarray(float(size)), scatter)
