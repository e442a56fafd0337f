"""The k-means clustering from which mixtures and hidden Markov models start."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend import Array, Device, as_float, namespace, to_host
from sklearn_blr.backend.blocks import steady_blas
from sklearn_blr.data import Rows, Source
from sklearn_blr.latent.covariances import DiagonalCovariances
from sklearn_blr.latent.rounding import RELATIVE_ROUNDING
from sklearn_blr.latent.spacing import Spacing, sample_stride

# The most rows that k-means sees. EM refines the centres on all rows, so a subsample is enough, and
# it bounds the time and the memory of the start.
_MAX_ROWS = 50_000
# With very many clusters, the subsample may grow to this many rows for each, so that none is empty.
_ROWS_PER_CLUSTER = 10
# Values are clipped at this distance from the median, in widths of the widest column. k-means
# expands its squared distances, so a more distant value would round away those of the other rows.
_CLIP_DISTANCE = 1e6


def subsample(rows: Source, n_clusters: int, size: int = _MAX_ROWS) -> Source:
    """Return about `size` evenly spaced rows at most, or more if k-means needs them."""
    return rows.every(sample_stride(rows.n_rows, max(size, _ROWS_PER_CLUSTER * n_clusters)))


def unit_free_scale(spacing: Spacing) -> Array:
    """Return a divisor for each column under which k-means does not depend on the units of X.

    It is the standard deviation that is left after the column's best split in two, so a column with
    two modes outweighs one of noise. A discrete column's is at least that of its variance bound.
    Correlated columns share one column's weight, so that a common factor of noise does not win.
    """
    X = spacing.without_outliers(spacing.sample) - spacing.median
    X -= X.mean(axis=0)
    n_rows, variance = len(X), np.mean(X**2, axis=0)
    n_below = np.arange(1, n_rows)[:, None]
    explained = np.cumsum(np.sort(X, axis=0), axis=0)[:-1] ** 2 / (n_below * (n_rows - n_below))
    left = np.maximum(variance - explained.max(axis=0, initial=0), RELATIVE_ROUNDING * variance)
    Z = X / np.sqrt(n_rows * spacing.variances_or_widths(variance))
    squared_correlations = np.sum(Z * np.linalg.multi_dot([Z, Z.T, Z]), axis=0)
    left = spacing.variances_or_widths(left + spacing.least_variances)
    return np.sqrt(left * np.maximum(squared_correlations, 1.0))


def cluster_centers(
    sample: Source, n_clusters: int, seed: np.random.RandomState, scale: Array, spacing: Spacing
) -> Array:
    """Run k-means on a `subsample`, with each column divided by its `scale`.

    The centres are returned in the units of X, with shape (n_clusters, n_features).
    """
    limit = _CLIP_DISTANCE * np.max(spacing.width / scale)
    low, high = spacing.median / scale - limit, spacing.median / scale + limit

    def cluster(rows: Rows) -> Array:
        from sklearn.cluster import KMeans  # The import is slow, so it waits until it is needed.

        X = as_float(to_host(rows.X)) / scale
        clipped = X if np.all((low <= X) & (high >= X)) else np.clip(X, low, high)
        weight = to_host(rows.weight)
        if weight is not None and not weight.any():  # The subsample has only rows of weight 0.
            weight = None
        # KMeans changes the number of BLAS threads, and warns if rows are duplicates.
        with (
            steady_blas(),
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
            config_context(assume_finite=True, skip_parameter_validation=True),
        ):
            kmeans = KMeans(n_clusters, n_init=1, random_state=seed)
            kmeans.fit(clipped, sample_weight=weight)
        centers, labels = kmeans.cluster_centers_, kmeans.labels_
        if clipped is not X:  # Move each centre to the mean of its unclipped rows.
            weight = np.ones(len(X)) if weight is None else weight
            for label in np.unique(labels[weight > 0]):
                centers[label] = np.average(X, axis=0, weights=weight * (labels == label))
        return centers * scale

    return sample.gathered(cluster)


def nearest_center(centers: Array, scale: Array, device: Device) -> Callable[[Array], Array]:
    """Return a function that one-hot encodes each row's nearest centre, as (centres, rows)."""
    metric = DiagonalCovariances(np.broadcast_to(scale**2, centers.shape))
    evaluator = metric.evaluator(centers, np.zeros(len(centers)), device)
    labels = device.move(np.arange(len(centers))[:, None])

    def one_hot(X: Array) -> Array:
        distances = evaluator.squared_distances(evaluator.features(X))
        return as_float(namespace(labels).argmin(distances, axis=0) == labels)

    return one_hot
