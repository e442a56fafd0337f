"""Choose a few of many draws, so that averages over the few are nearly those over all.

The draws are halved repeatedly. Of each pair, the one that is kept is the one that brings the kept
draws' features closer to those of the others (Dwivedi and Mackey, 2021, "Kernel thinning").
"""

from __future__ import annotations

import numpy as np

from sklearn_blr.backend import Array

# The pairs are balanced in this many separate runs at once, which shortens the loop in Python.
_N_RUNS = 16
# Features mark whether a value is above these normal scores, so that intervals are kept too.
_THRESHOLDS = (-1.6, 0.0, 1.6)
_SHARPNESS = 3.0  # of those marks, for each standard deviation


def quantile_features(values: Array) -> Array:
    """Return features whose means determine the median and the tails of each column."""
    scores = values - values.mean(axis=0)
    scores *= _SHARPNESS / (np.sqrt(np.einsum("ij,ij->j", scores, scores) / len(scores)) + 1e-300)
    features = scores[:, None, :] - _SHARPNESS * np.array(_THRESHOLDS)[:, None]
    return features.clip(-1, 1, out=features).reshape(len(values), -1)


def _halves(features: Array, indices: Array) -> tuple[Array, Array]:
    """Split the draws at `indices` into two halves whose features have nearly equal sums."""
    first, second = indices.reshape(2, -1, _N_RUNS)
    imbalance = np.zeros((_N_RUNS, features.shape[1]))
    signs = np.empty(first.shape)
    for pair in range(len(first)):
        gaps = features[first[pair]] - features[second[pair]]  # A few at a time stay in the cache.
        signs[pair] = np.where(np.vecdot(imbalance, gaps) > 0, -1.0, 1.0)
        imbalance += signs[pair, :, None] * gaps
    return np.where(signs > 0, first, second).ravel(), np.where(signs > 0, second, first).ravel()


def balanced_half(features: Array) -> Array:
    """Return the indices of half of the draws, in an order whose first quarter represents them all.

    `features` has one row for each draw, and their number must be a multiple of 128.
    """
    half, _ = _halves(features, np.arange(len(features)))
    quarter, rest = _halves(features, half)
    return np.concatenate([*_halves(features, quarter), rest])
