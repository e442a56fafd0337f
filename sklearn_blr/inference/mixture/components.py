"""Fit a linear model's mixture: every component takes the rule's step, and so do the weights.

A component's target is a single Gaussian's, plus the site of its overlap with the others. The prior
and the likelihood stay as the single Gaussian learnt them.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.mixture import Categorical
from sklearn_blr.inference.full_batch import data_site_at, pass_objective, structure_for
from sklearn_blr.inference.mixture.overlap import overlap, overlap_points
from sklearn_blr.inference.solution import Task
from sklearn_blr.inference.warm_start import warm_candidate
from sklearn_blr.loop import Progress, run
from sklearn_blr.models.linear import LinearModel
from sklearn_blr.result import Fitted
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.objective import Evaluation, Objective, SearchDirection
from sklearn_blr.solvers.trust_region import reweighted

_RATE, _MAX_STEPS = 0.7, 500
_TOLERANCE, _TOLERANCE_PER_WEIGHT = 0.05, 0.008
_FIRST_SPREAD = 0.7  # of the means, in the single Gaussian's standard deviations
_CROWDING = 0.5  # how stiffly its neighbours hold a mean, as a share of its own precision
_OVERSHOOT, _LEAST_RATE, _RECOVERY = 1.05, 1e-3, 1.1


class Components(NamedTuple):
    """A fitted mixture. `change` is what a full step would still move it by."""

    records: list[Fitted]
    weights: Array
    elbo: float | None
    n_iter: int
    converged: bool
    change: float = 0.0


@dataclass(frozen=True)
class _State:
    """`logits` are the weights' target: each component's ELBO plus its mean log responsibility."""

    points: list[Evaluation]
    shares: Categorical
    aims: list[SearchDirection]
    logits: Array
    free_energy: float
    change: float  # the natural gradient's length, in the Fisher norm of the whole mixture


@dataclass
class _Stepper:
    objective: Objective
    z: Array
    learn_weights: bool
    tolerance: float
    top_rate: float
    rate: float

    def evaluate(self, components: list[Gaussian], shares: Categorical) -> _State:
        objective, aims, logits = self.objective, [], []
        assert isinstance(objective.model, LinearModel)
        evidence = objective.model.sites(components, objective.rows)
        points = list(map(objective.point, components, evidence))
        for index, point in enumerate(points):
            site, cost = overlap(components, shares.log_weights, index, self.z)
            aims.append(objective.aim(self._with_overlap(point, site), point.strengths))
            logits.append(-point.value - cost)
        target = like(logits, self.z)
        free_energy = float(shares.weights @ (shares.log_weights - target))
        squares = like([float(aim.step @ aim.step) for aim in aims], self.z)
        if self.learn_weights:
            squares += (target - shares.log_weights + free_energy) ** 2
        change = math.sqrt(float(shares.weights @ squares))
        return _State(points, shares, aims, target, free_energy, change)

    def _with_overlap(self, point: Evaluation, site: Natural) -> Evaluation:
        # The objective scales what the rows say, and the entropy is not to be scaled.
        evidence, unit = point.evidence, self.objective.temperature / point.strengths.noise
        rows_product = evidence.curvature_product

        def product(vector: Array) -> Array:
            """Where the rows hardly hold a mean, its neighbours do."""
            assert rows_product is not None
            return rows_product(vector) + unit * _CROWDING * (point.q.precision @ vector)

        joint = replace(
            evidence, site=evidence.site + unit * site, curvature_product=rows_product and product
        )
        return replace(point, evidence=joint)

    def update(self, state: _State) -> _State | None:
        while self.rate > _LEAST_RATE * self.top_rate:
            with suppress(InvalidCandidate):
                following = self._step(state)
                # The overlap's mean and site are separate estimates: a rise alone proves nothing.
                has_risen = following.free_energy > state.free_energy
                if not (has_risen and following.change > _OVERSHOOT * state.change):
                    growth = 0.5 if _reverses(state, following) else _RECOVERY
                    self.rate = min(growth * self.rate, self.top_rate)
                    return following
            self.rate /= 2
        return None

    def _step(self, state: _State) -> _State:
        pairs, shares = zip(state.points, state.aims, strict=True), state.shares
        return self.evaluate(
            [aim.move.take(point.q, self.rate) for point, aim in pairs],
            reweighted(shares, state.logits, self.rate) if self.learn_weights else shares,
        )

    def measure(self, state: _State) -> Progress:
        return Progress(state.free_energy, state.change, state.change <= self.tolerance)


def _reverses(state: _State, following: _State) -> bool:
    pairs = zip(state.aims, following.aims, strict=True)
    return any(float(before.step @ after.step) < 0 for before, after in pairs)


def solve_by_components(task: Task, count: int, *, learn_weights: bool) -> Components:
    """`task.previous` is the single Gaussian's fit."""
    single, problem, settings = task.previous, task.problem, task.settings
    assert single is not None
    held = problem.holding(
        np.zeros_like(problem.shrunk), problem.center, single.likelihood.noise.value
    )
    held = replace(held, fixed=single.prior_precisions)
    automatic = max(_TOLERANCE, _TOLERANCE_PER_WEIGHT * math.sqrt(single.mean.size))
    tolerance = automatic if settings.tol is None else settings.tol
    objective = pass_objective(replace(task, problem=held), tolerance)
    unit = Gaussian.unit(np.zeros(single.mean.size), structure_for(settings, single.n_outputs))
    rate = settings.learning_rate or _RATE
    stepper = _Stepper(
        objective, overlap_points(single.mean.size), learn_weights, tolerance, rate, rate
    )
    first = stepper.evaluate(
        _split(warm_candidate(single, problem, unit)[0], count),
        Categorical.from_logits(np.zeros(count)),
    )
    max_steps = settings.max_iter or math.ceil(_MAX_STEPS / min(max(rate, 0.1), 1.0))
    state, progress, curve = run(first, stepper.update, stepper.measure, max_steps, task.report)
    records = [_record(single, point, curve, progress) for point in state.points]
    weights = state.shares.weights
    return Components(
        records, weights, -progress.value, len(curve), progress.settled, progress.change
    )


def _split(q: Gaussian, count: int) -> list[Gaussian]:
    """Copies along the line through the origin, the one along which a posterior is most skewed."""
    xp = namespace(q.mean)
    direction = q.mean if bool(xp.any(q.mean != 0)) else xp.ones_like(q.mean)
    direction = direction / xp.linalg.vector_norm(q.covariance.whiten_shift(direction))
    offsets = _FIRST_SPREAD * ndtri((np.arange(count) + 0.5) / count)
    precision = q.natural().parts[1]
    return [q.with_shift(Natural((float(offset) * direction, precision))) for offset in offsets]


def _record(single: Fitted, point: Evaluation, curve: list[float], progress: Progress) -> Fitted:
    return replace(
        single,
        mean=point.q.mean,
        covariance=point.q.covariance.compact(),
        data_site=data_site_at(point),
        elbo=-point.value,
        loss_curve=np.asarray(curve),
        converged=progress.settled,
    )
