"""A mixture of Gaussians as a candidate (Lin, Khan and Schmidt, 2019).

A mixture is no exponential family, but its components and its weights each are. The natural
parameters of a component are in its own standard coordinates z, where ``x = mean + root @ z``: the
component itself is ``(0, identity)``, however narrow it has become.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from numpy.linalg import LinAlgError

from sklearn_blr.backend import Array, device_of, namespace
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.linalg import cholesky, identity, invert_upper
from sklearn_blr.backend.special import log_sum_exp
from sklearn_blr.families.base import InvalidCandidate
from sklearn_blr.rule import Natural


@dataclass(frozen=True)
class Categorical:
    """The natural parameters are the log probabilities, up to a constant."""

    log_weights: Array

    @classmethod
    def from_logits(cls, logits: Array) -> Self:
        return cls(logits - log_sum_exp(logits, axis=0))

    @cached_property
    def weights(self) -> Array:
        return namespace(self.log_weights).exp(self.log_weights)

    def natural(self) -> Natural:
        return Natural((self.log_weights,))

    def with_natural(self, value: Natural) -> Self:
        return self.from_logits(value.parts[0])


@dataclass(frozen=True)
class Gaussians:
    """K Gaussians side by side. `roots` is ``(K, d, d)``, or ``(K, d)`` standard deviations."""

    means: Array
    roots: Array

    @property
    def is_diagonal(self) -> bool:
        return self.roots.ndim == 2

    @property
    def stds(self) -> Array:
        xp = namespace(self.roots)
        return self.roots if self.is_diagonal else xp.sqrt(xp.vecdot(self.roots, self.roots))

    def points(self, z: Array) -> Array:
        """``(K, n, d)``, from standard coordinates ``(n, d)`` or ``(K, n, d)``."""
        offsets = z * self.roots[:, None, :] if self.is_diagonal else z @ self.roots.mT
        return self.means[:, None, :] + offsets

    def natural(self) -> Natural:
        xp, size = namespace(self.means), self.means.shape[1]
        unit = xp.ones_like(self.means) if self.is_diagonal else identity(size, self.means)
        return Natural((xp.zeros_like(self.means), unit))

    def with_natural(self, value: Natural) -> Self:
        linear, precision = value.parts
        if self.is_diagonal:
            shift = self.roots * linear / precision
            return type(self)(self.means + shift, self.roots * precision**-0.5)
        try:
            change = invert_upper(cholesky(precision).mT)
        except LinAlgError as error:
            raise InvalidCandidate("A precision is not positive-definite.") from error
        roots = self.roots @ change
        return type(self)(self.means + (roots @ (change.mT @ linear[..., None]))[..., 0], roots)


@dataclass(frozen=True)
class GaussianMixture:
    """Its components have full covariances."""

    components: Gaussians
    shares: Categorical

    def natural(self) -> Natural:
        return Natural((*self.components.natural().parts, *self.shares.natural().parts))

    def with_natural(self, value: Natural) -> Self:
        return type(self)(
            self.components.with_natural(Natural(value.parts[:2])),
            self.shares.with_natural(Natural(value.parts[2:])),
        )

    @cached_property
    def inverse_roots(self) -> Array:
        return namespace(self.components.roots).linalg.inv(self.components.roots)

    @cached_property
    def _log_peaks(self) -> Array:
        roots = self.components.roots
        log_volumes = namespace(roots).linalg.slogdet(roots).logabsdet
        return self.shares.log_weights - log_volumes - roots.shape[1] / 2 * math.log(2 * math.pi)

    def log_density(self, points: Array, *, gradient: bool = False) -> tuple[Array, Array | None]:
        """At `points` ``(n, d)``: log q and, if asked for, its gradient."""
        xp, means = namespace(points), self.components.means
        values, gradients = [], []
        for rows in row_blocks(points.shape[0], 32 * math.prod(means.shape), device_of(points)):
            z = (points[rows, :] - means[:, None, :]) @ self.inverse_roots.mT
            terms = self._log_peaks[:, None] - xp.vecdot(z, z) / 2
            total = log_sum_exp(terms, axis=0)
            values.append(total[0, :])
            if gradient:
                pulls = (xp.exp(terms - total)[..., None] * z) @ self.inverse_roots
                gradients.append(-xp.sum(pulls, axis=0))
        return xp.concat(values), xp.concat(gradients) if gradient else None
