"""Subsample the rows that inform a fit, if those are few, as with a rare class.

Every k-th row of such a table would say little. Rows are drawn in proportion to their gradient and
curvature instead, and weighted by the inverse of that chance (Fithian and Hastie, 2014).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array, read_back, to_host
from sklearn_blr.data import Batch, BlockHint, Rows
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.models.linear import LinearModel

# The rows' information is concentrated if the effective share of the rows is below this. A class
# with 4% of the rows has about that share.
_CONCENTRATED_SHARE = 0.3
_UNIFORM_SHARE = 0.1  # of the sample is drawn evenly, which bounds every row's weight.
# Newton's method finds a constant output roughly. Its steps are in units of the output.
_NEWTON_STEPS, _SHORT_STEP, _LONGEST_STEP = 12, 0.3, 2.0
_SEED = 0  # It is fixed, so that a fit repeats whatever its `random_state`.


def _scores(
    likelihood: ObservationModel, rows: Rows, outputs: Callable[[Batch], Array], hint: BlockHint
) -> Array:
    """Return each row's weighted absolute gradient plus curvature, on the host."""

    def block(batch: Batch) -> Array:
        terms = likelihood.terms(batch.y, batch.shifted(outputs(batch)))
        return batch.weight[:, None] * (abs(terms.gradient) + terms.curvature)

    cache = rows.cache_rows(block, hint)
    assert isinstance(cache, Rows)
    return to_host(cache.X)[:, 0]


def row_scores(model: LinearModel, rows: Rows, weights: Array) -> Array:
    """Return how much each row matters at these weights of a model with one output."""
    weights, design = rows.device.move(weights)[None, :], model.design
    hint = BlockHint(8 * design.width, n_sums=1)
    return _scores(model.likelihood, rows, lambda batch: design.outputs(batch.X, weights), hint)


def constant_scores(likelihood: ObservationModel, rows: Rows, stride: int) -> Array:
    """Return how much each row matters at the constant output that suits every `stride`-th one."""
    sample, output = rows.every(stride).batch(slice(None)), 0.0

    def outputs(batch: Batch) -> Array:
        return rows.device.xp.full_like(batch.weight[:, None], output)

    for _ in range(_NEWTON_STEPS):
        terms = likelihood.terms(sample.y, sample.shifted(outputs(sample)))
        slope, bend = read_back((sample.weight @ terms.gradient, sample.weight @ terms.curvature))
        if not abs(slope[0]) > _SHORT_STEP * bend[0] > 0:
            break
        output -= float(np.clip(slope[0] / bend[0], -_LONGEST_STEP, _LONGEST_STEP))
    return _scores(likelihood, rows, outputs, BlockHint(128, n_sums=1))


def is_concentrated(scores: Array) -> bool:
    """Return whether Kish's effective number of rows is a small share of them."""
    return bool(0 < scores.sum() ** 2 < _CONCENTRATED_SHARE * scores.size * (scores @ scores))


def importance_sample(rows: Rows, scores: Array, size: int) -> Rows:
    """Return a copy of about `size` rows, whose weighted sums estimate those of all rows."""
    shares = (1 - _UNIFORM_SHARE) * scores / scores.sum() + _UNIFORM_SHARE / scores.size
    chances = np.minimum(size * shares, 1.0)
    (chosen,) = np.nonzero(np.random.default_rng(_SEED).random(scores.size) < chances)
    sample = rows.take(chosen)
    weight = sample.batch(slice(None)).weight / rows.device.move(chances[chosen])
    return replace(sample, weight=weight)
