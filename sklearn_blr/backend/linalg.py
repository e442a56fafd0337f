"""Linear algebra that the array API lacks. Leading axes are batches.

None of it calls SciPy, whose BLAS has a thread pool of its own that fights NumPy's.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from numpy.linalg import LinAlgError

from sklearn_blr.backend.arrays import Array, as_float, device_of, namespace
from sklearn_blr.backend.blocks import even_slices
from sklearn_blr.backend.sparse import SparseRows, dense, sparse_gram

# Below this size one LAPACK call beats splitting a triangular matrix into matrix products.
_LEAF_SIZE = 32
_PANEL_WIDTH = 100


def cholesky(matrix: Array) -> Array:
    """The lower factor. Raises `LinAlgError` unless the matrix is finite and positive-definite."""
    xp = namespace(matrix)
    factor = xp.linalg.cholesky(matrix)
    # CuPy signals failure with NaN, and NumPy lets NaN through.
    if not math.isfinite(float(xp.sum(xp.linalg.diagonal(factor)))):
        raise LinAlgError("Matrix is not positive definite")
    return factor


def rounded_cholesky(covariance: Array) -> Array:
    """Lower factors, in float64, of covariances that may be singular to their dtype's rounding.

    A failure may show only as NaN, because a check for each block would make a GPU wait.
    """
    xp = namespace(covariance)
    epsilon = float(xp.finfo(covariance.dtype).eps)
    covariance = as_float(covariance)
    slack = epsilon * (1 + 4 * xp.linalg.trace(covariance))
    covariance = covariance + slack[:, None, None] * identity(covariance.shape[-1], slack)
    return xp.linalg.cholesky(covariance)


def invert_upper(upper: Array) -> Array:
    """The inverse of an upper-triangular matrix."""
    xp = namespace(upper)
    size = upper.shape[-1]
    if size <= _LEAF_SIZE:
        return xp.linalg.inv(upper)
    half = size // 2
    first = invert_upper(upper[..., :half, :half])
    second = invert_upper(upper[..., half:, half:])
    inverse = xp.zeros_like(upper)
    inverse[..., :half, :half] = first
    inverse[..., half:, half:] = second
    inverse[..., :half, half:] = -(first @ upper[..., :half, half:]) @ second
    return inverse


def identity(size: int, reference: Array) -> Array:
    device = device_of(reference)
    return device.xp.eye(size, dtype=reference.dtype, device=device.handle)


def matvec(matrices: Array, vector: Array) -> Array:
    """A block-diagonal matrix, given as ``(blocks, n, n)``, times a flat vector."""
    xp = namespace(vector)
    return xp.reshape(matrices @ xp.reshape(vector, (*matrices.shape[:2], 1)), (-1,))


def _panels(size: int) -> list[tuple[int, int]]:
    return [(part.start, part.stop) for part in even_slices(size, max(1, size // _PANEL_WIDTH))]


def times_upper(matrix: Array, upper: Array) -> Array:
    """``matrix @ upper``, skipping most of the zeros of the upper-triangular factor."""
    panels = [matrix[..., :j] @ upper[..., :j, i:j] for i, j in _panels(upper.shape[-1])]
    return panels[0] if len(panels) == 1 else namespace(upper).concat(panels, axis=-1)


def congruence(upper: Array, symmetric: Array) -> Array:
    """``upper.T @ symmetric @ upper``."""
    return times_upper(times_upper(symmetric, upper).mT, upper)


def squared_row_norms(rows: Array, matrix: Array, *, upper: bool) -> Array:
    """``|rows[i] @ matrix|^2`` for each row, skipping the zeros of an `upper` triangle."""
    xp, is_host = namespace(rows), device_of(rows).is_host
    size = matrix.shape[1]
    total = 0.0
    for start, stop in _panels(size) if upper else [(0, size)]:
        product = rows[:, :stop] @ matrix[:stop, start:stop]
        # On CuPy, `vecdot` is a batch of 1 x 1 matrix products.
        total = total + (xp.vecdot(product, product) if is_host else xp.sum(product**2, axis=1))
    return total


def weighted_gram(rows: Array, weights: Array) -> Array:
    """``rows.T @ diag(weights) @ rows``."""
    device = device_of(weights)
    if isinstance(rows, SparseRows) and device.is_host:
        return sparse_gram(rows, weights)
    rows = dense(rows)
    if device.is_host and weights.min() >= 0:
        # NumPy recognises `a.T @ a` and computes one triangle.
        rows = rows * device.xp.sqrt(weights)[:, None]
        return rows.T @ rows
    return rows.T @ (rows * weights[:, None])


def conjugate_gradients(
    product: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    vector: Array,
    *,
    tolerance: float,
    max_steps: int,
) -> Array:
    """Solve ``product(x) = vector`` to a relative `tolerance`, for a positive-definite product."""
    solution = namespace(vector).zeros_like(vector)
    residual, direction = vector, precondition(vector)
    size = float(residual @ direction)
    enough = tolerance**2 * size
    for _ in range(max_steps):
        image = product(direction)
        curvature = float(direction @ image)
        if curvature <= 0:
            break
        solution = solution + (size / curvature) * direction
        residual = residual - (size / curvature) * image
        preconditioned = precondition(residual)
        size, last_size = float(residual @ preconditioned), size
        if size <= enough:
            break
        direction = preconditioned + (size / last_size) * direction
    return solution
