"""Integrate over the prior's scales, and a Gaussian noise, while the data's site stays fixed.

That is exact for a Gaussian likelihood, and nearly so for any other with many rows. It needs only
the mode's q and prior, so it costs no pass over the rows.

Here a scale is measured by its *factor*: its precision divided by the mode's. With a learnt noise,
it is also divided by the noise's precision in the same sense. The weights' mean then depends on the
factors alone, and the noise can be integrated out at each of them.

A scale's *share* in some direction of the weights is the part of the posterior's precision there
that comes from its prior. It is 1 in a direction that the rows do not see.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from sklearn_blr.backend import Array
from sklearn_blr.backend.linalg import invert_upper
from sklearn_blr.inference.integration.nodes import Nodes
from sklearn_blr.inference.integration.scales import PriorScales
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.priors.marginal import Marginal, weighted_quantiles
from sklearn_blr.result import Component

# A coarse grid of log factors first finds where a scale's posterior lies. Below its lower end the
# precision of a direction that the rows do not see would be lost to rounding.
_COARSE_GRID = np.arange(-18.0, 24.5, 0.75)
_ROUNDING = 1e-11  # The rows do not see a direction if their share of its precision is below this.
_DEPTH = 10.0  # nats below the peak, at which the posterior counts as zero
_N_FINE = 96  # nodes of the grid that then covers it
# The grid of the noise's log precision, in standard deviations around its most probable value.
_NOISE_SCORES = np.linspace(-7.0, 5.0, 25)
# Several scales take Sobol points, drawn from the product of their profiles raised to this power.
# A power below 1 widens the profiles, to allow for correlations between the scales.
_PROFILE_POWER = 0.7
_POINTS_PER_SCALE = 256  # They give a scale's 5% point to about a tenth of its sd.
_MAX_POINTS = 1024
_MIN_POINTS = 32
_POINTS_WORK = 1e9  # Each point inverts a matrix. Points x weights^3 is kept below this if it can.
_ENOUGH_POINTS = 100  # With fewer effective points, a scale's profile stands in for its marginal.
_LEAST_EFFECTIVE = 1 / 16  # The weights are tempered until this share of the points is effective.
# A single scale over at least this many weights, none of which has more than this share of its
# precision from the prior, moves no interval. That is known without an eigendecomposition.
_MANY_WEIGHTS = 64
_SLIGHT_SHARE = 0.02


class _Evidence(NamedTuple):
    """At M points: their weights, and the noise's posterior at each, on a grid of B values."""

    log_density: Array  # (M,)
    log_noises: Array  # (M, B), the log of the noise's precision over the mode's
    noise_weights: Array  # (M, B); each row sums to 1


class _Profile(NamedTuple):
    """One scale's posterior on a grid, with the other scales fixed."""

    log_factors: Array  # (M, G)
    evidence: _Evidence
    weights: Array  # (M,); they sum to 1


def _normalized(log_density: Array) -> Array:
    weights = np.exp(log_density - log_density.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@lru_cache(maxsize=16)
def _sobol_points(n_points: int, n_dimensions: int) -> Array:
    """Return fixed points in the unit cube.

    They are scrambled, because the first point would otherwise be a corner, where all scales are
    extreme at once. It could take the whole importance weight.
    """
    return qmc.Sobol(n_dimensions, rng=0).random(n_points)


def _effective_size(weights: Array) -> float:
    return float(1 / np.sum(weights**2))


def _tempered(log_weights: Array) -> Array:
    """Return importance weights, made more equal if a few points would otherwise take them all."""
    while _effective_size(weights := _normalized(log_weights)) < _LEAST_EFFECTIVE * weights.size:
        log_weights = np.maximum(log_weights - log_weights.max(), -1e3) * 0.8
    return weights


@dataclass(frozen=True)
class FixedSite:
    """The posterior as a function of the hyperparameters, given the data's site at the `mode`.

    Its *energy* is minus the log of the likelihood times the prior's kernel, at the weights' mean.
    """

    mode: Component
    scales: PriorScales
    likelihood: ObservationModel  # as it was before the fit, so with the noise's hyperprior
    temperature: float

    @cached_property
    def learns_noise(self) -> bool:
        """Whether a Gaussian noise is integrated here, along with the prior's scales.

        Without any scales the mode's Student-t does that already. A noise that rests at its bound
        is left there.
        """
        noise = self.likelihood.noise
        is_free = noise.is_learnt and self.mode.likelihood.noise.value < 0.99 * noise.high
        return is_free and len(self.scales) > 0

    @cached_property
    def _prior_roots(self) -> Array:
        """The square roots of each scale's prior precisions at the mode, of shape (G, d)."""
        return np.sqrt(self.scales.values[:, None] * self.scales.patterns)

    @cached_property
    def _axes(self) -> Array:
        """The matrix (d, d) that maps whitened coordinates to shifts of the weights."""
        q = self.mode.gaussian
        return q.covariance.unwhiten_shifts(np.eye(q.mean.size)).T

    def _whitened_prior(self, index: int) -> tuple[Array, Array]:
        """Return B and a, such that a scale's prior energy is ``|a + B @ shift|^2 / 2``."""
        roots = self._prior_roots[index]
        own = roots > 0
        return roots[own, None] * self._axes[own], (roots * self.mode.q.mean)[own]

    @cached_property
    def _mode_energy(self) -> float:
        energy = float(np.sum((self._prior_roots * self.mode.q.mean) ** 2)) / 2
        if not self.learns_noise:
            return energy  # Only differences matter then.
        assert self.mode.data_site is not None
        loss = max(self.mode.data_site.loss, 0.0) / self.temperature
        return energy + self.mode.likelihood.noise.value * loss

    def _evidence(self, log_factors: Array, log_dets: Array, energy_changes: Array) -> _Evidence:
        """Return the posterior at `log_factors`, (M, G), given the changes from the mode there."""
        scales, energies = self.scales, self._mode_energy + energy_changes
        log_density = (log_factors @ scales.counts - log_dets) / 2
        if not self.learns_noise:
            hyperprior = scales.hyperprior.loss(scales.values * np.exp(log_factors)).sum(axis=1)
            nothing = np.zeros((len(energies), 1))
            return _Evidence(log_density - energies - hyperprior, nothing, nothing + 1)
        noise, precision = self.likelihood.noise, self.mode.likelihood.noise.value
        hyperprior = self.likelihood.noise_hyperprior
        assert hyperprior is not None
        energies = np.maximum(energies, 1e-12 * self._mode_energy)
        # Each flat weight uses up one row.
        count = noise.count - (scales.patterns.shape[1] - scales.counts.sum())
        spare = max(count, 1.0)
        peaks = (
            np.array([hyperprior.best(each, spare) for each in energies / precision]) / precision
        )
        log_noises = np.log(peaks)[:, None] + _NOISE_SCORES * math.sqrt(2 / spare)
        noises = np.exp(log_noises)
        values = (scales.values * np.exp(log_factors))[:, None, :] * noises[..., None]
        joint = count / 2 * log_noises - energies[:, None] * noises
        joint -= hyperprior.loss(precision * noises) + scales.hyperprior.loss(values).sum(axis=2)
        weights = _normalized(joint)
        log_total = joint.max(axis=1) - np.log(weights.max(axis=1))
        return _Evidence(log_density + log_total, log_noises, weights)

    def _profile(
        self,
        index: int,
        start: Array,
        shares: Array,
        means: Array,
        energy_change: float = 0.0,
        counts: Array | None = None,
    ) -> _Profile:
        """Return the profile of one scale through the log factors `start`.

        The other arguments describe the posterior at `start`, in independent directions: this
        scale's `shares`, and the `means` in units of the prior's sd.
        With `counts`, an entry stands for that many directions, and `means` is their norm.
        """
        squares, counts = means**2, np.ones_like(shares) if counts is None else counts

        def at(steps: Array) -> tuple[Array, _Evidence]:
            log_factors = np.tile(start, (steps.size, 1))
            log_factors[:, index] += steps
            rises = np.expm1(steps)[:, None]
            ratios = 1 + rises * shares
            changes = energy_change + (rises / ratios) @ squares / 2
            return log_factors, self._evidence(log_factors, np.log(ratios) @ counts, changes)

        grid = _COARSE_GRID[start[index] + _COARSE_GRID >= _COARSE_GRID[0]]
        coarse = at(grid)[1].log_density
        # Keep to the range that is connected to the start. Far from it, an inexact fit's errors
        # could make a false peak.
        origin = int(np.argmin(np.abs(grid)))
        valleys = np.cumsum(coarse < coarse[origin] - _DEPTH)
        coarse = np.where(valleys == valleys[origin], coarse, -np.inf)
        coarse[: origin + 1][coarse[: origin + 1] < coarse[origin] - _DEPTH] = -np.inf
        inside = np.flatnonzero(coarse > coarse.max() - _DEPTH)
        low, high = np.take(grid, [inside[0] - 1, inside[-1] + 1], mode="clip")
        log_factors, evidence = at(np.linspace(low, high, _N_FINE))
        return _Profile(log_factors, evidence, _normalized(evidence.log_density))

    def _marginal(self, index: int, points: _Profile) -> Marginal:
        evidence = points.evidence
        logs = points.log_factors[:, [index]] + evidence.log_noises
        logs += math.log(self.scales.values[index])
        return self.scales.marginal(index, logs, points.weights[:, None] * evidence.noise_weights)

    def _noise_marginal(self, points: _Profile) -> tuple[Marginal, ...]:
        if not self.learns_noise:
            return ()
        evidence = points.evidence
        logs = math.log(self.mode.likelihood.reported_values["scale"]) - evidence.log_noises / 2
        weights = points.weights[:, None] * evidence.noise_weights
        return (Marginal.of_points("scale", logs, weights),)

    def _nodes(
        self,
        points: _Profile,
        shifts: Array,
        variances: Array,
        combine: Callable[[Array], Array],
        marginals: tuple[Marginal, ...],
    ) -> Nodes:
        noises, weights = np.exp(points.evidence.log_noises), points.evidence.noise_weights
        precisions, noise_variances = np.vecdot(weights, noises), np.vecdot(weights, 1 / noises)
        values = self.scales.values * np.exp(points.log_factors)
        return Nodes(
            self.mode,
            self.scales,
            points.weights,
            shifts,
            variances,
            combine,
            noise_variances[:, None] / values,
            marginals + self._noise_marginal(points),
            *((precisions, noise_variances) if self.learns_noise else ()),
        )

    def marginals_if_slight(self) -> tuple[Marginal, ...] | None:
        """Return the hyperparameters' posteriors if they plainly move no weight, and else None."""
        if len(self.scales) == 0:
            return ()
        if len(self.scales) > 1 or self.scales.counts[0] < _MANY_WEIGHTS:
            return None
        q, (roots,) = self.mode.gaussian, self._prior_roots
        shares = (roots**2 * q.variance)[roots > 0]
        if shares.max() > _SLIGHT_SHARE:
            return None
        profile = self._profile(0, np.zeros(1), shares, (roots * q.mean)[roots > 0])
        return (self._marginal(0, profile), *self._noise_marginal(profile))

    def own_posterior(
        self, index: int, shares: Array, means: Array, counts: Array
    ) -> tuple[Marginal, float]:
        """Return one scale's posterior with the others fixed, and the mean of its inverse.

        The other arguments are as in `_profile`. The noise must be fixed too.
        """
        start = np.zeros(len(self.scales))
        profile = self._profile(index, start, np.clip(shares, 0, 1), means, counts=counts)
        variance = profile.weights @ np.exp(-profile.log_factors[:, index])
        return self._marginal(index, profile), float(variance / self.scales.values[index])

    def nodes(self) -> Nodes:
        """Return the posterior at the nodes of a quadrature rule over the hyperparameters."""
        return self._grid_nodes() if len(self.scales) == 1 else self._sobol_nodes()

    def _grid_nodes(self) -> Nodes:
        """Return nodes on a grid of one scale. One eigendecomposition serves them all."""
        matrix, offsets = self._whitened_prior(0)
        shares, rotation = np.linalg.eigh(matrix @ matrix.T)
        # Rounding or a negative curvature can lift a share above 1, which no factor could scale.
        directions = rotation.T @ matrix / np.sqrt(np.maximum(shares, 1.0))[:, None]
        is_unseen = shares > 1 - _ROUNDING
        shares = np.where(is_unseen, 1.0, np.maximum(shares, 0.0))
        means = np.where(is_unseen, 0.0, offsets @ rotation)
        profile = self._profile(0, np.zeros(1), shares, means)
        rises = np.expm1(profile.log_factors)
        gains = rises / (1 + rises * shares)  # of Woodbury's identity, in each direction

        def combine(coefficients: Array) -> Array:
            correction = (directions.T * (coefficients @ gains)) @ directions
            return coefficients.sum() * np.eye(len(correction)) - correction

        variances = self.mode.gaussian.variance - gains @ (directions @ self._axes.T) ** 2
        shifts = -(gains * means) @ directions
        return self._nodes(profile, shifts, variances, combine, (self._marginal(0, profile),))

    @cached_property
    def _quadratics(self) -> tuple[Array, Array, Array]:
        """Each scale's prior energy at a zero shift, (G,), and its gradient and Hessian there."""
        priors = [self._whitened_prior(index) for index in range(len(self.scales))]
        return (
            np.array([offsets @ offsets / 2 for _, offsets in priors]),
            np.stack([offsets @ matrix for matrix, offsets in priors]),
            np.stack([matrix.T @ matrix for matrix, _ in priors]),
        )

    @cached_property
    def _correction(self) -> tuple[Array, Array]:
        """The mode's precision and gradient, after the site is removed where it is not convex.

        They would otherwise be the identity and zero. A site with a slope and no curvature has no
        minimum, so the evidence would grow without end as the prior widens.
        """
        _, gradients, hessians = self._quadratics
        shares, rotation = np.linalg.eigh(hessians.sum(axis=0))
        unseen = rotation[:, shares > 1 - _ROUNDING]
        precision = (rotation * np.maximum(shares, 1.0)) @ rotation.T
        return precision, unseen @ (gradients.sum(axis=0) @ unseen)

    def _posteriors(self, log_factors: Array) -> tuple[Array, Array, Array, Array]:
        """Return the shifts, covariances, log determinants and energy changes at M points."""
        energies, gradients, hessians = self._quadratics
        rises = np.expm1(log_factors)
        mode_precision, mode_gradient = self._correction
        factors = np.linalg.cholesky(mode_precision + np.tensordot(rises, hessians, axes=1))
        roots = invert_upper(factors.mT)
        covariances, gradient = roots @ roots.mT, mode_gradient + rises @ gradients
        shifts = -(covariances @ gradient[..., None])[..., 0]
        log_dets = 2 * np.log(np.linalg.diagonal(factors)).sum(axis=1)
        return shifts, covariances, log_dets, rises @ energies + np.vecdot(gradient, shifts) / 2

    def _profiles(self) -> list[_Profile]:
        """Return each scale's profile through the point where all are at their medians."""
        center = np.zeros(len(self.scales))
        for _ in range(2):  # The mode can lie far out, as where REML puts an sd at zero.
            (shift,), (covariance,), _, (change,) = self._posteriors(center[None])
            profiles = []
            for index, log_factor in enumerate(center):
                matrix, offsets = (
                    math.exp(log_factor / 2) * p for p in self._whitened_prior(index)
                )
                shares, rotation = np.linalg.eigh(matrix @ covariance @ matrix.T)
                means = (offsets + matrix @ shift) @ rotation
                profiles.append(self._profile(index, center, np.clip(shares, 0, 1), means, change))
            center = np.array(
                [
                    weighted_quantiles(profile.log_factors[:, index], profile.weights, 0.5)
                    for index, profile in enumerate(profiles)
                ]
            )
        return profiles

    def _sobol_nodes(self) -> Nodes:
        """Return nodes for several scales, by importance sampling with Sobol points."""
        n_scales, n_weights = self.scales.patterns.shape
        wanted = min(_POINTS_PER_SCALE * n_scales, _MAX_POINTS, _POINTS_WORK / n_weights**3)
        levels = _sobol_points(2 ** int(math.log2(max(wanted, _MIN_POINTS))), n_scales)
        profiles = self._profiles()
        # The weights of many scales multiply, so each must stay nearer to 1.
        power = max(_PROFILE_POWER, 1 - 1 / math.sqrt(n_scales))
        log_factors, log_proposal = np.empty(levels.shape), np.zeros(len(levels))
        for index, profile in enumerate(profiles):
            grid, tempered = profile.log_factors[:, index], power * profile.evidence.log_density
            points = weighted_quantiles(grid, _normalized(tempered), levels[:, index])
            log_factors[:, index] = points
            log_proposal += np.interp(points, grid, tempered)
        shifts, covariances, log_dets, changes = self._posteriors(log_factors)
        evidence = self._evidence(log_factors, log_dets, changes)
        points = _Profile(log_factors, evidence, _tempered(evidence.log_density - log_proposal))
        has_enough = _effective_size(points.weights) >= _ENOUGH_POINTS
        marginals = tuple(
            self._marginal(index, points if has_enough else profile)
            for index, profile in enumerate(profiles)
        )
        variances = np.vecdot(self._axes @ covariances, self._axes)
        return self._nodes(
            points, shifts, variances, lambda c: np.tensordot(c, covariances, axes=1), marginals
        )
