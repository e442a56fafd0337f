"""Fit a mixture to a density: start a component at each mode, and add more where mass is missing.

The function here is the negative log density, so its minima are the modes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.families.covariance.batched import DenseGaussians
from sklearn_blr.families.mixture import Categorical, GaussianMixture
from sklearn_blr.loop import Report
from sklearn_blr.mixture import Mixture
from sklearn_blr.search.components import (
    add_component,
    merge_duplicates,
    select_components,
    with_equal_weights,
)
from sklearn_blr.search.domain import Domain
from sklearn_blr.search.function import Function
from sklearn_blr.search.laplace import laplace_mixture
from sklearn_blr.search.local_refinement import refine
from sklearn_blr.search.minima import DEFAULT_WIDTH, LocalOptima, Minima
from sklearn_blr.search.mixture_fit import (
    DEFAULT_TOLERANCE,
    MAX_COMPONENTS,
    MixtureFit,
    SampledEvaluation,
    mixture_rate,
)
from sklearn_blr.search.multistart import DESCENTS_PER_MINIMUM, EVALUATIONS_PER_DIMENSION, Search
from sklearn_blr.search.request import Options
from sklearn_blr.search.results import (
    has_escaped,
    public_mixture,
    require_finite_value,
    warn_if_noisy,
)
from sklearn_blr.search.sites import min_points

# The default limit on steps of the rule. It leaves time to add every allowed component and to
# converge afterwards.
_MAX_STEPS = 400
# The number of final steps at falling rates. More steps average out more sampling noise.
_N_AVERAGED = 20
# The fewest points in a step, over all components. A mixture of few components can afford more
# points for each.
_MIN_TOTAL_POINTS = 256
# The default budget gives the fit at least this many evaluations. That is about 200 steps of 20
# components in few dimensions.
_MIN_FIT_EVALUATIONS = 150_000
# In many dimensions, the default budget gives the fit this many estimates of one component's site.
_MIN_FIT_SITES = 500
# A single Gaussian gets this many steps from x0, before a descent looks for mass farther away.
_STEPS_FROM_START = 60
# The alternative start must be better by this many nats, as one estimate of free energy is noisy.
_CLEARLY_BETTER = 1.0
# A mode with a lower log weight, about 2e-9, gets no component. It would only cost evaluations.
_NEGLIGIBLE_LOG_WEIGHT = -20.0

# The most components beyond those at the modes. Each one makes every later step more expensive.
_MAX_ADDED = 20
# The number of steps between changes to the set of components, in which a new one can adapt.
_RESIZE_EVERY = 5
# A component is added only if the budget allows this many more steps, so that the fit can converge.
_STEPS_TO_CONVERGE = 50
# An added component is dropped below this weight, to make room for a more useful one.
_MIN_ADDED_WEIGHT = 1e-4


def default_budget(n_dimensions: int, *, gradients: bool) -> int:
    """Return the default `maxfev`: the budget of the search, plus enough to fit the mixture."""
    n_points = min_points(n_dimensions, gradients=gradients)
    for_fit = max(_MIN_FIT_EVALUATIONS, _MIN_FIT_SITES * n_points)
    return EVALUATIONS_PER_DIMENSION * n_dimensions + for_fit


def approximate(function: Function, options: Options, report: Report) -> Mixture:
    """Return the mixture closest to ``exp(-function / temperature)``, heaviest component first."""
    temperature = options.temperature or 1.0
    domain = function.domain
    # A mode this far below the highest has negligible mass, even if it is e^3, or twenty, times as
    # wide along every axis.
    max_gap = (-_NEGLIGIBLE_LOG_WEIGHT + 3 * domain.size) * temperature
    minima = Minima(function, LocalOptima.empty(domain.size), tolerance=None, max_gap=max_gap)
    fit = MixtureFit(
        function,
        offset=0.0,
        temperature=temperature,
        rate=mixture_rate(options.learning_rate),
        tolerance=DEFAULT_TOLERANCE if options.tol is None else options.tol,
        learn_weights=options.learn_weights is not False,
        min_total_points=_MIN_TOTAL_POINTS,
        rng=options.rng,
        report=report,
    )
    with np.errstate(all="ignore"):
        if options.n_components == 1 and domain.start is not None:
            q = _initialize_from_x0(fit, minima)
            is_search_complete = True
        else:
            q, is_search_complete = _initialize_from_modes(fit, minima, options.n_components)
            q = _better_start(fit, q, _unit_gaussian(domain))
        fit.offset = function.best_value
        count = q.n_components
        q = q if fit.learn_weights else with_equal_weights(q)
        if not (n_steps := fit.affordable_steps(count)):
            raise ValueError(
                f"maxfev={function.limit} leaves too few evaluations to fit a mixture: one step "
                f"takes {count * fit.n_points(count)}. Raise it, or lower n_components."
            )
        max_count = min(options.n_components or math.inf, count + _MAX_ADDED * fit.learn_weights)
        evaluation, mean_log_ratios, converged = fit.solve(
            q,
            max_steps=options.max_iter or _MAX_STEPS,
            n_averaged=min(_N_AVERAGED, n_steps // 3),
            resize=_Resizer(fit, n_modes=count, max_count=max_count),
        )
        q = evaluation.q
        _require_finite_mass(function, q)
        inside = q.components.box_probabilities(domain.low, domain.high)
        order = np.argsort(-q.mixing.weights * inside, kind="stable")
        mixture = public_mixture(
            function,
            select_components(q, order),
            mean_log_ratios[order],
            temperature,
            learn_weights=fit.learn_weights,
            converged=converged and is_search_complete,
        )
    warn_if_noisy(minima)
    if not converged:
        limit = "max_iter" if fit.affordable_steps(len(order)) > 1 else "maxfev"
        warn_caller(f"The mixture was still improving. Raise {limit}.", ConvergenceWarning)
    elif not is_search_complete:
        warn_caller(
            "The search was still finding new modes when it ended, so some may be missing. Raise "
            "maxfev, or narrow the bounds.",
            ConvergenceWarning,
        )
    return mixture


def _require_finite_mass(function: Function, q: GaussianMixture | None = None) -> None:
    """Raise a ValueError if the best point or a width of q has grown without limit."""
    require_finite_value(function)
    domain = function.domain
    has_diverged = q is not None and np.any(
        ~domain.bounded & (q.components.stds > domain.max_std / 100)
    )
    if has_diverged or has_escaped(function):
        raise ValueError(
            "log_density does not fall off in every direction, so it has no finite integral. "
            "Check its sign, add a prior, or give bounds."
        )


def _initialize_from_modes(
    fit: MixtureFit, minima: Minima, max_count: int | None
) -> tuple[GaussianMixture, bool]:
    """Return Laplace approximations at the heaviest modes, and whether the search was complete."""
    function, size = fit.function, fit.function.domain.size
    # A missed mode makes every weight wrong, so this search is longer than that of `minimize`.
    search = Search(minima, fit.rng, 3 * DESCENTS_PER_MINIMUM)
    # The search gets half of the budget. The Laplace approximations may use a quarter of the rest.
    reserve = function.limit // 2
    while search.run_round(reserve):
        if function.best_point is not None and has_escaped(function):
            break
    _require_finite_mass(function)
    with function.reserving(reserve * 3 // 4):
        search.finish()
        modes = minima.final_list(MAX_COMPONENTS)
        q, _ = laplace_mixture(function, modes, fit.temperature, fit.rng)
    order = np.argsort(-q.mixing.log_weights, kind="stable")[:max_count]
    order = order[q.mixing.log_weights[order] > _NEGLIGIBLE_LOG_WEIGHT]
    # The search's stopping rule is meant for rugged functions, and in many dimensions it can exceed
    # the budget. A search whose second half found nothing new therefore also counts as complete.
    is_complete = search.is_complete or function.n_values > 2 * minima.last_discovery + 100 * size
    return merge_duplicates(select_components(q, order)), is_complete


def _initialize_from_x0(fit: MixtureFit, minima: Minima) -> GaussianMixture:
    """Return one Gaussian, fitted by the rule from a unit Gaussian at x0.

    The trust region makes the rule slow to reach distant mass. If it does not converge soon, a
    local refinement finds a mode, and the Laplace approximation there competes with the result.
    """
    function = fit.function
    q = _unit_gaussian(function.domain)
    if (n_steps := min(fit.affordable_steps(1) // 3, _STEPS_FROM_START)) < 1:
        return q
    evaluation, _, converged = fit.solve(q, max_steps=n_steps, n_averaged=0)
    if converged and evaluation.is_valid.any():
        return evaluation.q
    with function.reserving(function.remaining // 2):
        start = q.components.means[0] if function.best_point is None else function.best_point
        minima.typical = function.best_value + (minima.max_gap or 0.0)
        mode = refine(minima, start[None], np.array([DEFAULT_WIDTH]), keep_known=True).optima
        _require_finite_mass(function)
        if not mode.values.size:
            return evaluation.q
        laplace, _ = laplace_mixture(function, mode, fit.temperature, fit.rng)
        return _better_start(fit, laplace, evaluation.q)


def _unit_gaussian(domain: Domain) -> GaussianMixture:
    """Return one Gaussian at x0 or the centre, with unit variances unless the bounds are narrow."""
    mean = domain.center if domain.start is None else domain.start
    stds = np.minimum(1 / domain.scale, domain.max_std / 2)
    component = DenseGaussians.from_stds(mean[None], stds[None])
    return GaussianMixture(component, Categorical(np.zeros(1)))


def _better_start(
    fit: MixtureFit, laplace: GaussianMixture, alternative: GaussianMixture
) -> GaussianMixture:
    """Return the Laplace mixture, unless the alternative has a clearly lower free energy.

    The highest modes may be spikes with almost no mass, as in the neck of Neal's funnel.
    """
    # The comparison costs up to two steps, and must leave some for the fit.
    if fit.affordable_steps(laplace.n_components) < 4:
        return laplace
    threshold = fit.evaluate(laplace).free_energy - _CLEARLY_BETTER
    evaluation = fit.evaluate(alternative)
    is_better = evaluation.is_valid.any() and evaluation.free_energy < threshold
    return alternative if is_better else laplace


@dataclass
class _Resizer:
    """An `Adjustment` that prunes, merges and adds components every few steps.

    The first `n_modes` components are never pruned, however light they are.
    """

    fit: MixtureFit
    n_modes: int
    max_count: float
    n_added: int = 0

    def __call__(self, before: SampledEvaluation, q: GaussianMixture) -> GaussianMixture:
        fit = self.fit
        if fit.n_steps % _RESIZE_EVERY or not fit.learn_weights:
            return q
        is_mode = np.arange(q.n_components) < self.n_modes
        q = merge_duplicates(select_components(q, is_mode | (q.mixing.weights > _MIN_ADDED_WEIGHT)))
        # Pruned components may be replaced, but not for ever, or the fit would never stop.
        has_room = q.n_components < self.max_count and self.n_added < 2 * _MAX_ADDED
        has_budget = fit.affordable_steps(q.n_components + 1) > _STEPS_TO_CONVERGE
        if has_room and has_budget and before.misfit > 2 * fit.tolerance and before.is_valid.any():
            self.n_added += 1
            return add_component(q, before)
        return q
