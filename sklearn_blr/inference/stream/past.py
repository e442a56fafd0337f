"""Turn a fit into the past of the next, and carry that into new coordinates."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.covariance import RowSpaceCovariance
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.full_batch import structure_for
from sklearn_blr.inference.problem import AccumulatedSite
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.warm_start import carried_weights, rescaling
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.result import Fitted


def past_of(fitted: Fitted, settings: Settings) -> AccumulatedSite:
    site = fitted.data_site
    assert site is not None
    scores = fitted.score_variance
    if isinstance(fitted.covariance, RowSpaceCovariance):  # New rows need not lie in that space.
        space, site = fitted.covariance.space, site.at(fitted.inner_mean)
        structure = structure_for(settings, 1)
        linear = space.transposed().to_weights(site.linear[:, None])[:, 0]
        site = DataSite(fitted.mean, site.loss, linear, space.widened(site.curvature, structure))
        scores = scores and space.widened(scores, structure)
    # Nothing would ever repair a negative estimate.
    site = replace(site, curvature=site.curvature.without_negatives())
    parameters = fitted.likelihood.values
    return AccumulatedSite(
        site, fitted.scaling, fitted.total_weight, parameters, fitted.design_effect, scores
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
