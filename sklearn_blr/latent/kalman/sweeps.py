"""Summarise segments of time steps, and fill in the marginals inside them.

A sweep visits the steps of a segment in order, for all S segments at once. Its d x d matrices are
stored as (d, d, S) and its vectors as (d, S), so that every array operation runs along the long
axis. For small d that is several times faster than a BLAS or LAPACK call for each matrix.
"""

from __future__ import annotations

from collections.abc import Iterable
from operator import sub
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend.linalg import identity
from sklearn_blr.backend.scan import contiguous, end_to_end, side_by_side
from sklearn_blr.latent.kalman.segments import Marginals, Segments, log_of_product


class Sweeps:
    """A series that is cut into segments of `length` steps. The arguments are those of `smooth`.

    The last segment is completed with steps that have no site, and so change no marginal.
    """

    def __init__(
        self,
        transition: Array,
        variances: Array,
        X: Array,
        information: Array,
        curvature: Array,
        length: int,
    ) -> None:
        self._xp = namespace(X)
        self._n_steps, size = X.shape
        parts = (side_by_side(a, length) for a in (X.T, information, curvature))
        self._steps = list(zip(*parts, strict=True))
        is_walk = np.array_equal(transition, np.eye(size))
        self._forwards = None if is_walk else like(transition, X)
        self._backwards = None if is_walk else like(transition.T, X)
        self._variances = like(variances[:, None], X)
        self._unit = identity(size, X)[:, :, None]
        self._noise = self._unit * self._variances

    def summaries(self) -> tuple[Segments, Array]:
        """Return the segments, and what their inner steps add to the log determinant.

        This is the Kalman filter, given the first weights of each segment.
        """
        xp, transition = self._xp, self._forwards
        shift, information = (xp.zeros_like(self._steps[0][0]) for _ in range(2))
        covariance, precision = (self._unit * shift for _ in range(2))
        gain = self._unit + covariance
        inflations = []
        for row, site_information, curvature in self._steps:
            with_output = _times_vector(covariance, row)
            loading = _transposed_times_vector(gain, row)  # of the output, on the first weights
            inflation = 1 + curvature * _dot(row, with_output)
            residual = (site_information - curvature * _dot(row, shift)) / inflation
            weight = curvature / inflation
            information += residual * loading
            precision += _outer(weight * loading, loading)
            kalman_gain = weight * with_output
            shift += residual * with_output
            gain -= _outer(kalman_gain, loading)
            covariance -= _outer(kalman_gain, with_output)
            shift, gain = _mapped(transition, shift), _mapped(transition, gain)
            covariance = _congruent(transition, covariance)
            covariance += self._noise
            inflations.append(inflation)
        parts = (gain, shift[:, None, :], covariance, information[:, None, :], precision)
        segments = Segments(*(contiguous(xp.moveaxis(part, -1, 0)) for part in parts))
        factors = xp.stack(inflations)
        return segments, log_of_product(factors, xp.log(xp.abs(factors)))

    def marginals(self, starts: Marginals) -> SweptMarginals:
        """Return the marginals of all steps, from those at the start of each segment."""
        xp = self._xp
        mean, covariance, *sites = (contiguous(xp.moveaxis(part, 0, -1)) for part in starts)
        # Each segment is followed by the next one's site, and the last one by none.
        information, precision = (
            xp.concat([part[..., 1:], xp.zeros_like(part[..., :1])], axis=-1) for part in sites
        )
        informations, precisions, shrinkages = self._backward(information[:, 0, :], precision)
        means, covariances = [mean[:, 0, :]], [covariance]
        for information, shrinkage in zip(informations[1:], shrinkages, strict=False):
            predicted = _mapped(self._forwards, means[-1]) + self._variances * information
            means.append(_times_vector(shrinkage, predicted))
            predicted = _congruent(self._forwards, covariances[-1])
            half = _product(predicted, _transposed(shrinkage))
            half += self._noise
            covariances.append(_product(shrinkage, half))
        rows = [row for row, _, _ in self._steps]
        return SweptMarginals(self._n_steps, rows, means, covariances, informations, precisions)

    def _backward(self, information: Array, precision: Array) -> list[list[Array]]:
        """Pass the sites that follow the segments back through them.

        Return three lists with an item for each step: the two parts of its site, and the inverse of
        ``I + process covariance @ precision`` for the site of the step after it.
        """
        results = []
        for row, site_information, curvature in reversed(self._steps):
            shrinkage = _inverse(self._variances[:, None, :] * precision + self._unit)
            information = _mapped(self._backwards, _transposed_times_vector(shrinkage, information))
            information += site_information * row
            precision = _congruent(self._backwards, _product(_transposed(shrinkage), precision))
            precision += _outer(curvature * row, row)
            results.append((information, precision, shrinkage))
        return [list(part) for part in zip(*reversed(results), strict=True)]


class SweptMarginals(NamedTuple):
    """`PathMarginals` as the sweeps leave them, with an item for each step of a segment.

    Only the results are put in time order, because reordering the matrices is slow.
    """

    n_steps: int
    rows: list[Array]
    means: list[Array]
    covariances: list[Array]
    informations: list[Array]
    precisions: list[Array]

    def _in_order(self, steps: Iterable[Array]) -> Array:
        """Join an array (..., S) for each step of a segment into one of shape (T, ...)."""
        xp = namespace(self.rows[0])
        return xp.moveaxis(end_to_end(list(steps))[..., : self.n_steps], -1, 0)

    def moments(self) -> tuple[Array, Array]:
        return self._in_order(self.means), self._in_order(self.covariances)

    def outputs(self, X: Array) -> tuple[Array, Array]:
        with_outputs = map(_times_vector, self.covariances, self.rows)
        return (
            self._in_order(map(_dot, self.rows, self.means))[:, None],
            self._in_order(map(_dot, self.rows, with_outputs))[:, None],
        )

    def disturbances(self) -> Array:
        products = map(_times_vector, self.precisions, self.means)
        return self._in_order(map(sub, self.informations, products))

    def disturbance_variances(self) -> Array:
        xp = namespace(self.rows[0])
        unit = identity(self.rows[0].shape[0], self.rows[0])[:, :, None]
        return self._in_order(
            xp.sum(_transposed(precision) * (unit - _product(precision, covariance)), axis=1)
            for precision, covariance in zip(self.precisions, self.covariances, strict=True)
        )


def _dot(left: Array, right: Array) -> Array:
    return namespace(left).sum(left * right, axis=0)


def _outer(left: Array, right: Array) -> Array:
    return left[:, None, :] * right


def _transposed(matrices: Array) -> Array:
    return namespace(matrices).permute_dims(matrices, (1, 0, 2))


def _times_vector(matrices: Array, vectors: Array) -> Array:
    return namespace(vectors).sum(matrices * vectors, axis=1)


def _transposed_times_vector(matrices: Array, vectors: Array) -> Array:
    return namespace(vectors).sum(matrices * vectors[:, None, :], axis=0)


def _product(left: Array, right: Array) -> Array:
    total = _outer(left[:, 0, :], right[0, ...])
    for k in range(1, left.shape[1]):
        total += _outer(left[:, k, :], right[k, ...])
    return total


def _mapped(matrix: Array | None, values: Array) -> Array:
    """Multiply vectors or matrices from the left by one (d, d) `matrix`. None is the identity."""
    if matrix is None:
        return values
    xp = namespace(values)
    return xp.reshape(matrix @ xp.reshape(values, (values.shape[0], -1)), values.shape)


def _congruent(matrix: Array | None, values: Array) -> Array:
    """Return ``matrix @ each @ matrix.T`` for each of the matrices in `values`."""
    return values if matrix is None else matrix @ _mapped(matrix, values)


def _inverse(matrices: Array) -> Array:
    """Invert the matrices in place, by Gauss-Jordan elimination.

    No pivoting is needed. If the posterior is a distribution, each matrix is a positive-definite
    one with its rows and columns rescaled.
    """
    for k in range(matrices.shape[0]):
        column = matrices[:, k, :] * 1.0  # a copy
        matrices[:, k, :] = 0.0
        matrices[k, k, :] = 1.0
        row = matrices[k, ...] / column[k, :]
        matrices -= _outer(column, row)
        matrices[k, ...] = row
    return matrices
