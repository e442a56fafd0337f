"""A multilayer perceptron over a flat vector of weights, and its derivatives.

The weights are ordered by layer and then by unit, with each unit's bias last. Without hidden layers
that is the order of a linear model, so code for networks runs on linear models too.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.linalg import vecdot
from sklearn_blr.backend.sparse import dense, squared, times_rows, with_constant
from sklearn_blr.models.network.activations import ACTIVATIONS


class Trace(NamedTuple):
    """The record of a forward pass, with one entry for each layer in each list.

    `layers` holds the weight matrices, `inputs` the rows' inputs to each layer, and `sums` the
    pre-activations. `extended` holds the inputs with a column of ones for the biases, if the pass
    was made `for_gradient`.
    """

    layers: list[Array]
    inputs: list[Array]
    sums: list[Array]
    extended: list[Array]

    @property
    def outputs(self) -> Array:
        return self.sums[-1]


@dataclass(frozen=True)
class Network:
    """The architecture of a multilayer perceptron. It holds no weights."""

    sizes: tuple[int, ...]  # features, hidden layers, outputs
    activation: str
    biases: bool

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """Each layer's number of units, and its number of weights for each unit."""
        return [(units, inputs + self.biases) for inputs, units in pairwise(self.sizes)]

    @cached_property
    def _bounds(self) -> list[int]:
        """The index at which each layer's weights start, followed by the number of weights."""
        return list(accumulate((units * width for units, width in self.shapes), initial=0))

    @property
    def n_weights(self) -> int:
        return self._bounds[-1]

    @property
    def is_linear(self) -> bool:
        return len(self.sizes) == 2

    def layers(self, weights: Array) -> list[Array]:
        """Split `weights` ``(..., n_weights)`` into one view for each layer, with its `shapes`."""
        xp = namespace(weights)
        return [
            xp.reshape(weights[..., start:stop], (*weights.shape[:-1], *shape))
            for (start, stop), shape in zip(pairwise(self._bounds), self.shapes, strict=True)
        ]

    def _without_biases(self, layer: Array) -> Array:
        return layer[..., :-1] if self.biases else layer

    def forward(self, weights: Array, X: Array, *, for_gradient: bool = False) -> Trace:
        """Run a forward pass over the rows of X.

        For several draws of the weights, ``(draws, n_weights)``, the sums are ``(draws, rows,
        units)``. A pass `for_gradient` takes one draw, and keeps what `gradient` needs.
        """
        trace = Trace(self.layers(weights), [], [], [])
        for layer in trace.layers:
            inputs = ACTIVATIONS[self.activation].value(trace.sums[-1]) if trace.sums else X
            if for_gradient:  # The column of ones is needed anyway, and saves adding the biases.
                trace.extended.append(self.with_constant(inputs, 1.0))
                sums = trace.extended[-1] @ layer.T
            else:
                sums = inputs @ self._without_biases(layer).mT
                if self.biases:
                    sums += layer[..., None, :, -1]
            trace.inputs.append(inputs)
            trace.sums.append(sums)
        return trace

    def output_changes(self, trace: Trace, shifts: Array) -> Array:
        """Return the Jacobian times `shifts` of the weights, ``(draws, n_weights)``.

        The result is ``(draws, rows, outputs)``. It comes from a forward-mode pass, which never
        forms the Jacobian.
        """
        slope, changes = ACTIVATIONS[self.activation].slope, None
        for depth, shift in enumerate(self.layers(shifts)):
            inputs = trace.inputs[depth]
            direct = inputs @ self._without_biases(shift).mT
            if self.biases:
                direct += shift[..., None, :, -1]
            if changes is not None:
                changes *= slope(trace.sums[depth - 1], inputs)
                direct += changes @ self._without_biases(trace.layers[depth]).T
            changes = direct
        return changes

    def backward(self, trace: Trace, seed: Array) -> list[Array]:
        """Backpropagate `seed`, of shape (rows, outputs), and return each layer's *deltas*.

        These are each row's derivatives of ``seed . outputs`` with respect to the layer's sums.
        """
        slope = ACTIVATIONS[self.activation].slope
        deltas = [seed]
        for depth in range(len(trace.layers) - 1, 0, -1):
            delta = deltas[0] @ self._without_biases(trace.layers[depth])
            delta *= slope(trace.sums[depth - 1], trace.inputs[depth])
            deltas.insert(0, delta)
        return deltas

    def gradient(self, trace: Trace, deltas: list[Array], *, square: bool = False) -> Array:
        """Return the sum of the rows' gradients with respect to the weights, as a flat vector.

        With `square`, and with `deltas` that are already squared, return the sum of their squares.
        """
        xp = namespace(deltas[0])
        extended = trace.extended or (self.with_constant(layer, 1.0) for layer in trace.inputs)
        pieces = (
            times_rows(d.T, squared(a) if square else a)
            for a, d in zip(extended, deltas, strict=True)
        )
        return xp.concat([xp.reshape(piece, (-1,)) for piece in pieces])

    def with_constant(self, inputs: Array, value: float) -> Array:
        """Append a column of `value` for the biases, if the network has any."""
        return with_constant(inputs, value) if self.biases else inputs

    def jacobian(self, trace: Trace, deltas: list[Array]) -> Array:
        """Return each row's gradient, ``(rows, n_weights)``. That is large, so pass few rows."""
        xp = namespace(deltas[0])
        products = (
            delta[:, :, None] * self.with_constant(dense(inputs), 1.0)[:, None, :]
            for inputs, delta in zip(trace.inputs, deltas, strict=True)
        )
        return xp.concat([xp.reshape(p, (p.shape[0], -1)) for p in products], axis=1)

    def hessian_products(self, trace: Trace, deltas: list[Array], directions: Array) -> Array:
        """Return the sum over rows of the Hessian of ``seed . outputs`` times the row's direction.

        `deltas` come from `backward` with that seed, and `directions` is ``(rows, n_weights)``. The
        result is the gradient of ``jacobian . directions``, computed by a forward-mode pass
        followed by a reverse-mode pass.
        """
        xp, activation = namespace(directions), ACTIVATIONS[self.activation]
        direction_layers = self.layers(directions)
        last = len(deltas) - 1
        trace = trace._replace(inputs=list(map(dense, trace.inputs)), extended=[])
        slopes = list(map(activation.slope, trace.sums, trace.inputs[1:]))
        # Forward: the derivatives of each layer's inputs and sums along the rows' directions.
        input_tangents, sum_tangents = [xp.zeros_like(trace.inputs[0])], []
        for depth in range(last):
            tangent = vecdot(
                direction_layers[depth], self.with_constant(trace.inputs[depth], 1.0)[:, None, :]
            )
            sum_tangents.append(
                tangent + input_tangents[-1] @ self._without_biases(trace.layers[depth]).T
            )
            input_tangents.append(slopes[depth] * sum_tangents[-1])
        # Backward: the derivatives of ``jacobian . directions`` with respect to each layer's sums.
        adjoints = [xp.zeros_like(deltas[-1])]
        for depth in range(last, 0, -1):
            matrix, delta = self._without_biases(trace.layers[depth]), deltas[depth]
            direct = (
                adjoints[0] @ matrix
                + (delta[:, None, :] @ self._without_biases(direction_layers[depth]))[:, 0, :]
            )
            second_derivative = activation.second_derivative(
                trace.sums[depth - 1], trace.inputs[depth]
            )
            curved = second_derivative * sum_tangents[depth - 1] * (delta @ matrix)
            adjoints.insert(0, slopes[depth - 1] * direct + curved)
        through_tangents = [
            xp.reshape(delta.T @ self.with_constant(tangent, 0.0), (-1,))
            for delta, tangent in zip(deltas, input_tangents, strict=True)
        ]
        return self.gradient(trace, adjoints) + xp.concat(through_tangents)
