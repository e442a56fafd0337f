"""Base classes that derive most of a likelihood with one output from a few formulas."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import hermite_rule
from sklearn_blr.data.target import values_and_sizes
from sklearn_blr.likelihoods.base import QUADRATURE_SLACK, ObservationModel
from sklearn_blr.likelihoods.integration import quadrature_terms
from sklearn_blr.likelihoods.row_terms import RowTerms, one_output

# Pairs of the output's sd, in widths of the likelihood, and the number of Gauss-Hermite nodes that
# integrate the cdf up to that sd. A wider output takes the nodes below on each side of y's own.
_NODES_UP_TO_STD = ((0.0, 1), (0.03, 4), (0.2, 8), (0.7, 20))
_SIDE_NODES, _SIDE_WEIGHTS = np.polynomial.legendre.leggauss(32)
_NORMAL_REACH = 7.0  # in sds. The mass beyond is 1e-12.
# The density is integrated around its mode, which takes so many Newton steps of at most this size.
_MODE_STEPS, _LONGEST_STEP = 12, 2.0
_DENSITY_NODES = 24


@dataclass(frozen=True)
class ElementwiseModel(ObservationModel):
    """A loss whose formulas broadcast, over nodes and over the hyperparameters of many chains.

    The loss is `kernel` plus `normalizer`. Both take the values y and the rows' sizes.
    """

    slack: ClassVar[float] = QUADRATURE_SLACK

    @abstractmethod
    def kernel(self, y: Array, size: Array, f: Array) -> tuple[Array, Array, Array]:
        """Return the part of the loss that depends on f, its slope, and a positive curvature."""

    @abstractmethod
    def normalizer(self, y: Array, size: Array) -> Array:
        """Return the rest of the loss."""

    def expected_kernel(
        self, y: Array, size: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        """Return `kernel` averaged over outputs with this `mean` and `variance`, each (n,)."""
        return quadrature_terms(
            lambda f: self.kernel(y, size, f), mean[:, None], variance[:, None], self.width
        )

    def pointwise(self, y: Array, f: Array) -> tuple[Array, Array, Array]:
        y, size = values_and_sizes(y)
        loss, slope, curvature = self.kernel(y, size, f)
        return loss + self.normalizer(y, size), slope, curvature

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        y, size = values_and_sizes(y)
        loss, *derivatives = self.expected_kernel(y, size, mean[:, 0], as_float(variance[:, 0]))
        return one_output(loss + self.normalizer(y, size), *derivatives)

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        return self.with_values(values).pointwise(y, outputs[0])[0]

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        return self.with_values(values).kernel(*values_and_sizes(y), outputs)[1]


@dataclass(frozen=True)
class IntegratedModel(ElementwiseModel):
    """A likelihood whose predictive distribution is integrated over the output numerically."""

    @abstractmethod
    def conditional_cdf(self, y: Array, size: Array, f: Array) -> Array:
        """Return the probability of at most y, given f. It falls as f rises."""

    @abstractmethod
    def typical_output(self, y: Array, size: Array) -> tuple[Array, Array]:
        """Return about the f at which `conditional_cdf` is a half, and how fast it changes there.

        The second is a distance in f, like a standard deviation.
        """

    @abstractmethod
    def is_possible(self, y: Array, size: Array) -> Array:
        """Return whether y has a positive density or probability."""

    def cdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        size = xp.zeros_like(y) + self.size
        middle, width = self.typical_output(y, size)
        result, is_left = xp.zeros_like(y), xp.ones_like(y[:, 0], dtype=xp.bool)
        for limit, n_nodes in (*_NODES_UP_TO_STD, (math.inf, 0)):
            rows = is_left & ~(sd > limit * width)[:, 0] if n_nodes else is_left
            if bool(xp.any(rows)):
                own = (part[rows] for part in (y, size, center, sd, middle, width))
                result[rows[:, None]] = self._averaged_cdf(n_nodes, *own)
                is_left = is_left & ~rows
        return result

    def _averaged_cdf(self, n_nodes: int, *columns: Array) -> Array:
        """Return the cdf (n,) by Gauss-Hermite quadrature or, without nodes, for a wide output."""
        y, size, center, sd, middle, width = columns
        xp = namespace(y)
        if n_nodes:
            nodes, weights = hermite_rule(n_nodes, y)
            return self.conditional_cdf(y, size, center + sd * nodes) @ weights
        # The conditional cdf is then nearly a step. That step has a closed form, and the rest of it
        # is integrated on each side, with nodes that are closest at the step.
        total = sf.normal_cdf((middle - center) / sd)[:, 0]
        reach = xp.asinh((xp.abs(middle - center) + _NORMAL_REACH * sd) / width)
        u = reach * like((_SIDE_NODES + 1) / 2, y)
        weights = reach * width * xp.cosh(u) * like(_SIDE_WEIGHTS / 2, y) / sd
        for sign, step in ((-1, 1.0), (1, 0.0)):
            f = middle + sign * width * xp.sinh(u)
            excess = self.conditional_cdf(y, size, f) - step
            total = total + xp.sum(weights * sf.normal_pdf((f - center) / sd) * excess, axis=1)
        return total

    def logpdf(self, y: Array, *moments: Array) -> Array:
        """Return the log density, by Gauss-Hermite quadrature around the integrand's mode."""
        xp, (center, sd) = namespace(y), moments
        size = xp.zeros_like(y) + self.size
        is_possible = self.is_possible(y, size)
        y = xp.where(is_possible, y, size / 2 if self.traits.sizes == "trials" else 0.5)
        middle, width = self.typical_output(y, size)
        z = (middle - center) * sd / (sd**2 + width**2)
        for _ in range(_MODE_STEPS):
            _, slope, curvature = self.kernel(y, size, center + sd * z)
            precision = 1 + sd**2 * curvature
            step = (z + sd * slope) / precision
            z = z - step / xp.maximum(xp.abs(sd * step) / _LONGEST_STEP, 1.0)
        nodes, weights = hermite_rule(_DENSITY_NODES, y)
        z = z + nodes / xp.sqrt(precision)
        logs = (nodes**2 - z**2) / 2 + xp.log(weights) - self.kernel(y, size, center + sd * z)[0]
        density = sf.log_sum_exp(logs, axis=1) - xp.log(precision) / 2 - self.normalizer(y, size)
        return xp.where(is_possible, density, -math.inf)
