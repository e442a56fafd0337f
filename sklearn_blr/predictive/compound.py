"""The distribution of y when the outputs that it depends on are Gaussian."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from sklearn_blr.backend import Array, checks, clip, like, namespace, to_host
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.censored import log_interval_mass
from sklearn_blr.likelihoods.links import inverse_link, link_function, linked_mean, linked_std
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
    size: Array | None = None,
) -> RegressionDistribution:
    """Return the distribution of a new y or, if `epistemic`, of E[y | f].

    The outputs f have this `mean` (n, outputs) and `variance`. The variance already includes the
    uncertainty of a learnt noise. `noise_dependent` (n,) is the part of it that is proportional to
    the noise variance, and by default is all of it. `size` (n,) holds any sizes of the rows.
    """
    likelihood = likelihood.uncensored
    if likelihood.traits.conjugate:
        mean, variance = mean[:, 0], variance[:, 0]
        noise = 0.0 if epistemic else likelihood.noise_variance / (1.0 if size is None else size)
        dof = likelihood.noise_dof
        if dof is not None and noise_dependent is not None:
            dof = student_dof(dof, variance + noise, noise_dependent + noise)
        elif dof is not None:
            dof = namespace(mean).full_like(mean, dof)
        return RegressionDistribution(mean, variance, noise, dof, dtype)
    if not epistemic:
        return CompoundDistribution(sized(likelihood, size), mean, variance, dtype)
    likelihood, link = sized(likelihood, size), likelihood.traits.link
    center, sd = likelihood.linked_moments(*likelihood.output_moments(mean, variance))
    if link == "identity":
        return RegressionDistribution(center[:, 0], sd[:, 0] ** 2, 0.0, None, dtype)
    factors = likelihood.mean_factor + namespace(sd).zeros_like(sd)
    return CompoundDistribution(_Noiseless(link, size=factors), center, sd**2, dtype)


def sized(likelihood: ObservationModel, size: Array | None) -> ObservationModel:
    """Return the model of y itself, for new rows with any sizes (n,)."""
    likelihood = likelihood.uncensored
    return likelihood if size is None else replace(likelihood, size=size[:, None])


@np.errstate(over="ignore")
def mean_of_y(likelihood: ObservationModel, mean: Array, variance: Array) -> Array:
    """Return the predictive mean, of shape (n,). The `likelihood` must be `sized`."""
    linked = likelihood.linked_moments(*likelihood.output_moments(mean, variance))
    return (likelihood.mean_factor * linked_mean(likelihood.traits.link, *linked))[:, 0]


@np.errstate(all="ignore")
def draws_of_y(
    likelihood: ObservationModel, outputs: Array, rng: np.random.Generator | None
) -> Array:
    """Return one y for each draw of the outputs (n, outputs, draws), as an array (n, draws).

    Without `rng`, the result is the expected value of y at each draw. The `likelihood` must be
    `sized`.
    """
    if rng is None:
        return likelihood.expected_y(outputs)
    on_host = replace(likelihood, size=to_host(likelihood.size))
    return like(on_host.draw(np.asarray(to_host(outputs), dtype=np.float64), rng), outputs)


@dataclass(frozen=True)
class _Noiseless(ObservationModel):
    """y is the row's size times the inverse `link` of f. That is the distribution of E[y | f]."""

    link: str

    @property
    def traits(self) -> Traits:
        is_log = self.link == "log"
        name, support = ("log-normal", "positive") if is_log else ("logit-normal", "shares")
        return Traits(name, self.link, support=support, normalized=False)

    @property
    def mean_factor(self) -> Array:
        return self.size

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        return self.expected_y(outputs)

    def noise_std(self, *moments: Array) -> Array:
        return namespace(moments[0]).zeros_like(moments[0])

    def _point(self, center: Array) -> Array:
        return self.size * inverse_link(self.link, center)

    def _output_at(self, y: Array) -> Array:
        return link_function(self.link, clip(y / self.size, *self.traits.limits))

    def cdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd) = namespace(y), moments
        mass = sf.normal_cdf((self._output_at(y) - center) / sd)
        return xp.where(sd > 0, mass, xp.astype(y >= self._point(center), y.dtype))

    def logpdf(self, y: Array, *moments: Array) -> Array:
        xp, (center, sd), f = namespace(y), moments, self._output_at(y)
        slope = y if self.link == "log" else y * (1 - y / self.size)
        density = -(((f - center) / sd) ** 2 + math.log(2 * math.pi)) / 2 - xp.log(sd * slope)
        density = xp.where((sd > 0) & xp.isfinite(f), density, -math.inf)
        return xp.where((sd == 0) & (y == self._point(center)), math.inf, density)

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        center, sd = moments
        return self._point(center + sd * like(sf.normal_ppf(levels), sd))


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
        self._lowest, highest = likelihood.traits.limits
        self._highest = highest * likelihood.mean_factor if math.isfinite(highest) else highest
        self._has_extra_zeros = likelihood.traits.has_extra_zeros
        self._unit = int(likelihood.traits.support == "counts")
        self._has_crps = likelihood.has_crps
        self._n_knots = likelihood.n_crps_knots

    def __repr__(self) -> str:
        return f"RegressionDistribution({self._likelihood.traits.name}, {len(self)} rows)"

    def _epistemic_std(self) -> Array:
        """Return the standard deviation of E[y | f] in float64, of shape (n,)."""
        likelihood = self._likelihood
        linked = likelihood.linked_moments(*self._moments)
        return (likelihood.mean_factor * linked_std(likelihood.traits.link, *linked))[:, 0]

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

    def _of_rows(self, rows: Array) -> ObservationModel:
        """Return the likelihood with the sizes of these rows."""
        if isinstance(size := self._likelihood.size, float):
            return self._likelihood
        return replace(self._likelihood, size=namespace(rows).take(size, rows, axis=0))

    def _log_mass(self, low: Array, high: Array, mass: Array) -> Array:
        if not self._likelihood.traits.is_continuous or not isinstance(
            self._likelihood.size, float
        ):
            return super()._log_mass(low, high, mass)
        columns = (each[:, None] for each in (low, high, mass))
        return log_interval_mass(self._likelihood, *columns, *self._moments)[:, 0]

    def _cdf_at(self, y: Array, rows: Array) -> Array:
        xp = namespace(y)
        mass = self._of_rows(rows).cdf(xp.where(xp.isinf(y), 1.0, y)[:, None], *self._take(rows))
        return xp.where(xp.isinf(y), xp.astype(y > 0, y.dtype), mass[:, 0])

    def _rough_quantiles(self, levels: Array, rows: Array) -> Array:
        return self._of_rows(rows).rough_quantiles(levels, *self._take(rows))[..., None]

    def _log_density(self, y: Array) -> Array:
        def logpdf(y: Array, rows: Array) -> Array:
            xp = namespace(y)
            column = xp.where(xp.isinf(y), 1.0, y)[:, None]
            density = self._of_rows(rows).logpdf(column, *self._take(rows))[:, 0]
            return xp.where(xp.isinf(y), -math.inf, density)

        return self._by_blocks(logpdf, y, self._rows())

    @on_own_device
    @np.errstate(all="ignore")
    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        rng = generator(random_state)
        likelihood = self._likelihood
        z = rng.standard_normal((len(self), self._n_outputs, checks.count("n_samples", n_samples)))
        outputs = likelihood.draw_outputs(z, *map(to_host, self._moments))
        on_host = replace(likelihood, size=to_host(likelihood.size))
        return self._result(like(on_host.draw(outputs, rng), self._mean))
