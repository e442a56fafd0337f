"""A covariance from products with the precision H alone, for text and other very wide tables.

The inverse of H's diagonal is too small a variance for correlated columns. It is corrected twice.

1. *Deflation* makes the covariance exact in a subspace (Gratton, Sartenaer and Tshimanga, 2011).
   That has H's leading eigenvectors, and the solutions for a few chosen weights, such as the
   fixed effects. Those weights then have their exact variances and covariances.
2. What the variances still lack is estimated from random signs z, as the mean of
   ``z * ((exact - approximate covariance) @ z)`` (Bekas, Kokiopoulou and Saad, 2007).

Conjugate gradients solve the systems. Arrays have the shape (K outputs, d weights, columns).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from sklearn_blr.backend import Array, Device, device_of, namespace, read_back, to_host
from sklearn_blr.backend.linalg import conjugate_gradients, identity, vecdot
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.families.covariance import DiagonalMatrix, LowRankCovariance
from sklearn_blr.inference.large.rows import EvaluatedRows
from sklearn_blr.inference.large.structure import Inverse, Inverter
from sklearn_blr.priors.features import FeaturePrior

_SEED = 0  # It is fixed, so that a fit repeats whatever its `random_state`.
# The eigenvectors get one power iteration in each of the fit's first few iterations. They then stay
# fixed, because any change would also change the error of the random signs.
_N_POWER_ITERATIONS = 4
# In the end, signs are added until nine in ten variances have at most this relative standard error,
# again within bounds. The upper bound is over all outputs.
_FINAL_ERROR = 0.07
_FINAL_SIGNS = (8, 256)
_SOLVE_ENTRIES = 2**20  # The most numbers in the columns that are solved for at once: 8 MB.
# The relative residuals at which conjugate gradients stop, for random signs and for chosen weights.
_SIGNS_TOLERANCE = 0.03
_CHOSEN_TOLERANCE = 0.003
_MAX_SOLVE_STEPS = 300
# A direction of the subspace is dropped if its share of the largest eigenvalue is below this.
_LEAST_EIGENVALUE = 1e-10
# The least share of a diagonal entry that deflation leaves. A smaller one is rounding error.
_LEAST_REMAINDER = 1e-8
# A weight's own correction counts only as far as its square exceeds this many squared errors.
_SIGNIFICANCE = 2.0
_LEAST_CORRECTION = 0.5  # No variance is truly lowered by more than this factor.


@dataclass(frozen=True)
class Precision:
    """A posterior precision on a device, known by its `diagonal` (K, d) and its products."""

    data_times: Callable[[Array], Array]
    diagonal: Array
    prior: Array  # (K, d), or (1, d) if the outputs share it
    scale: Array  # (K, 1)
    # The number of products that each solve took. It shows whether any reached the limit.
    n_steps: list[int] = field(default_factory=list)

    @classmethod
    def of(
        cls, data_times: Callable[[Array], Array], data_diagonal: Array, prior: Array, scale: Array
    ) -> Self:
        """Return the precision on the device of the `data_diagonal`."""
        prior, scale = map(device_of(data_diagonal).move, (prior, scale))
        return cls(data_times, scale * data_diagonal + prior, prior, scale)

    @property
    def device(self) -> Device:
        return device_of(self.diagonal)

    def for_each_output(self, columns: Array) -> Array:
        """Return the host's `columns`, (d, m), on the device with the shape (K, d, m)."""
        shape = (self.diagonal.shape[0], *columns.shape)
        return self.device.xp.broadcast_to(self.device.move(columns), shape)

    def times(self, columns: Array) -> Array:
        return self.scale[..., None] * self.data_times(columns) + self.prior[..., None] * columns

    def deflated(self, subspace: Array, products: Array) -> LowRankCovariance:
        """Return the covariance that is exact in the `subspace`, given `products` with it."""
        xp, gram = self.device.xp, subspace.mT @ products
        lengths = xp.sqrt(xp.maximum(xp.linalg.diagonal(gram), 1e-300))[..., None]
        values, vectors = xp.linalg.eigh(gram / lengths / lengths.mT)
        values = xp.where(values > _LEAST_EIGENVALUE * values[:, -1:], values, math.inf)
        whitening = vectors / lengths / xp.sqrt(values)[:, None, :]
        dual = products @ whitening
        remainder = self.diagonal - vecdot(dual, dual)
        remainder = xp.maximum(remainder, xp.maximum(self.prior, _LEAST_REMAINDER * self.diagonal))
        stds = DiagonalMatrix(remainder).factorize().stds
        return LowRankCovariance(stds, subspace @ whitening, dual)

    def error(self, covariance: LowRankCovariance, columns: Array, tolerance: float) -> Array:
        """Return the exact covariance less the given one, times the `columns`."""
        xp = self.device.xp

        def flat(function: Callable[[Array], Array], vector: Array) -> Array:
            return xp.reshape(function(xp.reshape(vector, columns.shape)), (-1,))

        def product(vector: Array) -> Array:
            self.n_steps[-1] += 1
            return flat(self.times, vector)

        self.n_steps.append(0)
        solution = conjugate_gradients(
            product,
            lambda vector: flat(covariance.times, vector),
            xp.reshape(columns - self.times(covariance.times(columns)), (-1,)),
            tolerance=tolerance,
            max_steps=_MAX_SOLVE_STEPS,
        )
        if not bool(xp.all(xp.isfinite(solution))):
            raise InvalidCandidate("The precision is singular.")
        return xp.reshape(solution, columns.shape)

    def with_exact(self, covariance: LowRankCovariance, chosen: Array) -> LowRankCovariance:
        """Return the covariance, made exact for the combinations of weights `chosen`, (d, m)."""
        if not chosen.size:
            return covariance
        xp, columns = self.device.xp, self.for_each_output(chosen)
        rough = covariance.times(columns)
        sizes = xp.sqrt(xp.sum(columns * rough, axis=1, keepdims=True))
        solutions = rough / sizes + self.error(covariance, columns / sizes, _CHOSEN_TOLERANCE)
        products = xp.concat([covariance.dual, self.times(solutions)], axis=2)
        exact = self.deflated(xp.concat([covariance.root, solutions], axis=2), products)
        return replace(exact, stds=covariance.stds)

    def missing_variances(
        self, covariance: LowRankCovariance, least: int, most: int
    ) -> tuple[Array, Array]:
        """Estimate what each variance lacks, from between `least` and `most` random signs each.

        The second result holds the squared standard errors of the estimates. Both are on the host.
        """
        rng, shape = np.random.default_rng(_SEED), self.diagonal.shape
        device, variances = self.device, to_host(covariance.diagonal()).reshape(shape)
        stds = device.move(np.sqrt(variances)[..., None])
        (total, squares), count = np.zeros((2, *shape)), 0
        while True:
            size = min(max(_SOLVE_ENTRIES // variances.size, 1), max(count, least), most - count)
            signs = device.move(rng.choice([-1.0, 1.0], (*shape, size)))
            terms = signs * stds * self.error(covariance, signs / stds, _SIGNS_TOLERANCE)
            sums = read_back((device.xp.sum(terms, axis=2), vecdot(terms, terms)))
            total, squares = total + sums[0], squares + sums[1]
            count += size
            mean = total / count
            errors = np.maximum(squares / count - mean**2, 0.0) / max(count - 1, 1)
            is_enough = (
                np.quantile(errors / np.maximum(variances + mean, variances) ** 2, 0.9)
                <= _FINAL_ERROR**2
            )
            if count >= most or (count >= least and is_enough):
                return mean, errors


def _corrected(
    covariance: LowRankCovariance, prior: Array, missing: Array, squared_errors: Array
) -> LowRankCovariance:
    """Return the covariance with its diagonal part enlarged by the `missing` variances.

    The estimates are noisy, so they are shrunk towards a trend: a weight lacks a share of its
    variance that is proportional to how far the rows, and not the prior, determine it.
    """
    root = covariance.root
    variances, explained, prior = read_back((covariance.diagonal(), vecdot(root, root), prior))
    variances = variances.reshape(missing.shape)
    own = np.maximum(variances - explained, 1e-12 * variances)
    trend = own / variances * np.maximum(1 - prior * variances, 0.0)
    trend *= variances * np.sum(missing / variances) / max(trend.sum(), 1e-300)
    gaps = missing - trend
    gaps *= np.maximum(1 - _SIGNIFICANCE * squared_errors / np.maximum(gaps**2, 1e-300), 0.0)
    # A weight that the subspace all but explains has no part of its own to enlarge.
    ratios = 1 + (trend + gaps) / np.maximum(own, _SIGNS_TOLERANCE * variances)
    factors = device_of(root).move(np.sqrt(np.maximum(ratios, _LEAST_CORRECTION)))
    return replace(covariance, stds=covariance.stds * factors)


def _log_det(covariance: LowRankCovariance) -> float:
    """Estimate the precision's log determinant, as that of a diagonal plus ``dual @ dual.T``."""
    xp, whitened = namespace(covariance.stds), covariance.stds[..., None] * covariance.dual
    inner = identity(whitened.shape[2], whitened) + whitened.mT @ whitened
    return float(xp.sum(xp.linalg.slogdet(inner).logabsdet) - 2 * xp.sum(xp.log(covariance.stds)))


@dataclass
class Implicit:
    """The `LargeStructure` that needs only products.

    `chosen` has shape (d, m). Its columns are the combinations of weights whose variances are exact
    in the end. Its first `n_always` are exact throughout, because a prior is learnt from them.
    """

    rank: int  # the number of leading eigenvectors
    # The random signs for each weight, while the hyperparameters are learnt. With none, the
    # subspace holds the least shrunk weights in place of the eigenvectors.
    n_signs: int
    chosen: Array
    n_always: int
    known: Array  # (d, F): directions in which the rows say nothing, which would slow the solves
    subspace: Array | None = field(default=None, init=False)
    n_power_iterations: int = field(default=0, init=False)

    def inverter(self, rows: EvaluatedRows) -> Inverter:
        diagonal = rows.device.move(rows.diagonal())

        def invert(features: FeaturePrior, scale: Array, is_final: bool) -> Inverse:
            prior = features.precisions_at(1.0).reshape(-1, features.width)
            return self.inverse(Precision.of(rows.times, diagonal, prior, scale), is_final=is_final)

        return invert

    def _deflated(self, precision: Precision) -> LowRankCovariance:
        """Return the covariance that is exact for the leading eigenvectors, and refine those."""
        if not self.n_signs:
            return self._deflated_by_relevance(precision)
        if self.subspace is None:
            stds = DiagonalMatrix(precision.diagonal).factorize().stds[..., None]
            start = np.random.default_rng(_SEED).standard_normal((stds.shape[1], self.rank))
            self.subspace = stds**2 * precision.times(stds * precision.device.move(start))
        known = precision.for_each_output(self.known)
        subspace = precision.device.xp.concat([self.subspace, known], axis=2)
        products = precision.times(subspace)
        if self.n_power_iterations < _N_POWER_ITERATIONS:
            self.n_power_iterations += 1
            leading = precision.deflated(self.subspace, products[..., : self.rank])
            self.subspace = leading.dual / precision.diagonal[..., None]
        return precision.deflated(subspace, products)

    def _deflated_by_relevance(self, precision: Precision) -> LowRankCovariance:
        """Return the covariance that is exact given the weights that the prior shrinks most."""
        prior, diagonal = read_back((precision.prior, precision.diagonal))
        columns = np.argsort(prior.mean(axis=0) / diagonal.mean(axis=0))[: self.rank]
        subspace = np.zeros((diagonal.shape[1], columns.size))
        subspace[columns, np.arange(columns.size)] = 1
        subspace = precision.for_each_output(subspace)
        return precision.deflated(subspace, precision.times(subspace))

    def inverse(self, precision: Precision, *, is_final: bool) -> Inverse:
        deflated, n_outputs = self._deflated(precision), precision.diagonal.shape[0]
        chosen = self.chosen if is_final else self.chosen[:, : self.n_always]
        covariance = precision.with_exact(deflated, chosen)
        least = most = self.n_signs
        if is_final:
            least, most = _FINAL_SIGNS[0], max(_FINAL_SIGNS[1] // n_outputs, _FINAL_SIGNS[0])
        missing = squared_errors = np.zeros(precision.diagonal.shape)
        if most:
            missing, squared_errors = precision.missing_variances(covariance, least, most)
        variances, diagonal = read_back((covariance.diagonal(), precision.diagonal))
        variances = variances.reshape(missing.shape) + missing
        if is_final:
            covariance = _corrected(covariance, precision.prior, missing, squared_errors)
        inflation = float(np.max(np.abs(variances) * diagonal))
        converged = max(precision.n_steps, default=0) < _MAX_SOLVE_STEPS
        return Inverse(covariance, variances, _log_det(deflated), inflation, False, converged)
