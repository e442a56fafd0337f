"""The mixture closest to a density: one component for each mode, then more where it falls short."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from sklearn_blr.backend.caller import warn_caller
from sklearn_blr.families.mixture import Categorical, GaussianMixture, Gaussians
from sklearn_blr.loop import Report
from sklearn_blr.mixture import Mixture, mass_within
from sklearn_blr.search.domain import Domain
from sklearn_blr.search.function import Function
from sklearn_blr.search.joint import JointFit, Look, joint_rate
from sklearn_blr.search.minima import Ends, Minima
from sklearn_blr.search.outcome import (
    has_escaped,
    publish,
    require_finite_value,
    warn_if_noisy,
)
from sklearn_blr.search.polish import polish
from sklearn_blr.search.request import Options
from sklearn_blr.search.rounds import DESCENTS_PER_MINIMUM, EVALUATIONS_PER_DIMENSION, Search
from sklearn_blr.search.sites import least_points
from sklearn_blr.search.upkeep import evenly_weighted, selected, with_newcomer, without_twins
from sklearn_blr.search.widths import laplace_mixture

_MAX_STEPS, _N_AVERAGED, _FIRST_STEPS = 400, 20, 60
_MISFIT, _LEAST_TOTAL = 0.05, 256
_MAX_MODES, _MAX_NEWCOMERS = 256, 20
_UPKEEP_EVERY, _STEPS_TO_SETTLE = 5, 50
_CLEARLY_BETTER = 1.0  # nats
_IDLE_WEIGHT, _NEGLIGIBLE_LOG_WEIGHT = 1e-4, -20.0


def default_budget(n_dimensions: int, *, gradients: bool) -> int:
    """The search's, and enough for the fit to grow."""
    n_points = least_points(n_dimensions, gradients=gradients)
    return EVALUATIONS_PER_DIMENSION * n_dimensions + max(150_000, 500 * n_points)


def approximate(function: Function, options: Options, report: Report) -> Mixture:
    temperature, size = options.temperature or 1.0, function.domain.size
    # A mode this far down has no mass, even if it is twenty times as wide along every axis.
    minima = Minima(function, Ends.none(size), None, window=(20 + 3 * size) * temperature)
    fit = JointFit(
        function,
        floor=0.0,
        temperature=temperature,
        rate=joint_rate(options.learning_rate),
        tolerance=_MISFIT if options.tol is None else options.tol,
        learn_weights=options.learn_weights is not False,
        least_total=_LEAST_TOTAL,
        rng=options.rng,
        report=report,
    )
    with np.errstate(all="ignore"):
        if options.n_components == 1 and function.domain.start is not None:
            q, is_complete = _from_start(fit, minima), True
        else:
            q, is_complete = _from_modes(fit, minima, options.n_components)
            q = _better(fit, q, _broad(function.domain))
        fit.floor, count = function.best_value, len(q.shares.weights)
        q = q if fit.learn_weights else evenly_weighted(q)
        if not (n_steps := fit.affordable_steps(count)):
            raise ValueError(
                f"maxfev={function.limit} leaves too few evaluations to fit a mixture: one step "
                f"takes {count * fit.n_points(count)}. Raise it, or lower n_components."
            )
        most = min(options.n_components or math.inf, count + _MAX_NEWCOMERS * fit.learn_weights)
        upkeep = _Upkeep(fit, count, most)
        max_steps = options.max_iter or _MAX_STEPS
        n_averaged = min(_N_AVERAGED, n_steps // 3)
        look, excess, converged = fit.settle(q, max_steps, n_averaged, revise=upkeep)
        _require_finite_mass(function, look.q)
        inside = mass_within(look.q.components, function.domain.low, function.domain.high)
        order = np.argsort(-look.q.shares.weights * inside, kind="stable")
        mixture = publish(
            function,
            selected(look.q, order),
            excess[order],
            temperature,
            learn_weights=fit.learn_weights,
            converged=converged and is_complete,
        )
    warn_if_noisy(minima)
    if not converged:
        limit = "max_iter" if fit.affordable_steps(len(order)) > 1 else "maxfev"
        warn_caller(f"The mixture was still improving. Raise {limit}.", ConvergenceWarning)
    elif not is_complete:
        warn_caller(
            "New modes were still coming when the search ended, so some may be missing. Raise "
            "maxfev, or narrow the bounds.",
            ConvergenceWarning,
        )
    return mixture


def _require_finite_mass(function: Function, q: GaussianMixture | None = None) -> None:
    require_finite_value(function)
    domain = function.domain
    is_endless = q is not None and np.any(
        ~domain.bounded & (q.components.stds > domain.widest / 100)
    )
    if is_endless or has_escaped(function):
        raise ValueError(
            "log_density does not fall off in every direction, so it has no finite integral. "
            "Check its sign, add a prior, or give bounds."
        )


def _from_modes(fit: JointFit, minima: Minima, most: int | None) -> tuple[GaussianMixture, bool]:
    """Also tells whether new modes had stopped coming."""
    function, size = fit.function, fit.function.domain.size
    search = Search(minima, fit.rng, 3 * DESCENTS_PER_MINIMUM)  # A missed mode skews every weight.
    reserve = function.limit // 2
    while search.run_round(reserve):
        if function.best_point is not None and has_escaped(function):
            break
    _require_finite_mass(function)
    with function.reserving(reserve * 3 // 4):
        search.finish()
        q, _ = laplace_mixture(function, minima.shortlist(_MAX_MODES), fit.temperature, fit.rng)
    order = np.argsort(-q.shares.log_weights, kind="stable")[:most]
    order = order[q.shares.log_weights[order] > _NEGLIGIBLE_LOG_WEIGHT]
    # In many dimensions the search's own rule, which is meant for rugged functions, asks for more.
    is_complete = search.is_exhausted or function.n_values > 2 * minima.last_find + 100 * size
    return without_twins(selected(q, order)), is_complete


def _from_start(fit: JointFit, minima: Minima) -> GaussianMixture:
    """A unit Gaussian at `x0` finds its way. If the mass is far off, a descent takes it there."""
    function, q = fit.function, _broad(fit.function.domain)
    if (n_steps := min(fit.affordable_steps(1) // 3, _FIRST_STEPS)) < 1:
        return q
    look, _, settled = fit.settle(q, n_steps, 0)
    if settled and look.counted.any():
        return look.q
    with function.reserving(function.remaining // 2):
        start = q.components.means[0] if function.best_point is None else function.best_point
        minima.typical = function.best_value + (minima.window or 0.0)
        ends = polish(minima, start[None], np.array([0.1]), to_known=True)
        _require_finite_mass(function)
        if not ends.values.size:
            return look.q
        return _better(fit, laplace_mixture(function, ends, fit.temperature, fit.rng)[0], look.q)


def _broad(domain: Domain) -> GaussianMixture:
    mean = domain.center if domain.start is None else domain.start
    stds = np.minimum(1 / domain.scale, domain.widest / 2)
    return GaussianMixture(Gaussians(mean[None], np.diag(stds)[None]), Categorical(np.zeros(1)))


def _better(fit: JointFit, peaks: GaussianMixture, other: GaussianMixture) -> GaussianMixture:
    """The highest peaks may be spikes with next to no mass, as in the neck of a funnel."""
    if fit.affordable_steps(len(peaks.shares.weights)) < 4:
        return peaks
    sharp, broad = fit.look(peaks), fit.look(other)
    is_better = broad.counted.any() and broad.free_energy < sharp.free_energy - _CLEARLY_BETTER
    return other if is_better else peaks


@dataclass
class _Upkeep:
    """The first `n_modes` components are kept however light they are."""

    fit: JointFit
    n_modes: int
    most: float
    n_added: int = 0

    def __call__(self, look: Look, q: GaussianMixture) -> GaussianMixture:
        fit = self.fit
        if fit.n_steps % _UPKEEP_EVERY or not fit.learn_weights:
            return q
        is_mode = np.arange(len(q.shares.weights)) < self.n_modes
        q = without_twins(selected(q, is_mode | (q.shares.weights > _IDLE_WEIGHT)))
        count = len(q.shares.weights)
        has_room = count < self.most and self.n_added < 2 * _MAX_NEWCOMERS
        can_pay = fit.affordable_steps(count + 1) > _STEPS_TO_SETTLE
        if has_room and can_pay and look.misfit > 2 * fit.tolerance and look.counted.any():
            self.n_added += 1
            return with_newcomer(q, look)
        return q
