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
from sklearn_blr.latent.spacing import Spacing, sample_stride

# The most rows that k-means sees. EM refines the centres on all rows, so a subsample is enough, and
# it bounds the time and the memory of the start.
_MAX_ROWS = 50_000
# With very many clusters, the subsample may grow to this many rows for each, so that none is empty.
_ROWS_PER_CLUSTER = 10
# Values are clipped at this distance from the median, in widths of the widest column. k-means
# expands its squared distances, so a more distant value would round away those of the other rows.
_CLIP_DISTANCE = 1e6


def subsample(rows: Source, n_clusters: int) -> Source:
    """Return evenly spaced rows, as many as k-means needs."""
    return rows.every(sample_stride(rows.n_rows, max(_MAX_ROWS, _ROWS_PER_CLUSTER * n_clusters)))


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
