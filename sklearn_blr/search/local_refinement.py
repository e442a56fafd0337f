"""Local refinement by BFGS, or by Newton's method if the user gives a Hessian.

This is the fast way down a smooth basin, and it gives a minimum its last digits. Steps are
projected onto the bounds. They start short, so that a descent stays in its own basin. Many descents
advance together, so that a vectorised function receives whole batches.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.search.domain import ESCAPE_DISTANCE
from sklearn_blr.search.function import BudgetSpent, Function
from sklearn_blr.search.minima import SIMILAR_VALUE, LocalOptima, Minima

# A descent stops after this many failed trials of one step. Each failure at least halves the step.
_MAX_FAILURES = 12
# Fewer failures are enough when the predicted decrease is negligible, as rounding explains them.
_MAX_FAILURES_AT_MINIMUM = 3
# A predicted decrease below this fraction of `Minima.value_scale` is negligible. A descent whose
# steps fail while they predict more has met a non-smooth point, and not a minimum.
_NEGLIGIBLE_DECREASE = 1e-9
# A minimum is poor if this many times the predicted decrease would not make it good. The factor is
# large because BFGS underestimates the decrease along a curved valley.
_DECREASE_MARGIN = 30
# A descent is heading for a known minimum if it predicts that minimum's place and value to within
# this fraction of the remaining way. More would save evaluations, but miss close neighbours.
_PREDICTION_ERROR = 0.3
# The longest finite difference, in unit coordinates. It applies while the curvature is unknown.
_MAX_DIFFERENCE = 1e-4
# Central differences have a smaller truncation error, so their steps are this many times longer.
_CENTRAL_STEP_FACTOR = 100
# Armijo's condition, with its usual constant: a step must achieve this fraction of the decrease
# that its slope predicts.
_SUFFICIENT_DECREASE = 1e-4
# The smallest eigenvalue of a Hessian, as a fraction of the largest. It keeps the inverse finite.
MIN_RELATIVE_CURVATURE = 1e-12
# BFGS needs positive curvature. The cosine between a move and the change in gradient must exceed
# this, or the update would divide by a rounding error.
_MIN_COSINE = 1e-10
# Without positive curvature the inverse Hessian grows by this factor, to leave the region quickly.
_CONCAVE_GROWTH = 4
# The most that self-scaling enlarges an inverse Hessian in one update, as one pair can mislead.
_MAX_SELF_SCALING = 10


class Refined(NamedTuple):
    """Where descents stopped, with one row for each in every field."""

    optima: LocalOptima
    # A mask of the descents that converged to a minimum. The others stopped at a non-smooth point,
    # at the edge of the allowed region, or on a plateau.
    converged: Array
    # The index of each descent's starting point.
    starts: Array


@dataclass
class _Descents:
    """The state of K independent descents. Every array has one row for each."""

    # The index of the starting point.
    starts: Array
    points: Array
    values: Array
    gradients: Array
    inverse_hessians: Array
    # The length of the longest step allowed. It grows with successful steps.
    max_step: Array
    # The fraction of the quasi-Newton step to try next.
    step_fraction: Array
    # The number of failed trials of the current step.
    n_failures: Array
    # The number of updates of the inverse Hessian.
    n_updates: Array
    # Whether finite differences are central. They cost double, and only the last digits need them.
    is_central: Array

    def keep(self, chosen: Array) -> None:
        """Drop all descents but those in the mask `chosen`."""
        for part in fields(self):
            setattr(self, part.name, getattr(self, part.name)[chosen])

    @property
    def widths(self) -> Array:
        """The standard deviations ``(K, d)`` that the inverse Hessians imply. None is zero."""
        return np.sqrt(np.abs(np.diagonal(self.inverse_hessians, axis1=1, axis2=2))) + 1e-300


def refine(minima: Minima, points: Array, max_step: Array, *, keep_known: bool = False) -> Refined:
    """Descend from `points`, ``(K, d)``, with first steps no longer than `max_step`.

    The result leaves out the descents that run out of evaluations. Unless `keep_known` is set, it
    also leaves out those that are heading for a known minimum.
    """
    function = minima.function
    count, size = points.shape
    # This limit is a safeguard. BFGS needs a few steps for each dimension on a smooth function.
    max_steps = 200 + 40 * size
    finished = [LocalOptima.empty(size)]
    converged = [np.empty(0, dtype=bool)]
    starts = [np.empty(0, dtype=int)]
    with suppress(BudgetSpent):
        state = _start(minima, points, np.broadcast_to(max_step, count).copy())
        for n_steps in range(max_steps + 1):
            steps, decreases = _quasi_newton_steps(function, state)
            is_done, is_minimum = _check_convergence(minima, state, steps, decreases)
            distances = np.abs(state.points).max(axis=1)
            has_escaped = distances > ESCAPE_DISTANCE * function.domain.magnitude
            is_done |= (n_steps == max_steps) | has_escaped
            if is_done.any():
                evolved = np.zeros_like(is_done)
                optima = LocalOptima(state.points, state.values, state.widths, evolved)
                finished.append(optima.select(is_done))
                converged.append(is_minimum[is_done])
                starts.append(state.starts[is_done])
            is_active = ~is_done
            if not keep_known:
                is_active &= ~_approaches_known(minima, state, steps, decreases)
            if not is_active.any():
                break
            if not is_active.all():
                state.keep(is_active)
            _try_steps(minima, state, steps[is_active])
    optima = LocalOptima.join(finished)
    is_finite = np.isfinite(optima.values)
    return Refined(
        optima.select(is_finite),
        np.concatenate(converged)[is_finite],
        np.concatenate(starts)[is_finite],
    )


def _start(minima: Minima, points: Array, max_step: Array) -> _Descents:
    """Evaluate the starting points, and scale each first step to the length `max_step`."""
    function = minima.function
    count, size = points.shape
    values, gradients = function.evaluate(points, gradients=function.has_gradient)
    state = _Descents(
        starts=np.arange(count),
        points=points.copy(),
        values=values,
        gradients=gradients,
        # This guess, a basin a tenth of the domain wide, sets only the first finite differences.
        inverse_hessians=np.tile(np.eye(size) * 1e-2 / minima.value_scale, (count, 1, 1)),
        max_step=max_step,
        step_fraction=np.ones(count),
        n_failures=np.zeros(count, dtype=int),
        n_updates=np.zeros(count, dtype=int),
        is_central=np.zeros(count, dtype=bool),
    )
    all_rows = np.arange(count)
    if gradients is None:
        state.gradients = _finite_differences(minima, state, all_rows)
    state.gradients = _finite_or_zero(state.gradients)
    slopes = np.maximum(np.linalg.norm(state.gradients, axis=1), 1e-100)
    state.inverse_hessians = np.eye(size) * (max_step / slopes)[:, None, None]
    _use_exact_hessians(function, state, all_rows)
    return state


def _finite_or_zero(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0.0)


def _finite_differences(minima: Minima, state: _Descents, rows: Array) -> Array:
    """Estimate the gradients of the descents in `rows`, without leaving the bounds.

    Each difference's length balances the rounding error against the curvature learnt so far.
    """
    function, domain = minima.function, minima.function.domain
    points, values = state.points[rows], state.values[rows, None]
    is_central = state.is_central[rows]
    # The second term stands in for the rounding error where the value itself is near zero.
    rounding = minima.epsilon * (np.abs(values) + 1e-6 * minima.value_scale)
    factors = np.where(is_central, _CENTRAL_STEP_FACTOR, 1)[:, None]
    steps = 2 * np.sqrt(rounding) * state.widths[rows] * factors
    # A shorter step would be lost when it is added to the point.
    shortest = 16 * minima.epsilon * np.abs(points) + 1e-20
    steps = np.maximum(np.minimum(steps, _MAX_DIFFERENCE), shortest)
    steps = np.where(points + steps > domain.high, -steps, steps)
    ahead, behind = domain.clip(points + steps), points.copy()
    is_shifted = np.eye(points.shape[1], dtype=bool)

    def values_along_axes(chosen: Array, shifted: Array) -> Array:
        return function.values(
            np.where(is_shifted, shifted[chosen, None, :], points[chosen, None, :])
        )

    values_behind = np.repeat(values, points.shape[1], axis=1)
    if is_central.any():
        behind[is_central] = domain.clip(points - steps)[is_central]
        values_behind[is_central] = values_along_axes(is_central, behind)
    return (values_along_axes(slice(None), ahead) - values_behind) / (ahead - behind)


def _free_axes(function: Function, points: Array, gradients: Array) -> Array:
    """Return a mask of the axes along which no bound blocks the way downhill."""
    domain = function.domain
    return np.where(gradients > 0, points > domain.low, points < domain.high)


def _use_exact_hessians(function: Function, state: _Descents, rows: Array) -> None:
    """Replace the BFGS estimates in `rows` by the inverse of the user's Hessian, if there is one.

    Negative eigenvalues change sign, so that the step leads away from a saddle point.
    """
    if not function.has_hessian:
        return
    for row in rows:
        hessian = function.hessian(state.points[row])
        free = _free_axes(function, state.points[row], state.gradients[row])
        hessian = np.where(np.outer(free, free) | np.eye(free.size, dtype=bool), hessian, 0.0)
        if np.isfinite(hessian).all() and hessian.any():
            eigenvalues, eigenvectors = np.linalg.eigh(hessian)
            eigenvalues = np.abs(eigenvalues)
            eigenvalues = np.maximum(eigenvalues, MIN_RELATIVE_CURVATURE * eigenvalues.max())
            state.inverse_hessians[row] = eigenvectors / eigenvalues @ eigenvectors.T
            state.n_updates[row] += 1


def _quasi_newton_steps(function: Function, state: _Descents) -> tuple[Array, Array]:
    """Return the full steps ``(K, d)``, and the decrease ``(K,)`` that each predicts."""
    free = _free_axes(function, state.points, state.gradients)
    gradients = state.gradients * free
    steps = _finite_or_zero(-(state.inverse_hessians @ gradients[..., None])[..., 0] * free)
    return steps, -np.vecdot(steps, gradients) / 2


def _check_convergence(
    minima: Minima, state: _Descents, steps: Array, decreases: Array
) -> tuple[Array, Array]:
    """Return a mask of the descents that should stop, and a mask of those at a minimum.

    A good descent that would stop on forward differences switches to central ones first. `steps`
    and `decreases` are then updated in place.
    """
    function, scale = minima.function, minima.value_scale
    rounding = minima.epsilon * np.abs(state.values)
    tolerance = rounding + (minima.tolerance or minima.epsilon**1.5) * scale
    is_negligible = decreases <= 100 * rounding + _NEGLIGIBLE_DECREASE * scale
    max_failures = np.where(is_negligible, _MAX_FAILURES_AT_MINIMUM, _MAX_FAILURES)
    is_done = (decreases <= tolerance) | (state.n_failures >= max_failures)
    if not function.has_gradient:
        (rows,) = np.nonzero(is_done & ~state.is_central & (state.values <= minima.good_threshold))
        if rows.size:
            state.is_central[rows] = True
            state.n_failures[rows] = 0
            state.step_fraction[rows] = 1.0
            state.gradients[rows] = _finite_or_zero(_finite_differences(minima, state, rows))
            steps[:], decreases[:] = _quasi_newton_steps(function, state)
            is_done[rows] = decreases[rows] <= tolerance[rows]
    # A poor minimum is recorded only so that other descents avoid its basin. It needs few digits.
    is_poor = decreases < SIMILAR_VALUE * scale
    is_poor &= state.values - _DECREASE_MARGIN * decreases > minima.good_threshold
    # BFGS predicts well only after d updates. Newton's method is never stopped early, because it
    # also predicts a small decrease beside a saddle point, and it converges quickly anyway.
    is_poor &= (state.n_updates > state.points.shape[1]) & (not function.has_hessian)
    is_on_plateau = ~state.gradients.any(axis=1) & (state.n_updates == 0)
    return is_done | is_poor, (is_negligible | is_poor) & ~is_on_plateau


def _approaches_known(minima: Minima, state: _Descents, steps: Array, decreases: Array) -> Array:
    """Return a mask of the descents whose step predicts the place and value of a known minimum."""
    is_near_end = (decreases < SIMILAR_VALUE * minima.value_scale) & (state.n_updates > 1)
    if not (minima.optima.values.size and is_near_end.any()):
        return np.zeros_like(is_near_end)
    destinations = state.points + steps
    known = minima.optima.select(minima.nearest(destinations))
    miss = np.linalg.norm(destinations - known.points, axis=1)
    distance = np.linalg.norm(state.points - known.points, axis=1)
    height = state.values - known.values
    predicts_place = miss < _PREDICTION_ERROR * distance
    predicts_value = np.abs(decreases - height) < _PREDICTION_ERROR * height
    return is_near_end & predicts_place & predicts_value


def _try_steps(minima: Minima, state: _Descents, steps: Array) -> None:
    """Make one trial of a backtracking line search for each descent, and update `state`."""
    function = minima.function
    norms = np.linalg.norm(steps, axis=1)
    fractions = np.minimum(state.step_fraction, state.max_step / np.maximum(norms, 1e-300))
    trials = function.domain.clip(state.points + fractions[:, None] * steps)
    values, gradients = function.evaluate(trials, gradients=function.has_gradient)
    moves = trials - state.points
    slopes = np.vecdot(moves, state.gradients)
    rises = values - state.values
    is_accepted = (rises < 0) & (rises <= _SUFFICIENT_DECREASE * slopes)
    # A failed step shrinks to the minimum of the interpolating parabola, with the usual safeguards.
    shrinkage = np.clip(_finite_or_zero(-slopes / (2 * (rises - slopes))), 0.1, 0.5)
    state.step_fraction = np.where(is_accepted, 1.0, fractions * shrinkage)
    state.n_failures = np.where(is_accepted, 0, state.n_failures + 1)
    (rows,) = np.nonzero(is_accepted)
    if not rows.size:
        return
    state.max_step[rows] = np.maximum(state.max_step, 2 * fractions * norms)[rows]
    state.points[rows] = trials[rows]
    state.values[rows] = values[rows]
    gradients = _finite_differences(minima, state, rows) if gradients is None else gradients[rows]
    gradients = _finite_or_zero(gradients)
    # An axis that a bound has blocked says nothing about the curvature along the move.
    gradient_changes = (gradients - state.gradients[rows]) * (moves[rows] != 0)
    state.gradients[rows] = gradients
    _bfgs_update(state, rows, moves[rows], gradient_changes)
    _use_exact_hessians(function, state, rows)


def _bfgs_update(state: _Descents, rows: Array, moves: Array, changes: Array) -> None:
    """Apply self-scaling BFGS to the inverse Hessians, given the `changes` of the gradients."""
    curvatures = np.vecdot(moves, changes)
    threshold = _MIN_COSINE * np.linalg.norm(moves, axis=1) * np.linalg.norm(changes, axis=1)
    is_convex = curvatures > threshold
    state.inverse_hessians[rows[~is_convex]] *= _CONCAVE_GROWTH
    rows, moves, changes, curvatures = (a[is_convex] for a in (rows, moves, changes, curvatures))
    inverses = state.inverse_hessians[rows]
    predicted_moves = (inverses @ changes[..., None])[..., 0]
    # BFGS soon corrects steps that are too long, but not steps that are too short. After the first
    # update, the scaling therefore only enlarges the matrix.
    ratio = curvatures / np.vecdot(predicted_moves, changes)
    scaling = np.where(state.n_updates[rows] == 0, ratio, np.clip(ratio, 1, _MAX_SELF_SCALING))
    vectors = (1 + scaling / ratio)[:, None] * moves / 2 - scaling[:, None] * predicted_moves
    update = (vectors / curvatures[:, None])[:, :, None] * moves[:, None, :]
    state.inverse_hessians[rows] = scaling[:, None, None] * inverses + update + update.mT
    state.n_updates[rows] += 1
