"""The first q of a Gaussian mixture, from k-means and from any values that the user gives."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from sklearn_blr.backend import Array
from sklearn_blr.data import Source
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.atoms import with_atom_bounds
from sklearn_blr.latent.covariances import Covariances, CovarianceType
from sklearn_blr.latent.emissions import data_site
from sklearn_blr.latent.gaussians import GaussianComponents, NormalWishart
from sklearn_blr.latent.kmeans import cluster_centers, nearest_center, subsample, unit_free_scale
from sklearn_blr.latent.mixture import MixturePosterior, e_step
from sklearn_blr.latent.rounding import TINY_COUNT
from sklearn_blr.latent.spacing import Spacing, VarianceGuard

# The unit-free k-means sees at most this many rows. It is often discarded, so it must cost little.
_UNIT_FREE_ROWS = 4096
# Its clusters must gain this many nats a row. Less means that they are about the same clusters.
_LEAST_GAIN = 0.02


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

    def starts(self, n_init: int) -> list[Callable[[], MixturePosterior]]:
        """Return a function that gives the start of each run.

        k-means runs in the units of X, as in scikit-learn. A column of noise in large units would
        capture it. So if a unit-free k-means finds better clusters, each start is run both ways.
        """
        in_units = partial(self._start, np.ones_like(self.spacing.width))
        if 1 in (self.n_components, self.spacing.width.size) or self.given.means is not None:
            return [in_units] * n_init
        # With a copy of the seed, the starts in the units of X stay those of scikit-learn.
        sample = subsample(self.sample, self.n_components, _UNIT_FREE_ROWS)
        other = replace(self, sample=sample, seed=deepcopy(self.seed))
        unit_free = partial(other._start, unit_free_scale(self.spacing))
        first, second = in_units(), unit_free()
        starts: list[Callable[[], MixturePosterior]] = [lambda: first]
        later: list[Callable[[], MixturePosterior]] = [in_units]
        if atoms := self.spacing.atoms:
            starts.insert(0, lambda: with_atom_bounds(atoms, second))
            later.insert(0, lambda: with_atom_bounds(atoms, unit_free()))
        # An atom's narrow cluster would make the first start look better than it is.
        if atoms or _is_promising(second, first):
            starts.insert(0, lambda: second)
            later.insert(0, unit_free)
        return starts + later * (n_init - 1)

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


def _is_promising(start: MixturePosterior, other: MixturePosterior) -> bool:
    """Return whether the `start` fits the rows clearly better than the `other` one."""
    try:
        return _fit_of_clusters(start) > _fit_of_clusters(other) + _LEAST_GAIN
    except InvalidCandidate:  # A cluster has no variance, which its own run will report.
        return False


def _fit_of_clusters(q: MixturePosterior) -> float:
    """Return the mean log density of the rows and their k-means clusters, up to a constant."""
    components = replace(q.components, prior=None)
    shares = components.counts / components.counts.sum()
    covariances = components.covariances
    # The squared distances matter only where a variance is bounded, so correlations are left out.
    distances = np.sum(components.sample_covariances.variances / covariances.variances, axis=1)
    return float(-entr(shares).sum() - shares @ (covariances.log_det() + distances) / 2)
