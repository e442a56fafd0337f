"""The mixture of Gaussians that `BLRMixtureOptimizer.minimize` and `approximate` return."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.quadrature import normal_points
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.families.mixture import Categorical, GaussianMixture, Gaussians

__all__ = ["Mixture"]

_N_REJECTIONS, _N_CANDIDATES = 50, 10
_N_BOX_POINTS = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Mixture:
    """K Gaussians in d dimensions, cut off at the bounds if there are any. Its arrays are NumPy's.

    Attributes
    ----------
    weights : array of shape (K,)
        Each component's share of the mass within the bounds.
    means : array of shape (K, d)
    covariances : array of shape (K, d, d)
        Of the Gaussians before they are cut off. A variable that its bounds fix has no variance.
    elbo : float
        An estimate of ``E[log_density] + entropy``, which is the log of the density's integral
        minus KL(mixture, density). For `minimize`, `log_density` is ``-fun / temperature``.
    temperature : float
    nfev : int
        The points at which the function was evaluated.
    converged : bool
        Whether the rule settled. If not, the components may be Laplace's approximations.
    """

    weights: Array
    means: Array
    elbo: float
    temperature: float
    nfev: int
    converged: bool
    _roots: Array = field(kw_only=True)  # (K, free, free)
    _lower: Array = field(kw_only=True)
    _upper: Array = field(kw_only=True)

    def __repr__(self) -> str:
        count, size = self.means.shape
        return f"Mixture(n_components={count}, n_dimensions={size}, elbo={self.elbo:.6g})"

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached, whose classes may move."""
        return {part.name: getattr(self, part.name) for part in fields(self)}

    @property
    def _free(self) -> Array:
        return np.flatnonzero(self._lower < self._upper)

    @cached_property
    def covariances(self) -> Array:
        count, size = self.means.shape
        covariances = np.zeros((count, size, size))
        covariances[:, self._free[:, None], self._free] = self._roots @ self._roots.mT
        return covariances

    @cached_property
    def _uncut(self) -> GaussianMixture:
        """Its weights are scaled so that the mass within the bounds is 1."""
        free = self._free
        components = Gaussians(self.means[:, free], self._roots)
        inside = mass_within(components, self._lower[free], self._upper[free])
        return GaussianMixture(
            components, Categorical(np.log(self.weights + 1e-300) - np.log(inside))
        )

    def logpdf(self, x: ArrayLike) -> Array:
        """The log density at points of shape ``(..., d)``. In one dimension, also at ``(n,)``."""
        points, size = np.asarray(to_host(x), dtype=np.float64), self.means.shape[1]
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
            values[inside] = self._uncut.log_density(flat[inside][:, self._free])[0]
        return values.reshape(points.shape[:-1])[()]

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Draws of shape ``(n_samples, d)``."""
        if isinstance(n_samples, bool) or not isinstance(n_samples, Integral) or n_samples < 1:
            raise ValueError(f"n_samples must be a positive integer; got {n_samples!r}.")
        rng, free = generator(random_state), self._free
        chosen = rng.choice(len(self.weights), size=n_samples, p=self.weights)
        samples = self.means[chosen]
        for index in np.unique(chosen):
            rows = np.flatnonzero(chosen == index)
            samples[rows[:, None], free] = self._sample_component(index, rows.size, rng)
        return samples

    def _sample_component(self, index: int, count: int, rng: np.random.Generator) -> Array:
        mean, root = self.means[index, self._free], self._roots[index]
        lower, upper = self._lower[self._free], self._upper[self._free]
        samples, pending = np.empty((count, mean.size)), np.arange(count)
        for _ in range(_N_REJECTIONS):
            samples[pending] = mean + rng.standard_normal((pending.size, mean.size)) @ root.T
            pending = pending[
                np.any((samples[pending] < lower) | (samples[pending] > upper), axis=1)
            ]
            if not pending.size:
                return samples
        # In a corner of many bounds nearly all draws miss, so weighted ones are resampled.
        z = rng.standard_normal((_N_CANDIDATES * pending.size + _N_BOX_POINTS, mean.size))
        points, masses = points_within(mean, root, lower, upper, z)
        samples[pending] = rng.choice(points, pending.size, p=masses / masses.sum())
        return samples


def points_within(
    mean: Array, root: Array, lower: Array, upper: Array, z: Array
) -> tuple[Array, Array]:
    """Standard normal points `z`, mapped into the box by conditioning axis after axis (Genz, 1992).

    The second result weighs them to the Gaussian within the box. Its mean is the box's probability.
    """
    root = np.linalg.qr(root.T).R.T
    root = root * np.sign(np.diag(root))
    uniform, z, mass = ndtr(z), np.zeros_like(z), np.ones(len(z))
    for axis, row in enumerate(root):
        center = mean[axis] + z @ row
        below, above = (ndtr((edge[axis] - center) / row[axis]) for edge in (lower, upper))
        mass *= above - below
        z[:, axis] = np.clip(ndtri(below + uniform[:, axis] * (above - below)), -9, 9)
    return np.clip(mean + z @ root.T, lower, upper), np.maximum(mass, 1e-300)


def mass_within(components: Gaussians, lower: Array, upper: Array) -> Array:
    """Each Gaussian's probability of the box."""
    means, stds = components.means, components.stds
    cut = (means - lower < 7 * stds) | (upper - means < 7 * stds)
    masses = np.ones(len(means))
    for index in np.flatnonzero(cut.any(axis=1)):
        axes = np.flatnonzero(cut[index])
        z = normal_points(axes.size, _N_BOX_POINTS, cover_tails=False)[0]
        mean, root = means[index, axes], components.roots[index, axes]
        masses[index] = points_within(mean, root, lower[axes], upper[axes], z)[1].mean()
    return masses
