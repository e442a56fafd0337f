"""The loop of the minibatch solvers: one step for each minibatch, at a scheduled rate."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.backend.random import generator_for
from sklearn_blr.data import Batch
from sklearn_blr.families.stochastic import Bernoulli, Draw, Stochastic
from sklearn_blr.loop import Progress, Report, run, step
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.priors.gaussian import GaussianPrior
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.minibatch.convergence import MeanGradient
from sklearn_blr.solvers.minibatch.options import SMOOTHING_STEPS, MinibatchOptions
from sklearn_blr.solvers.minibatch.transforms import (
    MinibatchStatistics,
    StepArguments,
    squared_row_gradients,
)

# Each schedule maps the share of the steps that are done to a factor on the learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: 0.5 * (1 + math.cos(math.pi * done)),
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}

# A fit is unfinished while the initial weights may make up over this share of the current ones.
_MAX_START_SHARE = 0.1
# A fit has failed if its misfit is this many times that of zero weights. The margin above 1 lets a
# fit to pure noise pass.
_FAILED_LOSS = 1.1
# A fit has diverged if its misfit is this many times the initial one, far more than noise explains.
_DIVERGED_LOSS = 10.0
# The initial misfit counts as at least this, the mean squared loss of zero weights on a scaled y.
# Otherwise a warm start with a tiny loss would make harmless noise look like divergence.
_LEAST_INITIAL_LOSS = 0.5


class Diverged(ArithmeticError):
    """The weights overflowed or the loss grew, because the learning rate is too high."""


@dataclass(frozen=True)
class State:
    """Everything that the next epoch depends on."""

    q: Stochastic
    model: NetworkModel
    unit: float  # divides the loss; see `MinibatchOptions.unit_of`
    prior: GaussianPrior
    noise: float  # the noise's precision
    memories: tuple[Any, ...]  # one for each update transform
    variance_scale: float  # the factor on q's variance, which is the solvers' `spread`
    n_epochs: int = 0
    energy: float | None = None  # a moving average of the epochs' loss, divided by the temperature
    value: float = math.inf  # the free energy, as estimated from the last epoch
    mean_gradient: MeanGradient = field(default_factory=MeanGradient)  # in the current window
    change: float = math.inf  # the result of the last convergence test


class _Prior(NamedTuple):
    """The prior as the steps of one epoch use it, in the dtype of the weights."""

    precisions: Array  # divided by the effective number of rows
    negated: Array  # minus those precisions
    mean: Array | None  # None stands for zero.


# Updates the hyperparameters in the state after an epoch. It is also given the expected square of
# each weight, and the rate of the update.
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
    """Run the epochs, and return what `loop.run` returns. `noise` is the noise's precision.

    Raise `Diverged` if the weights overflow, or if the loss ends far higher than it began.
    """
    unit = options.unit_of(options.model, q.mean)
    memories = (None,) * len(options.method.transforms)
    state, progress, curve = run(
        State(q, options.model, unit, prior, noise, memories, options.method.variance_scale),
        lambda state: _epoch(options, state, rng, update_hyperparameters),
        lambda state: Progress(state.value, state.change, state.change <= options.tolerance),
        options.n_epochs,
        report,
    )
    before, after = (_misfit(options, state, as_float(each.mean)) for each in (q, state.q))
    if not after <= math.log(_DIVERGED_LOSS) + max(before, math.log(_LEAST_INITIAL_LOSS)):
        raise Diverged
    return state, progress, curve


def _misfit(options: MinibatchOptions, state: State, weights: Array) -> float:
    """Return the `log_misfit` of these weights on a subsample of the rows."""
    rows = options.checked_rows
    return state.model.likelihood.log_misfit(state.model.loss(weights, rows) / rows.total_weight)


def _epoch(
    options: MinibatchOptions,
    state: State,
    rng: np.random.Generator,
    update_hyperparameters: HyperparameterUpdate,
) -> State:
    """Return the state after one pass over the shuffled rows, with a step for each minibatch."""
    method, q = options.method, state.q
    xp = namespace(q.mean)
    memories = list(state.memories)
    n_steps = options.steps_per_epoch
    n_rows = options.effective_rows(state.noise, state.unit)
    precisions, center = options.combined_prior(state.prior, state.noise)
    precisions = xp.astype(precisions / n_rows, q.mean.dtype)
    prior = _Prior(
        precisions, -precisions, None if center is None else xp.astype(center, q.mean.dtype)
    )
    rows = options.rows_for(state.n_epochs)
    is_tested = options.is_tested(state.n_epochs)
    schedule = SCHEDULES[method.schedule]
    loss = 0.0
    mean_gradient = state.mean_gradient
    minibatches = rows.batches(options.batch_size, rng)
    draw_rng = generator_for(rng, q.mean)
    total_weight = rows.total_weight  # Its first use waits for the device, so it precedes the loop.
    for done, minibatch in enumerate(minibatches, start=state.n_epochs * n_steps):
        batch = minibatch.batch(slice(None))
        # With these weights, a sum over the minibatch estimates the mean over all rows.
        factor = rows.n_rows / (minibatch.n_rows * total_weight * state.unit)
        batch = batch._replace(weight=factor * batch.weight)
        draws = [q.draw(draw_rng, n_rows / state.variance_scale) for _ in range(method.n_draws)]
        draws = draws or [Draw(q.mean)]
        mean_loss, statistics, target = _target(
            options, state.model, q, done + 1, batch, draws, prior
        )
        update = StepArguments(target, method.rate * schedule(done / (options.n_epochs * n_steps)))
        for index, transform in enumerate(method.transforms):
            update, memories[index] = transform(update, statistics, memories[index])
        q = step(q, *update)
        loss = loss + mean_loss / n_steps
        if is_tested:
            mean_gradient = mean_gradient.including(statistics.total_negative_gradient)

    energy = float(loss) * state.unit * options.rows.total_weight / options.temperature
    state = replace(
        state,
        q=q,
        memories=tuple(memories),
        n_epochs=state.n_epochs + 1,
        mean_gradient=mean_gradient,
    )
    state = _end_epoch(options, state, energy, update_hyperparameters)
    if is_tested and not (options.n_epochs - state.n_epochs) % options.window:
        return replace(
            state, mean_gradient=MeanGradient(), change=_remaining_change(options, state)
        )
    return state


def _target(
    options: MinibatchOptions,
    model: NetworkModel,
    q: Stochastic,
    count: int,
    batch: Batch,
    draws: list[Draw],
    prior: _Prior,
) -> tuple[Array, MinibatchStatistics, Natural]:
    """Return a minibatch's mean loss, its statistics and the rule's target, averaged over `draws`.

    `count` numbers this step from 1.
    """
    curvature = options.method.curvature
    distance = q.mean if prior.mean is None else q.mean - prior.mean
    prior_negative_gradient = prior.negated * distance
    losses, per_draw = [], []
    for weights, chain, score in draws:
        loss, negative_gradient, squares = model.backpropagate(
            weights,
            batch,
            squares=curvature is squared_row_gradients,
            max_score=options.method.max_score,
        )
        if chain is not None:
            negative_gradient = chain * negative_gradient
            squares = None if squares is None else chain * squares
        total = negative_gradient + prior_negative_gradient
        losses.append(loss)
        per_draw.append(
            MinibatchStatistics(
                q,
                count,
                negative_gradient,
                total,
                prior_negative_gradient,
                prior.precisions,
                squares,
                score,
            )
        )
    statistics = per_draw[0]
    if len(per_draw) > 1:
        statistics = statistics._replace(
            negative_gradient=_mean([each.negative_gradient for each in per_draw]),
            total_negative_gradient=_mean([each.total_negative_gradient for each in per_draw]),
        )
    precision = () if curvature is None else (_mean([curvature(each) for each in per_draw]),)
    return _mean(losses), statistics, Natural((statistics.total_negative_gradient, *precision))


def _mean(values: list[Array]) -> Array:
    return values[0] if len(values) == 1 else reduce(add, values) / len(values)


def _end_epoch(
    options: MinibatchOptions,
    state: State,
    energy: float,
    update_hyperparameters: HyperparameterUpdate,
) -> State:
    """Estimate the free energy after an epoch, and update the hyperparameters.

    `energy` is the epoch's loss, summed over the rows and divided by the temperature.
    """
    q, prior = state.q, state.prior
    n_rows = options.effective_rows(state.noise, state.unit)
    variance, entropy = (
        q.dispersion(n_rows / state.variance_scale) if options.method.n_draws else (0.0, 0.0)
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
    if state.energy is not None:  # Average on a log scale, as the loss can fall by many decades.
        share = max(rate, 1 / options.window)
        if min(state.energy, energy) > 0:
            energy = state.energy ** (1 - share) * energy**share
    state = replace(state, energy=energy, value=value)
    return update_hyperparameters(state, squares, rate)


def _is_unfinished(options: MinibatchOptions, state: State, mean: Array) -> bool:
    """Return whether the fit is unfinished in a way that sampling noise could hide.

    That is so if the summed learning rate is too small to leave the initial weights, or if the
    misfit is 10% above that of zero weights. The test of the gradient can miss both.
    """
    midpoints = (np.arange(state.n_epochs) + 0.5) / options.n_epochs
    summed_rates = options.method.rate * sum(map(SCHEDULES[options.method.schedule], midpoints))
    if math.exp(-summed_rates * options.steps_per_epoch) > _MAX_START_SHARE:
        return True
    fitted, zero = (_misfit(options, state, weights) for weights in (mean, 0 * mean))
    return options.past is None and fitted > math.log(_FAILED_LOSS) + zero


def _remaining_change(options: MinibatchOptions, state: State) -> float:
    """Return the statistic of the convergence test, which is compared with the tolerance."""
    rows = options.checked_rows
    mean = as_float(state.q.mean)
    if options.method.n_draws and _is_unfinished(options, state, mean):
        return math.inf
    if isinstance(state.q, Bernoulli):
        return state.mean_gradient.change_of_signs(as_float(state.q.logit))

    (squares,) = rows.sum(
        lambda batch: (state.model.backpropagate(mean, batch, squares=True).squares,),
        options.model.backprop_hint(rows),
    )
    squares = rows.device.move(squares)
    information = squares * (options.effective_rows(state.noise) * state.noise / rows.total_weight)
    n_rows = options.effective_rows(state.noise, state.unit)
    precisions, _ = options.combined_prior(state.prior, state.noise)
    return state.mean_gradient.in_standard_errors(information, precisions, n_rows, options.window)
