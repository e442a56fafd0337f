"""How a linear model's posterior answers a new prior, while the data's site is held."""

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
from sklearn_blr.result import Component
from sklearn_blr.rule import Natural


class Marginals(NamedTuple):
    """Of all weights, on the host, and the rows' loss at their mean."""

    mean: Array
    variance: Array
    loss: float


# From every weight's prior precision and centre, and the precision that multiplies the site.
Response: TypeAlias = Callable[[Array, Array, float], Marginals]


def response_of(component: Component, problem: Problem) -> Response:
    """Return the function from a new prior to the posterior, given the component's data site."""
    site, q = component.data_site, component.q
    assert site is not None
    if isinstance(q, RowSpaceGaussian):
        device, origin = row_space_device(problem), component.prior.mean
        space = q.covariance.space
        return partial(_in_row_space, site, space.to(device), space.prior_std, origin)
    return partial(_directly, site, Gaussian.unit(site.anchor, site.curvature.structure))


def _directly(
    site: DataSite, q: Gaussian, precisions: Array, center: Array, strength: float
) -> Marginals:
    prior = q.diagonal_site(precisions * (q.mean - center), precisions)
    q = q.with_natural(prior + strength * Natural((site.linear, site.curvature)))
    return Marginals(q.mean, q.variance, site.at(q.mean).loss)


def _in_row_space(
    site: DataSite,
    span: RowSpace,
    std: Array,
    origin: Array | None,
    precisions: Array,
    center: Array,
    strength: float,
) -> Marginals:
    """Use Woodbury's identity, after integrating the unshrunk weights out of the site.

    `std` and `origin` are the standard deviations and the mean of the prior that the row space was
    built for, on the host.
    """
    device, origin = device_of(span.loadings), 0.0 if origin is None else origin
    xp, rank = device.xp, span.rank
    ratio = device.move(np.where(std > 0, 1 / (precisions * std**2), 0.0))
    start = device.move(np.where(std > 0, (center - origin) / std, 0.0))[:, None]

    curvature = device.move(strength * site.curvature.dense())
    pull = device.move(strength * site.at(0 * site.anchor).linear[:, None])
    cross = curvature[:rank, rank:]
    own = xp.linalg.inv(curvature[rank:, rank:] + device.move(np.diag(precisions[span.unshrunk])))
    stiffness = curvature[:rank, :rank] - cross @ own @ cross.T
    inside = span.project(start)
    force = pull[:rank, :] - cross @ own @ pull[rank:, :] - stiffness @ inside

    covariance = span.loadings.T @ inner_products(span.rows, span.rows, ratio) @ span.loadings
    system = identity(rank, covariance) + stiffness @ covariance
    solved = xp.linalg.solve(system, xp.concat([force, stiffness], axis=1))
    dual, gain = solved[:, :1], (solved[:, 1:] + solved[:, 1:].T) / 2
    inside = inside + covariance @ dual
    free = own @ (pull[rank:, :] - cross.T @ inside)

    shift = ratio * span.combine(dual)[:, 0]
    share = ratio * xp.maximum(1 - ratio * span.diagonal(gain), 1e-14)
    shift, share, inner, own = read_back((shift, share, xp.concat([inside, free])[:, 0], own))
    mean, variance = center + std * shift, std**2 * share
    mean[span.unshrunk], variance[span.unshrunk] = inner[rank:], np.diagonal(own)
    return Marginals(mean, variance, site.at(inner).loss)
