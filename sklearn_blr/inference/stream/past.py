"""Summarise a fit's rows as an accumulated site, and convert that site to a new scaling."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families import Gaussian
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.families.fitted import LowRankGaussian, RowSpaceGaussian
from sklearn_blr.inference.problem import AccumulatedSite
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.warm_start import carried_weights, rescaling
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.result import FitResult


def streamable(result: FitResult) -> FitResult:
    """Return a fit's mode, with a covariance that a stream can update.

    A large fit's own structure gives way to that of its data site, which is dense or diagonal. A
    diagonal site is chosen to keep each weight's variance, unlike the precision's diagonal.
    """
    mode = result.mode
    if not isinstance(mode.q, LowRankGaussian):
        return result.with_only(mode)
    site, scale = mode.data_site, mode.likelihood.noise.value / result.loss_divisor
    assert site is not None
    precisions = np.resize(mode.prior.precisions, mode.q.mean.shape)
    embed = site.curvature.structure.embed
    if not (is_dense := site.curvature.keeps_correlations):
        curvatures = np.maximum(1 / mode.q.covariance.diagonal() - precisions, 0.0) / scale
        site = replace(site, curvature=embed(curvatures))
    q = Gaussian(mode.q.mean, (embed(precisions) + scale * site.curvature).factorize().compact())
    streamed = result.with_only(replace(mode, q=q, data_site=site))
    return replace(streamed, covariance_type="full" if is_dense else "diag")


def accumulated_site(result: FitResult, settings: Settings) -> AccumulatedSite:
    """Return the site that replaces all rows of a fit from now on."""
    component = result.mode
    q, site, scores = component.q, component.data_site, component.score_variance
    assert site is not None
    if isinstance(q, RowSpaceGaussian):  # New rows need not lie in the old rows' space.
        space = q.covariance.space
        site = site.at(q.inner_mean)
        structure = settings.structure(1)
        linear = space.transposed().to_weights(site.linear[:, None])[:, 0]
        site = DataSite(
            q.mean, site.loss, linear, space.map_curvature_back(site.curvature, structure)
        )
        scores = scores and space.map_curvature_back(scores, structure)
    # The site is never revised, so a negative estimate of a curvature would stay for ever.
    site = replace(site, curvature=site.curvature.without_negatives())
    values = result.likelihood.values
    return AccumulatedSite(
        site, result.scaling, result.total_weight, values, result.design_effect, scores
    )


def rescaled_site(past: AccumulatedSite, scaling: Scaling, settings: Settings) -> AccumulatedSite:
    """Return a linear model's accumulated site under a new `scaling`.

    The curvature must be dense, because a change of centre correlates the weights with the
    intercept.
    """
    site, width = past.site, scaling.design.width
    n_outputs = site.anchor.size // width
    target_ratio = past.scaling.target_scale / scaling.target_scale
    units = rescaling(scaling, past.scaling)
    factors = np.array([1.0] + [target_ratio] * (n_outputs - 1))  # Only one output is in y's units.
    linear = (factors * (units.T @ site.linear.reshape(-1, width).T)).T.ravel()
    network = Network((scaling.columns.mean.size, n_outputs), "tanh", scaling.intercept)
    anchor = np.concatenate(carried_weights(network, site.anchor, past.scaling, scaling), axis=None)
    site = DataSite(anchor, site.loss, linear, site.curvature.pulled_back(units, factors))
    if settings.traits.conjugate:
        site = site.scaled(target_ratio**2)
    elif not settings.traits.needs_sandwich:
        site = replace(site, loss=site.loss + past.weight * math.log(target_ratio))
    scores = past.score_variance and past.score_variance.pulled_back(units, factors)
    return replace(past, site=site, scaling=scaling, score_variance=scores)
