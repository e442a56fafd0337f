"""Least squares, reduced to one pseudo-row for each weight.

A squared loss depends on the rows only through a square root of their Gram matrix. One basis
diagonalises both that matrix and the prior's precision. In that basis the exact posterior has a
diagonal covariance, and a step of the rule costs O(weights). The rule does not depend on the basis,
so its iterates are those of a full covariance.

The reduction and the change of basis are ordinary linear algebra, and do not use the rule.
"""

from __future__ import annotations

from dataclasses import dataclass

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend.linalg import invert_upper, weighted_gram
from sklearn_blr.backend.sparse import dense, times_rows
from sklearn_blr.data import Batch, BlockHint, Rows, Source
from sklearn_blr.data.scaling import Design
from sklearn_blr.data.target import values_and_sizes
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.models.base import DataTerm


def _values_and_weights(batch: Batch) -> tuple[Array, Array]:
    """Return a block's values of y, and the factor on each row's squared error."""
    y, size = values_and_sizes(batch.y)
    return y, batch.weight * size


def _weighted_with_target(design: Design, batch: Batch) -> Array:
    """Return a block's scaled design matrix, with y as a last column, times its weights' roots."""
    xp, (y, weight) = namespace(batch.y), _values_and_weights(batch)
    return xp.concat([dense(design.rows(batch.X)), y[:, None]], axis=1) * xp.sqrt(weight)[:, None]


def root_by_gram(design: Design, rows: Source, targets: Array | None = None) -> Array:
    """Return a small matrix that has the same weighted Gram matrix as ``[design, y]``.

    Forming the Gram matrix is fast, but it squares the condition number. For rows in memory,
    several `targets` (n, T) may take the place of y.
    """
    is_plain = not (rows.is_weighted or rows.is_sparse)
    width = design.width

    def products(batch: Batch) -> tuple[Array, Array, Array]:
        scaled, (y, weight) = design.rows(batch.X), _values_and_weights(batch)
        y = y[:, None] if targets is None else targets[batch.rows, :]
        if is_plain and batch.y.ndim == 1:
            return scaled.T @ scaled, y.T @ scaled, y.T @ y
        weighted_y = weight * y.T
        return weighted_gram(scaled, weight), times_rows(weighted_y, scaled), weighted_y @ y

    n_sums = width**2 if rows.device.is_host else None
    return _root(*rows.sum(products, BlockHint(16 * width, width, n_sums)))


def root_of_site(site: DataSite) -> Array:
    """Return what `root_by_gram` would, for discarded rows of which only the site remains."""
    root = _root(site.curvature.dense(), site.linear[None, :], like([[2 * site.loss]], site.linear))
    y = root[:, -1] + root[:, :-1] @ site.anchor
    return namespace(root).concat([root[:, :-1], y[:, None]], axis=1)


def _root(gram: Array, cross: Array, total: Array) -> Array:
    """Return R such that ``R.T @ R`` is ``[[gram, cross.T], [cross, total]]``.

    The matrix may be singular, so this uses an eigendecomposition, after scaling to a unit
    diagonal.
    """
    xp = namespace(gram)
    gram = xp.concat([xp.concat([gram, cross.T], axis=1), xp.concat([cross, total], axis=1)])
    norms = xp.sqrt(xp.maximum(xp.linalg.diagonal(gram), 0.0))
    divisor = xp.where(norms > 0, norms, 1.0)
    values, vectors = xp.linalg.eigh(gram / divisor / divisor[:, None])
    return xp.sqrt(xp.maximum(values, 0.0))[:, None] * vectors.T * norms


def root_by_qr(design: Design, rows: Source) -> Array:
    """Return what `root_by_gram` does, by a QR decomposition.

    That keeps twice the digits on collinear columns, at about ten times the cost.
    """

    def triangle(matrix: Array) -> Array:
        xp = namespace(matrix)  # Dask's partitions are combined on the host.
        return matrix if matrix.shape[0] <= matrix.shape[1] else xp.linalg.qr(matrix)[1]

    return rows.reduce(
        lambda batch: triangle(_weighted_with_target(design, batch)),
        lambda first, second: triangle(namespace(first).concat([first, second])),
        BlockHint(16 * design.width, 4 * design.width),
    )


@dataclass(frozen=True)
class DiagonalLeastSquares:
    """A `Model` in which pseudo-row j depends only on weight j, with the slope ``X[j, 0]``.

    `remainder` is the part of the loss that no weights can explain.
    """

    remainder: float

    def data_term(self, q: Gaussian, rows: Source) -> DataTerm:
        assert isinstance(rows, Rows)
        slope = rows.X[:, 0]
        error = slope * q.mean - rows.y
        curvature = slope**2
        variance_loss = 0.5 * float(curvature @ q.variance)
        loss = self.remainder + 0.5 * float(error @ error) + variance_loss
        xp = namespace(error)
        rounding = 1e-15 * (loss + float(xp.abs(error) @ xp.abs(rows.y)))
        return DataTerm(q.diagonal_site(slope * error, curvature), loss, variance_loss, rounding)


@dataclass(frozen=True)
class Eigenbasis:
    """A least-squares problem in diagonal form, in coordinates u with the weights ``basis @ u``."""

    model: DiagonalLeastSquares
    rows: Rows
    prior_precisions: Array
    basis: Array
    inverse: Array  # of `basis`
    log_determinant: float  # the log of the absolute determinant of `basis`
    inflation: float  # the largest variance inflation factor: about the condition number squared


def diagonalize(root: Array, prior_root: Array, ratio: float) -> Eigenbasis:
    """Diagonalise the data and the prior together, by a generalised singular value decomposition.

    `root` is what `root_by_gram` or `root_by_qr` returns, and `prior_root` is a square root of the
    prior's precision. `ratio` is a guess at the prior's precision scale divided by the noise's
    precision, and affects only rounding.
    """
    xp = namespace(root)
    size = prior_root.shape[0]
    data, y = root[:, :size], root[:, size]
    orthogonal, upper = xp.linalg.qr(xp.concat([data, ratio**0.5 * prior_root]))
    if not bool(xp.all(xp.linalg.diagonal(upper) != 0)):
        raise InvalidCandidate("Neither the rows nor the prior determine some weight.")
    n_rows = data.shape[0]
    left, singular, right = xp.linalg.svd(orthogonal[:n_rows, :], full_matrices=n_rows < size)
    projection = y @ left
    error = y - left @ projection
    padding = xp.zeros_like(prior_root[0, singular.shape[0] - 1 : -1])
    prior_rows = orthogonal[n_rows:, :] @ right.T
    basis = invert_upper(upper) @ right.T
    return Eigenbasis(
        model=DiagonalLeastSquares(0.5 * float(error @ error)),
        rows=Rows(xp.concat([singular, padding])[:, None], xp.concat([projection, padding])),
        prior_precisions=xp.sum(prior_rows**2, axis=0) / ratio,
        basis=basis,
        inverse=right @ upper,
        log_determinant=-float(xp.sum(xp.log(xp.abs(xp.linalg.diagonal(upper))))),
        inflation=float(xp.max(xp.sum(upper**2, axis=0) * xp.sum(basis**2, axis=1))),
    )
