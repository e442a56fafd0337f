"""Merge the Gaussians at many values of the hyperparameters into a mixture of a few.

Each value is a *node* of a quadrature rule. Nodes with similar posteriors are merged by matching
their moments, so the mixture has exactly the mean and the covariance of the whole rule.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import DenseMatrix
from sklearn_blr.inference.integration.scales import PriorScales
from sklearn_blr.likelihoods.gaussian import variance_inflation
from sklearn_blr.priors.marginal import Marginal
from sklearn_blr.result import Component

# Predictions cost in proportion to the number of components.
_MAX_COMPONENTS = 8
# Splitting stops once no weight's sd varies within the clusters by more than this variance, as a
# share of its overall sd. What is left moves an interval's ends by under 0.02 standard deviations.
_NEGLIGIBLE_SCATTER = 0.004
# A mean that varies with the sd skews a weight, but one that varies alone merely widens it, which
# matching the moments captures. So the means count for less than the sds.
_MEAN_IMPORTANCE = 0.5
_INTERVAL_SCORE = 1.645  # The half width of a 90% interval, in standard deviations.


def partition(features: Array, weights: Array, most: int, tolerance: float = 0.0) -> list[Array]:
    """Return the indices of at most `most` clusters of weighted points, of shape (n, features).

    The cluster with the most scatter is cut at its mean, across its principal axis, until no
    feature's variance within the clusters exceeds the `tolerance`. The `weights` sum to 1.
    """

    def deviations(cluster: Array) -> Array:
        points = features[cluster]
        return points - weights[cluster] @ points / weights[cluster].sum()

    clusters = [np.flatnonzero(weights > 0)]
    scatters = [weights[clusters[0]] @ deviations(clusters[0]) ** 2]
    while len(clusters) < most and np.sum(scatters, axis=0).max(initial=0.0) > tolerance:
        widest = int(np.argmax(np.sum(scatters, axis=1)))
        cluster = clusters[widest]
        centered = deviations(cluster)
        # Two power iterations from the widest feature are close enough to the principal axis.
        scores = centered[:, np.argmax(scatters[widest] > 0.999 * scatters[widest].max())]
        for _ in range(2):
            axis = (weights[cluster] * scores) @ centered
            scores = centered @ (axis / np.abs(axis).max())
        halves = [cluster[scores <= 0], cluster[scores > 0]]
        if not all(half.size for half in halves):
            break
        clusters[widest : widest + 1] = halves
        scatters[widest : widest + 1] = [weights[half] @ deviations(half) ** 2 for half in halves]
    return clusters


@dataclass(frozen=True)
class Nodes:
    """M weighted Gaussians over d weights, in the whitened coordinates of the `mode`'s q."""

    mode: Component
    scales: PriorScales
    weights: Array  # (M,); they sum to 1
    shifts: Array  # (M, d), of the means
    variances: Array  # (M, d), of the weights themselves
    # From a coefficient for each node to that combination of their covariances, of shape (d, d).
    combine: Callable[[Array], Array]
    prior_variances: Array  # (M, G), the inverse of each learnt scale
    angles: Array  # (M, Q)
    marginals: tuple[Marginal, ...]
    # For a learnt Gaussian noise: each node's mean precision, and mean variance, as multiples of
    # the mode's. `variances` and `combine` are at the mode's noise, and proportional to it.
    noise_precisions: Array | None = None
    noise_variances: Array | None = None

    @property
    def _noise_factors(self) -> Array:
        return np.ones_like(self.weights) if self.noise_variances is None else self.noise_variances

    @cached_property
    def _moments(self) -> tuple[Array, Array, Array]:
        """The nodes' means less the mode's, their sds, and the overall sd of each weight."""
        means = self.mode.gaussian.covariance.unwhiten_shifts(self.shifts)
        variances = self._noise_factors[:, None] * np.maximum(self.variances, 0.0)
        overall = np.sqrt(self.weights @ (variances + (means - self.weights @ means) ** 2))
        return means, np.sqrt(variances), overall

    @cached_property
    def movement(self) -> float:
        """How far integration moves the end of any weight's 90% interval, in its own sds."""
        means, _, overall = self._moments
        mode = self.mode
        own = np.sqrt(variance_inflation(mode.likelihood.noise_dof) * mode.gaussian.variance)
        moves = np.abs(self.weights @ means) + _INTERVAL_SCORE * np.abs(overall - own)
        return float(np.max(moves / overall))

    @cached_property
    def clusters(self) -> list[Array]:
        means, stds, overall = self._moments
        features = np.hstack([stds / overall, _MEAN_IMPORTANCE * means / overall])
        return partition(features, self.weights, _MAX_COMPONENTS, _NEGLIGIBLE_SCATTER)

    def merged(self) -> tuple[tuple[Component, ...], Array]:
        """Return one component for each of the `clusters`, and the components' weights."""
        masses = np.array([self.weights[cluster].sum() for cluster in self.clusters])
        return tuple(map(self._component, self.clusters)), masses / masses.sum()

    def _component(self, cluster: Array) -> Component:
        shares = np.zeros_like(self.weights)
        shares[cluster] = self.weights[cluster] / self.weights[cluster].sum()
        shift = shares @ self.shifts
        gaps = self.shifts[cluster] - shift
        covariance = self.combine(shares * self._noise_factors) + (gaps.T * shares[cluster]) @ gaps
        likelihood = self.mode.likelihood
        if self.noise_precisions is not None:
            # The degrees of freedom describe the noise at one node, where all variances are
            # proportional to it. Between nodes, the noise can vanish while the weights keep their
            # variance. Predictions multiply q's covariance by the inflation again.
            variance = float(shares @ self._noise_factors)
            excess = max(float(shares @ (self.noise_precisions * self._noise_factors)) - 1, 1e-9)
            # The likelihood has a floor on the degrees of freedom. The mean variance is kept.
            dof = likelihood.with_noise(1.0, 2 + 2 / excess).noise_dof
            inflation = variance_inflation(dof)
            likelihood = likelihood.with_noise(likelihood.noise.value * inflation / variance, dof)
            covariance = covariance / inflation
        q = self.mode.gaussian
        mean = q.mean + q.covariance.unwhiten_shifts(shift)
        merged = Gaussian(mean, q.covariance.unwhitened(DenseMatrix(covariance[None])))
        prior = shares @ self.prior_variances, shares @ self.angles
        return replace(self.scales.component(self.mode, merged, *prior), likelihood=likelihood)
