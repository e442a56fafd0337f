"""For convex losses: take a step of the rule, halve it if it did harm, stop when q settles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from sklearn_blr.backend import Array, namespace
from sklearn_blr.data import Rows
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.loop import Progress, Report, run, silent
from sklearn_blr.solvers.lbfgs import Memory
from sklearn_blr.solvers.objective import Evaluation, Objective, SearchDirection, Strengths, Update

_MAX_HALVINGS = 30
# Far from the solution the plain rule, being Newton's method, is better than any extrapolation.
_PLAIN_STEPS = 3
_TRUSTED_CHANGE = 0.4  # the most that an accelerated step may change the covariance
_NEGLIGIBLE_CHANGE = 1e-10
_MIRRORED = 0.95  # A step that ends on this share of its first slope, reversed, gained nothing.


@dataclass(frozen=True)
class SolverOptions:
    """How to run. An update is one full-batch step, or one epoch if there is a `batch_size`."""

    rate: float
    max_updates: int
    tolerance: float
    accelerate: bool = False
    # Whether `tolerance` applies to the estimated error after the closing step.
    anticipate: bool = False
    batch_size: int | None = None


@dataclass(frozen=True)
class State:
    """Everything that the next update depends on."""

    point: Evaluation
    aim: SearchDirection
    rate: float  # the last full-batch rate, or the level at which the minibatch schedule rests
    memory: Memory = field(default_factory=Memory)
    leap: Array | None = None  # the accelerated step, in standard coordinates
    n_updates: int = 0
    n_rejected: int = 0


@dataclass(frozen=True)
class Result:
    """`point` is the last pass over the rows. `q` is at most one small step past it."""

    q: Gaussian
    point: Evaluation
    strengths: Strengths
    loss_curve: list[float]
    converged: bool
    change: float
    n_rejected: int

    @property
    def value(self) -> float:
        return self.loss_curve[-1] if self.loss_curve else self.point.value


def descend(
    objective: Objective,
    q: Gaussian,
    plan: SolverOptions,
    first_strengths: Strengths | None = None,
    *,
    rng: np.random.Generator | None = None,
    report: Report = silent,
) -> Result:
    """Update `q` until a step at rate 1 would move it by less than the tolerance.

    The first update uses `first_strengths`, for a start that says nothing about learnt ones.
    """
    point = objective.evaluate(q)
    rate = plan.rate
    if plan.batch_size:
        rate = min(rate, 2 * plan.batch_size / objective.rows.n_rows, 1.0)
    start = State(point, objective.aim(point, first_strengths), rate)

    def is_blind(state: State) -> bool:
        return first_strengths is not None and state is start

    def update(state: State) -> State | None:
        if plan.batch_size:
            return _epoch(objective, state, plan, np.random.default_rng(rng))
        following = _full_step(objective, state, plan)
        if following is None and is_blind(state):  # Under those strengths the start was the best.
            return replace(state, aim=objective.aim(state.point), n_updates=1)
        return following

    def measure(state: State) -> Progress:
        change = math.inf if is_blind(state) else _change(state)
        return Progress(state.point.value, change, _has_settled(state, change, plan))

    state, (_, change, converged), curve = run(start, update, measure, plan.max_updates, report)
    point = state.point
    result = Result(point.q, point, point.strengths, curve, converged, change, state.n_rejected)
    worthwhile = change > _NEGLIGIBLE_CHANGE or not curve
    if converged and worthwhile and state.n_updates < plan.max_updates:
        result = _close(result, state, plan)
        report(Progress(result.loss_curve[-1], change, True))
    return result


def _largest(values: Array) -> float:
    xp = namespace(values)
    return float(xp.max(xp.abs(values))) if values.shape[0] else 0.0


def _change(state: State) -> float:
    """How far q still has to go, in posterior standard deviations."""
    return max(_largest(step) for step in (state.aim.step, state.leap) if step is not None)


def _has_settled(state: State, change: float, plan: SolverOptions) -> bool:
    q = state.point.q
    # A mean cannot be resolved more finely than its own rounding.
    resolution = 1e-14 * _largest(q.mean * q.precision_diagonal**0.5)
    contraction = max(state.point.evidence.contraction, 0.02) if plan.anticipate else 1.0
    return change * contraction <= max(plan.tolerance, min(resolution, 0.1))


def _close(result: Result, state: State, plan: SolverOptions) -> Result:
    """Take the step that showed convergence. It is too short to be worth another pass."""
    move, taken, rate = state.aim.move, state.aim.step, min(plan.rate, 1.0)
    if state.leap is not None:
        move, taken = _leap_move(state), state.leap
    try:
        q = move.take(result.q, rate)
    except InvalidCandidate:
        return replace(result, loss_curve=result.loss_curve or [state.point.value])
    fall = rate * (1 - rate / 2) * max(float(taken @ state.aim.descent), 0.0)
    curve = [*result.loss_curve, state.point.value - fall]
    return replace(result, q=q, loss_curve=curve, strengths=move.strengths)


def _leap_move(state: State) -> Update:
    return Update(state.point.q.displaced(state.leap), state.aim.move.strengths, solved=True)


def _trials(
    objective: Objective, state: State, plan: SolverOptions
) -> Iterator[tuple[Update, Array, float]]:
    """Moves to try, boldest first, each with its direction in standard coordinates and its rate."""
    point, rate = state.point, plan.rate
    if state.leap is not None:
        leap = _leap_move(state)
        yield leap, state.leap, 1.0
        yield leap, state.leap, 0.3
    if plan.accelerate:
        rate = min(rate, 2 * state.rate)
    for _ in range(3):
        yield state.aim.move, state.aim.step, rate
        rate = min(rate / 2, 1.0)
    # Only the natural gradient itself is sure to descend.
    plain = objective.move(point.q, point.evidence.site, point.strengths)
    for halvings in range(_MAX_HALVINGS):
        yield plain, state.aim.descent, rate / 2**halvings


def _full_step(objective: Objective, state: State, plan: SolverOptions) -> State | None:
    """The first trial that does not raise the objective, if there is one."""
    old, rounding = state.point, objective.rounding(state.point)
    for n_rejected, (move, direction, rate) in enumerate(_trials(objective, state, plan)):
        try:
            point = objective.evaluate(move.take(old.q, rate))
        except InvalidCandidate:
            continue
        rise = objective.rise(old, point, move)
        if rise > rounding:
            continue
        aim = objective.aim(point)
        # Where rounding hides the objective's change, the slopes at the two ends still show it.
        if rise > -rounding and direction @ (aim.descent + _MIRRORED * state.aim.descent) <= 0:
            continue
        leapt = direction is state.leap
        following = State(
            point,
            aim,
            rate=state.rate if leapt else rate,
            n_updates=state.n_updates + 1,
            n_rejected=state.n_rejected + n_rejected,
        )
        if not plan.accelerate or following.n_updates < _PLAIN_STEPS:
            return following
        if leapt:
            memory = state.memory.remember(rate * direction, state.aim, aim)
            return _with_leap(following, memory)
        return _with_leap(following, Memory(scale=rate))
    return None


def _with_leap(state: State, memory: Memory) -> State:
    """Add an accelerated step, unless it would climb or the covariance is still far off."""
    aim, size = state.aim, state.point.q.mean.shape[0]
    leap = memory.step(aim)
    if float(leap @ aim.descent) <= 0:
        return state
    reach = _largest(leap[size:]) / _TRUSTED_CHANGE
    if reach > 1 and not memory.pairs:
        return state
    return replace(state, memory=memory, leap=leap / max(reach, 1.0))


def _epoch(
    objective: Objective, state: State, plan: SolverOptions, rng: np.random.Generator
) -> State:
    """One pass in minibatches, undone if it raised the objective.

    In the first epoch, step t has the rate ``1 / (1 / plan.rate + t)``, which averages the sites
    so far, until that falls to a resting level. The level halves whenever an epoch does not help.
    """
    assert plan.batch_size
    q, rows, n_rejected = state.point.q, objective.rows, state.n_rejected
    assert isinstance(rows, Rows)
    done = replace(state, n_updates=state.n_updates + 1)
    try:
        for t, batch in enumerate(rows.batches(plan.batch_size, rng)):
            rate = state.rate if state.n_updates else max(state.rate, 1 / (1 / plan.rate + t))
            site = (rows.n_rows / batch.n_rows) * objective.model.site(q, batch).site
            move = objective.move(q, site, state.aim.move.strengths)
            q, halvings = _valid_step(q, move, rate)
            n_rejected += halvings
        point = objective.evaluate(objective.without_drift(q))
        helped = objective.rise(state.point, point, move) <= objective.rounding(state.point)
    except InvalidCandidate:
        helped = False
    if not helped:
        aim = objective.aim(state.point)
        return replace(done, aim=aim, rate=state.rate / 2, n_rejected=n_rejected + 1)
    return replace(done, point=point, aim=objective.aim(point), n_rejected=n_rejected)


def _valid_step(q: Gaussian, move: Update, rate: float) -> tuple[Gaussian, int]:
    """A step that is halved until it gives a distribution, and the number of halvings."""
    for halvings in range(_MAX_HALVINGS):
        try:
            return move.take(q, rate / 2**halvings), halvings
        except InvalidCandidate:
            continue
    raise InvalidCandidate("No step along this minibatch's site is valid.")
