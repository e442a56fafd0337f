"""Fit a linear model's mixture: every component takes the rule's step, and so do the weights.

A component's target is a single Gaussian's, plus the site of its overlap with the others. The prior
and the noise stay as the single Gaussian learnt them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from sklearn_blr.backend import Array, like, namespace, to_host
from sklearn_blr.control.trust import reweighted
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.mixture import Categorical
from sklearn_blr.fitting import starts
from sklearn_blr.fitting.by_passes import n_blocks_for, pass_objective
from sklearn_blr.fitting.fitted import DataSite, Fitted
from sklearn_blr.fitting.solution import Task
from sklearn_blr.fitting.warm import warm_candidate
from sklearn_blr.loop import Progress, run
from sklearn_blr.models.overlap import overlap, overlap_points
from sklearn_blr.objective import Aim, Objective, Point
from sklearn_blr.precisions import Precision
from sklearn_blr.rule import Natural

_TOLERANCE, _MAX_STEPS = 0.02, 500
_FIRST_SPREAD = 0.7  # of the means, in the single Gaussian's standard deviations
_SLACK = 0.01  # nats. The overlap's mean and its site are separate estimates.
_LEAST_RATE, _RECOVERY = 1e-3, 1.2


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

    points: list[Point]
    shares: Categorical
    aims: list[Aim]
    logits: Array

    @property
    def free_energy(self) -> float:
        return float(self.shares.weights @ (self.shares.log_weights - self.logits))


@dataclass
class _Stepper:
    objective: Objective
    z: Array
    learn_weights: bool
    tolerance: float
    top_rate: float
    rate: float

    def evaluate(self, components: list[Gaussian], shares: Categorical) -> _State:
        points, aims, logits = list(map(self.objective.evaluate, components)), [], []
        for index, point in enumerate(points):
            site, cost = overlap(components, shares.log_weights, index, self.z)
            # The objective scales the rows' site, and the entropy is not to be scaled.
            site = point.evidence.site + (self.objective.temperature / point.strengths.noise) * site
            joint = replace(point, evidence=replace(point.evidence, site=site))
            aims.append(self.objective.aim(joint, point.strengths))
            logits.append(-point.value - cost)
        return _State(points, shares, aims, like(logits, self.z))

    def update(self, state: _State) -> _State | None:
        while self.rate > _LEAST_RATE * self.top_rate:
            try:
                following = self._step(state)
                rounding = max(map(self.objective.rounding, state.points))
                if following.free_energy <= state.free_energy + _SLACK * self.rate + rounding:
                    self.rate = min(_RECOVERY * self.rate, self.top_rate)
                    return following
            except InvalidCandidate:
                pass
            self.rate /= 2
        return None

    def _step(self, state: _State) -> _State:
        pairs, shares = zip(state.points, state.aims, strict=True), state.shares
        return self.evaluate(
            [aim.move.take(point.q, self.rate) for point, aim in pairs],
            reweighted(shares, state.logits, self.rate) if self.learn_weights else shares,
        )

    def measure(self, state: _State) -> Progress:
        """The change is the natural gradient's length, in the Fisher norm of the whole mixture."""
        squares = like([float(aim.step @ aim.step) for aim in state.aims], self.z)
        if self.learn_weights:
            squares += (state.logits - state.shares.log_weights + state.free_energy) ** 2
        change = math.sqrt(float(state.shares.weights @ squares))
        return Progress(state.free_energy, change, change <= self.tolerance)


def solve_by_components(task: Task, count: int, *, learn_weights: bool) -> Components:
    """`task.previous` is the single Gaussian's fit."""
    single, problem, settings = task.previous, task.problem, task.settings
    assert single is not None
    held = replace(
        problem,
        fixed=single.prior_precisions,
        shrunk=np.zeros_like(problem.shrunk),
        learns_prior=False,
        noise=Precision(single.noise_precision, problem.noise.count),
    )
    objective, place = pass_objective(replace(task, problem=held)), problem.rows.place
    n_blocks = n_blocks_for(settings, single.n_outputs)
    unit = starts.unit_gaussian(place.move(np.zeros(single.mean.size)), n_blocks)
    rate = settings.learning_rate or 1.0
    stepper = _Stepper(
        objective,
        place.move(overlap_points(single.mean.size)),
        learn_weights,
        _TOLERANCE if settings.tol is None else settings.tol,
        rate,
        rate,
    )
    first = stepper.evaluate(
        _split(warm_candidate(single, problem, unit)[0], count),
        Categorical.from_logits(place.move(np.zeros(count))),
    )
    max_steps = settings.max_iter or math.ceil(_MAX_STEPS / min(max(rate, 0.005), 1.0))
    state, progress, curve = run(first, stepper.update, stepper.measure, max_steps, task.report)
    records = [_record(single, point, curve, progress) for point in state.points]
    weights = to_host(state.shares.weights)
    return Components(
        records, weights, -progress.value, len(curve), progress.settled, progress.change
    )


def _split(q: Gaussian, count: int) -> list[Gaussian]:
    """Copies along the line through the origin, the one along which a posterior is most skewed."""
    xp = namespace(q.mean)
    direction = q.mean if bool(xp.any(q.mean != 0)) else xp.ones_like(q.mean)
    direction = direction / xp.linalg.vector_norm(q.standardize_shift(direction))
    offsets = _FIRST_SPREAD * ndtri((np.arange(count) + 0.5) / count)
    precision = q.natural().parts[1]
    return [q.with_shift(Natural((float(offset) * direction, precision))) for offset in offsets]


def _record(single: Fitted, point: Point, curve: list[float], progress: Progress) -> Fitted:
    evidence, mean = point.evidence, to_host(point.q.mean)
    return replace(
        single,
        mean=mean,
        root=to_host(point.q.root),
        data_site=DataSite(
            mean, evidence.loss - evidence.spread_loss, *map(to_host, evidence.site.parts)
        ),
        elbo=-point.value,
        loss_curve=np.asarray(curve),
        converged=progress.settled,
    )
