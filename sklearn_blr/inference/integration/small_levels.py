"""Correct the posterior of a `Group` whose levels each hold few binary outcomes or small counts.

Such a level's posterior is skewed. A Gaussian understates its evidence, and the errors of many
levels add up: the group's sd comes out too small, and the other weights too small and too certain.

So the levels are integrated out by quadrature, as `levels.py` does at one covariance of the group.
The logs of the group's precisions, and any angles, make the point whose posterior `axes.py` finds.
One Gaussian then has the weights' moments. The prior's other scales keep the posterior they had.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from sklearn_blr.backend import Array, to_host
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import DenseCovariance, LowRankCovariance
from sklearn_blr.families.covariance.low_rank import LevelCorrelations
from sklearn_blr.families.fitted import LowRankGaussian
from sklearn_blr.inference.integration.axes import Axis, find_axes, find_center, weighted_points
from sklearn_blr.inference.integration.levels import NODES_PER_AXIS, Conditional, LevelIntegrals
from sklearn_blr.inference.integration.scales import PriorScales
from sklearn_blr.inference.problem import Problem
from sklearn_blr.priors import correlations
from sklearn_blr.priors.correlations import Correlation, correlation_roots
from sklearn_blr.priors.terms import RandomEffects
from sklearn_blr.result import Component, FitResult

# A Gaussian's relative error in the group's sd grows with the variance that a level's own rows
# leave in their outputs. Below this variance, in squared widths of the loss, it is under 1%.
_SKEWED_VARIANCE = 0.15
_LEAST_ROWS_PER_WEIGHT = 10  # of the core. With fewer, the core is not Gaussian either.
# The work is counted in evaluations of a row's loss. Its limit is about two minutes in all, and
# falls with the square of that variance, as the error does.
_MAX_WORK = 2e7
_PRODUCTS_PER_LOSS = 500  # So many dense multiplications take as long as one evaluation.
_SPARSE_COST = 16  # A sparse multiplication takes as long as so many dense ones.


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


@dataclass
class _Group:
    """The `Hyperposterior` of one group. Each fit starts from the nearest earlier one."""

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
        """Return the weights' posterior at a point."""
        guess = self.start.q.mean[self.core], np.zeros(self.units.shape)
        if self.known:
            guess = min(self.known, key=lambda each: np.linalg.norm(each[0] - point))[1:]
        found = self.integrals.given(self.roots(point), *guess)
        self.known.append((point, found.core, found.modes))
        return found

    def fitted(self, point: Array) -> tuple[float, Array]:
        found = self.at(point)
        mean = self.joined(found.core[:, None], found.means[..., None])[:, 0]
        return found.loss + float(self.prior_loss(point)), mean

    def prior_loss(self, points: Array) -> Array:
        logs, angles = np.split(points, [self.own_scales.size], axis=-1)
        of_scales = self.scales.hyperprior.loss(np.exp(logs)).sum(axis=-1)
        return of_scales + correlations.hyperprior_loss(angles)

    def features(self, points: Array) -> Array:
        """Return the entries of a root of the covariance, after a unit variance is added.

        That stands for the rows' own noise, beside which all tiny covariances look alike.
        """
        roots, size = self.roots(points), self.own_scales.size
        total = np.linalg.cholesky(roots @ roots.mT + np.eye(size))
        return (
            total[:, *np.tril_indices(size)]
            if self.effects.is_correlated
            else np.linalg.diagonal(total)
        )

    def joined(self, core: Array, levels: Array) -> Array:
        """Return columns (d, m) of all weights, from the `core`'s (p, m) and (levels, k, m)."""
        weights = np.empty((self.problem.prior.width, core.shape[1]))
        weights[self.core], weights[self.effects.columns] = core, self.units[..., None] * levels
        if self.problem.scaling.intercept:
            weights[-1] -= np.tensordot(self.offsets, weights[self.effects.columns])
        return weights


def _covariance(group: _Group, found: Conditional, axes: list[Axis]) -> LowRankCovariance:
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
    center, directions = find_center(group, group.first_point)
    axes = find_axes(group, center, directions)
    points, shares, weights = weighted_points(group, center, axes)

    # The weights' covariance is taken at the group's mean one, which is right for a new level.
    roots = group.roots(points)
    mean = np.average(roots @ roots.mT, axis=0, weights=shares)
    variances, angles = 1 / scales.values, scales.angles.copy()
    variances[own] = np.diagonal(mean)
    if effects.is_correlated:
        matrix = mean / np.sqrt(np.outer(variances[own], variances[own]))
        angles[group.own_angles] = Correlation(effects.columns, matrix).angles
    found = group.at(np.append(-np.log(variances[own]), angles[group.own_angles]))
    covariance = _covariance(group, found, axes)
    q: Gaussian | LowRankGaussian = LowRankGaussian(weights, covariance)
    if isinstance(rough.mode.q, Gaussian):
        dense = covariance.times(np.eye(q.mean.size)[None])
        q = Gaussian(q.mean, DenseCovariance(np.linalg.cholesky(dense)))
    component = scales.component(group.start, q, variances, angles)

    logs, all_angles = (
        np.tile(v, (shares.size, 1)) for v in (np.log(scales.values), scales.angles)
    )
    logs[:, own], all_angles[:, group.own_angles] = np.hsplit(points, [own.size])
    others = {name for index, name in enumerate(scales.names) if index not in own}
    corrected = {
        each.name: each
        for each in scales.marginals(logs[:, None], all_angles, shares[:, None])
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
