"""Sample the weights and hyperparameters of a small linear model by many short Markov chains.

This is no part of the rule. It corrects a posterior that Gaussians describe badly. The chains
start from the rule's approximation, so they need only a short warm-up, and they are stepped
together as one matrix. A *sweep* makes each of these Metropolis-Hastings moves in turn:

1. Hamiltonian Monte Carlo on the weights, preconditioned to suit the chain's hyperparameters.
2. Each prior scale, given the weights.
3. A prior scale and its weights stretched together. Moves 2 and 3 mix well in opposite cases
   (Yu and Meng, 2011), and this one crosses the long tail that separable classes give.
4. The covariance of correlated slopes given the weights, and its angles together with them.
5. A random walk on the likelihood's hyperparameters, which the weights follow if they are coupled.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from sklearn_blr.backend import Array
from sklearn_blr.families.covariance import DenseMatrix
from sklearn_blr.inference.integration.nodes import partition
from sklearn_blr.inference.integration.scales import Correlated
from sklearn_blr.inference.integration.target import Target
from sklearn_blr.priors.correlations import correlation_roots, hyperprior_loss, log_det_at

N_CHAINS = 256
# The chains keep 8,192 draws. That puts a median within about 0.03 standard deviations.
_KEPT_SWEEPS = 32
_WARM_UP_SWEEPS = 12
_SWEEPS_PER_TUNING = 4  # of the preconditioners and the random walk, during the warm-up
# The chains have converged if no mean differs by more than this many standard deviations between
# the halves of the kept sweeps. That is about five times its Monte Carlo error.
_MAX_DRIFT = 0.25
_MAX_ROUNDS = 4  # of warming up and sampling
_N_PRECONDITIONERS = 6
# Hamiltonian Monte Carlo, in units of the posterior's standard deviations.
_FIRST_STEP = 0.5
# A Gaussian's next draw is independent at a length of pi / 2. A slightly longer path makes
# successive draws negatively correlated, which improves their averages.
_PATH_LENGTH = 1.8
_MAX_LEAPFROG_STEPS = 8
_TARGET_ACCEPTANCE = 0.8
# The sd of the log of a stretch is drawn between these two, so that some suit any posterior.
_LEAST_STRETCH = 0.15
_MOST_STRETCH = 2.0
_STRETCHES_PER_SWEEP = 4  # With more scales, they take turns.
_WALKS_PER_SWEEP = 2
_COVARIANCE_STEPS = 8  # in one sweep. They read no rows, so they are cheap.
_WALK_SCALE = 2.4  # over the root of the dimension (Gelman, Roberts and Gilks, 1996)


class State(NamedTuple):
    """One row for each chain, or for each draw."""

    weights: Array  # (C, d)
    log_scales: Array  # (C, G), of the prior's precisions
    points: Array  # (C, P), as in `Target`
    angles: Array  # (C, Q), of the prior's correlations


class _Preconditioners(NamedTuple):
    """Approximate posterior covariances of the weights, at B typical values of the rest."""

    median_scales: Array  # (G,), which define `_coordinates`
    spreads: Array  # (G + P + Q,), of those coordinates
    centers: Array  # (B, G + P + Q)
    axes: list[Array]  # Each maps rows of whitened coordinates to rows of weights.
    curvatures: Array  # (B, d), the diagonal of the loss's
    precisions: Array  # (B, d), the prior's


def _coordinates(state: State, median_scales: Array) -> Array:
    """Return the hyperparameters in coordinates where all tiny sds lie close together."""
    relative_stds = np.exp((median_scales - state.log_scales) / 2)
    return np.hstack([np.arcsinh(2 * relative_stds), state.points, state.angles])


@dataclass
class _Sampler:
    """The chains' present state, and the tuning of their moves."""

    target: Target
    state: State
    rng: np.random.Generator
    response: Array  # (P, d), by how much the weights move with each point
    step_size: float = _FIRST_STEP
    n_stretches: int = 0
    loss: Array = field(init=False)
    preconditioners: _Preconditioners = field(init=False)
    walk: Array = field(init=False)  # maps rows of standard normals to steps of the points

    def __post_init__(self) -> None:
        self.loss = self.target.loss(self.state.weights, self.state.points)

    def tune(self) -> None:
        """Fit the preconditioners and the random walk to the chains as they are now."""
        state, target = self.state, self.target
        median_scales = np.median(state.log_scales, axis=0)
        coordinates = _coordinates(state, median_scales)
        spreads = coordinates.std(axis=0) + 1e-12
        coordinates /= spreads
        clusters = partition(coordinates, np.full(N_CHAINS, 1 / N_CHAINS), _N_PRECONDITIONERS, 1e-6)
        axes, curvatures, precisions = [], [], []
        for cluster in clusters:
            weights, log_scales, points, angles = (part[cluster] for part in state)
            curvature = target.mean_curvature(weights, points.mean(axis=0))
            values = 1 / np.exp(-log_scales).mean(axis=0)
            prior = target.scales.precision_matrix(values, angles.mean(axis=0))
            covariance = DenseMatrix((curvature + prior)[None]).factorize()
            axes.append(covariance.unwhiten_shifts(np.eye(len(prior))))
            curvatures.append(np.diag(curvature))
            precisions.append(np.diag(prior))
        centers = np.stack([coordinates[cluster].mean(axis=0) for cluster in clusters])
        self.preconditioners = _Preconditioners(
            median_scales, spreads, centers, axes, np.stack(curvatures), np.stack(precisions)
        )
        if n_values := state.points.shape[1]:
            scatter = np.cov(state.points.T) + 1e-12 * np.eye(n_values)
            self.walk = _WALK_SCALE / math.sqrt(n_values) * np.linalg.cholesky(scatter).T

    def _accept(self, proposal: State, loss: Array, other_rise: Array) -> float:
        """Move the chains that pass the test, and return the mean probability of passing.

        `other_rise` is what the test adds to the rise of the rows' `loss`.
        """
        rise = np.fmin(loss - self.loss + other_rise, np.inf)  # NaN becomes infinite.
        accepted = self.rng.exponential(size=N_CHAINS) > rise
        pairs = zip(proposal, self.state, strict=True)
        self.state = State(
            *(old if new is old else np.where(accepted[:, None], new, old) for new, old in pairs)
        )
        self.loss = np.where(accepted, loss, self.loss)
        return float(np.exp(-np.maximum(rise, 0.0)).mean())

    def move_weights(self) -> float:
        """Make one Hamiltonian move, and return its mean acceptance probability.

        The preconditioner depends only on the hyperparameters, which this move leaves alone.
        """
        state, tuned, rng = self.state, self.preconditioners, self.rng
        scales, values = self.target.scales, np.exp(state.log_scales)
        prior = scales.precisions(values)
        for each, inverse in scales.inverses(state.angles):
            prior[:, each.weights] *= np.linalg.diagonal(inverse)[:, None, :]
        coordinates = _coordinates(state, tuned.median_scales) / tuned.spreads
        nearest = np.zeros(N_CHAINS, dtype=int)
        if coordinates.size:
            nearest = cdist(coordinates, tuned.centers).argmin(axis=1)
        # In this order, the chains that share a preconditioner are one slice.
        order = np.argsort(nearest, kind="stable")
        places = np.argsort(order)
        ends = np.bincount(nearest, minlength=len(tuned.axes)).cumsum().tolist()
        members = list(map(slice, [0, *ends], ends))
        # Shorten the steps of weights whose prior is tighter than the preconditioner's.
        curvatures = tuned.curvatures[nearest]
        ratios = np.minimum((curvatures + tuned.precisions[nearest]) / (curvatures + prior), 1.0)
        steps = self.step_size * rng.uniform(0.5, 1.5, (N_CHAINS, 1)) * np.sqrt(ratios)

        def times_axes(rows: Array, *, transposed: bool) -> Array:
            rows, products = rows.take(order, axis=0), np.empty(rows.shape)
            for own, axes in zip(members, tuned.axes, strict=True):
                np.dot(rows[own], axes.T if transposed else axes, out=products[own])
            return products.take(places, axis=0)

        def prior_gradient(weights: Array) -> Array:
            if scales.correlated:
                return scales.gradient(values, state.angles, weights)
            return prior * (weights - scales.mean)

        def kick(weights: Array) -> Array:
            gradient = self.target.gradient(weights, state.points) + prior_gradient(weights)
            return times_axes(steps * gradient, transposed=True)

        def energy(weights: Array, momenta: Array) -> Array:
            potential = np.vecdot(prior_gradient(weights), weights - scales.mean)
            return (potential + np.vecdot(momenta, momenta)) / 2

        # This form of the leapfrog starts and ends with half a drift, which saves a gradient.
        n_steps = min(math.ceil(_PATH_LENGTH / self.step_size), _MAX_LEAPFROG_STEPS)
        first_momenta = momenta = rng.standard_normal(state.weights.shape)
        weights = state.weights + steps / 2 * times_axes(momenta, transposed=False)
        for remaining in reversed(range(n_steps)):
            momenta = momenta - kick(weights)
            drift = steps if remaining else steps / 2
            weights = weights + drift * times_axes(momenta, transposed=False)
        return self._accept(
            state._replace(weights=weights),
            self.target.loss(weights, state.points),
            energy(weights, momenta) - energy(state.weights, first_momenta),
        )

    def move_scales(self) -> None:
        """Propose each scale from the weights' likelihood for it, and test its hyperprior."""
        state, scales = self.state, self.target.scales
        energies = state.weights**2 @ scales.patterns.T / 2
        proposed = self.rng.gamma(scales.counts / 2, size=energies.shape) / energies
        rise = scales.hyperprior.loss(proposed) - scales.hyperprior.loss(np.exp(state.log_scales))
        accepted = (self.rng.exponential(size=rise.shape) > rise) & ~scales.is_correlated
        log_scales = np.where(accepted, np.log(proposed), state.log_scales)
        self.state = state._replace(log_scales=log_scales)

    def stretch(self, index: int | None) -> None:
        """Multiply one scale's sd and its weights by a factor, or with None all of them."""
        state, scales = self.state, self.target.scales
        sizes = np.exp(
            self.rng.uniform(math.log(_LEAST_STRETCH), math.log(_MOST_STRETCH), N_CHAINS)
        )
        logs = (sizes * self.rng.standard_normal(N_CHAINS))[:, None]
        chosen = np.ones(len(scales)) if index is None else np.eye(len(scales))[index]
        is_moved = np.ones_like(scales.fixed) if index is None else scales.patterns[index] > 0
        weights = state.weights * np.exp(logs * is_moved)
        log_scales = state.log_scales - 2 * logs * chosen
        # Under a scale, the Jacobian cancels the change in the prior. For other weights both count.
        n_unscaled = is_moved.sum() - chosen @ scales.counts
        squares = (weights - scales.mean) ** 2 - (state.weights - scales.mean) ** 2
        rise = squares @ scales.fixed / 2 - n_unscaled * logs[:, 0]
        losses = (scales.hyperprior.loss(np.exp(u)) for u in (log_scales, state.log_scales))
        rise += np.subtract(*losses).sum(axis=1)
        proposal = state._replace(weights=weights, log_scales=log_scales)
        self._accept(proposal, self.target.loss(weights, state.points), rise)

    def move_covariance(self, group: Correlated) -> None:
        """Take steps of a random walk on one group's scales and angles, given its weights."""
        state, scales, (n_levels, size) = self.state, self.target.scales, group.weights.shape
        own = state.weights[:, group.weights] * np.sqrt(scales.patterns.sum(axis=0)[group.weights])
        scatter = own.mT @ own

        def loss(point: Array) -> Array:
            logs, angles = np.hsplit(point, [size])
            whitening = np.linalg.inv(correlation_roots(angles)) * np.exp(logs / 2)[:, None, :]
            energy = np.sum(whitening @ scatter * whitening, axis=(1, 2))
            normalizer = n_levels * (log_det_at(angles) - logs.sum(axis=1))
            hyperprior = scales.hyperprior.loss(np.exp(logs)).sum(axis=1) + hyperprior_loss(angles)
            return (energy + normalizer) / 2 + hyperprior

        point = np.hstack([state.log_scales[:, group.scales], state.angles[:, group.angles]])
        value, step = loss(point), _WALK_SCALE / math.sqrt(n_levels * point.shape[1])
        for _ in range(_COVARIANCE_STEPS):
            proposal = point + step * self.rng.standard_normal(point.shape)
            proposed = loss(proposal)
            accepted = self.rng.exponential(size=N_CHAINS) > proposed - value
            point[accepted], value[accepted] = proposal[accepted], proposed[accepted]
        log_scales, angles = state.log_scales.copy(), state.angles.copy()
        log_scales[:, group.scales], angles[:, group.angles] = np.hsplit(point, [size])
        self.state = state._replace(log_scales=log_scales, angles=angles)

    def turn(self, group: Correlated) -> None:
        """Move one group's angles, and its weights so that their whitened values stay."""
        state, scales = self.state, self.target.scales
        old = state.angles[:, group.angles]
        sizes = np.exp(self.rng.uniform(math.log(_LEAST_STRETCH), 0.0, (N_CHAINS, 1)))
        new = old + sizes * self.rng.standard_normal(old.shape)
        roots = np.sqrt(scales.precisions(np.exp(state.log_scales))[:, group.weights])
        mixing = correlation_roots(new) @ np.linalg.inv(correlation_roots(old))
        weights, angles = state.weights.copy(), state.angles.copy()
        weights[:, group.weights] = (roots * weights[:, group.weights]) @ mixing.mT / roots
        angles[:, group.angles] = new
        self._accept(
            state._replace(weights=weights, angles=angles),
            self.target.loss(weights, state.points),
            hyperprior_loss(new) - hyperprior_loss(old),
        )

    def move_points(self) -> None:
        state, target = self.state, self.target
        steps = self.rng.standard_normal(state.points.shape) @ self.walk
        points, weights = state.points + steps, state.weights + steps @ self.response
        rise = target.point_prior_loss(points) - target.point_prior_loss(state.points)
        rise += self._prior_energy(weights) - self._prior_energy(state.weights)
        proposal = state._replace(weights=weights, points=points)
        self._accept(proposal, target.loss(weights, points), rise)

    def _prior_energy(self, weights: Array) -> Array:
        scales, state = self.target.scales, self.state
        gradient = scales.gradient(np.exp(state.log_scales), state.angles, weights)
        return np.vecdot(gradient, weights - scales.mean) / 2

    def sweep(self) -> float:
        """Make every move once, and return the acceptance probability of the weights' move."""
        acceptance = self.move_weights()
        self.move_scales()
        choices: list[int | None] = [*range(len(self.target.scales))]
        if self.target.likelihood.traits.is_for_classes:
            choices.append(None)  # Stretching all weights keeps the boundaries between classes.
        for _ in range(min(len(choices), _STRETCHES_PER_SWEEP)):
            self.stretch(choices[self.n_stretches % len(choices)])
            self.n_stretches += 1
        for group in self.target.scales.correlated:
            self.move_covariance(group)
            self.turn(group)
        for _ in range(min(self.state.points.shape[1], _WALKS_PER_SWEEP)):
            self.move_points()
        return acceptance


def _drift(draws: State) -> float:
    """Return the largest change of a mean between the halves of the draws, in sds."""
    values = np.hstack(draws)
    # Heavy tails would make plain means noisy.
    bounded = np.tanh((values - values.mean(axis=0)) / (2 * values.std(axis=0) + 1e-300))
    first, second = (half.mean(axis=0) for half in np.split(bounded, 2))
    return float(np.max(np.abs(first - second) / (bounded.std(axis=0) + 1e-300)))


def sample(
    target: Target, start: State, response: Array, rng: np.random.Generator
) -> tuple[State, bool]:
    """Run `N_CHAINS` chains from `start`. Return their draws, and whether they converged."""
    sampler = _Sampler(target, start, rng, response)
    for _ in range(_MAX_ROUNDS):
        for count in range(_WARM_UP_SWEEPS):
            if count % _SWEEPS_PER_TUNING == 0:
                sampler.tune()
            sampler.step_size *= math.exp(sampler.sweep() - _TARGET_ACCEPTANCE)
        states = []
        for _ in range(_KEPT_SWEEPS):
            sampler.sweep()
            states.append(sampler.state)
        draws = State(*map(np.concatenate, zip(*states, strict=True)))
        if _drift(draws) <= _MAX_DRIFT:
            return draws, True
    return draws, False
