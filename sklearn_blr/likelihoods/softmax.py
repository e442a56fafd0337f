"""Three or more classes through softmax. y holds class indices.

The expectation is a sum over fixed points, and the curvature is the exact derivative of that sum.
Averaging Hessians over the same points gives steps that do not quite descend it, and stalls.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.linalg import helmert

from sklearn_blr.backend import Array, as_float, like, namespace, place_of
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.linalg import invert_upper, rounded_cholesky
from sklearn_blr.backend.special import log_sum_exp
from sklearn_blr.expectations import normal_points
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.likelihoods.base import RowLoss, RowTerms

# Added to every class's share, by the bits of the dtype: subnormal numbers slow a CPU tenfold.
_LEAST_SHARE = {32: 1e-22, 64: 1e-220}


@lru_cache(maxsize=16)
def contrasts(n_classes: int) -> Array:
    """Orthonormal rows ``(K - 1, K)`` that span all that softmax can see: Helmert's basis."""
    return helmert(n_classes)


def one_hot(y: Array, n_classes: int) -> Array:
    return namespace(y).astype(y[:, None] == like(np.arange(n_classes), y), y.dtype)


def _expected_softmax(logits: Array, weights: Array) -> tuple[Array, Array]:
    """From logits ``(n, K, points)``, which are overwritten: E[log-sum-exp], and softmax."""
    xp = namespace(logits)
    top = xp.max(logits, axis=1)
    logits -= top[:, None, :]
    shares = xp.exp(logits)
    shares += _LEAST_SHARE[xp.finfo(logits.dtype).bits]
    total = xp.sum(shares, axis=1)
    shares *= (1 / total)[:, None, :]
    return as_float(top + xp.log(total)) @ weights, shares


@dataclass(frozen=True)
class JointSoftmaxLoss(RowLoss):
    """Outputs are the K - 1 `contrasts` of the logits, and are correlated under q."""

    n_classes: int
    n_points: int

    @property
    def n_outputs(self) -> int:
        return self.n_classes - 1

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        xp = namespace(outputs)
        basis = like(contrasts(self.n_classes), outputs)
        observed = one_hot(y, self.n_classes)
        logits = outputs @ basis
        log_probability = logits - log_sum_exp(logits, axis=1)
        probability = xp.exp(log_probability)
        centre = probability @ basis.T
        deviations = basis - centre[:, :, None]
        curvature = (deviations * probability[:, None, :]) @ deviations.mT
        loss = -xp.vecdot(observed, log_probability)
        return RowTerms(loss, centre - observed @ basis.T, curvature)

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        xp = namespace(mean)
        basis = like(contrasts(self.n_classes), mean)
        observed = one_hot(y, self.n_classes)
        try:
            factor = rounded_cholesky(variance)
        except np.linalg.LinAlgError as error:
            raise InvalidCandidate("The covariance is singular to within rounding.") from error
        logits = mean @ basis
        # Measured from the observed class, a confident row's loss is not a difference.
        logits = logits - xp.vecdot(observed, logits)[:, None]
        loadings = basis.T @ factor
        own = observed[:, None, :] @ loadings
        affine = xp.concat([logits[..., None], loadings - own], axis=2)
        loss, moments = self._integrate(xp.astype(affine, variance.dtype))
        gradient = (moments[..., 0] - observed) @ basis.T
        # The chain rule from the Cholesky factor back to the covariance.
        lower = xp.tril(loadings.mT @ moments[..., 1:])
        inverse = invert_upper(factor.mT)
        return RowTerms(loss, gradient, inverse @ (lower + xp.tril(lower, k=-1).mT) @ inverse.mT)

    def _integrate(self, affine: Array) -> tuple[Array, Array]:
        """E[log-sum-exp] and E[softmax (1, z)'] for the logits ``affine @ (1, z)``."""
        xp = namespace(affine)
        n_rows, n_classes, _ = affine.shape
        points, weights = normal_points(self.n_outputs, self.n_points)
        points = np.column_stack([np.ones(self.n_points), points])
        points, weighted = like(points, affine), like(points * weights[:, None], affine)
        weights = place_of(affine).move(weights)
        losses, moments = [], []
        for rows in row_blocks(n_rows, 32 * n_classes * self.n_points, place_of(affine)):
            logits = xp.reshape(affine[rows, ...], (-1, n_classes)) @ points.T
            logits = xp.reshape(logits, (-1, n_classes, self.n_points))
            loss, shares = _expected_softmax(logits, weights)
            losses.append(loss)
            moments.append(xp.reshape(shares, (-1, self.n_points)) @ weighted)
        return xp.concat(losses), as_float(xp.reshape(xp.concat(moments), affine.shape))

    def product(self, coupling: Array, direction: Array) -> Array:
        return (coupling @ direction[..., None])[..., 0]


@dataclass(frozen=True)
class SeparateSoftmaxLoss(RowLoss):
    """Outputs are the K logits, and are independent under q."""

    n_classes: int
    n_points: int

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    def derivatives(self, y: Array, outputs: Array) -> RowTerms:
        xp = namespace(outputs)
        observed = one_hot(y, self.n_classes)
        log_probability = outputs - log_sum_exp(outputs, axis=1)
        probability = xp.exp(log_probability)
        loss = -xp.vecdot(observed, log_probability)
        return RowTerms(loss, probability - observed, probability * (1 - probability), probability)

    def expectation(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        xp = namespace(mean)
        observed = one_hot(y, self.n_classes)
        std = xp.sqrt(variance + float(xp.finfo(variance.dtype).eps))
        logits = mean - xp.vecdot(observed, mean)[:, None]
        loss, probability, slope = self._integrate(xp.astype(logits, std.dtype), std)
        curvature = slope / as_float(std)
        # Hessian products only steer, so they use softmax's form at this curvature's trace.
        spread = xp.vecdot(probability, 1 - probability)
        trace = xp.sum(curvature, axis=1)
        share = xp.where((trace > 0) & (trace < spread), trace / xp.maximum(spread, 1e-300), 1.0)
        return RowTerms(loss, probability - observed, curvature, probability * share[:, None])

    def _integrate(self, mean: Array, std: Array) -> list[Array]:
        """E[log-sum-exp], E[softmax] and E[softmax * z] for the logits ``mean + std * z``."""
        xp = namespace(mean)
        points, weights = normal_points(self.n_classes, self.n_points)
        points, narrow_weights = like(points.T.copy(), mean), like(weights, mean)
        weighted, weights = points * narrow_weights, place_of(mean).move(weights)
        pieces = []
        for rows in row_blocks(mean.shape[0], 32 * self.n_classes * self.n_points, place_of(mean)):
            logits = std[rows, :, None] * points
            logits += mean[rows, :, None]
            loss, shares = _expected_softmax(logits, weights)
            pieces.append((loss, shares @ narrow_weights, xp.vecdot(shares, weighted)))
        return [as_float(xp.concat(column)) for column in zip(*pieces, strict=True)]

    def product(self, coupling: Array, direction: Array) -> Array:
        xp = namespace(direction)
        total = xp.maximum(xp.sum(coupling, axis=1), 1e-300)
        return coupling * (direction - (xp.vecdot(coupling, direction) / total)[:, None])
