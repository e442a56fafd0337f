"""Widen a stored covariance along a few directions."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families.covariance import DenseCovariance, LowRankCovariance


def with_directions(
    covariance: DenseCovariance | LowRankCovariance, directions: Array
) -> DenseCovariance | LowRankCovariance:
    """Return the covariance plus ``directions @ directions.T``, as far as its blocks reach."""
    root = covariance.root
    wider = np.concatenate([root, directions.reshape(*root.shape[:2], -1)], axis=2)
    if isinstance(covariance, LowRankCovariance):
        return replace(
            covariance, root=wider, left=root if covariance.left is None else covariance.left
        )
    return DenseCovariance(np.asarray(np.linalg.qr(wider.mT, mode="r")).mT)
