"""The mixture of Gaussians that `BLRMixtureOptimizer.minimize` and `approximate` return."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.families.covariance.batched import N_BOX_POINTS, DenseGaussians
from sklearn_blr.families.mixture import Categorical, GaussianMixture

__all__ = ["Mixture"]

# The number of rounds of rejection sampling, which is exact. They supply 99% of the draws if a
# tenth of a component's mass is within the bounds.
_N_REJECTIONS = 50
# The number of importance samples for each draw that is still missing. More give fewer repeats.
_PROPOSALS_PER_DRAW = 10


@dataclass(frozen=True, eq=False, repr=False)
class Mixture:
    """A mixture of K Gaussians in d dimensions, truncated at the bounds if there are any.

    All of its arrays are NumPy arrays.

    Attributes
    ----------
    weights : array of shape (K,)
        Each component's share of the mass within the bounds.
    means : array of shape (K, d)
        The means of the Gaussians before truncation.
    covariances : array of shape (K, d, d)
        The covariances before truncation. A variable fixed by equal bounds has zero variance.
    elbo : float
        An estimate of ``E[log_density] + entropy``, which is the log of the density's integral
        minus KL(mixture, density). For `minimize`, `log_density` is ``-fun / temperature``.
    temperature : float
        The number by which the function was divided.
    nfev : int
        The number of points at which the function was evaluated.
    converged : bool
        Whether the fit converged. If not, the components may be Laplace approximations.
    """

    weights: Array
    means: Array
    elbo: float
    temperature: float
    nfev: int
    converged: bool
    # Pickles record the names of all fields. `_roots` holds the covariances of the free variables,
    # in a form that only `DenseGaussians` reads.
    _roots: Array = field(kw_only=True)
    _lower: Array = field(kw_only=True)
    _upper: Array = field(kw_only=True)

    def __repr__(self) -> str:
        count, size = self.means.shape
        return f"Mixture(n_components={count}, n_dimensions={size}, elbo={self.elbo:.6g})"

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields alone, so that a pickle names no class of a cached value."""
        return {part.name: getattr(self, part.name) for part in fields(self)}

    @property
    def _free(self) -> Array:
        """The indices of the variables that are not fixed by equal bounds."""
        return np.flatnonzero(self._lower < self._upper)

    @cached_property
    def _components(self) -> DenseGaussians:
        """The Gaussians over the free variables."""
        return DenseGaussians.from_stored(self.means[:, self._free], self._roots)

    @cached_property
    def covariances(self) -> Array:
        count, size = self.means.shape
        covariances = np.zeros((count, size, size))
        covariances[:, self._free[:, None], self._free] = self._components.covariances()
        return covariances

    @cached_property
    def _untruncated(self) -> GaussianMixture:
        """The mixture without truncation, scaled so that its mass within the bounds is 1."""
        free = self._free
        inside = self._components.box_probabilities(self._lower[free], self._upper[free])
        return GaussianMixture(
            self._components, Categorical(np.log(self.weights + 1e-300) - np.log(inside))
        )

    def logpdf(self, x: ArrayLike) -> Array:
        """Return the log density at points of shape ``(..., d)``, or ``(n,)`` if d is 1."""
        points = np.asarray(to_host(x), dtype=np.float64)
        size = self.means.shape[1]
        if size == 1 and (points.ndim < 2 or points.shape[-1] != 1):
            points = points[..., None]
        if points.shape[-1:] != (size,) or np.isnan(points).any():
            raise ValueError(
                f"x must have shape (..., {size}) and hold no NaN; got shape {points.shape}."
            )
        flat = points.reshape(-1, size)
        inside = np.all((flat >= self._lower) & (flat <= self._upper) & np.isfinite(flat), axis=1)
        values = np.where(inside, 0.0, -np.inf)
        if inside.any() and self._free.size:
            values[inside] = self._untruncated.log_density(flat[inside][:, self._free])[0]
        return values.reshape(points.shape[:-1])[()]

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Return random draws from within the bounds, of shape ``(n_samples, d)``."""
        if isinstance(n_samples, bool) or not isinstance(n_samples, Integral) or n_samples < 1:
            raise ValueError(f"n_samples must be a positive integer; got {n_samples!r}.")
        rng = generator(random_state)
        free = self._free
        chosen = rng.choice(len(self.weights), size=n_samples, p=self.weights)
        samples = self.means[chosen]
        for index in np.unique(chosen):
            rows = np.flatnonzero(chosen == index)
            samples[rows[:, None], free] = self._sample_component(index, rows.size, rng)
        return samples

    def _sample_component(self, index: int, count: int, rng: np.random.Generator) -> Array:
        """Return `count` draws of the free variables from one truncated component."""
        component = self._components.select([index])
        lower, upper = self._lower[self._free], self._upper[self._free]
        samples = np.empty((count, lower.size))
        pending = np.arange(count)
        for _ in range(_N_REJECTIONS):
            samples[pending] = component.points(rng.standard_normal((pending.size, lower.size)))[0]
            pending = pending[
                np.any((samples[pending] < lower) | (samples[pending] > upper), axis=1)
            ]
            if not pending.size:
                return samples
        # In a corner of many bounds nearly all draws are rejected. The remaining draws then come
        # from importance resampling.
        z = rng.standard_normal((_PROPOSALS_PER_DRAW * pending.size + N_BOX_POINTS, lower.size))
        points, weights = component.truncated_points(0, lower, upper, z)
        samples[pending] = rng.choice(points, pending.size, p=weights / weights.sum())
        return samples
