"""Weighted mixtures of predictive distributions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, like, namespace, place_of
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.predictive.arguments import check_levels, check_n_samples
from sklearn_blr.predictive.classes import Probabilities
from sklearn_blr.predictive.links import LogisticNormal
from sklearn_blr.predictive.regression import RegressionDistribution

_MAX_ROOT_STEPS, _ROOT_TOLERANCE = 100, 1e-12
# The pieces of the CRPS's integral end at these multiples of each component's scale.
_KNOTS, _N_NODES = (-60.0, -12.0, -5.0, -2.5, -1.0, 0.0, 1.0, 2.5, 5.0, 12.0, 60.0), 4
_N_POOLED = 256  # quantiles that stand in for one component


def average(weights: Array, values: Iterable[Array]) -> Array:
    """`weights` are on the host."""
    return sum(float(weight) * value for weight, value in zip(weights, values, strict=True))


def mixed_moments(
    weights: Array, means: Sequence[Array], variances: Iterable[Array]
) -> tuple[Array, Array]:
    mean = average(weights, means)
    return mean, average(weights, variances) + average(weights, ((m - mean) ** 2 for m in means))


def _log_average(weights: Array, logs: Iterable[Array]) -> Array:
    terms = (float(np.log(weight)) + value for weight, value in zip(weights, logs, strict=True))
    return reduce(lambda a, b: namespace(a).logaddexp(a, b), terms)


class MixedRegressionDistribution(RegressionDistribution):
    """The `parts` are float64, and the `weights` positive."""

    def __init__(
        self, parts: Sequence[RegressionDistribution], weights: Array, dtype: str = "float64"
    ) -> None:
        self._parts, self._weights = parts, weights
        means = [part._mean for part in parts]
        mean, epistemic = mixed_moments(weights, means, (p._epistemic_variance for p in parts))
        noise = average(weights, (part._noise_variance for part in parts))
        super().__init__(mean, epistemic, noise, None, dtype)

    def __repr__(self) -> str:
        return f"RegressionDistribution(mixture of {len(self._parts)}, {len(self)} rows)"

    def cdf(self, y: Any) -> Array:
        return self._result(average(self._weights, (part.cdf(y) for part in self._parts)))

    def logpdf(self, y: Any) -> Array:
        return self._result(_log_average(self._weights, (part.logpdf(y) for part in self._parts)))

    def crps(self, y: Any) -> Array:
        """The parts' mean score, less the integral of the variance of their cdfs."""
        xp = namespace(self._mean)
        score = average(self._weights, (part.crps(y) for part in self._parts))
        knots = [part._mean + knot * part._scale for part in self._parts for knot in _KNOTS]
        nodes, shares = np.polynomial.legendre.leggauss(_N_NODES)
        nodes, shares = like((nodes[:, None] + 1) / 2, score), like(shares / 2, score)
        for low, high in pairwise(xp.unstack(xp.sort(xp.stack(knots), axis=0))):
            points = low + (high - low) * nodes
            cdfs = [part._unit_cdf((points - part._mean) / part._scale) for part in self._parts]
            score -= (high - low) * (
                shares @ mixed_moments(self._weights, cdfs, [0.0] * len(cdfs))[1]
            )
        return self._result(score)

    def ppf(self, q: Any) -> Array:
        levels = check_levels(q)
        columns = [self._quantile(float(level)) for level in levels.reshape(-1)]
        return self._result(
            namespace(self._mean).stack(columns, axis=1) if levels.ndim else columns[0]
        )

    def _quantile(self, level: float) -> Array:
        """By Newton's method, within a bracket that starts at the parts' own quantiles."""
        xp = namespace(self._mean)
        own = xp.stack([part.ppf(level) for part in self._parts])
        low, high = xp.min(own, axis=0), xp.max(own, axis=0)
        if level in (0, 1):
            return high if level else low
        # The upper tail is counted from above, where it keeps its digits.
        sign, tail = (1.0, level) if level <= 0.5 else (-1.0, 1 - level)
        x, stride = like(self._weights, own) @ own, high - low
        enough = _ROOT_TOLERANCE * stride + 1e-15 * xp.abs(x)
        with np.errstate(all="ignore"):  # A point estimate's part has no width.
            for _ in range(_MAX_ROOT_STEPS):
                mass, density = self._tail_and_density(x, sign)
                excess = sign * (mass - tail)
                low, high = xp.where(excess < 0, x, low), xp.where(excess < 0, high, x)
                newton = x - excess / density
                helps = (newton >= low) & (newton <= high) & (xp.abs(newton - x) <= stride)
                following = xp.where(helps & xp.isfinite(density), newton, (low + high) / 2)
                following = xp.where(stride <= enough, x, following)
                x, stride = following, xp.abs(following - x)
                if bool(xp.all(stride <= enough)):
                    break
        return x

    def _tail_and_density(self, x: Array, sign: float) -> tuple[Array, Array]:
        xp, masses, densities = namespace(x), [], []
        for part in self._parts:
            scale = xp.maximum(part._scale, 1e-300)
            z = (x - part._mean) / scale
            masses.append(part._unit_cdf(sign * z))
            densities.append(xp.where(part._scale > 0, xp.exp(part._unit_logpdf(z)) / scale, 0.0))
        return average(self._weights, masses), average(self._weights, densities)

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        rng, place = generator(random_state), place_of(self._mean)
        shape = (len(self), check_n_samples(n_samples))
        chosen = place.move(rng.choice(len(self._parts), size=shape, p=self._weights))
        draws = self._parts[0].sample(n_samples, rng)
        for index, part in enumerate(self._parts[1:], start=1):
            draws = place.xp.where(chosen == index, part.sample(n_samples, rng), draws)
        return self._result(draws)


@dataclass(frozen=True)
class MixedProbabilities:
    parts: Sequence[Probabilities]
    weights: Array

    @classmethod
    def from_logits(
        cls, link: Callable[..., Probabilities], weights: Array, *logits: Array
    ) -> MixedProbabilities:
        """`logits` holds the arguments of `link` for one component after another."""
        size = len(logits) // len(weights)
        return cls([link(*logits[i : i + size]) for i in range(0, len(logits), size)], weights)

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
        logits = [
            RegressionDistribution(part.logit[:, 0], part.variance[:, 0], 0.0, None)
            for part in self.parts
            if isinstance(part, LogisticNormal)
        ]
        if not logits:
            return self._pooled_quantiles(levels)
        mixed = MixedRegressionDistribution(logits, self.weights)
        first, second = -mixed.ppf(1 - levels), mixed.ppf(levels)
        return sf.expit(namespace(first).stack([first, second], axis=1))

    def _pooled_quantiles(self, levels: Array) -> Array:
        grid = (np.arange(_N_POOLED) + 0.5) / _N_POOLED
        values = [part.quantiles(grid) for part in self.parts]
        xp = namespace(values[0])
        pooled = xp.concat(values, axis=2)
        order = xp.argsort(pooled, axis=2, stable=False)
        masses = like(np.repeat(self.weights / _N_POOLED, _N_POOLED), pooled)
        masses = xp.reshape(xp.take(masses, xp.reshape(order, (-1,))), order.shape)
        below, ordered = (
            xp.cumulative_sum(masses, axis=2),
            xp.take_along_axis(pooled, order, axis=2),
        )
        ranks = xp.stack(
            [xp.count_nonzero(below[..., :-1] < float(q), axis=2) for q in levels], axis=2
        )
        ends = like(levels, pooled)
        return xp.where((ends == 0) | (ends == 1), ends, xp.take_along_axis(ordered, ranks, axis=2))
