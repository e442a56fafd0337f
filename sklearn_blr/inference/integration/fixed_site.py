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
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from sklearn_blr.backend import HOST, Array, Device, read_back, to_host
from sklearn_blr.backend.indexing import take
from sklearn_blr.inference.integration.nodes import Nodes
from sklearn_blr.inference.integration.scales import PriorScales
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.priors.marginal import Marginal
from sklearn_blr.result import Component, FitResult

# A coarse grid of log factors first finds where a scale's posterior lies. Below its lower end the
# precision of a direction that the rows do not see would be lost to rounding.
_COARSE_GRID = np.arange(-18.0, 24.5, 0.75)
ROUNDING = 1e-11  # The rows do not see a direction if their share of its precision is below this.
_DEPTH = 10.0  # nats below the peak, at which the posterior counts as zero
_N_FINE = 96  # nodes of the grid that then covers it
# The grid of the noise's log precision, in standard deviations around its most probable value.
_NOISE_SCORES = np.linspace(-7.0, 5.0, 25)
# A single scale over at least this many weights, none of which has more than this share of its
# precision from the prior, moves no interval. That is known without an eigendecomposition.
_MANY_WEIGHTS = 64
_SLIGHT_SHARE = 0.02
# Through a link, the site understates the loss of weights that are far smaller than the mode's.
# For separable classes it would even let them all vanish. So a scale may remove at most this share
# of its weights' mean, or else move a typical row's logit or log by at most the second number.
_MOST_SHRINKAGE, _MOST_OUTPUT_MOVE = 0.5, 4.0


class Evidence(NamedTuple):
    """At M points: their weights, and the noise's posterior at each, on a grid of B values."""

    log_density: Array  # (M,)
    log_noises: Array  # (M, B), the log of the noise's precision over the mode's
    noise_weights: Array  # (M, B); each row sums to 1


class Profile(NamedTuple):
    """One scale's posterior on a grid, with the other scales fixed."""

    points: Array  # (M, G + Q): the log factors, and then the shifts of the angles
    evidence: Evidence
    weights: Array  # (M,); they sum to 1


def normalized(log_density: Array) -> Array:
    weights = np.exp(log_density - log_density.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _longest_step(shares: Array, variances: Array) -> float:
    """Return how far a scale's log factor may rise before the site stops holding.

    The `variances` are those that each direction's mean gives the outputs, over the rows.
    """
    steps = _COARSE_GRID[_COARSE_GRID >= 0]
    gains = np.expm1(steps)[:, None] * shares
    moves = np.sqrt((gains / (1 + gains)) ** 2 @ variances)
    limit = max(_MOST_SHRINKAGE * math.sqrt(variances.sum()), _MOST_OUTPUT_MOVE)
    return float(np.interp(limit, moves, steps, right=math.inf))


def has_free_noise(mode: Component, likelihood: ObservationModel) -> bool:
    """Return whether the `likelihood` learns a Gaussian noise, and that is not at its bound."""
    noise = likelihood.noise
    return noise.is_learnt and mode.likelihood.noise.value < 0.99 * noise.high


@dataclass(frozen=True)
class FixedSite:
    """The posterior as a function of the hyperparameters, given the data's site at the `mode`.

    Its *energy* is minus the log of the likelihood times the prior's kernel, at the weights' mean.
    """

    mode: Component
    scales: PriorScales
    likelihood: ObservationModel  # as it was before the fit, so with the noise's hyperprior
    temperature: float
    device: Device  # holds the matrices of d x d, and factorises them
    # The variance of each weight's column, if the site holds only near the mode. Otherwise zero.
    column_variances: Array

    @classmethod
    def of(
        cls,
        result: FitResult,
        scales: PriorScales,
        likelihood: ObservationModel,
        device: Device = HOST,
    ) -> Self:
        """Return the site at the `result`'s mode."""
        columns, size = result.scaling.columns, result.mode.q.mean.size
        variances = np.zeros(size)
        # In the row space, the weights do not belong to these columns.
        if result.traits.link != "identity" and size == result.model.n_weights:
            of_features = columns.variance / columns.scale**2
            variances = np.resize(np.pad(of_features, (0, int(result.scaling.intercept))), size)
        return cls(result.mode, scales, likelihood, result.loss_divisor, device, variances)

    @property
    def pins_noise(self) -> bool:
        """Whether the last scale stands for a prior that the user gave.

        That prior does not change with the noise, so its factor is the inverse of the noise's.
        """
        return None in self.scales.names

    @cached_property
    def learns_noise(self) -> bool:
        """Whether a Gaussian noise is integrated here, along with the prior's scales.

        Without any scales the mode's Student-t does that already. A noise that rests at its bound
        is left there.
        """
        return has_free_noise(self.mode, self.likelihood) and len(self.scales) > 0

    @cached_property
    def _prior_roots(self) -> Array:
        """The square roots of each scale's prior precisions at the mode, of shape (G, d)."""
        return np.sqrt(self.scales.values[:, None] * self.scales.patterns)

    @cached_property
    def axes(self) -> Array:
        """The matrix (d, d) that maps whitened coordinates to shifts of the weights."""
        q = self.mode.gaussian
        return self.device.move(q.covariance.unwhiten_shifts(np.eye(q.mean.size)).T)

    def whitened_prior(self, index: int) -> tuple[Array, Array]:
        """Return B and a, such that a scale's prior energy is ``|a + B @ shift|^2 / 2``."""
        roots = self._prior_roots[index]
        own, move = np.flatnonzero(roots > 0), self.device.move
        offsets = roots * (self.mode.q.mean - self.scales.mean)
        return move(roots[own, None]) * take(self.axes, own, axis=0), move(offsets[own])

    @cached_property
    def _mode_energy(self) -> float:
        scales, mean = replace(self.scales, fixed=0 * self.scales.fixed), self.mode.q.mean
        gradient = scales.gradient(scales.values[None], scales.angles[None], mean[None])
        energy = float(gradient[0] @ (mean - scales.mean)) / 2
        if not self.learns_noise:
            return energy  # Only differences matter then.
        assert self.mode.data_site is not None
        loss = max(self.mode.data_site.loss, 0.0) / self.temperature
        return energy + self.mode.likelihood.noise.value * loss

    def evidence(self, points: Array, log_dets: Array, energy_changes: Array) -> Evidence:
        """Return the posterior at `points`, (M, G + Q), given the changes from the mode there."""
        scales, energies = self.scales, self._mode_energy + energy_changes
        log_factors, shifts = np.hsplit(points, [len(scales)])
        log_density = (log_factors @ scales.counts - log_dets) / 2
        if scales.correlated:
            log_density -= scales.angle_loss(scales.angles + shifts)
        if not self.learns_noise:
            hyperprior = scales.hyperprior.loss(scales.values * np.exp(log_factors)).sum(axis=1)
            nothing = np.zeros((len(energies), 1))
            return Evidence(log_density - energies - hyperprior, nothing, nothing + 1)
        noise, precision = self.likelihood.noise, self.mode.likelihood.noise.value
        hyperprior = self.likelihood.noise_hyperprior
        assert hyperprior is not None
        energies = np.maximum(energies, 1e-12 * self._mode_energy)
        # Each flat weight uses up one row.
        count = noise.count - np.count_nonzero(scales.precisions(scales.values) == 0)
        spare = max(count, 1.0)
        peaks = (
            np.array([hyperprior.best(each, spare) for each in energies / precision]) / precision
        )
        log_noises = np.log(peaks)[:, None] + _NOISE_SCORES * math.sqrt(2 / spare)
        log_noises = -log_factors[:, -1:] if self.pins_noise else log_noises
        noises = np.exp(log_noises)
        values = (scales.values * np.exp(log_factors))[:, None, :] * noises[..., None]
        joint = count / 2 * log_noises - energies[:, None] * noises
        joint -= hyperprior.loss(precision * noises) + scales.hyperprior.loss(values).sum(axis=2)
        weights = normalized(joint)
        log_total = joint.max(axis=1) - np.log(weights.max(axis=1))
        return Evidence(log_density + log_total, log_noises, weights)

    def profile(
        self,
        index: int,
        start: Array,
        shares: Array,
        means: Array,
        units: Array,
        energy_change: float = 0.0,
        counts: Array | None = None,
    ) -> Profile:
        """Return the profile of one scale through the log factors `start`.

        The other arguments describe the posterior at `start`, in independent directions: this
        scale's `shares`, the `means` in units of the prior's sd, and the `output_units`.
        With `counts`, an entry stands for that many directions, and `means` is their norm.
        """
        squares, counts = means**2, np.ones_like(shares) if counts is None else counts

        def changes(steps: Array) -> tuple[Array, Array]:
            rises = np.expm1(steps)[:, None]
            ratios = 1 + rises * shares
            return np.log(ratios) @ counts, energy_change + (rises / ratios) @ squares / 2

        variances = units * math.exp(-start[index]) * squares
        return self.profile_along(
            index, start, changes, (-math.inf, _longest_step(shares, variances))
        )

    def output_units(self, index: int, rotation: Array | None = None) -> Array:
        """Return the variance over the rows that a mean of one prior sd gives their outputs.

        There is one for each of a scale's weights, or for each column of a `rotation` of them.
        """
        roots = self._prior_roots[index]
        units = self.column_variances[roots > 0] / roots[roots > 0] ** 2
        return units if rotation is None else to_host(self.device.move(units) @ rotation**2)

    def profile_along(
        self,
        index: int,
        start: Array,
        changes: Callable[[Array], tuple[Array, Array]],
        reach: tuple[float, float],
    ) -> Profile:
        """Return the profile of one coordinate through `start`, for steps within the `reach`.

        A point has the log factors, and then the shifts of the angles. `changes` gives the last two
        arguments of `evidence` at some steps.
        """

        def at(steps: Array) -> tuple[Array, Evidence]:
            points = np.tile(start, (steps.size, 1))
            points[:, index] += steps
            return points, self.evidence(points, *changes(steps))

        grid = _COARSE_GRID[start[index] + _COARSE_GRID >= _COARSE_GRID[0]]
        grid = np.unique(np.clip(grid, *reach))
        coarse = at(grid)[1].log_density
        # Keep to the range that is connected to the start. Far from it, an inexact fit's errors
        # could make a false peak.
        origin = int(np.argmin(np.abs(grid)))
        valleys = np.cumsum(coarse < coarse[origin] - _DEPTH)
        coarse = np.where(valleys == valleys[origin], coarse, -np.inf)
        coarse[: origin + 1][coarse[: origin + 1] < coarse[origin] - _DEPTH] = -np.inf
        inside = np.flatnonzero(coarse > coarse.max() - _DEPTH)
        low, high = np.take(grid, [inside[0] - 1, inside[-1] + 1], mode="clip")
        points, evidence = at(np.linspace(low, high, _N_FINE))
        return Profile(points, evidence, normalized(evidence.log_density))

    def marginal(self, index: int, posterior: Profile) -> Marginal:
        evidence = posterior.evidence
        logs = posterior.points[:, [index]] + evidence.log_noises
        logs += math.log(self.scales.values[index])
        return self.scales.marginal(
            index, logs, posterior.weights[:, None] * evidence.noise_weights
        )

    def _noise_marginal(self, posterior: Profile) -> tuple[Marginal, ...]:
        if not self.learns_noise:
            return ()
        evidence = posterior.evidence
        logs = math.log(self.mode.likelihood.reported_values["scale"]) - evidence.log_noises / 2
        weights = posterior.weights[:, None] * evidence.noise_weights
        return (Marginal.of_points("scale", logs, weights),)

    def nodes(
        self,
        posterior: Profile,
        shifts: Array,
        variances: Array,
        combine: Callable[[Array], Array],
        marginals: tuple[Marginal, ...],
    ) -> Nodes:
        noises, weights = np.exp(posterior.evidence.log_noises), posterior.evidence.noise_weights
        precisions, noise_variances = np.vecdot(weights, noises), np.vecdot(weights, 1 / noises)
        log_factors, angle_shifts = np.hsplit(posterior.points, [len(self.scales)])
        values = self.scales.values * np.exp(log_factors)
        return Nodes(
            self.mode,
            self.scales,
            posterior.weights,
            shifts,
            variances,
            combine,
            noise_variances[:, None] / values,
            self.scales.angles + angle_shifts,
            (*(m for m in marginals if m.name is not None), *self._noise_marginal(posterior)),
            *((precisions, noise_variances) if self.learns_noise else ()),
        )

    def marginals_if_slight(self) -> tuple[Marginal, ...] | None:
        """Return the hyperparameters' posteriors if they plainly move no weight, and else None."""
        if len(self.scales) == 0:
            return ()
        if len(self.scales) > 1 or self.pins_noise or self.scales.counts[0] < _MANY_WEIGHTS:
            return None
        q, (roots,) = self.mode.gaussian, self._prior_roots
        shares = (roots**2 * q.variance)[roots > 0]
        if shares.max() > _SLIGHT_SHARE:
            return None
        means = (roots * q.mean)[roots > 0]
        profile = self.profile(0, np.zeros(1), shares, means, self.output_units(0))
        return (self.marginal(0, profile), *self._noise_marginal(profile))

    def own_posterior(
        self, index: int, shares: Array, means: Array, counts: Array
    ) -> tuple[Marginal, float]:
        """Return one scale's posterior with the others fixed, and the mean of its inverse.

        The other arguments are as in `profile`. The noise must be fixed too.
        """
        start = np.zeros(len(self.scales) + self.scales.angles.size)
        unit = np.median(self.output_units(index))
        profile = self.profile(index, start, np.clip(shares, 0, 1), means, unit, counts=counts)
        variance = profile.weights @ np.exp(-profile.points[:, index])
        return self.marginal(index, profile), float(variance / self.scales.values[index])

    def grid_nodes(self) -> Nodes:
        """Return nodes on a grid of one scale. One eigendecomposition serves them all."""
        (matrix, offsets), xp, move = self.whitened_prior(0), self.device.xp, self.device.move
        shares, rotation = xp.linalg.eigh(matrix @ matrix.T)
        # Rounding or a negative curvature can lift a share above 1, which no factor could scale.
        directions = rotation.T @ matrix / xp.sqrt(xp.maximum(shares, 1.0))[:, None]
        shares, means = read_back((shares, offsets @ rotation))
        is_unseen = shares > 1 - ROUNDING
        shares = np.where(is_unseen, 1.0, np.maximum(shares, 0.0))
        means = np.where(is_unseen, 0.0, means)
        profile = self.profile(0, np.zeros(1), shares, means, self.output_units(0, rotation))
        rises = np.expm1(profile.points)
        gains = rises / (1 + rises * shares)  # of Woodbury's identity, in each direction

        def combine(coefficients: Array) -> Array:
            correction = to_host((directions.T * move(coefficients @ gains)) @ directions)
            return coefficients.sum() * np.eye(len(correction)) - correction

        reductions, shifts = read_back(
            (move(gains) @ (directions @ self.axes.T) ** 2, move(-gains * means) @ directions)
        )
        variances = self.mode.gaussian.variance - reductions
        return self.nodes(profile, shifts, variances, combine, (self.marginal(0, profile),))
