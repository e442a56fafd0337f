"""Give a network that was fitted with a diagonal covariance one with correlations, to predict with.

Independent weights cannot be uncertain far from the rows and certain near them. The covariance here
is that of a Laplace approximation to the linearised network, with the precision

    prior precision / widening + information * mean over rows of J'J,

where J is a row's Jacobian. The `information` is set so that the outputs keep the mean variance
that the fit gave them, on rows like its own. Only the directions that no row constrains get more.
This is a heuristic, and no part of the rule.

J'J is not weighted by the loss's curvature. That is almost zero on a confidently classified row,
which would then count as unseen, and some losses have none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeAlias

import numpy as np
from scipy.optimize import brentq

from sklearn_blr.backend import Array, Device, like, to_host
from sklearn_blr.backend.linalg import vecdot
from sklearn_blr.backend.sparse import dense, squared, times_rows
from sklearn_blr.data import Batch, BlockHint, Rows
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance.kronecker import (
    KroneckerBlock,
    KroneckerCovariance,
    between,
    squares,
)
from sklearn_blr.inference.problem import Problem
from sklearn_blr.models.network.model import NetworkModel
from sklearn_blr.result import Component, FitResult

# The most rows that are read. More would add time, but hardly change a mean of J'J.
_MAX_ROWS = 2**14
# One row in this many is left out of J'J, to measure the variance at new rows. With many features,
# that far exceeds the variance at the rows within J'J.
_LEFT_OUT_EVERY = 5
_MAX_LEFT_OUT = 1024  # These rows are read about a dozen times, and give their mean well enough.
# A left-out row counts as at most this many times the mean variance. One outlier, which should be
# uncertain, would otherwise take the variance from all other rows.
_MAX_ROW_RATIO = 100.0
# The most units or inputs that get a basis, which then takes 8 MB. The one more is for the bias.
_MAX_BASIS = 1024 + 1
# More outputs than this are backpropagated as this many random sums, whatever their number.
_MAX_PROBES = 4
# The factor on a classifier's prior variance. A fit pushes its logits many prior standard
# deviations apart, so under that prior itself the leading class would stay almost certain.
_LOGIT_WIDENING = 1e4
# The factor for a regressor. Saturated tanh units have no slope, so a linearised network has only a
# small share of the variance that its prior gives it far from the rows.
_REGRESSION_WIDENING = 30.0
# The least prior precision, as a share of one row's precision. It narrows the prior when new rows
# reach directions that J'J lacks, where no `information` could bring their variance down.
_NUGGET = 1e-6
# The `information` is sought within this many e-folds of 1, which covers any valid sample weights.
_LOG_RANGE = 200.0
_N_DRAWS = 16  # The draws that measure the fit's variance. More would hardly change its mean.
_MIN_BLOCK_ROWS = 512  # With fewer, adding up the blocks' sums would take most of the time.

# For each layer, the basis of its units and that of its inputs. None is the identity.
Bases: TypeAlias = Sequence[tuple[Array | None, Array | None]]


def with_correlations(
    problem: Problem, model: NetworkModel, component: Component, start: FitResult | None
) -> Component:
    """Return the component of a diagonal fit, with a `kronecker` covariance for its predictions."""
    network, q = model.network, component.gaussian
    rows, left_out = _split(problem.rows_in_memory)
    earlier = start.mode.kronecker if start is not None and problem.past is not None else None
    share = problem.row_share if earlier else 1.0
    past = [replace(b, gram=(1 - share) * b.gram) for b in earlier.blocks] if earlier else []

    bases = _eigenbases(model, q.mean, rows, share, past)
    grams = [share * gram for gram in _mean_squares(model, q.mean, rows, bases)]
    for gram, block, pair in zip(grams, past, bases, strict=False):
        gram += _gram_in(block, *pair)
    target = _fitted_variance(model, q, left_out)

    # A flat prior, which only an output's bias can have, counts as the scaled target's variance.
    prior = np.where(component.prior.precisions > 0, component.prior.precisions, 1.0)
    priors = [
        between(None, layer, None if basis is None else basis.T**2)
        for layer, (_, basis) in zip(network.layers(prior), bases, strict=True)
    ]
    variances = _matched_variances(
        _flat(priors),
        _flat(grams),
        _mean_variance(model, q.mean, left_out, bases, _MAX_ROW_RATIO * target),
        target,
        _widening(problem),
        problem.total_weight,
    )
    blocks = (
        KroneckerBlock(*pair, stds, gram)
        for pair, stds, gram in zip(bases, network.layers(np.sqrt(variances)), grams, strict=True)
    )
    return replace(component, kronecker=KroneckerCovariance(tuple(blocks)))


def _widening(problem: Problem) -> float:
    """Return the factor on the prior's variance."""
    if problem.settings.n_classes:
        return _LOGIT_WIDENING
    # The mean of an output's exponential grows exponentially with its variance.
    has_log_output = problem.traits.link == "log" or problem.traits.n_outputs > 1
    return 1.0 if has_log_output else _REGRESSION_WIDENING


def _flat(layers: Sequence[Array]) -> Array:
    return np.concatenate([layer.ravel() for layer in layers])


def _split(rows: Rows) -> tuple[Rows, Rows]:
    """Return the rows for J'J, and those that are left out. Very few rows serve as both."""
    weighted = np.flatnonzero(to_host(rows.batch(slice(None)).weight))
    chosen = np.random.default_rng(0).permutation(weighted)[:_MAX_ROWS]
    if not (count := min(chosen.size // _LEFT_OUT_EVERY, _MAX_LEFT_OUT)):
        return rows, rows
    return rows.take(chosen[count:]), rows.take(chosen[:count])


def _matched_variances(
    prior: Array,
    gram: Array,
    mean_variance: Callable[[Array], float],
    target: float,
    widening: float,
    total_weight: float,
) -> Array:
    """Return each direction's variance, such that their `mean_variance` is the `target`.

    `prior` has each direction's prior precision, and `gram` its entry of the mean of J'J.
    """
    nugget = _NUGGET * float(np.sum(gram / prior)) / total_weight

    def variances(log_information: float) -> Array:
        information = math.exp(log_information)
        return 1 / (max(1 / widening, nugget * information) * prior + information * gram)

    @cache
    def excess(log_information: float) -> float:
        return math.log(mean_variance(variances(log_information)) / target)

    if not (target > 0 and nugget > 0 and excess(-_LOG_RANGE) > 0 > excess(_LOG_RANGE)):
        # The rows tell nothing beyond the prior.
        return 1 / prior
    return variances(brentq(excess, -_LOG_RANGE, _LOG_RANGE, xtol=1e-6))


def _layer_terms(
    model: NetworkModel, weights: Array, batch: Batch
) -> Iterator[tuple[Array, Array]]:
    """Yield each layer's deltas ``(probes, rows, units)`` and its inputs ``(rows, inputs)``.

    Summed over the probes, products of the deltas estimate their sums over the outputs.
    """
    network = model.network
    trace = network.forward(weights, model.design.features(batch.X))
    n_rows, n_outputs = trace.outputs.shape
    if n_outputs <= _MAX_PROBES:
        seeds = np.repeat(np.eye(n_outputs)[:, None, :], n_rows, axis=1)
    else:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_MAX_PROBES, n_rows, n_outputs))
        seeds = signs / math.sqrt(_MAX_PROBES)
    deltas = network.backward(trace, like(seeds, weights))
    for delta, inputs in zip(deltas, trace.inputs, strict=True):
        yield delta, network.with_constant(inputs, 1.0)


def _squared_terms(
    model: NetworkModel, weights: Array, bases: Bases, device: Device, probes: slice = slice(None)
) -> Callable[[Batch], Iterator[tuple[Array, Array]]]:
    """Return a function that yields each layer's squared deltas and inputs, in these `bases`.

    A row's squared derivatives of the outputs are the outer product of the two.
    """
    weights = device.move(weights)
    moved = [[None if basis is None else device.move(basis) for basis in pair] for pair in bases]

    def of_batch(batch: Batch) -> Iterator[tuple[Array, Array]]:
        for terms, pair in zip(_layer_terms(model, weights, batch), moved, strict=True):
            deltas, inputs = (t if b is None else t @ b for t, b in zip(terms, pair, strict=True))
            yield device.xp.sum(deltas[probes, ...] ** 2, axis=0), squared(inputs)

    return of_batch


def _hint(model: NetworkModel, rows: Rows) -> BlockHint:
    n_features, *others = model.network.sizes
    n_dense = min(n_features, _MAX_BASIS) if rows.is_sparse else n_features
    return BlockHint(32 * (_MAX_PROBES * sum(others) + n_dense), _MIN_BLOCK_ROWS)


def _eigenbases(
    model: NetworkModel, weights: Array, rows: Rows, share: float, past: Sequence[KroneckerBlock]
) -> Bases:
    """Return the eigenvectors of the two partial traces of each layer's J'J.

    The rows have this `share` of all weight, and the `past` blocks of a stream have the rest.
    """
    xp, weights = rows.device.xp, rows.device.move(weights)

    def block(batch: Batch) -> tuple[Array, ...]:
        sums = []
        for deltas, inputs in _layer_terms(model, weights, batch):
            deltas = xp.sqrt(batch.weight)[:, None] * deltas
            if deltas.shape[2] <= _MAX_BASIS:
                norms = squared(inputs) @ like(np.ones((inputs.shape[1], 1)), weights)
                scaled = xp.reshape(deltas * xp.sqrt(xp.abs(norms)), (-1, deltas.shape[2]))
                sums.append(scaled.T @ scaled)
            if inputs.shape[1] <= _MAX_BASIS:
                scaled = dense(inputs) * xp.sqrt(xp.sum(deltas**2, axis=(0, 2)))[:, None]
                sums.append(scaled.T @ scaled)
        return tuple(sums)

    totals = iter(rows.sum(block, _hint(model, rows)))

    def basis(depth: int, axis: int) -> Array | None:
        if model.network.shapes[depth][axis] > _MAX_BASIS:
            return None
        matrix = share / rows.total_weight * next(totals)
        if past:
            old = (past[depth].unit_basis, past[depth].input_basis)[axis]
            matrix += between(old, np.diag(past[depth].gram.sum(axis=1 - axis)), old)
        return np.linalg.eigh(matrix)[1]

    return [(basis(depth, 0), basis(depth, 1)) for depth in range(len(model.network.shapes))]


def _mean_squares(model: NetworkModel, weights: Array, rows: Rows, bases: Bases) -> list[Array]:
    """Return the diagonal of the mean J'J in these `bases`, as (units, inputs) for each layer."""
    terms = _squared_terms(model, weights, bases, rows.device)

    def block(batch: Batch) -> tuple[Array, ...]:
        return tuple(times_rows(deltas.T * batch.weight, inputs) for deltas, inputs in terms(batch))

    # The squares of sparse rows are expanded, so rounding can leave their sum below zero.
    totals = rows.sum(block, _hint(model, rows))
    return [np.maximum(total, 0.0) / rows.total_weight for total in totals]


def _matched(model: NetworkModel) -> slice:
    """Return the outputs whose variance is kept. That of a predicted noise has other units."""
    return slice(None) if model.likelihood.traits.is_for_classes else slice(1)


def _fitted_variance(model: NetworkModel, q: Gaussian, rows: Rows) -> float:
    """Return the mean over the rows of the variance under q, summed over `_matched` outputs."""
    xp, rng = rows.device.xp, np.random.default_rng(0)
    mean = rows.device.move(q.mean)

    def squared_change(draw: Array) -> float:
        def block(batch: Batch) -> tuple[Array]:
            features = model.design.features(batch.X)
            moved, fixed = (model.network.forward(w, features).outputs for w in (draw, mean))
            return (batch.weight @ xp.sum((moved - fixed)[:, _matched(model)] ** 2, axis=1),)

        return float(rows.sum(block, _hint(model, rows))[0]) / rows.total_weight

    shifts = (q.covariance.sample(rng, 1)[:, 0] for _ in range(_N_DRAWS))
    return sum(squared_change(rows.device.move(q.mean + shift)) for shift in shifts) / _N_DRAWS


def _mean_variance(
    model: NetworkModel, weights: Array, rows: Rows, bases: Bases, limit: float
) -> Callable[[Array], float]:
    """Return a function from the weights' variances in these `bases` to the rows' mean variance.

    A row's variance is the sum over its `_matched` outputs, or the `limit` if that is less.
    """
    xp, terms = rows.device.xp, _squared_terms(model, weights, bases, rows.device, _matched(model))

    def mean_variance(variances: Array) -> float:
        layers = model.network.layers(rows.device.move(variances))

        def block(batch: Batch) -> tuple[Array]:
            pairs = zip(terms(batch), layers, strict=True)
            total = sum(vecdot(deltas, inputs @ layer.T) for (deltas, inputs), layer in pairs)
            return (batch.weight @ xp.minimum(xp.abs(total), limit),)

        return float(rows.sum(block, _hint(model, rows))[0]) / rows.total_weight

    return mean_variance


def _gram_in(block: KroneckerBlock, unit_basis: Array | None, input_basis: Array | None) -> Array:
    """Return the diagonal of a block's J'J in other bases."""
    left, right = (
        None if new is None else squares(new.T @ old)
        for new, old in ((unit_basis, block.unit_basis), (input_basis, block.input_basis))
    )
    return between(left, block.gram, right)
