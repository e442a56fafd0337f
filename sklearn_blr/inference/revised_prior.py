"""Fit a linear model again where the usual way to learn its prior would shrink it too much.

That matters only if the prior does, so a tall table is fitted once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sklearn_blr.inference.hierarchy import fit_hierarchy
from sklearn_blr.inference.hyperparameters.mackay import effective_parameters
from sklearn_blr.inference.problem import Problem
from sklearn_blr.priors.features import SHARED_SCALE
from sklearn_blr.result import FitResult

# The prior matters if it has more than this share of the precision of one in ten shrunk weights.
_PRIOR_SHARE, _SHARE_OF_WEIGHTS = 0.1, 0.1
# Two outputs also get their own scales if the prior moves any weight by this many sds. They need
# so many features for that, because fewer weights cannot tell two scales apart.
_PRIOR_PULL, _LEAST_FEATURES = 0.25, 10
# Another fit's prior is taken only if one of its precisions is smaller by this factor.
_WEAKER = 1.2


def with_revised_prior(
    problem: Problem, result: FitResult, fit: Callable[[Problem, FitResult | None], FitResult]
) -> FitResult:
    """Return the `result`, or a better one. `fit` is the function that gave it."""
    settings = problem.settings
    is_learnt = problem.prior.scale.is_learnt or settings.has_hierarchy
    if not (is_learnt and settings.prior == "gaussian" and result.diagnostics.converged):
        return result
    if (
        problem.likelihood.for_prior is not None
        and problem.past is None
        and _prior_matters(problem, result)
    ):
        return _with_weaker_prior(problem, result, fit)
    # The hierarchy and the large fits give each output its own scales. One run of the rule cannot.
    is_shared = problem.traits.n_outputs > 1 and not (settings.has_hierarchy or settings.is_large)
    if not is_shared or settings.minibatch_for(problem.rows.n_rows):
        return result
    q, precisions = result.mode.q, result.mode.prior.precisions
    is_wide = np.count_nonzero(problem.prior.shrunk) >= _LEAST_FEATURES
    if not (is_wide and q.covariance.keeps_correlations):
        return result
    pulls = np.abs(q.mean) * np.resize(precisions, q.mean.size) * np.sqrt(q.covariance.diagonal())
    if pulls.max() > _PRIOR_PULL or _prior_matters(problem, result):
        return problem.result(fit_hierarchy(problem.resumed_from(result), result))
    return result


def _prior_matters(problem: Problem, result: FitResult) -> bool:
    variances = result.mode.q.covariance.diagonal()
    precisions = np.resize(result.mode.prior.precisions, variances.size)
    shares = 1 - effective_parameters(precisions, variances)
    is_shrunk = np.resize(problem.prior.shrunk, variances.size) > 0
    return bool(np.mean(shares[is_shrunk] > _PRIOR_SHARE) >= _SHARE_OF_WEIGHTS)


def _with_weaker_prior(
    problem: Problem, result: FitResult, fit: Callable[[Problem, FitResult | None], FitResult]
) -> FitResult:
    """Return the fit in which no sd of the prior is below the one that `for_prior` learns."""
    likelihood = problem.likelihood.for_prior
    assert likelihood is not None
    first_output = likelihood.initial_output(problem.rows) if problem.scaling.intercept else 0.0
    likelihood = likelihood.initialized(problem.rows, first_output, problem.settings.temperature)
    other = fit(replace(problem, likelihood=likelihood, first_output=first_output), None)
    own, theirs = result.mode.prior, other.mode.prior
    if not (other.diagnostics.converged and np.any(own.precisions > _WEAKER * theirs.precisions)):
        return result
    scale = min(own.scales[SHARED_SCALE], theirs.scales[SHARED_SCALE])
    precisions = np.minimum(own.precisions, theirs.precisions)
    prior = replace(theirs, precisions=precisions, scales={SHARED_SCALE: scale})
    start = result.with_only(replace(result.mode, prior=prior))
    problem = replace(problem.resumed_from(start), keeps_prior=True)
    if not (problem.settings.has_hierarchy or problem.settings.is_large):
        problem = problem.fixed_at({SHARED_SCALE: scale})
    return fit(problem, start)
