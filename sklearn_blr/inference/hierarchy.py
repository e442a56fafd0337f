"""Fit a linear model under a hierarchical prior: groups, terms, ARD or the horseshoe.

The prior is represented by one Gaussian site for each weight. Each outer iteration has two stages:

1. The rule fits q with those sites fixed.
2. Inner iterations update the sites and the noise precision, with the data site of that fit fixed.
   They read no rows, and are not steps of the rule.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.inference.hyperparameters.marginals import (
    Marginals,
    PosteriorGivenPrior,
    posterior_given_prior,
)
from sklearn_blr.inference.hyperparameters.shrinkage import (
    ARDUpdate,
    GroupUpdate,
    HorseshoeEP,
    NoUpdate,
    PriorSites,
    PriorUpdate,
    SplitUpdate,
    odds_against_feature,
    updated_covariance,
)
from sklearn_blr.inference.initialize import FIRST_NOISE_SHARE, first_scales
from sklearn_blr.inference.linear import fit_fixed
from sklearn_blr.inference.problem import Problem, scale_layout
from sklearn_blr.loop import Progress, run, silent
from sklearn_blr.priors.correlations import Correlation
from sklearn_blr.priors.features import SHARED_NAME, SHARED_SCALE, FeaturePrior
from sklearn_blr.priors.layout import ScaleLayout
from sklearn_blr.result import Component, FitResult

# The value of tol="auto" for the inner iterations. A change is measured in posterior standard
# deviations for a mean, and on a log scale for a precision. These iterations read no rows, so their
# tolerance can be tight.
_TOLERANCE = 1e-3
# The outer iterations' tolerance is this many times larger, because each costs a whole fit.
_OUTER_TOLERANCE_RATIO = 10.0
# The next three limits only stop a fit that does not converge.
_MAX_INNER_ITERATIONS = 2000  # summed over all outer iterations
_MAX_OUTER_ITERATIONS = 100
# Under a diagonal covariance each outer iteration has only one inner one, so more are needed.
_MAX_DIAGONAL_OUTER_ITERATIONS = 500
# With more features than this for each row, a horseshoe's hyperprior favours fewer nonzero weights.
# With fewer, the rows can tell many weak weights from noise, and favouring few would lose them.
_FREE_FEATURES_PER_ROW = 2


class HierarchyState(NamedTuple):
    """The state of the inner iterations."""

    sites: PriorSites
    noise: float  # the precision
    marginals: Marginals | None = None  # under the previous sites, from which these were computed
    change: float = math.inf  # the size of the last update


@dataclass(frozen=True)
class Hierarchy:
    """Converts between a problem's prior and the `PriorSites`, and updates the latter.

    The sites cover only the shrunk features. They are in units where the problem's `shrunk`
    precisions are 1.
    """

    problem: Problem

    @cached_property
    def layout(self) -> ScaleLayout:
        """Outputs that mean different things, such as a mean and a noise, get their own scales.

        With shared ones, an output in which a term does nothing would shrink it in the other.
        """
        problem, settings = self.problem, self.problem.settings
        by_output = (
            problem.traits.n_outputs > problem.prior.n_stacked and settings.prior == "gaussian"
        )
        return scale_layout(problem.prior, problem.scaling, settings, by_output=by_output)

    @cached_property
    def shrunk_indices(self) -> Array:
        """The positions of the shrunk features among the entries of the layout's prior."""
        return np.flatnonzero(self.layout.prior.shrunk)

    @cached_property
    def unit(self) -> Array:
        """One unit of each shrunk feature's site, in the scaled coordinates of the problem."""
        return self.layout.prior.shrunk[self.shrunk_indices] ** -0.5

    @cached_property
    def term_index(self) -> Array:
        """The term's scale that each shrunk feature has, or -1 if the estimator's prior applies."""
        return self.layout.term_index[self.shrunk_indices]

    @cached_property
    def shared(self) -> Array:
        """The positions among the sites of the features that the estimator's prior applies to."""
        return np.flatnonzero(self.term_index < 0)

    def _sites_of(self, columns: Array) -> Array:
        return np.searchsorted(self.shrunk_indices, columns)

    @cached_property
    def excess_width(self) -> float:
        """The factor by which a horseshoe has too many features to tell their weights from noise.

        It is at least 1, and is 1 if the likelihood learns no noise.
        """
        problem = self.problem
        if not problem.noise.is_learnt and problem.likelihood.learnt is None:
            return 1.0
        return max(self.shared.size / problem.total_weight / _FREE_FEATURES_PER_ROW, 1.0)

    @cached_property
    def prior_update(self) -> PriorUpdate:
        """The update of all scales but those of correlated weights."""
        if self.problem.keeps_prior:
            return NoUpdate()
        if self.problem.settings.terms is None:
            return self._shared_update()
        is_independent = self.term_index >= 0
        for effects in self.layout.correlated:
            is_independent[self._sites_of(effects.columns)] = False
        index = np.unique(self.term_index[is_independent], return_inverse=True)[1]
        parts = (
            (self.shared, self._shared_update()),
            (np.flatnonzero(is_independent), GroupUpdate(index, has_hyperprior=True)),
        )
        return SplitUpdate(tuple(part for part in parts if part[0].size))

    def _shared_update(self) -> PriorUpdate:
        """Return the update that belongs to the user's choice of prior."""
        problem, settings = self.problem, self.problem.settings
        if settings.prior == "horseshoe":
            return HorseshoeEP(problem.prior.scale.is_learnt, math.log(self.excess_width))
        if settings.prior == "ard":
            return ARDUpdate(problem.traits.link == "identity", problem.total_weight)
        if not problem.prior.scale.is_learnt:
            return NoUpdate()
        index = self.layout.shared_index[self.shrunk_indices[self.shared]]
        return GroupUpdate(index, settings.groups is None or not problem.traits.conjugate)

    def _by_output(self, values: Array) -> Array:
        """Select the shrunk weights' values from a flat array, as ``(outputs, features)``."""
        return values.reshape(-1, self.layout.prior.size)[:, self.shrunk_indices]

    def first_state(self, start: FitResult | None) -> HierarchyState:
        """Return the initial sites and noise precision, using those of `start` where they apply."""
        problem = self.problem
        n_shrunk, n_rows = self.shared.size, problem.total_weight
        n_outputs = problem.likelihood.n_outputs
        learns_global = problem.settings.prior == "horseshoe" and problem.prior.scale.is_learnt
        # A wide table starts sparse. Features that fitted the noise early on would otherwise stay.
        global_precision = n_shrunk * self.excess_width**2 if learns_global else 1.0
        first = global_precision
        if problem.settings.prior == "ard" and odds_against_feature(n_shrunk, n_rows) > 1:
            first = float(n_shrunk)  # Under a precision of 1, so many weights would fit the noise.
        prior = self.layout.prior
        sites = PriorSites(
            np.where(self.term_index < 0, first, 1.0),
            np.zeros((n_outputs // prior.n_stacked, self.unit.size)),
            global_precision,
            correlations=tuple(Correlation.none(e.columns) for e in self.layout.correlated),
        )
        noise = first_scales(problem, start).noise
        if start is None or start.mode.prior.precisions.size not in (prior.width, prior.size):
            return HierarchyState(
                sites, noise / (FIRST_NOISE_SHARE if problem.noise.is_learnt else 1)
            )
        earlier = start.mode.prior
        precisions = np.resize(earlier.precisions, prior.size)[self.shrunk_indices] * self.unit**2
        is_learnt = (self.term_index >= 0) | problem.prior.scale.is_learnt
        is_kept = (precisions > 0) & (is_learnt | (problem.settings.prior != "gaussian"))
        sites = replace(sites, precisions=np.where(is_kept, precisions, sites.precisions))
        if len(earlier.correlations) == len(sites.correlations):
            sites = replace(sites, correlations=earlier.correlations)
        if earlier.mean is not None and start.model.sizes[-1] == n_outputs:
            sites = replace(sites, center=self._by_output(earlier.mean) / self.unit)
        if learns_global:
            sites = replace(sites, global_precision=earlier.scales[SHARED_SCALE])
        return HierarchyState(sites, noise)

    def _values(self, sites: PriorSites) -> dict[str, Any]:
        """Return the prior of these `sites`, as `FeaturePrior.fixed_at` takes it."""
        prior = self.layout.prior
        shrunk = np.zeros_like(prior.shrunk)
        shrunk[self.shrunk_indices] = sites.precisions / self.unit**2
        center = np.zeros((len(sites.center), shrunk.size))
        center[:, self.shrunk_indices] = sites.center * self.unit
        mean = center.ravel() + (0.0 if prior.mean is None else prior.mean)
        return {
            "prior_precisions": shrunk,
            "prior_mean": mean if mean.any() else None,
            "prior_correlations": sites.correlations,
        }

    def prior(self, sites: PriorSites) -> FeaturePrior:
        """Return the problem's prior, fixed at these `sites`."""
        return self.problem.prior.fixed_at(self._values(sites))

    def fit_at(self, state: HierarchyState, start: FitResult | None, n_steps: int = 0) -> Component:
        """Fit q with the prior and the noise fixed at the `state`.

        `n_steps` is the number of steps already taken, which count towards `max_iter`.
        """
        problem, settings = self.problem, self.problem.settings
        if settings.max_iter is not None:
            problem = replace(
                problem, settings=replace(settings, max_iter=settings.max_iter - n_steps)
            )
        values = self._values(state.sites) | {"noise_precision": state.noise}
        return fit_fixed(problem, values, start)

    def update(self, posterior_for: PosteriorGivenPrior, state: HierarchyState) -> HierarchyState:
        """Take one inner iteration: compute the marginals, then update the sites and the noise."""
        problem, temperature = self.problem, self.problem.temperature
        prior = self.prior(state.sites)
        marginals = posterior_for(prior, state.noise / temperature)
        mean, variance = self._by_output(marginals.mean), self._by_output(marginals.variance)
        sites, change = self.prior_update.updated(
            state.sites, mean / self.unit, variance / self.unit**2, state.noise
        )
        for index in range(0 if problem.keeps_prior else len(sites.correlations)):
            sites, own_change = self._with_updated_correlation(sites, index, marginals)
            change = max(change, own_change)
        n_effective = float(np.sum(np.maximum(marginals.effective_parameters(prior), 0.0)))
        best = problem.noise.best(
            max(marginals.loss, 0) / temperature, problem.noise.count - n_effective
        )
        growth = math.sqrt(best / state.noise)
        change = max(change, abs(math.log(growth)), _distance(state.marginals, marginals))
        # The noise oscillates together with a horseshoe's global scale, so it is damped as much.
        noise = state.noise * growth ** min(2 * abs(sites.rate), 1.0)
        return HierarchyState(sites, noise, marginals, change)

    def _with_updated_correlation(
        self, sites: PriorSites, index: int, marginals: Marginals
    ) -> tuple[PriorSites, float]:
        """Return the sites with a new covariance for one `Group`, and the size of its change."""
        old, size = sites.correlations[index], len(sites.correlations[index].matrix)
        own = self._sites_of(old.columns)
        units, stds = self.unit[own], sites.precisions[own[0]] ** -0.5
        covariances = marginals.level_covariances[index] / (units[:, :, None] * units[:, None, :])
        covariance, change = updated_covariance(
            stds[:, None] * old.matrix * stds,
            (self._by_output(marginals.mean)[:, own] / units).reshape(-1, size),
            covariances.reshape(-1, size, size),
        )
        precisions, stds = sites.precisions.copy(), np.sqrt(np.diagonal(covariance))
        precisions[own] = stds**-2
        correlations = list(sites.correlations)
        correlations[index] = Correlation(old.columns, covariance / np.outer(stds, stds))
        return replace(sites, precisions=precisions, correlations=tuple(correlations)), change

    def _with_term_precisions(self, shared: Any, sites: PriorSites) -> Any:
        """Return `prior_precision_`, given what it would be without the terms' scales."""
        settings, terms, layout = self.problem.settings, self.problem.settings.terms, self.layout
        if terms is None or not terms.labels:
            return shared
        firsts = np.unique(self.term_index, return_index=True)[1][-len(layout.term_labels) :]
        precisions = sites.precisions[firsts] / layout.term_stds**2
        by_label = dict(zip(layout.term_labels, map(np.asarray, precisions), strict=True))
        if isinstance(shared, dict) or not terms.is_shared.any():
            return (shared if terms.is_shared.any() else {}) | by_label
        if settings.prior == "gaussian" and settings.prior_precision is None:
            shared = np.asarray(shared.max())
        return {SHARED_NAME: shared[terms.is_shared] if shared.ndim else shared} | by_label

    def with_learnt_values(self, component: Component, state: HierarchyState) -> Component:
        """Return the last fit's component, with its fixed hyperparameters reported as learnt."""
        problem, settings, sites = self.problem, self.problem.settings, state.sites
        reported: Any = np.zeros(self.layout.prior.size)
        shared, scale = self.shared, sites.global_precision
        reported[self.shrunk_indices[shared]] = sites.precisions[shared] * problem.prior.unit
        reported = reported[: problem.model.sizes[0]]  # Those are the first output's.
        if settings.prior == "horseshoe":
            given = settings.prior_precision
            reported = (
                np.asarray(sites.global_precision * problem.prior.unit) if given is None else given
            )
            component = component.with_diagnostics(elbo=None)  # EP gives no evidence bound.
        elif settings.prior_precision is not None:
            reported = component.prior.reported
        elif settings.groups is not None:
            reported = settings.groups.by_label(reported)
        elif settings.prior == "gaussian" and settings.terms is None:
            reported, scale = np.asarray(reported.max()), float(sites.precisions[0])
        reported = self._with_term_precisions(reported, sites)
        assert component.data_site is not None
        energy = max(component.data_site.loss, 0.0) / problem.temperature
        likelihood = problem.likelihood.with_values(component.likelihood.values)
        dof = 2 * problem.noise.evidence_curvature(state.noise, energy)
        return replace(
            component,
            prior=replace(component.prior, reported=reported, scales={SHARED_SCALE: scale}),
            likelihood=likelihood.with_noise(likelihood.noise.value, dof),
        )


def _distance(before: Marginals | None, after: Marginals) -> float:
    """Return the largest change in a weight's mean, in posterior standard deviations."""
    if before is None:
        return 0.0
    return float(np.max(np.abs(after.mean - before.mean) / np.sqrt(after.variance)))


def fit_hierarchy(problem: Problem, start: FitResult | None) -> Component:
    """Alternate between fitting q at a fixed prior and updating that prior."""
    hierarchy, settings = Hierarchy(problem), problem.settings
    state = hierarchy.first_state(start)
    component = hierarchy.fit_at(state, start)
    # A diagonal data site ignores how the weights trade off, so it serves one inner iteration only.
    is_dense = component.q.covariance.keeps_correlations
    # With a squared loss the data site does not depend on q, so one outer iteration is enough.
    is_exact = is_dense and problem.traits.conjugate
    tolerance = _TOLERANCE if settings.tol is None else settings.tol
    max_outer = _MAX_OUTER_ITERATIONS if is_dense else _MAX_DIAGONAL_OUTER_ITERATIONS
    curve = [component.diagnostics.loss_curve]
    change = math.inf
    converged = False
    n_inner = 0
    for _ in range(settings.max_iter or max_outer):
        if (n_steps := sum(map(len, curve))) == settings.max_iter:
            break
        posterior_for = posterior_given_prior(component, problem)
        first = hierarchy.update(posterior_for, state)
        state, progress, updates = run(
            first,
            lambda state: hierarchy.update(posterior_for, state),  # noqa: B023
            lambda state: Progress(0.0, state.change, state.change <= tolerance),
            (max(settings.max_iter or 0, _MAX_INNER_ITERATIONS) - n_inner) * is_dense,
            silent,
        )
        n_inner += len(updates)
        assert state.marginals is not None
        change = max(_distance(first.marginals, state.marginals), first.change, state.change)
        component = hierarchy.fit_at(state, problem.result(component), n_steps)
        curve.append(component.diagnostics.loss_curve)
        converged = change <= _OUTER_TOLERANCE_RATIO * tolerance
        if is_exact:
            change, converged = state.change, progress.converged
        if converged or is_exact or (is_dense and not progress.converged):
            break
    last = component.diagnostics
    return hierarchy.with_learnt_values(component, state).with_diagnostics(
        loss_curve=np.concatenate(curve),
        converged=converged and last.converged,
        change=max(change, last.change),
    )
