"""The multistart search: rounds of ever more starting points, until no new minima are found.

Each round evaluates a batch of points, and descends from the promising ones. Two methods of descent
share the round's evaluations: local refinement, which is cheap on smooth functions, and the
evolution strategy, which copes with rugged and noisy ones.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import qmc

from sklearn_blr.backend import Array
from sklearn_blr.search.diagnostics import estimate_scale_and_noise, probe_for_continuum, zoom_in
from sklearn_blr.search.evolution_strategy import (
    Gaussians,
    evolve,
    isotropic_gaussians,
    min_population,
)
from sklearn_blr.search.function import BudgetSpent
from sklearn_blr.search.funnel import FUNNEL_PAIRS, N_FUNNEL_STEPS, follow_funnel
from sklearn_blr.search.local_refinement import refine
from sklearn_blr.search.minima import SIMILAR_VALUE, LocalOptima, Minima
from sklearn_blr.search.starts import (
    Starts,
    distant_starts,
    most_isolated_first,
    outside_known_basins,
    random_starts,
    rank_starts,
    with_local_draws,
)

# The default budget, in evaluations for each variable. Easy functions stop long before it.
EVALUATIONS_PER_DIMENSION = 10_000

# The first round's points for each variable. Rounds then double, so an easy function stays cheap.
_FIRST_POINTS = 16
# The most points in a round, which bounds the time spent on finding nearest neighbours.
_MAX_POINTS = 8192
# The most points times variables in a round, because that time also grows with the dimension.
_MAX_COORDINATES = 2**16
# A round shrinks to what the stopping rule still requires, but not below this many points.
_MIN_LAST_POINTS = 256

# The fraction of descents that start at random points, in case the ranking of starts misleads.
_RANDOM_FRACTION = 0.2
# A method that seeks funnels starts far from the known minima instead, with this fraction for each
# variable. In more dimensions, more of the promising starts lie on the slopes of the widest basins.
_DISTANT_FRACTION = 0.05
# That fraction is at most this, so that the promising starts are still tried.
_MAX_DISTANT_FRACTION = 0.5
# The most descents times variables in one batch. A descent avoids only the minima that earlier
# batches have found, so a larger batch would repeat more work.
_MAX_BATCH_COORDINATES = 256
# The assumed number of steps in a local refinement, before any has been measured.
_REFINEMENT_STEPS = 15
# The assumed evaluations of an evolution strategy for each variable, before any has been measured.
_EVOLUTION_COST = 150
# Larger populations smooth out more local minima, but cost more. The largest population grows by
# one minimal population in this many descents.
_DESCENTS_PER_GROWTH = 8
# The largest population, as a multiple of the minimal one.
_MAX_GROWTH = 4
# The first step from a point that should already be near a minimum, in unit coordinates.
_SHORT_STEP = 1e-3

# A function counts as smooth if less than this fraction of local refinements end somewhere new.
_SMOOTH_FRACTION = 0.3
# A method is credited for the minima within this fraction of `Minima.value_scale` of the best.
_AS_GOOD_AS_BEST = 1e-6
# The number of discoveries that are remembered for each method, which bounds the memory.
_MAX_DISCOVERIES = 4096
# Each method gets at least this share of a round's evaluations, so that it can prove itself again.
_MIN_SHARE = 0.1

# The search continues until it has spent this many times the evaluations of its last discovery.
# More would find rarer minima, at a proportional cost on every function.
_PATIENCE = 4
# The fewest evaluations for each variable, because one early discovery says little about the rest.
_MIN_EVALUATIONS_PER_DIMENSION = 500
# The fewest evaluations in all, which matters with fewer than four variables.
_MIN_EVALUATIONS = 2000
# Among several basins there may be a small one. Each good minimum therefore requires the cost of
# this many descents, times the square root of the dimension.
DESCENTS_PER_MINIMUM = 25
# At most this many minima count in that requirement, so that it cannot consume every budget.
_MAX_COUNTED_MINIMA = 12

# `follow_funnel` is tried once this many minima are known. With fewer, it has nothing to smooth.
_MIN_FUNNEL_MINIMA = 8
# The largest share of the budget for `follow_funnel`, which is wasted if there is no funnel.
_FUNNEL_SHARE = 0.2


@dataclass
class _Method:
    """A method of descent, with the record of what it has spent and found."""

    descend: Callable[[Starts], None]
    # Returns a mask of the minima whose basins this method need not enter again.
    known_basins: Callable[[], Array]
    # Whether its starts are chosen to reach new funnels, and not the next lowest minima.
    seeks_funnels: bool
    # A moving average of the evaluations that one descent takes.
    cost: float
    # The evaluations that it may still spend. Overspending is deducted from later rounds.
    credit: float = 0.0
    spent: int = 0
    n_descents: int = 0
    # For each new minimum, the evaluations that this method had spent by then, and the value.
    discoveries: deque[tuple[int, float]] = field(
        default_factory=lambda: deque(maxlen=_MAX_DISCOVERIES)
    )

    def n_recent_discoveries(self, level: float) -> int:
        """Count the minima up to `level` that the later half of its evaluations have found."""
        return sum(value <= level and spent >= self.spent / 2 for spent, value in self.discoveries)


class Search:
    """The state of a multistart search, which records what it finds in `minima`."""

    def __init__(self, minima: Minima, rng: np.random.Generator, descents_per_minimum: int) -> None:
        self.minima = minima
        self.function = minima.function
        self.rng = rng
        self.size = self.function.domain.size
        self.n_rounds = 0
        self._descents_per_minimum = descents_per_minimum
        self._sobol = qmc.Sobol(self.size + 1, rng=rng)
        self._has_tried_funnel = False
        # The evaluations that had been spent at the start of each of the last two rounds.
        self._round_starts = deque([-1], maxlen=2)
        # The number of local refinements that stopped without converging.
        self._n_stalled = 0
        # Steepness is tested again once the best value is below this.
        self._next_zoom_value = math.inf
        self._refinement = _Method(
            descend=self._descend_by_refinement,
            known_basins=lambda: np.ones_like(minima.optima.evolved),
            seeks_funnels=False,
            cost=_REFINEMENT_STEPS * (1 if self.function.has_gradient else self.size + 1),
        )
        self._evolution = _Method(
            descend=self._descend_by_evolution,
            known_basins=minima.not_worth_evolving,
            # A density needs all of its heavy modes, and not only the highest of each funnel.
            seeks_funnels=not minima.max_gap,
            cost=_EVOLUTION_COST * self.size,
        )

    @property
    def _evaluations_to_go(self) -> float:
        """The evaluations that the stopping rule still requires, if nothing new is found.

        The number is infinite until two rounds have passed without a discovery.
        """
        minima = self.minima
        if self._round_starts[0] < minima.last_discovery:
            return math.inf
        # A function that has looked constant so far may have a narrow well anywhere.
        is_featureless = not minima.typical > minima.best or not minima.optima.values.size
        per_dimension = (
            EVALUATIONS_PER_DIMENSION if is_featureless else _MIN_EVALUATIONS_PER_DIMENSION
        )
        n_counted = min(minima.good.values.size, _MAX_COUNTED_MINIMA)
        n_descents = n_counted * self._descents_per_minimum * math.sqrt(self.size)
        cost = _REFINEMENT_STEPS * (1 if self.function.has_gradient else math.sqrt(self.size + 1))
        required = max(
            _PATIENCE * minima.last_discovery,
            per_dimension * self.size,
            _MIN_EVALUATIONS,
            n_descents * cost,
        )
        return required - self.function.n_values

    @property
    def is_complete(self) -> bool:
        """Whether the search has gone on long enough without finding a new minimum."""
        return self._evaluations_to_go <= 0

    def run_round(self, reserve: int) -> bool:
        """Run one round, and leave `reserve` evaluations. Return True if another should follow."""
        has_budget = False
        self._round_starts.append(self.function.n_values)
        with self.function.reserving(reserve), suppress(BudgetSpent), np.errstate(all="ignore"):
            self._round()
            has_budget = self.function.remaining > 0
        self.n_rounds += 1
        return has_budget and not self.is_complete

    def _round(self) -> None:
        """Evaluate a batch of points, and share the descents from them between the two methods."""
        minima, function = self.minima, self.function
        start = function.domain.start if self.n_rounds == 0 else None
        # Descents cost more in more dimensions, so they get more evaluations for each point.
        descent_evaluations = max(2, self.size / 2)
        uniform = self._sobol.random(self._batch_size(descent_evaluations))
        # Isolated minima matter on a rugged function, where the evolution strategy's share is high.
        isolated_fraction = self._evolution_share() / 2 if self._evolution.seeks_funnels else 0.0
        points = function.domain.starting_points(uniform)
        points = with_local_draws(minima, points, isolated_fraction, self.rng)
        if start is not None:
            points[0] = start
        values = function.values(points)
        estimate_scale_and_noise(minima, values)
        promising, all_starts = rank_starts(points, values)
        if start is not None and math.isfinite(values[0]):
            # From exactly on an axis of symmetry, a descent could end on a saddle point.
            nudged, _ = function.domain.reflect(start + 1e-9 * self.rng.standard_normal(self.size))
            method = self._evolution if minima.noise else self._refinement
            # Small first steps keep this descent in the basin of the user's x0.
            method.descend(Starts(nudged[None, :], values[:1], all_starts.stds[:1] / 10))

        allowance = len(points) * descent_evaluations
        share = self._evolution_share()
        self._run_descents(self._refinement, (1 - share) * allowance, promising, all_starts)
        self._zoom_while_steep()
        self._try_funnel()
        self._run_descents(self._evolution, share * allowance, promising, all_starts)
        if minima.last_discovery > self._round_starts[-1] or not self.n_rounds:
            probe_for_continuum(minima, self.rng)

    def _batch_size(self, descent_evaluations: float) -> int:
        """Return the number of points for this round, a power of two as Sobol points require."""
        to_finish = 2 * self._evaluations_to_go / (1 + descent_evaluations)
        limit = min(
            _FIRST_POINTS * self.size << min(self.n_rounds, 20),
            _MAX_POINTS,
            _MAX_COORDINATES // self.size,
            # Most of the remaining budget is left for the descents.
            max(self.function.remaining // 4, 1),
            int(np.clip(to_finish, _MIN_LAST_POINTS, _MAX_POINTS)),
        )
        return 1 << (limit.bit_length() - 1)

    def _evolution_share(self) -> float:
        """Return the evolution strategy's share of this round's evaluations for descents.

        The shares follow the rates at which the two methods have recently found the best minima.
        """
        minima = self.minima
        if minima.noise:
            return 1.0
        n_outcomes = minima.optima.values.size + self._n_stalled
        is_smooth = n_outcomes < _SMOOTH_FRACTION * self._refinement.n_descents
        # The first rounds are too small to pay for an evolution strategy.
        if self.n_rounds < (4 if is_smooth else 2):
            return 0.0
        level = minima.best + _AS_GOOD_AS_BEST * minima.value_scale

        def discovery_rate(method: _Method, prior_count: float) -> float:
            prior_evaluations = 100 * self.size
            count = method.n_recent_discoveries(level) + prior_count
            return count / (method.spent + prior_evaluations)

        # The prior counts decide when neither method finds anything. They favour local refinement
        # on a smooth function, and the evolution strategy on a rugged one.
        refinement = discovery_rate(self._refinement, 0.1)
        evolution = discovery_rate(self._evolution, 0.01 if is_smooth else 0.5)
        return min(max(evolution / (refinement + evolution), _MIN_SHARE), 1 - _MIN_SHARE)

    def _run_descents(
        self, method: _Method, allowance: float, promising: Starts, all_starts: Starts
    ) -> None:
        """Spend about `allowance` evaluations on batches of descents by one method."""
        function, minima = self.function, self.minima
        method.credit = min(method.credit, allowance) + allowance
        exploring_fraction = _RANDOM_FRACTION
        if method.seeks_funnels and allowance:
            promising = most_isolated_first(minima, promising)
            exploring_fraction = min(_DISTANT_FRACTION * self.size, _MAX_DISTANT_FRACTION)
        # While all tested starts lie in known basins, more of them are tested at once.
        test_factor = 1
        # A small remainder waits for the next round, as a small batch is as slow as a large one.
        while method.credit > allowance / 4 and len(all_starts.values):
            spent_before = function.n_values
            values_before = minima.optima.values
            count = self._n_descents_in_batch(method)
            n_exploring = count
            if len(promising.values):
                n_exploring = self.rng.binomial(count, exploring_fraction)
            n_tested = (count - n_exploring) * test_factor
            tested = promising.select(slice(n_tested))
            promising = promising.select(slice(n_tested, None))
            chosen = outside_known_basins(minima, tested, method.known_basins())
            test_factor = 1 if len(chosen.values) else min(4 * test_factor, _MAX_POINTS)
            if method.seeks_funnels:
                exploring = distant_starts(minima, all_starts, n_exploring, self.rng)
            else:
                exploring = random_starts(all_starts, n_exploring, self.rng)
                # Random starts wait while the test rejects promising ones, or they would crowd out
                # the promising starts that remain.
                if len(promising.values) and not len(chosen.values):
                    exploring = exploring.select(slice(0))
            starts = Starts._make(map(np.concatenate, zip(chosen, exploring, strict=True)))
            if len(starts.values):
                self._descend(method, starts)
            method.credit -= function.n_values - spent_before
            method.spent += function.n_values - spent_before
            if minima.last_discovery > spent_before:
                new = Counter(minima.optima.values.tolist()) - Counter(values_before.tolist())
                method.discoveries.extend((method.spent, value) for value in new.elements())

    def _n_descents_in_batch(self, method: _Method) -> int:
        """Return how many descents to start together. Early batches are small, to learn costs."""
        evaluations = min(max(method.credit, 2 * method.cost), self.function.remaining / 2)
        limit = min(
            evaluations / method.cost, _MAX_BATCH_COORDINATES / self.size, 2 + method.n_descents
        )
        return max(int(limit), 1)

    def _descend(self, method: _Method, starts: Starts) -> None:
        """Run one batch of descents, and update the method's cost."""
        spent_before = self.function.n_values
        method.descend(starts)
        n_evaluations = self.function.n_values - spent_before
        method.cost = (method.cost + max(n_evaluations, 1) / len(starts.values)) / 2
        method.n_descents += len(starts.values)
        if not n_evaluations:
            raise BudgetSpent

    def _descend_by_refinement(self, starts: Starts) -> None:
        minima = self.minima
        optima, converged, _ = refine(minima, starts.points, starts.stds)
        minima.add(optima.select(converged))
        self._n_stalled += int(np.sum(~converged))
        # The evolution strategy can continue where gradients fail. It is expensive, so it continues
        # only the lowest stalled descent, and only if that is near the best value.
        is_near_best = optima.values <= minima.best + SIMILAR_VALUE * minima.value_scale
        stalled = optima.select(~converged & is_near_best)
        if len(stalled.values):
            lowest = stalled.select(stalled.values.argmin(keepdims=True))
            self._evolve(isotropic_gaussians(lowest.points, starts.stds.min() / 10))

    def _descend_by_evolution(self, starts: Starts) -> None:
        growth = min(1 + self._evolution.n_descents / _DESCENTS_PER_GROWTH, _MAX_GROWTH)
        self._evolve(isotropic_gaussians(starts.points, starts.stds), growth ** self.rng.random())

    def _evolve(self, gaussians: Gaussians, growth: float = 1.0) -> None:
        """Run the evolution strategy, refine its good results locally, and record all of them.

        The population is `growth` times the minimal one.
        """
        minima = self.minima
        optima = evolve(minima, gaussians, int(growth * min_population(self.size)), self.rng)
        if minima.noise:
            # The lowest of many noisy values is biased, so each point is evaluated afresh.
            minima.add(optima._replace(values=self.function.values(optima.points)))
            return
        # The first step goes about as far as the function takes to rise by a negligible amount.
        step_in_widths = math.sqrt(_AS_GOOD_AS_BEST * minima.value_scale)
        (good,) = np.nonzero(optima.values <= minima.good_threshold)
        if good.size:
            max_step = np.linalg.norm(optima.widths[good], axis=1) * step_in_widths
            refined = refine(minima, optima.points[good], max_step, keep_known=True)
            optima.points[good[refined.starts]] = refined.optima.points
            optima.values[good[refined.starts]] = refined.optima.values
        minima.add(optima)

    def _zoom_while_steep(self) -> None:
        """Shrink the scale of a steep function, and restart the list from its best point."""
        minima, function = self.minima, self.function
        while function.best_value < self._next_zoom_value and not minima.noise:
            # The test costs evaluations, so it is repeated only after a gain of 0.1%.
            self._next_zoom_value = function.best_value - 1e-3 * abs(function.best_value)
            if not zoom_in(minima, self.rng):
                return
            minima.optima = LocalOptima.empty(self.size)
            minima.continuum_values = []
            point, value = function.best_point[None, :], np.array([function.best_value])
            self._descend_by_refinement(Starts(point, value, np.array([minima.zoom_radius]) / 10))

    def _try_funnel(self) -> None:
        """Follow the function's overall shape, once, when most descents end at a new minimum.

        A density is left out, because all of its heavy modes are needed, not only the highest.
        """
        function, minima = self.function, self.minima
        required = max(_MIN_FUNNEL_MINIMA, self._refinement.n_descents / 2)
        if self._has_tried_funnel or minima.optima.values.size < required or minima.max_gap:
            return
        self._has_tried_funnel = True
        affordable_pairs = int(_FUNNEL_SHARE * function.limit) // (2 * N_FUNNEL_STEPS)
        n_pairs = min(affordable_pairs, FUNNEL_PAIRS * self.size)
        if n_pairs >= max(self.size, 2):
            # The largest population continues, because the function may be rugged at every scale.
            self._evolve(follow_funnel(function, n_pairs, self.rng), _MAX_GROWTH)

    def finish(self) -> bool:
        """Descend from the lowest point seen, if need be. Return True if that gives a minimum."""
        minima, function = self.minima, self.function
        if minima.noise:
            return bool(minima.optima.values.size)
        step = np.array([_SHORT_STEP])
        with suppress(BudgetSpent):
            if not minima.at_level(minima.best).any():
                start = function.best_point[None, :]
                optima, converged, _ = refine(minima, start, step, keep_known=True)
                minima.add(optima.select(converged))
            if not minima.at_level(minima.best).any():
                self._evolve(isotropic_gaussians(function.best_point[None, :], step))
        return bool(minima.at_level(minima.best).any())
