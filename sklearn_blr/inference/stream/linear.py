"""Refit a linear stream: its recent rows, together with the site of its discarded ones.

A site is a quadratic, and a refit can move the weights to where that quadratic is wrong, as when a
second class arrives. The site is then carried to the new weights, and the rows are fitted again.
That is Newton's method on the discarded rows' loss, with their stand-in as the model of it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from sklearn_blr.backend import Array
from sklearn_blr.data import Rows
from sklearn_blr.data.cells import Cells, kind_for
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.covariance import DenseMatrix
from sklearn_blr.inference.fit import fit_quietly, warn_if_unreliable
from sklearn_blr.inference.hyperparameters.mackay import effective_parameters
from sklearn_blr.inference.large.choice import with_large_structure, with_structure_of
from sklearn_blr.inference.linear import Undetermined
from sklearn_blr.inference.plan import plan
from sklearn_blr.inference.problem import AccumulatedSite, Problem, build_problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream.cell_targets import are_extra_zeros, are_one_sided
from sklearn_blr.inference.stream.diagonal import fit_diagonal
from sklearn_blr.inference.stream.past import accumulated_site, moved, rescaled_site
from sklearn_blr.inference.stream.stand_in import StandIn
from sklearn_blr.inference.stream.summary import Summary, cells_with, n_cell_columns, scaling_with
from sklearn_blr.inference.warm_start import warm_mean
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.result import FitResult

# The rows are fitted again if carrying the site would move the weights by more than this many sds,
# as a root mean square, or change its curvature by more than this factor.
_TOLERANCE = 0.1
_CURVATURE_TOLERANCE = 1.1
_MAX_FITS = 30  # Each takes the outputs about one unit further, so this only ends a cycle.
_LARGEST_ERROR = 0.5  # in sds. The best of so many fits counts as converged if it is within this.
# The site moves only so far at once that its quadratic misses the stand-in's loss by at most this
# many nats for each row. Further out, Newton's step would not be a good one.
_TRUSTED_ERROR = 0.05
_MAX_HALVINGS = 20
_RATE_RANGE = 0.1, 8.0
# This prior holds an intercept near the rows, where their site still has some curvature.
_HOLDING_PRECISION = 1.0


def refit_linear(
    summary: Summary, rows: Rows, settings: Settings, previous: FitResult | None, *, discards: bool
) -> tuple[FitResult, Summary | None]:
    """Return the fit of the summary and the `rows` and, if it `discards` those, the new summary."""
    past, cells = summary.past, summary.cells
    if past is None:
        problem = first_problem(rows, scaling_with(rows, settings, None, 0.0), settings)
    else:
        settings = with_structure_of(past, settings)
        if past.site.curvature.keeps_correlations:  # Any other cannot follow a change of scale.
            scaling = scaling_with(rows, settings, past.scaling, past.weight)
            past = rescaled_site(past, scaling, settings)
        problem = build_problem(rows, past.scaling, settings, past)
    problem = _with_finite_intercepts(problem, summary, rows, discards=discards)
    is_exact = settings.traits.conjugate and problem.settings.covariance_type != "diag"
    # Without a warm start, these results are exactly those of `fit`, and take no longer.
    is_cold = is_exact
    if past is None:
        has_failed = previous is not None and not previous.diagnostics.converged
        is_cold = settings.traits.conjugate or problem.settings.is_large or has_failed
    start = None if is_cold else previous
    if cells is None:
        result = _fit(problem, start, discards=discards)
    else:
        problem, result = _fit_with_stand_in(problem, cells, start, discards=discards)
    warn_if_unreliable(problem, result)
    if not discards:
        return result, None
    past = accumulated_site(result, settings, problem)
    if settings.traits.conjugate:
        return result, Summary(past)
    if cells is None:
        size = n_cell_columns(rows, settings)
        is_dense = isinstance(past.site.curvature, DenseMatrix)
        kind = kind_for(size, max(settings.n_classes, 1)) if is_dense else "diag"
        cells = Cells.empty(kind, size)
    return result, Summary(past, cells_with(cells, rows, result))


def _with_finite_intercepts(
    problem: Problem, summary: Summary, rows: Rows, *, discards: bool
) -> Problem:
    """Return the problem with a prior on its intercepts, if all rows so far would drive them away.

    That only gives a site at which to discard the rows. Later refits have the usual prior.
    """
    traits = problem.traits
    if traits.has_bounds and are_one_sided(summary.labels_with(rows, traits)):
        if not discards:
            raise Undetermined(
                "All rows so far are censored on the same side, so nothing says how far beyond its "
                "bound y lies. Add rows whose y was seen."
            )
    elif not (discards and has_only_extra_zeros(summary, rows, traits)):
        return problem
    fixed = problem.prior.fixed.copy()
    fixed[problem.scaling.columns.mean.size :] = _HOLDING_PRECISION
    # Such rows would drive the likelihood's values away too, as they say nothing about the noise.
    likelihood = problem.likelihood.fixed_at(problem.likelihood.values)
    return replace(problem, prior=replace(problem.prior, fixed=fixed), likelihood=likelihood)


def has_only_extra_zeros(summary: Summary, rows: Rows, traits: Traits) -> bool:
    """Return whether all rows so far are zeros, which either of two outputs could explain."""
    has_choice = traits.has_extra_zeros and traits.n_outputs > 1
    return has_choice and are_extra_zeros(summary.labels_with(rows, traits))


def first_problem(rows: Rows, scaling: Scaling, settings: Settings) -> Problem:
    """Return the problem of a stream that still has all its rows, planned as in `fit`."""
    if settings.solver.is_stochastic:
        return build_problem(rows, scaling, settings)
    given = None if settings.covariance_is_auto else settings.covariance_type
    settings = replace(settings, may_have_past=False, covariance_type=given)
    settings = plan(settings, rows.n_rows, rows.X.shape[1], settings.n_classes)
    if settings.covariance_is_auto:
        settings = with_large_structure(settings, rows, scaling)
    return build_problem(rows, scaling, settings)


def _fit(problem: Problem, start: FitResult | None, *, discards: bool) -> FitResult:
    if problem.past and start and not problem.past.site.curvature.keeps_correlations:
        return replace(fit_diagonal(problem, start, is_last=discards), factors=start.factors)
    result = fit_quietly(problem, start)
    if (
        start is None
        or result.diagnostics.converged
        or problem.settings.max_iter
        or problem.settings.is_large
    ):
        return result
    # A few rows can leave so wide a posterior, or so small a noise, that it is a hopeless start.
    afresh = fit_quietly(problem, None)
    return afresh if afresh.diagnostics.converged else result


class _Trial(NamedTuple):
    """A fit with the site at some weights, and by how many sds that site misleads it."""

    error: float
    problem: Problem
    result: FitResult


def _fit_with_stand_in(
    problem: Problem, cells: Cells, start: FitResult | None, *, discards: bool
) -> tuple[Problem, FitResult]:
    """Return the first accurate one of the `_trials` or, failing that, the best one."""
    best = None
    try:
        for count, trial in enumerate(islice(_trials(problem, cells, start, discards), _MAX_FITS)):
            # A site that is about to be kept is carried at least once, or small errors would add
            # up.
            if trial.error <= _TOLERANCE and (count or not discards):
                return trial.problem, trial.result
            best = trial if best is None or trial.error < best.error else best
    except (Undetermined, LinAlgError):  # A loss that is not convex can lead the steps astray.
        if best is None:
            raise
    assert best is not None
    if best.error <= _LARGEST_ERROR:
        return best.problem, best.result
    diagnostics = replace(best.result.diagnostics, converged=False, change=best.error)
    return best.problem, replace(best.result, diagnostics=diagnostics)


def _trials(
    problem: Problem, cells: Cells, start: FitResult | None, discards: bool
) -> Iterator[_Trial]:
    """Alternate for ever between fitting, and carrying the site towards the fitted weights."""
    past = problem.past
    assert past is not None
    likelihood = problem.likelihood.with_values(past.likelihood_values)
    weights = past.site.anchor.reshape(likelihood.n_outputs, -1)
    old, rate, last_step = StandIn(cells, problem.scaling, likelihood, weights), 1.0, 0 * weights

    def carried(step: Array, fitted: FitResult) -> tuple[AccumulatedSite, StandIn]:
        """Return the site and the stand-in after this step, at the `fitted` likelihood's values."""
        assert past is not None
        learnt = likelihood.learnt
        names = [each.name for each in learnt.parameters] if learnt else []
        values = {name: fitted.likelihood.values[name] for name in names}
        new = replace(old, likelihood=likelihood.with_values(values), weights=old.weights + step)
        return moved(past, old, new), new

    if start is not None and start.model.sizes == problem.model.sizes:  # It is nearer the answer.
        past, old = carried(warm_mean(start, problem).reshape(weights.shape) - weights, start)
    while True:
        fits = old.row_fits() if likelihood.learnt else None
        problem = replace(problem, past=past, past_fits=fits, past_gradient=old.gradient_under)
        result = _fit(problem, start, discards=discards)
        step = result.mode.q.mean.reshape(weights.shape) - old.weights
        trusted = _trusted_share(old, step)
        site, new = carried(trusted * step, result)
        yield _Trial(_error(past, site, new, result) if trusted == 1 else math.inf, problem, result)
        if trusted < 1:
            rate, last_step = 1.0, 0 * step
        else:
            rate = _next_rate(rate, step.ravel(), last_step.ravel(), past)
            last_step, start = step, result
        if rate != 1:
            site, new = carried(rate * _trusted_share(old, rate * step) * step, result)
        past, old = site, new


def _next_rate(rate: float, step: Array, last_step: Array, past: AccumulatedSite) -> float:
    """Return the share of this `step` to take, after `rate` times the last one was taken.

    The site's curvature is not always the loss's own, so steps can be too long or too short. This
    secant estimate (Barzilai and Borwein, 1988) is the rate that the last step should have had.
    """
    weighted = past.site.curvature @ last_step
    if not (length := weighted @ last_step):
        return 1.0
    left = weighted @ step / length
    return float(np.clip(rate / max(1 - left, 1 / 2), *_RATE_RANGE))


def _trusted_share(stand_in: StandIn, step: Array) -> float:
    """Return how much of a `step` in the weights a quadratic describes well enough."""
    flat = step.ravel()
    slope, curvature = stand_in.gradient @ flat, flat @ stand_in.times(flat)
    for share in 0.5 ** np.arange(_MAX_HALVINGS):
        loss = replace(stand_in, weights=stand_in.weights + share * step).loss
        predicted = stand_in.loss + share * slope + share**2 * curvature / 2
        if loss - predicted <= _TRUSTED_ERROR * stand_in.cells.total:
            break
    return float(share)


def _error(
    past: AccumulatedSite, carried: AccumulatedSite, new: StandIn, result: FitResult
) -> float:
    """Estimate by how many sds a `result` would change if it had the `carried` site."""
    learnt, q = new.likelihood.learnt, result.mode.q
    ratio = learnt.noise_ratio(past.likelihood_values) if learnt else 1.0
    ratio = 1.0 if result.traits.support == "counts" else ratio
    gap = (
        carried.site.linear - past.site.at(carried.site.anchor).linear / ratio
    ) / result.loss_divisor
    covariance: Any = q.covariance
    n_effective = effective_parameters(
        np.resize(result.mode.prior.precisions, gap.size), covariance.diagonal()
    ).sum()
    movement = math.sqrt(max(gap @ covariance.solve(gap), 0.0) / max(n_effective, 1.0))
    before, after = (each.site.curvature.diagonal().sum() + 1.0 for each in (past, carried))
    growth = abs(math.log(after / before)) / math.log(_CURVATURE_TOLERANCE)
    return max(movement, _TOLERANCE * growth)
