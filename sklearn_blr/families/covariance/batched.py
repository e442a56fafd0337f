"""Batches of K Gaussians in d dimensions, for mixtures and for the evolution strategy.

Each Gaussian stores a square root of its covariance. The root defines the Gaussian's whitened
coordinates z, by ``x = mean + root @ z``. Natural parameters are given in those coordinates, where
the Gaussian itself is always ``(0, identity)``. A step therefore stays accurate however narrow the
Gaussian has become.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.linalg import LinAlgError
from scipy.special import ndtr, ndtri

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.linalg import cholesky, identity, invert_upper, vecdot
from sklearn_blr.backend.quadrature import normal_points
from sklearn_blr.families.base import InvalidCandidate
from sklearn_blr.rule import Natural

# The number of quasi-random points that estimate the probability of a box. Sobol points are
# balanced at powers of two.
N_BOX_POINTS = 1024
# A bound this many standard deviations from the mean cuts off about 1e-12, and is ignored.
_DISTANT_BOUND = 7
# The normal quantile is infinite where a probability rounds to 0 or 1. Every finite quantile near 1
# is below this many standard deviations.
_MAX_QUANTILE = 9


@dataclass(frozen=True)
class DiagonalGaussians:
    """K Gaussians with diagonal covariances. `means` and `stds` have shape ``(K, d)``.

    A symmetric matrix in this structure, such as a precision, is its diagonal, ``(K, d)``.
    """

    means: Array
    stds: Array

    @classmethod
    def from_stds(cls, means: Array, stds: Array) -> Self:
        """Return Gaussians with independent variables, from arrays of shape ``(K, d)``."""
        return cls(means, stds)

    def select(self, chosen: Array) -> Self:
        """Return the Gaussians at the given indices or mask."""
        return type(self)(self.means[chosen], self.stds[chosen])

    def with_means(self, means: Array) -> Self:
        """Return Gaussians with the same covariances and new means."""
        return type(self)(means, self.stds)

    def scaled(self, factors: Array) -> Self:
        """Multiply each Gaussian's standard deviations by its entry of `factors`, ``(K,)``."""
        return type(self)(self.means, self.stds * factors[:, None])

    def points(self, z: Array) -> Array:
        """Map whitened points, ``(n, d)`` or ``(K, n, d)``, to points of shape ``(K, n, d)``."""
        return self.means[:, None, :] + z * self.stds[:, None, :]

    @staticmethod
    def outer_sum(z: Array, weights: Array) -> Array:
        """Return the diagonal of the weighted sum of ``z z'`` over the points ``(K, n, d)``."""
        return weights @ (z * z)

    @staticmethod
    def matrix_square(matrices: Array) -> Array:
        """Return the product of each diagonal matrix with itself."""
        return matrices**2

    def natural(self) -> Natural:
        xp = namespace(self.means)
        return Natural((xp.zeros_like(self.means), xp.ones_like(self.means)))

    def with_natural(self, value: Natural) -> Self:
        linear, precision = value.parts
        shift = self.stds * linear / precision
        return type(self)(self.means + shift, self.stds * precision**-0.5)


@dataclass(frozen=True)
class DenseGaussians:
    """K Gaussians with full covariances. `means` has shape ``(K, d)``.

    The roots have shape ``(K, d, d)``, and need not be triangular. Building a batch and changing
    its members is done with NumPy. Densities and steps of the rule work on any device.
    """

    means: Array
    _roots: Array

    @classmethod
    def from_stds(cls, means: Array, stds: Array) -> Self:
        """Return Gaussians with independent variables, from arrays of shape ``(K, d)``."""
        return cls(means, stds[:, None, :] * np.eye(means.shape[1]))

    @classmethod
    def from_axes(cls, means: Array, axes: Array) -> Self:
        """Return Gaussians that vary independently along the columns of `axes`, ``(K, d, d)``.

        The length of a column is the standard deviation along it.
        """
        return cls(means, axes)

    @classmethod
    def from_stored(cls, means: Array, stored: Array) -> Self:
        """Rebuild the Gaussians from the result of `to_stored`."""
        return cls(means, stored)

    def to_stored(self, scale: Array) -> Array:
        """Return the covariances of ``x * scale``, in the form that a pickled `Mixture` holds."""
        return self._roots * scale[:, None]

    def select(self, chosen: Array) -> Self:
        """Return the Gaussians at the given indices or mask."""
        return type(self)(self.means[chosen], self._roots[chosen])

    def where(self, condition: Array, other: Self) -> Self:
        """Return these Gaussians where `condition`, ``(K,)``, holds, and `other` elsewhere."""
        return type(self)(
            np.where(condition[:, None], self.means, other.means),
            np.where(condition[:, None, None], self._roots, other._roots),
        )

    def extended(self, other: Self) -> Self:
        """Return these Gaussians followed by those of `other`."""
        return type(self)(
            np.concatenate([self.means, other.means]), np.concatenate([self._roots, other._roots])
        )

    def with_means(self, means: Array) -> Self:
        """Return Gaussians with the same covariances and new means."""
        return type(self)(means, self._roots)

    def scaled(self, factors: Array) -> Self:
        """Multiply each Gaussian's standard deviations by its entry of `factors`, ``(K,)``."""
        return type(self)(self.means, self._roots * factors[:, None, None])

    def with_stds_at_most(self, limits: Array) -> Self:
        """Shrink each variable's standard deviation to its limit, and keep the correlations."""
        return type(self)(self.means, self._roots / np.maximum(self.stds / limits, 1)[..., None])

    @property
    def stds(self) -> Array:
        """The marginal standard deviations, of shape ``(K, d)``."""
        xp = namespace(self._roots)
        return xp.sqrt(vecdot(self._roots, self._roots))

    def covariances(self) -> Array:
        """Return the covariance matrices, of shape ``(K, d, d)``."""
        return self._roots @ self._roots.mT

    def half_log_det(self) -> Array:
        """Return half the log determinant of each covariance, of shape ``(K,)``."""
        return namespace(self._roots).linalg.slogdet(self._roots).logabsdet

    @cached_property
    def _inverse_roots(self) -> Array:
        return namespace(self._roots).linalg.inv(self._roots)

    def points(self, z: Array) -> Array:
        """Map whitened points, ``(n, d)`` or ``(K, n, d)``, to points of shape ``(K, n, d)``."""
        return self.means[:, None, :] + z @ self._roots.mT

    def whiten(self, points: Array) -> Array:
        """Map points, ``(n, d)`` or ``(K, n, d)``, to whitened coordinates ``(K, n, d)``."""
        return (points - self.means[:, None, :]) @ self._inverse_roots.mT

    def whiten_gradients(self, gradients: Array) -> Array:
        """Convert gradients ``(K, n, d)`` with respect to x into gradients with respect to z."""
        return gradients @ self._roots

    def unwhiten_gradients(self, gradients: Array) -> Array:
        """Convert gradients ``(K, n, d)`` with respect to z into gradients with respect to x."""
        return gradients @ self._inverse_roots

    def covariance_mismatch(self, first: int, second: int) -> float:
        """Return ``tr(A^-1 B) + tr(B^-1 A)`` for two covariances. It is ``2 d`` if they match."""
        pair = [first, second]
        return float(np.sum((self._inverse_roots[pair] @ self._roots[pair[::-1]]) ** 2))

    @staticmethod
    def outer_sum(z: Array, weights: Array) -> Array:
        """Return the weighted sum of ``z z'`` over the points ``(K, n, d)``, as ``(K, d, d)``."""
        return (z.mT * weights) @ z

    @staticmethod
    def matrix_square(matrices: Array) -> Array:
        """Return the product of each matrix with itself."""
        return matrices @ matrices

    def natural(self) -> Natural:
        xp = namespace(self.means)
        return Natural((xp.zeros_like(self.means), identity(self.means.shape[1], self.means)))

    def with_natural(self, value: Natural) -> Self:
        linear, precision = value.parts
        try:
            whitened_roots = invert_upper(cholesky(precision).mT)
        except LinAlgError as error:
            raise InvalidCandidate("A precision is not positive-definite.") from error
        roots = self._roots @ whitened_roots
        shift = (roots @ (whitened_roots.mT @ linear[..., None]))[..., 0]
        return type(self)(self.means + shift, roots)

    def truncated_points(
        self, index: int, lower: Array, upper: Array, z: Array
    ) -> tuple[Array, Array]:
        """Return importance samples ``(n, d)`` of one Gaussian within a box, and their weights.

        `z` holds standard normal points, ``(n, d)``. The mean weight estimates the probability of
        the box.
        """
        return _truncated_points(self.means[index], self._roots[index], lower, upper, z)

    def box_probabilities(self, lower: Array, upper: Array) -> Array:
        """Return each Gaussian's probability of lying between the bounds, of shape ``(K,)``."""
        margins = _DISTANT_BOUND * self.stds
        is_truncated = (self.means - lower < margins) | (upper - self.means < margins)
        probabilities = np.ones(len(self.means))
        for index in np.flatnonzero(is_truncated.any(axis=1)):
            axes = np.flatnonzero(is_truncated[index])
            z, _ = normal_points(axes.size, N_BOX_POINTS, cover_tails=False)
            _, weights = _truncated_points(
                self.means[index, axes], self._roots[index, axes], lower[axes], upper[axes], z
            )
            probabilities[index] = weights.mean()
        return probabilities


def _truncated_points(
    mean: Array, root: Array, lower: Array, upper: Array, z: Array
) -> tuple[Array, Array]:
    """Map standard normal points into a box by sequential conditioning (Genz, 1992).

    Each variable is drawn from its truncated distribution, given the earlier variables. A point's
    weight is the product of the conditional probabilities of those intervals.
    """
    triangular = np.linalg.qr(root.T).R.T
    triangular = triangular * np.sign(np.diag(triangular))
    uniform = ndtr(z)
    whitened = np.zeros_like(z)
    weights = np.ones(len(z))
    for axis, row in enumerate(triangular):
        center = mean[axis] + whitened @ row
        cdf_lower, cdf_upper = (ndtr((edge[axis] - center) / row[axis]) for edge in (lower, upper))
        weights *= cdf_upper - cdf_lower
        quantiles = ndtri(cdf_lower + uniform[:, axis] * (cdf_upper - cdf_lower))
        whitened[:, axis] = np.clip(quantiles, -_MAX_QUANTILE, _MAX_QUANTILE)
    return np.clip(mean + whitened @ triangular.T, lower, upper), np.maximum(weights, 1e-300)
