"""Choose how to integrate a fit's posterior over its hyperparameters, and do it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.linalg import LinAlgError
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend import HOST
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import RowSpaceCovariance
from sklearn_blr.families.fitted import Draws, RowSpaceGaussian
from sklearn_blr.inference.integration.coreset import LeverageSample
from sklearn_blr.inference.integration.fixed_site import FixedSite, has_free_noise
from sklearn_blr.inference.integration.importance import ImportanceSampler
from sklearn_blr.inference.integration.nodes import Nodes
from sklearn_blr.inference.integration.refit import N_NODES, refitted_nodes
from sklearn_blr.inference.integration.sampled import sampled_posterior
from sklearn_blr.inference.integration.scales import PriorScales
from sklearn_blr.inference.integration.shape import (
    FEW_ROWS_PER_WEIGHT,
    is_far_from_gaussian,
    is_very_skewed,
    largest_informed_std,
    may_be_skewed,
    typical_output_std,
)
from sklearn_blr.inference.integration.small_levels import SkewedGroup, with_integrated_levels
from sklearn_blr.inference.integration.target import Target, in_memory
from sklearn_blr.inference.problem import Problem, feature_prior
from sklearn_blr.inference.row_space import in_row_space, mapped_back, projected
from sklearn_blr.inference.settings import Settings
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.priors.terms import RandomEffects
from sklearn_blr.result import Component, FitResult

# The mode stays if integration moves no interval's end by this many sds: 1% of a 90% interval.
_NEGLIGIBLE_MOVEMENT = 0.033
# A fixed site's error is about a third of the movement that it finds. Past this, the error matters.
_ROUGH_MOVEMENT = 0.1
# The site changes only as far as the rows' outputs move: that movement times their sd. Below this
# product, refitting moved no mean by more than about 0.02 sds on real and simulated tables.
_SLIGHT_SITE_CHANGE = 0.07
# Chains take up to a few seconds within these limits, on rows x outputs and on weights.
_MAX_SAMPLED_OUTPUTS = 3000
_MAX_SAMPLED_WEIGHTS = 257  # That covers every wide table that is not fitted in its row space.
# A coreset has the same limit on rows x outputs, but at least so many rows for each weight.
_CORESET_ROWS_PER_WEIGHT = 10
# If a coreset cannot stand for a skewed table, all rows are sampled, up to so many rows x outputs.
_MAX_SLOWLY_SAMPLED_OUTPUTS = 30_000
# Refitting takes up to about a second within this many multiplications in a pass.
_MAX_REFIT_WORK = 5e8
# With more rows than this, the noise's variance is known to 5%, so what scales with it matters
# little.
_KNOWN_NOISE_ROWS = 1000
# Several scales need a dense covariance at each of many points, which is too slow past this size.
_MAX_GROUPED_WEIGHTS = 1024
# Past this `variance` of a `SkewedGroup`, a Gaussian understates its sd by several percent.
_BIASING_VARIANCE = 0.7


def integrate(result: FitResult, settings: Settings, problem: Problem | None = None) -> FitResult:
    """Return the `result` of a fit, with its posterior integrated over the hyperparameters.

    Without the `problem`, as for a stream, no row is read. A model that this does not apply to is
    returned as it is.
    """
    if problem is not None and (effects := _group_to_integrate(result, problem)):
        return _by_quadrature(result, problem, effects)
    return _without_quadrature(result, settings, problem)


def _without_quadrature(
    result: FitResult, settings: Settings, problem: Problem | None
) -> FitResult:
    if not _applies(result, settings):
        return result
    scales = PriorScales.of(result, settings)
    # A stream's filter keeps its prior until the next refit, even if `set_params` has changed it.
    if not scales.describes(result.mode.prior.precisions):
        return result
    if len(scales) > 1 and result.model.n_weights > _MAX_GROUPED_WEIGHTS:
        return result
    if not isinstance(result.mode.q, RowSpaceGaussian):
        return _integrate(result, settings, scales, problem)
    if len(scales) > 1:  # The row space changes with the ratios of the scales.
        found = _integrate(_densified(result), settings, scales, None)
    else:
        found = _integrate_in_row_space(result, settings, scales, problem)
    if found.plug_in is None:
        return replace(result, marginals=found.marginals)
    return result.integrated(found.components, found.weights, found.marginals)


def exact_posterior(result: FitResult, problem: Problem) -> FitResult | None:
    """Return a posterior that assumes no shape, given a fit's mode, or None if that costs too much.

    With a Gaussian likelihood, integration is exact already. Any other is sampled.
    """
    settings, integrated = problem.settings, integrate(result, problem.settings, problem)
    if not _applies(result, settings) or problem.class_weights is not None:
        return integrated if problem.traits.conjugate and settings.prior == "gaussian" else None
    if problem.traits.conjugate or isinstance(integrated.components[0].q, Draws):
        return integrated
    if not (_can_sample(problem, result.mode) and isinstance(result.mode.q, Gaussian)):
        return None
    target = Target.of(problem, result.likelihood, PriorScales.of(result, settings))
    sampled, converged = sampled_posterior(target, integrated, keeps_draws=True)
    return sampled if converged else None


def _applies(result: FitResult, settings: Settings) -> bool:
    n_outputs = result.model.sizes[-1]
    return (
        settings.solver_is_auto
        and result.model.is_linear
        and result.marginals is None  # A large fit has done its own averaging.
        and result.diagnostics.converged
        and settings.prior == "gaussian"
        and (
            result.covariance_type == "full" or (result.covariance_type, n_outputs) == ("block", 1)
        )
        and not result.traits.needs_sandwich  # A loss that is no likelihood has no evidence.
    )


def _group_to_integrate(result: FitResult, problem: Problem) -> RandomEffects | None:
    """Return a `Group` that needs quadrature over its levels, and is too large for chains."""
    settings = problem.settings
    applies = (
        settings.solver_is_auto
        and settings.prior == "gaussian"
        and result.diagnostics.converged
        and result.covariance_type in ("full", "schur")
        and not (result.traits.needs_sandwich or isinstance(result.mode.q, RowSpaceGaussian))
        and _may_read_rows(problem)
        and not (settings.is_partitioned or problem.class_weights is not None)
        and not (_applies(result, settings) and _can_sample(problem, result.mode))
    )
    group = SkewedGroup.of(result, problem) if applies else None
    return group.effects if group and group.suits_quadrature(problem) else None


def uncorrected_group(result: FitResult, problem: Problem) -> str | None:
    """Return the name of a `Group` whose sd a mode understates, if quadrature cannot correct it."""
    group = SkewedGroup.of(result, problem)
    if group is None or group.variance < _BIASING_VARIANCE or _group_to_integrate(result, problem):
        return None
    return group.effects.label


def _may_read_rows(problem: Problem) -> bool:
    """Return whether the rows are at hand, and define a posterior that a fixed site could miss.

    A given prior leaves class weights at their full size, so that they define no such posterior.
    """
    settings = problem.settings
    is_overstated = problem.class_weights is not None and settings.has_given_prior
    return not (problem.traits.conjugate or is_overstated)


def _integrate(
    result: FitResult,
    settings: Settings,
    scales: PriorScales,
    problem: Problem | None,
    *,
    keeps_draws: bool = True,
) -> FitResult:
    """Integrate with a fixed site, then by a costlier method if that is needed and affordable.

    Without `keeps_draws`, the draws of Markov chains are summarised by Gaussians.
    """
    mode = result.mode
    likelihood = settings.likelihood_for(result.scaling, result.total_weight)
    scales = _with_given_priors(scales, result, settings, likelihood)
    device = problem.device_for(mode.q.mean.size**2) if problem else HOST
    site = FixedSite.of(result, scales, likelihood, device)
    marginals = site.marginals_if_slight()
    nodes = None
    if marginals is None:
        nodes = site.grid_nodes() if len(scales) == 1 else ImportanceSampler(site).nodes()
    rough = _with_nodes(result, nodes) if nodes else replace(result, marginals=marginals)
    if not site.learns_noise:
        rough = replace(rough, marginals=(*(rough.marginals or ()), *mode.likelihood.marginals()))
    if problem is None or not _may_read_rows(problem):
        return rough
    return _corrected(rough, problem, scales, nodes, keeps_draws=keeps_draws)


def _corrected(
    rough: FitResult,
    problem: Problem,
    scales: PriorScales,
    nodes: Nodes | None,
    *,
    keeps_draws: bool,
) -> FitResult:
    """Return the `rough` result of a fixed site's `nodes`, or a better one that reads the rows."""
    mode, n_rows = rough.mode, rough.total_weight / rough.design_effect
    target = None
    if _can_sample(problem, mode):
        problem = in_memory(problem)  # Refits then need no further pass over partitions.
        target = Target.of(problem, mode.likelihood, scales)
    if target is not None and is_far_from_gaussian(target, mode, n_rows):
        return _sampled(target, rough, keeps_draws=keeps_draws)
    if target is None and (sample := _skewed_coreset(problem, mode, scales)):
        return _sampled(sample, rough, keeps_draws=keeps_draws)
    # The sandwich estimate of class weights has a larger error than the one that is left.
    if nodes is None or nodes.movement <= _ROUGH_MOVEMENT or problem.class_weights is not None:
        return rough
    if _can_refit(problem, scales, mode):
        is_tall = n_rows >= FEW_ROWS_PER_WEIGHT * mode.q.mean.size
        output_std = max(typical_output_std(rough), largest_informed_std(mode))
        if is_tall and nodes.movement * output_std < _SLIGHT_SITE_CHANGE:
            return rough
        with suppress(InvalidCandidate):
            return _with_nodes(rough.with_only(mode), refitted_nodes(problem, nodes))
    return rough if target is None else _sampled(target, rough, keeps_draws=keeps_draws)


def _with_given_priors(
    scales: PriorScales, result: FitResult, settings: Settings, likelihood: ObservationModel
) -> PriorScales:
    """Return the scales with one for the terms' given priors, if a learnt noise makes that matter.

    Every other prior's variance can be taken as proportional to the noise's.
    """
    terms, mode = settings.terms, result.mode
    if terms is None or not terms.std.any() or mode.q.mean.size != result.model.n_weights:
        return scales
    if not has_free_noise(mode, likelihood) or likelihood.noise.count > _KNOWN_NOISE_ROWS:
        return scales
    return scales.with_scale_for(np.append(terms.std > 0, False)[: result.model.n_weights])


def _with_nodes(result: FitResult, nodes: Nodes) -> FitResult:
    if nodes.movement < _NEGLIGIBLE_MOVEMENT and len(nodes.clusters) == 1:
        return replace(result, marginals=nodes.marginals)
    return result.integrated(*nodes.merged(), nodes.marginals)


def _can_refit(problem: Problem, scales: PriorScales, mode: Component) -> bool:
    is_simple = len(scales) == 1 and mode.likelihood.n_outputs == 1 and not mode.likelihood.learnt
    return is_simple and N_NODES * problem.rows.n_rows * mode.q.mean.size**2 <= _MAX_REFIT_WORK


def _can_sample(problem: Problem, mode: Component) -> bool:
    """Return whether the problem is small, and is no exact fit with its noise at a bound."""
    learnt = mode.likelihood.learnt
    return (
        problem.rows.n_rows * mode.likelihood.n_outputs <= _MAX_SAMPLED_OUTPUTS
        and mode.q.mean.size <= _MAX_SAMPLED_WEIGHTS
        and not (learnt and learnt.has_noise_at_bound)
    )


def _skewed_coreset(problem: Problem, mode: Component, scales: PriorScales) -> Target | None:
    """Return a coreset of a table that is too tall for chains, if its posterior needs them."""
    n_weights, likelihood = mode.q.mean.size, mode.likelihood
    is_exact_fit = likelihood.learnt and likelihood.learnt.has_noise_at_bound
    if n_weights > _MAX_SAMPLED_WEIGHTS or is_exact_fit or not may_be_skewed(mode):
        return None
    size = max(_MAX_SAMPLED_OUTPUTS // likelihood.n_outputs, _CORESET_ROWS_PER_WEIGHT * n_weights)
    sample = LeverageSample.of(problem, mode, scales, size)
    if not is_very_skewed(sample.weighted(), mode):
        return None
    with suppress(InvalidCandidate):
        return sample.coreset(mode)
    if problem.rows.n_rows * likelihood.n_outputs <= _MAX_SLOWLY_SAMPLED_OUTPUTS:
        return Target.of(in_memory(problem), likelihood, scales)
    warn_caller(
        "The posterior is far from Gaussian, and no sample of the rows could stand for them all to "
        "correct it, so some intervals may be too narrow. Merge rare levels, or give a prior.",
        ConvergenceWarning,
    )
    return None


def _sampled(target: Target, rough: FitResult, *, keeps_draws: bool) -> FitResult:
    """Return the posterior from chains. If they fail, warn, and keep the `rough` Gaussians."""
    with suppress(InvalidCandidate, LinAlgError):
        result, converged = sampled_posterior(target, rough, keeps_draws=keeps_draws)
        if converged:
            return result
    warn_caller(
        "The posterior is far from Gaussian, and the Markov chains that would correct it did not "
        "converge, so its intervals may be too narrow. Use more rows or fewer columns, or give a "
        "larger prior_precision.",
        ConvergenceWarning,
    )
    return replace(rough, diagnostics=replace(rough.diagnostics, converged=False))


def _by_quadrature(result: FitResult, problem: Problem, effects: RandomEffects) -> FitResult:
    """Return the posterior with a group's levels integrated out, or else from chains, or warn."""
    with suppress(InvalidCandidate, LinAlgError):
        rough = _without_quadrature(result, problem.settings, None)
        return with_integrated_levels(rough, problem, effects)
    rough = _without_quadrature(result, problem.settings, problem)
    if isinstance(rough.components[0].q, Draws):
        return rough
    warn_caller(
        f"The levels of {effects.label!r} have posteriors that are far from Gaussian, and the "
        "quadrature that would correct them did not converge, so the group's sd may be too small. "
        "Check whether y ever varies within a level, or use fewer slopes.",
        ConvergenceWarning,
    )
    return replace(rough, diagnostics=replace(rough.diagnostics, converged=False))


def _densified(result: FitResult) -> FitResult:
    """Return a result that was fitted in the row space, with a dense covariance instead."""
    mode = result.mode
    covariance = result.reported_covariance(mode)
    assert isinstance(covariance, RowSpaceCovariance)
    q = Gaussian(mode.q.mean, covariance.densified())
    return result.with_only(replace(mode, q=q, score_variance=None))


def _integrate_in_row_space(
    result: FitResult, settings: Settings, scales: PriorScales, problem: Problem | None
) -> FitResult:
    """Integrate over at most one scale, which leaves the row space as it is."""
    mode = result.mode
    assert isinstance(mode.q, RowSpaceGaussian)
    space, inner = mode.q.covariance.space, in_row_space(mode)
    is_shrunk = np.arange(inner.q.mean.size) < space.rank
    inner_scales = replace(
        scales,
        mean=0.0,
        values=inner.prior.precisions[: len(scales)],
        patterns=np.tile(is_shrunk.astype(float), (len(scales), 1)),
        fixed=np.where(is_shrunk & bool(len(scales)), 0.0, inner.prior.precisions),
    )
    inner_problem = projected(problem, space) if problem and _may_read_rows(problem) else None
    found = _integrate(
        result.with_only(inner), settings, inner_scales, inner_problem, keeps_draws=False
    )
    prior = feature_prior(result.scaling, settings)
    components = tuple(mapped_back(each, prior, space) for each in found.components)
    return replace(found, components=components)
