"""A covariance that is diagonal except in a few directions, for models with very many weights.

Each of K outputs has d weights, which are independent of the other outputs'. Their deviation from
the mean is ``(I - left @ dual.T) @ base + root @ z``. Here z is standard normal, and `base` has
independent coordinates, except within a level that has random slopes. The first term removes the
chosen directions from `base`, and the second gives them their own covariance. No d x d matrix is
stored, except an optional basis that all outputs share.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import ClassVar, Self

import numpy as np
from scipy.linalg import block_diag

from sklearn_blr.backend import Array, Device, device_of, namespace, to_host
from sklearn_blr.backend.blocks import even_slices
from sklearn_blr.backend.indexing import take
from sklearn_blr.backend.linalg import vecdot
from sklearn_blr.backend.sparse import SparseRows, squared

# Sparse rows come in tall blocks, so they are multiplied by this many directions at a time. The
# product then stays in the processor's cache.
_SPARSE_PANEL = 32
_NEGLIGIBLE_CHANGE = 1e-9  # of a direction's precision, relative to the diagonal part's


@dataclass(frozen=True)
class LevelCorrelations:
    """The correlations within each level, between the base coordinates of its k weights.

    A row has values in the columns of one level only. Its raw values there are its design row's
    less the `offsets`, times the `scales`.
    """

    columns: Array  # (levels, k)
    matrices: Array  # (K, levels, k, k)
    offsets: Array  # (levels, k)
    scales: Array  # (levels, k)

    def covariances(self, stds: Array) -> Array:
        """Return the base's covariance in each level, (K, levels, k, k), less its diagonal."""
        own = stds[:, self.columns]
        return own[..., None] * (self.matrices - np.eye(own.shape[2])) * own[..., None, :]

    def times(self, stds: Array, columns: Array) -> Array:
        """Multiply each output's `columns`, (K, d, n), by the `covariances`."""
        products = np.zeros_like(columns)
        products[:, self.columns] = self.covariances(stds) @ columns[:, self.columns]
        return products

    def raw_sums(self, weights: Array, slot: int, width: int) -> Array:
        """Return vectors (K, width) that sum `weights` (K, levels) times one slot's scaled values.

        Multiplied by a design row, they give that sum for the row's own level. The last column must
        be the intercept's, unless the `offsets` are zero.
        """
        vectors = np.zeros((len(weights), width))
        vectors[:, self.columns[:, slot]] = weights
        vectors[:, -1] -= weights @ self.offsets[:, slot]
        return vectors

    def row_pairs(self, stds: Array) -> tuple[Array, Array]:
        """Return a pair as in `LowRankCovariance._pairs`, which gives rows these correlations.

        The pair is no covariance of the weights, as it relies on a row having only one level.
        """
        covariances, (n_outputs, width) = self.covariances(stds), stds.shape
        firsts, seconds = [], []
        for a, b in combinations(range(self.columns.shape[1]), 2):
            scales = np.tile(self.scales[:, b], (n_outputs, 1))
            firsts.append(self.raw_sums(2 * covariances[..., a, b] / scales, a, width))
            seconds.append(self.raw_sums(scales, b, width))
        # These two add the terms that involve the offsets, of which every row has all.
        shifted, constant = np.zeros((2, n_outputs, width))
        products = np.vecdot(covariances, self.offsets[:, None, :])
        shifted[:, self.columns] = 2 * products
        shifted[:, -1] -= np.sum(products * self.offsets, axis=(1, 2))
        constant[:, -1] = 1.0
        return np.stack([*firsts, shifted], axis=2), np.stack([*seconds, constant], axis=2)


@dataclass(frozen=True)
class LowRankCovariance:
    """A `StoredCovariance`. It counts as one direction where a noise scales it.

    During a fit its arrays may be on a device, except those of the `levels`. It then offers
    `times`, `solve`, `diagonal`, `of_levels`, `exact_part` and `output_variance`.
    """

    stds: Array  # (K, d), of the coordinates of `base`
    root: Array  # (K, d, r)
    dual: Array  # (K, d, a)
    left: Array | None = None  # (K, d, a). None means that it is the `root`.
    basis: Array | None = None  # (d, d), which maps the coordinates of `base` to weights
    # Independent coordinates with the right variances overstate the variance of a row, if the true
    # ones are correlated so as to cancel in it. This factor on their variances corrects that.
    row_factor: float = 1.0
    levels: LevelCorrelations | None = None  # There is then no `basis`.
    keeps_correlations: ClassVar[bool] = True

    def to(self, device: Device) -> Self:
        stds, root, dual, left, basis = (
            None if each is None else device.move(each)
            for each in (self.stds, self.root, self.dual, self.left, self.basis)
        )
        return replace(self, stds=stds, root=root, dual=dual, left=left, basis=basis)

    def for_rows(self) -> Self:
        """Return the covariance that is right for rows' outputs, and not for single weights."""
        return replace(self, stds=self.stds * self.row_factor**0.5, row_factor=1.0)

    @property
    def _left(self) -> Array:
        return self.root if self.left is None else self.left

    def _base_times(self, columns: Array) -> Array:
        variances = self.stds[..., None] ** 2
        if self.basis is not None:
            return self.basis @ (variances * (self.basis.T @ columns))
        products = variances * columns
        if self.levels is not None:
            within = self.levels.times(to_host(self.stds), to_host(columns))
            products += device_of(columns).move(within)
        return products

    def times(self, columns: Array) -> Array:
        """Multiply each output's columns, of shape (K, d, n), by its covariance."""
        along_root = self.root.mT @ columns
        along_left = along_root if self.left is None else self.left.mT @ columns
        based = self._base_times(columns - self.dual @ along_left)
        if self.left is None:
            return based + self.root @ (along_root - self.dual.mT @ based)
        return based - self.left @ (self.dual.mT @ based) + self.root @ along_root

    def solve(self, vector: Array) -> Array:
        """Return the covariance times a flat `vector`, which solves the precision's system."""
        xp = namespace(vector)
        return xp.reshape(self.times(xp.reshape(vector, (*self.stds.shape, 1))), (-1,))

    def times_rows(self, rows: Array) -> Array:
        """Multiply each row of an (n, K * d) array by the covariance."""
        return self.times(rows.T.reshape(*self.stds.shape, -1)).reshape(-1, len(rows)).T

    def with_rows(self, rows: Array) -> Self:
        """Return roughly the covariance once ``rows.T @ rows`` is added to the precision.

        Only the independent coordinates change. The `root` has the directions that the earlier rows
        know best, and a few more rows add little to those.
        """
        rows = rows.reshape(-1, *self.stds.shape)
        added = np.sum((rows if self.basis is None else rows @ self.basis) ** 2, axis=0)
        return replace(self, stds=self.stds / np.sqrt(1 + self.stds**2 * added))

    def precision_parts(self) -> tuple[Array, Array, Array]:
        """Return a `diagonal`, a `factor` (r, d) and `signs` (r,) that describe the precision.

        It is ``diag(diagonal) + factor.T @ diag(signs) @ factor``, by Woodbury's identity. There
        must be one output and no `basis`.
        """
        # A coordinate without variance of its own borrows some, which a further pair takes back.
        (own,), lacking = self.stds**2, np.flatnonzero(self.stds == 0)
        own[lacking] = self._variances[lacking]
        borrowed = np.zeros((own.size, lacking.size))
        borrowed[lacking, np.arange(lacking.size)] = np.sqrt(own[lacking])
        pairs = [(first[0], second[0]) for first, second in self._pairs()]
        first, second = map(np.hstack, zip(*pairs, (borrowed, -borrowed), strict=True))
        stds = np.sqrt(own)[:, None]
        axes, triangle = np.linalg.qr(np.hstack([first, second]) / stds)
        product = triangle[:, : first.shape[1]] @ triangle[:, first.shape[1] :].T
        values, vectors = np.linalg.eigh((product + product.T) / 2)
        changes = 1 / np.maximum(1 + values, np.finfo(float).eps) - 1
        is_used = np.abs(changes) > _NEGLIGIBLE_CHANGE
        factor = axes @ (vectors * np.sqrt(np.abs(changes)))[:, is_used] / stds
        return 1 / own, factor.T, np.sign(changes[is_used])

    def exact_part(self) -> Self:
        """Return the covariance of the directions of the `root` alone."""
        return type(self)(0 * self.stds, self.root, self.dual[..., :1], self.root[..., :1])

    def _pairs(self) -> list[tuple[Array, Array]]:
        """Return pairs (A, B). The covariance is the base's plus each symmetric part of A B'."""
        based = self._base_times(self.dual)
        partner = self._left @ (self.dual.mT @ based)
        partner -= 2 * based
        if self.left is None:
            return [(self.root, partner + self.root)]
        return [(self.left, partner), (self.root, self.root)]

    @cached_property
    def _variances(self) -> Array:
        xp = namespace(self.stds)
        base = self.stds**2 if self.basis is None else self.stds**2 @ (self.basis**2).T
        total = base + sum(vecdot(*pair) for pair in self._pairs())
        return xp.reshape(xp.maximum(total, 0.0), (-1,))

    def diagonal(self) -> Array:
        return self._variances

    def output_variance(self, n_outputs: int, device: Device) -> _LowRankVariance:
        pairs = []

        def by_weight(array: Array) -> Array:
            xp = namespace(array)
            swapped = xp.permute_dims(array, (1, 0, 2))
            # Flattening makes the array contiguous, so that each block of rows need not.
            return device.move(xp.reshape(xp.reshape(swapped, (-1,)), swapped.shape))

        within_levels = [] if self.levels is None else [self.levels.row_pairs(to_host(self.stds))]
        for first, second in within_levels + self._pairs():
            moved = by_weight(first)
            pairs.append((moved, moved if second is first else by_weight(second)))
        basis = None if self.basis is None else device.move(self.basis)
        return _LowRankVariance(device.move(self.stds**2), basis, pairs)

    def sample(
        self, rng: np.random.Generator, n_samples: int, std_factors: Array | None = None
    ) -> Array:
        draws = rng.standard_normal((*self.stds.shape, n_samples))
        if (levels := self.levels) is not None:
            draws[:, levels.columns] = (
                np.linalg.cholesky(levels.matrices) @ draws[:, levels.columns]
            )
        draws *= self.stds[..., None]
        draws = draws if self.basis is None else self.basis @ draws
        draws -= self._left @ (self.dual.mT @ draws)
        draws += self.root @ rng.standard_normal((len(self.root), self.root.shape[2], n_samples))
        return draws.reshape(-1, n_samples) * (1.0 if std_factors is None else std_factors)

    def variances_after(self, units: Array) -> Array:
        rows = units if self.basis is None else units @ self.basis
        variances = (rows**2 @ self.stds.T**2).T
        if (levels := self.levels) is not None:
            covariances = levels.covariances(self.stds)
            for a, b in combinations(range(levels.columns.shape[1]), 2):
                both = units[:, levels.columns[:, a]] * units[:, levels.columns[:, b]]
                variances += 2 * (both @ covariances[..., a, b].T).T
        for first, second in self._pairs():
            for output, (one, other) in enumerate(zip(first, second, strict=True)):
                for panel in even_slices(one.shape[1], -(-one.shape[1] // _SPARSE_PANEL)):
                    variances[output] += np.vecdot(units @ one[:, panel], units @ other[:, panel])
        return np.maximum(variances, 0.0).ravel()

    def of_levels(self, columns: Array, width: int) -> Array:
        """Return the covariance of each row of `columns`, (levels, k), for each output."""
        stds = to_host(self.stds)
        total = stds[:, columns][..., None] ** 2 * np.eye(columns.shape[1])
        if self.levels is not None and np.array_equal(self.levels.columns, columns):
            total += self.levels.covariances(stds)
        for first, second in self._pairs():
            products = to_host(take(first, columns, axis=1) @ take(second, columns, axis=1).mT)
            total += (products + products.mT) / 2
        return total

    def dense_after(self, units: Array) -> Array:
        columns = np.broadcast_to(units.T.toarray(), (len(self.stds), *units.T.shape))
        return block_diag(*(units @ block for block in self.times(columns)))

    def scaled(self, output_scales: Array) -> Self:
        if np.all(output_scales == 1):
            return self
        scales = output_scales[:, None, None]
        dual = self.dual / scales if self.left is None else self.dual
        return replace(self, stds=self.stds * scales[..., 0], root=self.root * scales, dual=dual)

    def prior_shares(self, prior_precisions: Array) -> Array:
        return np.mean(prior_precisions * self._variances, keepdims=True)

    def scale_directions(self, std_factors: Array) -> Self:
        return self.scaled(np.maximum(std_factors, np.finfo(float).eps))

    def seen_by_rows(self) -> Self:
        return self


@dataclass(frozen=True)
class _LowRankVariance:
    """The `RowVariance` of a `LowRankCovariance`. It needs only products with the rows."""

    variances: Array
    basis: Array | None
    pairs: list[tuple[Array, Array]]  # each array of shape (d, K, columns)

    @property
    def values_per_row(self) -> int:
        n_outputs, width = self.variances.shape
        return 2 * width + n_outputs * (2 * self.pairs[-1][0].shape[2] + 8)

    def sparse_sums(self, width: int, device: Device) -> int | None:
        return width if self.basis is None else None

    def variance(self, rows: Array) -> Array:
        xp, (n_outputs, width) = namespace(self.variances), self.variances.shape
        total = squared(rows if self.basis is None else rows @ self.basis) @ self.variances.T

        def times(columns: Array) -> Array:
            products = rows @ xp.reshape(columns, (width, -1))
            return xp.reshape(products, (rows.shape[0], n_outputs, -1))

        for first, second in self.pairs:
            rank, is_sparse = first.shape[2], isinstance(rows, SparseRows)
            for panel in even_slices(
                rank, min(-(-n_outputs * rank // _SPARSE_PANEL), rank) if is_sparse else 1
            ):
                one = times(first[..., panel])
                other = one if second is first else times(second[..., panel])
                total = total + (
                    np.einsum("nkr,nkr->nk", one, other)
                    if xp is np
                    else xp.sum(one * other, axis=2)
                )
        return xp.maximum(total, 0.0)
