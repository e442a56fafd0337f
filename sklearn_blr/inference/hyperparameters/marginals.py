"""Recompute the posterior for a new prior from the stored data site, without reading the rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from sklearn_blr.backend import Array, device_of, read_back
from sklearn_blr.backend.linalg import identity
from sklearn_blr.backend.sparse import inner_products
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import RowSpace
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.families.fitted import RowSpaceGaussian
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.row_space import row_space_device
from sklearn_blr.priors.features import FeaturePrior
from sklearn_blr.result import Component
from sklearn_blr.rule import Natural

# The least posterior variance, as a share of the prior's. The share is computed as a difference
# from 1, so a smaller one is rounding error and could be negative.
_LEAST_VARIANCE_SHARE = 1e-14


class Marginals(NamedTuple):
    """Each weight's posterior mean and variance, on the host, and the rows' loss at that mean."""

    mean: Array
    variance: Array
    loss: float
    # For each of the prior's correlations: the covariance (outputs, levels, k, k) of its weights.
    level_covariances: tuple[Array, ...] = ()

    def effective_parameters(self, prior: FeaturePrior) -> Array:
        """Return how far the rows determine each weight, as rows of the prior's size."""
        precisions = prior.precisions_at(1.0)
        counts = 1 - precisions * self.variance.reshape(-1, prior.size)
        for each, covariances in zip(prior.correlations, self.level_covariances, strict=True):
            counts[:, each.columns] = each.effective_parameters(precisions, covariances)
        return counts


# The arguments are the prior of one output, and the factor on the data site, which is the noise
# precision over the temperature.
PosteriorGivenPrior: TypeAlias = Callable[[FeaturePrior, float], Marginals]


def posterior_given_prior(component: Component, problem: Problem) -> PosteriorGivenPrior:
    """Return the function from a new prior to the posterior, given the component's data site."""
    site, q = component.data_site, component.q
    assert site is not None
    if isinstance(q, RowSpaceGaussian):
        device, origin = row_space_device(problem), component.prior.mean
        space = q.covariance.space
        return partial(_marginals_in_row_space, site, space.to(device), space.prior_std, origin)
    return partial(_marginals, site, Gaussian.unit(site.anchor, site.curvature.structure))


def _marginals(site: DataSite, q: Gaussian, features: FeaturePrior, data_scale: float) -> Marginals:
    """Multiply the prior by the data site. `q` supplies only the site's anchor and structure."""
    prior = features.over_outputs(q.mean.size // features.width)
    q = q.with_natural(
        prior.site(q, prior.base) + data_scale * Natural((site.linear, site.curvature))
    )
    return Marginals(
        q.mean, q.variance, site.at(q.mean).loss, features.level_covariances(q.covariance)
    )


def _marginals_in_row_space(
    site: DataSite,
    space: RowSpace,
    std: Array,
    origin: Array | None,
    prior: FeaturePrior,
    data_scale: float,
) -> Marginals:
    """Return the marginals by Woodbury's identity, for a site in the row space.

    `std` and `origin` are the standard deviations and the mean of the prior that the row space was
    built for. Both are on the host.
    """
    device = device_of(space.loadings)
    xp, rank = device.xp, space.rank
    precisions = prior.precisions_at(1.0)
    prior_mean = np.zeros(prior.width) if prior.mean is None else prior.mean

    # Express the new prior in the whitened coordinates of the old one.
    origin = 0.0 if origin is None else origin
    variance_ratio = device.move(np.where(std > 0, 1 / (precisions * std**2), 0.0))
    whitened_mean = device.move(np.where(std > 0, (prior_mean - origin) / std, 0.0))[:, None]

    # Integrate the unshrunk weights out of the site, which leaves a Schur complement.
    curvature = device.move(data_scale * site.curvature.dense())
    linear = device.move(data_scale * site.at(0 * site.anchor).linear[:, None])
    cross = curvature[:rank, rank:]
    unshrunk_covariance = xp.linalg.inv(
        curvature[rank:, rank:] + device.move(np.diag(precisions[space.unshrunk]))
    )
    schur = curvature[:rank, :rank] - cross @ unshrunk_covariance @ cross.T
    coordinates = space.project(whitened_mean)
    residual = (
        linear[:rank, :] - cross @ unshrunk_covariance @ linear[rank:, :] - schur @ coordinates
    )

    # Solve for the posterior of the coordinates in the row space.
    prior_covariance = (
        space.loadings.T @ inner_products(space.rows, space.rows, variance_ratio) @ space.loadings
    )
    system = identity(rank, prior_covariance) + schur @ prior_covariance
    solved = xp.linalg.solve(system, xp.concat([residual, schur], axis=1))
    dual, gain = solved[:, :1], (solved[:, 1:] + solved[:, 1:].T) / 2
    coordinates = coordinates + prior_covariance @ dual
    unshrunk_mean = unshrunk_covariance @ (linear[rank:, :] - cross.T @ coordinates)

    # Map that posterior back to the weights.
    shift = variance_ratio * space.combine(dual)[:, 0]
    whitened_variance = variance_ratio * xp.maximum(
        1 - variance_ratio * space.diagonal(gain), _LEAST_VARIANCE_SHARE
    )
    inner = xp.concat([coordinates, unshrunk_mean])[:, 0]
    shift, whitened_variance, inner, unshrunk_covariance = read_back(
        (shift, whitened_variance, inner, unshrunk_covariance)
    )
    mean, variance = prior_mean + std * shift, std**2 * whitened_variance
    mean[space.unshrunk], variance[space.unshrunk] = inner[rank:], np.diagonal(unshrunk_covariance)
    return Marginals(mean, variance, site.at(inner).loss)
