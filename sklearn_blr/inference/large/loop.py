"""The iteration of a large fit.

It has the fixed point of the full-batch solver, but treats the covariance as the costly part. Each
iteration inverts the precision once:

1. The covariance gives each row's variance.
2. With those variances fixed, the mean converges.
3. The hyperparameters are updated.
4. The precision becomes the rule's target: the new prior's, plus the rows' new curvatures.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.inference.hierarchy import Hierarchy, HierarchyState
from sklearn_blr.inference.large.learning import with_learnt_values
from sklearn_blr.inference.large.mean import with_best_mean
from sklearn_blr.inference.large.rows import evaluate
from sklearn_blr.inference.large.state import State, uses_variances
from sklearn_blr.inference.large.structure import LargeStructure
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.warm_start import warm_mean
from sklearn_blr.result import FitResult

_FIRST_VARIANCE = 0.1  # of each row's outputs. It gives a non-smooth loss a curvature.
# A learnt prior starts where a row's output has this prior variance, on the scaled problem. The
# second value is for a classifier, whose logits are usually larger.
_FIRST_SIGNAL, _FIRST_LOGIT_SIGNAL = 0.5, 4.0
# A row that alone informs a weight has so large a variance that its curvature is noisy. The
# iteration then circles its fixed point, and shorter steps average that noise away. So the steps
# are halved whenever one below `_NEAR_CHANGE` sds is followed by one that is hardly smaller.
_NEAR_CHANGE = 2.0
_LEAST_CONTRACTION = 0.9
_LEAST_DAMPING = 0.25  # At this rate, a converged fit's full step moves no weight by 0.4 sds.


def _first_hyper(hierarchy: Hierarchy, start: FitResult | None) -> HierarchyState:
    problem, hyper = hierarchy.problem, hierarchy.first_state(start)
    is_learnt = problem.prior.scale.is_learnt
    if problem.settings.prior != "gaussian" or (
        start is not None and (is_learnt or problem.keeps_prior)
    ):
        return hyper
    columns = problem.scaling.columns
    prior = hierarchy.layout.prior
    features = hierarchy.shrunk_indices % prior.width
    variances = (columns.variance / columns.scale**2)[features] * hierarchy.unit**2
    variance = variances[hierarchy.shared].sum() / prior.n_stacked
    signal = _FIRST_LOGIT_SIGNAL if problem.settings.n_classes else _FIRST_SIGNAL
    precisions = hyper.sites.precisions.copy()
    precisions[hierarchy.shared] = variance / signal if is_learnt and variance else 1
    if start is None and (is_term := hierarchy.term_index >= 0).any():
        precisions[is_term] = (hierarchy.term_index.max() + 1) / prior.n_stacked / signal
    return hyper._replace(sites=replace(hyper.sites, precisions=precisions))


def _first_mean(problem: Problem, start: FitResult | None) -> Array:
    shape = (problem.likelihood.n_outputs, problem.prior.width)
    if start is None:
        mean = np.zeros(shape)
        mean[0, -1] = problem.first_output
        return mean
    mean = warm_mean(start, problem).reshape(shape)
    return mean - mean.mean(axis=0) * problem.likelihood.ignores_common_shift


def first_state(problem: Problem, structure: LargeStructure, start: FitResult | None) -> State:
    """Return the state at constant outputs, or at the mean and the prior of the `start`."""
    hierarchy, likelihood, mean = (
        Hierarchy(problem),
        problem.likelihood,
        _first_mean(problem, start),
    )
    design = problem.scaling.design.to(problem.rows.device)
    variance = _FIRST_VARIANCE if uses_variances(problem) else 0.0
    rows = evaluate(design, likelihood, problem.rows, mean, variance).with_past(problem.past_site)
    hyper, inverter = _first_hyper(hierarchy, start), structure.inverter(rows)
    return State(
        hierarchy, hyper, likelihood, mean, rows, inverter, rows.total_curvature
    ).inverted()


def iterate(structure: LargeStructure, state: State) -> State:
    """Take one iteration."""
    last_change = state.change
    state = with_learnt_values(with_best_mean(state))
    if last_change < min(state.change / _LEAST_CONTRACTION, _NEAR_CHANGE):
        state = replace(state, damping=max(state.damping / 2, _LEAST_DAMPING))
    if not state.problem.traits.conjugate:  # A squared loss's curvature never changes.
        state = replace(state, inverter=structure.inverter(state.rows))
    return state.inverted(state.total_curvature / state.rows.total_curvature)
