"""For minibatches: step at a rate that follows a schedule, and judge convergence at the end."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.backend.random import generator_for
from sklearn_blr.data import Batch, Rows
from sklearn_blr.families.stochastic import Bernoulli, Draw, Stochastic
from sklearn_blr.loop import Progress, Report, run, step
from sklearn_blr.models.network.model import Perceptron
from sklearn_blr.priors.gaussian import GroupedPrior
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.minibatch.convergence import Pull
from sklearn_blr.solvers.minibatch.options import SMOOTHING_STEPS, Course
from sklearn_blr.solvers.minibatch.transforms import (
    MinibatchStatistics,
    Update,
    squared_row_gradients,
)

# From the share of the steps that are done, to the share of the learning rate that is left.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: 0.5 * (1 + math.cos(math.pi * done)),
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}

_REMEMBERED_START = 0.1
_FAILED_LOSS = 1.1  # times the loss of weights that are all zero
_DIVERGED_LOSS = 10.0  # times the loss at the start


class Diverged(ArithmeticError):
    """The learning rate is too high."""


@dataclass(frozen=True)
class State:
    """Everything that the next epoch depends on."""

    q: Stochastic
    model: Perceptron
    unit: float
    prior: GroupedPrior
    noise: float
    memories: tuple[Any, ...]
    spread: float
    n_epochs: int = 0
    energy: float | None = None  # a moving average of the epochs' loss, over the temperature
    value: float = math.inf
    pull: Pull = field(default_factory=Pull)  # as far as this window has got
    change: float = math.inf


def follow(
    course: Course,
    q: Stochastic,
    prior: GroupedPrior,
    noise: float,
    rng: np.random.Generator,
    report: Report,
) -> tuple[State, Progress, list[float]]:
    """Raises `Diverged` if the weights overflow, or end far worse than they began."""
    unit, memories = course.unit_of(course.model, q.mean), (None,) * len(course.method.transforms)
    state, progress, curve = run(
        State(q, course.model, unit, prior, noise, memories, course.method.spread),
        lambda state: _epoch(course, state, rng),
        lambda state: Progress(state.value, state.change, state.change <= course.tolerance),
        course.n_epochs,
        report,
    )
    before, after = (_misfit(course, state, as_float(each.mean)) for each in (q, state.q))
    if not after <= math.log(_DIVERGED_LOSS) + max(before, math.log(0.5)):
        raise Diverged
    return state, progress, curve


def _misfit(course: Course, state: State, weights: Array) -> float:
    rows = course.checked_rows
    return state.model.row_loss.log_misfit(state.model.loss(weights, rows) / rows.total_weight)


def _epoch(course: Course, state: State, rng: np.random.Generator) -> State:
    method, q, memories = course.method, state.q, list(state.memories)
    xp, n_steps = namespace(q.mean), course.steps_per_epoch
    n_rows = course.effective_rows(state.noise, state.unit)
    precisions, center = course.held_by(state.prior, state.noise)
    prior = tuple(
        None if part is None else xp.astype(part, q.mean.dtype)
        for part in (precisions / n_rows, center)
    )
    rows, is_judged = course.rows_for(state.n_epochs), course.is_judged(state.n_epochs)
    loss, pull, schedule = 0.0, state.pull, SCHEDULES[method.schedule]
    minibatches, noise = rows.batches(course.batch_size, rng), generator_for(rng, q.mean)
    total_weight = rows.total_weight  # The first use reads it from the device.
    for done, minibatch in enumerate(minibatches, start=state.n_epochs * n_steps):
        batch = minibatch.batch(slice(None))
        share = rows.n_rows / (minibatch.n_rows * total_weight * state.unit)
        batch = batch._replace(weight=share * batch.weight)
        draws = [q.draw(noise, n_rows / state.spread) for _ in range(method.n_draws)]
        draws = draws or [Draw(q.mean)]
        mean_loss, seen, target = _target(course, state.model, q, done + 1, batch, draws, *prior)
        update = Update(target, method.rate * schedule(done / (course.n_epochs * n_steps)))
        for index, departure in enumerate(method.transforms):
            update, memories[index] = departure(update, seen, memories[index])
        q = step(q, *update)
        loss = loss + mean_loss / n_steps
        if is_judged:
            pull = pull.including(seen.total_descent)

    energy = float(loss) * state.unit * course.rows.total_weight / course.temperature
    state = replace(state, q=q, memories=tuple(memories), n_epochs=state.n_epochs + 1, pull=pull)
    state = _relearnt(course, state, energy)
    if is_judged and not (course.n_epochs - state.n_epochs) % course.window:
        return replace(state, pull=Pull(), change=_distance(course, state))
    return state


def _target(
    course: Course,
    model: Perceptron,
    q: Stochastic,
    count: int,
    batch: Batch,
    draws: list[Draw],
    prior: Array,
    center: Array | None,
) -> tuple[Array, MinibatchStatistics, Natural]:
    """The minibatch's mean loss, and the rule's target, averaged over the draws."""
    curvature = course.method.curvature
    prior_descent = prior * (q.mean if center is None else q.mean - center)
    prior_descent *= -1.0
    losses, glimpses = [], []
    for weights, chain, score in draws:
        loss, descent, squares = model.slope(
            weights, batch, squares=curvature is squared_row_gradients
        )
        if chain is not None:
            descent, squares = chain * descent, None if squares is None else chain * squares
        total = descent + prior_descent
        losses.append(loss)
        glimpses.append(
            MinibatchStatistics(q, count, descent, total, prior_descent, prior, squares, score)
        )
    seen = glimpses[0]._replace(
        descent=_mean([each.descent for each in glimpses]),
        total_descent=_mean([each.total_descent for each in glimpses]),
    )
    precision = () if curvature is None else (_mean([curvature(each) for each in glimpses]),)
    return _mean(losses), seen, Natural((seen.total_descent, *precision))


def _mean(values: list[Array]) -> Array:
    return values[0] if len(values) == 1 else reduce(add, values) / len(values)


def _relearnt(course: Course, state: State, energy: float) -> State:
    """Score an epoch whose loss was `energy`, and learn the prior and the noise from it."""
    q, prior = state.q, state.prior
    n_rows = course.effective_rows(state.noise, state.unit)
    variance, entropy = q.dispersion(n_rows / state.spread) if course.method.n_draws else (0.0, 0.0)
    squares = as_float(q.mean) ** 2 + variance
    value = course.offset + course.noise.loss(state.noise, energy) + prior.loss(squares) - entropy
    if not math.isfinite(value):
        raise Diverged
    rate = min(course.steps_per_epoch / SMOOTHING_STEPS, 1.0)
    if state.energy is not None:
        share = max(rate, 1 / course.window)
        if min(state.energy, energy) > 0:
            energy = state.energy ** (1 - share) * energy**share
    if course.model.network.is_linear:
        prior = prior.relearnt(squares, namespace(squares).ones_like(squares), rate)
    state = replace(state, prior=prior, energy=energy, value=value)
    if course.trial is None:
        if not state.n_epochs % course.window:
            state = _with_learnt_loss(course, state, course.checked_rows)
        return replace(state, noise=course.noise.best(energy))
    if not course.trial.is_due(state.n_epochs, course.n_epochs, course.window):
        return state
    state = _with_learnt_loss(course, state, course.trial.held)
    # A density is judged at its best parameters, and any other loss at the same ones throughout.
    model = state.model if state.model.row_loss.traits.includes_normalizer else course.model
    held_loss = course.trial.loss(model, as_float(q.mean))
    noise = course.noise.best(held_loss * course.rows.total_weight / course.temperature)
    # Half of the way, on a log scale: a few rows measure both roughly.
    spread = math.sqrt(state.spread * course.trial.spread(model.row_loss.log_misfit(held_loss)))
    prior = course.trial.prior(prior, spread)
    return replace(state, noise=math.sqrt(state.noise * noise), spread=spread, prior=prior)


def _with_learnt_loss(course: Course, state: State, rows: Rows) -> State:
    """Half of the way to the loss's best parameters on these rows."""
    if (loss := state.model.row_loss).learnt is None:
        return state
    mean = as_float(state.q.mean)
    best = loss.updated(state.model.row_fits(mean, rows, course.temperature)[0])[0]
    model = replace(state.model, row_loss=loss.moved_towards(best, 0.5))
    return replace(state, model=model, unit=course.unit_of(model, mean))


def _is_unfinished(course: Course, state: State, mean: Array) -> bool:
    """The noise of draws can hide a pull: of a start not yet forgotten, or of a fit gone wrong."""
    shares = (np.arange(state.n_epochs) + 0.5) / course.n_epochs
    rates = course.method.rate * sum(map(SCHEDULES[course.method.schedule], shares))
    if math.exp(-rates * course.steps_per_epoch) > _REMEMBERED_START:
        return True
    fitted, zero = (_misfit(course, state, weights) for weights in (mean, 0 * mean))
    return course.past is None and fitted > math.log(_FAILED_LOSS) + zero


def _distance(course: Course, state: State) -> float:
    rows, mean = course.checked_rows, as_float(state.q.mean)
    if course.method.n_draws and _is_unfinished(course, state, mean):
        return math.inf
    if isinstance(state.q, Bernoulli):
        return state.pull.on_signs(as_float(state.q.logit))

    (squares,) = rows.sum(
        lambda batch: (state.model.slope(mean, batch, squares=True).squares,),
        course.model.light_hint(rows),
    )
    squares = rows.device.move(squares)
    information = squares * (course.effective_rows(state.noise) * state.noise / rows.total_weight)
    n_rows = course.effective_rows(state.noise, state.unit)
    precisions, _ = course.held_by(state.prior, state.noise)
    return state.pull.in_standard_errors(information, precisions, n_rows, course.window)
