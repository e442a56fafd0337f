"""Predictions of a `Network`: through its tangent at the mean, or through draws of its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array, device_of, is_sparse, like, namespace
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.sparse import squared
from sklearn_blr.families.covariance import DenseCovariance
from sklearn_blr.likelihoods.probabilities import Probabilities, SoftmaxDraws
from sklearn_blr.models.network.architecture import Trace
from sklearn_blr.posterior import BernoulliPart, GaussianPart, Part, WeightSpread
from sklearn_blr.predictors.base import Predictor, Summaries, finite, unchanged
from sklearn_blr.predictors.linear import LinearPredictor
from sklearn_blr.result import Fitted

_N_DRAWS = 128
_MIN_BLOCK_ROWS = 256  # Reading the draws, or the root, must stay cheap beside using them.


class NetworkPredictor(Predictor):
    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted)
        self._network = fitted.network

    def _map_features(self, X: Array, n_values: int, function: Summaries) -> list[Array]:
        design = self._design.to(device_of(X))

        def block(rows: Array) -> Iterable[Array]:
            features = design.features(rows)
            # A saturating unit would hide an infinite input.
            finite(squared(features) @ device_of(X).xp.ones_like(design.scale[:, None]))
            return function(features)

        return self._map(X, n_values, block, _MIN_BLOCK_ROWS)

    def _in_user_units(self, outputs: Array) -> Array:
        """From ``(rows, outputs, ...)``."""
        shape = (-1,) + (1,) * (outputs.ndim - 2)
        scale, center = (like(part.reshape(shape), outputs) for part in (self._scale, self._center))
        return finite(scale * outputs + center)

    def layers(self) -> list[Array]:
        """The mean weights ``(units, inputs + 1)``, from raw X to y or to the classes' logits."""
        layers = self._network.layers(self.fitted.mean)
        layers[0] = layers[0] @ self._design.to_user_units().T
        layers[-1] = self._scale[:, None] * layers[-1]
        if self._network.biases:
            layers[-1][:, -1] += self._center
        layers[-1] = layers[-1] if self.basis is None else self.basis.T @ layers[-1]
        return layers

    def part(self) -> Part:
        fitted = self.fitted
        if (weights := fitted.switches) is not None:
            divisor, matrix, offset = self._switch_units()
            weights = replace(weights, on=weights.on / divisor, off=weights.off / divisor)
            return BernoulliPart(weights, matrix, offset)
        if self._network.is_linear:
            return LinearPredictor(fitted).part()
        units = sparse.eye_array(fitted.mean.size, format="csr")
        return GaussianPart(fitted.mean, WeightSpread(fitted.posterior_covariance), units)

    def _switch_units(self) -> tuple[Array, Array, Array]:
        """A divisor, a matrix and an offset that take the weights to the posterior's units."""
        switches, size, n_outputs = (
            self.fitted.switches,
            self.fitted.mean.size,
            self.fitted.n_outputs,
        )
        assert switches is not None
        offset = np.zeros(size)
        if not self._network.is_linear:  # A binary weight's gain counts as part of the network.
            return np.where(switches.off < 0, switches.on, 1.0), sparse.eye_array(size), offset
        offset.reshape(n_outputs, -1)[:, -1] = self._center * self._network.biases
        classes = np.diag(self._scale) - (self.fitted.n_classes > 2) / n_outputs
        return (
            np.ones(size),
            sparse.kron(classes, self._design.to_user_units()),
            offset,
        )


class LinearizedPredictor(NetworkPredictor):
    """A full covariance is valid only on the tangent: its draws would wreck the network itself."""

    def _forward(self, X: Array) -> Callable[[Array], tuple[Trace, Array]]:
        """From features to a pass through the network, and the mean outputs in user units."""
        device, mean, tangent = device_of(X), self.fitted.mean, self.fitted.tangent
        point = device.move(mean if tangent is None else tangent)
        shift = None if tangent is None else device.move(mean - tangent)

        def forward(features: Array) -> tuple[Trace, Array]:
            trace = self._network.forward(point, features)
            outputs = self._in_user_units(trace.outputs)
            if shift is not None:
                outputs += device.xp.stack([j @ shift for j in self._jacobians(trace)], axis=1)
            return trace, outputs

        return forward

    def outputs(self, X: Array) -> Array:
        forward, fitted = self._forward(X), self.fitted
        n_values = 2 * sum(self._network.sizes) if fitted.tangent is None else fitted.mean.size
        return self._map_features(X, n_values, lambda features: forward(features)[1:])[0]

    def _jacobians(self, trace: Trace) -> Iterable[Array]:
        xp, outputs = namespace(trace.outputs), trace.outputs
        seeds = like(np.diag(self._scale), outputs)
        for k in range(outputs.shape[1]):
            deltas = self._network.backward(trace, xp.broadcast_to(seeds[k, :], outputs.shape))
            yield self._network.jacobian(trace, deltas)

    def map_moments(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        device, fitted = device_of(X), self.fitted
        assert isinstance(fitted.posterior_covariance, DenseCovariance)
        forward, covariance = self._forward(X), fitted.posterior_covariance.to(device)

        def block(features: Array) -> Iterable[Array]:
            trace, outputs = forward(features)
            variance = covariance.linearized_variance(self._jacobians(trace))
            return function(outputs, finite(variance))

        return self._map_features(X, 2 * fitted.mean.size * fitted.n_outputs, block)

    def sample_outputs(self, X: Array, growth: Array, rng: np.random.Generator) -> Array:
        device, fitted = device_of(X), self.fitted
        shifts = device.move(fitted.posterior_covariance.sample(rng, growth.size))
        forward = self._forward(X)

        def block(features: Array) -> tuple[Array]:
            trace, outputs = forward(features)
            changes = device.xp.stack([j @ shifts for j in self._jacobians(trace)], axis=1)
            return (outputs[..., None] + changes,)

        return self._map_features(X, fitted.mean.size, block)[0]


class SampledPredictor(NetworkPredictor):
    """Averages over fixed draws, the same for every row and every call. A point has one."""

    @cached_property
    def _fixed_draws(self) -> Array:
        """Antithetic, from the generator whose stream NumPy guarantees."""
        fitted, rng = self.fitted, np.random.RandomState(0)
        if fitted.family == "point":
            return fitted.mean[None, :]
        draws = np.empty((_N_DRAWS, fitted.mean.size), dtype=np.float32)
        for pair in draws.reshape(-1, 2, fitted.mean.size):
            if fitted.switches is None:
                shift = fitted.q.covariance.unwhiten_shifts(rng.standard_normal(fitted.mean.size))
                pair[:] = fitted.mean + shift, fitted.mean - shift
            else:
                uniform = rng.random(fitted.switches.probability.size)
                pair[:] = fitted.switches.weights(np.stack([uniform, 1 - uniform]))
        return draws

    def _map_draws(
        self, X: Array, draws: Array, function: Callable[[Array], Iterable[Array]]
    ) -> list[Array]:
        """Apply `function` to the outputs ``(rows, outputs, draws)`` of each block of rows."""
        device, network = device_of(X), self._network
        xp, draws, width = device.xp, device.move(draws), 2 * sum(network.sizes)

        def block(features: Array) -> Iterable[Array]:
            draw_bytes = 8 * (features.shape[0] * width + network.n_weights)
            outputs = [
                network.forward(xp.astype(draws[some, :], xp.float64), features).outputs
                for some in row_blocks(draws.shape[0], draw_bytes, device)
            ]
            return function(self._in_user_units(xp.permute_dims(xp.concat(outputs), (1, 2, 0))))

        width -= 2 * network.sizes[0] * is_sparse(X)
        return self._map_features(X, width + 4 * network.sizes[-1] * draws.shape[0], block)

    def outputs(self, X: Array) -> Array:
        return self.map_moments(X)[0]

    def map_moments(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        xp = namespace(X)
        return self._map_draws(
            X, self._fixed_draws, lambda f: function(xp.mean(f, axis=2), finite(xp.var(f, axis=2)))
        )

    @property
    def link(self) -> Callable[..., Probabilities]:
        return SoftmaxDraws

    @property
    def is_symmetric(self) -> bool:
        return False

    def map_logits(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        return self._map_draws(
            X, self._fixed_draws, lambda f: function(self.likelihood.to_logits(f))
        )

    def sample_outputs(self, X: Array, growth: Array, rng: np.random.Generator) -> Array:
        fitted, switches = self.fitted, self.fitted.switches
        if switches is None:
            whitened = rng.standard_normal((growth.size, fitted.mean.size))
            draws = fitted.mean + fitted.q.covariance.unwhiten_shifts(whitened)
        else:
            draws = switches.weights(rng.random((growth.size, switches.probability.size)))
        return self._map_draws(X, draws, unchanged)[0]
