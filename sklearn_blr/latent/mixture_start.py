"""The first q of a Gaussian mixture, from k-means and from any values that the user gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data import Source
from sklearn_blr.latent.covariances import Covariances, CovarianceType
from sklearn_blr.latent.emissions import data_site
from sklearn_blr.latent.gaussians import GaussianComponents, NormalWishart
from sklearn_blr.latent.kmeans import cluster_centers, nearest_center
from sklearn_blr.latent.mixture import MixturePosterior, e_step
from sklearn_blr.latent.rounding import TINY_COUNT
from sklearn_blr.latent.spacing import Spacing, VarianceGuard


class InitialValues(NamedTuple):
    """The starting values that the user gives. k-means supplies each one that is None."""

    weights: Array | None
    means: Array | None
    covariances: Covariances | None


class Regularization(NamedTuple):
    """The guard on a mixture's variances, and its priors. Both priors are None for EM."""

    guard: VarianceGuard
    prior: NormalWishart | None
    weight_prior: float | None

    def applied_to(self, components: GaussianComponents) -> MixturePosterior:
        """Return the posterior that the statistics of these `components` then have."""
        floor, least = self.guard
        components = replace(components, floor=floor, least_variances=least, prior=self.prior)
        return MixturePosterior(components, self.weight_prior)


@dataclass(frozen=True)
class MixtureInitializer:
    """Draws the starts of a mixture. Each one advances the `seed`, so that restarts differ."""

    rows: Source
    sample: Source  # the subsample of the rows for k-means
    spacing: Spacing
    n_components: int
    covariance_type: CovarianceType
    given: InitialValues
    regularization: Regularization
    seed: np.random.RandomState

    def starts(self) -> list[Callable[[], MixturePosterior]]:
        """Return a function that draws a start, for each scaling of the columns that is tried.

        A discrete column may be noise, or it may define the clusters. k-means cannot tell which,
        but the objective can. So k-means runs both with such columns shrunk and in the units of X.
        """
        shrunk = _shrinking_scale(self.spacing)
        needs_clusters = self.n_components > 1 and any(value is None for value in self.given)
        scales = [shrunk]
        if needs_clusters and np.any(shrunk > 1):
            scales.append(np.ones_like(shrunk))
        return [partial(self._start, scale) for scale in scales]

    def _start(self, scale: Array) -> MixturePosterior:
        """Return a new start: the statistics of k-means' clusters, or the given values.

        k-means divides each column by its `scale`, of shape (n_features,).
        """
        if all(value is None for value in self.given):
            return self.regularization.applied_to(self._from_kmeans(scale))
        weights, means, covariances = self.given
        if weights is None or means is None or covariances is None:
            clusters = self._from_kmeans(scale)
            weights = clusters.counts + TINY_COUNT if weights is None else weights
            means = clusters.means if means is None else means
            covariances = clusters.covariances if covariances is None else covariances
        components = GaussianComponents.from_parameters(
            means, covariances, self.covariance_type, self.regularization.guard.floor
        )
        components = replace(components, counts=weights + TINY_COUNT)
        if self.regularization.prior is not None:
            # Variational Bayes needs the statistics of rows, so take them from one E step.
            site, _ = e_step(MixturePosterior(components, None), self.rows)
            components = components.with_natural(site)
        return self.regularization.applied_to(components)

    def _from_kmeans(self, scale: Array) -> GaussianComponents:
        """Return the statistics of the rows that are nearest to each centre or given mean."""
        centers = self.given.means
        if centers is None:
            centers = cluster_centers(
                self.sample, self.n_components, self.seed, scale, self.spacing
            )
        one_hot = nearest_center(centers, scale, self.rows.device)
        floor, least = self.regularization.guard
        placeholder = GaussianComponents.placeholder(
            centers, self.spacing, self.covariance_type, floor
        )
        site = data_site(placeholder, self.rows, lambda batch: one_hot(batch.X))
        return replace(placeholder.with_natural(site), least_variances=least)


def _shrinking_scale(spacing: Spacing) -> Array:
    """Return the divisors that shrink the discrete columns for k-means. Other columns have 1.

    A discrete column is shrunk until one of its steps is at most half the interquartile range of
    the widest continuous column. Otherwise k-means would split the rows on an irrelevant binary
    column whenever that column has the larger units.
    """
    ranges = spacing.interquartile_range
    continuous = ranges[(spacing.resolution == 0) & np.isfinite(ranges)]
    widest = continuous.max() if continuous.size else np.inf
    return np.maximum(2 * spacing.resolution / widest, 1.0)
