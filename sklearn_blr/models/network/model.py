"""A network with its likelihood, and the sums over rows that its solvers need.

The Jacobian is formed for only one block of rows at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.backend.linalg import rounded_cholesky, vecdot
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.data.scaling import Design
from sklearn_blr.data.source import add
from sklearn_blr.families.covariance import DenseMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.likelihoods.row_terms import RowTerms
from sklearn_blr.models.network.architecture import Network, Trace
from sklearn_blr.rule import Natural

# The fewest rows in a block of the Jacobian. With fewer, adding the block's Gram matrix to the
# total would cost too much beside computing it.
_MIN_JACOBIAN_ROWS = 512


class LossGradient(NamedTuple):
    """The loss of a batch and its derivatives in the weights, as weighted sums over the rows."""

    loss: Array
    negative_gradient: Array
    squares: Array | None  # the sum of the rows' squared gradients, if it was asked for


@dataclass(frozen=True)
class NetworkModel:
    """A network together with its likelihood and the scaling of its inputs.

    `design` scales the columns, and the network adds its own biases. Methods that take a `Source`
    return their sums on the host.
    """

    design: Design
    network: Network
    likelihood: ObservationModel
    # The site of a stream's discarded rows. Only `loss` and `linearized` include it.
    past: DataSite | None = None

    def _forward(
        self, weights: Array, batch: Batch, *, for_gradient: bool = False
    ) -> tuple[Trace, RowTerms]:
        """Return the forward pass over a batch, and each row's loss with its derivatives."""
        xp = namespace(weights)
        dtype = "float32" if weights.dtype == xp.float32 else "float64"
        features = self.design.features(batch.X, dtype)
        trace = self.network.forward(weights, features, for_gradient=for_gradient)
        outputs = xp.astype(batch.shifted(trace.outputs), weights.dtype, copy=False)
        return trace, self.likelihood.terms(as_float(batch.y, dtype), outputs)

    def row_terms(self, weights: Array, batch: Batch) -> RowTerms:
        """Return each row's loss and its derivatives in the outputs, at these weights."""
        return self._forward(weights, batch)[1]

    def backpropagate(
        self, weights: Array, batch: Batch, *, squares: bool = False, max_score: float | None = None
    ) -> LossGradient:
        """Return a batch's loss and negative gradient. The gradient has the dtype of `weights`.

        With `max_score`, a row's gradient in its outputs is shortened to at most that many
        standard deviations. That needs a likelihood whose curvature is a diagonal Fisher matrix.
        """
        xp = namespace(weights)
        trace, terms = self._forward(weights, batch, for_gradient=True)
        weight = xp.astype(batch.weight[:, None], weights.dtype, copy=False)
        gradient = terms.gradient
        if max_score is not None:
            stds = xp.sqrt(xp.maximum(terms.curvature, xp.finfo(weights.dtype).smallest_normal))
            scores = xp.max(xp.abs(gradient) / stds, axis=1, keepdims=True)
            gradient = gradient / xp.maximum(scores / max_score, 1.0)
        deltas = self.network.backward(trace, -weight * gradient)
        negative_gradient = self.network.gradient(trace, deltas)
        row_squares = None
        if squares:  # A sample weight counts copies of a row, so it must not be squared.
            inverse_weight = 1 / xp.where(weight > 0, weight, 1.0)
            deltas = [delta * inverse_weight * delta for delta in deltas]
            row_squares = self.network.gradient(trace, deltas, square=True)
        return LossGradient(batch.weight @ as_float(terms.loss), negative_gradient, row_squares)

    def backprop_hint(self, rows: Source) -> BlockHint:
        """Return the block size hint for a pass that forms no Jacobian."""
        n_features, *others = self.network.sizes
        return BlockHint(32 * (sum(others) + (1 if rows.is_sparse else n_features)))

    def loss(self, weights: Array, rows: Source) -> float:
        """Return the weighted sum of the rows' losses at these weights."""
        device_weights = rows.device.move(weights)

        def block(batch: Batch) -> tuple[Array]:
            return (batch.weight @ self.row_terms(device_weights, batch).loss,)

        total = float(rows.sum(block, self.backprop_hint(rows))[0])
        return total if self.past is None else total + self.past.at(weights).loss

    def row_fits(self, weights: Array, rows: Source, temperature: float) -> tuple[RowFits, float]:
        """Return each row's output at these weights, with zero variance, and the mean curvature.

        That curvature is the first output's.
        """
        xp = rows.device.xp
        device_weights = rows.device.move(weights)

        def block(batch: Batch) -> tuple[tuple[Array], Array]:
            trace, terms = self._forward(device_weights, batch)
            outputs = batch.shifted(trace.outputs)
            cache = xp.concat([outputs, xp.zeros_like(outputs)], axis=1)
            first = xp.reshape(terms.curvature, (outputs.shape[0], -1))[:, 0]
            return (batch.weight @ first,), cache

        (curvature,), cache = rows.reduce_and_cache(block, add, self.backprop_hint(rows))
        return RowFits(cache, temperature), float(curvature) / rows.total_weight

    def _gauss_newton_deltas(
        self, trace: Trace, terms: RowTerms, batch: Batch
    ) -> Iterator[list[Array]]:
        """Backpropagate each column of a square root of the rows' weighted curvatures.

        The Gram matrices of the resulting Jacobians add up to the Gauss-Newton matrix.
        """
        xp = namespace(terms.loss)
        if not self.likelihood.is_joint:
            roots = xp.sqrt(terms.curvature)[..., None]
        else:
            roots = rounded_cholesky(terms.curvature)
        roots = roots * xp.sqrt(batch.weight)[:, None, None]
        return (self.network.backward(trace, roots[..., k]) for k in range(roots.shape[-1]))

    def linearized(self, weights: Array, rows: Source) -> tuple[float, Natural]:
        """Return the loss at `weights`, and the site of the network linearised there."""
        network = self.network
        device_weights = rows.device.move(weights)

        def block(batch: Batch) -> tuple[Array, Array, Array]:
            trace, terms = self._forward(device_weights, batch)
            deltas = network.backward(trace, -batch.weight[:, None] * terms.gradient)
            jacobians = (
                network.jacobian(trace, d) for d in self._gauss_newton_deltas(trace, terms, batch)
            )
            grams = (jacobian.T @ jacobian for jacobian in jacobians)
            return (
                batch.weight @ terms.loss,
                network.gradient(trace, deltas),
                sum(grams, next(grams)),
            )

        loss, negative_gradient, curvature = rows.sum(
            block, BlockHint(8 * network.n_weights, _MIN_JACOBIAN_ROWS)
        )
        loss = float(loss)
        site = Natural((negative_gradient, DenseMatrix(curvature[None, ...])))
        if self.past is None:
            return loss, site
        past = self.past.at(weights)
        return loss + past.loss, site + Natural((past.linear, past.curvature))

    def variance_loss_gradient(self, weights: Array, covariance: Array, rows: Source) -> Array:
        """Return the gradient in the weights of the loss that q's variance adds.

        That loss is ``trace(covariance @ curvature) / 2``, with the Gauss-Newton curvature. Its
        dependence on the Jacobian moves the mean to where the network is flat. Its dependence on
        the likelihood's curvature, through `curvature_slopes`, keeps a predicted noise from falling
        below the error of the predicted mean.
        """
        network = self.network
        slopes = self.likelihood.curvature_slopes
        xp = rows.device.xp
        weights, covariance = rows.device.move(weights), rows.device.move(covariance)

        def block(batch: Batch) -> tuple[Array]:
            trace, terms = self._forward(weights, batch)
            total = 0.0
            leverages = []
            for deltas in self._gauss_newton_deltas(trace, terms, batch):
                jacobian = network.jacobian(trace, deltas)
                directions = jacobian @ covariance
                total = total + network.hessian_products(trace, deltas, directions)
                leverages.append(vecdot(jacobian, directions))
            if slopes:
                seed = xp.stack(leverages, axis=1) @ like(slopes, weights) / 2
                total = total + network.gradient(trace, network.backward(trace, seed))
            return (total,)

        return rows.sum(block, BlockHint(16 * network.n_weights, _MIN_JACOBIAN_ROWS))[0]
