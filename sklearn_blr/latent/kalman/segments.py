"""What the Kalman smoother knows of a run of time steps: before smoothing, and after it."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

from sklearn_blr.backend import Array, namespace


class Segments(NamedTuple):
    """Summaries of consecutive runs of steps, one for each index of the first axis.

    Given a segment's rows and its first weights w, the weights that follow the segment are Gaussian
    with mean ``gain @ w + shift`` and this `covariance`. The rows' likelihood of w is the site
    ``exp(information' w - w' precision w / 2)``. Vectors are stored as columns, (d, 1).
    """

    gain: Array
    shift: Array
    covariance: Array
    information: Array
    precision: Array


class PathMarginals(Protocol):
    """The posterior of the d weights at each of T steps, however it is stored."""

    def moments(self) -> tuple[Array, Array]:
        """Return the weights' means (T, d) and covariances (T, d, d)."""

    def outputs(self, X: Array) -> tuple[Array, Array]:
        """Return the mean and the variance of each step's output, each of shape (T, 1)."""

    def disturbances(self) -> Array:
        """Return the posterior mean of the noise that enters each step, divided by its variance.

        The shape is (T, d). The first row belongs to the initial distribution.
        """

    def disturbance_variances(self) -> Array:
        """Return the variance of each of the `disturbances` over repeated series."""


class Marginals(NamedTuple):
    """`PathMarginals` in time order, with the site from each step's own and later rows."""

    mean: Array  # (T, d, 1)
    covariance: Array  # (T, d, d)
    information: Array  # (T, d, 1), the site's precision times its mean
    precision: Array  # (T, d, d), of the site

    def moments(self) -> tuple[Array, Array]:
        return self.mean[..., 0], self.covariance

    def outputs(self, X: Array) -> tuple[Array, Array]:
        rows = X[:, None, :]
        return (rows @ self.mean)[:, 0, :], (rows @ self.covariance @ rows.mT)[:, 0, :]

    def disturbances(self) -> Array:
        return (self.information - self.precision @ self.mean)[..., 0]

    def disturbance_variances(self) -> Array:
        xp, precision = namespace(self.mean), self.precision
        correction = xp.sum((precision @ self.covariance) * precision.mT, axis=2)
        return xp.linalg.diagonal(precision) - correction


def log_of_product(signs: Array, log_magnitudes: Array) -> Array:
    """Return the log of the product of these factors, or NaN if that product is negative."""
    xp = namespace(signs)
    is_positive = xp.sum(xp.astype(signs < 0, xp.int64)) % 2 == 0
    return xp.where(is_positive, xp.sum(log_magnitudes), math.nan)
