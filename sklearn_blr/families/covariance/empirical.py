"""The covariance of a set of draws, which samples from those draws and not from a Gaussian."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from sklearn_blr.backend import Array, Device
from sklearn_blr.families.covariance.dense import DenseCovariance
from sklearn_blr.families.covariance.row_forms import BlockForms, JointForms


@dataclass(frozen=True)
class EmpiricalCovariance(DenseCovariance):
    """A `StoredCovariance` on the host whose directions are the draws less their mean."""

    @classmethod
    def of(cls, deviations: Array) -> Self:
        """Build it from the draws less their mean, of shape (d, draws)."""
        return cls(deviations[None] / math.sqrt(deviations.shape[1]))

    @property
    def n_draws(self) -> int:
        return self.root.shape[-1]

    @cached_property
    def deviations(self) -> Array:
        """The draws less their mean, of shape (d, draws)."""
        return self.root[0] * math.sqrt(self.n_draws)

    def output_variance(self, n_outputs: int, device: Device) -> BlockForms | JointForms:
        # A square root with d columns gives the same variances as one with a column for each draw.
        square = np.transpose(np.linalg.qr(self.root[0].T, mode="r"))
        return DenseCovariance(square[None]).output_variance(n_outputs, device)

    def sample(
        self, rng: np.random.Generator, n_samples: int, std_factors: Array | None = None
    ) -> Array:
        return self.deviations[:, rng.integers(self.n_draws, size=n_samples)]
