"""Prior correlations between the weights of one level, as of its intercept and its slopes.

A prior's `precisions` remain the inverses of the weights' marginal variances. With correlations,
its precision matrix is their diagonal plus a sparse *coupling*.

A k x k correlation matrix is learnt through k (k - 1) / 2 unconstrained *angles*. They are the
inverse hyperbolic tangents of its partial correlations (Lewandowski, Kurowicka and Joe, 2009).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array


@dataclass(frozen=True)
class Correlation:
    """The weights in each row of `columns`, (levels, k), have this correlation `matrix`."""

    columns: Array
    matrix: Array

    @classmethod
    def none(cls, columns: Array) -> Self:
        return cls(columns, np.eye(columns.shape[1]))

    @cached_property
    def angles(self) -> Array:
        root = np.linalg.cholesky(self.matrix)
        remainders = np.sqrt(np.cumsum(root[:, ::-1] ** 2, axis=1)[:, ::-1])
        below = np.tril_indices(len(root), -1)
        return np.arctanh(root[below] / remainders[below])

    def at(self, angles: Array) -> Self:
        root = correlation_roots(angles)
        return type(self)(self.columns, root @ root.T)

    def prior_covariances(self, precisions: Array) -> Array:
        """Return each level's prior covariance, (levels, k, k), given one output's `precisions`."""
        stds = precisions[self.columns] ** -0.5
        return stds[:, :, None] * self.matrix * stds[:, None, :]

    def effective_parameters(self, precisions: Array, covariances: Array) -> Array:
        """Return how far the rows determine each weight, (..., levels, k).

        `covariances` (..., levels, k, k) are those of the posterior.
        """
        roots = np.sqrt(precisions[self.columns])
        whitened = roots[:, :, None] * covariances * roots[:, None, :]
        return 1 - np.sum(np.linalg.inv(self.matrix) * whitened, axis=-1)


def _size(angles: Array) -> int:
    return (1 + math.isqrt(1 + 8 * angles.shape[-1])) // 2


def correlation_roots(angles: Array) -> Array:
    """Return the lower Cholesky factors (..., k, k) of the correlation matrices at `angles`."""
    size = _size(angles)
    padded = np.zeros((*angles.shape[:-1], size, size))
    padded[..., *np.tril_indices(size, -1)] = angles
    shrinkage = 1 / np.cosh(padded)
    return (np.tanh(padded) + np.eye(size)) * np.cumprod(shrinkage, axis=-1) / shrinkage


def log_det_at(angles: Array) -> Array:
    """Return the log determinant of each correlation matrix."""
    return -2 * np.log(np.cosh(angles)).sum(axis=-1)


def hyperprior_loss(angles: Array) -> Array:
    """Return minus the log density of the `angles` if all correlation matrices are as likely."""
    size = _size(angles)
    return np.log(np.cosh(angles)) @ (size - np.tril_indices(size, -1)[1])


def _scattered(correlations: Sequence[Correlation], blocks: Sequence[Array], size: int) -> Array:
    """Return the sparse matrix that has each correlation's `blocks` (levels, k, k) in place."""
    total = sparse.csr_array((size, size))
    for each, entries in zip(correlations, blocks, strict=True):
        rows = np.broadcast_to(each.columns[:, :, None], entries.shape)
        total += sparse.csr_array((entries.ravel(), (rows.ravel(), rows.mT.ravel())), total.shape)
    return total


def precision_root(correlations: Sequence[Correlation], precisions: Array) -> Array:
    """Return a sparse R such that ``R.T @ R`` is one output's precision matrix."""
    roots = np.sqrt(precisions)
    if not correlations:
        return sparse.diags_array(roots)
    blocks = [
        (np.linalg.inv(np.linalg.cholesky(each.matrix)) - np.eye(len(each.matrix)))
        * roots[each.columns][:, None, :]
        for each in correlations
    ]
    return sparse.diags_array(roots) + _scattered(correlations, blocks, roots.size)


def coupling(correlations: Sequence[Correlation], precisions: Array) -> Array:
    """Return the sparse matrix that the correlations add to one output's diagonal precision."""
    blocks = []
    for each in correlations:
        roots = np.sqrt(precisions[each.columns])
        excess = np.linalg.inv(each.matrix) - np.eye(len(each.matrix))
        blocks.append(roots[:, :, None] * excess * roots[:, None, :])
    return _scattered(correlations, blocks, precisions.size)


def normalizer(correlations: Sequence[Correlation]) -> float:
    """Return what the correlations add to minus the log density of one output's weights at zero."""
    return sum(len(each.columns) * float(log_det_at(each.angles)) / 2 for each in correlations)
