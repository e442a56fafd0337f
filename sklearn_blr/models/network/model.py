"""A network with its loss: the sums over rows that its solvers need.

The Jacobian exists only for a block of rows at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.backend.linalg import rounded_cholesky
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.data.scaling import Design
from sklearn_blr.data.source import add
from sklearn_blr.families.covariance import DenseMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.likelihoods.base import ObservationModel, RowTerms
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.models.network.architecture import Network, Trace
from sklearn_blr.rule import Natural

# Adding a block's Gram matrix to the total must stay cheap beside computing it.
_MIN_JACOBIAN_ROWS = 512


class Slope(NamedTuple):
    loss: Array
    descent: Array  # minus the gradient
    squares: Array | None  # of the rows' gradients


@dataclass(frozen=True)
class NetworkModel:
    """`design` scales the columns. The network adds its own biases. Sums come to the host."""

    design: Design
    network: Network
    likelihood: ObservationModel
    past: DataSite | None = None  # of rows that are gone. Only `loss` and `linearized` add it.

    def _pass(self, weights: Array, batch: Batch) -> tuple[Trace, RowTerms]:
        xp = namespace(weights)
        dtype = "float32" if weights.dtype == xp.float32 else "float64"
        trace = self.network.forward(weights, self.design.features(batch.X, dtype))
        outputs = xp.astype(batch.shifted(trace.outputs), weights.dtype, copy=False)
        return trace, self.likelihood.terms(as_float(batch.y, dtype), outputs)

    def row_terms(self, weights: Array, batch: Batch) -> RowTerms:
        """Return each row's loss and its derivatives in the outputs, at these weights."""
        return self._pass(weights, batch)[1]

    def backpropagate(self, weights: Array, batch: Batch, *, squares: bool = False) -> Slope:
        """By backpropagation, in the dtype of `weights`."""
        xp = namespace(weights)
        trace, terms = self._pass(weights, batch)
        weight = xp.astype(batch.weight[:, None], weights.dtype, copy=False)
        deltas = self.network.backward(trace, -weight * terms.gradient)
        descent, row_squares = self.network.gradient(trace.inputs, deltas), None
        if squares:  # A weight counts copies of a row, so it enters once and not squared.
            once = 1 / xp.where(weight > 0, weight, 1.0)
            deltas = [delta * once * delta for delta in deltas]
            row_squares = self.network.gradient(trace.inputs, deltas, square=True)
        return Slope(batch.weight @ as_float(terms.loss), descent, row_squares)

    def backprop_hint(self, rows: Source) -> BlockHint:
        """That needs no Jacobian."""
        n_features, *others = self.network.sizes
        return BlockHint(32 * (sum(others) + (1 if rows.is_sparse else n_features)))

    def loss(self, weights: Array, rows: Source) -> float:
        there = rows.device.move(weights)

        def block(batch: Batch) -> tuple[Array]:
            return (batch.weight @ self.row_terms(there, batch).loss,)

        own = float(rows.sum(block, self.backprop_hint(rows))[0])
        return own if self.past is None else own + self.past.at(weights).loss

    def row_fits(self, weights: Array, rows: Source, temperature: float) -> tuple[RowFits, float]:
        """Of one output, without any variance, and the rows' mean curvature."""
        xp, there = rows.device.xp, rows.device.move(weights)

        def block(batch: Batch) -> tuple[tuple[Array], Array]:
            trace, terms = self._pass(there, batch)
            outputs = batch.shifted(trace.outputs)
            cache = xp.concat([outputs, xp.zeros_like(outputs)], axis=1)
            return (batch.weight @ terms.curvature[:, 0],), cache

        (curvature,), cache = rows.reduce_and_cache(block, add, self.backprop_hint(rows))
        return RowFits(cache, temperature), float(curvature) / rows.total_weight

    def _seeded(self, trace: Trace, terms: RowTerms, batch: Batch) -> Iterator[list[Array]]:
        """Backward passes whose Jacobians' Gram matrices add up to Gauss-Newton's matrix."""
        xp = namespace(terms.loss)
        if not self.likelihood.is_joint:
            roots = xp.sqrt(terms.curvature)[..., None]
        else:
            roots = rounded_cholesky(terms.curvature)
        roots = roots * xp.sqrt(batch.weight)[:, None, None]
        return (self.network.backward(trace, roots[..., k]) for k in range(roots.shape[-1]))

    def linearized(self, weights: Array, rows: Source) -> tuple[float, Natural]:
        """The loss, and the site of the network that is linearised at `weights`."""
        network, there = self.network, rows.device.move(weights)

        def block(batch: Batch) -> tuple[Array, Array, Array]:
            trace, terms = self._pass(there, batch)
            deltas = network.backward(trace, -batch.weight[:, None] * terms.gradient)
            jacobians = (network.jacobian(trace, d) for d in self._seeded(trace, terms, batch))
            grams = (jacobian.T @ jacobian for jacobian in jacobians)
            return (
                batch.weight @ terms.loss,
                network.gradient(trace.inputs, deltas),
                sum(grams, next(grams)),
            )

        loss, descent, curvature = rows.sum(
            block, BlockHint(8 * network.n_weights, _MIN_JACOBIAN_ROWS)
        )
        loss, site = float(loss), Natural((descent, DenseMatrix(curvature[None, ...])))
        if self.past is None:
            return loss, site
        past = self.past.at(weights)
        return loss + past.loss, site + Natural((past.linear, past.curvature))

    def variance_loss_gradient(self, weights: Array, covariance: Array, rows: Source) -> Array:
        """The gradient of ``trace(covariance @ curvature) / 2``, the loss which q's spread adds.

        Through the Jacobian, it pulls the mean to where the network is flat. Through the loss's
        `curvature_slopes`, it keeps a predicted noise from falling below the mean's own error.
        """
        network, slopes, xp = self.network, self.likelihood.curvature_slopes, rows.device.xp
        weights, covariance = rows.device.move(weights), rows.device.move(covariance)

        def block(batch: Batch) -> tuple[Array]:
            trace, terms = self._pass(weights, batch)
            total, leverages = 0.0, []
            for deltas in self._seeded(trace, terms, batch):
                jacobian = network.jacobian(trace, deltas)
                directions = jacobian @ covariance
                total = total + network.hessian_products(trace, deltas, directions)
                leverages.append(xp.vecdot(jacobian, directions))
            if slopes:
                seed = xp.stack(leverages, axis=1) @ like(slopes, weights) / 2
                total = total + network.gradient(trace.inputs, network.backward(trace, seed))
            return (total,)

        return rows.sum(block, BlockHint(16 * network.n_weights, _MIN_JACOBIAN_ROWS))[0]
