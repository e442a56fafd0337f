"""Linear algebra that the array API lacks. Leading axes are batch axes.

Nothing here calls SciPy's linear algebra. Its BLAS has a thread pool of its own, which would
compete with NumPy's for the cores.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.linalg import LinAlgError

from sklearn_blr.backend.arrays import (
    Array,
    as_float,
    device_of,
    is_cupy,
    is_device_array,
    namespace,
)
from sklearn_blr.backend.blocks import even_slices
from sklearn_blr.backend.sparse import SparseRows, dense, sparse_gram

# A triangular matrix with at most this many rows is inverted by one LAPACK call. For so small a
# matrix, splitting it further would cost more in overhead than it saves.
_LEAF_SIZE = 32
# The fewest columns in a panel, which is a group of columns of a triangular matrix. Narrower panels
# skip more zeros, but make smaller and less efficient matrix products.
_PANEL_WIDTH = 100


def cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor.

    Raises `LinAlgError` unless the matrix is finite and positive-definite.
    """
    xp = namespace(matrix)
    factor = xp.linalg.cholesky(matrix)
    # CuPy signals failure with NaN, and NumPy lets NaN through.
    if not math.isfinite(float(xp.sum(xp.linalg.diagonal(factor)))):
        raise LinAlgError("Matrix is not positive definite")
    return factor


def rounded_cholesky(covariance: Array) -> Array:
    """Return float64 lower Cholesky factors of covariances (n, k, k) that may be singular.

    A jitter of the size of the input dtype's rounding error is added to each diagonal. A failure
    may show only as NaN, because checking each block would make the host wait for a GPU.
    """
    xp = namespace(covariance)
    epsilon = float(xp.finfo(covariance.dtype).eps)
    covariance = as_float(covariance)
    jitter = epsilon * (1 + 4 * xp.linalg.trace(covariance))
    covariance = covariance + jitter[:, None, None] * identity(covariance.shape[-1], jitter)
    return xp.linalg.cholesky(covariance)


def invert_upper(upper: Array) -> Array:
    """Return the inverse of an upper-triangular matrix.

    CuPy has a triangular solve. NumPy has none, so there the matrix is inverted by blocks.
    """
    xp = namespace(upper)
    size = upper.shape[-1]
    if is_cupy(upper):
        from cupyx.scipy.linalg import solve_triangular

        unit = identity(size, upper)
        if upper.size == size * size:  # The batched routine is meant for many small matrices.
            return solve_triangular(upper.reshape(size, size), unit).reshape(upper.shape)
        return solve_triangular(upper, xp.broadcast_to(unit, upper.shape))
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
    """Return an identity matrix with the dtype and device of `reference`."""
    device = device_of(reference)
    return device.xp.eye(size, dtype=reference.dtype, device=device.handle)


def vecdot(first: Array, second: Array) -> Array:
    """Return the inner products along the last axis.

    On CuPy, `xp.vecdot` runs as a batch of 1 x 1 matrix products, so a plain sum is used there.
    """
    if is_device_array(first):
        return namespace(first).sum(first * second, axis=-1)
    return np.vecdot(first, second)


def matvec(matrices: Array, vector: Array) -> Array:
    """Multiply a block-diagonal matrix, given as (blocks, n, n), by a vector (blocks * n,)."""
    xp = namespace(vector)
    return xp.reshape(matrices @ xp.reshape(vector, (*matrices.shape[:2], 1)), (-1,))


def _panels(size: int) -> list[tuple[int, int]]:
    """Return the start and stop of each panel, for a matrix with `size` columns."""
    return [(part.start, part.stop) for part in even_slices(size, max(1, size // _PANEL_WIDTH))]


def times_upper(matrix: Array, upper: Array) -> Array:
    """Return ``matrix @ upper``, skipping most of the zeros of the upper-triangular factor."""
    panels = [matrix[..., :j] @ upper[..., :j, i:j] for i, j in _panels(upper.shape[-1])]
    return panels[0] if len(panels) == 1 else namespace(upper).concat(panels, axis=-1)


def congruence(upper: Array, symmetric: Array) -> Array:
    """Return ``upper.T @ symmetric @ upper``, for an upper-triangular `upper`."""
    return times_upper(times_upper(symmetric, upper).mT, upper)


def squared_row_norms(rows: Array, matrix: Array, *, upper: bool) -> Array:
    """Return the squared norm of each row of ``rows @ matrix``, with shape (n,).

    If `upper` is true, the matrix is upper-triangular and most of its zeros are skipped.
    """
    size = matrix.shape[1]
    total = 0.0
    for start, stop in _panels(size) if upper else [(0, size)]:
        product = rows[:, :stop] @ matrix[:stop, start:stop]
        total = total + vecdot(product, product)
    return total


def weighted_gram(rows: Array, weights: Array) -> Array:
    """Return ``rows.T @ diag(weights) @ rows``, for dense rows or `SparseRows`."""
    device = device_of(weights)
    if isinstance(rows, SparseRows) and device.is_host:
        return sparse_gram(rows, weights)
    rows = dense(rows)
    if device.is_host and weights.min() >= 0:
        # NumPy recognises `a.T @ a` as symmetric, and computes only one triangle.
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
    """Solve ``product(x) = vector`` by preconditioned conjugate gradients.

    `product` must be positive-definite. The iteration stops when the residual, in the
    preconditioner's norm, has shrunk by the factor `tolerance`. It also stops after `max_steps`, or
    at a direction without positive curvature.
    """
    solution = namespace(vector).zeros_like(vector)
    residual = vector
    direction = precondition(vector)
    squared_norm = float(residual @ direction)
    threshold = tolerance**2 * squared_norm
    for _ in range(max_steps):
        image = product(direction)
        curvature = float(direction @ image)
        if curvature <= 0:
            break
        solution = solution + (squared_norm / curvature) * direction
        residual = residual - (squared_norm / curvature) * image
        preconditioned = precondition(residual)
        last_squared_norm = squared_norm
        squared_norm = float(residual @ preconditioned)
        if squared_norm <= threshold:
            break
        direction = preconditioned + (squared_norm / last_squared_norm) * direction
    return solution
