"""The search: rounds of ever more starting points, until new minima have stopped coming."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import qmc

from sklearn_blr.backend import Array
from sklearn_blr.search.cooling import FUNNEL_STDS, cool, follow_funnel, least_population
from sklearn_blr.search.function import BudgetSpent
from sklearn_blr.search.minima import Ends, Minima
from sklearn_blr.search.oddities import gauge, probe_for_continuum, zoom_in
from sklearn_blr.search.polish import polish
from sklearn_blr.search.starts import Starts, rank_starts, unexplained, with_local_draws

EVALUATIONS_PER_DIMENSION = 10_000  # the default budget
_FIRST_POINTS, _MAX_POINTS, _MAX_COORDINATES = 16, 8192, 2**16
_LAST_POINTS = 256  # A round is cut to what the search still owes, but not below this.
_RANDOM_SHARE = 0.2  # of descents start anywhere, in case the ranking misleads
# Cooling's population grows, by a unit in so many descents, to so many times the least.
_DESCENTS_PER_GROWTH, _MAX_GROWTH = 8, 4
_AS_GOOD_AS_BEST = 1e-6  # of the function's spread
_REMEMBERED_FINDS = 4096
# The search ends once it has spent so many times the evaluations that its last find took.
_PATIENCE, _LEAST_EVALUATIONS, _LEAST_IN_ALL = 4, 500, 2000
# Among several basins there may be a small one, so each earns descents: these times sqrt(d).
DESCENTS_PER_MINIMUM, _MAX_EARNING = 25, 12
_DESCENT_COST = 15  # evaluations, with gradients
_SMOOTH_SHARE = 0.3  # On a smooth function, fewer of the quick descents end somewhere new.
_FUNNEL_SHARE, _FUNNEL_PAIRS = 0.2, 10  # of the budget; and for each dimension and step


@dataclass
class _Method:
    """A way down, with its account. One that overspends in a round sits out until it has repaid."""

    descend: Callable[[Starts], None]
    explains: Callable[[], Array]  # the minima whose basins it need not enter again
    cost: float  # of one descent, lately
    credit: float = 0.0
    spent: int = 0
    n_descents: int = 0
    finds: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_FINDS))

    def recent_finds(self, level: float) -> int:
        """Of minima down at `level`, in the later half of its evaluations."""
        return sum(value <= level and when >= self.spent / 2 for when, value in self.finds)


class Search:
    def __init__(self, minima: Minima, rng: np.random.Generator, descents_per_minimum: int) -> None:
        self._descents_per_minimum = descents_per_minimum
        self.minima, self.function, self.rng = minima, minima.function, rng
        self.n_rounds, self.size = 0, self.function.domain.size
        self._sequence = qmc.Sobol(self.size + 1, rng=rng)
        self._funnel_tried = False
        self._round_starts = deque([-1], maxlen=2)
        self._n_stalled, self._zoomed_at = 0, math.inf
        self._quick = _Method(
            self._descend_quickly,
            lambda: np.ones_like(minima.ends.settled),
            _DESCENT_COST * (1 if self.function.has_gradient else self.size + 1),
        )
        self._thorough = _Method(
            self._descend_thoroughly,
            lambda: minima.ends.settled | minima.at_level(minima.best),
            150 * self.size,
        )

    @property
    def _still_owed(self) -> float:
        """The evaluations to spend before the search may end, if nothing new comes."""
        minima = self.minima
        is_featureless = not minima.typical > minima.best or not minima.ends.values.size
        least = EVALUATIONS_PER_DIMENSION if is_featureless else _LEAST_EVALUATIONS
        n_earning = min(minima.good.values.size, _MAX_EARNING)
        n_descents = n_earning * self._descents_per_minimum * math.sqrt(self.size)
        price = _DESCENT_COST * (1 if self.function.has_gradient else math.sqrt(self.size + 1))
        enough = max(
            _PATIENCE * minima.last_find,
            least * self.size,
            _LEAST_IN_ALL,
            n_descents * price,
        )
        is_dry = self._round_starts[0] >= minima.last_find
        return enough - self.function.n_values if is_dry else math.inf

    @property
    def is_exhausted(self) -> bool:
        """Whether new minima have stopped coming."""
        return self._still_owed <= 0

    def run_round(self, reserve: int) -> bool:
        """Leave so many evaluations. True if another round is both wanted and affordable."""
        is_affordable = False
        self._round_starts.append(self.function.n_values)
        with self.function.reserving(reserve), suppress(BudgetSpent), np.errstate(all="ignore"):
            self._round()
            is_affordable = self.function.remaining > 0
        self.n_rounds += 1
        return is_affordable and not self.is_exhausted

    def _round(self) -> None:
        minima, function, start = self.minima, self.function, self.function.domain.start
        descending = max(2, self.size / 2)  # evaluations for each point
        wanted = min(
            _FIRST_POINTS * self.size << min(self.n_rounds, 20),
            _MAX_POINTS,
            _MAX_COORDINATES // self.size,
            max(function.remaining // 4, 1),
            int(np.clip(2 * self._still_owed / (1 + descending), _LAST_POINTS, _MAX_POINTS)),
        )
        uniform = self._sequence.random(1 << wanted.bit_length() - 1)
        points = with_local_draws(minima, function.domain.spread(uniform), self.rng)
        if start is not None and not self.n_rounds:
            points[0] = start
        values = function.values(points)
        gauge(minima, values)
        promising, anywhere = rank_starts(points, values)
        if start is not None and not self.n_rounds and math.isfinite(values[0]):
            # Exactly on an axis of symmetry, a descent could end on a saddle.
            nudged = function.domain.reflect(start + 1e-9 * self.rng.standard_normal(self.size))[0]
            first = self._thorough if minima.noise else self._quick
            first.descend(Starts(nudged[None, :], values[:1], anywhere.stds[:1] / 10))

        allowance = len(points) * descending
        share = self._thorough_share()
        self._spend(self._quick, (1 - share) * allowance, promising, anywhere)
        self._follow_steepness()
        self._try_funnel()
        self._spend(self._thorough, share * allowance, promising, anywhere)
        if minima.last_find > self._round_starts[-1] or not self.n_rounds:
            probe_for_continuum(minima, self.rng)

    def _thorough_share(self) -> float:
        """Evaluations go to the method that has lately found the best minima more cheaply."""
        if self.minima.noise:
            return 1.0
        is_smooth = (
            self.minima.ends.values.size + self._n_stalled < _SMOOTH_SHARE * self._quick.n_descents
        )
        if self.n_rounds < (4 if is_smooth else 2):
            return 0.0
        level = self.minima.best + _AS_GOOD_AS_BEST * self.minima.spread
        # When neither finds anything, the thorough one is the likelier to, if there is ruggedness.
        hope = 0.01 if is_smooth else 0.5
        quick, thorough = (
            (method.recent_finds(level) + prior) / (method.spent + 100 * self.size)
            for method, prior in ((self._quick, 0.1), (self._thorough, hope))
        )
        return min(max(thorough / (quick + thorough), 0.1), 0.9)

    def _spend(
        self, method: _Method, allowance: float, promising: Starts, anywhere: Starts
    ) -> None:
        function, minima = self.function, self.minima
        method.credit = min(method.credit, allowance) + allowance
        haste = 1  # While all starts prove to lie in known basins, more are tested at once.
        # A small rest waits for the next round, since a small batch is as slow as a large one.
        while method.credit > allowance / 4 and len(anywhere.values):
            before, known = function.n_values, minima.ends.values
            affordable = min(max(method.credit, 2 * method.cost), function.remaining / 2)
            count = max(
                int(min(affordable / method.cost, 256 / self.size, 2 + method.n_descents)), 1
            )
            n_random = self.rng.binomial(count, _RANDOM_SHARE) if len(promising.values) else count
            n_tested = (count - n_random) * haste
            chosen = unexplained(minima, promising.where(slice(n_tested)), method.explains())
            promising = promising.where(slice(n_tested, None))
            haste = 1 if len(chosen.values) else min(4 * haste, _MAX_POINTS)
            extra = anywhere.where(self.rng.integers(len(anywhere.values), size=n_random))
            if not len(chosen.values) and len(promising.values):
                extra = extra.where(slice(0))
            starts = Starts._make(map(np.concatenate, zip(chosen, extra, strict=True)))
            if len(starts.values):
                tested = function.n_values
                method.descend(starts)
                method.cost = (
                    method.cost + max(function.n_values - tested, 1) / len(starts.values)
                ) / 2
                method.n_descents += len(starts.values)
                if function.n_values == tested:
                    raise BudgetSpent
            method.credit -= function.n_values - before
            method.spent += function.n_values - before
            if minima.last_find > before:
                new = Counter(minima.ends.values.tolist()) - Counter(known.tolist())
                method.finds.extend((method.spent, value) for value in new.elements())

    def _descend_quickly(self, starts: Starts) -> None:
        minima = self.minima
        ends = polish(minima, starts.points, starts.stds)
        minima.add(ends.where(ends.settled), cooled=False)
        self._n_stalled += int(np.sum(~ends.settled))
        # Where gradients fail, the rule does not need them. It is too dear for every such end.
        stalled = ends.where(~ends.settled & (ends.values <= minima.best + 1e-3 * minima.spread))
        if len(stalled.values):
            lowest = stalled.where(stalled.values.argmin(keepdims=True))
            self._cool(lowest.points, starts.stds.min() / 10, least_population(self.size))

    def _descend_thoroughly(self, starts: Starts) -> None:
        growth = min(1 + self._thorough.n_descents / _DESCENTS_PER_GROWTH, _MAX_GROWTH)
        n_points = int(least_population(self.size) * growth ** self.rng.random())
        self._cool(starts.points, starts.stds, n_points)

    def _cool(self, points: Array, stds: Array, n_points: int) -> None:
        minima = self.minima
        ends = cool(minima, points, stds, n_points, self.rng)
        if minima.noise:
            minima.add(ends._replace(values=self.function.values(ends.points)), cooled=True)
            return
        for index in np.flatnonzero(ends.values <= minima.cut):
            reach = float(np.linalg.norm(ends.widths[index])) * math.sqrt(1e-6 * minima.spread)
            finer = polish(minima, ends.points[[index]], np.array([reach]), to_known=True)
            if len(finer.values):
                ends.points[index], ends.values[index] = finer.points[0], finer.values[0]
        minima.add(ends, cooled=True)

    def _follow_steepness(self) -> None:
        minima, function = self.minima, self.function
        while function.best_value < self._zoomed_at and not minima.noise:
            self._zoomed_at = function.best_value - 1e-3 * abs(function.best_value)
            if not zoom_in(minima, self.rng):
                return
            minima.ends, minima.continua = Ends.none(self.size), []
            best = function.best_point[None, :], np.array([function.best_value])
            self._descend_quickly(Starts(*best, np.array([minima.zoom]) / 10))

    def _try_funnel(self) -> None:
        """Once, when the minima prove to be many."""
        function, minima = self.function, self.minima
        many = minima.ends.values.size >= max(8, self._quick.n_descents / 2)
        if self._funnel_tried or not many or minima.window:
            return
        self._funnel_tried = True
        affordable = int(_FUNNEL_SHARE * function.limit) // (2 * FUNNEL_STDS.size)
        if (n_pairs := min(affordable, _FUNNEL_PAIRS * self.size)) >= self.size:
            bottom = follow_funnel(function, n_pairs, self.rng)
            self._cool(bottom, FUNNEL_STDS[-1:], least_population(self.size))

    def finish(self) -> bool:
        """Make sure that the lowest point seen is on the list. True if it is a minimum."""
        minima, function = self.minima, self.function
        if minima.noise:
            return bool(minima.ends.values.size)
        with suppress(BudgetSpent):
            if not minima.at_level(minima.best).any():
                ends = polish(minima, function.best_point[None, :], np.array([1e-3]), to_known=True)
                minima.add(ends.where(ends.settled), cooled=False)
            if not minima.at_level(minima.best).any():
                self._cool(
                    function.best_point[None, :], np.array([1e-3]), least_population(self.size)
                )
        return bool(minima.at_level(minima.best).any())
