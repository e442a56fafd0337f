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
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.loop import Progress, Report, run, step
from sklearn_blr.models.network.model import Perceptron
from sklearn_blr.priors.gaussian import GroupedPrior
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.rule import Natural

_MAX_TRIALS = 16
# In steps at rate 1: the span over which progress is judged, and the shortest first phase.
_WINDOW, _LEAST_STEPS = 5, 20
_STALLED_FALL = 0.04  # in the log of the loss, over that span


@dataclass(frozen=True)
class Terrain:
    """What stays the same through a fit."""

    rows: Source
    total_weight: float  # with that of rows that are gone
    relearn: Callable[[ObservationModel, RowFits], tuple[ObservationModel, float]]
    noise: Precision
    temperature: float
    offset: float
    rate: float
    max_updates: int
    tolerance: float

    def steps(self, at_rate_one: int) -> int:
        return math.ceil(at_rate_one / min(self.rate, 1.0))


@dataclass(frozen=True)
class State:
    """Everything that the next update depends on. `loss` and `site` are the rows' at `mean`."""

    model: Perceptron
    mean: Array
    shape: Gaussian  # supplies q's precision
    loss: float
    site: Natural
    prior: GroupedPrior
    noise: float
    damping: float
    counts_spread: bool  # in the second phase
    losses: tuple[float, ...] = ()  # as `log_misfit` has them
    lengths: tuple[float, ...] = ()  # of the second phase's steps, in standard deviations
    n_rejected: int = 0


def settle(terrain: Terrain, state: State, report: Report) -> tuple[State, Progress, list[float]]:
    """Update until the second phase's steps are short. The first `shape` is only a placeholder."""
    window = terrain.steps(_WINDOW)

    def measure(state: State) -> Progress:
        change = max(state.lengths[-window:], default=math.inf)
        settled = len(state.lengths) >= window and change <= terrain.tolerance
        return Progress(free_energy(terrain, state), change, settled)

    state, progress, curve = run(
        _reshaped(terrain, state, 1.0),
        lambda state: _update(terrain, state),
        measure,
        terrain.max_updates,
        report,
    )
    return _refreshed(terrain, state), progress, curve


def free_energy(terrain: Terrain, state: State) -> float:
    """Of the linearised network. q's spread costs the rows and the prior 1/2 for each weight."""
    at_mean = terrain.noise.loss(state.noise, state.loss / terrain.temperature)
    at_mean += terrain.offset + state.prior.loss(state.mean**2)
    return at_mean + state.mean.shape[0] / 2 - state.shape.entropy()


def _update(terrain: Terrain, state: State) -> State | None:
    moved = _moved(terrain, state)
    moved = replace(moved, losses=(*moved.losses, _misfit(terrain, state, moved)))
    moved = replace(moved, counts_spread=moved.counts_spread or _has_stalled(terrain, moved))
    # The random first weights say nothing about the prior. Strengths that would leave the
    # precision singular to within rounding are not taken either.
    is_young = not moved.counts_spread and len(moved.losses) <= terrain.steps(_WINDOW)
    for trial in (moved,) if is_young else (_relearnt(terrain, moved), moved):
        with suppress(InvalidCandidate):
            return _reshaped(terrain, trial, min(terrain.rate, 1.0))
    return None


def _misfit(terrain: Terrain, state: State, moved: State) -> float:
    """A predicted noise can lower the loss at the mean for ever, so there q's spread counts too."""
    loss = moved.model.row_loss
    predicts_noise = loss.traits.includes_normalizer and loss.n_outputs > 1
    total = terrain.temperature * free_energy(terrain, state) if predicts_noise else moved.loss
    return loss.log_misfit(total / terrain.total_weight)


def _has_stalled(terrain: Terrain, state: State) -> bool:
    """With fewer rows than weights the first phase overfits sooner, so it may end sooner."""
    losses, is_wide = state.losses, terrain.total_weight <= state.mean.shape[0]
    if 2 * len(losses) >= terrain.max_updates:
        return True
    if len(losses) < terrain.steps(_LEAST_STEPS // 2 if is_wide else _LEAST_STEPS):
        return False
    return losses[-1 - terrain.steps(_WINDOW)] <= losses[-1] + _STALLED_FALL


def _target(terrain: Terrain, state: State) -> Natural:
    precisions = state.prior.precisions
    prior = state.shape.diagonal_site(precisions * state.mean, precisions)
    return prior + (state.noise / terrain.temperature) * state.site


def _reshaped(terrain: Terrain, state: State, rate: float) -> State:
    """The precision's half of a step."""

    def read(value: Natural) -> Gaussian:
        return Gaussian(state.mean, value.parts[1].factorize())

    return replace(state, shape=step(state.shape, _target(terrain, state), rate, read))


def _refreshed(terrain: Terrain, state: State) -> State:
    """Below rate 1 the precision lags, and an older tangent's would overstate the spread."""
    return state if terrain.rate >= 1 else _reshaped(terrain, state, 1.0)


def _merit(terrain: Terrain, state: State) -> float:
    """What a step of the mean must lower."""
    value = state.noise * state.loss / terrain.temperature + state.prior.loss(state.mean**2)
    if not state.counts_spread:
        return value
    try:
        return value + _target(terrain, state).parts[1].log_det() / 2
    except InvalidCandidate:
        return math.inf


def _descent(terrain: Terrain, state: State) -> Array:
    """Minus the gradient of `_merit`."""
    strength = state.noise / terrain.temperature
    descent = strength * state.site.parts[0] - state.prior.precisions * state.mean
    if not state.counts_spread:
        return descent
    covariance = _refreshed(terrain, state).shape.covariance.dense()
    return descent - strength * state.model.spread_gradient(state.mean, covariance, terrain.rows)


def _damped_step(q: MeanOnlyGaussian, descent: Array, rate: float, damping: float) -> Array:
    """The departure: the mean moves as if the precision were larger in every direction."""
    damped = q.precision + q.covariance.structure.embed(
        namespace(descent).full_like(descent, damping)
    )

    def read(value: Natural) -> MeanOnlyGaussian:
        return q.with_shift(Natural((damped.solve(value.parts[0][:, None])[:, 0],)))

    return step(q, Natural((descent,)), rate, read).mean


def _moved(terrain: Terrain, state: State) -> State:
    """The mean's half of a step, damped until it helps. If none does, the mean has arrived."""
    model, rows, xp = state.model, terrain.rows, namespace(state.mean)
    q, descent = MeanOnlyGaussian(state.mean, state.shape.covariance), _descent(terrain, state)
    before, damping = _merit(terrain, state), state.damping
    moved, length, n_rejected = state, 0.0, 0
    while n_rejected < _MAX_TRIALS:
        mean = _damped_step(q, descent, terrain.rate, damping)
        if state.counts_spread:
            loss, site = model.linearized(mean, rows)
        else:  # This merit needs no curvature, which is most of the work.
            loss, site = model.loss(mean, rows), state.site
        trial = replace(state, mean=mean, loss=loss, site=site)
        if (fall := before - _merit(terrain, trial)) > 0:
            site = site if state.counts_spread else model.linearized(mean, rows)[1]
            standard = q.covariance.whiten_shift(mean - state.mean)
            promised = float((mean - state.mean) @ descent - standard @ standard / 2)
            gain = min(fall / promised, 1.0) if promised > 0 else 1.0
            # Nielsen's rule: less damping where the quadratic model was right, more where not.
            moved = replace(trial, site=site, damping=damping * max(1 / 3, 1 - (2 * gain - 1) ** 3))
            length = float(xp.sqrt(xp.mean(standard**2))) / terrain.rate
            break
        damping = max(4 * damping, 0.01 * float(xp.mean(state.prior.precisions)))
        n_rejected += 1
    lengths = (*state.lengths, length) if state.counts_spread else ()
    return replace(moved, lengths=lengths, n_rejected=state.n_rejected + n_rejected)


def unexplained_rows(terrain: Terrain, state: State) -> float:
    """The rows that are left to measure the noise, once the weights have taken theirs."""
    determined = state.prior.determined(state.shape.variance)
    return terrain.noise.count - float(namespace(determined).sum(determined))


def _relearnt(terrain: Terrain, state: State) -> State:
    """Half of MacKay's update, on a log scale: the whole of it oscillates."""
    rate, determined = min(terrain.rate, 1.0) / 2, state.prior.determined(state.shape.variance)
    best = terrain.noise.best(state.loss / terrain.temperature, unexplained_rows(terrain, state))
    prior = state.prior.relearnt(state.mean**2, determined, rate)
    state = replace(state, prior=prior, noise=state.noise * (best / state.noise) ** rate)
    if (loss := state.model.row_loss).learnt is None:
        return state
    # Weighted by their curvatures, the rows' variances sum to the number of determined weights.
    fits, curvature = state.model.row_fits(state.mean, terrain.rows, terrain.temperature)
    total = max(curvature * terrain.total_weight / terrain.temperature, 1e-300)
    variance = float(namespace(determined).sum(determined)) / total
    updated = terrain.relearn(loss, replace(fits, added_variance=variance))[0]
    model = replace(state.model, row_loss=loss.moved_towards(updated, rate))
    value, site = model.linearized(state.mean, terrain.rows)
    return replace(state, model=model, loss=value, site=site)
