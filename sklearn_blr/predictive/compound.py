"""The distribution of y when the outputs that it depends on are Gaussian."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from sklearn_blr.backend import Array, like, namespace, to_host
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.predictive.arguments import check_n_samples
from sklearn_blr.predictive.device import on_own_device
from sklearn_blr.predictive.numerical import NumericalDistribution
from sklearn_blr.predictive.regression import RegressionDistribution


class Observation(ABC):
    """y given a row's outputs f.

    The outputs have a `mean` of shape (n, k) and a `variance` of shape (n, k) or (n, k, k).
    The private methods see them as `_moments`, and y as a column too.
    """

    _unit: ClassVar[int] = 0

    @property
    def _log_link(self) -> bool:
        return False

    @property
    def _n_knots(self) -> int:
        return 13

    @property
    def _has_crps(self) -> bool:
        return True

    @np.errstate(over="ignore")
    def mean(self, mean: Array, variance: Array) -> Array:
        """The predictive mean, of shape (n,)."""
        center, sd, *_ = self._moments(mean, variance)
        return (namespace(mean).exp(center + sd**2 / 2) if self._log_link else center)[:, 0]

    @np.errstate(over="ignore")
    def expected(self, outputs: Array) -> Array:
        """E[y | f], of shape (n, draws), for outputs of shape (n, k, draws)."""
        return namespace(outputs).exp(outputs[:, 0, :]) if self._log_link else outputs[:, 0, :]

    @np.errstate(all="ignore")
    def sample(self, outputs: Array, rng: np.random.Generator) -> Array:
        """One y for each draw of the outputs, of shape (n, draws)."""
        return like(self._draw(np.asarray(to_host(outputs), dtype=np.float64), rng), outputs)

    def distribution(
        self, mean: Array, variance: Array, dtype: str = "float64", *, epistemic: bool = False
    ) -> RegressionDistribution:
        """The distribution of a new y or, if `epistemic`, of E[y | f]."""
        if not epistemic:
            return CompoundDistribution(self, mean, variance, dtype)
        if self._log_link:
            return CompoundDistribution(_LogNormal(), mean, variance, dtype)
        center, sd, *_ = self._moments(mean, variance)
        return RegressionDistribution(center[:, 0], sd[:, 0] ** 2, 0.0, None, dtype)

    def _moments(self, mean: Array, variance: Array) -> tuple[Array, ...]:
        """Columns: the first output's mean and sd, then whatever describes the others."""
        xp = namespace(mean)
        first = variance[:, :1] if variance.ndim == 2 else variance[:, 0, :1]
        return mean[:, :1], xp.sqrt(xp.maximum(first, 0.0))

    def _draw_outputs(self, z: Array, *moments: Array) -> Array:
        """From standard normal draws ``(n, k, draws)``, on the host."""
        return moments[0][..., None] + moments[1][..., None] * z

    @abstractmethod
    def _draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        """`sample` on the host."""

    @abstractmethod
    def _noise_std(self, *moments: Array) -> Array:
        """The root of E[Var(y | f)]."""

    @abstractmethod
    def _cdf(self, y: Array, *moments: Array) -> Array:
        """For finite y. That of counts must be smooth between whole numbers."""

    @abstractmethod
    def _logpdf(self, y: Array, *moments: Array) -> Array:
        """For finite y."""

    @abstractmethod
    def _rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        """``(n, levels)``, for levels on the host. They only place nodes and start searches."""


class _LogNormal(Observation):
    """y = exp(f)."""

    _log_link = True

    def _draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        return self.expected(outputs)

    def _noise_std(self, *moments: Array) -> Array:
        return namespace(moments[0]).zeros_like(moments[0])

    def _cdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        mass = sf.normal_cdf((xp.log(xp.maximum(y, 0.0)) - center) / sd)
        return xp.where(sd > 0, mass, xp.astype(y >= xp.exp(center), y.dtype))

    def _logpdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        density = -(((xp.log(y) - center) / sd) ** 2 + math.log(2 * math.pi)) / 2 - xp.log(sd * y)
        density = xp.where((sd > 0) & (y > 0), density, -math.inf)
        return xp.where((sd == 0) & (y == xp.exp(center)), math.inf, density)

    def _rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        center, sd = moments
        return namespace(sd).exp(center + sd * like(sf.normal_ppf(levels), sd))


class CompoundDistribution(NumericalDistribution):
    def __init__(self, observation: Observation, mean: Array, variance: Array, dtype: str) -> None:
        self._observation, self._dtype, self._n_outputs = observation, dtype, mean.shape[1]
        self._mean, self._moments = (
            observation.mean(mean, variance),
            observation._moments(mean, variance),
        )
        self._lowest = 0.0 if observation._log_link else -math.inf
        self._unit, self._has_crps = observation._unit, observation._has_crps
        self._n_knots = observation._n_knots

    def __repr__(self) -> str:
        family = "log-normal" if isinstance(self._observation, _LogNormal) else self._observation
        return f"RegressionDistribution({family}, {len(self)} rows)"

    def _epistemic_std(self) -> Array:
        xp, (center, sd, *_) = namespace(self._mean), self._moments
        if self._observation._log_link:
            sd = xp.exp(center + sd**2 + 0.5 * xp.log(-xp.expm1(-(sd**2))))
        return sd[:, 0]

    @on_own_device
    @np.errstate(all="ignore")
    def epistemic_std(self) -> Array:
        return self._result(self._epistemic_std())

    @on_own_device
    @np.errstate(all="ignore")
    def std(self) -> Array:
        noise = self._observation._noise_std(*self._moments)[:, 0]
        return self._result(namespace(noise).hypot(self._epistemic_std(), noise))

    def _take(self, rows: Array) -> list[Array]:
        return [namespace(rows).take(moment, rows, axis=0) for moment in self._moments]

    def _cdf_at(self, y: Array, rows: Array) -> Array:
        xp = namespace(y)
        mass = self._observation._cdf(xp.where(xp.isinf(y), 1.0, y)[:, None], *self._take(rows))
        return xp.where(xp.isinf(y), xp.astype(y > 0, y.dtype), mass[:, 0])

    def _rough_quantiles(self, levels: Array, rows: Array) -> Array:
        return self._observation._rough_quantiles(levels, *self._take(rows))[..., None]

    @on_own_device
    @np.errstate(all="ignore")
    def logpdf(self, y: Any) -> Array:
        def logpdf(y: Array, rows: Array) -> Array:
            xp = namespace(y)
            column = xp.where(xp.isinf(y), 1.0, y)[:, None]
            density = self._observation._logpdf(column, *self._take(rows))[:, 0]
            return xp.where(xp.isinf(y), -math.inf, density)

        return self._result(self._by_blocks(logpdf, self._values(y), self._rows()))

    @on_own_device
    @np.errstate(all="ignore")
    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        rng, observation = generator(random_state), self._observation
        z = rng.standard_normal((len(self), self._n_outputs, check_n_samples(n_samples)))
        outputs = observation._draw_outputs(z, *map(to_host, self._moments))
        return self._result(like(observation._draw(outputs, rng), self._mean))
