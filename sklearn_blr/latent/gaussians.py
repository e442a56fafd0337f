"""The conjugate posterior of the means and covariances of K Gaussians in d dimensions.

The natural parameters are the sums of 1, x and x x' over each component's rows. Each x is measured
from the component's current sample mean, so tight clusters that lie far apart lose no digits.
With a normal-Wishart prior the fit is variational Bayes. Without a prior only the maximum
likelihood estimates are used, which is EM.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import digamma, gammaln, multigammaln

from sklearn_blr.backend import Array, Device, as_float
from sklearn_blr.data import Batch, Source
from sklearn_blr.latent.covariances import (
    COVARIANCE_TYPES,
    Covariances,
    CovarianceType,
    FullCovariances,
    GaussianEvaluator,
    StudentTails,
)
from sklearn_blr.latent.emissions import block_hint
from sklearn_blr.latent.rounding import RELATIVE_ROUNDING, TINY_COUNT
from sklearn_blr.latent.spacing import Spacing
from sklearn_blr.rule import Natural

# A bound on the relative rounding error of a mean. It is about 45 times the machine epsilon.
_MEAN_ROUNDING = 1e-14
# The share of a column's variance that is added to the default prior's diagonal. It makes that
# matrix positive-definite when columns are constant or collinear.
_PRIOR_JITTER = 1e-12


class NormalWishart(NamedTuple):
    """A normal-Wishart distribution of a mean and a precision. A posterior has a first axis K."""

    mean: Array  # (d,)
    count: Array  # The mean is known as well as from this many rows.
    dof: Array  # the Wishart's degrees of freedom
    scatter: Array  # (d, d). The expected precision is the inverse of ``scatter / dof``.


@dataclass(frozen=True)
class GaussianComponents:
    """The sufficient statistics of each component's rows, and the Gaussians that they imply."""

    counts: Array  # (K,)
    sample_means: Array  # (K, d)
    sample_covariances: Covariances
    covariance_type: CovarianceType
    floor: Array  # (d,). It is added to the variances.
    prior: NormalWishart | None = None  # A prior needs the covariance type "full".
    least_variances: Array | None = None  # (d,). These lower bounds apply after the floor.

    @classmethod
    def from_parameters(
        cls, means: Array, covariances: Covariances, covariance_type: CovarianceType, floor: Array
    ) -> Self:
        """Return components that have exactly these means and covariances, and one row each."""
        sample_covariances = covariances.plus_diagonal(-floor)
        return cls(np.ones(len(means)), means, sample_covariances, covariance_type, floor)

    @classmethod
    def placeholder(
        cls, means: Array, spacing: Spacing, covariance_type: CovarianceType, floor: Array
    ) -> Self:
        """Return components that only provide the coordinates in which rows are first summed."""
        variances = np.broadcast_to(spacing.width**2 + floor, means.shape)
        covariances = covariance_type.structure.from_variances(variances)
        return cls.from_parameters(means, covariances, covariance_type, floor)

    def reordered(self, order: Array) -> Self:
        """Return the components whose indices are `order`."""
        covariances = self.covariance_type.structure(self.sample_covariances.entries[order])
        counts, means = self.counts[order], self.sample_means[order]
        return replace(self, counts=counts, sample_means=means, sample_covariances=covariances)

    def natural(self) -> Natural:
        scatters = self.sample_covariances.scatters(self.counts)
        return Natural((self.counts, np.zeros(self.sample_means.shape), scatters))

    def with_natural(self, value: Natural) -> Self:
        counts, first, second = value.parts
        positive_counts = counts + TINY_COUNT
        shifts = first / positive_counts[:, None]
        means = self.sample_means + shifts
        # In a component that holds an outlier, the variances' rounding error can exceed the floor.
        # That error is added too, unless the user has turned the floor off with reg_covar=0.
        mean_error = _MEAN_ROUNDING * means if self.floor[0] else None
        covariances = self.sample_covariances.from_sums(positive_counts, shifts, second, mean_error)
        return type(self)(
            counts,
            means,
            covariances,
            self.covariance_type,
            self.floor,
            self.prior,
            self.least_variances,
        )

    def site(self, sums: tuple[Array, ...]) -> Natural:
        """Convert the whitened sums of this object's `evaluator` to natural parameters."""
        counts, first, second = sums
        first, second = self.covariances.unwhiten(first, second)
        if self.prior is None:
            return Natural((counts, first, second))
        # The sums are measured from the posterior means. Measure them from the sample means.
        offsets = self.means - self.sample_means
        cross = (first + counts[:, None] * offsets / 2)[:, :, None] * offsets[:, None, :]
        return Natural((counts, first + counts[:, None] * offsets, second + cross + cross.mT))

    @cached_property
    def posterior(self) -> NormalWishart:
        """Return each component's posterior, by the conjugate update of the prior."""
        assert self.prior is not None
        prior, counts = self.prior, self.counts
        total = prior.count + counts
        prior_share = prior.count / total
        offsets = self.sample_means - prior.mean
        between = prior_share[:, None, None] * (offsets[:, :, None] * offsets[:, None, :])
        # For an outlier's component, this rank-one term could round the sum to a singular matrix.
        np.einsum("kii->ki", between)[...] *= 1 + RELATIVE_ROUNDING
        floored = self.sample_covariances.plus_diagonal(self.floor)
        within = floored.bounded_below(self.least_variances).entries
        scatter = prior.scatter + counts[:, None, None] * (within + between)
        mean = self.sample_means - prior_share[:, None] * offsets
        return NormalWishart(mean, total, prior.dof + counts, scatter)

    @property
    def means(self) -> Array:
        """Return the estimates of the means, with shape (K, d)."""
        return self.sample_means if self.prior is None else self.posterior.mean

    @cached_property
    def covariances(self) -> Covariances:
        """Return the estimates of the covariances. With a prior, they invert the mean precision."""
        if self.prior is not None:
            return self._posterior_covariances
        floored = self.sample_covariances.plus_diagonal(self.floor)
        return self.covariance_type.estimate(floored, self.counts, self.least_variances)

    @cached_property
    def _posterior_covariances(self) -> FullCovariances:
        return FullCovariances(self.posterior.scatter / self.posterior.dof[:, None, None])

    def evaluator(self, device: Device, log_weights: Array = 0.0) -> GaussianEvaluator:
        """Return the evaluator of the expected log densities, plus `log_weights` (K,)."""
        correction = 0.0
        if self.prior is not None:
            n_features = self.sample_means.shape[1]
            _, count, dof, _ = self.posterior
            correction = (_log_det_correction(dof, n_features) - n_features / count) / 2
        constants = self._log_normalizers(correction) + log_weights
        return self.covariances.evaluator(self.means, constants, device)

    def predictive_evaluator(self, device: Device, log_weights: Array) -> GaussianEvaluator:
        """Return the evaluator of a new row's log densities. With a prior they are Student-t."""
        if self.prior is None:
            return self.evaluator(device, log_weights)
        half_size = self.sample_means.shape[1] / 2
        _, count, dof, _ = self.posterior
        power = (dof + 1) / 2
        factor = count / (count + 1) / dof
        correction = gammaln(power) - gammaln(power - half_size) + half_size * np.log(2 * factor)
        constants = self._log_normalizers(correction) + log_weights
        tails = StudentTails(device.move(power[:, None]), device.move(factor[:, None]))
        return self.covariances.evaluator(self.means, constants, device, tails)

    def _log_normalizers(self, correction: Array) -> Array:
        """Return each Gaussian's log density at its mean, plus the `correction`."""
        half_size = self.sample_means.shape[1] / 2
        return correction - self.covariances.log_det() / 2 - half_size * math.log(2 * math.pi)

    def divergence(self) -> float:
        """Return the KL divergence of the posterior from the prior, or 0 without a prior."""
        if (prior := self.prior) is None:
            return 0.0
        mean, count, dof, _ = self.posterior
        covariances = self._posterior_covariances
        size = mean.shape[1]
        ratio = prior.count / count
        distances = covariances.squared_norms(mean - prior.mean)
        of_means = size * (ratio - 1 - np.log(ratio)) + prior.count * distances
        log_det_scatter = covariances.log_det() + size * np.log(dof)
        of_precisions = (
            prior.dof * (log_det_scatter - np.linalg.slogdet(prior.scatter)[1])
            + covariances.solve_traces(prior.scatter)
            - dof * size
            + (dof - prior.dof) * (_log_det_correction(dof, size) + size * np.log(dof / 2))
            + 2 * (multigammaln(prior.dof / 2, size) - multigammaln(dof / 2, size))
        )
        return float(np.sum(of_means + of_precisions)) / 2

    def sample(self, components: Array, rng: np.random.Generator) -> Array:
        """Draw a row from each of the listed `components`, with shape (n, d)."""
        return self.covariances.sample(components, rng) + self.means[components]


def _log_det_correction(dof: Array, size: int) -> Array:
    """Return a Wishart's expected log determinant, minus the log determinant of its mean."""
    return digamma((dof[:, None] - np.arange(size)) / 2).sum(axis=1) - size * np.log(dof / 2)


def default_prior(rows: Source, spacing: Spacing) -> NormalWishart:
    """Return a weak prior with the rows' mean and covariance, a count of 1, and d as its `dof`.

    Each outlier is replaced by its column's median. Otherwise the prior would pass the outlier's
    variance on to every component.
    """
    device = rows.device
    n_features = spacing.median.size
    placeholder = GaussianComponents.placeholder(
        spacing.median[None], spacing, COVARIANCE_TYPES["full"], floor=np.zeros(n_features)
    )
    evaluator = placeholder.evaluator(device)
    spacing_on_device = spacing._replace(
        sample=None,  # Only these two fields need to reach the device or a worker.
        median=device.move(spacing.median),
        interquartile_range=device.move(spacing.interquartile_range),
    )

    def block_sums(batch: Batch) -> tuple[Array, ...]:
        X = spacing_on_device.without_outliers(as_float(device.move(batch.X)))
        return evaluator.sums(evaluator.features(X), batch.weight[None, :])

    pooled = placeholder.with_natural(placeholder.site(rows.sum(block_sums, block_hint(evaluator))))
    total = rows.total_weight
    covariance = pooled.sample_covariances.entries[0] * (total / (total - 1) if total > 1 else 1.0)
    jitter = _PRIOR_JITTER * np.maximum(np.diag(covariance), spacing.width**2)
    return NormalWishart(
        mean=pooled.sample_means[0],
        count=np.ones(()),
        dof=np.asarray(float(n_features)),
        scatter=covariance + np.diag(jitter),
    )
