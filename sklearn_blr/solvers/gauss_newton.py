"""For a linearised network: Levenberg and Marquardt's damping, in two phases.

A step of the rule is taken in two halves, the mean's and then the precision's, so that a rejected
trial costs no inverse. The first phase takes the gradient at the mean. The second takes the rule's
own, which also counts the loss that q's spread adds. Alone, the first overfits noisy data, and the
second prunes hidden units before they have found a use.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from sklearn_blr.backend import Array, namespace
from sklearn_blr.data import Source
from sklearn_blr.families import Gaussian, InvalidCandidate, MeanOnlyGaussian
from sklearn_blr.loop import Progress, run, step
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.priors.gaussian import GaussianPrior
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.options import SolverOptions

_MAX_TRIALS = 16
# In steps at rate 1: the span over which progress is judged, and the shortest first phase.
_WINDOW, _LEAST_STEPS = 5, 20
_STALLED_FALL = 0.04  # in the log of the loss, over that span


@dataclass(frozen=True)
class NetworkObjective:
    """The parts of a network's free energy that stay the same through a fit."""

    rows: Source
    total_weight: float  # including that of a stream's earlier rows
    noise: Precision
    temperature: float
    constant: float


@dataclass(frozen=True)
class State:
    """Everything that the next update depends on. `loss` and `site` are the rows' at `mean`."""

    model: NetworkModel
    mean: Array
    q: Gaussian  # supplies q's precision
    loss: float
    site: Natural
    prior: GaussianPrior
    noise: float
    damping: float
    in_second_phase: bool  # in the second phase
    losses: tuple[float, ...] = ()  # as `log_misfit` has them
    lengths: tuple[float, ...] = ()  # of the second phase's steps, in standard deviations
    n_rejected: int = 0


def solve(
    objective: NetworkObjective,
    state: State,
    options: SolverOptions,
    update_hyperparameters: Callable[[State], State],
) -> tuple[State, Progress, list[float]]:
    """Update until the second phase's steps are short. The first `shape` is only a placeholder."""
    window = _at_rate(options, _WINDOW)

    def measure(state: State) -> Progress:
        change = max(state.lengths[-window:], default=math.inf)
        settled = len(state.lengths) >= window and change <= options.tolerance
        return Progress(free_energy(objective, state), change, settled)

    state, progress, curve = run(
        _reshaped(objective, state, 1.0),
        lambda state: _update(objective, options, state, update_hyperparameters),
        measure,
        options.max_updates,
        options.report,
    )
    return _refreshed(objective, options, state), progress, curve


def _at_rate(options: SolverOptions, n_steps: int) -> int:
    """Return how many steps at this rate go as far as `n_steps` at rate 1."""
    return math.ceil(n_steps / min(options.rate, 1.0))


def free_energy(objective: NetworkObjective, state: State) -> float:
    """Of the linearised network. q's spread costs the rows and the prior 1/2 for each weight."""
    at_mean = objective.noise.loss(state.noise, state.loss / objective.temperature)
    at_mean += objective.constant + state.prior.expected_loss(state.mean**2)
    return at_mean + state.mean.shape[0] / 2 - state.q.entropy()


def _update(
    objective: NetworkObjective,
    options: SolverOptions,
    state: State,
    update_hyperparameters: Callable[[State], State],
) -> State | None:
    moved = _moved(objective, options, state)
    moved = replace(moved, losses=(*moved.losses, _misfit(objective, state, moved)))
    moved = replace(
        moved, in_second_phase=moved.in_second_phase or _has_stalled(objective, options, moved)
    )
    # The random first weights say nothing about the prior. Strengths that would leave the
    # precision singular to within rounding are not taken either.
    is_young = not moved.in_second_phase and len(moved.losses) <= _at_rate(options, _WINDOW)
    for trial in (moved,) if is_young else (update_hyperparameters(moved), moved):
        with suppress(InvalidCandidate):
            return _reshaped(objective, trial, min(options.rate, 1.0))
    return None


def _misfit(objective: NetworkObjective, state: State, moved: State) -> float:
    """A predicted noise can lower the loss at the mean for ever, so there q's spread counts too."""
    loss = moved.model.likelihood
    predicts_noise = loss.traits.includes_normalizer and loss.n_outputs > 1
    total = objective.temperature * free_energy(objective, state) if predicts_noise else moved.loss
    return loss.log_misfit(total / objective.total_weight)


def _has_stalled(objective: NetworkObjective, options: SolverOptions, state: State) -> bool:
    """With fewer rows than weights the first phase overfits sooner, so it may end sooner."""
    losses, is_wide = state.losses, objective.total_weight <= state.mean.shape[0]
    if 2 * len(losses) >= options.max_updates:
        return True
    if len(losses) < _at_rate(options, _LEAST_STEPS // 2 if is_wide else _LEAST_STEPS):
        return False
    return losses[-1 - _at_rate(options, _WINDOW)] <= losses[-1] + _STALLED_FALL


def _target(objective: NetworkObjective, state: State) -> Natural:
    prior = state.prior.site(replace(state.q, mean=state.mean), state.prior.precisions)
    return prior + (state.noise / objective.temperature) * state.site


def _reshaped(objective: NetworkObjective, state: State, rate: float) -> State:
    """The precision's half of a step."""

    def read(value: Natural) -> Gaussian:
        return Gaussian(state.mean, value.parts[1].factorize())

    return replace(state, q=step(state.q, _target(objective, state), rate, read))


def _refreshed(objective: NetworkObjective, options: SolverOptions, state: State) -> State:
    """Below rate 1 the precision lags, and an older tangent's would overstate the spread."""
    return state if options.rate >= 1 else _reshaped(objective, state, 1.0)


def _merit(objective: NetworkObjective, state: State) -> float:
    """What a step of the mean must lower."""
    value = state.noise * state.loss / objective.temperature + state.prior.expected_loss(
        state.mean**2
    )
    if not state.in_second_phase:
        return value
    try:
        return value + _target(objective, state).parts[1].log_det() / 2
    except InvalidCandidate:
        return math.inf


def _descent(objective: NetworkObjective, options: SolverOptions, state: State) -> Array:
    """Minus the gradient of `_merit`."""
    strength = state.noise / objective.temperature
    descent = strength * state.site.parts[0] - state.prior.precisions * state.mean
    if not state.in_second_phase:
        return descent
    covariance = _refreshed(objective, options, state).q.covariance.dense()
    return descent - strength * state.model.variance_loss_gradient(
        state.mean, covariance, objective.rows
    )


def _damped_step(q: MeanOnlyGaussian, descent: Array, rate: float, damping: float) -> Array:
    """The departure: the mean moves as if the precision were larger in every direction."""
    damped = q.precision + q.covariance.structure.embed(
        namespace(descent).full_like(descent, damping)
    )

    def read(value: Natural) -> MeanOnlyGaussian:
        return q.with_shift(Natural((damped.solve(value.parts[0][:, None])[:, 0],)))

    return step(q, Natural((descent,)), rate, read).mean


def _moved(objective: NetworkObjective, options: SolverOptions, state: State) -> State:
    """The mean's half of a step, damped until it helps. If none does, the mean has arrived."""
    model, rows, xp = state.model, objective.rows, namespace(state.mean)
    q, descent = (
        MeanOnlyGaussian(state.mean, state.q.covariance),
        _descent(objective, options, state),
    )
    before, damping = _merit(objective, state), state.damping
    moved, length, n_rejected = state, 0.0, 0
    while n_rejected < _MAX_TRIALS:
        mean = _damped_step(q, descent, options.rate, damping)
        if state.in_second_phase:
            loss, site = model.linearized(mean, rows)
        else:  # This merit needs no curvature, which is most of the work.
            loss, site = model.loss(mean, rows), state.site
        trial = replace(state, mean=mean, loss=loss, site=site)
        if (fall := before - _merit(objective, trial)) > 0:
            site = site if state.in_second_phase else model.linearized(mean, rows)[1]
            standard = q.covariance.whiten_shift(mean - state.mean)
            promised = float((mean - state.mean) @ descent - standard @ standard / 2)
            gain = min(fall / promised, 1.0) if promised > 0 else 1.0
            # Nielsen's rule: less damping where the quadratic model was right, more where not.
            moved = replace(trial, site=site, damping=damping * max(1 / 3, 1 - (2 * gain - 1) ** 3))
            length = float(xp.sqrt(xp.mean(standard**2))) / options.rate
            break
        damping = max(4 * damping, 0.01 * float(xp.mean(state.prior.precisions)))
        n_rejected += 1
    lengths = (*state.lengths, length) if state.in_second_phase else ()
    return replace(moved, lengths=lengths, n_rejected=state.n_rejected + n_rejected)
