"""Find every good minimum of a function, and then fit a mixture for their widths and masses."""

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
from sklearn_blr.families.mixture import GaussianMixture
from sklearn_blr.loop import Progress, Report, silent
from sklearn_blr.mixture import Mixture
from sklearn_blr.search.components import with_equal_weights
from sklearn_blr.search.function import Function
from sklearn_blr.search.laplace import cost_per_minimum, laplace_mixture
from sklearn_blr.search.minima import MAX_INDISTINCT, MAX_MINIMA, LocalOptima, Minima
from sklearn_blr.search.mixture_fit import (
    DEFAULT_TOLERANCE,
    MAX_COMPONENTS,
    MIN_COMPONENT_POINTS,
    Adjustment,
    MixtureFit,
    SampledEvaluation,
    mixture_rate,
)
from sklearn_blr.search.multistart import DESCENTS_PER_MINIMUM, Search
from sklearn_blr.search.request import Options
from sklearn_blr.search.results import (
    has_escaped,
    laplace_log_ratios,
    public_mixture,
    require_finite_value,
    warn_if_noisy,
)
from sklearn_blr.solvers.progress import progress_bar

# The default temperature, as a fraction of `Minima.value_scale`. It is low so that each component
# stays within its own basin.
_TEMPERATURE_FRACTION = 0.01
# The default temperature is at least this many standard deviations of the function's noise, so that
# the noise in the loss stays well below one nat.
_MIN_TEMPERATURE_IN_NOISE = 5
# The largest share of the budget that is reserved for the mixture. The minima matter more.
_MIXTURE_SHARE = 0.05
# The most steps of the rule. Few are needed, because the Laplace approximations start close.
_MAX_STEPS = 40
# The number of final steps at falling rates. More steps average out more sampling noise.
_N_AVERAGED = 10
# If the budget allows fewer steps, the rule is skipped. It could not average out its own noise.
_MIN_STEPS = 8
# The fewest points in a step, over all components. It is half of what `approximate` uses, because
# the mixture is a by-product here.
_MIN_TOTAL_POINTS = 128
# The evaluations of one hill-valley test, which `Minima.final_list` makes for each minimum.
_HILL_TEST_COST = 5
_STOPPED = "callback raised StopIteration."


def minimize(
    function: Function, options: Options, callback: Callable[..., Any] | None
) -> OptimizeResult:
    """Run the search, fit the mixture, and return the result of `BLRMixtureOptimizer.minimize`."""
    minima = Minima(function, LocalOptima.empty(function.domain.size), options.tol, max_gap=None)
    search = Search(minima, options.rng, DESCENTS_PER_MINIMUM)
    notify = _adapt_callback(callback)
    with progress_bar(options.verbose, "Searching", "round", options.max_iter) as report:
        interruption = _run_rounds(search, options, notify, report)
    require_finite_value(function)
    escaped = has_escaped(function)
    with np.errstate(all="ignore"):
        is_minimum = not (escaped or interruption == _STOPPED) and search.finish()
        optima = minima.final_list(options.n_components or MAX_MINIMA)
        mixture, caveat = _fit_mixture(minima, optima, options, may_evaluate=not escaped)
    if not escaped:
        _warn_of_incomplete_list(minima, optima)
    if escaped:
        message = "fun seems to fall without end. Give bounds."
    elif interruption == _STOPPED:
        message = interruption
    elif not is_minimum:
        message = "No descent converged at the best point before the search ended. Raise maxfev."
    else:
        message = interruption or "The search has stopped finding new minima."
    points = function.domain.to_user(optima.points)
    return OptimizeResult(
        x=points[0].copy(),
        fun=float(optima.values[0]),
        xl=points,
        funl=optima.values,
        mixture=mixture,
        nfev=function.n_values,
        njev=function.n_gradients,
        nhev=function.n_hessians,
        nit=search.n_rounds,
        success=is_minimum,
        message=message + caveat,
    )


def describe(result: OptimizeResult) -> str:
    """Return the summary that ``disp=True`` prints, in the layout of SciPy's methods."""
    lines = (
        result.message,
        f"Current function value: {result.fun:g}",
        f"Minima: {len(result.xl)}",
        f"Iterations: {result.nit}",
        f"Function evaluations: {result.nfev}",
        f"Gradient evaluations: {result.njev}",
    )
    return "\n         ".join(lines)


def _run_rounds(
    search: Search, options: Options, notify: Callable[[OptimizeResult], Any], report: Report
) -> str:
    """Run the search. Return a message if it was interrupted, and "" if it was complete."""
    function, minima = search.function, search.minima

    def reserve() -> int:
        """Return the evaluations to keep for the mixture, given the minima found so far."""
        count = min(max(minima.good.values.size, 1), options.n_components or MAX_MINIMA)
        # In many dimensions, one step costs about as much as a Laplace approximation.
        step_cost = cost_per_minimum(function) + MIN_COMPONENT_POINTS
        wanted = count * (_HILL_TEST_COST + _MIN_STEPS * step_cost)
        return min(wanted, int(_MIXTURE_SHARE * function.limit))

    should_continue = True
    while should_continue:
        should_continue = search.run_round(reserve())
        report(Progress(minima.best, 0.0, False))
        if function.best_point is not None:
            optima = minima.listed
            points = function.domain.to_user(optima.points)
            so_far = OptimizeResult(x=points[0].copy(), fun=float(optima.values[0]), xl=points)
            so_far.update(funl=optima.values.copy(), nfev=function.n_values, nit=search.n_rounds)
            try:
                notify(so_far)
            except StopIteration:
                return _STOPPED
            if has_escaped(function):
                break
        if search.n_rounds == options.max_iter and not search.is_complete:
            return "The search reached max_iter, so there may be more minima."
    return "" if search.is_complete else "The search used up maxfev, so there may be more minima."


def _adapt_callback(callback: Callable[..., Any] | None) -> Callable[[OptimizeResult], Any]:
    """Return a function that passes an intermediate result to the user's callback.

    As in SciPy, a callback whose only parameter is `intermediate_result` receives the whole result.
    Any other receives the best point.
    """
    if callback is None:
        return lambda result: None
    if not callable(callback):
        raise ValueError(f"callback must be a function or None; got {callback!r:.60}.")
    with suppress(ValueError):  # Some built-ins have no signature.
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            return lambda result: callback(intermediate_result=result)
    return lambda result: callback(result.x)


def _fit_mixture(
    minima: Minima, optima: LocalOptima, options: Options, *, may_evaluate: bool
) -> tuple[Mixture, str]:
    """Return a mixture with one component for each optimum, and a caveat for the message.

    The caveat is empty if the rule was run. Otherwise it says where the widths come from.
    """
    function = minima.function
    count = optima.values.size
    temperature = options.temperature or max(
        _TEMPERATURE_FRACTION * minima.value_scale, _MIN_TEMPERATURE_IN_NOISE * minima.noise
    )
    learn_weights = options.learn_weights is not False
    fit = MixtureFit(
        function,
        offset=float(optima.values[0]),
        temperature=temperature,
        rate=mixture_rate(options.learning_rate),
        tolerance=DEFAULT_TOLERANCE,
        learn_weights=learn_weights,
        min_total_points=_MIN_TOTAL_POINTS,
        rng=options.rng,
        report=silent,
    )
    with function.reserving(0 if may_evaluate else function.remaining):
        q, n_measured = laplace_mixture(function, optima, temperature, options.rng)
        n_steps = fit.affordable_steps(count)
    q = q if learn_weights else with_equal_weights(q)
    mean_log_ratios = laplace_log_ratios(q, optima.values, temperature)
    converged = False
    if n_measured < count:
        caveat = f" The widths of {count - n_measured} of {count} minima are rough guesses."
    elif count > MAX_COMPONENTS or n_steps < _MIN_STEPS:
        caveat = " Widths and masses are from the curvature at each minimum."
    else:
        evaluation, mean_log_ratios, converged = fit.solve(
            q,
            max_steps=_MAX_STEPS,
            n_averaged=min(_N_AVERAGED, n_steps // 2),
            constrain=_stay_near(optima.points),
        )
        q = evaluation.q
        caveat = ""
    mixture = public_mixture(
        function, q, mean_log_ratios, temperature, learn_weights=learn_weights, converged=converged
    )
    return mixture, caveat


def _stay_near(points: Array) -> Adjustment:
    """Return a constraint that undoes a component's step if another minimum becomes its nearest.

    Component k then stays with the minimum ``points[k]``, so its weight is that minimum's mass.
    """

    def constrain(before: SampledEvaluation, after: GaussianMixture) -> GaussianMixture:
        has_stayed = cdist(after.components.means, points).argmin(axis=1) == np.arange(len(points))
        components = after.components.where(has_stayed, before.q.components)
        return GaussianMixture(components, after.mixing)

    return constrain


def _warn_of_incomplete_list(minima: Minima, optima: LocalOptima) -> None:
    """Warn if noise, a continuum or the sheer number of minima has limited the list."""
    warn_if_noisy(minima)
    if levels := [level for level in minima.continuum_values if level <= minima.good_threshold]:
        warn_caller(
            f"The minima where fun is {min(levels):.6g} are not isolated: they form a valley or a "
            f"plateau. At most {MAX_INDISTINCT} of its points are listed. Fix a redundant variable "
            "through bounds, or add a small penalty, to single one out.",
            RuntimeWarning,
        )
    if optima.values.size == MAX_MINIMA:
        warn_caller(
            f"fun has more good minima than the {MAX_MINIMA} that are listed. Narrow the bounds to "
            "see the others.",
            RuntimeWarning,
        )
