"""Functions whose minima are known. Each takes one point or a batch of points."""

import numpy as np
from scipy.special import softmax
from scipy.stats import multivariate_normal, special_ortho_group

from sklearn_blr import BLRMixtureOptimizer

BOX = [(-6, 6), (-6, 6)]
# The four minima of Himmelblau's function.
MINIMA = np.array([(3, 2), (-2.805118, 3.131313), (-3.779310, -3.283186), (3.584428, -1.848127)])


def optimizer(**parameters):
    return BLRMixtureOptimizer(**{"random_state": 0} | parameters)


def himmelblau(point):
    x, y = point.T
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2


def himmelblau_gradient(point):
    x, y = point.T
    a, b = x**2 + y - 11, x + y**2 - 7
    return np.array([4 * x * a + 2 * b, 2 * a + 4 * y * b]).T


def himmelblau_hessian(point):
    x, y = point
    return np.array([[12 * x**2 + 4 * y - 42, 4 * (x + y)], [4 * (x + y), 12 * y**2 + 4 * x - 26]])


def matches(found, expected, atol=1e-5):
    """Assert that the two sets of points agree, and return each expected point's found index."""
    distances = np.abs(np.asarray(expected)[:, None] - found).max(axis=2)
    assert len(found) == len(expected)
    assert distances.min(axis=1).max() < atol
    return distances.argmin(axis=1)


class Recorder:
    """A function that records every point at which it is called."""

    def __init__(self, function):
        self.function, self.points = function, []

    def __call__(self, x):
        self.points.extend([x.copy()] if x.ndim == 1 else x.copy())
        return self.function(x)


class GaussianModes:
    """A mixture of `count` randomly rotated Gaussians in `size` dimensions."""

    def __init__(self, size, count, seed=0):
        rng = np.random.default_rng(seed)
        self.weights = np.linspace(1, 10, count) / np.linspace(1, 10, count).sum()
        self.means = rng.uniform(-8, 8, (count, size))
        self.means[:, 0] = np.linspace(-8, 8, count)
        rotations = special_ortho_group(size, seed=rng).rvs(count)
        self.covariances = rotations * rng.uniform(0.3, 1.2, (count, 1, size)) ** 2 @ rotations.mT
        self.parts = list(map(multivariate_normal, self.means, self.covariances))
        self.precisions = np.linalg.inv(self.covariances)

    def _terms(self, x):
        return np.log(self.weights) + np.column_stack([part.logpdf(x) for part in self.parts])

    def logpdf(self, x):
        return np.logaddexp.reduce(self._terms(x), axis=1)

    def gradient(self, x):
        scores = (self.means[:, None] - x) @ self.precisions
        return np.einsum("nk,knd->nd", softmax(self._terms(x), axis=1), scores)
