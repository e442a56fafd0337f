"""Change the number of components: merge twins, drop idle ones, add one where mass is missing."""

from __future__ import annotations

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families.mixture import Categorical, GaussianMixture, Gaussians
from sklearn_blr.search.joint import Look

_TWIN_DIVERGENCE = 0.2  # the sum of both KL divergences
_NEWCOMER_LOG_SHARE = -3.0  # of its parent's weight
# In few dimensions a narrower newcomer takes over a part of its parent. In many, it has no mass.
_FEW_DIMENSIONS, _NEWCOMER_WIDTH = 3, 0.7


def selected(q: GaussianMixture, chosen: Array) -> GaussianMixture:
    components = Gaussians(q.components.means[chosen], q.components.roots[chosen])
    return GaussianMixture(components, Categorical.from_logits(q.shares.log_weights[chosen]))


def evenly_weighted(q: GaussianMixture) -> GaussianMixture:
    return GaussianMixture(q.components, Categorical.from_logits(np.zeros(len(q.shares.weights))))


def without_twins(q: GaussianMixture) -> GaussianMixture:
    """Of two that are nearly the same, the earlier one takes both weights."""
    means, roots = q.components.means, q.components.roots
    count, size = means.shape
    gaps = np.sum(((means[None] - means[:, None]) @ q.inverse_roots.mT) ** 2, axis=2)
    logits, keep = q.shares.log_weights.copy(), np.ones(count, dtype=bool)
    for first, second in np.argwhere(np.triu(gaps + gaps.T < 2 * _TWIN_DIVERGENCE, 1)):
        pair = [first, second]
        traces = np.sum((q.inverse_roots[pair] @ roots[pair[::-1]]) ** 2)
        divergence = (traces + gaps[first, second] + gaps[second, first]) / 2 - size
        if keep[pair].all() and divergence < _TWIN_DIVERGENCE:
            logits[first], keep[second] = np.logaddexp(*logits[pair]), False
    return selected(GaussianMixture(q.components, Categorical(logits)), keep)


def with_newcomer(q: GaussianMixture, look: Look) -> GaussianMixture:
    """It starts at the point where q falls furthest short of the density."""
    # Far in a light component's tail, a large ratio may stand for no mass at all.
    missing = np.where(look.counted, look.q.shares.log_weights[:, None] - look.excess, -np.inf)
    parent, index = np.unravel_index(missing.argmax(), missing.shape)
    point, root = look.points[parent, index], look.q.components.roots[parent]
    root = root * (_NEWCOMER_WIDTH if point.size <= _FEW_DIMENSIONS else 1.0)
    components = Gaussians(
        np.concatenate([q.components.means, point[None]]),
        np.concatenate([q.components.roots, root[None]]),
    )
    logit = look.q.shares.log_weights[parent] + _NEWCOMER_LOG_SHARE
    return GaussianMixture(
        components, Categorical.from_logits(np.append(q.shares.log_weights, logit))
    )
