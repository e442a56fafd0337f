"""Find the bottom of a funnel: an overall shape that is covered with local minima.

The method is natural gradient descent on the function convolved with a Gaussian. The convolution
averages out the local minima. The Gaussian learns its mean and its shape from the ranks of the
values, as in xNES (Glasmachers et al., 2010). Its volume shrinks on a fixed schedule, because
adapting the step size would narrow it around a local minimum too early.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.stats import rankdata

from sklearn_blr.backend import Array
from sklearn_blr.rule import Natural
from sklearn_blr.search.evolution_strategy import Gaussians, isotropic_gaussians
from sklearn_blr.search.function import Function

# The number of steps. The shape needs dozens of them to learn axes that differ a hundredfold.
N_FUNNEL_STEPS = 100
# The pairs of points for each variable and step, if the budget allows. More pairs average out more
# of the local minima.
FUNNEL_PAIRS = 10
# The first and last standard deviation, in unit coordinates, as a geometric mean over the axes.
# The first covers the domain. The last is narrower than the local minima of most functions.
_FIRST_STD, _LAST_STD = 0.3, 0.003
# The error of the last mean, in standard deviations. The result is this narrow, so that a descent
# from it stays in the basin of the mean.
_MEAN_ERROR = 0.1
# The mean's step on a linear function, as a fraction of a typical point's distance from the mean.
# Longer steps are noisier, and shorter ones fall behind as the Gaussian narrows.
_MEAN_RATE = 0.17
# The shape's rate. Standardised ranks of a parabola have a Hessian of about sqrt(2 / d), so this
# removes about 60% of a small error in the shape in each step, in ten dimensions.
_SHAPE_RATE = 1.4


def follow_funnel(function: Function, n_pairs: int, rng: np.random.Generator) -> Gaussians:
    """Return one narrow Gaussian at the bottom of the function's overall shape.

    Each step evaluates `n_pairs` antithetic pairs of points, and needs at least two pairs.
    """
    domain = function.domain
    gaussian = isotropic_gaussians(domain.center[None, :], np.array([_FIRST_STD]))
    shrinkage = np.array([(_LAST_STD / _FIRST_STD) ** (1 / N_FUNNEL_STEPS)])
    for _ in range(N_FUNNEL_STEPS):
        z = rng.standard_normal((n_pairs, domain.size))
        points, _ = domain.reflect(gaussian.points(np.concatenate([z, -z])))
        ranks = rankdata(function.values(points)).reshape(2, n_pairs)
        if np.ptp(ranks):
            gaussian = _step(gaussian, z, (ranks - ranks.mean()) / ranks.std())
        gaussian = gaussian.scaled(shrinkage)
    return gaussian.scaled(np.array([_MEAN_ERROR]))


def _step(gaussian: Gaussians, z: Array, losses: Array) -> Gaussians:
    """Move the Gaussian downhill, and narrow it along its most curved axes.

    `losses`, ``(2, n)``, are the standardised ranks at the whitened points `z`, ``(n, d)``, and at
    ``-z``. By Stein's lemma, their differences give the expected gradient, and their sums the
    expected Hessian.
    """
    gradient = (losses[0] - losses[1]) @ z / losses.size
    change = _SHAPE_RATE * _shrunk_hessian(gaussian, z, losses.mean(axis=0))
    # The squared term keeps the precision positive-definite (Lin et al., 2020).
    precision = gaussian.natural().parts[1] + change + gaussian.matrix_square(change) / 2
    step = -_MEAN_RATE * math.sqrt(z.shape[1]) * gradient
    return gaussian.with_natural(Natural((step[None, :], precision)))


def _shrunk_hessian(gaussian: Gaussians, z: Array, losses: Array) -> Array:
    """Estimate the expected Hessian without its trace, which changes the shape but not the volume.

    Local minima make the estimate noisy, and the noise would distort a shape that is already right.
    So each half of the points gives its own estimate, and their mean is shrunk towards zero by as
    much as they disagree.
    """
    identity = gaussian.natural().parts[1]

    def estimate(half: slice) -> Array:
        weights = losses[half] / len(z[half])
        mean_eigenvalue = weights @ np.mean(z[half] ** 2, axis=1)
        return gaussian.outer_sum(z[None, half], weights) - mean_eigenvalue * identity

    first, second = estimate(slice(0, None, 2)), estimate(slice(1, None, 2))
    mean = (first + second) / 2
    # The halves' errors are independent, so their product estimates the squared norm of the signal.
    signal = np.sum(first * second)
    return mean * (signal / np.sum(mean**2) if signal > 0 else 0.0)
