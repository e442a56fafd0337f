"""What the uncertainty of learnt process noises adds to the variances of the weights.

The weights are estimated at the most likely noises. Their squared error is averaged over the
posterior of each process variance in turn, by the midpoint rule, and the increases are summed.
There are T time steps and d weights, in scaled units.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from sklearn_blr.backend import Array, like, namespace, read_back
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.kalman.coarse import CoarseSeries, can_be_coarse
from sklearn_blr.latent.kalman.noises import NoiseFit, Series, refit_sites
from sklearn_blr.latent.kalman.paths import Observations, Path
from sklearn_blr.latent.kalman.segments import PathMarginals

# A process noise's standard deviation has a half-normal prior, which is about flat where the rows
# say anything. Its mean square is the learnt variance, plus one that adds this much variance to an
# output over the whole series. A random walk that adds 6 has a sample variance of 1, as scaled y
# has. Under a log link a forecast's mean grows with the exponential of the variance, so less is
# used.
_PRIOR_DRIFT, _PRIOR_DRIFT_OF_LOG = 6.0, 1.0
# With this many effective steps, a process noise is known well enough to be taken as given.
_ENOUGH_STEPS = 30.0
# The nodes are at most 1 apart in the log of a standard deviation, and at most this many standard
# errors. The midpoint rule then gives a normal density's variance to about 1%.
_SPACING_IN_ERRORS = 1.5
# The nodes end where the posterior is this many nats below its peak, or after so many on one side.
_NEGLIGIBLE_NATS, _MAX_NODES = 3.0, 16
# The tolerance of a node's sites, in standard deviations. The free energy's error is its square.
_SITE_TOLERANCE = 0.1
# The step of the finite difference in `carried_excess`, as a share of the excess.
_DIFFERENCE_STEP = 1e-3


class Excess(NamedTuple):
    """What a forecast adds to the moments that it has under the learnt noises."""

    covariance: Array  # (d, d), of the weights at the last step
    variances: Array  # (d,), of the process noise


class _Node(NamedTuple):
    """The posterior under other process variances."""

    free_energy: float  # up to a constant
    marginals: PathMarginals
    scale: float = 1.0  # the factor that all variances, including the marginals', still need


class _Errors(NamedTuple):
    """Expected squared errors of the estimated weights, or their increases, on the host."""

    path: Array  # (T, d), of the reported weights
    covariance: Array  # (d, d), at the last step
    variances: Array  # (d,), of the process noise


class _Grid(NamedTuple):
    """The nodes of one process noise, whose standard deviation is ``unit * sinh(position)``.

    So the nodes are evenly spaced near zero, and evenly spaced in the log beyond `unit`.
    """

    weight: int  # its index
    unit: float
    spacing: float
    prior_variance: float

    def variance(self, node: int) -> float:
        return (self.unit * math.sinh((node + 0.5) * self.spacing)) ** 2

    def nearest(self, variance: float) -> int:
        return int(math.asinh(math.sqrt(variance) / self.unit) / self.spacing)

    def log_prior(self, node: int, scale: float) -> float:
        """Return the log prior density of a node's position, if `scale` multiplies its variance."""
        jacobian = math.sqrt(scale) * math.cosh((node + 0.5) * self.spacing)
        return math.log(jacobian) - scale * self.variance(node) / self.prior_variance / 2


@dataclass(frozen=True)
class _Average:
    """Averages the errors of the estimate `center` over process noises."""

    node_at: Callable[[Array], _Node]
    center: PathMarginals
    variances: Array  # the learnt ones
    basis: Array | None  # It maps the weights to the reported ones.

    def increase(self, grids: list[_Grid]) -> _Errors:
        """Return the sum of what each grid's noise adds to the errors."""
        mean = self.center.moments()[0]
        learnt = self._errors(_Node(0.0, self.center), self.variances, mean)
        total = [np.zeros_like(part) for part in learnt]
        for grid in grids:
            log_weights, errors = self._nodes(grid, mean)
            for share, node in zip(softmax(log_weights) if errors else (), errors, strict=True):
                total = [a + share * (b - c) for a, b, c in zip(total, node, learnt, strict=True)]
        return _Errors(*total)

    def _nodes(self, grid: _Grid, mean: Array) -> tuple[list[float], list[_Errors]]:
        """Walk up and then down from the learnt variance, until the posterior is negligible."""
        log_weights, errors = [], []
        first = grid.nearest(self.variances[grid.weight])
        for indices in (range(first, first + _MAX_NODES), range(first)[::-1][:_MAX_NODES]):
            with suppress(InvalidCandidate):  # A variance that overflows has no posterior mass.
                for index in indices:
                    variances = self.variances.copy()
                    variances[grid.weight] = grid.variance(index)
                    node = self.node_at(variances)
                    log_weights.append(grid.log_prior(index, node.scale) - node.free_energy)
                    errors.append(self._errors(node, variances, mean))
                    if log_weights[-1] < max(log_weights) - _NEGLIGIBLE_NATS:
                        break
        return log_weights, errors

    def _errors(self, node: _Node, variances: Array, estimate: Array) -> _Errors:
        mean, covariance = node.marginals.moments()
        shift = mean - estimate
        squares = node.scale * covariance + shift[:, :, None] * shift[:, None, :]
        path, last = read_back((reported_variances(squares, self.basis), squares[-1, ...]))
        return _Errors(path, last.copy(), node.scale * variances)


def reported_variances(covariance: Array, basis: Array | None) -> Array:
    """Return the variances (T, d) of ``basis @ weights``. None stands for the identity."""
    xp = namespace(covariance)
    if basis is None:
        return xp.linalg.diagonal(covariance) * 1.0  # a copy, so that the matrices can be freed
    basis = like(basis, covariance)
    return xp.sum(basis @ covariance * basis, axis=2)


def learnt_excess(
    series: Series, fit: NoiseFit, basis: Array | None
) -> tuple[Array, Excess] | None:
    """Return the increase of the `reported_variances` and that of forecasts, or None if none.

    `fit` has the most likely noises of a `series` that starts at the first row.
    """
    q = fit.evaluation.q
    if not (np.isnan(series.drift.variances).any() and (grids := _grids(series, q))):
        return None
    is_coarse = can_be_coarse(q, [grid.weight for grid in grids])
    parts = []
    if exact := [grid for grid in grids if not is_coarse[grid.weight]]:
        node_at = partial(_exact_node, series, fit)
        parts += [_Average(node_at, q.smoothed.marginals, q.drift.variances, basis).increase(exact)]
    if is_coarse.any():
        coarse = CoarseSeries(q, is_coarse)
        average = _Average(lambda v: _Node(*coarse.at(v)), coarse.center, q.drift.variances, basis)
        increase = average.increase([grid for grid in grids if is_coarse[grid.weight]])
        parts += [increase._replace(path=coarse.at_every_step(increase.path))]
    return _without_decreases(_Errors(*map(sum, zip(*parts, strict=True))))


def carried_excess(excess: Excess, q: Path, basis: Array | None) -> tuple[Array, Excess]:
    """Return what `learnt_excess` does, for a filter's next steps q.

    The filter's error is linear in the true covariances of its start and of the process noise. Its
    gains are optimal, so that error has the same derivative as the smoothed covariance.
    """
    assert q.drift.start is not None
    mean, covariance = q.drift.start
    noise = q.drift.variances + _DIFFERENCE_STEP * excess.variances
    added = q.drift._replace(variances=excess.variances).after(mean, excess.covariance).start
    assert added is not None
    drift = q.drift._replace(
        variances=noise, start=(mean, covariance + _DIFFERENCE_STEP * added[1])
    )
    wider, own = (each.smoothed.marginals.moments()[1] for each in (replace(q, drift=drift), q))
    slope = (wider - own) / _DIFFERENCE_STEP
    path, last = read_back((reported_variances(slope, basis), slope[-1, ...]))
    return _without_decreases(_Errors(path, last, excess.variances))


def _without_decreases(increase: _Errors) -> tuple[Array, Excess]:
    """Keep the positive part. Decreases from several noises could sum to a negative variance."""
    values, vectors = np.linalg.eigh((increase.covariance + increase.covariance.T) / 2)
    covariance = vectors * np.maximum(values, 0) @ vectors.T
    return np.maximum(increase.path, 0), Excess(covariance, np.maximum(increase.variances, 0))


def _has_free_scale(series: Series) -> bool:
    """Return whether all variances of the model can be multiplied by one factor."""
    return series.noise.hyperprior is not None and not np.any(series.drift.variances > 0)


def _n_contrasts(series: Series, q: Path) -> float:
    """Return the number of observed rows, less those that the first weights use up."""
    n_seen = float(namespace(q.X).sum(series.seen))
    return max(n_seen - q.X.shape[1] + q.smoothed.n_unseen, 0.0)


def _grids(series: Series, q: Path) -> list[_Grid]:
    """Return a grid for each learnt process noise that the rows leave uncertain."""
    learnt, n_steps = q.drift.variances, q.X.shape[0]
    sensitivity = np.maximum(read_back(q.variance_sensitivity()), 0)
    steps = sensitivity * learnt
    # A damped weight's effective steps are spread thinly over the series, and tell less about it.
    memory = np.minimum(q.drift.summed_squares(np.ones(learnt.size), n_steps) / n_steps, 1.0)
    steps_known = steps * np.minimum(steps * memory, 1.0)
    if _has_free_scale(series):  # The ratio to the observation noise needs rows for both noises.
        steps_known /= 1 + steps_known / max(_n_contrasts(series, q) - steps.sum(), 1.0)
    drift = _PRIOR_DRIFT_OF_LOG if series.likelihood.traits.link == "log" else _PRIOR_DRIFT
    prior_variances = learnt + drift * q.moderate_variances()
    # The first node is at about half a unit, where the likelihood and the prior start to change.
    units = (sensitivity * np.sqrt(memory) / 4 + 1 / prior_variances) ** -0.5
    spacings = (1 + steps_known / _SPACING_IN_ERRORS**2) ** -0.5
    return [
        _Grid(int(j), units[j], spacings[j], prior_variances[j])
        for j in np.flatnonzero(np.isnan(series.drift.variances) & (steps_known < _ENOUGH_STEPS))
    ]


def _exact_node(series: Series, fit: NoiseFit, variances: Array) -> _Node:
    """Smooth all steps under these process variances.

    More drift leaves less to the observation noise. So if that is learnt, the variances only give
    their ratios to it, and the common factor is set to its best value.
    """
    observations = Observations(series.y, fit.noise * series.seen, fit.likelihood)
    q, _, free_energy, *_ = refit_sites(fit.evaluation.q, variances, observations, _SITE_TOLERANCE)
    if not _has_free_scale(series):
        return _Node(free_energy, q.smoothed.marginals)
    noise = replace(series.noise, count=_n_contrasts(series, q))
    energy = series.energy(q, fit.noise)
    best = noise.best(energy)
    free_energy += noise.loss(best, energy) - fit.noise * energy
    return _Node(free_energy, q.smoothed.marginals, fit.noise / best)
