"""Integrate over several hyperparameters with a fixed site, by importance sampling.

The points are Sobol's, drawn from the product of each coordinate's profile. Their coordinates are
those of `fixed_site`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.stats import qmc

from sklearn_blr.backend import Array, as_float, read_back, to_host
from sklearn_blr.backend.linalg import cholesky, invert_upper, vecdot
from sklearn_blr.inference.integration.fixed_site import ROUNDING, FixedSite, Profile, normalized
from sklearn_blr.inference.integration.nodes import Nodes
from sklearn_blr.priors.marginal import Marginal, weighted_quantiles

# The profiles are raised to this power. A power below 1 widens them, to allow for correlations
# between the coordinates.
_PROFILE_POWER = 0.7
_POINTS_PER_SCALE = 256  # They give a scale's 5% point to about a tenth of its sd.
_MAX_POINTS = 1024
_MIN_POINTS = 32
_POINTS_WORK = 1e9  # Each point inverts a matrix. Points x weights^3 is kept below this if it can.
# What users are told of a correlated group depends on several coordinates, so no profile can stand
# in for the points. Their work may then be this many times larger.
_CORRELATED_WORK_RATIO = 8
_ENOUGH_POINTS = 100  # With fewer effective points, a scale's profile stands in for its marginal.
_LEAST_EFFECTIVE = 1 / 16  # The weights are tempered until this share of the points is effective.
# A correlated group's profiles have no closed form. They are interpolated between these steps,
# which are closest near the start. An angle's steps are a third as long.
_PROFILE_STEPS = 0.3 * np.sinh(np.linspace(-4.0, 4.4, 15))


@lru_cache(maxsize=16)
def sobol_points(n_points: int, n_dimensions: int) -> Array:
    """Return fixed points in the unit cube.

    They are scrambled, because the first point would otherwise be a corner, where all scales are
    extreme at once. It could take the whole importance weight.
    """
    return qmc.Sobol(n_dimensions, rng=0).random(n_points)


def _effective_size(weights: Array) -> float:
    return float(1 / np.sum(weights**2))


def _tempered(log_weights: Array) -> Array:
    """Return importance weights, made more equal if a few points would otherwise take them all."""
    while _effective_size(weights := normalized(log_weights)) < _LEAST_EFFECTIVE * weights.size:
        log_weights = np.maximum(log_weights - log_weights.max(), -1e3) * 0.8
    return weights


@dataclass(frozen=True)
class ImportanceSampler:
    """The prior's energy is a sum of quadratics, one for each scale and each correlated pair."""

    site: FixedSite

    @cached_property
    def _pairs(self) -> Array:
        """The two scales of each quadratic, of shape (2, pairs). A scale's own come first."""
        scales = self.site.scales
        mixed = (pair for each in scales.correlated for pair in combinations(each.scales, 2))
        return np.transpose([*((index, index) for index in range(len(scales))), *mixed])

    @cached_property
    def _quadratics(self) -> tuple[Array, Array, Array]:
        """Each quadratic's value at a zero shift, and its gradient and Hessian there."""
        priors = [self.site.whitened_prior(index) for index in range(len(self.site.scales))]
        energies, gradients, hessians = [], [], []
        for first, second in self._pairs.T:
            (left, left_offsets), (right, right_offsets) = priors[first], priors[second]
            share, product = 0.5 if first == second else 1.0, left.T @ right
            energies.append(share * left_offsets @ right_offsets)
            gradients.append(share * (left_offsets @ right + right_offsets @ left))
            hessians.append(share * (product + product.T))
        stack = self.site.device.xp.stack
        return stack(energies), stack(gradients), stack(hessians)

    def _coefficients(self, points: Array) -> Array:
        """Return the factor on each quadratic at each point, of shape (M, pairs) on the device."""
        scales = self.site.scales
        log_factors, shifts = np.hsplit(points, [len(scales)])
        inverses = np.tile(np.eye(len(scales)), (len(points), 1, 1))
        for each, inverse in scales.inverses(scales.angles + shifts):
            inverses[:, each.scales[:, None], each.scales] = inverse
        first, second = self._pairs
        factors = np.exp((log_factors[:, first] + log_factors[:, second]) / 2)
        return self.site.device.move(factors * inverses[:, first, second])

    @cached_property
    def _mode(self) -> Array:
        return np.zeros(len(self.site.scales) + self.site.scales.angles.size)

    @cached_property
    def _correction(self) -> tuple[Array, Array]:
        """The mode's precision and gradient, after the site is removed where it is not convex.

        They would otherwise be the identity and zero. A site with a slope and no curvature has no
        minimum, so the evidence would grow without end as the prior widens.
        """
        xp, (_, gradients, hessians) = self.site.device.xp, self._quadratics
        at_mode = self._coefficients(self._mode[None])[0, :]
        shares, rotation = xp.linalg.eigh(xp.tensordot(at_mode, hessians, axes=1))
        unseen = as_float(shares > 1 - ROUNDING) * (at_mode @ gradients @ rotation)
        return (rotation * xp.maximum(shares, 1.0)) @ rotation.T, rotation @ unseen

    def _posteriors(self, points: Array) -> tuple[Array, Array, Array]:
        """Return the shifts and the covariances at M points, on the device.

        The last result, (2, M) on the host, has the log determinants and the energy's changes.
        """
        xp, (energies, gradients, hessians) = self.site.device.xp, self._quadratics
        rises = self._coefficients(points) - self._coefficients(self._mode[None])
        mode_precision, mode_gradient = self._correction
        factors = cholesky(mode_precision + xp.tensordot(rises, hessians, axes=1))
        roots = invert_upper(factors.mT)
        covariances, gradient = roots @ roots.mT, mode_gradient + rises @ gradients
        shifts = -(covariances @ gradient[..., None])[..., 0]
        log_dets = 2 * xp.sum(xp.log(xp.linalg.diagonal(factors)), axis=1)
        changes = xp.stack([log_dets, rises @ energies + vecdot(gradient, shifts) / 2])
        return shifts, covariances, to_host(changes)

    def _interpolated_profile(self, index: int, center: Array) -> Profile:
        steps = _PROFILE_STEPS / (1 if index < len(self.site.scales) else 3)
        points = center + np.outer(steps, np.arange(center.size) == index)
        changes = CubicSpline(steps, self._posteriors(points)[2], axis=1)
        return self.site.profile_along(index, center, changes, (steps[0], steps[-1]))

    def _profiles(self) -> list[Profile]:
        """Return each coordinate's profile through the point where all are at their medians."""
        site, center = self.site, self._mode
        is_plain = np.append(~site.scales.is_correlated, np.zeros(site.scales.angles.size, bool))
        for _ in range(2):  # The mode can lie far out, as where REML puts an sd at zero.
            shifts, covariances, (_, (change,)) = self._posteriors(center[None])
            profiles = []
            for index, log_factor in enumerate(center):
                if not is_plain[index]:
                    profiles.append(self._interpolated_profile(index, center))
                    continue
                matrix, offsets = (math.exp(log_factor / 2) * p for p in site.whitened_prior(index))
                shares, rotation = site.device.xp.linalg.eigh(
                    matrix @ covariances[0, ...] @ matrix.T
                )
                shares, means = read_back((shares, (offsets + matrix @ shifts[0, :]) @ rotation))
                shares, units = np.clip(shares, 0, 1), site.output_units(index, rotation)
                profiles.append(site.profile(index, center, shares, means, units, change))
            center = np.array(
                [
                    weighted_quantiles(profile.points[:, index], profile.weights, 0.5)
                    for index, profile in enumerate(profiles)
                ]
            )
        return profiles

    def _marginals(self, posterior: Profile, profiles: list[Profile]) -> tuple[Marginal, ...]:
        site, scales, evidence = self.site, self.site.scales, posterior.evidence
        if not scales.correlated and _effective_size(posterior.weights) < _ENOUGH_POINTS:
            return tuple(site.marginal(index, each) for index, each in enumerate(profiles))
        log_factors, shifts = np.hsplit(posterior.points, [len(scales)])
        logs = (np.log(scales.values) + log_factors)[:, None, :] + evidence.log_noises[..., None]
        weights = posterior.weights[:, None] * evidence.noise_weights
        return tuple(scales.marginals(logs, scales.angles + shifts, weights))

    def nodes(self) -> Nodes:
        site, size = self.site, self._mode.size
        work = _POINTS_WORK * (_CORRELATED_WORK_RATIO if site.scales.correlated else 1)
        wanted = min(_POINTS_PER_SCALE * size, _MAX_POINTS, work / site.mode.q.mean.size**3)
        levels = sobol_points(2 ** int(math.log2(max(wanted, _MIN_POINTS))), size)
        profiles = self._profiles()
        # The weights of many scales multiply, so each must stay nearer to 1.
        power = max(_PROFILE_POWER, 1 - 1 / math.sqrt(size))
        points, log_proposal = np.empty(levels.shape), np.zeros(len(levels))
        for index, profile in enumerate(profiles):
            grid, tempered = profile.points[:, index], power * profile.evidence.log_density
            points[:, index] = weighted_quantiles(grid, normalized(tempered), levels[:, index])
            log_proposal += np.interp(points[:, index], grid, tempered)
        shifts, covariances, changes = self._posteriors(points)
        evidence, device = site.evidence(points, *changes), site.device
        posterior = Profile(points, evidence, _tempered(evidence.log_density - log_proposal))
        return site.nodes(
            posterior,
            to_host(shifts),
            to_host(vecdot(site.axes @ covariances, site.axes)),
            lambda shares: to_host(device.xp.tensordot(device.move(shares), covariances, axes=1)),
            self._marginals(posterior, profiles),
        )
