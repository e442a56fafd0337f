"""Gaussian candidates over a flat vector of weights.

Natural parameters are centred on the current mean: q itself is ``(0, precision)`` and a site is
``(-gradient, curvature)``. That avoids subtracting large products of precision and mean.

*Standard coordinates* are a flat vector, mean first, in which a difference of natural parameters
has its Fisher norm as its length. One unit of the mean is one posterior standard deviation.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

from numpy.linalg import LinAlgError

from sklearn_blr.backend import Array, as_float, namespace
from sklearn_blr.backend.linalg import (
    cholesky,
    congruence,
    identity,
    invert_upper,
    matvec,
    times_upper,
)
from sklearn_blr.families.base import Family, InvalidCandidate
from sklearn_blr.rule import Natural

_UNIT_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)
_SQRT2 = math.sqrt(2)
# Past this variance inflation, float32 would leave the posterior fewer than three digits.
FLOAT32_INFLATION = 1e4
_FLOAT32_SIZE = 192


class Gaussian(Family, Protocol):
    """What a Gaussian offers beyond `Family`."""

    @property
    def mean(self) -> Array: ...

    @property
    def root(self) -> Array:
        """A square root of the covariance: ``(blocks, n, n)``, or standard deviations."""

    @property
    def variance(self) -> Array: ...

    @property
    def precision_diagonal(self) -> Array: ...

    def entropy(self) -> float: ...

    def solve(self, vector: Array) -> Array:
        """The covariance times `vector`."""

    def diagonal_site(self, gradient: Array, curvature: Array) -> Natural:
        """The site of a loss whose curvature is diagonal."""

    def with_shift(self, value: Natural) -> Self:
        """As `with_natural`, with the first part already solved: it is the mean's displacement."""

    def standardize(self, difference: Natural) -> Array:
        """A difference of natural parameters in standard coordinates."""

    def standardize_shift(self, shift: Array) -> Array:
        """A displacement of the mean in standard coordinates."""

    def displaced(self, step: Array) -> Natural:
        """The argument of `with_shift` for a step in standard coordinates. Always valid."""


@dataclass(frozen=True)
class DenseGaussian:
    """A block-diagonal precision, ``(blocks, n, n)``. One block is a full covariance."""

    mean: Array
    precision: Array
    factor: Array  # lower, with precision = factor @ factor.T
    root: Array  # upper, with covariance = root @ root.T

    @classmethod
    def from_precision(cls, mean: Array, precision: Array) -> Self:
        try:
            factor = cholesky(precision)
        except LinAlgError as error:
            raise InvalidCandidate("The precision is not positive-definite.") from error
        return cls(mean, precision, factor, invert_upper(factor.mT))

    @classmethod
    def unit(cls, mean: Array, n_blocks: int) -> Self:
        size = mean.shape[0] // n_blocks
        unit = namespace(mean).broadcast_to(identity(size, mean), (n_blocks, size, size))
        return cls(mean, unit, unit, unit)

    @cached_property
    def variance(self) -> Array:
        xp = namespace(self.root)
        return xp.reshape(xp.vecdot(self.root, self.root), (-1,))

    @cached_property
    def precision_diagonal(self) -> Array:
        xp = namespace(self.root)
        return xp.reshape(xp.linalg.diagonal(self.precision), (-1,))

    @cached_property
    def _steering_root(self) -> Array:
        """Standard coordinates only steer and measure steps, so a large fit can use float32."""
        xp, precision = namespace(self.root), self.precision_diagonal
        if self.root.shape[-1] < _FLOAT32_SIZE:
            return self.root
        safe = (precision * self.variance < FLOAT32_INFLATION) & (xp.abs(xp.log10(precision)) < 15)
        return as_float(self.root, "float32") if bool(xp.all(safe)) else self.root

    def natural(self) -> Natural:
        return Natural((namespace(self.mean).zeros_like(self.mean), self.precision))

    def with_natural(self, value: Natural) -> Self:
        linear, precision = value.parts
        unmoved = self.from_precision(self.mean, precision)
        return replace(unmoved, mean=self.mean + unmoved.solve(linear))

    def with_shift(self, value: Natural) -> Self:
        shift, precision = value.parts
        return self.from_precision(self.mean + shift, precision)

    def entropy(self) -> float:
        xp = namespace(self.root)
        log_volume = float(xp.sum(xp.log(xp.linalg.diagonal(self.root))))
        return log_volume + _UNIT_ENTROPY * self.mean.shape[0]

    def solve(self, vector: Array) -> Array:
        return matvec(self.root, matvec(self.root.mT, vector))

    def diagonal_site(self, gradient: Array, curvature: Array) -> Natural:
        n_blocks, size, _ = self.root.shape
        rows = namespace(curvature).reshape(curvature, (n_blocks, size, 1))
        return Natural((-gradient, rows * identity(size, curvature)))

    def standardize(self, difference: Natural) -> Array:
        xp, root = namespace(self.root), self._steering_root
        linear, precision = difference.parts
        relative = congruence(root, xp.astype(precision, root.dtype, copy=False))
        mean_part = xp.astype(matvec(self.root.mT, linear), root.dtype)
        return xp.concat([mean_part, xp.reshape(relative, (-1,)) / _SQRT2])

    def standardize_shift(self, shift: Array) -> Array:
        return matvec(self.factor.mT, shift)

    def displaced(self, step: Array) -> Natural:
        """It moves the Cholesky factor, with that factor's diagonal on a log scale."""
        xp, size, dtype = namespace(step), self.mean.shape[0], self._steering_root.dtype
        relative = xp.reshape(xp.astype(step[size:], dtype, copy=False), self.root.shape)
        factor = self.factor * xp.exp(as_float(xp.linalg.diagonal(relative)) / _SQRT2)[:, None, :]
        change = xp.tril(relative, k=-1)
        change *= _SQRT2
        factor += times_upper(change.mT, xp.astype(self.factor, dtype, copy=False).mT).mT
        return Natural((matvec(self.root, as_float(step[:size])), factor @ factor.mT))


@dataclass(frozen=True)
class DiagonalGaussian:
    """Independent weights."""

    mean: Array
    precision: Array

    @classmethod
    def from_precision(cls, mean: Array, precision: Array) -> Self:
        xp = namespace(precision)
        if not bool(xp.all((precision > 0) & xp.isfinite(precision))):
            raise InvalidCandidate("A precision is not positive.")
        return cls(mean, precision)

    @cached_property
    def variance(self) -> Array:
        return 1 / self.precision

    @cached_property
    def root(self) -> Array:
        return namespace(self.mean).sqrt(self.variance)

    @property
    def precision_diagonal(self) -> Array:
        return self.precision

    def natural(self) -> Natural:
        return Natural((namespace(self.mean).zeros_like(self.mean), self.precision))

    def with_natural(self, value: Natural) -> Self:
        linear, precision = value.parts
        return self.from_precision(self.mean + linear / precision, precision)

    def with_shift(self, value: Natural) -> Self:
        shift, precision = value.parts
        return self.from_precision(self.mean + shift, precision)

    def entropy(self) -> float:
        xp = namespace(self.mean)
        return float(xp.sum(xp.log(self.root))) + _UNIT_ENTROPY * self.mean.shape[0]

    def solve(self, vector: Array) -> Array:
        return vector * self.variance

    def diagonal_site(self, gradient: Array, curvature: Array) -> Natural:
        return Natural((-gradient, curvature))

    def standardize(self, difference: Natural) -> Array:
        linear, precision = difference.parts
        return namespace(linear).concat([linear * self.root, precision * self.variance / _SQRT2])

    def standardize_shift(self, shift: Array) -> Array:
        return shift / self.root

    def displaced(self, step: Array) -> Natural:
        size = self.mean.shape[0]
        growth = namespace(step).exp(step[size:] * _SQRT2)
        return Natural((step[:size] * self.root, self.precision * growth))


@dataclass(frozen=True)
class FixedGaussian:
    """Only the mean is learnt, which makes the rule preconditioned gradient descent."""

    mean: Array
    shape: DenseGaussian  # supplies the covariance

    @property
    def root(self) -> Array:
        return self.shape.root

    @property
    def variance(self) -> Array:
        return self.shape.variance

    @property
    def precision_diagonal(self) -> Array:
        return self.shape.precision_diagonal

    def natural(self) -> Natural:
        return Natural((namespace(self.mean).zeros_like(self.mean),))

    def with_natural(self, value: Natural) -> Self:
        return replace(self, mean=self.mean + self.solve(value.parts[0]))

    def with_shift(self, value: Natural) -> Self:
        return replace(self, mean=self.mean + value.parts[0])

    def entropy(self) -> float:
        return self.shape.entropy()

    def solve(self, vector: Array) -> Array:
        return self.shape.solve(vector)

    def diagonal_site(self, gradient: Array, curvature: Array) -> Natural:
        return Natural((-gradient,))

    def standardize(self, difference: Natural) -> Array:
        return matvec(self.root.mT, difference.parts[0])

    def standardize_shift(self, shift: Array) -> Array:
        return self.shape.standardize_shift(shift)

    def displaced(self, step: Array) -> Natural:
        return Natural((matvec(self.root, step),))
