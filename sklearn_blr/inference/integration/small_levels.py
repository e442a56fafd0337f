"""Correct the posterior of a `Group` whose levels each hold few binary outcomes or small counts.

Such a level's posterior is skewed. A Gaussian understates its evidence, and the errors of many
levels add up: the group's sd comes out too small, and the other weights too small and too certain.

So the levels are integrated out by quadrature, as `levels.py` does at one covariance of the group.
The logs of the group's precisions, and any angle, make a *point*. Its posterior is evaluated along
the principal axes at its mode, and taken to be independent between them. One Gaussian then has the
weights' moments. The prior's other scales keep the posterior that they had.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from numpy.linalg import LinAlgError
from scipy import sparse
from scipy.interpolate import CubicSpline

from sklearn_blr.backend import Array, to_host
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.families.covariance import DenseCovariance, LowRankCovariance
from sklearn_blr.families.covariance.low_rank import LevelCorrelations
from sklearn_blr.families.fitted import LowRankGaussian
from sklearn_blr.inference.integration.importance import sobol_points
from sklearn_blr.inference.integration.levels import NODES_PER_AXIS, Conditional, LevelIntegrals
from sklearn_blr.inference.integration.scales import PriorScales
from sklearn_blr.inference.problem import Problem
from sklearn_blr.priors import correlations
from sklearn_blr.priors.correlations import Correlation, correlation_roots
from sklearn_blr.priors.marginal import weighted_quantiles
from sklearn_blr.priors.terms import RandomEffects
from sklearn_blr.result import Component, FitResult

# A Gaussian's relative error in the group's sd grows with the variance that a level's own rows
# leave in their outputs. Below this variance, in squared widths of the loss, it is under 1%.
_SKEWED_VARIANCE = 0.15
_LEAST_ROWS_PER_WEIGHT = 10  # of the core. With fewer, the core is not Gaussian either.
# The work is counted in evaluations of a row's loss. Its limit is about a minute in all, and falls
# with the square of that variance, as the error does.
_MAX_WORK = 2e7
_PRODUCTS_PER_LOSS = 500  # So many dense multiplications take as long as one evaluation.
_SPARSE_COST = 16  # A sparse multiplication takes as long as so many dense ones.
_FIRST_STD = 0.15  # of each coordinate of the point, for the first differences
_LARGEST_STD = 1.0  # The hyperprior alone gives about that much. It also bounds a step.
_MAX_STEPS = 30
_CENTER_TOLERANCE = 0.7  # in sds. The axes need only start near the mode.
# The points on an axis are this many sds apart, and past the `_BULK` each gap is longer than the
# last. They end where the density has fallen by `_LAST_NATS`.
_SPACING, _BULK, _GROWTH, _LAST_NATS = 1.25, 3.0, 1.3, 6.0
_N_DRAWS = 4096  # of the point. They give its quantiles to 1% of an sd.


class SkewedGroup(NamedTuple):
    """A `Group` whose levels' posteriors a Gaussian describes badly."""

    effects: RandomEffects
    variance: float  # that a level's weights leave in a row's output, in squared widths of the loss

    @classmethod
    def of(cls, result: FitResult, problem: Problem) -> Self | None:
        """Return the model's largest group, if that is one."""
        terms, likelihood, scaling = problem.settings.terms, result.likelihood, result.scaling
        if terms is None or not terms.random_effects:
            return None
        if likelihood.learnt is not None or result.traits.link in ("identity", "margin"):
            return None
        effects = max(terms.random_effects, key=lambda each: each.columns.size)
        columns, rows = effects.columns, scaling.columns
        squares = (rows.variance + rows.mean**2)[columns] / scaling.design.scale[columns] ** 2
        variances = result.mode.q.covariance.diagonal().reshape(-1, scaling.design.width)
        variance = float(np.sum(squares * variances.mean(axis=0)[columns])) / likelihood.width**2
        is_learnt = np.all(terms.index[columns] >= 0)
        return cls(effects, variance) if is_learnt and variance > _SKEWED_VARIANCE else None

    def suits_quadrature(self, problem: Problem) -> bool:
        """Return whether quadrature can correct it, in a time that the error justifies."""
        (n_levels, size), n_rows = self.effects.columns.shape, problem.rows.n_rows
        n_core = problem.prior.width - n_levels * size
        is_tall = 0 < _LEAST_ROWS_PER_WEIGHT * n_core <= n_rows
        if not (is_tall and size in NODES_PER_AXIS and problem.likelihood.n_outputs == 1):
            return False
        products = n_core * (_SPARSE_COST * n_rows + n_core * n_levels)
        work = NODES_PER_AXIS[size] ** size * size**2 * (n_rows + products / _PRODUCTS_PER_LOSS)
        return work <= _MAX_WORK * min(self.variance, 1.0) ** 2


class _Axis(NamedTuple):
    """Points along one principal axis, in order."""

    direction: Array  # one sd long
    distances: Array
    losses: Array
    means: Array  # (points, d), of the weights

    def quantiles(self, levels: Array) -> Array:
        fine = np.linspace(self.distances[0], self.distances[-1], 1000)
        losses = CubicSpline(self.distances, self.losses)(fine)
        return weighted_quantiles(fine, np.exp(losses.min() - losses), levels)

    def root(self) -> Array:
        """Return a root (d, points) of the covariance of the `means`."""
        shares = np.exp(self.losses.min() - self.losses) * np.gradient(self.distances)
        shares /= shares.sum()
        return (self.means - shares @ self.means).T * np.sqrt(shares)


@dataclass
class _Group:
    """The posterior of one group's point. Each evaluation starts from the nearest earlier one."""

    effects: RandomEffects
    problem: Problem
    scales: PriorScales
    start: Component
    known: list[tuple[Array, Array, Array]] = field(default_factory=list)  # point, core and modes

    @classmethod
    def of(cls, effects: RandomEffects, problem: Problem, rough: FitResult) -> Self:
        """Take the `rough` result's mode, under the mean of its components' prior variances."""
        precisions = np.stack([each.prior.precisions for each in rough.components])
        with np.errstate(divide="ignore"):  # A flat prior stays flat.
            start = rough.mode.varied(rough.mode.q, 1 / (rough.weights @ (1 / precisions)))
        scales = PriorScales.of(rough.with_only(start), problem.settings)
        return cls(effects, problem, scales, start)

    @cached_property
    def own_scales(self) -> Array:
        return self.scales.patterns[:, self.effects.columns[0]].argmax(axis=0)

    @cached_property
    def own_angles(self) -> slice:
        own = (each.angles for each in self.scales.correlated if each.effects is self.effects)
        return next(own, slice(0))

    @cached_property
    def units(self) -> Array:
        """The prior sds (levels, k) of the levels' weights, if their scales are 1."""
        return self.scales.patterns.sum(axis=0)[self.effects.columns] ** -0.5

    @cached_property
    def core(self) -> Array:
        return np.setdiff1d(np.arange(self.problem.prior.width), self.effects.columns)

    @cached_property
    def offsets(self) -> Array:
        """The value of each level's centred column in the rows that lack the level."""
        design = self.problem.scaling.design
        return -(design.center / design.scale)[self.effects.columns]

    @cached_property
    def integrals(self) -> LevelIntegrals:
        """The rows, with uncentred levels. The intercept that goes with those is in the core."""
        problem, columns, core = self.problem, self.effects.columns, self.core
        batch, design = (
            problem.rows_in_memory.mapped(to_host).batch(slice(None)),
            problem.scaling.design,
        )
        kept = np.flatnonzero(batch.weight > 0)
        X, features = sparse.csr_array(batch.X)[kept], core[: core.size - design.intercept]
        others = (X[:, features].toarray() - design.center[features]) / design.scale[features]
        values = [
            X[:, own] @ (self.units[:, a] / design.scale[own]) for a, own in enumerate(columns.T)
        ]
        precisions = self.start.prior.precisions
        root = correlations.precision_root(self.start.prior.correlations, precisions).tocsr()[
            :, core
        ]
        return LevelIntegrals(
            np.hstack([others, np.ones((kept.size, int(design.intercept)))]),
            (X[:, columns[:, 0]] @ np.arange(len(columns))).astype(np.intp),
            np.column_stack(values),
            len(columns),
            batch.y[kept],
            batch.weight[kept] / problem.temperature,
            0.0 if batch.offset is None else batch.offset[kept],
            self.start.likelihood,
            np.broadcast_to(self.scales.mean, precisions.shape)[core],
            (root.T @ root).toarray(),
        )

    @property
    def first_point(self) -> Array:
        logs = np.log(self.scales.values[self.own_scales])
        return np.append(logs, self.scales.angles[self.own_angles])

    def roots(self, points: Array) -> Array:
        """Return the roots (..., k, k) of the group's covariance, in its `units`."""
        logs, angles = np.split(points, [self.own_scales.size], axis=-1)
        correlation = correlation_roots(angles) if angles.size else np.eye(logs.shape[-1])
        return np.exp(-logs / 2)[..., None] * correlation

    def at(self, point: Array) -> Conditional:
        """Return the weights' posterior at a point. Its `loss` includes the hyperprior's."""
        guess = self.start.q.mean[self.core], np.zeros(self.units.shape)
        if self.known:
            guess = min(self.known, key=lambda each: np.linalg.norm(each[0] - point))[1:]
        found = self.integrals.given(self.roots(point), *guess)
        self.known.append((point, found.core, found.modes))
        logs, angles = np.split(point, [self.own_scales.size])
        hyperprior = self.scales.hyperprior.loss(np.exp(logs)).sum()
        return found._replace(loss=found.loss + hyperprior + correlations.hyperprior_loss(angles))

    def joined(self, core: Array, levels: Array) -> Array:
        """Return columns (d, m) of all weights, from the `core`'s (p, m) and (levels, k, m)."""
        weights = np.empty((self.problem.prior.width, core.shape[1]))
        weights[self.core], weights[self.effects.columns] = core, self.units[..., None] * levels
        if self.problem.scaling.intercept:
            weights[-1] -= np.tensordot(self.offsets, weights[self.effects.columns])
        return weights

    def mean_of(self, found: Conditional) -> Array:
        return self.joined(found.core[:, None], found.means[..., None])[:, 0]


def _center(group: _Group) -> tuple[Array, Array]:
    """Return about the most probable point, and its principal axes as rows, by Newton's method."""
    point = group.first_point
    axes = _FIRST_STD * np.eye(point.size)
    for _ in range(_MAX_STEPS):
        middle = group.at(point).loss
        above, below = (np.array([group.at(point + s * a).loss for a in axes]) for s in (1, -1))
        curvature = np.diag(above + below - 2 * middle)
        for a, b in combinations(range(point.size), 2):
            both = group.at(point + axes[a] + axes[b]).loss
            curvature[a, b] = curvature[b, a] = both - above[a] - above[b] + middle
        inverse = np.linalg.inv(axes)
        values, vectors = np.linalg.eigh(inverse @ curvature @ inverse.T)
        axes = (vectors / np.sqrt(np.maximum(values, _LARGEST_STD**-2))).T
        whitened = axes @ inverse @ (above - below) / 2
        step = -whitened @ axes
        point = point + step / max(np.abs(step).max() / _LARGEST_STD, 1.0)
        if np.linalg.norm(whitened) < _CENTER_TOLERANCE:
            return point, axes
    raise InvalidCandidate("The most probable covariance of the group was not found.")


def _axis(group: _Group, center: Array, direction: Array) -> _Axis:
    def evaluated(distance: float) -> tuple[float, float, Array]:
        found = group.at(center + distance * direction)
        return distance, found.loss, group.mean_of(found)

    def outwards(gap: float) -> Iterator[tuple[float, float, Array]]:
        last = middle
        for _ in range(_MAX_STEPS):
            try:
                yield (last := evaluated(last[0] + gap))
            except (InvalidCandidate, LinAlgError):  # The nodes are too few for so large an sd.
                if last[1] > middle[1] + _LAST_NATS / 2:
                    return
                raise
            if last[1] > middle[1] + _LAST_NATS:
                return
            gap *= _GROWTH if abs(last[0]) > _BULK else 1.0

    middle = evaluated(0.0)
    points = [*reversed(list(outwards(-_SPACING))), middle, *outwards(_SPACING)]
    return _Axis(direction, *map(np.array, zip(*points, strict=True)))


def _covariance(group: _Group, found: Conditional, axes: list[_Axis]) -> LowRankCovariance:
    """Return the covariance at one point, plus that of the mean along the `axes`."""
    columns, scaling = group.effects.columns, group.problem.scaling
    root = group.joined(found.core_root, found.slopes @ found.core_root)
    root = np.hstack([root, *(axis.root() for axis in axes)])
    own = np.sqrt(np.linalg.diagonal(found.covariances))
    stds, left, dual = np.zeros((3, 1, len(root)))
    stds[0, columns], left[0, -1], dual[0, columns] = (
        group.units * own,
        scaling.intercept,
        group.offsets,
    )
    covariance = LowRankCovariance(stds, root[None], dual[..., None], left[..., None])
    if columns.shape[1] == 1:
        return covariance
    matrices = found.covariances / (own[:, :, None] * own[:, None, :])
    levels = LevelCorrelations(
        columns, matrices[None], group.offsets, scaling.design.scale[columns]
    )
    return replace(covariance, levels=levels)


def with_integrated_levels(rough: FitResult, problem: Problem, effects: RandomEffects) -> FitResult:
    """Return the `rough` result with the corrected posterior, or raise `InvalidCandidate`."""
    group = _Group.of(effects, problem, rough)
    scales, own = group.scales, group.own_scales
    center, directions = _center(group)
    axes = [_axis(group, center, direction) for direction in directions]
    pairs = zip(axes, sobol_points(_N_DRAWS, len(axes)).T, strict=True)
    draws = center + sum(np.outer(axis.quantiles(each), axis.direction) for axis, each in pairs)

    # The Gaussian is taken at the mean covariance, which gives a new level the right variance.
    roots = group.roots(draws)
    mean = np.mean(roots @ roots.mT, axis=0)
    variances, angles = 1 / scales.values, scales.angles.copy()
    variances[own] = np.diagonal(mean)
    if effects.is_correlated:
        matrix = mean / np.sqrt(np.outer(variances[own], variances[own]))
        angles[group.own_angles] = Correlation(effects.columns, matrix).angles
    found = group.at(np.append(-np.log(variances[own]), angles[group.own_angles]))
    covariance = _covariance(group, found, axes)
    q: Gaussian | LowRankGaussian = LowRankGaussian(group.mean_of(found), covariance)
    if isinstance(rough.mode.q, Gaussian):
        dense = covariance.times(np.eye(q.mean.size)[None])
        q = Gaussian(q.mean, DenseCovariance(np.linalg.cholesky(dense)))
    component = scales.component(group.start, q, variances, angles)

    logs, all_angles = (np.tile(v, (_N_DRAWS, 1)) for v in (np.log(scales.values), scales.angles))
    logs[:, own], all_angles[:, group.own_angles] = np.hsplit(draws, [own.size])
    others = {name for index, name in enumerate(scales.names) if index not in own}
    corrected = {
        each.name: each
        for each in scales.marginals(logs[:, None], all_angles, np.ones((_N_DRAWS, 1)))
        if each.name not in others
        and (not each.is_correlation or each.name.startswith(f"{effects.label}: corr("))
    }
    marginals = rough.marginals and tuple(corrected.get(m.name, m) for m in rough.marginals)
    reported = dict(rough.mode.prior.reported) | {
        scales.names[index]: np.asarray(np.exp(log - 2 * scales.log_units[index]))
        for index, log in zip(own, center, strict=False)
    }
    mode = replace(rough.mode, prior=replace(rough.mode.prior, reported=reported))
    if isinstance(q, Gaussian):
        return replace(rough.integrated((component,), np.ones(1), marginals), plug_in=mode)
    # A large model keeps only one Gaussian, from which a later fit continues too.
    mode = replace(mode, q=q, prior=replace(component.prior, reported=reported))
    return replace(rough, components=(mode,), marginals=marginals)
