"""Turn a fit into the past of the next, and carry that into new coordinates."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.fitting.fitted import Fitted
from sklearn_blr.fitting.problem import Past
from sklearn_blr.fitting.settings import Settings
from sklearn_blr.fitting.warm import carried_weights, rescaling
from sklearn_blr.models.network import Network
from sklearn_blr.models.quadratic import DataSite
from sklearn_blr.models.scaling import Scaling
from sklearn_blr.models.span import Span


def past_of(fitted: Fitted, settings: Settings) -> Past:
    site = fitted.data_site
    assert site is not None
    scores = fitted.score_variance
    if (narrowed := fitted.narrowed) is not None:  # New rows need not lie in the span of the old.
        span, site = narrowed.span.transposed(), site.at(narrowed.mean)
        widened = partial(_widened, span, is_diagonal=settings.covariance_type == "diag")
        linear = span.lift(site.linear[:, None])[:, 0]
        site = DataSite(fitted.mean, site.loss, linear, widened(site.curvature))
        scores = None if scores is None else widened(scores)
    if site.curvature.ndim == 1:  # Nothing would ever repair a negative estimate.
        site = replace(site, curvature=np.maximum(site.curvature, 0))
    parameters = fitted.likelihood_parameters
    return Past(site, fitted.scaling, fitted.total_weight, parameters, fitted.design_effect, scores)


def _widened(span: Span, curvature: Array, *, is_diagonal: bool) -> Array:
    """Carry a curvature from the coordinates of the `span` to all weights."""
    if not is_diagonal:
        return span.lift(span.lift(curvature[0]).T)[None]
    diagonal = span.prior_std**2 * span.diagonal(curvature[0, : span.rank, : span.rank])
    diagonal[span.free] = np.diag(curvature[0])[span.rank :]
    return diagonal


def carried(past: Past, scaling: Scaling, settings: Settings) -> Past:
    """A linear model's past in other coordinates. Its curvature is dense."""
    site, width = past.site, scaling.design.width
    n_outputs, growth = site.anchor.size // width, past.scaling.target_scale / scaling.target_scale
    back = rescaling(scaling, past.scaling).T
    factors = np.repeat([1.0] + [growth] * (n_outputs - 1), width)  # Only one is in y's units.

    def pulled(values: Array) -> Array:
        """The chain rule, along the last axis."""
        return (back @ values.reshape(-1, width).T).T.reshape(values.shape)

    by_block = factors.reshape(len(site.curvature), 1, -1)
    curvature = pulled(pulled(site.curvature).mT) * by_block * by_block.mT
    network = Network((scaling.columns.mean.size, n_outputs), "tanh", scaling.intercept)
    anchor = np.concatenate(carried_weights(network, site.anchor, past.scaling, scaling), axis=None)
    site = DataSite(anchor, site.loss, factors * pulled(site.linear), curvature)
    if settings.likelihood.is_squared:
        site = site.scaled(growth**2)
    elif not settings.likelihood.needs_calibration:
        site = replace(site, loss=site.loss + past.weight * math.log(growth))
    scores = None if past.score_variance is None else pulled(pulled(past.score_variance).mT)
    return replace(past, site=site, scaling=scaling, score_variance=scores)
