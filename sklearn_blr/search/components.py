"""Merge, prune and add the components of a mixture."""

from __future__ import annotations

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families.mixture import Categorical, GaussianMixture
from sklearn_blr.search.mixture_fit import SampledEvaluation

# Two components are duplicates if their KL divergences, in both directions, sum to less than this
# many nats. With equal covariances, their means are then under half a standard deviation apart.
_DUPLICATE_DIVERGENCE = 0.2
# The log of a new component's weight over its parent's. At 5%, it hardly disturbs the fit so far.
_NEW_LOG_WEIGHT = -3.0
# A new component's standard deviations over its parent's. A narrower component can take over a part
# of its parent.
_NEW_WIDTH = 0.7
# In more dimensions than this, a narrower component would cover too little of the parent's mass, so
# a new component keeps its parent's width.
_MAX_NARROWED_DIMENSIONS = 3


def select_components(q: GaussianMixture, chosen: Array) -> GaussianMixture:
    """Return the mixture of the components at the given indices or mask, renormalised."""
    mixing = Categorical.from_logits(q.mixing.log_weights[chosen])
    return GaussianMixture(q.components.select(chosen), mixing)


def with_equal_weights(q: GaussianMixture) -> GaussianMixture:
    return GaussianMixture(q.components, Categorical.from_logits(np.zeros(q.n_components)))


def merge_duplicates(q: GaussianMixture) -> GaussianMixture:
    """Drop each component that duplicates an earlier one, and give its weight to that one."""
    components = q.components
    count, size = components.means.shape
    distances = np.sum(components.whiten(components.means) ** 2, axis=2)
    logits = q.mixing.log_weights.copy()
    keep = np.ones(count, dtype=bool)
    # The means alone give a lower bound on the divergence, which rules out most pairs cheaply.
    are_close = distances + distances.T < 2 * _DUPLICATE_DIVERGENCE
    for first, second in np.argwhere(np.triu(are_close, 1)):
        traces = components.covariance_mismatch(first, second)
        divergence = (traces + distances[first, second] + distances[second, first]) / 2 - size
        if keep[first] and keep[second] and divergence < _DUPLICATE_DIVERGENCE:
            logits[first] = np.logaddexp(logits[first], logits[second])
            keep[second] = False
    return select_components(GaussianMixture(components, Categorical(logits)), keep)


def add_component(q: GaussianMixture, evaluation: SampledEvaluation) -> GaussianMixture:
    """Add a component at the evaluated point where the mixture lacks the most mass.

    The component that the point was drawn from is the parent, and supplies the covariance.
    """
    evaluated = evaluation.q
    # The ratio is weighted, because a large one in a light component's tail stands for little mass.
    log_missing = evaluated.mixing.log_weights[:, None] - evaluation.log_ratios
    log_missing = np.where(evaluation.is_valid, log_missing, -np.inf)
    parent, index = np.unravel_index(log_missing.argmax(), log_missing.shape)
    point = evaluation.points[parent, index]
    width = _NEW_WIDTH if point.size <= _MAX_NARROWED_DIMENSIONS else 1.0
    new = evaluated.components.select([parent]).with_means(point[None]).scaled(np.array([width]))
    logits = np.append(q.mixing.log_weights, evaluated.mixing.log_weights[parent] + _NEW_LOG_WEIGHT)
    return GaussianMixture(q.components.extended(new), Categorical.from_logits(logits))
