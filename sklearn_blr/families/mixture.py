"""A mixture of Gaussians as an approximate posterior (Lin, Khan and Schmidt, 2019).

A mixture is not an exponential family, but each component is one, and so is the categorical
distribution of the weights. The rule therefore updates the components and the weights separately.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from sklearn_blr.backend import Array, device_of, namespace
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.linalg import vecdot
from sklearn_blr.backend.special import log_sum_exp
from sklearn_blr.families.covariance.batched import DenseGaussians
from sklearn_blr.rule import Natural


@dataclass(frozen=True)
class Categorical:
    """A distribution over K choices, whose natural parameters are its log probabilities."""

    log_weights: Array

    @classmethod
    def from_logits(cls, logits: Array) -> Self:
        """Normalise log probabilities that are known only up to a constant."""
        return cls(logits - log_sum_exp(logits, axis=0))

    @cached_property
    def weights(self) -> Array:
        return namespace(self.log_weights).exp(self.log_weights)

    def natural(self) -> Natural:
        return Natural((self.log_weights,))

    def with_natural(self, value: Natural) -> Self:
        return self.from_logits(value.parts[0])


@dataclass(frozen=True)
class GaussianMixture:
    """K Gaussian `components` with full covariances, and the `mixing` distribution over them."""

    components: DenseGaussians
    mixing: Categorical

    @property
    def n_components(self) -> int:
        return int(self.components.means.shape[0])

    @cached_property
    def _log_peaks(self) -> Array:
        """The log of each component's weight times its density at its own mean."""
        constant = self.components.means.shape[1] / 2 * math.log(2 * math.pi)
        return self.mixing.log_weights - self.components.half_log_det() - constant

    def log_density(self, points: Array, *, gradient: bool = False) -> tuple[Array, Array | None]:
        """Return the log density ``(n,)`` at `points` ``(n, d)``, and its gradient or None."""
        xp = namespace(points)
        # Each point needs about four float64 temporaries of shape (K, d).
        bytes_per_point = 4 * 8 * math.prod(self.components.means.shape)
        values, gradients = [], []
        for rows in row_blocks(points.shape[0], bytes_per_point, device_of(points)):
            z = self.components.whiten(points[rows, :])
            log_joint = self._log_peaks[:, None] - vecdot(z, z) / 2
            log_total = log_sum_exp(log_joint, axis=0)
            values.append(log_total[0, :])
            if gradient:
                responsibilities = xp.exp(log_joint - log_total)
                terms = self.components.unwhiten_gradients(responsibilities[..., None] * z)
                gradients.append(-xp.sum(terms, axis=0))
        return xp.concat(values), xp.concat(gradients) if gradient else None
