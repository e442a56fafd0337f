"""A weighted sample of a tall table's rows that has nearly the posterior of them all.

Chains can then correct a tall table too, at the cost of a small one. Few rows shape a skewed
posterior: those near the boundary of separable classes, or the few with a rare event or level. They
have the largest leverages, so rows are drawn in proportion to leverage and these are all kept.

The weights of the other drawn rows are then calibrated by raking (Deville and Sarndal, 1992), so
that the sample has the whole table's gradient. Otherwise its error would move the mean by many sds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize

from sklearn_blr.backend import Array, like, namespace, to_host
from sklearn_blr.backend.linalg import vecdot
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.data.source import add
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.inference.integration.scales import PriorScales
from sklearn_blr.inference.integration.target import Target, concatenated
from sklearn_blr.inference.problem import Problem
from sklearn_blr.likelihoods.learning import DIFFERENCE
from sklearn_blr.result import Component

_UNIFORM_SHARE = 0.2  # of the sample is drawn evenly, which bounds every row's weight.
# The logs of the factors on the rows' scores that are tried. A factor must rise far, to reach
# beyond the few rows of separable classes that have nearly all the leverage.
_LOG_FACTORS = 0.25 * np.expm1(np.linspace(0.0, 5.5, 32))
# Its multiples, modulo 1, are evenly spread. They stand in for random numbers.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# This penalty on raking's multipliers bounds them where no row has a gradient.
_RIDGE = 1e-5
_MOST_LOG_TILT = 100.0  # It keeps a trial step finite. No such step is accepted.
_MAX_STEPS = 30  # of raking. If a solution exists, about five find it.
_MOST_MEAN_ERROR = 0.03  # in sds, that raking may leave in any direction


def _scored(problem: Problem, mode: Component) -> tuple[tuple[Array, ...], Source]:
    """Make one pass, and cache each row's score followed by its `slopes`.

    Also return the sum of the scores, and the loss's gradients in the weights and in the values.
    """
    likelihood, q, device = mode.likelihood, mode.gaussian, problem.rows.device
    design, n_outputs = problem.scaling.design.to(device), likelihood.n_outputs
    forms = q.covariance.row_forms(n_outputs, device)
    weights = device.move(q.mean.reshape(n_outputs, -1))
    point = likelihood.learnt.point if likelihood.learnt else np.zeros(0)
    neighbours = [
        (likelihood.moved_to(point + step), likelihood.moved_to(point - step))
        for step in DIFFERENCE * np.eye(point.size)
    ]

    def block(batch: Batch) -> tuple[tuple[Array, ...], Array]:
        xp = namespace(weights)
        moments = (
            batch.shifted(design.outputs(batch.X, weights)),
            forms.variance(design.rows(batch.X)),
        )
        terms = likelihood.expected_terms(batch.y, *moments)
        curvature, variance = (
            xp.linalg.diagonal(each) if likelihood.is_joint else each
            for each in (terms.curvature, moments[1])
        )
        scores = batch.weight * vecdot(xp.abs(curvature) + terms.gradient**2, variance)
        columns = [scores[:, None], terms.gradient]
        for pair in neighbours:
            above, below = (each.expected_terms(batch.y, *moments).loss for each in pair)
            columns.append((above - below)[:, None] / (2 * DIFFERENCE))
        cache = xp.concat(columns, axis=1)
        gradient = design.gradient(batch.X, batch.weight[:, None] * terms.gradient)
        return (xp.sum(scores), gradient, batch.weight @ cache[:, 1 + n_outputs :]), cache

    hint = BlockHint(8 * forms.values_per_row, forms.min_rows(design.width))
    return problem.rows.reduce_and_cache(block, add, hint)


def _chance_rule(cache: Source, total_score: float, size: int) -> Callable[[Array], Array]:
    """Return the function from the rows' scores to their chances, which sum to about `size`."""
    floor, least_factor = _UNIFORM_SHARE * size / cache.n_rows, size / 2 / max(total_score, 1e-100)

    def chances(scores: Array, factors: Array) -> Array:
        return namespace(scores).minimum(floor + least_factor * factors * scores, 1.0)

    def block(batch: Batch) -> tuple[Array]:
        by_factor = chances(batch.X[:, :1], like(np.exp(_LOG_FACTORS), batch.X))
        return (namespace(batch.X).sum(by_factor, axis=0),)

    (sizes,) = cache.sum(block, BlockHint(16 * _LOG_FACTORS.size))
    factor = math.exp(np.interp(size, sizes, _LOG_FACTORS))
    return lambda scores: chances(scores, factor)


def _drawn(
    problem: Problem,
    mode: Component,
    scales: PriorScales,
    cache: Source,
    rule: Callable[..., Array],
) -> tuple[Target, Array, Array]:
    """Draw the rows in one pass, and return the first three fields of a `LeverageSample`."""
    design, n_outputs = problem.scaling.design, mode.likelihood.n_outputs

    def block(batch: Batch) -> tuple[Array, ...]:
        assert batch.cache is not None
        cached = to_host(batch.cache)
        chances, positions = rule(cached[:, 0]), (batch.rows.start or 0) + np.arange(len(cached))
        (chosen,) = np.nonzero(
            positions * _GOLDEN_RATIO % 1 < chances * (to_host(batch.weight) > 0)
        )
        return (
            *Target.columns(batch, chosen, design, n_outputs),
            chances[chosen],
            cached[chosen, 1:],
        )

    *columns, chances, slopes = problem.rows.with_cache(cache).reduce(
        block, concatenated, BlockHint(64, n_sums=1)
    )
    return Target.of_columns(problem, mode.likelihood, scales, *columns), chances, slopes


def _raked(weights: Array, features: Array, totals: Array) -> Array:
    """Return the nearest positive weights, in entropy, under which the `features` have `totals`."""

    def tilted(multipliers: Array) -> Array:
        return weights * np.exp(np.minimum(features @ multipliers, _MOST_LOG_TILT))

    def dual(multipliers: Array) -> tuple[float, Array]:
        new, penalty = tilted(multipliers), _RIDGE * multipliers
        return new.sum() + (penalty / 2 - totals) @ multipliers, new @ features + penalty - totals

    def hessian(multipliers: Array) -> Array:
        return (features.T * tilted(multipliers)) @ features + _RIDGE * np.eye(totals.size)

    start = np.zeros(totals.size)
    options = {"gtol": _MOST_MEAN_ERROR / 10, "maxiter": _MAX_STEPS}
    found = minimize(dual, start, method="trust-exact", jac=True, hess=hessian, options=options)
    new = tilted(found.x)
    if not np.abs(new @ features - totals).max() <= _MOST_MEAN_ERROR:
        raise InvalidCandidate("The sample cannot reproduce the table's gradient.")
    return new


class LeverageSample(NamedTuple):
    """The rows that were drawn, on the host, and the gradient of the whole table's loss."""

    target: Target  # with the weights that the rows have in the table
    chances: Array
    slopes: Array  # (n, outputs + P), of each row's loss in its outputs and in the learnt values
    gradient: Array  # (d + P,)

    @classmethod
    def of(
        cls, problem: Problem, mode: Component, scales: PriorScales, size: int
    ) -> LeverageSample:
        """Draw about `size` rows."""
        (total_score, *gradients), cache = _scored(problem, mode)
        rule = _chance_rule(cache, float(total_score), size)
        gradient = np.append(*gradients) / problem.temperature
        return cls(*_drawn(problem, mode, scales, cache, rule), gradient)

    def weighted(self) -> Target:
        """Return the target whose sums are unbiased. It shows the shape, but not the mean."""
        return replace(self.target, row_weights=self.target.row_weights / self.chances)

    def coreset(self, mode: Component) -> Target:
        """Return the target with raked weights. Raise `InvalidCandidate` if there are none."""
        likelihood, target = mode.likelihood, self.target
        of_outputs, of_values = np.hsplit(self.slopes, [likelihood.n_outputs])
        by_weight = (of_outputs[:, :, None] * target.design[:, None, :]).reshape(len(of_values), -1)
        # Gradients are whitened, so that an error in them is the mean's error in sds.
        axes = mode.gaussian.covariance.unwhiten_shifts(np.eye(mode.q.mean.size)).T
        names = likelihood.learnt.names if likelihood.learnt else ()
        whitening = block_diag(axes, *(likelihood.log_stds.get(name, 1.0) for name in names))
        features = np.hstack([by_weight, of_values]) @ whitening
        # A drawn row counts once for itself, and with the rest of its weight for rows that were
        # not.
        weights, stands_in = target.row_weights.copy(), self.chances < 1
        weights[stands_in] += _raked(
            (weights * (1 / self.chances - 1))[stands_in],
            features[stands_in],
            self.gradient @ whitening - weights @ features,
        )
        return replace(target, row_weights=weights, is_coreset=True)
