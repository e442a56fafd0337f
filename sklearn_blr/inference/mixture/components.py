"""Fit the components of a linear model's mixture posterior together.

Each component takes a step of the rule, and so do the mixture weights. A component's target is that
of a single Gaussian, plus the site of its overlap with the others. The hyperparameters stay fixed
at the values that the single Gaussian learnt.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.families import Gaussian
from sklearn_blr.families.mixture import Categorical
from sklearn_blr.inference.full_batch import data_site_at, linear_objective
from sklearn_blr.inference.mixture.overlap import overlap, overlap_points
from sklearn_blr.inference.problem import Problem
from sklearn_blr.inference.warm_start import warm_gaussian
from sklearn_blr.loop import Progress, run
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.result import Component, FitResult
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.backtracking import backtrack, halved_rates
from sklearn_blr.solvers.objective import Evaluation, Objective, SearchDirection
from sklearn_blr.solvers.trust_region import reweighted

# The value of learning_rate="auto". The components repel each other, so whole steps overshoot.
_RATE = 0.7
# The value of max_iter="auto" at a rate of 1. A lower rate gets more steps, in inverse proportion.
_MAX_STEPS = 500
_SLOWEST_RATE = 0.1  # Still lower rates get no further steps, so that every fit ends.
# The value of tol="auto": the Fisher norm of the natural gradient, in standard deviations. It is
# loose, because the overlap is estimated from a finite set of points.
_TOLERANCE = 0.05
# That estimate's error grows with the square root of the number of weights. So the tolerance is at
# least this number times that root.
_TOLERANCE_PER_WEIGHT = 0.008
# The standard deviation of the initial means, in the single Gaussian's standard deviations.
# Identical components would never separate.
_FIRST_SPACING = 0.7
# An approximation to the curvature that overlapping components add to a component's mean, as a
# share of that component's precision. It shortens steps where the rows' curvature is small.
_OVERLAP_CURVATURE = 0.5
# A step that raises the free energy is rejected if the natural gradient also grows by this factor.
_OVERSHOOT = 1.05
_LEAST_RATE = 1e-3  # as a share of the first rate. If no higher rate helps, the fit stops.
# After an accepted step the rate halves if any component reversed its direction. Otherwise it grows
# by this factor, which is small so that the oscillation does not return at once.
_RECOVERY = 1.1


@dataclass(frozen=True)
class _State:
    """The mixture after some steps, with the direction of the next step."""

    evaluations: list[Evaluation]  # one for each component
    shares: Categorical  # the mixture weights
    directions: list[SearchDirection]
    # The target of the mixture weights: each component's ELBO plus its mean log responsibility.
    logits: Array
    free_energy: float
    change: float  # the natural gradient's length, in the Fisher norm of the whole mixture
    rate: float  # of the next step


@dataclass(frozen=True)
class _Solver:
    """The functions that `loop.run` needs to fit a mixture."""

    objective: Objective
    z: Array  # standard normal points (n, weights), at which the overlap is measured
    learn_weights: bool
    tolerance: float
    max_rate: float

    def evaluate(self, components: list[Gaussian], shares: Categorical, rate: float) -> _State:
        """Return the mixture's state, from one pass over the rows for all components."""
        objective = self.objective
        directions, logits = [], []
        assert isinstance(objective.model, LinearModel)
        data_terms = objective.model.data_terms(components, objective.rows)
        evaluations = list(map(objective.evaluation, components, data_terms))
        for index, evaluation in enumerate(evaluations):
            site, cost = overlap(components, shares.log_weights, index, self.z)
            directions.append(
                objective.direction(self._with_overlap(evaluation, site), evaluation.scales)
            )
            logits.append(-evaluation.value - cost)
        target = like(logits, self.z)
        free_energy = float(shares.weights @ (shares.log_weights - target))
        squares = like([float(each.step @ each.step) for each in directions], self.z)
        if self.learn_weights:
            squares += (target - shares.log_weights + free_energy) ** 2
        change = math.sqrt(float(shares.weights @ squares))
        return _State(evaluations, shares, directions, target, free_energy, change, rate)

    def _with_overlap(self, evaluation: Evaluation, site: Natural) -> Evaluation:
        """Return the evaluation with the overlap's `site` added to its data term."""
        term = evaluation.data_term
        # The objective multiplies the data term by the noise precision over the temperature. The
        # overlap is part of the entropy, so this factor cancels that one.
        unit = self.objective.temperature / evaluation.scales.noise
        rows_product = term.curvature_product

        def product(vector: Array) -> Array:
            """Multiply by the rows' Hessian plus the approximate curvature of the overlap."""
            assert rows_product is not None
            return rows_product(vector) + unit * _OVERLAP_CURVATURE * (
                evaluation.q.precision @ vector
            )

        joint = replace(
            term, site=term.site + unit * site, curvature_product=rows_product and product
        )
        return replace(evaluation, data_term=joint)

    def update(self, state: _State) -> _State | None:
        """Return the state after one step, with backtracking, or None if no rate is accepted."""

        def attempt(rate: float) -> _State | None:
            pairs = zip(state.evaluations, state.directions, strict=True)
            shares = state.shares
            new = self.evaluate(
                [direction.update.take(evaluation.q, rate) for evaluation, direction in pairs],
                reweighted(shares, state.logits, rate) if self.learn_weights else shares,
                rate,
            )
            # The overlap's value and its site are separate estimates, so a good step can raise the
            # estimated free energy. That alone is no reason to reject it.
            if new.free_energy > state.free_energy and new.change > _OVERSHOOT * state.change:
                return None
            growth = 0.5 if _reverses(state, new) else _RECOVERY
            return replace(new, rate=min(growth * rate, self.max_rate))

        accepted = backtrack(halved_rates(state.rate, _LEAST_RATE * self.max_rate), attempt)
        return None if accepted is None else accepted[0]

    def measure(self, state: _State) -> Progress:
        return Progress(state.free_energy, state.change, state.change <= self.tolerance)


def _reverses(state: _State, following: _State) -> bool:
    """Return whether any component's direction turned by more than a right angle."""
    pairs = zip(state.directions, following.directions, strict=True)
    return any(float(before.step @ after.step) < 0 for before, after in pairs)


def fit_components(
    problem: Problem, single: Component, count: int, *, learn_weights: bool
) -> FitResult:
    """Fit `count` components together, starting from the `single` Gaussian."""
    settings, n_weights = problem.settings, problem.model.n_weights
    values = {
        "prior_precisions": np.zeros_like(single.prior.precisions),
        "prior_mean": problem.prior.mean,
        "prior_correlations": single.prior.correlations,
        "noise_precision": single.likelihood.noise.value,
    }
    fixed = problem.fixed_at(values)
    fixed = replace(fixed, prior=replace(fixed.prior, fixed=single.prior.precisions))
    automatic = max(_TOLERANCE, _TOLERANCE_PER_WEIGHT * math.sqrt(n_weights))
    tolerance = automatic if settings.tol is None else settings.tol
    rate = settings.learning_rate or _RATE
    solver = _Solver(
        linear_objective(fixed, tolerance),
        overlap_points(n_weights),
        learn_weights,
        tolerance,
        rate,
    )
    unit = Gaussian.unit(np.zeros(n_weights), settings.structure(problem.likelihood.n_outputs))
    q, _ = warm_gaussian(problem.result(single), problem, unit)
    first = solver.evaluate(_split(q, count), Categorical.from_logits(np.zeros(count)), rate)
    max_steps = settings.max_iter or math.ceil(_MAX_STEPS / min(max(rate, _SLOWEST_RATE), 1.0))
    state, progress, curve = run(first, solver.update, solver.measure, max_steps, problem.report)

    diagnostics = replace(
        single.diagnostics,
        elbo=-progress.value,
        loss_curve=np.asarray(curve),
        converged=progress.converged,
        change=progress.change,
    )
    components = tuple(
        replace(
            single,
            q=each.q.compact(),
            data_site=data_site_at(each),
            diagnostics=replace(diagnostics, elbo=-each.value),
        )
        for each in state.evaluations
    )
    return replace(
        problem.result(single),
        components=components,
        weights=state.shares.weights,
        diagnostics=diagnostics,
    )


def _split(q: Gaussian, count: int) -> list[Gaussian]:
    """Return `count` copies of q, with their means spaced along the line from the origin to q's.

    A posterior tends to be most skewed along that line.
    """
    xp = namespace(q.mean)
    direction = q.mean if bool(xp.any(q.mean != 0)) else xp.ones_like(q.mean)
    direction = direction / xp.linalg.vector_norm(q.covariance.whiten_shift(direction))
    offsets = _FIRST_SPACING * ndtri((np.arange(count) + 0.5) / count)
    precision = q.precision
    return [q.with_shift(Natural((float(offset) * direction, precision))) for offset in offsets]
