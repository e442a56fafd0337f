"""The outputs of a fitted network: through its linearisation, or through draws of its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array, Device, device_of, is_sparse, like, namespace
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.backend.sparse import squared
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import DenseCovariance
from sklearn_blr.families.covariance.kronecker import KroneckerCovariance
from sklearn_blr.families.fitted import BernoulliWeights, PointMass
from sklearn_blr.models.network.architecture import Network, Trace
from sklearn_blr.models.outputs import Outputs, Summaries, finite, map_rows, unchanged

# The draws that a sampled prediction averages over. The Monte Carlo error of the mean is then about
# a tenth of the output's standard deviation.
_N_DRAWS = 128
# The fewest rows in a block. With fewer, reading the draws or the covariance from memory would take
# longer than computing with them.
_MIN_BLOCK_ROWS = 256


class NetworkOutputs(Outputs):
    """The base of the kinds of `Outputs` that a network can have."""

    def __init__(self, scaling: Scaling, network: Network) -> None:
        super().__init__(scaling, network.sizes[-1])
        self.network = network

    def _map_features(self, X: Array, n_values: int, function: Summaries) -> list[Array]:
        """Apply `function` to each block of scaled rows. `n_values` is as in `map_rows`."""
        design = self.design.to(device_of(X))

        def block(rows: Array) -> Iterable[Array]:
            features = design.features(rows)
            # A saturating unit would hide an infinite input.
            finite(squared(features) @ device_of(X).xp.ones_like(design.scale[:, None]))
            return function(features)

        return map_rows(X, n_values, block, _MIN_BLOCK_ROWS)

    def _in_user_units(self, outputs: Array) -> Array:
        """Convert outputs of shape ``(rows, outputs, ...)`` from scaled units to the user's."""
        shape = (-1,) + (1,) * (outputs.ndim - 2)
        scale, center = (
            like(part.reshape(shape), outputs) for part in (self.output_scales, self.output_centers)
        )
        return finite(scale * outputs + center)


class LinearizedOutputs(NetworkOutputs):
    """The outputs under a full covariance, which is valid only for the linearised network.

    The network is linearised at the weights `tangent` if they are given, and otherwise at `mean`.
    """

    def __init__(
        self,
        scaling: Scaling,
        network: Network,
        mean: Array,
        covariance: DenseCovariance,
        tangent: Array | None,
    ) -> None:
        super().__init__(scaling, network)
        self._mean = mean
        self._covariance = covariance
        self._tangent = tangent

    def _forward(self, X: Array) -> Callable[[Array], tuple[Trace, Array]]:
        """Return a function from scaled rows to their forward pass and their mean outputs.

        The function works on the device of X, and its outputs are in the user's units.
        """
        device, mean, tangent = device_of(X), self._mean, self._tangent
        point = device.move(mean if tangent is None else tangent)
        shift = None if tangent is None else device.move(mean - tangent)

        def forward(features: Array) -> tuple[Trace, Array]:
            trace = self.network.forward(point, features)
            outputs = self._in_user_units(trace.outputs)
            if shift is not None:
                outputs += device.xp.stack([j @ shift for j in self._jacobians(trace)], axis=1)
            return trace, outputs

        return forward

    def mean(self, X: Array) -> Array:
        forward = self._forward(X)
        n_values = 2 * sum(self.network.sizes) if self._tangent is None else self._mean.size
        return self._map_features(X, n_values, lambda features: forward(features)[1:])[0]

    def _jacobians(self, trace: Trace) -> Iterable[Array]:
        """Yield each output's Jacobian ``(rows, n_weights)``, in the user's units."""
        xp, outputs = namespace(trace.outputs), trace.outputs
        seeds = like(np.diag(self.output_scales), outputs)
        for k in range(outputs.shape[1]):
            deltas = self.network.backward(trace, xp.broadcast_to(seeds[k, :], outputs.shape))
            yield self.network.jacobian(trace, deltas)

    def map_moments(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        device = device_of(X)
        forward = self._forward(X)
        covariance = self._covariance.to(device)

        def block(features: Array) -> Iterable[Array]:
            trace, outputs = forward(features)
            variance = covariance.linearized_variance(self._jacobians(trace))
            return function(outputs, finite(variance))

        return self._map_features(X, 2 * self._mean.size * self.network.sizes[-1], block)

    def sample(self, X: Array, noise_ratios: Array, rng: np.random.Generator) -> Array:
        device = device_of(X)
        shifts = device.move(self._covariance.sample(rng, noise_ratios.size))
        forward = self._forward(X)

        def block(features: Array) -> tuple[Array]:
            trace, outputs = forward(features)
            changes = device.xp.stack([j @ shifts for j in self._jacobians(trace)], axis=1)
            return (outputs[..., None] + changes,)

        return self._map_features(X, self._mean.size, block)[0]


class SampledOutputs(NetworkOutputs):
    """The outputs averaged over fixed draws of the weights, the same for every row and call."""

    def __init__(
        self, scaling: Scaling, network: Network, q: Gaussian | PointMass | BernoulliWeights
    ) -> None:
        super().__init__(scaling, network)
        self._q = q

    @cached_property
    def _fixed_draws(self) -> Array:
        """The draws of the weights, ``(draws, n_weights)``, in antithetic pairs.

        They come from `RandomState`, whose stream NumPy keeps the same across versions. A point
        estimate has a single draw.
        """
        q, rng = self._q, np.random.RandomState(0)
        if isinstance(q, PointMass):
            return q.mean[None, :]
        draws = np.empty((_N_DRAWS, q.mean.size), dtype=np.float32)
        for pair in draws.reshape(-1, 2, q.mean.size):
            if isinstance(q, BernoulliWeights):
                uniform = rng.random(q.probability.size)
                pair[:] = q.from_uniform(np.stack([uniform, 1 - uniform]))
            else:
                center, shift = self._center_and_shifts(rng.standard_normal(q.mean.size))
                pair[:] = center + shift, center - shift
        return draws

    def _center_and_shifts(self, whitened: Array) -> tuple[Array, Array]:
        """Return the two terms of the draws for standard normal numbers ``(..., n_weights)``."""
        return self._q.mean, self._q.covariance.unwhiten_shifts(whitened)

    def _forward(self, device: Device) -> Callable[[Array, Iterable[Array]], list[Array]]:
        """Return a function from scaled rows and groups of draws to each group's outputs.

        Those have the shape ``(draws, rows, outputs)``.
        """
        return lambda features, groups: [self.network.forward(g, features).outputs for g in groups]

    def map_draws(self, X: Array, function: Summaries) -> list[Array]:
        """Apply `function` to the outputs ``(rows, outputs, draws)`` at the fixed draws."""
        return self._map_draws(X, self._fixed_draws, function)

    def _map_draws(
        self, X: Array, draws: Array, function: Callable[[Array], Iterable[Array]]
    ) -> list[Array]:
        """Apply `function` to the outputs ``(rows, outputs, draws)`` of each block of rows."""
        device, network = device_of(X), self.network
        xp = device.xp
        draws, forward = device.move(draws), self._forward(device)
        # The working memory of one row and draw, in numbers. Sparse inputs are never expanded.
        width = 2 * sum(network.sizes) - 2 * network.sizes[0] * is_sparse(X)

        def block(features: Array) -> Iterable[Array]:
            draw_bytes = 8 * (features.shape[0] * width + network.n_weights)
            groups = row_blocks(draws.shape[0], draw_bytes, device)
            outputs = forward(features, (xp.astype(draws[g, :], xp.float64) for g in groups))
            return function(self._in_user_units(xp.permute_dims(xp.concat(outputs), (1, 2, 0))))

        return self._map_features(X, width + 4 * network.sizes[-1] * draws.shape[0], block)

    def mean(self, X: Array) -> Array:
        return self.map_moments(X)[0]

    def map_moments(self, X: Array, function: Summaries = unchanged) -> list[Array]:
        xp = namespace(X)
        return self._map_draws(
            X, self._fixed_draws, lambda f: function(xp.mean(f, axis=2), finite(xp.var(f, axis=2)))
        )

    def sample(self, X: Array, noise_ratios: Array, rng: np.random.Generator) -> Array:
        q, n_samples = self._q, noise_ratios.size
        if isinstance(q, BernoulliWeights):
            draws = q.from_uniform(rng.random((n_samples, q.probability.size)))
        else:
            center, shifts = self._center_and_shifts(rng.standard_normal((n_samples, q.mean.size)))
            draws = center + shifts
        return self._map_draws(X, draws, unchanged)[0]


class SampledLinearizedOutputs(SampledOutputs):
    """The outputs of the network linearised at q's mean, at draws from another `covariance`.

    The draws are stored as shifts from that mean. Unlike the outputs' exact covariance, they need
    no pass through the network for each output.
    """

    def __init__(
        self, scaling: Scaling, network: Network, q: Gaussian, covariance: KroneckerCovariance
    ) -> None:
        super().__init__(scaling, network, q)
        self._covariance = covariance
        self._at_mean = SampledOutputs(scaling, network, PointMass(q.mean))

    def _center_and_shifts(self, whitened: Array) -> tuple[Array, Array]:
        return 0.0, self._covariance.unwhiten_shifts(whitened)

    def _forward(self, device: Device) -> Callable[[Array, Iterable[Array]], list[Array]]:
        network, mean = self.network, device.move(self._q.mean)

        def forward(features: Array, groups: Iterable[Array]) -> list[Array]:
            trace = network.forward(mean, features)
            return [trace.outputs + network.output_changes(trace, shifts) for shifts in groups]

        return forward

    def mean(self, X: Array) -> Array:
        return self._at_mean.mean(X)
