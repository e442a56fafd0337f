"""Fit a linear model under a prior with many parameters: groups, ARD or the horseshoe.

Rounds alternate. The rule fits q under the prior's current Gaussian sites, and then those sites
settle against the data's site, which takes no pass over the rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.inference.hyperparameters.response import Marginals, Response, response_of
from sklearn_blr.inference.hyperparameters.shrinkage import (
    ByFeature,
    ByGroup,
    ByMoments,
    Shrinkage,
    Sites,
)
from sklearn_blr.inference.solution import Outcome, Task
from sklearn_blr.loop import Progress, run, silent
from sklearn_blr.result import Fitted

_TOLERANCE, _ROUND_TOLERANCE = 1e-3, 0.01
_MAX_UPDATES, _MAX_ROUNDS = 2000, 100  # in all
_FIRST_NOISE_SHARE = 0.1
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

    task: Task

    @cached_property
    def members(self) -> Array:
        return np.flatnonzero(self.task.problem.shrunk)

    @cached_property
    def unit(self) -> Array:
        return self.task.problem.shrunk[self.members] ** -0.5

    @cached_property
    def shrinkage(self) -> Shrinkage:
        problem, settings = self.task.problem, self.task.settings
        if settings.prior == "horseshoe":
            return ByMoments(problem.learns_prior)
        if settings.groups is None:
            return ByFeature(problem.traits.link == "identity")
        return ByGroup(settings.groups.index[self.members], not problem.traits.conjugate)

    def _by_output(self, values: Array) -> Array:
        return values.reshape(self.task.problem.likelihood.n_outputs, -1)[:, self.members]

    def start(self) -> _State:
        problem, previous, count = self.task.problem, self.task.previous, self.members.size
        is_sparse = self.task.settings.prior == "horseshoe" and problem.learns_prior
        overall = float(count) if is_sparse else 1.0
        sites = Sites(
            np.full(count, overall), np.zeros((problem.likelihood.n_outputs, count)), overall
        )
        noise = self.task.first_strengths.noise
        if previous is None or previous.prior_precisions.shape != problem.shrunk.shape:
            return _State(sites, noise / (_FIRST_NOISE_SHARE if problem.noise.hyperprior else 1))
        precisions = previous.prior_precisions[self.members] * self.unit**2
        sites = replace(sites, precisions=np.where(precisions > 0, precisions, overall))
        if previous.prior_center is not None and previous.n_outputs == problem.likelihood.n_outputs:
            sites = replace(sites, center=self._by_output(previous.prior_center) / self.unit)
        if is_sparse:
            sites = replace(sites, overall=previous.prior_strengths["layer_1"])
        return _State(sites, noise)

    def _prior(self, sites: Sites) -> tuple[Array, Array]:
        """One output's `shrunk` precisions, and every weight's centre."""
        shrunk = np.zeros_like(self.task.problem.shrunk)
        center = np.zeros((len(sites.center), shrunk.size))
        shrunk[self.members] = sites.precisions / self.unit**2
        center[:, self.members] = sites.center * self.unit
        return shrunk, center.ravel()

    def task_at(self, state: _State, previous: Fitted | None, n_steps: int = 0) -> Task:
        """Return the fit at this prior, with what `n_steps` so far have left of `max_iter`."""
        settings = self.task.settings
        if settings.max_iter is not None:
            settings = replace(settings, max_iter=settings.max_iter - n_steps)
        shrunk, center = self._prior(state.sites)
        problem = self.task.problem.resumed_from(previous)
        problem = problem.holding(shrunk, center if center.any() else None, state.noise)
        return replace(self.task, problem=problem, settings=settings, previous=previous)

    def update(self, respond: Response, state: _State) -> _State:
        problem, temperature = self.task.problem, self.task.settings.temperature
        shrunk, center = self._prior(state.sites)
        precisions = np.tile(problem.fixed + shrunk, problem.likelihood.n_outputs)
        marginals = respond(precisions, center, state.noise / temperature)
        mean, variance = self._by_output(marginals.mean), self._by_output(marginals.variance)
        sites, change = self.shrinkage.updated(
            state.sites, mean / self.unit, variance / self.unit**2, state.noise
        )
        determined = float(np.sum(np.maximum(1 - precisions * marginals.variance, 0)))
        best = problem.noise.best(
            max(marginals.loss, 0) / temperature, problem.noise.count - determined
        )
        growth = math.sqrt(best / state.noise)
        change = max(change, abs(math.log(growth)), _distance(state.marginals, marginals))
        # The noise swings with a horseshoe's global scale, so it keeps the same pace.
        noise = state.noise * growth ** min(2 * abs(sites.pace), 1.0)
        return _State(sites, noise, marginals, change)

    def published(self, fitted: Fitted, state: _State) -> Fitted:
        problem, settings, sites = self.task.problem, self.task.settings, state.sites
        stated: Any = np.zeros(problem.scaling.columns.mean.size)
        stated[self.members] = sites.precisions * problem.prior_unit
        if settings.prior == "horseshoe":
            given = settings.prior_precision
            stated = np.asarray(sites.overall * problem.prior_unit) if given is None else given
        elif settings.groups is not None:
            stated = settings.groups.by_label(stated)
        assert fitted.data_site is not None
        energy = max(fitted.data_site.loss, 0.0) / settings.temperature
        likelihood = problem.likelihood.with_values(fitted.likelihood.values)
        dof = 2 * problem.noise.evidence_curvature(state.noise, energy)
        return replace(
            fitted,
            prior_precision=stated,
            prior_strengths={"layer_1": sites.overall},
            likelihood=likelihood.with_noise(likelihood.noise.value, dof),
            elbo=None if settings.prior == "horseshoe" else fitted.elbo,
        )


def _distance(before: Marginals | None, after: Marginals) -> float:
    if before is None:
        return 0.0
    return float(np.max(np.abs(after.mean - before.mean) / np.sqrt(after.variance)))


def fit_hierarchy(task: Task, fit: Callable[[Task], Outcome]) -> Outcome:
    """`fit` takes a task whose prior and noise are fixed."""
    hierarchy, settings = _Hierarchy(task), task.settings
    is_wide = hierarchy.members.size >= task.problem.total_weight and not settings.is_stream
    learns_noise = settings.traits.link == "identity" and "scale" not in settings.likelihood.fixed
    if settings.prior == "ard" and is_wide and learns_noise:
        warn_caller(_INTERPOLATES, UserWarning)
    state = hierarchy.start()
    outcome = fit(hierarchy.task_at(state, task.previous))
    # A diagonal site cannot tell how the other weights would answer, so it is never held for long.
    is_whole = outcome.fitted.covariance.keeps_correlations
    is_exact = is_whole and task.problem.traits.conjugate
    tolerance = _TOLERANCE if settings.tol is None else settings.tol
    curve, change, converged = [outcome.fitted.loss_curve], math.inf, False
    n_updates = 0
    for _ in range(settings.max_iter or (_MAX_ROUNDS if is_whole else 5 * _MAX_ROUNDS)):
        if (n_steps := sum(map(len, curve))) == settings.max_iter:
            break
        respond = response_of(outcome.fitted, task.problem)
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
        outcome = fit(hierarchy.task_at(state, outcome.fitted, n_steps))
        curve.append(outcome.fitted.loss_curve)
        converged = change <= _ROUND_TOLERANCE / _TOLERANCE * tolerance
        if is_exact:
            change, converged = state.change, progress.settled
        if converged or is_exact or (is_whole and not progress.settled):
            break
    fitted = replace(
        hierarchy.published(outcome.fitted, state),
        loss_curve=np.concatenate(curve),
        converged=converged and outcome.fitted.converged,
    )
    return Outcome(fitted, max(change, outcome.change), outcome.digits)
