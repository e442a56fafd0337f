"""The softmax likelihood for K >= 3 classes, where y holds class indices.

The expected loss is a sum over fixed quasi-Monte Carlo points. Its curvature comes from the exact
derivative of that sum in the variance. An average of Hessians over the same points would give steps
that do not quite descend the sum, and the fit would stall.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.linalg import helmert

from sklearn_blr.backend import Array, as_float, constant, device_of, namespace
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.linalg import identity, invert_upper, rounded_cholesky, vecdot
from sklearn_blr.backend.quadrature import normal_points
from sklearn_blr.backend.special import log_sum_exp
from sklearn_blr.data import Rows
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.probabilities import Probabilities, SoftmaxOverPoints, class_entropy
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.likelihoods.traits import FitContext, Traits

LOGIT_TRAITS = Traits("logistic", "logit", support="classes", multiclass=True, convex=True)
# The most quadrature points. Predictions always use so many, which give about three digits.
_MOST_POINTS = 1024
# The logits that one pass over the rows may evaluate, which takes a fraction of a second.
_LOGITS_PER_PASS = 4e7
# The points for each dimension of the integral, if that budget allows. More would gain little.
_POINTS_PER_DIMENSION = 256
# Whatever the budget, each class gets this many points, up to `_POINTS_PER_DIMENSION` in all. The
# points must outnumber the dimensions several times to represent the outputs' covariance.
_LEAST_POINTS_PER_CLASS = 8
# The fewest points in all. Fewer would leave the tails of even a few outputs uncovered.
_LEAST_POINTS = 64
_TALL_ROWS_PER_WEIGHT = 5
# Added to each unnormalised probability, because subnormal numbers slow a CPU tenfold. The keys are
# the bits of the dtype.
_LEAST_SHARE = {32: 1e-22, 64: 1e-220}


@lru_cache(maxsize=16)
def contrasts(n_classes: int) -> Array:
    """Return Helmert's contrasts: orthonormal rows (K - 1, K), each of which sums to zero.

    Softmax ignores a shift that is common to all logits, and these rows span the rest.
    """
    return helmert(n_classes)


def one_hot(y: Array, n_classes: int) -> Array:
    """Return the indicators (n, K) of the class indices y, in y's dtype."""
    return namespace(y).astype(y[:, None] == constant(np.arange(n_classes), y), y.dtype)


def _odds(logits: Array) -> Array:
    """Overwrite logits with their exponentials, kept above the slow subnormal numbers."""
    return np.exp(np.maximum(logits, -40.0, out=logits), out=logits)


def _expected_softmax(logits: Array, weights: Array) -> tuple[Array, Array]:
    """Return E[log-sum-exp] (n,), and the softmax at each point, shaped like the logits.

    The logits have the shape (n, K, points), and are overwritten.
    """
    xp = namespace(logits)
    top = xp.max(logits, axis=1)
    logits -= top[:, None, :]
    shares = xp.exp(logits)
    shares += _LEAST_SHARE[xp.finfo(logits.dtype).bits]
    total = xp.sum(shares, axis=1)
    shares *= (1 / total)[:, None, :]
    return as_float(top + xp.log(total)) @ weights, shares


def _moments_by_logits(mean: Array, std: Array, points: Array, weights: Array) -> tuple[Array, ...]:
    """Return what `SeparateSoftmax._integrate` does, from `points` of shape (K, points)."""
    logits = std[..., None] * points
    logits += mean[..., None]
    loss, shares = _expected_softmax(logits, as_float(weights))
    return loss, shares @ weights, vecdot(shares, points * weights)


def _moments_by_factors(
    mean: Array, std: Array, points: Array, weights: Array
) -> tuple[Array, ...]:
    """Return the same as `_moments_by_logits` three times as fast, for moderate sds on the host.

    The points' second half is minus their first, so one exponential serves two of them. The means'
    exponentials are kept apart, and matrix products then do all the sums.
    """
    points, weights = points[:, : weights.size // 2], weights[: weights.size // 2]
    top = mean.max(axis=1, keepdims=True)
    sizes = np.exp(np.maximum(mean - top, 0.85 * np.log(np.finfo(mean.dtype).tiny)))
    factors = np.exp(std[..., None] * points)
    loss, probability, slope = as_float(top[:, 0]), 0.0, 0.0
    for sign, each in ((1, factors), (-1, 1 / factors)):
        totals = sizes[:, None, :] @ each
        shares = (weights / totals).mT
        loss = loss + as_float(np.log(totals[:, 0])) @ as_float(weights)
        probability = probability + (each @ shares)[..., 0]
        slope = slope + sign * ((each * points) @ shares)[..., 0]
    return loss, probability * sizes, slope * sizes


def softmax_model(context: FitContext) -> SoftmaxModel:
    """Return the model that suits q's structure, with a power of two as its number of points.

    More rows get fewer points. That bounds the cost, and the smaller variances of a large fit need
    fewer.
    """
    n_classes, n_points = context.n_classes, context.n_points
    if n_points is None:
        affordable = _LOGITS_PER_PASS / (n_classes * context.total_weight)
        useful = min(_POINTS_PER_DIMENSION * (n_classes - 1), _MOST_POINTS)
        needed = max(min(_LEAST_POINTS_PER_CLASS * n_classes, _POINTS_PER_DIMENSION), _LEAST_POINTS)
        wanted = max(min(affordable, useful), needed)
        if context.is_large:
            # Twice the needed points leave the learnt prior within 10% of its value with many more.
            # Several rows for each weight leave no gaps between the points to exploit.
            n_weights = n_classes * context.scaling.design.width
            is_tall = context.total_weight > _TALL_ROWS_PER_WEIGHT * n_weights
            wanted = (
                max(needed / 2, _LEAST_POINTS)
                if is_tall
                else min(2 * needed, _POINTS_PER_DIMENSION)
            )
        n_points = 2 ** int(math.log2(wanted))
    return (JointSoftmax if context.joint else SeparateSoftmax)(n_classes, n_points)


@dataclass(frozen=True)
class SoftmaxModel(ObservationModel):
    """The base of both forms of softmax. Each row's expected loss is a sum over `n_points`."""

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
    """Softmax whose outputs are the K - 1 `contrasts` of the logits, correlated under q."""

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
        return constant(self.class_basis.T, outputs) @ outputs

    def _chain_logits(self, outputs: Array) -> Array:
        """Return the logits (K, C, n) less each row's largest, in the dtype of the `outputs`."""
        flat = self.class_basis.T.astype(outputs.dtype) @ outputs.reshape(len(outputs), -1)
        flat -= flat.max(axis=0)
        return flat.reshape(-1, *outputs.shape[1:])

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        logits = self._chain_logits(outputs)
        observed = np.einsum("kcn,kn->cn", logits, one_hot(y, self.n_classes).T.copy())
        return np.log(_odds(logits).sum(axis=0)) - observed

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        shares = _odds(self._chain_logits(outputs))
        shares *= 1 / shares.sum(axis=0)
        shares -= one_hot(y, self.n_classes).T.copy()[:, None, :]
        slopes = self.class_basis.astype(shares.dtype) @ shares.reshape(len(shares), -1)
        return slopes.reshape(outputs.shape)

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        xp = namespace(outputs)
        basis = constant(contrasts(self.n_classes), outputs)
        observed = one_hot(y, self.n_classes)
        logits = outputs @ basis
        log_probability = logits - log_sum_exp(logits, axis=1)
        probability = xp.exp(log_probability)
        center = probability @ basis.T
        deviations = basis - center[:, :, None]
        curvature = (deviations * probability[:, None, :]) @ deviations.mT
        loss = -vecdot(observed, log_probability)
        return RowTerms(loss, center - observed @ basis.T, curvature)

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        xp = namespace(mean)
        basis = constant(contrasts(self.n_classes), mean)
        observed = one_hot(y, self.n_classes)
        try:
            factor = rounded_cholesky(variance)
        except np.linalg.LinAlgError as error:
            raise InvalidCandidate("The covariance is singular to within rounding.") from error
        logits = mean @ basis
        # Logits are taken relative to the observed class's, so that a confident row's small loss is
        # not a difference of large numbers.
        logits = logits - vecdot(observed, logits)[:, None]
        loadings = basis.T @ factor
        observed_loadings = observed[:, None, :] @ loadings
        affine = xp.concat([logits[..., None], loadings - observed_loadings], axis=2)
        loss, moments = self._integrate(xp.astype(affine, variance.dtype))
        gradient = (moments[..., 0] - observed) @ basis.T
        # The chain rule turns the derivative in the Cholesky factor into that in the covariance.
        lower = xp.tril(loadings.mT @ moments[..., 1:])
        inverse = invert_upper(factor.mT)
        return RowTerms(loss, gradient, inverse @ (lower + xp.tril(lower, k=-1).mT) @ inverse.mT)

    def _integrate(self, affine: Array) -> tuple[Array, Array]:
        """Return E[log-sum-exp] and E[softmax (1, z)'] for the logits ``affine @ (1, z)``.

        z is standard normal. `affine` and the second result have the shape (n, K, K).
        """
        xp = namespace(affine)
        n_rows, n_classes, _ = affine.shape
        points, weights = normal_points(self.n_outputs, self.n_points)
        points = np.column_stack([np.ones(self.n_points), points])
        points, weighted = constant(points, affine), constant(points * weights[:, None], affine)
        weights = constant(weights, as_float(affine[0, 0, :]))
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
    """Softmax whose outputs are the K logits, independent under q."""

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
        loss = -vecdot(observed, log_probability)
        return RowTerms(loss, probability - observed, probability * (1 - probability), probability)

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        xp = namespace(mean)
        observed = one_hot(y, self.n_classes)
        std = xp.sqrt(variance + float(xp.finfo(variance.dtype).eps))
        logits = mean - vecdot(observed, mean)[:, None]
        loss, probability, slope = self._integrate(xp.astype(logits, std.dtype), std)
        curvature = slope / as_float(std)
        # Hessian products only choose search directions, so an approximation will do. They use the
        # Hessian of softmax at the mean probabilities, shrunk to the trace of this curvature.
        full_trace = vecdot(probability, 1 - probability)
        trace = xp.sum(curvature, axis=1)
        share = xp.where(
            (trace > 0) & (trace < full_trace), trace / xp.maximum(full_trace, 1e-300), 1.0
        )
        return RowTerms(loss, probability - observed, curvature, probability * share[:, None])

    def _integrate(self, mean: Array, std: Array) -> list[Array]:
        """Return E[log-sum-exp], E[softmax] and E[softmax * z] for logits ``mean + std * z``.

        z is standard normal. The first result has the shape (n,), and the others (n, K).
        """
        xp, device = namespace(mean), device_of(mean)
        points, weights = normal_points(self.n_classes, self.n_points)
        # Within this, products of three exponentials neither overflow nor lose a class that counts.
        most_std = 0.3 * math.log(float(xp.finfo(mean.dtype).max)) / points.max()
        points, weights = constant(points.T.copy(), mean), constant(weights, mean)
        pieces = []
        for rows in row_blocks(mean.shape[0], 16 * self.n_logits, device):
            is_moderate = device.is_host and std[rows].max() < most_std
            moments = _moments_by_factors if is_moderate else _moments_by_logits
            pieces.append(moments(mean[rows, :], std[rows, :], points, weights))
        return [as_float(xp.concat(column)) for column in zip(*pieces, strict=True)]

    def expected_hessians(self, mean: Array, variance: Array) -> Array:
        """Return the loss's Hessian in the logits, (n, K, K), averaged over the points."""
        xp = namespace(mean)
        points, weights = (
            constant(each, mean) for each in normal_points(self.n_classes, self.n_points)
        )
        unit, pieces = identity(self.n_classes, mean), []
        for rows in row_blocks(mean.shape[0], 32 * self.n_logits, device_of(mean)):
            logits = xp.sqrt(variance[rows, :, None]) * points.T + mean[rows, :, None]
            shares = _expected_softmax(logits, weights)[1]
            products = (shares * weights) @ shares.mT
            pieces.append(unit * xp.sum(products, axis=2, keepdims=True) - products)
        return xp.concat(pieces)

    def product(self, coupling: Array, direction: Array) -> Array:
        xp = namespace(direction)
        total = xp.maximum(xp.sum(coupling, axis=1), 1e-300)
        return coupling * (direction - (vecdot(coupling, direction) / total)[:, None])


@dataclass(frozen=True)
class SoftmaxNormal(SoftmaxOverPoints):
    """The probabilities of three or more classes, for Gaussian outputs.

    Every row uses the same quadrature points. Without a `basis`, the outputs are the logits and
    `variance` has the shape (n, K). Otherwise the logits are ``outputs @ basis``, and `variance`
    has the shape (n, K - 1, K - 1).
    """

    outputs: Array
    variance: Array
    basis: Array | None = None

    def _map(self, summary: Callable[[Array, Array], Array], *, cover_tails: bool = True) -> Array:
        xp = namespace(self.outputs)
        n_rows, n_outputs = self.outputs.shape
        points, weights = normal_points(n_outputs, _MOST_POINTS, cover_tails=cover_tails)
        points, weights = constant(points.T, self.outputs), constant(weights, self.outputs)
        if self.basis is None:
            mean, loadings = self.outputs, xp.sqrt(self.variance)[..., None]
        else:
            basis = constant(self.basis, self.outputs)
            mean, loadings = self.outputs @ basis, basis.T @ rounded_cholesky(self.variance)
        results = []
        for rows in row_blocks(n_rows, 64 * n_outputs * _MOST_POINTS, device_of(mean)):
            block = loadings[rows, ...]
            logits = block * points if self.basis is None else block @ points
            logits += mean[rows, :, None]
            results.append(summary(logits, weights))
        return xp.concat(results)
