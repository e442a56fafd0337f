"""Summarise a fit's rows as an accumulated site, and carry that site to new scales and weights."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.covariance import Dense, DenseMatrix, DiagonalMatrix, SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.families.fitted import LowRankGaussian, RowSpaceGaussian
from sklearn_blr.inference.large.choice import keeps_dense_site
from sklearn_blr.inference.problem import AccumulatedSite, Problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream import wide
from sklearn_blr.inference.stream.stand_in import StandIn
from sklearn_blr.inference.warm_start import carried_weights, rescaling
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.result import FitResult

# Cells stand for all rows if they have this share of the weight. They leave out a few extreme rows.
_LEAST_COVERED_SHARE = 0.95


def accumulated_site(
    result: FitResult, settings: Settings, problem: Problem | None = None
) -> AccumulatedSite:
    """Return the site that replaces all rows of a fit from now on.

    With the fit's `problem`, a large model's curvature comes from the rows themselves.
    """
    component = result.mode
    q, site, scores = component.q, component.data_site, component.score_variance
    assert site is not None
    is_wide = isinstance(q, LowRankGaussian) and not site.curvature.keeps_correlations
    if isinstance(q, RowSpaceGaussian):  # New rows need not lie in the old rows' space.
        space, site = q.covariance.space, site.at(q.inner_mean)
        linear = space.transposed().to_weights(site.linear[:, None])[:, 0]
        site = DataSite(q.mean, site.loss, linear, site.curvature)
        if not (is_wide := not keeps_dense_site(settings, q.mean.size)):
            is_auto = settings.covariance_is_auto and not settings.solver.is_stochastic
            structure = Dense() if is_auto else settings.structure(1)
            site = replace(site, curvature=space.map_curvature_back(site.curvature, structure))
            scores = scores and space.map_curvature_back(scores, structure)
    if is_wide:
        site, scores = replace(site, curvature=_wide_curvature(result, settings, problem)), None
    # A negative estimate of a curvature would stay for ever.
    site = replace(site, curvature=site.curvature.without_negatives())
    values = result.likelihood.values
    return AccumulatedSite(
        site, result.scaling, result.total_weight, values, result.design_effect, scores
    )


def _wide_curvature(result: FitResult, settings: Settings, problem: Problem | None) -> Any:
    """Return a `GramCurvature` or, if the user asks for a diagonal covariance, its diagonal."""
    if problem is None:
        curvature = wide.curvature_of_fit(result)
    else:
        past = problem.past_site(result.likelihood)
        empty = wide.empty_curvature(result.scaling, result.model.sizes[-1])
        earlier: Any = empty if past is None else past.curvature
        curvature = wide.with_rows(earlier, problem.rows_in_memory, result)
    is_diagonal = settings.solver.is_stochastic or (
        settings.covariance_type == "diag" and not settings.covariance_is_auto
    )
    return DiagonalMatrix(curvature.diagonal()) if is_diagonal else curvature


def rescaled_site(past: AccumulatedSite, scaling: Scaling, settings: Settings) -> AccumulatedSite:
    """Return a linear model's accumulated site under a new `scaling`.

    The curvature must keep correlations, because a change of centre correlates the weights with the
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


def moved(past: AccumulatedSite, old: StandIn, new: StandIn) -> AccumulatedSite:
    """Return the site at the `new` stand-in's weights and likelihood. It is now at the `old` one's.

    The site is the stand-in's quadratic approximation plus a *correction*, which is what the rows
    themselves added to it. The stand-in's part is computed afresh, and the correction stays the
    same quadratic. Where the curvature falls, the correction's falls with it, or it could outweigh
    the rest.
    """
    site, shift = past.site, new.weights.ravel() - past.site.anchor
    weakening = _lasting_share(past, old, new)
    kept = min(new.totals.sum() / max(old.totals.sum(), 1e-300), weakening)
    curvature, growth = _moved_curvature(site.curvature, old, new, kept)
    # Such a curvature falls because the noise grows, or because rows leave the loss's corner. That
    # weakens their pull on the weights too, and so the correction's.
    if new.likelihood.traits.has_unreliable_curvature:
        weakening = min(new.totals[0] / max(old.totals[0], 1e-300), weakening)
    pull = -weakening * (site.linear + old.gradient)
    change = weakening * (site.curvature @ shift - old.times(shift))
    change = (change + curvature @ shift - new.times(shift)) / 2
    if not isinstance(curvature, DenseMatrix):
        change = _trusted_part(change.reshape(new.weights.shape), old, new).ravel()
    loss = new.loss + weakening * (site.loss - old.loss) + float(shift @ (pull + change / 2))
    return replace(
        past,
        site=DataSite(new.weights.ravel(), loss, -(new.gradient + pull + change), curvature),
        likelihood_values=new.likelihood.values,
        score_variance=past.score_variance and growth * past.score_variance,
    )


def _lasting_share(past: AccumulatedSite, old: StandIn, new: StandIn) -> float:
    """Return the share of the correction that still holds at the `new` stand-in.

    If the cells have all rows and their own covariances, the correction comes only from how the
    loss's gradient bends within a cell. At other weights or values it bends otherwise, and the old
    correction would add error. So the share is the regression of the smaller bend on the larger.
    """
    if old.cells.kind != "full" or old.cells.total < _LEAST_COVERED_SHARE * past.weight:
        return 1.0
    first, second = old.nonlinear_slopes, new.nonlinear_slopes
    larger = max(np.vdot(first, first), np.vdot(second, second))
    return max(float(np.vdot(first, second) / larger), 0.0) if 0 < larger < math.inf else 1.0


def _trusted_part(change: Array, old: StandIn, new: StandIn) -> Array:
    """Return what to believe of the `change` (K, width) in the correction's gradient.

    A curvature that is not dense is too rough to be followed through a large change of its size.
    Nor does it know that softmax ignores a shift that is common to all outputs.
    """
    ratios = (new.totals + 1e-300) / (old.totals + 1e-300)
    change = change * np.minimum(ratios, 1 / ratios).min() ** 2
    return change - change.mean(axis=0) * new.likelihood.ignores_common_shift


def _moved_curvature(
    curvature: SymmetricMatrix, old: StandIn, new: StandIn, kept: float
) -> tuple[SymmetricMatrix, float]:
    """Return the curvature at the `new` stand-in, and the factor by which its trace has grown.

    One that is not dense keeps its correlations, and only each output's total changes.
    """
    before = curvature.diagonal().reshape(new.weights.shape)
    if isinstance(curvature, DenseMatrix):
        structure = curvature.structure
        correction = curvature - old.matrix(structure)
        dense = (new.matrix(structure) + kept * correction).positive_part()
        return dense, float(dense.diagonal().sum() / max(before.sum(), 1e-300))
    totals = _totals(before, new.scaling) + 1e-300
    shares = np.minimum(new.totals / (old.totals + 1e-300), 1.0)
    growths = np.maximum(new.totals / totals + shares * (1 - old.totals / totals), shares)
    unit = sparse.eye_array(before.shape[1], format="csr")
    return curvature.pulled_back(unit, np.sqrt(growths)), float(growths.mean())


def _totals(diagonals: Array, scaling: Scaling) -> Array:
    """Return the sum of the rows' curvatures in each output, from the weights' (K, width)."""
    if scaling.intercept:
        return diagonals[:, -1]
    columns = scaling.columns
    return diagonals.sum(axis=1) / np.sum((columns.variance + columns.mean**2) / columns.scale**2)
