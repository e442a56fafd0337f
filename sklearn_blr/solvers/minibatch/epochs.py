"""For minibatches: step at a rate that follows a schedule, and judge convergence at the end."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Any, TypeAlias

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.backend.random import generator_for
from sklearn_blr.data import Batch
from sklearn_blr.families.stochastic import Bernoulli, Draw, Stochastic
from sklearn_blr.loop import Progress, Report, run, step
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.priors.gaussian import GaussianPrior
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.minibatch.convergence import Pull
from sklearn_blr.solvers.minibatch.options import SMOOTHING_STEPS, MinibatchOptions
from sklearn_blr.solvers.minibatch.transforms import (
    MinibatchStatistics,
    StepArguments,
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
    model: NetworkModel
    unit: float
    prior: GaussianPrior
    noise: float
    memories: tuple[Any, ...]
    spread: float
    n_epochs: int = 0
    energy: float | None = None  # a moving average of the epochs' loss, over the temperature
    value: float = math.inf
    pull: Pull = field(default_factory=Pull)  # as far as this window has got
    change: float = math.inf


# Takes the state after an epoch, the weights' expected squares, and the rate to learn at.
HyperparameterUpdate: TypeAlias = Callable[[State, Array, float], State]


def solve(
    options: MinibatchOptions,
    q: Stochastic,
    prior: GaussianPrior,
    noise: float,
    rng: np.random.Generator,
    update_hyperparameters: HyperparameterUpdate,
    report: Report,
) -> tuple[State, Progress, list[float]]:
    """Raises `Diverged` if the weights overflow, or end far worse than they began."""
    unit, memories = (
        options.unit_of(options.model, q.mean),
        (None,) * len(options.method.transforms),
    )
    state, progress, curve = run(
        State(q, options.model, unit, prior, noise, memories, options.method.spread),
        lambda state: _epoch(options, state, rng, update_hyperparameters),
        lambda state: Progress(state.value, state.change, state.change <= options.tolerance),
        options.n_epochs,
        report,
    )
    before, after = (_misfit(options, state, as_float(each.mean)) for each in (q, state.q))
    if not after <= math.log(_DIVERGED_LOSS) + max(before, math.log(0.5)):
        raise Diverged
    return state, progress, curve


def _misfit(options: MinibatchOptions, state: State, weights: Array) -> float:
    rows = options.checked_rows
    return state.model.likelihood.log_misfit(state.model.loss(weights, rows) / rows.total_weight)


def _epoch(
    options: MinibatchOptions,
    state: State,
    rng: np.random.Generator,
    update_hyperparameters: HyperparameterUpdate,
) -> State:
    method, q, memories = options.method, state.q, list(state.memories)
    xp, n_steps = namespace(q.mean), options.steps_per_epoch
    n_rows = options.effective_rows(state.noise, state.unit)
    precisions, center = options.combined_prior(state.prior, state.noise)
    prior = tuple(
        None if part is None else xp.astype(part, q.mean.dtype)
        for part in (precisions / n_rows, center)
    )
    rows, is_judged = options.rows_for(state.n_epochs), options.is_judged(state.n_epochs)
    loss, pull, schedule = 0.0, state.pull, SCHEDULES[method.schedule]
    minibatches, noise = rows.batches(options.batch_size, rng), generator_for(rng, q.mean)
    total_weight = rows.total_weight  # The first use reads it from the device.
    for done, minibatch in enumerate(minibatches, start=state.n_epochs * n_steps):
        batch = minibatch.batch(slice(None))
        share = rows.n_rows / (minibatch.n_rows * total_weight * state.unit)
        batch = batch._replace(weight=share * batch.weight)
        draws = [q.draw(noise, n_rows / state.spread) for _ in range(method.n_draws)]
        draws = draws or [Draw(q.mean)]
        mean_loss, seen, target = _target(options, state.model, q, done + 1, batch, draws, *prior)
        update = StepArguments(target, method.rate * schedule(done / (options.n_epochs * n_steps)))
        for index, departure in enumerate(method.transforms):
            update, memories[index] = departure(update, seen, memories[index])
        q = step(q, *update)
        loss = loss + mean_loss / n_steps
        if is_judged:
            pull = pull.including(seen.total_descent)

    energy = float(loss) * state.unit * options.rows.total_weight / options.temperature
    state = replace(state, q=q, memories=tuple(memories), n_epochs=state.n_epochs + 1, pull=pull)
    state = _end_epoch(options, state, energy, update_hyperparameters)
    if is_judged and not (options.n_epochs - state.n_epochs) % options.window:
        return replace(state, pull=Pull(), change=_distance(options, state))
    return state


def _target(
    options: MinibatchOptions,
    model: NetworkModel,
    q: Stochastic,
    count: int,
    batch: Batch,
    draws: list[Draw],
    prior: Array,
    center: Array | None,
) -> tuple[Array, MinibatchStatistics, Natural]:
    """The minibatch's mean loss, and the rule's target, averaged over the draws."""
    curvature = options.method.curvature
    prior_descent = prior * (q.mean if center is None else q.mean - center)
    prior_descent *= -1.0
    losses, glimpses = [], []
    for weights, chain, score in draws:
        loss, descent, squares = model.backpropagate(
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


def _end_epoch(
    options: MinibatchOptions,
    state: State,
    energy: float,
    update_hyperparameters: HyperparameterUpdate,
) -> State:
    """Score an epoch whose loss was `energy`, and let the hyperparameters learn from it."""
    q, prior = state.q, state.prior
    n_rows = options.effective_rows(state.noise, state.unit)
    variance, entropy = (
        q.dispersion(n_rows / state.spread) if options.method.n_draws else (0.0, 0.0)
    )
    squares = as_float(q.mean) ** 2 + variance
    value = (
        options.constant
        + options.noise.loss(state.noise, energy)
        + prior.expected_loss(squares)
        - entropy
    )
    if not math.isfinite(value):
        raise Diverged
    rate = min(options.steps_per_epoch / SMOOTHING_STEPS, 1.0)
    if state.energy is not None:
        share = max(rate, 1 / options.window)
        if min(state.energy, energy) > 0:
            energy = state.energy ** (1 - share) * energy**share
    state = replace(state, energy=energy, value=value)
    return update_hyperparameters(state, squares, rate)


def _is_unfinished(options: MinibatchOptions, state: State, mean: Array) -> bool:
    """The noise of draws can hide a pull: of a start not yet forgotten, or of a fit gone wrong."""
    shares = (np.arange(state.n_epochs) + 0.5) / options.n_epochs
    rates = options.method.rate * sum(map(SCHEDULES[options.method.schedule], shares))
    if math.exp(-rates * options.steps_per_epoch) > _REMEMBERED_START:
        return True
    fitted, zero = (_misfit(options, state, weights) for weights in (mean, 0 * mean))
    return options.past is None and fitted > math.log(_FAILED_LOSS) + zero


def _distance(options: MinibatchOptions, state: State) -> float:
    rows, mean = options.checked_rows, as_float(state.q.mean)
    if options.method.n_draws and _is_unfinished(options, state, mean):
        return math.inf
    if isinstance(state.q, Bernoulli):
        return state.pull.on_signs(as_float(state.q.logit))

    (squares,) = rows.sum(
        lambda batch: (state.model.backpropagate(mean, batch, squares=True).squares,),
        options.model.backprop_hint(rows),
    )
    squares = rows.device.move(squares)
    information = squares * (options.effective_rows(state.noise) * state.noise / rows.total_weight)
    n_rows = options.effective_rows(state.noise, state.unit)
    precisions, _ = options.combined_prior(state.prior, state.noise)
    return state.pull.in_standard_errors(information, precisions, n_rows, options.window)
