"""Three or more classes through softmax. y holds class indices.

The expectation is a sum over fixed points, and the curvature is the exact derivative of that sum.
Averaging Hessians over the same points gives steps that do not quite descend it, and stalls.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.linalg import helmert

from sklearn_blr.backend import Array, as_float, device_of, like, namespace
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.linalg import invert_upper, rounded_cholesky
from sklearn_blr.backend.quadrature import normal_points
from sklearn_blr.backend.special import log_sum_exp
from sklearn_blr.data import Rows
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.likelihoods.base import ObservationModel, RowTerms
from sklearn_blr.likelihoods.probabilities import Probabilities, SoftmaxOverPoints, class_entropy
from sklearn_blr.likelihoods.traits import FitContext, Traits

LOGIT_TRAITS = Traits("logistic", "logit", multiclass=True, convex=True)
# Predictions always take this many points, which give probabilities to about three digits.
_MOST_POINTS = 1024
_LOGITS_PER_PASS = 4e7  # A pass that evaluates this many takes a fraction of a second.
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


def softmax_model(context: FitContext) -> SoftmaxModel:
    """Return the model that suits q's structure, with as many points as the rows need.

    More rows leave smaller variances, which need fewer points. Each dimension gets 256 if the
    budget allows, and never fewer than 8 a class, or 64 in all.
    """
    n_classes, n_points = context.n_classes, context.n_points
    if n_points is None:
        affordable = _LOGITS_PER_PASS / (n_classes * context.total_weight)
        wanted = max(
            min(affordable, 256 * (n_classes - 1), _MOST_POINTS), min(8 * n_classes, 256), 64
        )
        n_points = 2 ** int(math.log2(wanted))
    return (JointSoftmax if context.joint else SeparateSoftmax)(n_classes, n_points)


@dataclass(frozen=True)
class SoftmaxModel(ObservationModel):
    """What the two forms of softmax share. `n_points` integrate each row's expected loss."""

    n_classes: int
    n_points: int

    @property
    def traits(self) -> Traits:
        return LOGIT_TRAITS

    def configured(self, context: FitContext) -> ObservationModel:
        return softmax_model(context)

    @property
    def n_logits(self) -> int:
        return self.n_classes * self.n_points

    def baseline_misfit(self, rows: Rows, output: float) -> float:
        return self.log_misfit(class_entropy(rows))

    def probabilities(self, mean: Array, variance: Array) -> Probabilities:
        return SoftmaxNormal(mean, variance, self.class_basis)


@dataclass(frozen=True)
class JointSoftmax(SoftmaxModel):
    """Outputs are the K - 1 `contrasts` of the logits, and are correlated under q."""

    @property
    def n_outputs(self) -> int:
        return self.n_classes - 1

    @property
    def is_joint(self) -> bool:
        return True

    @property
    def class_basis(self) -> Array:
        return contrasts(self.n_classes)

    def to_logits(self, outputs: Array) -> Array:
        return like(self.class_basis.T, outputs) @ outputs

    def terms(self, y: Array, outputs: Array) -> RowTerms:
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

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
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
        weights = device_of(affine).move(weights)
        losses, moments = [], []
        for rows in row_blocks(n_rows, 32 * n_classes * self.n_points, device_of(affine)):
            logits = xp.reshape(affine[rows, ...], (-1, n_classes)) @ points.T
            logits = xp.reshape(logits, (-1, n_classes, self.n_points))
            loss, shares = _expected_softmax(logits, weights)
            losses.append(loss)
            moments.append(xp.reshape(shares, (-1, self.n_points)) @ weighted)
        return xp.concat(losses), as_float(xp.reshape(xp.concat(moments), affine.shape))

    def product(self, coupling: Array, direction: Array) -> Array:
        return (coupling @ direction[..., None])[..., 0]


@dataclass(frozen=True)
class SeparateSoftmax(SoftmaxModel):
    """Outputs are the K logits, and are independent under q."""

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    @property
    def ignores_common_shift(self) -> bool:
        return True

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        xp = namespace(outputs)
        observed = one_hot(y, self.n_classes)
        log_probability = outputs - log_sum_exp(outputs, axis=1)
        probability = xp.exp(log_probability)
        loss = -xp.vecdot(observed, log_probability)
        return RowTerms(loss, probability - observed, probability * (1 - probability), probability)

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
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
        weighted, weights = points * narrow_weights, device_of(mean).move(weights)
        pieces = []
        for rows in row_blocks(mean.shape[0], 32 * self.n_classes * self.n_points, device_of(mean)):
            logits = std[rows, :, None] * points
            logits += mean[rows, :, None]
            loss, shares = _expected_softmax(logits, weights)
            pieces.append((loss, shares @ narrow_weights, xp.vecdot(shares, weighted)))
        return [as_float(xp.concat(column)) for column in zip(*pieces, strict=True)]

    def product(self, coupling: Array, direction: Array) -> Array:
        xp = namespace(direction)
        total = xp.maximum(xp.sum(coupling, axis=1), 1e-300)
        return coupling * (direction - (xp.vecdot(coupling, direction) / total)[:, None])


@dataclass(frozen=True)
class SoftmaxNormal(SoftmaxOverPoints):
    """Three or more classes, averaged over points that are the same for every row.

    The outputs have a `variance` of shape ``(n, K)`` if they are the logits, or
    ``(n, K - 1, K - 1)`` if the logits are ``outputs @ basis``.
    """

    outputs: Array
    variance: Array
    basis: Array | None = None

    def _map(self, summary: Callable[[Array, Array], Array], *, cover_tails: bool = True) -> Array:
        xp, (n_rows, n_outputs) = namespace(self.outputs), self.outputs.shape
        points, weights = normal_points(n_outputs, _MOST_POINTS, cover_tails=cover_tails)
        points, weights = like(points.T, self.outputs), like(weights, self.outputs)
        if self.basis is None:
            mean, spread = self.outputs, xp.sqrt(self.variance)[..., None]
        else:
            basis = like(self.basis, self.outputs)
            mean, spread = self.outputs @ basis, basis.T @ rounded_cholesky(self.variance)
        results = []
        for rows in row_blocks(n_rows, 64 * n_outputs * _MOST_POINTS, device_of(mean)):
            block = spread[rows, ...]
            logits = block * points if self.basis is None else block @ points
            logits += mean[rows, :, None]
            results.append(summary(logits, weights))
        return xp.concat(results)
