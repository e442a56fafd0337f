"""How a linear model's posterior answers a new prior, while the data's site is held."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from sklearn_blr.backend import Array, Device, read_back
from sklearn_blr.backend.linalg import identity
from sklearn_blr.backend.sparse import inner_products
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import RowSpace, RowSpaceCovariance
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.row_space import row_space_device
from sklearn_blr.loop import step
from sklearn_blr.result import Fitted
from sklearn_blr.rule import Natural


class Marginals(NamedTuple):
    """Of all weights, on the host, and the rows' loss at their mean."""

    mean: Array
    variance: Array
    loss: float


# From every weight's prior precision and centre, and the precision that multiplies the site.
Response: TypeAlias = Callable[[Array, Array, float], Marginals]


def response_of(fitted: Fitted, problem: Problem) -> Response:
    site = fitted.data_site
    assert site is not None
    if isinstance(fitted.covariance, RowSpaceCovariance):
        device = row_space_device(problem)
        return partial(_in_span, device, site, fitted.covariance.space.to(device), fitted)
    return partial(_by_a_step, site, Gaussian.unit(site.anchor, site.curvature.structure))


def _by_a_step(
    site: DataSite, q: Gaussian, precisions: Array, center: Array, strength: float
) -> Marginals:
    prior = q.diagonal_site(precisions * (q.mean - center), precisions)
    q = step(q, prior + strength * Natural((site.linear, site.curvature)), 1.0)
    return Marginals(q.mean, q.variance, site.at(q.mean).loss)


def _in_span(
    device: Device,
    site: DataSite,
    span: RowSpace,
    fitted: Fitted,
    precisions: Array,
    center: Array,
    strength: float,
) -> Marginals:
    """By Woodbury's identity, after the unshrunk weights are integrated out of the site."""
    assert isinstance(fitted.covariance, RowSpaceCovariance)
    xp, rank, std = device.xp, span.rank, fitted.covariance.space.prior_std
    origin = 0.0 if fitted.prior_center is None else fitted.prior_center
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
