"""The choice of starting points, on records of minima that are built by the tests."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from sklearn_blr.search.domain import Domain
from sklearn_blr.search.function import Function
from sklearn_blr.search.minima import LocalOptima, Minima
from sklearn_blr.search.starts import Starts, distant_starts, most_isolated_first, with_local_draws


def known_minima(points, values):
    """Return a record of minima in the unit square. The values must rise from 0."""
    domain = Domain(np.zeros(2), np.ones(2), None)
    function = Function(None, domain, None, limit=0, best_value=0.0)
    optima = LocalOptima(points, values, np.ones_like(points), np.zeros(len(values), dtype=bool))
    return Minima(function, optima, tolerance=None, max_gap=None, typical=10.0)


def uniform_starts(count, rng):
    return Starts(rng.random((count, 2)), rng.uniform(1, 10, count), np.ones(count))


def test_starts_are_ordered_by_the_distance_to_a_lower_point():
    rng = np.random.default_rng(0)
    minima, starts = known_minima(rng.random((6, 2)), np.arange(6.0)), uniform_starts(200, rng)
    ordered = most_isolated_first(minima, starts)
    points = np.concatenate([minima.optima.points, starts.points])
    values = np.concatenate([minima.optima.values, starts.values])
    is_lower = values < starts.values[:, None]
    distances = np.where(is_lower, cdist(starts.points, points), np.inf).min(axis=1)
    expected = np.argsort(starts.values / distances**2)
    assert_array_equal(ordered.points, starts.points[expected])


def test_distant_starts_avoid_the_known_minima():
    rng = np.random.default_rng(0)
    minima = known_minima(np.zeros((1, 2)), np.zeros(1))
    chosen = distant_starts(minima, uniform_starts(1000, rng), 20, rng)
    assert np.linalg.norm(chosen.points, axis=1).min() > 1
    assert len(np.unique(chosen.points, axis=0)) > 10


@pytest.mark.parametrize(("isolated_fraction", "has_draws"), [(0, False), (0.5, True)])
def test_local_draws_reach_a_poor_minimum_that_is_isolated(isolated_fraction, has_draws):
    rng = np.random.default_rng(0)
    # The highest minimum lies alone. The others crowd around the best two.
    points = np.concatenate([rng.normal(0.1, 0.01, (30, 2)), [[0.8, 0.8]]])
    minima = known_minima(points, np.concatenate([[0, 0], np.linspace(1, 4, 29)]))
    draws = with_local_draws(minima, np.zeros((1024, 2)), isolated_fraction, rng)
    assert np.any(np.linalg.norm(draws - 0.8, axis=1) < 0.1) == has_draws
