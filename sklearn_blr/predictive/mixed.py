"""Weighted mixtures of predictive distributions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from sklearn_blr.backend import Array, checks, like, namespace
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.likelihoods.probabilities import BinaryNormal, Probabilities
from sklearn_blr.predictive.device import on_own_device
from sklearn_blr.predictive.numerical import NumericalDistribution
from sklearn_blr.predictive.regression import RegressionDistribution

# The number of quantiles that represent each component when they are pooled. The levels of the
# pooled quantiles are then accurate to about 1/256, at the cost of sorting that many values.
_N_POOLED = 256


def average(weights: Array, values: Iterable[Array]) -> Array:
    """Return the weighted sum of `values`, for host `weights` that sum to 1."""
    return sum(float(weight) * value for weight, value in zip(weights, values, strict=True))


def mixed_moments(
    weights: Array, means: Sequence[Array], variances: Iterable[Array]
) -> tuple[Array, Array]:
    """Return the mean and variance of a mixture, by the law of total variance."""
    mean = average(weights, means)
    return mean, average(weights, variances) + average(weights, ((m - mean) ** 2 for m in means))


def _log_average(weights: Array, logs: Iterable[Array]) -> Array:
    """Return the logarithm of the weighted average of ``exp(logs)``, without overflow."""
    terms = (float(np.log(weight)) + value for weight, value in zip(weights, logs, strict=True))
    return reduce(lambda a, b: namespace(a).logaddexp(a, b), terms)


class MixedRegressionDistribution(NumericalDistribution):
    """A weighted mixture of the predictive distributions of a real target.

    The `parts` must be in float64 and have the same likelihood. The `weights` must be positive.
    `overlap` says that the parts describe one smooth peak, so that fewer knots can integrate it.
    """

    def __init__(
        self,
        parts: Sequence[RegressionDistribution],
        weights: Array,
        dtype: str = "float64",
        *,
        overlap: bool = False,
    ) -> None:
        self._knot_stride = math.ceil(len(parts) / 2) if overlap else 1
        self._parts = parts
        self._weights = np.divide(weights, np.sum(weights))
        self._dtype = dtype
        self._mean = average(self._weights, (part._mean for part in parts))
        self._lowest = parts[0]._lowest
        self._highest = parts[0]._highest
        self._has_extra_zeros = parts[0]._has_extra_zeros
        self._unit = parts[0]._unit
        self._n_knots = max(part._n_knots for part in parts)
        self._has_crps = all(part._has_crps for part in parts)

    def __repr__(self) -> str:
        return f"RegressionDistribution(mixture of {len(self._parts)}, {len(self)} rows)"

    @np.errstate(all="ignore")
    def _mixed_std(self, stds: Iterable[Array]) -> Array:
        """Return the mixture's standard deviation, given that of each part."""
        xp = namespace(self._mean)
        means = [part._mean for part in self._parts]
        _, variance = mixed_moments(self._weights, means, (std**2 for std in stds))
        return self._result(xp.where(xp.isinf(self._mean), math.inf, xp.sqrt(variance)))

    @on_own_device
    def std(self) -> Array:
        return self._mixed_std(part.std() for part in self._parts)

    @on_own_device
    def epistemic_std(self) -> Array:
        return self._mixed_std(part.epistemic_std() for part in self._parts)

    def _cdf_at(self, y: Array, rows: Array) -> Array:
        mass = average(self._weights, (part._cdf_at(y, rows) for part in self._parts))
        # Divide by the same sum with every cdf at 1, so that the cdf reaches 1 despite rounding.
        return mass / average(self._weights, [1.0] * len(self._parts))

    def _rough_quantiles(self, levels: Array, rows: Array) -> Array:
        by_part = [part._rough_quantiles(levels, rows) for part in self._parts]
        return namespace(self._mean).concat(by_part, axis=2)

    def _log_density(self, y: Array) -> Array:
        logs = _log_average(self._weights, (part._log_density(y) for part in self._parts))
        # For counts these are log probabilities, which rounding must not lift above 0.
        return namespace(logs).minimum(logs, 0.0) if self._unit else logs

    def _log_between(self, low: Array, high: Array) -> Array:
        return _log_average(self._weights, (part._log_between(low, high) for part in self._parts))

    @on_own_device
    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        rng = generator(random_state)
        device = self._device
        shape = (len(self), checks.count("n_samples", n_samples))
        chosen = device.move(rng.choice(len(self._parts), size=shape, p=self._weights))
        draws = self._parts[0].sample(n_samples, rng)
        for index, part in enumerate(self._parts[1:], start=1):
            draws = device.xp.where(chosen == index, part.sample(n_samples, rng), draws)
        return self._result(draws)


@dataclass
class MixedProbabilities:
    """A weighted mixture of posteriors over class probabilities. See `Probabilities`."""

    parts: Sequence[Probabilities]
    weights: Array

    @classmethod
    def from_logits(
        cls, links: Sequence[Callable[..., Probabilities]], weights: Array, *logits: Array
    ) -> MixedProbabilities:
        """Build a mixture from `logits`, the arguments of each component's link in turn."""
        size = len(logits) // len(weights)
        return cls(
            [link(*logits[k * size : (k + 1) * size]) for k, link in enumerate(links)], weights
        )

    def mean(self) -> Array:
        mean = average(self.weights, (part.mean() for part in self.parts))
        return namespace(mean).minimum(mean, 1.0)

    def log_mean(self) -> Array:
        log_mean = _log_average(self.weights, (part.log_mean() for part in self.parts))
        return namespace(log_mean).minimum(log_mean, 0.0)

    def std(self) -> Array:
        means = [part.mean() for part in self.parts]
        return mixed_moments(self.weights, means, (p.std() ** 2 for p in self.parts))[1] ** 0.5

    def expected_entropy(self) -> Array:
        return average(self.weights, (part.expected_entropy() for part in self.parts))

    def quantiles(self, levels: Array) -> Array:
        """Return quantiles of each probability, of shape (n, K, levels).

        With two classes and normal logits, the probability is a monotone function of one logit. Its
        quantiles then follow from those of a mixture of normals.
        """
        binary = [part for part in self.parts if isinstance(part, BinaryNormal)]
        if not binary:
            return self._pooled_quantiles(levels)
        logits = [
            RegressionDistribution(p.logit[:, 0], p.variance[:, 0], 0.0, None) for p in binary
        ]
        mixed = MixedRegressionDistribution(logits, self.weights)
        first, second = -mixed.ppf(1 - levels), mixed.ppf(levels)
        return binary[0].inverse_link(namespace(first).stack([first, second], axis=1))

    def _pooled_quantiles(self, levels: Array) -> Array:
        """Approximate the quantiles by pooling evenly spaced quantiles of each component."""
        grid = (np.arange(_N_POOLED) + 0.5) / _N_POOLED
        values = [part.quantiles(grid) for part in self.parts]
        xp = namespace(values[0])
        pooled = xp.concat(values, axis=2)
        order = xp.argsort(pooled, axis=2, stable=False)
        masses = like(np.repeat(self.weights / _N_POOLED, _N_POOLED), pooled)
        masses = xp.reshape(xp.take(masses, xp.reshape(order, (-1,))), order.shape)
        cumulative = xp.cumulative_sum(masses, axis=2)
        ordered = xp.take_along_axis(pooled, order, axis=2)
        ranks = xp.stack(
            [xp.count_nonzero(cumulative[..., :-1] < float(q), axis=2) for q in levels], axis=2
        )
        device_levels = like(levels, pooled)
        return xp.where(
            (device_levels == 0) | (device_levels == 1),
            device_levels,
            xp.take_along_axis(ordered, ranks, axis=2),
        )


class StackedProbabilities(MixedProbabilities):
    """A mixture of binary classifiers whose outputs' `means` and `variances` are columns of arrays.

    The mean probability then takes one call of the `link` for all components.
    """

    def __init__(
        self, link: Callable[..., Probabilities], weights: Array, means: Array, variances: Array
    ) -> None:
        columns = (slice(k, k + 1) for k in range(len(weights)))
        super().__init__([link(means[:, k], variances[:, k]) for k in columns], weights)
        xp = namespace(means)
        self._together = link(xp.reshape(means, (-1, 1)), xp.reshape(variances, (-1, 1)))

    def mean(self) -> Array:
        means = self._together.mean()
        xp = namespace(means)
        by_component = xp.reshape(means, (-1, len(self.weights), 2))
        return xp.minimum(like(self.weights, means) @ by_component, 1.0)
