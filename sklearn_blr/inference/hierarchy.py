"""Fit a linear model under a prior with many parameters: groups, ARD or the horseshoe.

Rounds alternate. The rule fits q under the prior's current Gaussian sites, and then those sites
settle against the data's site, which takes no pass over the rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.inference.hyperparameters.mackay import effective_parameters
from sklearn_blr.inference.hyperparameters.response import Marginals, Response, response_of
from sklearn_blr.inference.hyperparameters.shrinkage import (
    ByFeature,
    ByGroup,
    ByMoments,
    Shrinkage,
    Sites,
)
from sklearn_blr.inference.initialize import FIRST_NOISE_SHARE, first_scales
from sklearn_blr.inference.linear import fit_fixed
from sklearn_blr.inference.problem import Problem
from sklearn_blr.loop import Progress, run, silent
from sklearn_blr.priors.features import SHARED_SCALE
from sklearn_blr.result import Component, FitResult

_TOLERANCE, _ROUND_TOLERANCE = 1e-3, 0.01
_MAX_UPDATES, _MAX_ROUNDS = 2000, 100  # in all
_INTERPOLATES = (
    "With no more rows than features, prior='ard' fits the noise, and its intervals are far too "
    "narrow. Use prior='horseshoe', or give likelihood__scale."
)


class _State(NamedTuple):
    """`marginals` answer the sites before these."""

    sites: Sites
    noise: float
    marginals: Marginals | None = None
    change: float = math.inf


@dataclass(frozen=True)
class _Hierarchy:
    """Sites cover the shrunk features, in units where their `shrunk` precision is 1."""

    problem: Problem

    @cached_property
    def members(self) -> Array:
        return np.flatnonzero(self.problem.prior.shrunk)

    @cached_property
    def unit(self) -> Array:
        return self.problem.prior.shrunk[self.members] ** -0.5

    @cached_property
    def shrinkage(self) -> Shrinkage:
        problem, settings = self.problem, self.problem.settings
        if settings.prior == "horseshoe":
            return ByMoments(problem.prior.scale.is_learnt)
        if settings.groups is None:
            return ByFeature(problem.traits.link == "identity")
        return ByGroup(settings.groups.index[self.members], not problem.traits.conjugate)

    def _by_output(self, values: Array) -> Array:
        return values.reshape(self.problem.likelihood.n_outputs, -1)[:, self.members]

    def first_state(self, start: FitResult | None) -> _State:
        problem, count, n_outputs = (
            self.problem,
            self.members.size,
            self.problem.likelihood.n_outputs,
        )
        is_sparse = problem.settings.prior == "horseshoe" and problem.prior.scale.is_learnt
        overall = float(count) if is_sparse else 1.0
        sites = Sites(np.full(count, overall), np.zeros((n_outputs, count)), overall)
        noise = first_scales(problem, start).noise
        if start is None or start.only.prior.precisions.size != problem.prior.width:
            return _State(sites, noise / (FIRST_NOISE_SHARE if problem.noise.is_learnt else 1))
        earlier = start.only.prior
        precisions = earlier.precisions[self.members] * self.unit**2
        sites = replace(sites, precisions=np.where(precisions > 0, precisions, overall))
        if earlier.mean is not None and start.model.sizes[-1] == n_outputs:
            sites = replace(sites, center=self._by_output(earlier.mean) / self.unit)
        if is_sparse:
            sites = replace(sites, overall=earlier.scales[SHARED_SCALE])
        return _State(sites, noise)

    def _prior(self, sites: Sites) -> tuple[Array, Array]:
        """One output's `shrunk` precisions, and every weight's centre."""
        shrunk = np.zeros_like(self.problem.prior.shrunk)
        center = np.zeros((len(sites.center), shrunk.size))
        shrunk[self.members] = sites.precisions / self.unit**2
        center[:, self.members] = sites.center * self.unit
        return shrunk, center.ravel()

    def fit_at(self, state: _State, start: FitResult | None, n_steps: int = 0) -> Component:
        """Fit q at this prior and noise, with what `n_steps` so far have left of `max_iter`."""
        problem, settings = self.problem, self.problem.settings
        if settings.max_iter is not None:
            problem = replace(
                problem, settings=replace(settings, max_iter=settings.max_iter - n_steps)
            )
        shrunk, center = self._prior(state.sites)
        values = {
            "prior_precisions": shrunk,
            "prior_mean": center if center.any() else None,
            "noise_precision": state.noise,
        }
        return fit_fixed(problem, values, start)

    def update(self, respond: Response, state: _State) -> _State:
        problem, temperature = self.problem, self.problem.temperature
        shrunk, center = self._prior(state.sites)
        precisions = np.tile(problem.prior.fixed + shrunk, problem.likelihood.n_outputs)
        marginals = respond(precisions, center, state.noise / temperature)
        mean, variance = self._by_output(marginals.mean), self._by_output(marginals.variance)
        sites, change = self.shrinkage.updated(
            state.sites, mean / self.unit, variance / self.unit**2, state.noise
        )
        determined = float(np.sum(effective_parameters(precisions, marginals.variance)))
        best = problem.noise.best(
            max(marginals.loss, 0) / temperature, problem.noise.count - determined
        )
        growth = math.sqrt(best / state.noise)
        change = max(change, abs(math.log(growth)), _distance(state.marginals, marginals))
        # The noise swings with a horseshoe's global scale, so it keeps the same pace.
        noise = state.noise * growth ** min(2 * abs(sites.pace), 1.0)
        return _State(sites, noise, marginals, change)

    def with_learnt_values(self, component: Component, state: _State) -> Component:
        """Return the last fit's component, with what it was fixed at reported as learnt."""
        problem, settings, sites = self.problem, self.problem.settings, state.sites
        reported: Any = np.zeros(problem.model.sizes[0])
        reported[self.members] = sites.precisions * problem.prior.unit
        if settings.prior == "horseshoe":
            given = settings.prior_precision
            reported = np.asarray(sites.overall * problem.prior.unit) if given is None else given
            component = component.with_diagnostics(elbo=None)  # Moment matching has no bound.
        elif settings.groups is not None:
            reported = settings.groups.by_label(reported)
        assert component.data_site is not None
        energy = max(component.data_site.loss, 0.0) / problem.temperature
        likelihood = problem.likelihood.with_values(component.likelihood.values)
        dof = 2 * problem.noise.evidence_curvature(state.noise, energy)
        return replace(
            component,
            prior=replace(component.prior, reported=reported, scales={SHARED_SCALE: sites.overall}),
            likelihood=likelihood.with_noise(likelihood.noise.value, dof),
        )


def _distance(before: Marginals | None, after: Marginals) -> float:
    if before is None:
        return 0.0
    return float(np.max(np.abs(after.mean - before.mean) / np.sqrt(after.variance)))


def fit_hierarchy(problem: Problem, start: FitResult | None) -> Component:
    """Alternate between fitting q at a fixed prior and updating that prior."""
    hierarchy, settings = _Hierarchy(problem), problem.settings
    is_wide = hierarchy.members.size >= problem.total_weight and not settings.is_stream
    learns_noise = settings.traits.link == "identity" and "scale" not in settings.likelihood.fixed
    if settings.prior == "ard" and is_wide and learns_noise:
        warn_caller(_INTERPOLATES, UserWarning)
    state = hierarchy.first_state(start)
    component = hierarchy.fit_at(state, start)
    # A diagonal site cannot tell how the other weights would answer, so it is never held for long.
    is_whole = component.q.covariance.keeps_correlations
    is_exact = is_whole and problem.traits.conjugate
    tolerance = _TOLERANCE if settings.tol is None else settings.tol
    curve, change, converged = [component.diagnostics.loss_curve], math.inf, False
    n_updates = 0
    for _ in range(settings.max_iter or (_MAX_ROUNDS if is_whole else 5 * _MAX_ROUNDS)):
        if (n_steps := sum(map(len, curve))) == settings.max_iter:
            break
        respond = response_of(component, problem)
        first = hierarchy.update(respond, state)
        state, progress, updates = run(
            first,
            lambda state: hierarchy.update(respond, state),  # noqa: B023
            lambda state: Progress(0.0, state.change, state.change <= tolerance),
            (max(settings.max_iter or 0, _MAX_UPDATES) - n_updates) * is_whole,
            silent,
        )
        n_updates += len(updates)
        assert state.marginals is not None
        change = max(_distance(first.marginals, state.marginals), first.change, state.change)
        component = hierarchy.fit_at(state, problem.result(component), n_steps)
        curve.append(component.diagnostics.loss_curve)
        converged = change <= _ROUND_TOLERANCE / _TOLERANCE * tolerance
        if is_exact:
            change, converged = state.change, progress.converged
        if converged or is_exact or (is_whole and not progress.converged):
            break
    last = component.diagnostics
    return hierarchy.with_learnt_values(component, state).with_diagnostics(
        loss_curve=np.concatenate(curve),
        converged=converged and last.converged,
        change=max(change, last.change),
    )
