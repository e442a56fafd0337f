"""The steps of a large fit on its mean, with the variances of the rows' outputs fixed.

The rule's step is then Newton's, and its objective is convex if the loss is.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.linalg import conjugate_gradients
from sklearn_blr.families import InvalidCandidate, MeanOnlyGaussian
from sklearn_blr.families.covariance import DiagonalCovariance
from sklearn_blr.inference.large.state import State, uses_variances
from sklearn_blr.loop import step
from sklearn_blr.rule import Natural
from sklearn_blr.solvers.backtracking import backtrack, halved_rates

# The steps go on until one moves the weights that the rows determine by less than this many sds on
# average. A rougher mean would lag behind the prior, which misleads the acceleration.
_SMALL_STEP = 0.03
_MAX_STEPS = 8  # in one iteration
_SOLVE_TOLERANCE = 0.05  # relative, of conjugate gradients. The next step corrects their error.
_MAX_SOLVE_STEPS = 200
_LEAST_RATE = 1e-9  # A shorter step changes nothing but rounding.
_ROUNDING = 1e-7  # The relative error of a sum of losses, which may be integrated in float32.


def solve(state: State, vector: Array, tolerance: float) -> Array:
    """Solve the system of the whole precision, which may couple the outputs."""
    if state.inverse.is_exact and state.problem.traits.conjugate:
        return state.covariance_times(vector)
    shape, covariance, device = state.mean.shape, state.inverse.covariance, state.rows.device
    xp, prior_times = device.xp, state.prior_product(device)

    def product(vector: Array) -> Array:
        weights = xp.reshape(vector, shape)
        of_rows = state.data_scale * state.rows.coupled_times(weights)
        return xp.reshape(of_rows + prior_times(weights), (-1,))

    def centered(vector: Array) -> Array:
        """Remove a shift that the loss ignores, in which the covariance is a poor guide."""
        if state.share == 1:
            return vector
        weights = xp.reshape(vector, shape)
        return xp.reshape(weights - xp.mean(weights, axis=0), (-1,))

    solution = conjugate_gradients(
        product,
        lambda vector: centered(covariance.solve(centered(vector))),
        device.move(vector),
        tolerance=tolerance,
        max_steps=_MAX_SOLVE_STEPS,
    )
    return to_host(solution)


def _newton_shift(state: State) -> tuple[Array, float]:
    """Return Newton's step from the rows' own mean, and its squared length under the precision."""
    rows = state.rows
    gradient = state.data_scale * rows.gradient
    gradient = (gradient + state.prior_times(rows.weights - state.prior_mean)).ravel()
    shift = solve(state, -gradient, _SOLVE_TOLERANCE)
    return shift, -float(shift @ gradient)


def _stepped(state: State, shift: Array, *, is_checked: bool) -> State:
    """Return the state after the longest step along `shift` that does not raise the loss.

    A step that is not checked takes no pass, and leaves the rows at the old mean.
    """
    stds = np.sqrt(to_host(state.inverse.covariance.diagonal()))
    q = MeanOnlyGaussian(state.mean.ravel(), DiagonalCovariance(stds))
    if not math.isfinite(value := state.penalized_loss):
        raise InvalidCandidate("The loss is not finite.")
    highest = value + _ROUNDING * abs(value) + state.likelihood.slack

    def attempt(rate: float) -> State | None:
        mean = step(q, Natural((shift,)), rate, q.with_shift).mean.reshape(state.mean.shape)
        if not is_checked:
            return replace(state, mean=mean)
        variances = None if uses_variances(state.problem) else 0.0
        new = replace(state, mean=mean, rows=state.rows.again(state.likelihood, mean, variances))
        return new if new.penalized_loss <= highest else None

    rate = min(state.problem.settings.learning_rate or 1.0, 1.0)
    rate *= 1.0 if is_checked else state.damping
    new, n_rejected = backtrack(halved_rates(rate, _LEAST_RATE), attempt) or (state, 1)
    change = max(new.change, state.damping * float(np.max(np.abs(shift) / stds)))
    return replace(new, change=change, n_rejected=new.n_rejected + n_rejected)


def with_best_mean(state: State) -> State:
    """Return the state with the rows' variances under its covariance, and the mean for those."""
    state, rows = replace(state, change=0.0), state.rows
    is_current = state.mean is rows.weights and state.likelihood is rows.likelihood
    if (has_variances := uses_variances(state.problem)) or not is_current:
        variances = replace(state.row_variances(), rate=state.damping) if has_variances else 0.0
        state = replace(state, rows=rows.again(state.likelihood, state.mean, variances))
    smallest = _SMALL_STEP**2 * max(state.n_effective, 1.0)
    for count in range(_MAX_STEPS):
        shift, squared_length = _newton_shift(state)
        if squared_length > smallest:
            state = _stepped(state, shift, is_checked=True)
        elif has_variances or not count:
            # The next iteration evaluates the rows again, so a last small step needs no pass.
            return _stepped(state, shift, is_checked=not count)
        else:
            break  # The rows stay those of the mean, and need no pass in the next iteration.
    return state


def with_closing_step(state: State) -> State:
    """Return the state with the mean that suits its last hyperparameters, without evaluating it."""
    start = replace(state, mean=state.rows.weights)
    return replace(_stepped(start, _newton_shift(start)[0], is_checked=False), change=state.change)
