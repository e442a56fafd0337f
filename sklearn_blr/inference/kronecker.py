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
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from scipy.optimize import brentq

from sklearn_blr.backend import Array, like, namespace, to_host
from sklearn_blr.backend.sparse import dense, squared, times_rows
from sklearn_blr.data import Batch, BlockHint, Rows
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
# The most units or inputs that get a basis, which then takes 8 MB. The one more is for the bias.
_MAX_BASIS = 1024 + 1
# More outputs than this are backpropagated as this many random sums, whatever their number.
_MAX_PROBES = 4
# The factor on a classifier's prior variance. A fit pushes its logits many prior standard
# deviations apart, so under that prior itself the leading class would stay almost certain.
_LOGIT_WIDENING = 1000.0
# The least prior precision, as a share of one row's precision. It narrows the prior when new rows
# reach directions that J'J lacks, where no `information` could bring their variance down.
_NUGGET = 1e-5
# The `information` is sought within this many e-folds of 1, which covers any valid sample weights.
_LOG_RANGE = 200.0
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
    share = problem.rows.total_weight / problem.total_weight if earlier else 1.0
    past = [replace(b, gram=(1 - share) * b.gram) for b in earlier.blocks] if earlier else []

    bases = _eigenbases(model, q.mean, rows, share, past)
    grams = [share * gram for gram in _mean_squares(model, q.mean, rows, bases)]
    for gram, block, pair in zip(grams, past, bases, strict=False):
        gram += _gram_in(block, *pair)
    new_grams = _mean_squares(model, q.mean, left_out, bases)
    diagonals = _mean_squares(model, q.mean, left_out, [(None, None)] * len(bases))

    # A flat prior, which only an output's bias can have, counts as the scaled target's variance.
    prior = np.where(component.prior.precisions > 0, component.prior.precisions, 1.0)
    priors = [
        between(None, layer, None if basis is None else basis.T**2)
        for layer, (_, basis) in zip(network.layers(prior), bases, strict=True)
    ]
    variances = _matched_variances(
        *map(_flat, (priors, grams, new_grams)),
        float(_flat(diagonals) @ q.variance),
        _LOGIT_WIDENING if problem.settings.n_classes else 1.0,
        problem.total_weight,
    )
    blocks = (
        KroneckerBlock(*pair, stds, gram)
        for pair, stds, gram in zip(bases, network.layers(np.sqrt(variances)), grams, strict=True)
    )
    return replace(component, kronecker=KroneckerCovariance(tuple(blocks)))


def _flat(layers: Sequence[Array]) -> Array:
    return np.concatenate([layer.ravel() for layer in layers])


def _split(rows: Rows) -> tuple[Rows, Rows]:
    """Return the rows for J'J, and those that are left out. Very few rows serve as both."""
    weighted = np.flatnonzero(to_host(rows.batch(slice(None)).weight))
    chosen = np.random.default_rng(0).permutation(weighted)[:_MAX_ROWS]
    if not (count := chosen.size // _LEFT_OUT_EVERY):
        return rows, rows
    return rows.take(chosen[count:]), rows.take(chosen[:count])


def _matched_variances(
    prior: Array, gram: Array, new_gram: Array, target: float, widening: float, total_weight: float
) -> Array:
    """Return each direction's variance, such that new rows' outputs have the variance `target`.

    The arrays have one entry for each direction: its prior precision, and the mean squared
    derivative of the outputs, over the rows within J'J and over new rows.
    """
    nugget = _NUGGET * float(np.sum(gram / prior)) / total_weight

    def variances(log_information: float) -> Array:
        information = math.exp(log_information)
        return 1 / (max(1 / widening, nugget * information) * prior + information * gram)

    def excess(log_information: float) -> float:
        return float(new_gram @ variances(log_information)) - target

    if not excess(-_LOG_RANGE) > 0 > excess(_LOG_RANGE):  # The rows tell nothing beyond the prior.
        return 1 / prior
    return variances(brentq(excess, -_LOG_RANGE, _LOG_RANGE, xtol=1e-9))


def _layer_terms(
    model: NetworkModel, weights: Array, batch: Batch
) -> Iterator[tuple[Array, Array]]:
    """Yield each layer's deltas ``(probes, rows, units)`` and its inputs ``(rows, inputs)``.

    Summed over the probes, products of the deltas estimate their sums over the outputs.
    """
    network, xp = model.network, namespace(weights)
    trace = network.forward(weights, model.design.features(batch.X))
    n_rows, n_outputs = trace.outputs.shape
    if n_outputs <= _MAX_PROBES:
        seeds = np.repeat(np.eye(n_outputs)[:, None, :], n_rows, axis=1)
    else:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_MAX_PROBES, n_rows, n_outputs))
        seeds = signs / math.sqrt(_MAX_PROBES)
    deltas = network.backward(trace, like(seeds, weights))
    root_weight = xp.sqrt(batch.weight)[:, None]
    for delta, inputs in zip(deltas, trace.inputs, strict=True):
        yield root_weight * delta, network.with_constant(inputs, 1.0)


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
    """Return the diagonal of the mean of J'J in these `bases`, as (units, inputs) for each layer."""
    xp, move = rows.device.xp, rows.device.move
    weights = move(weights)
    moved = [[None if basis is None else move(basis) for basis in pair] for pair in bases]

    def block(batch: Batch) -> tuple[Array, ...]:
        sums = []
        for terms, pair in zip(_layer_terms(model, weights, batch), moved, strict=True):
            deltas, inputs = (t if b is None else t @ b for t, b in zip(terms, pair, strict=True))
            sums.append(times_rows(xp.sum(deltas**2, axis=0).T, squared(inputs)))
        return tuple(sums)

    # The squares of sparse rows are expanded, so rounding can leave their sum below zero.
    totals = rows.sum(block, _hint(model, rows))
    return [np.maximum(total, 0.0) / rows.total_weight for total in totals]


def _gram_in(block: KroneckerBlock, unit_basis: Array | None, input_basis: Array | None) -> Array:
    """Return the diagonal of a block's J'J in other bases."""
    left, right = (
        None if new is None else squares(new.T @ old)
        for new, old in ((unit_basis, block.unit_basis), (input_basis, block.input_basis))
    )
    return between(left, block.gram, right)
