"""Quasi-Newton descents side by side, so that a vectorised function gets whole batches.

This is the fast way down a smooth basin, and gives a minimum its last digits. It is BFGS, or
Newton's method if there is a Hessian, projected onto the bounds. Steps start short, to stay in
their basin.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, fields

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.search.function import BudgetSpent, Function
from sklearn_blr.search.minima import Ends, Minima

ESCAPED = 1e12  # in unit coordinates: the function has no minimum out there
_MAX_FAILURES = 12  # shortenings of one step
# Shares of the function's spread: what a step that fails may have promised at a minimum, and how
# near a known minimum's value a descent must be before it is taken to be heading there.
_SETTLED_PROMISE, _NEAR_KNOWN = 1e-9, 1e-3
_LONGEST_DIFFERENCE = 1e-4


@dataclass
class _Descents:
    """One row for each."""

    points: Array
    values: Array
    gradients: Array
    inverses: Array  # of the Hessians
    reach: Array  # the longest step allowed
    length: Array  # of the next step, as a share of the whole
    n_failures: Array
    n_updates: Array
    central: Array  # whether differences are central, which only the last digits need

    def keep(self, chosen: Array) -> None:
        for part in fields(self):
            setattr(self, part.name, getattr(self, part.name)[chosen])

    @property
    def widths(self) -> Array:
        return np.sqrt(np.abs(np.diagonal(self.inverses, axis1=1, axis2=2))) + 1e-300


def polish(minima: Minima, points: Array, reach: Array, *, to_known: bool = False) -> Ends:
    """Descend from `points`. An end is not `settled` at a kink, a wall or on a plateau.

    Descents that are heading for a known minimum are dropped, unless `to_known` is set. So are
    those that the budget cuts short.
    """
    function, (count, size) = minima.function, points.shape
    pieces = [Ends.none(size)]
    with suppress(BudgetSpent):
        state = _start(minima, points, np.broadcast_to(reach, count).copy())
        for remaining in range(200 + 40 * size, -1, -1):
            steps, promises = _steps(function, state)
            done, settled = _judge(minima, state, steps, promises)
            escaped = np.abs(state.points).max(axis=1) > ESCAPED * function.domain.magnitude
            done |= (remaining == 0) | escaped
            if done.any():
                pieces.append(Ends(state.points, state.values, state.widths, settled).where(done))
            going = ~done if to_known else ~done & ~_is_known(minima, state, steps, promises)
            if not going.any():
                break
            if not going.all():
                state.keep(going)
            _advance(minima, state, steps[going])
    ends = Ends.join(pieces)
    return ends.where(np.isfinite(ends.values))


def _start(minima: Minima, points: Array, reach: Array) -> _Descents:
    function, (count, size) = minima.function, points.shape
    values, gradients = function.evaluate(points, gradients=function.has_gradient)
    inverses = np.tile(np.eye(size) * 1e-2 / minima.spread, (count, 1, 1))
    zeros = np.zeros(count, dtype=int)
    state = _Descents(
        points.copy(), values, gradients, inverses, reach, zeros + 1.0, zeros, zeros * 0, zeros > 0
    )
    everyone = np.arange(count)
    if gradients is None:
        state.gradients = _differences(minima, state, everyone)
    state.gradients = _usable(state.gradients)
    slopes = np.maximum(np.linalg.norm(state.gradients, axis=1), 1e-100)
    state.inverses = np.eye(size) * (reach / slopes)[:, None, None]
    _use_hessians(function, state, everyone)
    return state


def _usable(gradients: Array) -> Array:
    return np.where(np.isfinite(gradients), gradients, 0.0)


def _differences(minima: Minima, state: _Descents, rows: Array) -> Array:
    """Gradients by differences whose steps balance rounding against the curvature learnt so far."""
    function, points, values = minima.function, state.points[rows], state.values[rows, None]
    domain, axes, central = function.domain, np.eye(points.shape[1]), state.central[rows]
    rounding = minima.epsilon * (np.abs(values) + 1e-6 * minima.spread)
    steps = 2 * np.sqrt(rounding) * state.widths[rows] * np.where(central, 100, 1)[:, None]
    least = 16 * minima.epsilon * np.abs(points) + 1e-20
    steps = np.maximum(np.minimum(steps, _LONGEST_DIFFERENCE), least)
    steps = np.where(points + steps > domain.high, -steps, steps)
    ahead, behind = domain.clip(points + steps), points.copy()

    def along_axes(chosen: Array, ends: Array) -> Array:
        return function.values(np.where(axes > 0, ends[chosen, None, :], points[chosen, None, :]))

    before = np.repeat(values, points.shape[1], axis=1)
    if central.any():
        behind[central] = domain.clip(points - steps)[central]
        before[central] = along_axes(central, behind)
    return (along_axes(slice(None), ahead) - before) / (ahead - behind)


def _free_axes(function: Function, points: Array, gradients: Array) -> Array:
    """Those along which no bound holds the point back."""
    domain = function.domain
    return np.where(gradients > 0, points > domain.low, points < domain.high)


def _use_hessians(function: Function, state: _Descents, rows: Array) -> None:
    """Negative curvature is taken as positive, which leads away from a saddle."""
    for row in rows if function.has_hessian else ():
        hessian = function.hessian(state.points[row])
        free = _free_axes(function, state.points[row], state.gradients[row])
        hessian = np.where(np.outer(free, free) | np.eye(free.size, dtype=bool), hessian, 0.0)
        if np.isfinite(hessian).all() and hessian.any():
            sizes, axes = np.linalg.eigh(hessian)
            sizes = np.maximum(np.abs(sizes), 1e-12 * np.abs(sizes).max())
            state.inverses[row] = axes / sizes @ axes.T
            state.n_updates[row] += 1


def _steps(function: Function, state: _Descents) -> tuple[Array, Array]:
    """Whole steps, and the fall that each promises."""
    free = _free_axes(function, state.points, state.gradients)
    gradients = state.gradients * free
    steps = _usable(-(state.inverses @ gradients[..., None])[..., 0] * free)
    return steps, -np.vecdot(steps, gradients) / 2


def _judge(minima: Minima, state: _Descents, steps: Array, promises: Array) -> tuple[Array, Array]:
    """Which descents are over, and which of those have reached a minimum."""
    rounding = minima.epsilon * np.abs(state.values)
    enough = rounding + (minima.tolerance or minima.epsilon**1.5) * minima.spread
    slight = promises <= 100 * rounding + _SETTLED_PROMISE * minima.spread
    done = (promises <= enough) | (state.n_failures >= np.where(slight, 3, _MAX_FAILURES))
    if not minima.function.has_gradient:
        (again,) = np.nonzero(done & ~state.central & (state.values <= minima.cut))
        if again.size:
            state.central[again], state.n_failures[again], state.length[again] = True, 0, 1.0
            state.gradients[again] = _usable(_differences(minima, state, again))
            steps[:], promises[:] = _steps(minima.function, state)
            done[again] = promises[again] <= enough[again]
    # A poor minimum only serves to turn other descents away, and needs few digits.
    poor = (promises < _NEAR_KNOWN * minima.spread) & (state.values - 30 * promises > minima.cut)
    # Newton's method slows down beside a saddle too, and soon ends anyway.
    poor &= (state.n_updates > state.points.shape[1]) & (not minima.function.has_hessian)
    on_plateau = ~state.gradients.any(axis=1) & (state.n_updates == 0)
    return done | poor, (slight | poor) & ~on_plateau


def _is_known(minima: Minima, state: _Descents, steps: Array, promises: Array) -> Array:
    """Whether the step points at a known minimum, and promises its value."""
    near = (promises < _NEAR_KNOWN * minima.spread) & (state.n_updates > 1)
    if not (minima.ends.values.size and near.any()):
        return np.zeros_like(near)
    known = minima.ends.where(minima.nearest(aims := state.points + steps))
    miss, way = (np.linalg.norm(x - known.points, axis=1) for x in (aims, state.points))
    fall = state.values - known.values
    return near & (miss < 0.3 * way) & (np.abs(promises - fall) < 0.3 * fall)


def _advance(minima: Minima, state: _Descents, steps: Array) -> None:
    """Try the steps. Those that fail are shortened, and the others teach the curvature."""
    function, norms = minima.function, np.linalg.norm(steps, axis=1)
    lengths = np.minimum(state.length, state.reach / np.maximum(norms, 1e-300))
    trials = function.domain.clip(state.points + lengths[:, None] * steps)
    values, gradients = function.evaluate(trials, gradients=function.has_gradient)
    moves = trials - state.points
    slopes, rises = np.vecdot(moves, state.gradients), values - state.values
    helped = (rises < 0) & (rises <= 1e-4 * slopes)
    parabola = np.clip(_usable(-slopes / (2 * (rises - slopes))), 0.1, 0.5)
    state.length = np.where(helped, 1.0, lengths * parabola)
    state.n_failures = np.where(helped, 0, state.n_failures + 1)
    (rows,) = np.nonzero(helped)
    if not rows.size:
        return
    state.reach[rows] = np.maximum(state.reach, 2 * lengths * norms)[rows]
    state.points[rows], state.values[rows] = trials[rows], values[rows]
    gradients = _usable(_differences(minima, state, rows) if gradients is None else gradients[rows])
    changes = (gradients - state.gradients[rows]) * (moves[rows] != 0)
    state.gradients[rows] = gradients
    _learn_curvature(state, rows, moves[rows], changes)
    _use_hessians(function, state, rows)


def _learn_curvature(state: _Descents, rows: Array, moves: Array, changes: Array) -> None:
    bends = np.vecdot(moves, changes)
    convex = bends > 1e-10 * np.linalg.norm(moves, axis=1) * np.linalg.norm(changes, axis=1)
    state.inverses[rows[~convex]] *= 4
    rows, moves, changes, bends = rows[convex], moves[convex], changes[convex], bends[convex]
    inverses = state.inverses[rows]
    images = (inverses @ changes[..., None])[..., 0]
    # BFGS soon corrects steps that are too long, but not those that are too short.
    ratio = bends / np.vecdot(images, changes)
    growth = np.where(state.n_updates[rows] == 0, ratio, np.clip(ratio, 1, 10))
    halves = ((1 + growth / ratio)[:, None] * moves / 2 - growth[:, None] * images) / bends[:, None]
    update = halves[:, :, None] * moves[:, None, :]
    state.inverses[rows] = growth[:, None, None] * inverses + update + update.mT
    state.n_updates[rows] += 1
