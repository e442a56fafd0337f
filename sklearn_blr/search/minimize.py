"""Every good minimum of a function, then its width and mass."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult
from scipy.spatial.distance import cdist

from sklearn_blr.backend import Array
from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.families.mixture import GaussianMixture, Gaussians
from sklearn_blr.loop import Progress, Report, silent
from sklearn_blr.mixture import Mixture
from sklearn_blr.search.function import Function
from sklearn_blr.search.joint import JointFit, Look, Revision, joint_rate
from sklearn_blr.search.minima import MAX_INDISTINCT, MAX_MINIMA, Ends, Minima
from sklearn_blr.search.outcome import (
    has_escaped,
    laplace_excess,
    publish,
    require_finite_value,
    warn_if_noisy,
)
from sklearn_blr.search.request import Options
from sklearn_blr.search.rounds import DESCENTS_PER_MINIMUM, Search
from sklearn_blr.search.upkeep import evenly_weighted
from sklearn_blr.search.widths import laplace_mixture, usual_cost
from sklearn_blr.solvers.progress import progress_bar

_TEMPERATURE_SHARE = 0.01  # of the function's spread
_MIXTURE_SHARE = 0.05  # of the budget, at most, is kept from the search
_MAX_STEPS, _N_AVERAGED, _LEAST_STEPS = 40, 10, 8
_MAX_JOINT = 256  # components. A joint step's work grows with the square of their number.
_MISFIT, _LEAST_TOTAL = 0.05, 128
_SWEEP_COST = 5  # for one minimum
_STOPPED = "callback raised StopIteration."


def minimize(
    function: Function, options: Options, callback: Callable[..., Any] | None
) -> OptimizeResult:
    minima = Minima(function, Ends.none(function.domain.size), options.tol, window=None)
    search = Search(minima, options.rng, DESCENTS_PER_MINIMUM)
    notify = _notifier(callback)
    with progress_bar(options.verbose, "Searching", "round", options.max_iter) as report:
        interruption = _search(search, options, notify, report)
    require_finite_value(function)
    escaped = has_escaped(function)
    with np.errstate(all="ignore"):
        is_minimum = not (escaped or interruption == _STOPPED) and search.finish()
        ends = minima.shortlist(options.n_components or MAX_MINIMA)
        mixture, caveat = _mixture(minima, ends, options, measure=not escaped)
    if not escaped:
        _warn_of_oddities(minima, ends)
    if escaped:
        message = "fun seems to fall without end. Give bounds."
    elif interruption == _STOPPED:
        message = interruption
    elif not is_minimum:
        message = "No descent settled at the best point before the search ended. Raise maxfev."
    else:
        message = interruption or "New minima have stopped coming."
    points = function.domain.to_user(ends.points)
    return OptimizeResult(
        x=points[0].copy(),
        fun=float(ends.values[0]),
        xl=points,
        funl=ends.values,
        mixture=mixture,
        nfev=function.n_values,
        njev=function.n_gradients,
        nhev=function.n_hessians,
        nit=search.n_rounds,
        success=is_minimum,
        message=message + caveat,
    )


def describe(result: OptimizeResult) -> str:
    """What ``disp=True`` prints, laid out as by SciPy's methods."""
    lines = (
        result.message,
        f"Current function value: {result.fun:g}",
        f"Minima: {len(result.xl)}",
        f"Iterations: {result.nit}",
        f"Function evaluations: {result.nfev}",
        f"Gradient evaluations: {result.njev}",
    )
    return "\n         ".join(lines)


def _search(
    search: Search, options: Options, notify: Callable[[OptimizeResult], Any], report: Report
) -> str:
    """Why it ended, unless new minima had stopped coming."""
    function, minima = search.function, search.minima

    def reserve() -> int:
        count = min(max(minima.good.values.size, 1), options.n_components or MAX_MINIMA)
        wanted = count * (_SWEEP_COST + 8 * usual_cost(function) + 32 * _LEAST_STEPS)
        return min(wanted, int(_MIXTURE_SHARE * function.limit))

    going = True
    while going:
        going = search.run_round(reserve())
        report(Progress(minima.best, 0.0, False))
        if function.best_point is not None:
            ends = minima.listed
            points = function.domain.to_user(ends.points)
            so_far = OptimizeResult(x=points[0].copy(), fun=float(ends.values[0]), xl=points)
            so_far.update(funl=ends.values.copy(), nfev=function.n_values, nit=search.n_rounds)
            try:
                notify(so_far)
            except StopIteration:
                return _STOPPED
            if has_escaped(function):
                break
        if search.n_rounds == options.max_iter and not search.is_exhausted:
            return "The search reached max_iter, so there may be more minima."
    return "" if search.is_exhausted else "The search used up maxfev, so there may be more minima."


def _notifier(callback: Callable[..., Any] | None) -> Callable[[OptimizeResult], Any]:
    """As in SciPy, the name of its parameter tells what a callback gets."""
    if callback is None:
        return lambda result: None
    if not callable(callback):
        raise ValueError(f"callback must be a function or None; got {callback!r:.60}.")
    with suppress(ValueError):  # Some built-ins have no signature.
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            return lambda result: callback(intermediate_result=result)
    return lambda result: callback(result.x)


def _mixture(minima: Minima, ends: Ends, options: Options, *, measure: bool) -> tuple[Mixture, str]:
    """One component for each of `ends`, and a sentence if it is less than the rule's answer."""
    function, count = minima.function, ends.values.size
    temperature = options.temperature or max(_TEMPERATURE_SHARE * minima.spread, 5 * minima.noise)
    learn_weights = options.learn_weights is not False
    fit = JointFit(
        function,
        floor=float(ends.values[0]),
        temperature=temperature,
        rate=joint_rate(options.learning_rate),
        tolerance=_MISFIT,
        learn_weights=learn_weights,
        least_total=_LEAST_TOTAL,
        rng=options.rng,
        report=silent,
    )
    with function.reserving(0 if measure else function.remaining):
        q, n_measured = laplace_mixture(function, ends, temperature, options.rng)
        n_steps = fit.affordable_steps(count)
    q = q if learn_weights else evenly_weighted(q)
    excess, converged = laplace_excess(q, ends.values, temperature), False
    if n_measured < count:
        caveat = f" The widths of {count - n_measured} of {count} minima are rough guesses."
    elif count > _MAX_JOINT or n_steps < _LEAST_STEPS:
        caveat = " Widths and masses are from the curvature at each minimum."
    else:
        look, excess, converged = fit.settle(
            q, _MAX_STEPS, min(_N_AVERAGED, n_steps // 2), restrain=_tether(ends.points)
        )
        q, caveat = look.q, ""
    mixture = publish(
        function, q, excess, temperature, learn_weights=learn_weights, converged=converged
    )
    return mixture, caveat


def _tether(homes: Array) -> Revision:
    """Each component stays nearest to its own minimum, so that the weight is that minimum's."""

    def restrain(look: Look, moved: GaussianMixture) -> GaussianMixture:
        old, new = look.q.components, moved.components
        stays = cdist(new.means, homes).argmin(axis=1) == np.arange(len(homes))
        means = np.where(stays[:, None], new.means, old.means)
        roots = np.where(stays[:, None, None], new.roots, old.roots)
        return GaussianMixture(Gaussians(means, roots), moved.shares)

    return restrain


def _warn_of_oddities(minima: Minima, ends: Ends) -> None:
    warn_if_noisy(minima)
    if levels := [level for level in minima.continua if level <= minima.cut]:
        warn_caller(
            f"The minima where fun is {min(levels):.6g} are not isolated: they form a valley or a "
            f"plateau. At most {MAX_INDISTINCT} of its points are listed. Fix a redundant variable "
            "through bounds, or add a small penalty, to single one out.",
            RuntimeWarning,
        )
    if ends.values.size == MAX_MINIMA:
        warn_caller(
            f"fun has more good minima than the {MAX_MINIMA} that are listed. Narrow the bounds to "
            "see the others.",
            RuntimeWarning,
        )
