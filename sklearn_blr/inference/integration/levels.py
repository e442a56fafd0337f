"""Integrate each level of one `Group` out of the likelihood, by adaptive Gauss-Hermite quadrature.

The other weights are the *core*. Given the core, the levels are independent, so each needs only an
integral over its own k weights. All rows inform the core, so Laplace's approximation suits it.

A level's weights are ``root @ e``, where e is standard normal under the prior. The work is done in
e, which stays well scaled however small the group's variance is.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy import sparse

from sklearn_blr.backend import Array
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_terms import RowTerms

# The nodes along each axis, by the number of a level's weights. A level whose outcomes are all the
# same has a skewed posterior, so a few would not do.
NODES_PER_AXIS = {1: 25, 2: 7, 3: 5}
_MAX_STEPS = 50  # of Newton's method, for the levels' modes and for the core
_LARGEST_MOVE = 2.0  # of a row's output in one step. It keeps a log link from overflowing.
_MODE_TOLERANCE = 0.02  # in sds. The modes only place the nodes, so they need not be exact.
_CORE_TOLERANCE = 0.1  # in sds. The last step is still taken, so far less than this remains.


class Conditional(NamedTuple):
    """The posterior at one covariance of the group."""

    loss: float  # minus the log evidence, up to a constant
    core: Array  # (p,), its mean
    core_root: Array  # (p, p), of its covariance
    modes: Array  # (levels, k), of e
    means: Array  # (levels, k), of the levels' weights
    covariances: Array  # (levels, k, k), given the core
    slopes: Array  # (levels, k, p), of the means in the core


@cache
def _nodes(size: int) -> tuple[Array, Array]:
    """Return nodes (Q, size), and the logs of their weights for an integral without a density."""
    points, weights = hermegauss(NODES_PER_AXIS[size])
    chosen = np.array(list(product(range(points.size), repeat=size)))
    return points[chosen], (np.log(weights) + points**2 / 2)[chosen].sum(axis=1)


@dataclass(frozen=True)
class LevelIntegrals:
    """The rows of a model with one output, and the core's prior."""

    design: Array  # (n, p), the core's columns
    level: Array  # (n,)
    values: Array  # (n, k), in the columns of each row's own level
    n_levels: int
    y: Array
    row_weights: Array
    offset: Array
    likelihood: ObservationModel
    prior_mean: Array  # (p,)
    prior_precision: Array  # (p, p)

    @cached_property
    def _by_level(self) -> Array:
        """The sparse matrix that sums weighted rows within each level."""
        shape = (self.n_levels, self.y.size)
        return sparse.csr_array((self.row_weights, (self.level, np.arange(self.y.size))), shape)

    def _terms(self, outputs: Array) -> RowTerms:
        """Return the loss and its derivatives, each shaped like the `outputs` (n, Q)."""
        terms = self.likelihood.terms(self.y.repeat(outputs.shape[1]), outputs.reshape(-1, 1))
        return RowTerms(*(part.reshape(outputs.shape) for part in terms[:3]))

    def _modes(self, base: Array, loadings: Array, modes: Array) -> tuple[Array, Array]:
        """Return each level's mode, and a root of the inverse of its curvature there."""
        size = loadings.shape[1]
        products = (loadings[:, :, None] * loadings[:, None, :]).reshape(-1, size**2)
        limits = np.full(self.n_levels, _LARGEST_MOVE)
        last = np.zeros_like(modes)
        for _ in range(_MAX_STEPS):
            terms = self._terms((base + np.vecdot(loadings, modes[self.level]))[:, None])
            gradient = self._by_level @ (terms.gradient * loadings) + modes
            curvature = (self._by_level @ (terms.curvature * products)).reshape(-1, size, size)
            roots = _inverse_roots(curvature + np.eye(size))
            whitened = np.vecdot(roots.mT, gradient[:, None, :])
            steps = -np.vecdot(roots, whitened[:, None, :])
            if np.abs(whitened).max() < _MODE_TOLERANCE:
                return modes + steps, roots
            moves = np.zeros(self.n_levels)
            np.maximum.at(moves, self.level, np.abs(np.vecdot(loadings, steps[self.level])))
            limits[np.vecdot(steps, last) < 0] /= 2  # A level could otherwise jump to and fro.
            last = steps * (limits / np.maximum(moves, limits))[:, None]
            modes = modes + last
        raise InvalidCandidate("The levels' modes were not found.")

    def _step(self, root: Array, core: Array, modes: Array) -> tuple[Conditional, float]:
        """Take one Newton step on the core. Return the result, and the full step's size in sds."""
        base, loadings = self.design @ core + self.offset, self.values @ root
        modes, roots = self._modes(base, loadings, modes)
        nodes, log_weights = _nodes(len(root))
        points = modes[:, :, None] + roots @ nodes.T  # (levels, k, Q)
        terms = self._terms(base[:, None] + np.einsum("nk,nkq->nq", loadings, points[self.level]))
        logs = log_weights - self._by_level @ terms.loss - np.sum(points**2, axis=1) / 2
        largest = logs.max(axis=1, keepdims=True)
        shares = np.exp(logs - largest)
        totals = shares.sum(axis=1, keepdims=True)
        shares /= totals
        loss = -np.sum(largest + np.log(totals)) - np.log(np.linalg.diagonal(roots)).sum()

        # The curvature is the expected one, less the variance of the gradient (Louis, 1982).
        row_shares, gaps = shares[self.level], core - self.prior_mean
        gradients = np.vecdot(row_shares, terms.gradient)
        gradient = (self.row_weights * gradients) @ self.design + self.prior_precision @ gaps
        curvatures = self.row_weights * np.vecdot(row_shares, terms.curvature)
        precision = (self.design.T * curvatures) @ self.design + self.prior_precision
        deviations = (terms.gradient - gradients[:, None]) * np.sqrt(row_shares)
        for own in deviations.T:
            scores = self._by_level @ (own[:, None] * self.design)
            precision -= scores.T @ scores
        (core_root,) = _inverse_roots(precision[None])
        whitened = gradient @ core_root
        step = -core_root @ whitened
        loss += (gaps @ self.prior_precision @ gaps - whitened @ whitened) / 2
        loss -= np.log(np.diagonal(core_root)).sum()
        step *= _LARGEST_MOVE / max(np.abs(self.design @ step).max(), _LARGEST_MOVE)

        weights = root @ points
        means = np.vecdot(weights, shares[:, None, :])
        spread = (weights - means[..., None]) * np.sqrt(shares)[:, None, :]
        together = np.vecdot(spread[self.level], deviations[:, None, :])
        slopes = -np.stack([self._by_level @ (c[:, None] * self.design) for c in together.T], 1)
        means += slopes @ step
        found = Conditional(loss, core + step, core_root, modes, means, spread @ spread.mT, slopes)
        return found, float(np.linalg.norm(whitened))

    def given(self, root: Array, core: Array, modes: Array) -> Conditional:
        """Return the posterior at this `root` of the group's covariance, from a first guess."""
        for _ in range(_MAX_STEPS):
            found, size = self._step(root, core, modes)
            if size < _CORE_TOLERANCE:
                return found
            core, modes = found.core, found.modes
        raise InvalidCandidate("The core's mode was not found.")


def _inverse_roots(matrices: Array) -> Array:
    """Return a triangular square root of the inverse of each matrix, (m, k, k)."""
    if matrices.shape[1] == 1:  # LAPACK's overhead for each matrix would be most of the work.
        return matrices**-0.5
    return np.linalg.inv(np.linalg.cholesky(matrices)).mT
