"""A multilayer perceptron over a flat vector of weights, and its derivatives.

The vector holds layer after layer, unit after unit, each unit's bias last. Without hidden layers
that is the order of a linear model, so whatever runs on a network runs on a linear model too.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.sparse import dense, squared, times_rows, with_constant
from sklearn_blr.models.network.activations import ACTIVATIONS


class Trace(NamedTuple):
    """A forward pass: each layer's matrix, and the rows' inputs to it and sums out of it."""

    layers: list[Array]
    inputs: list[Array]
    sums: list[Array]

    @property
    def outputs(self) -> Array:
        return self.sums[-1]


@dataclass(frozen=True)
class Network:
    sizes: tuple[int, ...]  # features, hidden layers, outputs
    activation: str
    biases: bool

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        return [(units, inputs + self.biases) for inputs, units in pairwise(self.sizes)]

    @cached_property
    def _bounds(self) -> list[int]:
        return list(accumulate((units * width for units, width in self.shapes), initial=0))

    @property
    def n_weights(self) -> int:
        return self._bounds[-1]

    @property
    def is_linear(self) -> bool:
        return len(self.sizes) == 2

    def layers(self, weights: Array) -> list[Array]:
        """Views ``(..., units, inputs + 1)`` of `weights` ``(..., n_weights)``."""
        xp = namespace(weights)
        return [
            xp.reshape(weights[..., start:stop], (*weights.shape[:-1], *shape))
            for (start, stop), shape in zip(pairwise(self._bounds), self.shapes, strict=True)
        ]

    def _slopes(self, layer: Array) -> Array:
        return layer[..., :-1] if self.biases else layer

    def forward(self, weights: Array, X: Array) -> Trace:
        """Weights ``(draws, n_weights)`` give sums ``(draws, rows, units)``."""
        trace = Trace(self.layers(weights), [], [])
        for layer in trace.layers:
            inputs = ACTIVATIONS[self.activation].value(trace.sums[-1]) if trace.sums else X
            sums = inputs @ self._slopes(layer).mT
            if self.biases:
                sums += layer[..., None, :, -1]
            trace.inputs.append(inputs)
            trace.sums.append(sums)
        return trace

    def backward(self, trace: Trace, seed: Array) -> list[Array]:
        """Each row's derivative of ``seed . outputs`` in each layer's sums."""
        slope, deltas = ACTIVATIONS[self.activation].slope, [seed]
        for depth in range(len(trace.layers) - 1, 0, -1):
            delta = deltas[0] @ self._slopes(trace.layers[depth])
            delta *= slope(trace.sums[depth - 1], trace.inputs[depth])
            deltas.insert(0, delta)
        return deltas

    def gradient(self, inputs: list[Array], deltas: list[Array], *, square: bool = False) -> Array:
        """The rows' gradients, summed. `square` and squared deltas give their sum of squares."""
        xp = namespace(deltas[0])
        extended = (self._with_constant(layer, 1.0) for layer in inputs)
        pieces = (
            times_rows(d.T, squared(a) if square else a)
            for a, d in zip(extended, deltas, strict=True)
        )
        return xp.concat([xp.reshape(piece, (-1,)) for piece in pieces])

    def _with_constant(self, inputs: Array, value: float) -> Array:
        return with_constant(inputs, value) if self.biases else inputs

    def jacobian(self, trace: Trace, deltas: list[Array]) -> Array:
        """The rows' gradients, ``(rows, n_weights)``. Only ever ask for a block of rows."""
        xp = namespace(deltas[0])
        products = (
            delta[:, :, None] * self._with_constant(dense(inputs), 1.0)[:, None, :]
            for inputs, delta in zip(trace.inputs, deltas, strict=True)
        )
        return xp.concat([xp.reshape(p, (p.shape[0], -1)) for p in products], axis=1)

    def hessian_products(self, trace: Trace, deltas: list[Array], directions: Array) -> Array:
        """The sum over rows of the Hessian of ``seed . outputs`` times that row's direction.

        It is the gradient of ``jacobian . directions``: a tangent runs forward, and its adjoint
        runs back.
        """
        xp, activation = namespace(directions), ACTIVATIONS[self.activation]
        moves, last = self.layers(directions), len(deltas) - 1
        trace = trace._replace(inputs=list(map(dense, trace.inputs)))
        slopes = list(map(activation.slope, trace.sums, trace.inputs[1:]))
        input_tangents, sum_tangents = [xp.zeros_like(trace.inputs[0])], []
        for depth in range(last):
            tangent = xp.vecdot(
                moves[depth], self._with_constant(trace.inputs[depth], 1.0)[:, None, :]
            )
            sum_tangents.append(tangent + input_tangents[-1] @ self._slopes(trace.layers[depth]).T)
            input_tangents.append(slopes[depth] * sum_tangents[-1])
        adjoints = [xp.zeros_like(deltas[-1])]
        for depth in range(last, 0, -1):
            matrix, delta = self._slopes(trace.layers[depth]), deltas[depth]
            direct = (
                adjoints[0] @ matrix + (delta[:, None, :] @ self._slopes(moves[depth]))[:, 0, :]
            )
            bend = activation.bend(trace.sums[depth - 1], trace.inputs[depth])
            curved = bend * sum_tangents[depth - 1] * (delta @ matrix)
            adjoints.insert(0, slopes[depth - 1] * direct + curved)
        through_tangents = [
            xp.reshape(delta.T @ self._with_constant(tangent, 0.0), (-1,))
            for delta, tangent in zip(deltas, input_tangents, strict=True)
        ]
        return self.gradient(trace.inputs, adjoints) + xp.concat(through_tangents)
