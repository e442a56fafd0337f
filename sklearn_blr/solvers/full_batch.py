"""The full-batch solver of linear models: steps of the rule, with backtracking and L-BFGS.

With a `batch_size` it steps through minibatches instead, and checks the objective after each epoch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from sklearn_blr.backend import HOST, Array, is_device_array, namespace, read_back
from sklearn_blr.data import Rows
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.loop import Progress, run, step
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.backtracking import backtrack, halved_rates
from sklearn_blr.solvers.lbfgs import Memory
from sklearn_blr.solvers.objective import Evaluation, Objective, Scales, SearchDirection, Update
from sklearn_blr.solvers.options import SolverOptions

_MAX_HALVINGS = 30  # A step that is a billionth of the first changes nothing but rounding.
# The trials along the search direction, before falling back on the plain natural gradient. Each
# costs a pass over the rows, and a direction adjusted for the hyperparameters may not descend.
_LOOK_AHEAD_TRIALS = 3
# The steps before L-BFGS starts. Far from the solution the plain rule acts like Newton's method,
# and does better than an extrapolation.
_PLAIN_STEPS = 3
# The most that an L-BFGS step may change any whitened coordinate of the covariance. Its model is
# quadratic in those coordinates, which fails for larger changes.
_TRUSTED_CHANGE = 0.4
# A rejected L-BFGS step is tried once more at this share of its length, to keep its memory.
_SHORT_LBFGS_RATE = 0.3
# A closing step shorter than this many standard deviations is only rounding, and is skipped.
_NEGLIGIBLE_CHANGE = 1e-10
# Reject a step as an overshoot if the slope changes sign and keeps this share of its size.
_OVERSHOOT_SLOPE = 0.95
# When anticipating the closing step, assume that it leaves at least this share of the error. The
# estimate from the rows' variances can be too optimistic.
_LEAST_CONTRACTION = 0.02
# The rounding of a large mean may excuse a change of up to this many standard deviations.
_COARSEST_RESOLUTION = 0.1


@dataclass(frozen=True)
class State:
    """Everything that the next update depends on."""

    evaluation: Evaluation
    direction: SearchDirection
    rate: float  # the last full-batch rate, or the floor of the minibatch rate
    memory: Memory = field(default_factory=Memory)
    lbfgs_step: Array | None = None  # in whitened coordinates
    n_updates: int = 0
    n_rejected: int = 0
    # Whether `direction` is at given scales, so that its length says nothing about convergence.
    is_provisional: bool = False


@dataclass(frozen=True)
class Run:
    """The result of a solver's run. `q` is at most one small step past the last `evaluation`."""

    q: Gaussian
    evaluation: Evaluation
    scales: Scales
    loss_curve: list[float]
    converged: bool
    change: float  # what a full step would still move q by, in standard deviations
    n_rejected: int

    @property
    def value(self) -> float:
        return self.loss_curve[-1] if self.loss_curve else self.evaluation.value

    def on_host(self) -> Run:
        """Return the run with both its q and its data's site on the host."""
        if not is_device_array(self.q.mean):
            return self
        last, (linear, curvature) = self.evaluation, self.evaluation.data_term.site.parts
        site = Natural((HOST.move(linear), curvature.to(HOST)))
        term = replace(last.data_term, site=site, curvature_product=None)
        evaluation = replace(last, q=last.q.to(HOST), data_term=term)
        return replace(self, q=self.q.to(HOST), evaluation=evaluation)


class _Trial(NamedTuple):
    """A step to try: an update and its rate."""

    update: Update
    step: Array  # in whitened coordinates
    rate: float


def solve(
    objective: Objective, q: Gaussian, options: SolverOptions, first_scales: Scales | None = None
) -> Run:
    """Update `q` until a step at rate 1 would move it by less than the tolerance.

    If `first_scales` is given, the first update uses it in place of the scales that are best for
    `q`. Pass it when `q` is an arbitrary start, from which the scales cannot be estimated.
    """
    evaluation = objective.evaluate(q)
    rate = options.rate
    if options.batch_size:
        rate = min(rate, 2 * options.batch_size / objective.rows.n_rows, 1.0)
    direction = objective.direction(evaluation, first_scales)
    state, (_, change, converged), curve = run(
        State(evaluation, direction, rate, is_provisional=first_scales is not None),
        partial(_epoch if options.batch_size else _full_step, objective, options),
        partial(_measure, options),
        options.max_updates,
        options.report,
    )
    last = state.evaluation
    result = Run(last.q, last, last.scales, curve, converged, change, state.n_rejected)
    is_worthwhile = change > _NEGLIGIBLE_CHANGE or not curve
    if converged and is_worthwhile and state.n_updates < options.max_updates:
        result = _with_closing_step(result, state, options)
        options.report(Progress(result.loss_curve[-1], change, True))
    return result


def _largest(values: Array) -> Array:
    """Return the largest magnitude, or 0 if there is none, without reading it from a device."""
    xp = namespace(values)
    return xp.max(xp.abs(values)) if values.shape[0] else xp.sum(values)


def _measure(options: SolverOptions, state: State) -> Progress:
    """Return how far q still has to go, in posterior sds, and whether it has converged."""
    evaluation, q = state.evaluation, state.evaluation.q.on_host
    if state.is_provisional:
        return Progress(evaluation.value, math.inf, False)
    steps = (state.direction.step, state.lbfgs_step)
    change = float(max(read_back(tuple(_largest(each) for each in steps if each is not None))))
    # A mean cannot be resolved more finely than its own rounding.
    resolution = min(1e-14 * _largest(q.mean * q.precision_diagonal**0.5), _COARSEST_RESOLUTION)
    contraction = 1.0
    if options.anticipate:
        contraction = max(evaluation.data_term.contraction, _LEAST_CONTRACTION)
    return Progress(
        evaluation.value, change, change * contraction <= max(options.tolerance, resolution)
    )


def _with_closing_step(result: Run, state: State, options: SolverOptions) -> Run:
    """Apply the short step that showed convergence, without another pass to evaluate it."""
    update, taken = state.direction.update, state.direction.step
    rate = min(options.rate, 1.0)
    if state.lbfgs_step is not None:
        update, taken = _lbfgs_update(state), state.lbfgs_step
    try:
        q = update.take(result.q, rate)
    except InvalidCandidate:
        return replace(result, loss_curve=result.loss_curve or [state.evaluation.value])
    # The objective after the step is predicted by a quadratic model.
    fall = rate * (1 - rate / 2) * max(float(taken @ state.direction.negative_gradient), 0.0)
    curve = [*result.loss_curve, state.evaluation.value - fall]
    return replace(result, q=q, loss_curve=curve, scales=update.scales)


def _lbfgs_update(state: State) -> Update:
    """Return the L-BFGS step as an `Update`, whose target is where that step ends.

    This target is an extrapolation, and no sum of sites. The rule's blend only interpolates towards
    it when the step has to be shortened.
    """
    target = state.evaluation.q.displaced(state.lbfgs_step)
    return Update(target, state.direction.update.scales, solved=True)


def _trials(objective: Objective, options: SolverOptions, state: State) -> Iterator[_Trial]:
    """Yield the steps to try in order: L-BFGS, the search direction, then the natural gradient."""
    evaluation, direction, rate = state.evaluation, state.direction, options.rate
    if state.lbfgs_step is not None:
        update = _lbfgs_update(state)
        yield _Trial(update, state.lbfgs_step, 1.0)
        yield _Trial(update, state.lbfgs_step, _SHORT_LBFGS_RATE)
    if options.accelerate:
        rate = min(rate, 2 * state.rate)
    for _ in range(_LOOK_AHEAD_TRIALS):
        yield _Trial(direction.update, direction.step, rate)
        rate = min(rate / 2, 1.0)
    # Only the natural gradient itself is sure to descend.
    plain = objective.update(evaluation.q, evaluation.data_term.site, evaluation.scales)
    for shorter in halved_rates(rate, rate / 2**_MAX_HALVINGS):
        yield _Trial(plain, direction.negative_gradient, shorter)


def _full_step(objective: Objective, options: SolverOptions, state: State) -> State | None:
    """Take the first trial step that does not raise the objective, if there is one."""
    old = state.evaluation
    rounding = objective.rounding(old)

    def attempt(trial: _Trial) -> tuple[_Trial, Evaluation, SearchDirection] | None:
        update = trial.update
        new = objective.evaluate(step(old.q, update.target, trial.rate, update.reader(old.q)))
        if (rise := objective.rise(old, new, update)) > rounding:
            return None
        direction = objective.direction(new)
        if rise > -rounding:  # Rounding hides the change, but the slopes at the two ends show it.
            gradients = direction.negative_gradient, state.direction.negative_gradient
            if trial.step @ (gradients[0] + _OVERSHOOT_SLOPE * gradients[1]) <= 0:
                return None
        return trial, new, direction

    if (accepted := backtrack(_trials(objective, options, state), attempt)) is None:
        if not state.is_provisional:
            return None
        # The start was already optimal for the given scales, so continue with the learnt ones.
        return replace(state, direction=objective.direction(old), n_updates=1, is_provisional=False)
    (trial, evaluation, direction), n_rejected = accepted
    was_lbfgs = trial.step is state.lbfgs_step
    following = State(
        evaluation,
        direction,
        rate=state.rate if was_lbfgs else trial.rate,
        n_updates=state.n_updates + 1,
        n_rejected=state.n_rejected + n_rejected,
    )
    if not options.accelerate or following.n_updates < _PLAIN_STEPS:
        return following
    if was_lbfgs:
        memory = state.memory.remember(trial.rate * trial.step, state.direction, direction)
        return _with_lbfgs_step(following, memory)
    return _with_lbfgs_step(following, Memory(scale=trial.rate))


def _with_lbfgs_step(state: State, memory: Memory) -> State:
    """Add an L-BFGS step, unless it would go uphill or the covariance is far from converged."""
    proposal = memory.step(state.direction)
    n_weights = state.evaluation.q.mean.shape[0]
    descent, change = read_back(
        (proposal @ state.direction.negative_gradient, _largest(proposal[n_weights:]))
    )
    if descent <= 0:
        return state
    overshoot_ratio = float(change) / _TRUSTED_CHANGE
    if overshoot_ratio > 1 and not memory.pairs:
        return state
    return replace(state, memory=memory, lbfgs_step=proposal / max(overshoot_ratio, 1.0))


def _epoch(objective: Objective, options: SolverOptions, state: State) -> State:
    """Make one pass in minibatches, and undo it if it raised the objective.

    In the first epoch, step t has the rate ``1 / (1 / options.rate + t)``, which averages the sites
    so far. The rate stops falling at the floor ``state.rate``, which later epochs use throughout.
    The floor halves whenever an epoch is undone.
    """
    old, rows, n_rejected = state.evaluation, objective.rows, state.n_rejected
    assert options.batch_size and options.rng and isinstance(rows, Rows)
    q = old.q
    counted = replace(state, n_updates=state.n_updates + 1, is_provisional=False)
    try:
        for t, batch in enumerate(rows.batches(options.batch_size, options.rng)):
            rate = state.rate if state.n_updates else max(state.rate, 1 / (1 / options.rate + t))
            site = (rows.n_rows / batch.n_rows) * objective.model.data_term(q, batch).site
            update = objective.update(q, site, state.direction.update.scales)
            valid = backtrack(halved_rates(rate, rate / 2**_MAX_HALVINGS), partial(update.take, q))
            if valid is None:
                raise InvalidCandidate("No step along this minibatch's site is valid.")
            q, n_rejected = valid[0], n_rejected + valid[1]
        new = objective.evaluate(objective.without_common_shift(q))
        has_helped = objective.rise(old, new, update) <= objective.rounding(old)
    except InvalidCandidate:
        has_helped = False
    if not has_helped:
        direction = objective.direction(old)
        return replace(counted, direction=direction, rate=state.rate / 2, n_rejected=n_rejected + 1)
    return replace(
        counted, evaluation=new, direction=objective.direction(new), n_rejected=n_rejected
    )
