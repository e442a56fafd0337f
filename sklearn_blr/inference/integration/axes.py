"""Describe the posterior of a few hyperparameters, each of whose values takes a costly fit.

The hyperparameters make a *point*. Its posterior is evaluated along the principal axes at its mode,
and at a few points between them. An interpolation of those values then weighs many cheap points.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple, Protocol

import numpy as np
from numpy.linalg import LinAlgError
from scipy.interpolate import CubicSpline, RBFInterpolator

from sklearn_blr.backend import Array
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.inference.integration.fixed_site import normalized
from sklearn_blr.inference.integration.importance import sobol_points
from sklearn_blr.priors.marginal import weighted_quantiles

_FIRST_STD = 0.15  # of each coordinate, for the first differences
_LARGEST_STD = 1.0  # The hyperprior alone gives about that much. It also bounds a step.
_MAX_STEPS = 30
_CENTER_TOLERANCE = 0.7  # in sds. The axes need only start near the mode.
# The points on an axis are this many sds apart, and past the `_BULK` each gap is longer than the
# last. They end where the density has fallen by `_LAST_NATS`.
_SPACING, _BULK, _GROWTH, _LAST_NATS = 1.25, 3.0, 1.3, 6.0
# The cheap points follow each axis's density to this power. That widens it, to reach the mass that
# lies between the axes.
_POWER = 0.5
_N_POINTS = 8192  # They give quantiles to about 2% of an sd.
_FITS_PER_AXIS = 8  # between the axes
_SMOOTHING = 1e-3  # Each fit's loss has a small error, which the interpolation need not follow.


class Hyperposterior(Protocol):
    def fitted(self, point: Array) -> tuple[float, Array]:
        """Return minus the log posterior density at a point, and the weights' mean there."""

    def prior_loss(self, points: Array) -> Array:
        """Return the hyperprior's part of that loss, for points of shape (..., D)."""

    def features(self, points: Array) -> Array:
        """Return coordinates (M, D) in which the rest of that loss is nearly quadratic."""


class Axis(NamedTuple):
    """The fits along one principal axis, in order."""

    direction: Array  # one sd long
    distances: Array
    losses: Array
    means: Array  # (fits, d), of the weights

    def widened(self, levels: Array) -> tuple[Array, Array]:
        """Return quantiles of the widened density, and minus its log there."""
        spline = CubicSpline(self.distances, _POWER * self.losses)
        fine = np.linspace(self.distances[0], self.distances[-1], 1000)
        distances = weighted_quantiles(fine, normalized(-spline(fine)), levels)
        return distances, spline(distances)

    def shares(self) -> Array:
        """Return each fit's share of the mass along this axis."""
        return normalized(np.log(np.gradient(self.distances)) - self.losses)

    def root(self) -> Array:
        """Return a root (d, fits) of the covariance of the `means`."""
        shares = self.shares()
        return (self.means - shares @ self.means).T * np.sqrt(shares)


def find_center(posterior: Hyperposterior, point: Array) -> tuple[Array, Array]:
    """Return about the most probable point, and its principal axes as rows, by Newton's method."""

    def losses(points: Array) -> Array:
        return np.array([posterior.fitted(each)[0] for each in points])

    axes = _FIRST_STD * np.eye(point.size)
    for _ in range(_MAX_STEPS):
        middle, above, below = (
            posterior.fitted(point)[0],
            losses(point + axes),
            losses(point - axes),
        )
        curvature = np.diag(above + below - 2 * middle)
        for a, b in combinations(range(point.size), 2):
            both = posterior.fitted(point + axes[a] + axes[b])[0]
            curvature[a, b] = curvature[b, a] = both - above[a] - above[b] + middle
        inverse = np.linalg.inv(axes)
        values, vectors = np.linalg.eigh(inverse @ curvature @ inverse.T)
        axes = (vectors / np.sqrt(np.maximum(values, _LARGEST_STD**-2))).T
        whitened = axes @ inverse @ (above - below) / 2
        step = -whitened @ axes
        point = point + step / max(np.abs(step).max() / _LARGEST_STD, 1.0)
        if np.linalg.norm(whitened) < _CENTER_TOLERANCE:
            return point, axes
    raise InvalidCandidate("The most probable hyperparameters were not found.")


def find_axes(posterior: Hyperposterior, center: Array, directions: Array) -> list[Axis]:
    """Fit outwards from the `center` in each direction, until the density is negligible."""
    middle = (0.0, *posterior.fitted(center))

    def outwards(direction: Array, gap: float) -> Iterator[tuple[float, float, Array]]:
        last = middle
        for _ in range(_MAX_STEPS):
            try:
                last = (last[0] + gap, *posterior.fitted(center + (last[0] + gap) * direction))
            except (InvalidCandidate, LinAlgError):  # A fit may fail far out in a tail.
                if last[1] > middle[1] + _LAST_NATS / 2:
                    return
                raise
            yield last
            if last[1] > middle[1] + _LAST_NATS:
                return
            gap *= _GROWTH if abs(last[0]) > _BULK else 1.0

    axes = []
    for each in directions:
        fits = [*reversed(list(outwards(each, -_SPACING))), middle, *outwards(each, _SPACING)]
        axes.append(Axis(each, *map(np.array, zip(*fits, strict=True))))
    return axes


def weighted_points(
    posterior: Hyperposterior, center: Array, axes: list[Axis]
) -> tuple[Array, Array, Array]:
    """Return points (M, D), their importance weights, and the posterior mean of the weights."""
    pairs = zip(axes, sobol_points(_N_POINTS, len(axes)).T, strict=True)
    distances, proposal_losses = np.stack([axis.widened(each) for axis, each in pairs], axis=2)
    points = center + distances @ np.stack([axis.direction for axis in axes])
    if len(axes) == 1:
        shares = normalized(proposal_losses[:, 0] * (1 - 1 / _POWER))
        return points, shares, axes[0].shares() @ axes[0].means
    between = points[: _FITS_PER_AXIS * len(axes)]
    known = np.vstack([between, *(center + np.outer(a.distances, a.direction) for a in axes)])
    own_losses, own_means = zip(*map(posterior.fitted, between), strict=True)
    losses = np.concatenate([own_losses, *(axis.losses for axis in axes)])
    features = posterior.features(points)
    whitening = np.linalg.inv(np.linalg.cholesky(np.cov(features.T))).T
    # Interpolation is linear in the known values, so one matrix serves the losses and the means.
    matrix = RBFInterpolator(
        posterior.features(known) @ whitening,
        np.eye(len(known)),
        smoothing=_SMOOTHING,
        kernel="cubic",
        degree=2,
    )(features @ whitening)
    losses = matrix @ (losses - posterior.prior_loss(known)) + posterior.prior_loss(points)
    shares = normalized(proposal_losses.sum(axis=1) - losses)
    return points, shares, shares @ matrix @ np.vstack([*own_means, *(a.means for a in axes)])
