"""What a mixture or a chain needs of its components, and where they start."""

from __future__ import annotations

import warnings
from typing import Any, Protocol

import numpy as np
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend import Array, Device, as_float, namespace, to_host
from sklearn_blr.backend.blocks import steady_blas
from sklearn_blr.data import Batch, BlockHint, Rows, Source
from sklearn_blr.families import Family
from sklearn_blr.latent.normals import Normals, NormalWishart
from sklearn_blr.latent.shapes import Shapes
from sklearn_blr.latent.spacing import Spacing, sample_stride
from sklearn_blr.loop import step
from sklearn_blr.rule import Natural

_CLUSTERED_ROWS, _MIN_BLOCK_ROWS = 50_000, 64
# In widths of a column. k-means expands its squares, so a value further out would round the rest.
_CLUSTERED_REACH = 1e6


class Reader(Protocol):
    """The components, where the rows are. `shares` and densities are ``(components, rows)``."""

    @property
    def values_per_row(self) -> int: ...

    def features(self, X: Array) -> Array: ...

    def log_densities(self, features: Array) -> Array:
        """Their expectations under the candidate."""

    def sums(self, features: Array, shares: Array) -> tuple[Array, ...]: ...


class Emissions(Family, Protocol):
    def reader(self, device: Device) -> Reader: ...

    def site(self, sums: tuple[Array, ...]) -> Natural: ...

    def divergence(self) -> float: ...


def work_of(reader: Reader) -> BlockHint:
    return BlockHint(8 * reader.values_per_row, _MIN_BLOCK_ROWS)


def subsample(rows: Source, n_components: int) -> Source:
    """As many of the rows as k-means needs."""
    return rows.every(sample_stride(rows.n_rows, max(_CLUSTERED_ROWS, 10 * n_components)))


def cluster_centers(
    sample: Source, count: int, seed: np.random.RandomState, scale: Array, spacing: Spacing
) -> Array:
    """By k-means on a `subsample`, in units of `scale`."""
    reach = _CLUSTERED_REACH * np.max(spacing.width / scale)
    low, high = spacing.median / scale - reach, spacing.median / scale + reach

    def cluster(some: Rows) -> Array:
        from sklearn.cluster import KMeans  # It is slow to import.

        X, weight = as_float(to_host(some.X)) / scale, to_host(some.weight)
        clipped = X if np.all((low <= X) & (high >= X)) else np.clip(X, low, high)
        if weight is not None and not weight.any():  # The subsample missed every row that counts.
            weight = None
        # It warns of duplicate rows, and sets BLAS's limit.
        with (
            steady_blas(),
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
            config_context(assume_finite=True, skip_parameter_validation=True),
        ):
            found = KMeans(count, n_init=1, random_state=seed).fit(clipped, sample_weight=weight)
        centers = found.cluster_centers_
        if clipped is not X:
            weight = np.ones(len(X)) if weight is None else weight
            for label in np.unique(found.labels_[weight > 0]):
                centers[label] = np.average(X, axis=0, weights=weight * (found.labels_ == label))
        return centers * scale

    return sample.gathered(cluster)


def nearest(centers: Array, scale: Array, device: Device) -> Any:
    """A function from rows to ones and zeros ``(centers, rows)``."""
    reader = Shapes(centers, np.broadcast_to(scale**2, centers.shape)).reader(device)
    labels = device.move(np.arange(len(centers))[:, None])
    return lambda X: as_float(
        namespace(labels).argmin(reader.distances(reader.features(X)), axis=0) == labels
    )


def taught(q: Any, rows: Source, shares: Any) -> Any:
    """After a step at rate 1, with the shares that a function gives each `Batch`."""
    reader = q.reader(rows.device)

    def block(batch: Batch) -> tuple[Array, ...]:
        return reader.sums(reader.features(batch.X), shares(batch) * batch.weight)

    return step(q, q.site(rows.sum(block, work_of(reader))), 1.0)


def blank_normals(centers: Array, spacing: Spacing, covariance_type: str, floor: Array) -> Normals:
    """Only coordinates, for the first step."""
    variances = np.broadcast_to(spacing.width**2 + floor, centers.shape)
    if covariance_type in ("full", "tied"):
        variances = variances[..., None] * np.eye(centers.shape[1])
    return Normals.at(Shapes(centers, variances), covariance_type, floor)


def data_prior(rows: Source, spacing: Spacing) -> NormalWishart:
    """The rows' own mean and covariance, worth one row and as few as a Wishart allows.

    Outliers are left out, as the prior would pass their variance on to every component.
    """
    device, size, total = rows.device, spacing.median.size, rows.total_weight
    shapes = Shapes(spacing.median[None], np.diag(spacing.width**2)[None])
    blank = Normals.at(shapes, "full", np.zeros(size))
    reader = blank.reader(device)
    there = spacing._replace(median=device.move(spacing.median), spread=device.move(spacing.spread))

    def block(batch: Batch) -> tuple[Array, ...]:
        X = there.without_outliers(as_float(device.move(batch.X)))
        return reader.sums(reader.features(X), batch.weight[None, :])

    whole = step(blank, blank.site(rows.sum(block, work_of(reader))), 1.0)
    covariance = whole.spreads[0] * (total / (total - 1) if total > 1 else 1.0)
    # Columns may be constant or collinear.
    scatter = covariance + np.diag(1e-12 * np.maximum(np.diag(covariance), spacing.width**2))
    return NormalWishart(whole.centers[0], np.ones(()), np.asarray(float(size)), scatter)
