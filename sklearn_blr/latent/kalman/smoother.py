"""Kalman's smoother: from a site for each time step to the marginals of drifting weights.

Runs of steps are joined in pairs (Sarkka and Garcia-Fernandez, 2021), so the work is linear in the
length and its depth logarithmic. What later rows say is kept as a precision, which makes a flat
start exact, and the drift as a covariance, which lets that be zero.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, like, namespace, read_back
from sklearn_blr.backend.linalg import identity
from sklearn_blr.backend.scan import interleaved
from sklearn_blr.families import InvalidCandidate

# Of the first weights' precision, scaled to a unit diagonal. Below it lies rounding.
_LEAST_EIGENVALUE, _LEAST_PRECISION = 1e-13, 1e-100
_UNSEEN_VARIANCE = 100.0  # of a direction that no row determines, in scaled units


class Drift(NamedTuple):
    """On the host. ``next = transition @ weights + noise``, whose `variances` are given.

    `start` is the mean and the covariance of the first step's weights, or None if they are flat.
    """

    transition: Array
    variances: Array
    start: tuple[Array, Array] | None = None

    def after(self, mean: Array, covariance: Array) -> Drift:
        """Starting one step after such weights."""
        moved = self.transition @ covariance @ self.transition.T + np.diag(self.variances)
        return self._replace(start=(self.transition @ mean, moved))


class _Runs(NamedTuple):
    """Of steps. Given its rows, a run ends at N(gain @ first + shift, spread).

    `pull` and `precision` are the site that its rows put on its first weights. Vectors are columns.
    """

    gain: Array
    shift: Array
    spread: Array
    pull: Array
    precision: Array


class Marginals(NamedTuple):
    """Of each step's weights, with the site that its own and all later rows put on them."""

    mean: Array
    covariance: Array
    pull: Array
    precision: Array


class Smoothed(NamedTuple):
    marginals: Marginals
    log_determinant: Array  # of the posterior's precision over the prior's. NaN if it is invalid.
    n_unseen: int  # directions of the first weights that no row determines


def smooth(drift: Drift, X: Array, pull: Array, curvature: Array) -> Smoothed:
    """Step t has the site ``exp(pull[t] * f - curvature[t] * f**2 / 2)`` in f = X[t] @ weights."""
    xp, (n_steps, size), columns = namespace(X), X.shape, X[:, :, None]
    shared = (drift.transition, np.zeros((size, 1)), np.diag(drift.variances))
    gain, shift, spread = (xp.broadcast_to(like(p, X), (n_steps, *p.shape)) for p in shared)
    runs = _Runs(
        gain,
        shift,
        spread,
        pull[:, None, None] * columns,
        (curvature[:, None, None] * columns) * columns.mT,
    )
    try:
        return _smooth(drift, runs)
    except np.linalg.LinAlgError as error:
        raise InvalidCandidate("The sites give no distribution.") from error


def _smooth(drift: Drift, runs: _Runs) -> Smoothed:
    xp, count = namespace(runs.pull), runs.pull.shape[0]
    if count == 1:
        return _first(drift, runs)
    early = _Runs(*(part[: count - 1 : 2, ...] for part in runs))
    late = _Runs(*(part[1::2, ...] for part in runs))
    pairs, log_determinant = _joined(early, late)
    if count % 2:
        pairs = _Runs(*(xp.concat([a, b[-1:, ...]]) for a, b in zip(pairs, runs, strict=True)))
    even, rest, n_unseen = _smooth(drift, pairs)
    odd = _between(early, late, even)
    return Smoothed(Marginals(*map(interleaved, even, odd)), log_determinant + rest, n_unseen)


def _held(spread: Array, precision: Array) -> Array:
    """Its inverse is the share of a Gaussian's spread that such a precision leaves."""
    return spread @ precision + identity(spread.shape[-1], spread)


def _joined(early: _Runs, late: _Runs) -> tuple[_Runs, Array]:
    xp, held = namespace(early.pull), _held(early.spread, late.precision)
    left = xp.linalg.inv(held)
    onward, reach = late.gain @ left, left @ early.gain
    pairs = _Runs(
        gain=late.gain @ reach,
        shift=onward @ (early.shift + early.spread @ late.pull) + late.shift,
        spread=onward @ early.spread @ late.gain.mT + late.spread,
        pull=reach.mT @ (late.pull - late.precision @ early.shift) + early.pull,
        precision=reach.mT @ (late.precision @ early.gain) + early.precision,
    )
    sign, size = xp.linalg.slogdet(held)
    is_valid = xp.sum(xp.astype(sign < 0, xp.int64)) % 2 == 0
    return pairs, xp.where(is_valid, xp.sum(size), math.nan)


def _between(early: _Runs, late: _Runs, even: Marginals) -> Marginals:
    """The marginals where the `late` runs begin, from those where their pairs do."""
    xp, count = namespace(late.pull), late.pull.shape[0]
    pull, precision = (
        xp.concat([part, xp.zeros_like(part[:1, ...])])[1 : count + 1, ...] for part in even[2:]
    )
    reach = xp.linalg.solve(_held(late.spread, precision), late.gain)
    pull = reach.mT @ (pull - precision @ late.shift) + late.pull
    precision = reach.mT @ (precision @ late.gain) + late.precision

    left = xp.linalg.inv(_held(early.spread, precision))
    reach = left @ early.gain
    mean = reach @ even.mean[:count, ...] + left @ (early.shift + early.spread @ pull)
    covariance = reach @ even.covariance[:count, ...] @ reach.mT + left @ early.spread
    return Marginals(mean, covariance, pull, precision)


def _first(drift: Drift, whole: _Runs) -> Smoothed:
    """The first step's marginal, from the run of all steps."""
    pull, precision = read_back((whole.pull[0, :, 0], whole.precision[0, ...]))
    if not np.isfinite(precision).all():
        raise InvalidCandidate("The weights grow past all bounds.")
    if drift.start is None:
        covariance, log_determinant, n_unseen = _flat_start((precision + precision.T) / 2)
        mean = covariance @ pull
    else:
        (mean, spread), n_unseen = drift.start, 0
        covariance = np.linalg.solve(held := _held(spread, precision), spread)
        mean = mean + covariance @ (pull - precision @ mean)
        sign, size = np.linalg.slogdet(held)
        log_determinant = size if sign > 0 else math.nan
    moments = (like(part[None], whole.pull) for part in (mean[:, None], covariance))
    marginals = Marginals(next(moments), next(moments), whole.pull, whole.precision)
    return Smoothed(marginals, like(log_determinant, whole.pull), n_unseen)


def _flat_start(precision: Array) -> tuple[Array, float, int]:
    """The covariance, the log determinant, and the number of directions that are left unseen."""
    diagonal = np.abs(np.diagonal(precision))
    norms = np.sqrt(np.where(diagonal > _LEAST_PRECISION, diagonal, 1.0))
    values, axes = np.linalg.eigh(precision / norms / norms[:, None])
    least = _LEAST_EIGENVALUE * max(values[-1], 1.0)
    if values[0] < -math.sqrt(least):
        raise InvalidCandidate("The precision is not positive-definite.")
    is_seen, axes = values > least, axes / norms[:, None]
    unseen, volume = np.linalg.qr(axes[:, ~is_seen])
    seen = axes[:, is_seen] - unseen @ (unseen.T @ axes[:, is_seen])
    covariance = seen / values[is_seen] @ seen.T + _UNSEEN_VARIANCE * unseen @ unseen.T
    log_determinant = np.log(values[is_seen] / (2 * math.pi)).sum() + 2 * np.log(norms).sum()
    log_determinant += 2 * np.log(np.abs(np.diagonal(volume))).sum()
    return covariance, float(log_determinant), unseen.shape[1]
