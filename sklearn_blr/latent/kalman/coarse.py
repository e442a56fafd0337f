"""Smooth a long series under other slow process noises, at a cost that does not grow with it.

The series is summarised once, as a few hundred segments. A slow weight is taken to change only
between segments, so its process noise is not part of the summaries. The sites stay fixed.
"""

from __future__ import annotations

import math

import numpy as np

from sklearn_blr.backend import Array, like, namespace, read_back
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.kalman.paths import Path
from sklearn_blr.latent.kalman.segments import Marginals
from sklearn_blr.latent.kalman.smoother import smooth_segments, summarize

# There are between half as many segments and this many. A slow weight has at most a few dozen
# effective steps, so each of those spans several segments.
_MAX_SEGMENTS = 512
_LEAST_STEPS = 8 * _MAX_SEGMENTS  # A shorter series is smoothed about as fast as its segments.
# A weight is slow if its disturbances change by at most this share of their mean square in half a
# segment. Those of a wave or of a damped weight change by more.
_MAX_ROUGHNESS = 0.25


def can_be_coarse(q: Path, candidates: list[int]) -> Array:
    """Return a mask (d,) of the `candidates` whose process noise may enter between segments."""
    n_steps, size = q.X.shape
    is_slow = np.zeros(size, dtype=bool)
    if n_steps >= _LEAST_STEPS:
        xp, disturbances = namespace(q.X), q.scaled_disturbances
        # A wave may repeat after one of these lags, but cannot after both.
        lags = (n_steps // _MAX_SEGMENTS, n_steps // _MAX_SEGMENTS - 1)
        changes = [disturbances[lag:, :] - disturbances[:-lag, :] for lag in lags]
        squares, *changes = read_back(tuple(xp.sum(a**2, axis=0) for a in (disturbances, *changes)))
        is_slow[candidates] = (np.maximum(*changes) < _MAX_ROUGHNESS * squares)[candidates]
    return is_slow


class CoarseSeries:
    """The series of q, in which the weights marked `is_slow` change only between segments.

    The last segment is the last step alone. `center` holds the marginals under q's own noises.
    """

    def __init__(self, q: Path, is_slow: Array) -> None:
        self._drift, self._is_slow = q.drift, is_slow
        fast = q.drift._replace(variances=np.where(is_slow, 0.0, q.drift.variances))
        information, curvature = q.sites.parts
        self._segments, self._lengths = summarize(fast, q.X, information, curvature, _MAX_SEGMENTS)
        # A slow weight's value in a segment stands for its value at the middle step.
        self._middles = np.cumsum(self._lengths) - (self._lengths + 1) / 2
        self._gaps = np.diff(self._middles, append=self._middles[-1])[:, None]
        self.center, _ = self._smooth(q.drift.variances)

    def _smooth(self, variances: Array) -> tuple[Marginals, Array]:
        covariance = self._segments.covariance
        noise = self._gaps[:, :, None] * np.diag(variances * self._is_slow)
        segments = self._segments._replace(covariance=covariance + like(noise, covariance))
        return smooth_segments(self._drift, segments)[:2]

    def at(self, variances: Array) -> tuple[float, Marginals]:
        """Return the free energy, up to a constant, and the marginals where the segments start."""
        marginals, log_determinant = self._smooth(variances)
        # For covariances U and V, y' (inv(U) - inv(V)) y equals (inv(U) y)' (V - U) (inv(V) y).
        products = (self.center.disturbances() * marginals.disturbances())[1:, :]
        added = like(self._gaps[:-1] * (variances - self._drift.variances), products)
        free_energy = float(log_determinant - namespace(products).sum(added * products)) / 2
        if not math.isfinite(free_energy):
            raise InvalidCandidate("The sites do not define a proper distribution.")
        return free_energy, marginals

    def at_every_step(self, values: Array) -> Array:
        """Interpolate host values of shape (segments, d) to shape (T, d)."""
        steps = np.arange(self._lengths.sum())
        return np.column_stack([np.interp(steps, self._middles, each) for each in values.T])
