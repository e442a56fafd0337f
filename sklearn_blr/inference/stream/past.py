"""Turn a fit into the past of the next, and carry that into new coordinates."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.families.fitted import RowSpaceGaussian
from sklearn_blr.inference.problem import AccumulatedSite
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.warm_start import carried_weights, rescaling
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.result import FitResult


def past_of(result: FitResult, settings: Settings) -> AccumulatedSite:
    """Return the site that stands for a fit's rows from now on."""
    component = result.only
    q, site, scores = component.q, component.data_site, component.score_variance
    assert site is not None
    if isinstance(q, RowSpaceGaussian):  # New rows need not lie in that space.
        space, site, structure = q.covariance.space, site.at(q.inner_mean), settings.structure(1)
        linear = space.transposed().to_weights(site.linear[:, None])[:, 0]
        site = DataSite(
            q.mean, site.loss, linear, space.map_curvature_back(site.curvature, structure)
        )
        scores = scores and space.map_curvature_back(scores, structure)
    # Nothing would ever repair a negative estimate.
    site = replace(site, curvature=site.curvature.without_negatives())
    parameters = result.likelihood.values
    return AccumulatedSite(
        site, result.scaling, result.total_weight, parameters, result.design_effect, scores
    )


def carried(past: AccumulatedSite, scaling: Scaling, settings: Settings) -> AccumulatedSite:
    """A linear model's past in other coordinates. Its curvature is dense."""
    site, width = past.site, scaling.design.width
    n_outputs, growth = site.anchor.size // width, past.scaling.target_scale / scaling.target_scale
    units = rescaling(scaling, past.scaling)
    factors = np.array([1.0] + [growth] * (n_outputs - 1))  # Only one output is in y's units.
    linear = (factors * (units.T @ site.linear.reshape(-1, width).T)).T.ravel()
    network = Network((scaling.columns.mean.size, n_outputs), "tanh", scaling.intercept)
    anchor = np.concatenate(carried_weights(network, site.anchor, past.scaling, scaling), axis=None)
    site = DataSite(anchor, site.loss, linear, site.curvature.pulled_back(units, factors))
    if settings.traits.conjugate:
        site = site.scaled(growth**2)
    elif not settings.traits.needs_sandwich:
        site = replace(site, loss=site.loss + past.weight * math.log(growth))
    scores = past.score_variance and past.score_variance.pulled_back(units, factors)
    return replace(past, site=site, scaling=scaling, score_variance=scores)
