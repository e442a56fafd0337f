"""The distribution of y when the outputs that it depends on are Gaussian."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sklearn_blr.backend import Array, checks, like, namespace, to_host
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.predictive.device import on_own_device
from sklearn_blr.predictive.numerical import NumericalDistribution
from sklearn_blr.predictive.regression import RegressionDistribution, student_dof


def distribution_of_y(
    likelihood: ObservationModel,
    mean: Array,
    variance: Array,
    dtype: str = "float64",
    *,
    epistemic: bool = False,
    noise_dependent: Array | None = None,
) -> RegressionDistribution:
    """Return the distribution of a new y or, if `epistemic`, of E[y | f].

    The outputs f have this `mean` (n, outputs) and `variance`. The variance already includes the
    uncertainty of a learnt noise. `noise_dependent` (n,) is the part of it that is proportional to
    the noise variance, and by default is all of it.
    """
    if likelihood.traits.conjugate:
        mean, variance = mean[:, 0], variance[:, 0]
        noise = 0.0 if epistemic else likelihood.noise_variance
        dof = likelihood.noise_dof
        if dof is not None and noise_dependent is not None:
            dof = student_dof(dof, variance + noise, noise_dependent + noise)
        elif dof is not None:
            dof = namespace(mean).full_like(mean, dof)
        return RegressionDistribution(mean, variance, noise, dof, dtype)
    if not epistemic:
        return CompoundDistribution(likelihood, mean, variance, dtype)
    if likelihood.traits.link == "log":
        return CompoundDistribution(_LogNormal(), mean, variance, dtype)
    center, sd, *_ = likelihood.output_moments(mean, variance)
    return RegressionDistribution(center[:, 0], sd[:, 0] ** 2, 0.0, None, dtype)


@np.errstate(over="ignore")
def mean_of_y(likelihood: ObservationModel, mean: Array, variance: Array) -> Array:
    """Return the predictive mean, of shape (n,)."""
    center, sd, *_ = likelihood.output_moments(mean, variance)
    is_log = likelihood.traits.link == "log"
    return (namespace(mean).exp(center + sd**2 / 2) if is_log else center)[:, 0]


@np.errstate(all="ignore")
def draws_of_y(
    likelihood: ObservationModel, outputs: Array, rng: np.random.Generator | None
) -> Array:
    """Return one y for each draw of the outputs (n, outputs, draws), as an array (n, draws).

    Without `rng`, the result is the expected value of y at each draw.
    """
    if rng is not None:
        return like(likelihood.draw(np.asarray(to_host(outputs), dtype=np.float64), rng), outputs)
    first = outputs[:, 0, :]
    return namespace(first).exp(first) if likelihood.traits.link == "log" else first


class _LogNormal(ObservationModel):
    """The noiseless model y = exp(f), which gives the distribution of E[y | f] under a log link."""

    @property
    def traits(self) -> Traits:
        return Traits("log-normal", "log", support="positive")

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        return np.exp(outputs[:, 0, :])

    def noise_std(self, *moments: Array) -> Array:
        return namespace(moments[0]).zeros_like(moments[0])

    def cdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        mass = sf.normal_cdf((xp.log(xp.maximum(y, 0.0)) - center) / sd)
        return xp.where(sd > 0, mass, xp.astype(y >= xp.exp(center), y.dtype))

    def logpdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        density = -(((xp.log(y) - center) / sd) ** 2 + math.log(2 * math.pi)) / 2 - xp.log(sd * y)
        density = xp.where((sd > 0) & (y > 0), density, -math.inf)
        return xp.where((sd == 0) & (y == xp.exp(center)), math.inf, density)

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        center, sd = moments
        return namespace(sd).exp(center + sd * like(sf.normal_ppf(levels), sd))


class CompoundDistribution(NumericalDistribution):
    """The distribution of y under a likelihood whose outputs are Gaussian."""

    def __init__(
        self, likelihood: ObservationModel, mean: Array, variance: Array, dtype: str
    ) -> None:
        self._likelihood = likelihood
        self._dtype = dtype
        self._n_outputs = mean.shape[1]
        self._mean = mean_of_y(likelihood, mean, variance)
        self._moments = likelihood.output_moments(mean, variance)
        self._lowest = 0.0 if likelihood.traits.link == "log" else -math.inf
        self._unit = int(likelihood.traits.support == "counts")
        self._has_crps = likelihood.has_crps
        self._n_knots = likelihood.n_crps_knots

    def __repr__(self) -> str:
        return f"RegressionDistribution({self._likelihood.traits.name}, {len(self)} rows)"

    def _epistemic_std(self) -> Array:
        """Return the standard deviation of E[y | f] in float64, of shape (n,)."""
        xp, (center, sd, *_) = namespace(self._mean), self._moments
        if self._likelihood.traits.link == "log":
            sd = xp.exp(center + sd**2 + 0.5 * xp.log(-xp.expm1(-(sd**2))))
        return sd[:, 0]

    @on_own_device
    @np.errstate(all="ignore")
    def epistemic_std(self) -> Array:
        return self._result(self._epistemic_std())

    @on_own_device
    @np.errstate(all="ignore")
    def std(self) -> Array:
        noise = self._likelihood.noise_std(*self._moments)[:, 0]
        return self._result(namespace(noise).hypot(self._epistemic_std(), noise))

    def _take(self, rows: Array) -> list[Array]:
        """Return the moments of the outputs at these row indices."""
        return [namespace(rows).take(moment, rows, axis=0) for moment in self._moments]

    def _cdf_at(self, y: Array, rows: Array) -> Array:
        xp = namespace(y)
        mass = self._likelihood.cdf(xp.where(xp.isinf(y), 1.0, y)[:, None], *self._take(rows))
        return xp.where(xp.isinf(y), xp.astype(y > 0, y.dtype), mass[:, 0])

    def _rough_quantiles(self, levels: Array, rows: Array) -> Array:
        return self._likelihood.rough_quantiles(levels, *self._take(rows))[..., None]

    @on_own_device
    @np.errstate(all="ignore")
    def logpdf(self, y: Any) -> Array:
        def logpdf(y: Array, rows: Array) -> Array:
            xp = namespace(y)
            column = xp.where(xp.isinf(y), 1.0, y)[:, None]
            density = self._likelihood.logpdf(column, *self._take(rows))[:, 0]
            return xp.where(xp.isinf(y), -math.inf, density)

        return self._result(self._by_blocks(logpdf, self._values(y), self._rows()))

    @on_own_device
    @np.errstate(all="ignore")
    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        rng = generator(random_state)
        likelihood = self._likelihood
        z = rng.standard_normal((len(self), self._n_outputs, checks.count("n_samples", n_samples)))
        outputs = likelihood.draw_outputs(z, *map(to_host, self._moments))
        return self._result(like(likelihood.draw(outputs, rng), self._mean))
