"""Fit a network with a full covariance, by Gauss-Newton steps with Levenberg-Marquardt damping.

Each update moves the mean first and the precision second, so that a rejected trial of the mean
costs no matrix inverse. The precision follows the rule for the network linearised at the mean. The
mean follows the rule for a fixed covariance, with damping added to the precision.

The fit has two phases. The first uses the gradient of the loss at the mean. The second uses the
gradient of the expected loss, which includes the loss that q's variance adds. The first phase alone
overfits noisy data. The second alone prunes hidden units before they have become useful.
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

# The trials of one step of the mean. Together they raise the damping about a billionfold.
_MAX_TRIALS = 16
_DAMPING_GROWTH = 4  # The factor after a rejected trial, which recovers quickly from a long step.
_LEAST_DAMPING_FACTOR = 1 / 3  # The factor after a perfectly predicted step, in Nielsen's rule.
# After a rejected trial the damping is at least this share of the mean prior precision, so that it
# can grow from zero.
_RESTART_DAMPING = 0.01
# Progress is judged over this many steps at rate 1, because a single step can be short by chance.
_WINDOW = 5
# The shortest first phase, in steps at rate 1. A network's loss often pauses early and falls again.
_MIN_FIRST_PHASE_STEPS = 20
# The first phase has stalled once a window lowers `log_misfit` by less than this, or about 4%.
_STALLED_FALL = 0.04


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
    """Everything that the next update depends on.

    `loss` and `site` are the data's loss and site for the network linearised at `mean`.
    """

    model: NetworkModel
    mean: Array
    q: Gaussian  # holds the precision. Its own mean lags `mean` in the middle of an update.
    loss: float
    site: Natural
    prior: GaussianPrior
    noise: float  # the noise's precision
    damping: float  # added to the precision's diagonal for the mean's step
    in_second_phase: bool
    losses: tuple[float, ...] = ()  # the `log_misfit` after each step
    lengths: tuple[float, ...] = ()  # of the second phase's steps, in standard deviations
    n_rejected: int = 0


def solve(
    objective: NetworkObjective,
    state: State,
    options: SolverOptions,
    update_hyperparameters: Callable[[State], State],
) -> tuple[State, Progress, list[float]]:
    """Update the state until the steps of the second phase are shorter than the tolerance.

    The given ``state.q`` supplies only the covariance's structure. Return what `loop.run` returns.
    """
    window = _at_rate(options, _WINDOW)

    def measure(state: State) -> Progress:
        change = max(state.lengths[-window:], default=math.inf)
        converged = len(state.lengths) >= window and change <= options.tolerance
        return Progress(free_energy(objective, state), change, converged)

    state, progress, curve = run(
        _with_precision_step(objective, state, 1.0),
        lambda state: _update(objective, options, state, update_hyperparameters),
        measure,
        options.max_updates,
        options.report,
    )
    return _with_current_precision(objective, options, state), progress, curve


def _at_rate(options: SolverOptions, n_steps: int) -> int:
    """Return how many steps at this rate go as far as `n_steps` at rate 1."""
    return math.ceil(n_steps / min(options.rate, 1.0))


def free_energy(objective: NetworkObjective, state: State) -> float:
    """Return the free energy of the linearised network.

    When the precision equals its target, q's variance adds 1/2 for each weight to the expected loss
    of the data and the prior together.
    """
    at_mean = objective.noise.loss(state.noise, state.loss / objective.temperature)
    at_mean += objective.constant + state.prior.expected_loss(state.mean**2)
    return at_mean + state.mean.shape[0] / 2 - state.q.entropy()


def _update(
    objective: NetworkObjective,
    options: SolverOptions,
    state: State,
    update_hyperparameters: Callable[[State], State],
) -> State | None:
    """Update the mean, the hyperparameters and the precision. Return None if q becomes invalid."""
    moved = _with_mean_step(objective, options, state)
    moved = replace(moved, losses=(*moved.losses, _misfit(objective, state, moved)))
    moved = replace(
        moved, in_second_phase=moved.in_second_phase or _has_stalled(objective, options, moved)
    )
    # Hyperparameters stay fixed for the first steps, because random weights say nothing about them.
    # They also stay fixed if their update would make the precision singular to within rounding.
    is_early = not moved.in_second_phase and len(moved.losses) <= _at_rate(options, _WINDOW)
    for trial in (moved,) if is_early else (update_hyperparameters(moved), moved):
        with suppress(InvalidCandidate):
            return _with_precision_step(objective, trial, min(options.rate, 1.0))
    return None


def _misfit(objective: NetworkObjective, state: State, moved: State) -> float:
    """Return the `log_misfit` that shows whether the first phase is still making progress.

    A network that predicts its own noise can lower the loss at the mean without limit. Its progress
    is therefore measured by the free energy before the step.
    """
    likelihood = moved.model.likelihood
    predicts_noise = likelihood.traits.includes_normalizer and likelihood.n_outputs > 1
    total = objective.temperature * free_energy(objective, state) if predicts_noise else moved.loss
    return likelihood.log_misfit(total / objective.total_weight)


def _has_stalled(objective: NetworkObjective, options: SolverOptions, state: State) -> bool:
    """Return whether to end the first phase, which may take at most half of the updates."""
    losses = state.losses
    if 2 * len(losses) >= options.max_updates:
        return True
    # With fewer rows than weights the first phase overfits sooner, so it may end sooner.
    is_wide = objective.total_weight <= state.mean.shape[0]
    min_steps = _MIN_FIRST_PHASE_STEPS // 2 if is_wide else _MIN_FIRST_PHASE_STEPS
    if len(losses) < _at_rate(options, min_steps):
        return False
    return losses[-1 - _at_rate(options, _WINDOW)] <= losses[-1] + _STALLED_FALL


def _target(objective: NetworkObjective, state: State) -> Natural:
    """Return the rule's target at the current mean: the prior's site plus the data's."""
    prior = state.prior.site(replace(state.q, mean=state.mean), state.prior.precisions)
    return prior + (state.noise / objective.temperature) * state.site


def _with_precision_step(objective: NetworkObjective, state: State, rate: float) -> State:
    """Return the state after a step of the rule on the precision, with the mean unchanged."""

    def read(value: Natural) -> Gaussian:
        return Gaussian(state.mean, value.parts[1].factorize())

    return replace(state, q=step(state.q, _target(objective, state), rate, read))


def _with_current_precision(
    objective: NetworkObjective, options: SolverOptions, state: State
) -> State:
    """Return the state with the precision of the linearisation at the current mean.

    Below rate 1 the precision is an average over earlier linearisations, which would overstate the
    variance of the outputs.
    """
    return state if options.rate >= 1 else _with_precision_step(objective, state, 1.0)


def _merit(objective: NetworkObjective, state: State) -> float:
    """Return the function that a step of the mean must lower.

    In the first phase it is the penalised loss at the mean. The second phase adds half the log
    determinant of the target precision, which makes it the free energy up to a constant.
    """
    value = state.noise * state.loss / objective.temperature
    value += state.prior.expected_loss(state.mean**2)
    if not state.in_second_phase:
        return value
    try:
        return value + _target(objective, state).parts[1].log_det() / 2
    except InvalidCandidate:
        return math.inf


def _negative_gradient(objective: NetworkObjective, options: SolverOptions, state: State) -> Array:
    """Return minus the gradient of `_merit` with respect to the mean."""
    data_scale = state.noise / objective.temperature
    negative_gradient = data_scale * state.site.parts[0] - state.prior.precisions * state.mean
    if not state.in_second_phase:
        return negative_gradient
    covariance = _with_current_precision(objective, options, state).q.covariance.dense()
    return negative_gradient - data_scale * state.model.variance_loss_gradient(
        state.mean, covariance, objective.rows
    )


def _damped_step(
    q: MeanOnlyGaussian, negative_gradient: Array, rate: float, damping: float
) -> Array:
    """Return the mean after a step of the rule, for the precision plus `damping` times I."""
    damped = q.precision + q.covariance.structure.embed(
        namespace(negative_gradient).full_like(negative_gradient, damping)
    )

    def read(value: Natural) -> MeanOnlyGaussian:
        return q.with_shift(Natural((damped.solve(value.parts[0][:, None])[:, 0],)))

    return step(q, Natural((negative_gradient,)), rate, read).mean


def _with_mean_step(objective: NetworkObjective, options: SolverOptions, state: State) -> State:
    """Return the state after a step of the mean, damped until it lowers `_merit`.

    If no trial lowers it, the mean stays where it is and the step counts as having length zero.
    """
    model, rows, xp = state.model, objective.rows, namespace(state.mean)
    q = MeanOnlyGaussian(state.mean, state.q.covariance)
    negative_gradient = _negative_gradient(objective, options, state)
    before = _merit(objective, state)
    damping = state.damping
    moved = state
    length = 0.0
    n_rejected = 0
    while n_rejected < _MAX_TRIALS:
        mean = _damped_step(q, negative_gradient, options.rate, damping)
        if state.in_second_phase:
            loss, site = model.linearized(mean, rows)
        else:  # The first phase's merit needs no curvature, which is most of the work.
            loss, site = model.loss(mean, rows), state.site
        trial = replace(state, mean=mean, loss=loss, site=site)
        if (fall := before - _merit(objective, trial)) > 0:
            site = site if state.in_second_phase else model.linearized(mean, rows)[1]
            whitened = q.covariance.whiten_shift(mean - state.mean)
            predicted_fall = float(
                (mean - state.mean) @ negative_gradient - whitened @ whitened / 2
            )
            gain_ratio = min(fall / predicted_fall, 1.0) if predicted_fall > 0 else 1.0
            # Nielsen's rule: less damping where the quadratic model was right, more where not.
            factor = max(_LEAST_DAMPING_FACTOR, 1 - (2 * gain_ratio - 1) ** 3)
            moved = replace(trial, site=site, damping=damping * factor)
            length = float(xp.sqrt(xp.mean(whitened**2))) / options.rate
            break
        least_damping = _RESTART_DAMPING * float(xp.mean(state.prior.precisions))
        damping = max(_DAMPING_GROWTH * damping, least_damping)
        n_rejected += 1
    lengths = (*state.lengths, length) if state.in_second_phase else ()
    return replace(moved, lengths=lengths, n_rejected=state.n_rejected + n_rejected)
