"""What the loop of a large fit needs of a covariance structure."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from sklearn_blr.backend import Array, Device
from sklearn_blr.families.covariance import DenseCovariance, LowRankCovariance
from sklearn_blr.inference.large.rows import EvaluatedRows
from sklearn_blr.priors.features import FeaturePrior


class Inverse(NamedTuple):
    """The inverse of a posterior precision, for K independent outputs of d weights each."""

    covariance: DenseCovariance | LowRankCovariance  # on the device of the rows
    variances: Array  # (K, d), on the host. They are unbiased even if the covariance is not exact.
    log_det: float  # of the precision
    inflation: float  # the largest variance inflation factor, by which rounding errors grow
    is_exact: bool = True
    converged: bool = True  # whether any iterative solves did
    dtype: str = "float64"  # that is accurate enough for the rows' variances


# The arguments are the prior, the factor (K, 1) on each output's curvature, and whether
# the result is the one to keep, which may cost more.
Inverter: TypeAlias = Callable[[FeaturePrior, Array, bool], Inverse]


class LargeStructure(Protocol):
    """A way to invert the precision. It may remember work from one iteration to the next."""

    def inverter(self, rows: EvaluatedRows) -> Inverter:
        """Sum the `rows`' curvatures, and return the function that adds a prior and inverts."""


def densified_on(device: Device, matrix: Array) -> Array:
    """Return a sparse matrix as a dense one on the `device`. Only its entries are sent there."""
    return device.move(matrix).toarray()
