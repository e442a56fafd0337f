"""The predictive distribution of several targets, which are independent given X."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, Device, device_of
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.data.dask import column_in_memory
from sklearn_blr.predictive.regression import RegressionDistribution


def stack_targets(results: Iterable[Any]) -> Any:
    """Stack each target's result, an array or a tuple of arrays, along a new second axis."""
    results = list(results)
    if isinstance(results[0], tuple):
        return tuple(map(stack_targets, zip(*results, strict=True)))
    if isinstance(results[0], np.ndarray) or hasattr(results[0], "__dask_graph__"):
        return np.stack(results, axis=1)
    with (device := device_of(results[0])).active():
        return device.xp.stack(results, axis=1)


class StackedDistribution(RegressionDistribution):
    """Every result has the T targets as its second axis, and y has the shape (n, T)."""

    def __init__(self, parts: Sequence[RegressionDistribution]) -> None:
        self._parts = parts

    @property
    def _device(self) -> Device:
        return self._parts[0]._device

    def __len__(self) -> int:
        return len(self._parts[0])

    def __repr__(self) -> str:
        return f"RegressionDistribution({len(self._parts)} targets, {len(self)} rows)"

    def _at(self, method: str, y: Any) -> Array:
        y, shape = column_in_memory("y", y), (len(self), len(self._parts))
        if y.shape not in ((), shape):
            raise ValueError(f"y must be a scalar, or have the shape {shape}; got {y.shape}.")
        pairs = zip(self._parts, np.broadcast_to(y, shape).T, strict=True)
        return stack_targets(getattr(part, method)(own) for part, own in pairs)

    def mean(self) -> Array:
        return stack_targets(part.mean() for part in self._parts)

    def std(self) -> Array:
        return stack_targets(part.std() for part in self._parts)

    def epistemic_std(self) -> Array:
        return stack_targets(part.epistemic_std() for part in self._parts)

    def cdf(self, y: Any) -> Array:
        return self._at("cdf", y)

    def logpdf(self, y: Any) -> Array:
        return self._at("logpdf", y)

    def crps(self, y: Any) -> Array:
        return self._at("crps", y)

    def ppf(self, q: Any) -> Array:
        return stack_targets(part.ppf(q) for part in self._parts)

    def interval(self, coverage: float = 0.9) -> tuple[Array, Array]:
        return stack_targets(part.interval(coverage) for part in self._parts)

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        rng = generator(random_state)
        return stack_targets(part.sample(n_samples, rng) for part in self._parts)
