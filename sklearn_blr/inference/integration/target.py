"""The exact posterior of a small linear model, evaluated for many chains at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from sklearn_blr.backend import HOST, Array, Device, is_sparse, to_host
from sklearn_blr.backend.sparse import dense
from sklearn_blr.data import Batch, BlockHint, Rows
from sklearn_blr.data.scaling import Design
from sklearn_blr.data.target import added_offset
from sklearn_blr.families import Gaussian
from sklearn_blr.inference.integration.scales import PriorScales
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_terms import RowTerms

# The step of the difference that gives the loss's third derivative, in each row's own sds.
_DIFFERENCE = 0.5
# The outputs that are evaluated at once. Arrays of this size stay in a core's cache.
_BLOCK_OUTPUTS = 32_000
# A classifier's chains run in float32 up to this total weight of the rows. Rounding then changes
# the loss by less than a hundredth of a nat.
_FLOAT32_WEIGHT = 1e4
# With fewer rows x outputs than this, float32 saves little. In float64, reordering the rows or
# replacing weights by copies seldom changes any move of the chains.
_FLOAT32_OUTPUTS = 256


def concatenated(first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
    """Join the rows of two tuples of arrays, item by item."""
    return tuple(map(np.concatenate, zip(first, second, strict=True)))


def in_memory(problem: Problem) -> Problem:
    """Return the problem with its rows in memory. They must be few."""
    if not problem.rows.is_partitioned:
        return problem

    def block(batch: Batch) -> tuple[Array, ...]:
        X, *others = (to_host(each) for each in (*batch[:3], batch.offset) if each is not None)
        return X.toarray() if is_sparse(X) else X, *others

    parts = problem.rows.reduce(block, concatenated, BlockHint(8, n_sums=1))
    return replace(problem, rows=Rows(*parts))


@dataclass(frozen=True)
class Target:
    """The rows and the model. Below, C chains each have d `weights` and a `point` of P values.

    A point holds the likelihood's learnt hyperparameters, in unconstrained coordinates.
    """

    design: Array  # (n, width)
    y: Array
    row_weights: Array  # divided by the temperature
    offset: Array  # (outputs, n)
    likelihood: ObservationModel
    scales: PriorScales
    device: Device = HOST  # on which the chains' outputs may be computed
    is_coreset: bool = False  # whether the rows stand for those of a taller table

    @classmethod
    def of(cls, problem: Problem, likelihood: ObservationModel, scales: PriorScales) -> Self:
        """Return the target of all rows, which must be in memory."""
        batch = problem.rows_in_memory.batch(slice(None))
        kept = np.flatnonzero(to_host(batch.weight) > 0)
        columns = cls.columns(batch, kept, problem.scaling.design, likelihood.n_outputs)
        return cls.of_columns(problem, likelihood, scales, *columns)

    @staticmethod
    def columns(batch: Batch, chosen: Array, design: Design, n_outputs: int) -> tuple[Array, ...]:
        """Return the last arguments of `of_columns` for the `chosen` rows, on the host."""
        rows = Rows(batch.X, batch.y, batch.weight, batch.offset).take(chosen).mapped(to_host)
        offset = added_offset(np.zeros((chosen.size, n_outputs)), rows.offset)
        return dense(design.rows(rows.X)), rows.y, rows.weight, offset

    @classmethod
    def of_columns(
        cls,
        problem: Problem,
        likelihood: ObservationModel,
        scales: PriorScales,
        design: Array,
        y: Array,
        weights: Array,
        offset: Array,
    ) -> Self:
        device = problem.device_for(design.size * likelihood.n_outputs)
        return cls(design, y, weights / problem.temperature, offset.T, likelihood, scales, device)

    def for_chains(self) -> Target:
        """Return the form of the target whose `loss` and `gradient` are fastest.

        On the host that is float32 if it is accurate enough, which halves the time.
        """
        # A likelihood's `terms` take one value of each hyperparameter, and not one for each chain.
        if not self.device.is_host and self.likelihood.learnt is None:
            return _DeviceTarget(*(getattr(self, each.name) for each in fields(self)))
        is_accurate = (
            self.likelihood.traits.is_for_classes and self.row_weights.sum() <= _FLOAT32_WEIGHT
        )
        if not is_accurate or len(self.y) * self.likelihood.n_outputs < _FLOAT32_OUTPUTS:
            return self
        return replace(self, design=self.design.astype(np.float32), y=self.y.astype(np.float32))

    @cached_property
    def _has_offset(self) -> bool:
        return bool(self.offset.any())

    @cached_property
    def _transposed_design(self) -> Array:
        """A contiguous copy, by which BLAS multiplies a few columns faster than by a view."""
        return np.ascontiguousarray(self.design.T)

    @cached_property
    def _weighted_design(self) -> Array:
        return (self.row_weights[:, None] * self.design).astype(self.design.dtype)

    def outputs(self, weights: Array) -> Array:
        """Return the rows' outputs, of shape (outputs, C, n)."""
        by_output = weights.reshape(len(weights), -1, self.design.shape[1]).swapaxes(0, 1)
        outputs = by_output.astype(self.design.dtype) @ self._transposed_design
        if self._has_offset:
            outputs += self.offset[:, None, :]
        return outputs

    def values(self, points: Array) -> dict[str, Array]:
        """Return the likelihood's learnt values by name, each of shape (C, 1)."""
        learnt = self.likelihood.learnt
        pairs = zip(learnt.parameters if learnt else (), points.T, strict=True)
        return {p.name: p.transform.constrain(column)[:, None] for p, column in pairs}

    def _by_blocks(
        self,
        function: Callable[[Array, Array, dict[str, Array]], Array],
        weights: Array,
        points: Array,
    ) -> Iterator[Array]:
        """Yield `function` of y, the outputs and the values, for a few chains at a time."""
        size = max(_BLOCK_OUTPUTS // (len(self.y) * self.likelihood.n_outputs), 1)
        values = self.values(points)
        for first in range(0, len(weights), size):
            some = slice(first, first + size)
            own = {name: column[some] for name, column in values.items()}
            yield function(self.y, self.outputs(weights[some]), own)

    def loss(self, weights: Array, points: Array) -> Array:
        """Return each chain's loss, summed over the rows. It is infinite where it overflows."""
        blocks = self._by_blocks(self.likelihood.chain_losses, weights, points)
        total = np.concatenate([losses @ self.row_weights for losses in blocks])
        return np.where(np.isfinite(total), total, np.inf)

    def gradient(self, weights: Array, points: Array) -> Array:
        """Return the gradient of `loss` in the weights, of shape (C, d)."""
        blocks = self._by_blocks(self.likelihood.chain_slopes, weights, points)
        gradient = np.concatenate([slopes @ self._weighted_design for slopes in blocks], axis=1)
        return gradient.swapaxes(0, 1).reshape(weights.shape)

    def point_prior_loss(self, points: Array) -> Array:
        """Return minus the log hyperprior of each point, which is infinite outside the bounds."""
        learnt = self.likelihood.learnt
        assert learnt is not None
        values, (low, high) = self.values(points), learnt.bounds()
        loss = sum(p.hyperprior.loss(values[p.name]) for p in learnt.parameters if p.hyperprior)
        return np.where(((low <= points) & (points <= high)).all(axis=1), np.ravel(loss), np.inf)

    def mean_curvature(self, weights: Array, point: Array) -> Array:
        """Return the loss's curvature, (d, d), averaged over some chains at one `point`."""
        likelihood = self.likelihood.moved_to(point) if point.size else self.likelihood
        outputs = self.outputs(weights).astype(np.float64)
        n_outputs, n_chains, n_rows = outputs.shape
        terms = likelihood.terms(
            np.concatenate([self.y] * n_chains), outputs.reshape(n_outputs, -1).T
        )
        return self._summed(terms.curvature.reshape(n_chains, n_rows, n_outputs, -1).mean(axis=0))

    def _summed(self, curvatures: Array) -> Array:
        """Return the weights' curvature, (d, d), given the rows' own, (n, outputs, outputs)."""
        weighted = (curvatures.T * self.row_weights)[:, :, None, :] * self.design.T
        size = self.likelihood.n_outputs * self.design.shape[1]
        return (weighted @ self.design).swapaxes(1, 2).reshape(size, size)

    def _moments(self, q: Gaussian) -> tuple[Array, Array, Array]:
        """Return the mean (n, outputs) and the covariance (n, outputs, outputs) of the outputs.

        The third result is their covariance with the weights, of shape (outputs, n, d).
        """
        (n_rows, width), n_outputs = self.design.shape, self.likelihood.n_outputs
        loadings = self.design @ q.covariance.dense().reshape(n_outputs, width, -1)
        by_output = loadings.reshape(n_outputs, n_rows, n_outputs, width)
        variance = np.einsum("knlj,nj->nkl", by_output, self.design)
        return self.outputs(q.mean[None])[:, 0].T, variance, loadings

    def _expected_curvatures(self, mean: Array, variance: Array) -> Array:
        own = variance if self.likelihood.is_joint else variance[:, 0]
        return self.likelihood.expected_terms(self.y, mean, own).curvature.reshape(variance.shape)

    def expected_curvature(self, q: Gaussian) -> Array:
        """Return the loss's curvature, (d, d), averaged over q."""
        return self._summed(self._expected_curvatures(*self._moments(q)[:2]))

    def relative_variance(self, q: Gaussian) -> float:
        """Return the variance of a typical row's output under q, in squared widths of the loss.

        Each row counts as much as it informs the weights. So does each of its outputs.
        """
        mean, variance, _ = self._moments(q)
        curvatures = self._expected_curvatures(mean, variance)
        leverages = np.abs(np.sum(curvatures * variance, axis=(1, 2)))
        variances = leverages / (np.abs(np.linalg.trace(curvatures)) + 1e-300)
        typical = np.average(variances, weights=self.row_weights * leverages + 1e-300)
        return float(typical) / (self.likelihood.width or 1.0) ** 2

    def skewness(self, q: Gaussian) -> float:
        """Estimate the largest skewness of any weight, from the loss's third derivative under q.

        With several outputs, the derivatives that mix them are left out.
        """
        mean, variance, loadings = self._moments(q)
        stds = np.sqrt(np.maximum(np.linalg.diagonal(variance), 1e-30))
        skewness = np.zeros(q.mean.size)
        for k, unit in enumerate(np.eye(len(loadings))):
            step = _DIFFERENCE * stds[:, [k]] * unit
            above, below = (self._expected_curvatures(mean + s * step, variance) for s in (1, -1))
            rise = (above - below)[:, k, k]
            standardized = loadings[k] / np.sqrt(q.variance)
            cubes = standardized * standardized * standardized
            skewness += (self.row_weights * rise / (2 * step[:, k])) @ cubes
        return float(np.abs(skewness).max())


class _DeviceTarget(Target):
    """A `Target` that evaluates the rows of all chains in one call on its device."""

    @cached_property
    def _moved(self) -> tuple[Array, ...]:
        return tuple(map(self.device.move, (self.design, self.y, self.row_weights, self.offset)))

    def _terms(self, weights: Array) -> RowTerms:
        """Return the terms of the first chain's rows, then those of the second, and so on."""
        xp, (design, y, _, offset) = self.device.xp, self._moved
        by_output = self.device.move(weights.reshape(len(weights), -1, design.shape[1]))
        outputs = xp.reshape((by_output @ design.T + offset).mT, (-1, by_output.shape[1]))
        repeated = xp.reshape(xp.broadcast_to(y, (len(weights), *y.shape)), (-1, *y.shape[1:]))
        return self.likelihood.terms(repeated, outputs)

    def loss(self, weights: Array, points: Array) -> Array:
        losses = self.device.xp.reshape(self._terms(weights).loss, (len(weights), -1))
        total = to_host(losses @ self._moved[2])
        return np.where(np.isfinite(total), total, np.inf)

    def gradient(self, weights: Array, points: Array) -> Array:
        design, _, row_weights, _ = self._moved
        shape = (len(weights), design.shape[0], -1)
        slopes = self.device.xp.reshape(self._terms(weights).gradient, shape).mT
        return to_host((slopes * row_weights) @ design).reshape(weights.shape)
